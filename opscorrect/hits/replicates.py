"""The independent observations of a gene: its guides or, in an arrayed screen, its wells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.cells.design import combine_batch_columns
from opscorrect.cells.identity import normalize_well_key
from opscorrect.cells.roles import find_column
from opscorrect.errors import InputError, UndefinedScore
from opscorrect.hits.results import GUIDE_COLUMNS, HIT_COLUMNS
from opscorrect.io.tables import to_categorical
from opscorrect.stats.grouped import average_by_group

MAX_CLASS_COUNT = 100
GUIDES, WELLS = "guides", "wells"
_GENE_TOTALS = {"is_control": ("is_control", "any"), "n_cells": ("n_cells", "sum"), "n_guides": ("guide", "count")}


@dataclass(frozen=True)
class Replicates:
    """The replicates of a screen, each taken separately in every class of the column `by`."""

    kind: str
    index_by_cell: np.ndarray
    """Each cell's row in `table`, or -1."""
    table: pd.DataFrame
    """`gene`, `guide` (which may name a well), `is_control`, `class` and `n_cells`."""
    identity: np.ndarray
    """For each row of `table`, a code that is shared across classes by one guide, or by one position on all plates."""
    by: str | None
    are_independent: bool
    """False for a pooled screen without guides, whose rows are whole genes."""

    @classmethod
    def from_annotation(
        cls,
        annotation: Annotation,
        by: str | None = None,
        min_cells: int = 1,
        cell_mask: np.ndarray | None = None,
        option: str = "--by",
    ) -> "Replicates":
        """Group the cells in `cell_mask` that have a perturbation. `option` is the name of `by` in messages."""
        obs = annotation.obs
        index_by_cell = annotation.units.index_by_cell
        if cell_mask is not None:
            index_by_cell = np.where(cell_mask, index_by_cell, -1)
        if not (index_by_cell >= 0).any():
            raise UndefinedScore(
                f"0 of {len(obs):,} cells have a perturbation and no qc_reason. Name the perturbation with --target."
            )
        table = annotation.units.table.assign(identity=np.arange(len(annotation.units.table)))
        kind = GUIDES
        if table["guide"].isna().all() and "well" in obs:
            wells = combine_batch_columns(obs, ["well"])
            well_of_cell, units, well_codes = encode_pairs(index_by_cell, wells.cat.codes.to_numpy())
            if len(well_codes) == len(set(well_codes)) > 0:
                kind = WELLS
                index_by_cell = well_of_cell
                names = to_categorical(obs["well"]).iloc[find_example_rows(index_by_cell, len(units))]
                positions = pd.factorize(names.astype(object).map(normalize_well_key))[0]
                identity = encode_pairs(units, positions)[0]
                table = table.iloc[units].assign(guide=wells.cat.categories[well_codes], identity=identity)
        are_independent = bool(table["guide"].notna().any())

        table["class"] = ""
        if by:
            by = find_column(obs, by, annotation.aliases, option)
            classes = _read_classes(obs, by, option)
            index_by_cell, rows, class_codes = encode_pairs(index_by_cell, classes.cat.codes.to_numpy())
            table = table.iloc[rows].assign(**{"class": classes.cat.categories[class_codes]})
        table = table.reset_index(drop=True).assign(
            n_cells=np.bincount(index_by_cell[index_by_cell >= 0], minlength=len(table))
        )
        has_enough_cells = table.groupby(["gene", "class"], observed=True)["n_cells"].transform("sum") >= min_cells
        if not has_enough_cells.any():
            raise InputError(f"No perturbation has --min-cells {min_cells:,} cells. Lower it.")
        is_included = ((has_enough_cells | table["is_control"]) & (table["n_cells"] > 0)).to_numpy()
        new_rows = np.append(np.where(is_included, np.cumsum(is_included) - 1, -1), -1).astype(np.int32)
        table = table[is_included].reset_index(drop=True)
        identity = table.pop("identity").to_numpy()
        return cls(kind, new_rows[index_by_cell], table, identity, by, are_independent)

    @cached_property
    def gene_rows(self) -> np.ndarray:
        """Each replicate's row in `gene_table`."""
        return self.table.groupby(["gene", "class"], observed=True).ngroup().to_numpy()

    @cached_property
    def gene_table(self) -> pd.DataFrame:
        """A row for each gene in each class."""
        return self.table.groupby(["gene", "class"], observed=True).agg(**_GENE_TOTALS).reset_index()

    @cached_property
    def class_codes(self) -> np.ndarray:
        """Each replicate's class, numbered in the order of `class_names`."""
        return pd.factorize(self.table["class"], sort=True)[0]

    @cached_property
    def class_names(self) -> list[str]:
        """The classes that have cells."""
        return list(pd.factorize(self.table["class"], sort=True)[1])

    def format_obs(self, table: pd.DataFrame) -> pd.DataFrame:
        """Index a table of genes or of replicates by name, and make its text categorical."""
        names = format_profile_names(table)
        if self.by:
            names = names + "|" + table["class"]
            table = table.rename(columns={"class": self.by})
        else:
            table = table.drop(columns="class")
        table = table.copy()
        for name in table.select_dtypes(exclude=["number", "bool"]):
            codes, texts = pd.factorize(table[name].to_numpy(object, na_value=""), sort=True)
            table[name] = pd.Categorical.from_codes(codes, pd.Index(texts, dtype=object))
        return table.set_axis(pd.Index(names.to_numpy(), dtype=object))


def _read_classes(obs: pd.DataFrame, column: str, option: str) -> pd.Series:
    if column in ("gene", "guide", "is_control"):
        raise InputError(
            f"{option} {column} would separate perturbations from their controls. It takes a cell class or a condition."
        )
    if column in (*HIT_COLUMNS, *GUIDE_COLUMNS, "is_null"):
        raise InputError(f"{option} {column} has the name of a column of the results. Rename that column of the cells.")
    classes = to_categorical(obs[column])
    class_count = len(classes.cat.categories)
    if not 0 < class_count <= MAX_CLASS_COUNT:
        raise InputError(
            f"{option} {column} has {class_count:,} values. It takes a column with 1 to {MAX_CLASS_COUNT} values."
        )
    return classes


def average_guides_by_gene(guides: pd.DataFrame, means: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the labels of each gene, and the mean of its guides."""
    gene, names = pd.factorize(guides["gene"].astype(object), sort=True)
    return guides.groupby(gene).agg(**_GENE_TOTALS).assign(gene=list(names)), average_by_group(means, gene, len(names))


def format_profile_names(table: pd.DataFrame) -> pd.Series:
    """Return each row's gene or guide. A guide with no name, or no unique one in its class, also takes its gene's."""
    genes = table["gene"].astype(object)
    if "guide" not in table:
        return genes
    guides = table["guide"].astype(object).fillna("")
    is_unique = (guides != "") & ~table.filter(["guide", "class"]).duplicated(keep=False)
    return guides.where(is_unique, genes + "/" + guides)


def encode_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a code for each pair of codes, or -1 where either is -1; and the two members of each distinct pair."""
    width = max(1, int(second.max(initial=0)) + 1)
    is_used = (first >= 0) & (second >= 0)
    codes = np.full(len(first), -1, np.int32)
    codes[is_used], pairs = pd.factorize(first[is_used].astype(np.int64) * width + second[is_used], sort=True)
    return codes, pairs // width, pairs % width


def find_example_rows(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return one row for each code from 0 to `code_count` - 1."""
    rows = np.zeros(code_count + 1, np.int64)
    rows[codes] = np.arange(len(codes))
    return rows[:-1]
