"""Writes the .h5ad of embeddings one block of rows at a time."""

import json
import math
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata.io import write_elem

from opscorrect.cells.identity import format_cell_ids
from opscorrect.datasets.features import CELL_NAME_COLUMN
from opscorrect.errors import OpscorrectError
from opscorrect.keys import EMBEDDING_KEYS, MEASUREMENTS
from opscorrect.model.scbd import DIMENSIONS
from opscorrect.outputs import Manifest
from opscorrect.outputs.writers import DeferredErrorFile, open_hdf5
from opscorrect.signals import SECONDS_PER_CHECKPOINT, defer_stop_signals
from opscorrect.stats.pca import COMPONENT_COUNT

_LEADING_COLUMNS = (
    "plate", "well", "tile", "label", "y", "x", "env", "gene", "guide", "is_control", "split", "qc_reason",
)  # fmt: skip
_ID_BLOCK_SIZE = 500_000
_BYTES_PER_ID = 100
_METADATA_BYTES = 200_000


def estimate_h5ad_bytes(obs: pd.DataFrame, other_column_count: int) -> int:
    """Estimate an upper bound of the size of a file with `other_column_count` values beside the embeddings."""
    column_count = 3 * DIMENSIONS + COMPONENT_COUNT + other_column_count  # X, X_zc and X_zs; X_raw.
    row_bytes = column_count * np.dtype(np.float32).itemsize + _BYTES_PER_ID
    return len(obs) * row_bytes + int(obs.memory_usage(deep=True).sum()) + _METADATA_BYTES


def start_h5ad(path: Path, obs: pd.DataFrame, manifest: Manifest) -> None:
    """Create the file with its labels. They are written first, so that an error in them costs no time."""
    var = pd.DataFrame(index=pd.Index([f"zc_{index}" for index in range(DIMENSIONS)], dtype=object))
    with open_hdf5(path, "w") as (file, raw_file):
        _set_encoding(file, "anndata", "0.1.0")
        _write_obs(file.create_group("obs"), obs, raw_file)
        write_elem(file, "var", var)
        write_elem(file, "uns", {"opscorrect": json.dumps(manifest)})
        for name in ("obsm", "obsp", "varm", "varp", "layers"):
            write_elem(file, name, {})


def add_matrices(path: Path, keys: Sequence[str], blocks: Iterable[list[np.ndarray]]) -> None:
    """Add matrices to `obsm`. Each of `blocks` holds the next rows of each of `keys`."""
    with open_hdf5(path, "r+") as (file, raw_file):
        row_count = 0
        for block in blocks:
            _write_rows(file, [f"obsm/{key}" for key in keys], block, row_count)
            raw_file.raise_deferred_error()
            row_count += len(block[0])


def add_embeddings(path: Path, blocks: Iterable[list[np.ndarray]], start: int) -> None:
    """Write `EMBEDDING_KEYS` and the measurements from row `start` on, and record how many rows are on disk.

    The first block fixes the structure of the file. Later ones only fill it in, so a kill cannot damage it.
    """
    # X is a copy of X_zc. As a hard link, it would let an in-place edit of X change X_zc too.
    names = ["X", *(f"obsm/{key}" for key in (*EMBEDDING_KEYS, MEASUREMENTS))]
    row_count = start
    checkpoint_time = -math.inf
    with open_hdf5(path, "r+") as (file, raw_file), defer_stop_signals() as is_stop_requested:
        try:
            for block in blocks:
                _write_rows(file, names, [block[0], *block], row_count)
                raw_file.raise_deferred_error()
                row_count += len(block[0])
                if time.monotonic() - checkpoint_time > SECONDS_PER_CHECKPOINT:
                    _write_checkpoint(path, file, raw_file, row_count)
                    checkpoint_time = time.monotonic()
                if is_stop_requested():
                    raise OpscorrectError(f"Embedding was stopped at cell {row_count:,}.")
        finally:
            if row_count:
                _write_checkpoint(path, file, raw_file, row_count)


def read_completed_row_count(path: Path) -> int | None:
    """Read the number of rows that an interrupted attempt wrote, or return None if the file must be started again."""
    checkpoint = _get_checkpoint_path(path)
    return int(checkpoint.read_text()) if path.exists() and checkpoint.exists() and checkpoint.stat().st_size else None


def _get_checkpoint_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.rows")


def _write_checkpoint(path: Path, file: h5py.File, raw_file: DeferredErrorFile, row_count: int) -> None:
    file.flush()
    raw_file.raise_deferred_error()
    os.fsync(raw_file.fileno())
    temporary_path = path.with_name(f"{path.name}.next")
    temporary_path.write_text(str(row_count))
    temporary_path.replace(_get_checkpoint_path(path))


def _set_encoding(element: h5py.HLObject, encoding: str, version: str) -> None:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})


def _write_rows(file: h5py.File, names: Sequence[str], block: list[np.ndarray], start: int) -> None:
    for name, rows in zip(names, block, strict=True):
        if start == 0:
            shape = len(file["obs/_index"]), rows.shape[1]
            _set_encoding(file.create_dataset(name, shape, np.float32), "array", "0.2.0")
        file[name][start : start + len(rows)] = rows


def _write_obs(group: h5py.Group, obs: pd.DataFrame, raw_file: DeferredErrorFile) -> None:
    """Write `obs` as anndata does, without holding all cell ids as strings."""
    names = obs.get(CELL_NAME_COLUMN)
    has_names = names is not None and names.dtype == "category" and names.notna().all() and names.is_unique
    omitted_columns = {*_LEADING_COLUMNS, CELL_NAME_COLUMN} if has_names else set(_LEADING_COLUMNS)
    columns = [*_LEADING_COLUMNS, *(name for name in obs if name not in omitted_columns)]
    _set_encoding(group, "dataframe", "0.2.0")
    group.attrs.update({"_index": "_index", "column-order": columns})
    for name in columns:
        write_elem(group, name, _to_writable_array(obs[name]))
        raw_file.raise_deferred_error()
    ids = group.create_dataset("_index", (len(obs),), h5py.string_dtype())
    _set_encoding(ids, "string-array", "0.2.0")
    for start in range(0, len(obs), _ID_BLOCK_SIZE):
        rows = slice(start, start + _ID_BLOCK_SIZE)
        ids[rows] = obs[CELL_NAME_COLUMN].iloc[rows].to_numpy(object) if has_names else format_cell_ids(obs.iloc[rows])
        raw_file.raise_deferred_error()


def _to_writable_array(column: pd.Series) -> object:
    values = column.array
    if isinstance(values, pd.Categorical):
        values = values.remove_unused_categories()
        return pd.Categorical.from_codes(values.codes, values.categories.astype(object))
    return values if isinstance(values, pd.arrays.BooleanArray) else np.asarray(values)
