"""Baselines that apply a standard batch correction to the engineered features."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.linalg import eigh
from torch import Tensor

from opscorrect.baselines.context import BaselineContext, CellBatch, Embedder
from opscorrect.correction.effects import Effects
from opscorrect.errors import InputError
from opscorrect.model.default import BOUND
from opscorrect.stats.grouped import average_by_group
from opscorrect.stats.pca import PrincipalComponents

MAX_HARMONY_CELL_COUNT = 5_000_000
_TVN_PRIOR_CELL_COUNT = 100
_MIN_COMPONENT_STD = 1e-3
_DISCRIMINANT_COUNT = 10
_DISCRIMINANT_RIDGE = 0.1


def fit_principal_components(context: BaselineContext) -> Embedder:
    """Fit the principal components of the features, with no correction."""
    components = PrincipalComponents.fit(context.sample_features)
    mean = context.loader.to_float_tensor(components.mean)
    axes = context.loader.to_float_tensor(components.axes)
    return lambda batch: (batch.features - mean) @ axes


def _fit_standardizer(context: BaselineContext) -> tuple[Embedder, np.ndarray]:
    """Return a function that standardizes the features in each environment, and its result for the sample.

    Environments are compared target by target, so their mix of targets does not shift them.
    """
    sample = context.sample
    loader = context.loader
    effects = Effects.fit(context.sample_features, sample, len(context.labels.target_names) + 1)
    center, std = map(loader.to_float_tensor, effects.estimate_environments(context.sample_features, sample))

    def standardize_features(features: Tensor, env: Tensor) -> Tensor:
        return ((features - center[env]) / std[env]).clamp(-BOUND, BOUND)

    standardized = standardize_features(loader.to_float_tensor(context.sample_features), context.env[sample.rows])
    return lambda batch: standardize_features(batch.features, batch.env), standardized.cpu().numpy()


def fit_batch_standardization(context: BaselineContext) -> Embedder:
    """Fit the principal components of the features after standardizing each environment."""
    standardize_batch, standardized = _fit_standardizer(context)
    axes = context.loader.to_float_tensor(PrincipalComponents.fit(standardized).axes)
    return lambda batch: standardize_batch(batch) @ axes


def fit_discriminants(context: BaselineContext) -> Embedder:
    """Fit regularized linear discriminants of the targets after standardizing each environment."""
    standardize_batch, standardized = _fit_standardizer(context)
    is_training = context.is_training[context.sample.rows]
    values = standardized[is_training] - standardized[is_training].mean(0)
    targets, target_indices = np.unique(context.sample.target[is_training], return_inverse=True)
    means = average_by_group(values, target_indices, len(targets))
    covariance = values.T @ values / len(values) + _DISCRIMINANT_RIDGE * np.eye(values.shape[1])
    _, eigenvectors = eigh(means.T @ means, covariance)
    axes = context.loader.to_float_tensor(eigenvectors[:, -min(_DISCRIMINANT_COUNT, len(targets) - 1) :])
    return lambda batch: standardize_batch(batch) @ axes


def _compute_whitening_matrix(centered: np.ndarray) -> np.ndarray:
    """Compute the inverse square root of a covariance that is shrunk toward the identity."""
    scatter = centered.T @ centered + _TVN_PRIOR_CELL_COUNT * np.eye(centered.shape[1])
    variances, axes = np.linalg.eigh(scatter / (len(centered) + _TVN_PRIOR_CELL_COUNT))
    return axes / np.sqrt(variances) @ axes.T


def fit_typical_variation(context: BaselineContext) -> Embedder:
    """Whiten the controls, then align each environment's controls in mean and covariance (Ando et al. 2017)."""
    is_control = context.labels.is_control[context.sample.rows]
    controls = context.sample_features[is_control]
    env = context.sample.env[is_control]
    components = PrincipalComponents.fit(controls)
    scores = (controls - components.mean) @ components.axes
    std = np.maximum(scores.std(0), _MIN_COMPONENT_STD)
    whitened = scores / std
    centers = average_by_group(whitened, env, len(context.labels.env_names))
    matrices = [_compute_whitening_matrix(whitened[env == index] - center) for index, center in enumerate(centers)]
    mean, axes, env_centers, env_matrices = map(
        context.loader.to_float_tensor, (components.mean, components.axes / std, centers, np.array(matrices))
    )

    def embed_batch(batch: CellBatch) -> Tensor:
        centered = (batch.features - mean) @ axes - env_centers[batch.env]
        return (centered[:, None] @ env_matrices[batch.env])[:, 0]

    return embed_batch


def fit_harmony(context: BaselineContext) -> Embedder:
    """Run Harmony (Korsunsky et al. 2019) on the principal components of all cells at once."""
    import harmonypy

    points = np.concatenate([block for (block,) in context.embed_all_cells([fit_principal_components(context)])])
    metadata = pd.DataFrame({"env": context.labels.env.astype(str)})
    result = harmonypy.run_harmony(points, metadata, "env", verbose=False)
    corrected = context.loader.to_float_tensor(np.asarray(result.Z_corr))
    return lambda batch: corrected[batch.cell_indices]


def check_harmony(cell_count: int) -> None:
    """Raise `InputError` if Harmony is not installed, or cannot hold `cell_count` cells."""
    if not find_spec("harmonypy"):
        raise InputError("--baseline harmony requires harmonypy, which is GPL-3: pip install 'opscorrect[harmony]'.")
    if cell_count > MAX_HARMONY_CELL_COUNT:
        raise InputError(
            f"--baseline harmony accepts up to {MAX_HARMONY_CELL_COUNT:,} cells, and the input has {cell_count:,}. "
            "Select fewer with --query."
        )
