"""Matches the plates, wells and tiles of a cell table to those of the images."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS, normalize_key
from opscorrect.errors import InputError, format_names
from opscorrect.io.images import ImageLocation
from opscorrect.io.ngff import get_store_stem
from opscorrect.screen.derived import get_original_name

Key = tuple[str, ...]


def list_distinct_keys(cells: pd.DataFrame, columns: list[str]) -> tuple[list[Key], np.ndarray]:
    """Return the combinations of values in `columns`, with "" for a missing one, and each row's index among them."""
    key_indices = np.zeros(len(cells), np.int64)
    for name in columns:
        codes, values = pd.factorize(cells[name], use_na_sentinel=False)
        key_indices = pd.factorize(key_indices * len(values) + codes)[0]
    # `factorize` numbers values in order of appearance, so the running maximum rises at each first occurrence.
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(key_indices), prepend=-1))
    rows = cells.iloc[first_rows][columns].astype(object).to_numpy()
    return [tuple("" if pd.isna(value) else str(value) for value in row) for row in rows], key_indices


def get_location_name(image: ImageLocation, role: str) -> str | None:
    """Return the plate, well or tile that the image itself declares."""
    if role == "plate":
        return image.plates[0] if image.is_plate_declared else None
    return getattr(image, role)


def resolve_candidates(images: list[ImageLocation], role: str, table_names: Collection[str]) -> list[ImageLocation]:
    """Name the wells or tiles that have several candidate names by the scheme that matches most `table_names`.

    Raises
    ------
    InputError
        If counting from 0 and counting from 1 match equally well.
    """
    normalize = LOCATION_KEYS[role]
    candidates = [getattr(image, f"{role}_candidates") for image in images]
    schemes = list(zip(*filter(None, candidates), strict=True))
    if not schemes:
        return images
    match_counts = [len(set(table_names) & set(map(normalize, filter(None, names)))) for names in schemes]
    best = int(np.argmax(match_counts))
    if match_counts[best] == 0:
        return images
    if best == len(schemes) - 2 and match_counts[-1] == match_counts[best]:
        path = next(image.path for image, names in zip(images, candidates, strict=True) if names)
        raise InputError(
            f"The metadata of {path} do not say whether its {role}s are counted from 0 or from 1, and the table's "
            f"({format_names(sorted(table_names), 4)}) fit both. Include rows of the first or the last {role} in the "
            f"table, or name the {role}s in the metadata."
        )
    return [
        replace(image, **{role: names[best] or getattr(image, role)}) if names else image
        for image, names in zip(images, candidates, strict=True)
    ]


def match_by_keys(
    cells: pd.DataFrame, images: list[ImageLocation], plate_is_store: bool
) -> tuple[list[ImageLocation | None], np.ndarray]:
    """Find the image of each plate, well and tile of the table.

    Parameters
    ----------
    cells
        The cell table, with any of the columns `plate`, `well` and `tile`.
    images
        The screen's images. One without a tile covers its whole well.
    plate_is_store
        False if the names of a store say nothing about its plate.

    Returns
    -------
    tuple of list and numpy.ndarray
        The image of each distinct key, or None; and each cell's index in that list.

    Raises
    ------
    InputError
        If no cell has an image, a key fits several images, or the tiles are numbered differently.
    """
    roles = [role for role in LOCATION_KEYS if role in cells]
    table_keys, key_indices = list_distinct_keys(cells, roles)
    keys = [tuple(LOCATION_KEYS[role](name) for role, name in zip(roles, key, strict=True)) for key in table_keys]
    table_names = {role: {key[index] for key in keys} - {""} for index, role in enumerate(roles)}
    for role in ("well", "tile"):
        images = resolve_candidates(images, role, table_names.get(role, ()))

    images_by_key: dict[tuple[str | None, ...], list[ImageLocation]] = defaultdict(list)
    for image, plate in zip(
        images, _match_plates(images, table_names.get("plate", set()), plate_is_store), strict=True
    ):
        names = {"plate": plate, "well": image.well, "tile": image.tile}
        images_by_key[tuple(names[role] and LOCATION_KEYS[role](names[role]) for role in roles)].append(image)

    locations = []
    for table_key, key in zip(table_keys, keys, strict=True):
        well_key = tuple(None if role == "tile" else name for role, name in zip(roles, key, strict=True))
        locations.append(_select_image(images_by_key.get(key) or images_by_key.get(well_key, []), table_key, roles))
    if not any(locations):
        example = "/".join(get_location_name(images[0], role) or f"(no {role})" for role in roles)
        raise InputError(
            f"No cell is on any of the images: the table has {'/'.join(roles)} such as {'/'.join(table_keys[0])}, and "
            f"the images such as {example}, in {Path(images[0].path).parent}. "
            "Check --plates and --cells, or set --column or --pattern."
        )
    if "tile" in roles and not all(locations):
        _check_tile_numbering(keys, images_by_key.keys())
    return locations, key_indices


def _select_image(candidates: list[ImageLocation], table_key: Key, roles: list[str]) -> ImageLocation | None:
    if len(candidates) > 1 and candidates[0].in_store:
        candidates = [image for image in candidates if not _is_derived_group(image)] or candidates
    if len(candidates) > 1:
        missing_roles = [role for role in LOCATION_KEYS if role not in roles]
        hint = "Set --pattern"
        if missing_roles and len({(image.plates, image.well, image.tile) for image in candidates}) > 1:
            hint = f"Name the table's {' and '.join(missing_roles)} with --column ROLE=NAME"
        raise InputError(
            f"The cells of {'/'.join(table_key) or 'the table'} could be in any of "
            f"{format_names((image.path for image in candidates), 3)}. {hint}, or narrow --plates."
        )
    return candidates[0] if candidates else None


def _is_derived_group(image: ImageLocation) -> bool:
    names = (image.tile or "", get_store_stem(image.plates[-1]) if image.plates else "")
    return any(get_original_name(name) != name for name in names)


def _check_tile_numbering(keys: list[Key], image_keys: Collection[tuple[str | None, ...]]) -> None:
    """Refuse a table whose tile numbers are all off by one, which would give cells the pixels of another tile."""
    image_wells = {key[:-1] for key in image_keys}
    keys = [key for key in keys if key[:-1] in image_wells and key[-1].isdigit()]
    if all(key in image_keys for key in keys):
        return
    for shift in (-1, 1):
        if all((*key[:-1], str(int(key[-1]) + shift)) in image_keys for key in keys):
            numbers = [int(key[-1]) for key in keys]
            raise InputError(
                f"The table's tiles run from {min(numbers)} to {max(numbers)}, and the images have them only if they "
                f"are counted from {min(numbers) + shift}. Renumber the table's tiles or, if the numbers are right, "
                "remove the rows of the tile that has no image."
            )


def _match_plates(images: list[ImageLocation], table_plates: set[str], plate_is_store: bool) -> list[str | None]:
    """Return the table's plate that each image belongs to, or None."""
    plates_by_names = {
        names: next((name for name in map(normalize_key, names) if name in table_plates), None)
        for names in {image.plates for image in images}
    }
    if not plate_is_store:  # The name is free text, which may mention the plate.
        for names in [names for names, plate in plates_by_names.items() if plate is None]:
            mentioned = [p for p in table_plates if re.search(rf"(?<![^\W_]){re.escape(p)}(?![^\W_])", " ".join(names))]
            plates_by_names[names] = mentioned[0] if len(mentioned) == 1 else None
    is_unmatched = len(table_plates) == 1 and not any(plates_by_names.values())
    if is_unmatched and _may_be_plate(images[0], min(table_plates), plate_is_store):
        return [min(table_plates)] * len(images)
    return [plates_by_names[image.plates] for image in images]


def _may_be_plate(image: ImageLocation, plate: str, plate_is_store: bool) -> bool:
    """Return whether an image could be of the table's only plate, though it does not have that name."""
    if image.is_plate_declared:
        return not plate_is_store
    # The directory of another plate differs in a number, or lies beside one with the right name.
    directories = Path(image.path).parents[:2]
    is_similar = any(re.sub(r"\d+", "0", directory.name) == re.sub(r"\d+", "0", plate) for directory in directories)
    return not is_similar and not any((directory.parent / plate).is_dir() for directory in directories)
