"""What the scores need of one embedding: the sums of its guides, and samples of its cells."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from opscorrect.errors import InputError
from opscorrect.evaluation.guide_sums import GuideSums
from opscorrect.evaluation.partition import CellPartition
from opscorrect.evaluation.shared_reader import RowSample, SharedReader
from opscorrect.io.h5ad_reader import iter_blocks


class EmbeddingSummary:
    """A summary of `matrix`. A matrix on disk is read once, in blocks, for both the sums and the samples."""

    def __init__(self, matrix: Any, partition: CellPartition, device: torch.device) -> None:
        self.matrix = matrix
        self.partition = partition
        self.device = device
        self._is_in_memory = isinstance(matrix, np.ndarray)
        self.reader = SharedReader(matrix)
        self.reader.register_factory(self._create_guide_sums)
        if not self._is_in_memory:
            self.reader.register_factory(self._create_row_sample)

    @property
    def guide_sums(self) -> GuideSums:
        return self.reader.get_result(self._create_guide_sums)

    def get_points(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of `rows`, which are part of a sample of the partition."""
        if self._is_in_memory:
            return np.concatenate(list(iter_blocks(self.matrix, rows)))
        sample = self.reader.get_result(self._create_row_sample)
        return sample.values[np.searchsorted(sample.rows, rows)]

    def _create_guide_sums(self) -> GuideSums:
        """Raise `InputError` if the cells have no perturbation column."""
        return GuideSums(self.partition.annotation, self.partition.subset, self.matrix.shape[1], self.device)

    def _create_row_sample(self) -> RowSample:
        """Select the rows of all samples. Missing labels are reported when a sample is used."""
        rows = np.zeros(0, int)
        for held_out in (False, True):
            with suppress(InputError):
                rows = np.union1d(rows, self.partition.get_sample(held_out))
        return RowSample(rows, self.matrix.shape[0])
