"""The label-free start of training: pixel scales, the feature cache, and the principal components of `X_raw`."""

import math
from pathlib import Path

import numpy as np
from torch import nn

from opscorrect.cells.covariates import Covariates
from opscorrect.cells.labels import Labels, TrainingSplit
from opscorrect.correction.cache import open_feature_cache, should_cache_features, write_feature_cache
from opscorrect.correction.calibration import PixelScales, choose_sample, scale_environments, set_screen_scale
from opscorrect.correction.effects import Sample
from opscorrect.correction.reader import FeatureReader
from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.default import FilterSCBD
from opscorrect.model.scbd import SCBD, compress_pixels
from opscorrect.runs.recipes import Recipe
from opscorrect.runs.run import FEATURES, FittedModel
from opscorrect.stats.pca import PrincipalComponents
from opscorrect.training.fitting import CorrectionFitter

MAX_UNCORRECTED_CELL_COUNT = 30_000
_WHITENING_PIXEL_COUNT = 1 << 20
_MIN_ENV_CELL_COUNT = 100
_MIN_ENV_CONTROL_COUNT = 20


def choose_training_sample(model: SCBD, labels: Labels, held_out: np.ndarray) -> Sample:
    """Choose the cells that fix the statistics of the environments.

    Held-out cells are left out, so that their mixing is measured out of sample, except in an environment that would
    otherwise have too few cells or too few controls.
    """
    env_count = len(labels.env_names)
    is_training = labels.is_usable & ~held_out
    lacks_cells = np.bincount(labels.env, is_training, env_count) < _MIN_ENV_CELL_COUNT
    lacks_controls = np.bincount(labels.env, is_training & labels.is_control, env_count) < _MIN_ENV_CONTROL_COUNT
    is_needed = lacks_cells[labels.env] | (lacks_controls[labels.env] & labels.is_control)
    return choose_sample(
        labels, is_training | (labels.is_usable & is_needed), labels.target, env_count, model.feature_count
    )


def _fit_patch_whitening(model: FilterSCBD, loader: BatchLoader, sample: Sample, scales: PixelScales) -> None:
    cell_count = math.ceil(_WHITENING_PIXEL_COUNT / loader.input_shape[1] ** 2)
    crops = loader.to_float_tensor(loader.collect_outputs(lambda crops, _: crops, sample.rows[:cell_count]))
    env = loader.to_index_tensor(sample.env[:cell_count])
    model.content_backbone.fit_whitening(compress_pixels(crops, scales.background[env], scales.scale[env]))
    loader.ranks.broadcast_tensors(model.content_backbone.filters.data)


def prepare_fitter(
    model: SCBD,
    recipe: Recipe,
    loader: BatchLoader,
    labels: Labels,
    covariates: Covariates,
    split: TrainingSplit,
    directory: Path,
    encoder: nn.Module | None,
    restored: FittedModel | None,
) -> CorrectionFitter:
    """Measure what training does not change, or take it from the `restored` checkpoint and the cache in `directory`."""
    sample = choose_training_sample(model, labels, split.held_out)
    if restored:
        scales = PixelScales(restored.calibration.background, restored.calibration.scale, restored.reference.pixels)
    else:
        set_screen_scale(model, loader, sample)
        scales = scale_environments(model, loader, sample, len(labels.target_names))
        if isinstance(model, FilterSCBD) and recipe.steps:
            _fit_patch_whitening(model, loader, sample, scales)
    reader = FeatureReader(model, loader, labels.env, scales.background, scales.scale)
    pretrained_components = restored.pretrained_components if restored else None
    path = directory / FEATURES
    if should_cache_features(model, loader.cell_count):
        if not (restored and loader.ranks.run_on_main_rank(path.exists)):
            pretrained_components = write_feature_cache(reader, path, encoder, pretrained_components or sample)
        reader = open_feature_cache(reader, path, np.arange(loader.cell_count), reused=True)
    if restored:
        components = restored.components
    else:
        components = PrincipalComponents.fit(reader.read_uncorrected(sample.rows[:MAX_UNCORRECTED_CELL_COUNT]))
    return CorrectionFitter(
        reader, labels, covariates, split, sample, scales, components, pretrained_components, recipe.fixed_alpha
    )
