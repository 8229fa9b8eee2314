"""Effect sizes of genes and guides, and the guides that disagree with the rest of their gene."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.stats import chi2

from opscorrect.hits.comparison import Comparison
from opscorrect.hits.parts import NoiseModel, Parts
from opscorrect.stats.grouped import sum_by_group

OUTLIER_LEVEL = 1e-4
MIN_OUTLIER_GUIDE_COUNT = 3
MIN_RELATIVE_DISAGREEMENT = 0.6
"""An outlier is further from its gene's other guides than this share of its own effect, and of theirs."""


@dataclass(frozen=True)
class EffectSizes:
    """Distances in cell-to-cell standard deviations. The square of each is unbiased, until it is clipped at zero."""

    gene_effects: np.ndarray
    is_one_guide: np.ndarray
    """Whether each gene's shift would be under half as large without its strongest guide."""
    replicates: np.ndarray
    """The replicates that the remaining attributes describe."""
    guide_effects: np.ndarray
    disagreements: np.ndarray
    is_outlier: np.ndarray


def estimate_effects(comparison: Comparison, *, finds_outliers: bool = False) -> EffectSizes:
    """Estimate each gene's effect from products of different guides, in which noise and guide effects cancel."""
    parts = comparison.parts
    null = comparison.null_parts
    guides = parts.merge_blocks()
    gene = comparison.gene[guides.replicate]
    noise = NoiseModel.fit(null, float(np.trace(comparison.cell_covariance)))
    variances = noise.predict_variances(guides.cell_counts)

    def sum_by_gene(values: np.ndarray) -> np.ndarray:
        return np.bincount(gene[gene >= 0], values[gene >= 0], comparison.gene_count)

    # The error of the null's mean in each block, and the share of each guide that it enters.
    block_count = parts.block.max() + 1
    null_sizes = np.bincount(null.block, null.cell_counts, block_count)
    null_sizes[null_sizes == 0] = null_sizes.sum()
    block_errors = noise.cell_variance / null_sizes
    common_error = noise.replicate_variance / len(np.unique(null.replicate))
    if comparison.is_stratified:
        block_errors += (
            noise.replicate_variance * np.bincount(null.block, null.cell_counts**2, block_count) / null_sizes**2
        )
        common_error = 0
    rows = np.searchsorted(guides.replicate, parts.replicate)
    shares = sparse.csr_array(
        (parts.cell_counts / guides.cell_counts[rows], (rows, parts.block)), (len(guides), block_count)
    )
    center_errors = shares**2 @ block_errors + common_error

    squared_lengths = np.sum(guides.means**2, axis=1)
    guide_effects = squared_lengths - variances - center_errors
    guide_counts = sum_by_gene(np.ones(len(gene)))
    gene_sums = sum_by_group(guides.means, gene, comparison.gene_count)
    squared_sums = np.sum(gene_sums**2, axis=1)
    members = sparse.csr_array(((gene >= 0) * 1.0, (gene.clip(0), np.arange(len(gene)))), (len(gene_sums), len(gene)))
    sum_errors = (members @ shares) ** 2 @ block_errors + common_error * guide_counts**2
    cross_products = squared_sums - sum_errors - sum_by_gene(squared_lengths - center_errors)
    pair_counts = np.maximum(guide_counts * (guide_counts - 1), 1)
    gene_effects = np.where(guide_counts > 1, cross_products / pair_counts, sum_by_gene(guide_effects))
    gene_effects[guide_counts == 0] = np.nan

    largest = np.zeros(comparison.gene_count)
    np.maximum.at(
        largest,
        gene[gene >= 0],
        np.einsum("ij,ij->i", guides.means, gene_sums.astype(guides.means.dtype)[gene])[gene >= 0],
    )
    is_one_guide = (squared_sums - largest) * guide_counts <= squared_sums * (0.5 * (guide_counts - 1) + 1e-9)

    disagreements = np.full(len(gene), np.nan)
    is_outlier = np.zeros(len(gene), bool)
    if finds_outliers:
        disagreements, is_outlier = _find_outliers(comparison, guides, noise, guide_effects)
    gene_effects, guide_effects, disagreements = (
        np.sqrt(x.clip(0)) for x in (gene_effects, guide_effects, disagreements)
    )
    return EffectSizes(gene_effects, is_one_guide, guides.replicate, guide_effects, disagreements, is_outlier)


def _find_outliers(
    comparison: Comparison, guides: Parts, noise: NoiseModel, guide_effects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each guide's squared distance from its gene's other guides, and whether it is an outlier."""
    gene = comparison.gene[guides.replicate]
    null = comparison.null_parts
    variances = noise.predict_variances(guides.cell_counts)
    guide_counts = np.bincount(gene + 1, minlength=comparison.gene_count + 1)[1:]
    gene_sums = sum_by_group(guides.means, gene, comparison.gene_count).astype(guides.means.dtype)
    other_counts = np.where((gene >= 0) & (guide_counts[gene] > 1), guide_counts[gene] - 1, np.nan)
    other_means = (gene_sums[gene] - guides.means) / other_counts[:, None].astype(guides.means.dtype)
    differences = guides.means - other_means

    def predict_difference_variances(model: NoiseModel) -> np.ndarray:
        guide_variances = model.predict_variances(guides.cell_counts)
        return (
            guide_variances
            + (sum_by_group(guide_variances, gene, comparison.gene_count)[gene] - guide_variances) / other_counts**2
        )

    difference_variances = predict_difference_variances(noise)
    disagreements = np.sum(differences**2, axis=1) - difference_variances
    other_effects = np.sum(other_means**2, axis=1) - (difference_variances - variances)
    is_outlier = disagreements > MIN_RELATIVE_DISAGREEMENT**2 * np.maximum(guide_effects, other_effects)
    is_outlier &= other_counts >= MIN_OUTLIER_GUIDE_COUNT - 1
    scores = np.zeros(len(gene))
    for fold, weighting in enumerate(comparison.weightings):
        rows = np.flatnonzero(is_outlier & (comparison.folds[guides.replicate] == fold))
        weighted_null = replace(null, means=weighting.transform_rows(null.means))
        model = NoiseModel.fit(weighted_null, weighting.compute_total_variance(comparison.cell_covariance))
        scores[rows] = np.sum(weighting.transform_rows(differences[rows]) ** 2, axis=1)
        scores[rows] /= predict_difference_variances(model)[rows]
        dimension = weighting.effective_dimension
        is_outlier[rows] = scores[rows] > max(2, chi2.isf(OUTLIER_LEVEL, dimension) / dimension)
    # One deviant guide also moves the mean that the others are compared with, so only the furthest is flagged.
    furthest = np.zeros(comparison.gene_count)
    np.maximum.at(furthest, gene[is_outlier], scores[is_outlier])
    is_outlier &= scores >= furthest[gene]
    return disagreements, is_outlier
