"""Reading segmentation masks in the coordinates of their image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opscorrect.errors import InputError
from opscorrect.io.arrays import Array
from opscorrect.io.images import BLOCK_SIZE, Image, Mask

MASK_WORDS = (
    r"masks?|labels?|seg(?:mentations?|mented)?|objects?|cellpose|stardist|cp|cells?|nuclei|nucleus|nuclear|nuc|"
    r"cyto(?:plasm|sol)?"
)
"""A regular expression for the words with which masks are named. Stains are named with some of them too."""
_SAMPLE_SIZE = 1024
_MIN_UNIFORM_FRACTION = 0.5
"""In a label image, at least this fraction of the nonzero pixels equal their right and lower neighbours."""
_SCALE_TOLERANCE = 0.05
_BINARY_VALUES = (1, 255, 65535)


def is_label_image(array: Array, channel: int) -> bool:
    """Return whether the middle of a channel consists of regions of one value on a background of zeros."""
    rows, columns = (
        slice(max(0, (length - _SAMPLE_SIZE) // 2), (length + _SAMPLE_SIZE) // 2) for length in array.plane_shape
    )
    plane = array.read(rows, columns, [channel])[0]
    corner = plane[:-1, :-1]
    is_uniform = (corner == plane[1:, :-1]) & (corner == plane[:-1, 1:]) & (corner != 0)
    foreground_count = np.count_nonzero(corner)
    return bool(foreground_count < corner.size and is_uniform.sum() >= _MIN_UNIFORM_FRACTION * foreground_count)


def select_masks(image: Image, arrays: Sequence[Array], is_required: bool) -> tuple[Mask, ...]:
    """Return the label images among `arrays` that cover `image`, at any resolution.

    Raises
    ------
    InputError
        If `is_required` and one of them does not.
    """
    masks = []
    for array in arrays:
        if scale := _compute_mask_scale(image, array):
            masks.append(Mask(array, scale))
        elif is_required:
            raise InputError(
                f"The mask {array.path} has the size {array.plane_shape}, which does not cover {image.path} of size "
                f"{image.shape} at any resolution. Check --masks."
            )
    return tuple(masks)


def _compute_mask_scale(image: Image, array: Array) -> tuple[float, float] | None:
    if array.plane_shape == image.shape:
        return 1.0, 1.0
    scale = []
    for image_length, mask_length in zip(image.shape, array.plane_shape, strict=True):
        ratio = image_length / mask_length
        # A pyramid level is a whole factor smaller, with its size rounded in either direction.
        is_whole = ratio >= 1 / 2 and abs(image_length / max(round(ratio), 1) - mask_length) < 1
        scale.append(float(max(round(ratio), 1)) if is_whole else ratio)
    if image.pixel_size and array.pixel_size and image.pixel_size != array.pixel_size:
        is_consistent = np.allclose(np.divide(array.pixel_size, image.pixel_size), scale, rtol=_SCALE_TOLERANCE)
    else:
        is_consistent = abs(image.shape[0] / scale[1] - array.plane_shape[0]) <= 1
    return (scale[0], scale[1]) if is_consistent else None


def _is_binary(labels: np.ndarray) -> bool:
    maximum = labels.max()
    return bool(maximum in _BINARY_VALUES and not np.any((labels > 0) & (labels < maximum)))


@dataclass(frozen=True)
class LabelRegion:
    """A region of a mask at its own resolution. `origin` is its first pixel, in pixels of the mask."""

    labels: np.ndarray
    origin: np.ndarray
    mask: Mask
    is_binary: bool

    def to_mask_indices(self, coordinates: np.ndarray, axis: int) -> np.ndarray:
        """Convert image coordinates along `axis` to the indices of the nearest pixels of `labels`."""
        indices = np.floor((coordinates + 0.5) / self.mask.scale[axis]).astype(np.int64) - self.origin[axis]
        return indices.clip(0, self.labels.shape[axis] - 1)

    def measure_objects(self) -> pd.DataFrame:
        """Return the `area` and the centroid `y`, `x` of each label, in pixels of the image."""
        labels = np.ascontiguousarray(self.labels)
        # Runs of equal pixels along a row are far fewer than pixels.
        is_start = np.ones(labels.shape, bool)
        np.not_equal(labels[:, 1:], labels[:, :-1], out=is_start[:, 1:])
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=labels.size)
        values = labels.ravel()[starts]
        is_object = values > 0
        rows, columns = np.divmod(starts[is_object], labels.shape[1])
        lengths = lengths[is_object]
        codes, objects = pd.factorize(values[is_object].astype(np.int64))
        areas = np.bincount(codes, lengths)
        table = {"area": areas * math.prod(self.mask.scale)}
        for axis, coordinates in enumerate((rows, columns + (lengths - 1) / 2)):
            centroids = np.bincount(codes, lengths * (coordinates + self.origin[axis])) / areas
            scale = self.mask.scale[axis]
            table["yx"[axis]] = centroids * scale + (scale - 1) / 2
        return pd.DataFrame(table, index=objects)


def read_label_region(image: Image, rows: slice, columns: slice, number_binary: bool = True) -> LabelRegion:
    """Read the labels of a region, from the first of the image's masks that has objects in it.

    Parameters
    ----------
    image
        An image with at least one mask. brieflow writes an empty cell mask if only nuclei were segmented.
    rows, columns
        The region, in pixels of the image.
    number_binary
        Whether to number the connected regions of a binary mask.

    Returns
    -------
    LabelRegion
        The labels at the mask's resolution.
    """
    for mask in image.masks:
        bounds = [
            slice(min(int(axis_slice.start / scale), length - 1), math.ceil(axis_slice.stop / scale))
            for axis_slice, scale, length in zip((rows, columns), mask.scale, mask.array.plane_shape, strict=True)
        ]
        labels = mask.array.read(bounds[0], bounds[1], [0])[0]
        if labels.any():
            break
    is_binary = _is_binary(labels) and (mask.array.dtype in ("bool", "uint8") or labels.max() > 1)
    if is_binary and number_binary:
        from scipy import ndimage

        numbered, object_count = ndimage.label(labels, np.ones((3, 3)))
        is_binary = object_count > 1
        labels = numbered if is_binary else labels
    return LabelRegion(labels, np.array([bound.start for bound in bounds]), mask, is_binary)


def compute_centroids(image: Image, labels: np.ndarray) -> np.ndarray:
    """Return the (y, x) centroid of each of `labels`, or NaN for one that the mask lacks. Reads block by block.

    Raises
    ------
    InputError
        If the mask is binary.
    """
    # Blocks are whole pixels of the mask, so that none is counted twice.
    steps = [round(max(1, BLOCK_SIZE // scale) * scale) for scale in image.masks[0].scale]
    distinct_labels, label_indices = np.unique(labels, return_inverse=True)
    sums = np.zeros((len(distinct_labels), 3))
    for top in range(0, image.shape[0], steps[0]):
        for left in range(0, image.shape[1], steps[1]):
            region = read_label_region(image, slice(top, top + steps[0]), slice(left, left + steps[1]), False)
            maximum = region.labels.max()
            if region.is_binary and len(distinct_labels) > 1 and maximum > 1 and maximum not in distinct_labels:
                raise InputError(
                    f"{region.mask.array.path} is a binary mask, so labels cannot be found in it. Add the cells' "
                    "centres to the table."
                )
            objects = region.measure_objects().reindex(distinct_labels, fill_value=0)
            sums += np.column_stack([objects["area"], objects["area"] * objects["y"], objects["area"] * objects["x"]])
    areas = np.where(sums[:, :1] > 0, sums[:, :1], np.nan)
    return (sums[:, 1:] / areas)[label_indices]
