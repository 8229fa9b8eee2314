import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import uniform
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from tables import as_anndata, make_feature_table

import opscorrect as oc
from opscorrect.stats.umap_layout import compute_umap


@pytest.fixture
def ax():
    return Figure().subplots()


def test_corum_plot_uses_last_scored_file_and_has_its_area(embeddings, screen):
    adata = anndata.read_h5ad(embeddings)
    with pytest.raises(oc.UndefinedScore, match="No complex file"):
        oc.pl.corum(adata)
    score = oc.tl.corum_auprc(adata, screen / "complexes.tsv")
    ax = oc.pl.corum(adata)
    recall, precision = ax.lines[0].get_data()
    assert np.diff(recall) @ precision[1:] == pytest.approx(score)
    plt.close(ax.figure)


def test_plots_of_anndata_draw_on_given_axes(embeddings, screen):
    adata = anndata.read_h5ad(embeddings)
    for name in ("agreement", "complexes", "hits", "moved", "scores", "tradeoff", "training"):
        ax = Figure().subplots()
        assert getattr(oc.pl, name)(adata, ax=ax, corum=screen / "complexes.tsv") is ax
        assert ax.has_data()
    assert not plt.get_fignums()


def test_plot_of_evaluation_refuses_other_labels(ax):
    evaluation = oc.evaluate(as_anndata(make_feature_table(6, 40, 5).drop(columns="well")))
    with pytest.raises(oc.InputError, match="fixed env"):
        oc.pl.scores(evaluation, env="plate", ax=ax)
    with pytest.raises(oc.InputError, match="X_pca was not evaluated"):
        oc.pl.scores(evaluation, rep="X_pca", ax=ax)


def test_calibration_plot_shows_decoy_p_values_against_uniform_quantiles(ax):
    profiles = oc.profiles(as_anndata(make_feature_table(20, 40, 5)))
    expected, observed = 10 ** -oc.pl.calibration(profiles, ax=ax).collections[-1].get_offsets().T
    np.testing.assert_allclose(observed, np.sort(profiles.calibration.p_value))
    np.testing.assert_allclose(expected, uniform.ppf(np.linspace(0, 1, len(observed) + 2)[1:-1]))


def test_plate_plot_shows_shifted_well_at_its_position(ax):
    table = make_feature_table(10, 600, 6, effect=0, wells=1)
    table["well"] = np.resize(["B02", "B03", "B10", "D02", "D03", "D10"], len(table))
    table.loc[table.well == "D03", "shape0"] += 20
    grid = oc.pl.plate(as_anndata(table), ax=ax).collections[0].get_array()
    np.testing.assert_allclose(grid, [[1.2, 1.2, 1.2], [1.2, 6, 1.2]], rtol=0.1)


def test_umap_gives_each_of_34_wells_distinct_marker(ax):
    oc.pl.umap(as_anndata(make_feature_table(10, 20, 5, wells=34)), ax=ax)
    markers = ax.get_legend().legend_handles
    styles = {(marker.get_facecolor().tobytes(), marker.get_paths()[0].vertices.tobytes()) for marker in markers}
    assert len(styles) == 34


def test_surroundings_plot_finds_only_planted_effects(ax):
    rng = np.random.default_rng(0)
    table = make_feature_table(10, 400, 6, effect=0, wells=2)
    table = table.assign(tile=table.index % 5, y=rng.random(len(table)) * 900, x=rng.random(len(table)) * 900)
    table["shape0"] = rng.normal(size=len(table)) + (table.y - 450) / table.y.std()
    table["shape1"] = rng.normal(size=len(table)) + 2 * (table.tile - 2) / table.tile.std()
    oc.pl.surroundings(as_anndata(table), ax=ax)
    widths = {label.get_text(): bar.get_width() for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)}
    expected = dict.fromkeys(["Column in the tile", "Distance from its center", "Crowding"], 0)
    assert widths == pytest.approx(expected | {"Tile": 0.8, "Row in the tile": 0.5}, abs=0.04)


def test_umap_preserves_neighbors_of_digits():
    digits = load_digits().data
    assert trustworthiness(digits, compute_umap(digits), n_neighbors=15) > 0.98


@pytest.mark.slow
def test_swap_moves_well_with_zs_and_planted_trait_with_zc():
    # With this seed, the wells' nuclear backgrounds differ widely, and not in step with their gains.
    screen = oc.simulate("screen", cells=3000, genes=16, wells=4, gene_effect=3, tile_size=512, seed=13)
    run = oc.train(plates=screen / "plates.zarr", env="well", steps=60, batch_size=256, device="cpu")
    swaps = oc.swap(run, pairs=400, steps=300, device="cpu")
    wells = pd.read_parquet(screen / "truth/wells.parquet").set_index("well").loc[swaps.cells.well]
    truth = pd.read_parquet(screen / "truth/cells.parquet").astype({"tile": str}).set_index(["well", "tile", "label"])
    cells = truth.loc[pd.MultiIndex.from_frame(swaps.cells[["well", "tile", "label"]])]
    reconstructions = swaps.reconstructions[:, 0]
    with_other_zs = swaps.swapped[:, 0]
    with_other_zc = swaps.swapped[:, 1]

    def correlate_change(measure, crops, planted_values):
        planted_change = np.diff(np.asarray(planted_values).reshape(400, 2, -1), axis=1)
        return np.corrcoef((measure(crops) - measure(reconstructions)).ravel(), planted_change.ravel())[0, 1]

    def measure_backgrounds(crops):
        return np.percentile(crops, 2, axis=(-2, -1))

    def measure_nuclear_background(crops):
        """In a crowded well, the background is visible only in the nuclear stain."""
        return measure_backgrounds(crops)[:, 0]

    def measure_brightness(crops):
        return np.log(crops.mean((-2, -1)) - measure_backgrounds(crops))

    def measure_nucleus_area(crops):
        center = crops[:, 0, 8:24, 8:24] - measure_backgrounds(crops)[:, 0, None, None]
        return center.sum((1, 2)) / center[:, 6:10, 6:10].mean((1, 2))

    for measure, planted_values in (
        (measure_brightness, np.log(np.stack(wells.gain))),
        (measure_nuclear_background, np.stack(wells.background)[:, 0]),
    ):
        assert correlate_change(measure, with_other_zs, planted_values) > 0.7
        assert abs(correlate_change(measure, with_other_zc, planted_values)) < 0.3
    assert correlate_change(measure_nucleus_area, with_other_zc, cells.nucleus_area) > 0.35
    assert abs(correlate_change(measure_nucleus_area, with_other_zs, cells.nucleus_area)) < 0.2


def test_swap_command_writes_image_and_protects_it(run, run_command, run_failing_command):
    arguments = ("swap", "--run", run.path, "--steps", 2, "--gene", "GENE0002")
    run_command(*arguments)
    assert Image.open("swap.png").convert("L").entropy() > 2
    assert "already up to date" in run_command(*arguments)
    assert "--force" in run_failing_command(*arguments, "--pairs", 2)
    assert "TP53" in run_failing_command(*arguments, "--gene", "TP53", "--out", "other.png")
