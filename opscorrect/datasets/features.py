"""A table of features as a dataset. Its values go to a temporary file, and not to memory."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import numpy as np
import pandas as pd

from opscorrect.cells import exclusions
from opscorrect.cells.completion import drop_repeated_keys, fill_missing_roles
from opscorrect.cells.identity import UNNAMED, combine_hashes, hash_cell_ids
from opscorrect.cells.query import evaluate_query, list_query_columns
from opscorrect.cells.roles import MAX_MEASUREMENT_COUNT, match_column
from opscorrect.cells.stacking import find_conflicting_tables, name_plates
from opscorrect.datasets.dataset import Dataset, StoredRows
from opscorrect.datasets.feature_columns import find_metadata_by_values, match_columns, select_morphology_names
from opscorrect.datasets.feature_files import BLOCK_VALUE_COUNT, FeatureFile, open_feature_file
from opscorrect.errors import InputError, OpscorrectError, format_names
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.tables import check_row_count, concat_tables, make_constant_column, read_obs_names
from opscorrect.keys import ROLES
from opscorrect.outputs import Manifest, compute_file_digest, compute_fingerprint
from opscorrect.outputs.dependencies import Dependency, record_dependency, select_local_paths
from opscorrect.progress import create_progress_bar, log
from opscorrect.screen.cell_table import (
    CellTable,
    assign_perturbations,
    build_cell_table,
    check_chosen_columns,
    join_image_table,
    merge_descriptions,
    open_tables,
)
from opscorrect.screen.source import Source

MIN_FEATURE_COUNT = 2
MAX_FEATURE_COUNT = 10_000
CELL_NAME_COLUMN = "opscorrect_name"
"""The column that holds the `obs_names` of an `.h5ad`."""
_MAX_MISSING_FRACTION = 0.5


@dataclass(frozen=True, repr=False)
class FeatureDataset(Dataset):
    """The features of a screen's cells. `channels` names the columns of `values`.

    Attributes
    ----------
    table_paths
        Every file that was read.
    """

    has_images = False

    table_paths: tuple[Path, ...] = ()

    def describe_input(self) -> dict[str, str]:
        roles = ", ".join(f"{role}={self.aliases[role]}" for role in ROLES if role in self.aliases)
        return {"Columns": roles, "Features": f"{len(self.channels):,}: {format_names(self.channels, 40)}"}

    def get_manifest_entries(self) -> Manifest:
        return {"channels": self.channels, "crop": 0, "size": 0}

    def record_dependencies(self) -> list[Dependency]:
        return [record_dependency(path) for path in select_local_paths((*self.source.features, *self.table_paths))]


@dataclass(frozen=True)
class _FeatureTable:
    """All rows of the files: their cells, their (row, feature) `values`, and a hash of each row's values."""

    table: CellTable
    names: list[str]
    values: np.ndarray
    value_hashes: np.ndarray
    image_table_paths: list[Path]


def open_features(source: Source, columns: Sequence[str] = ()) -> FeatureDataset:
    """Read the tables of `source.features`.

    Parameters
    ----------
    source
        The tables, and the options that select their rows and columns.
    columns
        The features of a trained model. By default, the columns that measure morphology and vary are chosen.

    Returns
    -------
    The cells and their features, in the order of the tables.

    Raises
    ------
    InputError
        If a table is unreadable or ambiguous, lacks one of `columns`, or has too few or too many features.
    """
    features = _read_tables(source, list(columns)) if columns else _read_morphology(source)
    cells = features.table.cells
    dropped = exclusions.ExclusionReasons(exclusions.LEFT_OUT, len(cells))
    if source.query:
        dropped.mark_rows("query", ~evaluate_query(cells, source.query, features.table.aliases))
    names = features.names
    values = features.values
    if not columns:
        is_informative = _select_informative_columns(values, names, dropped.is_included)
        if not is_informative.all():
            names = np.array(names)[is_informative].tolist()
            values = _write_blocks((block[:, is_informative] for block in _split_rows(values)), source)
    missing_fractions = np.concatenate([np.isnan(block).mean(1) for block in _split_rows(values)])
    checksums = np.concatenate([np.nansum(block * np.arange(1.0, len(names) + 1), 1) for block in _split_rows(values)])
    dropped.mark_rows("not_finite", missing_fractions == 1)
    cells = _identify_cells(cells, features.value_hashes, dropped)

    qc = exclusions.ExclusionReasons(exclusions.QC, len(cells))
    qc.mark_rows("two_genes", cells.pop("two_genes").to_numpy())
    qc.mark_rows("mostly_missing", missing_fractions > _MAX_MISSING_FRACTION)
    is_included = dropped.is_included
    input_paths = filter(None, (*source.features, source.library, *features.image_table_paths))
    digests = [compute_file_digest(Path(path)) for path in input_paths]
    return FeatureDataset(
        path=Path(source.features[0]),
        cells=cells.assign(qc_reason=qc.to_categorical())[is_included].reset_index(drop=True),
        values=StoredRows(values, np.flatnonzero(is_included)),
        left_out=dropped.list_excluded_rows(cells),
        channels=names,
        aliases=features.table.aliases,
        source=source,
        key=compute_fingerprint(names, digests, source.columns, source.query, *filter(None, [source.layout])),
        checksums=checksums[is_included],
        table_paths=tuple(features.table.paths),
    )


def _read_morphology(source: Source) -> _FeatureTable:
    """Read the columns whose names and values both look like measurements."""
    features = _read_tables(source, [])
    explicit_names = set(map(normalize_column_name, source.include))
    findings = find_metadata_by_values(features.values, features.names, features.table.cells)
    findings = {name: text for name, text in findings.items() if normalize_column_name(name) not in explicit_names}
    if not findings:
        return features
    descriptions = [f"{name} ({text})" for name, text in findings.items()]
    log.warning(
        f"Not morphology, by their values: {format_names(descriptions, 20)}. "
        "To use one as a feature, pass --include '*' --include NAME."
    )
    return _read_tables(source, [name for name in features.names if name not in findings], findings)


def _read_tables(source: Source, names: list[str], required_names: Collection[str] = ()) -> _FeatureTable:
    """Read the features `names`, or those that the first table's names suggest, and the other columns."""
    files = open_tables(source.features, source)
    names = list(names)
    tables: list[CellTable] = []
    image_table_paths: list[Path] = []

    def iter_blocks() -> Iterator[np.ndarray]:
        with create_progress_bar("Reading features", len(files), "files") as bar:
            for file, roles in files:
                feature_file = open_feature_file(file, roles)
                names[:] = names or _choose_columns(feature_file, source)
                file_names = feature_file.resolve_names(names)
                table = _read_metadata(feature_file, file_names, source, required_names)
                tables.append(table if "well" in table.cells else join_image_table(table, source))
                image_table_paths.extend(tables[-1].paths[len(table.paths) :])
                yield from feature_file.iter_blocks(file_names)
                bar.update()

    values = _write_blocks(iter_blocks(), source)
    value_hashes = np.concatenate([_hash_rows(block) for block in _split_rows(values)])
    table = merge_descriptions(_stack_tables(tables, value_hashes, source), tables)
    check_chosen_columns(table, files[0][0], source)
    table = assign_perturbations(table, source)
    for role, name in UNNAMED.items():
        if role not in table.cells:
            table.cells[role] = make_constant_column(name, table.cells)
    for axis in "yx":
        if axis not in table.cells:
            table.cells[axis] = np.nan
    fill_missing_roles(table.cells)
    return _FeatureTable(table, names, values, value_hashes, image_table_paths)


def _choose_columns(file: FeatureFile, source: Source) -> list[str]:
    """Choose features by name. A name that looks like metadata is taken only if `--include` spells it out."""
    numeric_names = list(dict.fromkeys([*file.names, *file.optional_names])) if source.include else file.names
    for pattern in source.include:
        if not match_columns(numeric_names, [pattern]):
            raise InputError(
                f"--include {pattern} matches no numeric column. Choose among {format_names(numeric_names, 30)}."
            )
    excluded_names = set(match_columns(numeric_names, source.exclude))
    included_names = match_columns(numeric_names, source.include) if source.include else numeric_names
    candidates = [name for name in included_names if name not in excluded_names]
    morphology_names = set(select_morphology_names(candidates, file.file.names))
    if not file.file.is_h5ad:
        morphology_names -= {name for role, name in file.roles.columns.items() if "area" not in role}
    explicit_names = set(map(normalize_column_name, source.include))
    chosen_names = morphology_names | {name for name in candidates if normalize_column_name(name) in explicit_names}
    if skipped_names := [name for name in candidates if name not in chosen_names]:
        log.info(f"Not morphology, by their names: {format_names(skipped_names, 20)}")
    if not MIN_FEATURE_COUNT <= len(chosen_names) <= MAX_FEATURE_COUNT:
        raise InputError(
            f"{file.file.path} has {len(chosen_names):,} columns that measure morphology, and the model takes from "
            f"{MIN_FEATURE_COUNT} to {MAX_FEATURE_COUNT:,}. Choose them with --include, among "
            f"{format_names(numeric_names, 20)}."
        )
    return [name for name in candidates if name in chosen_names]


def _read_metadata(file: FeatureFile, names: list[str], source: Source, required_names: Collection[str]) -> CellTable:
    """Read the file's other columns. Unused measurements are among them, unless they would fill the memory."""
    required_names = [*required_names, *source.exclude]
    required_keys = set(map(normalize_column_name, required_names))
    unused_names = set(select_morphology_names(file.names, file.file.names)) - set(names)
    unused_names = {name for name in unused_names if normalize_column_name(name) not in required_keys}
    skipped_names = {*names, *unused_names} if len(unused_names) > MAX_MEASUREMENT_COUNT else set(names)
    used_keys = set(map(normalize_column_name, (*list_query_columns(source.query), *file.roles.columns.values())))
    skipped_names = {name for name in skipped_names if normalize_column_name(name) not in used_keys}
    table = build_cell_table(file.read_metadata(skipped_names), file.file.path, source, required_names)
    if file.file.is_h5ad:
        table.cells[CELL_NAME_COLUMN] = read_obs_names(file.file.path)
    return table


def _stack_tables(tables: list[CellTable], value_hashes: np.ndarray, source: Source) -> pd.DataFrame:
    frames = [table.cells for table in tables]
    paths = [table.paths[0] for table in tables]
    name_plates(frames, paths, len(frames))
    cells = concat_tables(frames)
    labels_are_ids = "tile" in cells or any("well" in frame and frame["well"].nunique() > 1 for frame in frames)
    if "plate" not in cells and labels_are_ids:
        named_columns = (match_column(cells, name, {}) for name in source.exclude)
        batch_columns = [name for name in named_columns if name and name not in ROLES]
        if conflict := find_conflicting_tables(cells, paths, list(map(len, frames)), value_hashes, batch_columns):
            raise InputError(
                f"{conflict[0]} and {conflict[1]} have different features for the same wells and labels, and no plate "
                "column. Add that column, or put the tables of each plate in a separate directory."
            )
    return cells


def _identify_cells(
    cells: pd.DataFrame, value_hashes: np.ndarray, dropped: exclusions.ExclusionReasons
) -> pd.DataFrame:
    """Drop rows that repeat both id and features. Where ids still do not tell cells apart, number the rows."""
    id_hashes = hash_cell_ids(cells)
    if pd.Index(id_hashes).is_unique:
        return cells
    keys = combine_hashes(id_hashes, value_hashes)
    has_labels = bool((cells["label"] >= 0).any())
    has_ids = has_labels or cells["y"].notna().any()
    if has_ids or not _has_chance_repeats(cells, value_hashes, dropped.is_included):
        drop_repeated_keys(cells, keys, dropped)
    if pd.Index(id_hashes[dropped.is_included]).is_unique:
        return cells
    if has_labels:
        cells = cells.assign(table_label=cells["label"])
    return cells.assign(label=np.arange(len(cells)))


def _has_chance_repeats(cells: pd.DataFrame, value_hashes: np.ndarray, is_included: np.ndarray) -> bool:
    """Test whether the features are so coarse that cells of different wells or genes share all their values."""
    rows = cells[["plate", "well", "gene"]].assign(values=value_hashes)[is_included]
    repeat_count = rows.duplicated().sum()
    return bool(rows["values"].duplicated().sum() - repeat_count >= max(repeat_count, 1))


def _hash_rows(block: np.ndarray) -> np.ndarray:
    factors = combine_hashes(np.arange(block.shape[1], dtype=np.uint64), 1) | np.uint64(1)
    return block.view(np.uint32) @ factors


def _write_blocks(blocks: Iterable[np.ndarray], source: Source) -> np.ndarray:
    """Write blocks of rows to a temporary file, and map it into memory."""
    row_count = 0
    with TemporaryFile() as file:
        for block in blocks:
            row_count += len(block)
            check_row_count(row_count, source.features)
            try:
                file.write(np.ascontiguousarray(block).data)
                file.flush()
            except OSError as error:
                raise OpscorrectError(
                    f"Cannot write to {gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
                ) from error
        if not row_count:
            raise InputError(f"{format_names(source.features, 2)} is empty: it has a header and no rows.")
        return np.memmap(file, np.float32, "r", shape=(row_count, block.shape[1]))


def _split_rows(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.asarray(values), min(len(values), 1 + values.size // BLOCK_VALUE_COUNT))


def _select_informative_columns(values: np.ndarray, names: list[str], is_included: np.ndarray) -> np.ndarray:
    """Mark the columns that vary among the included rows and are not mostly missing, and report the others."""
    missing_counts = np.zeros(len(names))
    minima = np.full(len(names), np.nan)
    maxima = np.full(len(names), np.nan)
    blocks = _split_rows(values)
    for block, is_block_included in zip(blocks, np.array_split(is_included, len(blocks)), strict=True):
        rows = block[is_block_included]
        missing_counts += np.isnan(rows).sum(0)
        minima = np.fmin(minima, np.fmin.reduce(rows, initial=np.nan))
        maxima = np.fmax(maxima, np.fmax.reduce(rows, initial=np.nan))
    is_mostly_missing = missing_counts > _MAX_MISSING_FRACTION * is_included.sum()
    is_informative = (minima < maxima) & ~is_mostly_missing
    has_gaps = is_informative & (missing_counts > 0)
    findings = {
        "Left out, as constant": ~is_informative & ~is_mostly_missing,
        "Left out, as mostly missing or infinite": is_mostly_missing,
        "Some values are missing or infinite, and take their environment's median, in": has_gaps,
    }
    for finding, is_affected in findings.items():
        if is_affected.any():
            log.warning(f"{finding}: {format_names(np.array(names)[is_affected], 20)}")
    if is_informative.sum() < MIN_FEATURE_COUNT:
        raise InputError(
            f"{is_informative.sum()} of {len(names):,} feature columns have values that vary, and the model takes at "
            f"least {MIN_FEATURE_COUNT}. Choose other columns with --include."
        )
    return is_informative
