"""Each archive holds the input, run and float32 embeddings that a release wrote.

The images are `Toy.make(channels=2)`. The large weight matrices of the `paper`, `resnet18` and 0.3.0 runs are
periodic, so that they compress; the embeddings still depend on every layer.
"""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from toy import Toy

import opscorrect as oc


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def stored(request, monkeypatch):
    monkeypatch.setattr("opscorrect.runs.recipes.has_fast_bfloat16", lambda _: False)
    shutil.unpack_archive(request.param)
    return anndata.read_h5ad("embeddings.h5ad")


def get_measurements(adata):
    names = json.loads(adata.uns["opscorrect"])["measurements"]
    return pd.DataFrame(adata.obsm["measurements"], columns=names)


def test_stored_run_reproduces_stored_embeddings(stored):
    source = {"features": "table.parquet"} if Path("table.parquet").exists() else {}
    actual = oc.embed("run", device="cpu", **source)
    assert list(actual.obs_names) == list(stored.obs_names)
    assert list(actual.obs.split) == list(stored.obs.split)
    for key in stored.obsm.keys() - {"measurements"}:
        np.testing.assert_allclose(actual.obsm[key], stored.obsm[key], atol=2e-3)
    if "measurements" in stored.obsm:
        expected = get_measurements(stored)
        np.testing.assert_allclose(get_measurements(actual)[expected.columns], expected, atol=2e-3)


def test_stored_run_embeds_new_plates(stored):
    if Path("table.parquet").exists():
        table = pd.read_parquet("table.parquet")
        table.assign(well=table.well.str.replace("A", "B")).to_parquet("new.parquet")
        adata = oc.embed("run", features="new.parquet")
    else:
        Toy.make(channels=2, seed=1).write_plain()
        adata = oc.embed("run", plates="tiles")
    assert set(adata.obs.split) == {"new"}
    np.testing.assert_allclose(np.linalg.norm(adata.X, axis=1), 1, rtol=1e-5)


def test_stored_run_has_a_complete_recipe(stored):
    recipe = oc.open_run("run").recipe
    assert recipe.steps == oc.open_run("run").history.step.iloc[-1]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_stored_embeddings_can_be_evaluated_and_profiled(release, run_command):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.zip"))
    assert "knn_mixing" in run_command("evaluate")
    run_command("profiles")
    assert anndata.read_h5ad("profiles/genes.h5ad").n_obs == anndata.read_h5ad("embeddings.h5ad").obs.gene.nunique()
