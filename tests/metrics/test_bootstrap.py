from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from opscorrect.metrics import bootstrap
from opscorrect.metrics.corum import GenePairs


@pytest.fixture
def pairs():
    rng = np.random.default_rng(0)
    profiles = rng.normal(size=(90, 8)) + rng.normal(size=(18, 8)).repeat(5, 0)
    profiles[[1, 7]] = profiles[0]
    partners = [(first, second) for first, second in combinations(range(90), 2) if first // 5 == second // 5]
    return GenePairs.from_profiles(profiles, np.array(partners))


def test_auprc_replicate_matches_scikit_learn_with_pair_weights(pairs):
    first, second = np.triu_indices(90, 1)
    replicates = bootstrap.bootstrap_auprc(pairs, 3)[:10]
    for replicate, draw_counts in zip(replicates, bootstrap.iter_draw_counts(90, 3), strict=False):
        weights = draw_counts[first] * draw_counts[second]
        expected = average_precision_score(pairs.is_positive, pairs.cosine, sample_weight=weights)
        assert replicate == pytest.approx(expected)


def test_auprc_interval_is_unchanged_by_sampling_negatives(pairs, monkeypatch):
    expected = bootstrap.compute_interval(bootstrap.bootstrap_auprc(pairs, 0))
    monkeypatch.setattr(bootstrap, "MAX_NEGATIVE_COUNT", 500)
    assert bootstrap.compute_interval(bootstrap.bootstrap_auprc(pairs, 0)) == pytest.approx(expected, abs=0.005)


def test_f1_and_ratio_replicates_have_binomial_standard_deviation():
    truth = np.arange(4000) % 2
    is_correct = np.random.default_rng(0).random(4000) < 0.7
    expected = pytest.approx(np.sqrt(0.7 * 0.3 / 4000), rel=0.15)
    assert bootstrap.bootstrap_f1(truth, np.where(is_correct, truth, 1 - truth), 0).std() == expected
    clusters = np.arange(4000).repeat(3)
    assert bootstrap.bootstrap_ratio(is_correct.repeat(3), np.ones(12_000), clusters, 0).std() == expected
