"""The statistics of each environment and tile to embed: the run's if it has seen them, and otherwise measured."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opscorrect.cells.covariates import Covariates
from opscorrect.cells.identity import combine_hashes
from opscorrect.cells.labels import HASH_RANGE, HELD_OUT_FRACTION, Labels
from opscorrect.correction.cache import open_feature_cache, should_cache_features, write_feature_cache
from opscorrect.correction.calibration import calibrate_features, choose_sample, scale_environments
from opscorrect.correction.corrector import Corrections, CovariateDesign
from opscorrect.correction.effects import NEW_TARGET, Sample
from opscorrect.correction.local import predict_tile_scores
from opscorrect.correction.reader import CellBatch, FeatureReader
from opscorrect.datasets.loader import BatchLoader
from opscorrect.errors import InputError, format_names
from opscorrect.inference.embedder import Embedder
from opscorrect.model.scbd import DIMENSIONS, Calibration
from opscorrect.progress import log
from opscorrect.runs.run import FEATURES, FittedModel, RecognizedCells, Run
from opscorrect.stats.contingency import build_contingency_table
from opscorrect.stats.grouped import rank_within_groups

_MIN_SPLIT_CELL_COUNT = 500
"""In a new environment with this many cells, a fifth fit no statistic, so that mixing can be measured out of sample."""
_MAX_TILE_CELL_COUNT = 512
MAX_MIX_DISTANCE = 0.15
"""The chi-square distance from the training mix of targets, beyond sampling error, up to which a mix is the same."""
MIN_KNOWN_SHARE = 0.9
MIN_ANCHOR_CELL_COUNT = 10
"""Anchors are the cells of controls and of perturbations that the run knows."""


def create_embedder(
    run: Run,
    loader: BatchLoader,
    labels: Labels,
    covariates: Covariates,
    recognized: RecognizedCells,
    scratch_directory: Path | None,
) -> Embedder:
    """Load the run's model, and measure what it has not seen. A feature cache may be written to `scratch_directory`."""
    labels = _recode_conditions(labels, run)
    fitted, is_new = _select_stored_statistics(run, run.load_model(loader.device), labels, recognized)
    model = fitted.model
    target = np.append(pd.Index(run.manifest["targets"]).get_indexer(labels.target_names), -1)[labels.target]
    is_fitting = np.ones(len(labels.env), bool)
    if fitted.corrections:
        is_large = np.bincount(labels.env, labels.passes_qc, len(is_new)) >= _MIN_SPLIT_CELL_COUNT
        is_fitting = ~(is_new & is_large)[labels.env] | (
            combine_hashes(labels.cell_hash, 1) / HASH_RANGE > HELD_OUT_FRACTION
        )

    calibration = fitted.calibration
    if is_new.any():
        is_eligible, target = _select_reference_cells(labels, target, run, is_new)
        is_eligible &= is_new[labels.env] & is_fitting
        sample = choose_sample(labels, is_eligible, target, len(run.manifest["environments"]), model.feature_count)
        scales = scale_environments(model, loader, sample, fitted.reference.pixels)
        calibration = _merge_calibrations(
            calibration, calibration._replace(background=scales.background, scale=scales.scale), is_new
        )
    reader = FeatureReader(model, loader, labels.env, calibration.background, calibration.scale)
    reader = _attach_cache(run, fitted, reader, recognized, is_new, scratch_directory)
    if is_new.any():
        features = reader.collect_outputs(lambda batch: batch.features, sample.rows)
        measured = calibrate_features(features, sample, scales, fitted.reference.features)[0]
        fitted = replace(fitted, calibration=_merge_calibrations(calibration, measured, is_new))
        del features
    embedder = Embedder(fitted, reader, covariates, labels.tile)
    corrections = fitted.corrections
    if corrections is None:
        return embedder

    if is_new.any():
        corrections = _center_new_covariates(corrections, covariates, sample, is_new)
    corrections = _score_tiles(embedder, corrections, labels, recognized, is_new, is_fitting)
    if is_new.any():
        corrections = _align_new_environments(embedder, corrections, sample, is_new)
        is_fitting &= is_new[labels.env]
        embedder = replace(embedder, fits_statistics=is_fitting)
    return _replace_corrections(embedder, corrections)


def _recode_conditions(labels: Labels, run: Run) -> Labels:
    """Express the condition of each environment in the run's codes."""
    condition = pd.Index(run.manifest["conditions"]).get_indexer(labels.condition_names)
    if (condition < 0).any():
        raise InputError(
            f"The run was trained on the conditions {format_names(run.manifest['conditions'])}, and these cells have "
            f"{format_names(labels.condition_names)}. Train on all the plates together."
        )
    return replace(labels, condition=condition[labels.condition])


def _select_stored_statistics(
    run: Run, fitted: FittedModel, labels: Labels, recognized: RecognizedCells
) -> tuple[FittedModel, np.ndarray]:
    """Order the stored statistics by the screen's environments, and mark those that must be measured instead."""
    is_seen = recognized.env >= 0
    shape = len(labels.env_names), len(run.manifest["environments"])
    overlap = build_contingency_table(labels.env[is_seen], recognized.env[is_seen], shape)
    stored_env = overlap.argmax(1)
    calibration = fitted.calibration.select_rows(torch.from_numpy(stored_env).to(fitted.calibration.mean.device))
    is_new = (np.count_nonzero(overlap, axis=1) != 1) | (calibration.condition.cpu().numpy() != labels.condition)
    corrections = fitted.corrections
    if corrections:
        design = replace(corrections.design, centers=corrections.design.centers[stored_env])
        corrections = replace(corrections, design=design, alignment=corrections.alignment.select_rows(stored_env))
    return replace(fitted, calibration=calibration, corrections=corrections), is_new & fitted.model.uses_statistics


def _merge_calibrations(stored: Calibration, measured: Calibration, is_new: np.ndarray) -> Calibration:
    rows = torch.from_numpy(np.flatnonzero(is_new)).to(stored.mean.device)
    return Calibration(*(old.index_copy(0, rows, new[rows]) for old, new in zip(stored, measured, strict=True)))


def _attach_cache(
    run: Run,
    fitted: FittedModel,
    reader: FeatureReader,
    recognized: RecognizedCells,
    is_new: np.ndarray,
    scratch_directory: Path | None,
) -> FeatureReader:
    """Use the run's feature cache if it has every cell. Otherwise write one, if cells are to be read more than once."""
    ranks = reader.loader.ranks
    is_training_screen = not is_new.any() and bool((recognized.row >= 0).all())
    if is_training_screen and ranks.run_on_main_rank((run.path / FEATURES).exists):
        return open_feature_cache(reader, run.path / FEATURES, recognized.row, reused=False)
    if not should_cache_features(fitted.model, len(reader.env)) or (is_training_screen and not run.recipe.pretrained):
        return reader
    # The mapping of a temporary file remains valid after the file is deleted.
    with (
        nullcontext(scratch_directory)
        if scratch_directory
        else TemporaryDirectory(ignore_cleanup_errors=True) as directory
    ):
        path = Path(directory, FEATURES)
        if not ranks.run_on_main_rank(path.exists):  # An interrupted command may have written it.
            encoder = run.load_pretrained_encoder(reader.loader.device)
            write_feature_cache(reader, path, encoder, fitted.pretrained_components)
        return open_feature_cache(reader, path, np.arange(len(reader.env)), reused=False)


def _replace_corrections(embedder: Embedder, corrections: Corrections) -> Embedder:
    return replace(embedder, fitted=replace(embedder.fitted, corrections=corrections))


def _center_new_covariates(
    corrections: Corrections, covariates: Covariates, sample: Sample, is_new: np.ndarray
) -> Corrections:
    design = corrections.design
    measured, _ = CovariateDesign.fit(covariates, design.scaling, sample, corrections.design_effects)
    centers = np.where(is_new[:, None], measured.centers, design.centers)
    return replace(corrections, design=replace(design, centers=centers))


def _score_tiles(
    embedder: Embedder,
    corrections: Corrections,
    labels: Labels,
    recognized: RecognizedCells,
    is_new: np.ndarray,
    is_fitting: np.ndarray,
) -> Corrections:
    """Give each tile its stored score or, if the run has not seen it, one predicted from the tiles of its well."""
    local = corrections.local
    is_seen = (recognized.tile >= 0) & ~is_new[labels.env]
    stored_tile = np.full(len(labels.tile_well), -1)
    stored_tile[labels.tile[is_seen]] = recognized.tile[is_seen]
    scores = np.zeros((len(stored_tile), len(local.tile_variances)), np.float32)
    has_new_tile = np.isin(labels.tile_well, labels.tile_well[stored_tile < 0])
    rows = np.flatnonzero(has_new_tile[labels.tile] & labels.passes_qc & is_fitting)
    if len(rows) and len(local.tile_variances):
        rows = rows[rank_within_groups(labels.tile[rows], labels.cell_hash[rows]) < _MAX_TILE_CELL_COUNT]
        embedder = _replace_corrections(embedder, replace(corrections, local=replace(local, tile_scores=scores)))
        corrector = embedder.create_corrector(rows)
        axes = embedder.reader.loader.to_float_tensor(local.tile_axes)
        values = embedder.reader.collect_outputs(
            lambda batch: embedder.compute_readout_input(batch, corrector) @ axes, rows
        )
        scores = predict_tile_scores(
            values, labels.tile[rows], labels.target[rows], labels.tile_well, local.tile_variances
        )
    scores[stored_tile >= 0] = local.tile_scores[stored_tile[stored_tile >= 0]]
    return replace(corrections, local=replace(local, tile_scores=scores))


def _align_new_environments(
    embedder: Embedder, corrections: Corrections, sample: Sample, is_new: np.ndarray
) -> Corrections:
    """Align the new environments that hold the training mix of targets. In any other, a difference may be biology."""
    has_training_mix = sample.target == -1
    rows = sample.rows[has_training_mix]
    embedder = _replace_corrections(embedder, corrections)
    corrector = embedder.create_corrector(rows)

    def project_batch(batch: CellBatch) -> Tensor:
        return embedder.fitted.model.apply_readout(embedder.compute_readout_input(batch, corrector))

    z = embedder.reader.collect_outputs(project_batch, rows).reshape(len(rows), DIMENSIONS)
    alignment = corrections.alignment.align_new_environments(is_new, z, sample.env[has_training_mix], sample.condition)
    return replace(corrections, alignment=alignment)


def _select_reference_cells(
    labels: Labels, target: np.ndarray, run: Run, is_new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select the cells that measure each new environment, and give each its `Sample.target`.

    An environment with the training screen's mix of targets is measured on all its cells, without their labels.
    Any other is measured on its anchors, or the effects of its new perturbations would be removed.
    """
    training_counts = np.array(run.manifest["target_cells"])
    target_condition = np.arange(len(training_counts)) % len(run.manifest["conditions"])
    target = np.where(np.append(training_counts, 0)[target] > 0, target, -1)
    env_count = len(labels.env_names)
    shape = env_count, len(training_counts) + 1
    counts = build_contingency_table(labels.env[labels.is_usable], target[labels.is_usable] + 1, shape)
    assigned_counts = counts.sum(1)
    anchor_counts = counts[:, 1:].sum(1)
    has_other_mix = anchor_counts < MIN_KNOWN_SHARE * assigned_counts
    for env in np.flatnonzero(is_new & (assigned_counts > 0)):
        mix = np.where(target_condition == labels.condition[env], training_counts, 0)
        expected = assigned_counts[env] * mix[mix > 0] / mix.sum()
        chi_square = np.sum((counts[env, 1:][mix > 0] - expected) ** 2 / expected)
        has_other_mix[env] |= (chi_square - len(expected)) / assigned_counts[env] > MAX_MIX_DISTANCE

    lacks_anchors = is_new & (anchor_counts < MIN_ANCHOR_CELL_COUNT)
    names = np.array(labels.env_names)
    for env in np.flatnonzero(lacks_anchors & (assigned_counts >= 2 * MIN_ANCHOR_CELL_COUNT)):
        if np.bincount(labels.target[labels.is_usable & (labels.env == env)]).max() > assigned_counts[env] / 2:
            raise InputError(
                f"{names[env]} holds mostly one perturbation, and no controls or perturbations that the run knows, so "
                "correcting it would erase its biology. Leave it out with --query, or train with --env plate."
            )
    if lacks_anchors.any():
        log.warning(
            f"{format_names(names[lacks_anchors])} hold fewer than {MIN_ANCHOR_CELL_COUNT} cells of controls or of "
            "perturbations that the run knows, so they are measured on all their cells. An effect common to those "
            "cells is removed as a batch effect."
        )
    uses_anchors = (has_other_mix & ~lacks_anchors)[labels.env]
    passes = labels.passes_qc | (np.bincount(labels.env, labels.passes_qc, env_count) == 0)[labels.env]
    is_eligible = passes & (~uses_anchors | (labels.target >= 0))
    return is_eligible, np.where(uses_anchors, np.where(target >= 0, target, NEW_TARGET), -1)
