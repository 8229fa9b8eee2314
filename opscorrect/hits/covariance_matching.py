"""Guides' shifts on a scale on which cells have the same covariance in every class and sub-library."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opscorrect.cells.identity import group_row_indices
from opscorrect.hits.parts import Parts
from opscorrect.hits.replicates import encode_pairs
from opscorrect.hits.summary import MatrixSummary
from opscorrect.io.h5ad_reader import iter_blocks

MAX_AXIS_COUNT = 256
MAX_CELL_COUNT = 100_000
"""The number of cells from which one covariance is estimated."""
RIDGE = 0.1
PRIOR_CELLS_PER_AXIS = 2
"""The weight of the pooled covariance in each group's, so that a group of few cells is changed little."""


@dataclass(frozen=True)
class CovarianceMatcher:
    """Estimates how each class of each sub-library distorts the features, from the variation among its cells."""

    summary: MatrixSummary
    matrix: Any
    """The cells that `summary` describes."""

    @cached_property
    def matched_parts(self) -> Parts:
        """The summary's parts, each after the symmetric map that gives its group's cells the pooled covariance."""
        summary = self.summary
        index = summary.index
        test_axes = summary.test_axes
        variances, components = np.linalg.eigh(test_axes.T @ summary.cell_covariance @ test_axes)
        scales = np.sqrt(variances[-MAX_AXIS_COUNT:] + RIDGE)
        axes = test_axes @ components[:, -MAX_AXIS_COUNT:] / scales
        inverse_axes = (components[:, -MAX_AXIS_COUNT:] * scales).T @ np.linalg.pinv(test_axes)
        pooled_covariance = np.diag(1 - RIDGE / scales**2)
        prior_count = PRIOR_CELLS_PER_AXIS * len(scales)

        part_library = index.batches.get_block_values(index.batches.library)[index.part_block]
        group = encode_pairs(index.part_class, part_library)[0]
        scatters, cell_counts = self._accumulate_scatters(group, axes)
        means = summary.parts.means.copy()
        for code, rows in group_row_indices(group).items():
            excess = (scatters[code] - cell_counts[code] * pooled_covariance) / (cell_counts[code] + prior_count)
            excess_variances, directions = np.linalg.eigh(excess)
            corrections = directions * ((1 + excess_variances) ** -0.5 - 1)
            means[rows] += means[rows] @ (axes @ corrections) @ (directions.T @ inverse_axes)
        return replace(summary.parts, means=means)

    def _accumulate_scatters(self, group: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum the outer products of cells' residuals along `axes` for each `group` of parts, and count the cells."""
        summary = self.summary
        parts = summary.parts
        part_of_cell = summary.index.part
        group_of_cell = np.append(np.where(parts.cell_counts > 1, group, -1), -1).astype(np.int32)[part_of_cell]
        samples = [rows[:: math.ceil(len(rows) / MAX_CELL_COUNT)] for rows in group_row_indices(group_of_cell).values()]
        sample_rows = np.sort(np.concatenate(samples))
        scatters = np.zeros((group.max() + 1, axes.shape[1], axes.shape[1]))
        start = 0
        for block in iter_blocks(self.matrix, sample_rows):
            rows = sample_rows[start : start + len(block)]
            start += len(block)
            part = part_of_cell[rows]
            residuals = (summary.center_cells(block, rows) - parts.means[part]) @ axes.astype(np.float32)
            residuals /= np.sqrt(1 - 1 / parts.cell_counts[part, None])
            for code, members in group_row_indices(group[part]).items():
                selected = residuals[members]
                scatters[code] += selected.T @ selected
        return scatters, np.bincount(group_of_cell[sample_rows], minlength=len(scatters))
