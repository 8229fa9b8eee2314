"""Which cells of a hit respond, by a two-component mixture along the gene's direction, as in Mixscape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from opscorrect.hits.comparison import Comparison
from opscorrect.hits.replicates import encode_pairs
from opscorrect.hits.summary import MatrixSummary
from opscorrect.io.h5ad_reader import iter_blocks
from opscorrect.stats.grouped import accumulate_by_group, sum_by_group

SCORE_STEP = 0.2
SCORE_GRID = np.arange(-8, 32.1, SCORE_STEP)
EM_ITERATION_COUNT = 300
MIN_RESPONDER_SCORE = 0.5


@dataclass(frozen=True)
class Responders:
    """A score and a probability for each cell of the hits, and each hit's penetrance."""

    cell_rows: np.ndarray
    hit: np.ndarray
    """Each cell's index in `penetrance`."""
    scores: np.ndarray
    probabilities: np.ndarray
    penetrance: np.ndarray


def find_responders(
    summary: MatrixSummary,
    matrix: Any,
    comparisons: Mapping[int, Comparison],
    hit_rows: np.ndarray,
) -> Responders:
    """Score the rows of `matrix` of the genes `hit_rows`. `comparisons` has each class, in the `whitening_axes`.

    A cell is projected on the direction of its gene's other guides, so that its own noise does not raise its score.
    The cells of a gene with one guide are split in halves instead.
    """
    replicates = summary.index.replicates
    hit_of_replicate = np.where(
        np.isin(replicates.gene_rows, hit_rows), np.searchsorted(hit_rows, replicates.gene_rows), -1
    )
    cell_rows = np.flatnonzero(np.append(hit_of_replicate >= 0, False)[replicates.index_by_cell])
    replicate = replicates.index_by_cell[cell_rows]
    is_single = np.bincount(replicates.gene_rows)[replicates.gene_rows] == 1
    half = np.random.default_rng(0).integers(0, 2, len(cell_rows), np.int8) * is_single[replicate]
    unit, unit_replicate, _ = encode_pairs(replicate, half)
    unit_hit = hit_of_replicate[unit_replicate]

    def iter_centered_blocks(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        start = 0
        for block in iter_blocks(matrix, rows):
            selected = slice(start, start + len(block))
            yield selected, summary.center_cells(block, rows[selected])
            start += len(block)

    # The sums of whole guides follow from the comparisons, so only the cells of halves are read for them.
    axes = summary.whitening_axes.astype(np.float32)
    half_sums = np.zeros((len(unit_hit), axes.shape[1]), np.float32)
    is_half = is_single[replicate]
    half_units = unit[is_half]
    for selected, values in iter_centered_blocks(cell_rows[is_half]):
        accumulate_by_group(half_sums, values @ axes, half_units[selected])
    null_class = summary.index.part_class[summary.index.part[summary.sample_rows]]
    weights = np.zeros((len(unit_hit), len(axes)), np.float32)
    for class_code, comparison in comparisons.items():
        null = np.flatnonzero(null_class == class_code)
        null_values = summary.center_cells(summary.sample_values[null], summary.sample_rows[null]) @ axes
        null_covariance = null_values.T @ null_values / len(null)
        guides = comparison.parts.merge_blocks()
        is_in_class = replicates.class_codes[unit_replicate] == class_code
        for fold, weighting in enumerate(comparison.weightings):
            units = np.flatnonzero(is_in_class & (comparison.folds[unit_replicate] == fold))
            whole = guides.select_rows(np.searchsorted(guides.replicate, unit_replicate[units]))
            sums = whole.means * whole.cell_counts[:, None]
            sums = np.where(is_single[whole.replicate, None], half_sums[units], sums)
            hits, hit_index = np.unique(unit_hit[units], return_inverse=True)
            other_sums = sum_by_group(sums, hit_index, len(hits))[hit_index] - sums
            directions = weighting.transform_rows(other_sums.astype(np.float32), power=1)
            null_stds = np.sqrt(np.sum(directions @ null_covariance * directions, axis=1))
            weights[units] = directions @ axes.T / np.where(null_stds > 0, null_stds, np.inf)[:, None]

    scores = np.empty(len(cell_rows), np.float32)
    for selected, values in iter_centered_blocks(cell_rows):
        scores[selected] = np.einsum("ij,ij->i", values, weights[unit[selected]])
    hit = unit_hit.astype(np.int32)[unit]
    bins = np.rint((scores - SCORE_GRID[0]) / SCORE_STEP).clip(0, len(SCORE_GRID) - 1).astype(np.int32)
    histograms = np.bincount(hit * len(SCORE_GRID) + bins, minlength=len(hit_rows) * len(SCORE_GRID))
    penetrance, posteriors = fit_mixtures(histograms.reshape(len(hit_rows), -1))
    return Responders(cell_rows, hit, scores, posteriors.astype(np.float32)[hit, bins], penetrance)


def fit_mixtures(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a standard normal plus a shifted normal to each row of counts over `SCORE_GRID`, by expectation-maximization.

    Return the weight of the shifted component, and its posterior probability at each point of the grid.
    """
    # Only the occupied bins enter the fit.
    row, column = np.nonzero(histograms)
    starts = np.searchsorted(row, np.arange(len(histograms)))
    scores = SCORE_GRID[column]
    frequencies = histograms[row, column] / histograms.sum(1)[row]
    weights = np.full(len(histograms), 0.5)
    means = np.maximum(2 * np.add.reduceat(frequencies * scores, starts), MIN_RESPONDER_SCORE)
    variances = np.ones_like(means)
    for _ in range(EM_ITERATION_COUNT):
        parameters = weights, means, variances
        responses = frequencies * _compute_posteriors(scores, row, *parameters)
        totals, sums, squares = (
            np.add.reduceat(terms, starts) for terms in (responses, responses * scores, responses * scores**2)
        )
        weights = totals.clip(1e-6, 1 - 1e-6)
        means = np.maximum(sums / weights, MIN_RESPONDER_SCORE)
        variances = np.maximum((squares - 2 * means * sums + means**2 * totals) / weights, 1)
    return weights, _compute_posteriors(SCORE_GRID, np.arange(len(histograms))[:, None], *parameters)


def _compute_posteriors(
    scores: np.ndarray, row: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Compute the probability of the shifted component at `scores`, each under the parameters of its `row`."""
    # The log odds against the null are a convex quadratic of the score.
    quadratic = 0.5 - 0.5 / variances
    linear = means / variances
    constant = logit(weights) - 0.5 * (means * linear + np.log(variances))
    # A wide component would claim the far negative tail too, so the odds are constant below their minimum on the grid.
    vertices = -means / np.maximum(variances - 1, 1e-12)
    scores = np.maximum(scores, (SCORE_STEP * np.rint(vertices / SCORE_STEP))[row])
    return expit((quadratic[row] * scores + linear[row]) * scores + constant[row])
