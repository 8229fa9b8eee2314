"""Read a list of genes, and recognize gene symbols that a spreadsheet has converted to dates."""

import re
from collections.abc import Iterable
from pathlib import Path

from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.io.delimited import DelimitedFile, normalize_column_name
from opscorrect.io.layouts import GENE_COLUMNS
from opscorrect.io.tables import PARQUET_SUFFIXES, TableFile, to_categorical

_COLUMNS = (*GENE_COLUMNS, "genes")
_MONTH = r"(jan|feb|mar|m[aä]rz?|mrz|apr|ma[iy]|jun|jul|aug|sept?|o[ck]t|nov|d[eé][cz])\.?"
_DATE = re.compile(
    rf"\d{{1,2}}[-/. ]+{_MONTH}([-/. ]+\d{{2,4}})?|{_MONTH}[-/. ]\d\d(\d\d)?"
    r"|(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4})([ T].*)?",
    re.IGNORECASE,
)
_DATE_SERIALS = range(36526, 51136)  # Excel's numbers for the days of 2000 to 2039.


def describe_dates(symbols: Iterable[str], origin: object) -> str | None:
    """Describe any dates among gene symbols. They cannot be restored, since MARCH1 and MARC1 both become 1-Mar.

    Parameters
    ----------
    symbols
        The distinct symbols.
    origin
        The file or column that holds them.

    Returns
    -------
    An error message if a symbol is a date, or a date's serial number among symbols that are not numbers.
    """
    symbols = list(symbols)
    dates = [symbol for symbol in symbols if _DATE.fullmatch(symbol)]
    numbers = [symbol for symbol in symbols if symbol.isdecimal()]
    if 2 * len(numbers) < len(symbols) and all(int(number) in _DATE_SERIALS for number in numbers):
        dates += numbers
    if not dates:
        return None
    return (
        f"{origin} has dates in place of gene symbols: {format_names(sorted(dates))}. Spreadsheets convert symbols "
        "such as MARCH1 and SEPT2 to dates, and two genes can share one. Restore the symbols and save them as text."
    )


def check_gene_symbols(symbols: Iterable[str], origin: object) -> None:
    """Raise `InputError` if `describe_dates` finds a date among `symbols`."""
    if message := describe_dates(symbols, origin):
        raise InputError(message)


def read_genes(path: Path) -> list[str]:
    """Read a list of genes.

    Parameters
    ----------
    path
        A table with a gene column, or a text file or workbook that holds only names.

    Returns
    -------
    The names.

    Raises
    ------
    InputError
        If the file is missing or cannot be read, or if a name is a date.
    """
    if not path.is_file():
        raise InputError(f"--null-genes {path} does not exist. Check the path.")
    with wrap_read_errors(path, "It must list one gene to a line, or be a table with a gene column."):
        file = None if path.suffix.lower() in PARQUET_SUFFIXES else DelimitedFile(path, _COLUMNS)
        if file is None or file.header.known_count:
            genes = _read_gene_column(TableFile(path, _COLUMNS))
        else:
            fields = re.split(r"[,;\t\r\n]", "".join(file.read_lines()))
            genes = list(filter(None, (field.strip().strip('"') for field in fields)))
    check_gene_symbols(genes, path)
    return genes


def _read_gene_column(file: TableFile) -> list[str]:
    names = {normalize_column_name(name): name for name in file.names}
    column = next((names[name] for name in _COLUMNS if name in names), file.names[0])
    return to_categorical(file.read(text=[column])[column]).cat.categories.tolist()
