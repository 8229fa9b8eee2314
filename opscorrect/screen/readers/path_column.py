"""Images whose paths the cell table holds, in its `image` column."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import normalize_key
from opscorrect.errors import InputError
from opscorrect.io.images import ImageFile, ImageLocation
from opscorrect.paths import to_absolute_path
from opscorrect.screen.discovery import find_images
from opscorrect.screen.keys import list_distinct_keys, resolve_candidates
from opscorrect.screen.readers import ome_tiff
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source

TABLE_DIRECTORY = "image_folder"
"""The column in which the table reader records the directory of each row's table."""


def detect(cells: pd.DataFrame, scan: DirectoryScan, source: Source) -> bool:
    return "image" in cells and not source.pattern and source.layout in (None, "generic")


def match_images(
    cells: pd.DataFrame, scan: DirectoryScan, source: Source
) -> tuple[list[ImageLocation | None], np.ndarray]:
    """Return the distinct images that `cells` names, and each cell's index among them."""
    columns = [TABLE_DIRECTORY, "image", *(["tile"] if "tile" in cells else [])]
    keys, key_indices = list_distinct_keys(cells, columns)
    # The files may also follow a convention, which then supplies their masks and wells.
    known_locations = {}
    with suppress(InputError):
        known_locations = {image.files: image for image in find_images(scan, source)[1]}
    locations = [_locate_file(directory, path, source) for directory, path, *_ in keys]
    locations = [known_locations.get(location.files, location) if location else None for location in locations]
    if "tile" in cells:
        locations = _select_series(locations, [key[2] for key in keys])
    return locations, key_indices


def _locate_file(table_directory: str, path: str, source: Source) -> ImageLocation | None:
    if not path:
        return None
    candidates = (Path(directory, path.replace("\\", "/")) for directory in (table_directory, *source.plates))
    file = next((candidate for candidate in candidates if candidate.exists()), None)
    return ImageLocation((ImageFile("", to_absolute_path(file)),), in_store=file.is_dir()) if file else None


def _select_series(locations: list[ImageLocation | None], tiles: list[str]) -> list[ImageLocation | None]:
    """Where one file has cells of several tiles and holds several fields, give each tile its field."""
    tiles_by_location = defaultdict(set)
    for location, tile in zip(locations, tiles, strict=True):
        if location and not location.in_store:
            tiles_by_location[location].add(normalize_key(tile))
    shared = [location for location, location_tiles in tiles_by_location.items() if len(location_tiles) > 1]
    fields = [field for field in ome_tiff.split_series(shared) if field.tile_candidates]
    table_tiles = set().union(*tiles_by_location.values())
    fields_by_tile = {
        (field.path, normalize_key(field.tile)): field for field in resolve_candidates(fields, "tile", table_tiles)
    }
    split_paths = {field.path for field in fields}
    return [
        fields_by_tile.get((location.path, normalize_key(tile)))
        if location and location.path in split_paths
        else location
        for location, tile in zip(locations, tiles, strict=True)
    ]
