"""The files of a report directory."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.evaluation.screen_size import compute_screen_size_curve
from opscorrect.evaluation.verdict import Finding
from opscorrect.outputs import MANIFEST, write_csv, write_json
from opscorrect.report.render import write_page

METRICS = "metrics.json"
SUMMARY = "scores.txt"
METHODS = "methods.txt"
_TABLE_NAMES = ("symbol_matches", "screen_size")


def add_screen_size(evaluation: Evaluation) -> Evaluation:
    """Add the curve of hits and complex recovery against cells, if it can be computed."""
    assert evaluation.context is not None
    with suppress(UndefinedScore):
        return replace(evaluation, screen_size=compute_screen_size_curve(evaluation.context))
    return evaluation


def write_report(evaluation: Evaluation, directory: Path) -> dict[str, object]:
    """Write the files of a report to `directory`, and return the further entries of its manifest."""
    write_json(directory / METRICS, evaluation.metrics)
    (directory / SUMMARY).write_text(f"{evaluation}\n", encoding="utf-8")
    (directory / METHODS).write_text(f"{evaluation.methods}\n", encoding="utf-8")
    tables = {name: getattr(evaluation, name) for name in _TABLE_NAMES if getattr(evaluation, name) is not None}
    for name, table in tables.items():
        write_csv(directory / f"{name}.csv", table)
    write_page(evaluation, directory)
    return {"notes": evaluation.notes, "verdict": evaluation.verdict}


def read_report(directory: Path) -> Evaluation:
    """Read the evaluation that `write_report` stored."""
    manifest = json.loads((directory / MANIFEST).read_text("utf-8"))
    tables = {
        name: pd.read_csv(directory / f"{name}.csv", keep_default_na=False, na_values=[""])
        for name in _TABLE_NAMES
        if f"{name}.csv" in manifest["files"]
    }
    return Evaluation(
        metrics=json.loads((directory / METRICS).read_text("utf-8")),
        notes=manifest["notes"],
        verdict=[Finding(*finding) for finding in manifest["verdict"]],
        methods=(directory / METHODS).read_text("utf-8").removesuffix("\n"),
        **tables,
    )
