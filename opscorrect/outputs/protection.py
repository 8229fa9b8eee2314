"""Checks that an output path overwrites no input, and lies in no run, crop cache or store."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opscorrect.errors import InputError
from opscorrect.outputs.manifests import find_manifest

_SEALED_KINDS = {"run": "run", "crops": "crop cache"}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def _is_same(first: Path, second: Path) -> bool:
    """Compare by inode, which covers links and case-insensitive file systems."""
    return first.exists() and second.exists() and first.samefile(second)


def _is_within(path: Path, ancestor: Path) -> bool:
    resolved_path = path.resolve()
    return any(_is_same(candidate, ancestor) for candidate in (resolved_path, *resolved_path.parents))


def _describe_sealed_directory(directory: Path) -> str | None:
    if any((directory / name).is_file() for name in _ZARR_METADATA):
        return "Zarr store"
    if directory.suffix == ".parquet" and directory.is_dir():
        return "Parquet dataset"
    return _SEALED_KINDS.get((find_manifest(directory) or {}).get("kind", ""))


def _iter_links(directory: Path) -> Iterator[Path]:
    for root, directory_names, file_names in os.walk(directory, followlinks=True):
        if _describe_sealed_directory(Path(root)):
            directory_names.clear()
            continue
        paths = (Path(root, name) for name in (*directory_names, *file_names))
        yield from (path for path in paths if path.is_symlink())


def check_outside_sealed_directories(path: Path, *, is_same_kind_output: bool) -> None:
    """Raise `InputError` if `path` is, or lies in, a run, a crop cache, a Zarr store or a Parquet dataset.

    With `is_same_kind_output`, `path` itself is an earlier output of the same command, and may be replaced.
    """
    resolved_path = path.resolve()
    for directory in resolved_path.parents if is_same_kind_output else (resolved_path, *resolved_path.parents):
        description = _describe_sealed_directory(directory)
        if description:
            raise InputError(f"Cannot write {path} inside the {description} {directory}. Choose another --out.")


def check_no_input_replaced(replaced_paths: Iterable[Path], inputs: Sequence[Path]) -> None:
    """Raise `InputError` if one of `replaced_paths` is one of `inputs`, or contains one."""
    for replaced_path in replaced_paths:
        for input_path in inputs:
            if _is_within(input_path, replaced_path):
                raise InputError(
                    f"Writing {replaced_path} would overwrite the input {input_path}. Choose another --out."
                )


def check_outside_input_directories(path: Path, inputs: Sequence[Path]) -> None:
    """Raise `InputError` if the existing `path` lies in a directory of `inputs`, or a link there points to it."""
    for directory in filter(Path.is_dir, inputs):
        if _is_within(path, directory) or any(_is_within(path, link) for link in _iter_links(directory)):
            raise InputError(f"{path} is part of the input directory {directory}. Choose another --out.")
