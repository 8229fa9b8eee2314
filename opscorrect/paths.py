"""Parsing of paths and of repeatable arguments."""

import glob
from collections.abc import Iterable
from os import PathLike, fspath
from os.path import abspath
from pathlib import Path

from opscorrect.errors import InputError

PathInput = str | PathLike[str]


def to_strings(value: PathInput | int | Iterable[PathInput | int] | None) -> tuple[str, ...]:
    """Convert a repeatable argument, which may be None, one value or several, to a tuple of strings."""
    if value is None:
        return ()
    items = [value] if isinstance(value, str | PathLike | int) else value
    return tuple(str(item) if isinstance(item, int) else fspath(item) for item in items)


def is_url(path: str) -> bool:
    """Test whether `path` has a URL scheme."""
    return "://" in path


def resolve_paths(option: str, value: PathInput | Iterable[PathInput] | None) -> tuple[str, ...]:
    """Expand the globs in the value of `option` to absolute paths. URLs are kept."""
    paths: list[str] = []
    for text in to_strings(value):
        if is_url(text):
            paths.append(text.rstrip("/"))
            continue
        path = Path(text).expanduser()
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"{option} {text} does not exist. Check the path.")
        paths += map(to_absolute_path, matches)
    return tuple(dict.fromkeys(paths))


def to_absolute_path(path: PathInput) -> str:
    """Make `path` absolute without resolving links: a screen is often a directory of links beside its table."""
    return abspath(path)  # noqa: PTH100
