"""The crop cache: one array of pixels, sorted by plate, well, gene and guide, with a table in the same order."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.datasets.dataset import Dataset, StoredRows
from opscorrect.errors import wrap_read_errors
from opscorrect.io.tables import normalize_dtypes
from opscorrect.outputs import Manifest, read_manifest
from opscorrect.outputs.dependencies import Dependency, locate_dependencies, locate_settings
from opscorrect.paths import PathInput
from opscorrect.screen.source import Source, from_json

PIXELS = "pixels.npy"
CELLS = "cells.parquet"
LEFT_OUT = "left_out.parquet"
LEFT_OUT_CSV = "left_out.csv"
ENTRIES = (PIXELS, CELLS, LEFT_OUT, LEFT_OUT_CSV)

# Users' column names hold no slash, so these cannot clash with one.
SLOT = "opscorrect/slot"
CHECKSUM = "opscorrect/checksum"


@dataclass(frozen=True, repr=False)
class Crops(Dataset):
    """The image crops of a screen.

    Attributes
    ----------
    cells
        One row for each crop, with the roles as columns.
    pixels
        Array-like of shape (cell, channel, y, x), in the units of the images and in the order of `cells`.
    left_out
        The other rows of the cell table, each with a `reason`.
    channels
        The channel names.
    crop
        Side of the box around a cell, in image pixels.
    size
        Side of a stored crop, in pixels.
    """

    has_images = True

    crop: int
    dependencies: list[Dependency]

    @property
    def pixels(self) -> StoredRows:
        return self.values

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    def describe_input(self) -> dict[str, str]:
        return {"Crops": f"{self.path}, {self.crop} pixels as {self.size}", "Channels": ", ".join(self.channels)}

    def get_manifest_entries(self) -> Manifest:
        return {"channels": self.channels, "crop": self.crop, "size": self.size}

    def record_dependencies(self) -> list[Dependency]:
        return self.dependencies


def open_crops(path: PathInput) -> Crops:
    """Open a crop cache. The pixels stay on disk until they are indexed.

    Parameters
    ----------
    path
        A directory written by `ingest`.

    Returns
    -------
    Crops
        The crops and their cell table.

    Raises
    ------
    InputError
        If `path` is not a finished crop cache, or is damaged.
    """
    directory = Path(path)
    manifest = read_manifest(directory, "crops", "Create one with opscorrect ingest.")
    with wrap_read_errors(directory, "The cache is damaged: write it again with opscorrect ingest --force."):
        cells = pd.read_parquet(directory / CELLS)
        slots = cells.pop(SLOT).to_numpy()
        checksums = cells.pop(CHECKSUM).to_numpy()
        qc_reason = cells.pop("qc_reason")
        return Crops(
            path=directory,
            cells=normalize_dtypes(cells).assign(qc_reason=qc_reason),
            values=StoredRows(np.load(directory / PIXELS, mmap_mode="r"), slots),
            left_out=pd.read_parquet(directory / LEFT_OUT),
            channels=manifest["channels"],
            aliases=manifest["aliases"],
            source=from_json(Source, locate_settings(manifest, "source", directory)),
            key=manifest["key"],
            checksums=checksums,
            crop=manifest["crop"],
            dependencies=locate_dependencies(manifest, directory),
        )
