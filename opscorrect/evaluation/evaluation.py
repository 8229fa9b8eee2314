"""Every score of several embeddings, with the notes that a reader needs."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.methods import describe_methods
from opscorrect.evaluation.scorer import SCORES
from opscorrect.evaluation.verdict import Finding, compute_verdict
from opscorrect.genes.arms import remove_arm_bias
from opscorrect.metrics.mixing import MAX_QUERY_COUNT
from opscorrect.progress import create_progress_bar

Scores = dict[str, Any]

_NAME_WIDTH = 22
_MIN_COLUMN_WIDTH = 9
_MAX_LISTED_SCORE_COUNT = 4
_LEGEND = "Higher is better, except for the well F1 scores, which are best near well_f1_chance."


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `opscorrect.evaluate`. It prints as a table, and the functions of `opscorrect.pl` can plot it.

    Attributes
    ----------
    metrics
        For each embedding's key, its scores by name. The entry `held_out` holds the same for the cells that were not
        trained on. A score that cannot be computed is None.
    notes
        Which cells and genes the scores used, and why any score is missing.
    verdict
        The headline, and then the findings behind it. Each has a `level` and a `text`.
    methods
        A methods paragraph with references, generated from the settings.
    symbol_matches
        The previous gene symbols that `gene_table` matched; None without a gene table and a complex file.
    screen_size
        Hits and complex recovery in subsamples of the cells; None unless a report was written.
    """

    metrics: dict[str, Scores]
    notes: list[str]
    verdict: list[Finding]
    methods: str
    symbol_matches: pd.DataFrame | None = field(default=None, compare=False)
    screen_size: pd.DataFrame | None = field(default=None, compare=False)
    context: EvaluationContext | None = field(default=None, compare=False)

    def __getitem__(self, key: str) -> Scores:
        return self.metrics[key]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the context, which holds caches and file handles, when the result is pickled or copied."""
        return self.__dict__ | {"context": None}

    def __repr__(self) -> str:
        headline, *findings = self.verdict
        held_out_metrics = {key: scores["held_out"] for key, scores in self.metrics.items()}
        return "\n".join(
            [
                headline.text,
                *(f"  {finding.text}" for finding in findings),
                "",
                *_format_table("All cells", self.metrics),
                *_format_table("Cells not trained on", held_out_metrics),
                _LEGEND,
                *self.notes,
            ]
        )


def _format_table(title: str, metrics: dict[str, Scores]) -> list[str]:
    if all(scores[name] is None for scores in metrics.values() for name in SCORES):
        return []
    width = max(_MIN_COLUMN_WIDTH, *(len(key) + 2 for key in metrics))
    lines = [title.ljust(_NAME_WIDTH) + "".join(key.rjust(width) for key in metrics)]
    for name in SCORES:
        values = ("-" if scores[name] is None else f"{scores[name]:.4f}" for scores in metrics.values())
        lines.append(f"  {name}".ljust(_NAME_WIDTH) + "".join(value.rjust(width) for value in values))
    return [*lines, ""]


def evaluate_embeddings(context: EvaluationContext) -> Evaluation:
    """Compute every score of every embedding of `context`, and the verdict on the first."""
    with suppress(InputError):
        context.get_profiles()  # The hit test needs the most memory, so it runs before the scores hold any.
    metrics, names_by_reason = _compute_metrics(context)
    notes = [*context.inputs.notes, *_describe_cells(context), *_describe_genes(context)]
    for reason, names in names_by_reason.items():
        notes.append(f"No value for {format_names(names, _MAX_LISTED_SCORE_COUNT)}: {reason}")
    reference = context.reference
    if reference.symbol_matches:
        notes.append(reference.symbol_matches.message)
    if reference.gene_table:
        genes, profiles = context.get_scorer().biology.get_gene_profiles(False)
        correction = remove_arm_bias(genes["gene"].tolist(), profiles, reference.gene_table)
        aurocs = {"arm_bias_auroc": correction.auroc_before, "arm_bias_auroc_corrected": correction.auroc_after}
        metrics[context.keys[0]] |= {name: None if np.isnan(auroc) else auroc for name, auroc in aurocs.items()}
        notes.append(f"{context.keys[0]}: {correction.message}")
    return Evaluation(
        metrics=metrics,
        notes=notes,
        verdict=compute_verdict(context),
        methods=describe_methods(context),
        symbol_matches=reference.symbol_matches.table if reference.symbol_matches else None,
        context=context,
    )


def _compute_metrics(context: EvaluationContext) -> tuple[dict[str, Scores], dict[str, list[str]]]:
    """Return the scores, and the names of those without a value, grouped by the reason."""
    metrics = {key: dict.fromkeys(SCORES) | {"held_out": dict.fromkeys(SCORES)} for key in context.keys}
    names_by_reason: dict[str, list[str]] = {}
    tasks = [(key, held_out, name) for key in context.keys for held_out in (False, True) for name in SCORES]
    with create_progress_bar("Scoring", len(tasks), "scores") as progress_bar:
        for key, held_out, name in tasks:
            scores: Any = metrics[key]["held_out"] if held_out else metrics[key]
            try:
                scores[name] = context.get_scorer(key).get_score(name, held_out)
            except UndefinedScore as reason:
                names = names_by_reason.setdefault(str(reason), [])
                label = f"held-out {name}" if held_out else name
                if name not in names and label not in names:
                    names.append(label)
            progress_bar.update()
    return metrics, names_by_reason


def _describe_cells(context: EvaluationContext) -> list[str]:
    annotation = context.annotation
    terms = annotation.terms
    cell_count = f"{len(annotation.obs):,} cells"
    if annotation.is_untrained is not None:
        cell_count += f", {annotation.is_untrained.sum():,} of them not trained on"
    profiled_count = np.count_nonzero(annotation.units.index_by_cell >= 0)
    notes = [f"{cell_count}; {profiled_count:,} have a perturbation and no qc_reason, and form the profiles."]
    with suppress(UndefinedScore):
        sample_size = len(context.partition.get_sample(False))
        if sample_size > MAX_QUERY_COUNT or sample_size == context.partition.max_sample_size:
            notes.append(
                f"The batch scores use {sample_size:,} cells, and knn_mixing searches the neighbors of "
                f"{min(sample_size, MAX_QUERY_COUNT):,} (seed {context.seed})."
            )
    if annotation.condition.any():
        notes.append(f"The batch scores compare {terms.environments} within each condition, and are then averaged.")
    if annotation.design_condition.any():
        notes.append("Profiles are centered on the controls of their own condition before conditions are pooled.")
    if context.partition.has_trained_cells and annotation.units.table["guide"].notna().any():
        notes.append(f"In both tables, the queries of guide_map are the {terms.guides} that were not trained on.")
    return notes


def _describe_genes(context: EvaluationContext) -> list[str]:
    notes = []
    with suppress(UndefinedScore):
        complexes = context.reference.get_complexes()
        biology = context.get_scorer().biology
        genes = set(biology.get_gene_profiles(False)[0]["gene"])
        notes.append(
            f"{len(genes & complexes.genes):,} of the screen's {len(genes):,} {context.annotation.terms.targets} "
            "match the complex file."
        )
        pairs = biology.get_pairs(False)
        notes[-1] += (
            f" {len(pairs.scored_genes):,} share a complex with another: "
            f"{pairs.is_positive.sum():,} positive pairs of {len(pairs.is_positive):,}."
        )
    return notes
