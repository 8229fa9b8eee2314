"""OME-Zarr plates (NGFF 0.4 and 0.5), read by what their metadata declare."""

import re
from pathlib import PurePosixPath
from typing import Any

from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.arrays import Array
from opscorrect.io.images import Image, ImageFile, ImageLocation, build_channels, format_well_name
from opscorrect.io.ngff import get_store_stem, list_subgroups, read_attributes, read_multiscale_header
from opscorrect.io.patterns import match_first_pattern
from opscorrect.screen.conventions import CONVENTIONS
from opscorrect.screen.readers import czi
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import NO_MASKS, Source

_LAYOUT_NAMES = (None, "ome-zarr", "czi", "ngio", "brieflow", "generic")
_CELL_LABEL_NAMES = ("cells", "cell(_seg.*|_mask.*)?", ".*cell.*")
_NUCLEUS_LABEL_NAMES = (".*nucle[iu].*", ".*nuclear.*")


def detect(scan: DirectoryScan, source: Source) -> bool:
    if source.layout in ("brieflow", "generic") and scan.files:
        return source.layout == "brieflow" and bool(_match_phenotype_stores(scan))
    return bool(scan.plates) and source.layout in _LAYOUT_NAMES and not (source.pattern and scan.files)


def list_images(scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation]]:
    stores = list_stores(scan, source)
    images = [image for store, plate in stores.items() for image in list_plate_images(store, plate, source.anonymous)]
    if not images:
        raise InputError(f"The plate {format_names(stores)} lists no image. Check --plates.")
    return f"OME-Zarr, {len(stores)} {'plate' if len(stores) == 1 else 'plates'}", images


def list_stores(scan: DirectoryScan, source: Source) -> dict[str, str | None]:
    """Return the stores of phenotype images, each with the plate that a pipeline's convention gives it, if any."""
    if source.layout != "ome-zarr" and (matches := _match_phenotype_stores(scan)):
        return {store: fields["plate"] for store, fields in matches.items()}
    return {store: czi.read_plate_id(store, scan.plates) for store in scan.plates}


def _match_phenotype_stores(scan: DirectoryScan) -> dict[str, dict[str, str]]:
    patterns = tuple(pattern for convention in CONVENTIONS for pattern in convention.stores)
    return match_first_pattern(patterns, scan.plates)[1]


def list_plate_images(store: str, plate: str | None, anonymous: bool) -> list[ImageLocation]:
    """List the fields of a plate. A well that is listed but absent gives one image, whose header cannot be read."""
    root = read_attributes(store, anonymous) or {}
    images = []
    with wrap_read_errors(store, "Its plate metadata must follow OME-NGFF 0.4 or 0.5."):
        plate_names = (plate, root["plate"].get("name"), get_store_stem(store))
        channels = sorted(root.get("channels_metadata", ()), key=lambda channel: channel["index"])
        for well in root["plate"]["wells"]:
            group = f"{store}/{well['path']}"
            well_name, well_candidates = _get_well_names(root["plate"], well)
            images += [
                ImageLocation(
                    (ImageFile("", f"{group}/{tile}" if tile else group),),
                    tuple(dict.fromkeys(str(name) for name in plate_names if name)),
                    is_plate_declared=True,
                    well=well_name,
                    tile=tile,
                    in_store=True,
                    channel_names=tuple(channel["name"] for channel in channels),
                    well_candidates=well_candidates,
                )
                for tile in _list_fields(group, anonymous)
            ]
    return images


def _list_fields(well_group: str, anonymous: bool) -> list[str | None]:
    attributes = read_attributes(well_group, anonymous)
    if attributes is None:
        return [None]
    paths = [str(image["path"]) for image in attributes.get("well", {}).get("images", ())]
    return [*(paths or list_subgroups(well_group, anonymous))]


def _get_well_names(plate: dict[str, Any], well: dict[str, Any]) -> tuple[str, tuple[str | None, ...]]:
    """Return a well's name and, if its path is numeric, the names that a cell table may have for it."""
    row, _, column = well["path"].partition("/")
    if not (row.isdigit() and column.isdigit()):
        return row + column, ()
    row_names, column_names = ([str(entry["name"]) for entry in plate.get(key, ())] for key in ("rows", "columns"))
    path_numbers = {int(part) for other in plate["wells"] for part in other["path"].split("/")}
    from_zero = format_well_name(int(row), int(column))
    from_one = None if 0 in path_numbers else format_well_name(int(row) - 1, int(column) - 1)
    declared_name = None
    if "rowIndex" in well and row_names and not row_names[well["rowIndex"]].isdigit():
        declared_name = row_names[well["rowIndex"]] + column_names[well["columnIndex"]]
    elif from_one is None or "0" in (*row_names, *column_names):
        declared_name = from_zero
    if declared_name:
        return declared_name, (declared_name, well["path"], row + column, None, None)
    # The specification lists every row of the plate, so names that start at 1 count from 1.
    likely_name = from_one if row_names[:1] == ["1"] and column_names[:1] == ["1"] else None
    return well["path"], (likely_name, well["path"], row + column, from_zero, from_one)


def read_header(location: ImageLocation, source: Source) -> tuple[Image, list[Array]]:
    """Read the header of an image group, and those of the label images that may be its mask."""
    array = read_multiscale_header(location.path, source.axes, location.channel_names, source.anonymous)
    image = Image.from_channels(build_channels(array, location.files[0]))
    if source.masks == NO_MASKS:
        return image, []
    groups = location.masks or [f"{location.path}/labels/{name}" for name in _select_labels(location.path, source)]
    return image, [read_multiscale_header(group, anonymous=source.anonymous) for group in groups]


def _select_labels(group: str, source: Source) -> list[str]:
    """Return the label image that `--masks` names; else that of cells and that of nuclei, or the only one."""
    attributes = read_attributes(f"{group}/labels", source.anonymous)
    names: list[str] = []
    if attributes is not None:
        names = attributes.get("labels") or list_subgroups(f"{group}/labels", source.anonymous)
    if source.masks:
        if source.masks not in names:
            raise InputError(f"{group} has no label image {source.masks}. --masks takes one of: {format_names(names)}.")
        return [source.masks]
    if len(names) <= 1:
        return names
    # A table inside the store is indexed by the labels of the image that it names.
    if not source.cells and (table_labels := [name for name in _list_table_labels(group, source) if name in names]):
        return [max(table_labels, key=lambda name: "cell" in name.lower())]
    selected = (_find_name(names, expressions) for expressions in (_CELL_LABEL_NAMES, _NUCLEUS_LABEL_NAMES))
    return list(dict.fromkeys(filter(None, selected)))


def _find_name(names: list[str], expressions: tuple[str, ...]) -> str | None:
    matches = (name for expression in expressions for name in names if re.fullmatch(expression, name, re.IGNORECASE))
    return next(matches, None)


def _list_table_labels(group: str, source: Source) -> list[str]:
    regions = (get_table_region(attributes) for attributes in read_table_attributes(group, source.anonymous).values())
    return [region for region in regions if region]


def read_table_attributes(group: str, anonymous: bool = False) -> dict[str, dict[str, Any]]:
    """Return the attributes of an image's tables, by path. Tables of regions of interest describe no cells."""
    names = (read_attributes(f"{group}/tables", anonymous) or {}).get("tables", ())
    tables = {f"{group}/tables/{name}": read_attributes(f"{group}/tables/{name}", anonymous) or {} for name in names}
    return {path: attributes for path, attributes in tables.items() if "roi" not in attributes.get("type", "")}


def get_table_region(attributes: dict[str, Any]) -> str:
    """Return the name of the label image that a table describes, or ""."""
    return PurePosixPath((attributes.get("region") or {}).get("path", "")).name
