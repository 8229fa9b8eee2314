"""Whether a gene's effect differs between the levels of a condition."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from opscorrect.cells.identity import group_row_indices
from opscorrect.errors import InputError, format_names
from opscorrect.hits.comparison import MIN_NULL_COUNT, Comparison
from opscorrect.hits.covariance_matching import CovarianceMatcher
from opscorrect.hits.effects import estimate_effects
from opscorrect.hits.parts import NoiseModel, Parts
from opscorrect.hits.permutation import Pool, compute_length_cap
from opscorrect.hits.replicates import Replicates, encode_pairs, find_example_rows
from opscorrect.hits.summary import MatrixSummary
from opscorrect.hits.weighting import Weighting, fit_fold_weightings

MAX_NULL_COUNT = 500
"""Contrasts between guides of the same gene are added to the null until it has this many rows."""
INTERACTION_FLOOR_SCALE = 2.0
"""Replaces `weighting.FLOOR_SCALE`, because an interaction often has a direction in which no other gene moves."""

_UNTREATED = re.compile(r"dmso|vehicle|untreated|control|ctrl|mock|none|pbs|0", re.IGNORECASE)


def choose_reference(replicates: Replicates, reference: str | None) -> str:
    """Check the level `reference`. The default is a level named like `DMSO`, or else the first in sorted order."""
    levels = replicates.class_names
    if len(levels) < 2:
        raise InputError(
            f"--interaction {replicates.by} has only the value {format_names(levels)}. It needs two or more."
        )
    if reference is None:
        return next(filter(_UNTREATED.fullmatch, levels), levels[0])
    matches = [level for level in levels if level == reference] or [
        level for level in levels if level.casefold() == reference.casefold()
    ]
    if len(matches) != 1:
        raise InputError(
            f"--reference {reference} is not a value of {replicates.by}, which has {format_names(levels)}."
        )
    return matches[0]


@dataclass(frozen=True)
class _PairedComparison(Comparison):
    """Differences between two levels. Directions are weighted by the genes' effects in each level, which are larger."""

    level_parts: Parts
    """The guides' shifts in one level and then, as further replicates, in the other."""

    @cached_property
    def weightings(self) -> list[Weighting]:
        """For each fold, the weighting that the genes of the other folds give."""
        gene = np.where(self.is_null, -1, self.gene)
        level_gene = np.append(gene, np.where(gene < 0, -1, gene + self.gene_count))
        weightings = fit_fold_weightings(self.level_parts, level_gene, np.tile(self.folds, 2))
        return [replace(weighting, floor_scale=INTERACTION_FLOOR_SCALE) for weighting in weightings]

    def iter_pools(
        self, tested: Parts, gene: np.ndarray, null: Parts, noise: NoiseModel, fold: int
    ) -> Iterator[tuple[np.ndarray, Pool]]:
        """Extend a small null by contrasts within the genes of the same sub-library and of other folds."""
        weighting = self.weightings[fold]
        is_eligible = ((self.gene >= 0) & ~self.is_null & (self.folds != fold))[self.parts.replicate]
        for genes, pool in super().iter_pools(tested, gene, null, noise, fold):
            is_member = np.isin(gene[tested.replicate], genes)
            block = np.bincount(tested.block[is_member], tested.cell_counts[is_member]).argmax()
            rows = np.flatnonzero(is_eligible & (self.parts.block == block))
            contrasts = self._compute_contrasts(rows, noise, MAX_NULL_COUNT - len(pool.null_means))
            if len(contrasts) and len(pool.gene_strata) > 1:
                yield (
                    genes,
                    _extend_null(pool, weighting.transform_rows(contrasts), noise, weighting.effective_dimension),
                )
            else:
                yield genes, pool

    def _compute_contrasts(self, rows: np.ndarray, noise: NoiseModel, max_count: int) -> np.ndarray:
        """Compute up to `max_count` standardized Helmert contrasts among the `rows` of `parts` that share a gene.

        They are uncorrelated, have the variance of a null guide's residual, and lack what a gene's guides share.
        """
        contrasts = [self.parts.means[:0]]
        count = 0
        for indices in group_row_indices(self.gene[self.parts.replicate[rows]]).values():
            count += len(indices) - 1
            if count > max_count:
                break
            guides = self.parts.select_rows(rows[indices])
            precisions = 1 / noise.predict_variances(guides.cell_counts)[:, None]
            total_precisions = np.cumsum(precisions, axis=0)[:-1]
            running_means = np.cumsum(precisions * guides.means, axis=0)[:-1] / total_precisions
            contrasts.append((guides.means[1:] - running_means) / np.sqrt(1 / precisions[1:] + 1 / total_precisions))
        return np.vstack(contrasts)


def _extend_null(pool: Pool, residuals: np.ndarray, noise: NoiseModel, dimension: float) -> Pool:
    """Add `residuals` to the null. Outlying null guides join them, since in the center they would shift all genes."""
    deviations = pool.null_means - np.median(pool.null_means, axis=0)
    deviations /= np.sqrt(noise.predict_variances(pool.null_cell_counts))[:, None]
    lengths = np.linalg.norm(deviations, axis=1)
    is_typical = lengths <= compute_length_cap(dimension) * np.median(lengths)
    if is_typical.sum() < MIN_NULL_COUNT:
        return replace(pool, extra_residuals=residuals)
    return replace(
        pool,
        null_means=pool.null_means[is_typical],
        null_cell_counts=pool.null_cell_counts[is_typical],
        null_strata=pool.null_strata[is_typical],
        extra_residuals=np.vstack([deviations[~is_typical], residuals]),
    )


def compare_levels(summary: MatrixSummary, matrix: Any, reference: str, seed: int | None) -> pd.DataFrame:
    """Test each guide's difference between a level and `reference` against the null guides' differences.

    `summary` is that of `matrix`, and its classes are the levels. Without a `seed`, only effects are estimated.
    """
    levels = [level for level in summary.index.replicates.class_names if level != reference]
    matcher = CovarianceMatcher(summary, matrix)
    return pd.concat([_compare_level(summary, matcher, level, reference, seed) for level in levels], ignore_index=True)


def _compare_level(
    summary: MatrixSummary, matcher: CovarianceMatcher, level: str, reference: str, seed: int | None
) -> pd.DataFrame:
    index = summary.index
    replicates = index.replicates
    guide_rows = find_example_rows(replicates.identity, replicates.identity.max() + 1)
    is_null = index.is_null[guide_rows]
    part_library = index.batches.get_block_values(index.batches.library)[index.part_block]
    pair, guide, library = encode_pairs(replicates.identity[index.part_replicate], part_library)
    level_masks = [index.part_class == replicates.class_names.index(name) for name in (reference, level)]
    paired_rows = np.intersect1d(*(pair[mask] for mask in level_masks))

    guides = replicates.table.iloc[guide_rows]
    tested = np.intersect1d(guide[paired_rows], np.flatnonzero(~guides["is_control"].to_numpy(bool)))
    gene = np.full(len(guides), -1)
    gene[tested], names = pd.factorize(guides["gene"].to_numpy(object)[tested], sort=True)
    table = pd.DataFrame({"gene": names, "level": level, "effect": np.nan, "p_value": np.nan})

    def average_level(parts: Parts, is_in_level: np.ndarray, axes: np.ndarray) -> Parts:
        means, cell_counts = parts.select_rows(is_in_level).average_by(pair[is_in_level], len(guide))
        return Parts(guide, library, cell_counts, means @ axes).select_rows(paired_rows)

    def subtract_levels(parts: Parts, axes: np.ndarray) -> Comparison:
        first, second = (average_level(parts, mask, axes) for mask in level_masks)
        effective_counts = 1 / (1 / first.cell_counts + 1 / second.cell_counts)
        differences = replace(first, cell_counts=effective_counts, means=second.means - first.means)
        differences = differences.center_on(differences.select_rows(is_null[differences.replicate]))
        level_parts = Parts(
            np.append(first.replicate, second.replicate + len(guide_rows)),
            np.append(2 * first.block, 2 * second.block + 1),
            np.append(first.cell_counts, second.cell_counts),
            np.vstack([first.means, second.means]),
        )
        covariance = axes.T @ summary.cell_covariance @ axes
        return _PairedComparison(differences, gene, is_null, covariance, is_stratified=False, level_parts=level_parts)

    if not len(tested) or not is_null[guide[paired_rows]].any():
        return table
    table["effect"] = estimate_effects(subtract_levels(summary.parts, summary.whitening_axes)).gene_effects
    if seed is not None:
        # Wells that differ in gain or focus distort an unchanged effect, and matching undoes that. A drug that adds
        # variance leaves the effect as it is, and matching distorts it. An interaction must show on both scales.
        scales = [summary.parts, matcher.matched_parts] if summary.has_cell_replication else [summary.parts]
        p_values = [subtract_levels(parts, summary.test_axes).compute_p_values(seed) for parts in scales]
        table["p_value"] = np.max(p_values, axis=0)
    return table
