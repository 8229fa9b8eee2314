"""How well a guide's profile retrieves the other guides of its gene, by cosine similarity."""

import numpy as np
import torch

from opscorrect.errors import UndefinedScore
from opscorrect.stats.grouped import normalize_rows, to_tensor

_TILE_SHAPES = {"cpu": (128, 1024), "cuda": (4096, 32_768)}
"""Queries and candidates in one matrix product. On a CPU the product must stay in the cache."""
_TIE_TOLERANCE = 1e-6  # Relative to the largest similarity; above the rounding error of float32.
_MAX_NULL_QUERY_COUNT = 256
_DECOY_COUNT_RANGE = (100, 1000)
_NULL_REPLICATE_COUNT_RANGE = (200, 2000)
_MAX_NULL_DRAW_COUNT = 4_000_000


def compute_guide_map(profiles: np.ndarray, gene: np.ndarray, queries: np.ndarray | None = None) -> float:
    """Compute the mean average precision of `GuideRetrieval(profiles, gene, queries)`."""
    return float(GuideRetrieval(profiles, gene, queries).compute_average_precisions().mean())


class GuideRetrieval:
    """The ranking of all guides by their similarity to each query guide. A tie ranks a same-gene guide last.

    Parameters
    ----------
    profiles
        Shape (guide, dimension), without controls.
    gene
        Each guide's gene, as a code.
    is_query
        The guides that may be queries; by default all. Those whose gene has no other guide are omitted.
    """

    def __init__(self, profiles: np.ndarray, gene: np.ndarray, is_query: np.ndarray | None = None) -> None:
        self.gene = gene
        self._sizes = np.bincount(gene)
        self.queries = np.flatnonzero((self._sizes[gene] > 1) & (True if is_query is None else is_query))
        gene_count = np.count_nonzero(self._sizes)
        if len(self.queries) == 0 or gene_count < 2:
            raise UndefinedScore(
                "Guide retrieval requires 2 perturbations, and a query guide whose perturbation has another guide. "
                f"There are {gene_count:,} perturbations and {len(self.queries):,} such guides."
            )
        unit_vectors = normalize_rows(np.asarray(profiles, np.float64))
        self._vectors = unit_vectors.astype(np.float32)
        # Centering the candidates keeps each ranking, and lets float32 resolve cosines that are all near 1.
        self._candidates = (unit_vectors - unit_vectors.mean(0)).astype(np.float32)
        self._tolerance = _TIE_TOLERANCE * float(np.linalg.norm(self._candidates, axis=1).max())
        self._guides_by_gene = np.argsort(gene, kind="stable")
        self._starts = np.cumsum(self._sizes) - self._sizes

    def compute_average_precisions(self, device: torch.device | None = None) -> np.ndarray:
        """Compute the average precision of each of `queries`."""
        vectors = to_tensor(self._vectors, device)
        candidates = to_tensor(self._candidates, device)
        batch_size, tile_size = _TILE_SHAPES.get(vectors.device.type, _TILE_SHAPES["cpu"])
        precisions = np.empty(len(self.queries))
        for indices, relevant in self._group_by_size(self.queries):
            queries = to_tensor(self.queries[indices], device)
            ranks = [
                self._rank_relevant(vectors[batch], candidates, batch_relevant, tile_size)
                for batch, batch_relevant in zip(
                    queries.split(batch_size), to_tensor(relevant, device).split(batch_size), strict=True
                )
            ]
            precisions[indices] = _convert_ranks_to_precision(torch.cat(ranks).cpu().numpy())
        return precisions

    def compute_null_maps(self, strata: np.ndarray, seed: int) -> np.ndarray:
        """Draw the mean average precision of queries that retrieve the guides of another gene in their stratum.

        This keeps the similarity within each set of retrieved guides, which training on them may have created, and any
        similarity within the `strata` of the guides, such as sub-libraries.
        """
        rng = np.random.default_rng(seed)
        queries = rng.permutation(self.queries)
        other_guides = rng.permutation(np.setdiff1d(np.flatnonzero(self._sizes[self.gene] > 1), queries))
        decoys = np.concatenate([queries, other_guides])[: np.clip(len(queries), *_DECOY_COUNT_RANGE)]
        decoy_groups = self._group_by_size(decoys)
        null_precisions = []
        for query in queries[:_MAX_NULL_QUERY_COUNT]:
            similarity = self._candidates @ self._vectors[query]
            sorted_similarity = np.sort(similarity)
            for indices, relevant in decoy_groups:
                guides = decoys[indices]
                is_eligible = (strata[guides] == strata[query]) & (self.gene[guides] != self.gene[query])
                lower_counts = np.searchsorted(sorted_similarity, similarity[relevant[is_eligible]] - self._tolerance)
                null_precisions.append(_convert_ranks_to_precision(len(similarity) - 1 - lower_counts))
        pool = np.concatenate(null_precisions)
        if not len(pool):
            raise UndefinedScore(f"The {len(queries):,} query guides are too few to estimate chance.")
        replicate_count = np.clip(_MAX_NULL_DRAW_COUNT // len(queries), *_NULL_REPLICATE_COUNT_RANGE)
        return np.array([pool[rng.integers(len(pool), size=len(queries))].mean() for _ in range(replicate_count)])

    def _group_by_size(self, queries: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each number of guides in a gene, list the indices in `queries`, and those queries' same-gene guides."""
        query_sizes = self._sizes[self.gene[queries]]
        groups = []
        for size in np.unique(query_sizes):
            indices = np.flatnonzero(query_sizes == size)
            guides = self._guides_by_gene[self._starts[self.gene[queries[indices]], None] + np.arange(size)]
            groups.append((indices, guides[guides != queries[indices, None]].reshape(len(indices), size - 1)))
        return groups

    def _rank_relevant(
        self, vectors: torch.Tensor, candidates: torch.Tensor, relevant: torch.Tensor, tile_size: int
    ) -> torch.Tensor:
        """Count the candidates that are at least as similar as each `relevant` guide, the query itself excluded."""
        thresholds = torch.einsum("qd,qrd->rq", vectors, candidates[relevant]) - self._tolerance
        counts = torch.zeros_like(thresholds)
        for tile in candidates.split(tile_size):
            similarity = vectors @ tile.T
            is_above = torch.empty_like(similarity)  # A sum of floats is faster than a sum of booleans.
            for count, threshold in zip(counts, thresholds[:, :, None], strict=True):
                count += torch.ge(similarity, threshold, out=is_above).sum(1)
        return counts.T - 1


def _convert_ranks_to_precision(ranks: np.ndarray) -> np.ndarray:
    """Compute the average precision of each row of one-based `ranks`, in which tied guides share the last rank."""
    ranks = np.sort(ranks, axis=1).astype(np.float64)
    positions = np.arange(1, ranks.shape[1] + 1)
    is_last_of_tie = np.diff(ranks, append=np.inf) > 0
    retrieved_counts = np.minimum.accumulate(np.where(is_last_of_tie, positions, np.inf)[:, ::-1], axis=1)[:, ::-1]
    return np.mean(retrieved_counts / np.maximum(ranks, retrieved_counts), axis=1)
