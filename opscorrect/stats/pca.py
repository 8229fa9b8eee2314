"""Principal component analysis of standardized columns."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

COMPONENT_COUNT = 50
_MIN_STD = 1e-4


@dataclass(frozen=True)
class PrincipalComponents:
    """The scores of `features` are `(features - mean) @ axes`. `axes` includes the scaling to unit variance."""

    mean: np.ndarray
    axes: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, component_count: int = COMPONENT_COUNT) -> "PrincipalComponents":
        """Fit up to `component_count` components to (row, feature) values. Constant columns get no weight."""
        mean = features.mean(0, dtype=np.float64)
        std = features.std(0, dtype=np.float64)
        scale = np.where(std > _MIN_STD, std, np.inf)
        standardized = (features - mean) / scale
        column_count = len(mean)
        leading = (max(0, column_count - component_count), column_count - 1)
        axes = eigh(standardized.T @ standardized, subset_by_index=leading, check_finite=False)[1][:, ::-1]
        axes = axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(axes.shape[1])])
        return cls(mean.astype(np.float32), (axes / scale[:, None]).astype(np.float32))
