"""Plots of complexes and of the similarity between genes."""

import numpy as np
from matplotlib.axes import Axes

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.analyses import compute_agreement, rank_complexes
from opscorrect.paths import PathInput
from opscorrect.pl.common import (
    COLORS,
    GRAY,
    SMALL_FONT_SIZE,
    Names,
    PlotData,
    add_legend_below,
    get_line_style,
    label_rows,
    resolve_context,
    truncate_label,
    use_axes,
)


def corum(
    adata: PlotData,
    file: PathInput | None = None,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw precision against recall for the pairs of genes that share a complex, for every embedding.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    file
        The complex file. The default is `corum`, or the file that a function of `opscorrect.tl` was last given.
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
        If there is no complex file, or no two genes share a complex.
    """
    corum = file or corum
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    pairs_by_key = {key: context.get_scorer(key).biology.get_pairs(False) for key in context.keys}
    with use_axes(ax) as ax:
        lines = []
        labels = []
        for index, (key, pairs) in enumerate(pairs_by_key.items()):
            precision, recall = pairs.compute_precision_recall()
            style = get_line_style(index)
            style["linewidth"] = 2.2 if index == 0 else 1.1
            lines += ax.step(np.r_[0, recall], np.r_[precision[0], precision], where="pre", **style)
            labels.append(f"{truncate_label(key, 21)} {pairs.compute_auprc():.2f}")
        lines.append(ax.axhline(context.get_scorer().get_score("corum_auprc_chance"), color=GRAY, linestyle=":"))
        ax.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.03))
        add_legend_below(ax, lines, [*labels, "chance"])
        return ax


def complexes(
    adata: PlotData,
    count: int = 12,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw the mean cosine between the genes of the best recovered complexes, ranked with allowance for size.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    count
        The number of complexes.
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
        If there is no complex file, or no two genes share a complex.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    table = rank_complexes(context).head(count)
    with use_axes(ax) as ax:
        bars = ax.barh(range(len(table)), table["cosine"], 0.7, color=COLORS[0])
        ax.bar_label(bars, [f"{size} genes" for size in table["genes"]], padding=3, fontsize=SMALL_FONT_SIZE)
        label_rows(ax, table["complex"].tolist())
        ax.set(xlabel="Mean cosine between its genes", xlim=(min(0, table["cosine"].min()), 1.25), xticks=[0, 0.5, 1])
        return ax


def agreement(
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
    """Draw the similarity of each pair of genes in half of the batches against that in the other half.

    The second half holds only cells that were not trained on.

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
        If fewer than 5 genes are in both halves.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    terms = context.annotation.terms
    first, second = compute_agreement(context)
    if not (first.std() and second.std()):
        raise UndefinedScore(f"All pairs of {terms.targets} are equally similar in {context.keys[0]}.")
    with use_axes(ax) as ax:
        ax.hexbin(
            first, second, gridsize=40, extent=(-1, 1, -1, 1), bins="log", cmap="viridis", mincnt=1, linewidths=0.2
        )
        ax.set(
            xlabel=f"Cosine in half of the {truncate_label(terms.environments)}",
            ylabel="Cosine in the other half" + (", held out" if context.partition.has_trained_cells else ""),
            xticks=[-1, 0, 1],
            yticks=[-1, 0, 1],
            aspect=1,
            title=f"{truncate_label(context.keys[0])}: r = {np.corrcoef(first, second)[0, 1]:.2f}",
        )
        return ax
