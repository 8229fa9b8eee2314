"""The interface of an SCBD model, and the paper's model.

`zc` holds what predicts the perturbation, and `zs` what predicts the environment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.devices import use_mixed_precision
from opscorrect.distributed import SINGLE_PROCESS
from opscorrect.model.encoders import ENCODERS, Backbone
from opscorrect.model.features import EngineeredFeatures, list_feature_names
from opscorrect.model.losses import compute_invariance_loss, compute_log_affinity, compute_supcon_loss

DIMENSIONS = 64
_PAPER_PIXEL_SCALE = 7


class Calibration(NamedTuple):
    """Fixed statistics, with one row for each environment or, after `select_rows`, for each cell."""

    condition: Tensor
    background: Tensor
    scale: Tensor
    """`background` and `scale` put each channel's pixels on the scale that all environments share.

    For a table of features, `background` replaces a missing value.
    """
    mean: Tensor
    std: Tensor
    """`mean` and `std` standardize the output of `SCBD.extract_features`."""
    gain: Tensor
    shift: Tensor
    """`gain` and `shift` then restore the difference of the environment's condition from the others."""

    @classmethod
    def create_identity(
        cls, channel_count: int, feature_count: int, device: torch.device | None = None
    ) -> "Calibration":
        """Create the statistics of one environment that change nothing."""
        zeros = torch.zeros(1, feature_count, device=device)
        background = torch.zeros(1, channel_count, device=device)
        return cls(zeros[:, 0].long(), background, background + 1, zeros, zeros + 1, zeros + 1, zeros)

    def select_rows(self, env: Tensor) -> "Calibration":
        return Calibration(*(tensor[env] for tensor in self))


class Batch(NamedTuple):
    """The labels of a training batch, and the inputs of this rank's slice of it."""

    crops: Tensor
    """(cell, channel, y, x) in the units of the images, or (cell, column) of a table."""
    target: Tensor
    env: Tensor
    cached_features: Tensor | None = None
    """The fixed features, if they have been measured already."""


def build_head(input_count: int, hidden_count: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_count, hidden_count), nn.GELU(), nn.Linear(hidden_count, DIMENSIONS))


def compress_pixels(crops: Tensor, background: Tensor, scale: Tensor) -> Tensor:
    """Subtract `background`, divide by `scale`, and apply a signed `log1p`."""
    scaled = (crops - background[..., None, None]).div_(scale[..., None, None])
    return scaled.abs().log1p_().copysign_(scaled)


class SCBD(nn.Module):
    """The base class of all recipes. Backbones may run in bfloat16; everything after them is float32.

    `zc` is `apply_readout(compute_readout_input(extract_features(crops)))`, scaled to unit length.
    """

    terms: tuple[str, ...] = ("content", "style", "invariance")
    needs_mixed_batch = False
    """Whether `compute_losses` needs a second batch, drawn uniformly from all environments."""
    uses_statistics = False
    """Whether `zc` depends on the statistics of an environment."""
    uses_network = True
    """If False, the content backbone and head are not run, and their outputs are zeros."""
    needs_crops = True
    """Whether embedding needs the crops when the fixed features are cached."""
    engineered: EngineeredFeatures
    feature_count: int
    """The number of columns that `extract_features` returns."""
    background: Tensor
    scale: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.autocast = False
        self.ranks = SINGLE_PROCESS
        self.register_buffer("background", torch.zeros(channel_count))
        self.register_buffer("scale", torch.ones(channel_count))

    def measure_uncorrected(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixels on the scale of the whole screen, and their engineered features."""
        pixels = compress_pixels(crops, self.background, self.scale)
        return pixels, self.engineered(pixels)

    def freeze_for_inference(self) -> None:
        """Switch to evaluation mode, and round the convolutions once, as autocast would for every batch."""
        for module in self.eval().modules():
            if self.autocast and isinstance(module, nn.Conv2d):
                module.bfloat16()

    def run_backbone(self, backbone: Backbone, pixels: Tensor) -> Tensor:
        with use_mixed_precision(pixels, self.autocast):
            dtype = torch.bfloat16 if self.autocast else pixels.dtype
            return backbone(pixels.to(dtype=dtype, memory_format=torch.channels_last)).float()

    def extract_features(
        self, crops: Tensor, background: Tensor, scale: Tensor, cached_features: Tensor | None = None
    ) -> Tensor:
        """Compute the input of the content head."""
        raise NotImplementedError

    def compute_readout_input(self, features: Tensor, calibration: Calibration) -> Tensor:
        raise NotImplementedError

    def apply_readout(self, readout_input: Tensor) -> Tensor:
        return readout_input

    def embed_style(self, crops: Tensor, uncorrected: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return `zs` and the uncorrected features, which are measured unless `uncorrected` holds them."""
        raise NotImplementedError

    def list_measurement_names(self, channels: Sequence[str]) -> list[str]:
        """List the name of each column of `select_measurements`."""
        return list_feature_names(channels)

    def select_measurements(self, readout_input: Tensor, uncorrected: Tensor) -> Tensor:
        """Return the features that were not trained on labels."""
        return uncorrected

    def compute_losses(
        self, batch: Batch, mixed_batch: Batch, calibration: Calibration, augmentation_index: Tensor
    ) -> dict[str, Tensor]:
        """Compute each of `terms`, unweighted. `augmentation_index` selects one of the 8 flips and rotations."""
        raise NotImplementedError


class PaperSCBD(SCBD):
    """Makino et al. 2025: two encoders of one architecture on the same pixels, with no environment statistics."""

    def __init__(self, channel_count: int, size: int, encoder: str) -> None:
        super().__init__(channel_count)
        self.engineered = EngineeredFeatures(channel_count, size)
        self.content_backbone = ENCODERS[encoder](channel_count, size)
        self.style_backbone = ENCODERS[encoder](channel_count, size)
        self.feature_count = self.content_backbone.feature_count
        self.content_head = build_head(self.feature_count, self.feature_count)
        self.style_head = build_head(self.feature_count, self.feature_count)

    @staticmethod
    def normalize_pixels(crops: Tensor) -> Tensor:
        """Compute `(arcsinh(crops) - 7) / 7`. `torch.asinh` is several times slower on a CPU."""
        arcsinh = crops.square().add_(1).sqrt_().add_(crops.abs()).log_().copysign_(crops)
        return arcsinh.sub_(_PAPER_PIXEL_SCALE).div_(_PAPER_PIXEL_SCALE)

    def extract_features(
        self, crops: Tensor, background: Tensor, scale: Tensor, cached_features: Tensor | None = None
    ) -> Tensor:
        return self.run_backbone(self.content_backbone, self.normalize_pixels(crops))

    def compute_readout_input(self, features: Tensor, calibration: Calibration) -> Tensor:
        return self.content_head(features)

    def embed_style(self, crops: Tensor, uncorrected: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._embed_style_pixels(self.normalize_pixels(crops)), self.measure_uncorrected(crops)[1]

    def compute_losses(
        self, batch: Batch, mixed_batch: Batch, calibration: Calibration, augmentation_index: Tensor
    ) -> dict[str, Tensor]:
        pixels = self.normalize_pixels(batch.crops)
        zc = F.normalize(self.content_head(self.run_backbone(self.content_backbone, pixels)))
        zs = self._embed_style_pixels(pixels)
        content_affinity = compute_log_affinity(self.ranks.gather_rows(zc, len(batch.env)))
        style_affinity = compute_log_affinity(self.ranks.gather_rows(zs, len(batch.env)))
        return {
            "content": compute_supcon_loss(content_affinity, batch.target),
            "style": compute_supcon_loss(style_affinity, batch.env),
            "invariance": compute_invariance_loss(content_affinity, batch.env),
        }

    def _embed_style_pixels(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.style_head(self.run_backbone(self.style_backbone, pixels)))
