"""Neighbor mixing and the probes, against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import zscore
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier

from opscorrect.metrics import probes
from opscorrect.metrics.mixing import compute_knn_mixing


def draw_wells(cell_count, shift):
    rng = np.random.default_rng(0)
    env = rng.choice(5, cell_count, p=[0.45, 0.25, 0.15, 0.1, 0.05])
    points = (shift * rng.normal(size=(5, 8))[env] + rng.normal(size=(cell_count, 8))) @ rng.normal(size=(8, 8))
    return points + 100, env


def compute_probe_f1(points, env, fit=probes.fit_logistic):
    return probes.compute_macro_f1(*probes.run_probe(points, env, fit))


@pytest.mark.parametrize(("cell_count", "shift"), [(500, 0.5), (3003, 0), (3003, 30)])
def test_knn_mixing_matches_scikit_learn_neighbors(cell_count, shift):
    points, env = draw_wells(cell_count, shift)
    neighbors = NearestNeighbors(n_neighbors=30).fit(points).kneighbors(return_distance=False)
    chance = np.mean((np.bincount(env)[env] - 1) / (cell_count - 1))
    assert compute_knn_mixing(points, env) == pytest.approx(chance / np.mean(env[neighbors] == env[:, None]), rel=1e-3)


def test_knn_mixing_of_identical_points_is_one():
    assert compute_knn_mixing(np.ones((2000, 3)), np.arange(2000) // 500) == pytest.approx(1, abs=0.05)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=40))
def test_macro_f1_matches_scikit_learn(pairs):
    truth, predicted = np.array(pairs).T
    assert probes.compute_macro_f1(truth, predicted) == pytest.approx(f1_score(truth, predicted, average="macro"))


@pytest.mark.parametrize("shift", [0, 0.4, 3])
def test_logistic_probe_matches_scikit_learn(shift):
    points, env = draw_wells(3000, shift)
    x = zscore(points)
    is_fitted = probes.draw_stratified_mask(env, 0.6, seed=0)
    assert is_fitted.mean() == pytest.approx(0.6, abs=0.001)
    reference = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=2000).fit(x[is_fitted], env[is_fitted])
    expected = reference.predict(x[~is_fitted])
    tensor = torch.from_numpy(x).float()
    predict = probes.fit_logistic(tensor[is_fitted], torch.from_numpy(env[is_fitted]))
    assert np.mean(predict(tensor[~is_fitted]).numpy() == expected) > 0.99
    expected_f1 = f1_score(env[~is_fitted], expected, average="macro")
    assert compute_probe_f1(points, env) == pytest.approx(expected_f1, abs=0.005)


@pytest.mark.parametrize("std", [1e-1, 1e-3, 1e-5, 0])
def test_logistic_probe_separates_disjoint_wells_of_low_rank(std):
    rng = np.random.default_rng(0)
    well = np.arange(20_000) % 2
    points = rng.normal(size=(2, 64))[well] + std * rng.normal(size=(20_000, 5)) @ rng.normal(size=(5, 64))
    assert compute_probe_f1(points.astype(np.float32), well) == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_probe_finds_wells_that_differ_only_in_variance():
    rng = np.random.default_rng(0)
    env = np.arange(4000) % 4
    points = rng.normal(size=(4000, 8)) * np.exp(0.6 * rng.normal(size=(4, 8)))[env]
    x = zscore(points)
    is_fitted = probes.draw_stratified_mask(env, 0.6, seed=0)
    reference = MLPClassifier((256,), max_iter=60, random_state=0).fit(x[is_fitted], env[is_fitted])
    expected_f1 = f1_score(env[~is_fitted], reference.predict(x[~is_fitted]), average="macro")
    assert compute_probe_f1(points, env, probes.fit_mlp) == pytest.approx(expected_f1, abs=0.03)
    assert compute_probe_f1(points, env) < 0.33 < 0.6 < expected_f1


def test_mlp_probe_finds_wells_in_down_weighted_direction():
    rng = np.random.default_rng(0)
    env = np.arange(2000) % 2
    latent = rng.normal(size=(2000, 6))
    latent[:, 0] = 1e-3 * (latent[:, 0] + 6 * env)
    assert compute_probe_f1(latent @ np.linalg.qr(rng.normal(size=(6, 6)))[0], env, probes.fit_mlp) > 0.98
