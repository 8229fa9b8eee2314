"""Extracts and resizes the crops of one block of an image, which is read once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from skimage.transform import resize

from opscorrect.cells.identity import group_row_indices
from opscorrect.datasets.blanks import measure_zero_extent
from opscorrect.errors import InputError
from opscorrect.io.images import BLOCK_SIZE, Image
from opscorrect.screen.masks import read_label_region
from opscorrect.screen.readers.precropped import ReadyCut
from opscorrect.screen.screen import Screen

READY_CUT_BLOCK_LENGTH = 512
_BATCH_BYTES = 1 << 22
"""Smaller batches of crops leave threads waiting for the interpreter; larger ones miss the processor's cache."""
_BAND_LENGTH = 8
_MAX_FINITE_VALUE = np.finfo(np.float32).max / 2**20
"""Sums of larger values would overflow."""


@dataclass(frozen=True)
class CropBatch:
    """Finished crops, and what their source pixels showed.

    Attributes
    ----------
    pixels
        (cell, channel, y, x).
    zero_extents
        (cell, channel): values of `ZeroExtent`.
    checksums
        A value that tells a cell from one with the same id in another screen.
    """

    pixels: np.ndarray
    zero_extents: np.ndarray
    is_finite: np.ndarray
    checksums: np.ndarray


def plan_blocks(screen: Screen) -> list[np.ndarray]:
    """Return the rows of the cells of each unit of work, in the order in which their pixels are stored."""
    if screen.ready_cut:
        return [rows for _, rows in sorted(group_row_indices(screen.image_indices // READY_CUT_BLOCK_LENGTH).items())]
    y, x = (screen.cells[axis].to_numpy().clip(0).astype(np.int64) for axis in "yx")
    block_keys = (screen.image_indices.astype(np.int64) << 16) | (y // BLOCK_SIZE << 8) | x // BLOCK_SIZE
    blocks = (rows for _, rows in sorted(group_row_indices(block_keys).items()))
    return [rows[np.lexsort((x[rows], y[rows] // screen.crop))] for rows in blocks]


@dataclass(frozen=True)
class Block:
    """All that is needed to extract the crops of some cells, on any machine.

    Attributes
    ----------
    ready_cut, crop_indices
        Ready-cut crops, and the cells' indices among them. Those take the place of `centers`.
    box
        The height and width of a crop in the image's pixels.
    """

    image: Image
    centers: np.ndarray
    labels: np.ndarray
    ready_cut: ReadyCut | None
    crop_indices: np.ndarray
    box: tuple[int, int]
    size: int
    dtype: np.dtype
    intensity_factors: np.ndarray
    mask_neighbours: bool

    @classmethod
    def from_screen(cls, screen: Screen, rows: np.ndarray) -> "Block":
        """Describe the cells `rows`, which are all in one image or among the ready-cut crops."""
        ready_cut = screen.ready_cut
        crop_indices = screen.image_indices[rows]
        image_index = 0 if ready_cut else crop_indices[0]
        if ready_cut and not ready_cut.is_stacked:
            ready_cut = replace(ready_cut, files=[ready_cut.files[index] for index in crop_indices])
            crop_indices = np.arange(len(rows))
        height, width = screen.boxes[image_index].tolist()
        return cls(
            image=screen.images[image_index],
            centers=np.stack([screen.cells[axis].to_numpy()[rows] for axis in "yx"], axis=1),
            labels=screen.cells["label"].to_numpy()[rows],
            ready_cut=ready_cut,
            crop_indices=crop_indices,
            box=(height, width),
            size=screen.size,
            dtype=screen.dtype,
            intensity_factors=screen.intensity_factors[image_index],
            mask_neighbours=screen.source.mask_neighbours,
        )


def extract_crops(block: Block) -> Iterator[CropBatch]:
    """Yield the crops of `block` in order, a batch at a time."""
    step = max(1, _BATCH_BYTES // (4 * block.box[0] * block.box[1]))
    batches = [slice(start, start + step) for start in range(0, len(block.labels), step)]
    if block.ready_cut:
        starts = [length // 2 - side // 2 for length, side in zip(block.image.shape, block.box, strict=True)]
        rows, columns = (slice(start, start + side) for start, side in zip(starts, block.box, strict=True))
        for batch in batches:
            crops = block.ready_cut.read(block.crop_indices[batch])[:, :, rows, columns]
            yield _finish_crops(crops.swapaxes(0, 1), None, block)
        return
    region = _Region(block)
    for batch in batches:
        channels = (region.gather_crops(plane, batch) for plane in region.planes)
        yield _finish_crops(channels, region.find_neighbors(batch) if block.mask_neighbours else None, block)


class _Region:
    """The rectangle of an image that holds a block's crops. Beyond the image's edge, a crop is filled by mirroring."""

    def __init__(self, block: Block) -> None:
        image = block.image
        self.box = block.box
        starts = np.round(block.centers).astype(np.int64) - np.array(block.box) // 2
        self.is_inside = np.all((starts >= 0) & (starts + block.box <= image.shape), axis=1)
        rows, columns = (_mirror_indices(starts[:, axis], block.box[axis], image.shape[axis]) for axis in (0, 1))
        row_slice, column_slice = (slice(int(indices.min()), int(indices.max()) + 1) for indices in (rows, columns))
        self.rows = rows - row_slice.start
        self.columns = columns - column_slice.start
        self.planes = image.read(row_slice, column_slice)
        if self.planes[0].shape != (self.rows.max() + 1, self.columns.max() + 1):
            raise InputError(f"{image.path} changed size while it was being read. Run the same command again.")
        if block.mask_neighbours:
            label_region = read_label_region(image, row_slice, column_slice)
            self.mask = label_region.labels
            self.mask_rows = label_region.to_mask_indices(rows, 0)
            self.mask_columns = label_region.to_mask_indices(columns, 1)
            self.center_labels = self.mask[self.mask_rows[:, self.box[0] // 2], self.mask_columns[:, self.box[1] // 2]]
            # The table's labels may be other numbers than the mask's, and then say nothing about the mask.
            are_mask_labels = np.mean(self.center_labels == block.labels) >= 0.5
            self.labels = block.labels if are_mask_labels else self.center_labels

    def gather_crops(self, plane: np.ndarray, batch: slice) -> np.ndarray:
        """Return the crops of one channel as (cell, y, x)."""
        rows = self.rows[batch]
        columns = self.columns[batch]
        is_mirrored = ~self.is_inside[batch]
        if is_mirrored.all():
            crops = np.empty((len(rows), *self.box), plane.dtype)
        else:
            tops, lefts = (np.where(is_mirrored, 0, indices[:, 0]) for indices in (rows, columns))
            crops = sliding_window_view(plane, self.box)[tops, lefts]
        for index in np.flatnonzero(is_mirrored):
            # Copying whole rows and then reordering their columns is faster than indexing each pixel.
            left = columns[index].min()
            crops[index] = plane[rows[index], left : left + self.box[1]].take(columns[index] - left, 1)
        return crops

    def find_neighbors(self, batch: slice) -> np.ndarray:
        """Mark the pixels of other cells. A cell whose label is not in its crop is the one under its centre."""
        masks = self.mask[self.mask_rows[batch, :, None], self.mask_columns[batch, None, :]]
        labels = self.labels[batch]
        is_present = (masks == labels[:, None, None]).any(axis=(1, 2)) & (labels > 0)
        return (masks > 0) & (masks != np.where(is_present, labels, self.center_labels[batch])[:, None, None])


def _mirror_indices(starts: np.ndarray, length: int, image_length: int) -> np.ndarray:
    """Return (cell, length): the indices from each start on, reflected at the image's edges."""
    last = max(image_length - 1, 1)
    indices = starts[:, None] + np.arange(length)
    is_crossing = (starts < 0) | (starts + length > image_length)
    indices[is_crossing] = last - np.abs(indices[is_crossing] % (2 * last) - last)
    return indices


@cache
def _build_resize_matrix(length: int, size: int) -> np.ndarray:
    """Return the (size, length) matrix of scikit-image's anti-aliased resizing along one axis."""
    return resize(np.eye(length), (size, length), anti_aliasing=size < length).astype(np.float32)


@cache
def _split_resize_matrix(length: int, size: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Return the output rows, input rows and values of each block of the resize matrix, which is banded."""
    matrix = _build_resize_matrix(length, size)
    bands = []
    for start in range(0, size, _BAND_LENGTH):
        outputs = slice(start, start + _BAND_LENGTH)
        first, last = np.flatnonzero(matrix[outputs].any(axis=0))[[0, -1]]
        bands.append((outputs, slice(first, last + 1), matrix[outputs, first : last + 1].copy()))
    return bands


def _resize_crops(crops: np.ndarray, size: int) -> np.ndarray:
    """Resize (cell, y, x) along y a band at a time, and then along x, where there are far fewer values."""
    count, height, width = crops.shape
    crops = crops.astype(np.float32)
    resized_rows = np.empty((count, size, width), np.float32)
    for outputs, inputs, band in _split_resize_matrix(height, size):
        np.matmul(band, crops[:, inputs], out=resized_rows[:, outputs])
    return (resized_rows.reshape(-1, width) @ _build_resize_matrix(width, size).T.copy()).reshape(count, size, size)


def _finish_crops(channels: Iterable[np.ndarray], is_neighbor: np.ndarray | None, block: Block) -> CropBatch:
    """Check, mask and resize the crops one channel at a time, which stays in the processor's cache."""
    pixels = []
    zero_extents = []
    is_finite = []
    middle_rows = []
    for crops, factor in zip(channels, block.intensity_factors, strict=True):
        zero_extents.append(measure_zero_extent(crops))
        is_finite.append(np.ones(len(crops), bool))
        if crops.dtype.kind == "f":
            is_finite[-1] = (np.abs(crops) < _MAX_FINITE_VALUE).all(axis=(1, 2))
            crops = np.where(is_finite[-1][:, None, None], crops, 0)
        middle_rows.append(crops[:, block.box[0] // 2].astype(np.float64))
        if factor != 1:
            crops = crops * factor
        if is_neighbor is not None:
            crops = np.where(is_neighbor, crops.min(axis=(1, 2), keepdims=True), crops)
        if block.box != (block.size, block.size):
            crops = _resize_crops(crops, block.size)
            if block.dtype.kind != "f":
                np.rint(crops, out=crops)
        pixels.append(crops)
    checksums = (np.stack(middle_rows, axis=1) * np.arange(1, block.box[1] + 1)).sum(axis=(1, 2))
    stacked = np.ascontiguousarray(np.stack(pixels, axis=1, dtype=block.dtype, casting="unsafe"))
    return CropBatch(stacked, np.column_stack(zero_extents), np.all(is_finite, axis=0), checksums)
