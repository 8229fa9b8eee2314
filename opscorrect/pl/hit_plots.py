"""Plots of the hit test: its results, its calibration, and its dependence on the number of cells."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from scipy.stats import beta

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.evaluation.screen_size import compute_screen_size_curve
from opscorrect.genes.profiles import HIT_LEVEL
from opscorrect.hits.results import Profiles
from opscorrect.keys import MEASUREMENTS
from opscorrect.paths import PathInput
from opscorrect.pl.common import (
    COLORS,
    GRAY,
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    Names,
    PlotData,
    add_legend_below,
    label_rows,
    resolve_context,
    truncate_label,
    use_axes,
)

_MAX_VECTOR_POINT_COUNT = 5000
_MAX_MEASUREMENT_COUNT = 14
_GENE_LABEL_LENGTH = 12
_BAND_QUANTILES = (0.025, 0.975)


def hits(
    adata: PlotData,
    count: int = 5,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw each gene's effect against its q-value. If calibration failed, draw its p-value and mark no hit.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    count
        The number of hits to name, from the largest effect down.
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
        If no gene has a p-value.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    table = context.get_profiles().hits.dropna(subset="p_value")
    if table.empty:
        raise UndefinedScore(f"No {context.annotation.terms.target} has a p-value.")
    has_q_values = table["q_value"].notna().any()
    table = table.assign(significance=-np.log10(table["q_value" if has_q_values else "p_value"]))
    is_hit = table["q_value"] < HIT_LEVEL
    with use_axes(ax) as ax:
        colors = np.where(is_hit, COLORS[0], GRAY)
        is_large = len(table) > _MAX_VECTOR_POINT_COUNT
        ax.scatter(table["effect"], table["significance"], 12, colors, linewidths=0, rasterized=is_large)
        for index, hit in enumerate(table[is_hit].nlargest(count, "effect").itertuples()):
            ax.annotate(
                truncate_label(hit.gene, _GENE_LABEL_LENGTH),
                (hit.effect, hit.significance),
                (0.8, 0.08 + min(0.08, 0.88 / count) * (count - index)),
                textcoords="axes fraction",
                arrowprops={"arrowstyle": "-", "color": GRAY, "linewidth": 0.7, "relpos": (0, 0.5)},
                fontsize=SMALL_FONT_SIZE,
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
            )
        if has_q_values:
            ax.axhline(-np.log10(HIT_LEVEL), color="black", linestyle=":", linewidth=1)
            ax.set_ylabel(f"-log10 q; dotted is {HIT_LEVEL}")
        else:
            ax.set(ylabel="-log10 p", title="Not calibrated: q-values are withheld")
        ax.set_xlabel("Effect, in standard deviations between cells")
        ax.set_xlim(np.array([-0.02, 1.3]) * (table["effect"].max() or 1))
        ax.set_ylim(bottom=0)
        return ax


def moved(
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
    """Draw the measurements that the largest hits shift most, in standard deviations between cells.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate`, whose scores are then reused.
    count
        The number of hits.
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
        If there are no hits, or no named measurements.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    genes = context.get_profiles().genes
    names = genes.obs[genes.obs["q_value"] < HIT_LEVEL].nlargest(count, "effect").index
    if names.empty or MEASUREMENTS not in genes.obsm:
        raise UndefinedScore(f"No hit at q < {HIT_LEVEL} has named measurements.")
    shifts = genes.obsm[MEASUREMENTS].loc[names]
    # Each hit's largest shift is selected first, then each hit's second largest, and so on.
    ranked_columns = np.argsort(-shifts.abs().to_numpy(), axis=1).T.ravel()
    shifts = shifts.iloc[:, np.sort(list(dict.fromkeys(ranked_columns))[:_MAX_MEASUREMENT_COUNT])].T
    with use_axes(ax) as ax:
        limit = shifts.abs().to_numpy().max()
        image = ax.imshow(shifts, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        ax.figure.colorbar(image, ax=ax, label="Shift", shrink=0.7)
        label_rows(ax, list(shifts.index), 34)
        labels = [truncate_label(name, _GENE_LABEL_LENGTH) for name in names]
        ax.set_xticks(range(len(names)), labels, rotation=90, parse_math=False)
        ax.tick_params(labelsize=8, length=0)
        ax.spines[:].set_visible(False)
        return ax


def calibration(
    adata: PlotData | Profiles,
    *,
    ax: Axes | None = None,
    rep: Names = None,
    corum: PathInput | None = None,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
) -> Axes:
    """Draw a QQ plot of the p-values of decoy genes, which are built from controls and should follow the diagonal.

    The band holds 95% of independent uniform p-values at each rank. Decoys share controls, so they vary more.

    Parameters
    ----------
    adata
        An AnnData of cells, or the result of `opscorrect.evaluate` or `opscorrect.profiles`.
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
        If there are too few controls to build a decoy.
    """
    profiles = adata
    if not isinstance(profiles, Profiles):
        context = resolve_context(profiles, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
        profiles = context.get_profiles()
    p_values = np.sort(profiles.calibration["p_value"].dropna().to_numpy(float))
    if not len(p_values):
        raise UndefinedScore(profiles.calibration_message)
    ranks = np.arange(1, len(p_values) + 1)
    expected = -np.log10(ranks / (len(ranks) + 1))
    band = [-np.log10(beta.ppf(quantile, ranks, ranks[::-1])) for quantile in _BAND_QUANTILES]
    with use_axes(ax) as ax:
        ax.fill_between(expected, *band, color=LIGHT_GRAY, linewidth=0)
        ax.axline((0, 0), slope=1, color="black", linestyle=":", linewidth=1)
        color = COLORS[1] if profiles.calibration_status == "failed" else COLORS[0]
        ax.scatter(expected, -np.log10(p_values), 12, color, linewidths=0)
        ax.set(xlabel="Expected -log10 p", ylabel="Observed -log10 p", xlim=(0, None), ylim=(0, None))
        ax.set_title(f"{len(p_values):,} decoys: {profiles.calibration_status}")
        return ax


def screen_size(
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
    """Draw the fraction of genes that are hits, and complex recovery, against the number of cells for each gene.

    Each point repeats the analysis on a random subsample of the cells. The model is not trained again.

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
        If there are too few cells to subsample, or neither q-values nor complexes.
    """
    context = resolve_context(adata, rep=rep, corum=corum, env=env, target=target, control=control, seed=seed)
    curve = adata.screen_size if isinstance(adata, Evaluation) and not rep else None
    if curve is None:
        curve = compute_screen_size_curve(context)
    terms = context.annotation.terms
    series = {
        f"Fraction with q < {HIT_LEVEL}": curve["n_hits"].astype(float) / curve["n_tested"].astype(float),
        "Complex recovery (AUPRC)": curve["corum_auprc"],
    }
    series = {name: values for name, values in series.items() if values.notna().any()}
    with use_axes(ax) as ax:
        lines = [
            ax.plot(curve["cells_per_gene"], values, marker=marker, color=color, clip_on=False)[0]
            for values, marker, color in zip(series.values(), "os", COLORS, strict=False)
        ]
        ax.set(xscale="log", xlabel=f"Median cells per {truncate_label(terms.target)}", ylim=(0, None))
        ax.set_xticks(curve["cells_per_gene"], [f"{count:,.0f}" for count in curve["cells_per_gene"]])
        ax.xaxis.set_minor_locator(NullLocator())
        add_legend_below(ax, lines, list(series))
        return ax
