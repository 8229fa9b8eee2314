"""The directions in which perturbations differ, and the reliability of each."""

import numpy as np
from scipy.linalg import eigh

from opscorrect.stats.grouped import sum_by_group
from opscorrect.stats.moments import Moments

MAX_AXIS_COUNT = 1000
VARIANCE_FLOOR = 1e-4
"""Added to a standardized variance, so that a direction with none is not amplified without bound."""
SHUFFLE_COUNT = 8
NULL_EDGE_STANDARD_DEVIATIONS = 4
MIN_AGREEMENT_STANDARD_ERRORS = 3


def compute_standard_basis(moments: Moments) -> np.ndarray:
    """Compute (feature, axis) that scales each feature to unit variance, with at most `MAX_AXIS_COUNT` axes."""
    feature_count = len(moments.std)
    if feature_count <= MAX_AXIS_COUNT:
        return np.diag(1 / moments.std)
    correlation = (moments.products / moments.std / moments.std[:, None]).astype(np.float32)
    return eigh(correlation, driver="evd")[1][:, -MAX_AXIS_COUNT:] / moments.std[:, None]


def compute_feature_relevance(moments: Moments) -> np.ndarray:
    """Compute how much each feature differs between units when taken alone, relative to the average feature."""
    variances = np.diag(moments.between).clip(0) + 1e-12
    return variances / variances.mean() + 0.1


def compute_discriminant_axes(moments: Moments, noise: np.ndarray, count: int) -> np.ndarray:
    """Compute at most `count` axes, as (feature, axis), that best separate the units against the covariance `noise`.

    Where there are too few units to determine them all, the rest are those along which cells vary most.
    """
    signal, all_axes = eigh(moments.between, noise + VARIANCE_FLOOR * np.eye(len(noise)))
    axes = all_axes[:, ::-1][:, :count]
    undetermined = all_axes[:, signal <= 0]
    determined_count = len(signal) - undetermined.shape[1]
    if determined_count >= axes.shape[1]:
        return axes
    components = np.linalg.eigh(undetermined.T @ moments.within @ undetermined)[1][:, ::-1]
    return np.hstack([axes[:, :determined_count], undetermined @ components[:, : axes.shape[1] - determined_count]])


def estimate_gene_covariance(means: np.ndarray, sizes: np.ndarray, gene: np.ndarray) -> np.ndarray | None:
    """Estimate the covariance of gene effects from products of the `means` of different guides of one gene.

    Sampling noise and guide-specific effects cancel in those products. So that the estimate does not make the guides
    of inactive genes agree, directions that random signs could give are dropped, unless their total agreement is
    significant. The result is None if that leaves none. `gene` is -1 for a guide that is not to be used.
    """
    sizes = sizes * (gene >= 0)
    pair_weights = np.bincount(gene.clip(0), sizes) ** 2 - np.bincount(gene.clip(0), sizes**2)
    if np.count_nonzero(pair_weights) < 2:
        return None
    # No gene counts for more than the median one.
    shares = np.minimum(1, np.median(pair_weights[pair_weights > 0]) / np.maximum(pair_weights, 1))
    weighted_means = means * (sizes * np.sqrt(shares[gene]))[:, None]
    total = weighted_means.T @ weighted_means
    axes = compute_whitening_axes(total)
    if not axes.shape[1]:
        return None
    whitened = weighted_means @ axes

    def sum_cross_products(rows: np.ndarray) -> np.ndarray:
        gene_sums = sum_by_group(rows, gene, len(shares))
        return gene_sums.T @ gene_sums - np.eye(rows.shape[1])

    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (SHUFFLE_COUNT, len(means), 1))
    null_maxima = [np.linalg.eigvalsh(sum_cross_products(whitened * sign))[-1] for sign in signs]
    agreement, directions = np.linalg.eigh(sum_cross_products(whitened))
    is_signal = agreement > np.mean(null_maxima) + NULL_EDGE_STANDARD_DEVIATIONS * np.std(null_maxima)
    # Weak effects spread over many directions show only in their total.
    remainder = whitened @ directions[:, ~is_signal]
    squared_lengths = np.sum(remainder**2, axis=1)
    pair_sum = np.sum(np.bincount(gene.clip(0), squared_lengths) ** 2) - np.sum(squared_lengths**2)
    standard_error = np.sqrt(2 * pair_sum / max(1, remainder.shape[1]))
    if agreement[~is_signal].sum() <= MIN_AGREEMENT_STANDARD_ERRORS * standard_error:
        if not is_signal.any():
            return None
        agreement[~is_signal] = 0
    loadings = total @ axes @ directions
    return (loadings * agreement) @ loadings.T / (shares @ pair_weights)


def compute_noise_taper(eigenvalues: np.ndarray, rank: int) -> np.ndarray:
    """Approximate the correlation of each estimated axis with the true one, if the `rank`-th eigenvalue is noise.

    An axis that was fitted to sampling error separates the units that it was fitted to, and no others. `eigenvalues`
    are in descending order. If there are too few positive ones, no axis is reduced.
    """
    if rank > len(eigenvalues) or eigenvalues[rank - 1] <= 0:
        return np.ones(len(eigenvalues))
    return np.sqrt(1 - eigenvalues[rank - 1] / eigenvalues.clip(eigenvalues[rank - 1]))


def compute_reliability_weights(
    signal: np.ndarray, noise: np.ndarray, cell_count: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute axes in which `noise` is white, and the share of signal along each in a mean of `cell_count` cells."""
    noise_variances, whitening_axes = np.linalg.eigh(noise)
    whitening_axes = whitening_axes / np.sqrt(noise_variances.clip(0) + VARIANCE_FLOOR)
    variances, axes = np.linalg.eigh(whitening_axes.T @ signal @ whitening_axes)
    variances = variances.clip(0)
    return whitening_axes @ axes, variances / (variances + 1 / cell_count)


def compute_whitening_axes(covariance: np.ndarray) -> np.ndarray:
    """Compute axes that make `covariance` the identity. Those along which nothing varies are dropped."""
    variances, axes = np.linalg.eigh(covariance)
    has_variance = variances > 1e-6 * variances.max()
    return axes[:, has_variance] / np.sqrt(variances[has_variance])
