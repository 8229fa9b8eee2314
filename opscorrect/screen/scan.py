"""The stores, image files and tables under `--plates`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from opscorrect.errors import InputError
from opscorrect.io.ngff import get_store_stem, is_group, list_subgroups, read_attributes
from opscorrect.io.object_stores import ACCESS_HINT
from opscorrect.io.tables import SUFFIXES
from opscorrect.outputs import find_manifest
from opscorrect.paths import PathInput, is_url

_IMAGE_SUFFIXES = (".tif", ".tiff", ".npy", ".hdf")
_METADATA_SUFFIXES = (".xml", ".companion.ome")


@dataclass
class DirectoryScan:
    """What some paths hold.

    Attributes
    ----------
    plates
        OME-Zarr plates.
    stitched, label_stores
        Zarr stores with a group `images`, and those with a group `labels`.
    files, tables, metadata_files
        Image files, tables, and XML files that may describe the images.
    """

    plates: list[str] = field(default_factory=list)
    stitched: list[str] = field(default_factory=list)
    label_stores: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    metadata_files: list[str] = field(default_factory=list)

    @classmethod
    def from_paths(cls, paths: Sequence[str], anonymous: bool = False) -> "DirectoryScan":
        """Walk the directories, files and URLs `paths`. The outputs of earlier commands are skipped."""
        scan = cls()
        for path in paths:
            if is_url(path):
                scan._add_url(path, anonymous)
            elif Path(path).is_file():
                scan.files.append(path)
            else:
                scan._walk_directory(path)
        return scan

    def _add_url(self, url: str, anonymous: bool) -> None:
        if self._add_store(url, anonymous):
            return
        names = []
        with suppress(InputError):  # The server need not list directories.
            names = list_subgroups(url, anonymous)
        are_stores = [self._add_store(f"{url}/{name}", anonymous) for name in names]
        if not any(are_stores):
            raise InputError(f"There is no readable OME-Zarr plate at {url}. {ACCESS_HINT}")

    def _add_store(self, path: str, anonymous: bool = False) -> bool:
        if "plate" in (read_attributes(path, anonymous) or {}):
            self.plates.append(path)
            return True
        if read_attributes(f"{path}/labels", anonymous) is not None:
            self.label_stores.append(path)
        if read_attributes(f"{path}/images", anonymous) is not None:
            self.stitched.append(path)
            return True
        return False

    def _walk_directory(self, root: str) -> None:
        for directory, subdirectories, names in os.walk(root, followlinks=True):
            paths = [f"{directory}/{name}" for name in sorted(names) if not name.startswith(".")]
            self.tables += [path for path in paths if path.lower().endswith(SUFFIXES)]
            self.tables += [f"{directory}/{name}" for name in subdirectories if name.endswith(".parquet")]
            self.files += [path for path in paths if _is_image_file(path)]
            self.metadata_files += [path for path in paths if path.lower().endswith(_METADATA_SUFFIXES)]
            if is_group(Path(directory)) and (self._add_store(directory) or directory != root):
                subdirectories.clear()
            subdirectories[:] = sorted(name for name in subdirectories if not _is_skipped(Path(directory, name)))


def _is_skipped(directory: Path) -> bool:
    is_output = (find_manifest(directory) or {}).get("kind") not in (None, "screen")
    return directory.name.startswith(".") or directory.name.endswith((".parquet", ".partial")) or is_output


def _is_image_file(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return name.endswith(_IMAGE_SUFFIXES) and "_thumb" not in name


def get_natural_key(text: str) -> list[object]:
    """Return a sort key under which ch2 precedes ch10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def get_distinguishing_directories(paths: Sequence[PathInput]) -> list[str]:
    """Return the first directory of each path that not all the paths share, without the suffix `.zarr`."""
    shared_count = len(Path(os.path.commonpath([Path(path).parent for path in paths])).parts)
    return [get_store_stem(Path(path).parent.parts[: shared_count + 1][-1]) for path in paths]
