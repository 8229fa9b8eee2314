"""What the plots share: their input, their colors and their axes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib as mpl
import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opscorrect.cells.annotation import LabelOptions
from opscorrect.errors import InputError, format_names
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.evaluation.inputs import select_inputs
from opscorrect.io.h5ad_reader import Embeddings
from opscorrect.paths import PathInput, to_strings

COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#000000")
"""The palette of Okabe and Ito, which color-blind readers can distinguish. Beyond seven groups, shapes differ too."""
GRAY = "#A8A8A8"
LIGHT_GRAY = "#D9D9D9"
SMALL_FONT_SIZE = 8.5
FIGURE_SIZE = (5, 4)

_MARKERS = "o^sxDv+"
_LINE_STYLES = ("-", "--", ":")
_MAX_LABEL_LENGTH = 26
_MAX_LEGEND_COLUMN_COUNT = 5
_LEGEND_WIDTH = 58  # In characters.
_LEGEND_HANDLE_WIDTH = 5
_FILE_DPI = 300
# Text stays text: as characters in SVG, and in an embedded TrueType font in PDF.
_EDITABLE_TEXT: dict[Any, Any] = {"svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": "opscorrect"}
_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

PlotData: TypeAlias = AnnData | Evaluation
Names: TypeAlias = str | Iterable[str] | None


def resolve_context(
    adata: PlotData,
    *,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> EvaluationContext:
    """Create the context of an AnnData, or return that of an evaluation. `corum` defaults to `uns["corum"]`."""
    reps = list(to_strings(rep))
    if isinstance(adata, AnnData):
        inputs = select_inputs([Embeddings.from_anndata(adata)], reps)
        labels = LabelOptions(env=to_strings(env), target=target, control=to_strings(control))
        return EvaluationContext(inputs, labels, corum=corum or adata.uns.get("corum"), seed=seed)
    if not isinstance(adata, Evaluation):
        raise InputError(f"adata must be an AnnData or the result of oc.evaluate, not a {type(adata).__name__}.")
    if adata.context is None:
        raise InputError("This evaluation was read from disk and holds no cells. Call oc.evaluate without out=.")
    options = {"corum": corum, "env": env, "target": target, "control": control, "seed": seed}
    fixed_names = [name for name, value in options.items() if value]
    if fixed_names:
        raise InputError(f"An evaluation has fixed {format_names(fixed_names)}. Pass that to oc.evaluate instead.")
    return adata.context.select_keys(reps) if reps else adata.context


@contextmanager
def use_axes(ax: Axes | None) -> Iterator[Axes]:
    """Yield `ax`, or the axes of a new figure. Text is drawn literally, dollar signs included."""
    with mpl.rc_context({"text.parse_math": False}):
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
        yield ax


def save_vector_files(figure: Figure, stem: Path) -> None:
    """Write `figure` to `stem`.svg and `stem`.pdf, with editable text."""
    with mpl.rc_context(_EDITABLE_TEXT):
        for suffix, metadata in _METADATA.items():
            figure.savefig(f"{stem}.{suffix}", dpi=_FILE_DPI, metadata=metadata)


def get_marker_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index // len(COLORS) % len(_MARKERS)]}


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": _LINE_STYLES[index // len(COLORS) % len(_LINE_STYLES)]}


def truncate_label(name: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def label_rows(ax: Axes, names: Sequence[object], max_length: int = _MAX_LABEL_LENGTH) -> None:
    """Label the rows of a horizontal plot, with the first at the top."""
    ax.set_yticks(range(len(names)), [truncate_label(name, max_length) for name in names], parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def add_legend_below(
    ax: Axes, handles: Sequence[Any], names: Sequence[object], offset: float = 0.16, marker_scale: float = 1
) -> None:
    """Add a legend `offset` of the axes' height below them."""
    labels = [truncate_label(name) for name in names]
    column_count = _LEGEND_WIDTH // (max(map(len, labels)) + _LEGEND_HANDLE_WIDTH)
    ax.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, -offset),
        ncols=max(1, min(_MAX_LEGEND_COLUMN_COUNT, column_count)),
        frameon=False,
        fontsize=SMALL_FONT_SIZE,
        columnspacing=0.8,
        handletextpad=0.3,
        markerscale=marker_scale,
    )


def tile_crops(crops: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Join crops of shape (row, column, y, x) into one image, scaled from `low` and `high` to 0 and 1."""
    scaled = np.clip((crops - low) / np.maximum(high - low, 1e-12), 0, 1)
    return np.block([list(row) for row in np.pad(scaled, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=1)])


def label_image(
    ax: Axes, columns: tuple[Sequence[float], Sequence[str]], rows: tuple[Sequence[float], Sequence[str]]
) -> None:
    """Label an image of crops above and on the left. `columns` and `rows` are positions and names."""
    ax.set_xticks(*columns, fontsize=SMALL_FONT_SIZE, parse_math=False)
    ax.set_yticks(*rows, fontsize=SMALL_FONT_SIZE, parse_math=False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
