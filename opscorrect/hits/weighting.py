"""Weights for the directions in which genes differ, each fitted without the genes that it is applied to."""

from dataclasses import dataclass, replace

import numpy as np

from opscorrect.hits.parts import Parts

FOLD_COUNT = 10
MAX_DIRECTION_COUNT = 64
WEIGHT_EXPONENT = 2
HALF_WEIGHT_RATIO = 1.5
"""A component has half the full weight if its variance is this multiple of the largest that noise would give."""
FLOOR_SCALE = 0.7
"""Sets the weight of all other directions, so that a gene with a phenotype of its own can be found."""


@dataclass(frozen=True)
class Weighting:
    """The inner product `floor * I + axes @ diag(weights) @ axes.T`, on whitened features."""

    axes: np.ndarray
    weights: np.ndarray
    floor_scale: float = FLOOR_SCALE

    @classmethod
    def fit(cls, parts: Parts, gene: np.ndarray) -> "Weighting":
        """Weight the principal components of gene means by how far they exceed noise. `gene` is indexed by replicate.

        The parts are centered on their own blocks, so the result does not depend on any control.
        """
        feature_count = parts.means.shape[1]
        if len(np.unique(gene[parts.replicate])) < 3:
            return cls(np.zeros((feature_count, 0)), np.zeros(0))
        merged = parts.center_on(parts).merge_blocks()
        _, row = np.unique(gene[merged.replicate], return_inverse=True)
        precisions = 1 / (1 / merged.cell_counts + 0.5 / np.median(merged.cell_counts))
        gene_means, gene_precisions = replace(merged, cell_counts=precisions).average_by(row, row.max() + 1)
        scores = gene_means * np.sqrt(gene_precisions)[:, None]

        is_wide = len(scores) < feature_count
        variances, axes = np.linalg.eigh(scores @ scores.T if is_wide else scores.T @ scores)
        variances = variances[variances > 1e-9 * variances[-1]]
        if not len(variances):
            return cls(np.zeros((feature_count, 0)), np.zeros(0))
        # The upper edge and, to within 3%, the median of the Marchenko-Pastur distribution.
        aspect_ratio = min(scores.shape) / max(scores.shape)
        noise_edge = np.median(variances) * (1 + np.sqrt(aspect_ratio)) ** 2 / (1 - aspect_ratio / 3)
        variances = variances[-MAX_DIRECTION_COUNT:]
        axes = axes[:, axes.shape[1] - len(variances) :]
        weights = 1 / (1 + (HALF_WEIGHT_RATIO * noise_edge / variances) ** WEIGHT_EXPONENT)
        return cls(scores.T @ axes / np.sqrt(variances) if is_wide else axes, weights)

    @property
    def floor(self) -> float:
        """The weight of a direction along which no other gene moves."""
        return self.floor_scale * float(np.sqrt((np.sum(self.weights**2) + 1) / len(self.axes)))

    @property
    def effective_dimension(self) -> float:
        """The number of equally weighted directions that would make squared lengths as variable."""
        weights = self.floor + np.pad(self.weights, (0, len(self.axes) - len(self.weights)))
        return float(weights.sum() ** 2 / np.sum(weights**2))

    def transform_rows(self, rows: np.ndarray, power: float = 0.5) -> np.ndarray:
        """Multiply `rows` by a power of the weight matrix. The result has the same axes for every `Weighting`."""
        gains = (self.floor + self.weights) ** power - self.floor**power
        axes = self.axes.astype(rows.dtype)
        return self.floor**power * rows + rows @ axes @ (axes * gains.astype(rows.dtype)).T

    def compute_total_variance(self, covariance: np.ndarray) -> float:
        """Compute the expected squared length, after `transform_rows`, of a vector with this covariance."""
        along_axes = np.sum(self.axes * (covariance @ self.axes), axis=0)
        return float(self.floor * np.trace(covariance) + self.weights @ along_axes)


def fit_fold_weightings(parts: Parts, gene: np.ndarray, folds: np.ndarray) -> list[Weighting]:
    """Fit a weighting for each fold from the replicates of the other folds. Those of `gene` -1 are not used."""
    masks = ((gene >= 0) & (folds != fold) for fold in range(FOLD_COUNT))
    return [Weighting.fit(parts.select_rows(mask[parts.replicate]), gene) for mask in masks]


def assign_folds(gene: np.ndarray, is_null: np.ndarray) -> np.ndarray:
    """Give each replicate its gene's fold. Null genes, and controls one by one, are spread evenly over the folds."""
    folds = np.zeros(len(gene), int)
    for is_member in ((gene >= 0) & is_null, (gene >= 0) & ~is_null):
        folds[is_member] = np.unique(gene[is_member], return_inverse=True)[1] % FOLD_COUNT
    folds[gene < 0] = np.arange(np.count_nonzero(gene < 0)) % FOLD_COUNT
    return folds
