"""Shrinkage of batch centers that rest on few shared cells.

Sub-libraries are compared through their shared controls. The sampling error of those controls would shift every gene
of a sub-library alike. A difference between sub-libraries is therefore kept only as far as it exceeds that error.
"""

import numpy as np
from scipy import sparse

from opscorrect.stats.moments import solve_two_way_fixed_effects

WEAK_LINK_EFFICIENCY = 0.5
"""A contrast of batches is shrunk if comparing within targets leaves less than this share of its information."""
THRESHOLD_STANDARD_ERRORS = 3
REWEIGHTING_ITERATIONS = 3
MAX_CORRELATION_ROW_COUNT = 1000


def estimate_effective_dimension(residuals: np.ndarray) -> float:
    """Estimate the number of independent columns among standardized `residuals`, of shape (cell, feature)."""
    residuals = residuals[:MAX_CORRELATION_ROW_COUNT].astype(np.float32)
    gram = residuals @ residuals.T
    mean_squared_length = np.trace(gram) / len(gram)
    np.fill_diagonal(gram, 0)
    mean_squared_product = np.sum(gram**2, dtype=np.float64) / max(1, len(gram) * (len(gram) - 1))
    if not mean_squared_product > 0:
        return 1.0
    return float(np.clip(mean_squared_length**2 / mean_squared_product, 1, residuals.shape[1]))


def compute_retained_share(differences: np.ndarray, null_variance: np.ndarray, dimension: float) -> np.ndarray:
    """Compute the share of each row of standardized `differences` to keep.

    The share is 0 unless the row's mean square exceeds `null_variance` by `THRESHOLD_STANDARD_ERRORS`, and then
    rises quickly to 1.
    """
    threshold = null_variance * (1 + THRESHOLD_STANDARD_ERRORS * np.sqrt(2 / dimension))
    return 1 - (threshold / np.maximum(np.mean(differences**2, axis=1), threshold)) ** 2


def shrink_batch_centers(
    counts: sparse.csr_array, batch_sums: np.ndarray, target_sums: np.ndarray, centers: np.ndarray, dimension: float
) -> np.ndarray:
    """Move fixed-effect `centers` toward those that all inactive targets give, along weakly linked contrasts.

    `counts` is (batch, target). The other arrays are in units of the standard deviation within targets.
    """
    batch_sizes = np.maximum(counts.sum(1), 1)
    target_sizes = np.maximum(counts.sum(0), 1)
    root_sizes = np.sqrt(batch_sizes)[:, None]
    overlap = (sparse.csr_array(counts / target_sizes) @ counts.T).toarray() / root_sizes / root_sizes.T
    explained, contrasts = np.linalg.eigh(overlap)
    efficiency = 1 - explained
    # A contrast with no efficiency is the level of a condition, which the centers do not determine.
    is_weak = (efficiency < WEAK_LINK_EFFICIENCY) & (efficiency > 1e-6)
    if not is_weak.any():
        return centers

    pooled_centers = batch_sums / batch_sizes[:, None]
    for _ in range(REWEIGHTING_ITERATIONS):
        effects = (target_sums - counts.T @ pooled_centers) / target_sizes[:, None]
        mean_squares = np.mean(effects**2, axis=1)
        # Above 1 where the cells of a target share noise, as those of one well do.
        dispersion = max(1.0, np.quantile((mean_squares * target_sizes)[counts.sum(0) > 0], 0.25))
        effect_variance = np.maximum(mean_squares - 2 * dispersion / target_sizes, 1e-9)
        pooled_centers, _ = solve_two_way_fixed_effects(counts, batch_sums, target_sums, dispersion / effect_variance)

    contrasts = contrasts[:, is_weak]
    differences = contrasts.T @ (root_sizes * (centers - pooled_centers))
    retained = compute_retained_share(differences, dispersion * (1 / efficiency[is_weak] - 1), dimension)
    return centers - contrasts @ ((1 - retained)[:, None] * differences) / root_sizes
