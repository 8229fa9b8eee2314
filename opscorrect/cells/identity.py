"""Normalize the names of plates, wells and tiles, and identify cells.

Runs store the hashes that are made here, so they must never change.
"""

import hashlib
import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from opscorrect.io.tables import combine_categories, rename_categories

_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_WELL = re.compile(r"(?:well[ _-]?)?([a-z]|a[a-f])[/_ -]?0*(\d{1,2})", re.IGNORECASE)
_ROW_COLUMN = re.compile(r"r0*([1-9]\d?)[_-]?c0*(\d{1,2})", re.IGNORECASE)
_ALPHABET_SIZE = 26


def normalize_key(name: object) -> str:
    """Return one spelling for 1, "1", 1.0 and "001". Other names lose only their outer spaces."""
    text = str(name).strip()
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def normalize_well_key(name: object) -> str:
    """Return one spelling for A1, A01, a1, A/1 and r01c01. Names such as Well1 and 3 are opaque."""
    text = normalize_key(name)
    if match := _ROW_COLUMN.fullmatch(text):
        prefix_index, letter_index = divmod(int(match[1]) - 1, _ALPHABET_SIZE)
        return ("", "A", "B", "C")[prefix_index] + chr(ord("A") + letter_index) + match[2]
    match = _WELL.fullmatch(text)
    return match[1].upper() + match[2] if match else text


LOCATION_KEYS: dict[str, Callable[[object], str]] = {
    "plate": normalize_key,
    "well": normalize_well_key,
    "tile": normalize_key,
}
UNNAMED = {"plate": "1", "well": "all", "tile": "0"}
"""The names in a screen where neither the table nor the images give one."""


def combine_hashes(key: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    """Mix `other` into the 64-bit hashes `key`, with the finalizer of SplitMix64."""
    key = key * np.uint64(0x9E3779B97F4A7C15) + np.asarray(other).astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        key = (key ^ (key >> np.uint64(shift))) * np.uint64(factor)
    return key ^ (key >> np.uint64(31))


def hash_names(names: Iterable[object]) -> np.ndarray:
    """Compute a 64-bit hash of each name."""
    digests = (hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def hash_categories(column: pd.Series) -> np.ndarray:
    """Hash each value of a categorical column. A missing value has the hash 0."""
    return np.append(hash_names(column.cat.categories), np.uint64(0))[column.cat.codes]


def to_hundredths(column: pd.Series) -> np.ndarray:
    """Round a numeric column to whole hundredths. Values that are not finite become 0."""
    return np.round(np.nan_to_num(column.to_numpy(np.float64), posinf=0, neginf=0) * 100).astype(np.int64)


def combine_tile_names(cell_table: pd.DataFrame) -> pd.Series:
    """Return `plate/well/tile` for each cell, in normalized spelling."""
    return combine_categories(rename_categories(cell_table[role], key) for role, key in LOCATION_KEYS.items())


def hash_cell_ids(cell_table: pd.DataFrame) -> np.ndarray:
    """Hash the ids that `format_cell_ids` spells out."""
    label = cell_table["label"].to_numpy()
    label_keys = combine_hashes(hash_categories(combine_tile_names(cell_table)), label)
    row_keys = combine_hashes(label_keys, to_hundredths(cell_table["y"]))
    return np.where(label >= 0, label_keys, combine_hashes(row_keys, to_hundredths(cell_table["x"])))


def format_cell_ids(cell_table: pd.DataFrame) -> np.ndarray:
    """Return `plate/well/tile/label` for each cell, or `plate/well/tile/y_x` for a cell without a label."""
    suffixes = cell_table["label"].to_numpy().astype(str).astype(object)
    is_unlabeled = cell_table["label"].to_numpy() < 0
    y, x = (to_hundredths(cell_table[axis])[is_unlabeled] / 100 for axis in "yx")
    suffixes[is_unlabeled] = [f"{row:.2f}_{column:.2f}" for row, column in zip(y, x, strict=True)]
    tiles = combine_tile_names(cell_table)
    return np.append(tiles.cat.categories.to_numpy(object), "unknown")[tiles.cat.codes] + "/" + suffixes


def group_row_indices(index: np.ndarray) -> dict[int, np.ndarray]:
    """Return the rows that hold each value of `index` other than -1."""
    rows = pd.Series(index).groupby(index).indices
    rows.pop(-1, None)
    return rows
