import numpy as np
import pandas as pd
import pytest

from opscorrect.metrics.mixing import compute_knn_mixing
from opscorrect.stats.linalg import estimate_gene_covariance
from opscorrect.stats.moments import Moments


@pytest.mark.parametrize("seed", range(3))
def test_streamed_moments_match_least_squares_on_dummies(seed):
    rng = np.random.default_rng(seed)
    unit = rng.integers(-1, 12, 900)
    group = (unit + rng.integers(0, 3, 900)) % 5
    values = 1e4 + rng.normal(size=(900, 4)) + rng.normal(size=(5, 4))[group] + rng.normal(size=(13, 4))[unit]
    moments = Moments.from_blocks(np.array_split(values, 7), unit, group, 12)
    values, group, unit = values[unit >= 0], group[unit >= 0], unit[unit >= 0]
    np.testing.assert_allclose(moments.means + moments.mean, pd.DataFrame(values).groupby(unit).mean())
    dummies = np.hstack([np.eye(12)[unit], np.eye(5)[group][:, 1:]])
    fit = np.linalg.lstsq(dummies, values, rcond=None)[0]
    adjusted = moments.remove_group_effects()
    np.testing.assert_allclose(adjusted.means - adjusted.means[0], fit[:12] - fit[0], atol=0.01)
    np.testing.assert_allclose(adjusted.within, np.cov((values - dummies @ fit).T, ddof=12), atol=0.02)


def test_products_of_a_wide_matrix_match_numpy():
    values = np.random.default_rng(0).normal(size=(50, 250))
    moments = Moments.from_blocks(np.array_split(values, 3), np.zeros(50, int), np.zeros(50, int), 1)
    np.testing.assert_allclose(moments.products / 49, np.cov(values.T), atol=1e-12)
    selected = moments.select_features(np.array([200, 3]))
    np.testing.assert_allclose(selected.products / 49, np.cov(values[:, [200, 3]].T), atol=1e-12)
    np.testing.assert_allclose(selected.means[0] + selected.mean, values[:, [200, 3]].mean(0))


def test_gene_covariance_excludes_guide_specific_variance():
    rng = np.random.default_rng(0)
    gene = np.repeat(np.arange(5000), 3)
    means = (rng.normal(size=(5000, 2)) * [2, 0])[gene] + rng.normal(size=(15_000, 2))
    np.testing.assert_allclose(
        estimate_gene_covariance(means, rng.integers(5, 50, 15_000), gene), np.diag([4, 0]), atol=0.2
    )


def test_mixing_given_the_gene_allows_for_confounded_wells():
    rng = np.random.default_rng(0)
    gene = rng.integers(0, 4, 3000)
    env = 2 * (gene // 2) + rng.integers(0, 2, 3000)
    points = rng.normal(size=(3000, 4)) + 6 * np.eye(4)[gene]
    assert compute_knn_mixing(points, env) < 0.55
    assert compute_knn_mixing(points, env, strata=gene) == pytest.approx(1, abs=0.02)
    assert compute_knn_mixing(points + 9 * (env % 2)[:, None], env, strata=gene) < 0.55


@pytest.mark.parametrize("seed", range(5))
def test_gene_covariance_of_noise_is_none(seed):
    means = np.random.default_rng(seed).normal(size=(400, 64))
    assert estimate_gene_covariance(means, np.full(400, 30), np.arange(400) // 4) is None
