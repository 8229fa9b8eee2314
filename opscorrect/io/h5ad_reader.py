"""Read the labels and embeddings of an AnnData, from memory or in blocks from its file."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSRDataset
from anndata.io import read_elem, sparse_dataset
from scipy import sparse

from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.io.h5ad_frames import read_h5ad_frame, read_h5ad_index
from opscorrect.outputs import Manifest, check_format, get_file_stamp
from opscorrect.paths import PathInput

_VALUES_PER_BLOCK = 2_000_000
"""Blocks of this size reuse the allocator's memory, even in float64. Larger ones fault in new pages each time."""
_MAX_SKIPPED_VALUE_COUNT = 32_768
"""Reading this many values costs about as much as another call of HDF5."""
_IDS_PER_READ = 500_000
_READ_HINT = "It must be an .h5ad file."


@dataclass(frozen=True)
class Embeddings:
    """The labels and matrices of a set of cells.

    Attributes
    ----------
    obs
        One row for each cell. If it was read from a file, its index is not the cell ids: see `read_cell_ids`.
    manifest
        The content of `uns["opscorrect"]`; empty for another tool's file.
    matrices
        `X` and the entries of `obsm`. Each supports `shape` and slices of rows.
    path
        The file, or None for an AnnData in memory.
    """

    obs: pd.DataFrame
    manifest: Manifest
    matrices: dict[str, Any]
    path: Path | None = None

    @classmethod
    def from_anndata(cls, adata: AnnData) -> "Embeddings":
        matrices = dict(adata.obsm)
        if adata.X is not None:
            matrices["X"] = adata.X
        return cls(adata.obs, json.loads(adata.uns.get("opscorrect", "{}")), matrices)

    def resolve_key(self, rep: str | None) -> str:
        """Return `rep` if it names a matrix. The default is `X_zc` if that exists, and otherwise `X`."""
        key = rep or ("X_zc" if "X_zc" in self.matrices else "X")
        if key not in self.matrices:
            raise InputError(f"There is no embedding called {key}. --rep takes {', '.join(self.matrices)}.")
        return key

    def iter_cell_ids(self) -> Iterator[np.ndarray]:
        """Yield `obs_names` in consecutive blocks, as object arrays."""
        if self.path is None:
            yield self.obs.index.to_numpy(object)
            return
        with wrap_read_errors(self.path, _READ_HINT), h5py.File(self.path) as file:
            element = file["obs"][file["obs"].attrs["_index"]] if isinstance(file["obs"], h5py.Group) else None
            is_text = isinstance(element, h5py.Dataset) and h5py.check_string_dtype(element.dtype)
            cell_ids = element.asstr() if element is not None and is_text else read_h5ad_index(file)
            for start in range(0, len(cell_ids), _IDS_PER_READ):
                yield np.asarray(cell_ids[start : start + _IDS_PER_READ], object)

    def read_cell_ids(self, rows: np.ndarray) -> np.ndarray:
        """Read the `obs_names` of the sorted `rows` as an object array, without holding those of all cells."""
        parts = [np.empty(0, object)]
        start = 0
        for cell_ids in self.iter_cell_ids():
            first, last = np.searchsorted(rows, [start, start + len(cell_ids)])
            parts.append(cell_ids[rows[first:last] - start])
            start += len(cell_ids)
        return np.concatenate(parts)


@dataclass(frozen=True)
class RowSelection:
    """The distinct `rows` of `matrix`, in that order. Slicing it is efficient only if `rows` is sorted."""

    matrix: Any
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    def __getitem__(self, selection: slice | np.ndarray) -> Any:
        rows, inverse = np.unique(self.rows[selection], return_inverse=True)
        return take_rows(self.matrix, rows)[inverse]


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix whose file is opened for each read, so that a long-lived result neither locks it nor loses it."""

    path: Path
    stamp: object
    key: str
    shape: tuple[int, int]
    dtype: np.dtype

    def __getitem__(self, selection: slice | np.ndarray) -> Any:
        if not self.path.is_file() or get_file_stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} was changed or removed after it was evaluated. Evaluate it again.")
        with h5py.File(self.path) as file:
            matrix = open_matrix(file["X" if self.key == "X" else f"obsm/{self.key}"])
            return matrix[selection] if isinstance(selection, slice) else take_rows(matrix, selection)


def load_embeddings(source: PathInput | AnnData) -> Embeddings:
    """Read the labels of `source` as `open_embeddings` does. The matrices stay readable without an open file."""
    with open_embeddings(source) as embeddings:
        matrices = dict(embeddings.matrices)
        for key, matrix in embeddings.matrices.items():
            if embeddings.path and isinstance(matrix, h5py.Dataset | CSRDataset):
                path = embeddings.path.absolute()
                matrices[key] = StoredMatrix(path, get_file_stamp(path), key, matrix.shape, matrix.dtype)
        return replace(embeddings, matrices=matrices)


@contextmanager
def open_embeddings(embeddings: PathInput | AnnData) -> Iterator[Embeddings]:
    """Open an `.h5ad` file, whose matrices stay on disk until the block ends, or wrap an AnnData."""
    if isinstance(embeddings, AnnData):
        yield Embeddings.from_anndata(embeddings)
        return
    path = Path(embeddings)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Run opscorrect embed first, or name an .h5ad file.")
    with wrap_read_errors(path, _READ_HINT):
        file = h5py.File(path)
    with file:
        with wrap_read_errors(path, _READ_HINT):
            manifest = {}
            if "uns/opscorrect" in file:
                manifest = check_format(json.loads(read_elem(file["uns/opscorrect"])), path)
            obs = read_h5ad_frame(file)
            matrices = _open_obsm(file)
            if "X" in file:
                matrices["X"] = open_matrix(file["X"])
        yield Embeddings(obs, manifest, matrices, path)


def _open_obsm(file: h5py.File) -> dict[str, Any]:
    obsm = file.get("obsm", {})
    if isinstance(obsm, h5py.Dataset):  # anndata 0.6 stored one record for each cell.
        return {key: obsm[key] for key in obsm.dtype.names}
    return {key: open_matrix(element) for key, element in obsm.items()}


def open_matrix(element: h5py.Dataset | h5py.Group) -> Any:
    """Open a matrix of an `.h5ad` file. It stays on disk if its rows can be read in blocks."""
    if isinstance(element, h5py.Dataset):
        return element
    if "h5sparse_format" in element.attrs:  # The encoding of anndata 0.6.
        matrix = sparse_dataset(element)
        return matrix if matrix.format == "csr" else matrix.to_memory().tocsr()
    return sparse_dataset(element) if element.attrs["encoding-type"] == "csr_matrix" else read_elem(element)


def iter_blocks(matrix: Any, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield consecutive blocks of the sorted `rows` of `matrix`, by default all, as dense arrays.

    Raises
    ------
    InputError
        If a value is missing or infinite.
    """
    matrix = matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix
    block_size = max(1, _VALUES_PER_BLOCK // matrix.shape[1])
    for start in range(0, matrix.shape[0] if rows is None else len(rows), block_size):
        stop = start + block_size
        block = matrix[start:stop] if rows is None else take_rows(matrix, rows[start:stop])
        block = block.toarray() if sparse.issparse(block) else np.asarray(block)
        if not np.isfinite(block).all():
            index = start + int(np.argmin(np.isfinite(block).all(1)))
            row = index if rows is None else rows[index]
            raise InputError(f"The embedding has a missing or infinite value in row {row}. Remove or fill such rows.")
        yield block


def iter_indexed_blocks(matrix: Any) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
    """Yield every row of `matrix` once, in storage order: the row indices of each block, and its values."""
    order = np.argsort(matrix.rows) if isinstance(matrix, RowSelection) else None
    start = 0
    for block in iter_blocks(matrix) if order is None else iter_blocks(matrix.matrix, matrix.rows[order]):
        indices = slice(start, start + len(block))
        yield (indices if order is None else order[indices]), block
        start += len(block)


def take_rows(matrix: Any, rows: np.ndarray) -> Any:
    """Read the sorted `rows` of `matrix`. From HDF5 whole ranges are read, which is faster than selecting rows."""
    if isinstance(matrix, pd.DataFrame):
        return matrix.iloc[rows].to_numpy()
    if not isinstance(matrix, h5py.Dataset):
        return matrix[rows]
    if not len(rows):
        return matrix[:0]
    width = math.prod(matrix.shape[1:])
    is_boundary = np.diff(rows // max(1, _VALUES_PER_BLOCK // width)) > 0
    if matrix.chunks is None:  # A chunk would be decoded again for each range in it.
        is_boundary |= np.diff(rows) > 1 + _MAX_SKIPPED_VALUE_COUNT // width
    values = np.empty((len(rows), *matrix.shape[1:]), matrix.dtype)
    for start, stop in pairwise([0, *(np.flatnonzero(is_boundary) + 1), len(rows)]):
        part = rows[start:stop]
        matrix[part[0] : part[-1] + 1].take(part - part[0], 0, values[start:stop], "clip")
    return values
