"""Images that CellProfiler's per-image columns name: `FileName_*`, with `PathName_*`, `Series_*` and `Frame_*`."""

import re
from collections import Counter, defaultdict
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, format_names
from opscorrect.io.images import ImageFile, ImageLocation
from opscorrect.screen.derived import drop_derived_channels
from opscorrect.screen.keys import list_distinct_keys
from opscorrect.screen.mask_files import rank_mask, split_mask_files
from opscorrect.screen.readers import harmony
from opscorrect.screen.scan import DirectoryScan, get_natural_key
from opscorrect.screen.source import NO_MASKS, Source

_FILE_COLUMN = re.compile(r"(?:image_)?filename_(?!illum|.*(?:outline|overlay))(.+)", re.IGNORECASE)
_MASK_COLUMN = re.compile(r"(?:image_)?objectsfilename_(.+)", re.IGNORECASE)
_DIRECTORY_COLUMN = re.compile(r"(?:image_)?pathname_.+", re.IGNORECASE)
_PLANE_FEATURES = ("series", "frame", "channel")


def detect(cells: pd.DataFrame, scan: DirectoryScan, source: Source) -> bool:
    is_allowed = not source.pattern and source.layout in (None, "cellprofiler")
    return is_allowed and bool(scan.files) and any(map(_FILE_COLUMN.fullmatch, cells))


def match_images(
    cells: pd.DataFrame, scan: DirectoryScan, source: Source
) -> tuple[list[ImageLocation | None], np.ndarray]:
    """Return the distinct images that `cells` names, and each cell's index among them. Deletes the path columns."""
    file_columns = _find_columns(cells, _FILE_COLUMN)
    mask_columns = {} if source.masks else _find_columns(cells, _MASK_COLUMN)
    directory_columns = [name for name in cells if _DIRECTORY_COLUMN.fullmatch(name)]
    columns_by_name = {re.sub("^image_", "", name.lower()): name for name in cells}
    plane_columns = {
        (feature, channel): columns_by_name[f"{feature}_{channel.lower()}"]
        for feature in _PLANE_FEATURES
        for channel in file_columns
        if f"{feature}_{channel.lower()}" in columns_by_name
    }
    hint_columns = [*directory_columns, *(role for role in ("plate", "well") if role in cells)]
    columns = [*file_columns.values(), *mask_columns.values(), *plane_columns.values(), *hint_columns]
    keys, key_indices = list_distinct_keys(cells, columns)

    paths_by_name = defaultdict(list)
    for path in scan.files:
        paths_by_name[Path(path).name].append(path)
    image_paths = set(split_mask_files(scan.files, (), source)[0])
    locations = []
    for key in keys:
        row = dict(zip(columns, key, strict=True))
        directories = {part for name in hint_columns for part in PureWindowsPath(row[name]).parts}
        files = []
        masks = {name: _find_file(row[column], paths_by_name, directories) for name, column in mask_columns.items()}
        for channel, column in file_columns.items():
            channel_directories = PureWindowsPath(row.get(columns_by_name.get(f"pathname_{channel.lower()}", ""), ""))
            image_path = _find_file(row[column], paths_by_name, directories, channel_directories.parts)
            if image_path and image_path in image_paths:
                series, frame, sample = (_parse_index(row, plane_columns.get((f, channel))) for f in _PLANE_FEATURES)
                files.append(ImageFile(channel, image_path, series, frame or sample or frame))
            elif source.masks != NO_MASKS:
                masks[channel] = image_path
        ranked_masks = sorted((rank, path) for name, path in masks.items() if path and (rank := rank_mask(name)))
        locations.append(ImageLocation(_select_planes(files), masks=tuple(path for _, path in ranked_masks)))
    for name in (*file_columns.values(), *directory_columns):
        del cells[name]
    images = iter(harmony.apply_indices(drop_derived_channels([x for x in locations if x.files], source.channels)))
    return [next(images) if location.files else None for location in locations], key_indices


def _find_columns(cells: pd.DataFrame, expression: re.Pattern[str]) -> dict[str, str]:
    """Return the columns that match `expression`, by the name of their image, in natural order."""
    columns = {match[1]: name for name in cells if (match := expression.fullmatch(name))}
    return {name: columns[name] for name in sorted(columns, key=get_natural_key)}


def _parse_index(row: dict[str, str], column: str | None) -> int | None:
    """CellProfiler writes a negative index where it does not apply."""
    match = re.fullmatch(r"(\d+)(\.0*)?", row[column]) if column else None
    return int(match[1]) if match else None


def _find_file(
    name: str, paths_by_name: dict[str, list[str]], directories: set[str], channel_directories: tuple[str, ...] = ()
) -> str | None:
    """Return the file `name` whose directories agree best with the table's, which are those of another machine."""
    paths = paths_by_name.get(PureWindowsPath(name).name, [])
    if len(paths) <= 1:
        return paths[0] if paths else None
    scores = {
        path: (len(directories.intersection(parts)), len(set(channel_directories).intersection(parts)))
        for path in paths
        for parts in [path.split("/")]
    }
    best_score = max(scores.values())
    best_paths = [path for path, score in scores.items() if score == best_score]
    if len(best_paths) > 1:
        raise InputError(
            f"The table's file {name} could be any of {format_names(best_paths, 3)}. Set --pattern, or narrow --plates."
        )
    return best_paths[0]


def _select_planes(files: list[ImageFile]) -> tuple[ImageFile, ...]:
    """Keep a frame only where it selects among a file's planes: frame 0 is also written for a whole colour image."""
    file_counts = Counter((file.path, file.series) for file in files)
    plane_counts = Counter((file.path, file.series, file.frame) for file in files)
    for file in files:
        if plane_counts[file.path, file.series, file.frame] > 1:
            channels = [other.channel for other in files if other.path == file.path]
            raise InputError(
                f"The table names {file.path} for {format_names(channels)}, and no Frame_ or Channel_ column tells "
                "their planes apart. Export those columns, or describe the files with --pattern."
            )
    return tuple(
        file if file.frame or file_counts[file.path, file.series] > 1 else file._replace(frame=None) for file in files
    )
