"""A sheet of crops. If the cells are not under the marks, the coordinates in the cell table are wrong."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opscorrect.pl.common import COLORS, label_image, tile_crops

_COLUMN_COUNT = 12
_DISPLAY_PERCENTILES = (1, 99.7)
_MAX_GENE_LABEL_LENGTH = 15


def draw_contact_sheet(crops: np.ndarray, cells: pd.DataFrame, channels: Sequence[str], path: Path) -> None:
    """Write an image with a column for each of `crops`, and a row with one intensity scale for each channel."""
    by_channel = np.nan_to_num(crops.astype(np.float32)).swapaxes(0, 1)
    low, high = np.percentile(by_channel, _DISPLAY_PERCENTILES, axis=(1, 2, 3), keepdims=True)
    titles = [
        f"{well}\n{'unassigned' if pd.isna(gene) else gene[:_MAX_GENE_LABEL_LENGTH]}"
        for well, gene in zip(cells["well"], cells["gene"], strict=True)
    ]
    size = crops.shape[-1]
    centers = size // 2 + (size + 1) * np.arange(max(_COLUMN_COUNT, len(channels)))
    row_centers = centers[: len(channels)].tolist()
    panel_count = math.ceil(len(crops) / _COLUMN_COUNT)
    figure = Figure((_COLUMN_COUNT + 1, panel_count * (len(channels) + 0.5)), layout="constrained")
    for index, ax in enumerate(figure.subplots(panel_count, squeeze=False)[:, 0]):
        columns = slice(index * _COLUMN_COUNT, (index + 1) * _COLUMN_COUNT)
        column_centers = centers[: len(titles[columns])].tolist()
        ax.imshow(tile_crops(by_channel[:, columns], low, high), "gray", vmin=0, vmax=1)
        ax.scatter(*np.meshgrid(column_centers, row_centers), s=14, c=COLORS[3], marker="+", linewidths=0.8)
        label_image(ax, (column_centers, titles[columns]), (row_centers, channels))
        ax.set_xlim(-0.5, (size + 1) * _COLUMN_COUNT - 0.5)
    figure.savefig(path, dpi=100)
