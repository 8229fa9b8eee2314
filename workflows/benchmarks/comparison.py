"""Runs and scores methods on the cases of a quality benchmark, and formats the results."""

import json
import resource
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anndata
import click
import pandas as pd
from measuring import run_calls

from opscorrect.baselines import BASELINES, FEATURE_BASELINES

Scores = dict[str, float]
DEFAULT_METHOD = "default"
_RAW_METHOD = "raw"
_CHECKOUT_METHOD = "checkout"


@dataclass(frozen=True)
class Case:
    """One fold or seed of a data set. `score(adata, key)` scores one embedding; paths must be absolute."""

    dataset: str
    fold: str
    train_arguments: Mapping[str, object]
    score: Callable[[anndata.AnnData, str], Scores]
    embed_arguments: Mapping[str, object] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return "features" not in self.train_arguments


@dataclass(frozen=True)
class Comparison:
    """The methods to compare. Every score is stored under `out`, so that a repeated command continues."""

    out: Path
    methods: Sequence[str]
    checkout: Path | None
    pretrained: str
    device: str | None

    def score_case(self, case: Case) -> list[dict[str, object]]:
        """Return one row for each method that applies to `case` and each metric."""
        methods = [method for method in self.methods if self._is_applicable(method, case)]
        missing = [method for method in methods if not self._get_result_path(case, method).exists()]
        for variant in dict.fromkeys(map(self._get_variant, missing)):
            self._run_variant(case, variant, [method for method in missing if self._get_variant(method) == variant])
        return [
            {"dataset": case.dataset, "fold": case.fold, "method": method, "metric": metric, "value": value}
            for method in methods
            for metric, value in json.loads(self._get_result_path(case, method).read_text()).items()
        ]

    def _is_applicable(self, method: str, case: Case) -> bool:
        if method == _CHECKOUT_METHOD:
            return self.checkout is not None
        return case.has_images or method in (DEFAULT_METHOD, _RAW_METHOD, "no_network", *FEATURE_BASELINES)

    @staticmethod
    def _get_variant(method: str) -> str:
        """Return the training run that a method needs. The baselines are added to the default's embeddings."""
        return DEFAULT_METHOD if method == _RAW_METHOD or method in BASELINES else method

    def _get_result_path(self, case: Case, method: str) -> Path:
        return self.out / case.dataset / case.fold / f"{method}.json"

    def _run_variant(self, case: Case, variant: str, methods: list[str]) -> None:
        directory = self.out / case.dataset / case.fold / variant
        directory.mkdir(parents=True, exist_ok=True)
        variant_arguments: dict[str, dict[str, object]] = {
            "no_network": {"steps": 0},
            "pretrained": {"pretrained": self.pretrained},
        }
        train_arguments = {**case.train_arguments, **variant_arguments.get(variant, {}), "device": self.device}
        baselines = [method for method in methods if method in BASELINES]
        embed_arguments = {**case.embed_arguments, "baseline": baselines, "device": self.device, "force": True}
        calls = [("train", train_arguments), ("write_embeddings", embed_arguments)]
        start = _get_child_cpu_seconds()
        run_calls(calls, directory, checkout=self.checkout if variant == _CHECKOUT_METHOD else None)
        click.echo(f"{case.dataset} {case.fold} {methods}: {_get_child_cpu_seconds() - start:.0f} CPU s", err=True)
        adata = anndata.read_h5ad(directory / "embeddings.h5ad")
        for method in methods:
            scores = case.score(adata, "X_zc" if method == variant else f"X_{method}")
            self._get_result_path(case, method).write_text(json.dumps(scores))


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def add_comparison_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add a command-line option for each field of `Comparison`."""
    methods = (DEFAULT_METHOD, _CHECKOUT_METHOD, "no_network", _RAW_METHOD, *BASELINES)
    options = [
        click.option("--out", type=click.Path(resolve_path=True, path_type=Path), required=True),
        click.option(
            "--method",
            "methods",
            type=click.Choice([*methods, "pretrained"]),
            multiple=True,
            default=methods,
            help="Repeatable.  [default: all but pretrained]",
        ),
        click.option("--checkout", type=Path, help="A checkout of another commit, whose default is also scored."),
        click.option("--pretrained", default="facebook/dinov2-small", show_default=True),
        click.option("--device"),
    ]
    for option in options:
        command = option(command)
    return command


def format_median(values: pd.Series) -> str:
    """Format the median of `values` and, if there are several, their range."""
    value_range = f" ({values.min():.3f} to {values.max():.3f})" if len(values) > 1 else ""
    return f"{values.median():.3f}{value_range}"


def format_markdown(table: pd.DataFrame) -> str:
    table = table.reset_index().fillna("")
    lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def report_results(comparison: Comparison, cases: Iterable[Case]) -> pd.DataFrame:
    """Score the cases, write `results.csv`, and print one table for each metric."""
    results = pd.DataFrame([row for case in cases for row in comparison.score_case(case)])
    results.to_csv(comparison.out / "results.csv", index=False)
    for metric, rows in results.groupby("metric", sort=False):
        table = rows.pivot_table("value", "method", "dataset", format_median, sort=False)
        click.echo(f"{metric}: median and range\n\n{format_markdown(table)}")
    return results
