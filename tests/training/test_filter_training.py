"""Filters learn a structure that no fixed feature can see, and are dropped where there is none."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import opscorrect as oc
from opscorrect.runs.recipes import choose_recipe

CELL_COUNT = 3200
SIZE = 16


def write_chiral_screen(has_effect):
    """Each cell has a triangle of spots in three channels. Even genes mirror it, and fixed features ignore flips."""
    rng = np.random.default_rng(0)
    guide = rng.integers(64, size=CELL_COUNT)
    is_mirrored = guide // 4 % 2 == 0 if has_effect else rng.random(CELL_COUNT) < 0.5
    angles = 2 * np.pi * (rng.random((CELL_COUNT, 1)) + np.where(is_mirrored, -1, 1)[:, None] * np.arange(3) / 3)
    centers = 1.3 * np.exp(1j * angles) + rng.uniform(-2.5, 2.5, (CELL_COUNT, 2)) @ [[1], [1j]]
    axis = np.arange(SIZE) - (SIZE - 1) / 2
    spots = np.exp(-0.5 * np.abs(axis[:, None] + 1j * axis - centers[..., None, None]) ** 2)
    np.save("crops.npy", rng.normal(1000 + 250 * spots, 100).astype(np.uint16))
    genes = np.where(guide < 60, np.char.add("G", (guide // 4).astype(str)), "nontargeting")
    labels = {
        "well": rng.choice(["A1", "A2"], CELL_COUNT),
        "gene": genes,
        "guide": np.char.add("sg", guide.astype(str)),
    }
    pd.DataFrame(labels).to_csv("cells.csv", index=False)
    return oc.ingest(crops="crops.npy", cells="cells.csv")


def score_held_out_guides(adata):
    is_mirrored = (adata.obs.guide.astype(str).str[2:].astype(int) // 4 % 2 == 0).to_numpy()
    is_training = (adata.obs.split == "train").to_numpy()
    direction = adata.X[is_training & is_mirrored].mean(0) - adata.X[is_training & ~is_mirrored].mean(0)
    return roc_auc_score(is_mirrored[~is_training], adata.X[~is_training] @ direction)


def test_filters_learn_a_chiral_structure(monkeypatch):
    monkeypatch.setattr("opscorrect.runs.recipes._FILTER_COUNT", 8)  # Among many, some match it without training.
    crops = write_chiral_screen(has_effect=True)
    fixed = oc.train(crops=crops, out="fixed")
    assert "fewer than 100,000 cells" in fixed.network["reason"]
    assert score_held_out_guides(oc.embed(fixed)) < 0.6
    untrained = oc.train(crops=crops, steps=1, batch_size=128, learning_rate=1e-9, out="untrained")
    run = oc.train(crops=crops, steps=100, batch_size=128)
    adata = oc.embed(run)
    assert run.network["is_used"]
    assert run.history.content.iloc[-1] < run.history.content.iloc[0]
    errors = [1 - score_held_out_guides(embedded) for embedded in (adata, oc.embed(untrained))]
    assert errors[0] < min(0.02, errors[1] / 2)
    genes = oc.profiles(adata).genes
    genes = genes[~genes.obs.is_control]
    is_mirrored = genes.obs.gene.astype(str).str[1:].astype(int) % 2 == 0
    assert roc_auc_score(is_mirrored, genes.obsm["X_pca"][:, 0]) in (0, 1)


def test_training_of_filters_stops_early_on_noise(monkeypatch):
    monkeypatch.setattr("opscorrect.runs.recipes.MIN_FILTER_CELL_COUNT", 0)
    run = oc.train(crops=write_chiral_screen(has_effect=False), batch_size=64)
    assert (run.network["is_used"], run.network["steps"]) == (False, run.recipe.steps // 2)


@pytest.mark.parametrize(
    ("cell_count", "uses_gpu", "filter_count", "is_trained"),
    [
        (35_000, True, 64, False),
        (500_000, True, 64, True),
        (26_000_000, False, 64, True),
        (26_000_000, True, 128, True),
    ],
)
def test_size_of_the_network_follows_the_screen_and_the_device(cell_count, uses_gpu, filter_count, is_trained):
    recipe = choose_recipe("default", cell_count, has_images=True, uses_gpu=uses_gpu)
    assert recipe.build_model(4, 32, torch.device("cpu")).network_count == filter_count
    assert (recipe.steps > 0) == is_trained
