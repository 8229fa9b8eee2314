"""Chooses the reader for what `--plates` holds, and reads images' headers."""

from dataclasses import replace
from typing import Protocol

import pandas as pd

from opscorrect.errors import InputError, format_names
from opscorrect.io.image_files import read_file_channels, read_file_header
from opscorrect.io.images import Image, ImageLocation
from opscorrect.screen.masks import select_masks
from opscorrect.screen.readers import files, ngio, ome_zarr, scallops
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source


class Reader(Protocol):
    """A module of `screen/readers/` that lists the images of one storage structure."""

    def detect(self, scan: DirectoryScan, source: Source) -> bool:
        """Return whether `scan` holds this structure, and `source.layout` allows it."""

    def list_images(self, scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation]]:
        """Return a description of the structure, and its images."""


READERS: tuple[Reader, ...] = (ome_zarr, scallops, files)
"""In order of precedence."""


def find_images(scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation]]:
    """List the images of a screen with the first reader that detects its structure.

    Parameters
    ----------
    scan
        The content of `source.plates`.
    source
        The screen. `layout` and `pattern` override the detection.

    Returns
    -------
    tuple of str and list of ImageLocation
        A description of the structure, and the images.

    Raises
    ------
    InputError
        If no reader finds an image.
    """
    for reader in READERS:
        if reader.detect(scan, source):
            return reader.list_images(scan, source)
    if source.layout:
        raise InputError(
            f"{format_names(source.plates)} holds no images of --layout {source.layout}. Check --plates, or leave "
            "--layout out."
        )
    raise InputError(f"{format_names(source.plates)} holds no OME-Zarr plate and no TIFF files. Check --plates.")


def read_embedded_tables(scan: DirectoryScan, source: Source) -> pd.DataFrame | None:
    """Return the cell table that the stores themselves hold, or None."""
    return ngio.read_tables(scan, source) if ngio.detect(scan, source) else None


def read_image_header(location: ImageLocation, source: Source) -> Image:
    """Read the headers of an image and of its masks."""
    if location.in_store:
        image, mask_arrays = ome_zarr.read_header(location, source)
    else:
        follow_links = len(location.files) == 1 and not location.files[0].channel
        channels = [
            channel
            for file in location.files
            for channel in read_file_channels(file, source.axes, location.axes, follow_links)
        ]
        image = Image.from_channels(channels, location.pixel_size)
        mask_arrays = [read_file_header(path) for path in location.masks]
    return replace(image, masks=select_masks(image, mask_arrays, is_required=bool(source.masks)))
