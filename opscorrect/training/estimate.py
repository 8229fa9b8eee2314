"""Estimates of how long `train` and `embed` take, from a few timed batches of noise."""

import time
from collections.abc import Callable

import torch

from opscorrect.correction.cache import should_cache_features
from opscorrect.datasets.loader import split_sample_shape
from opscorrect.model.default import ImageSCBD
from opscorrect.model.scbd import Batch, Calibration
from opscorrect.runs.recipes import choose_recipe

_TIMED_CELL_COUNT = 256


def estimate_durations(
    sample_shape: tuple[int, ...], usable_count: int, cell_count: int, device: torch.device
) -> dict[str, float]:
    """Estimate the seconds that `train` and `embed` take with the default recipe, if training does not stop early."""
    recipe = choose_recipe("default", usable_count, has_images=len(sample_shape) > 1, uses_gpu=device.type == "cuda")
    model = recipe.build_model(*split_sample_shape(sample_shape), device)
    calibration = Calibration.create_identity(sample_shape[0], model.feature_count, device)
    crops = torch.rand(_TIMED_CELL_COUNT, *sample_shape, generator=torch.Generator().manual_seed(0)).to(device)
    labels = torch.zeros(len(crops), dtype=torch.int64, device=device)

    def time_per_cell(function: Callable[[], torch.Tensor]) -> float:
        function().cpu()  # The first call allocates memory and selects kernels.
        start = time.perf_counter()
        function().cpu()
        return (time.perf_counter() - start) / len(crops)

    measure_seconds = 0.0
    cached_features = None
    if isinstance(model, ImageSCBD):
        measure_seconds = time_per_cell(lambda: model.measure_fixed_features(model.measure_uncorrected(crops)[0]))
        cached_features = model.measure_fixed_features(crops)
    batch = Batch(crops, labels, labels, cached_features)

    def take_step() -> torch.Tensor:
        loss = model.compute_losses(batch, batch, calibration, labels[0])["content"]
        loss.backward()
        return loss.detach()

    step_seconds = time_per_cell(take_step) if recipe.steps else 0
    forward_seconds = step_seconds if recipe.filter_count else step_seconds / 3  # The filters' gradient is cheap.
    repeated_seconds = 0 if should_cache_features(model, cell_count) else measure_seconds
    training_seconds = (step_seconds + repeated_seconds) * recipe.steps * recipe.batch_size
    return {
        "train": training_seconds + (measure_seconds + 2 * forward_seconds) * cell_count,
        "embed": (repeated_seconds + forward_seconds) * cell_count,
    }
