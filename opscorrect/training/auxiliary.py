"""A plain training loop for auxiliary models: the baselines and the decoder."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from opscorrect.datasets.loader import BatchLoader
from opscorrect.errors import OpscorrectError
from opscorrect.progress import create_progress_bar
from opscorrect.runs.recipes import Recipe


def train_auxiliary_model(
    description: str,
    model: nn.Module,
    recipe: Recipe,
    loader: BatchLoader,
    sampler: Callable[[Generator], np.ndarray],
    compute_loss: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Train for `recipe.steps`. `sampler` draws cell indices, and `compute_loss` takes those and their inputs."""
    rng = np.random.default_rng(recipe.seed)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
    batches = loader.stream_batches(torch.from_numpy(sampler(rng)) for _ in range(recipe.steps))
    model.train()
    with create_progress_bar(description, recipe.steps, "steps") as progress_bar:
        for step, batch in enumerate(batches):
            optimizer.param_groups[0]["lr"] = recipe.get_learning_rate(step)
            optimizer.zero_grad()
            compute_loss(*batch).backward()
            optimizer.step()
            progress_bar.update()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise OpscorrectError(
            f"{description} gave weights that are not finite after {recipe.steps:,} steps. "
            "Check the units of the images, or train with another --seed."
        )
    model.eval()


def make_uniform_sampler(cell_indices: np.ndarray, batch_size: int) -> Callable[[Generator], np.ndarray]:
    """Return a sampler that draws `batch_size` of `cell_indices` with replacement."""
    return lambda rng: rng.choice(cell_indices, batch_size)
