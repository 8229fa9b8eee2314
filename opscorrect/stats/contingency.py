"""Measure how far two labelings of the same cells determine each other."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import entr

_MIN_ENTROPY = 1e-9


def build_contingency_table(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
    """Count each pair of the non-negative codes `rows` and `columns`, in a table of `shape` if that is given."""
    shape = shape or (int(rows.max()) + 1, int(columns.max()) + 1)
    return np.bincount(rows.astype(np.int64) * shape[1] + columns, minlength=shape[0] * shape[1]).reshape(shape)


def _compute_entropy(counts: np.ndarray) -> float:
    return float(entr(counts[counts > 0] / counts.sum()).sum())


def compute_theils_u(env: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """Compute Theil's U in both directions, relative to shuffled labels, so that a sparse table gives 0.

    Parameters
    ----------
    env, target
        A non-negative code for each cell.

    Returns
    -------
    The fraction of the target's entropy that the environment explains, and the reverse.
    """
    table = build_contingency_table(env, target)
    shuffled_entropy = _compute_entropy(build_contingency_table(np.random.default_rng(0).permutation(env), target))
    information = shuffled_entropy - _compute_entropy(table)

    def compute_fraction(predictor_counts: np.ndarray) -> float:
        max_information = shuffled_entropy - _compute_entropy(predictor_counts)
        return max(0.0, information / max_information) if max_information > _MIN_ENTROPY else 0.0

    return compute_fraction(table.sum(1)), compute_fraction(table.sum(0))


def find_linked_groups(table: np.ndarray, min_pair_count: int) -> np.ndarray:
    """Group the rows of a table of counts. Two are linked if `min_pair_count` of their cells pair up by column."""
    pair_counts = np.zeros((len(table), len(table)), np.float32)
    for level in range(min_pair_count):
        is_present = (table > level).astype(np.float32)
        pair_counts += is_present @ is_present.T
    return connected_components(pair_counts >= min_pair_count, directed=False)[1]
