"""Puts the images of a screen on one spatial scale and one intensity scale."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import pandas as pd

from opscorrect.errors import InputError
from opscorrect.io.images import Image
from opscorrect.screen.intensity import choose_intensity_factors, classify_pixel_type
from opscorrect.screen.source import PIXEL_SIZE_TOLERANCE, Source

MAX_ZOOM = 8
"""Pixel sizes that differ by more than this factor are taken to be an error of units."""
_PLACEHOLDER_PIXEL_SIZE = (1.0, 1.0)
_WINDOW_SIZE = 512
_SAMPLE_COUNT = 3
_TYPE_PREFERENCE = ("integer", "float", "byte")


def compute_zooms(images: list[Image], cell_counts: np.ndarray, source: Source) -> tuple[float | None, np.ndarray]:
    """Choose the screen's reference pixel size, and relate each image to it.

    Parameters
    ----------
    images, cell_counts
        The images, and the number of cells in each.
    source
        Its `pixel_size` is the reference if set. Otherwise the size that most cells have is.

    Returns
    -------
    tuple of float or None, and numpy.ndarray
        The reference in micrometres, and (image, 2): the number of an image's pixels in one reference pixel.
        Images that declare no size are taken to have the reference size.

    Raises
    ------
    InputError
        If sizes differ and some are undeclared or placeholders, or if they differ more than `MAX_ZOOM` times.
    """
    counts: Counter[float] = Counter()
    for image, cell_count in zip(images, cell_counts, strict=True):
        if image.pixel_size:
            counts[image.pixel_size[1]] += cell_count
    reference = source.pixel_size or max(sorted(counts), key=counts.__getitem__, default=None)
    if reference is None:
        return None, np.ones((len(images), 2))
    zooms = reference / np.array([image.pixel_size or (reference, reference) for image in images])
    zooms[np.abs(zooms - 1) <= PIXEL_SIZE_TOLERANCE] = 1
    if (zooms[:, 1] == 1).all():
        return reference, zooms
    most_different = images[int(np.abs(np.log(zooms[:, 1])).argmax())]
    assert most_different.pixel_size
    difference = (
        f"{most_different.path} declares a pixel size of {most_different.pixel_size[1]:g} micrometres, against "
        f"{reference:g} for the screen"
    )
    if np.abs(np.log(zooms)).max() > np.log(MAX_ZOOM):
        raise InputError(f"{difference}; the limit is a factor of {MAX_ZOOM}. Correct the size or its unit there.")
    undeclared = next((image for image in images if not image.pixel_size), None)
    if undeclared and source.pixel_size is None:
        raise InputError(f"{difference}, and {undeclared.path} declares none. Give its size with --pixel-size.")
    placeholder = next((image for image in images if image.pixel_size == _PLACEHOLDER_PIXEL_SIZE), None)
    if placeholder and source.pixel_size != 1:
        raise InputError(
            f"{difference}. The size of exactly 1 in {placeholder.path} is what many writers store when it is unknown. "
            "Correct the metadata or, if it is right, pass --pixel-size 1."
        )
    return reference, zooms


def get_pixel_types(image: Image) -> tuple[str, ...]:
    return tuple(classify_pixel_type(channel.planes[0].dtype) for channel in image.channels)


def read_intensity_sample(image: Image, center: np.ndarray) -> list[np.ndarray]:
    """Read a window of each channel around `center`."""
    start = np.clip(center.astype(int) - _WINDOW_SIZE // 2, 0, np.maximum(np.subtract(image.shape, _WINDOW_SIZE), 0))
    return image.read(slice(start[0], start[0] + _WINDOW_SIZE), slice(start[1], start[1] + _WINDOW_SIZE))


def measure_levels(indices: list[int], read_sample: Callable[[int], list[np.ndarray]]) -> tuple[float, ...]:
    """Return each channel's mean absolute nonzero intensity: the median over a few of the images `indices`."""
    levels = []
    for index in {indices[len(indices) * sample // _SAMPLE_COUNT] for sample in range(_SAMPLE_COUNT)}:
        # Absent chunks and padding are zero, and say nothing about the scale.
        values = [plane[np.isfinite(plane) & (plane != 0)].astype(np.float64) for plane in read_sample(index)]
        levels.append([np.abs(channel).mean() if len(channel) else np.nan for channel in values])
    return tuple(float(f"{level:.4g}") for level in pd.DataFrame(levels).median().fillna(0))


def compute_intensity_factors(
    images: list[Image], plates: np.ndarray, read_sample: Callable[[int], list[np.ndarray]], source: Source
) -> tuple[np.ndarray, list[int]]:
    """Choose the factors that bring plates of different pixel types to one intensity scale.

    Parameters
    ----------
    images, plates
        The images, and the code of each one's plate.
    read_sample
        Returns some pixels of each channel of the image with a given index. It is not called if all the images
        have the same integer types.
    source
        Its `pixel_types` and `intensity_levels` are the reference if set. Otherwise the reference is the largest
        plate of 16-bit integers, else of floats.

    Returns
    -------
    tuple of numpy.ndarray and list of int
        (image, channel): the factors; and the indices of the reference images.
    """
    groups = defaultdict(list)
    for index, (image, plate) in enumerate(zip(images, plates, strict=True)):
        groups[get_pixel_types(image), plate].append(index)
    reference_key = min(groups, key=lambda key: ([*map(_TYPE_PREFERENCE.index, key[0])], -len(groups[key]), key[1]))
    is_stored = len(source.pixel_types) == len(images[0].channels)
    reference_types = source.pixel_types if is_stored else reference_key[0]
    reference_levels = source.intensity_levels if is_stored else ()
    factors = np.ones((len(images), len(reference_types)))
    for (pixel_types, plate), indices in groups.items():
        is_reference = not is_stored and (pixel_types, plate) == reference_key
        if is_reference or (pixel_types == reference_types and "float" not in pixel_types):
            continue
        reference_levels = reference_levels or measure_levels(groups[reference_key], read_sample)
        levels = measure_levels(indices, read_sample)
        factors[indices] = choose_intensity_factors(pixel_types, levels, reference_types, reference_levels)
    return factors, groups[reference_key]
