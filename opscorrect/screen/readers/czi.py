"""What the CZI OPS standard adds to an OME-Zarr plate: a free-text plate name, and wells merged into one image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from opscorrect.cells.identity import group_row_indices
from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.io.images import Image, ImageLocation
from opscorrect.paths import is_url

_CELL_TABLE = "cell_data.parquet"
_GLOBAL_COLUMNS = ["global_y", "global_x"]
_MIN_TILE_SEPARATION = 0.3
"""In well coordinates, the tile explains at least this fraction of the variance along one axis."""
_MIN_CELL_COUNT = 10
_MAX_LOCAL_EXTENT = 0.55
"""Tile coordinates cover at most this fraction of a side of an image that merges two tiles or more."""


def read_plate_id(store: str, all_stores: Sequence[str]) -> str | None:
    """Return the only plate of the cell table that the standard keeps beside `store`, or None."""
    directory = Path(store).parent
    if is_url(store) or not (directory / _CELL_TABLE).is_file():
        return None
    if sum(Path(other).parent == directory for other in all_stores) > 1:
        return None
    with wrap_read_errors(directory / _CELL_TABLE):
        file = pq.ParquetFile(directory / _CELL_TABLE)
        if not {"plate", "cell_uid"} <= set(file.schema_arrow.names):
            return None
        plates = file.read(["plate"])["plate"].unique().to_pylist()
    return str(plates[0]) if len(plates) == 1 else None


def has_global_coordinates(cells: pd.DataFrame) -> bool:
    return all(name in cells and cells[name].dtype.kind in "iuf" for name in _GLOBAL_COLUMNS)


def mark_merged_wells(locations: list[ImageLocation]) -> list[ImageLocation]:
    """Make the only image of a well stand for all of its tiles."""
    image_counts = Counter(str(Path(location.path).parent) for location in locations)
    return [
        replace(location, tile=None)
        if location.in_store and image_counts[str(Path(location.path).parent)] == 1
        else location
        for location in locations
    ]


def select_well_coordinates(cells: pd.DataFrame, images: list[Image], image_indices: np.ndarray) -> None:
    """Replace `y` and `x` by the global coordinates where they are relative to a tile of a merged image.

    Raises
    ------
    InputError
        If they are relative to the tile, and the table has no global coordinates.
    """
    tiles = cells["tile"].cat.codes.to_numpy()
    centers = cells[["y", "x"]].to_numpy(np.float64, copy=True)
    global_centers = cells[_GLOBAL_COLUMNS].to_numpy(np.float64) if has_global_coordinates(cells) else None
    for image_index, rows in group_row_indices(image_indices).items():
        image = images[image_index]
        rows = rows[np.isfinite(centers[rows]).all(axis=1)]
        if len(rows) == 0:
            continue
        is_merged = np.ptp(tiles[rows]) > 0
        separation = _compute_tile_separation(centers[rows], tiles[rows])
        is_confined = (centers[rows].max(axis=0) < _MAX_LOCAL_EXTENT * np.array(image.shape)).any()
        if global_centers is not None:
            is_more_separated = _compute_tile_separation(global_centers[rows], tiles[rows]) > separation + 1e-6
            is_other_tile = not is_merged and cells["tile"].iloc[rows[0]] != Path(image.path).parent.name
            if is_more_separated or is_other_tile:
                centers[rows] = global_centers[rows]
        elif is_merged and is_confined and len(rows) >= _MIN_CELL_COUNT and separation < _MIN_TILE_SEPARATION:
            raise InputError(
                f"{image.path} holds several tiles, but the centres of its cells are relative to their tiles. "
                "Name columns in pixels of that image with --column y=NAME --column x=NAME."
            )
    cells["y"], cells["x"] = centers.T


def _compute_tile_separation(centers: np.ndarray, tiles: np.ndarray) -> float:
    """Return the largest fraction of the variance of y or x that the tile explains."""
    if np.ptp(tiles) == 0:
        return 0.0
    coordinates = pd.DataFrame(centers)
    explained = coordinates.groupby(tiles).transform("mean").var() / coordinates.var()
    return float(explained.fillna(0).max())
