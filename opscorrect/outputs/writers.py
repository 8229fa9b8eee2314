"""File writers that report a full disk as an `OSError`."""

import errno
import io
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def write_json(path: Path, content: object) -> None:
    """Write `content` as indented JSON."""
    path.write_text(json.dumps(content, indent=2, default=str, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(path: Path, table: "pd.DataFrame", separator: str = ",") -> None:
    """Write `table` without its index. Text that a spreadsheet would run as a formula gains a leading apostrophe."""
    text_columns = {
        name: table[name].map(_escape_formula, na_action="ignore")
        for name in table.select_dtypes(exclude=["number", "bool"])
    }
    table.assign(**text_columns).rename(columns=_escape_formula).to_csv(path, sep=separator, index=False)


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def require_space(path: Path, byte_count: int) -> None:
    """Raise `OSError` before the work starts if the disk of `path` has fewer than `byte_count` free bytes."""
    free_bytes = shutil.disk_usage(path.parent).free
    if byte_count > free_bytes:
        message = f"it needs {byte_count / 1e6:,.1f} MB more, and the disk has {free_bytes / 1e6:,.1f} MB"
        raise OSError(errno.ENOSPC, message, path)


class DeferredErrorFile(io.FileIO):
    """A file that stores its first write error instead of raising it, and keeps later writes in memory.

    HDF5 crashes the interpreter after a failed write, and when it cannot read back what it wrote.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        if remaining:
            self._unwritten.append((self.tell(), bytes(remaining)))
        return byte_count

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start = self.tell()
        byte_count = super().readinto(view) or 0
        view[byte_count:] = bytes(len(view) - byte_count)
        for offset, data in self._unwritten:
            low = max(start, offset)
            high = min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def raise_deferred_error(self) -> None:
        """Raise the stored error, if a write has failed."""
        if self.error:
            raise OSError(self.error.errno, self.error.strerror)


@contextmanager
def open_hdf5(path: Path, mode: str) -> Iterator[tuple[h5py.File, DeferredErrorFile]]:
    """Open an HDF5 file with `mode` "w" or "r+". A failed write raises `OSError` when the block ends."""
    with DeferredErrorFile(path, "w+" if mode == "w" else "r+") as raw_file:
        try:
            with h5py.File(raw_file, mode) as file:
                yield file, raw_file
        finally:
            raw_file.raise_deferred_error()


def write_h5ad(path: Path, adata: "AnnData") -> None:
    """Write `adata` as `AnnData.write_h5ad` does, but raise `OSError` if the disk is full."""
    from anndata.io import write_elem  # anndata takes a second to import, which ingest does not need.

    adata.strings_to_categoricals()
    adata.obs = _convert_string_dtypes(adata.obs)
    adata.var = _convert_string_dtypes(adata.var)
    with open_hdf5(path, "w") as (file, _):
        write_elem(file, "/", adata)
        if adata.raw is None:
            file.pop("raw", None)  # anndata before 0.11 cannot read the null encoding.


def _convert_string_dtypes(table: "pd.DataFrame") -> "pd.DataFrame":
    """Convert pandas' string dtypes to object, which every version of anndata can write and read."""
    table = table.set_axis(table.index.astype(object))
    for name, column in table.items():
        if column.dtype == "category" and column.cat.categories.dtype.kind == "O":
            table[name] = column.cat.rename_categories(column.cat.categories.astype(object))
        elif column.dtype.kind == "O" and column.dtype != "category":
            table[name] = column.astype(object)
    return table
