"""Plots that compare embeddings, and of the training history."""

from io import StringIO

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.evaluation.scorer import INTERVAL_SCORES
from opscorrect.paths import PathInput
from opscorrect.pl.common import (
    COLORS,
    GRAY,
    Names,
    PlotData,
    add_legend_below,
    get_line_style,
    get_marker_style,
    label_rows,
    resolve_context,
    use_axes,
)

SCORE_TITLES = {
    "corum_auprc": "Complex recovery (AUPRC)",
    "guide_map": "Guide retrieval (mAP)",
    "knn_mixing": "Neighbor mixing",
    "well_f1_mlp": "Batch F1, neural probe",
    "well_f1": "Batch F1, linear probe",
}
_HELD_OUT_PREFIX = "held_out_"
_MAX_MARKED_STEP_COUNT = 14


def scores(
    adata: PlotData,
    score: str | None = None,
    *,
    held_out: bool = False,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw one score of every embedding, with its 95% bootstrap interval.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    score
        "corum_auprc", "guide_map", "knn_mixing", "well_f1_mlp" or "well_f1". The default is the first if there is a
        complex file, and otherwise the second.
    held_out
        Whether to score only the cells that were not trained on.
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
        If the score has no value on these cells.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    score = score or context.biology_score
    if score not in INTERVAL_SCORES:
        raise InputError(f"score must be one of {format_names(INTERVAL_SCORES)}, not {score}.")
    values, low, high = np.array([context.get_scorer(key).get_estimate(score, held_out) for key in context.keys]).T
    chance = context.get_scorer().get_chance(score, held_out)
    with use_axes(ax) as ax:
        ax.barh(range(len(values)), values, 0.65, color=[COLORS[0]] + [GRAY] * (len(values) - 1))
        ax.hlines(range(len(values)), low, high, color="black")
        ax.axvline(chance, color="black", linestyle=":", linewidth=1)
        label_rows(ax, context.keys)
        title = f"{SCORE_TITLES[score]}, held out" if held_out else SCORE_TITLES[score]
        ax.set_xlabel(f"{title}; dotted is {'complete' if score == 'knn_mixing' else 'chance'}")
        return ax


def tradeoff(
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
    """Draw each embedding's biology score against its batch mixing, with 95% intervals. The top right is best.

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
        If either score has no value on these cells.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    scorers = [context.get_scorer(key) for key in context.keys]
    mixing_estimates = [scorer.get_estimate("knn_mixing") for scorer in scorers]
    biology_estimates = [scorer.get_estimate(context.biology_score) for scorer in scorers]
    with use_axes(ax) as ax:
        handles = []
        for index, estimates in enumerate(zip(mixing_estimates, biology_estimates, strict=True)):
            (x, *x_interval), (y, *y_interval) = estimates
            style = get_marker_style(index)
            ax.plot(x_interval, [y, y], [x, x], y_interval, color=style["color"], linewidth=1, alpha=0.6)
            handles.append(ax.scatter(x, y, 90 if index == 0 else 40, zorder=3, **style))
        ax.set(xlabel=SCORE_TITLES["knn_mixing"], ylabel=SCORE_TITLES[context.biology_score], ylim=(0, None))
        ax.set_xlim(0, max(1.05, ax.get_xlim()[1]))
        add_legend_below(ax, handles, context.keys)
        return ax


def training(
    adata: PlotData,
    what: str = "loss",
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw the training history of the run that made the embeddings.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    what
        "loss" for the terms of the loss, or "held_out" for the scores of the held-out cells.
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
        If the file holds no such history.
    """
    if what not in ("loss", "held_out"):
        raise InputError(f"what must be loss or held_out, not {what}.")
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    history = pd.read_csv(StringIO(context.manifest.get("history", "").strip() or "step"))
    columns = (
        history.select_dtypes("number")
        .dropna(axis=1, how="all")
        .columns.difference(["step", "alpha", "loss"], sort=False)
    )
    names = [name for name in columns if name.startswith((_HELD_OUT_PREFIX, "network_gain")) == (what == "held_out")]
    if not names:
        raise UndefinedScore(f"The file holds no training history of {what} values.")
    with use_axes(ax) as ax:
        lines = []
        for index, name in enumerate(names):
            curve = history[["step", name]].dropna()
            marker = "o" if len(curve) <= _MAX_MARKED_STEP_COUNT else ""
            lines += ax.plot(curve["step"], curve[name], marker=marker, **get_line_style(index))
        ax.set(
            xlabel="Step",
            ylabel="Score of held-out cells" if what == "held_out" else "Term of the loss",
            xlim=(0, None),
            ylim=(min(0, history[names].min(axis=None)), 1.08 * history[names].max(axis=None) or 1),
        )
        add_legend_below(ax, lines, [name.removeprefix(_HELD_OUT_PREFIX) for name in names])
        return ax
