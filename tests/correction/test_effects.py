import numpy as np

from opscorrect.correction.effects import Effects, Sample


def test_environment_centers_exclude_effects_of_sub_libraries():
    """Two sub-libraries share only controls, and all genes of one shift the value in the same direction."""
    rng = np.random.default_rng(0)
    env = rng.integers(0, 4, 40_000)
    target = np.where(rng.random(40_000) < 0.1, 0, 1 + 10 * (env // 2) + rng.integers(0, 10, 40_000))
    batch_effects = np.array([0, 3, -2, 1.0])
    gene_effects = np.r_[0, np.full(10, 5.0), np.zeros(10)]
    values = (batch_effects[env] + gene_effects[target] + rng.normal(size=40_000))[:, None]
    sample = Sample(np.arange(40_000), env, target, np.zeros(4, int))
    centers = Effects.fit(values, sample, 21).estimate_environments(values, sample)[0][:, 0]
    np.testing.assert_allclose(centers - centers[0], batch_effects, atol=0.1)

    design = np.hstack([np.eye(4)[env], np.eye(21)[target][:, 1:]])
    expected = np.linalg.lstsq(design, values[:, 0])[0][:4]
    np.testing.assert_allclose(centers - centers[0], expected - expected[0], atol=0.03)
