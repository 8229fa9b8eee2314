"""A fitted model together with the statistics of one screen, which embeds that screen's cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from opscorrect.cells.covariates import Covariates
from opscorrect.correction.corrector import Corrector
from opscorrect.correction.reader import CellBatch, FeatureReader
from opscorrect.errors import OpscorrectError
from opscorrect.progress import create_progress_bar
from opscorrect.runs.run import FittedModel


@dataclass(frozen=True)
class Embedder:
    """The rows of the calibration and corrections of `fitted` are the environments and tiles of the reader's screen."""

    fitted: FittedModel
    reader: FeatureReader
    covariates: Covariates
    tile: np.ndarray
    fits_statistics: np.ndarray | None = None
    """Whether each cell helped to fix the statistics of a new environment; None if there is none."""

    def embed_cells(self, cell_indices: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yield `zc`, `zs`, the uncorrected components and the measurements of consecutive blocks of cells."""
        model = self.fitted.model
        model.freeze_for_inference()
        mean = self.reader.loader.to_float_tensor(self.fitted.components.mean)
        axes = self.reader.loader.to_float_tensor(self.fitted.components.axes)
        corrector = self.create_corrector(cell_indices)

        def process_batch(batch: CellBatch) -> list[Tensor]:
            readout_input = self.compute_readout_input(batch, corrector)
            z = model.apply_readout(readout_input)
            if corrector:
                z = corrector.align_embedding(z, batch.env)
            zs, uncorrected = model.embed_style(batch.crops, batch.uncorrected)
            measurements = model.select_measurements(readout_input, uncorrected)
            return [F.normalize(z), zs, (uncorrected - mean) @ axes, measurements]

        block: list[np.ndarray] = []
        with create_progress_bar("Embedding", len(cell_indices), "cells") as progress_bar:
            for outputs in self.reader.map_cells(process_batch, cell_indices):
                if block:
                    yield block  # The caller writes the previous block while a GPU computes `outputs`.
                block = [output.cpu().numpy() for output in outputs]
                if not all(np.isfinite(matrix).all() for matrix in block):
                    raise OpscorrectError(
                        "An embedding is not finite. Check that the input has the units of the training screen."
                    )
                progress_bar.update(len(block[0]))
        if block:
            yield block

    def create_corrector(self, cell_indices: np.ndarray) -> Corrector | None:
        corrections = self.fitted.corrections
        if corrections is None:
            return None
        return Corrector(corrections, self.covariates, self.tile, cell_indices, self.reader.loader.device)

    def compute_readout_input(self, batch: CellBatch, corrector: Corrector | None) -> Tensor:
        """Compute the read-out's input, with the local effects removed if there is a `corrector`."""
        values = self.fitted.model.compute_readout_input(batch.features, self.fitted.calibration.select_rows(batch.env))
        return corrector.remove_local_effects(values, batch.positions, batch.env) if corrector else values
