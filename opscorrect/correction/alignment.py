"""Alignment of each environment's mean and covariance in the 64 dimensions of `zc`.

An environment is mapped onto the moments that its own mix of classes has in the whole screen. Environments with the
same mix thus get the same moments, while a sub-library keeps its own, and a well of unique classes is left unchanged.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from opscorrect.cells.identity import group_row_indices
from opscorrect.stats.grouped import average_by_group
from opscorrect.stats.linalg import compute_whitening_axes
from opscorrect.stats.moments import count_pairs

MIN_ALIGNED_CELL_COUNT = 100
_COVARIANCE_FLOOR = 0.01  # Relative to the covariance of the whole screen.
_GROUP_CHUNK_SIZE = 1024
_MIN_VARIANCE_RATIO = 0.05
_MIN_DIRECTION_VARIANCE = 0.1  # Relative to the sampling variance.


@dataclass(frozen=True)
class Alignment:
    """A cell `z` of environment `e` becomes `z @ matrices[e] + offsets[e]`."""

    matrices: np.ndarray
    offsets: np.ndarray
    whitening_axes: np.ndarray
    """(dimension, axis). The moments below are in this basis."""
    condition_means: np.ndarray
    condition_covariances: np.ndarray

    def select_rows(self, env: np.ndarray) -> "Alignment":
        return replace(self, matrices=self.matrices[env], offsets=self.offsets[env])

    def transform_cells(self, z: np.ndarray, env: np.ndarray) -> np.ndarray:
        aligned = np.empty_like(z)
        for index, rows in group_row_indices(env).items():
            aligned[rows] = z[rows] @ self.matrices[index] + self.offsets[index]
        return aligned

    def align_new_environments(
        self, is_new: np.ndarray, z: np.ndarray, env: np.ndarray, condition: np.ndarray
    ) -> "Alignment":
        """Map each environment of `is_new` onto its `condition`, unless `z` has too few of its cells."""
        matrices = self.matrices.copy()
        offsets = self.offsets.copy()
        # One at a time, so that the result does not depend on which other environments are embedded.
        for index in np.flatnonzero(is_new):
            whitened = z[env == index] @ self.whitening_axes
            moments = self.condition_means[condition[[index]]], self.condition_covariances[condition[[index]]]
            maps = _fit_affine_maps(whitened, np.zeros(len(whitened), int), *moments, self.whitening_axes)
            matrices[[index]], offsets[[index]] = maps
        return replace(self, matrices=matrices, offsets=offsets)


def fit_alignment(z: np.ndarray, env: np.ndarray, cell_class: np.ndarray, condition: np.ndarray) -> Alignment:
    """Fit the map of each environment, whose condition is `condition`, to the unnormalized embedding `z`."""
    axes = compute_whitening_axes(np.cov(z.T, bias=True))
    whitened = z @ axes
    class_count = int(cell_class.max()) + 1
    counts = count_pairs(env, cell_class, (len(condition), class_count))
    fractions = sparse.csr_array(counts / np.maximum(counts.sum(1), 1)[:, None])
    means, covariances = _compute_mixture_moments(whitened, cell_class, fractions)
    matrices, offsets = _fit_affine_maps(whitened, env, means, covariances, axes)
    identity = sparse.eye_array(int(condition.max()) + 1, format="csr")
    return Alignment(matrices, offsets, axes, *_compute_mixture_moments(whitened, condition[env], identity))


def _compute_mixture_moments(
    values: np.ndarray, group: np.ndarray, fractions: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and covariance of each mixture of groups in `fractions`, which is (mixture, group)."""
    means = fractions @ average_by_group(values, group, fractions.shape[1])
    covariances = -means[:, :, None] * means[:, None]
    group_rows = list(group_row_indices(group).items())
    fractions = sparse.csc_array(fractions)
    for start in range(0, len(group_rows), _GROUP_CHUNK_SIZE):
        chunk = dict(group_rows[start : start + _GROUP_CHUNK_SIZE])
        products = np.stack([(values[rows].T @ values[rows]).ravel() / len(rows) for rows in chunk.values()])
        covariances += (fractions[:, list(chunk)] @ products).reshape(covariances.shape)
    return means, covariances


def _compute_matrix_power(matrix: np.ndarray, exponent: float, min_eigenvalue: float = 1e-12) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * eigenvalues.clip(min_eigenvalue) ** exponent) @ eigenvectors.T


def _fit_affine_maps(
    whitened: np.ndarray, env: np.ndarray, means: np.ndarray, covariances: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the maps onto `means` and `covariances`, and express them in the basis from before whitening by `axes`."""
    dimension_count, axis_count = axes.shape
    matrices = np.tile(np.eye(dimension_count, dtype=np.float32), (len(means), 1, 1))
    offsets = np.zeros((len(means), dimension_count), np.float32)
    env_rows = {index: rows for index, rows in group_row_indices(env).items() if len(rows) >= MIN_ALIGNED_CELL_COUNT}
    if not env_rows or not axis_count:
        return matrices, offsets
    identity = np.eye(axis_count)
    env_means = np.empty((len(env_rows), axis_count))
    inverse_roots, differences = np.empty((2, len(env_rows), axis_count, axis_count))
    sampling_errors = np.empty(len(env_rows))
    for position, (index, rows) in enumerate(env_rows.items()):
        env_means[position] = whitened[rows].mean(0)
        inverse_root = _compute_matrix_power(covariances[index] + _COVARIANCE_FLOOR * identity, -0.5)
        cells = (whitened[rows] - env_means[position]) @ inverse_root
        covariance = cells.T @ cells / len(rows)
        inverse_roots[position] = inverse_root
        differences[position] = covariance - inverse_root @ covariances[index] @ inverse_root
        sampling_errors[position] = (np.mean(np.sum(cells**2, axis=1) ** 2) - np.sum(covariance**2)) / len(rows)

    inverse_axes = np.linalg.pinv(axes)
    differences = _shrink_differences(differences, sampling_errors)
    for index, mean, inverse_root, difference in zip(env_rows, env_means, inverse_roots, differences, strict=True):
        correction = _compute_matrix_power(identity + difference, -0.5, _MIN_VARIANCE_RATIO)
        matrix = inverse_root @ correction @ np.linalg.inv(inverse_root)
        matrices[index] += axes @ (matrix - identity) @ inverse_axes
        offsets[index] = (means[index] - mean @ matrix) @ inverse_axes
    return matrices, offsets


def _shrink_differences(differences: np.ndarray, sampling_errors: np.ndarray) -> np.ndarray:
    """Shrink (environment, axis, axis) covariance differences, whose expected squared errors are `sampling_errors`.

    Unshrunk, the sampling error would mark each environment. Optics differ in few ways, so the differences are
    concentrated in a few patterns across environments and in a few directions. The signal variance of each entry is
    modeled as the product of its pattern's and its two directions' variances, and the entry gets its Wiener weight.
    """
    env_count, axis_count, _ = differences.shape
    noise_std = np.sqrt(sampling_errors.clip(1e-12))[:, None, None] / axis_count
    scaled = differences / noise_std
    flat = scaled.reshape(env_count, -1)
    pattern_squares, patterns = np.linalg.eigh(flat @ flat.T / axis_count**2)
    direction_squares, directions = np.linalg.eigh(np.mean(scaled @ scaled, 0) / axis_count)
    pattern_variances = (pattern_squares - 1).clip(0)
    direction_weights = (direction_squares - 1).clip(_MIN_DIRECTION_VARIANCE)
    direction_weights /= direction_weights.mean()
    signal = pattern_variances[:, None, None] * np.outer(direction_weights, direction_weights)
    entries = np.tensordot(patterns.T, directions.T @ scaled @ directions, 1) * signal / (signal + 1)
    return noise_std * (directions @ np.tensordot(patterns, entries, 1) @ directions.T)
