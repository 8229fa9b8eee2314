"""The prototypes that the filter bank learns to predict, computed from the read-out of the previous stage."""

import numpy as np

from opscorrect.stats.grouped import sum_by_group
from opscorrect.stats.linalg import compute_whitening_axes

_PRIOR_SIZE_FRACTION = 0.3
"""A mean is shrunk toward zero by this fraction of the median number of cells, so that small classes count less."""


def compute_prototypes(sums: np.ndarray, sizes: np.ndarray, class_target: np.ndarray) -> np.ndarray:
    """Compute each class's prototype from the (class, dimension) `sums` of its `sizes` centered embeddings.

    A prototype is the mean of the target's other classes, so it has none of the class's own noise or off-target
    effects; a target's only class has its own mean. Prototypes are whitened, so that weak phenotypes are learned too,
    and each axis is weighted by the square root of its correlation with the classes' own means.
    """
    other_sums = sum_by_group(sums, class_target, int(class_target.max()) + 1)[class_target] - sums
    other_sizes = np.bincount(class_target, sizes)[class_target] - sizes
    has_others = other_sizes > 0
    other_sums = np.where(has_others[:, None], other_sums, sums)
    other_sizes = np.where(has_others, other_sizes, sizes)
    prior_size = _PRIOR_SIZE_FRACTION * np.median(other_sizes[sizes > 0])
    means = other_sums / np.maximum(other_sizes + prior_size, 1)[:, None]
    axes = compute_whitening_axes((means.T * sizes) @ means / sizes.sum())
    whitened = means @ axes
    agreement = whitened.T @ (sums @ axes) / sizes.sum()
    reliabilities, directions = np.linalg.eigh((agreement + agreement.T) / 2)
    prototypes = whitened @ directions * np.sqrt(reliabilities.clip(0))
    return np.pad(prototypes, ((0, 0), (0, sums.shape[1] - axes.shape[1]))).astype(np.float32)
