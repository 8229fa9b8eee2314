"""Read Parquet, text, workbook and `.h5ad` tables into columns that any output can hold."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype, union_categoricals

from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.delimited import DelimitedFile
from opscorrect.io.h5ad_frames import count_h5ad_rows, list_h5ad_columns, read_h5ad_frame, read_h5ad_index
from opscorrect.io.numbers import AMBIGUOUS_NUMBER, MISSING_NUMBERS
from opscorrect.io.workbooks import WORKBOOK_SUFFIXES

MAX_ROW_COUNT = 200_000_000
PARQUET_SUFFIXES = (".parquet", ".pq")
PIPELINE_SUFFIXES = (*PARQUET_SUFFIXES, ".h5ad", ".csv", ".tsv", ".csv.gz", ".tsv.gz")
SUFFIXES = (*PIPELINE_SUFFIXES, *WORKBOOK_SUFFIXES, ".txt")
UNNAMED_INDEX = "__index_level_0__"
_FORMAT_HINT = "A table must be Parquet, .h5ad, a workbook, or text with the same number of fields in every row."


class TableFile:
    """A table whose column names are read at once, and whose rows are read on request.

    Parameters
    ----------
    path
        A Parquet file or dataset directory, an `.h5ad` file (its `obs`), a workbook or a text table.
    known_names
        Normalized column names, which tell the header of a text table or workbook from a title above it.

    Attributes
    ----------
    names
        The column names.
    row_count
        The number of rows, if the format's metadata gives it.
    dataset
        The Arrow dataset of a Parquet table.

    Raises
    ------
    InputError
        If the file cannot be read.
    """

    def __init__(self, path: Path, known_names: Collection[str]) -> None:
        self.path = path
        self.row_count: int | None = None
        self.dataset: pyarrow.dataset.Dataset | None = None
        self.is_h5ad = path.suffix.lower() == ".h5ad"
        with wrap_read_errors(path, _FORMAT_HINT):
            if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
                self.dataset = _open_parquet(path)
                self.names: list[str] = self.dataset.schema.names
                self.row_count = self.dataset.count_rows()
            elif self.is_h5ad:
                with h5py.File(path) as file:
                    self.names = list_h5ad_columns(file)
                    self.row_count = count_h5ad_rows(file)
            else:
                self._delimited = DelimitedFile(path, known_names)
                self.names = [
                    name for name in self._delimited.header.names if name and not name.startswith("Unnamed: ")
                ]

    def read(self, columns: Iterable[str] | None = None, text: Collection[str] = ()) -> pd.DataFrame:
        """Read the rows.

        Parameters
        ----------
        columns
            The columns to read; by default all.
        text
            Columns of a text table or workbook that are never parsed as numbers, and in which `NA` is not missing.

        Returns
        -------
        A table whose columns are numbers, booleans or categorical text.

        Raises
        ------
        InputError
            If the file is damaged, has over `MAX_ROW_COUNT` rows, or has two of `columns` under one name.
        """
        names = list(dict.fromkeys(self.names if columns is None else columns))
        name_counts = Counter(self.names)
        if repeated_names := [name for name in names if name_counts[name] > 1]:
            raise InputError(f"{self.path} has more than one column called {repeated_names[0]}. Rename or remove one.")
        check_row_count(self.row_count or 0, [self.path])
        with wrap_read_errors(self.path, _FORMAT_HINT):
            if self.dataset is not None:
                return normalize_dtypes(_read_parquet(self.dataset, names))
            if self.is_h5ad:
                with h5py.File(self.path) as file:
                    return normalize_dtypes(read_h5ad_frame(file, columns=names))
            return normalize_dtypes(_convert_to_pandas(self._delimited.read_columns(names, text)))


def check_row_count(row_count: int, paths: Iterable[object]) -> None:
    """Raise `InputError` if the tables at `paths` have more than `MAX_ROW_COUNT` rows together."""
    if row_count > MAX_ROW_COUNT:
        raise InputError(
            f"{row_count:,} rows are over the limit of {MAX_ROW_COUNT:,}, in {format_names(paths, 2)}. "
            "Use fewer plates at a time."
        )


def _open_parquet(path: Path) -> pyarrow.dataset.Dataset:
    if not path.is_dir():
        return pyarrow.dataset.dataset(path)
    dataset = pyarrow.dataset.dataset(path, partitioning="hive")
    if not dataset.files:
        raise InputError(f"The directory {path} holds no Parquet file. Check the path.")
    # A column that is empty or whole-numbered in one part has another type there.
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return pyarrow.dataset.dataset(path, schema, partitioning="hive")


def _read_parquet(dataset: pyarrow.dataset.Dataset, names: list[str]) -> pd.DataFrame:
    frame = _convert_to_pandas(dataset.to_table(columns=names))
    # pandas saves an index of consecutive numbers in the metadata alone.
    for index in (dataset.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == len(frame):
                frame[index["name"] or UNNAMED_INDEX] = numbers
    return frame


def _convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(strings_to_categorical=True, ignore_metadata=True)


def read_obs_names(path: Path) -> pd.Categorical:
    """Read the `obs_names` of an `.h5ad` file."""
    with wrap_read_errors(path, _FORMAT_HINT), h5py.File(path) as file:
        return pd.Categorical(pd.Index(read_h5ad_index(file), dtype=object))


def format_value(value: object) -> str | None:
    """Return a value as trimmed text in Unicode's composed form, in which 1.0 is "1"; None if that is empty."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = value.decode() if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip()) or None


def to_categorical(column: pd.Series) -> pd.Series:
    """Convert a column to a categorical of the strings that `format_value` returns."""
    if column.dtype == object:
        column = column.map(format_value, na_action="ignore")
    return rename_categories(column, format_value)


def make_constant_column(text: str | None, table: pd.DataFrame) -> pd.Series:
    """Return a categorical column for `table` that holds `text` in every row."""
    return rename_categories(pd.Series(0, index=table.index, dtype=np.int8), lambda _: text)


def normalize_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert every column to numbers, booleans or categorical text."""
    columns = {str(name): _normalize_dtype(column) for name, column in frame.items()}
    return pd.DataFrame(columns, index=frame.index, copy=False)


def _normalize_dtype(column: pd.Series) -> pd.Series:
    if is_bool_dtype(column) or infer_dtype(column) == "boolean":
        return column.astype("boolean" if column.isna().any() else bool)
    if not is_numeric_dtype(column):
        return to_categorical(column)
    if isinstance(column.dtype, np.dtype):
        return column
    return column.astype(float if column.isna().any() else column.dtype.numpy_dtype)


def concat_tables(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack tables of normalized dtypes, whose columns may differ in presence and in type."""
    if len(frames) == 1:
        return frames[0].reset_index(drop=True)
    columns = {}
    for name in dict.fromkeys(name for frame in frames for name in frame):
        parts = [frame[name] if name in frame else pd.Series(np.nan, index=frame.index) for frame in frames]
        columns[name] = _concat_columns(parts)
    return normalize_dtypes(pd.DataFrame(columns))


def _concat_columns(parts: list[pd.Series]) -> pd.Series:
    filled_parts = [part for part in parts if part.notna().any()] or parts
    if any(isinstance(part.dtype, pd.CategoricalDtype) for part in filled_parts):
        return pd.Series(union_categoricals([to_categorical(part) for part in parts], sort_categories=True))
    if all(map(is_bool_dtype, filled_parts)):
        parts = [part.astype("boolean") for part in parts]
    else:
        parts = [part if part.notna().any() else part.astype(float) for part in parts if len(part)] or parts
    return pd.concat(parts, ignore_index=True)


def to_numeric(column: pd.Series, description: str, hint: str = "") -> np.ndarray:
    """Convert a column of a normalized dtype to floats.

    Parameters
    ----------
    column
        The column.
    description
        The subject of the error message, such as "Column y of cells.csv".
    hint
        A sentence to add to the error message.

    Returns
    -------
    The values as float64, with NaN for missing ones.

    Raises
    ------
    InputError
        If a value is not a number, or can be read as two different numbers.
    """
    if is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    values = pd.Series(column.cat.categories, dtype=object)
    numbers = pd.to_numeric(values, errors="coerce")
    invalid_values = values[numbers.isna() & ~values.str.lower().isin(MISSING_NUMBERS)]
    if invalid_values.empty and values.str.fullmatch(AMBIGUOUS_NUMBER).all():
        invalid_values = values[values.str.contains(".", regex=False)]
    if len(invalid_values):
        example = min(invalid_values, key=lambda value: not value.strip("0123456789.,-"))
        raise InputError(
            f"{description} holds {example!r}, which is not plainly a number. Write numbers with a decimal point and "
            f"no thousands separator, and leave missing values empty. {hint}".strip()
        )
    return np.append(numbers.to_numpy(np.float64), np.nan)[column.cat.codes]


def rename_categories(column: pd.Series, rename: Callable[[Any], object]) -> pd.Series:
    """Return a categorical with `rename` applied once to each distinct value. None makes a value missing."""
    column = column.astype("category")
    is_used = np.zeros(len(column.cat.categories) + 1, bool)
    is_used[column.cat.codes] = True
    renamed = [rename(name) if used else None for name, used in zip(column.cat.categories, is_used, strict=False)]
    codes, names = pd.factorize(np.array(renamed, object), sort=True)
    row_codes = np.append(codes, -1).astype(np.int32)[column.cat.codes]
    values = pd.Categorical.from_codes(row_codes, pd.Index(names, dtype=object))
    return pd.Series(values, index=column.index, name=column.name)


def combine_categories(columns: Iterable[pd.Series], separator: str = "/") -> pd.Series:
    """Return a categorical of the combinations that occur, which is missing wherever a part is."""
    combined, *others = (rename_categories(column, str) for column in columns)
    for other in others:
        prefixes = combined.cat.categories.tolist()
        suffixes = other.cat.categories.tolist()
        if separator:
            suffixes = [name.replace(separator, quote(separator, safe="")) for name in suffixes]
        width = len(suffixes)
        pair_codes = combined.cat.codes.to_numpy(np.int64) * width + other.cat.codes.to_numpy()
        codes, pairs = pd.factorize(np.where(combined.isna() | other.isna(), -1, pair_codes))
        names = [prefixes[pair // width] + separator + suffixes[pair % width] if pair >= 0 else None for pair in pairs]
        combined = rename_categories(pd.Series(codes, index=combined.index), names.__getitem__)
    return combined
