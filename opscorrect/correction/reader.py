"""Batches of a model's features, read from the feature cache if there is one and otherwise measured from crops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
from torch import Tensor

from opscorrect.datasets.loader import BatchLoader, concatenate_batches
from opscorrect.model.scbd import SCBD


class CellBatch(NamedTuple):
    """A batch of cells, on the device."""

    positions: Tensor
    """The position of each cell in the requested `cell_indices`."""
    env: Tensor
    crops: Tensor
    """Empty if the model does not need them."""
    features: Tensor
    """The output of `SCBD.extract_features`."""
    uncorrected: Tensor | None
    """The uncorrected features, if they are cached."""


@dataclass(frozen=True)
class FeatureReader:
    """`env` is the environment of each cell, and `background` and `scale` have one row for each environment.

    A row of `cache` holds a cell's uncorrected features and then its fixed features.
    """

    model: SCBD
    loader: BatchLoader
    env: np.ndarray
    background: Tensor
    scale: Tensor
    cache: BatchLoader | None = None

    def split_cached_row(self, cached: Tensor) -> tuple[Tensor, Tensor]:
        """Split rows of the cache into the uncorrected and the fixed features."""
        uncorrected_count = self.model.engineered.feature_count
        return cached[:, :uncorrected_count], cached[:, uncorrected_count:]

    def map_cells(
        self, function: Callable[[CellBatch], list[Tensor]], cell_indices: np.ndarray
    ) -> Iterator[list[Tensor]]:
        """Yield the outputs of `function` for consecutive batches of `cell_indices`, on the device of every rank."""
        env = self.loader.to_index_tensor(self.env[cell_indices])
        batch_size = self.loader.batch_size
        cached_batches: Iterator[tuple[Tensor, Tensor] | None] = repeat(None)
        if self.cache:
            cached_batches = self.cache.stream_padded_batches(cell_indices, batch_size)
        needs_crops = self.model.needs_crops or not self.cache

        def process_batch(inputs: Tensor, positions: Tensor) -> list[Tensor]:
            crops = inputs if needs_crops else inputs[:0]
            uncorrected = fixed = None
            if not needs_crops:
                uncorrected, fixed = self.split_cached_row(inputs)
            elif cached := next(cached_batches):
                uncorrected, fixed = self.split_cached_row(cached[1])
            batch_env = env[positions]
            features = self.model.extract_features(crops, self.background[batch_env], self.scale[batch_env], fixed)
            return function(CellBatch(positions, batch_env, crops, features, uncorrected))

        self.model.eval()
        source = self.cache if self.cache and not needs_crops else self.loader
        return source.map_tensors(process_batch, cell_indices, batch_size)

    def collect_outputs(self, function: Callable[[CellBatch], Tensor], cell_indices: np.ndarray) -> np.ndarray:
        """Concatenate the single output of `function` over all batches, on the host."""
        return concatenate_batches(self.map_cells(lambda batch: [function(batch)], cell_indices), len(cell_indices))

    def read_uncorrected(self, cell_indices: np.ndarray) -> np.ndarray:
        """Return the features that `zs` and `X_raw` use, which no environment statistic has changed."""
        if self.cache:
            return self.cache.collect_outputs(lambda cached, _: self.split_cached_row(cached)[0], cell_indices)
        return self.loader.collect_outputs(lambda crops, _: self.model.measure_uncorrected(crops)[1], cell_indices)
