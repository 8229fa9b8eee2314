"""Plots of the remaining batch effect."""

import math
import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from opscorrect.cells.identity import normalize_well_key
from opscorrect.errors import InputError
from opscorrect.evaluation.analyses import compute_spatial_effects
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.io.tables import make_constant_column, to_categorical
from opscorrect.paths import PathInput
from opscorrect.pl.common import (
    COLORS,
    GRAY,
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    Names,
    PlotData,
    add_legend_below,
    get_marker_style,
    label_rows,
    resolve_context,
    truncate_label,
    use_axes,
)

MAX_LEGEND_ENTRY_COUNT = 49
_DRAWING_PASS_COUNT = 3  # Groups are drawn in several passes, so that the last does not hide the others.
_PLATE_ASPECT_RATIO = 1.5
_COLORBAR_TICKS = (1, 1.5, 2, 3, 5, 10, 20, 50, 100, 1000)
_MAX_OUTLINED_WELL_COUNT = 2000
_MAX_NAMED_PLATE_COUNT = 36
# The largest sides of the grid at which wells show their name, their name in full size, and their value.
_MAX_SIDE_FOR_NAMES = 13
_MAX_SIDE_FOR_LARGE_NAMES = 8
_MAX_SIDE_FOR_VALUES = 6
_BAR_SPACING = 0.38


def umap(
    adata: PlotData,
    color: str = "env",
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw a UMAP of about 3,000 cells that were not trained on.

    The six perturbations that lie furthest out get extra cells.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    color
        "env" or "gene".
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
    UndefinedScore
        If there are fewer than 30 such cells.
    """
    if color not in ("env", "gene"):
        raise InputError(f"color must be env or gene, not {color}. For other columns, use scanpy.")
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    sample = context.get_umap_sample()
    terms = context.annotation.terms
    coordinates = sample.get_layout(context.get_scorer())
    with use_axes(ax) as ax:
        _scatter_groups(ax, coordinates, sample.env if color == "env" else sample.gene)
        grouping = terms.environment if color == "env" else terms.target
        ax.set(xticks=[], yticks=[], title=f"{truncate_label(context.keys[0])}, by {truncate_label(grouping)}")
        ax.spines[:].set_visible(False)
        return ax


def _scatter_groups(ax: Axes, coordinates: np.ndarray, labels: pd.Categorical) -> None:
    x, y = coordinates.T
    ax.scatter(x[labels.isna()], y[labels.isna()], s=5, c=LIGHT_GRAY, linewidths=0)
    if len(labels.categories) > MAX_LEGEND_ENTRY_COUNT:
        ax.scatter(x, y, s=5, c=labels.codes, cmap="viridis", linewidths=0)
        return
    handles = {}
    drawing_pass = np.arange(len(labels)) % _DRAWING_PASS_COUNT
    for pass_index in range(_DRAWING_PASS_COUNT):
        for code in range(len(labels.categories)):
            style = get_marker_style(code)
            line_width = 0.7 if style["marker"] in "x+" else 0
            is_drawn = (labels.codes == code) & (drawing_pass == pass_index)
            handles[code] = ax.scatter(x[is_drawn], y[is_drawn], s=8, linewidths=line_width, **style)
    if handles:
        add_legend_below(ax, list(handles.values()), labels.categories, offset=0.01, marker_scale=2.2)


def plate(
    adata: PlotData,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw, for each well, the ratio of its cells' same-batch neighbors to the number expected by chance.

    Rows and columns of the plate that hold no cells are omitted.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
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
    UndefinedScore
        If there are fewer than two batches.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    enrichment, max_enrichment = _compute_well_enrichment(context)
    well_positions = _locate_wells(enrichment.columns)
    has_several_plates = len(enrichment) > 1
    plate_shape = well_positions.max(0) + 1 + has_several_plates
    column_count = min(len(enrichment), math.ceil(math.sqrt(len(enrichment) * plate_shape[0] / plate_shape[1])))
    plate_corners = np.column_stack(np.divmod(np.arange(len(enrichment)), column_count)) * plate_shape
    positions = plate_corners[:, None] + well_positions
    grid = np.full(positions.max((0, 1)) + 1, np.nan)
    grid[positions[..., 0], positions[..., 1]] = enrichment.clip(lower=1)
    with use_axes(ax) as ax:
        line_width = 0.5 if grid.size < _MAX_OUTLINED_WELL_COUNT else 0
        mesh = ax.pcolormesh(
            grid, cmap="viridis", norm=LogNorm(1, max_enrichment), edgecolors="white", linewidth=line_width
        )
        colorbar = ax.figure.colorbar(
            mesh,
            ax=ax,
            shrink=0.7,
            location="bottom",
            label=f"Same-{truncate_label(context.annotation.terms.environment)} neighbors, relative to chance",
            ticks=[tick for tick in _COLORBAR_TICKS if tick <= max_enrichment],
            format="%g",
        )
        colorbar.ax.minorticks_off()
        if 1 < len(enrichment) <= _MAX_NAMED_PLATE_COUNT:
            for (row, column), name in zip(plate_corners, enrichment.index, strict=True):
                ax.text(column, row - 0.08, truncate_label(name, 12), fontsize=8, va="bottom")
        if max(grid.shape) <= _MAX_SIDE_FOR_NAMES:
            _label_wells(ax, enrichment, positions, max(grid.shape), max_enrichment)
        top = -0.6 if has_several_plates else 0
        ax.set(xticks=[], yticks=[], aspect=1, ylim=(len(grid), top), title=truncate_label(context.keys[0]))
        ax.spines[:].set_visible(False)
        return ax


def _compute_well_enrichment(context: EvaluationContext) -> tuple[pd.DataFrame, float]:
    """Return the enrichment with plates as rows and wells as columns, and its value if batches were fully apart."""
    neighbors = context.get_scorer().get_batch_scorer().tabulate_neighbors()
    obs = context.annotation.obs.iloc[neighbors.index]
    plates, wells = (
        to_categorical(obs[role]) if role in obs else make_constant_column("all", obs) for role in ("plate", "well")
    )
    if len(wells.cat.categories) == len(plates.cat.categories) == 1:
        wells = context.annotation.env_names.iloc[neighbors.index]
    sums = neighbors.assign(plate=plates.array, well=wells.array).groupby(["plate", "well"], observed=True).sum()
    return (sums["observed"] / sums["expected"]).unstack(), max(2, 1 / neighbors["expected"].mean())


def _locate_wells(wells: pd.Index) -> np.ndarray:
    """Return (well, 2) rows and columns: as on the plate for names such as B7, and otherwise in reading order."""
    matches = [re.fullmatch(r"([A-Z]{1,2})(\d+)", normalize_well_key(well)) for well in wells]
    if not all(matches):
        column_count = math.ceil(math.sqrt(_PLATE_ASPECT_RATIO * len(wells)))
        return np.column_stack(np.divmod(np.arange(len(wells)), column_count))
    rows = [match[1].rjust(2) for match in matches if match]
    columns = [int(match[2]) for match in matches if match]
    return np.column_stack([np.unique(rows, return_inverse=True)[1], np.unique(columns, return_inverse=True)[1]])


def _label_wells(ax: Axes, enrichment: pd.DataFrame, positions: np.ndarray, side: int, max_enrichment: float) -> None:
    for plate_index, well_index in np.argwhere(np.isfinite(enrichment)):
        value = enrichment.iloc[plate_index, well_index]
        text = truncate_label(enrichment.columns[well_index], 7)
        if side <= _MAX_SIDE_FOR_VALUES:
            text += f"\n{value:.2f}"
        row, column = positions[plate_index, well_index] + 0.5
        color = "white" if value < max_enrichment**0.6 else "black"
        font_size = 8 if side <= _MAX_SIDE_FOR_LARGE_NAMES else 6
        ax.text(column, row, text, color=color, ha="center", va="center", fontsize=font_size)


def surroundings(
    adata: PlotData,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw the variance of a cell's tile, position and crowding that is explained within a well.

    The first embedding is compared with the first baseline.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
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
    UndefinedScore
        If the cells have neither tiles nor coordinates.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    keys = [context.keys[0], *context.baseline_keys[:1]]
    table = compute_spatial_effects(context, keys)
    with use_axes(ax) as ax:
        handles = []
        for index, (key, color) in enumerate(zip(keys, (COLORS[0], GRAY), strict=False)):
            positions = np.arange(len(table)) + _BAR_SPACING * (index - (len(keys) - 1) / 2)
            handles.append(ax.barh(positions, table[key], 0.95 * _BAR_SPACING, color=color))
            ax.bar_label(handles[-1], fmt="%.2f", padding=3, fontsize=SMALL_FONT_SIZE)
        label_rows(ax, list(table.index))
        ax.set(xlabel="Variance explained within a well", xlim=(0, 1.15), xticks=[0, 0.5, 1])
        add_legend_below(ax, handles, keys)
        return ax
