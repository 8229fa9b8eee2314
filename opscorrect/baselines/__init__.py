"""Comparison methods. Each is fitted to a `BaselineContext`, and returns a function that embeds a batch of cells."""

from collections.abc import Callable
from functools import partial

from opscorrect.baselines import linear, networks
from opscorrect.baselines.context import BaselineContext, Embedder

FEATURE_BASELINES: dict[str, Callable[[BaselineContext], Embedder]] = {
    "features": linear.fit_principal_components,
    "by_well": linear.fit_batch_standardization,
    "tvn": linear.fit_typical_variation,
    "harmony": linear.fit_harmony,
    "projection": linear.fit_discriminants,
}
IMAGE_BASELINES: dict[str, Callable[[BaselineContext], Embedder]] = {
    "vae": partial(networks.train_autoencoder, kind="vae"),
    "ivae": partial(networks.train_autoencoder, kind="ivae"),
    "mcvae": partial(networks.train_autoencoder, kind="mcvae"),
    "paper0": partial(networks.train_paper_loss, alpha=0.0),
    "paper1": partial(networks.train_paper_loss, alpha=1.0),
}
BASELINES = FEATURE_BASELINES | IMAGE_BASELINES
