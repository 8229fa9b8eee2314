"""Single-cell crops that were extracted already: one array, or a directory with a file for each cell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import UNNAMED
from opscorrect.cells.joins import hash_row_keys
from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.arrays import Array, resolve_axes
from opscorrect.io.image_files import read_file_header
from opscorrect.io.images import Image, ImageFile, build_channels
from opscorrect.io.patterns import match_pattern
from opscorrect.io.tables import UNNAMED_INDEX, make_constant_column, to_categorical
from opscorrect.outputs import compute_fingerprint, get_file_stamp
from opscorrect.screen.channels import match_channels
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import MAX_CROP_SIZE, Source

_DEFAULT_PATTERN = "{gene};{guide};{plate};{well};{tile};{label}.*"
_MAX_STORED_SIZE = 2 * MAX_CROP_SIZE
_MIN_MATCHED_FRACTION = 0.5


@dataclass(frozen=True)
class ReadyCut:
    """`files` holds a path for each crop or, if `is_stacked`, that of one array. `template` describes one crop."""

    files: list[str]
    is_stacked: bool
    template: Image

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Read the crops `indices` as (cell, channel, y, x)."""
        if not self.is_stacked:
            return np.stack([self._read_file(self.files[index]) for index in indices])
        with wrap_read_errors(self.files[0]):
            crops = np.load(self.files[0], mmap_mode="r")[indices]
        axes = self.template.arrays[0].axes
        if "C" not in axes:
            crops = crops[..., None]
            axes += "C"
        crops = np.moveaxis(crops, [1 + axes.index(axis) for axis in "CYX"], [1, 2, 3])
        projections = crops.reshape(*crops.shape[:4], -1).max(axis=4)
        return projections[:, [channel.index for channel in self.template.channels]]

    def compute_stamp(self, indices: np.ndarray) -> str:
        """Return a fingerprint that changes with the files of the crops `indices`."""
        paths = self.files if self.is_stacked else [self.files[index] for index in indices]
        stamps = [get_file_stamp(Path(path)) for path in paths]
        return compute_fingerprint(self.template.names, self.template.arrays[0].axes, stamps)

    def _read_file(self, path: str) -> np.ndarray:
        expected = self.template.arrays[0]
        array = read_file_header(path, [expected.axes.replace("T", "")])
        if (array.shape, array.dtype) != (expected.shape, expected.dtype):
            raise InputError(
                f"{path} is {array.dtype} {array.shape}, but {expected.path} is {expected.dtype} {expected.shape}. "
                "All crops must have one type and shape."
            )
        indices = [channel.index for channel in self.template.channels]
        if any(array.names) and any(expected.names) and array.names != expected.names:
            if sorted(array.names) != sorted(expected.names):
                raise InputError(
                    f"{path} has the channels {format_names(array.names)}, but {expected.path} has "
                    f"{format_names(expected.names)}. All crops must have the same stains."
                )
            indices = [array.names.index(expected.names[index]) for index in indices]
        return np.stack(array.read(slice(None), slice(None), indices))


def match_crops(
    cells: pd.DataFrame, scan: DirectoryScan, source: Source, channel_order: Sequence[str] = ()
) -> tuple[ReadyCut, np.ndarray]:
    """Find each cell's crop, and add the roles that the table lacks.

    Parameters
    ----------
    cells
        The cell table, which is modified.
    scan, source
        The files, and the settings.
    channel_order
        As for `match_channels`.

    Returns
    -------
    tuple of ReadyCut and numpy.ndarray
        The crops, and each cell's index among them, or -1.

    Raises
    ------
    InputError
        If the rows cannot be matched to the crops, or the crops are too large or smaller than `source.crop`.
    """
    files = scan.files
    if not files:
        raise InputError(
            f"{format_names(source.plates)} is neither a directory made by ingest nor holds .npy or TIFF crops."
        )
    for name in (UNNAMED_INDEX, "index"):
        if "label" not in cells and name in cells and cells[name].dtype.kind in "iu":
            cells["label"] = cells[name]
    stack = _open_stack(files, len(cells))
    if stack is not None:
        shape = stack.shape[1:]
        axes = resolve_axes(files[0], "Q" * len(shape), shape, source.axes)
        array = Array(files[0], False, axes, shape, stack.dtype.name)
        crop_indices = np.arange(len(stack))
    else:
        crop_indices = _match_files(cells, files, source)
        array = read_file_header(files[crop_indices.max()], source.axes)
    image = Image.from_channels(build_channels(array, ImageFile("", array.path)))
    template = match_channels([image], source, channel_order)[0]
    _check_crop_size(template, source.crop)
    for role in UNNAMED.keys() - set(cells):
        cells[role] = make_constant_column(UNNAMED[role], cells)
    if "label" in cells and "y" not in cells and cells.duplicated([*UNNAMED, "label"]).any():
        cells["table_label"] = cells.pop("label")  # Nothing else would tell these crops apart.
    if "label" not in cells:
        cells["label"] = crop_indices
    for axis, length in zip("yx", template.shape, strict=True):
        if axis not in cells:
            cells[axis] = float(length // 2)
    return ReadyCut(files, stack is not None, template), crop_indices


def _open_stack(files: list[str], row_count: int) -> np.ndarray | None:
    """Return the array of all the crops, or None if each crop has a file."""
    if len(files) > 1 or not files[0].endswith(".npy"):
        return None
    with wrap_read_errors(files[0]):
        stack = np.load(files[0], mmap_mode="r")
        crop_count = len(stack)
    if crop_count == row_count:
        return stack
    if row_count == 1:
        return None
    raise InputError(
        f"{files[0]} holds {crop_count:,} crops, but the table has {row_count:,} rows. They must correspond."
    )


def _check_crop_size(template: Image, crop: int | None) -> None:
    side = min(template.shape)
    if max(template.shape) > _MAX_STORED_SIZE:
        raise InputError(
            f"{template.path} has the size {template.shape}; the limit for a ready-cut crop is {_MAX_STORED_SIZE:,} "
            "pixels. If these are tiles, pass them with --plates."
        )
    if crop and crop > side:
        raise InputError(f"--crop {crop} is larger than the ready-cut crops, which are {side} pixels. Leave it out.")


def _match_files(cells: pd.DataFrame, files: list[str], source: Source) -> np.ndarray:
    """Match by the fields in the files' names, or else by a column that holds their paths, names or stems."""
    if fields_by_path := match_pattern(source.pattern or _DEFAULT_PATTERN, files):
        fields = pd.DataFrame.from_dict(fields_by_path, orient="index")
        if "label" in fields:
            fields["label"] = pd.to_numeric(fields["label"], errors="coerce")
            fields = fields if fields["label"].isna().all() else fields.dropna(subset="label")
        shared_columns = [name for name in fields if name in cells]
        for columns in (shared_columns, [name for name in shared_columns if name != "label"]):
            file_keys = pd.Index(hash_row_keys(fields, columns))
            if file_keys.is_unique:
                matches = file_keys.get_indexer(hash_row_keys(cells, columns))
                if (matches >= 0).mean() > _MIN_MATCHED_FRACTION:
                    return np.where(matches >= 0, pd.Index(files).get_indexer(fields.index)[matches], -1)
    spellings = [
        (spelling, index)
        for index, path in enumerate(map(Path, files))
        for spelling in (path.stem, path.name, "/".join(path.parts[-2:]))
    ]
    counts = Counter(spelling for spelling, _ in spellings)
    indices_by_spelling = {spelling: index for spelling, index in spellings if counts[spelling] == 1}
    candidates = ["image"] if "image" in cells else [name for name in cells if cells[name].is_unique]
    min_fraction = 0 if "image" in cells else _MIN_MATCHED_FRACTION
    all_matches = (_look_up_files(cells[name], indices_by_spelling) for name in candidates)
    column_matches = [matches for matches in all_matches if (matches >= 0).mean() > min_fraction]
    if not column_matches or any(not np.array_equal(matches, column_matches[0]) for matches in column_matches):
        raise InputError(
            f"Cannot tell which row of the table belongs to {files[0]}. Name the column of file names with "
            "--column image=NAME, or describe the names with --pattern, as in '{well}_{label}.npy'."
        )
    return column_matches[0]


def _look_up_files(column: pd.Series, indices_by_spelling: dict[str, int]) -> np.ndarray:
    column = to_categorical(column)
    indices = []
    for value in column.cat.categories:
        parts = Path(value.replace("\\", "/")).parts[-2:]
        indices.append(indices_by_spelling.get("/".join(parts), indices_by_spelling.get(parts[-1], -1)))
    return np.array([*indices, -1])[column.cat.codes]
