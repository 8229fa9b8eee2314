"""Leiden clustering of profiles, at the resolution that is most stable when genes are left out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from opscorrect.genes.profiles import find_similar_rows
from opscorrect.stats.grouped import normalize_rows

RESOLUTIONS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 15.0, 30.0)
RESOLUTION_COLUMNS = ["resolution", "n_clusters", "stability", "is_chosen"]
SUBSAMPLE_COUNT_RANGE = (10, 40)
_SUBSAMPLED_ROW_COUNT = 1000  # Few rows get more subsamples, because each is noisier.
SUBSAMPLE_FRACTION = 0.8
MIN_STABILITY_TOLERANCE = 0.02
MIN_MEAN_CLUSTER_SIZE = 3
_NEIGHBOR_COUNT_RANGE = (3, 15)
_MAX_RESOLUTION_PER_ROW = 0.1  # In a small graph, a resolution above 1 splits even a clique.


@dataclass(frozen=True)
class Partition:
    """The result of `partition_profiles`.

    Attributes
    ----------
    labels
        Each row's cluster, numbered from 0 in descending order of size.
    row_stability
        The mean Jaccard index between each row's cluster and its cluster in a subsample.
    resolutions
        A row of `RESOLUTION_COLUMNS` for each resolution that was tried.
    null_stability
        The stability, at the chosen resolution, of one Gaussian cloud with the same mean and covariance. It is far
        above zero, because a subsample has the same noise as the whole.
    """

    labels: np.ndarray
    row_stability: np.ndarray
    resolutions: pd.DataFrame
    null_stability: float


def partition_profiles(values: np.ndarray, resolution: float | None, seed: int) -> Partition:
    """Cluster the rows of `values` at `resolution` or, if that is None, at the most stable of `RESOLUTIONS`.

    Stability is the mean adjusted Rand index between the clusters of all rows and those of a subsample, whose graph is
    built anew. The highest resolution within a standard deviation of the best is chosen, because even arbitrary coarse
    partitions are stable. One cluster, or clusters under `MIN_MEAN_CLUSTER_SIZE`, are chosen only as a last resort.
    """
    rng = np.random.default_rng(seed)
    subsample_count = int(np.clip(_SUBSAMPLED_ROW_COUNT / len(values), *SUBSAMPLE_COUNT_RANGE))
    observed = _Resampling.from_values(values, subsample_count, rng)
    max_resolution = max(1, len(values) * _MAX_RESOLUTION_PER_ROW)
    candidates = [resolution] if resolution else [value for value in RESOLUTIONS if value <= max_resolution]
    results = [observed.run_leiden(candidate, seed) for candidate in candidates]
    cluster_counts = pd.Series([result.labels.max() + 1 for result in results])
    stabilities = pd.Series([result.stability for result in results])
    eligible = stabilities[cluster_counts.between(2, len(values) / MIN_MEAN_CLUSTER_SIZE)]
    chosen = len(results) - 1
    if len(eligible):
        tolerance = max(MIN_STABILITY_TOLERANCE, results[eligible.idxmax()].rand_indices.std())
        chosen = eligible.index[eligible >= eligible.max() - tolerance][-1]

    nulls = (_Resampling.from_values(_draw_gaussian(values, rng), 1, rng) for _ in range(subsample_count))
    null_stability = np.mean([null.run_leiden(candidates[chosen], seed).stability for null in nulls])
    columns = (candidates, cluster_counts, stabilities, stabilities.index == chosen)
    table = pd.DataFrame(dict(zip(RESOLUTION_COLUMNS, columns, strict=True)))
    return Partition(results[chosen].labels, results[chosen].measure_row_stability(), table, float(null_stability))


@dataclass(frozen=True)
class _Replicates:
    """The labels of all rows, and the rows and labels of each subsample."""

    labels: np.ndarray
    subsamples: list[tuple[np.ndarray, np.ndarray]]

    @cached_property
    def rand_indices(self) -> np.ndarray:
        from sklearn.metrics import adjusted_rand_score

        return np.array([adjusted_rand_score(self.labels[rows], labels) for rows, labels in self.subsamples])

    @property
    def stability(self) -> float:
        return float(self.rand_indices.mean())

    def measure_row_stability(self) -> np.ndarray:
        jaccard_indices = np.full((len(self.labels), len(self.subsamples)), np.nan)
        for column, (rows, labels) in enumerate(self.subsamples):
            original = self.labels[rows]
            pairs = pd.factorize(original * len(self.labels) + labels)[0]
            intersections = np.bincount(pairs)[pairs]
            unions = np.bincount(original)[original] + np.bincount(labels)[labels] - intersections
            jaccard_indices[rows, column] = intersections / unions
        return pd.DataFrame(jaccard_indices).mean(axis=1).to_numpy()


@dataclass(frozen=True)
class _Resampling:
    """The graph of all rows, and the rows and graph of each subsample."""

    graph: sparse.csr_matrix
    subsamples: list[tuple[np.ndarray, sparse.csr_matrix]]

    @classmethod
    def from_values(cls, values: np.ndarray, subsample_count: int, rng: np.random.Generator) -> "_Resampling":
        size = int(SUBSAMPLE_FRACTION * len(values))
        subsamples = [np.sort(rng.choice(len(values), size, replace=False)) for _ in range(subsample_count)]
        neighbor_count = int(np.clip(np.sqrt(len(values)), *_NEIGHBOR_COUNT_RANGE))
        subsample_graphs = [(rows, _build_graph(values[rows], neighbor_count)) for rows in subsamples]
        return cls(_build_graph(values, neighbor_count), subsample_graphs)

    def run_leiden(self, resolution: float, seed: int) -> _Replicates:
        subsample_labels = [(rows, _run_leiden(graph, resolution, seed)) for rows, graph in self.subsamples]
        return _Replicates(_run_leiden(self.graph, resolution, seed), subsample_labels)


def _draw_gaussian(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw as many rows as `values` has, with the mean and covariance of their directions."""
    unit_values = normalize_rows(values)
    mean = unit_values.mean(axis=0)
    factor = np.linalg.qr(unit_values - mean, mode="r") / np.sqrt(len(values) - 1)
    return mean + rng.normal(size=(len(values), len(factor))) @ factor


def _build_graph(values: np.ndarray, neighbor_count: int) -> sparse.csr_matrix:
    """Build the upper triangle of a neighbor graph, since `scanpy.pp.neighbors` spends most of its time compiling.

    An edge's weight falls exponentially with its excess distance over the row's nearest neighbor, as in UMAP, and is
    multiplied by the cosine, so that profiles with no positive similarity are not joined.
    """
    rows = np.arange(len(values))
    neighbors, cosines = find_similar_rows(values, rows, neighbor_count)
    excess = cosines[:, :1] - cosines
    bandwidths = excess.mean(axis=1, keepdims=True)
    weights = cosines.clip(0) * np.exp(-excess / np.where(bandwidths > 0, bandwidths, 1))
    heads = np.repeat(rows, neighbors.shape[1])
    directed = sparse.csr_matrix((weights.ravel(), (heads, neighbors.ravel())), (len(rows), len(rows)))
    return sparse.triu(directed + directed.T, format="csr")


def _run_leiden(graph: sparse.csr_matrix, resolution: float, seed: int) -> np.ndarray:
    import scanpy  # It takes seconds to import, and most callers of this package do not cluster.

    if not graph.nnz:
        return np.arange(graph.shape[0])
    adata = AnnData(shape=(graph.shape[0], 0))
    scanpy.tl.leiden(adata, resolution, adjacency=graph, flavor="igraph", n_iterations=2, random_state=seed)
    codes = adata.obs["leiden"].cat.codes.to_numpy()
    return np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes]
