"""Scores of the held-out cells during training. None of them needs an external annotation."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from opscorrect.cells.labels import Labels
from opscorrect.errors import UndefinedScore
from opscorrect.metrics.mixing import compute_knn_mixing
from opscorrect.metrics.retrieval import compute_guide_map
from opscorrect.stats.grouped import average_by_group, normalize_rows

SCORE_NAMES = ("held_out_guide_map", "held_out_target_accuracy", "held_out_knn_mixing")
_MAX_QUERY_COUNT = 10_000


def compute_held_out_scores(
    zc: np.ndarray, cell_indices: np.ndarray, labels: Labels, held_out: np.ndarray
) -> dict[str, float]:
    """Score `zc`, the embedding of `cell_indices`, which include training cells. An undefined score is omitted."""
    is_held_out = held_out[cell_indices]
    target = labels.target[cell_indices]
    env = labels.env[cell_indices]
    if not is_held_out.any():
        return {}

    def score_guide_retrieval() -> float:
        guide = labels.guide[cell_indices]
        has_guide = (guide >= 0) & ~labels.is_control[cell_indices]
        pairs = target[has_guide].astype(np.int64) * len(labels.guide_hash) + guide[has_guide]
        _, first_rows, pair_index = np.unique(pairs, return_index=True, return_inverse=True)
        is_query = np.bincount(pair_index, ~is_held_out[has_guide]) == 0
        profiles = average_by_group(zc[has_guide], pair_index, len(first_rows))
        return compute_guide_map(profiles, target[has_guide][first_rows], is_query)

    def score_target_accuracy() -> float:
        centered = zc - zc.mean(0)
        means = average_by_group(centered[~is_held_out], target[~is_held_out], len(labels.target_names))
        queries = np.flatnonzero(is_held_out)[:_MAX_QUERY_COUNT]
        is_correct = (centered[queries] @ normalize_rows(means).astype(np.float32).T).argmax(1) == target[queries]
        sizes = np.bincount(target[queries])
        return float(np.mean(np.bincount(target[queries], is_correct)[sizes > 0] / sizes[sizes > 0]))

    def score_mixing() -> float:
        condition = labels.condition[env]
        queries = np.flatnonzero(is_held_out & (condition == condition[is_held_out][0]))[:_MAX_QUERY_COUNT]
        return compute_knn_mixing(zc[queries], env[queries])

    scorers: tuple[Callable[[], float], ...] = (score_guide_retrieval, score_target_accuracy, score_mixing)
    scores = {}
    for name, scorer in zip(SCORE_NAMES, scorers, strict=True):
        with suppress(UndefinedScore):
            scores[name] = scorer()
    return scores
