"""The test of each gene against the null replicates that went through the same batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from opscorrect.cells.identity import group_row_indices
from opscorrect.hits.parts import NoiseModel, Parts
from opscorrect.hits.permutation import Pool
from opscorrect.hits.weighting import Weighting, assign_folds, fit_fold_weightings

MIN_NULL_COUNT = 5
MIN_BLOCK_ABUNDANCE = 0.05
"""A gene's cells in a block are miscalled barcodes if the gene is this much rarer there than where it is commonest."""
DRAW_COUNTS = (1000, 20_000, 200_000)
SUFFICIENT_EXTREME_COUNT = 50
"""The number of random sets as extreme as a gene, after which more draws would not change its call."""
MAX_REFINED_GENE_COUNT = 500
MIN_TEST_COUNT_TO_REFINE = 200
"""The last of `DRAW_COUNTS` is used only where few genes are significant among many, so that q-values need it."""


@dataclass(frozen=True)
class Comparison:
    """The replicates of one cell class, in whitened features."""

    parts: Parts
    gene: np.ndarray
    """Each replicate's gene, numbered from 0, or -1 for a control."""
    is_null: np.ndarray
    cell_covariance: np.ndarray
    is_stratified: bool
    """Whether each replicate lies in one block, and is exchanged only within it. This holds for wells."""

    @property
    def gene_count(self) -> int:
        """The number of genes, controls excluded."""
        return int(self.gene.max(initial=-1)) + 1

    @cached_property
    def null_parts(self) -> Parts:
        """The parts of the null replicates."""
        return self.parts.select_rows(self.is_null[self.parts.replicate])

    @cached_property
    def folds(self) -> np.ndarray:
        """The fold of each replicate."""
        return assign_folds(self.gene, self.is_null)

    @cached_property
    def weightings(self) -> list[Weighting]:
        """For each fold, the weighting that the genes of the other folds give."""
        return fit_fold_weightings(self.parts, np.where(self.is_null, -1, self.gene), self.folds)

    def compute_p_values(self, seed: int, device: torch.device | None = None) -> np.ndarray:
        """Compute each gene's p-value, or NaN where its batches hold fewer than `MIN_NULL_COUNT` null replicates."""
        rng = np.random.default_rng(seed)
        p_values = np.full(self.gene_count, np.nan)
        is_pending = np.ones(self.gene_count, bool)
        for draw_count in DRAW_COUNTS:
            needs_refinement = (
                self.gene_count >= MIN_TEST_COUNT_TO_REFINE and is_pending.sum() <= MAX_REFINED_GENE_COUNT
            )
            if draw_count == DRAW_COUNTS[-1] and not needs_refinement:
                break
            for fold, tested, null in self._iter_folds(np.append(is_pending, False)[self.gene]):
                results = self.compare_parts(tested, self.gene, null, fold, draw_count, rng, device)
                p_values[list(results)] = list(results.values())
            is_pending = p_values < SUFFICIENT_EXTREME_COUNT / draw_count
        return p_values

    def compute_replicate_p_values(self) -> np.ndarray:
        """Compute a p-value for each replicate by itself. A null replicate is compared with those of other folds."""
        replicates = np.arange(len(self.gene))
        p_values = np.full(len(replicates), np.nan)
        for fold, tested, null in self._iter_folds(np.ones(len(replicates), bool)):
            results = self.compare_parts(tested, replicates, null, fold, 0, np.random.default_rng(0))
            p_values[list(results)] = list(results.values())
        return p_values

    def compare_parts(
        self,
        tested: Parts,
        gene: np.ndarray,
        null: Parts,
        fold: int,
        draw_count: int,
        rng: np.random.Generator,
        device: torch.device | None = None,
    ) -> dict[int, float]:
        """Map each gene of `tested` that can be compared with `null` to its p-value. `gene` is indexed by replicate."""
        tested = tested.select_rows(np.isin(tested.block, null.block))
        if not len(tested):
            return {}
        weighting = self.weightings[fold]
        tested, null = (
            replace(parts, means=weighting.transform_rows(parts.center_on(null).means)) for parts in (tested, null)
        )
        cell_variance = weighting.compute_total_variance(self.cell_covariance)
        noise = NoiseModel.fit(null, cell_variance)
        p_values: dict[int, float] = {}
        for genes, pool in self.iter_pools(tested, gene, null, noise, fold):
            if len(pool.null_means) >= MIN_NULL_COUNT:
                pool_p_values = pool.compute_p_values(noise, weighting.effective_dimension, draw_count, rng, device)
                p_values.update(zip(genes.tolist(), pool_p_values.tolist(), strict=True))
        return p_values

    def iter_pools(
        self, tested: Parts, gene: np.ndarray, null: Parts, noise: NoiseModel, fold: int
    ) -> Iterator[tuple[np.ndarray, Pool]]:
        """Yield the genes of `tested`, which are of one `fold`, in groups that share a null."""
        return _pool_wells(tested, gene, null) if self.is_stratified else _pool_guides(tested, gene, null, noise)

    def _iter_folds(self, is_requested: np.ndarray) -> Iterator[tuple[int, Parts, Parts]]:
        """Yield a fold, the parts of its requested replicates and their null, in which no tested replicate may be."""
        for fold in np.unique(self.folds[is_requested]):
            is_tested = is_requested & (self.folds == fold)
            yield fold, self.parts.select_rows((is_tested & ~self.is_null)[self.parts.replicate]), self.null_parts
            if (is_tested & self.is_null).any():
                other_null = self.null_parts.select_rows(self.folds[self.null_parts.replicate] != fold)
                yield fold, self.parts.select_rows((is_tested & self.is_null)[self.parts.replicate]), other_null


def _pool_wells(tested: Parts, gene: np.ndarray, null: Parts) -> Iterator[tuple[np.ndarray, Pool]]:
    """Group the genes whose wells lie in the same blocks, with the null wells of those blocks."""
    tested = tested.select_rows(np.argsort(tested.block, kind="stable"))
    rows_by_layout: dict[tuple[int, ...], list[np.ndarray]] = {}
    for rows in group_row_indices(gene[tested.replicate]).values():
        rows_by_layout.setdefault(tuple(tested.block[rows]), []).append(rows)
    for layout, gene_rows in rows_by_layout.items():
        wells = tested.select_rows(np.array(gene_rows))
        matched = null.select_rows(np.isin(null.block, layout))
        no_variance = np.zeros(len(wells))
        yield (
            gene[wells.replicate[:, 0]],
            Pool(
                wells.means,
                wells.cell_counts,
                wells.block[0],
                no_variance,
                matched.means,
                matched.cell_counts,
                matched.block,
            ),
        )


def _pool_guides(tested: Parts, gene: np.ndarray, null: Parts, noise: NoiseModel) -> Iterator[tuple[np.ndarray, Pool]]:
    """Group the genes that have as many guides in the same blocks, with the null's cells in those blocks."""
    null_sizes = np.bincount(null.block, null.cell_counts)
    inverse_null_sizes = 1 / np.where(null_sizes > 0, null_sizes, np.inf)
    genes, gene_index = np.unique(gene[tested.replicate], return_inverse=True)
    block_sizes = np.zeros((len(genes), len(null_sizes)))
    np.add.at(block_sizes, (gene_index, tested.block), tested.cell_counts)
    abundance = block_sizes * inverse_null_sizes
    strata, stratum_of_gene = np.unique(
        abundance >= MIN_BLOCK_ABUNDANCE * abundance.max(1, keepdims=True), axis=0, return_inverse=True
    )
    for stratum, has_block in enumerate(strata):
        matched = null.select_rows(has_block[null.block]).merge_blocks()
        guides = tested.select_rows((stratum_of_gene[gene_index] == stratum) & has_block[tested.block]).merge_blocks()
        guides = guides.select_rows(np.argsort(gene[guides.replicate], kind="stable"))
        members, starts, guide_counts = np.unique(gene[guides.replicate], return_index=True, return_counts=True)
        shares = block_sizes[np.searchsorted(genes, members)][:, has_block]
        mismatch = shares / shares.sum(1, keepdims=True) - null_sizes[has_block] / null_sizes[has_block].sum()
        center_variances = noise.cell_variance * mismatch**2 @ inverse_null_sizes[has_block]
        for size in np.unique(guide_counts):
            has_size = guide_counts == size
            chosen = guides.select_rows(starts[has_size, None] + np.arange(size))
            yield (
                members[has_size],
                Pool(
                    chosen.means,
                    chosen.cell_counts,
                    np.zeros(size, int),
                    center_variances[has_size],
                    matched.means,
                    matched.cell_counts,
                    np.zeros(len(matched), int),
                ),
            )
