"""The feature cache: the label-free features of every cell of an image screen, each measured once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from opscorrect.correction.effects import Sample
from opscorrect.correction.reader import FeatureReader
from opscorrect.datasets.loader import BatchLoader
from opscorrect.errors import wrap_read_errors
from opscorrect.model.default import ImageSCBD
from opscorrect.model.scbd import SCBD, compress_pixels
from opscorrect.outputs import require_space
from opscorrect.progress import create_progress_bar
from opscorrect.stats.grouped import average_by_group
from opscorrect.stats.pca import PrincipalComponents

MAX_CACHE_BYTES = 8 << 30
"""A larger screen sees each cell about once in training, so its features are measured when they are needed."""
_MAX_PCA_CELL_COUNT = 8192

PixelFunction = Callable[[Tensor, Tensor], Tensor]


def should_cache_features(model: SCBD, cell_count: int) -> bool:
    """Decide whether to cache. The outputs of a pretrained encoder are always cached, because they cost far more."""
    if not isinstance(model, ImageSCBD) or model.style_backbone is not None:
        return False
    byte_count = 4 * cell_count * (model.engineered.feature_count + model.fixed_count)
    return bool(model.pretrained_count) or byte_count <= MAX_CACHE_BYTES


class _CacheWriter:
    def __init__(self, reader: FeatureReader, path: Path) -> None:
        assert isinstance(reader.model, ImageSCBD)
        self.model = reader.model.eval()
        self.reader = reader
        self.loader = reader.loader
        self.path = path
        self.temporary_path = path.with_suffix(".writing")
        self.cell_indices = np.arange(self.loader.cell_count)
        self.store = None
        if self.loader.ranks.is_main_rank:
            shape = len(self.cell_indices), self.model.engineered.feature_count + self.model.fixed_count
            require_space(path, 4 * shape[0] * shape[1])
            self.store = np.lib.format.open_memmap(self.temporary_path, "w+", np.float32, shape)

    def write_measured_features(self) -> None:
        def measure_features(crops: Tensor, pixels: Tensor) -> Tensor:
            return torch.cat([self.model.measure_uncorrected(crops)[1], self.model.measure_fixed_features(pixels)], 1)

        columns = slice(-self.model.pretrained_count or None)
        self._write_columns("Measuring features", measure_features, self.cell_indices, columns)

    def write_pretrained_features(
        self, encoder: nn.Module, components: PrincipalComponents | Sample
    ) -> PrincipalComponents:
        """Write the principal components of the encoder's outputs. Given a sample, fit those to it first."""
        component_count = self.model.pretrained_count
        columns = slice(-component_count, None)
        remaining = self.cell_indices
        if isinstance(components, Sample):
            rows = components.rows[:_MAX_PCA_CELL_COUNT]
            env = components.env[:_MAX_PCA_CELL_COUNT]
            encode_crops = self._bind_pixels(lambda _, pixels: encoder(pixels), rows)
            outputs = self.loader.collect_outputs(encode_crops, rows)
            # Differences between environments would otherwise take up components.
            env_means = average_by_group(outputs, env, len(components.condition))
            components = PrincipalComponents.fit(outputs - env_means[env] + outputs.mean(0), component_count)
            axes = np.pad(components.axes, ((0, 0), (0, component_count - components.axes.shape[1])))
            components = PrincipalComponents(components.mean, axes)
            if self.store is not None:
                self.store[rows, columns] = (outputs - components.mean) @ components.axes
            remaining = np.setdiff1d(remaining, rows, assume_unique=True)
        mean = self.loader.to_float_tensor(components.mean)
        projection = self.loader.to_float_tensor(components.axes)
        self._write_columns(
            "Running the pretrained encoder",
            lambda _, pixels: (encoder(pixels) - mean) @ projection,
            remaining,
            columns,
        )
        return components

    def publish_file(self) -> None:
        """Give the complete file its name, and wait until every rank can read it."""

        def rename_file() -> None:
            assert self.store is not None
            self.store.flush()
            self.store = None
            self.temporary_path.replace(self.path)

        self.loader.ranks.run_on_main_rank(rename_file)

    def _bind_pixels(self, function: PixelFunction, cell_indices: np.ndarray) -> Callable[[Tensor, Tensor], Tensor]:
        """Adapt a function of crops and their corrected pixels to the loader's batches of `cell_indices`."""
        env = self.loader.to_index_tensor(self.reader.env[cell_indices])

        def process_batch(crops: Tensor, positions: Tensor) -> Tensor:
            batch_env = env[positions]
            return function(
                crops, compress_pixels(crops, self.reader.background[batch_env], self.reader.scale[batch_env])
            )

        return process_batch

    def _write_columns(
        self, description: str, function: PixelFunction, cell_indices: np.ndarray, columns: slice
    ) -> None:
        process_batch = self._bind_pixels(function, cell_indices)
        start = 0
        with create_progress_bar(description, len(cell_indices), "cells") as progress_bar:
            for (values,) in self.loader.map_batches(lambda *batch: [process_batch(*batch)], cell_indices):
                if self.store is not None:
                    self.store[cell_indices[start : start + len(values)], columns] = values
                start += len(values)
                progress_bar.update(len(values))


def write_feature_cache(
    reader: FeatureReader, path: Path, encoder: nn.Module | None, components: PrincipalComponents | Sample | None
) -> PrincipalComponents | None:
    """Measure all the reader's cells into the file `path`, and return the components of a pretrained `encoder`.

    `components` are those of a finished run, or the sample to fit them to. Every rank must call this.
    """
    writer = _CacheWriter(reader, path)
    writer.write_measured_features()
    fitted_components = writer.write_pretrained_features(encoder, components) if encoder and components else None
    writer.publish_file()
    return fitted_components


def open_feature_cache(reader: FeatureReader, path: Path, store_rows: np.ndarray, *, reused: bool) -> FeatureReader:
    """Return a reader that takes the fixed features from the rows `store_rows` of the file `path`."""
    with wrap_read_errors(path, "Delete it; the features are then measured again."):
        store = np.load(path, mmap_mode="r")
    cache = BatchLoader(store, store_rows, reader.loader.device, reused=reused, ranks=reader.loader.ranks)
    return replace(reader, cache=cache)
