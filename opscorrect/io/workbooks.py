"""Convert the sheets of a workbook to text, so that they are parsed as text tables are."""

from datetime import datetime, time
from pathlib import Path

import pandas as pd

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheets(path: Path) -> dict[str, str]:
    """Return each sheet as tab-separated text. Every cell of a merged range gets the range's value."""
    has_merged_ranges = path.suffix.lower() != ".ods"
    with pd.ExcelFile(path, engine="calamine") as workbook:
        sheets = workbook.parse(sheet_name=None, header=None, dtype=object, na_filter=False)
        for name, sheet in sheets.items():
            ranges = workbook.book.get_sheet_by_name(name, load_merged_cells=has_merged_ranges).merged_cell_ranges
            for (top, left), (bottom, right) in ranges or ():
                if top < sheet.shape[0] and left < sheet.shape[1]:
                    sheet.iloc[top : bottom + 1, left : right + 1] = sheet.iat[top, left]
    return {name: sheet.map(_format_cell).to_csv(sep="\t", header=False, index=False) for name, sheet in sheets.items()}


def _format_cell(value: object) -> str:
    is_date = isinstance(value, datetime) and value.time() == time()
    return f"{value:%Y-%m-%d}" if is_date else str(value)
