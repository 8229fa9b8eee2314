"""Read a screen's cell tables into one table."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.centers import choose_centers, list_center_pairs
from opscorrect.cells.completion import TABLE_DIRECTORY
from opscorrect.cells.joins import hash_row_keys, match_rows, take_columns
from opscorrect.cells.library import join_library
from opscorrect.cells.perturbations import clean_perturbations
from opscorrect.cells.query import list_query_columns
from opscorrect.cells.roles import Roles
from opscorrect.cells.stacking import find_conflicting_tables, name_plates
from opscorrect.errors import InputError, format_names
from opscorrect.io.layouts import GENERIC, LAYOUTS, Layout
from opscorrect.io.patterns import match_first_pattern
from opscorrect.io.tables import TableFile, check_row_count, concat_tables, make_constant_column
from opscorrect.progress import log, map_in_threads
from opscorrect.screen.discovery import read_embedded_tables
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source
from opscorrect.screen.table_search import (
    expand_directories,
    find_generic_tables,
    find_image_table,
    find_layout_library,
    find_layout_tables,
    open_table,
)

_JOIN_KEYS = ("image_number", "plate", "well", "tile", "label")
_IMAGE_KEY = re.compile(r"image$|image_number$|(image_)?(filename|pathname|url)_", re.IGNORECASE)


@dataclass(frozen=True)
class CellTable:
    """Cells with roles as columns, and where they come from.

    Attributes
    ----------
    aliases
        The user's name for the column of each role.
    paths
        Every file that was read, starting with one that lists cells.
    """

    cells: pd.DataFrame
    layout: Layout
    aliases: dict[str, str]
    paths: list[Path]


def read_cells(scan: DirectoryScan, source: Source) -> CellTable:
    """Read the cells of `--cells`, or of the tables in or beside the plates.

    Parameters
    ----------
    scan
        The contents of the plates.
    source
        The screen.

    Returns
    -------
    One table of all cells.

    Raises
    ------
    InputError
        If there is no table, or one is empty, ambiguous or over the row limit.
    """
    paths = source.cells or find_layout_tables(scan, source)
    table = None if paths else _read_embedded_tables(scan, source)
    table = table or _read_files(open_tables(paths or find_generic_tables(scan, source), source), source)
    check_row_count(len(table.cells), table.paths)
    if not len(table.cells):
        raise InputError(f"{format_names(table.paths)} is empty: it has a header and no rows. Check --cells.")
    return assign_perturbations(table, source)


def open_tables(paths: Sequence[str], source: Source) -> list[tuple[TableFile, Roles]]:
    """Open the tables at `paths`, and check their row counts and `--column` before any row is read."""
    table_paths = expand_directories(paths)
    if not table_paths:
        raise InputError(f"{format_names(paths)} holds no table. Name the files, or a glob of them.")
    tables = [open_table(path, source) for path in table_paths]
    primary_tables = [table for table in tables if table[1].has_centers] or tables
    check_row_count(sum(file.row_count or 0 for file, _ in primary_tables), table_paths)
    return tables


def check_chosen_columns(table: CellTable, file: TableFile, source: Source) -> None:
    """Raise `InputError` if a `--column` names a column that none of the tables has."""
    for role, name in source.columns.items():
        if role not in table.aliases:
            raise InputError(
                f"--column {role}={name}: {file.path} has no such column. Use one of {format_names(file.names, 30)}."
            )


def assign_perturbations(table: CellTable, source: Source) -> CellTable:
    """Join `--library` to the cells of a whole screen, and clean their genes and guides."""
    if source.library:
        table = _add_library(table, Path(source.library))
    origin = source.library or format_names(table.paths, 2)
    return replace(table, cells=clean_perturbations(table.cells, origin))


def build_cell_table(
    frame: pd.DataFrame, path: Path, source: Source, required_names: Collection[str] = ()
) -> CellTable:
    """Assign the roles of one file's rows, and add what the file's name and its layout's library say.

    Parameters
    ----------
    frame
        The rows as they were read.
    path
        Their file.
    source
        The screen.
    required_names
        Columns to keep even in a wide table, beside those of the query.

    Returns
    -------
    The file's cells.
    """
    roles = Roles.from_columns(list(frame), source.columns, source.layout)
    cells = roles.apply(frame, [*list_query_columns(source.query), *required_names], path)
    if roles.layout is not GENERIC or "well" not in cells:
        layouts = LAYOUTS if roles.layout is GENERIC else [roles.layout]
        patterns = tuple(pattern for layout in layouts for pattern in layout.tables + layout.side_tables)
        for role, value in match_first_pattern(patterns, [str(path)])[1].get(str(path), {}).items():
            if role not in cells:
                cells[role] = make_constant_column(value, cells)
    if "image" in cells:
        cells[TABLE_DIRECTORY] = make_constant_column(str(path.parent), cells)
    table = CellTable(cells, roles.layout, roles.columns, [path])
    if not roles.layout.library or source.library:
        return table
    if library_path := find_layout_library(path, roles.layout.library):
        return _add_library(table, library_path)
    log.warning(
        f"{path} has no {roles.layout.library} beside it, so its own {roles.columns.get('gene', 'gene')} is the "
        "target. Pass the library with --library for gene symbols and controls."
    )
    return table


def join_image_table(table: CellTable, source: Source) -> CellTable:
    """Join the `Image.csv` beside a CellProfiler object table. Image numbers restart in each run of CellProfiler."""
    path = find_image_table(table.paths[0]) if "image_number" in table.cells else None
    if path is None:
        return table
    images = _read_file(*open_table(path, source), source)
    cells = _join_side_table(table.cells, images.cells, str(path))
    return CellTable(cells, table.layout, images.aliases | table.aliases, [*table.paths, path])


def merge_descriptions(cells: pd.DataFrame, tables: Sequence[CellTable]) -> CellTable:
    """Describe `cells` with the first known layout, the aliases and the paths of the `tables` that they come from."""
    layout = next((table.layout for table in tables if table.layout is not GENERIC), GENERIC)
    aliases = {role: name for table in reversed(tables) for role, name in table.aliases.items()}
    return CellTable(cells, layout, aliases, list(dict.fromkeys(path for table in tables for path in table.paths)))


def _add_library(table: CellTable, path: Path) -> CellTable:
    return replace(table, cells=join_library(table.cells, path), paths=[*table.paths, path])


def _read_embedded_tables(scan: DirectoryScan, source: Source) -> CellTable | None:
    frame = read_embedded_tables(scan, source)
    if frame is None:
        return None
    roles = Roles.from_columns(list(frame), source.columns)
    cells = roles.apply(frame, list_query_columns(source.query), "the store's tables")
    return CellTable(cells, Layout("ngio tables"), roles.columns, [Path(store) for store in scan.plates])


def _read_files(files: list[tuple[TableFile, Roles]], source: Source) -> CellTable:
    """Stack the tables that have centers, and join the others to them."""
    listed_paths = {file.path for file, _ in files}
    image_paths = {file.path: find_image_table(file.path) for file, roles in files if "image_number" in roles.columns}
    joined_paths = set(image_paths.values())

    def read_with_images(opened: tuple[TableFile, Roles]) -> CellTable:
        file, roles = opened
        table = _read_file(file, roles, source)
        needs_images = image_paths.get(file.path) in listed_paths or not {"gene", "well"} <= roles.columns.keys()
        return join_image_table(table, source) if needs_images else table

    files = sorted(
        (pair for pair in files if pair[0].path not in joined_paths), key=lambda pair: not pair[1].has_centers
    )
    tables = map_in_threads("Reading tables", read_with_images, files)
    primary_count = sum("y" in table.cells for table in tables) or len(tables)
    frames = [table.cells for table in tables]
    paths = [table.paths[0] for table in tables]
    if all("well" in frame for frame in frames[:primary_count]):
        name_plates(frames, paths, primary_count)
    cells = concat_tables(frames[:primary_count])
    _check_distinct_cells(cells, paths[:primary_count], list(map(len, frames[:primary_count])))
    side_frames = defaultdict(list)
    for table in tables[primary_count:]:
        side_frames[frozenset(table.aliases)].append(table.cells)
    for similar_frames in side_frames.values():
        origin = f"The table without centers among {format_names(paths[primary_count:], 3)}"
        cells = _join_side_table(cells, concat_tables(similar_frames), origin)
    table = merge_descriptions(cells, tables)
    check_chosen_columns(table, files[0][0], source)
    return table


def _read_file(file: TableFile, roles: Roles, source: Source) -> CellTable:
    names = roles.select_columns(file.names, list_query_columns(source.query))
    if not roles.has_centers or source.columns.keys() & {"y", "x"}:
        return build_cell_table(file.read(names, roles.text_columns), file.path, source)
    center_names = [name for pair in list_center_pairs(file.names, roles) for name in pair]
    frame = file.read([*names, *center_names], roles.text_columns)
    y_name, x_name = choose_centers(frame, roles, file.path)
    if y_name != roles.columns["y"]:
        source = replace(source, columns=source.columns | {"y": y_name, "x": x_name})
    unused_names = set(center_names) - {*names, y_name, x_name}
    return build_cell_table(frame.drop(columns=list(unused_names)), file.path, source)


def _check_distinct_cells(cells: pd.DataFrame, paths: list[Path], row_counts: list[int]) -> None:
    image_keys = [name for name in cells if _IMAGE_KEY.match(name)]
    if len(paths) < 2 or "y" not in cells or not ("tile" in cells or image_keys):
        return
    positions = hash_row_keys(cells[["y", "x"]].round(), ["y", "x"])
    if conflict := find_conflicting_tables(cells, paths, row_counts, positions, image_keys):
        raise InputError(
            f"{conflict[0]} and {conflict[1]} give different centers for the same cell labels. If they are different "
            "objects or segmentations, choose one with --cells. If they are different plates, add a plate column."
        )


def _join_side_table(cells: pd.DataFrame, side: pd.DataFrame, origin: str) -> pd.DataFrame:
    """Join a table without centers. Its rows about other cells are appended, so that they are listed as left out."""
    on = [key for key in _JOIN_KEYS if key in cells and key in side]
    if not {"label", "image_number"} & set(on):
        raise InputError(f"{origin} shares no cell label with the others. Name it with --column label=NAME.")
    rows = match_rows(cells, side, on, origin)
    cells = cells.join(take_columns(side.drop(columns=[name for name in side if name in cells]), rows, cells.index))
    if "label" not in on:
        return cells
    unmatched = side[~np.isin(hash_row_keys(side, on), hash_row_keys(cells, on))]
    return concat_tables([cells, unmatched]) if len(unmatched) else cells
