"""The interface that image crops and feature tables share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from opscorrect.cells import exclusions
from opscorrect.cells.identity import combine_hashes, hash_cell_ids
from opscorrect.cells.query import evaluate_query
from opscorrect.io.tables import concat_tables
from opscorrect.outputs import Manifest, compute_fingerprint
from opscorrect.outputs.dependencies import Dependency
from opscorrect.progress import log
from opscorrect.screen.source import Source


@dataclass(frozen=True)
class StoredRows:
    """An array-like view of the rows `slots` of the on-disk array `store`. Rows are read only when indexed."""

    store: np.ndarray
    slots: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.slots), *self.store.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype

    @property
    def ndim(self) -> int:
        return self.store.ndim

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, index: Any) -> np.ndarray:
        row_index, *other_indices = index if isinstance(index, tuple) else (index,)
        if row_index is Ellipsis:
            return np.asarray(self)[index]
        slots = self.slots[row_index]
        return np.array(self.store[slots])[(*[slice(None)] * slots.ndim, *other_indices)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.store[self.slots], dtype)


@dataclass(frozen=True, repr=False)
class Dataset(ABC):
    """The model inputs of a screen, with one row for each cell.

    Attributes
    ----------
    path
        The crop cache, or the first feature table.
    cells
        One row for each cell, with the roles as columns.
    values
        The model inputs, in the order of `cells`.
    left_out
        The other rows of the cell table, each with a `reason`.
    channels
        Names of the second axis of `values`: image channels or feature columns.
    aliases
        The user's column name for each role.
    source
        The options that the dataset was read with.
    key
        Fingerprint of the content.
    checksums
        A checksum of each row of `values`.
    """

    has_images: ClassVar[bool]

    path: Path
    cells: pd.DataFrame
    values: StoredRows
    left_out: pd.DataFrame
    channels: list[str]
    aliases: dict[str, str]
    source: Source
    key: str
    checksums: np.ndarray

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.sample_shape))
        return f"<{type(self).__name__}: {len(self.cells):,} cells of {shape} values, from {self.path}>"

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one cell's input: (channel, y, x) or (feature,)."""
        return self.values.shape[1:]

    @abstractmethod
    def describe_input(self) -> dict[str, str]:
        """Describe how the input was interpreted, by topic."""

    @abstractmethod
    def get_manifest_entries(self) -> Manifest:
        """Return the entries `channels`, `crop` and `size` of a run's manifest."""

    @abstractmethod
    def record_dependencies(self) -> list[Dependency]:
        """Record the state of the user's files that the dataset was read from."""

    def compute_signatures(self) -> np.ndarray:
        """Compute a hash of each cell's id and values."""
        return combine_hashes(hash_cell_ids(self.cells), self.checksums.view(np.uint64))

    def where(self, query: str | None) -> Self:
        """Select the cells that match a pandas query. The others move to `left_out`."""
        if not query:
            return self
        is_selected = evaluate_query(self.cells, query, self.aliases)
        reasons = exclusions.ExclusionReasons(exclusions.LEFT_OUT, len(is_selected))
        reasons.mark_rows("query", ~is_selected)
        return replace(
            self,
            cells=self.cells[is_selected].reset_index(drop=True),
            values=StoredRows(self.values.store, self.values.slots[is_selected]),
            left_out=concat_tables([self.left_out, reasons.list_excluded_rows(self.cells)]),
            key=compute_fingerprint(self.key, query),
            checksums=self.checksums[is_selected],
        )

    def log_row_counts(self) -> None:
        """Log the number of cells, and the numbers of excluded rows by reason."""
        log.info(
            f"{len(self.cells):,} cells in {self.path}. "
            f"Kept out of training and profiles: {exclusions.count_reasons(self.cells['qc_reason'])}."
        )
        if len(self.left_out):
            log.warning(
                f"{len(self.left_out):,} rows are left out: {exclusions.count_reasons(self.left_out['reason'])}. "
                "opscorrect inspect lists them in left_out.csv."
            )
