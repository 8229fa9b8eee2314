"""The unit of all comparisons: the cells of one replicate in one block of comparable batches."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

NOISE_FIT_ITERATIONS = 3
MAX_NOISE_RATIO = 9
"""A null replicate's squared error counts as at most this multiple of its expectation when the noise is fitted."""


@dataclass(frozen=True)
class Parts:
    """One row for each pair of a replicate (a guide or a well) and a block that has cells."""

    replicate: np.ndarray
    block: np.ndarray
    cell_counts: np.ndarray
    means: np.ndarray

    def __len__(self) -> int:
        return len(self.replicate)

    def select_rows(self, rows: np.ndarray) -> "Parts":
        """Return the parts that the mask or the indices `rows` select."""
        return Parts(self.replicate[rows], self.block[rows], self.cell_counts[rows], self.means[rows])

    def average_by(self, group: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the number of the cells of each group of parts. An empty group has a mean of zero."""
        cell_counts = np.bincount(group, self.cell_counts, group_count)
        shares = (self.cell_counts / cell_counts[group]).astype(self.means.dtype)
        weights = sparse.csc_array((shares, group, np.arange(len(self) + 1)), (group_count, len(self)))
        return weights @ self.means, cell_counts

    def merge_blocks(self) -> "Parts":
        """Return one part for each replicate, in the order of the replicates. It has the block of its first part."""
        replicates, first_rows, group = np.unique(self.replicate, return_index=True, return_inverse=True)
        if np.array_equal(replicates, self.replicate):
            return self
        means, cell_counts = self.average_by(group, len(replicates))
        return Parts(replicates, self.block[first_rows], cell_counts, means)

    def center_on(self, reference: "Parts") -> "Parts":
        """Subtract the mean of `reference` in each block. A block that `reference` lacks is left as it is."""
        block_count = max(self.block.max(initial=0), reference.block.max(initial=0)) + 1
        centers, _ = reference.average_by(reference.block, block_count)
        return replace(self, means=self.means - (centers if block_count == 1 else centers[self.block]))


@dataclass(frozen=True)
class NoiseModel:
    """The expected squared error of a replicate's mean: `replicate_variance + cell_variance / cell_count`."""

    replicate_variance: float
    cell_variance: float
    standard_error: float = 0.0
    """The standard error of `replicate_variance`."""

    @classmethod
    def fit(cls, null: Parts, cell_variance: float) -> "NoiseModel":
        """Attribute to replicates the scatter of the centered `null` that `cell_variance` does not explain."""
        block_count = len(np.unique(null.block))
        merged = null.merge_blocks()
        lost_count = block_count if len(merged) == len(null) else 1
        model = cls(0.0, max(cell_variance, 1e-12))
        if len(merged) <= lost_count:
            return model
        squared_errors = np.sum(merged.means**2, axis=1) * len(merged) / (len(merged) - lost_count)
        sampling_errors = model.cell_variance / merged.cell_counts
        excess = max(0.0, np.median(squared_errors - sampling_errors))
        for _ in range(NOISE_FIT_ITERATIONS):
            expected = max(excess, 0) + sampling_errors
            clipped_errors = np.minimum(squared_errors, MAX_NOISE_RATIO * expected)
            excess = np.average(clipped_errors - sampling_errors, weights=expected**-2)
        weights = expected**-2 / np.sum(expected**-2)
        standard_error = float(np.linalg.norm(weights * (clipped_errors - sampling_errors - excess)))
        if excess >= 0:
            return cls(float(excess), model.cell_variance, standard_error)
        return cls(0.0, max(float(np.mean(clipped_errors * merged.cell_counts)), 1e-12), standard_error)

    def predict_variances(self, cell_counts: np.ndarray) -> np.ndarray:
        """Return the expected squared error of a mean of each of `cell_counts` cells."""
        return self.replicate_variance + self.cell_variance / cell_counts
