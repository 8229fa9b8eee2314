"""Effects of the tile, the position in it and other covariates."""

import numpy as np
import pytest
from pooled_tables import embed_table, get_measurements, make_pooled_table, train_on_table
from scipy.spatial.distance import cdist
from toy import Toy

import opscorrect as oc
from opscorrect.cells.covariates import Covariates


def add_local_effects(table, seed):
    tile = table.groupby(["well", "tile"]).ngroup()
    squared_radius = ((table.y - 500) ** 2 + (table.x - 500) ** 2) / 500**2
    tile_effect = np.random.default_rng(seed).normal(size=tile.max() + 1)[tile]
    return table.assign(shape5=table.shape5 + tile_effect, shape6=table.shape6 + 2 * squared_radius)


def compute_tile_variance(cells, column):
    return cells.groupby(["well", "tile"], observed=True)[column].mean().var() / cells[column].var()


def test_tile_and_position_effects_are_removed_from_held_out_cells_and_new_wells():
    table = add_local_effects(make_pooled_table(), seed=0)
    assert compute_tile_variance(table, "shape5") > 0.3
    run = train_on_table(table)
    new_table = add_local_effects(make_pooled_table(seed=1), seed=1)
    for adata in (oc.embed(run), embed_table(run, new_table)):
        is_in_sample = adata.obs.get("fits_statistics", adata.obs.split == "train")
        cells = get_measurements(adata)[~is_in_sample]
        assert compute_tile_variance(cells, "shape5") < 0.05
        assert abs(np.corrcoef(np.hypot(cells.y - 500, cells.x - 500), cells.shape6)[0, 1]) < 0.08


def test_subset_of_training_cells_has_unchanged_embeddings():
    run = train_on_table(add_local_effects(make_pooled_table(), seed=0), covariate="crowding")
    whole = oc.embed(run)
    subset = oc.embed(run, query="gene == 'G002' and well != 'A1'")
    np.testing.assert_allclose(subset.X, whole[subset.obs_names].X, atol=1e-5)


@pytest.mark.parametrize("is_new", [False, True])
def test_tile_correction_keeps_effect_of_gene_that_fills_its_tiles(is_new):
    def make_table(seed):
        table = add_local_effects(make_pooled_table(effect=0, seed=seed), seed)
        is_spotted = table.gene == "G001"
        return table.assign(
            tile=table.tile.mask(is_spotted, 99), shape5=table.shape5.mask(is_spotted, table.shape0 + 3)
        )

    run = train_on_table(make_table(0))
    cells = get_measurements(embed_table(run, make_table(1)) if is_new else oc.embed(run))
    # The standard deviation of the uncorrected feature is about 1.5.
    assert cells.query("gene == 'G001'").shape5.mean() - cells.query("is_control").shape5.mean() > 1.5


def test_numeric_covariate_is_removed_only_on_request():
    table = make_pooled_table()
    table["confluence"] = np.random.default_rng(1).normal(size=len(table)) + table.well.str[1].astype(int)
    table["shape0"] += table.confluence
    correlations = {}
    for name, options in {"kept": {"exclude": "confluence"}, "removed": {"covariate": "confluence"}}.items():
        cells = get_measurements(oc.embed(train_on_table(table, name, **options)))
        correlations[name] = cells.query("well == 'A1'")[["confluence", "shape0"]].astype(float).corr().iloc[0, 1]
        assert cells.groupby("well", observed=True).shape0.mean().std() < 0.05
    assert abs(correlations["removed"]) < 0.08 < 0.5 < correlations["kept"]


def test_covariate_column_is_read_for_images_and_new_tables():
    Toy.make().write_plain().cells.assign(Cells_AreaShape_Area=lambda cells: cells.label).to_csv("cells.csv")
    run = oc.train(plates="tiles", covariate="Cells_AreaShape_Area", steps=0, alpha=1, crop=16)
    assert np.isfinite(oc.embed(run).X).all()

    run = train_on_table(make_pooled_table(cell_count=2000), covariate="shape7")
    new_table = make_pooled_table(cell_count=2000, seed=1)
    assert embed_table(run, new_table).obsm["measurements"].shape == (2000, 7)
    with pytest.raises(oc.InputError, match="shape7"):
        embed_table(run, new_table.drop(columns="shape7"), "incomplete")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariate": "absent"}, "absent"),
        ({"covariate": "guide"}, "--covariate guide must be numeric"),
        ({"covariate": "empty"}, "--covariate empty"),
    ],
)
def test_unusable_covariate_is_refused(options, message):
    with pytest.raises(oc.InputError, match=message):
        train_on_table(make_pooled_table(cell_count=500).assign(empty=np.nan), **options)


def test_crowding_counts_excluded_cells_and_matches_brute_force():
    table = make_pooled_table(cell_count=600, well_count=2).assign(plate="1")
    table = table.astype(dict.fromkeys(["plate", "well", "tile"], "category"))
    covariates = Covariates.from_cells(table[:200], table[200:], ["crowding"], {})
    tile = table.groupby(["well", "tile"], observed=True).ngroup().to_numpy()
    distances = np.where(tile[:, None] == tile, cdist(table[["y", "x"]], table[["y", "x"]]), np.inf)
    expected = -np.log(np.sort(distances)[:200, 5])
    np.testing.assert_allclose(covariates.values[:, 0], expected, atol=1e-4)
