"""The complex scores, against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn import metrics

from opscorrect.errors import UndefinedScore
from opscorrect.metrics.corum import GenePairs, compute_average_precision


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6)), min_size=1, max_size=40))
def test_average_precision_with_ties_matches_scikit_learn(pairs):
    is_positive, scores = map(np.array, zip((True, 3), *pairs, strict=True))
    expected = metrics.average_precision_score(is_positive, scores)
    assert compute_average_precision(scores[is_positive], np.sort(scores)) == pytest.approx(expected)


@pytest.mark.parametrize(("seed", "gene_count"), [(0, 120), (1, 120), (2, 30)])
def test_complex_scores_match_reference_implementations(seed, gene_count):
    rng = np.random.default_rng(seed)
    group = np.where(rng.random(gene_count) < 0.6, rng.integers(0, 25, gene_count), -np.arange(1, gene_count + 1))
    profiles = (rng.normal(size=(150, 12))[group] + rng.normal(size=(gene_count, 12))) * rng.uniform(0.1, 9, 12) + 5
    shares_complex = (group[:, None] == group) & ~np.eye(gene_count, dtype=bool)
    pairs = GenePairs.from_profiles(profiles, np.argwhere(shares_complex))

    cosine = 1 - cdist(zscore(profiles), zscore(profiles), "cosine")
    scored = np.ix_(shares_complex.any(1), shares_complex.any(1))
    upper_triangle = np.triu_indices(shares_complex.any(1).sum(), 1)
    truth = shares_complex[scored][upper_triangle]
    scores = cosine[scored][upper_triangle]
    assert pairs.compute_auprc() == pytest.approx(metrics.average_precision_score(truth, scores))
    assert pairs.compute_chance() == pytest.approx(truth.mean())

    tails = [np.percentile(cosine[scored], [100 - percentile, percentile]) for percentile in range(80, 100)]
    calls = [(scores <= low) | (scores >= high) for low, high in tails]
    recall = [called[truth].mean() for called in calls]
    precision = [truth[called].sum() / max(called.sum(), 1) for called in calls]
    assert pairs.compute_paper_area() == pytest.approx(metrics.auc(recall, precision))

    low, high = np.percentile(cosine[np.triu_indices(gene_count, 1)], [5, 95])
    assert pairs.compute_recall() == pytest.approx(np.mean((scores[truth] <= low) | (scores[truth] >= high)))


def test_collapsed_profiles_score_chance():
    pairs = GenePairs.from_profiles(np.full((9, 4), 0.1), np.array([[0, 1], [2, 3], [4, 5]]))
    assert pairs.compute_auprc() == pairs.compute_chance()
    with pytest.raises(UndefinedScore, match="no tails"):
        pairs.compute_recall()


def test_null_auprc_within_strata_includes_their_offsets():
    rng = np.random.default_rng(0)
    gene = np.arange(120)
    library = gene // 30
    profiles = rng.normal(size=(120, 16)) + 2 * rng.normal(size=(4, 16))[library]
    pairs = GenePairs.from_profiles(profiles, np.argwhere(np.triu(gene[:, None] // 5 == gene // 5, 1)))
    assert pairs.compute_null_auprcs(0 * library, 0).mean() == pytest.approx(pairs.compute_chance(), rel=0.1)
    assert pairs.compute_auprc() > 3 * pairs.compute_chance()
    assert pairs.compute_null_auprcs(library, 0).mean() == pytest.approx(pairs.compute_auprc(), rel=0.15)
