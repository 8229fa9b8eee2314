"""Figures of accuracy against alpha, and of images with their blocks swapped."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fitting import Budget, Fit, train_method
from matplotlib.figure import Figure
from tasks import TRAIN, VALIDATION, Task

from opscorrect.datasets.loader import BatchLoader
from opscorrect.inference.swap import fit_decoder
from opscorrect.pl.common import COLORS, GRAY

_MAX_SWAP_IMAGE_COUNT = 8
_MAX_DECODER_IMAGE_COUNT = 20_000
_CURVES = {
    "val_accuracy": ("Validation", COLORS[0], "o-"),
    "test_accuracy": ("Test", COLORS[1], "s-"),
    "mixing": ("Mixing, in validation", GRAY, ".--"),
}


def draw_curves(trials: pd.DataFrame, path: Path) -> None:
    methods = trials["method"].unique()
    figure = Figure((1.2 + 2.3 * len(methods), 3.2), layout="constrained")
    for ax, method in zip(figure.subplots(1, len(methods), sharey=True, squeeze=False)[0], methods, strict=True):
        by_alpha = trials[trials["method"] == method].groupby("alpha")
        positions = np.arange(by_alpha.ngroups)
        for column, (label, color, style) in _CURVES.items():
            ax.plot(positions, by_alpha[column].mean(), style, color=color, label=label, markersize=4)
            ax.fill_between(positions, by_alpha[column].min(), by_alpha[column].max(), color=color, alpha=0.2, lw=0)
        ax.set_xticks(positions, [f"{alpha:g}" for alpha in by_alpha.groups], fontsize=8)
        ax.set(title=method.upper(), xlabel="alpha", ylim=(0, 1.05))
        ax.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Accuracy: mean and range of seeds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110, format="png")


def decode_swaps(task: Task, fit: Fit, budget: Budget, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """Return some validation images, and the decoding of each one's `zc` (row) with each one's `zs` (column)."""
    model, _ = train_method(task, fit, budget, device, with_style=True)
    rng = np.random.default_rng(fit.seed)
    validation_rows = rng.permutation(task.get_rows(VALIDATION))
    strata = model.assign_strata(task.label[validation_rows], task.env[validation_rows])
    stratum_rows = validation_rows[np.unique(strata, return_index=True)[1]]
    count = min(_MAX_SWAP_IMAGE_COUNT, len(stratum_rows))
    rows = stratum_rows[np.linspace(0, len(stratum_rows) - 1, count).astype(int)]

    def embed_batch(images: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return torch.stack([model.embed_features(model.encode_images(images)), model.compute_zs(images)], 1)

    def embed_images(loader: BatchLoader) -> tuple[torch.Tensor, ...]:
        return loader.to_float_tensor(loader.collect_outputs(embed_batch, np.arange(loader.cell_count))).unbind(1)

    loader = BatchLoader(task.pixels, rng.permutation(task.get_rows(TRAIN))[:_MAX_DECODER_IMAGE_COUNT], device)
    training_zc, training_zs = embed_images(loader)
    decoder = fit_decoder(model, loader, training_zc, training_zs, budget.steps, fit.seed)
    zc, zs = embed_images(BatchLoader(task.pixels, rows, device))
    decoded = decoder.decode_crops(zc.repeat_interleave(count, 0), zs.repeat(count, 1))
    return task.pixels[rows], decoded.reshape(count, count, *decoded.shape[1:])


def draw_swaps(originals: np.ndarray, decoded: np.ndarray, path: Path) -> None:
    count = len(originals)
    side = originals.shape[-1]
    grid = np.full((count + 1, count + 1, *originals.shape[1:]), 255.0)
    grid[0, 1:] = grid[1:, 0] = originals
    grid[1:, 1:] = decoded
    figure = Figure((4.6, 4.6), layout="constrained")
    ax = figure.subplots()
    ax.imshow(grid.transpose(0, 3, 1, 4, 2).reshape((count + 1) * side, -1, 3).clip(0, 255) / 255)
    ax.axhline(side - 0.5, color="white")
    ax.axvline(side - 0.5, color="white")
    ax.set(xticks=[], yticks=[], ylabel="zc from the image on the left")
    ax.set_title("zs from the image on top", fontsize=10)
    figure.savefig(path, dpi=110, format="png")
