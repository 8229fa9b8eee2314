"""A tiny screen of noise, written without the package, whose every crop is known."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
import zarr

import opscorrect as oc

KEYS = ["plate", "well", "tile"]
SHAPE = (150, 170)
GUIDES = {"AAAC": "TP53", "AAAG": "TP53", "CCCA": "KRAS", "CCCT": "KRAS", "GGGA": "nontargeting", "TTTA": "MYC"}


@dataclass
class Toy:
    cells: pd.DataFrame
    images: dict
    masks: dict

    @classmethod
    def make(cls, plates=("1", "2"), wells=("A1", "B2"), tiles=(0, 1), channels=3, seed=0):
        rng = np.random.default_rng(seed)
        rows, images, masks = [], {}, {}
        for key in product(plates, wells, tiles):
            images[key] = rng.integers(100, 4000, (channels, *SHAPE), dtype=np.uint16)
            masks[key] = np.zeros(SHAPE, np.int64)
            for label, corner in enumerate(product((18, 58, 98), (18, 62, 110)), start=1):
                y, x = corner + rng.integers(0, 30, 2)
                masks[key][y - 4 : y + 5, x - 4 : x + 5] = label
                guide = rng.choice(list(GUIDES))
                rows.append((*key, label, float(y), float(x), GUIDES[guide], str(guide)))
        return cls(pd.DataFrame(rows, columns=[*KEYS, "label", "y", "x", "gene", "guide"]), images, masks)

    def crop(self, cell, side=32):
        top, left = round(cell.y) - side // 2, round(cell.x) - side // 2
        return self.images[cell.plate, cell.well, cell.tile][:, top : top + side, left : left + side]

    def write_tiffs(self, pattern, write=None, planes=None):
        for (plate, well, tile), image in (planes or self.images).items():
            names = {"plate": plate, "well": well, "tile": tile}
            for channel, pixels in enumerate(image) if "{channel}" in pattern else [(None, image)]:
                path = Path(pattern.format(channel=channel, **names))
                path.parent.mkdir(parents=True, exist_ok=True)
                (write or write_bare)(path, pixels)

    def write_plain(self):
        """`tiles/` and `cells.csv`, in the generic layout."""
        self.write_tiffs("tiles/{plate}/{well}_s{tile}.tif")
        self.cells.to_csv("cells.csv", index=False)
        return self

    def write_plates(self, pattern, version="0.5", axes="cyx", name="{plate}", chunk=None, mask="cells"):
        for plate in dict.fromkeys(key[0] for key in self.images):
            root = Path(pattern.format(plate=plate))
            keys = [key for key in self.images if key[0] == plate]
            paths = {well: f"{well[0]}/{well[1:]}" for _, well, _ in keys}
            declared = {"name": name.format(plate=plate)} if name else {}
            write_group(root, version, plate={"wells": [{"path": path} for path in paths.values()], **declared})
            for well, path in paths.items():
                write_group(root / path, version, well={"images": [{"path": str(k[2])} for k in keys if k[1] == well]})
            for key in keys:
                directory = root / paths[key[1]] / str(key[2])
                write_image(directory, self.images[key], version, axes, chunk=chunk)
                if mask:
                    write_group(directory / "labels", version, labels=[mask])
                    write_image(directory / "labels" / mask, self.masks[key][None], version, axes)

    def check(self, crops, transform=lambda crop: crop):
        """Every cell is there once, with its own gene, its own guide and the source's own pixels."""
        assert len(crops.cells) == len(self.cells)
        assert crops.left_out.empty
        actual = {np.asarray(crops.pixels[row], float).tobytes(): row for row in range(len(crops.cells))}
        for cell in self.cells.itertuples():
            got = crops.cells.iloc[actual[np.asarray(transform(self.crop(cell)), float).tobytes()]]
            assert (got.gene, got.guide, got.y, got.x) == (cell.gene, cell.guide, cell.y, cell.x)


def write_bare(path, pixels, **options):
    """With no axis metadata."""
    tifffile.imwrite(path, pixels, photometric="minisblack", **options)


def write_group(directory, version, **metadata):
    attributes = {"ome": {"version": version, **metadata}} if version == "0.5" else metadata
    return zarr.create_group(directory, zarr_format=3 if version == "0.5" else 2, attributes=attributes)


def write_image(directory, pixels, version, axes="cyx", dataset="0", chunk=None, **metadata):
    kinds = {"t": "time", "c": "channel"}
    described = [{"name": axis, "type": kinds.get(axis.lower(), "space")} for axis in axes]
    write_group(directory, version, multiscales=[{"axes": described, "datasets": [{"path": dataset}]}], **metadata)
    sides = dict(zip("cyx", pixels.shape, strict=True))
    pixels = pixels.transpose(["cyx".index(axis) for axis in axes.lower() if axis in "cyx"])
    pixels = pixels.reshape([sides.get(axis, 1) for axis in axes.lower()])
    chunks = [(chunk or sides[axis]) if axis in "yx" else 1 for axis in axes.lower()]
    zarr.create_array(directory / dataset, data=pixels, chunks=chunks, zarr_format=3 if version == "0.5" else 2)


def ingest(plates="tiles", **options):
    return oc.ingest(**{"plates": plates, "crop": 32, "size": 32, "force": True} | options)
