"""Baselines that train a network, with the run's encoder (`small` for filters), schedule and seed."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.baselines.context import BaselineContext, Embedder
from opscorrect.datasets.samplers import GeneSampler
from opscorrect.devices import use_mixed_precision
from opscorrect.model.decoder import Decoder, Gaussian
from opscorrect.model.encoders import ENCODERS
from opscorrect.model.losses import compute_invariance_loss, compute_log_affinity, compute_supcon_loss
from opscorrect.model.scbd import DIMENSIONS, PaperSCBD
from opscorrect.runs.recipes import CELLS_PER_TARGET, Recipe, choose_recipe, use_seed
from opscorrect.training.auxiliary import make_uniform_sampler, train_auxiliary_model

# The best rates for the small encoder on simulated screens, in a search from 1e-4 to 1e-2 by factors of about 3.
_LEARNING_RATES = {"paper": 3e-4, "vae": 1e-2, "ivae": 3e-3, "mcvae": 1e-2}
_HIDDEN_COUNT = 256
_ENV_CODE_LENGTH = 16
_MAX_LOG_VARIANCE = 8
_COVARIANCE_RIDGE = 1e-2


def _choose_recipe(name: str, context: BaselineContext, learning_rate: float | None) -> Recipe:
    """Take the run's schedule, unless it has no steps or is the default one of the filters."""
    cell_count = int(context.is_training.sum())
    schedule = context.recipe
    if not schedule.steps or (schedule.filter_count and schedule.early_stopping):
        schedule = choose_recipe("default", cell_count)
    return choose_recipe(
        name,
        cell_count,
        encoder=_get_encoder_name(context),
        batch_size=schedule.batch_size,
        steps=schedule.steps,
        seed=context.recipe.seed,
        learning_rate=learning_rate,
    )


def _get_encoder_name(context: BaselineContext) -> str:
    return "small" if context.recipe.filter_count else context.recipe.encoder


def train_paper_loss(context: BaselineContext, alpha: float) -> Embedder:
    """Train `zc` of the paper's recipe. Its `zs` never changes `zc`, and is omitted."""
    loader = context.loader
    labels = context.labels
    recipe = _choose_recipe(
        "paper", context, _LEARNING_RATES["paper"] if _get_encoder_name(context) == "small" else None
    )
    model = recipe.build_model(*loader.input_shape, loader.device)
    assert isinstance(model, PaperSCBD)
    rows = np.flatnonzero(context.is_training)
    target = loader.to_index_tensor(labels.target)
    target_count = recipe.batch_size // CELLS_PER_TARGET
    sampler = GeneSampler(labels.env[rows], labels.target[rows], target_count, CELLS_PER_TARGET)

    def embed_crops(crops: Tensor) -> Tensor:
        features = model.run_backbone(model.content_backbone, model.normalize_pixels(crops))
        return F.normalize(model.content_head(features))

    def compute_loss(cell_indices: Tensor, crops: Tensor) -> Tensor:
        log_affinity = compute_log_affinity(embed_crops(crops))
        invariance = compute_invariance_loss(log_affinity, context.env[cell_indices])
        return compute_supcon_loss(log_affinity, target[cell_indices]) + alpha * invariance

    description = f"Training with the paper's loss at alpha {alpha:g}"
    train_auxiliary_model(description, model, recipe, loader, lambda rng: rows[sampler(rng)], compute_loss)
    return lambda batch: embed_crops(batch.inputs)


class _Autoencoder(nn.Module):
    """A variational autoencoder, whose embedding is the posterior mean of its first latent block.

    `vae` has one block, with a standard prior. The others have two, and the prior of the first has a mean for each
    target. In `ivae` (Khemakhem et al. 2020), the prior of the second has a mean for each environment. In `mcvae`
    (Wang et al. 2023), the decoder receives the environment, controls are decoded from the second block alone while
    their first is shrunk to zero, and dependence between the blocks is penalized.
    """

    def __init__(self, context: BaselineContext, kind: str) -> None:
        super().__init__()
        self.context = context
        self.kind = kind
        labels = context.labels
        self.target = context.loader.to_index_tensor(labels.target)
        self.is_control = context.loader.to_float_tensor(labels.is_control)
        channel_count, size = context.loader.input_shape
        latent_count = DIMENSIONS if kind == "vae" else 2 * DIMENSIONS
        env_code_length = _ENV_CODE_LENGTH if kind == "mcvae" else 0
        self.backbone = ENCODERS[_get_encoder_name(context)](channel_count, size)
        self.posterior = nn.Sequential(
            nn.BatchNorm1d(self.backbone.feature_count),
            nn.Linear(self.backbone.feature_count, _HIDDEN_COUNT),
            nn.GELU(),
            nn.Linear(_HIDDEN_COUNT, 2 * latent_count),
        )
        self.decoder = Decoder(latent_count + env_code_length, channel_count, size)
        self.likelihood = Gaussian(channel_count)
        self.target_means = nn.Parameter(torch.zeros(len(labels.target_names), DIMENSIONS))
        self.env_means = nn.Parameter(torch.zeros(len(labels.env_names), DIMENSIONS))
        self.env_codes = nn.Embedding(len(labels.env_names), env_code_length)

    def encode_pixels(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return the posterior mean and log variance, each of shape (cell, block, dimension)."""
        features = self.context.model.run_backbone(self.backbone, pixels)
        return self.posterior(features).unflatten(1, (2, -1, DIMENSIONS)).unbind(1)

    def compute_loss(self, cell_indices: Tensor, crops: Tensor) -> Tensor:
        pixels = self.context.scale_pixels(crops)
        env = self.context.env[cell_indices]
        mean, log_variance = self.encode_pixels(pixels)
        variance = log_variance.clamp(max=_MAX_LOG_VARIANCE).exp()
        prior_mean = torch.zeros_like(mean)
        if self.kind != "vae":
            prior_mean[:, 0] = self.target_means[self.target[cell_indices]]
        if self.kind == "ivae":
            prior_mean[:, 1] = self.env_means[env]
        divergence = ((mean - prior_mean) ** 2 + variance - log_variance - 1) / 2
        latent = mean + (variance + 1e-12).sqrt() * torch.randn_like(mean)
        if self.kind == "mcvae":
            is_zeroed = F.pad(self.is_control[cell_indices, None], (0, 1))[..., None]
            latent = latent * (1 - is_zeroed)
            divergence = torch.lerp(divergence, mean**2 + variance, is_zeroed)
        with use_mixed_precision(latent, self.context.model.autocast):
            reconstruction = self.decoder(torch.cat([latent.flatten(1), self.env_codes(env)], 1))
        loss = (self.likelihood(reconstruction, pixels) + divergence.sum((1, 2))).mean()
        return loss + _compute_mutual_information(mean) if self.kind == "mcvae" else loss


def train_autoencoder(context: BaselineContext, kind: str) -> Embedder:
    """Train the variational autoencoder `vae`, `ivae` or `mcvae`."""
    loader = context.loader
    recipe = _choose_recipe("default", context, _LEARNING_RATES[kind])
    sampler = make_uniform_sampler(np.flatnonzero(context.is_training), recipe.batch_size)
    with use_seed(recipe.seed, loader.device):
        model = _Autoencoder(context, kind)
        model.to(loader.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        train_auxiliary_model(f"Training the {kind}", model, recipe, loader, sampler, model.compute_loss)
    return lambda batch: model.encode_pixels(context.scale_pixels(batch.inputs))[0][:, 0]


def _compute_mutual_information(means: Tensor) -> Tensor:
    """Compute the Gaussian mutual information between the two blocks of (cell, block, dimension) values."""
    covariance = means.flatten(1).T.cov() + _COVARIANCE_RIDGE * torch.eye(2 * DIMENSIONS, device=means.device)
    first_block = covariance[:DIMENSIONS, :DIMENSIONS]
    second_block = covariance[DIMENSIONS:, DIMENSIONS:]
    return (first_block.logdet() + second_block.logdet() - covariance.logdet()) / 2
