"""Removal of the nuisances within a well: covariates, including the position in the tile, and the tile itself.

Both are estimated among cells of one class, and tiles are compared only with the other tiles of their well. A
difference between classes or between wells is therefore left unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from opscorrect.stats.grouped import average_by_group, sum_by_group
from opscorrect.stats.moments import Moments, count_pairs

MAX_TILE_AXIS_COUNT = 48
_COVARIATE_PRIOR_CELL_COUNT = 10
_WHITENING_RIDGE = 1e-3
_NULL_EDGE_MARGIN = 1.2


@dataclass(frozen=True)
class LocalEffects:
    """The nuisance of a cell is `design @ coefficients + tile_scores[its tile] @ tile_loadings`."""

    coefficients: np.ndarray
    """(design term, feature)."""
    tile_axes: np.ndarray
    """(feature, axis). Cells have unit variance along each axis."""
    tile_variances: np.ndarray
    """The variance between the tiles of a well along each axis."""
    tile_loadings: np.ndarray
    """(axis, feature)."""
    tile_scores: np.ndarray
    """(tile, axis), for the tiles of the training screen."""


def shrink_tile_deviations(deviations: np.ndarray, sizes: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Shrink (tile, axis) deviations of tiles with `sizes` cells to their best linear unbiased predictions."""
    signal = variances * sizes[:, None]
    return (deviations * signal / (signal + 1)).astype(np.float32)


def compute_tile_deviations(
    counts: sparse.csr_array, tile_sums: np.ndarray, class_means: np.ndarray, tile_well: np.ndarray
) -> np.ndarray:
    """Compute each tile's mean, minus the mean expected from its classes, minus the same difference for its well.

    `counts` is (tile, class). A tile without cells gets zeros.
    """
    sizes = counts.sum(1)[:, None]
    residual_sums = tile_sums - counts @ class_means
    well_count = int(tile_well.max()) + 1
    well_sizes = sum_by_group(sizes, tile_well, well_count)
    well_means = sum_by_group(residual_sums, tile_well, well_count) / np.maximum(well_sizes, 1)
    return (residual_sums - sizes * well_means[tile_well]) / np.maximum(sizes, 1)


def predict_tile_scores(
    values: np.ndarray, tile: np.ndarray, target: np.ndarray, tile_well: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Predict the score of each tile of a new screen from its cells' `values` along the tile axes.

    A class is a target in one well, so a score does not depend on the other wells of the screen.
    """
    pairs = tile_well[tile].astype(np.int64) * (target.max() + 2) + target + 1
    classes, cell_class = np.unique(pairs, return_inverse=True)
    counts = count_pairs(tile, cell_class, (len(tile_well), len(classes)))
    class_means = average_by_group(values, cell_class, len(classes))
    deviations = compute_tile_deviations(counts, sum_by_group(values, tile, len(tile_well)), class_means, tile_well)
    return shrink_tile_deviations(deviations, counts.sum(1), variances)


def fit_local_effects(
    moments: Moments, term_count: int, tile_well: np.ndarray, blocks: Sequence[slice]
) -> tuple[LocalEffects, Moments]:
    """Fit the effects, and return them with the moments of the corrected features.

    The columns of `moments` are the features and then `term_count` design terms; its groups are the tiles, whose
    wells are `tile_well`. Each of the column `blocks` has its own tile axes, so the correction of label-free features
    does not depend on trained ones.
    """
    feature_count = len(moments.mean) - term_count
    design_rows = moments.within[feature_count:]
    ridge = _COVARIATE_PRIOR_CELL_COUNT / moments.sizes.sum() * (np.diag(design_rows[:, feature_count:]) + 1e-6)
    coefficients = np.linalg.solve(design_rows[:, feature_count:] + np.diag(ridge), design_rows[:, :feature_count])
    moments = _subtract_fitted_terms(moments, coefficients)

    sizes = moments.counts.sum(1)
    tile_count = len(tile_well)
    tile_well = tile_well[: len(sizes)]
    deviations = compute_tile_deviations(moments.counts, moments.by_group, moments.means, tile_well)
    degrees_of_freedom = int(np.count_nonzero(sizes)) - len(np.unique(tile_well[sizes > 0]))
    axes = np.zeros((feature_count, 0))
    loadings = np.zeros((0, feature_count))
    variances = np.zeros(0)
    for block in blocks if degrees_of_freedom else ():
        within = moments.within[block, block] + _WHITENING_RIDGE * np.diag(np.diag(moments.within)[block] + 1e-6)
        block_axes, block_variances = _find_tile_axes(deviations[:, block], sizes, within, degrees_of_freedom)
        padding = ((block.start, feature_count - block.stop), (0, 0))
        axes = np.hstack([axes, np.pad(block_axes, padding)])
        loadings = np.vstack([loadings, np.pad(within @ block_axes, padding).T])
        variances = np.r_[variances, block_variances]
    scores = shrink_tile_deviations(deviations @ axes, sizes, variances)
    all_scores = np.pad(scores, ((0, tile_count - len(scores)), (0, 0)))
    arrays = (coefficients, axes, variances, loadings, all_scores)
    return LocalEffects(*(array.astype(np.float32) for array in arrays)), moments.subtract_group_centers(
        scores @ loadings
    )


def _subtract_fitted_terms(moments: Moments, coefficients: np.ndarray) -> Moments:
    """Return the moments of the features minus `terms @ coefficients`. The terms are the last columns."""
    feature_count = coefficients.shape[1]

    def subtract_terms(sums: np.ndarray) -> np.ndarray:
        return sums[..., :feature_count] - sums[..., feature_count:] @ coefficients

    mean, by_unit, by_group = map(subtract_terms, (moments.mean, moments.by_unit, moments.by_group))
    return Moments(moments.counts, mean, by_unit, by_group, subtract_terms(subtract_terms(moments.products).T))


def _find_tile_axes(
    deviations: np.ndarray, sizes: np.ndarray, within: np.ndarray, degrees_of_freedom: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the axes along which tiles differ by more than sampling error, and the tiles' variance along each."""
    feature_count = len(within)
    mean_squares = (deviations.T * sizes) @ deviations / degrees_of_freedom
    leading = (max(0, feature_count - MAX_TILE_AXIS_COUNT), feature_count - 1)
    ratios, axes = eigh(mean_squares, within, subset_by_index=leading)
    # The upper edge of the Marchenko-Pastur law bounds the ratios that sampling error gives.
    aspect_ratio = feature_count / degrees_of_freedom
    is_signal = ratios > _NULL_EDGE_MARGIN * (1 + np.sqrt(aspect_ratio)) ** 2
    return axes[:, is_signal], (ratios[is_signal] - 1 - aspect_ratio) / sizes[sizes > 0].mean()
