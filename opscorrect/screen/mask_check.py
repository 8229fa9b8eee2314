"""Checks the table's centres against the segmentation masks, and measures the cells in them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import bdtr

from opscorrect.cells.identity import group_row_indices
from opscorrect.errors import InputError
from opscorrect.io.images import Image
from opscorrect.progress import map_in_threads
from opscorrect.screen.masks import LabelRegion, read_label_region

WINDOW_SIZE = 1536
MAX_EXHAUSTIVE_PIXEL_COUNT = 1 << 26
"""If a screen's masks have more pixels, one tile of each well is checked instead of every tile."""
_MIN_CELL_COUNT = 3
_MIN_AGREEMENT = 0.6
_EXPECTED_AGREEMENT = 0.9
_SIGNIFICANCE_LEVEL = 1e-3
_CHANCE_AGREEMENT = 0.25
"""A centre matches a centroid within a radius in which a random point finds one with at most this probability."""
_MAX_RADIUS_IN_DIAMETERS = 0.75
_COMMON_FACTORS = (2.0, 4.0, 0.5, 0.25)
_OVERRIDE_HINT = "If the table is right, name the right masks with --masks, or pass --masks none."


@dataclass(frozen=True)
class _Agreement:
    """Of `cell_count` centres, how many lie on the object with their label, and how many match any object."""

    cell_count: int
    label_count: int
    object_count: int
    mask_path: str

    @property
    def has_mask_labels(self) -> bool:
        return self.cell_count >= _MIN_CELL_COUNT and self.label_count >= _MIN_AGREEMENT * self.cell_count


def read_window(image: Image, centers: np.ndarray) -> tuple[LabelRegion, np.ndarray]:
    """Read the labels around the cell nearest the middle of `centers`, and return which centres they cover."""
    distances = np.abs(centers - np.median(centers, axis=0))
    middle = centers[np.lexsort((distances[:, 1], distances[:, 0]))[0]]
    start = np.clip(middle.astype(int) - WINDOW_SIZE // 2, 0, np.maximum(np.subtract(image.shape, WINDOW_SIZE), 0))
    stop = np.minimum(start + WINDOW_SIZE, image.shape)
    region = read_label_region(image, slice(start[0], stop[0]), slice(start[1], stop[1]))
    return region, np.all((centers >= start - 0.5) & (centers <= stop), axis=1)


def _measure_agreement(image: Image, centers: np.ndarray, labels: np.ndarray) -> _Agreement:
    region, is_covered = read_window(image, centers)
    centers = centers[is_covered]
    values = region.labels[region.to_mask_indices(centers[:, 0], 0), region.to_mask_indices(centers[:, 1], 1)]
    path = region.mask.array.path
    if region.is_binary:  # Cells that touch are one region, whose centroid is that of none of them.
        return _Agreement(len(centers), 0, int(np.count_nonzero(values)), path)
    is_on_label = (values == labels[is_covered]) & (values > 0)
    if is_on_label.sum() >= _EXPECTED_AGREEMENT * len(centers):
        return _Agreement(len(centers), int(is_on_label.sum()), int(is_on_label.sum()), path)
    objects = region.measure_objects()
    if objects.empty:
        return _Agreement(0, 0, 0, path)
    area_per_object = region.labels.size * np.prod(region.mask.scale) / len(objects)
    diameter = 2 * np.sqrt(objects["area"].median() / np.pi)
    radius = min(np.sqrt(_CHANCE_AGREEMENT * area_per_object / np.pi), _MAX_RADIUS_IN_DIAMETERS * diameter)
    distances, nearest = KDTree(objects[["y", "x"]]).query(centers)
    is_near = distances <= radius
    is_on_label |= is_near & (objects.index.to_numpy()[nearest] == labels[is_covered])
    return _Agreement(len(centers), int(is_on_label.sum()), int((is_on_label | is_near).sum()), path)


def check_centers(
    cells: pd.DataFrame, images: list[Image], image_indices: np.ndarray, aliases: dict[str, str], check_all: bool
) -> None:
    """Refuse a table whose centres are not on the objects of the masks.

    Parameters
    ----------
    cells
        The table, with `y`, `x` and `label`. The labels need not be those of the masks.
    images, image_indices
        The images, and each cell's index among them; -1 for a cell that is left out.
    aliases
        The user's name for the column of each role.
    check_all
        Whether to check every tile, however large the screen is.

    Raises
    ------
    InputError
        If the centres have swapped axes or other units, or a mask is not that of the table's cells.
    """
    samples = _sample_images(cells, images, image_indices, check_all)
    centers = cells[["y", "x"]].to_numpy(np.float64)
    labels = cells["label"].to_numpy()
    agreements = map_in_threads(
        "Checking masks", lambda sample: _measure_agreement(sample[0], centers[sample[1]], labels[sample[1]]), samples
    )
    # If the labels are those of the masks on most tiles, an object with another label is another cell.
    uses_labels = 2 * sum(agreement.has_mask_labels for agreement in agreements) >= max(len(agreements), 1)
    counts = np.array([(a.cell_count, a.label_count if uses_labels else a.object_count) for a in agreements])
    is_poor = [match_count < _MIN_AGREEMENT * cell_count for cell_count, match_count in counts]
    if not any(is_poor):
        return
    # Tiles with few cells are evidence only together.
    total_count, total_match_count = counts.sum(axis=0)
    is_screen_wrong = total_match_count < _MIN_AGREEMENT * total_count and _is_significant(*counts.sum(axis=0))
    for index in sorted(np.flatnonzero(is_poor), key=lambda index: -counts[index, 0]):
        image, rows = samples[index]
        cell_count, match_count = counts[index]
        if cell_count >= _MIN_CELL_COUNT:
            _check_transformations(image, centers[rows], labels[rows], aliases)
        if is_screen_wrong or _is_significant(cell_count, match_count):
            raise InputError(
                f"Only {match_count:,} of {cell_count:,} centres ({aliases['y']}, {aliases['x']}) lie on their "
                "cells in "
                f"the mask {agreements[index].mask_path}. Either the centres are not in pixels of {image.path}, or the "
                f"mask is of other cells. {_OVERRIDE_HINT}"
            )


def _is_significant(cell_count: int, match_count: int) -> bool:
    return bool(bdtr(match_count, cell_count, _EXPECTED_AGREEMENT) < _SIGNIFICANCE_LEVEL)


def _sample_images(
    cells: pd.DataFrame, images: list[Image], image_indices: np.ndarray, check_all: bool
) -> list[tuple[Image, np.ndarray]]:
    if not any(image.masks for image in images):
        return []
    samples = [(images[index], rows) for index, rows in group_row_indices(image_indices).items() if images[index].masks]
    if check_all or sum(np.prod(image.shape) for image, _ in samples) <= MAX_EXHAUSTIVE_PIXEL_COUNT:
        return samples
    plates, wells = (cells[role].cat.codes.to_numpy() for role in ("plate", "well"))
    samples_by_well = defaultdict(list)
    for image, rows in samples:
        samples_by_well[plates[rows[0]], wells[rows[0]]].append((image, rows))
    return [max(well_samples, key=lambda sample: len(sample[1])) for well_samples in samples_by_well.values()]


def _check_transformations(image: Image, centers: np.ndarray, labels: np.ndarray, aliases: dict[str, str]) -> None:
    """Raise an error that names the exchange of axes or the factor under which the centres fit the mask, if any."""
    if _fits_mask(image, centers[:, ::-1], labels):
        raise make_swapped_axes_error(aliases, "lie on their masks")
    factors = {image.masks[0].scale[1]: "pixels of the mask, which has another resolution"}
    if image.pixel_size:
        factors[1 / image.pixel_size[1]] = "micrometres"
    for factor in dict.fromkeys((*factors, *_COMMON_FACTORS)):
        if factor != 1 and _fits_mask(image, centers * factor, labels):
            raise make_units_error(aliases, factor, factors.get(factor, "pixels of another resolution"), "their masks")


def _fits_mask(image: Image, centers: np.ndarray, labels: np.ndarray) -> bool:
    if np.all(centers <= image.shape, axis=1).mean() < _EXPECTED_AGREEMENT:
        return False
    agreement = _measure_agreement(image, centers, labels)
    return agreement.cell_count >= _MIN_CELL_COUNT and (
        agreement.object_count >= _EXPECTED_AGREEMENT * agreement.cell_count
    )


def make_swapped_axes_error(aliases: dict[str, str], evidence: str) -> InputError:
    y_name = aliases["y"]
    x_name = aliases["x"]
    return InputError(
        f"Rows and columns look swapped: the cells {evidence} only if {x_name} is the row and {y_name} the column. "
        f"Pass --column y={x_name} --column x={y_name}."
    )


def make_units_error(aliases: dict[str, str], factor: float, unit: str, reference: str) -> InputError:
    return InputError(
        f"The centres {aliases['y']} and {aliases['x']} fit {reference} only if multiplied by {factor:.6g}, so their "
        f"units appear to be {unit}. Convert them to pixels of the image, or name such columns with --column y=NAME "
        "--column x=NAME."
    )
