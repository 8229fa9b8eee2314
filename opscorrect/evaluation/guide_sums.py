"""Guide profiles of subsets of the cells, summed in one pass over an embedding."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import torch

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import UndefinedScore
from opscorrect.stats.grouped import accumulate_by_group, sum_by_group
from opscorrect.stats.moments import count_pairs


class GuideSums:
    """The sum of each guide's cells in each subset, on `device`. `subset` gives each cell's, as a small code.

    If the run had several conditions, a profile is the mean deviation of its cells from the controls of their own
    condition. Otherwise a gene that loses cells in one condition would carry the effect of the other condition.
    """

    def __init__(self, annotation: Annotation, subset: np.ndarray, feature_count: int, device: torch.device) -> None:
        self._annotation = annotation
        unit = annotation.units.index_by_cell
        subset_count = int(subset.max(initial=0)) + 1
        pair_codes = np.where(unit < 0, 0, unit * subset_count + subset + 1)
        sizes = np.bincount(pair_codes, minlength=1)[1:]
        occurring_pairs = np.flatnonzero(sizes)
        self._sizes = sizes[occurring_pairs]
        self._unit, self._subset = np.divmod(occurring_pairs, subset_count)
        self._group_by_cell = np.r_[-1, np.cumsum(sizes > 0) - 1].astype(np.int32)[pair_codes]
        self._sums = torch.zeros(len(occurring_pairs), feature_count, dtype=torch.float64, device=device)

        # A missing condition has the code -1, and counts as one more condition.
        self._condition = annotation.design_condition.astype(np.int16) + 1
        condition_sizes = np.bincount(self._condition[unit >= 0])
        self._reference = self._find_reference_cells() if np.count_nonzero(condition_sizes) > 1 else None
        self._reference_sums = self._sums.new_zeros(len(condition_sizes), feature_count)

    def add_block(self, rows: slice | np.ndarray, block: np.ndarray) -> None:
        accumulate_by_group(self._sums, block, self._group_by_cell[rows])
        if self._reference is not None:
            accumulate_by_group(self._reference_sums, block, self._reference[rows])

    def compute_profiles(self, subsets: Collection[int]) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the labels, with `n_cells`, and the profile of each guide that has cells in `subsets`."""
        table = self._annotation.units.table
        is_selected = np.isin(self._subset, list(subsets))
        if not is_selected.any():
            raise UndefinedScore(
                f"None of the selected cells has a {self._annotation.terms.target} and an empty qc_reason. "
                "Pass --target to select another perturbation column."
            )
        sums = self._sums.cpu().numpy()
        if self._reference is not None:
            sums = sums - self._compute_reference_sums(self._reference)
        unit = np.where(is_selected, self._unit, -1)
        sizes = np.bincount(self._unit[is_selected], self._sizes[is_selected], len(table)).astype(int)
        means = sum_by_group(sums, unit, len(table))[sizes > 0] / sizes[sizes > 0, None]
        return table.assign(n_cells=sizes)[sizes > 0], means

    def _find_reference_cells(self) -> np.ndarray:
        """Give each control cell its condition, and others -1. In a condition without controls, all cells count."""
        units = self._annotation.units
        is_control = np.append(units.table["is_control"].to_numpy(bool), False)[units.index_by_cell]
        has_controls = np.bincount(self._condition, is_control) > 0
        is_reference = np.where(has_controls[self._condition], is_control, units.index_by_cell >= 0)
        return np.where(is_reference, self._condition, -1)

    def _compute_reference_sums(self, reference: np.ndarray) -> np.ndarray:
        """Sum, over the cells of each group, the mean of the reference cells of their condition."""
        condition_count = len(self._reference_sums)
        reference_sizes = np.bincount(reference[reference >= 0], minlength=condition_count)
        centers = self._reference_sums.cpu().numpy() / np.maximum(reference_sizes, 1)[:, None]
        return count_pairs(self._condition, self._group_by_cell, (condition_count, len(self._sizes))).T @ centers
