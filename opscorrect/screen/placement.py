"""The position of each cell: its centre, whether that is usable, and whether the cell occurs twice."""

import numpy as np
import pandas as pd

from opscorrect.cells.exclusions import ExclusionReasons
from opscorrect.cells.identity import group_row_indices
from opscorrect.errors import InputError, format_names
from opscorrect.io.images import Image
from opscorrect.io.tables import combine_categories
from opscorrect.progress import map_in_threads
from opscorrect.screen.cell_table import CellTable
from opscorrect.screen.mask_check import check_centers, make_swapped_axes_error, make_units_error
from opscorrect.screen.masks import compute_centroids
from opscorrect.screen.overlap import find_repeated_cells

_MAX_OUTLIER_COUNT = 5
"""This many cells may be outside their tile, or absent from its mask, without the whole table being in doubt."""
_MAX_SWAPPED_FRACTION = 0.03
_MAX_OUTSIDE_FRACTION = 0.1
_MAX_ABSENT_FRACTION = 0.25
_MIN_EXTENT_CELL_COUNT = 30
_MIN_EXTENT = 0.85
"""In pixels, the centres of that many cells reach at least this fraction of the tile's sides."""
_PIXEL_HINT = "Centres must be in pixels of the tile: name such columns with --column y=NAME --column x=NAME."


def locate_cells(
    table: CellTable, images: list[Image], image_indices: np.ndarray, exclusions: ExclusionReasons, check_all: bool
) -> None:
    """Check the table's centres, or take them from the masks, and exclude cells that are not inside their image.

    Parameters
    ----------
    table
        The cell table, which gains `y` and `x` if it lacks them.
    images, image_indices
        The images, and each cell's index among them, or -1.
    exclusions
        Gains the reasons `no_centre` and `outside_image`.
    check_all
        Whether to check the centres against every mask, however large the screen is.

    Raises
    ------
    InputError
        If the centres have swapped axes or other units, or disagree with the masks.
    """
    cells = table.cells
    has_centers = "y" in cells
    if not has_centers:
        cells["y"], cells["x"] = _read_centroids(cells["label"].to_numpy(), images, image_indices).T
    centers = cells[["y", "x"]].to_numpy(np.float64)
    exclusions.mark_rows("no_centre", ~np.isfinite(centers).all(axis=1))
    shapes = np.array([image.shape for image in images], np.int32)[image_indices]
    if has_centers:
        plates = np.where(exclusions.is_included, cells["plate"].cat.codes, -1)
        for rows in group_row_indices(plates).values():
            _check_extent(centers[rows], shapes[rows], images[image_indices[rows[0]]], table.aliases)
    exclusions.mark_rows("outside_image", ~_is_inside(centers, shapes))
    if not exclusions.is_included.any():
        raise InputError(
            f"No cell lies inside its tile ({exclusions.format_counts()}); a tile's shape is {images[0].shape}. "
            f"{_PIXEL_HINT}"
        )
    if has_centers:
        check_centers(cells, images, np.where(exclusions.is_included, image_indices, -1), table.aliases, check_all)


def _is_inside(centers: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    is_within = (centers >= -0.5) & (centers <= shapes)
    return is_within[:, 0] & is_within[:, 1]


def _check_extent(centers: np.ndarray, shapes: np.ndarray, image: Image, aliases: dict[str, str]) -> None:
    """Refuse the centres of a plate if their range shows that they are not in pixels of its tiles."""
    outside_count = np.count_nonzero(~_is_inside(centers, shapes))
    are_many_outside = outside_count > max(_MAX_OUTLIER_COUNT, _MAX_SWAPPED_FRACTION * len(centers))
    if are_many_outside and _is_inside(centers[:, ::-1], shapes).all():
        raise make_swapped_axes_error(aliases, "all fit inside their tiles")
    extent = np.array([(centers[:, axis] / shapes[:, axis]).max() for axis in (0, 1)])
    if image.pixel_size and len(centers) >= _MIN_EXTENT_CELL_COUNT:
        is_implausible = extent.max() < _MIN_EXTENT or outside_count > max(_MAX_OUTLIER_COUNT, 0.01 * len(centers))
        converted_extent = extent / image.pixel_size
        if is_implausible and converted_extent.min() >= _MIN_EXTENT and converted_extent.max() <= 1:
            raise make_units_error(aliases, 1 / image.pixel_size[1], "micrometres", "their tiles")
    if len(centers) > _MAX_OUTLIER_COUNT and centers.max() <= 1:
        raise InputError(f"The centres {aliases['y']} and {aliases['x']} are all at most 1. {_PIXEL_HINT}")
    if max(_MAX_OUTLIER_COUNT, _MAX_OUTSIDE_FRACTION * len(centers)) < outside_count:
        problem = "No cell lies inside its tile"
        if outside_count < len(centers):
            problem = f"{outside_count:,} of {len(centers):,} cells lie outside their tiles"
        raise InputError(
            f"{problem}: {aliases['y']} and {aliases['x']} reach {centers[:, 0].max():,.0f} and "
            f"{centers[:, 1].max():,.0f}, and {image.path} has the shape {image.shape}. {_PIXEL_HINT}"
        )


def _read_centroids(labels: np.ndarray, images: list[Image], image_indices: np.ndarray) -> np.ndarray:
    if unmasked_paths := [image.path for image in images if not image.masks]:
        raise InputError(
            f"The table has labels but no centres, and {unmasked_paths[0]} has no mask to find them in. "
            "Add the table of centres to --cells, name them with --column y=NAME --column x=NAME, or set --masks."
        )
    centers = np.full((len(labels), 2), np.nan)

    def read_image_centroids(item: tuple[int, np.ndarray]) -> None:
        image = images[item[0]]
        rows = item[1][labels[item[1]] >= 0]
        centers[rows] = compute_centroids(image, labels[rows])
        absent_labels = labels[rows][np.isnan(centers[rows, 0])]
        # Labels that count from 0 are row numbers, and would each select the previous object of the mask.
        is_shifted = len(rows) > 1 and np.array_equal(np.sort(labels[rows]), np.arange(len(rows)))
        if is_shifted and np.isfinite(compute_centroids(image, np.array([len(rows)]))).all():
            problem = "count from 0, and those of the mask from 1"
        elif len(absent_labels) > max(_MAX_OUTLIER_COUNT, _MAX_ABSENT_FRACTION * len(rows)):
            problem = f"include {format_names(absent_labels, 3)}, which the mask lacks"
        else:
            return
        raise InputError(
            f"The table's labels for {image.masks[0].array.path} {problem}, so they are not this mask's. Name the "
            "right masks with --masks or the right column with --column label=NAME, or add centres to the table."
        )

    map_in_threads("Reading masks", read_image_centroids, list(group_row_indices(image_indices).items()))
    return centers


def flag_positions(
    cells: pd.DataFrame, shapes: np.ndarray, image_indices: np.ndarray, boxes: np.ndarray, qc: ExclusionReasons
) -> None:
    """Mark `tile_overlap` and `tile_edge` in `qc`. `shapes` and `boxes` hold the tile and crop size of each image."""
    centers = cells[["y", "x"]].to_numpy()
    shapes = shapes.astype(np.int32)[image_indices]
    boxes = boxes.astype(np.int32)[image_indices]
    guides = cells["guide" if cells["guide"].notna().any() else "gene"].cat.codes.to_numpy()
    is_repeated = np.zeros(len(cells), bool)
    for rows in group_row_indices(combine_categories([cells["plate"], cells["well"]]).cat.codes.to_numpy()).values():
        if np.ptp(image_indices[rows]):
            is_repeated[rows] = find_repeated_cells(centers[rows], shapes[rows], image_indices[rows], guides[rows])
    qc.mark_rows("tile_overlap", is_repeated)
    starts = np.round(centers) - boxes // 2
    qc.mark_rows("tile_edge", np.any((starts < 0) | (starts + boxes > shapes), axis=1))
