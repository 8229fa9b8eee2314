import json
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
from tables import make_feature_table
from toy import Toy

import opscorrect as oc


@pytest.fixture(scope="module")
def adata(embeddings):
    return anndata.read_h5ad(embeddings)


@pytest.fixture(scope="module")
def new_screen(tmp_path_factory):
    """A screen whose plate, wells and cell ids have the same names as those of the training screen."""
    directory = tmp_path_factory.mktemp("new")
    return oc.simulate(directory, cells=2000, genes=16, wells=4, gene_effect=3, tile_size=512, seed=8)


def embed_cell_table(run, screen, cells):
    cells.to_csv("selected.csv")
    return oc.embed(run, plates=screen / "plates.zarr", cells="selected.csv", device="cpu")


def test_embed_writes_every_cell_with_its_columns(adata, screen):
    cells = pd.read_parquet(screen / "cells.parquet")
    obs = adata.obs.loc[cells.plate + "/" + cells.well + "/" + cells.tile.astype(str) + "/" + cells.label.astype(str)]
    assert len(obs) == adata.n_obs
    for name in ("y", "x", "area", "gene", "guide"):
        assert list(obs[name].dropna()) == list(cells[name].dropna())
        assert list(obs[name].isna()) == list(cells[name].isna())
    assert list(obs.is_control) == list(cells.gene == "nontargeting")
    assert set(obs.split) == {"train", "held_out"}
    assert set(obs.qc_reason) == {"", "tile_edge"}
    manifest = json.loads(adata.uns["opscorrect"])
    assert manifest["version"] == oc.__version__
    widths = {key: values.shape[1] for key, values in adata.obsm.items()}
    assert widths == {"X_zc": 64, "X_zs": 64, "X_raw": 50, "measurements": len(manifest["measurements"])}
    assert {values.dtype.name for values in adata.obsm.values()} == {"float32"}
    np.testing.assert_array_equal(adata.X, adata.obsm["X_zc"])


def test_editing_x_in_place_leaves_x_zc_unchanged(embeddings, adata):
    backed = anndata.read_h5ad(shutil.copy(embeddings, "copy.h5ad"), backed="r+")
    backed.X[:] = 0
    backed.file.close()
    edited = anndata.read_h5ad("copy.h5ad")
    assert not edited.X.any()
    np.testing.assert_array_equal(edited.obsm["X_zc"], adata.X)


def test_embeddings_survive_anndata_round_trip(adata):
    adata[:600].copy().write_h5ad("subset.h5ad")
    subset = anndata.read_h5ad("subset.h5ad")
    assert list(subset.obs_names) == list(adata.obs_names[:600])
    assert subset.uns["opscorrect"] == adata.uns["opscorrect"]


def test_zc_encodes_genes_and_zs_encodes_wells(adata):
    assert oc.tl.guide_map(adata, held_out=True) > 2 * oc.tl.guide_map(adata, rep="X_zs", held_out=True)
    assert oc.tl.well_f1(adata) < 0.35
    assert min(oc.tl.well_f1(adata, rep=key) for key in ("X_zs", "X_raw")) > 0.8


def test_embedding_is_independent_of_other_rows(run, adata, screen):
    subset = embed_cell_table(run, screen, pd.read_parquet(screen / "cells.parquet").sample(frac=0.3, random_state=0))
    assert list(subset.obs.split) == list(adata.obs.split[subset.obs_names])
    for key, values in subset.obsm.items():
        np.testing.assert_allclose(values, adata[subset.obs_names].obsm[key], atol=1e-5)


def test_new_plates_are_corrected_in_any_row_order(run, new_screen):
    cells = pd.read_parquet(new_screen / "cells.parquet")
    new = embed_cell_table(run, new_screen, cells)
    assert set(new.obs.split) == {"new"}
    assert oc.tl.well_f1(new) < 0.4 < 0.8 < oc.tl.well_f1(new, rep="X_raw")
    shuffled = embed_cell_table(run, new_screen, cells.sample(frac=1, random_state=0))
    np.testing.assert_array_equal(shuffled[new.obs_names].X, new.X)


def test_new_plates_without_labels_are_corrected(run, new_screen):
    cells = pd.read_parquet(new_screen / "cells.parquet").drop(columns=["gene", "guide"])
    new = embed_cell_table(run, new_screen, cells)
    assert new.obs.gene.isna().all()
    assert oc.tl.well_f1(new) < 0.35


@pytest.fixture
def table():
    """A feature table, with a run that was trained on it."""
    table = make_feature_table(genes=12, cells=120, width=8, controls=24)
    table.to_parquet("training.parquet")
    oc.train(features="training.parquet", steps=0)
    return table


def embed_feature_table(table, **options):
    table.to_parquet("new.parquet")
    return oc.embed(features="new.parquet", **options)


def test_effect_common_to_new_sub_library_is_not_removed_as_batch_effect(table):
    library = table.query("well == 'A1'").assign(well="B1", gene=table.gene.str.replace("G0", "NEW"))
    is_control = (library.gene == "nontargeting").to_numpy()
    before = embed_feature_table(library)
    after = embed_feature_table(library.assign(shape0=library.shape0 + 3 * ~is_control))
    shifts = after.X - before.X
    # A third of the cells are controls. Centered on all cells, they would move twice as far as the others.
    assert np.linalg.norm(shifts[is_control].mean(0)) < 0.25 * np.linalg.norm(shifts[~is_control].mean(0))
    with pytest.raises(oc.InputError, match="would erase its biology"):
        embed_feature_table(library.assign(gene="NEW1"))


def test_new_column_between_wells_needs_env(table):
    new_table = table.assign(donor=table.well.isin(["A1", "A2"]).map({True: "d1", False: "d2"}))
    with pytest.raises(oc.InputError, match="donor"):
        embed_feature_table(new_table)
    assert embed_feature_table(new_table, env="donor").obs.env.nunique() == 4


def test_other_channel_count_is_refused_before_extraction(run, run_failing_command, tmp_path):
    Toy.make().write_plain()
    message = run_failing_command("embed", "--run", run.path, "--plates", "tiles")
    assert "trained on 4 channels" in message
    assert "have 3" in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cells.csv", "tiles"]


def test_small_disk_is_refused_before_embedding(run, embeddings, run_failing_command, monkeypatch, tmp_path):
    usage = shutil.disk_usage(".")._replace(free=embeddings.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "embeddings.h5ad: it needs" in run_failing_command("embed", "--run", run.path)
    assert not list(tmp_path.iterdir())
