"""The images that OME-XML describes, and the TIFF pages that hold their planes."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import tifffile

from opscorrect.errors import InputError
from opscorrect.io.arrays import MAX_AXIS_LENGTHS, PixelSize, convert_pixel_size

_MAX_PLANE_COUNT = MAX_AXIS_LENGTHS["C"] * MAX_AXIS_LENGTHS["Z"]
_DEFAULT_UNIT = "um"

PlaneIndex = tuple[int, int, int]
"""The time point, channel and z index of a plane."""


@dataclass(frozen=True)
class OmeImage:
    """One `Image` element that has planes in a given file.

    Attributes
    ----------
    pages
        For each file that holds planes of the image, the page of each plane. It is empty if a page holds several
        channels, or if no `TiffData` element locates the planes.
    is_whole_dataset
        Whether the file's metadata describe this image alone, and all of it is in that file.
    well_position, field
        The zero-based row and column of the image's well, and the image's index in it, if the metadata have a plate.
    """

    name: str
    channel_names: tuple[str, ...]
    pixel_size: PixelSize | None
    plane_shape: tuple[int, int]
    pages: dict[str, dict[PlaneIndex, int]]
    is_whole_dataset: bool
    well_position: tuple[int, int] | None
    field: int | None


def read_ome_images(path: str) -> tuple[OmeImage, ...]:
    """Return the images that have planes in the TIFF file `path`; none if it has no OME-XML."""
    stat = Path(path).stat()
    return _read_ome_images(path, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=8)
def _read_ome_images(path: str, size: int, modification_time: int) -> tuple[OmeImage, ...]:
    """Cache the result, which every series of a file asks for. The last two arguments only invalidate it."""
    root = _read_ome_root(Path(path))
    if root is None:
        return ()
    file_uuid = root.get("UUID")
    binary_only = root.find("{*}BinaryOnly")
    if binary_only is not None:
        metadata_path = Path(path).with_name(Path(binary_only.get("MetadataFile", "")).name)
        root = _read_ome_root(metadata_path) if metadata_path.is_file() else None
        if root is None:
            return ()
    elements = root.findall("{*}Image")
    local_names = _find_local_names(path, file_uuid, list(root.iterfind(".//{*}TiffData/{*}UUID")))
    well_samples = _read_well_samples(root)
    images = []
    for element in elements:
        pixels = element.find("{*}Pixels")
        file_names = {_get_file_name(data) for data in element.iterfind("{*}Pixels/{*}TiffData")} or {None}
        if pixels is None or not file_names & local_names:
            continue
        is_whole_dataset = len(elements) == 1 and binary_only is None and file_names <= local_names
        channels = pixels.findall("{*}Channel")
        has_samples = any(int(channel.get("SamplesPerPixel", 1)) > 1 for channel in channels)
        well_position, field = well_samples.get(element.get("ID", ""), (None, None))
        image = OmeImage(
            name=element.get("Name", ""),
            channel_names=tuple(channel.get("Name") or channel.get("Fluor", "") for channel in channels),
            pixel_size=convert_pixel_size(
                pixels.get("PhysicalSizeY", pixels.get("PhysicalSizeX")),
                pixels.get("PhysicalSizeX"),
                pixels.get("PhysicalSizeYUnit", pixels.get("PhysicalSizeXUnit", _DEFAULT_UNIT)),
                pixels.get("PhysicalSizeXUnit", _DEFAULT_UNIT),
            ),
            plane_shape=(int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])),
            pages={} if has_samples or is_whole_dataset else _locate_planes(path, pixels, local_names),
            is_whole_dataset=is_whole_dataset,
            well_position=well_position,
            field=field,
        )
        images.append(image)
    if elements and not images:
        raise InputError(
            f"The OME-XML of {path} assigns no plane to a file of that name or UUID. Restore the file's original name."
        )
    return tuple(images)


def _read_ome_root(path: Path) -> Element | None:
    if path.suffix.lower() in (".ome", ".xml"):
        return fromstring(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        return fromstring(tiff.ome_metadata) if tiff.ome_metadata else None


def _get_file_name(tiff_data: Element) -> str | None:
    link = tiff_data.find("{*}UUID")
    return None if link is None else link.get("FileName")


def _find_local_names(path: str, file_uuid: str | None, links: list[Element]) -> set[str | None]:
    """Return the values of `FileName` that stand for the file `path`, which may have been renamed."""
    all_names = {link.get("FileName") for link in links}
    names_by_uuid = {link.get("FileName") for link in links if file_uuid and (link.text or "").strip() == file_uuid}
    if len(all_names) == 1:
        return {None, *all_names}
    return {None, *(names_by_uuid if len(names_by_uuid) == 1 else {Path(path).name})}


def _read_well_samples(root: Element) -> dict[str, tuple[tuple[int, int], int]]:
    well_samples = {}
    for well in root.iterfind("{*}Plate/{*}Well"):
        position = (int(well.attrib["Row"]), int(well.attrib["Column"]))
        for field, reference in enumerate(well.iterfind("{*}WellSample/{*}ImageRef")):
            well_samples[reference.attrib["ID"]] = (position, field)
    return well_samples


def _locate_planes(path: str, pixels: Element, local_names: set[str | None]) -> dict[str, dict[PlaneIndex, int]]:
    slowest_first = pixels.get("DimensionOrder", "XYCZT")[:1:-1]
    sizes = [int(pixels.get(f"Size{axis}", 1)) for axis in slowest_first]
    plane_count = math.prod(sizes)
    if plane_count > _MAX_PLANE_COUNT:
        raise InputError(f"{path} declares an image of {plane_count:,} planes; the limit is {_MAX_PLANE_COUNT:,}.")
    pages: dict[str, dict[PlaneIndex, int]] = {}
    for data in pixels.iterfind("{*}TiffData"):
        file_name = _get_file_name(data)
        file_path = path if file_name in local_names else str(Path(path).parent / str(file_name))
        first_plane = int(np.ravel_multi_index([int(data.get(f"First{axis}", 0)) for axis in slowest_first], sizes))
        count = int(data.get("PlaneCount", 1 if "IFD" in data.attrib else plane_count))
        for offset in range(min(count, plane_count - first_plane)):
            position = dict(zip(slowest_first, map(int, np.unravel_index(first_plane + offset, sizes)), strict=True))
            plane_index = (position["T"], position["C"], position["Z"])
            pages.setdefault(file_path, {})[plane_index] = int(data.get("IFD", 0)) + offset
    return pages
