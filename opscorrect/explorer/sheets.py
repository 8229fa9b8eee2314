"""Encodes crops as sprite sheets: 8-bit images with a column for each cell and a row for each channel."""

import base64
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

SHEET_CELL_COUNT = 32
MIN_BINNED_SIZE = 24
_SAMPLE_CELL_COUNT = 2048
_ESTIMATE_SHEET_COUNT = 4
_CROP_PERCENTILES = (0.5, 99.7)
_JPEG_BLOCK_SIZE = 8


@dataclass(frozen=True)
class SheetEncoder:
    """Maps each channel's range `low` to `high` onto 8 bits, by a square root that the page inverts.

    The range spans the brightest crops of the screen, and the square root keeps the precision of dim ones.
    """

    pixels: np.ndarray
    sample_slots: np.ndarray
    low: np.ndarray
    high: np.ndarray
    quality: int | None = None
    bin_size: int = 1

    @classmethod
    def from_sample(cls, pixels: np.ndarray, slots: np.ndarray, seed: int) -> "SheetEncoder":
        """Measure each channel's range in a random sample of `slots`."""
        sample_slots = np.random.default_rng(seed).permutation(slots)[:_SAMPLE_CELL_COUNT]
        lows, highs = np.stack([np.percentile(pixels[slot], _CROP_PERCENTILES, (1, 2)) for slot in sample_slots], 1)
        low = np.nanmin(lows, axis=0)
        high = np.nanmax(highs, axis=0)
        return cls(pixels, sample_slots, low, np.where(high > low, high, low + 1))

    def with_format(self, quality: int | None, is_binned: bool) -> "SheetEncoder":
        """Return an encoder of JPEG at `quality`, or of PNG. If `is_binned`, large crops are averaged in blocks."""
        bin_size = max(1, self.pixels.shape[-1] // MIN_BINNED_SIZE) if is_binned else 1
        return replace(self, quality=quality, bin_size=bin_size)

    @property
    def crop_size(self) -> int:
        """The side of an encoded crop. Pixels that do not fill a bin are dropped."""
        return self.pixels.shape[-1] // self.bin_size

    @property
    def tile_size(self) -> int:
        """The side of a padded crop. No JPEG block spans two crops."""
        return -(-self.crop_size // _JPEG_BLOCK_SIZE) * _JPEG_BLOCK_SIZE

    def estimate_bytes_per_cell(self) -> float:
        """Estimate the encoded size of one cell from the sample."""
        slots = self.sample_slots[: _ESTIMATE_SHEET_COUNT * SHEET_CELL_COUNT]
        return sum(
            len(self.encode_sheet(part)) for part in np.array_split(slots, _ESTIMATE_SHEET_COUNT) if len(part)
        ) / len(slots)

    def encode_sheet(self, slots: np.ndarray) -> str:
        """Encode the crops `slots` as one data URL."""
        size = self.crop_size
        extent = size * self.bin_size
        crops = self.pixels[slots][..., :extent, :extent].astype(np.float32)
        if self.bin_size > 1:
            crops = crops.reshape(len(slots), -1, size, self.bin_size, size, self.bin_size).mean(axis=(3, 5))
        scaled = np.nan_to_num((crops - self.low[:, None, None]) / (self.high - self.low)[:, None, None]).clip(0, 1)
        padding = (0, self.tile_size - size)
        tiles = np.pad(np.rint(255 * np.sqrt(scaled)).astype(np.uint8), ((0, 0), (0, 0), padding, padding), "edge")
        image = Image.fromarray(tiles.transpose(1, 2, 0, 3).reshape(-1, len(slots) * self.tile_size))
        buffer = io.BytesIO()
        if self.quality is None:
            image.save(buffer, "png")
        else:
            image.save(buffer, "jpeg", quality=self.quality, optimize=True)
        media_type = "image/png" if self.quality is None else "image/jpeg"
        return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"

    def describe_sheets(self) -> dict[str, Any]:
        """Return what the page needs to decode the sheets."""
        return {
            "sheet_cell_count": SHEET_CELL_COUNT,
            "crop_size": self.crop_size,
            "tile_size": self.tile_size,
            "bin_size": self.bin_size,
            "field_fraction": self.crop_size * self.bin_size / self.pixels.shape[-1],
            "is_lossy": self.quality is not None,
            "low": self.low.tolist(),
            "high": self.high.tolist(),
        }
