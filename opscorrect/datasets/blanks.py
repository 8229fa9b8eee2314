"""Finds crops that lie on absent pixels: a Zarr chunk whose file is missing reads as zeros, without an error."""

from enum import IntEnum

import numpy as np

_MIN_CENTER_FRACTION = 0.2
_MAX_STRAIGHT_EDGE_COUNT = 3


class ZeroExtent(IntEnum):
    """How much of one channel of a crop is exactly zero."""

    NONE = 0
    IRREGULAR = 1
    """Background that was clipped to zero."""
    CORNER = 2
    """A region with straight edges that includes a corner."""
    CENTER = 3
    ALL = 4


def measure_zero_extent(crops: np.ndarray) -> np.ndarray:
    """Return the `ZeroExtent` of each of `crops`, which is (cell, y, x). Only crops with a zero corner are scanned."""
    ends = np.array([[0, 1], [-2, -1]])
    corners = crops[:, ends[:, None, :, None], ends[None, :, None, :]]
    has_zero_corner = ~np.all(corners.any(axis=(3, 4)), axis=(1, 2))
    extents = np.zeros(len(crops), np.uint8)
    if not has_zero_corner.any():
        return extents
    is_zero = crops[has_zero_corner] == 0
    fractions = is_zero.mean(axis=(1, 2))
    is_center_zero = is_zero[:, crops.shape[1] // 2, crops.shape[2] // 2]
    edge_counts = np.diff(is_zero, axis=1).any(axis=2).sum(axis=1) + np.diff(is_zero, axis=2).any(axis=1).sum(axis=1)
    extents[has_zero_corner] = np.select(
        [fractions == 1, is_center_zero & (fractions > _MIN_CENTER_FRACTION), edge_counts <= _MAX_STRAIGHT_EDGE_COUNT],
        [ZeroExtent.ALL, ZeroExtent.CENTER, ZeroExtent.CORNER],
        ZeroExtent.IRREGULAR,
    )
    return extents


def find_blank_crops(extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which cells are blank and which partly blank, from the (cell, channel) `extents` of a whole screen.

    Zeros are no evidence in a channel whose background was subtracted, or that is empty throughout.
    """
    partial_counts = ((extents > ZeroExtent.NONE) & (extents < ZeroExtent.ALL)).sum(axis=0)
    is_informative = (extents == ZeroExtent.NONE).sum(axis=0) > 2 * partial_counts
    largest = extents[:, is_informative].max(axis=1, initial=ZeroExtent.NONE)
    return (largest >= ZeroExtent.CENTER) | (extents == ZeroExtent.ALL).all(axis=1), largest == ZeroExtent.CORNER
