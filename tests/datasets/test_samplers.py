import numpy as np
import pytest

from opscorrect.datasets.samplers import EpochSampler, GeneSampler, WellSampler


def draw_batches(sampler, batch_count):
    generator = np.random.default_rng(0)
    return np.stack([sampler(generator) for _ in range(batch_count)])


def test_gene_sampler_matches_numpy_draw_without_replacement():
    rng = np.random.default_rng(0)
    sizes = np.array([20, 30, 50, 100, 200, 600])
    target = rng.permutation(np.repeat(np.arange(6), sizes))
    rows = draw_batches(GeneSampler(target * 0, target, 3, 16), 2000)
    assert all(len(set(batch)) == 48 for batch in rows)
    chosen = target[rows].reshape(2000, 3, 16)
    assert (chosen == chosen[..., :1]).all()
    expected = np.concatenate([rng.choice(6, 3, replace=False, p=sizes / sizes.sum()) for _ in range(10_000)])
    np.testing.assert_allclose(np.bincount(chosen.ravel()) / chosen.size, np.bincount(expected) / 30_000, atol=0.015)
    gene_counts = np.bincount(rows.ravel())[target == 2]
    assert gene_counts.std() < 1.3 * np.sqrt(gene_counts.mean())


def test_well_sampler_draws_same_genes_from_two_wells_and_cells_uniformly():
    rng = np.random.default_rng(0)
    env = rng.integers(0, 5, 5000)
    target = rng.integers(0, 20, 5000)
    rows = draw_batches(WellSampler(env, target, 8, 16), 2000)
    wells = env[rows].reshape(2000, 2, -1)
    genes = target[rows].reshape(2000, 2, -1)
    assert (wells == wells[..., :1]).all()
    assert (wells[:, 0] != wells[:, 1]).all()
    assert (genes[:, 0] == genes[:, 1]).all()
    counts = np.bincount(rows.ravel(), minlength=5000)
    assert counts.min() > 0
    assert counts.std() < 0.3 * counts.mean()


def test_well_sampler_pairs_wells_of_one_sub_library():
    rng = np.random.default_rng(0)
    env = rng.integers(0, 6, 6000)
    target = np.where(rng.random(6000) < 0.1, 0, 1 + 10 * (env // 3) + rng.integers(0, 10, 6000))
    libraries = env[draw_batches(WellSampler(env, target, 8, 16), 300)] // 3
    assert np.mean(libraries[:, 0] == libraries[:, -1]) > 0.98


@pytest.mark.parametrize("sampler_type", [GeneSampler, WellSampler])
@pytest.mark.parametrize("targets", [2, 40])
def test_samplers_fill_batch_from_few_genes_or_single_cells(sampler_type, targets):
    env = np.arange(40) // 10
    target = np.arange(40) % targets
    rows = draw_batches(sampler_type(env, target, 8, 16), 200)
    assert rows.shape == (200, 128)
    assert set(rows.ravel()) == set(range(40))


@pytest.mark.parametrize("cell_count", [40, 6400, 6395])
def test_epoch_sampler_draws_each_cell_once_in_an_epoch_from_few_environments(cell_count):
    rng = np.random.default_rng(0)
    env = rng.integers(20, size=cell_count)
    sampler = EpochSampler(env, rng.integers(50, size=cell_count), 16, 16)
    batches = np.stack([sampler.draw_step(0, step) for step in range(50)])
    assert batches.shape == (50, 256)
    epoch_length = 16 * int(np.ceil(cell_count / 16))
    first, second = batches.ravel()[: 2 * epoch_length].reshape(2, -1)
    assert set(first) == set(second) == set(range(cell_count))
    np.testing.assert_array_equal(sampler.draw_step(0, 3), batches[3])
    if cell_count > 256:
        assert np.mean(first == second) < 0.1
        assert np.mean([len(set(env[batch])) for batch in batches]) < 7
