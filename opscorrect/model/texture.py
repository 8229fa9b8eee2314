"""Texture features of a crop that are invariant to flips and quarter rotations."""

from collections.abc import Sequence
from itertools import combinations, product

import torch
from torch import Tensor
from torch.nn import functional as F

from opscorrect.model.features import (
    EngineeredFeatures,
    compute_pair_correlations,
    list_feature_names,
    make_pixel_grid,
    truncate_weights,
)

_ZONES = {"centre": (0.0, 0.13), "middle": (0.3, 0.09), "edge": (0.55, 0.1)}  # Radius and sigma of each zone.
_MAP_NAMES = ("fine_energy", "coarse_energy", "fine_spots", "coarse_spots", "grain", "alignment", "radial_edges")
_MAX_PAIRED_CHANNEL_COUNT = 8  # The number of pairs is quadratic in the number of channels.


def list_texture_names(channels: Sequence[str]) -> list[str]:
    """List the name of each column that `TextureFeatures` returns. `spots` is negative for dark spots."""
    paired = channels[:_MAX_PAIRED_CHANNEL_COUNT]
    map_names = [f"{channel}_{kind}_{zone}" for kind in _MAP_NAMES for channel in channels for zone in _ZONES]
    pair_names = [f"{a}_{b}_fine_correlation_{zone}" for zone in _ZONES for a, b in combinations(paired, 2)]
    masked_names = [f"{b}_{kind}_where_{a}" for kind in ("intensity", "texture") for a, b in product(paired, repeat=2)]
    return list_feature_names(channels) + map_names + pair_names + masked_names


class TextureFeatures(EngineeredFeatures):
    """The engineered features, followed by texture features of three radial zones.

    Those are the energy and skew of two bands, the orientation of edges, and the correlation of the channels' fine
    detail. Each channel is also measured under a soft mask made from each other channel's intensity.
    """

    zone_weights: Tensor
    angular_weights: Tensor
    center_weights: Tensor
    derivative_matrices: Tensor
    texture_pairs: Tensor

    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__(channel_count, size)
        self.feature_count = len(list_texture_names([""] * channel_count))
        y, x = make_pixel_grid(size)
        radius = torch.hypot(y, x)
        angle = torch.atan2(y, x)
        zones = torch.stack([(-0.5 * ((radius - mean) / sigma) ** 2).softmax(0) for mean, sigma in _ZONES.values()])
        zones = truncate_weights(zones)
        harmonics = [zones * (radius > 0) * function(2 * angle) for function in (torch.cos, torch.sin)]
        identity = torch.eye(size)
        first_derivative = torch.gradient(identity, dim=0)[0]
        second_derivative = F.pad(identity.diff(n=2, dim=0), (0, 0, 1, 1))
        derivatives = [first_derivative, first_derivative.T, second_derivative, second_derivative.T]
        paired_count = min(channel_count, _MAX_PAIRED_CHANNEL_COUNT)
        self.register_constants(
            zone_weights=zones,
            angular_weights=torch.cat([zones, *harmonics]),
            center_weights=truncate_weights((-(radius**2) / 0.08).softmax(0)),
            derivative_matrices=torch.stack(derivatives),
            texture_pairs=torch.triu_indices(paired_count, paired_count, 1),
        )

    def measure_blocks(self, pixels: Tensor, fine: Tensor, coarse: Tensor) -> list[Tensor]:
        """Measure the blocks of `EngineeredFeatures`, and then those of texture."""
        detail = (pixels - fine).flatten(2)
        log_energies = []
        skews = []
        for band in (detail, (fine - coarse).flatten(2)):
            squared = band.square()
            energy = F.linear(squared, self.zone_weights) + 1e-5
            log_energies.append(energy.log())
            skews.append(F.linear(squared.mul_(band), self.zone_weights) / energy**1.5)
        vertical, horizontal = self.derivative_matrices[2:]
        curvature = (vertical @ (pixels @ horizontal)).abs_().flatten(2)
        grain = (F.linear(curvature, self.zone_weights) + 1e-4).log()
        return [
            *super().measure_blocks(pixels, fine, coarse),
            *log_energies,
            *skews,
            grain,
            *self._measure_edges(pixels - coarse),
            *self._measure_channel_pairs(pixels, fine, detail),
        ]

    def _measure_edges(self, high_pass: Tensor) -> list[Tensor]:
        """Measure the alignment of edges with each other and with the radius, from the structure tensor."""
        vertical, horizontal = self.derivative_matrices[:2]
        gradient_y = (vertical @ high_pass).flatten(2)
        gradient_x = (high_pass @ horizontal).flatten(2)
        products = (gradient_y * gradient_x, gradient_y.square_(), gradient_x.square_())
        xy, yy, xx = (F.linear(values, self.angular_weights).unflatten(2, (3, -1)) for values in products)
        axial = xx - yy
        diagonal = 2 * xy
        strength = (xx + yy)[:, :, 0] + 1e-5
        alignment = torch.hypot(axial[:, :, 0], diagonal[:, :, 0]) / strength
        return [alignment, (axial[:, :, 1] + diagonal[:, :, 2]) / strength]

    def _measure_channel_pairs(self, pixels: Tensor, fine: Tensor, detail: Tensor) -> list[Tensor]:
        flat = pixels[:, :_MAX_PAIRED_CHANNEL_COUNT].flatten(2)
        detail = detail[:, :_MAX_PAIRED_CHANNEL_COUNT]
        correlations = [
            compute_pair_correlations((detail * zone) @ detail.mT, self.texture_pairs) for zone in self.zone_weights
        ]
        masks = fine[:, :_MAX_PAIRED_CHANNEL_COUNT].flatten(2).clamp(min=0.02)
        masks.square_().square_().mul_(self.center_weights)
        mask_area = masks.sum(2, keepdim=True)
        return [*correlations, masks @ flat.mT / mask_area, (masks @ detail.abs().mT / mask_area).sqrt()]
