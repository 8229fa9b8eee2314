"""Atomic outputs: each is written in `<path>.partial`, and moved into position when it is complete."""

import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from opscorrect.errors import InputError, OpscorrectError, format_names, wrap_read_errors
from opscorrect.outputs.dependencies import (
    Dependency,
    check_inputs_current,
    compute_fingerprint,
    expand_inputs,
    list_files,
    locate_dependencies,
    record_dependency,
    select_local_paths,
)
from opscorrect.outputs.manifests import MANIFEST, Manifest, check_format, create_manifest, find_manifest
from opscorrect.outputs.protection import (
    check_no_input_replaced,
    check_outside_input_directories,
    check_outside_sealed_directories,
)
from opscorrect.outputs.writers import write_json
from opscorrect.paths import PathInput, to_absolute_path
from opscorrect.progress import log

Result = TypeVar("Result")

_STAGING_NAME_LENGTH = 12
_LOCK = "lock"
_FULL_DISK_MESSAGES = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT))


class StagedOutput(ABC):
    """An output that appears only when complete, and never replaces one of its inputs.

    Parameters
    ----------
    path
        Path of the output.
    kind
        A key of `FORMATS`.
    key
        Fingerprint of the inputs and settings. An existing output with the same key is up to date.
    inputs
        Paths that the command reads; None, URLs and in-memory objects are ignored. If one is an opscorrect output,
        the inputs that it records are protected too.
    dependencies
        Recorded states of the inputs whose later change makes this output out of date.
    """

    def __init__(
        self,
        path: PathInput,
        kind: str,
        key: str,
        inputs: Iterable[object] = (),
        dependencies: Iterable[Dependency] = (),
    ) -> None:
        self.path = Path(path)
        self.kind = kind
        self.key = key
        by_path = {str(input_path): Dependency(path=str(input_path)) for input_path in select_local_paths(inputs)}
        by_path.update({dependency["path"]: dependency for dependency in dependencies})
        self.dependencies = list(by_path.values())
        self._was_checked = False
        self._checked_manifest: Manifest | None = None

    @classmethod
    def from_settings(
        cls, path: PathInput, kind: str, *, inputs: Iterable[object], settings: object, **arguments: Any
    ) -> Self:
        """Create an output whose key is the fingerprint of the content of `inputs`, and of `settings`.

        Raises `InputError` if an input is out of date. `arguments` are passed to the constructor.
        """
        input_paths = select_local_paths(inputs)
        check_inputs_current(input_paths)
        dependencies = [record_dependency(input_path) for input_path in input_paths]
        key = compute_fingerprint([dependency["content"] for dependency in dependencies], settings)
        return cls(path, kind, key, dependencies=dependencies, **arguments)

    def create_manifest(self, **content: object) -> Manifest:
        """Create the manifest of this output, with its location and its dependencies."""
        location = to_absolute_path(self.path)
        return create_manifest(self.kind, self.key, **content) | {
            "location": location,
            "dependencies": self.dependencies,
        }

    def check_path(self) -> None:
        """Raise `InputError` if the path cannot hold this output, even with --force."""
        self._check_path_type()
        manifest = self._find_manifest()
        if manifest is not None and manifest.get("kind") != self.kind:
            raise InputError(f"{self.path} holds an opscorrect {manifest.get('kind')}. Choose another --out.")
        check_outside_sealed_directories(self.path, is_same_kind_output=manifest is not None)
        check_no_input_replaced(self._list_replaced_paths(), self._protected_paths)
        if manifest is None and self._has_content():
            check_outside_input_directories(self.path, self._protected_paths)

    def is_up_to_date(self, force: bool) -> bool:
        """Test whether the work can be skipped. Raise `InputError` if it would replace another output unforced."""
        self.check_path()
        manifest = self._checked_manifest = self._find_manifest()
        self._was_checked = True
        if force or (manifest is None and not self.path.is_file()):
            return False
        if manifest is None or manifest["key"] != self.key:
            cause = "exists already" if manifest is None else "was made with other inputs or settings"
            raise InputError(f"{self.path} {cause}. Choose another --out, or replace it with --force.")
        check_format(manifest, self.path)
        if not all((self.path / name).exists() for name in manifest.get("files", ())):
            return False
        self.refresh_dependencies()
        log.info(f"{self.path} is already up to date.")
        return True

    @contextmanager
    def stage_output(self, entries: Sequence[str] | None = None, *, resume: bool = False) -> Iterator[Path]:
        """Yield a staging directory, and publish its content if the block succeeds.

        A `FileOutput` is written there under the name `path.name`. For a `DirectoryOutput`, `entries` names the files
        to publish, which may be in subdirectories; by default, all. With `resume`, the staging directory survives a
        failure, and is yielded again to the next attempt with the same key.
        """
        self.check_path()
        self._check_entries(entries or ())
        target = self.path.resolve()
        root = target.with_name(f"{target.name}.partial")
        directory = root / self.key[:_STAGING_NAME_LENGTH]
        with self._wrap_write_errors(), self._lock_directory(root):
            if self._was_checked and self._checked_manifest != self._find_manifest():
                raise OpscorrectError(f"Another command has just written {self.path}. Run this one again.")
            if not resume:
                shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(exist_ok=True)
            try:
                yield directory
                self._publish(directory, target, entries)
            except BaseException:
                if directory.exists() and not (resume and any(directory.iterdir())):
                    shutil.rmtree(directory)
                raise
            for staging_directory in root.glob("[0-9a-f]" * _STAGING_NAME_LENGTH):
                shutil.rmtree(staging_directory)

    def reuse_or_compute(
        self,
        *,
        compute: Callable[[], Result],
        write: Callable[[Result, Path], Mapping[str, object] | None],
        read: Callable[[Path], Result],
        force: bool,
    ) -> Result:
        """Return `read(path)` if the output is up to date; otherwise compute, write and return the result.

        `write(result, staged_path)` gets the staged directory or file. For a directory, it may return further
        entries of the manifest; a file must hold `create_manifest()` itself.
        """
        if self.is_up_to_date(force):
            with wrap_read_errors(self.path, "Write it again with --force."):
                return read(self.path)
        result = compute()
        with self.stage_output() as directory:
            content = write(result, self.get_staged_path(directory))
            if content:
                write_json(directory / MANIFEST, content)
        return result

    @cached_property
    def _protected_paths(self) -> list[Path]:
        return expand_inputs(Path(dependency["path"]) for dependency in self.dependencies)

    @contextmanager
    def _lock_directory(self, root: Path) -> Iterator[None]:
        root.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(root / _LOCK, timeout=0):
                yield
        finally:
            with suppress(OSError):
                if {entry.name for entry in root.iterdir()} <= {_LOCK}:
                    with FileLock(root / _LOCK, timeout=0):
                        shutil.rmtree(root)

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        """Convert write errors to one message. Libraries report a full disk with exception types of their own."""
        hint = "Free some space or choose another --out, then run the command again."
        try:
            yield
        except Timeout:
            raise OpscorrectError(f"Another command is writing {self.path}. Wait, or choose another --out.") from None
        except OpscorrectError:
            raise
        except Exception as error:
            cause = next((message for message in _FULL_DISK_MESSAGES if message in str(error)), None)
            if cause:
                raise OpscorrectError(f"Cannot write {self.path}: {cause}. {hint}") from error
            if isinstance(error, OSError):
                path = error.filename or self.path
                raise OpscorrectError(f"Cannot write {path}: {error.strerror or error}. {hint}") from error
            raise

    def refresh_dependencies(self) -> None:  # noqa: B027
        """Record the current state of inputs that were saved again without a change to this output's key."""

    @abstractmethod
    def get_staged_path(self, directory: Path) -> Path:
        """Return the path to write in the staging directory `directory`."""

    @abstractmethod
    def _find_manifest(self) -> Manifest | None: ...

    @abstractmethod
    def _has_content(self) -> bool: ...

    @abstractmethod
    def _list_replaced_paths(self) -> list[Path]: ...

    @abstractmethod
    def _check_path_type(self) -> None: ...

    @abstractmethod
    def _check_entries(self, entries: Sequence[str]) -> None: ...

    @abstractmethod
    def _publish(self, directory: Path, target: Path, entries: Sequence[str] | None) -> None: ...


class FileOutput(StagedOutput):
    """A file that holds its own manifest. `read_manifest(path)` returns that, or None for a foreign file."""

    def __init__(
        self,
        path: PathInput,
        kind: str,
        key: str,
        inputs: Iterable[object] = (),
        dependencies: Iterable[Dependency] = (),
        *,
        read_manifest: Callable[[Path], Manifest | None],
    ) -> None:
        super().__init__(path, kind, key, inputs, dependencies)
        self._read_manifest = read_manifest

    def get_staged_path(self, directory: Path) -> Path:
        return directory / self.path.name

    def _find_manifest(self) -> Manifest | None:
        return self._read_manifest(self.path) if self.path.exists() else None

    def _has_content(self) -> bool:
        return self.path.exists()

    def _list_replaced_paths(self) -> list[Path]:
        return [self.path]

    def _check_path_type(self) -> None:
        if self.path.is_dir():
            raise InputError(f"{self.path} is a directory. Choose another --out.")

    def _check_entries(self, entries: Sequence[str]) -> None:
        assert not entries

    def _publish(self, directory: Path, target: Path, entries: Sequence[str] | None) -> None:
        self.get_staged_path(directory).replace(target)


class DirectoryOutput(StagedOutput):
    """A directory with a manifest. Replacing it removes only the files that the manifest lists."""

    def get_staged_path(self, directory: Path) -> Path:
        return directory

    def refresh_dependencies(self) -> None:
        manifest = self._find_manifest() or {}
        current = {dependency["path"]: dependency for dependency in self.dependencies}
        recorded = manifest.get("dependencies", [])
        refreshed = [
            current[located["path"]] | {"path": dependency["path"]} if located["path"] in current else dependency
            for dependency, located in zip(recorded, locate_dependencies(manifest, self.path), strict=True)
        ]
        if [entry.get("content") for entry in refreshed] != [entry.get("content") for entry in recorded]:
            with self._wrap_write_errors():
                temporary_path = self.path / f".{MANIFEST}.{os.getpid()}"
                write_json(temporary_path, manifest | {"dependencies": refreshed})
                temporary_path.replace(self.path / MANIFEST)

    def _find_manifest(self) -> Manifest | None:
        return find_manifest(self.path)

    def _has_content(self) -> bool:
        return self.path.exists() and any(self.path.iterdir())

    def _list_replaced_paths(self) -> list[Path]:
        listed_names = (self._find_manifest() or {}).get("files", [])
        paths = (self.path / name for name in listed_names if not {"..", "/"} & set(Path(name).parts))
        return [path for path in paths if path != self.path and os.path.lexists(path)]

    def _check_path_type(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose another --out.")

    def _check_entries(self, entries: Sequence[str]) -> None:
        replaced_paths = self._list_replaced_paths()
        paths = [self.path / name for name in entries]
        foreign_names = [path.name for path in paths if os.path.lexists(path) and path not in replaced_paths]
        if foreign_names:
            raise InputError(
                f"{self.path} holds {format_names(foreign_names)}, which opscorrect did not write. "
                "Choose another --out."
            )

    def _publish(self, directory: Path, target: Path, entries: Sequence[str] | None) -> None:
        if entries is None:
            staged_paths = (path for path in list_files(directory) if path != directory / MANIFEST)
            entries = [path.relative_to(directory).as_posix() for path in staged_paths]
        self._check_entries(entries)
        write_json(directory / MANIFEST, self.create_manifest() | (find_manifest(directory) or {}) | {"files": entries})
        if not target.exists():
            directory.rename(target)
            published_names = {Path(name).parts[0] for name in (MANIFEST, *entries)}
            for path in [entry for entry in target.iterdir() if entry.name not in published_names]:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            return
        # Old files are removed first and new files arrive last, so a manifest whose files all exist describes them.
        for index, path in enumerate(self._list_replaced_paths()):
            path.rename(directory / f"{index}.replaced")
        for name in (MANIFEST, *entries):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).replace(target / name)
