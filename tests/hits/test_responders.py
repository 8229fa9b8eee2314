import numpy as np

from opscorrect.hits.responders import EM_ITERATION_COUNT, MIN_RESPONDER_SCORE, SCORE_GRID, fit_mixtures


def test_mixtures_match_expectation_maximization_on_the_whole_grid():
    rng = np.random.default_rng(0)
    components = [(0, 1), (1, 1), (1, 3), (6, 2)]
    scores = [np.r_[rng.normal(size=60), rng.normal(mean, std, 40)] for mean, std in components]
    histograms = np.array([np.bincount(SCORE_GRID.searchsorted(row), minlength=len(SCORE_GRID)) for row in scores])
    for counts, actual_weight, actual_posteriors in zip(histograms, *fit_mixtures(histograms), strict=True):
        weight = 0.5
        mean = max(2 * np.average(SCORE_GRID, weights=counts), MIN_RESPONDER_SCORE)
        std = 1
        for _ in range(EM_ITERATION_COUNT):
            odds = weight / (1 - weight) * np.exp(-0.5 * ((SCORE_GRID - mean) / std) ** 2) / std
            odds = np.minimum.accumulate((odds / np.exp(-0.5 * SCORE_GRID**2))[::-1])[::-1]
            posteriors = odds / (1 + odds)
            weight = np.average(posteriors, weights=counts)
            mean = max(np.average(SCORE_GRID, weights=counts * posteriors), MIN_RESPONDER_SCORE)
            std = max(np.average((SCORE_GRID - mean) ** 2, weights=counts * posteriors) ** 0.5, 1)
        np.testing.assert_allclose(actual_weight, weight, atol=1e-9)
        np.testing.assert_allclose(actual_posteriors, posteriors, atol=1e-9)
