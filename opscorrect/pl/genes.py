"""The map of clustered genes."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.genes.clusters import Clusters
from opscorrect.genes.profiles import CLASS
from opscorrect.pl.common import LIGHT_GRAY, SMALL_FONT_SIZE, truncate_label, use_axes

_TAB20 = mpl.colormaps["tab20"](np.arange(20))
CLUSTER_COLORS = [mpl.colors.to_hex(color) for color in (*_TAB20[::2], *_TAB20[1::2]) if np.ptp(color[:3])]
"""Colors repeat beyond 18 clusters, so clusters are also numbered on the map."""

_MAX_COLORED_CLUSTER_COUNT = 24
_LEGEND_LABEL_LENGTH = 46
_GENE_LABEL_LENGTH = 14
_GENE_FONT_SIZE = 6
_LABEL_OFFSETS = (
    (4, 0, "left"),
    (-4, 0, "right"),
    (0, 7, "center"),
    (0, -7, "center"),
    (4, 7, "left"),
    (-4, -7, "right"),
)
_MAX_OBSTACLE_COUNT = 200  # With more points than this, labels may cover them.
_MARKER_AREA_RANGE = (4, 40)
_TOTAL_MARKER_AREA = 8000


def gene_map(clusters: Clusters, count: int = 60, *, cell_class: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the clustered genes, colored and numbered by cluster, with a legend of the enriched gene sets.

    At most 24 clusters are colored: the largest of those that are enriched, then the largest of the others.

    Parameters
    ----------
    clusters
        The result of `opscorrect.cluster`.
    count
        The number of genes to name, from the longest profile down. A name that would overlap another is omitted.
    cell_class
        The class to draw, if the profiles were made with `by`. Each class has its own map.
    ax
        The axes to draw on. By default a new figure is created. In a figure of several panels, draw this one
        last, because its labels are fitted to the layout.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    InputError
        If there are several classes and `cell_class` is not one of them.
    UndefinedScore
        If no gene was clustered.
    """
    genes = clusters.genes
    if not genes.n_obs:
        raise UndefinedScore(clusters.notes[0])
    table = genes.obs.assign(x=genes.obsm["X_umap"][:, 0], y=genes.obsm["X_umap"][:, 1])
    table = table.iloc[np.argsort(-np.linalg.norm(genes.X, axis=1))]
    class_names = list(table[CLASS].unique())
    if cell_class not in class_names and (cell_class is not None or len(class_names) > 1):
        raise InputError(f"cell_class is {cell_class}. It must be one of {format_names(class_names)}.")
    cell_class = cell_class or class_names[0]
    table = table[table[CLASS] == cell_class]

    with use_axes(ax) as ax:
        marker_area = np.clip(_TOTAL_MARKER_AREA / len(table), *_MARKER_AREA_RANGE)
        legend_entries = {}
        centers = []
        # Enriched clusters come first; cluster numbers ascend as sizes descend.
        groups = sorted(table.groupby(["cluster", "cluster_name"], observed=True), key=_is_unnamed)
        for (label, name), rows in groups[:_MAX_COLORED_CLUSTER_COUNT]:
            color = CLUSTER_COLORS[int(label) % len(CLUSTER_COLORS)]
            points = ax.scatter(rows["x"], rows["y"], marker_area, color, linewidths=0, zorder=2)
            if name != label:
                legend_entries[truncate_label(name, _LEGEND_LABEL_LENGTH)] = points
            if len(rows) > 1:
                centers.append((label, rows["x"].median(), rows["y"].median()))
        if len(groups) > _MAX_COLORED_CLUSTER_COUNT:
            rows = pd.concat([rows for _, rows in groups[_MAX_COLORED_CLUSTER_COUNT:]])
            legend_entries["Other clusters"] = ax.scatter(rows["x"], rows["y"], marker_area, LIGHT_GRAY, linewidths=0)
        if legend_entries:
            ax.legend(
                list(legend_entries.values()),
                list(legend_entries),
                loc="center left",
                bbox_to_anchor=(1, 0.5),
                frameon=False,
                fontsize=SMALL_FONT_SIZE - 1,
                handletextpad=0.1,
                markerscale=np.sqrt(_MARKER_AREA_RANGE[1] / marker_area),
            )
        ax.set(title=cell_class, xticks=[], yticks=[])
        ax.margins(0.1)
        ax.spines[:].set_visible(False)
        figure = ax.get_figure(root=True)
        assert figure is not None
        figure.draw_without_rendering()  # The extents of labels depend on the final layout.
        positions = ax.transData.transform(table[["x", "y"]])
        occupied = [Bbox([xy, xy]).padded(1) for xy in positions] if len(table) <= _MAX_OBSTACLE_COUNT else []
        for label, x, y in centers:
            _add_label(ax, label, (x, y), occupied, fontsize=SMALL_FONT_SIZE, fontweight="bold")
        for gene, x, y in table[["gene", "x", "y"]].head(count).itertuples(index=False):
            _add_label(ax, truncate_label(gene, _GENE_LABEL_LENGTH), (x, y), occupied, _GENE_FONT_SIZE, "normal")
        return ax


def _is_unnamed(group: tuple[tuple[str, str], pd.DataFrame]) -> bool:
    (label, name), _ = group
    return label == name


def _add_label(
    ax: Axes, text: str, position: tuple[float, float], occupied: list[Bbox], fontsize: float, fontweight: str
) -> None:
    """Annotate `position` at the first offset that is inside `ax` and clear of `occupied`, and append its extent."""
    label = ax.annotate(
        text, position, (0, 0), textcoords="offset points", va="center", fontsize=fontsize, fontweight=fontweight
    )
    label.set_in_layout(False)
    for x_offset, y_offset, alignment in _LABEL_OFFSETS:
        label.set(position=(x_offset, y_offset), horizontalalignment=alignment)
        extent = label.get_window_extent()
        if ax.bbox.x0 <= extent.x0 and extent.x1 <= ax.bbox.x1 and not extent.count_overlaps(occupied):
            occupied.append(extent)
            return
    label.remove()
