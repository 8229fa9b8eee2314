"""Engineered features of a crop that are invariant to flips and quarter rotations."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

RING_COUNT = 7
_RING_MAX_RADIUS = 0.75
_RING_MAP_NAMES = ("intensity", "fine_texture", "coarse_texture")
_MOMENT_NAMES = ("spread", "offset", "elongation")
_WINDOW_SIGMAS = {"inner": 0.22, "outer": 0.45}
_BLUR_SIGMAS = (0.8, 2.0)
_MIN_WEIGHT = 1e-7
_CPU_CHUNK_SIZE = 64


def list_feature_names(channels: Sequence[str]) -> list[str]:
    """List the name of each column that `EngineeredFeatures` returns. Ring 0 is the center of the crop."""
    ring_names = [
        f"{channel}_{kind}_ring{ring}" for kind in _RING_MAP_NAMES for channel in channels for ring in range(RING_COUNT)
    ]
    moment_names = [
        f"{channel}_{name}_{window}" for channel in channels for window in _WINDOW_SIGMAS for name in _MOMENT_NAMES
    ]
    pair_names = [f"{a}_{b}_correlation_{window}" for window in _WINDOW_SIGMAS for a, b in combinations(channels, 2)]
    return ring_names + moment_names + pair_names


def make_pixel_grid(size: int) -> tuple[Tensor, Tensor]:
    """Return the flattened row and column coordinates of the pixels, scaled to the range -1 to 1."""
    axis = (torch.arange(size) - (size - 1) / 2) / (size / 2)
    return axis.repeat_interleave(size), axis.repeat(size)


def make_ring_weights(size: int, ring_count: int, max_radius: float) -> Tensor:
    """Return (pixel, ring) weights that average over Gaussian rings, evenly spaced from 0 to `max_radius`."""
    radius = torch.hypot(*make_pixel_grid(size))
    spacing = max_radius / (ring_count - 1)
    log_weights = -2 * ((radius[:, None] - spacing * torch.arange(ring_count)) / spacing) ** 2
    return truncate_weights(log_weights.softmax(0))


def truncate_weights(weights: Tensor) -> Tensor:
    """Set negligible weights to zero, because arithmetic on denormal numbers is very slow on a CPU."""
    return torch.where(weights < _MIN_WEIGHT, 0, weights)


def make_blur_matrix(size: int, sigma: float) -> Tensor:
    """Return the matrix that applies a Gaussian blur of `sigma` pixels along one axis."""
    axis = torch.arange(size)
    return truncate_weights((-0.5 * ((axis[:, None] - axis) / sigma) ** 2).softmax(1))


def compute_pair_correlations(covariance: Tensor, pairs: Tensor) -> Tensor:
    """Convert (cell, channel, channel) covariances to the correlations of the (2, pair) channel indices."""
    scale = (covariance.diagonal(dim1=1, dim2=2) + 1e-6).rsqrt()
    return (covariance * scale[:, None] * scale[:, :, None])[:, *pairs]


def split_for_cache(pixels: Tensor) -> Sequence[Tensor]:
    """Split a batch into chunks that fit in a CPU's cache, which doubles the speed. A GPU takes the whole batch."""
    if pixels.device.type != "cpu" or torch.compiler.is_compiling():
        return [pixels]
    return pixels.split(_CPU_CHUNK_SIZE)


class EngineeredFeatures(nn.Module):
    """Ring means of intensity and of two band-pass magnitudes, second moments, and channel correlations.

    Pixel weights are stored as (weight, pixel), and filters together with their transposes, because matrix products
    on a CPU are three times as fast in those layouts.
    """

    ring_weights: Tensor
    blur_matrices: Tensor
    window_weights: Tensor
    moment_weights: Tensor
    channel_pairs: Tensor

    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__()
        self.feature_count = len(list_feature_names([""] * channel_count))
        y, x = make_pixel_grid(size)
        squared_radius = y**2 + x**2
        windows = torch.stack([(-squared_radius / (2 * sigma**2)).softmax(0) for sigma in _WINDOW_SIGMAS.values()])
        windows = truncate_weights(windows)
        monomials = torch.stack([torch.ones_like(y), y, x, squared_radius, y**2 - x**2, 2 * y * x])
        blurs = [make_blur_matrix(size, sigma) for sigma in _BLUR_SIGMAS]
        self.register_constants(
            ring_weights=make_ring_weights(size, RING_COUNT, _RING_MAX_RADIUS).T,
            blur_matrices=torch.cat([torch.stack([blur, blur.T]) for blur in blurs]),
            window_weights=windows,
            moment_weights=(windows[:, None] * monomials).flatten(0, 1),
            channel_pairs=torch.triu_indices(channel_count, channel_count, 1),
        )

    def register_constants(self, **constants: Tensor) -> None:
        """Register buffers that move with the module and are not stored in a run."""
        for name, value in constants.items():
            self.register_buffer(name, value.contiguous(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map float32 (cell, channel, y, x) pixels, whose background is near 0, to (cell, feature)."""
        chunks = []
        for chunk in split_for_cache(pixels):
            fine, coarse = (vertical @ (chunk @ horizontal) for vertical, horizontal in self.blur_matrices.split(2))
            chunks.append(torch.cat([block.flatten(1) for block in self.measure_blocks(chunk, fine, coarse)], 1))
        return torch.cat(chunks)

    def measure_blocks(self, pixels: Tensor, fine: Tensor, coarse: Tensor) -> list[Tensor]:
        """Measure each block of features. `fine` and `coarse` are `pixels` blurred by the two `_BLUR_SIGMAS`."""
        flat = pixels.flatten(2)
        # The square root reduces the skew of a band's magnitude.
        bands = (pixels - fine, coarse - fine)
        textures = [F.linear(band.abs_().flatten(2), self.ring_weights).sqrt() for band in bands]

        sums = F.linear(flat.clamp(min=0), self.moment_weights).unflatten(2, (len(_WINDOW_SIGMAS), -1))
        y, x, squared_radius, axial, diagonal = (sums[..., 1:] / (sums[..., :1] + 1e-4)).unbind(-1)
        variance = (squared_radius - y**2 - x**2).clamp(min=0)
        elongation = torch.hypot(axial - y**2 + x**2, diagonal - 2 * y * x) / (variance + 1e-4)
        moments = torch.stack([variance.sqrt(), torch.hypot(y, x), elongation], dim=-1)

        correlations = []
        for window in self.window_weights:
            centered = (flat - (flat @ window)[..., None]).mul_(window.sqrt())
            correlations.append(compute_pair_correlations(centered @ centered.mT, self.channel_pairs))
        return [F.linear(flat, self.ring_weights), *textures, moments, *correlations]
