"""The location of a screen, and the settings with which its crops are extracted."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

from opscorrect.errors import InputError, format_names
from opscorrect.io.patterns import compile_pattern
from opscorrect.keys import ROLES
from opscorrect.screen.conventions import CONVENTIONS
from opscorrect.screen.intensity import choose_intensity_factors

MIN_CROP_SIZE = 8
MAX_CROP_SIZE = 512
PIXEL_SIZE_TOLERANCE = 0.02
"""Pixel sizes within this relative difference are calibrations of the same optics."""
NO_MASKS = "none"
"""The value of `--masks` with which masks are not read."""
STORE_LAYOUT_NAMES = ("ome-zarr", "czi", "ngio", "scallops")
LAYOUT_NAMES = (*(convention.layout_name for convention in CONVENTIONS), "cellprofiler", *STORE_LAYOUT_NAMES)

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """A screen on disk.

    The attributes are the command-line options of the same names, unless described below. They are stored in
    manifests under these names, so a new attribute needs a default.

    Attributes
    ----------
    ready_cut
        Whether `plates` holds single-cell crops rather than tiles.
    pixel_size
        Micrometres per pixel of the unit in which `crop` is counted. A crop cache records the value that it used.
    pixel_types, intensity_levels
        The type and mean absolute intensity of each channel, which a crop cache records. Images of another type
        are converted to this scale.
    """

    plates: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()
    pattern: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    library: str | None = None
    channels: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()
    masks: str | None = None
    mask_neighbours: bool = False
    query: str | None = None
    crop: int | None = None
    size: int | None = None
    ready_cut: bool = False
    features: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    layout: str | None = None
    channel_names: tuple[str, ...] = ()
    anonymous: bool = False
    pixel_size: float | None = None
    pixel_types: tuple[str, ...] = ()
    intensity_levels: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if unknown_roles := set(self.columns) - set(ROLES):
            raise InputError(f"--column has no role {format_names(unknown_roles)}. The roles are {' '.join(ROLES)}.")
        for option, length in (("--crop", self.crop), ("--size", self.size)):
            if length is not None and not MIN_CROP_SIZE <= length <= MAX_CROP_SIZE:
                raise InputError(f"{option} must be from {MIN_CROP_SIZE} to {MAX_CROP_SIZE} pixels, not {length}.")
        for axes in self.axes:
            if not {"Y", "X"} <= set(axes) <= set("CZYX") or len(set(axes)) < len(axes):
                raise InputError(f"--axes takes Y, X and optionally C and Z, such as CYX or ZCYX, not {axes}.")
        for option, pattern in (("--pattern", self.pattern), ("--masks", self.masks)):
            if pattern:
                compile_pattern(pattern, option)
        if self.layout is not None:
            if self.layout.lower() not in LAYOUT_NAMES:
                raise InputError(f"--layout takes one of {', '.join(LAYOUT_NAMES)}, not {self.layout}.")
            object.__setattr__(self, "layout", self.layout.lower())
        if len({name.casefold() for name in self.channel_names if name}) < len(self.channel_names):
            raise InputError(f"--channel-names {','.join(self.channel_names)} must give each channel a distinct name.")
        if self.pixel_size is not None and not 0 < self.pixel_size < math.inf:
            raise InputError(f"--pixel-size must be a positive number of micrometres, not {self.pixel_size}.")


def check_same_scale(run_source: Source, crops_source: Source) -> None:
    """Check that a finished crop cache has the pixel size and intensity scale of a run's training crops.

    Parameters
    ----------
    run_source, crops_source
        The sources that the run and the crop cache record. What either does not record is not compared.

    Raises
    ------
    InputError
        If the pixel sizes or the intensity scales differ.
    """
    hint = "Pass the images with --plates, so that their crops are extracted to match the run."
    expected_size = run_source.pixel_size
    actual_size = crops_source.pixel_size
    if expected_size and actual_size and abs(actual_size / expected_size - 1) > PIXEL_SIZE_TOLERANCE:
        raise InputError(
            f"The run was trained at a pixel size of {expected_size:g} micrometres, and these crops have "
            f"{actual_size:g}. {hint}"
        )
    if len(run_source.pixel_types) == len(crops_source.pixel_types):
        factors = choose_intensity_factors(
            crops_source.pixel_types, crops_source.intensity_levels, run_source.pixel_types, run_source.intensity_levels
        )
        if any(factor != 1 for factor in factors):
            raise InputError(
                f"These crops have a mean intensity of {crops_source.intensity_levels[0]:.3g}, and those of the run "
                f"{run_source.intensity_levels[0]:.3g}: their pixel types have different scales. {hint}"
            )


def from_json(settings: type[T], stored: dict[str, Any]) -> T:
    """Rebuild a dataclass whose sequences are tuples from the JSON form of `asdict`."""
    return settings(**{name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()})
