"""Pairs of cells with their `zc` and `zs` exchanged."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opscorrect.choices import MAX_DRAWN_PAIR_COUNT
from opscorrect.pl.common import label_image, tile_crops, truncate_label, use_axes

_COLUMN_TITLES = ("A", "A\nredrawn", "zc of A\nzs of B", "zc of B\nzs of A", "B\nredrawn", "B")
_MAX_PANELS_PER_ROW = 2
_DISPLAY_PERCENTILES = (0.5, 99.5)


@dataclass(frozen=True, repr=False)
class Swaps:
    """Pairs of cells from different batches. Each array has shape (pair, 2, channel, y, x), in the image's units.

    Attributes
    ----------
    cells
        The labels of the first cell of the first pair, then of its second cell, and so on.
    channels
        The names of the channels.
    originals
        The crops.
    reconstructions
        Each cell, decoded from its own `zc` and `zs`.
    swapped
        Each cell, decoded from its own `zc` and its partner's `zs`.
    """

    cells: pd.DataFrame
    channels: list[str]
    originals: np.ndarray
    reconstructions: np.ndarray
    swapped: np.ndarray

    def figure(self) -> Figure:
        """Draw a panel for each channel, with a row for each of the first eight pairs.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure.
        """
        stages = np.stack(
            [crops[:MAX_DRAWN_PAIR_COUNT] for crops in (self.originals, self.reconstructions, self.swapped)], 1
        )
        crops = np.concatenate([stages[:, :, 0], stages[:, ::-1, 1]], 1)
        names = [
            f"{truncate_label(cell.gene, 12)} in {truncate_label(cell.env, 14)}" for cell in self.cells.itertuples()
        ]
        row_titles = [f"A: {first}\nB: {second}" for first, second in zip(names[::2], names[1::2], strict=True)]
        centers = ((crops.shape[-1] + 1) * (np.arange(max(crops.shape[:2])) + 0.5)).tolist()
        column_count = min(_MAX_PANELS_PER_ROW, len(self.channels))
        row_count = math.ceil(len(self.channels) / column_count)
        figure = Figure((2.2 + 4.4 * column_count, row_count * (0.9 + 0.72 * len(crops))), layout="constrained")
        for index, channel in enumerate(self.channels):
            with use_axes(figure.add_subplot(row_count, column_count, index + 1)) as ax:
                low, high = np.percentile(stages[:, 0, :, index], _DISPLAY_PERCENTILES)
                ax.imshow(tile_crops(crops[:, :, index], low, high), "gray", vmin=0, vmax=1)
                labeled_count = 0 if index % column_count else len(crops)
                columns = (centers[: len(_COLUMN_TITLES)], _COLUMN_TITLES)
                label_image(ax, columns, (centers[:labeled_count], row_titles[:labeled_count]))
                ax.set_title(truncate_label(channel))
        return figure
