"""Reads HGNC's table of human genes: approved symbols, previous symbols and chromosome arms."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opscorrect.errors import InputError, format_names
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.tables import TableFile
from opscorrect.paths import PathInput

# The names in HGNC's complete set, then those in its custom downloads and in BioMart.
_COLUMN_NAMES = {
    "symbol": ("symbol", "approved_symbol"),
    "prev_symbol": ("prev_symbol", "previous_symbols", "previous_symbol"),
    "location": ("location", "chromosome", "chromosome_location"),
    "status": ("status",),
}
_REQUIRED_COLUMNS = ("symbol", "prev_symbol", "location")
_BAND = re.compile(r"(?:\b(\d{1,2}|X|Y)|-)([pq])(?=\d|ter|\b)")
_UPPERCASE_ORF = re.compile(r"^(C(?:\d+|X|Y))ORF(?=\d)")


@dataclass(frozen=True)
class GeneTable:
    """The genes of HGNC's table.

    Attributes
    ----------
    arms
        The chromosome arm of each approved symbol, such as "17p", or None if its location does not give one arm.
    successors
        The approved symbols that each previous symbol has belonged to.
    """

    arms: Mapping[str, str | None]
    successors: Mapping[str, frozenset[str]]

    def get_candidates(self, symbol: str) -> frozenset[str]:
        """Return every approved symbol that `symbol` is or was."""
        symbol = _restore_case(symbol)
        return self.successors.get(symbol, frozenset()) | ({symbol} if symbol in self.arms else set())

    def resolve_symbol(self, symbol: str) -> str | None:
        """Return `symbol` if it is approved, else the approved symbol of the only gene that had it, else None."""
        symbol = _restore_case(symbol)
        if symbol in self.arms:
            return symbol
        candidates = self.get_candidates(symbol)
        return min(candidates) if len(candidates) == 1 else None

    def get_arms(self, symbols: Iterable[str]) -> list[str | None]:
        """Return the chromosome arm of each of `symbols`, or None where it is unknown."""
        return [self.arms.get(self.resolve_symbol(symbol) or "") for symbol in symbols]


def read_gene_table(path: PathInput) -> GeneTable:
    """Read HGNC's complete set, or a custom download that has symbols, previous symbols and locations.

    Parameters
    ----------
    path
        The table, in any format that cell tables can have.

    Returns
    -------
    GeneTable
        The approved genes. Aliases are not read, because they were never approved and many are shared.

    Raises
    ------
    InputError
        If `path` does not exist, or lacks one of the three columns.
    """
    if not Path(path).is_file():
        raise InputError(f"--gene-table {path} does not exist. Check the path.")
    file = TableFile(Path(path), {name for names in _COLUMN_NAMES.values() for name in names})
    header = {normalize_column_name(name): name for name in file.names}
    columns = {role: header[name] for role, names in _COLUMN_NAMES.items() for name in names[::-1] if name in header}
    missing = [role for role in _REQUIRED_COLUMNS if role not in columns]
    if missing:
        raise InputError(
            f"--gene-table {path} has no column {format_names(missing)}. Its columns are {format_names(file.names)}. "
            "Use hgnc_complete_set.txt from genenames.org."
        )
    names = list(columns.values())
    table = file.read(names, names)[names].set_axis(list(columns), axis=1).astype("string").fillna("")
    if "status" in table:
        table = table[~table["status"].str.contains("withdrawn", case=False)]

    arms: dict[str, str | None] = {}
    successors: dict[str, frozenset[str]] = {}
    for symbol, previous_symbols, location in table.loc[table["symbol"] != "", list(_REQUIRED_COLUMNS)].to_numpy():
        arms[symbol] = _parse_arm(location)
        for previous_symbol in re.findall(r'[^|,\s"]+', previous_symbols):
            successors[previous_symbol] = successors.get(previous_symbol, frozenset()) | {symbol}
    return GeneTable(arms, successors)


def _parse_arm(location: str) -> str | None:
    """Return the arm of a cytogenetic location such as "19q13.43", or None if it spans several arms."""
    bands = _BAND.findall(location)
    chromosomes = {chromosome for chromosome, _ in bands if chromosome}
    arms = {arm for _, arm in bands}
    return chromosomes.pop() + arms.pop() if len(chromosomes) == len(arms) == 1 else None


def _restore_case(symbol: str) -> str:
    """Write C1ORF43, as guide libraries spell it, in HGNC's letter case."""
    return _UPPERCASE_ORF.sub(r"\1orf", symbol)
