"""Conversion between the intensity scales of pixel types.

Software that changes an image's type divides or multiplies it by the range of a type: CellProfiler, for example,
saves 16-bit images as floats from 0 to 1. The file does not record the factor, so the conventional factor is chosen
that brings the mean intensity closest to the reference. Differences of gain are left to the batch correction.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_BYTE_FACTORS = (16, 257)
"""From 8 bits to 12 and 16 bits."""
_UNIT_FACTORS = (4095, 65535)
"""From the range 0 to 1 to 12 and 16 bits."""


def classify_pixel_type(dtype: str) -> str:
    """Return "float", "byte" or "integer". Integer types wider than a byte share one scale."""
    if np.dtype(dtype).kind == "f":
        return "float"
    return "byte" if np.dtype(dtype).itemsize == 1 else "integer"


def _list_conversion_factors(pixel_type: str, reference_type: str) -> np.ndarray:
    factors_by_types = {
        frozenset({"float"}): (255, *_UNIT_FACTORS),
        frozenset({"float", "byte"}): (255,),
        frozenset({"float", "integer"}): (257, *_UNIT_FACTORS),
        frozenset({"byte", "integer"}): _BYTE_FACTORS,
    }
    factors = np.array(factors_by_types.get(frozenset({pixel_type, reference_type}), ()), float)
    return np.concatenate([[1.0], factors, 1 / factors])


def choose_intensity_factors(
    pixel_types: Sequence[str],
    levels: Sequence[float],
    reference_types: Sequence[str],
    reference_levels: Sequence[float],
) -> tuple[float, ...]:
    """Choose the factor that converts each channel to the intensity scale of the reference.

    Parameters
    ----------
    pixel_types, reference_types
        The result of `classify_pixel_type` for each channel.
    levels, reference_levels
        The mean absolute intensity of each channel.

    Returns
    -------
    tuple of float
        One factor for each channel. Channels of the same types share one.
    """
    type_pairs = list(zip(pixel_types, reference_types, strict=True))
    log_ratios = defaultdict(list)
    for type_pair, level, reference_level in zip(type_pairs, levels, reference_levels, strict=True):
        if level > 0 and reference_level > 0:
            log_ratios[type_pair].append(np.log(reference_level / level))
    factors = {}
    for type_pair, values in log_ratios.items():
        candidates = _list_conversion_factors(*type_pair)
        factors[type_pair] = float(candidates[np.abs(np.log(candidates) - np.median(values)).argmin()])
    return tuple(factors.get(type_pair, 1.0) for type_pair in type_pairs)
