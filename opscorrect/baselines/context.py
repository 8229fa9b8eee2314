"""The inputs that all baselines share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from opscorrect.cells.labels import Labels
from opscorrect.correction.calibration import choose_sample, set_screen_scale
from opscorrect.correction.effects import Sample
from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.scbd import SCBD, compress_pixels
from opscorrect.model.texture import TextureFeatures
from opscorrect.progress import create_progress_bar
from opscorrect.runs.recipes import Recipe


@dataclass
class CellBatch:
    """The crops or feature rows `inputs` of the cells `cell_indices`."""

    context: "BaselineContext"
    cell_indices: Tensor
    inputs: Tensor

    @cached_property
    def features(self) -> Tensor:
        """The uncorrected features, which are measured once for all baselines."""
        return self.context.measure_features(self.inputs)

    @property
    def env(self) -> Tensor:
        return self.context.env[self.cell_indices]


Embedder = Callable[[CellBatch], Tensor]


class BaselineContext:
    """`is_training` marks the cells whose labels may be learned. Networks take their size and steps from `recipe`."""

    def __init__(self, loader: BatchLoader, labels: Labels, is_training: np.ndarray, recipe: Recipe) -> None:
        self.loader = loader
        self.labels = labels
        self.is_training = is_training & labels.is_usable
        self.recipe = recipe
        self.env = loader.to_index_tensor(labels.env)
        channel_count, size = loader.input_shape
        self._texture_features = TextureFeatures(channel_count, size).to(loader.device) if size else None

    @cached_property
    def sample(self) -> Sample:
        """The cells that statistics are taken from. An environment with no labeled cell contributes all its cells."""
        labels = self.labels
        is_eligible = labels.is_usable | (np.bincount(labels.env, labels.is_usable) == 0)[labels.env]
        feature_count = self._texture_features.feature_count if self._texture_features else self.loader.input_shape[0]
        target = np.where(labels.is_usable, labels.target, len(labels.target_names))
        return choose_sample(labels, is_eligible, target, len(labels.env_names), feature_count)

    @cached_property
    def sample_features(self) -> np.ndarray:
        return self.loader.collect_outputs(lambda inputs, _: self.measure_features(inputs), self.sample.rows)

    @cached_property
    def model(self) -> SCBD:
        """An untrained model, which supplies the pixel scale and the numeric precision."""
        model = self.recipe.build_model(*self.loader.input_shape, self.loader.device)
        set_screen_scale(model, self.loader, self.sample)
        return model

    def scale_pixels(self, crops: Tensor) -> Tensor:
        """Compress the pixels, with one scale for the whole screen."""
        return compress_pixels(crops, self.model.background, self.model.scale)

    def measure_features(self, inputs: Tensor) -> Tensor:
        """Measure the fixed features of the default model, with no batch correction."""
        if self._texture_features:
            return self._texture_features(self.scale_pixels(inputs))
        return self.model.measure_uncorrected(inputs)[1]

    def embed_all_cells(self, embedders: Sequence[Embedder]) -> Iterator[list[np.ndarray]]:
        """Yield the output of each embedder, for one block of cells at a time."""

        def embed_batch(inputs: Tensor, cell_indices: Tensor) -> list[Tensor]:
            batch = CellBatch(self, cell_indices, inputs)
            return [embedder(batch).float() for embedder in embedders]

        with create_progress_bar("Embedding the baselines", self.loader.cell_count, "cells") as progress_bar:
            for block in self.loader.map_batches(embed_batch, np.arange(self.loader.cell_count)):
                yield block
                progress_bar.update(len(block[0]))
