"""Read protein complexes in the formats that they are published in."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import numpy as np

from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.io.delimited import DelimitedFile, normalize_column_name
from opscorrect.io.gene_lists import check_gene_symbols

_CORUM_MEMBER_COLUMNS = ("subunits_gene_name", "subunits(gene_name)", "subunits_(gene_name)")
_HUMAP_MEMBER_COLUMN = "genenames"
_NAME_COLUMNS = ("complex_name", "complexname", "humap2_id", "humap3_id", "clustid")
_PAIR_COLUMNS = (("entity1", "entity2"), ("gene1", "gene2"), ("gene_a", "gene_b"), ("protein1", "protein2"),
                 ("#node1", "node2"), ("node1", "node2"), ("preferredname_a", "preferredname_b"))  # fmt: skip
_LONG_COLUMNS = tuple(product(("gene_name", "gene", "gene_symbol"), ("group", "complex", "complex_name", "pair")))
_KNOWN_COLUMNS = {
    *_CORUM_MEMBER_COLUMNS,
    _HUMAP_MEMBER_COLUMN,
    *_NAME_COLUMNS,
    "organism",
    *(name for pair in _PAIR_COLUMNS + _LONG_COLUMNS for name in pair),
}
_HUMAN_NAMES = ("human", "homo_sapiens")
_MISSING_SYMBOLS = {"", "None", "NA"}
_FORMAT_HINT = "It must be a CORUM or hu.MAP table, clusters, pairs (entity1, entity2), long (gene_name, group) or GMT."

_Record = dict[str, str]
_Group = tuple[str, Iterable[str]]


@dataclass(frozen=True)
class Complexes:
    """Sets of genes whose products interact."""

    members: list[tuple[str, frozenset[str]]]
    """Each complex's name and genes. Names may repeat."""

    @property
    def genes(self) -> set[str]:
        return {gene for _, genes in self.members for gene in genes}

    def list_partner_pairs(self, genes: Sequence[str]) -> np.ndarray:
        """Return the (pair, 2) indices in `genes` of those that share a complex. Symbols must match exactly."""
        gene_index = {gene: index for index, gene in enumerate(genes)}
        groups = (sorted(gene_index[gene] for gene in group if gene in gene_index) for _, group in self.members)
        return np.array(sorted({pair for group in groups for pair in combinations(group, 2)}), int).reshape(-1, 2)


def read_complexes(path: Path) -> Complexes:
    """Read a file of complexes or interacting pairs.

    In a CORUM table with human complexes, a symbol of another organism is kept only if it is not all capitals, and so
    cannot be mistaken for a human one. One file thus serves a human screen and a mouse screen.

    Parameters
    ----------
    path
        A text file or workbook in one of the supported formats.

    Returns
    -------
    The complexes that have at least one gene.

    Raises
    ------
    InputError
        If the file is missing, has none of the formats, or has dates in place of symbols.
    """
    if not path.is_file():
        raise InputError(f"--corum {path} does not exist. Check the path.")
    with wrap_read_errors(path, _FORMAT_HINT):
        groups = _read_groups(DelimitedFile(path, _KNOWN_COLUMNS))
    members = [(name, frozenset(genes) - _MISSING_SYMBOLS) for name, genes in groups]
    if not any(len(genes) > 1 for _, genes in members):
        raise InputError(f"{path} lists no two genes in one complex. {_FORMAT_HINT}")
    complexes = Complexes([(name, genes) for name, genes in members if genes])
    check_gene_symbols(complexes.genes, path)
    return complexes


def _read_groups(file: DelimitedFile) -> list[_Group]:
    header = file.header
    lines = file.read_lines()
    names = [normalize_column_name(name) for name in header.names]
    rows = csv.reader(lines[header.line_count :], delimiter=header.separator, skipinitialspace=True)
    records = (defaultdict(str, zip(names, map(str.strip, row), strict=False)) for row in rows)
    for column in _CORUM_MEMBER_COLUMNS:
        if column in names:
            return _parse_corum(list(records), column)
    if _HUMAP_MEMBER_COLUMN in names:
        return [(_get_complex_name(record), re.split(r"[\s;]+", record[_HUMAP_MEMBER_COLUMN])) for record in records]
    for first, second in _PAIR_COLUMNS:
        if first in names and second in names:
            return [("", (record[first], record[second])) for record in records if record[second]]
    for gene, group in _LONG_COLUMNS:
        if gene in names and group in names:
            members = defaultdict(list)
            for record in records:
                members[record[group]].append(record[gene])
            return [("" if group == "pair" else name, genes) for name, genes in members.items() if name]
    return _parse_headerless(lines, is_gmt=".gmt" in file.path.name.lower())


def _get_complex_name(record: _Record) -> str:
    return next((record[column] for column in _NAME_COLUMNS if column in record), "")


def _parse_corum(records: Sequence[_Record], member_column: str) -> list[_Group]:
    is_human = [normalize_column_name(record["organism"]).rstrip(".") in _HUMAN_NAMES for record in records]
    has_human = any(is_human)
    groups: list[_Group] = []
    for record, human in zip(records, is_human, strict=True):
        genes = [gene.strip() for gene in record[member_column].split(";")]
        if has_human and not human:
            genes = [gene for gene in genes if not gene.isupper()]
        groups.append((_get_complex_name(record), genes))
    return groups


def _parse_headerless(lines: list[str], is_gmt: bool) -> list[_Group]:
    """Parse GMT (name, description, genes) or clusters (name, genes separated by spaces)."""
    separator = max("\t;,", key=lambda separator: sum(separator in line for line in lines))
    rows = [[field.strip() for field in row] for row in csv.reader(lines, delimiter=separator)]
    rows = [row for row in rows if any(row)]
    while rows and not any(row[0] for row in rows):
        rows = [row[1:] for row in rows]
    if is_gmt or any(len(list(filter(None, row[2:]))) > 1 for row in rows):
        return [(row[0], row[2:]) for row in rows]
    return [(row[0], row[1].split()) for row in rows if len(row) > 1]
