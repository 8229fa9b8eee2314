"""The comparison of one cell class, assembled from a summary of the cells."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from opscorrect.hits.calibration import CellSample, run_decoys
from opscorrect.hits.comparison import MIN_NULL_COUNT, Comparison
from opscorrect.hits.parts import Parts
from opscorrect.hits.replicates import WELLS
from opscorrect.hits.summary import MatrixSummary
from opscorrect.stats.grouped import normalize_rows, sum_by_group
from opscorrect.stats.moments import count_pairs

POSITION_EFFECT_LEVEL = 0.05
POSITION_SHUFFLE_COUNT = 199


@dataclass(frozen=True)
class ClassAnalysis:
    """The replicates of one class. Replicates keep their rows of the whole table, and genes are numbered from 0."""

    summary: MatrixSummary
    part_rows: np.ndarray
    gene_rows: np.ndarray
    """Each gene's row in the table of genes."""
    gene: np.ndarray
    """Each replicate's gene, or -1 for a control or another class."""

    @classmethod
    def from_summary(cls, summary: MatrixSummary, class_code: int) -> "ClassAnalysis":
        """Select the class that has `class_code`."""
        replicates = summary.index.replicates
        is_tested = (replicates.class_codes == class_code) & ~replicates.table["is_control"].to_numpy(bool)
        gene = np.full(len(is_tested), -1)
        gene_rows, gene[is_tested] = np.unique(replicates.gene_rows[is_tested], return_inverse=True)
        return cls(summary, np.flatnonzero(summary.index.part_class == class_code), gene_rows, gene)

    @property
    def has_null(self) -> bool:
        """Whether the class has both null replicates and genes."""
        index = self.summary.index
        return bool(len(self.gene_rows) and index.is_null[index.part_replicate[self.part_rows]].any())

    def project(self, axes: np.ndarray) -> Comparison:
        """Return the replicates in the features `axes`."""
        summary = self.summary
        parts = summary.parts.select_rows(self.part_rows)
        return Comparison(
            replace(parts, means=parts.means @ axes.astype(parts.means.dtype)),
            self.gene,
            summary.index.is_null,
            axes.T @ summary.cell_covariance @ axes,
            is_stratified=summary.index.replicates.kind == WELLS,
        )

    def merge_positions(self, comparison: Comparison, seed: int) -> Comparison:
        """Make the wells of one position on all plates one replicate, if position has an effect of its own."""
        identity = self.summary.index.replicates.identity
        if not comparison.is_stratified or not _has_position_effect(comparison, identity, seed):
            return comparison
        parts = comparison.parts
        first_wells = np.zeros(identity.max() + 1, int)
        first_wells[identity[parts.replicate]] = parts.replicate
        merged = replace(parts, replicate=first_wells[identity[parts.replicate]])
        return replace(comparison, parts=merged, is_stratified=False)

    def run_decoys(
        self, comparison: Comparison, genes: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[int, int, float]]:
        """Test a decoy for each of `genes`. `comparison` is in the summary's `test_axes`."""
        summary = self.summary
        index = summary.index
        part_index = np.full(len(index.part_block), -1)
        part_index[self.part_rows] = np.arange(len(self.part_rows))
        is_in_class = part_index[index.part[summary.sample_rows]] >= 0
        rows = summary.sample_rows[is_in_class]
        values = summary.center_cells(summary.sample_values[is_in_class], rows) @ summary.test_axes.astype(np.float32)
        sample = CellSample(part_index[index.part[rows]], index.batches.location[rows], values)

        templates, template_index = np.unique(genes, return_inverse=True)
        template_of_replicate = np.where(np.isin(self.gene, templates), np.searchsorted(templates, self.gene), -1)
        template_of_cell = np.append(template_of_replicate, -1).astype(np.int16)[index.replicates.index_by_cell]
        location = index.batches.location
        counts = count_pairs(location, template_of_cell, (location.max() + 1, len(templates)))
        return run_decoys(comparison, sample, sparse.csr_array(counts.T)[template_index].toarray(), genes, rng)


def _has_position_effect(comparison: Comparison, position: np.ndarray, seed: int) -> bool:
    """Test whether null wells at one position of several plates are alike, if perturbations repeat their positions."""

    def select_repeated(parts: Parts) -> Parts:
        codes = position[parts.replicate]
        return parts.select_rows(np.bincount(codes)[codes] > 1)

    tested = comparison.parts.select_rows(comparison.gene[comparison.parts.replicate] >= 0)
    null = select_repeated(comparison.null_parts)
    positions, codes = np.unique(position[null.replicate], return_inverse=True)
    if len(select_repeated(tested)) < len(tested) / 2 or len(positions) < MIN_NULL_COUNT:
        return False
    directions = normalize_rows(null.means)
    by_block = np.argsort(null.block, kind="stable")
    rng = np.random.default_rng(seed)

    def measure_agreement(rows: np.ndarray) -> float:
        return float(np.sum(sum_by_group(directions[rows], codes[by_block], len(positions)) ** 2))

    shuffled = [
        measure_agreement(np.lexsort((rng.random(len(null)), null.block))) for _ in range(POSITION_SHUFFLE_COUNT)
    ]
    extreme_count = np.sum(np.array(shuffled) >= measure_agreement(by_block))
    return bool((extreme_count + 1) / (POSITION_SHUFFLE_COUNT + 1) <= POSITION_EFFECT_LEVEL)
