"""Join plate maps, per-cell annotations and lists of cells to keep."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS, format_cell_ids
from opscorrect.cells.joins import check_merged_cells, hash_row_keys, match_rows, take_columns
from opscorrect.cells.roles import Roles, index_column_names, match_column, parse_flags
from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.delimited import DelimitedFile, normalize_column_name
from opscorrect.io.layouts import KNOWN_COLUMNS
from opscorrect.io.tables import TableFile, concat_tables, to_categorical
from opscorrect.progress import log

_CELL_KEYS = (*LOCATION_KEYS, "label", "y", "x")
_KEY_ROLES = (*_CELL_KEYS, "well_row", "well_column", "uid")
_OTHER_KEY_COLUMNS = {
    "well": ("well_position", "well_name", "metadata_well_position"),
    "well_row": ("well_row", "row"),
    "well_column": ("well_column", "well_col", "column", "col"),
}
_KNOWN_COLUMNS = KNOWN_COLUMNS.union(*_OTHER_KEY_COLUMNS.values())


def join_plate_map(
    cell_table: pd.DataFrame, path: Path, aliases: Mapping[str, str], design_columns: Collection[str]
) -> pd.DataFrame:
    """Add the columns of a table of wells or plates to the cells.

    Parameters
    ----------
    cell_table
        The cells, with roles as columns.
    path
        The plate map.
    aliases
        The user's name for the column of each role.
    design_columns
        The columns that `--env`, `--target` and `--condition` name.

    Returns
    -------
    The cells with the added columns.

    Raises
    ------
    InputError
        If no row matches, rows contradict each other or the cells, or one of `design_columns` looks like merged cells.
    """
    table = _read_side_table(path, aliases, fill_keys=True)
    on = [role for role in ("plate", "well") if role in table]
    if not on:
        raise InputError(f"{path} needs a column well, plate or both. It has {format_names(table, 20)}.")
    for name in filter(None, (match_column(table, name, {}) for name in design_columns)):
        if name not in on:
            check_merged_cells(table[name], path)
    if "gene" in design_columns and cell_table["gene"].isna().all() and (gene := _find_role_column(table, "gene")):
        check_merged_cells(table[gene], path)
    return _join_table(cell_table, table, on, f"--plate-map {path}")


def join_annotations(cell_table: pd.DataFrame, path: Path, aliases: Mapping[str, str]) -> pd.DataFrame:
    """Add the columns of a table with one row for each cell, as `join_plate_map` does for wells."""
    table = _read_side_table(path, aliases)
    return _join_table(cell_table, table, _choose_cell_keys(cell_table, table, path), f"--annotations {path}")


def mark_listed_cells(cell_table: pd.DataFrame, path: Path, aliases: Mapping[str, str]) -> np.ndarray:
    """Mark the cells that a `--keep` file lists.

    Parameters
    ----------
    cell_table
        The cells, with roles as columns.
    path
        A table of the cells' keys, with an optional boolean column `keep`; or one cell id to a line.
    aliases
        The user's name for the column of each role.

    Returns
    -------
    A boolean for each cell.

    Raises
    ------
    InputError
        If the file lists none of the cells, or a value of `keep` is not a boolean.
    """
    file = TableFile(path, _KNOWN_COLUMNS)
    if len(file.names) == 1:
        is_listed = pd.Index(format_cell_ids(cell_table)).isin(_read_cell_ids(file))
    else:
        table = _read_side_table(path, aliases)
        on = _choose_cell_keys(cell_table, table, path)
        if flag_name := match_column(table, "keep", {}):
            flags = parse_flags(table[flag_name])
            if invalid_values := list(table[flag_name][flags.isna()].dropna().unique()):
                raise InputError(
                    f"Column {flag_name} of {path} holds {format_names(invalid_values)}. Use true or false."
                )
            table = table[flags.fillna(False).to_numpy(bool)]
        is_listed = np.isin(hash_row_keys(cell_table, on), hash_row_keys(table, on))
    if not is_listed.any():
        example = format_cell_ids(cell_table.head(1))[0]
        raise InputError(f"--keep {path} names none of the cells. Write their ids like {example}.")
    return is_listed


def _read_cell_ids(file: TableFile) -> set[str]:
    if file.row_count is not None:
        return set(to_categorical(file.read(file.names)[file.names[0]]).cat.categories)
    with wrap_read_errors(file.path):  # The first line may be an id, and not a header.
        return {line.strip().strip(',;"') for line in DelimitedFile(file.path, ()).read_lines()}


def _read_side_table(path: Path, aliases: Mapping[str, str], fill_keys: bool = False) -> pd.DataFrame:
    """Read a table that names its key columns by role, or as the cell table does.

    With `fill_keys`, an empty plate or row is the one above it, as merged cells leave it.
    """
    file = TableFile(path, _KNOWN_COLUMNS | {normalize_column_name(name) for name in aliases.values()})
    index = index_column_names(file.names)
    chosen = {role: name for role, name in aliases.items() if normalize_column_name(name) in index}
    roles = Roles.from_columns(file.names, chosen)
    keys = {role: name for role, name in roles.columns.items() if role in _KEY_ROLES}
    for role, candidates in _OTHER_KEY_COLUMNS.items():
        if "well" not in keys and (matches := [index[name] for name in candidates if name in index]):
            keys.setdefault(role, matches[0])
    key_roles = Roles(roles.layout, keys)
    table = file.read(key_roles.select_columns(file.names, ()), roles.text_columns)
    if fill_keys and (well_name := keys.get("well", keys.get("well_column"))):
        names = [keys[role] for role in ("plate", "well_row") if role in keys]
        table = table.assign(**{name: table[name].ffill() for name in names}).dropna(subset=well_name)
    table = key_roles.apply(table, (), path)
    return table.drop(columns=[name for name in table if name.startswith("__")])


def _choose_cell_keys(cell_table: pd.DataFrame, table: pd.DataFrame, path: Path) -> list[str]:
    on = [role for role in LOCATION_KEYS if role in table or cell_table[role].nunique() > 1]
    on += ["label"] if "label" in table and (cell_table["label"] >= 0).any() else ["y", "x"]
    if not set(on) <= set(table):
        raise InputError(
            f"{path} needs the columns plate, well, tile and label (or y and x). It has {format_names(table, 20)}."
        )
    return on


def _find_role_column(table: pd.DataFrame, role: str) -> str | None:
    """Find a side table's gene or guide column. In a plate map, a barcode is that of the plate."""
    names = [name for name in table if "barcode" not in name.lower()]
    return f"table_{role}" if f"table_{role}" in table else Roles.from_columns(names, {}).columns.get(role)


def _join_table(cell_table: pd.DataFrame, table: pd.DataFrame, on: list[str], origin: str) -> pd.DataFrame:
    rows = match_rows(cell_table, table, on, origin)
    if (rows < 0).all():
        raise InputError(f"No row of {origin} matches a cell by {', '.join(on)}. Check how it spells them.")
    if (rows < 0).any():
        log.warning(f"{origin} has no row for {np.count_nonzero(rows < 0):,} cells, whose new columns stay empty.")
    added = take_columns(table.drop(columns=list(_CELL_KEYS), errors="ignore"), rows, cell_table.index)
    for role in ("gene", "guide"):
        if cell_table[role].isna().all() and (name := _find_role_column(added, role)):
            added[role] = to_categorical(added.pop(name) if name == f"table_{role}" else added[name])
    columns = {
        name: _merge_columns(cell_table[name], added[name], origin) if name in cell_table else added[name]
        for name in added
    }
    return cell_table.assign(**columns)


def _merge_columns(existing: pd.Series, added: pd.Series, origin: str) -> pd.Series:
    """Fill the gaps of two columns of one name from each other, unless they disagree."""
    stacked = concat_tables([existing.to_frame(), added.to_frame()])[added.name]
    first = stacked.iloc[: len(added)].set_axis(added.index)
    second = stacked.iloc[len(added) :].set_axis(added.index)
    is_conflict = (first.notna() & second.notna() & (first != second)).to_numpy(bool)
    if is_conflict.any():
        raise InputError(
            f"The cells already have a column {added.name}, and {origin} gives {is_conflict.sum():,} of them another "
            f"value ({second[is_conflict].iloc[0]} for {first[is_conflict].iloc[0]}). Rename or remove one."
        )
    return first.where(first.notna(), second)
