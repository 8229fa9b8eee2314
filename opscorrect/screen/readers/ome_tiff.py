"""OME-TIFF files that hold several fields of view, one in each series."""

import re
from dataclasses import replace

from opscorrect.errors import wrap_read_errors
from opscorrect.io.arrays import is_plain_array
from opscorrect.io.image_files import list_fields
from opscorrect.io.images import ImageFile, ImageLocation, format_well_name
from opscorrect.io.ome_xml import OmeImage, read_ome_images

_DEFAULT_IMAGE_NAME = re.compile(r"Image:?\d+")


def split_series(locations: list[ImageLocation]) -> list[ImageLocation]:
    """Replace each image without a tile whose files hold several fields by one image for each field."""
    results = []
    for location in locations:
        fields = {} if location.tile is not None else _read_fields(location.path)
        if len(fields) <= 1:
            results.append(location)
            continue
        for position, (series, field) in enumerate(fields.items()):
            results.append(_locate_field(location, series, field, position))
    return results


def list_plate_images(paths: list[str]) -> list[ImageLocation]:
    """List the fields of files whose OME-XML assigns each image to a well."""
    images: list[ImageLocation] = []
    for path in paths:
        fields = _read_fields(path)
        if not any(field.well_position for field in fields.values()):
            if images:
                continue
            break  # The other files of a directory are not opened only to find the same.
        stem = re.sub(r"(\.ome)?\.tiff?$", "", path)
        location = ImageLocation((ImageFile("", path),), tuple(reversed(stem.split("/")[1:])))
        for series, field in fields.items():
            # A field whose planes are in several files is listed once, under the first of them.
            if field.well_position and path == min(field.pages, default=path):
                images.append(_locate_field(location, series, field, 0))
    return images


def _read_fields(path: str) -> dict[int, OmeImage]:
    with wrap_read_errors(path):
        images = () if is_plain_array(path) else read_ome_images(path)
    return {series: images[series] for series in list_fields(images)}


def _locate_field(location: ImageLocation, series: int, field: OmeImage, position: int) -> ImageLocation:
    position = position if field.field is None else field.field
    name = "" if _DEFAULT_IMAGE_NAME.fullmatch(field.name) else field.name
    number = re.search(r"\d+$", name)
    return replace(
        location,
        files=tuple(file._replace(series=series) for file in location.files),
        well=format_well_name(*field.well_position) if field.well_position else location.well,
        tile=str(position),
        tile_candidates=(name or None, number[0] if number else None, str(position), str(position + 1)),
    )
