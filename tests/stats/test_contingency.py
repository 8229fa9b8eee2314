import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score

from opscorrect.stats.contingency import compute_theils_u, find_linked_groups


def test_theils_u_matches_scikit_learn_on_a_dense_table():
    rng = np.random.default_rng(0)
    env = rng.integers(0, 4, 100_000)
    target = env // 2 * 5 + rng.integers(0, 7, len(env))
    information = mutual_info_score(env, target)
    expected = [information / entropy(np.bincount(labels)) for labels in (target, env)]
    assert compute_theils_u(env, target) == pytest.approx(expected, abs=0.002)


def test_theils_u_is_zero_for_sparse_independent_labels_and_one_for_equal_labels():
    rng = np.random.default_rng(0)
    env = rng.integers(0, 24, 5000)
    assert max(compute_theils_u(env, rng.integers(0, 1000, len(env)))) < 0.02
    assert compute_theils_u(env, env) == pytest.approx((1, 1))


def test_find_linked_groups_needs_enough_paired_cells():
    groups = find_linked_groups(np.array([[6, 4, 0], [50, 50, 0], [9, 0, 90]]), 10)
    assert groups[0] == groups[1] != groups[2]
