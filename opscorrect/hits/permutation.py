"""Whether a gene's replicates agree with each other more than random sets of null replicates do.

If a gene has no effect, its replicates are exchangeable with the null's, guide-specific effects included, once each
is scaled by its expected error. Replicates are exchanged only within a stratum.
"""

import math
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import torch
from torch.nn import functional as F

from opscorrect.hits.parts import NoiseModel
from opscorrect.stats.grouped import to_tensor

MAX_ENUMERATED_SET_COUNT = 5000
MAX_CHUNK_VALUE_COUNT = 1_000_000
LENGTH_CAP_STANDARD_DEVIATIONS = 6
NOISE_MARGIN_STANDARD_ERRORS = 2
PRIOR_DEGREES_OF_FREEDOM = 30
"""The weight of the null's scale, against a set's own, in the denominator of the statistic."""


@dataclass(frozen=True)
class Pool:
    """Genes with equally many replicates in each stratum, and the null replicates that they are compared with."""

    gene_means: np.ndarray
    """(gene, replicate, feature)."""
    gene_cell_counts: np.ndarray
    gene_strata: np.ndarray
    """The stratum of each gene's first replicate, of its second, and so on."""
    center_variances: np.ndarray
    """For each gene, the error of the null's mean that arises because the gene's cells are in other batches."""
    null_means: np.ndarray
    null_cell_counts: np.ndarray
    null_strata: np.ndarray
    extra_residuals: np.ndarray | None = None
    """(row, feature): further standardized residuals for the null of a pool with one stratum. They give no center."""

    def compute_residuals(self, noise: NoiseModel) -> tuple[np.ndarray, np.ndarray]:
        """Compute standardized residuals of the genes and the null, with the covariance of an exchangeable sample."""
        genes = np.empty_like(self.gene_means)
        null = np.empty_like(self.null_means)
        extra = null[:0] if self.extra_residuals is None else self.extra_residuals
        for stratum in np.unique(self.gene_strata):
            columns = self.gene_strata == stratum
            rows = self.null_strata == stratum
            null_precisions = 1 / noise.predict_variances(self.null_cell_counts[rows])
            center = np.average(self.null_means[rows], 0, null_precisions)
            residuals = (self.null_means[rows] - center) * np.sqrt(null_precisions)[:, None]
            # A Householder reflection makes the residuals sum to zero and keeps their total variance.
            normal = np.sqrt(null_precisions / null_precisions.sum()) + len(residuals) ** -0.5
            null[rows] = residuals - np.outer(normal, normal @ residuals) * (2 / (normal @ normal))

            # A gene's replicates share the error of the center, so their mean is rescaled to its expected variance.
            scales = noise.predict_variances(self.gene_cell_counts[:, columns]) ** -0.5
            shifts = (self.gene_means[:, columns] - center) * scales[..., None]
            size = shifts.shape[1]
            sum_variances = size + scales.sum(1) ** 2 * (1 / null_precisions.sum() + self.center_variances)
            gains = np.sqrt((size + size**2 / (len(residuals) + len(extra))) / sum_variances)
            genes[:, columns] = shifts + (gains - 1)[:, None, None] * shifts.mean(1, keepdims=True)
        return genes, np.vstack([null, extra], dtype=null.dtype)

    def compute_p_values(
        self,
        noise: NoiseModel,
        dimension: float,
        draw_count: int,
        rng: np.random.Generator,
        device: torch.device | None,
    ) -> np.ndarray:
        """Compute each gene's p-value from `draw_count` random sets. `dimension` is the effective feature count."""
        if len(self.gene_strata) == 1:
            return self.rank_single_replicates(noise)
        genes, null = self.compute_residuals(noise)
        null_degrees_of_freedom = max(1, len(null) - len(np.unique(self.null_strata)))
        unit = np.sqrt(np.sum(null**2) / null_degrees_of_freedom) or 1.0
        cap = compute_length_cap(dimension)
        genes, null = (
            rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True) / cap, unit) for rows in (genes, null)
        )
        regularizer = PRIOR_DEGREES_OF_FREEDOM / dimension
        null_strata = np.resize(self.null_strata, len(null))
        return permute_replicates(genes, self.gene_strata, null, null_strata, regularizer, draw_count, rng, device)

    def rank_single_replicates(self, noise: NoiseModel) -> np.ndarray:
        """Compute p-values of genes with one replicate, as ranks among the null's by standardized distance.

        A replicate outranks a null one only if it does so under both a low and a high variance between replicates.
        """
        margin = NOISE_MARGIN_STANDARD_ERRORS * noise.standard_error
        null_count = len(self.null_means)
        is_more_distant = np.ones((len(self.gene_means), null_count), bool)
        for replicate_variance in (max(0, noise.replicate_variance - margin), noise.replicate_variance + margin):
            model = NoiseModel(replicate_variance, noise.cell_variance)
            null_variances = model.predict_variances(self.null_cell_counts)
            center = np.average(self.null_means, 0, 1 / null_variances)
            center_variance = 1 / np.sum(1 / null_variances)
            null_scores = np.sum((self.null_means - center) ** 2, axis=1) / (null_variances - center_variance)
            variances = model.predict_variances(self.gene_cell_counts[:, 0]) + center_variance + self.center_variances
            is_more_distant &= (np.sum((self.gene_means[:, 0] - center) ** 2, axis=1) / variances)[
                :, None
            ] > null_scores
        return (null_count + 1 - is_more_distant.sum(1)) / (null_count + 1)


def compute_length_cap(dimension: float) -> float:
    """Compute the greatest length of a replicate, in units of noise, so that no off-target guide decides a test."""
    return float(np.sqrt(1 + LENGTH_CAP_STANDARD_DEVIATIONS * np.sqrt(2 / dimension)))


def draw_subsets(pool_size: int, size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` uniform subsets of `size` indices below `pool_size`, by Floyd's algorithm, as (size, count)."""
    chosen = np.empty((size, count), np.int32)
    for index, last in enumerate(range(pool_size - size, pool_size)):
        drawn = rng.integers(0, last + 1, count, dtype=np.int32)
        chosen[index] = np.where((chosen[:index] == drawn).any(0), last, drawn)
    return chosen


def permute_replicates(
    genes: np.ndarray,
    gene_strata: np.ndarray,
    null: np.ndarray,
    null_strata: np.ndarray,
    regularizer: float,
    draw_count: int,
    rng: np.random.Generator,
    device: torch.device | None = None,
) -> np.ndarray:
    """Compute p-values of `genes`, as (gene, replicate, feature), each pooled with `null` alone.

    Every stratum of the pool is centered. The statistic of a set is the sum of the inner products of its different
    members, over the sum of their squared lengths plus `regularizer` for each. The sets are drawn on the host, so
    they do not depend on `device`. Where there are few, all are enumerated.
    """
    gene_count, size, feature_count = genes.shape
    strata = np.unique(gene_strata)
    pool_strata = np.concatenate([gene_strata, null_strata])
    members = [np.flatnonzero(pool_strata == stratum) for stratum in strata]
    genes = genes.astype(np.float32)
    null = null.astype(np.float32)
    pool_shares = np.empty(size, np.float32)
    squared_lengths = np.empty((len(pool_strata), gene_count), np.float32)
    for rows in members:
        columns = rows[rows < size]
        null_rows = rows[rows >= size] - size
        null_mean = null[null_rows].mean(0)
        null[null_rows] -= null_mean
        genes[:, columns] -= null_mean
        pool_shares[columns] = len(columns) / len(rows)
        pool_means = genes[:, columns].sum(1) / len(rows)
        squared_lengths[columns] = np.sum((genes[:, columns] - pool_means[:, None]) ** 2, axis=2).T
        squared_lengths[size + null_rows] = (
            np.sum(null[null_rows] ** 2, axis=1)[:, None]
            - 2 * null[null_rows] @ pool_means.T
            + np.sum(pool_means**2, 1)
        )
    # Row i of each table is what member i of the pool adds to a set's sum. The genes' rows come first.
    gene_rows = genes.reshape(-1, feature_count)
    gene_grams = (genes @ genes.transpose(0, 2, 1)).reshape(-1, size).T
    products = np.vstack([gene_grams, 2 * null @ gene_rows.T])
    members_of_gene = np.eye(len(pool_strata), size, dtype=np.float32)
    null_table = np.vstack([np.zeros((size, feature_count), np.float32), null])
    tables = [to_tensor(table, device) for table in (products, members_of_gene, null_table, squared_lengths)]
    product_offsets = to_tensor(pool_shares @ gene_grams, device)
    member_offsets = to_tensor(pool_shares, device)

    def compute_statistics(indices: np.ndarray) -> torch.Tensor:
        sets = to_tensor(indices.T.astype(np.int64), device)
        product_sums, memberships, null_sums, lengths = (F.embedding_bag(sets, table, mode="sum") for table in tables)
        product_sums = product_sums.sub_(product_offsets).view(len(sets), gene_count, size)
        squared_sums = (product_sums @ memberships.sub_(member_offsets)[..., None])[..., 0]
        squared_sums += torch.linalg.vector_norm(null_sums, dim=1, keepdim=True).square()
        return (squared_sums - lengths) / (lengths + regularizer * size)

    threshold = compute_statistics(np.arange(size)[:, None]) - 1e-5
    # For a set of null replicates alone, which most are, `statistic >= threshold` is linear in its members but for the
    # squared length of their sum. That needs one table with a column for each gene, where the statistic needs five.
    margin_table = -(tables[0].view(-1, gene_count, size) @ member_offsets) - (1 + threshold) * tables[3]
    min_margins = threshold * regularizer * size - product_offsets.view(gene_count, size) @ member_offsets

    def count_extreme_sets(indices: np.ndarray) -> torch.Tensor:
        is_null_set = indices.min(0) >= size
        sets = to_tensor(indices.T[is_null_set].astype(np.int64), device)
        margins = F.embedding_bag(sets, margin_table, mode="sum")
        margins += torch.linalg.vector_norm(F.embedding_bag(sets, tables[2], mode="sum"), dim=1, keepdim=True).square()
        counts = margins.ge_(min_margins).sum(0)
        if not is_null_set.all():
            counts += compute_statistics(indices[:, ~is_null_set]).ge_(threshold).sum(0)
        return counts

    extreme_counts = torch.zeros(gene_count, device=device)
    chunk_size = max(1, MAX_CHUNK_VALUE_COUNT // max(gene_count * size, feature_count))
    sizes = [int(np.sum(rows < size)) for rows in members]
    set_count = math.prod(map(math.comb, map(len, members), sizes))
    if set_count <= min(draw_count, MAX_ENUMERATED_SET_COUNT):
        sets = product(*map(combinations, (rows.tolist() for rows in members), sizes))
        indices = np.array([sum(parts, ()) for parts in sets]).T
        for chunk in np.array_split(indices, math.ceil(set_count / chunk_size), axis=1):
            extreme_counts += count_extreme_sets(chunk)
        return extreme_counts.cpu().double().numpy() / set_count
    for start in range(0, draw_count, chunk_size):
        count = min(chunk_size, draw_count - start)
        draws = [
            rows[draw_subsets(len(rows), stratum_size, count, rng)]
            for rows, stratum_size in zip(members, sizes, strict=True)
        ]
        extreme_counts += count_extreme_sets(np.vstack(draws))
    return (extreme_counts.cpu().double().numpy() + 1) / (draw_count + 1)
