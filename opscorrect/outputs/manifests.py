"""The manifest: the JSON description that is stored with every output."""

import json
from pathlib import Path
from typing import Any

import h5py

from opscorrect import __version__
from opscorrect.errors import InputError, wrap_read_errors

MANIFEST = "opscorrect.json"
FORMATS = {
    "screen": 1,
    "crops": 1,
    "run": 4,
    "embeddings": 1,
    "profiles": 1,
    "swap": 1,
    "report": 1,
    "inspection": 1,
    "clusters": 1,
    "explorer": 1,
}
"""The current format version of each kind of output."""

Manifest = dict[str, Any]


def create_manifest(kind: str, key: str, **content: object) -> Manifest:
    """Create the manifest of an output. `key` is the fingerprint of its inputs and settings."""
    return {"kind": kind, "format": FORMATS[kind], "version": __version__, "key": key, **content}


def find_manifest(directory: Path) -> Manifest | None:
    """Read the manifest of `directory`, or return None if it has none."""
    if not (directory / MANIFEST).is_file():
        return None
    with wrap_read_errors(directory / MANIFEST):
        return dict(json.loads((directory / MANIFEST).read_text(encoding="utf-8")))


def find_h5ad_manifest(path: Path) -> Manifest | None:
    """Read `uns["opscorrect"]` of an .h5ad file, or return None for any other file."""
    try:
        with h5py.File(path) as file:
            return dict(json.loads(file["uns/opscorrect"][()]))
    except (OSError, KeyError, TypeError, ValueError):
        return None


def check_format(manifest: Manifest, path: Path) -> Manifest:
    """Return `manifest`, or raise `InputError` if a later release wrote it in a format that this one cannot read."""
    if manifest["format"] > FORMATS[manifest["kind"]]:
        raise InputError(
            f"{path} has format {manifest['format']}, from opscorrect {manifest['version']}. "
            "Upgrade opscorrect to open it."
        )
    return manifest


def read_manifest(directory: Path, kind: str, hint: str) -> Manifest:
    """Read the manifest of an output of type `kind`. `hint` ends the error message if `directory` is not one."""
    manifest = find_manifest(directory)
    if manifest is None or manifest.get("kind") != kind:
        raise InputError(f"{directory} is not a finished {kind} directory. {hint}")
    return check_format(manifest, directory)
