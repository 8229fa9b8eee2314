"""How much of a cell's tile, or of a numeric covariate, an embedding explains within a well."""

import numpy as np
from scipy.linalg import eigh

from opscorrect.stats.grouped import average_by_group, standardize_columns
from opscorrect.stats.moments import Moments

_REGRESSION_RIDGE = 10
_COVARIANCE_RIDGE = 0.01


def _standardize_within_wells(values: np.ndarray, well: np.ndarray) -> np.ndarray:
    return standardize_columns(values - average_by_group(values, well, well.max() + 1)[well])


def compute_explained_variance(points: np.ndarray, covariate: np.ndarray, well: np.ndarray) -> float:
    """Fit a ridge regression of `covariate` on the even rows, and return its R^2 within wells on the odd rows."""
    is_finite = np.isfinite(covariate)
    x = _standardize_within_wells(points[is_finite], well[is_finite])
    y = _standardize_within_wells(covariate[is_finite, None], well[is_finite])[:, 0]
    if not y[1::2].any():
        return 0.0
    weights = np.linalg.solve(x[::2].T @ x[::2] + _REGRESSION_RIDGE * np.eye(x.shape[1]), x[::2].T @ y[::2])
    return float(max(0, 1 - np.mean((y[1::2] - x[1::2] @ weights) ** 2) / np.mean(y[1::2] ** 2)))


def compute_tile_variance(points: np.ndarray, tile: np.ndarray, well: np.ndarray) -> float:
    """Find the axis that best separates a well's tiles in the even rows; return its between-tile share in the odd."""
    x = _standardize_within_wells(points, well)
    tile = np.unique(tile, return_inverse=True)[1]
    even, odd = (Moments.from_blocks([x[n::2]], tile[n::2], well[n::2], tile.max() + 1) for n in (0, 1))
    axis = eigh(even.between, even.within + _COVARIANCE_RIDGE * np.eye(x.shape[1]))[1][:, -1]
    between = max(0, axis @ odd.between @ axis)
    return float(between / (between + axis @ odd.within @ axis)) if between else 0.0
