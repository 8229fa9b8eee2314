"""Read `obs` and `var` of an `.h5ad` file, in the encoding of any version of anndata."""

import warnings
from collections.abc import Iterable

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata.io import read_elem

_CURRENT_VERSION = "0.2.0"
_UNNAMED_INDEXES = (None, "_index", "index")


def _is_current(file: h5py.File, key: str) -> bool:
    return file[key].attrs.get("encoding-version") == _CURRENT_VERSION


def _read_legacy_frame(file: h5py.File, key: str) -> pd.DataFrame:
    """Read a frame of anndata 0.7 or older, whose categories are stored apart from their codes."""
    with warnings.catch_warnings(action="ignore"):
        adata = anndata.read_h5ad(file.filename, backed="r")
    adata.file.close()
    return getattr(adata, key)


def list_h5ad_columns(file: h5py.File, key: str = "obs") -> list[str]:
    """List the columns of the frame `key`. An index with a name counts as one, since it may hold the genes."""
    if _is_current(file, key):
        names = list(file[key].attrs["column-order"])
        index_name = file[key].attrs["_index"]
    else:
        frame = _read_legacy_frame(file, key)
        names = list(frame)
        index_name = frame.index.name
    return names if index_name in (*_UNNAMED_INDEXES, *names) else [index_name, *names]


def count_h5ad_rows(file: h5py.File, key: str = "obs") -> int:
    """Return the number of rows of the frame `key`, from the file's metadata."""
    element = file[key]
    if isinstance(element, h5py.Group):
        element = element[element.attrs["_index"]]
    if isinstance(element, h5py.Group):  # A nullable or a categorical array.
        element = element["values" if "values" in element else "codes"]
    return len(element)


def read_h5ad_frame(file: h5py.File, key: str = "obs", columns: Iterable[str] | None = None) -> pd.DataFrame:
    """Read a frame without its unnamed index, whose strings would fill the memory.

    Parameters
    ----------
    file
        An open `.h5ad` file.
    key
        "obs" or "var".
    columns
        The columns to read; by default those of `list_h5ad_columns`.

    Returns
    -------
    The columns, indexed by row number.
    """
    names = list_h5ad_columns(file, key) if columns is None else list(columns)
    if _is_current(file, key):
        arrays = {name: read_elem(file[key][name]) for name in names}
        return pd.DataFrame(arrays, index=pd.RangeIndex(count_h5ad_rows(file, key)), copy=False)
    frame = _read_legacy_frame(file, key)
    return frame.reset_index(drop=frame.index.name in frame.columns)[names]


def read_h5ad_index(file: h5py.File, key: str = "obs") -> np.ndarray:
    """Read `obs_names`, or `var_names` if `key` is "var", as an object array of strings."""
    if _is_current(file, key):
        names = read_elem(file[key][file[key].attrs["_index"]])
    else:
        names = _read_legacy_frame(file, key).index
    return np.asarray(names, str).astype(object)
