"""A bank of learned multi-channel filters that detect small structures at any position and rotation.

Perturbation labels are weak: a cell says almost nothing about its gene. A filter therefore has few parameters, 18 for
each channel, and everything else is fixed: rotation, whitening, contrast normalization and pooling.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.model.encoders import Backbone
from opscorrect.model.features import make_pixel_grid

_PATCH_RADIUS = 3
_RING_MAX_ORDERS = (0, 1, 3, 3)
"""The highest angular frequency on the rings of radius 0, 1, 2 and 3 pixels."""
_RING_SIGMA = 0.55
_ROTATION_COUNT = 8
_WINDOW_RADIUS = 0.625  # Relative to half the crop's side: the radius of a typical cell.
_WINDOW_EDGE_WIDTH = 0.0625
_POSITIONS_PER_MATCH = 80
_WHITENING_RIDGE = 0.002
_CHANNEL_CONTRAST_FLOOR = 0.3  # Relative to the mean over the channels.
_OUTPUT_SCALE = 10
_SPOT_OFFSET_STD = 0.8
_SPOT_SIGMA_RANGE = (0.8, 1.4)
_CPU_CHUNK_SCORE_COUNT = 1 << 22
_GPU_CHUNK_SCORE_COUNT = 1 << 29


def _make_steerable_basis() -> tuple[Tensor, Tensor]:
    """Return (function, pixel) circular harmonics, and the generator of rotations of their coefficients."""
    axis = torch.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1.0)
    radius = torch.hypot(axis[:, None], axis)
    angle = torch.atan2(axis[:, None], axis)
    functions = []
    generators = []
    for ring_radius, max_order in enumerate(_RING_MAX_ORDERS):
        ring = torch.exp(-0.5 * ((radius - ring_radius) / _RING_SIGMA) ** 2)
        functions.append(ring)
        generators.append(torch.zeros(1, 1))
        for order in range(1, max_order + 1):
            functions += [ring * (radius > 0) * wave(order * angle) for wave in (torch.cos, torch.sin)]
            generators.append(torch.tensor([[0.0, -order], [order, 0.0]]))
    return F.normalize(torch.stack(functions).flatten(1)), torch.block_diag(*generators)


class FilterBank(Backbone):
    """Output, for each filter, the sum of the fourth powers of its best cosine similarities with the cell's patches.

    Patches are centered on the pixels of a central disk. `fit_whitening` must be called before training.
    """

    basis: Tensor
    rotations: Tensor
    patch_indices: Tensor
    position_weights: Tensor
    whitening: Tensor
    bias: Tensor

    def __init__(self, channel_count: int, size: int, filter_count: int) -> None:
        super().__init__()
        self.feature_count = filter_count
        self.channel_count = channel_count
        basis, generator = _make_steerable_basis()
        angles = 2 * math.pi * torch.arange(_ROTATION_COUNT) / _ROTATION_COUNT
        rotations = [torch.block_diag(*[torch.matrix_exp(angle * generator)] * channel_count) for angle in angles]

        radius = torch.hypot(*make_pixel_grid(size))
        rows, columns = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
        is_center = radius <= radius.min().clamp(min=_WINDOW_RADIUS)
        offsets = torch.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1)
        rows, columns = ((centers[is_center, None] + offsets).clamp(0, size - 1) for centers in (rows, columns))
        window = torch.sigmoid((_WINDOW_RADIUS - radius[is_center]) / _WINDOW_EDGE_WIDTH - 1)
        self.match_count = math.ceil(len(window) / _POSITIONS_PER_MATCH)
        constants = {
            "basis": basis,
            "rotations": torch.stack(rotations),
            "patch_indices": (size * rows[:, :, None] + columns[:, None]).flatten(),
            "position_weights": window**0.25,
        }
        for name, value in constants.items():
            self.register_buffer(name, value.contiguous(), persistent=False)
        coefficient_count = channel_count * len(basis)
        self.register_buffer("whitening", torch.eye(coefficient_count))
        self.register_buffer("bias", torch.zeros(coefficient_count))
        self.filters = nn.Parameter(F.normalize(self._draw_spots()))

    @torch.no_grad()
    def fit_whitening(self, pixels: Tensor) -> None:
        """Whiten the patches of `pixels` in a way that commutes with rotation, and whiten the initial filters alike."""
        coefficients = self._project_patches(pixels).flatten(0, 1).double()
        rotations = self.rotations.double()
        mean = (rotations @ coefficients.mean(0)).mean(0)
        covariance = (rotations @ ((coefficients - mean).T @ (coefficients - mean)) @ rotations.mT).mean(0)
        covariance /= len(coefficients)
        contrast = pixels.diff(dim=3).square().mean((0, 2, 3)).nan_to_num().sqrt().clamp(min=1e-6).double()
        contrast = contrast.repeat_interleave(len(self.basis))
        variances, axes = torch.linalg.eigh(covariance / contrast / contrast[:, None])
        whitening = axes * (variances.clamp(min=0) + _WHITENING_RIDGE * variances.mean() + 1e-6).rsqrt() @ axes.T
        self.filters.copy_(F.normalize(self.filters.double() @ whitening))
        self.whitening.copy_(whitening / contrast)
        self.bias.copy_(-(whitening / contrast) @ mean)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map float32 (cell, channel, y, x) pixels to (cell, filter)."""
        bank = F.normalize(self.filters) @ self.rotations.mT
        score_count = _CPU_CHUNK_SCORE_COUNT if pixels.device.type == "cpu" else _GPU_CHUNK_SCORE_COUNT
        chunk_size = math.ceil(score_count / (_ROTATION_COUNT * self.feature_count * len(self.position_weights)))
        # Only the best matches contribute, so the gradient needs only their similarities.
        matches = (self._find_matches(chunk, bank) for chunk in pixels.split(chunk_size))
        similarities = torch.cat([(bank.transpose(0, 1) @ patches.mT).amax(1) for patches in matches], 1)
        similarities = similarities.unflatten(1, (len(pixels), self.match_count))
        return _OUTPUT_SCALE * similarities.square().square().sum(2).T

    def _draw_spots(self) -> Tensor:
        """Draw the coefficients of filters that have one Gaussian spot in each channel, near their center."""
        shape = (self.feature_count, self.channel_count, 1, 1)
        axis = torch.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1.0)
        y, x = _SPOT_OFFSET_STD * torch.randn(2, *shape)
        sigma = torch.empty(shape).uniform_(*_SPOT_SIGMA_RANGE)
        spots = torch.rand(shape) * torch.exp(-0.5 * ((axis[:, None] - y) ** 2 + (axis - x) ** 2) / sigma**2)
        return F.linear(spots.flatten(2), self.basis).flatten(1)

    def _project_patches(self, pixels: Tensor) -> Tensor:
        """Compute the (cell, position, coefficient) expansion of each patch in the basis."""
        planes = pixels.flatten(2).flatten(0, 1)
        patches = planes.gather(1, self.patch_indices.expand(len(planes), -1))
        patches = patches.view(len(pixels), self.channel_count, len(self.position_weights), -1)
        return F.linear(patches, self.basis).transpose(1, 2).flatten(2)

    def _normalize_patches(self, pixels: Tensor) -> Tensor:
        """Whiten each patch, nearly equalize the contrast of its channels, and scale it to its position's weight."""
        whitened = F.linear(self._project_patches(pixels), self.whitening, self.bias)
        whitened = whitened.unflatten(2, (self.channel_count, -1))
        energy = whitened.square().sum(3) + 1e-12
        gain = 1 / (energy + _CHANNEL_CONTRAST_FLOOR * energy.mean(2, keepdim=True))
        gain = (gain / (gain * energy).sum(2, keepdim=True)).sqrt() * self.position_weights[:, None]
        return whitened.mul_(gain[..., None]).flatten(2)

    @torch.no_grad()
    def _find_matches(self, pixels: Tensor, bank: Tensor) -> Tensor:
        """Select each filter's best patches of each cell, as (filter, cell and match, coefficient)."""
        patches = self._normalize_patches(pixels).flatten(0, 1)
        scores = (bank.flatten(0, 1) @ patches.T).view(_ROTATION_COUNT, self.feature_count, len(pixels), -1).amax(0)
        positions = scores.topk(self.match_count, sorted=False).indices
        positions += scores.shape[2] * torch.arange(len(pixels), device=pixels.device)[:, None]
        return patches.index_select(0, positions.flatten()).unflatten(0, (self.feature_count, -1))
