"""Gene profiles from any source in one form, and their nearest neighbors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from opscorrect.cells.controls import find_controls
from opscorrect.cells.roles import Roles
from opscorrect.errors import InputError, format_names
from opscorrect.genes.arms import remove_arm_bias
from opscorrect.io.gene_table import GeneTable
from opscorrect.io.h5ad_reader import Embeddings, iter_blocks
from opscorrect.io.tables import to_categorical
from opscorrect.keys import MEASUREMENTS
from opscorrect.outputs import Manifest
from opscorrect.stats.grouped import normalize_rows, standardize_columns
from opscorrect.stats.neighbors import find_nearest_neighbors

CLASS = "class"
"""The column that holds the values of `--by`, or "" throughout."""
HIT_LEVEL = 0.05
_ARM = "chromosome_arm"
_CENTERED_KINDS = ("profiles", "clusters")


def is_centered(manifest: Manifest) -> bool:
    """Test whether `manifest` describes profiles that opscorrect has centered and weighted."""
    return manifest.get("kind") in _CENTERED_KINDS


def label_genes(obs: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """Return `obs` with a range index and the columns `gene`, `class` and `is_control`, one row for each gene."""
    column = Roles.from_columns(list(map(str, obs)), {}).columns.get("gene")
    genes = to_categorical(obs[column] if column else obs.index.to_series())
    is_control = obs["is_control"].eq(True) if "is_control" in obs else find_controls(genes, ())
    labels = {
        "gene": genes.astype(object).fillna("").to_numpy(),
        CLASS: obs[by].astype(str).to_numpy(object) if by else "",
        "is_control": np.asarray(is_control | genes.isna(), bool),
    }
    table = obs.reset_index(drop=True).assign(**labels)
    repeated = table["gene"][table.duplicated(["gene", CLASS]) & ~table["is_control"]]
    if len(repeated):
        raise InputError(
            f"The input has several rows for {format_names(repeated.unique(), 3)}. It takes one row for each gene, as "
            "in profiles/genes.h5ad: run opscorrect profiles first."
        )
    return table


@dataclass(frozen=True)
class GeneProfiles:
    """One profile for each gene in each class, without the controls.

    Attributes
    ----------
    table
        The source's `obs`, with a range index and the columns `gene` and `class`.
    values
        The (row, dimension) profiles, whose cosine is the similarity of two genes.
    shifts
        Each row's shift of each named measurement, if the source has them.
    record
        The source's `uns["opscorrect"]`; empty for another tool's file.
    """

    table: pd.DataFrame
    values: np.ndarray
    shifts: pd.DataFrame | None
    record: Manifest

    @classmethod
    def from_embeddings(cls, embeddings: Embeddings, rep: str | None = None) -> "GeneProfiles":
        """Take the profiles of `opscorrect profiles` as they are, and z-score each dimension of any others."""
        record = embeddings.manifest
        table = label_genes(embeddings.obs, record.get("by"))
        is_tested = ~table["is_control"].to_numpy()
        if not is_tested.any():
            raise InputError("The input has no row that is not a control.")
        key = embeddings.resolve_key(rep or ("X" if is_centered(record) else None))
        values = np.concatenate(list(iter_blocks(embeddings.matrices[key]))).astype(np.float64)
        if not is_centered(record):
            values = standardize_columns(values)
        shifts = embeddings.matrices.get(MEASUREMENTS)
        shifts = shifts[is_tested] if isinstance(shifts, pd.DataFrame) else None
        return cls(table[is_tested].reset_index(drop=True), values[is_tested], shifts, record)

    @property
    def terms(self) -> dict[str, str]:
        """The user's words for the target and the guide."""
        defaults = {"target": "gene", "targets": "genes", "guide": "guide", "guides": "guides"}
        return defaults | self.record.get("terms", {})

    def iter_classes(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the rows of each class."""
        for name, rows in self.table.groupby(CLASS).indices.items():
            yield str(name), rows

    def remove_arm_bias(
        self, gene_table: GeneTable, null_genes: Collection[str] | None
    ) -> tuple["GeneProfiles", list[str]]:
        """Remove chromosome-arm bias in each class, unless `profiles` did. Return the profiles and the messages."""
        if is_centered(self.record) and _ARM in self.table:
            return self, ["Chromosome-arm bias was removed from these profiles when they were written."]
        values = self.values.copy()
        messages = []
        for name, rows in self.iter_classes():
            correction = remove_arm_bias(list(self.table["gene"][rows]), values[rows], gene_table, null_genes)
            values[rows] = correction.profiles
            messages.append(prefix_class(name, correction.message))
        arms = [arm or "" for arm in gene_table.get_arms(self.table["gene"])]
        return replace(self, table=self.table.assign(**{_ARM: arms}), values=values), messages


def prefix_class(name: str, message: str) -> str:
    """Put the name of a class, if there is one, before `message`."""
    return f"{name}: {message}" if name else message


def find_similar_rows(values: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (query, neighbor) rows and cosines of the `count` rows most similar to each, in descending order."""
    count = min(count, len(values) - 1)
    if count < 1:
        return np.zeros((len(queries), 0), int), np.zeros((len(queries), 0))
    unit_values = normalize_rows(values)
    # In an extra dimension, a row of zeros becomes a unit vector that has a cosine of zero with the other rows.
    neighbors = find_nearest_neighbors(np.column_stack([unit_values, ~unit_values.any(axis=1)]), queries, count)
    cosines = np.stack([np.einsum("ij,ij->i", unit_values[queries], unit_values[rows]) for rows in neighbors.T], axis=1)
    order = np.argsort(-cosines, axis=1, kind="stable")
    return np.take_along_axis(neighbors, order, 1), np.take_along_axis(cosines, order, 1)
