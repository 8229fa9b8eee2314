"""Chooses the side of the box around each cell."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from opscorrect.cells.identity import group_row_indices
from opscorrect.io.images import Image
from opscorrect.screen.mask_check import read_window
from opscorrect.screen.source import MAX_CROP_SIZE

CROP_IN_CELL_DIAMETERS = 1.6
CROP_IN_NUCLEUS_DIAMETERS = 3.0
MIN_DEFAULT_CROP_SIZE = 16
MAX_SPACING_CROP_SIZE = 128
"""The spacing of sparse cells says little about their size, so a crop size taken from it is limited."""
_MIN_AREA = 12
"""Smaller areas are normalised, not in pixels."""
_MASK_SAMPLE_COUNT = 4
_SPACING_IMAGE_COUNT = 50
_SPACING_CELL_COUNT = 5000


def choose_crop_size(
    cells: pd.DataFrame, aliases: dict[str, str], images: list[Image], image_indices: np.ndarray, zooms: np.ndarray
) -> tuple[int, str]:
    """Choose a box of 1.6 cell diameters, as in the paper's screen.

    Parameters
    ----------
    cells, aliases
        The cell table, and the user's name for the column of each role.
    images, image_indices
        The images, and each cell's index among them.
    zooms
        (image, 2): the number of an image's pixels in one pixel of the screen's reference size.

    Returns
    -------
    tuple of int and str
        The side in reference pixels, and the evidence for it: masks, else a column of areas, else the spacing.
    """
    rows_by_image = group_row_indices(image_indices)
    centers = cells[["y", "x"]].to_numpy()
    pixel_areas = zooms.prod(axis=1)
    evidence = []
    if masked_indices := [index for index in sorted(rows_by_image) if images[index].masks]:
        positions = {len(masked_indices) * sample // _MASK_SAMPLE_COUNT for sample in range(_MASK_SAMPLE_COUNT)}
        indices = [masked_indices[position] for position in sorted(positions)]
        regions = [read_window(images[index], centers[rows_by_image[index]])[0] for index in indices]
        areas = [region.measure_objects()["area"] / pixel_areas[i] for region, i in zip(regions, indices, strict=True)]
        array = regions[0].mask.array
        mask_name = array.path.split("/")[-2 if array.is_zarr else -1]
        evidence.append((np.concatenate(areas), "masks", "nucle" in mask_name.lower()))
    for role in ("area", "nucleus_area"):
        if (name := aliases.get(role)) in cells and cells[name].dtype.kind in "iuf":
            column_areas = (cells[name] / pixel_areas[image_indices]).dropna().to_numpy()
            evidence.append((column_areas, f"column {name}", role == "nucleus_area"))
    for object_areas, origin, is_nucleus in evidence:
        if len(object_areas) and object_areas.min() >= 0 and np.median(object_areas) >= _MIN_AREA:
            diameter = 2 * np.sqrt(np.median(object_areas) / np.pi)
            factor = CROP_IN_NUCLEUS_DIAMETERS if is_nucleus else CROP_IN_CELL_DIAMETERS
            objects = "nuclei" if is_nucleus else "cells"
            return _round_crop_size(diameter * factor), f"from the {origin}: {objects} are {diameter:.0f} across"
    densest = sorted(rows_by_image, key=lambda index: len(rows_by_image[index]))[-_SPACING_IMAGE_COUNT:]
    spacings = [_measure_spacing(centers[rows_by_image[index]] / zooms[index]) for index in densest]
    side = CROP_IN_CELL_DIAMETERS * float(np.median(np.concatenate(spacings)))
    quarter_tile = min(np.divide(images[0].shape, zooms[0])) / 4
    return _round_crop_size(min(side, MAX_SPACING_CROP_SIZE, quarter_tile)), "from the spacing of the centres"


def _measure_spacing(centers: np.ndarray) -> np.ndarray:
    """Return the distance to the third nearest centre. Cells grow in clumps, so that is about one diameter."""
    return KDTree(centers).query(centers[:_SPACING_CELL_COUNT], k=4)[0][:, 3]


def _round_crop_size(side: float) -> int:
    return int(np.clip(4 * round(side / 4), MIN_DEFAULT_CROP_SIZE, MAX_CROP_SIZE))
