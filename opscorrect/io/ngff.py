"""Groups and images of OME-Zarr stores (NGFF 0.4 and 0.5), on disk or at a URL."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.io.arrays import Array, PixelSize, check_chunk_size, convert_pixel_size, open_zarr_array, resolve_axes
from opscorrect.io.object_stores import read_object, send_request
from opscorrect.paths import is_url

METADATA_FILES = ("zarr.json", ".zattrs", ".zgroup")
_LETTERS_BY_TYPE = {"time": "T", "channel": "C"}


def is_group(path: Path) -> bool:
    return any((path / name).is_file() for name in METADATA_FILES)


def get_store_stem(store: str) -> str:
    return re.sub(r"(\.ome)?\.zarr$", "", PurePosixPath(store).name)


def read_attributes(group: str, anonymous: bool = False) -> dict[str, Any] | None:
    """Return a group's attributes, with those under `ome` at the top level, or None if there is no such group."""
    for name in METADATA_FILES:
        path = f"{group}/{name}"
        with wrap_read_errors(path):
            try:
                content = json.loads(read_object(path, anonymous) if is_url(path) else Path(path).read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                if is_url(path):  # A bucket that cannot be listed denies access to an absent key.
                    continue
                raise
            attributes = content.get("attributes", {}) if name == "zarr.json" else content
            return dict(attributes | attributes.get("ome", {}))
    return None


def list_subgroups(group: str, anonymous: bool = False) -> list[str]:
    """Return the names of the groups directly under `group`."""
    if not is_url(group):
        return sorted(entry.name for entry in Path(group).iterdir() if is_group(entry))
    with wrap_read_errors(group, "The server must list this directory, since no metadata name its content."):
        entries = send_request(group, anonymous, lambda system, url: system.ls(url, detail=False))
    names = {PurePosixPath(entry).name for entry in entries} - set(METADATA_FILES)
    return sorted(name for name in names if read_attributes(f"{group}/{name}", anonymous) is not None)


def read_multiscale_header(
    group: str, requested_axes: Sequence[str] = (), channel_names: tuple[str, ...] = (), anonymous: bool = False
) -> Array:
    """Read the header of the full-resolution array of an image group.

    Parameters
    ----------
    group
        The path or URL of the group.
    requested_axes
        The values of `--axes`.
    channel_names
        The names that the plate declares. The default is the group's `omero` labels.
    anonymous
        Whether to read an object store without credentials.

    Returns
    -------
    Array
        The first dataset of the first multiscale.

    Raises
    ------
    InputError
        If the group is absent, or its metadata are invalid or exceed the size limits.
    """
    attributes = read_attributes(group, anonymous)
    if attributes is None:
        raise InputError(
            f"Cells point to {group}, which the plate lists but which is absent. "
            "Restore it, or leave its cells out with --query."
        )
    with wrap_read_errors(group, "Its image metadata must follow OME-NGFF 0.4 or 0.5."):
        multiscale = attributes.get("multiscales", [{"datasets": [{"path": "0"}]}])[0]
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", ())]
        declared_axes = _get_axis_letters(axes)
        pixel_size = _get_pixel_size(multiscale, axes, declared_axes)
        labels = tuple(str(channel.get("label") or "") for channel in attributes.get("omero", {}).get("channels", ()))
        path = f"{group}/{multiscale['datasets'][0]['path']}"
    with wrap_read_errors(path):
        array = open_zarr_array(path, anonymous)
        check_chunk_size(path, array.chunks, array.dtype)
        letters = resolve_axes(path, declared_axes or "TCZYX"[-array.ndim :], array.shape, requested_axes)
    names = channel_names or labels
    return Array(path, True, letters, array.shape, array.dtype.name, names, pixel_size, anonymous=anonymous)


def _get_axis_letters(axes: list[dict[str, Any]]) -> str:
    letters = [_LETTERS_BY_TYPE.get(str(axis.get("type")).lower(), axis["name"].upper()) for axis in axes]
    spatial_dimensions = [dimension for dimension, letter in enumerate(letters) if letter not in ("T", "C")]
    if not {letters[dimension] for dimension in spatial_dimensions} <= set("ZYX"):
        for dimension, letter in zip(reversed(spatial_dimensions), "XYZQQ", strict=False):
            letters[dimension] = letter
    return "".join(letters)


def _get_pixel_size(multiscale: dict[str, Any], axes: list[dict[str, Any]], letters: str) -> PixelSize | None:
    """Multiply the scale of the first dataset by that of the whole multiscale."""
    owners = (multiscale["datasets"][0], multiscale)
    transformations = [item for owner in owners for item in owner.get("coordinateTransformations") or ()]
    scales = [item["scale"] for item in transformations if len(item.get("scale", ())) == len(letters)]
    if not scales or not {"Y", "X"} <= set(letters):
        return None
    y_size = x_size = 1.0
    for scale in scales:
        y_size *= scale[letters.index("Y")]
        x_size *= scale[letters.index("X")]
    y_unit, x_unit = (axes[letters.index(axis)].get("unit") for axis in "YX")
    if not y_unit and y_size == x_size == 1:
        return None
    return convert_pixel_size(y_size, x_size, y_unit or "micrometer", x_unit)
