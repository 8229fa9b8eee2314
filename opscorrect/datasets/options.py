"""The keywords that several commands share, parsed once into typed settings. A field is None if it was not set."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from opscorrect.cells.design import Design
from opscorrect.datasets.images import Crops
from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.outputs import compute_file_digest
from opscorrect.paths import PathInput, resolve_paths, to_strings
from opscorrect.screen.source import Source

Paths = PathInput | Iterable[PathInput] | None
Strings = str | Iterable[str] | None


def format_option(name: str) -> str:
    """Convert a keyword to its command-line spelling."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Base class of settings whose fields are named as the keywords of the public functions."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Parse the entries of `arguments` that are fields. None and click's empty tuple mean "not set"."""
        values = {field.name: arguments.get(field.name) for field in fields(cls)}
        return cls(**{name: cls.parse_value(name, value) for name, value in values.items() if _is_set(value)})

    @staticmethod
    def parse_value(name: str, value: Any) -> Any:
        """Convert the keyword `name` to the type of its field."""
        return value

    def get_set_values(self) -> dict[str, Any]:
        """Return the fields that were set."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, tuple | list) and not value)


def _resolve_one_path(name: str, value: PathInput) -> str:
    paths = resolve_paths(format_option(name), value)
    if len(paths) > 1:
        raise InputError(f"{format_option(name)} takes one file, and {value} matches {len(paths)}.")
    return paths[0]


def _parse_columns(value: Mapping[str, str] | Strings) -> dict[str, str]:
    if isinstance(value, Mapping):
        return dict(value)
    columns = {}
    for text in to_strings(value):
        role, _, name = text.partition("=")
        if not name:
            raise InputError(f"--column takes ROLE=NAME, such as y=cell_i, not {text}.")
        columns[role.strip().lower()] = name
    return columns


@dataclass(frozen=True)
class ScreenOptions(Options):
    """The location of a screen, and how to read it. Paths are absolute, with globs expanded."""

    plates: tuple[str, ...] | None = None
    crops: tuple[str, ...] | Crops | None = None
    cells: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    layout: str | None = None
    pattern: str | None = None
    column: dict[str, str] | None = None
    library: str | None = None
    channels: tuple[str, ...] | None = None
    channel_names: tuple[str, ...] | None = None
    axes: tuple[str, ...] | None = None
    masks: str | None = None
    mask_neighbours: bool | None = None
    query: str | None = None
    crop: int | None = None
    size: int | None = None
    pixel_size: float | None = None
    anonymous: bool | None = None

    @staticmethod
    def parse_value(name: str, value: Any) -> Any:
        match name:
            case "plates" | "crops" | "cells" | "features" if not isinstance(value, Crops):
                return resolve_paths(format_option(name), value)
            case "library":
                return _resolve_one_path(name, value)
            case "include" | "exclude":
                return to_strings(value)
            case "channels" | "channel_names":
                return tuple(channel.strip() for text in to_strings(value) for channel in text.split(","))
            case "axes":
                return tuple(axes.upper() for axes in to_strings(value))
            case "column":
                return _parse_columns(value)
        return value

    @property
    def names_screen(self) -> bool:
        """Whether an option gives the location of a screen."""
        return any(value is not None for value in (self.plates, self.crops, self.cells, self.features))

    def to_source(self, defaults: Source, label_columns: Iterable[str] = ()) -> Source:
        """Override `defaults` with the options that were set. `label_columns` are never taken as features."""
        assert not isinstance(self.crops, Crops)
        changes = self.get_set_values()
        changes["plates"] = changes.pop("crops", None) or self.plates or ()
        changes["cells"] = self.cells or ()
        changes["columns"] = defaults.columns | changes.pop("column", {})
        changes["query"] = changes.get("query", defaults.query) or None
        if self.features:
            changes["exclude"] = tuple(dict.fromkeys((*(self.exclude or defaults.exclude), *label_columns)))
        return replace(defaults, ready_cut=self.crops is not None, **changes)


@dataclass(frozen=True)
class DesignOptions(Options):
    """The experimental design, and the tables that are joined to the cells."""

    env: tuple[str, ...] | None = None
    target: str | None = None
    control: tuple[str, ...] | None = None
    condition: str | None = None
    plate_map: str | None = None
    annotations: tuple[str, ...] | None = None
    keep: str | None = None

    @staticmethod
    def parse_value(name: str, value: Any) -> Any:
        match name:
            case "env" | "control":
                return to_strings(value)
            case "plate_map" | "keep":
                return _resolve_one_path(name, value)
            case "annotations":
                return resolve_paths(format_option(name), value)
        return value

    def to_design(self, defaults: Design | None = None) -> Design:
        """Override `defaults` with the options that were set.

        Annotations are added to those of `defaults`, and replace the ones whose files no longer exist.
        """
        defaults = defaults or Design()
        changes = self.get_set_values()
        if self.annotations:
            existing_paths = [path for path in defaults.annotations if Path(path).exists()]
            changes["annotations"] = tuple(dict.fromkeys((*existing_paths, *self.annotations)))
        return replace(defaults, **changes)


def list_design_paths(design: Design) -> list[Path]:
    """List the tables that `design` joins to the cells."""
    return [Path(path) for path in (design.plate_map, design.keep, *design.annotations) if path]


def compute_design_digests(design: Design) -> list[str]:
    """Compute a digest of each table that `design` joins to the cells."""
    digests = []
    for path in list_design_paths(design):
        with wrap_read_errors(path, "Restore it, or name its new path with --plate-map, --keep or --annotations."):
            digests.append(compute_file_digest(path))
    return digests
