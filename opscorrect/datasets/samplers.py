"""Samplers of training batches of a fixed size. A sampler returns the cell indices of a step."""

from functools import lru_cache

import numpy as np
from numpy.random import Generator

from opscorrect.stats.contingency import build_contingency_table

_MEDIAN_SAMPLE_SIZE = 100_000
_SIMILARITY_EXPONENT = 4
_ENV_GROUPS_PER_BATCH = 4


def _compute_log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)


def _draw_without_replacement(log_weights: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    keys = _compute_log(rng.standard_exponential(len(log_weights))) - log_weights
    return np.argpartition(keys, count - 1)[:count]


class GeneSampler:
    """The paper's sampler: targets without replacement, in proportion to their cell counts, with equal cell counts.

    If the screen has fewer than `target_count` targets, each gets more than `cells_per_target` cells. Cells repeat
    only where a target has too few.
    """

    def __init__(self, env: np.ndarray, target: np.ndarray, target_count: int, cells_per_target: int) -> None:
        shuffled = np.random.default_rng(0).permutation(len(target)).astype(np.int32)
        self.order = shuffled[np.argsort(target[shuffled], kind="stable")]
        self.sizes = np.bincount(target)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.log_weights = _compute_log(self.sizes)
        self.target_count = min(target_count, int(np.count_nonzero(self.sizes)))
        self.cells_per_target = target_count * cells_per_target // self.target_count

    def __call__(self, rng: Generator) -> np.ndarray:
        targets = _draw_without_replacement(self.log_weights, self.target_count, rng)[:, None]
        sizes = self.sizes[targets]
        # Stratified sampling of the target's shuffled cells avoids duplicates.
        edges = np.arange(self.cells_per_target + 1) * sizes // self.cells_per_target
        fractions = rng.random((self.target_count, self.cells_per_target))
        offsets = edges[:, :-1] + (fractions * np.diff(edges)).astype(int)
        return self.order[self.starts[targets] + (offsets + rng.integers(sizes)) % sizes].ravel()


class WellSampler:
    """The same targets from each of a few environments, so that environment and target are independent in a batch.

    Environments are paired with those that contain the same targets. Two suffice unless a target has few cells in
    each. The cells of a target are consecutive rows of the crop cache, which are fast to read from disk.
    """

    def __init__(self, env: np.ndarray, target: np.ndarray, target_count: int, cells_per_target: int) -> None:
        self.sizes = build_contingency_table(env, target)
        stride = 1 + len(env) // _MEDIAN_SAMPLE_SIZE
        median_size = np.median(self.sizes[env[::stride], target[::stride]])
        env_sizes = self.sizes.sum(1)
        max_env_count = min(cells_per_target, int(np.count_nonzero(env_sizes)))
        self.env_count = 2
        while median_size * self.env_count < cells_per_target and 2 * self.env_count <= max_env_count:
            self.env_count *= 2
        self.target_count = target_count
        self.run_length = cells_per_target // self.env_count
        self.order = np.argsort(env.astype(np.int64) * self.sizes.shape[1] + target, kind="stable").astype(np.int32)
        self.starts = np.cumsum(self.sizes).reshape(self.sizes.shape) - self.sizes
        root_fractions = np.sqrt(self.sizes / np.maximum(env_sizes, 1)[:, None])
        self.env_log_weights = _compute_log(env_sizes)
        log_similarity = _compute_log(root_fractions @ root_fractions.T)
        self.partner_log_weights = _SIMILARITY_EXPONENT * log_similarity + self.env_log_weights
        np.fill_diagonal(self.partner_log_weights, -np.inf)
        self.cumulative_weights = np.cumsum(self.sizes.sum(0) * np.minimum(self.sizes / self.run_length, 1), axis=1)

    def __call__(self, rng: Generator) -> np.ndarray:
        (first,) = _draw_without_replacement(self.env_log_weights, 1, rng)
        partners = _draw_without_replacement(self.partner_log_weights[first], self.env_count - 1, rng)
        envs = np.r_[first, np.where(np.isfinite(self.partner_log_weights[first, partners]), partners, first)]
        candidates = np.stack([self._draw_targets(env, rng) for env in envs])
        # Each environment takes the first environment's target, unless it has too few cells of that target.
        available = np.minimum(self.sizes[envs[:, None], candidates[0]], self.run_length)
        targets = np.where(rng.random(candidates.shape) * available[0] < available, candidates[0], candidates)
        sizes = self.sizes[envs[:, None], targets][..., None]
        starts = self.starts[envs[:, None], targets][..., None]
        return self.order[starts + (rng.integers(sizes) + np.arange(self.run_length)) % sizes].ravel()

    def _draw_targets(self, env: int, rng: Generator) -> np.ndarray:
        weights = self.cumulative_weights[env]
        return weights.searchsorted(rng.random(self.target_count) * weights[-1], "right")


class EpochSampler:
    """Every cell once in each epoch, which has less sampling variance than drawing with replacement.

    A batch has runs of consecutive rows of the crop cache, from few environments, so that each has a usable mean.
    """

    def __init__(self, env: np.ndarray, target: np.ndarray, target_count: int, cells_per_target: int) -> None:
        self.order = np.lexsort((target, env)).astype(np.int32)
        self.run_env = env[self.order[::cells_per_target]]
        self.run_length = cells_per_target
        self.runs_per_batch = target_count
        self._shuffle_runs = lru_cache(2)(self._compute_run_order)

    def draw_step(self, seed: int, step: int) -> np.ndarray:
        """Return the cells of the step with the zero-based index `step`."""
        epochs, positions = np.divmod(step * self.runs_per_batch + np.arange(self.runs_per_batch), len(self.run_env))
        runs = np.concatenate(
            [self._shuffle_runs(seed, epoch)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        return self.order[(runs[:, None] * self.run_length + np.arange(self.run_length)).ravel() % len(self.order)]

    def _compute_run_order(self, seed: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch])
        runs = np.lexsort((rng.random(len(self.run_env)), self.run_env))
        group = np.arange(len(runs)) // max(1, self.runs_per_batch // _ENV_GROUPS_PER_BATCH)
        return runs[np.argsort(rng.permutation(group[-1] + 1)[group], kind="stable")]


SAMPLERS: dict[str, type[EpochSampler] | type[GeneSampler] | type[WellSampler]] = {
    "epochs": EpochSampler,
    "genes": GeneSampler,
    "wells": WellSampler,
    "pid": WellSampler,  # Its environments are the matched groups of `training.balancing`.
}
