"""Directories of image files whose paths give the plate, well, tile, channel and z plane."""

import re
from collections import defaultdict
from functools import cache
from pathlib import PurePosixPath

from opscorrect.errors import InputError, format_names
from opscorrect.io.images import ImageFile, ImageLocation
from opscorrect.io.patterns import compile_pattern, match_first_pattern
from opscorrect.screen.conventions import CONVENTIONS, Convention
from opscorrect.screen.derived import drop_derived_channels, is_derived_name
from opscorrect.screen.mask_files import attach_masks, get_well_field, split_mask_files
from opscorrect.screen.readers import harmony, ome_tiff
from opscorrect.screen.scan import DirectoryScan, get_natural_key
from opscorrect.screen.source import STORE_LAYOUT_NAMES, Source

_Z_DIRECTORY = re.compile(r"z(?:step|plane|slice|stack)?[ _-]?(\d+)", re.IGNORECASE)
_PROJECTION_DIRECTORY = "zstep_0"


def detect(scan: DirectoryScan, source: Source) -> bool:
    return bool(scan.files) and source.layout not in STORE_LAYOUT_NAMES


def list_images(scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation]]:
    for convention in _list_conventions(source):
        image_paths, masks = split_mask_files(scan.files, convention.masks, source)
        pattern, matches = match_first_pattern(convention.images, image_paths)
        if matches:
            images = _group_files(pattern, matches, convention.axes)
            images = ome_tiff.split_series(harmony.apply_indices(drop_derived_channels(images, source.channels)))
            return f"{convention.name}, {pattern}", attach_masks(images, masks, source)
    image_paths, masks = split_mask_files(scan.files, (), source)
    if not source.pattern and not source.layout and (images := ome_tiff.list_plate_images(image_paths)):
        return "OME-TIFF with plate metadata", attach_masks(images, masks, source)
    if source.pattern:
        problem = f"--pattern {source.pattern} does not match"
    else:
        problem = f"--layout {source.layout} does not match" if source.layout else "No known layout matches"
    if not image_paths:
        raise InputError(f"Every image file is a mask, such as {scan.files[0]}. Check --plates and --masks.")
    raise InputError(
        f"{problem} file names such as {image_paths[0]}. Describe them with --pattern, as in "
        "'{plate}/{well}_s{tile}_w{channel}.tif', or give the table an image column."
    )


def _list_conventions(source: Source) -> list[Convention]:
    selected = [convention for convention in CONVENTIONS if convention.layout_name == source.layout]
    if source.pattern:
        base = selected[0] if selected else Convention("")
        return [Convention("--pattern", (source.pattern,), base.masks, axes=base.axes)]
    return selected or list(CONVENTIONS)


def _group_files(pattern: str, matches: dict[str, dict[str, str]], axes: str | None) -> list[ImageLocation]:
    """Gather the channels and z planes of each tile. Without a plate in the pattern, a directory may name it."""
    is_plate_declared = "plate" in compile_pattern(pattern).groupindex
    tiles: dict[tuple[tuple[str, ...], str | None, str | None], dict[tuple[str, str | None], list[str]]] = {}
    for path, fields in matches.items():
        channel = fields.get("channel", "")
        directory = _remove_plane_fields(pattern, path).rpartition("/")[0]
        directories, z = _parse_directories(directory, channel, fields.get("z"), fields.get("plate"))
        plates = (fields["plate"],) if is_plate_declared else directories
        planes = tiles.setdefault((plates, get_well_field(fields), fields.get("tile")), defaultdict(list))
        planes[channel, z].append(path)
    return [
        ImageLocation(_select_plane_files(planes), plates, is_plate_declared, well, tile, axes=axes)
        for (plates, well, tile), planes in tiles.items()
    ]


def _remove_plane_fields(pattern: str, path: str) -> str:
    """Remove the channel and z fields from `path`, so that the planes of a tile have the same directories."""
    if "/" not in pattern:
        return path
    match = compile_pattern(pattern).search(path)
    assert match
    for start, end in sorted(match.span(name) for name in ("channel", "z") if name in match.re.groupindex)[::-1]:
        path = path[:start] + path[end:]
    return path


@cache
def _parse_directories(
    directory: str, channel: str, z: str | None, plate: str | None
) -> tuple[tuple[str, ...], str | None]:
    """Return the directories that may name the plate, innermost first, and the z plane."""
    names = list(reversed(PurePosixPath(directory).parts))
    for name in names[:2]:
        if name != plate and (z_match := _Z_DIRECTORY.fullmatch(name)):
            names.remove(name)
            z = z or (None if name.lower() == _PROJECTION_DIRECTORY else z_match[1])
    return tuple(name for name in names if not _is_channel_directory(name, channel)), z


def _is_channel_directory(name: str, channel: str) -> bool:
    """Return whether a directory is named after `channel`, alone (`DAPI`, `w1`) or in a list (`DAPI-GFP-A594`)."""
    if channel.isdigit():
        return bool(re.fullmatch(f"(w|c|ch|channel)_?{channel}", name, re.IGNORECASE))
    return bool(channel) and f"-{channel}-" in f"-{name}-"


def _select_plane_files(planes: dict[tuple[str, str | None], list[str]]) -> tuple[ImageFile, ...]:
    stacked_channels = {channel for channel, z in planes if z is not None}
    files = []
    for (channel, z), paths in planes.items():
        if z is None and channel in stacked_channels:  # MetaXpress saves a projection beside the planes.
            continue
        if len(paths) > 1:
            paths = [path for path in paths if not is_derived_name(path.rpartition("/")[2])] or paths
        if len(paths) > 1:
            raise InputError(
                f"{format_names(paths, 3)} are all the same tile and channel. Tell them apart with --pattern, "
                "which knows {plate}, {well}, {tile}, {channel} and {z}."
            )
        files.append(ImageFile(channel, paths[0]))
    return tuple(sorted(files, key=lambda file: get_natural_key(file.channel)))
