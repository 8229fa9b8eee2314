"""The closed-form part of training: environment statistics, local effects, the read-out and alignment."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from opscorrect.cells.covariates import Covariates
from opscorrect.cells.labels import HASH_RANGE, Labels, TrainingSplit
from opscorrect.correction.alignment import Alignment, fit_alignment
from opscorrect.correction.alpha import AlphaChoice
from opscorrect.correction.calibration import PixelScales, calibrate_features
from opscorrect.correction.corrector import Corrections, CovariateDesign, DesignEncoder
from opscorrect.correction.effects import Sample
from opscorrect.correction.local import LocalEffects, fit_local_effects
from opscorrect.correction.prototypes import compute_prototypes
from opscorrect.correction.reader import CellBatch, FeatureReader
from opscorrect.correction.readout import Readout, ReadoutSettings, ValidationCells
from opscorrect.datasets.loader import concatenate_batches
from opscorrect.errors import UndefinedScore
from opscorrect.metrics.mixing import compute_knn_mixing
from opscorrect.model.default import DefaultSCBD, FilterSCBD
from opscorrect.model.scbd import Calibration
from opscorrect.progress import create_progress_bar
from opscorrect.runs.run import FittedModel
from opscorrect.stats.grouped import normalize_rows
from opscorrect.stats.moments import Moments
from opscorrect.stats.pca import PrincipalComponents
from opscorrect.training.validation import compute_held_out_scores

MIN_NETWORK_GAIN = 0.02
"""The network is kept if it raises the validation signal by this fraction, and by more than its standard error."""
_MAX_READOUT_CELL_COUNT = 4_000_000  # 200 cells for each guide of the paper's screen.
_MAX_HELD_OUT_CELL_COUNT = 50_000
_MAX_HELD_OUT_VALUE_COUNT = 50_000_000
_MAX_MIXING_CELL_COUNT = 10_000
_MAX_SINGLE_THREAD_FEATURE_COUNT = 500
_BLOCK_SIZE = 2048


@dataclass(frozen=True)
class StageResult:
    """A model that is ready to embed, and how it scores on the held-out cells."""

    fitted: FittedModel
    scores: dict[str, float]
    alpha_choice: AlphaChoice | None = None
    network_gain: float | None = None
    """The relative increase of the validation signal that the network gives, if it was measured."""
    is_complete: bool = True
    """Whether the read-out was solved from all the cells that the final one uses."""
    prototypes: np.ndarray | None = None
    """What the filters learn to predict in the next stage, if there is one."""


class CorrectionFitter:
    """Fit everything but the network's weights. `alpha` is None if it is to be selected.

    The cells that are kept in memory are `sample`, followed by a subset of the held-out cells.
    """

    def __init__(
        self,
        reader: FeatureReader,
        labels: Labels,
        covariates: Covariates,
        split: TrainingSplit,
        sample: Sample,
        scales: PixelScales,
        components: PrincipalComponents,
        pretrained_components: PrincipalComponents | None,
        alpha: float | None,
    ) -> None:
        self.reader = reader
        self.loader = reader.loader
        self.model = reader.model
        self.labels = labels
        self.covariates = covariates
        self.split = split
        self.sample = sample
        self.scales = scales
        self.components = components
        self.pretrained_components = pretrained_components
        self.alpha = alpha
        self.target_count = len(labels.target_names)
        held_out = np.setdiff1d(np.flatnonzero(split.held_out & labels.is_usable), sample.rows)
        held_out_count = min(_MAX_HELD_OUT_CELL_COUNT, _MAX_HELD_OUT_VALUE_COUNT // self.model.feature_count)
        self.rows = np.r_[sample.rows, held_out[np.argsort(labels.cell_hash[held_out], kind="stable")[:held_out_count]]]
        self.env = labels.env[self.rows]
        unsampled = np.setdiff1d(np.flatnonzero(split.classes.index_by_cell >= 0), sample.rows, assume_unique=True)
        self.unsampled = unsampled[labels.cell_hash[unsampled] / HASH_RANGE * len(unsampled) < _MAX_READOUT_CELL_COUNT]
        self.design, self.design_effects = CovariateDesign.fit(
            covariates, covariates.fit_scaling(), sample, self.target_count
        )

    def fit_stage(self, *, is_final: bool) -> StageResult | None:
        """Fit the model as it is now; None if its outputs are not finite. A final stage reads beyond the sample."""
        features = self.reader.collect_outputs(lambda batch: batch.features, self.rows)
        if not np.isfinite(features).all():
            return None
        sample_features = features[: len(self.sample.rows)]
        calibration, reference = calibrate_features(sample_features, self.sample, self.scales, self.target_count)
        values = self._compute_readout_inputs(features, calibration)
        del features, sample_features
        if not np.isfinite(values).all():
            return None
        fitted = FittedModel(self.model, calibration, reference, self.components, self.pretrained_components)
        if not isinstance(self.model, DefaultSCBD):
            return StageResult(fitted, self._score_embedding(values))
        # On small matrices, the idle threads of NumPy's, SciPy's and torch's pools cost more than the busy ones gain.
        with threadpool_limits(1 if values.shape[1] < _MAX_SINGLE_THREAD_FEATURE_COUNT else None, "blas"):
            return self._fit_corrections(self.model, fitted, values, is_final)

    def _fit_corrections(
        self, model: DefaultSCBD, fitted: FittedModel, values: np.ndarray, is_final: bool
    ) -> StageResult:
        needs_prototypes = isinstance(model, FilterSCBD) and not is_final
        extra_rows = self.unsampled if is_final or needs_prototypes else self.unsampled[:0]
        classes = self.split.classes
        design = DesignEncoder(self.design, self.covariates, self.rows, torch.device("cpu"))
        terms = design.encode_batch(torch.arange(len(self.rows)), torch.from_numpy(self.env)).numpy()
        local, moments = self._fit_local_effects(
            model, fitted.calibration, values, terms, classes.index_by_cell, extra_rows
        )
        selection_moments = moments
        if self.split.validates_on_wells:
            no_rows = extra_rows[:0]
            selection_moments = self._fit_local_effects(
                model, fitted.calibration, values, terms, self.split.gradient_classes, no_rows
            )[1]
        tile_scores = local.tile_scores[self.labels.tile[self.rows]]
        for rows in _split_rows(len(values)):
            values[rows] -= terms[rows] @ local.coefficients + tile_scores[rows] @ local.tile_loadings

        is_validation = self.split.is_validation[self.rows]
        validation = ValidationCells(values[is_validation], self.labels.target[self.rows[is_validation]])
        readout = Readout(selection_moments, model.fixed_count, classes.target, self.target_count, validation)
        settings = readout.choose_regularization(1.0 if self.alpha is None else self.alpha)
        network_gain = None
        was_trained = model.uses_network
        if was_trained:
            settings, network_gain = readout.choose_network_ridge(settings, MIN_NETWORK_GAIN)
        alpha_choice = None
        if self.alpha is None and (was_trained or is_final):
            alpha_choice = readout.choose_alpha(settings, lambda trial: self._score_mixing(readout, trial, values))
            settings = replace(settings, alpha=alpha_choice.alpha)

        prototypes = None
        if needs_prototypes:
            class_sums = readout.moments.by_unit @ readout.compute_projection(settings)
            prototypes = compute_prototypes(class_sums, readout.moments.sizes, classes.target)
        if self.split.validates_on_wells:
            readout = Readout(moments, model.fixed_count, classes.target, self.target_count, validation)
        model.uses_network = settings.network_ridge is not None
        model.origin.copy_(self.loader.to_float_tensor(readout.compute_origin(settings)))
        model.projection.copy_(self.loader.to_float_tensor(readout.compute_projection(settings)))
        if not was_trained:
            initial_projection = readout.compute_projection(settings, uses_genes=False)[: model.fixed_count]
            model.initial_projection.copy_(self.loader.to_float_tensor(initial_projection))
        z, alignment = self._embed_values(readout, settings, values)
        fitted = replace(fitted, corrections=Corrections(self.design, self.design_effects, local, alignment))
        is_complete = len(extra_rows) == len(self.unsampled)
        return StageResult(fitted, self._score_embedding(z), alpha_choice, network_gain, is_complete, prototypes)

    def _fit_local_effects(
        self,
        model: DefaultSCBD,
        calibration: Calibration,
        values: np.ndarray,
        terms: np.ndarray,
        cell_class: np.ndarray,
        extra_rows: np.ndarray,
    ) -> tuple[LocalEffects, Moments]:
        """Accumulate the moments of the cells in memory and of `extra_rows`, and remove the local effects from them."""
        blocks = (np.hstack([values[rows], terms[rows]]) for rows in _split_rows(len(values)))
        rows = np.r_[self.rows, extra_rows]
        moments = Moments.from_blocks(
            chain(blocks, self._stream_readout_inputs(calibration, extra_rows)),
            cell_class[rows],
            self.labels.tile[rows],
            len(self.split.classes.target),
            device=self.loader.device,
        )
        column_blocks = [slice(0, model.fixed_count)]
        if model.uses_network:
            column_blocks.append(slice(model.fixed_count, values.shape[1]))
        return fit_local_effects(moments, terms.shape[1], self.labels.tile_well, column_blocks)

    def _stream_readout_inputs(self, calibration: Calibration, cell_indices: np.ndarray) -> Iterator[Tensor]:
        """Yield blocks of the read-out's input, followed by the terms of the covariates."""
        if not len(cell_indices):
            return
        design = DesignEncoder(self.design, self.covariates, cell_indices, self.loader.device)

        def process_batch(batch: CellBatch) -> list[Tensor]:
            values = self.model.compute_readout_input(batch.features, calibration.select_rows(batch.env))
            return [torch.cat([values, design.encode_batch(batch.positions, batch.env)], 1)]

        with create_progress_bar("Solving the read-out", len(cell_indices), "cells", delay=10) as progress_bar:
            for (block,) in self.reader.map_cells(process_batch, cell_indices):
                yield block
                progress_bar.update(len(block))

    @torch.no_grad()
    def _compute_readout_inputs(self, features: np.ndarray, calibration: Calibration) -> np.ndarray:
        def process_block(rows: slice) -> list[Tensor]:
            statistics = calibration.select_rows(self.loader.to_index_tensor(self.env[rows]))
            return [self.model.compute_readout_input(self.loader.to_float_tensor(features[rows]), statistics)]

        return concatenate_batches(map(process_block, _split_rows(len(features))), len(features))

    def _embed_values(
        self, readout: Readout, settings: ReadoutSettings, values: np.ndarray
    ) -> tuple[np.ndarray, Alignment]:
        """Project the cells in memory, and align them by maps that are fitted to the training cells alone."""
        projection = readout.compute_projection(settings)
        z = values @ projection - readout.compute_origin(settings) @ projection
        cell_class = self.split.classes.index_by_cell[self.rows]
        is_training = cell_class >= 0
        alignment = fit_alignment(z[is_training], self.env[is_training], cell_class[is_training], self.labels.condition)
        return alignment.transform_cells(z, self.env), alignment

    def _score_mixing(self, readout: Readout, settings: ReadoutSettings, values: np.ndarray) -> float:
        """Compute `knn_mixing` of the held-out cells of one condition, given their targets."""
        condition = self.labels.condition[self.env]
        is_held_out = self.split.held_out[self.rows]
        if not is_held_out.any():
            return 1.0
        queries = np.flatnonzero(is_held_out & (condition == condition[is_held_out][0]))[:_MAX_MIXING_CELL_COUNT]
        zc = normalize_rows(self._embed_values(readout, settings, values)[0][queries])
        with suppress(UndefinedScore):
            return compute_knn_mixing(zc, self.env[queries], strata=self.labels.target[self.rows[queries]])
        return 1.0

    def _score_embedding(self, z: np.ndarray) -> dict[str, float]:
        return compute_held_out_scores(normalize_rows(z), self.rows, self.labels, self.split.held_out)


def _split_rows(row_count: int) -> list[slice]:
    return [slice(start, start + _BLOCK_SIZE) for start in range(0, row_count, _BLOCK_SIZE)]
