"""Match the cells to the rows of another table. A join never adds or repeats a row."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS, combine_hashes, hash_categories, normalize_key, to_hundredths
from opscorrect.errors import InputError, format_names
from opscorrect.io.tables import normalize_dtypes, rename_categories, to_categorical
from opscorrect.progress import log

_MAX_LISTED_KEY_COUNT = 100


def hash_row_keys(table: pd.DataFrame, on: Sequence[str]) -> np.ndarray:
    """Hash each row's `on` columns, with one hash for all spellings of a plate, well or tile."""
    keys = np.zeros(len(table), np.uint64)
    for name in on:
        if name in ("label", "y", "x"):
            keys = combine_hashes(keys, to_hundredths(table[name]))
        else:
            column = rename_categories(to_categorical(table[name]), LOCATION_KEYS.get(name, normalize_key))
            keys = combine_hashes(keys, hash_categories(column))
    return keys


def match_rows(cell_table: pd.DataFrame, other: pd.DataFrame, on: Sequence[str], origin: object) -> np.ndarray:
    """Find each cell's row in another table.

    Parameters
    ----------
    cell_table, other
        The tables.
    on
        The key columns.
    origin
        A description of `other`, for messages.

    Returns
    -------
    Each cell's row number in `other`, or -1.

    Raises
    ------
    InputError
        If rows of `other` that share a key differ.
    """
    keys = hash_row_keys(other, on)
    is_first = ~pd.Index(keys).duplicated()
    if not is_first.all():
        distinct_keys = other.drop(columns=list(on)).assign(_key=keys).drop_duplicates()["_key"]
        conflicts = other.loc[distinct_keys.index[distinct_keys.duplicated()]]
        if len(conflicts):
            raise InputError(
                f"{origin} has differing rows for the same {'/'.join(on)}: {_format_keys(conflicts, on)}. "
                "Keep one of each."
            )
        log.warning(f"{origin} repeats {_format_keys(other[~is_first], on)}; each is used once.")
    indices = pd.Index(keys[is_first]).get_indexer(hash_row_keys(cell_table, on))
    return np.append(np.flatnonzero(is_first), -1)[indices]


def _format_keys(table: pd.DataFrame, on: Sequence[str]) -> str:
    keys = table[list(on)].drop_duplicates().head(_MAX_LISTED_KEY_COUNT)
    return format_names("/".join(map(str, key)) for key in keys.itertuples(index=False))


def take_columns(other: pd.DataFrame, rows: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """Take the row numbers `rows` of `other`, with missing values for -1, and give them `index`."""
    return normalize_dtypes(other.reset_index(drop=True).reindex(rows).set_axis(index))


def check_merged_cells(column: pd.Series, origin: object) -> None:
    """Refuse a column that looks like merged cells saved as text: most values stand once, above empty fields.

    Parameters
    ----------
    column
        A column of a plate map or a library, in the file's order.
    origin
        The file, for the error message.

    Raises
    ------
    InputError
        If the column has that form, since its empty fields may or may not repeat the value above.
    """
    is_filled = column.notna().to_numpy()
    heads_empty_fields = is_filled[:-1] & ~is_filled[1:]
    if heads_empty_fields.any() and is_filled[0] and 2 * heads_empty_fields.sum() > is_filled.sum():
        raise InputError(
            f"Column {column.name} of {origin} is empty in {np.count_nonzero(~is_filled):,} rows, such as that below "
            f"{column.iloc[heads_empty_fields.argmax()]}, as merged cells are when saved as text. "
            "Write the value in every row, or pass the .xlsx workbook."
        )
