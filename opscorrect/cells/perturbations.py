"""Clean the gene and guide columns of a screen: missing values, dates and truncated barcodes."""

import re

import pandas as pd

from opscorrect.io.gene_lists import check_gene_symbols
from opscorrect.io.numbers import MISSING_NUMBERS
from opscorrect.io.tables import rename_categories, to_categorical
from opscorrect.progress import log

NUCLEOTIDES = re.compile("[ACGTN]+", re.IGNORECASE)
_MAX_GUIDE_COUNT_RATIO = 3  # Relative to the median gene. More guides than that are unmapped barcodes.


def clean_perturbations(cell_table: pd.DataFrame, origin: object) -> pd.DataFrame:
    """Resolve the spellings of missing genes, and merge the barcodes of one guide that differ in length.

    Parameters
    ----------
    cell_table
        All cells of the screen, with roles as columns.
    origin
        The source of the gene column, for messages.

    Returns
    -------
    The table with its `gene` and `guide` replaced.

    Raises
    ------
    InputError
        If a gene is a date.
    """
    if "gene" not in cell_table:
        return cell_table
    gene = to_categorical(cell_table["gene"])
    guide = to_categorical(cell_table.get("guide", pd.Series(index=cell_table.index, dtype=float)))
    check_gene_symbols(gene.cat.categories, origin)
    is_unassigned = _mark_missing_genes(gene, guide)
    if is_unassigned.any():
        markers = ", ".join(gene[is_unassigned].unique())
        log.info(f"{is_unassigned.sum():,} cells whose gene is {markers} in {origin} are unassigned.")
        gene = to_categorical(gene.mask(is_unassigned))
    columns = {"gene": gene}
    if "guide" in cell_table:
        columns["guide"] = _merge_truncated_barcodes(gene, guide)
    return cell_table.assign(**columns)


def _mark_missing_genes(gene: pd.Series, guide: pd.Series) -> pd.Series:
    """Mark genes such as NA and nan that stand for a missing value. Both are also real symbols."""
    markers = [name for name in gene.cat.categories if name.lower() in MISSING_NUMBERS]
    possible_symbols = [name for name in markers if name.isalpha()]
    is_marker = gene.isin(markers)
    if not markers:
        return is_marker
    if guide.isna().all():
        # A table that leaves missing genes empty does not also spell them out.
        return is_marker & ~gene.isin(possible_symbols if gene.isna().any() else [])
    has_unique_guide = is_marker & guide.notna() & ~guide.isin(guide[gene.notna() & ~is_marker].unique())
    guide_counts = guide[~is_marker | has_unique_guide].groupby(gene, observed=False).nunique()
    max_guide_count = _MAX_GUIDE_COUNT_RATIO * guide_counts.drop(markers).median()
    symbols = [name for name in possible_symbols if guide_counts[name] <= max_guide_count]
    return is_marker & ~(has_unique_guide & gene.isin(symbols))


def _merge_truncated_barcodes(gene: pd.Series, guide: pd.Series) -> pd.Series:
    """Replace a barcode by the longer barcode of the same gene that starts with it, if there is exactly one."""
    if len(set(map(len, guide.cat.categories))) < 2:
        return guide
    pairs = pd.DataFrame({"gene": gene, "guide": guide}).drop_duplicates().dropna()
    barcodes = [(name, barcode) for name, barcode in pairs.itertuples(index=False) if NUCLEOTIDES.fullmatch(barcode)]
    lengths = {len(barcode) for _, barcode in barcodes}
    extensions: dict[tuple[str, str], set[str]] = {}
    for name, barcode in sorted(barcodes, key=lambda pair: len(pair[1]), reverse=True):
        longest = extensions.setdefault((name, barcode), {barcode})
        for length in lengths:
            if length < len(barcode):
                extensions.setdefault((name, barcode[:length]), set()).update(longest)
    replacements = {pair[1]: min(extensions[pair]) for pair in barcodes if len(extensions[pair]) == 1}
    return rename_categories(guide, lambda barcode: replacements.get(barcode, barcode))
