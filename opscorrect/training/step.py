"""Optimizer steps. The random draws of a step depend only on the seed and its number, so a run can be resumed."""

from collections.abc import Iterator
from itertools import repeat, tee

import numpy as np
import torch
from torch import Tensor

from opscorrect.datasets.loader import BatchLoader
from opscorrect.datasets.samplers import SAMPLERS, EpochSampler
from opscorrect.errors import OpscorrectError
from opscorrect.model.scbd import SCBD, Batch, Calibration
from opscorrect.progress import log
from opscorrect.runs.recipes import CELLS_PER_TARGET, Recipe

_AUGMENTATION_COUNT = 8
_MIXED_BATCH_DIVISOR = 8
_MIN_MIXED_BATCH_SIZE = 32


class TrainingStep:
    """`env` and `target` are the codes of each cell. A cell whose target is -1 is not trained on.

    If `compiled` is True, a failure of `torch.compile` is an error. If it is None, compilation is attempted, and
    training continues uncompiled if that fails. `cache` holds the features of `FeatureReader.cache`.
    """

    def __init__(
        self,
        model: SCBD,
        recipe: Recipe,
        loader: BatchLoader,
        env: np.ndarray,
        target: np.ndarray,
        compiled: bool | None,
        cache: BatchLoader | None = None,
    ) -> None:
        device = loader.device
        self.model = model
        self.recipe = recipe
        self.loader = loader
        self.cache = cache
        self.ranks = model.ranks = loader.ranks
        self.ranks.synchronize_batch_norm(model)
        self.cell_class = target
        self.rows = np.flatnonzero(target >= 0).astype(np.int32)
        self.target = torch.from_numpy(target.astype(np.int32)).to(device)
        self.env = torch.from_numpy(env.astype(np.int32)).to(device)
        self.set_sampler_groups(env)
        self.alpha = torch.zeros((), device=device)
        self.mixed_batch_size = 0
        if model.needs_mixed_batch:
            self.mixed_batch_size = max(_MIN_MIXED_BATCH_SIZE, recipe.batch_size // _MIXED_BATCH_DIVISOR)
        self.augmentation_indices = torch.arange(_AUGMENTATION_COUNT, device=device)
        self.optimizer = torch.optim.AdamW(
            model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        self.requires_compilation = compiled is True
        self.is_compiled = compiled is not False
        self.uses_cuda_graphs = self.is_compiled and device.type == "cuda" and self.ranks.size == 1
        self.compute_loss = self._compute_loss
        if self.is_compiled:
            mode = "reduce-overhead" if self.uses_cuda_graphs else None
            self.compute_loss = torch.compile(self._compute_loss, mode=mode, dynamic=False)

    def set_sampler_groups(self, groups: np.ndarray) -> None:
        """Make the sampler treat each cell's entry of `groups` as its environment."""
        target_count = self.recipe.batch_size // CELLS_PER_TARGET
        sampler_type = SAMPLERS[self.recipe.sampler]
        self.sampler = sampler_type(groups[self.rows], self.cell_class[self.rows], target_count, CELLS_PER_TARGET)

    def draw_batches(self, steps: range) -> Iterator[Tensor]:
        """Yield the cell indices of each step: those of the sampler, and then those of the mixed batch."""
        for step in steps:
            rng = np.random.default_rng([self.recipe.seed, step])
            sampler = self.sampler
            drawn = sampler.draw_step(self.recipe.seed, step) if isinstance(sampler, EpochSampler) else sampler(rng)
            indices = np.concatenate([drawn, rng.integers(len(self.rows), size=self.mixed_batch_size)])
            yield torch.from_numpy(self.rows[indices].astype(np.int64))

    def run_steps(self, steps: range, calibration: Calibration, alpha: float) -> Iterator[Tensor]:
        """Take the steps, and yield the loss and the `model.terms` of each, on the device."""
        self.model.train()
        self.alpha.fill_(alpha)
        batches: Iterator[Tensor] = self.draw_batches(steps)
        cached_rows: Iterator[Tensor | None] = repeat(None)
        if self.cache:
            batches, cache_batches = tee(batches)
            first_column = self.model.engineered.feature_count
            cache_stream = self.cache.stream_batches(cache_batches, self._select_local_cells)
            cached_rows = (rows[:, first_column:] for _, rows in cache_stream)
        inputs = self.loader.stream_batches(batches, self._select_local_cells)
        for step, (cell_indices, crops), cached_features in zip(steps, inputs, cached_rows, strict=False):
            batch = Batch(crops, self.target[cell_indices], self.env[cell_indices], cached_features)
            augmentation_index = self.augmentation_indices[step % _AUGMENTATION_COUNT].clone()
            terms = self._compute_gradients(batch, calibration, augmentation_index)
            self.ranks.average_gradients(self.model)
            self.optimizer.param_groups[0]["lr"] = self.recipe.get_learning_rate(step)
            self.optimizer.step()
            yield terms

    def get_optimizer_state(self) -> dict[str, Tensor]:
        state = self.optimizer.state_dict()["state"]
        return {f"{index}/{name}": value for index, entries in state.items() for name, value in entries.items()}

    def restore_optimizer_state(self, saved: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        parameters = list(self.model.parameters())
        for key, value in saved.items():
            index, name = key.split("/")
            if value.ndim:  # The fused optimizer requires a moment to have the memory layout of its parameter.
                value = torch.empty_like(parameters[int(index)]).copy_(value)
            state.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def _select_local_cells(self, cell_indices: Tensor) -> Tensor:
        """Select this rank's slices of the sampler's batch and of the mixed batch."""
        batches = cell_indices.split([len(cell_indices) - self.mixed_batch_size, self.mixed_batch_size])
        return torch.cat([batch[self.ranks.get_local_slice(len(batch))] for batch in batches])

    def _compute_gradients(self, batch: Batch, calibration: Calibration, augmentation_index: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            loss, terms = self.compute_loss(batch, calibration, augmentation_index)
            loss.backward()
        except RuntimeError as error:
            if not self.is_compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            cause = str(error).strip().partition("\n")[0]
            if self.requires_compilation:
                raise OpscorrectError(
                    f"--compile failed: {cause}. Install a C++ compiler, or train with --no-compile."
                ) from error
            # Compute nodes often lack the compiler that torch.compile needs.
            log.warning(f"Training continues uncompiled, because torch.compile failed: {cause}")
            self.compute_loss = self._compute_loss
            self.is_compiled = self.uses_cuda_graphs = False
            return self._compute_gradients(batch, calibration, augmentation_index)
        return terms.clone()  # The next replay of a CUDA graph overwrites its outputs.

    def _compute_loss(
        self, batch: Batch, calibration: Calibration, augmentation_index: Tensor
    ) -> tuple[Tensor, Tensor]:
        size = len(batch.env) - self.mixed_batch_size
        local_slice = self.ranks.get_local_slice(size)
        local_size = local_slice.stop - local_slice.start
        main_batch = Batch(batch.crops[:local_size], batch.target[:size], batch.env[:size], batch.cached_features)
        mixed_batch = Batch(batch.crops[local_size:], batch.target[size:], batch.env[size:])
        terms = self.model.compute_losses(main_batch, mixed_batch, calibration, augmentation_index)
        loss = terms["content"] + terms.get("style", 0) + self.alpha * terms.get("invariance", 0)
        return loss, torch.stack([loss, *(terms[name] for name in self.model.terms)]).detach()
