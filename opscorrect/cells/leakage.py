"""Detect a feature that encodes the label."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from opscorrect.errors import InputError, format_names
from opscorrect.stats.grouped import average_by_group

_MIN_GROUP_SIZE = 5
_MIN_CELL_COUNT = 20
# The fraction of a feature's variance, and of its ranks' variance, that a measurement leaves within groups.
_MIN_VALUE_RESIDUAL = 1e-3
_MIN_RANK_RESIDUAL = 1e-2
_COLUMNS_PER_CHUNK = 64
_MAX_TERCILE_ROW_COUNT = 300


def check_label_leakage(values: np.ndarray, names: Sequence[str], labels: pd.DataFrame) -> None:
    """Refuse features that are nearly constant within each gene or guide, which no measurement of a cell is.

    Parameters
    ----------
    values
        The (cell, feature) values.
    names
        The names of the features.
    labels
        One column for each kind of label.

    Raises
    ------
    InputError
        If a feature encodes a label.
    """
    for label_name, label in labels.items():
        groups = pd.factorize(label)[0]
        is_used = (groups >= 0) & (np.bincount(groups + 1)[groups + 1] >= _MIN_GROUP_SIZE)
        if is_used.sum() < _MIN_CELL_COUNT:
            continue
        rows = np.flatnonzero(is_used)
        rows = rows[np.argsort(groups[rows], kind="stable")]
        leaking_names = []
        for start in range(0, len(names), _COLUMNS_PER_CHUNK):
            chunk = values[rows, start : start + _COLUMNS_PER_CHUNK]
            candidates = np.flatnonzero(~_find_varying_columns(chunk, groups[rows])).tolist()
            leaking_names += [
                names[start + index] for index in candidates if _encodes_groups(chunk[:, index], groups[rows])
            ]
        if leaking_names:
            kind = "target" if label_name == "gene" else label_name
            raise InputError(
                f"{format_names(leaking_names)} only encodes the {kind}: its value hardly differs among the cells of "
                f"one {kind}. Leave it out with --exclude {leaking_names[0]}."
            )


def _find_varying_columns(values: np.ndarray, sorted_groups: np.ndarray) -> np.ndarray:
    """Mark columns for which `_encodes_groups` is certainly false, without ranking them.

    Disjoint pairs of cells of one group give a lower bound of the sum of squares within groups. The ranks of two cells
    on opposite sides of the middle tercile differ by at least the number of cells in it.
    """
    is_finite = np.isfinite(values)
    counts = is_finite.sum(0, dtype=np.float64)
    values = np.where(is_finite, values, np.nan).astype(np.float64)
    sample = np.sort(values[:: 1 + len(values) // _MAX_TERCILE_ROW_COUNT], axis=0)
    tercile_rows = np.isfinite(sample).sum(0) * np.array([[1], [2]]) // 3
    low, high = np.take_along_axis(sample, tercile_rows, 0)
    pair_rows = 2 * np.flatnonzero(sorted_groups[:-1:2] == sorted_groups[1::2])

    # The sum of squares about any value is an upper bound of that about the mean.
    differences = values[pair_rows] - values[pair_rows + 1]
    has_varying_values = np.nansum(differences**2, 0) / 2 > _MIN_VALUE_RESIDUAL * np.nansum((values - low) ** 2, 0)
    side = (values > high).astype(np.int8) - (values < low)
    straddling_counts = np.sum(side[pair_rows] * side[pair_rows + 1] < 0, axis=0)
    middle_counts = counts - np.count_nonzero(side, axis=0)
    return has_varying_values & (straddling_counts * middle_counts**2 / 2 > _MIN_RANK_RESIDUAL * counts**3 / 12)


def _encodes_groups(column: np.ndarray, groups: np.ndarray) -> bool:
    is_finite = np.isfinite(column)
    column = column[is_finite].astype(np.float64)
    groups = groups[is_finite]
    if not len(column) or not np.ptp(column):
        return False
    values_and_ranks = np.stack([column, rankdata(column)], 1)
    residuals = values_and_ranks - average_by_group(values_and_ranks, groups, groups.max() + 1)[groups]
    value_residual, rank_residual = residuals.var(0) / values_and_ranks.var(0)
    return bool(value_residual < _MIN_VALUE_RESIDUAL or rank_residual < _MIN_RANK_RESIDUAL)
