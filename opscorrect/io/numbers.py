"""Parse the numbers and booleans of a text table, without guessing where a spelling is ambiguous."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

MISSING_MARKERS = ("NA", "#N/A")
"""How R and Excel write a missing value in a column of any type."""
MISSING_NUMBERS = ("na", "nan", "n/a", "#n/a", "null", "none", "<na>")
AMBIGUOUS_NUMBER = r"-?(\d{1,3}|[1-9]\d{0,2}[.,]\d{3})"
"""If every value of a column matches, 1,234 may be a little over one or over a thousand."""
_TRUE_WORDS = ("true", "wahr", "vrai")
_FALSE_WORDS = ("false", "falsch", "faux")
_PREVIEW_ROW_COUNT = 100
_SPACES = r"[ \x{a0}\x{202f}]"


def has_decimal_commas(column: pa.ChunkedArray) -> bool:
    """Test whether the first values of a text column are numbers with a comma that cannot group thousands."""
    preview = column[:_PREVIEW_ROW_COUNT]
    return _matches_any(preview, r"-?\d+,(\d{1,2}|\d{4,})") and _matches_all(preview, r"-?[\d.]+(,\d+)?|na")


def parse_column(column: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray:
    """Convert a text column to booleans or numbers, if every value is one and can be read in only one way.

    Parameters
    ----------
    column
        Trimmed text, in which an empty field is null.
    decimal_mark
        The decimal mark that the file is expected to use, "." or ",".

    Returns
    -------
    The converted column, or else the text with `MISSING_MARKERS` as nulls.
    """
    if decimal_mark == "." and _matches_any(column[:_PREVIEW_ROW_COUNT], r"-?\d+\.\d+(e[+-]?\d+)?"):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64())
    column = _mask_values(column, MISSING_MARKERS)
    values = _mask_values(pc.ascii_lower(column), MISSING_NUMBERS)
    if values.null_count == len(values):
        return column
    if _matches_all(values, "|".join(_TRUE_WORDS + _FALSE_WORDS)):
        return pc.if_else(pc.is_valid(values), pc.is_in(values, pa.array(_TRUE_WORDS)), None)
    values = pc.replace_substring(values, "\N{MINUS SIGN}", "-")
    if _matches_all(values, r"-?(0|[1-9]\d{0,17})"):
        return values.cast(pa.int64())
    if _matches_all(values, r"\d+"):  # Leading zeros, or too long for an integer: these are names.
        return column
    numbers = _parse_decimals(values, decimal_mark)
    if numbers is None and not _matches_all(values, AMBIGUOUS_NUMBER):
        numbers = _parse_decimals(values, "," if decimal_mark == "." else ".")
    return column if numbers is None else numbers


def _parse_decimals(values: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray | None:
    """Parse numbers with this decimal mark. The other mark counts as a group separator only before a decimal mark."""
    group_mark = "," if decimal_mark == "." else "."
    integer = rf"\d+|\d{{1,3}}({_SPACES}\d{{3}})+"
    grouped = rf"\d{{1,3}}([{group_mark}]\d{{3}})+"
    number = rf"[+-]?(({integer}|{grouped})?[{decimal_mark}]\d+|({integer})[{decimal_mark}]?|inf(inity)?)(e[+-]?\d+)?"
    if not _matches_all(values, number):
        return None
    digits = pc.replace_substring_regex(values, rf"[{group_mark}]|{_SPACES}", "")
    return pc.replace_substring(digits, decimal_mark, ".").cast(pa.float64())


def _mask_values(column: pa.ChunkedArray, values: tuple[str, ...]) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(column, pa.array(values)), None, column)


def _match_values(column: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(column, f"(?i)^(?:{pattern})$")


def _matches_any(column: pa.ChunkedArray, pattern: str) -> bool:
    return pc.any(_match_values(column, pattern), min_count=0).as_py()


def _matches_all(column: pa.ChunkedArray, pattern: str) -> bool:
    parts = (column[:_PREVIEW_ROW_COUNT], column)
    return all(pc.all(_match_values(part, pattern), min_count=0).as_py() for part in parts)
