from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from tables import make_feature_table

import opscorrect as oc
from opscorrect.baselines import BASELINES
from opscorrect.choices import BASELINE_NAMES
from opscorrect.simulation.truth import TRAITS


def test_baseline_names_in_help_match_the_implementations():
    assert set(BASELINE_NAMES) == {*BASELINES, "table"}


def test_embed_with_all_baselines_gives_each_its_expected_behavior(run, run_command):
    run_command("embed", "--run", run.path, "--baseline", "all")
    adata = anndata.read_h5ad("embeddings.h5ad")
    assert set(adata.obsm) == {"measurements", *(f"X_{name}" for name in ("zc", "zs", "raw", *BASELINES))}
    # Chance is 0.25 for the wells and 0.1 for the guides. In so few steps, an autoencoder learns only the brightness.
    assert oc.tl.well_f1(adata, rep="X_features") > 0.9
    for name in ("by_well", "tvn", "harmony", "projection"):
        assert oc.tl.well_f1(adata, rep=f"X_{name}") < 0.7, name
    for name in ("vae", "ivae", "mcvae"):
        assert oc.tl.well_f1(adata, rep=f"X_{name}") > 0.5, name
    for name in ("paper0", "paper1"):
        assert oc.tl.guide_map(adata, rep=f"X_{name}") > 0.15, name


@pytest.fixture(scope="module")
def table_embeddings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baselines")
    make_feature_table(effect=3, cells=300, width=12, controls=200).to_parquet(directory / "table.parquet")
    run = oc.train(features=directory / "table.parquet", steps=0, out=directory / "run")
    return oc.embed(run, baseline=["tvn", "by_well", "projection"])


def test_tvn_centers_and_whitens_the_controls_of_each_well(table_embeddings):
    obs = table_embeddings.obs
    for well in obs.well.unique():
        controls = table_embeddings.obsm["X_tvn"][obs.is_control & (obs.well == well)]
        np.testing.assert_allclose(controls.mean(0), 0, atol=0.01)
        assert np.ptp(np.linalg.eigvalsh(np.cov(controls.T))) < 0.25


def test_projection_spans_the_discriminants_of_scikit_learn(table_embeddings):
    standardized = table_embeddings.obsm["X_by_well"]
    training = table_embeddings[table_embeddings.obs.split == "train"]
    model = LinearDiscriminantAnalysis(n_components=5).fit(training.obsm["X_by_well"], training.obs.gene)
    expected = model.transform(standardized)
    actual = table_embeddings.obsm["X_projection"][:, -5:]
    assert subspace_angles(actual - actual.mean(0), expected - expected.mean(0)).max() < 0.05


def test_table_baseline_embeds_the_cell_table_features_only_on_request(run, screen):
    traits = pd.read_parquet(screen / "truth/cells.parquet")[list(TRAITS)]
    cells = pd.read_parquet(screen / "cells.parquet").join(traits.add_prefix("Cells_Texture_"))
    cells.sample(frac=1, random_state=0).to_parquet("wide.parquet")
    inputs = {"plates": screen / "plates.zarr", "cells": "wide.parquet"}
    assert "X_table" not in oc.embed(run, out="plain.h5ad", **inputs).obsm
    adata = oc.embed(run, baseline="table", out="wide.h5ad", **inputs)
    # The traits are found again in their shuffled rows: a linear fit recovers them, apart from their well effects.
    expected = cells.set_index(["well", "tile", "label"]).filter(like="Cells_Texture_")
    expected = expected.loc[list(zip(adata.obs.well, adata.obs.tile.astype(int), adata.obs.label, strict=True))]
    assert LinearRegression().fit(adata.obsm["X_table"], expected).score(adata.obsm["X_table"], expected) > 0.9


@pytest.mark.parametrize(("name", "message"), [("combat", "combat"), ("table", "found no cell table")])
def test_embed_with_unavailable_baseline_fails_without_output(run, run_failing_command, name, message):
    assert message in run_failing_command("embed", "--run", run.path, "--baseline", name)
    assert not Path("embeddings.h5ad").exists()
