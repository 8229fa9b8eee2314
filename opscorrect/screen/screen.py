"""Joins a screen's images and cell table, and accounts for every row, before any crop is extracted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.completion import drop_repeated_rows, fill_missing_roles
from opscorrect.cells.exclusions import LEFT_OUT, QC, ExclusionReasons
from opscorrect.cells.identity import hash_cell_ids
from opscorrect.cells.query import evaluate_query
from opscorrect.choices import DEFAULT_SIZE
from opscorrect.errors import InputError, format_names
from opscorrect.io.images import Image, ImageLocation
from opscorrect.keys import ROLES
from opscorrect.progress import map_in_threads
from opscorrect.screen import scaling
from opscorrect.screen.cell_table import CellTable, read_cells
from opscorrect.screen.channels import match_channels
from opscorrect.screen.crop_size import choose_crop_size
from opscorrect.screen.discovery import read_image_header
from opscorrect.screen.matching import match_images
from opscorrect.screen.placement import flag_positions, locate_cells
from opscorrect.screen.readers import czi, precropped
from opscorrect.screen.readers.precropped import ReadyCut
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source

_READY_CUT_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class Screen:
    """A screen whose crops are ready to be extracted.

    Attributes
    ----------
    source
        The settings, with `pixel_size` resolved.
    cells
        The cells in the order of the crop cache, which does not depend on the order of the user's rows.
    image_indices
        Each cell's index in `images` or, if `ready_cut` is set, among those crops.
    crop, size
        The side of a crop in reference pixels, and the side to which it is resized.
    boxes
        (image, 2): the height and width of a crop in each image's own pixels.
    intensity_factors
        (image, channel): the factors that convert each image to the screen's intensity scale.
    reference_indices
        The indices of the images that define that scale.
    input_summary
        What was detected or chosen, by topic.
    """

    source: Source
    cells: pd.DataFrame
    image_indices: np.ndarray
    left_out: pd.DataFrame
    images: list[Image]
    ready_cut: ReadyCut | None
    crop: int
    size: int
    boxes: np.ndarray
    intensity_factors: np.ndarray
    reference_indices: list[int]
    aliases: dict[str, str]
    tables: list[Path]
    input_summary: dict[str, str]

    @property
    def channels(self) -> list[str]:
        return self.images[0].names

    @cached_property
    def dtype(self) -> np.dtype:
        """The type of the crops: that of the images if it is a small integer. float16 would overflow."""
        dtype = np.result_type(*{array.dtype for image in self.images for array in image.arrays}, np.uint8)
        is_exact = dtype.kind in "iu" and dtype.itemsize <= 2 and (self.intensity_factors == 1).all()
        return dtype if is_exact else np.dtype(np.float32)

    def record_intensity_scale(self, crops: np.ndarray) -> Source:
        """Return `source` with the intensity scale of the screen, measured on a sample of its extracted `crops`."""
        if len(self.source.pixel_types) == len(self.channels):
            return self.source
        levels = scaling.measure_levels([0], lambda _: list(crops.swapaxes(0, 1)))
        pixel_types = scaling.get_pixel_types(self.images[self.reference_indices[0]])
        return replace(self.source, pixel_types=pixel_types, intensity_levels=levels)


def open_screen(source: Source, channel_order: Sequence[str] = ()) -> Screen:
    """Read a screen's tables and the headers of its images, and check them against each other.

    Parameters
    ----------
    source
        The screen.
    channel_order
        The channels of a trained run. If the images have them, they are selected in that order.

    Returns
    -------
    Screen
        The cells to extract, and the rows that are left out.

    Raises
    ------
    InputError
        If the tables or the images are unreadable, ambiguous or inconsistent.
    """
    scan = DirectoryScan.from_paths(source.plates, source.anonymous)
    table = read_cells(scan, source)
    cells = table.cells
    ready_cut = None
    if source.ready_cut:
        description = "ready-cut crops"
        ready_cut, image_indices = precropped.match_crops(cells, scan, source, channel_order)
    else:
        _check_position_columns(table)
        description, locations, image_indices = match_images(table, scan, source)
    fill_missing_roles(cells)
    exclusions = ExclusionReasons(LEFT_OUT, len(cells))
    if source.query:
        exclusions.mark_rows("query", ~evaluate_query(cells, source.query, table.aliases))
    exclusions.mark_rows("missing_image", image_indices < 0)
    if not exclusions.is_included.any():
        raise InputError(f"No cell that --query {source.query} keeps is on any of the images. Check --plates.")
    if ready_cut:
        images = [ready_cut.template]
    else:
        included_indices = np.where(exclusions.is_included, image_indices, -1)
        images, image_indices = _read_headers(locations, included_indices, source, channel_order)
        if "y" in cells and any(location.tile is None and location.in_store for location in locations):
            czi.select_well_coordinates(cells, images, image_indices)
        locate_cells(table, images, image_indices, exclusions, check_all=source.mask_neighbours)
    drop_repeated_rows(cells, exclusions)

    left_out = exclusions.list_excluded_rows(cells)
    order = np.lexsort((hash_cell_ids(cells), *(cells[role].cat.codes for role in ("guide", "gene", "well", "plate"))))
    order = order[exclusions.is_included[order]]
    table = replace(table, cells=cells.iloc[order].reset_index(drop=True))
    return _build_screen(source, table, left_out, images, image_indices[order], ready_cut, description)


def _build_screen(
    source: Source,
    table: CellTable,
    left_out: pd.DataFrame,
    images: list[Image],
    image_indices: np.ndarray,
    ready_cut: ReadyCut | None,
    description: str,
) -> Screen:
    """Choose the crop size and the scales for the included cells, and flag them."""
    cells = table.cells
    qc = ExclusionReasons(QC, len(cells))
    qc.mark_rows("two_genes", cells.pop("two_genes").to_numpy())
    crop = source.crop
    evidence = ""
    first_rows = np.zeros(len(images), np.int64)
    if ready_cut:
        crop = crop or min(images[0].shape)
        boxes = np.full((1, 2), crop)
    else:
        pixel_size, zooms = scaling.compute_zooms(images, np.bincount(image_indices, minlength=len(images)), source)
        source = replace(source, pixel_size=pixel_size)
        if crop is None:
            crop, evidence = choose_crop_size(cells, table.aliases, images, image_indices, zooms)
        boxes = np.maximum(np.round(crop * zooms).astype(np.int64), 2)
        flag_positions(cells, np.array([image.shape for image in images]), image_indices, boxes, qc)
        first_rows[image_indices[::-1]] = np.arange(len(cells))[::-1]
    cells["qc_reason"] = qc.to_categorical()

    read_sample = _make_sample_reader(cells.iloc[first_rows], images, image_indices, ready_cut)
    plates = cells["plate"].cat.codes.to_numpy()[first_rows]
    factors, reference_indices = scaling.compute_intensity_factors(images, plates, read_sample, source)
    screen = Screen(
        source=source,
        cells=cells,
        image_indices=image_indices,
        left_out=left_out,
        images=images,
        ready_cut=ready_cut,
        crop=crop,
        size=source.size or min(crop, DEFAULT_SIZE),
        boxes=boxes,
        intensity_factors=factors,
        reference_indices=reference_indices,
        aliases=table.aliases,
        tables=table.paths,
        input_summary={},
    )
    return replace(screen, input_summary=_summarize_screen(screen, description, table.layout.name, evidence))


def _make_sample_reader(
    first_cells: pd.DataFrame, images: list[Image], image_indices: np.ndarray, ready_cut: ReadyCut | None
) -> Callable[[int], list[np.ndarray]]:
    """Return a function that reads some pixels of the image with a given index, around its first cell."""
    if ready_cut:
        return lambda _: list(ready_cut.read(image_indices[:_READY_CUT_SAMPLE_COUNT]).swapaxes(0, 1))
    centers = first_cells[["y", "x"]].to_numpy()
    return lambda index: scaling.read_intensity_sample(images[index], centers[index])


def _summarize_screen(screen: Screen, description: str, layout_name: str, evidence: str) -> dict[str, str]:
    if (z_plane_count := max(image.z_plane_count for image in screen.images)) > 1:
        description += f"; {z_plane_count} z planes, projected by their maximum"
    crop_text = f"{screen.crop} pixels ({evidence})" if evidence else f"{screen.crop} pixels"
    if screen.size != screen.crop:
        crop_text += f", resized to {screen.size}"
    summary = {
        "Images": description,
        "Table": f"{layout_name}, {format_names(screen.tables, 2)}",
        "Columns": ", ".join(f"{role}={screen.aliases[role]}" for role in ROLES if role in screen.aliases),
        "Channels": ", ".join(screen.channels),
        "Crop": crop_text,
    }
    if screen.source.pixel_size:
        summary["Pixel size"] = f"{screen.source.pixel_size:g} micrometres"
        if other_boxes := sorted(set(screen.boxes.ravel()) - {screen.crop}):
            summary["Pixel size"] += f"; images of other sizes get crops of {format_names(other_boxes)} pixels"
    if (is_converted := screen.intensity_factors != 1).any():
        factors = format_names(f"{factor:.5g}" for factor in np.unique(screen.intensity_factors[is_converted]))
        summary["Intensity"] = f"{is_converted.any(axis=1).sum():,} images on another scale are multiplied by {factors}"
    return summary


def _check_position_columns(table: CellTable) -> None:
    if "y" not in table.cells and "label" not in table.cells:
        raise InputError(
            f"{format_names(table.paths, 2)} has no columns for the cells' centres, among "
            f"{format_names(table.cells, 30)}. Name them with --column y=NAME --column x=NAME."
        )


def _read_headers(
    locations: list[ImageLocation], location_indices: np.ndarray, source: Source, channel_order: Sequence[str]
) -> tuple[list[Image], np.ndarray]:
    """Read the images that have cells, with matching channels, and return each cell's index among them."""
    used_indices = sorted(
        np.flatnonzero(np.bincount(location_indices[location_indices >= 0])),
        key=lambda index: [(file.channel, file.path, file.series or 0) for file in locations[index].files],
    )
    images = map_in_threads("Reading headers", lambda index: read_image_header(locations[index], source), used_indices)
    images = match_channels(images, source, channel_order)
    if source.mask_neighbours and (unmasked_paths := [image.path for image in images if not image.masks]):
        raise InputError(
            f"--mask-neighbours needs a mask that covers the image, and {unmasked_paths[0]} has none. Name the masks "
            "with --masks."
        )
    image_indices = np.full(len(locations) + 1, -1)
    image_indices[used_indices] = np.arange(len(used_indices))
    return images, image_indices[location_indices]
