"""Outside knowledge of the screen's genes: their complexes, previous symbols and chromosome arms."""

from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.genes.arms import compute_arm_offsets
from opscorrect.genes.symbols import SymbolMatches, match_symbols
from opscorrect.io.complexes import Complexes, read_complexes
from opscorrect.io.gene_table import read_gene_table
from opscorrect.metrics.corum import GenePairs
from opscorrect.paths import PathInput


class GeneReference:
    """The files `corum` and `gene_table`, either of which may be None, applied to the genes of `annotation`."""

    def __init__(self, annotation: Annotation, corum: PathInput | None, gene_table: PathInput | None) -> None:
        self.complexes = None if corum is None else read_complexes(Path(corum))
        self.complex_file_name = Path(corum or "").name
        self.gene_table = None if gene_table is None else read_gene_table(gene_table)
        self.symbol_matches: SymbolMatches | None = None
        if self.gene_table is None:
            return
        genes = annotation.units.table["gene"].unique().tolist()
        if not any(self.gene_table.get_arms(genes)):
            raise InputError(
                f"--gene-table {gene_table} has none of the screen's {annotation.terms.targets} "
                f"({format_names(genes)}). Omit it unless they are human gene symbols."
            )
        if self.complexes:
            self.symbol_matches = match_symbols(self.complexes, genes, self.gene_table)
            self.complexes = self.symbol_matches.complexes

    def get_complexes(self) -> Complexes:
        if self.complexes is None:
            raise UndefinedScore("No complex file was given; pass one with --corum.")
        return self.complexes

    def pair_genes(self, genes: pd.DataFrame, profiles: np.ndarray) -> GenePairs:
        """Pair the genes that share complexes. With a gene table, chromosome-arm bias is removed first."""
        names = genes["gene"].tolist()
        if self.gene_table:
            profiles = profiles - compute_arm_offsets(names, profiles, self.gene_table)
        return GenePairs.from_profiles(profiles, self.get_complexes().list_partner_pairs(names))
