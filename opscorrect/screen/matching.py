"""Gives each cell its image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS, UNNAMED
from opscorrect.errors import InputError, format_names
from opscorrect.io.images import ImageLocation
from opscorrect.io.tables import rename_categories, to_categorical
from opscorrect.progress import log
from opscorrect.screen.cell_table import CellTable
from opscorrect.screen.discovery import find_images
from opscorrect.screen.keys import get_location_name, list_distinct_keys, match_by_keys
from opscorrect.screen.mask_files import attach_masks, split_mask_files
from opscorrect.screen.readers import cellprofiler, czi, path_column
from opscorrect.screen.scan import DirectoryScan, get_distinguishing_directories
from opscorrect.screen.source import Source

_UNKNOWN = "unknown"


def match_images(table: CellTable, scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation], np.ndarray]:
    """Find the image of each cell, and add whichever of `plate`, `well` and `tile` the table lacks.

    Parameters
    ----------
    table
        The cell table, which is modified.
    scan
        The content of `source.plates`.
    source
        The screen.

    Returns
    -------
    tuple of str, list of ImageLocation and numpy.ndarray
        How the images were found; the images that have cells; and each cell's index among them, or -1.

    Raises
    ------
    InputError
        If no cell has an image, or a cell could be in several.
    """
    cells = table.cells
    has_plate = "plate" in cells
    is_named_by_table = True
    if path_column.detect(cells, scan, source):
        description = f"the table's column {table.aliases['image']}"
        locations, key_indices = path_column.match_images(cells, scan, source)
    elif cellprofiler.detect(cells, scan, source):
        description = "the table's FileName columns"
        locations, key_indices = cellprofiler.match_images(cells, scan, source)
    else:
        is_named_by_table = False
        description, images = find_images(scan, source)
        is_czi = source.layout == "czi" or not table.layout.plate_is_store
        if "tile" in cells and (is_czi or czi.has_global_coordinates(cells)):
            images = czi.mark_merged_wells(images)
        locations, key_indices = match_by_keys(cells, images, plate_is_store=not is_czi)
    images = list(dict.fromkeys(filter(None, locations)))
    if not images:
        raise InputError(
            f"None of the files that {description} names exists. Paths are relative to the table; check --plates."
        )
    indices_by_image = {image: index for index, image in enumerate(images)}
    image_indices = np.array([indices_by_image[image] if image else -1 for image in locations])[key_indices]
    if is_named_by_table and not any(image.masks or image.in_store for image in images):
        images = _attach_masks_by_table(cells, images, image_indices, scan, source)
    for role in LOCATION_KEYS:
        if role not in cells:
            names = [get_location_name(image, role) or UNNAMED[role] for image in images]
            _assign_by_image(cells, role, [*names, UNNAMED[role]], image_indices)
        elif cells[role].isna().any():
            cells[role] = to_categorical(cells[role].astype(object).fillna(_UNKNOWN))
    _separate_images(cells, images, image_indices, has_plate)
    return description, images, image_indices


def _attach_masks_by_table(
    cells: pd.DataFrame, images: list[ImageLocation], image_indices: np.ndarray, scan: DirectoryScan, source: Source
) -> list[ImageLocation]:
    """Find the masks of images whose paths give no well and tile, by the well and tile of their cells."""
    masks = split_mask_files(scan.files, (), source)[1]
    if not masks:
        return images
    first_rows = pd.Series(image_indices).drop_duplicates()
    named_images = list(images)
    for row, index in first_rows[first_rows >= 0].items():
        names = {role: str(cells[role].iloc[row]) for role in LOCATION_KEYS if role in cells}
        plates = (names["plate"],) if "plate" in names else ()
        named_images[index] = replace(images[index], plates=plates, well=names.get("well"), tile=names.get("tile"))
    masked_images = attach_masks(named_images, masks, source)
    return [replace(image, masks=masked.masks) for image, masked in zip(images, masked_images, strict=True)]


def _assign_by_image(cells: pd.DataFrame, role: str, names: list[str], image_indices: np.ndarray) -> None:
    """Set the column `role` to the name of each cell's image. The last name is for cells without one."""
    cells[role] = rename_categories(pd.Series(image_indices, index=cells.index), names.__getitem__)


def _separate_images(
    cells: pd.DataFrame, images: list[ImageLocation], image_indices: np.ndarray, has_plate: bool
) -> None:
    """Where two images have one plate, well and tile, make their directories the plates or their names the tiles."""
    paths = [Path(image.path) for image in images]
    full_names = [f"{image.path}:{image.files[0].series}" for image in images]
    if not _is_key_shared(cells, image_indices, full_names):
        return
    directories = get_distinguishing_directories(paths)
    if not has_plate and not images[0].is_plate_declared and _is_key_shared(cells, image_indices, directories):
        log.info(
            f"The table has no plate column, so the directories {format_names(sorted(set(directories)))} are plates."
        )
        _assign_by_image(cells, "plate", [*directories, _UNKNOWN], image_indices)
    suffixes = [f"_{image.files[0].series}" if image.files[0].series else "" for image in images]
    for stems in ([path.stem for path in paths], ["_".join(path.parts[-3:]) for path in paths]):
        if _is_key_shared(cells, image_indices, full_names):
            tiles = [stem + suffix for stem, suffix in zip(stems, suffixes, strict=True)]
            _assign_by_image(cells, "tile", [*tiles, _UNKNOWN], image_indices)


def _is_key_shared(cells: pd.DataFrame, image_indices: np.ndarray, names: list[str]) -> bool:
    """Return whether cells with one plate, well and tile lie in images with different `names`."""
    has_image = image_indices >= 0
    name_codes = pd.factorize(np.array(names, object))[0][image_indices[has_image]]
    key_indices = list_distinct_keys(cells, list(LOCATION_KEYS))[1][has_image]
    name_of_key = np.zeros(key_indices.max() + 1, np.int64)
    name_of_key[key_indices] = name_codes
    return bool((name_of_key[key_indices] != name_codes).any())
