"""The files that an output was made from: their fingerprints, their paths after a move, and changes to them.

A manifest records its own absolute path as `location`, and its inputs as `dependencies`.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from opscorrect.errors import InputError, format_names
from opscorrect.outputs.manifests import MANIFEST, Manifest, find_h5ad_manifest, find_manifest
from opscorrect.paths import PathInput, is_url, to_absolute_path, to_strings

MAX_DIGEST_BYTES = 256 * 2**20
"""A larger file is identified by its size and modification time, and not by its content."""

MAX_MEMBER_COUNT = 10_000
"""More image files than this are recorded as one pattern for each directory and suffix."""

_PATH_SETTINGS = ("plates", "cells", "features", "library", "plate_map", "annotations", "keep")
"""The entries of a manifest's `source` and `design` that hold paths."""
_COMMANDS = {"crops": "ingest", "embeddings": "embed", "profiles": "profiles", "clusters": "cluster"}
"""The command that writes each kind of output that must follow its inputs. A run stays valid for new screens."""


class Dependency(TypedDict):
    """The state of an input when it was read. One with only a `path` is protected, but not checked for changes."""

    path: str
    content: NotRequired[str]
    stamp: NotRequired[str]
    """A fingerprint of the file system's metadata. While it is unchanged, `content` need not be computed again."""
    members: NotRequired[list[str]]
    """Glob patterns of the image files or arrays that were read, relative to `path`."""


def compute_fingerprint(*parts: object) -> str:
    """Compute a digest of JSON-serializable values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def get_file_stamp(path: Path) -> tuple[str, int, int]:
    """Return the name, size and modification time of a file."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def compute_file_digest(path: Path) -> str:
    """Compute a digest of the content of a file, or of all files in a directory such as a Parquet dataset."""
    if path.is_dir():
        return compute_fingerprint([(file.relative_to(path), compute_file_digest(file)) for file in list_files(path)])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def list_files(path: Path) -> list[Path]:
    """List the files at or under `path` in sorted order, following links. Hidden files are omitted."""
    if not path.is_dir():
        return [path] if path.exists() else []
    files = (Path(root, name) for root, _, names in os.walk(path, followlinks=True) for name in names)
    return sorted(file for file in files if not file.name.startswith(".") and file.exists())


def select_local_paths(inputs: Iterable[object]) -> list[Path]:
    """Return the absolute paths among `inputs`, omitting None, URLs and in-memory objects."""
    texts = (os.fspath(item) for item in inputs if isinstance(item, str | os.PathLike))
    return list(dict.fromkeys(Path(to_absolute_path(Path(text).expanduser())) for text in texts if not is_url(text)))


def _list_content_files(path: Path) -> list[Path]:
    """List the files of an input. Of an opscorrect directory, those that a user added are omitted."""
    manifest = find_manifest(path)
    entries = [path] if manifest is None else [path / name for name in (MANIFEST, *manifest.get("files", ()))]
    return [file for entry in entries for file in list_files(entry)]


def _compute_stamp(files: Sequence[Path]) -> str:
    statuses = (file.stat() for file in files)
    return compute_fingerprint([(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses])


def _compute_content(files: Sequence[Path]) -> str:
    return compute_fingerprint(
        [
            compute_file_digest(file) if file.stat().st_size <= MAX_DIGEST_BYTES else get_file_stamp(file)[1:]
            for file in files
        ]
    )


def _list_member_stamps(directory: Path, members: Sequence[str]) -> list[tuple[str, int, int]]:
    patterns = (os.path.normpath(Path(glob.escape(str(directory)), member)) for member in members)
    paths = (Path(match) for pattern in patterns for match in sorted(glob.glob(pattern)))  # noqa: PTH207
    return [get_file_stamp(file) for path in paths for file in list_files(path)]


def record_dependency(path: PathInput) -> Dependency:
    """Record the state of a file, or of a directory with all of its files."""
    files = _list_content_files(Path(path))
    return Dependency(path=to_absolute_path(path), content=_compute_content(files), stamp=_compute_stamp(files))


def record_image_dependency(directory: Path, paths: Iterable[Path]) -> Dependency:
    """Record the sizes and modification times of the image files or arrays `paths`, which lie under `directory`."""
    patterns = {Path(glob.escape(str(path.relative_to(directory)))) for path in paths}
    if len(patterns) > MAX_MEMBER_COUNT:
        patterns = {path.with_name(f"*{path.suffix}") if path.suffix else path for path in patterns}
    members = sorted(map(str, patterns))
    content = compute_fingerprint(_list_member_stamps(directory, members))
    return Dependency(path=str(directory), content=content, members=members)


def has_changed(dependency: Dependency) -> bool:
    """Test whether an input differs from its record. A deleted input has not changed."""
    path = Path(dependency["path"])
    if "content" not in dependency or not path.exists():
        return False
    if "members" in dependency:
        stamps = _list_member_stamps(path, dependency["members"])
        return bool(stamps) and compute_fingerprint(stamps) != dependency["content"]
    files = _list_content_files(path)
    return _compute_stamp(files) != dependency["stamp"] and _compute_content(files) != dependency["content"]


def locate_input(recorded_path: str, manifest: Manifest, output_path: Path) -> str:
    """Return the current path of an input that `manifest` records, given that the output is now at `output_path`.

    If the output has moved, an input at the same relative position has moved with it. An output with another name
    was moved on its own, so its inputs are first sought where they were.
    """
    if is_url(recorded_path) or "location" not in manifest:
        return recorded_path
    if output_path.name != Path(manifest["location"]).name and Path(recorded_path).exists():
        return recorded_path
    relative_path = os.path.relpath(recorded_path, manifest["location"])
    for base in (Path(to_absolute_path(output_path)), output_path.resolve()):
        moved_path = to_absolute_path(base / relative_path)
        if Path(moved_path).exists():
            return moved_path
    return recorded_path


def locate_settings(manifest: Manifest, section: str, output_path: Path) -> dict[str, Any]:
    """Return the `section` "source" or "design" of `manifest`, with the current paths of its inputs."""
    settings = dict(manifest[section])
    for name in _PATH_SETTINGS:
        if isinstance(settings.get(name), str):
            settings[name] = locate_input(settings[name], manifest, output_path)
        elif settings.get(name):
            settings[name] = [locate_input(path, manifest, output_path) for path in settings[name]]
    return settings


def locate_dependencies(manifest: Manifest, output_path: Path) -> list[Dependency]:
    """Return the dependencies of `manifest` with their current paths."""
    return [
        dependency | {"path": locate_input(dependency["path"], manifest, output_path)}
        for dependency in manifest.get("dependencies", ())
    ]


def _find_input_manifest(path: Path) -> Manifest | None:
    return find_h5ad_manifest(path) if path.is_file() else find_manifest(path)


def _iter_recorded_paths(manifest: Manifest, output_path: Path) -> Iterator[str]:
    """Yield the input paths in `manifest`. Releases before 0.3 recorded them only among the settings."""
    yield from (dependency["path"] for dependency in manifest.get("dependencies", ()))
    yield from manifest.get("tables", ())
    settings = manifest.get("source", {}) | manifest.get("design", {})
    for name in _PATH_SETTINGS:
        yield from to_strings(settings.get(name))
    base = output_path.parent if output_path.is_file() else output_path
    yield from (to_absolute_path(base / path) for path in (manifest.get("crops") or {}).get("paths", ()))


def expand_inputs(inputs: Iterable[Path]) -> list[Path]:
    """List `inputs` and, recursively, the existing inputs of those that are opscorrect outputs."""
    expanded: dict[Path, None] = {}
    pending = list(inputs)
    while pending:
        path = pending.pop()
        if path in expanded or not path.exists():
            continue
        expanded[path] = None
        manifest = _find_input_manifest(path) or {}
        for recorded_path in _iter_recorded_paths(manifest, path):
            pending += select_local_paths([recorded_path, locate_input(recorded_path, manifest, path)])
    return list(expanded)


def find_changed_inputs(manifest: Manifest, output_path: Path) -> list[Path]:
    """List the recorded inputs of the output at `output_path` that have changed since it was written."""
    dependencies = locate_dependencies(manifest, output_path)
    return [Path(dependency["path"]) for dependency in dependencies if has_changed(dependency)]


def check_inputs_current(inputs: Iterable[object]) -> None:
    """Raise `InputError` if one of `inputs` is an opscorrect output whose own inputs, at any depth, have changed."""
    visited: set[Path] = set()

    def check_output(path: Path) -> None:
        manifest = None if path in visited else _find_input_manifest(path)
        visited.add(path)
        if manifest is None or manifest.get("kind") not in _COMMANDS:
            return
        for dependency in locate_dependencies(manifest, path):
            if "stamp" in dependency:
                check_output(Path(dependency["path"]))
        changed_paths = find_changed_inputs(manifest, path)
        if changed_paths:
            raise InputError(
                f"{path} is out of date: {format_names(changed_paths, 3)} changed after it was written. Restore that "
                f"input, or repeat the commands that read it, up to opscorrect {_COMMANDS[manifest['kind']]}, "
                "with --force."
            )

    for path in select_local_paths(inputs):
        check_output(path)
