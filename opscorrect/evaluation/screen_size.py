"""Hits and complex recovery in nested random subsamples of the cells, to size a future screen."""

from contextlib import suppress

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import InputError, UndefinedScore
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.inputs import select_cells
from opscorrect.genes.profiles import HIT_LEVEL
from opscorrect.hits.profiles import find_hits
from opscorrect.hits.replicates import average_guides_by_gene
from opscorrect.io.h5ad_reader import Embeddings


def compute_screen_size_curve(context: EvaluationContext) -> pd.DataFrame:
    """Repeat the hit test and complex recovery of the first embedding on 1/16 to all of the cells.

    Returns
    -------
    pandas.DataFrame
        One row for each `fraction`, with the median `cells_per_gene`, `n_hits`, `n_tested` and `corum_auprc`. In a
        large screen a random subset of `n_tested` genes is tested. A value that cannot be computed is missing.
    """
    subsamples = context.get_subsamples()
    terms = context.annotation.terms
    fractions = np.array(subsamples.fractions)
    curve = pd.DataFrame({"fraction": fractions, "cells_per_gene": subsamples.cells_per_gene * fractions})
    curve[["n_hits", "n_tested"]] = _count_hits(context, subsamples.level, subsamples.tested_rows)
    curve["corum_auprc"] = np.nan
    with suppress(UndefinedScore):
        curve["corum_auprc"] = _recover_complexes(context, subsamples.level)
    if curve[["n_hits", "corum_auprc"]].isna().all(axis=None):
        raise UndefinedScore(f"No {terms.target} has a q-value, and there is no complex recovery to subsample.")
    return curve


def _count_hits(context: EvaluationContext, level: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Count the hits and the tested genes among `rows`, for each level."""
    counts = np.full((level.max() + 1, 2), np.nan)
    try:
        profiles = context.get_profiles()
    except InputError:
        return counts
    if profiles.hits["q_value"].isna().all():
        return counts
    rep = context.get_tested_rep(context.keys[0])
    matrices = context.pop_tested_matrices()
    tested_cells = Embeddings(context.embeddings.obs.iloc[rows], context.manifest, matrices)
    profiled_count = np.count_nonzero(context.annotation.units.index_by_cell >= 0)
    for index in range(len(counts)):
        subsample_rows = np.flatnonzero(level[rows] <= index)
        with suppress(InputError):
            hits = profiles.hits
            if len(subsample_rows) < profiled_count:
                subsample = select_cells(tested_cells, subsample_rows)
                annotation = Annotation(subsample.obs, subsample.manifest, context.annotation.options)
                hits = find_hits(
                    subsample, annotation, rep=rep, seed=context.seed, device=context.device, check_calibration=False
                ).hits
            if hits["q_value"].notna().any():
                counts[index] = (hits["q_value"] < HIT_LEVEL).sum(), len(hits)
    return counts


def _recover_complexes(context: EvaluationContext, level: np.ndarray) -> list[float]:
    sums = context.pop_level_sums()
    return [
        context.reference.pair_genes(*average_guides_by_gene(*sums.compute_profiles(range(index + 1)))).compute_auprc()
        for index in range(level.max() + 1)
    ]
