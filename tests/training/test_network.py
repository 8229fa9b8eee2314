"""Early stopping, the feature cache and pretrained encoders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pooled_tables import make_pooled_table, train_on_table
from toy import Toy

import opscorrect as oc
from opscorrect.model.bands import BandFeatures
from opscorrect.runs.recipes import choose_recipe
from opscorrect.training.trainer import plan_stages


def test_training_stops_early_when_features_hold_all_signal(run_command, monkeypatch):
    # With a small sample, the final read-out has to read further cells, as in a large screen.
    monkeypatch.setattr("opscorrect.correction.calibration._ENV_SAMPLE_SIZE_RANGE", (256, 256))
    table = make_pooled_table(cell_count=4000, effect=0.5)
    table.to_parquet("table.parquet")
    output = run_command("train", "--features", "table.parquet", "--alpha", 1, "--batch-size", 64)
    run = oc.open_run("run")
    assert "training stopped early" in output
    assert not run.network["is_used"]
    assert run.network["steps"] == run.history.step.iloc[-1] < run.recipe.steps
    np.testing.assert_allclose(oc.embed(run).X, oc.embed(train_on_table(table, "fixed")).X, atol=1e-4)


def test_network_is_kept_when_it_learns_a_correlation_that_no_feature_shows():
    table = make_pooled_table(cell_count=6000, effect=0.5)
    table["shape7"] = table.shape7.mask(table.gene < "G010", table.shape6)
    scores = []
    for steps in (None, 0):
        run = train_on_table(table, str(steps), steps=steps, batch_size=128)
        assert run.network["is_used"] == (steps is None)
        adata = oc.embed(run)
        adata = adata[adata.obs.split == "held_out"].copy()
        adata.obs["is_correlated"] = adata.obs.gene.astype(str) < "G010"
        scores.append(oc.tl.well_f1(adata, env="is_correlated"))
    assert scores[0] > scores[1] + 0.1


@pytest.mark.parametrize(
    ("cell_count", "options", "expected"),
    [(35_000, {}, [55, 449]), (35_000, {"steps": 449}, [449]), (35_000, {"steps": 0}, []), (100, {}, [50, 100])],
)
def test_plan_stages_starts_with_a_trial_unless_steps_are_set(cell_count, options, expected):
    assert plan_stages(choose_recipe("default", cell_count, **options), int(0.8 * cell_count), False) == expected


def test_fixed_features_are_measured_once_and_cache_can_be_deleted(monkeypatch):
    batch_sizes = []
    forward = BandFeatures.forward
    monkeypatch.setattr(BandFeatures, "forward", lambda self, x: batch_sizes.append(len(x)) or forward(self, x))
    Toy.make().write_plain()
    run = oc.train(plates="tiles", steps=3, batch_size=32, crop=32)
    cached = oc.embed(run)
    assert len(batch_sizes) == 1  # All cells fit in one padded batch.
    (run.path / "features.npy").unlink()
    measured = oc.embed(run)
    assert len(batch_sizes) == 2
    for key, expected in cached.obsm.items():
        np.testing.assert_allclose(measured.obsm[key], expected, atol=1e-5)


def test_screen_too_large_for_the_cache_gives_the_same_embeddings(monkeypatch):
    Toy.make().write_plain()
    expected = oc.embed(oc.train(plates="tiles", steps=3, batch_size=32, crop=32, out="cached"))
    monkeypatch.setattr("opscorrect.correction.cache.MAX_CACHE_BYTES", 0)
    run = oc.train(plates="tiles", steps=3, batch_size=32, crop=32)
    assert not (run.path / "features.npy").exists()
    np.testing.assert_allclose(oc.embed(run).X, expected.X, atol=1e-3)


def save_tiny_model(seed):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("dinov2", hidden_size=8, num_hidden_layers=4, num_attention_heads=2)
    transformers.AutoModel.from_config(config).save_pretrained("model")


def test_pretrained_encoder_feeds_measurements_and_its_weights_are_checked():
    save_tiny_model(seed=0)
    Toy.make().write_plain()
    run = oc.train(plates="tiles", pretrained="model", steps=2, batch_size=32, crop=32)
    Path("model").rename("moved")
    cached = oc.embed(run)  # The cache makes the encoder unnecessary.
    names = json.loads(cached.uns["opscorrect"])["measurements"]
    assert cached.obsm["measurements"][:, names.index("pretrained_component0")].std() > 0.5
    Path("moved").rename("model")
    (run.path / "features.npy").unlink()
    np.testing.assert_allclose(oc.embed(run).X, cached.X, atol=1e-2)
    shutil.rmtree("model")
    save_tiny_model(seed=1)
    with pytest.raises(oc.InputError, match=run.manifest["pretrained"]["weights_digest"]):
        oc.embed(run)


@pytest.mark.parametrize(
    "options",
    [{"steps": 0}, {"encoder": "filters"}, {"covariate": "crowding"}, {"pretrained": "model"}, {"alpha": "auto"}],
)
def test_paper_recipe_refuses_options_of_the_default(options):
    Toy.make(plates=("1",)).write_plain()
    with pytest.raises(oc.InputError, match=f"--{next(iter(options))}.*default recipe"):
        oc.train(plates="tiles", recipe="paper", **options)
