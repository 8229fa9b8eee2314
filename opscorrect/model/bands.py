"""Statistics of a crop's frequency bands. They are invariant to flips and quarter rotations.

Most are normalized by the contrast of the crop itself, so they are less sensitive to exposure than intensities are.
"""

from collections.abc import Sequence
from itertools import combinations, pairwise, product

import numpy as np
import torch
from torch import Tensor, nn

from opscorrect.model.features import make_blur_matrix, make_pixel_grid, split_for_cache

_BLUR_SIGMAS = (0.6, 1.2, 2.4)
_BAND_NAMES = ("band1", "band2", "band3")
_MAP_NAMES = (*_BAND_NAMES, *(f"{band}_magnitude" for band in _BAND_NAMES), "smooth")
_STATISTIC_NAMES = ("energy", "skew", "flatness")
_PERCENTILES = {"crop": (2, 10, 25, 50, 75, 90, 98), "core": (2, 25, 50, 75, 98)}
_CORE_FRACTION = 0.3  # The side of the core, relative to that of the crop.
_QUANTILE_GRID_SIZE = 16
_WINDOW_SIGMA = 0.8
_MAX_PAIRED_CHANNEL_COUNT = 6  # The number of pairs is quadratic in the number of channels.
_VARIANCE_FLOOR = 1e-7


def _list_map_pairs(channel_count: int) -> list[tuple[int, int, int, int]]:
    """List (map, channel, map, channel) for each correlation: within a scale, and between adjacent scales."""
    channels = range(min(channel_count, _MAX_PAIRED_CHANNEL_COUNT))
    bands = range(len(_BAND_NAMES))
    magnitudes = range(len(_BAND_NAMES), 2 * len(_BAND_NAMES))
    smooth = len(_MAP_NAMES) - 1
    pairs = [(index, a, index, b) for index in range(len(_MAP_NAMES)) for a, b in combinations(channels, 2)]
    map_pairs = [*pairwise(bands), *pairwise(magnitudes), *zip(bands, magnitudes, strict=True)]
    map_pairs += [(magnitude, smooth) for magnitude in magnitudes]
    return pairs + [(first, a, second, b) for first, second in map_pairs for a, b in product(channels, repeat=2)]


def list_band_names(channels: Sequence[str]) -> list[str]:
    """List the name of each column that `BandFeatures` returns. Band 1 has the finest detail."""
    names = [f"{channel}_{band}_{name}" for name in _STATISTIC_NAMES for band in _BAND_NAMES for channel in channels]
    for region, percentiles in _PERCENTILES.items():
        names += [f"{channel}_percentile{rank}_{region}" for channel in channels for rank in percentiles]
    for first, a, second, b in _list_map_pairs(len(channels)):
        names.append(f"{channels[a]}_{_MAP_NAMES[first]}_{channels[b]}_{_MAP_NAMES[second]}_correlation")
    return names


def _sort_pixels(planes: Tensor) -> Tensor:
    """Sort the pixels of each (cell, channel) plane. On a CPU, NumPy's vectorized sort is much faster than torch's."""
    if planes.device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.from_numpy(np.sort(planes.flatten(2).numpy()))
    return planes.flatten(2).sort().values


class BandFeatures(nn.Module):
    """The distribution of three difference-of-Gaussian bands, intensity percentiles, and correlations between maps.

    The maps are the bands, their magnitudes and the smoothed image, for each channel.
    """

    blur_matrices: Tensor
    window: Tensor
    pair_indices: Tensor
    crop_ranks: Tensor
    core_ranks: Tensor

    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__()
        self.feature_count = len(list_band_names([""] * channel_count))
        self.stride = max(1, size // _QUANTILE_GRID_SIZE)
        margin = min(round(size * (1 - _CORE_FRACTION) / 2), (size - 1) // 2)
        self.core = slice(margin, size - margin)
        pixel_counts = {"crop": (size // self.stride) ** 2, "core": (size - 2 * margin) ** 2}
        blurs = torch.stack([make_blur_matrix(size, sigma) for sigma in _BLUR_SIGMAS])
        first, a, second, b = torch.tensor(_list_map_pairs(channel_count)).T
        constants = {
            "blur_matrices": torch.stack([blurs, blurs.mT], 1),
            "window": (-0.5 * (torch.hypot(*make_pixel_grid(size)) / _WINDOW_SIGMA) ** 2).softmax(0),
            "pair_indices": torch.stack([first * channel_count + a, second * channel_count + b]),
        }
        for region, percentiles in _PERCENTILES.items():
            constants[f"{region}_ranks"] = (torch.tensor(percentiles) / 100 * (pixel_counts[region] - 1)).round().long()
        for name, value in constants.items():
            # A 4-dimensional buffer would be reordered when the model is converted to channels-last.
            self.register_buffer(name, value.flatten(0, 1) if value.ndim == 4 else value, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map float32 (cell, channel, y, x) pixels to (cell, feature)."""
        return torch.cat([self._measure_chunk(chunk) for chunk in split_for_cache(pixels)])

    def _measure_chunk(self, pixels: Tensor) -> Tensor:
        levels = [pixels, *(vertical @ (pixels @ horizontal) for vertical, horizontal in self.blur_matrices.split(2))]
        bands = torch.cat([finer - coarser for finer, coarser in pairwise(levels)], 1).flatten(2)
        band_count = bands.shape[1]
        maps = torch.cat([bands, bands.abs(), levels[2].flatten(2)], 1)
        means = maps @ self.window
        maps.sub_(means[..., None]).mul_(self.window.sqrt())
        covariance = maps @ maps.mT
        variances = covariance.diagonal(dim1=1, dim2=2) + _VARIANCE_FLOOR
        first, second = self.pair_indices
        correlations = covariance[:, first, second] * (variances[:, first] * variances[:, second]).rsqrt()

        energy = variances[:, :band_count] + means[:, :band_count] ** 2
        skew = bands.pow_(3) @ self.window / energy**1.5
        flatness = means[:, band_count : 2 * band_count] * energy.rsqrt()

        blurred = levels[1]
        grid = nn.functional.adaptive_avg_pool2d(blurred, blurred.shape[-1] // self.stride)
        crop_percentiles = _sort_pixels(grid)[..., self.crop_ranks]
        core_percentiles = _sort_pixels(blurred[..., self.core, self.core])[..., self.core_ranks]
        blocks = (energy.log(), skew, flatness, crop_percentiles, core_percentiles, correlations)
        return torch.cat([block.flatten(1) for block in blocks], 1)
