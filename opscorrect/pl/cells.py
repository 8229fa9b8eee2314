"""Images of cells."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.genes.cell_samples import CellSampler, CropStore, mark_cells, mark_responders
from opscorrect.hits.calling import HitSettings
from opscorrect.hits.profiles import compute_profiles
from opscorrect.keys import CROP_ROW
from opscorrect.paths import PathInput
from opscorrect.pl.common import (
    SMALL_FONT_SIZE,
    Names,
    PlotData,
    label_image,
    resolve_context,
    tile_crops,
    truncate_label,
    use_axes,
)

_DISPLAY_PERCENTILES = (1, 99.7)
_CHANNEL_LABEL_LENGTH = 12
_GAP_FRACTION = 0.25  # Of a crop's side, between the gene's cells and the controls.


def montage(
    adata: PlotData,
    gene: str,
    count: int = 6,
    *,
    responders: bool | pd.DataFrame = False,
    crops: PathInput | None = None,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw random cells of a gene beside controls of the same wells, with a row for each channel and a scale bar.

    A row has one intensity scale. If a cell's well has no control, the control comes from its batch or its plate.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`.
    gene
        The perturbation to show.
    count
        The number of its cells.
    responders
        To draw only from cells whose probability of responding exceeds 0.5, pass `Profiles.responders`, or True to
        compute that table. The label then says so, because such cells overstate the average effect.
    crops
        The crop cache, if it has moved.
    ax
        The axes to draw on. By default a new figure is created.
    rep, corum, env, target, control, seed
        As in `opscorrect.evaluate`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    InputError
        If no cell has `gene`.
    UndefinedScore
        If the crops cannot be found, or `responders` is set and no cell of `gene` responds.
    """
    if count < 1:
        raise InputError(f"count is {count}. It must be at least 1.")
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    embeddings = context.embeddings
    annotation = context.annotation
    store = CropStore.from_embeddings(embeddings.manifest, embeddings.path, crops)
    if CROP_ROW not in embeddings.obs:
        raise UndefinedScore(f"obs has lost its column {CROP_ROW}, which locates the crops. Read the embeddings again.")
    units = annotation.units.table
    is_shown = mark_cells(annotation, units["gene"] == gene)
    if not is_shown.any():
        raise InputError(
            f"No cell that passes quality control has the {annotation.terms.target} {gene}. They are spelled "
            f"{format_names(units['gene'].unique())}."
        )
    labels = [truncate_label(gene), "Controls"]
    if responders is True:
        responders = compute_profiles(embeddings, annotation, HitSettings(seed=context.seed)).responders
    if isinstance(responders, pd.DataFrame):
        is_shown &= mark_responders(embeddings, responders)
        labels[0] += " responders"
        if not is_shown.any():
            raise UndefinedScore(f"No cell of {gene} is a responder. Only the cells of hits are scored.")

    sampler = CellSampler(annotation, mark_cells(annotation, units["is_control"]), None, context.seed)
    sample = sampler.draw_cells(np.where(is_shown, 0, -1), count)
    rows = np.append(sample.rows, sample.control_rows[sample.control_rows >= 0])
    pixels = store.pixels[embeddings.obs[CROP_ROW].to_numpy()[rows]].astype(np.float32).swapaxes(0, 1)
    low, high = np.percentile(pixels, _DISPLAY_PERCENTILES, axis=(1, 2, 3))[:, :, None, None, None]
    image = tile_crops(pixels, low, high)
    size = pixels.shape[-1]
    gene_width = (size + 1) * len(sample.rows)
    label_positions = [gene_width / 2]
    if len(rows) > len(sample.rows):
        control_width = image.shape[1] - gene_width
        image = np.insert(image, [gene_width] * int(_GAP_FRACTION * size), 1, axis=1)
        label_positions.append(image.shape[1] - control_width / 2)

    channels = [truncate_label(name, _CHANNEL_LABEL_LENGTH) for name in embeddings.manifest["channels"]]
    bar_fraction, bar_label = store.scale_bar
    with use_axes(ax) as ax:
        ax.imshow(image, "gray", vmin=0, vmax=1, interpolation="none")
        channel_positions = [(size + 1) * (index + 0.5) for index in range(len(channels))]
        label_image(ax, (label_positions, labels[: len(label_positions)]), (channel_positions, channels))
        bar_end = (bar_fraction * size - 0.5, len(image) + size / 8)
        ax.plot([-0.5, bar_end[0]], [bar_end[1]] * 2, color="black", linewidth=2, solid_capstyle="butt")
        ax.annotate(bar_label, bar_end, (3, 0), textcoords="offset points", va="center", fontsize=SMALL_FONT_SIZE)
        ax.set_ylim(len(image) + size / 4, -0.5)
        return ax
