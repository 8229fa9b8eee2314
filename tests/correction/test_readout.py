import numpy as np
import pandas as pd
import pytest
from pooled_tables import make_pooled_table, train_on_table

import opscorrect as oc
from opscorrect.correction.alpha import AlphaTrial, choose_alpha
from opscorrect.correction.readout import select_informative_features
from opscorrect.stats.moments import Moments


@pytest.mark.parametrize(
    ("signals", "mixings", "expected"),
    [
        ((1, 1, 1), (0.99, 1, 1), 1),
        ((1, 0.98, 0.9), (0.7, 0.98, 1), 4),
        ((1, 0.7, 0.2), (0.9, 0.92, 1), 1),
        ((-0.1, -0.2, 0), (0.5, 0.7, 0.9), 16),
    ],
)
def test_choose_alpha_trades_signal_for_mixing(signals, mixings, expected):
    trials = [AlphaTrial(*values) for values in zip((1, 4, 16), signals, mixings, strict=True)]
    assert choose_alpha(trials).alpha == expected


def test_automatic_alpha_reports_its_trials_and_fixed_alpha_has_none():
    table = make_pooled_table(cell_count=2000)
    assert train_on_table(table, "fixed", alpha=0).alpha == {"alpha": 0}
    choice = train_on_table(table, alpha="auto").alpha
    trials = {trial["alpha"]: trial for trial in choice["trials"]}
    assert list(trials) == [1, 4, 16, 64, 256]
    assert f"mixes the environments to {trials[choice['alpha']]['mixing']:.2f}" in choice["reason"]


def test_screening_keeps_informative_features_and_those_correlated_with_them():
    rng = np.random.default_rng(0)
    cell_class = np.arange(5000) % 100
    values = rng.normal(size=(5000, 40))
    values[:, 0] += rng.normal(size=100)[cell_class] + values[:, 1]
    moments = Moments.from_blocks([values], cell_class, 0 * cell_class, 100)
    assert list(select_informative_features(moments, 40)) == [0, 1]


def test_noise_columns_do_not_lower_held_out_signal():
    table = make_pooled_table(cell_count=4000, gene_count=40, feature_count=64)
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(len(table), 250))).add_prefix("noise")
    narrow, wide = (
        max(trial["signal"] for trial in train_on_table(frame, name, alpha="auto").alpha["trials"])
        for name, frame in {"narrow": table, "wide": table.join(noise)}.items()
    )
    assert wide > 0.95 * narrow


def test_screen_without_signal_keeps_all_dimensions():
    table = make_pooled_table(cell_count=2000, feature_count=100, effect=0)
    table["shape0"] += np.random.default_rng(1).normal(size=100)[table.guide.str[2:].astype(int)]
    assert np.linalg.matrix_rank(oc.embed(train_on_table(table)).X, 1e-3) == 64


def test_arrayed_screen_selects_settings_on_whole_wells():
    """Wells differ along features 4 to 7, which cells held out from the same wells would take for signal."""
    rng = np.random.default_rng(0)
    well = np.arange(3600) // 30
    compound = well % 60
    values = rng.normal(size=(3600, 8))
    values[:, :4] += 0.5 * rng.normal(size=(60, 4))[compound]
    values[:, 4:] += rng.normal(size=(120, 4))[well]
    labels = {"plate": well // 60, "well": np.char.add("W", compound.astype(str)), "compound": compound.astype(str)}
    table = pd.DataFrame(labels).join(pd.DataFrame(values).add_prefix("shape"))
    run = train_on_table(table, env="plate", target="compound", control="0", alpha="auto")
    adata = oc.embed(run)
    weights = np.linalg.norm(np.linalg.lstsq(adata.obsm["measurements"], adata.X)[0], axis=1)
    assert run.alpha["alpha"] > 1
    assert weights[4:].max() < 0.3 * weights[:4].min()
