"""Tell apart the cells of several tables before they are stacked."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.joins import hash_row_keys
from opscorrect.errors import InputError
from opscorrect.io.tables import make_constant_column

_STORE_SUFFIX = re.compile(r"(\.ome)?\.zarr$")
_MAX_CONFLICT_FRACTION = 0.5


def name_plates(tables: Sequence[pd.DataFrame], paths: Sequence[Path], primary_count: int) -> None:
    """Name the plates after directories, if tables without a plate column hold the same tiles in different ones.

    Parameters
    ----------
    tables
        The tables, with roles as columns. They gain the column `plate`.
    paths
        The file of each table.
    primary_count
        The number of leading tables that list cells. The others are joined to those.

    Raises
    ------
    InputError
        If only some of the leading tables have a plate column.
    """
    has_plate = ["plate" in table for table in tables[:primary_count]]
    if any(has_plate) and not all(has_plate):
        raise InputError(
            f"{paths[has_plate.index(True)]} has a plate column, and {paths[has_plate.index(False)]} has none. Add it."
        )
    directories = [path.parent.parts for path in paths]
    if any(has_plate) or len(set(directories[:primary_count])) == 1:
        return
    primary_tables = tables[:primary_count]
    tile_keys = [_hash_distinct_keys(table, ("well", "tile")) for table in primary_tables]
    cell_keys = [_hash_distinct_keys(table, ("well", "tile", "label")) for table in primary_tables]
    depth = len(Path(os.path.commonpath([path.parent for path in paths])).parts) + 1
    # In batch1/plate1 and batch1/plate2, the same cell ids show that the plates lie one level deeper.
    while _has_shared_key(cell_keys, directories, [parts[:depth] for parts in directories]):
        depth += 1
    prefixes = [parts[:depth] for parts in directories]
    if _has_shared_key(tile_keys, prefixes, [()] * len(prefixes)):
        names = _name_directories(prefixes)
        for table, prefix in zip(tables, prefixes, strict=True):
            table["plate"] = make_constant_column(names[prefix], table)


def _hash_distinct_keys(table: pd.DataFrame, roles: Sequence[str]) -> np.ndarray:
    return pd.unique(hash_row_keys(table, [role for role in roles if role in table]))


def _has_shared_key(keys: list[np.ndarray], owners: Sequence[tuple], scopes: Sequence[tuple]) -> bool:
    """Test whether two tables with the same scope and different owners have a key in common."""
    sizes = list(map(len, keys))
    columns = {"key": np.concatenate(keys)}
    for name, values in (("owner", owners), ("scope", scopes)):
        columns[name] = np.repeat(pd.factorize(pd.Series(values[: len(keys)], dtype=object))[0], sizes)
    return bool(pd.DataFrame(columns).drop_duplicates().duplicated(["key", "scope"]).any())


def _name_directories(directories: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Name each directory by the fewest trailing path components that tell all of them apart."""
    for length in range(1, max(map(len, directories)) + 1):
        names = {parts: _STORE_SUFFIX.sub("", "_".join(parts[-length:])) for parts in directories}
        if len(set(names.values())) == len(names):
            break
    return names


def find_conflicting_tables(
    cell_table: pd.DataFrame,
    paths: Sequence[Path],
    row_counts: Sequence[int],
    content_hashes: np.ndarray,
    other_keys: Sequence[str],
) -> tuple[Path, Path] | None:
    """Find two files of one directory that use the same cell ids for different content.

    Parameters
    ----------
    cell_table
        The stacked tables.
    paths, row_counts
        The file and the number of rows of each table.
    content_hashes
        A hash of each row's center or features.
    other_keys
        Columns that tell cells apart, beside plate, well, tile and label.

    Returns
    -------
    A file, and one in which most ids conflict with those of earlier files; None if there is no such pair.
    """
    if len(paths) < 2 or "label" not in cell_table:
        return None
    on = [name for name in (*LOCATION_KEYS, "label", *other_keys) if name in cell_table]
    table_index = np.repeat(np.arange(len(paths)), row_counts)
    directory_index = pd.factorize(np.array([str(path.parent) for path in paths], object))[0]
    rows = pd.DataFrame({"table": table_index, "content": content_hashes})
    first_rows = rows.groupby([directory_index[table_index], hash_row_keys(cell_table, on)], sort=False).transform(
        "first"
    )
    is_conflict = ((rows != first_rows).all(axis=1) & (cell_table["label"] >= 0)).to_numpy()
    conflict_fractions = np.bincount(table_index, is_conflict, len(paths)) / np.maximum(row_counts, 1)
    index = int(conflict_fractions.argmax())
    if conflict_fractions[index] <= _MAX_CONFLICT_FRACTION:
        return None
    return paths[first_rows["table"][is_conflict & (table_index == index)].iloc[0]], paths[index]
