"""Find a screen's tables, in or beside its plates."""

import re
from collections.abc import Iterable
from pathlib import Path

from opscorrect.cells.roles import Roles, get_layout
from opscorrect.errors import InputError, format_names
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.layouts import KNOWN_COLUMNS, LAYOUTS, Layout
from opscorrect.io.patterns import match_first_pattern, match_pattern
from opscorrect.io.tables import PARQUET_SUFFIXES, PIPELINE_SUFFIXES, SUFFIXES, TableFile
from opscorrect.paths import is_url
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source

_TEXT_SUFFIX = re.compile(r"\.(csv|tsv|txt)(\.gz)?$", re.IGNORECASE)
_OBJECT_TABLE = re.compile(r"(.*)(cells|nuclei)\.csv", re.IGNORECASE)


def open_table(path: Path, source: Source) -> tuple[TableFile, Roles]:
    """Open a cell table or a feature table, and assign the roles of its columns."""
    file = TableFile(path, KNOWN_COLUMNS | {normalize_column_name(name) for name in source.columns.values()})
    return file, Roles.from_columns(file.names, source.columns, source.layout)


def expand_directories(paths: Iterable[str]) -> list[Path]:
    """Replace each directory that is not one Parquet dataset by the tables in it and in its subdirectories."""
    tables = []
    for path in map(Path, paths):
        if not path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES or any(path.glob("*=*/")):
            tables.append(path)
            continue
        entries = sorted(path.glob("[!._]*"))
        children = [str(entry) for entry in entries if entry.is_dir() or entry.name.lower().endswith(PIPELINE_SUFFIXES)]
        tables += expand_directories(children)
    return tables


def find_image_table(path: Path) -> Path | None:
    """Find the `Image.csv` that CellProfiler wrote beside an object table, under the same prefix."""
    suffix = _TEXT_SUFFIX.search(path.name)
    for length in range(suffix.start() - 1, -1, -1) if suffix else ():
        if length == 0 or not path.name[length].islower() or not path.name[length - 1].isalpha():
            candidate = path.with_name(f"{path.name[:length]}Image{suffix[0]}")  # type: ignore[index]
            if candidate.is_file():
                return None if candidate == path else candidate
    return None


def find_layout_library(table_path: Path, relative_path: str) -> Path | None:
    """Find the library that a layout keeps at `relative_path`, from the table's directory or its parent."""
    directory = table_path.parent
    candidates = (directory / relative_path, directory / Path(relative_path).name, directory.parent / relative_path)
    return next((path for path in candidates if path.is_file()), None)


def find_layout_tables(scan: DirectoryScan, source: Source) -> list[str]:
    """Find the tables of a known layout: those with its file names and, unless the name is specific, its columns."""
    nearby_paths = scan.tables + _list_tables_beside(source)
    chosen_layout = get_layout(source.layout)
    for layout in [chosen_layout] if chosen_layout else LAYOUTS:
        if layout.stitched and not scan.stitched and not chosen_layout:
            continue
        directories = (parent / name for parent in _list_parents(source, 2) for name in layout.table_directories)
        paths = nearby_paths + [path for directory in directories for path in _list_tables(directory)]
        candidates = [path for path in dict.fromkeys(paths) if path.lower().endswith(PIPELINE_SUFFIXES)]
        if tables := _match_layout_tables(layout, candidates, source):
            return tables
    return []


def _match_layout_tables(layout: Layout, candidates: list[str], source: Source) -> list[str]:
    for pattern in layout.tables:
        paths = list(match_pattern(pattern, candidates))
        if layout.option_value == "cellprofiler":
            paths = _drop_intermediate_objects(paths)
        roles = open_table(Path(paths[0]), source)[1] if paths else None
        if roles and (roles.layout is layout or "{well}" in pattern):
            if {"gene", "well"} <= roles.columns.keys() or all(find_image_table(Path(path)) for path in paths):
                return paths
            return paths + list(match_first_pattern(layout.side_tables, candidates)[1])
    return []


def _drop_intermediate_objects(paths: list[str]) -> list[str]:
    """Select `Cells.csv` over `PreCells.csv`, `Filtered_Cells.csv` and CellProfiler's other objects of that ending."""

    def rank_table(path: str) -> tuple[bool, bool]:
        prefix = _OBJECT_TABLE.sub(r"\1", Path(path).name)
        return Path(path).with_name(f"{prefix}Image.csv").is_file(), not prefix[-1:].isalpha()

    ranks = {path: rank_table(path) for path in paths}
    best_ranks: dict[Path, tuple[bool, bool]] = {}
    for path, rank in ranks.items():
        best_ranks[Path(path).parent] = max(rank, best_ranks.get(Path(path).parent, rank))
    return [path for path, rank in ranks.items() if rank == best_ranks[Path(path).parent]]


def find_generic_tables(scan: DirectoryScan, source: Source) -> list[str]:
    """Find the tables called `cells`, one in each directory, or else the only table that describes cells.

    Tables inside the plates precede those beside them, and workbooks and `.txt` files come last.

    Parameters
    ----------
    scan
        The contents of the plates.
    source
        The screen.

    Returns
    -------
    The paths.

    Raises
    ------
    InputError
        If there is no such table, or several to choose from.
    """
    for suffixes in (PIPELINE_SUFFIXES, SUFFIXES):
        for by_name in (True, False):
            for candidates in (scan.tables, _list_tables_beside(source)):
                paths = [Path(path) for path in candidates if path.lower().endswith(suffixes)]
                if by_name:
                    matches = [path for path in paths if path.name.lower().startswith("cells.")]
                else:
                    matches = [path for path in paths if _describes_cells(path, source)]
                # `simulate` writes a table of the same name with its ground truth.
                matches = [path for path in matches if path.parent.name != "truth"]
                if len(matches) > (len({path.parent for path in matches}) if by_name else 1):
                    raise InputError(
                        f"There are several cell tables: {format_names(matches)}. Choose with --cells, or a glob."
                    )
                if matches:
                    return list(map(str, matches))
    raise InputError(f"Found no cell table in or beside {format_names(source.plates)}. Name it with --cells.")


def _describes_cells(path: Path, source: Source) -> bool:
    if path.suffix == ".h5ad":  # It may be an earlier result, which has all the columns of a cell table.
        return False
    try:
        roles = open_table(path, source)[1]
    except InputError:
        return False
    has_other_roles = len(roles.columns) > 1
    has_label = "label" in roles.columns and (has_other_roles or path.name.lower().endswith(PIPELINE_SUFFIXES))
    return roles.has_centers or has_label or (source.ready_cut and has_other_roles)


def _list_tables(directory: Path) -> list[str]:
    return [str(path) for path in sorted(directory.glob("[!.]*")) if path.name.lower().endswith(SUFFIXES)]


def _list_parents(source: Source, level_count: int) -> list[Path]:
    local_paths = (Path(path) for path in source.plates if not is_url(path))
    return sorted({parent for path in local_paths for parent in path.parents[:level_count]})


def _list_tables_beside(source: Source) -> list[str]:
    return [path for directory in _list_parents(source, 1) for path in _list_tables(directory)]
