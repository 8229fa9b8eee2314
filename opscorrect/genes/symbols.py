"""Matches the symbols of a complex file to those of a screen, where one of the two uses a previous symbol."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from opscorrect.errors import format_names
from opscorrect.io.complexes import Complexes
from opscorrect.io.gene_table import GeneTable

MATCHED = "matched"
AMBIGUOUS = "ambiguous"
_COLUMNS = ["gene", "complex_symbol", "approved_symbol", "status"]


@dataclass(frozen=True)
class SymbolMatches:
    """The result of `match_symbols`.

    Attributes
    ----------
    complexes
        The complexes, with each matched member under the screen's symbol.
    table
        A row for each pair of differing symbols: `gene`, `complex_symbol`, `approved_symbol`, and `status`, which is
        "matched" or "ambiguous".
    """

    complexes: Complexes
    table: pd.DataFrame

    @property
    def message(self) -> str:
        """A summary that names the first matches and the first ambiguous pairs."""
        pairs = self.table["gene"] + " = " + self.table["complex_symbol"]
        matched = pairs[self.table["status"] == MATCHED]
        ambiguous = pairs[self.table["status"] == AMBIGUOUS]
        message = f"Matched to the complex file through previous symbols: {format_names(matched)}."
        if len(ambiguous):
            message += f" Ambiguous, and left unmatched: {format_names(ambiguous)}."
        return message


def match_symbols(complexes: Complexes, genes: Iterable[str], gene_table: GeneTable) -> SymbolMatches:
    """Rename the members of `complexes` to the symbols that the screen uses for the same genes.

    Identical symbols always match. Two differing symbols match if each can denote only one gene, it is the same gene,
    and no other name in the screen denotes it. An approved symbol is taken to denote its present gene.

    Parameters
    ----------
    complexes
        The complexes, with approved or previous symbols.
    genes
        The screen's names, with approved or previous symbols.
    gene_table
        HGNC's table.

    Returns
    -------
    SymbolMatches
        The renamed complexes, and every match and ambiguous pair.
    """
    screen_genes = set(genes)
    genes_by_candidate = defaultdict(list)
    for gene in sorted(screen_genes):
        for candidate in gene_table.get_candidates(gene):
            genes_by_candidate[candidate].append(gene)

    rows = []
    renamed = {}
    for symbol in sorted(complexes.genes - screen_genes):
        approved_symbol = gene_table.resolve_symbol(symbol)
        pairs = [
            (gene, name) for name in sorted(gene_table.get_candidates(symbol)) for gene in genes_by_candidate[name]
        ]
        matches = [gene for gene, name in pairs if gene_table.resolve_symbol(gene) == name == approved_symbol]
        if len(matches) == 1:
            renamed[symbol] = matches[0]
            rows.append((matches[0], symbol, approved_symbol, MATCHED))
        else:
            rows += [(gene, symbol, name, AMBIGUOUS) for gene, name in pairs]
    members = [(name, frozenset(renamed.get(symbol, symbol) for symbol in group)) for name, group in complexes.members]
    return SymbolMatches(Complexes(members), pd.DataFrame(sorted(rows), columns=_COLUMNS, dtype=str))
