"""Read text tables and workbooks, as programs and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opscorrect.errors import InputError, format_names
from opscorrect.io.numbers import has_decimal_commas, parse_column
from opscorrect.io.text import find_encoding, read_text
from opscorrect.io.workbooks import WORKBOOK_SUFFIXES, read_sheets

_SEPARATORS = ",\t;|"
_MAX_HEADER_LINE_COUNT = 50
_PARSE_BLOCK_SIZE = 1 << 24
_SUMMARY_LABEL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def normalize_column_name(name: object) -> str:
    """Remove from a column's name the differences of letter case and spacing that spreadsheets introduce."""
    return re.sub(r"\s+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def split_words(name: str) -> str:
    """Return the words and numbers of a name in lower case, with an underscore before and after each."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+", name)
    return "_" + "".join(f"{word.casefold()}_" for word in words)


@dataclass(frozen=True)
class Header:
    """The header of a text table.

    Attributes
    ----------
    separator
        The character between fields.
    names
        The name of each field of a data row; empty for an unnamed one.
    line_count
        The number of lines before the first data row.
    known_count
        How many of the names the caller expects in a header.
    """

    separator: str = ","
    names: tuple[str, ...] = ()
    line_count: int = 0
    known_count: int = 0

    @property
    def name_count(self) -> int:
        return len(set(self.names) - {""})


class DelimitedFile:
    """A text table, or the sheet of a workbook that holds a table.

    Parameters
    ----------
    path
        The file.
    known_names
        Normalized column names, which tell the header from a title above it and the table from a sheet of notes.

    Raises
    ------
    InputError
        If the file is empty, or if several sheets hold such a table.
    """

    def __init__(self, path: Path, known_names: Collection[str]) -> None:
        self.path = path
        self._sheet: str | None = None
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            self._sheet, self.header = _choose_sheet(path, set(known_names))
        else:
            self.header = _find_header(read_text(path, first_block_only=True), set(known_names), _SEPARATORS)
        if not self.header.names:
            raise InputError(f"{path} is empty. It needs a header and at least one row.")

    def read_lines(self) -> list[str]:
        """Read every line, including the header and any title."""
        return list(io.StringIO(read_text(self.path) if self._sheet is None else self._sheet, newline=""))

    def read_columns(self, names: Iterable[str], text_columns: Collection[str]) -> pa.Table:
        """Read columns, without empty rows and a final row of totals.

        Parameters
        ----------
        names
            The columns to read.
        text_columns
            Those to leave as text, in which only an empty field is missing.

        Returns
        -------
        The table. Other columns are numbers or booleans where all their values are.
        """
        columns = self._read_fields(set(names))
        has_commas = self.header.separator == ";" or any(map(has_decimal_commas, columns.values()))
        decimal_mark = "," if has_commas and self._sheet is None else "."
        for name in columns.keys() - set(text_columns):
            columns[name] = parse_column(columns[name], decimal_mark)
        return pa.table(columns)

    def _read_fields(self, names: set[str]) -> dict[str, pa.ChunkedArray]:
        header = self.header
        selected = {str(index): name for index, name in enumerate(header.names) if name in names}
        is_file = self._sheet is None
        content = self.path if self._sheet is None else pa.py_buffer(self._sheet.encode())
        table = pyarrow.csv.read_csv(
            pa.input_stream(content, compression="detect"),
            pyarrow.csv.ReadOptions(
                skip_rows=header.line_count,
                column_names=list(map(str, range(len(header.names)))),
                block_size=_PARSE_BLOCK_SIZE,
                encoding=find_encoding(self.path) if is_file else "utf_8",
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(header.separator + " \t\r\n") else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=list(selected), column_types=dict.fromkeys(selected, pa.string())
            ),
        )
        columns = [_trim_fields(column) for column in table.combine_chunks().columns]
        return dict(zip(selected.values(), _drop_filler_rows(columns), strict=True))


def _trim_fields(column: pa.ChunkedArray) -> pa.ChunkedArray:
    trimmed = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _drop_filler_rows(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    is_filled = reduce(pc.or_, map(pc.is_valid, columns))
    if not pc.all(is_filled, min_count=0).as_py():
        columns = [column.filter(is_filled) for column in columns]
    if len(columns[0]) and len(columns) > 1:
        label = next(column[-1].as_py() for column in columns if column[-1].is_valid)
        if _SUMMARY_LABEL.fullmatch(label) and not all(column[-1].is_valid for column in columns):
            return [column[:-1] for column in columns]
    return columns


def _choose_sheet(path: Path, known_names: set[str]) -> tuple[str, Header]:
    """Return the sheet with most known column names or, if none has any, the longest."""
    sheets = read_sheets(path)
    headers = {name: _find_header(text, known_names, "\t") for name, text in sheets.items()}
    known_count = max(header.known_count for header in headers.values())
    candidates = [name for name, header in headers.items() if header.known_count == known_count]
    if known_count and len(candidates) > 1:
        raise InputError(
            f"{path} has such a table on each of the sheets {format_names(candidates)}. "
            "Put all rows on one sheet, or save the right sheet as a separate file."
        )
    name = max(candidates, key=lambda name: sheets[name].count("\n"))
    return sheets[name], headers[name]


def _find_header(text: str, known_names: set[str], separators: str) -> Header:
    """Find the row, under any separator, with most known names or, if none has any, the first of the widest."""
    lines = list(islice(io.StringIO(text, newline=""), _MAX_HEADER_LINE_COUNT))
    best = Header()
    for header in (header for separator in separators for header in _list_rows(lines, separator, known_names)):
        is_wider = header.name_count > best.name_count + bool(best.names)
        if header.known_count > best.known_count or (not best.known_count and is_wider):
            best = header
    if not best.known_count and len(separators) > 1:
        # A title also has spaces, so they are separators only where nothing else gives a header.
        candidates = (header for header in _list_rows(lines, " ", known_names) if header.known_count > 1)
        best = next((header for header in candidates if _count_extra_fields(lines, header) <= {0, 1}), best)
    return _name_extra_field(lines, best)


def _list_rows(lines: list[str], separator: str, known_names: set[str]) -> Iterable[Header]:
    """Yield each row as a candidate for the header."""
    reader = csv.reader(lines, delimiter=separator)
    previous_names: list[str] = []
    for row in reader:
        names = [name.strip() for name in row]
        known_count = len(known_names.intersection(map(normalize_column_name, filter(_has_letter, names))))
        full_names = names
        if known_count and len(previous_names) == len(names) > len(set(names)) and all(previous_names + names):
            # CellProfiler puts each object's name in a row above its measurements.
            pairs = zip(previous_names, names, strict=True)
            full_names = [name if prefix == "Image" else f"{prefix}_{name}" for prefix, name in pairs]
        yield Header(separator, tuple(full_names), reader.line_num, known_count)
        previous_names = names


def _has_letter(name: str) -> bool:
    return bool(name.strip("0123456789.,-+"))


def _parse_data_rows(lines: list[str], header: Header) -> list[list[str]]:
    """Parse the rows below the header. The last of several may be cut off, and is omitted."""
    rows = [row for row in csv.reader(lines[header.line_count :], delimiter=header.separator) if "".join(row).strip()]
    return rows[:-1] or rows


def _count_extra_fields(lines: list[str], header: Header) -> set[int]:
    """Return by how many fields the data rows are wider than the header."""
    return {len(row) - len(header.names) for row in _parse_data_rows(lines, header)}


def _name_extra_field(lines: list[str], header: Header) -> Header:
    """Account for one more field in each row than in the header: R's row names, or a trailing separator."""
    if not header.known_count or _count_extra_fields(lines, header) != {1}:
        return header
    rows = _parse_data_rows(lines, header)
    if not any(row[-1].strip() for row in rows):
        return replace(header, names=(*header.names, ""))
    has_row_names = len({row[0] for row in rows}) == len(rows)
    return replace(header, names=("", *header.names)) if has_row_names else header
