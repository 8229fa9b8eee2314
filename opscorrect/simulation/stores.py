"""Writers of simulated tiles: OME-Zarr plates and OME-TIFF files."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import tifffile
import zarr

from opscorrect.simulation.optics import Tile, Well
from opscorrect.simulation.truth import CHANNELS

_COLORS = ("0000FF", "00FF00", "FF00FF", "FF0000")
_DISPLAY_WINDOW = {"min": 0, "max": 65535, "start": 300, "end": 8000}


class TiffWriter:
    """Writes `<plate>/<well>_s<tile>.tif` under `root`, with the mask beside it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def write_tile(self, tile: Tile, image: np.ndarray, mask: np.ndarray) -> None:
        """Write the (channel, y, x) image and the label mask of a tile."""
        directory = self._root / tile.well.plate
        directory.mkdir(parents=True, exist_ok=True)
        stem = f"{tile.well.name}_s{tile.index}"
        metadata = {"axes": "CYX", "Channel": {"Name": list(CHANNELS)}}
        tifffile.imwrite(directory / f"{stem}.tif", image, ome=True, photometric="minisblack", metadata=metadata)
        tifffile.imwrite(directory / f"{stem}_mask.tif", mask, compression="zlib")


class ZarrWriter:
    """Writes one plate at `root`, or several under it as `<plate>.zarr`."""

    def __init__(self, root: Path, wells: list[Well], tiles_per_well: int, zarr_format: Literal[2, 3]) -> None:
        self._zarr_format = zarr_format
        self._version = {"version": "0.4" if zarr_format == 2 else "0.5"}
        plates = list(dict.fromkeys(well.plate for well in wells))
        self._directories = {plate: root if len(plates) == 1 else root / f"{plate}.zarr" for plate in plates}
        for plate in plates:
            self._write_plate(plate, [well for well in wells if well.plate == plate], tiles_per_well)

    def write_tile(self, tile: Tile, image: np.ndarray, mask: np.ndarray) -> None:
        """Write the (channel, y, x) image and the label mask of a tile."""
        directory = self._get_well_directory(tile.well) / str(tile.index)
        channels = [
            {"label": name, "color": color, "window": _DISPLAY_WINDOW}
            for name, color in zip(CHANNELS, _COLORS, strict=True)
        ]
        self._write_image(directory, image, {"omero": {"channels": channels}})
        self._write_group(directory / "labels", {"labels": ["cells"]})
        label_metadata = {"source": {"image": "../../"}, **self._version}
        self._write_image(directory / "labels" / "cells", mask[None], {"image-label": label_metadata})

    def _get_well_directory(self, well: Well) -> Path:
        return self._directories[well.plate] / well.row / str(well.column)

    def _write_plate(self, plate: str, wells: list[Well], tiles_per_well: int) -> None:
        rows = sorted({well.row for well in wells})
        metadata = {
            "name": plate,
            "field_count": tiles_per_well,
            "rows": [{"name": row} for row in rows],
            "columns": [{"name": str(column)} for column in sorted({well.column for well in wells})],
            "wells": [
                {"path": f"{well.row}/{well.column}", "rowIndex": rows.index(well.row), "columnIndex": well.column - 1}
                for well in wells
            ],
        }
        self._write_group(self._directories[plate], {"plate": metadata | self._version})
        for row in rows:
            zarr.create_group(self._directories[plate] / row, zarr_format=self._zarr_format)
        images = [{"path": str(index)} for index in range(tiles_per_well)]
        for well in wells:
            self._write_group(self._get_well_directory(well), {"well": {"images": images, **self._version}})

    def _write_group(self, directory: Path, metadata: dict[str, Any]) -> None:
        attributes = metadata if self._zarr_format == 2 else {"ome": metadata | self._version}
        zarr.create_group(directory, zarr_format=self._zarr_format, attributes=attributes)

    def _write_image(self, directory: Path, pixels: np.ndarray, metadata: dict[str, Any]) -> None:
        is_version_2 = self._zarr_format == 2
        multiscale: dict[str, Any] = {
            "axes": [{"name": "c", "type": "channel"}] + [{"name": name, "type": "space"} for name in "yx"],
            "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * 3}]}],
        }
        if is_version_2:
            multiscale |= self._version
        self._write_group(directory, {"multiscales": [multiscale]} | metadata)
        zarr.create_array(
            directory / "0",
            data=pixels,
            chunks=(1, *pixels.shape[1:]),
            zarr_format=self._zarr_format,
            chunk_key_encoding={"name": "v2" if is_version_2 else "default", "separator": "/"},
            dimension_names=None if is_version_2 else ("c", "y", "x"),
        )
