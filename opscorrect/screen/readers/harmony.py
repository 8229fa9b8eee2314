"""The index file of a Harmony export (Opera Phenix, Operetta), which names the channels and the pixel size."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

from opscorrect.errors import wrap_read_errors
from opscorrect.io.arrays import PixelSize, convert_pixel_size
from opscorrect.io.images import ImageLocation

_FILE_NAME = re.compile(r"r\d+c\d+f\d+p\d+-ch(\d+)")
_INDEX_NAMES = ("Index.idx.xml", "Index.xml", "index.xml", "Index.ref.xml", "index/Index.xml", "index/index.xml")
_SEARCH_DEPTH = 3
"""The index is in the directory of the images or, if each well has a directory, in one of the two above it."""
_MIN_RECORD_COUNT = 2048
"""Older indices describe the channel in the record of every image. This many records cover all the channels."""


@dataclass
class _Index:
    plate: str = ""
    channel_names: dict[int, str] = field(default_factory=dict)
    pixel_size: PixelSize | None = None


def apply_indices(locations: list[ImageLocation]) -> list[ImageLocation]:
    """Add the channel names, pixel size and plate that an index declares to the images with Harmony's file names."""
    indices_by_directory: dict[str, _Index] = {}
    indices_by_path: dict[Path, _Index] = {}
    results = []
    for location in locations:
        matches = [_FILE_NAME.match(file.path.rpartition("/")[2]) for file in location.files]
        channel_ids = [int(match[1]) for match in matches if match]
        if len(channel_ids) < len(matches):
            results.append(location)
            continue
        directory = location.path.rpartition("/")[0]
        if directory not in indices_by_directory:
            path = _find_index(Path(location.path))
            if path and path not in indices_by_path:
                indices_by_path[path] = _read_index(path)
            indices_by_directory[directory] = indices_by_path[path] if path else _Index()
        index = indices_by_directory[directory]
        files = tuple(
            file._replace(stain=index.channel_names.get(channel_id, ""))
            for file, channel_id in zip(location.files, channel_ids, strict=True)
        )
        # The directory of a measurement is named <plate>__<time>-Measurement <number>.
        plate_names = [name.partition("__")[0] for name in location.plates if "__" in name] + [index.plate]
        plates = location.plates + tuple(filter(None, plate_names))
        results.append(replace(location, files=files, plates=plates, pixel_size=index.pixel_size))
    return results


def _find_index(image_path: Path) -> Path | None:
    paths = (directory / name for directory in image_path.parents[:_SEARCH_DEPTH] for name in _INDEX_NAMES)
    return next((path for path in paths if path.is_file()), None)


def _read_index(path: Path) -> _Index:
    index = _Index()
    record_count = 0
    with wrap_read_errors(path), path.open("rb") as file:
        for _, element in iterparse(file):
            tag = element.tag.rpartition("}")[2]
            if tag == "PlateID":
                index.plate = (element.text or "").strip()
            elif tag in ("Entry", "Image"):
                _read_channel_record(element, index)
                record_count += tag == "Image" and len(element) > 0
                element.clear()
            if record_count >= _MIN_RECORD_COUNT and index.channel_names:
                break
    return index


def _read_channel_record(element: Element, index: _Index) -> None:
    channel_id = element.get("ChannelID") or element.findtext("{*}ChannelID")
    name = element.findtext("{*}ChannelName")
    if channel_id and name:
        index.channel_names[int(channel_id)] = name
    resolution = element.find("{*}ImageResolutionX")
    if resolution is not None:
        y_size = element.findtext("{*}ImageResolutionY", resolution.text)
        index.pixel_size = convert_pixel_size(y_size, resolution.text, resolution.get("Unit", "m"))
