"""Sufficient statistics for means and covariances, accumulated in one pass over the cells."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from opscorrect.stats.grouped import accumulate_by_group, to_tensor

IDENTIFYING_RIDGE = 1e-3
"""Settles the split of a common offset between centers and effects, which the data leave open."""
_BAND_WIDTH = 96
_MAX_BAND_COUNT = 8


def solve_two_way_fixed_effects(
    counts: sparse.csr_array,
    group_sums: np.ndarray,
    unit_sums: np.ndarray,
    ridge: float | np.ndarray = IDENTIFYING_RIDGE,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each value as its group's center plus its unit's effect, by least squares, and return both.

    `counts` is (group, unit), and the sums are of centered values. `ridge`, in cells, shrinks each unit's effect.
    The effects are eliminated, which leaves one equation for each group.
    """
    inverse_sizes = 1 / (counts.sum(0) + ridge)
    shares = sparse.csr_array(counts * inverse_sizes)
    laplacian = np.diag(counts.sum(1) + 1e-9) - (shares @ counts.T).toarray()
    centers = np.linalg.solve(laplacian, group_sums - shares @ unit_sums)
    effects = counts.T @ -centers
    effects += unit_sums
    effects *= inverse_sizes[:, None]
    return centers, effects


def count_pairs(
    group: np.ndarray, unit: np.ndarray, shape: tuple[int, int], weights: np.ndarray | None = None
) -> sparse.csr_array:
    """Count the rows, or sum their `weights`, of each group in each unit. Rows of unit -1 are left out."""
    is_used = unit >= 0
    values = np.ones(np.count_nonzero(is_used), np.float32) if weights is None else weights[is_used]
    return sparse.csr_array((values, (group[is_used], unit[is_used])), shape).astype(float)


def _accumulate_upper_products(totals: torch.Tensor, values: torch.Tensor) -> None:
    """Add `values.T @ values` to the upper triangle of `totals`. Most of the lower triangle is not computed."""
    band_width = max(_BAND_WIDTH, math.ceil(len(totals) / _MAX_BAND_COUNT))
    for start in range(0, len(totals), band_width):
        band = slice(start, start + band_width)
        totals[band, start:] += values[:, band].T @ values[:, start:]


@dataclass(frozen=True)
class Moments:
    """Sums over cells that each belong to a unit, such as a guide, and to a nuisance group, such as a tile.

    `by_unit`, `by_group` and `products` are sums of the values less `mean`.
    """

    counts: sparse.csr_array
    mean: np.ndarray
    by_unit: np.ndarray
    by_group: np.ndarray
    products: np.ndarray

    @classmethod
    def from_blocks(
        cls,
        blocks: Iterable[np.ndarray | torch.Tensor],
        unit: np.ndarray,
        group: np.ndarray,
        unit_count: int,
        *,
        dtype: torch.dtype = torch.float64,
        device: torch.device | None = None,
    ) -> "Moments":
        """Accumulate `blocks` of consecutive rows. A cell of unit -1 is left out.

        Each block is multiplied in `dtype` on `device`, by default its own, and the totals are float64.
        """
        counts = count_pairs(group, unit, (int(group.max()) + 1, unit_count))
        origin: torch.Tensor | None = None
        start = 0
        for block in blocks:
            rows = start + np.flatnonzero(unit[start : start + len(block)] >= 0)
            values = to_tensor(block, device).to(dtype)
            if len(rows) < len(block):
                values = values[to_tensor(rows - start, values.device)]
            start += len(block)
            if not len(rows):
                continue
            if origin is None:  # Products of values far from zero would lose their variance to rounding.
                origin = values.mean(0)
                totals = [origin.double().new_zeros(size, len(origin)) for size in (*counts.shape, len(origin))]
            values = values - origin
            _accumulate_upper_products(totals[2], values)
            values = values.double()
            accumulate_by_group(totals[0], values, group[rows])
            accumulate_by_group(totals[1], values, unit[rows])
        assert origin is not None
        by_group, by_unit, products = (total.cpu().numpy() for total in totals)
        products = np.triu(products) + np.triu(products, 1).T
        shift = by_unit.sum(0) / counts.sum()
        by_unit -= counts.sum(0)[:, None] * shift
        by_group -= counts.sum(1)[:, None] * shift
        products -= counts.sum() * np.outer(shift, shift)
        return cls(counts, origin.cpu().numpy() + shift, by_unit, by_group, products)

    def project(self, axes: np.ndarray) -> "Moments":
        """Return the moments of the values times `axes`."""
        mean, by_unit, by_group = (part @ axes for part in (self.mean, self.by_unit, self.by_group))
        return Moments(self.counts, mean, by_unit, by_group, axes.T @ self.products @ axes)

    def select_features(self, indices: np.ndarray) -> "Moments":
        """Return the moments of the columns `indices`."""
        mean, by_unit, by_group = (part[..., indices] for part in (self.mean, self.by_unit, self.by_group))
        return Moments(self.counts, mean, by_unit, by_group, self.products[np.ix_(indices, indices)])

    def merge_units(self, pool: np.ndarray) -> "Moments":
        """Return the moments in which the units that have the same code in `pool` are one."""
        if np.array_equal(pool, np.arange(len(pool))):
            return self
        members = sparse.csr_array((np.ones(len(pool)), (np.arange(len(pool)), pool)))
        return replace(self, counts=self.counts @ members, by_unit=members.T @ self.by_unit)

    def fit_group_centers(self) -> np.ndarray:
        """Estimate each group's center by comparing the groups among cells of one unit."""
        return solve_two_way_fixed_effects(self.counts, self.by_group, self.by_unit)[0]

    def subtract_group_centers(self, centers: np.ndarray) -> "Moments":
        """Return the moments of the values less their group's row of `centers`."""
        center_sums = self.counts.sum(1)[:, None] * centers
        cross_products = self.by_group.T @ centers
        by_unit = self.counts.T @ -centers
        by_unit += self.by_unit
        return replace(
            self,
            by_unit=by_unit,
            by_group=self.by_group - center_sums,
            products=self.products - cross_products - cross_products.T + center_sums.T @ centers,
        )

    def remove_group_effects(self) -> "Moments":
        """Return the moments of the values less their group's center."""
        return self.subtract_group_centers(self.fit_group_centers())

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of cells in each unit."""
        return self.counts.sum(0)

    @cached_property
    def means(self) -> np.ndarray:
        """The mean of each unit, less `mean`."""
        return self.by_unit / np.maximum(self.sizes, 1)[:, None]

    @cached_property
    def std(self) -> np.ndarray:
        """The standard deviation of each value, or infinity where it is constant."""
        std = np.sqrt(np.diag(self.products).clip(0) / self.sizes.sum())
        return np.where(std > 1e-6 * np.abs(self.mean) + 1e-12, std, np.inf)

    @cached_property
    def within(self) -> np.ndarray:
        """The covariance among a unit's cells. The total counts as one more cell, for units that have only one."""
        scatter = self.products - self.by_unit.T @ self.means + self.products / self.sizes.sum()
        return scatter / (self.sizes.sum() - np.count_nonzero(self.sizes) + 1)

    @cached_property
    def between(self) -> np.ndarray:
        """The covariance of the units' means, less what sampling alone would give."""
        return (self.by_unit.T @ self.means - (np.count_nonzero(self.sizes) - 1) * self.within) / self.sizes.sum()

    @cached_property
    def nuisance(self) -> np.ndarray:
        """The same for the groups, given their units, with negative eigenvalues set to zero."""
        sizes = self.counts.sum(1)
        residuals = (self.by_group - self.counts @ self.means) / np.sqrt(np.maximum(sizes, 1))[:, None]
        variances, axes = np.linalg.eigh(residuals.T @ residuals - (np.count_nonzero(sizes) - 1) * self.within)
        return (axes * variances.clip(0)) @ axes.T / sizes.sum()
