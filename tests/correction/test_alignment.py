import numpy as np
import pytest
from pooled_tables import embed_table, make_pooled_table, train_on_table

import opscorrect as oc
from opscorrect.correction.alignment import fit_alignment


def align_cells(z, env, cell_class):
    return fit_alignment(z, env, cell_class, np.zeros(env.max() + 1, int)).transform_cells(z, env)


def test_alignment_equalizes_covariances_of_wells_with_one_mix():
    rng = np.random.default_rng(0)
    env = np.arange(12_000) % 3
    z = np.einsum("ni,nij->nj", rng.normal(size=(12_000, 6)), (np.eye(6) + 0.2 * rng.normal(size=(3, 6, 6)))[env])
    aligned = align_cells(z, env, rng.integers(0, 20, 12_000))
    before, after = (np.ptp([np.cov(values[env == index].T) for index in range(3)], axis=0) for values in (z, aligned))
    assert after.max() < 0.15 * before.max()


def test_alignment_of_identical_wells_adds_almost_no_noise():
    rng = np.random.default_rng(0)
    env = np.arange(4000) % 8
    z = rng.normal(size=(4000, 32))
    matrices = fit_alignment(z, env, 0 * env, np.zeros(8, int)).matrices
    sampling_error = np.sum((np.cov(z[env == 0].T) - np.eye(32)) ** 2) / 4
    assert np.sum((matrices - np.eye(32)) ** 2) / 8 < 0.1 * sampling_error


def test_alignment_keeps_mean_and_variance_of_a_sub_library():
    rng = np.random.default_rng(0)
    env = np.arange(16_000) % 4
    is_control = rng.random(16_000) < 0.1
    cell_class = np.where(is_control, 0, 1 + 10 * (env // 2) + rng.integers(0, 10, 16_000))
    z = rng.normal(size=(16_000, 4))
    z[cell_class > 10, 0] = 3 * z[cell_class > 10, 0] + 2
    aligned = align_cells(z, env, cell_class)
    for cells in (is_control & (env < 2), is_control & (env >= 2), cell_class > 10):
        assert aligned[cells, 0].mean() == pytest.approx(z[cells, 0].mean(), abs=0.1)
        assert aligned[cells, 0].std() == pytest.approx(z[cells, 0].std(), rel=0.05)


def test_alignment_leaves_wells_of_unique_classes_unchanged():
    env = np.arange(2000) % 4
    z = np.random.default_rng(0).normal(size=(2000, 5)) * (1 + env[:, None]) + env[:, None]
    np.testing.assert_allclose(align_cells(z, env, env), z, atol=1e-3)


def test_correlation_that_differs_by_well_is_removed_from_held_out_cells_and_new_wells():
    def make_table(seed):
        table = make_pooled_table(seed=seed)
        sign = np.where(table.well.isin(["A1", "A2"]), 1, -1)
        return table.assign(shape1=table.shape1 + sign * table.shape0, shape3=table.shape3 + sign * table.shape2)

    run = train_on_table(make_table(0))
    for adata in (oc.embed(run), embed_table(run, make_table(1))):
        adata.obsm["X_standardized"] = adata.obsm["measurements"]
        assert oc.tl.knn_mixing(adata, rep="X_standardized", held_out=True) < 0.8
        assert oc.tl.knn_mixing(adata, held_out=True) > 0.92
