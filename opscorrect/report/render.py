"""`report.html`: one page that needs no other file and no network."""

from pathlib import Path
from typing import Any

import jinja2

from opscorrect import __version__
from opscorrect.errors import InputError
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.evaluation.scorer import INTERVAL_SCORES
from opscorrect.genes.profiles import HIT_LEVEL
from opscorrect.pl.comparison import SCORE_TITLES
from opscorrect.report.figures import FIGURE_DIRECTORY, render_figures

PAGE = "report.html"
_MAX_LISTED_HIT_COUNT = 15
_LISTED_SETTINGS = (
    "recipe", "network", "alpha", "design", "contrasted", "channels", "crop", "size", "left_out", "inputs", "versions",
)  # fmt: skip


def write_page(evaluation: Evaluation, directory: Path) -> None:
    """Write the page and the files of its figures to `directory`."""
    context = evaluation.context
    assert context is not None
    hits, hit_notes = _list_hits(context)
    settings = {name: context.manifest[name] for name in _LISTED_SETTINGS if name in context.manifest}
    settings["embedded by"] = context.manifest.get("version", "another tool")
    settings["scored by"] = __version__
    settings["seed"] = context.seed
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("opscorrect.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template(PAGE).render(
        key=context.keys[0],
        terms=context.annotation.terms,
        has_trained_cells=context.partition.has_trained_cells,
        evaluation=evaluation,
        score_titles=SCORE_TITLES,
        tables={
            "All cells": _tabulate_scores(context, evaluation, held_out=False),
            "Cells not trained on": _tabulate_scores(context, evaluation, held_out=True),
        },
        figures=render_figures(evaluation, [hit["gene"] for hit in hits], directory / FIGURE_DIRECTORY),
        figure_directory=FIGURE_DIRECTORY,
        hits=hits[:_MAX_LISTED_HIT_COUNT],
        hit_notes=hit_notes,
        settings={name: _format_setting(value) for name, value in settings.items()},
    )
    (directory / PAGE).write_text(page, encoding="utf-8")


def _list_hits(context: EvaluationContext) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the hits from the largest effect down, and the notes of the test."""
    try:
        profiles = context.get_profiles()
    except InputError as reason:
        return [], [str(reason)]
    table = profiles.hits
    if table["q_value"].isna().all():
        return [], profiles.notes
    hits = table[table["q_value"] < HIT_LEVEL].sort_values("effect", ascending=False).to_dict("records")
    summary = f"{len(hits):,} of {len(table):,} {context.annotation.terms.targets} have q < {HIT_LEVEL}."
    return hits, [summary, *profiles.notes]


def _tabulate_scores(context: EvaluationContext, evaluation: Evaluation, held_out: bool) -> dict[str, Any]:
    """List each embedding's scores with their intervals. A score that no embedding has is omitted."""
    metrics = {key: scores["held_out"] if held_out else scores for key, scores in evaluation.metrics.items()}
    names = [name for name in INTERVAL_SCORES if any(scores[name] is not None for scores in metrics.values())]
    rows = {
        key: [None if scores[name] is None else context.get_scorer(key).get_estimate(name, held_out) for name in names]
        for key, scores in metrics.items()
    }
    return {"names": names, "rows": rows}


def _format_setting(value: object) -> str:
    if isinstance(value, dict):
        entries = [f"{name}: {_format_setting(item)}" for name, item in value.items() if item not in (None, [])]
        return ", ".join(entries) or "none"
    if isinstance(value, list):
        return "; ".join(map(_format_setting, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)
