"""Tells mask files from images, and gives each image its masks."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path

from opscorrect.cells.identity import normalize_key, normalize_well_key
from opscorrect.errors import InputError
from opscorrect.io.image_files import read_file_header
from opscorrect.io.images import ImageLocation
from opscorrect.io.patterns import match_pattern
from opscorrect.outputs import get_file_stamp
from opscorrect.screen.masks import MASK_WORDS, is_label_image
from opscorrect.screen.source import NO_MASKS, Source

_MASK_SUFFIX = re.compile(rf"(?:[ _.-]+|(?<=\d)|(?<=[ _.-][wc]))((?:(?:{MASK_WORDS})[ _.-]*)+)$", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(rf"(?:(?:{MASK_WORDS})[ _.-]*)+", re.IGNORECASE)
_RENDERING_WORDS = r"outlines?|overlays?|preview|thumbnails?|composite|montage|flows|dP|prob(?:abilities|s)?|rgb"
_RENDERING_NAME = re.compile(rf"[ _.-](?:{_RENDERING_WORDS})$|[a-z](?:Outlines?|Overlays?)$", re.IGNORECASE)
_RENDERING_DIRECTORY = re.compile(_RENDERING_WORDS, re.IGNORECASE)
_SAMPLE_COUNT = 3
"""The number of files of one kind whose pixels decide whether they are masks."""


@dataclass(frozen=True)
class MaskFile:
    """A mask, with the fields of the pattern that matched it or else the stem of its image's name.

    Masks of a lower `rank` are preferred. Those of rank 0 are not of cells or nuclei, and are not used.
    """

    path: str
    rank: int
    fields: dict[str, str]
    image_stem: str = ""


def get_well_field(fields: dict[str, str]) -> str | None:
    """Return the well that a pattern's fields give, as `{well}` or as `{row}` and `{column}`."""
    row = fields.get("row", "")
    column = fields.get("column", fields.get("col", ""))
    if row.isdigit() and column.isdigit():
        return fields.get("well", f"r{row}c{column}" if int(row) else f"{row}/{column}")
    return fields.get("well", row + column or None)


def rank_mask(name: str) -> int:
    """Return the `MaskFile.rank` of a mask whose objects are called `name`."""
    name = name.lower()
    if "cytoplasm" in name or "cytosol" in name or "nucleol" in name:
        return 0
    if "cell" in name.replace("cellpose", ""):
        return 1
    if "nuc" in name:
        return 3
    return 2 if _MASK_DIRECTORY.fullmatch(name) else 0


def split_mask_files(paths: list[str], patterns: Sequence[str], source: Source) -> tuple[list[str], list[MaskFile]]:
    """Separate images from masks, and drop renderings such as overlays.

    Parameters
    ----------
    paths
        Image files.
    patterns
        The mask patterns of a convention, in order of preference.
    source
        The screen. If it has `masks`, only files that match are used as masks.

    Returns
    -------
    tuple of list of str and list of MaskFile
        The images and the masks. A file that matches no pattern is a mask if its name or directory suggests one
        and its pixels are labels, so that a stain such as CellMask is kept.

    Raises
    ------
    InputError
        If `source.masks` matches no file.
    """
    requested_masks = []
    if source.masks and source.masks != NO_MASKS:
        requested_masks = [MaskFile(path, 1, fields) for path, fields in match_pattern(source.masks, paths).items()]
        if not requested_masks:
            raise InputError(
                f"--masks {source.masks} matches no file under --plates, which has names such as {paths[0]}. "
                "Write it like '{well}_s{tile}_mask.tif'."
            )
    masks = {mask.path: mask for mask in requested_masks}
    for rank, pattern in enumerate(patterns, start=1):
        masks = {path: MaskFile(path, rank, fields) for path, fields in match_pattern(pattern, paths).items()} | masks
    image_paths = []
    suspects = defaultdict(list)
    for path in paths:
        suspicion = None if path in masks else _classify_name(path)
        if suspicion:
            suspects[suspicion[0]].append(MaskFile(path, rank_mask(suspicion[0]), {}, suspicion[1]))
        elif suspicion is not None:
            image_paths.append(path)
    for files in suspects.values():
        if all(_is_label_file(file.path, get_file_stamp(Path(file.path))) for file in files[:_SAMPLE_COUNT]):
            masks |= {file.path: file for file in files}
        else:
            image_paths += [file.path for file in files]
    order = {path: index for index, path in enumerate(paths)}
    usable_masks = requested_masks if source.masks else [mask for mask in masks.values() if mask.rank]
    return sorted(image_paths, key=order.__getitem__), usable_masks


def _get_stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].removesuffix(".ome")


@lru_cache(maxsize=1 << 16)
def _classify_name(path: str) -> tuple[str, ...] | None:
    """Return None for a rendering, () for an image, and for a possible mask its kind and its image's stem."""
    stem = _get_stem(path)
    directories = path.split("/")[-3:-1]
    if _RENDERING_NAME.search(stem) or (directories and _RENDERING_DIRECTORY.fullmatch(directories[-1])):
        return None
    suffix = _MASK_SUFFIX.search(stem)
    words = [name for name in directories if _MASK_DIRECTORY.fullmatch(name)] + ([suffix[1]] if suffix else [])
    return ("_".join(words), stem[: suffix.start()] if suffix else stem) if words else ()


@lru_cache(maxsize=256)
def _is_label_file(path: str, stamp: object) -> bool:
    """Cache the result, which each convention asks for. `stamp` only invalidates it."""
    try:
        array = read_file_header(path)
    except InputError:  # If it is used as an image, the error is raised then.
        return False
    return array.get_length("C") == 1 and is_label_image(array, 0)


def attach_masks(images: list[ImageLocation], masks: list[MaskFile], source: Source) -> list[ImageLocation]:
    """Give each image the masks of its well and tile, or of its file name, that belong to its plate."""
    if not masks:
        return images
    indices_by_key = defaultdict(list)
    for index, image in enumerate(images):
        stems = [_get_stem(file.path) for file in image.files]
        # The mask of A1_s1_w1 and A1_s1_w2 may be named after A1_s1.
        prefix = commonprefix(stems)  # noqa: RUF071
        common_stem = re.sub(r"[ _.-][^ _.-]*$", "", prefix) if len(set(stems)) > 1 else stems[0]
        for key in {_get_tile_key(image.well, image.tile), common_stem, *stems}:
            indices_by_key[key].append(index)
    masks_by_key: dict[object, list[MaskFile]] = defaultdict(list)
    for mask in masks:
        well = get_well_field(mask.fields)
        if mask.image_stem or not (well or "tile" in mask.fields):
            masks_by_key[mask.image_stem or (_classify_name(mask.path) or ("", _get_stem(mask.path)))[1]].append(mask)
        else:
            masks_by_key[_get_tile_key(well, mask.fields.get("tile"))].append(mask)

    candidates = defaultdict(list)
    for key, key_masks in masks_by_key.items():
        directories = {
            index: _list_directories(images[index].path, images[index].plates) for index in indices_by_key[key]
        }
        counts = Counter(name for names in directories.values() for name in names)
        owners = {name: index for index, names in directories.items() for name in names if counts[name] == 1}
        for mask in key_masks:
            plate = mask.fields.get("plate")
            mask_directories = _list_directories(mask.path, (plate,) if plate else ())
            # Among several images of this name, the mask belongs to the one that alone shares a directory with it.
            votes = Counter(owners[name] for name in mask_directories if name in owners)
            for index in directories if len(directories) == 1 else [index for index, _ in votes.most_common(1)]:
                if not plate or not images[index].is_plate_declared or normalize_key(plate) in directories[index]:
                    candidates[index].append((mask.rank, -len(mask_directories & directories[index]), mask.path))
    if source.masks and not candidates:
        raise InputError(
            f"--masks {source.masks} matches {masks[0].path}, but no image has the well and tile of any mask. "
            "Give it the fields {well} and {tile}, as the images have them."
        )
    return [replace(image, masks=_select_nearest(candidates[index])) for index, image in enumerate(images)]


def _get_tile_key(well: str | None, tile: str | None) -> object:
    return normalize_well_key(well), normalize_key(tile)


def _list_directories(path: str, plates: tuple[str, ...]) -> set[str]:
    """Return the names and the paths of a file's directories, and the names of its plate."""
    names = path.split("/")[:-1]
    return {*names, *("/".join(names[:count]) for count in range(2, len(names) + 1)), *map(normalize_key, plates)}


def _select_nearest(candidates: list[tuple[int, int, str]]) -> tuple[str, ...]:
    """Return the nearest mask of each rank, in order of rank."""
    paths_by_rank: dict[int, str] = {}
    for rank, _, path in sorted(candidates):
        paths_by_rank.setdefault(rank, path)
    return tuple(paths_by_rank.values())
