"""Give each cell the gene of its guide, from a guide library."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.joins import check_merged_cells, take_columns
from opscorrect.cells.perturbations import NUCLEOTIDES
from opscorrect.cells.roles import index_column_names, make_safe_name
from opscorrect.errors import InputError, format_names
from opscorrect.io.delimited import normalize_column_name, split_words
from opscorrect.io.layouts import GENE_COLUMNS, GENERIC
from opscorrect.io.tables import TableFile, rename_categories, to_categorical
from opscorrect.progress import log

LIBRARY_CONTROL = "library_control"
"""The column that marks the cells whose guide has the role `control` in the library."""
_GUIDE_COLUMNS = (*GENERIC.columns["guide"], "protospacer_sequence", "sequence", "guide_id")
_OTHER_GUIDE_COLUMN = re.compile(r"_(s?g_?rna|guide|barcode|(proto)?spacer|seq|sequence|prefix|uid)_|^_id_$")
_GENE_COLUMNS = (*GENE_COLUMNS, "target", "gene_id")
_KNOWN_COLUMNS = (*_GUIDE_COLUMNS, *_GENE_COLUMNS, "sgrna_target_sequence", "sgrna_sequence", "barcode_sequence")


def join_library(cell_table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Join a guide library to the cells.

    A barcode matches a library sequence if either starts with the other, so both may have any mix of lengths.

    Parameters
    ----------
    cell_table
        Cells with a `guide` column.
    path
        A table with a gene column and a column of guide names, barcodes or spacers.

    Returns
    -------
    The cells with the library's `gene` and its other columns. A cell whose guide matches no gene, or several, is
    unassigned.

    Raises
    ------
    InputError
        If a column is missing, or no guide matches.
    """
    file = TableFile(path, _KNOWN_COLUMNS)
    index = index_column_names(file.names)
    gene_columns = [index[name] for name in _GENE_COLUMNS if name in index]
    standard_keys = [index[name] for name in _GUIDE_COLUMNS if name in index]
    other_keys = [name for name in file.names if _OTHER_GUIDE_COLUMN.search(split_words(name))]
    if not gene_columns or not (standard_keys or other_keys):
        raise InputError(
            f"The library {path} has the columns {format_names(file.names, 20)}. Name the column of guides or barcodes "
            "sgRNA, and the column of genes gene_symbol."
        )
    if "guide" not in cell_table:
        raise InputError(f"The cells have no guide column to join {path} on. Name it with --column guide=NAME.")
    library = file.read(text=[*standard_keys, gene_columns[0]])
    check_merged_cells(library[gene_columns[0]], path)
    gene = to_categorical(library[gene_columns[0]])

    guide = rename_categories(cell_table["guide"], str.upper)
    guides = guide.cat.categories
    candidates = {key: _match_guides(guides, library[key]) for key in (*standard_keys, *other_keys)}
    key = max(candidates, key=lambda key: candidates[key]["guide"].nunique())
    if candidates[key].empty:
        raise InputError(
            f"No guide of the cells ({format_names(guides, 2)}) is in {path} ({format_names(library[key], 2)}). "
            "Check the library, or name the cells' column with --column guide=NAME."
        )
    rows = _choose_rows(candidates[key], guides, gene, path)[guide.cat.codes]
    unknown_count = np.count_nonzero(guide.notna() & ~guide.cat.codes.isin(candidates[key]["guide"]))
    if unknown_count:
        log.warning(f"{unknown_count:,} cells have a guide that is not in {path}; they are left unassigned.")

    used_columns = {key, gene_columns[0], *standard_keys, *(index.get(name) for name in GENERIC.columns["gene"])}
    annotations = library[[name for name in library if name not in used_columns and not name.startswith("__")]]
    annotations = annotations.rename(columns=make_safe_name).assign(gene=gene)
    if "role" in index:
        annotations[LIBRARY_CONTROL] = _mark_negative_controls(library, index)
    added = take_columns(annotations, rows, cell_table.index)
    return cell_table.assign(**{name: added[name] for name in added if name == "gene" or name not in cell_table})


def _match_guides(guides: pd.Index, key_column: pd.Series) -> pd.DataFrame:
    """List every match, as the index of a `guide` in `guides` and a `row` of the library."""
    keys = rename_categories(to_categorical(key_column), str.upper).astype(object).dropna()
    key_table = pd.DataFrame({"text": keys, "row": keys.index}).astype({"text": object})
    guide_table = pd.DataFrame({"text": guides, "guide": np.arange(len(guides))}).astype({"text": object})
    matches = [guide_table.merge(key_table, on="text")]
    key_groups = _group_sequences(key_table)
    for guide_length, guide_group in _group_sequences(guide_table).items() if key_groups else ():
        for key_length, key_group in key_groups.items():
            if key_length != guide_length:
                length = min(key_length, guide_length)
                left, right = (group.assign(text=group["text"].str[:length]) for group in (guide_group, key_group))
                matches.append(left.merge(right, on="text"))
    return pd.concat([match[["guide", "row"]] for match in matches]).sort_values("row")


def _group_sequences(table: pd.DataFrame) -> dict[int, pd.DataFrame]:
    """Group the nucleotide sequences by length. Other names must match whole, since sg1 is not sg10."""
    sequences = table.loc[[bool(NUCLEOTIDES.fullmatch(text)) for text in table["text"]]]
    return dict(list(sequences.groupby(sequences["text"].map(len))))


def _choose_rows(matches: pd.DataFrame, guides: pd.Index, gene: pd.Series, path: Path) -> np.ndarray:
    """Return each guide's first row, or -1 if it has none or several genes; and a last -1 for a missing guide."""
    groups = matches.assign(gene=gene.cat.codes.to_numpy()[matches["row"]]).groupby("guide")
    summary = groups.agg(row=("row", "first"), row_count=("row", "size"), gene_count=("gene", "nunique"))
    is_ambiguous = summary["gene_count"] > 1
    if (summary["row_count"] > 1).any():
        log.warning(
            f"{path} repeats {format_names(guides[summary.index[summary['row_count'] > 1]])}. "
            f"Cells of the {is_ambiguous.sum():,} that match several genes are left unassigned."
        )
    rows = np.full(len(guides) + 1, -1)
    rows[summary.index[~is_ambiguous]] = summary["row"][~is_ambiguous]
    return rows


def _mark_negative_controls(library: pd.DataFrame, index: dict[str, str]) -> pd.Series:
    is_control = rename_categories(library[index["role"]], normalize_column_name) == "control"
    if "control_type" not in index:
        return is_control
    is_positive = rename_categories(library[index["control_type"]], lambda name: str(name).lower()[:3]) == "pos"
    return is_control & ~is_positive
