"""Guide retrieval, against copairs."""

import numpy as np
import pandas as pd
import pytest
from copairs.map import average_precision

from opscorrect.metrics.retrieval import GuideRetrieval, compute_guide_map


@pytest.mark.parametrize(("seed", "guide_count"), [(0, 130), (1, 1100)])
def test_guide_map_matches_copairs(seed, guide_count):
    rng = np.random.default_rng(seed)
    gene = rng.integers(0, guide_count // 3, guide_count)
    profiles = 0.7 * rng.normal(size=(guide_count, 10))[gene] + rng.normal(size=(guide_count, 10))
    table = pd.DataFrame({"gene": gene.astype(str)})
    expected = average_precision(table, profiles, ["gene"], [], [], ["gene"], progress_bar=False).average_precision
    assert compute_guide_map(profiles, gene) == pytest.approx(expected.mean(), abs=1e-5)
    is_query = rng.random(guide_count) < 0.3
    assert compute_guide_map(profiles, gene, is_query) == pytest.approx(expected[is_query].mean(), abs=1e-5)


def test_guide_map_ranks_tied_guides_last():
    assert compute_guide_map(np.ones((200, 3)), np.arange(200) // 4) == pytest.approx(3 / 199)


def test_guide_map_resolves_profiles_far_from_origin():
    rng = np.random.default_rng(0)
    gene = np.arange(200) // 4
    profiles = 1000 + rng.normal(size=(50, 10))[gene] + 0.1 * rng.normal(size=(200, 10))
    assert compute_guide_map(profiles, gene) > 0.98


@pytest.mark.parametrize(("memorization", "library_effect"), [(0, 0), (5, 0), (0, 2)])
def test_null_map_matches_mean_score_of_null_screens(memorization, library_effect):
    rng = np.random.default_rng(0)
    gene = np.arange(160) // 4
    library = gene % 4
    is_query = np.arange(160) % 4 == 0

    def draw_retrieval():
        profiles = rng.normal(size=(160, 30)) + library_effect * rng.normal(size=(4, 30))[library]
        profiles += memorization * rng.normal(size=(40, 30))[gene] * ~is_query[:, None]
        return GuideRetrieval(profiles, gene, is_query)

    observed = np.mean([draw_retrieval().compute_average_precisions().mean() for _ in range(150)])
    expected = np.mean([draw_retrieval().compute_null_maps(library, seed).mean() for seed in range(5)])
    assert observed == pytest.approx(expected, rel=0.12)
