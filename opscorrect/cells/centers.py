"""Compare the pairs of center columns in one table, since a pair may have its axes swapped."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from opscorrect.cells.roles import Roles, index_column_names
from opscorrect.errors import InputError
from opscorrect.io.layouts import GENERIC

_MAX_SWAPPED_DISTANCE_RATIO = 0.25
_MIN_CELL_COUNT = 3
_MAX_CELL_COUNT = 10_000

CenterPair = tuple[str, str]


def list_center_pairs(names: Collection[str], roles: Roles) -> list[CenterPair]:
    """List the (row, column) pairs among `names` that could hold the centers."""
    index = index_column_names(names)
    candidates = dict.fromkeys((*roles.layout.centers, *GENERIC.centers))
    return [(index[y_name], index[x_name]) for y_name, x_name in candidates if y_name in index and x_name in index]


def choose_centers(table: pd.DataFrame, roles: Roles, origin: object) -> CenterPair:
    """Return the columns of the centers, after comparing them with the table's other pairs.

    Some versions of CellProfiler swap the axes of `AreaShape_Center`, and never those of `Location_Center`.

    Parameters
    ----------
    table
        The table as it was read.
    roles
        Its roles, which include centers.
    origin
        The table's path, for the error message.

    Returns
    -------
    The pair of `roles`, or the object's `Location_Center` if that is the same pair swapped.

    Raises
    ------
    InputError
        If any other pair is the same pair swapped, so that the right one is unknown.
    """
    pair = (roles.columns["y"], roles.columns["x"])
    others = [other for other in list_center_pairs(list(table), roles) if other != pair]
    location_name = pair[0].casefold().replace("areashape", "location")
    for other in others:
        if other[0].casefold() == location_name:
            return other if _is_swapped(table, pair, other) else pair
    for other in others:
        if _is_swapped(table, pair, other):
            raise InputError(
                f"In {origin}, {pair[0]} and {pair[1]} are {other[0]} and {other[1]} with the axes swapped. Name the "
                f"row and column of the centers, as in --column y={other[0]} --column x={other[1]}."
            )
    return pair


def _is_swapped(table: pd.DataFrame, pair: CenterPair, other: CenterPair) -> bool:
    sample = table[[*pair, *other]].head(_MAX_CELL_COUNT).dropna()
    if len(sample) < _MIN_CELL_COUNT or any(dtype.kind not in "fiu" for dtype in sample.dtypes):
        return False
    centers, other_centers = np.split(sample.to_numpy(float), 2, axis=1)
    distance = np.median(np.abs(centers - other_centers))
    swapped_distance = np.median(np.abs(centers - other_centers[:, ::-1]))
    return bool(swapped_distance < _MAX_SWAPPED_DISTANCE_RATIO * distance)
