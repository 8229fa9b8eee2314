"""Read the numeric columns of a feature table, one block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from opscorrect.cells.roles import Roles, index_column_names
from opscorrect.datasets.feature_columns import is_measurement_name, select_morphology_names
from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.h5ad_frames import read_h5ad_index
from opscorrect.io.h5ad_reader import open_matrix
from opscorrect.io.tables import TableFile, to_categorical, to_numeric

BLOCK_VALUE_COUNT = 4_000_000
_MAX_MAGNITUDE = 1e30
_MAX_CATEGORY_COUNT = 10
_MAX_PARSED_VALUE_COUNT = 1000
_WHOLE_NUMBER = r"0|-?[1-9]\d{0,8}"
_NUMBER_LIKE = rf"[^A-Za-z]*[.,]\d+([eE][+-]?\d+)?[^A-Za-z\d]*|{_WHOLE_NUMBER}"


class FeatureFile(ABC):
    """One file of features.

    Attributes
    ----------
    names
        The numeric columns.
    optional_names
        Further numeric columns, which only `--include` selects.
    """

    names: list[str]

    def __init__(self, file: TableFile, roles: Roles) -> None:
        self.file = file
        self.roles = roles
        self.optional_names: list[str] = []

    def read_metadata(self, skipped_names: Collection[str]) -> pd.DataFrame:
        """Read the file's rows, without the numeric columns `skipped_names`."""
        return self.file.read([name for name in self.file.names if name not in skipped_names], self.roles.text_columns)

    def resolve_names(self, names: list[str]) -> list[str]:
        """Return this file's spelling of each of `names`, or raise `InputError` if it lacks one."""
        other_names = [] if self.file.is_h5ad else self.file.names
        index = index_column_names([*self.names, *self.optional_names, *other_names])
        resolved_names = [index.get(name, index.get(normalize_column_name(name), "")) for name in names]
        if absent_names := [name for name, resolved in zip(names, resolved_names, strict=True) if not resolved]:
            raise InputError(
                f"{self.file.path} has no numbers called {format_names(absent_names)}, which the model takes. "
                "Give every table the same feature columns."
            )
        return resolved_names

    def iter_blocks(self, names: list[str]) -> Iterator[np.ndarray]:
        """Yield consecutive rows of the columns `names` as float32, with NaN for values that are not finite."""
        with wrap_read_errors(self.file.path):
            for block in self._read_blocks(names, max(1, BLOCK_VALUE_COUNT // len(names))):
                yield np.where(np.abs(block) < _MAX_MAGNITUDE, block, np.nan).astype(np.float32, order="C")

    @abstractmethod
    def _read_blocks(self, names: list[str], row_count: int) -> Iterator[np.ndarray]: ...

    def _parse_numbers(self, column: pd.Series, name: str) -> np.ndarray:
        hint = f"If it is not a measurement, pass --exclude {name}."
        return to_numeric(column, f"Column {name} of {self.file.path}", hint)


def open_feature_file(file: TableFile, roles: Roles) -> FeatureFile:
    """Open the reader for the format of `file`."""
    with wrap_read_errors(file.path):
        if file.is_h5ad:
            return _H5adFeatures(file, roles)
        return _TextFeatures(file, roles) if file.dataset is None else _ParquetFeatures(file, roles)


def list_morphology_columns(file: TableFile, roles: Roles) -> list[str]:
    """List the columns whose names suggest morphology, without reading any row."""
    names = open_feature_file(file, roles).names if file.is_h5ad else file.names
    return select_morphology_names([name for name in names if name not in roles.columns.values()])


class _TextFeatures(FeatureFile):
    """A text table or a workbook, which is parsed whole."""

    def __init__(self, file: TableFile, roles: Roles) -> None:
        super().__init__(file, roles)
        text_columns = roles.text_columns
        self._frame = file.read(text=text_columns)
        self.names = [name for name, column in self._frame.items() if name not in text_columns and _is_numeric(column)]

    def read_metadata(self, skipped_names: Collection[str]) -> pd.DataFrame:
        return self._frame[[name for name in self._frame if name not in skipped_names]]

    def _read_blocks(self, names: list[str], row_count: int) -> Iterator[np.ndarray]:
        columns = [self._parse_numbers(self._frame[name], name) for name in names]
        for start in range(0, len(self._frame), row_count):
            yield np.array([column[start : start + row_count] for column in columns]).T


class _ParquetFeatures(FeatureFile):
    """A Parquet file or dataset. A column of numbers that is stored as text is parsed."""

    def __init__(self, file: TableFile, roles: Roles) -> None:
        super().__init__(file, roles)
        assert file.dataset is not None
        self._fragment_paths = file.dataset.files
        types = {field.name: field.type for field in file.dataset.schema}
        numeric_names = {
            name for name, kind in types.items() if pa.types.is_floating(kind) or pa.types.is_integer(kind)
        }
        stored_names = set(pq.read_schema(self._fragment_paths[0]).names)  # Without the partition keys.
        other_names = sorted(stored_names - numeric_names - set(roles.text_columns))
        frame = file.read(select_morphology_names(other_names))
        numeric_names |= {name for name, column in frame.items() if _is_numeric(column)}
        self.names = [name for name in types if name in numeric_names and name in stored_names]

    def _read_blocks(self, names: list[str], row_count: int) -> Iterator[np.ndarray]:
        for path in self._fragment_paths:
            for batch in pq.ParquetFile(path).iter_batches(row_count, columns=names):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield np.array([self._convert_column(columns[name], name) for name in names], float).T

    def _convert_column(self, column: pa.Array, name: str) -> np.ndarray:
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            return column.to_numpy(zero_copy_only=False)
        return self._parse_numbers(to_categorical(column.to_pandas()), name)


class _H5adFeatures(FeatureFile):
    """The columns of `X` and, as `key_0`, `key_1` and so on, those of each array `obsm["key"]`."""

    def __init__(self, file: TableFile, roles: Roles) -> None:
        super().__init__(file, roles)
        with h5py.File(file.path) as store:
            names = read_h5ad_index(store, "var").tolist() if "X" in store else []
            self._locations = {name: ("X", index) for index, name in enumerate(names)}
            if len(self._locations) < len(names):
                raise InputError(f"{file.path} repeats a name in var_names. Call var_names_make_unique() and save it.")
            for key, array in store["obsm"].items() if isinstance(store.get("obsm"), h5py.Group) else ():
                if isinstance(array, h5py.Dataset) and array.ndim == 2:
                    self._locations |= {f"{key}_{index}": (f"obsm/{key}", index) for index in range(array.shape[1])}
        self.optional_names = list(self._locations)
        self.names = names or self.optional_names

    def read_metadata(self, skipped_names: Collection[str]) -> pd.DataFrame:
        return self.file.read()

    def _read_blocks(self, names: list[str], row_count: int) -> Iterator[np.ndarray]:
        keys, indices = map(np.array, zip(*(self._locations[name] for name in names), strict=True))
        with h5py.File(self.file.path) as store:
            matrices = {key: open_matrix(store[key]) for key in set(keys)}
            total_count = matrices[keys[0]].shape[0]
            for start in range(0, total_count, row_count):
                block = np.empty((min(row_count, total_count - start), len(names)))
                for key, matrix in matrices.items():
                    rows = matrix[start : start + row_count]
                    rows = rows.toarray() if sparse.issparse(rows) else rows
                    block[:, keys == key] = rows[:, indices[keys == key]]
                yield block


def _is_numeric(column: pd.Series) -> bool:
    """Test for numbers. Text that is mostly numbers counts, so that stray words are refused and no column is lost."""
    if column.dtype != "category":
        return column.dtype.kind in "fiu"
    counts = column.value_counts()
    if counts.empty:
        return is_measurement_name(str(column.name))
    counts = counts.iloc[:: 1 + len(counts) // _MAX_PARSED_VALUE_COUNT]
    values = pd.Series(counts.index, dtype=object)
    is_code = len(values) <= _MAX_CATEGORY_COUNT and values.str.fullmatch(_WHOLE_NUMBER).all()
    is_number = values.str.fullmatch(_NUMBER_LIKE).to_numpy(bool)
    return not is_code and (is_number.mean() > 0.5 or 2 * counts[is_number].sum() > counts.sum())
