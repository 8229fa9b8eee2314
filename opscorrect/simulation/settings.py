"""Settings of a simulated screen."""

import math
from dataclasses import dataclass

from opscorrect.errors import InputError

FORMATS = ("zarr", "zarr2", "tiff")

_DEFAULT_MAX_TILE_SIZE = 1024
_AREA_PER_CELL = 1.15  # In squared cell diameters: cells then cover about two thirds of a tile.
_STRENGTHS = (
    "gene_effect", "guide_quirk", "well_effect", "optics_effect", "tile_effect", "drug_effect", "interaction_effect",
    "class_effect", "arm_effect",
)  # fmt: skip
_FRACTIONS = ("confounding", "structure_share", "reversal_share", "min_penetrance")


@dataclass(frozen=True)
class Simulation:
    """Size of a simulated screen and strength of its effects. `opscorrect.simulate` describes each field."""

    cells: int = 60_000
    genes: int = 150
    guides: int = 4
    plates: int = 1
    wells: int = 12
    gene_effect: float = 1.0
    structure_share: float = 0.25
    min_penetrance: float = 1.0
    guide_quirk: float = 0.04
    well_effect: float = 1.0
    optics_effect: float = 1.0
    tile_effect: float = 1.0
    vignetting: float = 0.25
    drug_effect: float = 0.0
    interaction_effect: float = 1.5
    reversal_share: float = 0.0
    class_effect: float = 0.0
    arm_effect: float = 0.0
    confounding: float = 0.0
    tile_size: int | None = None
    cell_size: float = 26.0
    format: str = "zarr"
    seed: int = 0

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "genes": (2, 100_000),
            "guides": (1, 100),
            "plates": (1, 1000),
            "wells": (1, 384),
            "cells": (self.plates * self.wells, 10**9),
            "vignetting": (0, 0.9),
            "cell_size": (12, 200),
            "tile_size": (math.ceil(2 * self.cell_size), 8192),
            "seed": (0, 2**32),
        }
        ranges |= dict.fromkeys(_STRENGTHS, (0, 10))
        ranges |= dict.fromkeys(_FRACTIONS, (0, 1))
        for name, (minimum, maximum) in ranges.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise InputError(f"--{name.replace('_', '-')} must be from {minimum:,} to {maximum:,}, not {value}.")
        if self.format not in FORMATS:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {self.format}.")

    @property
    def tiles_per_well(self) -> int:
        """Number of tiles in each well."""
        return math.ceil(self._well_area / (self.tile_size or _DEFAULT_MAX_TILE_SIZE) ** 2)

    @property
    def tile_side(self) -> int:
        """Side of a tile in pixels."""
        filled_side = math.sqrt(self._well_area / self.tiles_per_well)
        return self.tile_size or math.ceil(max(filled_side, 3 * self.cell_size))

    @property
    def _well_area(self) -> float:
        return self.cells / (self.plates * self.wells) * _AREA_PER_CELL * self.cell_size**2
