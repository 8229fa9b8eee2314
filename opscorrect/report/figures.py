"""The figures of the report, each as a PNG image for the page and as SVG and PDF files."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from opscorrect import pl
from opscorrect.errors import InputError
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.pl.batch import MAX_LEGEND_ENTRY_COUNT
from opscorrect.pl.common import FIGURE_SIZE, save_vector_files
from opscorrect.progress import create_progress_bar

FIGURE_DIRECTORY = "figures"
_MAX_MONTAGE_COUNT = 4
_MONTAGE_CELL_COUNT = 4
_PAGE_DPI = 170
_LEGEND_HEIGHT_PER_ENTRY = 0.045
_MAX_HEIGHT = 12


@dataclass(frozen=True)
class FigureSpec:
    """`name` is the stem of the files, and `draw` takes the evaluation and `ax`. `height` is in inches."""

    section: str
    name: str
    caption: str
    draw: Callable[..., object]
    height: float = 3.9


@dataclass(frozen=True)
class RenderedFigure:
    """A figure with its image in base64, or with the reason why it could not be drawn."""

    spec: FigureSpec
    png: str = ""
    reason: str = ""


def render_figures(evaluation: Evaluation, hit_names: list[str], directory: Path) -> list[RenderedFigure]:
    """Draw every figure, and write its SVG and PDF files to `directory`."""
    assert evaluation.context is not None
    specs = _list_figures(evaluation.context, hit_names)
    figures = []
    with create_progress_bar("Drawing", len(specs), "figures") as progress_bar:
        for spec in specs:
            figures.append(_render_figure(spec, evaluation, directory))
            progress_bar.update()
    return figures


def _render_figure(spec: FigureSpec, evaluation: Evaluation, directory: Path) -> RenderedFigure:
    figure = Figure((FIGURE_SIZE[0], min(spec.height, _MAX_HEIGHT)), layout="constrained")
    try:
        spec.draw(evaluation, ax=figure.subplots())
    except InputError as reason:
        return RenderedFigure(spec, reason=str(reason))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_PAGE_DPI, metadata={"Software": None})
    directory.mkdir(exist_ok=True)
    figure.set_layout_engine(None)  # The layout is solved once, for all formats.
    save_vector_files(figure, directory / spec.name)
    return RenderedFigure(spec, png=base64.b64encode(png.getvalue()).decode())


def _list_figures(context: EvaluationContext, hit_names: list[str]) -> list[FigureSpec]:
    bar_height = 1.3 + 0.25 * len(context.keys)
    mixing_bars = partial(pl.scores, score="knn_mixing")
    specs = [
        FigureSpec("comparison", "biology", "Biology: higher is better", pl.scores, bar_height),
        FigureSpec("comparison", "mixing", "Batch mixing: nearer to 1 is better", mixing_bars, bar_height),
        FigureSpec("comparison", "tradeoff", "Biology against mixing: the top right is best", pl.tradeoff, 4.4),
        *_list_paired_figures(context),
        FigureSpec("batch", "surroundings", "What the embedding reveals of a cell's position", pl.surroundings),
        FigureSpec("hits", "hits", "Effect size against significance", pl.hits),
        FigureSpec("hits", "moved", "The measurements that the largest hits change", pl.moved),
        FigureSpec("hits", "calibration", "Decoys built from controls should follow the diagonal", pl.calibration),
        FigureSpec("size", "screen_size", "The same analysis on random subsamples of the cells", pl.screen_size),
        FigureSpec("training", "training_loss", "The terms of the loss", pl.training, 3.2),
        FigureSpec("training", "training_scores", "Held-out scores", partial(pl.training, what="held_out"), 3.2),
    ]
    if context.reference.complexes:
        specs += [
            FigureSpec("comparison", "precision_recall", "Pairs that share a complex, with each AUPRC", pl.corum, 4.4),
            FigureSpec("genes", "complexes", "The best recovered complexes", pl.complexes),
        ]
    if context.manifest.get("size"):
        height = 0.4 + 0.56 * len(context.manifest["channels"])
        for rank, gene in enumerate(hit_names[:_MAX_MONTAGE_COUNT], 1):
            draw = partial(pl.montage, gene=gene, count=_MONTAGE_CELL_COUNT)
            specs.append(FigureSpec("cells", f"montage_{rank}", f"Random cells of {gene}, and controls", draw, height))
    return specs


def _list_paired_figures(context: EvaluationContext) -> list[FigureSpec]:
    """List the figures that show the first baseline beside the first embedding."""
    terms = context.annotation.terms
    keys = dict(zip(("after", "before"), (context.keys[0], *context.baseline_keys[:1]), strict=False))
    is_correction = keys == {"after": "X_zc", "before": "X_raw"}
    legend_height = 0.0
    with suppress(InputError):
        entry_count = len(context.get_umap_sample().env.categories)
        legend_height = _LEGEND_HEIGHT_PER_ENTRY * entry_count if entry_count <= MAX_LEGEND_ENTRY_COUNT else 0
    templates = [
        FigureSpec("maps", "umap_batch", f"by {terms.environment}", partial(pl.umap, color="env"), 4.2 + legend_height),
        FigureSpec("maps", "umap_target", f"by {terms.target}", partial(pl.umap, color="gene"), 4.2),
        FigureSpec("batch", "plate", "the batch effect in each well, where 1 is none", pl.plate),
        FigureSpec("genes", "agreement", f"the similarity of {terms.targets} in two halves", pl.agreement),
    ]
    specs = []
    for template in templates:
        for stage, key in reversed(keys.items()):
            caption = f"{stage.capitalize() if is_correction else key}: {template.caption}"
            draw = partial(template.draw, rep=key)
            specs.append(FigureSpec(template.section, f"{template.name}_{stage}", caption, draw, template.height))
    return specs
