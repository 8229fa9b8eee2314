"""The verdict: what the scores and the calibration of the hit test mean for the user."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opscorrect.errors import InputError, UndefinedScore
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.metrics.bootstrap import compute_interval

NOTE, GOOD, UNSURE, BAD = LEVELS = ("note", "good", "unsure", "bad")
"""In ascending severity. A note does not affect the headline."""

MIN_PAIR_COUNT = 30
MIN_HELD_OUT_CELL_COUNT = 1000
_GOOD_MIXING = 0.9
_BAD_MIXING = 0.75
_MIN_MIXING_GAIN_GIVEN_TARGET = 0.03
_GOOD_PROBE_RATIO = 2
# The probe's position between chance (0) and perfect (1). With two environments, twice chance would be perfect.
_GOOD_PROBE_SKILL = 0.25
_BAD_PROBE_SKILL = 0.5
_MIN_RATIO_TO_CHANCE = 1.25
_MIN_RATIO_TO_BASELINE = 0.8

_HEADLINES = {
    GOOD: "Good: the correction worked.",
    UNSURE: "Unsure: check the points below before you use it.",
    BAD: "Bad: the correction did not work. Do not rely on these embeddings.",
}
_CALIBRATION_LEVELS = {"passed": GOOD, "unchecked": NOTE, "failed": BAD}


class Finding(NamedTuple):
    """A statement of the verdict. `level` is "good", "unsure", "bad" or "note"."""

    level: str
    text: str


def compute_verdict(context: EvaluationContext) -> list[Finding]:
    """Return the headline, which has the level of the worst finding, and then the findings from the worst down."""
    findings = [_judge_batch_effect(context), *_judge_biology(context), _judge_calibration(context)]
    findings.sort(key=_get_severity, reverse=True)
    return [Finding(findings[0].level, _HEADLINES[findings[0].level]), *findings]


def _get_severity(finding: Finding) -> int:
    return LEVELS.index(finding.level)


def _judge_batch_effect(context: EvaluationContext) -> Finding:
    """Judge the held-out cells, which did not fit the correction, unless all cells together mix worse."""
    findings = []
    with suppress(UndefinedScore):
        if context.partition.has_fitted_cells and len(context.partition.get_sample(True)) >= MIN_HELD_OUT_CELL_COUNT:
            findings.append(_judge_mixing(context, held_out=True))
    try:
        findings.append(_judge_mixing(context, held_out=False))
    except UndefinedScore as reason:
        return Finding(UNSURE, f"The batch effect cannot be measured. {reason}")
    return max(findings, key=_get_severity)


def _judge_mixing(context: EvaluationContext, held_out: bool) -> Finding:
    scorer = context.get_scorer()
    terms = context.annotation.terms
    mixing = scorer.get_score("knn_mixing", held_out)
    f1 = scorer.get_score("well_f1_mlp", held_out)
    chance_f1 = scorer.get_score("well_f1_chance", held_out)
    probe_skill = (f1 - chance_f1) / (1 - chance_f1)
    evidence = (
        f"among {'held-out' if held_out else 'all'} cells, neighbor mixing is {mixing:.2f} (1 is complete), and a "
        f"neural probe predicts a cell's {terms.environment} {f1 / chance_f1:.1f} times as well as chance."
    )
    if mixing >= _GOOD_MIXING and f1 < _GOOD_PROBE_RATIO * chance_f1 and probe_skill < _GOOD_PROBE_SKILL:
        return Finding(GOOD, f"The {terms.environments} are mixed: {evidence}")
    adjusted_mixing = mixing
    if mixing < _GOOD_MIXING:
        adjusted_mixing = max(mixing, scorer.get_batch_scorer(held_out).compute_mixing_given_target())
    if adjusted_mixing >= _GOOD_MIXING and adjusted_mixing > mixing + _MIN_MIXING_GAIN_GIVEN_TARGET:
        return Finding(
            UNSURE,
            f"The {terms.environments} differ, which their {terms.targets} could explain (mixing is "
            f"{adjusted_mixing:.2f} within {terms.targets}): {evidence}",
        )
    if adjusted_mixing >= _BAD_MIXING and probe_skill < _BAD_PROBE_SKILL:
        return Finding(UNSURE, f"The {terms.environments} are only partly mixed: {evidence}")
    return Finding(BAD, f"The {terms.environments} are still apart: {evidence}")


def _judge_biology(context: EvaluationContext) -> Iterator[Finding]:
    """Judge complex recovery if enough pairs share a complex, and otherwise guide retrieval."""
    terms = context.annotation.terms
    pair_count = 0
    with suppress(UndefinedScore):
        pair_count = int(context.get_scorer().biology.get_pairs(False).is_positive.sum())
    if pair_count >= MIN_PAIR_COUNT:
        yield from _judge_score(context, "corum_auprc", "Complex recovery (AUPRC)")
        return
    if context.reference.complexes:
        yield Finding(
            UNSURE,
            f"Only {pair_count} pairs of the screen's {terms.targets} share a complex; complex recovery is judged "
            f"from {MIN_PAIR_COUNT} pairs.",
        )
    queries = f"held-out {terms.guides}" if context.partition.has_trained_cells else terms.guides
    try:
        yield from _judge_score(context, "guide_map", f"Retrieval of the same {terms.target} by {queries} (mAP)")
    except UndefinedScore as reason:
        yield Finding(UNSURE, f"Whether biology was kept cannot be told without complexes (--corum). {reason}")


def _judge_score(context: EvaluationContext, name: str, title: str) -> Iterator[Finding]:
    scorer = context.get_scorer()
    score, low, high = scorer.get_estimate(name)
    null_scores = scorer.get_null_scores(name, False)
    chance = null_scores.mean()
    library_count = context.partition.libraries.nunique()
    scope = f" within the {library_count} sub-libraries" if library_count > 1 else ""
    evidence = f"{title} is {score:.3f} (95% interval {low:.3f} to {high:.3f}), and chance{scope} is {chance:.3f}."
    if low <= chance or score < _MIN_RATIO_TO_CHANCE * chance:
        yield Finding(BAD, f"No biology is found. {evidence}")
        return
    if score <= null_scores.max():
        exceedance = f"{np.count_nonzero(null_scores >= score)} of {len(null_scores)} permutations score as high."
        yield Finding(UNSURE, f"The evidence of biology is weak. {evidence} {exceedance}")
    else:
        yield Finding(GOOD, f"Biology is found. {evidence}")
    if context.baseline_keys:
        yield _compare_with_baselines(context, name)


def _compare_with_baselines(context: EvaluationContext, name: str) -> Finding:
    scorer = context.get_scorer()
    best_key = max(context.baseline_keys, key=lambda key: context.get_scorer(key).get_score(name))
    best_score = context.get_scorer(best_key).get_score(name)
    low, high = compute_interval(scorer.get_replicates(name) - context.get_scorer(best_key).get_replicates(name))
    evidence = f"{best_key}, which scores {best_score:.3f} (95% interval of the difference {low:+.3f} to {high:+.3f})."
    if high < 0 and best_key not in context.inputs.reps:
        return Finding(UNSURE, f"Another file keeps more biology: {evidence}")
    if high < 0:
        return Finding(BAD, f"Biology is lost against the baseline {evidence}")
    if scorer.get_score(name) < _MIN_RATIO_TO_BASELINE * best_score:
        return Finding(UNSURE, f"Biology may be lost against the baseline {evidence}")
    return Finding(GOOD, f"It {'beats' if low > 0 else 'does not differ clearly from'} the best baseline, {evidence}")


def _judge_calibration(context: EvaluationContext) -> Finding:
    try:
        profiles = context.get_profiles()
    except InputError as reason:
        return Finding(NOTE, f"No hits were tested, so the calibration of p-values is unchecked. {reason}")
    return Finding(_CALIBRATION_LEVELS[profiles.calibration_status], profiles.calibration_message)
