"""Sums, means and ranks within groups of rows, and the scaling of rows and columns.

The sums take NumPy arrays or torch tensors on any device, and return the type of `values`. torch is imported on first
use, because the commands that only read a screen need the other functions.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", np.ndarray, "torch.Tensor")

_MIN_RELATIVE_STD = 1e-12  # A column with a lower ratio of standard deviation to mean is constant but for rounding.
_CPU_CHUNK_VALUE_COUNT = 2**19
"""Values are masked and converted in chunks of this size, so that the copies stay in the cache."""


def to_tensor(values: np.ndarray | torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    """Convert `values` to a tensor on `device`. On the CPU, a writable contiguous array shares its memory."""
    import torch

    if isinstance(values, np.ndarray):
        values = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
        # A blocking copy would also wait for all work that is queued on a GPU.
        return torch.as_tensor(values).to(device, non_blocking=True)
    return torch.as_tensor(values, device=device)


def accumulate_by_group(totals: Array, values: np.ndarray | torch.Tensor, groups: np.ndarray | torch.Tensor) -> None:
    """Add each row of `values` to the row of `totals` that `groups` gives, in place. Rows of group -1 are omitted."""
    import torch

    target = torch.as_tensor(totals)
    rows = to_tensor(values, target.device)
    indices = to_tensor(groups, target.device).long()
    if not target.numel():
        return
    # Host labels are tested on the host, so that a GPU is not synchronized.
    has_omitted_rows = not isinstance(groups, np.ndarray) or groups.min(initial=0) < 0
    chunk_size = max(1, _CPU_CHUNK_VALUE_COUNT // target[0].numel() if target.is_cpu else len(rows))
    for chunk, chunk_indices in zip(rows.split(chunk_size), indices.split(chunk_size), strict=True):
        if has_omitted_rows:
            is_omitted = (chunk_indices < 0).view(-1, *[1] * (rows.ndim - 1))
            target.index_add_(0, chunk_indices.clamp(min=0), chunk.masked_fill(is_omitted, 0).to(target.dtype))
        else:
            target.index_add_(0, chunk_indices, chunk.to(target.dtype))


def sum_by_group(values: Array, groups: np.ndarray | torch.Tensor, count: int) -> Array:
    """Sum the rows of each of `count` groups in float64. Rows of group -1 are omitted."""
    import torch

    shape = (count, *values.shape[1:])
    totals = np.zeros(shape) if isinstance(values, np.ndarray) else values.new_zeros(shape, dtype=torch.float64)
    accumulate_by_group(totals, values, groups)
    return totals


def average_by_group(values: Array, groups: np.ndarray | torch.Tensor, count: int) -> Array:
    """Average the rows of each of `count` groups in float64. An empty group gets zeros."""
    shape = (len(values), *[1] * (values.ndim - 1))
    ones = np.ones(shape) if isinstance(values, np.ndarray) else values.new_ones(shape)
    return sum_by_group(values, groups, count) / sum_by_group(ones, groups, count).clip(1)


def rank_within_groups(groups: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Compute each row's zero-based rank within its group, in ascending order of `key`."""
    order = np.lexsort((key, groups))
    sizes = np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    rank = np.empty(len(groups), np.int64)
    rank[order] = np.arange(len(groups)) - starts[groups[order]]
    return rank


def compute_excess_distance(means: np.ndarray, sizes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Compute the squared norm of each centered mean, minus twice that expected of `sizes` random `points`."""
    return np.sum(means**2, axis=1) - 2 * points.var(0).sum() / sizes


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Scale each column to zero mean and unit variance, in float64. A constant column becomes zeros."""
    mean = values.mean(axis=0, dtype=np.float64)
    centered = values - mean
    std = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(values))
    return np.divide(centered, np.where(std > _MIN_RELATIVE_STD * np.abs(mean), std, np.inf), out=centered)


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale each row to unit norm, so that dot products are cosine similarities. A row of zeros is unchanged."""
    norm = np.linalg.norm(values, axis=1, keepdims=True)
    return values / np.where(norm > 0, norm, 1)
