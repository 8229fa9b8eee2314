"""UMAP (McInnes et al. 2018) of a few thousand points, with the default settings of umap-learn.

umap-learn compiles itself in every new process, which takes longer than all the rest of a small report.
"""

import numpy as np
from scipy import sparse

from opscorrect.stats.neighbors import find_nearest_neighbors

_NEIGHBOR_COUNT = 15
_EPOCH_COUNT = 200
_NEGATIVE_SAMPLE_COUNT = 5
# The parameters of the similarity 1 / (1 + a d^(2b)) for a minimum distance of 0.1.
_CURVE_A = 1.577
_CURVE_B = 0.895
_LOG_BANDWIDTH_RANGE = (-10.0, 4.0)
_BISECTION_COUNT = 20
_MAX_GRADIENT = 4
_INITIAL_RADIUS = 5
_INITIAL_JITTER = 1e-3
_REPULSION_OFFSET = 1e-3
_BATCHES_PER_EPOCH = 4  # If all edges of a point moved it at once, their sum would overshoot.


def _build_fuzzy_graph(points: np.ndarray) -> sparse.coo_array:
    neighbor_count = min(_NEIGHBOR_COUNT, len(points) - 1)
    neighbors = find_nearest_neighbors(points, np.arange(len(points)), neighbor_count)
    distances = np.stack([np.linalg.norm(points[column] - points, axis=1) for column in neighbors.T], 1)
    excess = (distances - distances.min(1, keepdims=True)) / (distances.mean() or 1)
    low, high = (np.full((len(points), 1), bound) for bound in _LOG_BANDWIDTH_RANGE)
    for _ in range(_BISECTION_COUNT):
        log_bandwidth = (low + high) / 2
        weights = np.exp(-excess / np.exp(log_bandwidth))
        is_too_wide = weights.sum(1, keepdims=True) > np.log2(neighbor_count + 1)
        low = np.where(is_too_wide, low, log_bandwidth)
        high = np.where(is_too_wide, log_bandwidth, high)
    row_starts = np.arange(len(points) + 1) * neighbor_count
    graph = sparse.csr_array((weights.ravel(), neighbors.ravel(), row_starts), (len(points), len(points)))
    return sparse.coo_array(graph + graph.T - graph * graph.T)


def _initialize_positions(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Start from the first two principal components. A position is one complex number."""
    centered = points - points.mean(0)
    components = np.pad(centered @ np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :2], ((0, 0), (0, 1)))
    positions = components[:, 0] + 1j * components[:, 1]
    positions *= _INITIAL_RADIUS / (np.abs(positions).max() or 1)
    return (positions + _INITIAL_JITTER * rng.normal(size=len(positions))).astype(np.complex64)


def _clip_gradient(gradient: np.ndarray) -> np.ndarray:
    return gradient.view(np.float32).clip(-_MAX_GRADIENT, _MAX_GRADIENT).view(np.complex64)


def _compute_attraction(offsets: np.ndarray) -> np.ndarray:
    squared = np.abs(offsets) ** 2 + np.float32(1e-9)
    power = squared**_CURVE_B
    return _clip_gradient(offsets * (-2 * _CURVE_A * _CURVE_B * power / squared / (1 + _CURVE_A * power)))


def _compute_repulsion(offsets: np.ndarray) -> np.ndarray:
    squared = np.abs(offsets) ** 2
    return _clip_gradient(offsets * (2 * _CURVE_B / (_REPULSION_OFFSET + squared) / (1 + _CURVE_A * squared**_CURVE_B)))


def compute_umap(points: np.ndarray, seed: int = 0) -> np.ndarray:
    """Compute the coordinates of `points`, of shape (point, 2)."""
    rng = np.random.default_rng(seed)
    graph = _build_fuzzy_graph(points)
    positions = _initialize_positions(points, rng)
    for epoch in range(_EPOCH_COUNT):
        learning_rate = np.float32(1 - epoch / _EPOCH_COUNT)
        sampled_edges = rng.permutation(np.flatnonzero(rng.random(graph.nnz) < graph.data))
        for edges in np.array_split(sampled_edges, _BATCHES_PER_EPOCH):
            heads = graph.row[edges]
            tails = graph.col[edges]
            negatives = rng.integers(len(positions), size=(_NEGATIVE_SAMPLE_COUNT, len(edges)))
            attraction = _compute_attraction(positions[heads] - positions[tails])
            repulsion = _compute_repulsion(positions[heads] - positions[negatives]).sum(0)
            np.add.at(positions, heads, learning_rate * (attraction + repulsion))
            np.add.at(positions, tails, -learning_rate * attraction)
    return np.stack([positions.real, positions.imag], 1)
