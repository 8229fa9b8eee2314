"""Whether a cell's nearest neighbors come from its own environment more often than expected by chance."""

import numpy as np
import torch

from opscorrect.errors import UndefinedScore
from opscorrect.stats.neighbors import find_nearest_neighbors

NEIGHBOR_COUNT = 30
MAX_QUERY_COUNT = 20_000
_PERMUTATION_COUNT = 10


class Neighborhoods:
    """The nearest neighbors of up to `MAX_QUERY_COUNT` random points, and the environments of those neighbors.

    Attributes
    ----------
    queries
        Rows of `points` whose neighbors were searched.
    observed, expected
        For each query, the fraction of its neighbors from its own environment, and the fraction expected by chance.
    """

    def __init__(self, points: np.ndarray, env: np.ndarray, seed: int = 0, device: torch.device | None = None) -> None:
        sizes = np.bincount(env)
        if np.count_nonzero(sizes) < 2:
            raise UndefinedScore(f"All {len(env):,} cells are in one batch. Name another batch column with --env.")
        if len(points) <= NEIGHBOR_COUNT + 1:
            raise UndefinedScore(f"Mixing requires more than {NEIGHBOR_COUNT + 1} cells, and there are {len(points)}.")
        self._env = env
        self._seed = seed
        # Rows are shuffled, so that ties between equal points do not follow the order of the environments.
        order = np.random.default_rng(seed).permutation(len(points))
        self.queries = order[:MAX_QUERY_COUNT]
        neighbors = find_nearest_neighbors(points[order], np.arange(len(self.queries)), NEIGHBOR_COUNT, device)
        self._neighbors = order[neighbors]
        self.observed = self._compute_same_env_fraction(env)
        self.expected = (sizes[env[self.queries]] - 1) / (len(env) - 1)
        if not self.observed.any():
            raise UndefinedScore(
                f"No cell has a neighbor from its own batch: the largest has {sizes.max()} cells. Use a coarser --env."
            )

    def compute_mixing(self, strata: np.ndarray | None = None) -> float:
        """Divide the expected same-environment fraction by the observed one.

        With `strata`, such as genes, the expectation comes from permuting the environments within each stratum.
        """
        if strata is None:
            return float(self.expected.mean() / self.observed.mean())
        rng = np.random.default_rng(self._seed)
        rows_by_stratum = np.argsort(strata, kind="stable")
        permuted_env = self._env.copy()
        expected = []
        for _ in range(_PERMUTATION_COUNT):
            permuted_env[rows_by_stratum] = self._env[np.lexsort((rng.random(len(strata)), strata))]
            expected.append(self._compute_same_env_fraction(permuted_env).mean())
        return float(np.mean(expected) / self.observed.mean())

    def _compute_same_env_fraction(self, env: np.ndarray) -> np.ndarray:
        return np.mean(env[self._neighbors] == env[self.queries, None], axis=1)


def compute_knn_mixing(
    points: np.ndarray,
    env: np.ndarray,
    *,
    strata: np.ndarray | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> float:
    """Compute `knn_mixing` of `points`: 1 if environments are mixed, and 1/n if n equal environments are separate."""
    return Neighborhoods(points, env, seed, device).compute_mixing(strata)
