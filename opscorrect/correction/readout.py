"""The last layer of `zc`: a regularized discriminant analysis, with its settings selected on validation cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import fdtri

from opscorrect.correction.alpha import ALPHAS, AlphaChoice, AlphaTrial, choose_alpha
from opscorrect.model.scbd import DIMENSIONS
from opscorrect.stats.grouped import sum_by_group
from opscorrect.stats.linalg import (
    compute_discriminant_axes,
    compute_feature_relevance,
    compute_noise_taper,
    compute_reliability_weights,
    compute_standard_basis,
    estimate_gene_covariance,
)
from opscorrect.stats.moments import Moments

MIN_EFFECTIVE_RANK = 5
_RIDGES = (0.3, 1.0, 0.1, 0.03, 0.003, 3.0)
_NETWORK_RIDGES = (30.0, 3.0, 0.3, 0.03)
_RANKS = (48, 32, 24, 16, DIMENSIONS, None)
_MIN_RELATIVE_WEIGHT = 0.03  # No axis is lost altogether, so that the weights can be inverted.
_ORIGIN_OFFSET = 3  # In standard deviations of the axis of highest variance.
_SCREENING_SIGNIFICANCE = 0.05  # For all features together.
_SCREENING_MIN_CORRELATION = 0.2
_MIN_SCREENED_OUT_COUNT = 64
_MIN_SCREENING_GAIN = 0.02
_MIN_SIGNAL_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ValidationCells:
    """The read-out's input and the target of cells that took no part in the moments."""

    values: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class ReadoutSettings:
    """`ridge` regularizes the fixed features, and `screened` drops the uninformative ones."""

    alpha: float = 1.0
    ridge: float = _RIDGES[0]
    network_ridge: float | None = None
    """None gives the network no weight."""
    screened: bool = False
    rank: int | None = None
    """The discriminant whose eigenvalue is taken as the level of noise, or None if all are taken as signal."""


class _WeightedAxes(NamedTuple):
    """The discriminants, and in their coordinates the covariance within classes and the axes of `zc`."""

    discriminants: np.ndarray
    eigenvalues: np.ndarray
    within: np.ndarray
    axes: np.ndarray
    weights: np.ndarray


@cache
def make_rotation_matrix() -> np.ndarray:
    """Return a fixed rotation. Gene-gene scores standardize each axis, which would otherwise undo the axes' weights."""
    return np.linalg.qr(np.random.default_rng(0).normal(size=(DIMENSIONS, DIMENSIONS)))[0]


def select_informative_features(moments: Moments, feature_count: int) -> np.ndarray:
    """Select those of the first `feature_count` features that differ between classes, or correlate with one that does.

    The correlated ones are kept because they can cancel the noise of the others.
    """
    within = moments.within[:feature_count, :feature_count]
    variances = np.diag(within) + 1e-12
    degrees_of_freedom = max(1, np.count_nonzero(moments.sizes) - 1)
    residual_count = max(1, moments.sizes.sum() - degrees_of_freedom - 1)
    excess_f = np.diag(moments.between)[:feature_count] / variances * moments.sizes.sum() / degrees_of_freedom
    differs = 1 + excess_f > fdtri(degrees_of_freedom, residual_count, 1 - _SCREENING_SIGNIFICANCE / feature_count)
    correlations = within[differs] / np.sqrt(np.outer(variances[differs], variances))
    return np.flatnonzero((np.abs(correlations) > _SCREENING_MIN_CORRELATION).any(0))


class Readout:
    """Solve the projection from `moments`, whose columns are `fixed_count` fixed features and then the network's.

    `class_target` is the target of each unit of `moments`. Settings are selected on `validation`.
    """

    def __init__(
        self,
        moments: Moments,
        fixed_count: int,
        class_target: np.ndarray,
        target_count: int,
        validation: ValidationCells,
    ) -> None:
        self.moments = moments
        self.class_target = class_target
        self.validation = validation
        self.fixed_count = fixed_count
        self.target_sizes = np.bincount(class_target, moments.sizes, target_count)
        self.informative_features = select_informative_features(moments, self.fixed_count)
        self.compute_projection = cache(self._compute_projection)
        self._solve_axes = cache(self._compute_weighted_axes)
        self._get_fixed_basis = cache(self._compute_fixed_basis)
        self._reduce_moments = cache(self._compute_reduced_moments)

    def compute_origin(self, settings: ReadoutSettings) -> np.ndarray:
        """Compute the vector that is subtracted from the read-out's input before projection.

        This is the training mean if the projection has an effective rank of at least `MIN_EFFECTIVE_RANK`. Otherwise
        the mean is offset along the axis of lowest non-zero variance, so that normalization to unit length preserves
        the magnitude of an effect.
        """
        projection = self.compute_projection(settings).astype(np.float64)
        variances, axes = np.linalg.eigh(projection.T @ self.moments.within @ projection)
        effective_rank = variances.sum() ** 2 / (np.sum(variances**2) or 1)
        distance = _ORIGIN_OFFSET * np.sqrt(max(0, 1 - effective_rank / MIN_EFFECTIVE_RANK) * variances[-1])
        weakest_axis = axes[:, np.flatnonzero(variances > 1e-5 * variances[-1])[:1]].sum(1)
        return (self.moments.mean - distance * weakest_axis @ np.linalg.pinv(projection, 1e-6)).astype(np.float32)

    def score_signal(self, settings: ReadoutSettings) -> float:
        """Score how much better a cell matches its own target's mean than a random target's, in standard deviations."""
        projection = self.compute_projection(settings)
        embedded = self.validation.values @ projection - self.moments.mean @ projection
        target_sums = sum_by_group(self.moments.by_unit @ projection, self.class_target, len(self.target_sizes))
        expected = (target_sums / np.maximum(self.target_sizes, 1)[:, None])[self.validation.target]
        null_std = np.sqrt(np.sum((embedded.T @ embedded) * (expected.T @ expected)))
        return float(np.sum(embedded * expected) / (null_std or 1))

    def choose_regularization(self, alpha: float) -> ReadoutSettings:
        """Select the screening of the fixed features, and then the ridge and rank, without the network."""
        settings = ReadoutSettings(alpha)
        if not len(self.validation.values):
            return settings
        if 0 < len(self.informative_features) <= self.fixed_count - _MIN_SCREENED_OUT_COUNT:
            # Screening discards features, so it needs clear evidence of a gain.
            screened = replace(settings, screened=True)
            min_signal = (1 + _MIN_SCREENING_GAIN) * self.score_signal(settings)
            if self.score_signal(screened) > max(min_signal, _MIN_SIGNAL_STANDARD_ERRORS * self._standard_error):
                settings = screened
        trials = (replace(settings, ridge=ridge, rank=rank) for ridge, rank in product(_RIDGES, _RANKS))
        return max(trials, key=self.score_signal)

    def choose_network_ridge(self, settings: ReadoutSettings, min_gain: float) -> tuple[ReadoutSettings, float | None]:
        """Add the network if it raises the signal by `min_gain` and by a standard error; also return the gain."""
        if not len(self.validation.values):
            return settings, None
        trials = (replace(settings, network_ridge=ridge, rank=rank) for ridge, rank in product(_NETWORK_RIDGES, _RANKS))
        best = max(trials, key=self.score_signal)
        baseline_signal = self.score_signal(settings)
        increase = self.score_signal(best) - baseline_signal
        gain = increase / max(baseline_signal, self._standard_error)
        return best if gain > min_gain and increase > self._standard_error else settings, gain

    def choose_alpha(self, settings: ReadoutSettings, score_mixing: Callable[[ReadoutSettings], float]) -> AlphaChoice:
        """Select alpha by the trade-off between signal and mixing."""
        if not len(self.validation.values):
            return AlphaChoice(settings.alpha, "No cells are held out.", [])
        trials = [replace(settings, alpha=alpha) for alpha in ALPHAS]
        return choose_alpha(
            [AlphaTrial(trial.alpha, self.score_signal(trial), score_mixing(trial)) for trial in trials]
        )

    @property
    def _standard_error(self) -> float:
        """The standard error of `score_signal` if no target has an effect."""
        return len(self.validation.values) ** -0.5

    def _compute_fixed_basis(self, screened: bool) -> np.ndarray:
        """Compute a (fixed feature, axis) basis of unit-variance axes."""
        features = np.arange(self.fixed_count)
        if screened:
            # The first of the other features fill any remaining dimensions, so that `zc` does not collapse.
            others = np.setdiff1d(features, self.informative_features)
            features = np.r_[self.informative_features, others[: max(0, DIMENSIONS - len(self.informative_features))]]
        axes = compute_standard_basis(self.moments.select_features(features))
        basis = np.zeros((self.fixed_count, axes.shape[1]))
        basis[features] = axes
        return basis

    def _compute_reduced_moments(self, screened: bool, uses_network: bool) -> tuple[np.ndarray, Moments]:
        """Return a (feature, axis) basis of unit-variance axes, the network's last, and the moments in that basis."""
        network_basis = np.diag(1 / self.moments.std[self.fixed_count :])
        basis = block_diag(self._get_fixed_basis(screened), network_basis[:, : None if uses_network else 0])
        return basis, self.moments.project(basis)

    def _compute_weighted_axes(self, settings: ReadoutSettings, uses_genes: bool) -> _WeightedAxes:
        basis, moments = self._reduce_moments(settings.screened, settings.network_ridge is not None)
        ridge = settings.ridge / compute_feature_relevance(moments)
        if settings.network_ridge is not None:
            ridge[self.fixed_count - len(self.moments.mean) :] = settings.network_ridge
        noise = moments.within + settings.alpha * moments.nuisance
        discriminants = compute_discriminant_axes(moments, noise + np.diag(ridge), DIMENSIONS)
        between = discriminants.T @ moments.between @ discriminants
        signal = None
        if uses_genes:
            signal = estimate_gene_covariance(moments.means @ discriminants, moments.sizes, self.class_target)
        cell_count = np.median(self.target_sizes[self.target_sizes > 0]) / 2
        axes, weights = compute_reliability_weights(
            between if signal is None else signal, discriminants.T @ noise @ discriminants, cell_count
        )
        within = discriminants.T @ moments.within @ discriminants
        return _WeightedAxes(basis @ discriminants, np.diag(between), within, axes, weights)

    def _compute_projection(self, settings: ReadoutSettings, uses_genes: bool = True) -> np.ndarray:
        """Compute the (feature, 64) projection. Without `uses_genes`, it ignores which guides share a gene."""
        solution = self._solve_axes(replace(settings, rank=None), uses_genes)
        axes = solution.axes * solution.weights
        if settings.rank is not None:
            axes *= compute_noise_taper(solution.eigenvalues, settings.rank)[:, None]
        # The floor applies in the coordinates in which the noise is white.
        directions, weights, _ = np.linalg.svd(np.linalg.solve(solution.axes, axes))
        axes = solution.axes @ directions * np.maximum(weights, _MIN_RELATIVE_WEIGHT * (weights.max() or 1))
        axes /= np.sqrt(np.sum(axes * (solution.within @ axes))) or 1
        return (solution.discriminants @ axes[:, ::-1] @ make_rotation_matrix()[-len(axes) :]).astype(np.float32)
