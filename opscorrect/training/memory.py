"""Selection of a batch size that fits in a GPU's memory."""

from dataclasses import replace

import torch
from torch import Tensor

from opscorrect.datasets.loader import split_sample_shape
from opscorrect.model.scbd import Batch, Calibration
from opscorrect.runs.recipes import CELLS_PER_TARGET, Recipe

_MAX_MEMORY_FRACTION = 0.2  # Half may hold the crops, and the peak of a step is up to twice its saved activations.
_PROBE_BATCH_SIZES = (4, 8)


def measure_bytes_per_cell(recipe: Recipe, sample_shape: tuple[int, ...]) -> float:
    """Measure the float32 activations that a step saves for each cell. Two batch sizes cancel the weights."""
    model = replace(recipe, pretrained=None).build_model(*split_sample_shape(sample_shape), torch.device("cpu"))
    model.autocast = False
    calibration = Calibration.create_identity(sample_shape[0], model.feature_count)

    def count_saved_bytes(batch_size: int) -> int:
        storage_sizes: dict[int, int] = {}

        def record_tensor(tensor: Tensor) -> Tensor:
            storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        labels = torch.zeros(batch_size, dtype=torch.int64)
        batch = Batch(torch.ones(batch_size, *sample_shape), labels, labels)
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            model.compute_losses(batch, batch, calibration, labels[0])
        return sum(storage_sizes.values())

    small, large = _PROBE_BATCH_SIZES
    return (count_saved_bytes(large) - count_saved_bytes(small)) / (large - small)


def choose_batch_size(recipe: Recipe, sample_shape: tuple[int, ...], memory_bytes: int) -> int:
    """Halve the recipe's batch size until a step fits. `memory_bytes` is the total, so that a resumed run agrees."""
    bytes_per_cell = measure_bytes_per_cell(recipe, sample_shape)
    batch_size = recipe.batch_size
    while batch_size * bytes_per_cell > _MAX_MEMORY_FRACTION * memory_bytes and batch_size > 2 * CELLS_PER_TARGET:
        batch_size //= 2
    return batch_size
