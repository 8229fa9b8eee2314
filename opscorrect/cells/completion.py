"""Complete a cell table: give it every role, and one row for each cell."""

import numpy as np
import pandas as pd

from opscorrect.cells.exclusions import ExclusionReasons
from opscorrect.cells.identity import LOCATION_KEYS, format_cell_ids, hash_cell_ids
from opscorrect.errors import format_names
from opscorrect.io.tables import UNNAMED_INDEX, rename_categories, to_categorical
from opscorrect.progress import log

TABLE_DIRECTORY = "image_folder"
"""A temporary column: the directory that the paths of the `image` role are relative to."""


def fill_missing_roles(cell_table: pd.DataFrame) -> None:
    """Add `gene`, `guide`, `label` and `two_genes` where absent, and spell each plate, well and tile in one way."""
    for role, normalize in LOCATION_KEYS.items():
        names = cell_table[role].cat.categories
        spellings = {normalize(name): name for name in sorted(names, key=_rank_spelling)}
        cell_table[role] = rename_categories(cell_table[role], {name: spellings[normalize(name)] for name in names}.get)
    for role in ("gene", "guide"):
        cell_table[role] = to_categorical(cell_table.get(role, pd.Series(np.nan, index=cell_table.index)))
    cell_table["label"] = cell_table["label"].fillna(-1).astype(np.int64) if "label" in cell_table else -1
    has_two_genes = cell_table.get("two_genes", pd.Series(False, index=cell_table.index))
    cell_table["two_genes"] = has_two_genes.fillna(False).astype(bool) & cell_table["gene"].notna()
    for name in {TABLE_DIRECTORY, UNNAMED_INDEX}.intersection(cell_table):
        del cell_table[name]


def _rank_spelling(name: str) -> tuple[bool, bool, int, str]:
    """Rank A01 above A1, a1 and A/1."""
    return name.isalnum(), name.isupper(), len(name), name


def drop_repeated_rows(cell_table: pd.DataFrame, dropped: ExclusionReasons) -> None:
    """Keep one row for each cell id. Cells whose label is used at two positions lose it, and go by their centers."""
    keys = hash_cell_ids(cell_table)
    rows = _find_repeats(keys, dropped)
    if len(rows) == 0:
        return
    _warn_of_repeats(cell_table, rows)
    positions = cell_table[["y", "x"]].iloc[rows].round()
    has_moved = positions.groupby(keys[rows]).transform("nunique").max(axis=1) > 1
    cell_table.loc[has_moved.index[has_moved], "label"] = -1
    _mark_repeats(cell_table, rows, hash_cell_ids(cell_table.iloc[rows]), dropped)


def drop_repeated_keys(cell_table: pd.DataFrame, keys: np.ndarray, dropped: ExclusionReasons) -> None:
    """Keep one row for each of `keys`. If the rows of a key name different genes, the kept one has `two_genes`."""
    rows = _find_repeats(keys, dropped)
    if len(rows):
        _warn_of_repeats(cell_table, rows)
        _mark_repeats(cell_table, rows, keys[rows], dropped)


def _find_repeats(keys: np.ndarray, dropped: ExclusionReasons) -> np.ndarray:
    rows = np.flatnonzero(dropped.is_included)
    return rows[pd.Index(keys[rows]).duplicated(keep=False)]


def _warn_of_repeats(cell_table: pd.DataFrame, rows: np.ndarray) -> None:
    log.warning(f"The table repeats the cells {format_names(pd.unique(format_cell_ids(cell_table.iloc[rows])))}.")


def _mark_repeats(cell_table: pd.DataFrame, rows: np.ndarray, keys: np.ndarray, dropped: ExclusionReasons) -> None:
    repeats = cell_table[["gene", "guide"]].iloc[rows].assign(key=keys).sort_values(["gene", "guide"])
    cell_table.loc[repeats.index, "two_genes"] |= repeats.groupby("key")["gene"].transform("nunique") > 1
    dropped.mark_rows("repeated_row", cell_table.index.isin(repeats.index[repeats.duplicated("key")]))
