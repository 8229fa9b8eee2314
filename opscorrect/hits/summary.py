"""One pass over a matrix of cells, reduced to what the comparisons need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from opscorrect.cells.confounding import MAX_ENVIRONMENT_COUNT
from opscorrect.correction.pooling import shrink_batch_centers
from opscorrect.errors import InputError
from opscorrect.hits.batches import Batches
from opscorrect.hits.parts import Parts
from opscorrect.hits.replicates import WELLS, Replicates, encode_pairs
from opscorrect.stats.grouped import rank_within_groups
from opscorrect.stats.linalg import compute_standard_basis
from opscorrect.stats.moments import Moments

MAX_GROUP_COUNT = 2 * MAX_ENVIRONMENT_COUNT
MAX_SAMPLE_VALUE_COUNT = 30_000_000
MAX_SAMPLE_CELL_COUNT = 100_000
MAX_FLOAT64_FEATURE_COUNT = 128
EFFECT_RIDGE = 0.03
TEST_RIDGE = 0.5
"""Features are nearly collinear, and whitening them fully would give their noise as much weight as their signal."""
MIN_WELL_RIDGE = 0.3


@dataclass(frozen=True)
class CellIndex:
    """Each cell's part (a replicate in a block) and group (an environment in a class), or -1 if it is not used."""

    replicates: Replicates
    batches: Batches
    is_null: np.ndarray
    """Whether each replicate belongs to the null."""
    part: np.ndarray
    part_replicate: np.ndarray
    part_block: np.ndarray
    group: np.ndarray
    group_env: np.ndarray
    group_class: np.ndarray

    @classmethod
    def from_replicates(cls, replicates: Replicates, batches: Batches, is_null: np.ndarray) -> "CellIndex":
        """Encode the parts and the groups."""
        parts = encode_pairs(replicates.index_by_cell, batches.block.astype(np.int32)[batches.env])
        groups = encode_pairs(
            batches.env, np.append(replicates.class_codes, -1).astype(np.int8)[replicates.index_by_cell]
        )
        if len(groups[1]) > MAX_GROUP_COUNT:
            raise InputError(
                f"There are {len(groups[1]):,} combinations of environment and class, and the limit is "
                f"{MAX_GROUP_COUNT:,}. Use a coarser --env or --by."
            )
        return cls(replicates, batches, is_null, *parts, *groups)

    @cached_property
    def part_class(self) -> np.ndarray:
        """The class of each part."""
        return self.replicates.class_codes[self.part_replicate]

    @cached_property
    def part_condition(self) -> np.ndarray:
        """The condition of each part."""
        return self.batches.get_block_values(self.batches.condition)[self.part_block]

    def sample_null_cells(self, max_count: int, seed: int) -> np.ndarray:
        """Return the sorted rows of at most about `max_count` null cells. Large replicates are thinned first."""
        rows = np.flatnonzero(np.append(self.is_null, False)[self.replicates.index_by_cell])
        if len(rows) <= max_count:
            return rows
        ranks = rank_within_groups(self.replicates.index_by_cell[rows], np.random.default_rng(seed).random(len(rows)))
        return rows[ranks <= np.partition(ranks, max_count)[max_count]]


@dataclass(frozen=True)
class _AdjustedStatistics:
    """What is kept of the moments without the effects of the environments."""

    shifts: np.ndarray
    null_centers: np.ndarray
    """(class, block, feature): the null's mean in the block or, where it has no cells, under its condition."""
    covariance: np.ndarray
    std: np.ndarray
    basis: np.ndarray


class MatrixSummary:
    """The moments of one matrix for each part, and some of its null cells."""

    def __init__(
        self,
        blocks: Iterable[np.ndarray],
        feature_count: int,
        index: CellIndex,
        seed: int | None,
        device: torch.device | None = None,
    ) -> None:
        """Read `blocks` of consecutive rows. No cells are kept if `seed` is None."""
        self.index = index
        max_count = min(MAX_SAMPLE_CELL_COUNT, MAX_SAMPLE_VALUE_COUNT // feature_count)
        self.sample_rows = np.zeros(0, int) if seed is None else index.sample_null_cells(max_count, seed)
        self.sample_values = np.empty((len(self.sample_rows), feature_count), np.float32)
        dtype = torch.float64 if feature_count <= MAX_FLOAT64_FEATURE_COUNT else torch.float32
        part_count = len(index.part_block)
        self.moments = Moments.from_blocks(
            self._keep_sample(blocks), index.part, index.group, part_count, dtype=dtype, device=device
        )

    def _keep_sample(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        start = 0
        for block in blocks:
            selected = slice(*np.searchsorted(self.sample_rows, [start, start + len(block)]))
            self.sample_values[selected] = block[self.sample_rows[selected] - start]
            start += len(block)
            yield block

    @cached_property
    def _pool(self) -> np.ndarray:
        """Environments are compared among cells of one guide or, where a well is a replicate, of one perturbation."""
        index = self.index
        units = (
            index.replicates.gene_rows[index.part_replicate] if index.replicates.kind == WELLS else index.part_replicate
        )
        return encode_pairs(units, index.part_condition)[0]

    @cached_property
    def _group_centers(self) -> np.ndarray:
        return self.moments.merge_units(self._pool).fit_group_centers()

    @cached_property
    def _adjusted(self) -> _AdjustedStatistics:
        index = self.index
        moments = self.moments.subtract_group_centers(self._group_centers)
        covariance = moments.within if self.has_cell_replication else moments.products / moments.sizes.sum()
        block_condition = index.batches.get_block_values(index.batches.condition)
        by_condition = self._average_condition_null(moments.means)[:, block_condition]
        by_block = self._average_null(moments.means, index.part_block, len(block_condition))
        is_null = index.is_null[index.part_replicate]
        has_null = np.zeros(by_block.shape[:2], bool)
        has_null[index.part_class[is_null], index.part_block[is_null]] = True
        null_centers = np.where(has_null[..., None], by_block, by_condition)
        std = moments.std
        basis = compute_standard_basis(moments)
        means = moments.means
        del moments  # Its sums are as large as the means, and this is the peak of memory.
        shifts = means.astype(np.float32)
        del means
        shifts -= null_centers.astype(np.float32)[index.part_class, index.part_block]
        return _AdjustedStatistics(shifts, null_centers, covariance, std, basis)

    def _average_condition_null(self, means: np.ndarray) -> np.ndarray:
        return self._average_null(means, self.index.part_condition, self.index.batches.condition.max() + 1)

    def _average_null(self, means: np.ndarray, level: np.ndarray, level_count: int) -> np.ndarray:
        """Return (class, level, feature): the mean of the null's cells, or of all cells where there is no null."""
        index = self.index
        shape = index.part_class.max() + 1, level_count
        codes = index.part_class * shape[1] + level
        is_null = index.is_null[index.part_replicate]
        is_reference = is_null | ~np.isin(codes, codes[is_null])
        reference = Parts(index.part_replicate, codes, self.moments.sizes, means).select_rows(is_reference)
        return reference.average_by(reference.block, shape[0] * shape[1])[0].reshape(*shape, -1)

    @cached_property
    def parts(self) -> Parts:
        """Each part's shift from the null of its class and block."""
        index = self.index
        return Parts(index.part_replicate, index.part_block, self.moments.sizes, self._adjusted.shifts)

    def center_cells(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Subtract from the `values` of the cells `rows` all that was subtracted to give `parts`."""
        return values - self._group_offsets[self.index.group[rows]]

    @cached_property
    def _group_offsets(self) -> np.ndarray:
        index = self.index
        null_centers = self._adjusted.null_centers[index.group_class, index.batches.block[index.group_env]]
        return (self.moments.mean + self._group_centers + null_centers).astype(np.float32)

    def compute_condition_offsets(self, *, removes_batch_effects: bool) -> np.ndarray:
        """Compute, for each group, what to subtract so that the null of its class and condition has a mean of zero.

        Unlike the offsets of `parts`, these do not carry the sampling error of the controls of each sub-library.
        """
        index = self.index
        moments = self.moments
        centers = np.zeros_like(moments.by_group)
        if removes_batch_effects:
            std = self._adjusted.std
            correlation = self.cell_covariance / std / std[:, None]
            dimension = max(1.0, np.trace(correlation) ** 2 / (np.sum(correlation**2) or 1))
            pooled = moments.merge_units(self._pool)
            sums = pooled.by_group / std, pooled.by_unit / std
            centers = shrink_batch_centers(pooled.counts, *sums, self._group_centers / std, dimension)
            centers *= np.where(np.isfinite(std), std, 0)
        null_centers = self._average_condition_null(moments.subtract_group_centers(centers).means)
        return moments.mean + centers + null_centers[index.group_class, index.batches.condition[index.group_env]]

    def subtract_offsets(self, offsets: np.ndarray) -> Parts:
        """Return each part's mean less the `offsets` of its cells' groups, with its condition as its block."""
        means = self.moments.subtract_group_centers(offsets - self.moments.mean).means
        return Parts(self.index.part_replicate, self.index.part_condition, self.moments.sizes, means)

    @cached_property
    def has_cell_replication(self) -> bool:
        """Whether replicates have several rows. A table of well profiles has one row for each."""
        return bool(self.moments.sizes.sum() >= 2 * len(self.moments.sizes))

    @cached_property
    def cell_covariance(self) -> np.ndarray:
        """The covariance among the cells of a replicate or, without replication, among all rows."""
        return self._adjusted.covariance

    @cached_property
    def whitening_axes(self) -> np.ndarray:
        """(feature, axis) along which cells have about unit covariance. No gene label enters it."""
        return self._compute_whitening_axes(EFFECT_RIDGE)

    @cached_property
    def _principal_components(self) -> tuple[np.ndarray, np.ndarray]:
        basis = self._adjusted.basis
        variances, axes = np.linalg.eigh(basis.T @ self.cell_covariance @ basis)
        return variances, basis @ axes

    def _compute_whitening_axes(self, ridge: float) -> np.ndarray:
        variances, axes = self._principal_components
        return _scale_axes(variances, axes, ridge + len(variances) / self.moments.sizes.sum())

    @cached_property
    def test_axes(self) -> np.ndarray:
        """The axes of the test. Wells differ in other directions than cells do, so their means are whitened again."""
        axes = self._compute_whitening_axes(TEST_RIDGE)
        if self.index.replicates.kind != WELLS or not self.has_cell_replication:
            return axes
        wells = replace(self.parts, means=self.parts.means @ axes)
        wells = wells.center_on(wells)
        scaled = wells.means * np.sqrt(np.minimum(1, wells.cell_counts / np.median(wells.cell_counts)))[:, None]
        ridge = MIN_WELL_RIDGE + scaled.shape[1] / len(scaled)
        return axes @ _scale_axes(*np.linalg.eigh(scaled.T @ scaled / len(scaled)), ridge)


def _scale_axes(variances: np.ndarray, axes: np.ndarray, ridge: float) -> np.ndarray:
    """Scale principal `axes` to unit variance, after shrinking `variances` toward their mean by the ratio `ridge`."""
    variances = variances.clip(0)
    return axes / np.sqrt((variances + ridge * (variances.mean() or 1)) / (1 + ridge))
