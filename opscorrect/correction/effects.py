"""The mean and standard deviation of each feature in each batch, separated from the effects of its perturbations.

A plain mean would remove a well's perturbations with its batch effect. Here a value is its batch's center plus its
target's effect, so batches are compared through the controls and genes that they share. Where every batch holds the
same mix of targets, the center is the plain mean.
"""

from dataclasses import dataclass

import numpy as np

from opscorrect.correction.pooling import (
    MAX_CORRELATION_ROW_COUNT,
    compute_retained_share,
    estimate_effective_dimension,
    shrink_batch_centers,
)
from opscorrect.stats.grouped import average_by_group, sum_by_group
from opscorrect.stats.moments import count_pairs, solve_two_way_fixed_effects

NEW_TARGET = -2
"""In `Sample.target`, a perturbation that the run did not see, so that its effect is unknown."""
VARIANCE_PRIOR_CELL_COUNT = 20
COLUMNS_PER_CHUNK = 32


@dataclass(frozen=True)
class Sample:
    """The cells that statistics are taken from. A target belongs to one condition, and so does an environment."""

    rows: np.ndarray
    env: np.ndarray
    target: np.ndarray
    """-1 where the environment holds the usual mix of targets, so that the label is not needed; or `NEW_TARGET`."""
    condition: np.ndarray
    """The condition of each environment."""


@dataclass(frozen=True)
class Effects:
    """Statistics common to all environments. `targets` is (target, feature); the others are (condition, feature)."""

    targets: np.ndarray
    level: np.ndarray
    within: np.ndarray
    """Variance among the cells of one target in one environment."""
    between: np.ndarray
    """Variance of the targets' effects."""

    @classmethod
    def fit(cls, values: np.ndarray, sample: Sample, target_count: int) -> "Effects":
        """Fit each target's effect and each environment's center to `values`, of shape (cell, feature)."""
        env_count = len(sample.condition)
        condition_count = int(sample.condition.max()) + 1
        condition = sample.condition[sample.env]
        counts = count_pairs(sample.env, sample.target, (env_count, target_count))
        level, within = np.empty((2, condition_count, values.shape[1]))
        env_sums, centers = np.empty((2, env_count, values.shape[1]))
        target_sums, effects = np.empty((2, target_count, values.shape[1]))
        for columns in _split_columns(values):
            level[:, columns] = average_by_group(values[:, columns], condition, condition_count)
            centered = values[:, columns] - level[condition, columns]
            env_sums[:, columns] = sum_by_group(centered, sample.env, env_count)
            target_sums[:, columns] = sum_by_group(centered, sample.target, target_count)
            centers[:, columns], effects[:, columns] = solve_two_way_fixed_effects(
                counts, env_sums[:, columns], target_sums[:, columns]
            )
            residuals = centered - centers[sample.env, columns] - effects[sample.target, columns]
            within[:, columns] = average_by_group(residuals**2, condition, condition_count)

        # The residuals have lost one degree of freedom to each target and each environment.
        degrees_of_freedom = max(1, len(values) - np.count_nonzero(counts.sum(0)) - env_count + condition_count)
        std = np.sqrt(within.mean(0) * len(values) / degrees_of_freedom) + 1e-6
        head = slice(MAX_CORRELATION_ROW_COUNT)
        residuals = values[head] - level[condition[head]] - centers[sample.env[head]] - effects[sample.target[head]]
        dimension = estimate_effective_dimension(residuals / std)
        shrunk_centers = std * shrink_batch_centers(counts, env_sums / std, target_sums / std, centers / std, dimension)
        target_sizes = counts.sum(0)
        effects += counts.T @ (centers - shrunk_centers) / np.maximum(target_sizes, 1)[:, None]

        target_condition = sample.condition[counts.argmax(0)]
        weights = (target_sizes / np.maximum(np.bincount(condition, minlength=condition_count), 1)[target_condition])[
            :, None
        ]
        effects -= sum_by_group(weights * effects, target_condition, condition_count)[target_condition]
        return cls(effects, level, within, sum_by_group(weights * effects**2, target_condition, condition_count))

    def estimate_environments(
        self, values: np.ndarray, sample: Sample, prior_cells: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each environment's center and standard deviation, as if it held its condition's mix of targets.

        `prior_cells` cells at the condition's level are counted into each center.
        """
        env_count = len(sample.condition)
        level, within, between = (part[sample.condition] for part in (self.level, self.within, self.between))
        is_known = sample.target >= 0
        env = np.where(sample.target == NEW_TARGET, -1, sample.env)
        cell_counts = np.bincount(env[env >= 0], minlength=env_count)[:, None]
        centers, squares = np.empty((2, *level.shape))
        for columns in _split_columns(values):
            adjusted = values[:, columns] - np.where(is_known[:, None], self.targets[sample.target.clip(0), columns], 0)
            sums = sum_by_group(adjusted, env, env_count) - cell_counts * level[:, columns]
            centers[:, columns] = level[:, columns] + sums / np.maximum(cell_counts + prior_cells, 1)
            squares[:, columns] = sum_by_group((adjusted - centers[sample.env, columns]) ** 2, env, env_count)
        squares += np.bincount(sample.env, is_known, env_count)[:, None] * between
        prior_squares = VARIANCE_PRIOR_CELL_COUNT * (within + between)
        std = np.sqrt((squares + prior_squares) / (cell_counts + VARIANCE_PRIOR_CELL_COUNT) + self._variance_floor)
        return _pool_with_new_targets(values, sample, centers, std, cell_counts[:, 0]), std

    def compute_condition_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the gain and shift that restore the differences between conditions to standardized values."""
        variance = self.within + self.between + self._variance_floor
        pooled_variance = variance.mean(0)
        return np.sqrt(variance / pooled_variance), (self.level - self.level.mean(0)) / np.sqrt(pooled_variance)

    @property
    def _variance_floor(self) -> np.ndarray:
        """A lower bound that keeps a nearly constant feature from being amplified."""
        return 1e-5 + 1e-2 * (self.within + self.between).mean(0) + 1e-3 * self.level.var(0)


def _pool_with_new_targets(
    values: np.ndarray, sample: Sample, centers: np.ndarray, std: np.ndarray, anchor_counts: np.ndarray
) -> np.ndarray:
    """Move `centers` to the mean of the cells of new targets, unless it differs by more than sampling error."""
    rows = np.flatnonzero(sample.target == NEW_TARGET)
    if not len(rows):
        return centers
    env = sample.env[rows]
    new_counts = np.bincount(env, minlength=len(centers))
    differences = (average_by_group(values[rows], env, len(centers)) - centers) * (new_counts > 0)[:, None]
    head = rows[:MAX_CORRELATION_ROW_COUNT]
    dimension = estimate_effective_dimension((values[head] - centers[sample.env[head]]) / std[sample.env[head]])
    # The stored effects of the anchors have an error too, taken to be that of as many cells as all anchors here.
    null_variance = 1 / np.maximum(anchor_counts, 1) + 1 / np.maximum(new_counts, 1) + 1 / max(anchor_counts.sum(), 1)
    retained = compute_retained_share(differences / std, null_variance, dimension)
    return centers + (1 - retained)[:, None] * differences


def _split_columns(values: np.ndarray) -> list[slice]:
    """Split the columns into chunks, since float64 copies of all of them would fill the memory."""
    return [slice(start, start + COLUMNS_PER_CHUNK) for start in range(0, values.shape[1], COLUMNS_PER_CHUNK)]
