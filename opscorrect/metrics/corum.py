"""How well the cosine similarity of gene profiles recovers known complexes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscorrect.errors import UndefinedScore
from opscorrect.stats.grouped import normalize_rows, standardize_columns

MAX_TAIL_GENE_COUNT = 6000
"""`compute_recall` takes its percentiles from the pairs of at most this many random genes."""
TAIL_FRACTION = 0.05

_MAX_FLOAT64_GENE_COUNT = 2000
_BLOCK_SIZE = 512
_PAPER_PERCENTILES = np.arange(80, 100)
_PERMUTATION_COUNT_RANGE = (20, 2000)
_MAX_PERMUTED_PAIR_COUNT = 4_000_000  # Summed over permutations. With many positive pairs the null is narrow.


def _compute_precision_recall(positive_scores: np.ndarray, sorted_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    thresholds, tie_counts = np.unique(positive_scores, return_counts=True)
    true_positive_counts = np.cumsum(tie_counts[::-1])
    call_counts = len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)[::-1]
    return true_positive_counts / call_counts, true_positive_counts / true_positive_counts[-1]


def compute_average_precision(positive_scores: np.ndarray, sorted_scores: np.ndarray) -> float:
    """Compute average precision from the scores of the positives, and all scores in ascending order."""
    precision, recall = _compute_precision_recall(positive_scores, sorted_scores)
    return float(np.diff(recall, prepend=0) @ precision)


def _compute_pair_cosines(unit_vectors: np.ndarray) -> np.ndarray:
    """Compute the upper triangle of the cosine matrix, row by row, without holding the matrix."""
    gene_count = len(unit_vectors)
    if gene_count > _MAX_FLOAT64_GENE_COUNT:
        unit_vectors = unit_vectors.astype(np.float32)
    cosines = np.empty(gene_count * (gene_count - 1) // 2, unit_vectors.dtype)
    offset = 0
    for start in range(0, gene_count, _BLOCK_SIZE):
        block = unit_vectors[start : start + _BLOCK_SIZE] @ unit_vectors[start:].T
        for index, row in enumerate(block):
            upper = row[index + 1 :]
            cosines[offset : offset + len(upper)] = upper
            offset += len(upper)
    return cosines


def _encode_pairs(pairs: np.ndarray, gene_count: int) -> np.ndarray:
    """Convert (pair, 2) gene indices to indices in the upper triangle."""
    first = pairs.min(1)
    second = pairs.max(1)
    return first * (2 * gene_count - first - 1) // 2 + second - first - 1


@dataclass(frozen=True)
class GenePairs:
    """The unordered pairs among the genes that share a complex with another gene of the screen.

    Attributes
    ----------
    profiles
        Every gene of the screen, with each dimension z-scored, then scaled to unit norm.
    scored_genes
        The rows of `profiles` that share a complex with another.
    cosine, is_positive
        For each pair of `scored_genes`, its similarity and whether it shares a complex.
    """

    profiles: np.ndarray
    scored_genes: np.ndarray
    cosine: np.ndarray
    is_positive: np.ndarray

    @classmethod
    def from_profiles(cls, profiles: np.ndarray, partners: np.ndarray) -> "GenePairs":
        """Pair the rows of `profiles`. Each row of `partners` holds the indices of two genes of one complex."""
        if len(partners) == 0:
            raise UndefinedScore(
                f"No two of the screen's {len(profiles):,} perturbations share a complex. Check that the symbols "
                "match, or pass --gene-table to match previous symbols."
            )
        unit_vectors = normalize_rows(standardize_columns(np.asarray(profiles, np.float64)))
        scored_genes, indices = np.unique(partners, return_inverse=True)
        cosine = _compute_pair_cosines(unit_vectors[scored_genes])
        is_positive = np.zeros(len(cosine), bool)
        is_positive[_encode_pairs(indices.reshape(-1, 2), len(scored_genes))] = True
        return cls(unit_vectors, scored_genes, cosine, is_positive)

    def decode_pairs(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert indices of pairs to the indices of their two genes in `scored_genes`."""
        starts = np.r_[0, np.cumsum(np.arange(len(self.scored_genes) - 1, 0, -1))]
        first = np.searchsorted(starts, pairs, side="right") - 1
        return first, pairs - starts[first] + first + 1

    def compute_precision_recall(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute precision and recall at each distinct cosine of a positive pair, from the highest down."""
        return _compute_precision_recall(self._positive_cosine, self._sorted_cosine)

    def compute_auprc(self) -> float:
        return compute_average_precision(self._positive_cosine, self._sorted_cosine)

    def compute_chance(self) -> float:
        return len(self._positive_cosine) / len(self.cosine)

    def compute_null_auprcs(self, strata: np.ndarray, seed: int) -> np.ndarray:
        """Compute the AUPRC under permutations of the scored genes within `strata`, which labels every gene."""
        strata = strata[self.scored_genes]
        genes_by_stratum = np.argsort(strata, kind="stable")
        partners = np.column_stack(self.decode_pairs(np.flatnonzero(self.is_positive)))
        rng = np.random.default_rng(seed)
        permutation = np.empty(len(strata), int)
        auprcs = []
        for _ in range(np.clip(_MAX_PERMUTED_PAIR_COUNT // len(partners), *_PERMUTATION_COUNT_RANGE)):
            permutation[genes_by_stratum] = np.lexsort((rng.random(len(strata)), strata))
            positive_cosine = self.cosine[_encode_pairs(permutation[partners], len(strata))]
            auprcs.append(compute_average_precision(positive_cosine, self._sorted_cosine))
        return np.array(auprcs)

    def compute_paper_area(self) -> float:
        """Compute the area as Makino et al. 2025 do: from both tails of the full matrix, percentiles 80 to 99."""
        upper = self._compute_matrix_percentiles(_PAPER_PERCENTILES)
        lower = self._compute_matrix_percentiles(100 - _PAPER_PERCENTILES)

        def count_calls(sorted_cosine: np.ndarray) -> np.ndarray:
            between = np.searchsorted(sorted_cosine, upper) - np.searchsorted(sorted_cosine, lower, side="right")
            return len(sorted_cosine) - np.maximum(between, 0)

        true_positive_counts = count_calls(np.sort(self._positive_cosine))
        precision = true_positive_counts / np.maximum(count_calls(self._sorted_cosine), 1)
        return float(abs(np.trapezoid(precision, true_positive_counts / len(self._positive_cosine))))

    def compute_recall(self) -> float:
        """Compute the fraction of positive pairs in the top or bottom 5% of all pairs of the screen's genes."""
        if self._sorted_cosine[0] == self._sorted_cosine[-1]:
            raise UndefinedScore(f"Every pair of genes has the cosine {self.cosine[0]:.2f}, so there are no tails.")
        profiles = np.random.default_rng(0).permutation(self.profiles)[:MAX_TAIL_GENE_COUNT]
        tails = [TAIL_FRACTION, 1 - TAIL_FRACTION]
        lower, upper = np.quantile(_compute_pair_cosines(profiles), tails, overwrite_input=True)
        return float(np.mean((self._positive_cosine <= lower) | (self._positive_cosine >= upper)))

    def _compute_matrix_percentiles(self, percentiles: np.ndarray) -> np.ndarray:
        """Interpolate percentiles of the full matrix, which holds each pair twice and a diagonal of ones."""
        positions = percentiles / 100 * (len(self.scored_genes) ** 2 - 1)
        pair_indices = np.stack([np.floor(positions), np.ceil(positions)]).astype(int) // 2
        is_diagonal = pair_indices >= len(self.cosine)
        below, above = np.where(is_diagonal, 1, self._sorted_cosine.take(pair_indices, mode="clip"))
        return (below + (above - below) * (positions % 1)).astype(self.cosine.dtype)

    @cached_property
    def _positive_cosine(self) -> np.ndarray:
        return self.cosine[self.is_positive]

    @cached_property
    def _sorted_cosine(self) -> np.ndarray:
        return np.sort(self.cosine)
