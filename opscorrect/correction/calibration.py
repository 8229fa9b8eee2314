"""The statistics of each environment. They come from a sample chosen by cell id, so no batch affects an embedding."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from opscorrect.cells.identity import group_row_indices
from opscorrect.cells.labels import Labels
from opscorrect.correction.effects import Effects, Sample
from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.default import TableSCBD
from opscorrect.model.scbd import SCBD, Calibration
from opscorrect.stats.grouped import rank_within_groups

_ENV_SAMPLE_SIZE_RANGE = (256, 8192)
_MAX_SAMPLE_CELL_COUNT = 32 * 8192
_MAX_SAMPLE_VALUE_COUNT = 700 * _MAX_SAMPLE_CELL_COUNT
_SCREEN_MEDIAN_CELL_COUNT = 20_000
_ENV_MEDIAN_CELL_COUNT = 2000
_MAD_TO_STD = 1.4826
_BRIGHTNESS_GRID_SIZE = 8


@dataclass(frozen=True)
class Reference:
    """What the environments of the training screen have in common. New environments are measured against it."""

    pixels: Effects
    features: Effects


class PixelScales(NamedTuple):
    """The fields of a `Calibration` that training does not change, and the effects that they were measured against."""

    background: Tensor
    scale: Tensor
    effects: Effects


def choose_sample(
    labels: Labels, eligible: np.ndarray, target: np.ndarray, training_env_count: int, feature_count: int
) -> Sample:
    """Choose up to 8,192 `eligible` cells of each environment; fewer with over 32 environments or 700 features."""
    rows = np.flatnonzero(eligible)
    cell_count = min(_MAX_SAMPLE_CELL_COUNT, _MAX_SAMPLE_VALUE_COUNT // feature_count)
    env_sample_size = np.clip(cell_count // training_env_count, *_ENV_SAMPLE_SIZE_RANGE)
    rows = rows[rank_within_groups(labels.env[rows], labels.cell_hash[rows]) < env_sample_size]
    rows = rows[np.argsort(labels.cell_hash[rows], kind="stable")]
    return Sample(rows, labels.env[rows], target[rows], labels.condition)


def _measure_brightness(crops: Tensor, _: Tensor) -> Tensor:
    """Measure, for each channel, the darkest patch of a crop and the crop's mean above it."""
    patches = F.adaptive_avg_pool2d(crops, _BRIGHTNESS_GRID_SIZE).flatten(2)
    darkest = patches.amin(2)
    return torch.stack([darkest, patches.mean(2) - darkest], 1)


def set_screen_scale(model: SCBD, loader: BatchLoader, sample: Sample) -> None:
    """Set `model.background` and `model.scale`, which are common to all environments."""
    if isinstance(model, TableSCBD):
        values = torch.from_numpy(loader.collect_outputs(lambda rows, _: rows, sample.rows[:_SCREEN_MEDIAN_CELL_COUNT]))
        median = values.nanmedian(0).values.nan_to_num()
        deviations = (values - median).abs()
        # The median deviation is 0 for a count whose values are mostly equal.
        median_deviation = deviations.nanmedian(0).values
        mean_deviation = deviations.nanmean(0)
        fallback_scale = torch.where(mean_deviation > 0, mean_deviation, 1)
        model.background.copy_(median)
        model.scale.copy_(torch.where(median_deviation > 0, _MAD_TO_STD * median_deviation, fallback_scale))
        return
    darkest, foreground = loader.collect_outputs(_measure_brightness, sample.rows).mean(0, dtype=np.float64)
    has_contrast = foreground > 1e-5 * np.abs(darkest)
    model.background.copy_(torch.from_numpy(darkest))
    model.scale.copy_(torch.from_numpy(np.where(has_contrast, foreground, np.maximum(np.abs(darkest), 1))))


def scale_environments(model: SCBD, loader: BatchLoader, sample: Sample, reference: Effects | int) -> PixelScales:
    """Measure each environment's background and gain or, for a table, the medians that replace missing values.

    `reference` is that of a finished run or, to fit it to this sample, the number of targets.
    """
    if isinstance(model, TableSCBD):
        medians = model.background.repeat(len(sample.condition), 1)
        for env, indices in group_row_indices(sample.env).items():
            values = loader.collect_outputs(lambda rows, _: rows, sample.rows[indices[:_ENV_MEDIAN_CELL_COUNT]])
            median = loader.to_float_tensor(values).nanmedian(0).values
            medians[env] = torch.where(median.isnan(), medians[env], median)
        return PixelScales(medians, torch.ones_like(medians), Effects(*np.zeros((4, 0, 0))))
    screen_background = model.background.cpu().numpy()
    screen_scale = model.scale.cpu().numpy()
    darkest, foreground = loader.collect_outputs(_measure_brightness, sample.rows).transpose(1, 0, 2)
    log_foreground = np.log(np.maximum(foreground / screen_scale, 1e-4))
    brightness = np.hstack([(darkest - screen_background) / screen_scale, log_foreground])
    effects = Effects.fit(brightness, sample, reference) if isinstance(reference, int) else reference
    centers, _ = effects.estimate_environments(brightness, sample, prior_cells=0)
    offset, log_gain = np.hsplit(centers - effects.level[sample.condition], 2)
    # Each environment is mapped onto its condition's mean, whose background may differ from the screen's.
    gain = np.exp(log_gain)
    condition_offset = np.hsplit(effects.level, 2)[0][sample.condition]
    background = screen_background + screen_scale * (offset + condition_offset * (1 - gain))
    return PixelScales(loader.to_float_tensor(background), loader.to_float_tensor(screen_scale * gain), effects)


def calibrate_features(
    features: np.ndarray, sample: Sample, scales: PixelScales, reference: Effects | int
) -> tuple[Calibration, Reference]:
    """Compute the statistics of each environment from the sample's `features`, on the device of `scales`.

    `reference` is that of a finished run or, to fit it to this sample, the number of targets.
    """
    effects = Effects.fit(features, sample, reference) if isinstance(reference, int) else reference
    mean, std = effects.estimate_environments(features, sample)
    gain, shift = (array[sample.condition] for array in effects.compute_condition_scales())
    device = scales.background.device
    statistics = (torch.from_numpy(array.astype(np.float32)).to(device) for array in (mean, std, gain, shift))
    condition = torch.from_numpy(sample.condition.astype(np.int64)).to(device)
    return Calibration(condition, scales.background, scales.scale, *statistics), Reference(scales.effects, effects)
