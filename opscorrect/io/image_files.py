"""The headers of TIFF, `.npy` and `.hdf` files: their axes, channel names and pixel sizes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product

import tifffile

from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.io.arrays import (
    Array,
    PixelSize,
    check_chunk_size,
    convert_pixel_size,
    is_plain_array,
    open_plain_array,
    open_tiff,
    resolve_axes,
)
from opscorrect.io.images import Channel, ImageFile, build_channels
from opscorrect.io.ome_xml import OmeImage, read_ome_images

_PLAUSIBLE_PIXEL_SIZES = (0.02, 5.0)
"""Micrometres. Outside this range, a plain resolution tag describes a screen, a printer or the camera's sensor."""


def read_file_channels(
    file: ImageFile, requested_axes: Sequence[str] = (), default_axes: str | None = None, follow_links: bool = False
) -> list[Channel]:
    """Read the header of an image file.

    Parameters
    ----------
    file
        The file, and the part of it to use.
    requested_axes, default_axes
        As for `resolve_axes`.
    follow_links
        Whether to include the planes that OME-XML locates in other files.

    Returns
    -------
    list of Channel
        The channels of the image.

    Raises
    ------
    InputError
        If the file is damaged, too large, or has several images or axes that cannot be told apart.
    """
    with wrap_read_errors(file.path):
        if is_plain_array(file.path):
            with open_plain_array(file.path) as pixels:
                shape = pixels.shape
                axes = resolve_axes(file.path, "Q" * len(shape), shape, requested_axes, default_axes, file.channel)
                return build_channels(Array(file.path, False, axes, shape, pixels.dtype.name), file)
        with open_tiff(file.path, by_page=False) as tiff:
            ome_images = read_ome_images(file.path) if tiff.is_ome else ()
            series_index = _select_series(file, ome_images)
            ome_image = ome_images[series_index] if ome_images else None
            if ome_image and ome_image.pages:
                return _read_ome_channels(file, ome_image, requested_axes, follow_links)
            array = _read_series_header(tiff, file, series_index, ome_image, requested_axes, default_axes)
    return build_channels(array, file)


def read_file_header(path: str, requested_axes: Sequence[str] = ()) -> Array:
    """Read the header of a file that holds one array."""
    return read_file_channels(ImageFile("", path), requested_axes)[0].planes[0]


def list_fields(ome_images: Sequence[OmeImage]) -> list[int]:
    """Return the indices of the images that are fields of view, rather than thumbnails or overviews."""
    heights = [image.plane_shape[0] for image in ome_images]
    return [index for index, height in enumerate(heights) if 2 * height > max(heights)]


def _select_series(file: ImageFile, ome_images: Sequence[OmeImage]) -> int:
    fields = list_fields(ome_images) or [0]
    if file.series is None and len(fields) > 1:
        raise _make_series_error(file.path, len(fields))
    if len(ome_images) == 1:
        return 0
    if ome_images and file.series is not None and file.series >= len(ome_images):
        raise InputError(f"{file.path} holds {len(ome_images)} images, so it has no series {file.series}.")
    return fields[0] if file.series is None else file.series


def _make_series_error(path: str, count: int) -> InputError:
    return InputError(
        f"{path} holds {count} images, but its name or the cell table makes it one tile. If each image is a tile, "
        "give a --pattern without {tile}, and the table a tile column. Otherwise save it as one multi-channel image."
    )


def _read_series_header(
    tiff: tifffile.TiffFile,
    file: ImageFile,
    series_index: int,
    ome_image: OmeImage | None,
    requested_axes: Sequence[str],
    default_axes: str | None,
) -> Array:
    names, pixel_size = (ome_image.channel_names, ome_image.pixel_size) if ome_image else _read_tiff_metadata(tiff)
    with ExitStack() as stack:
        by_page = ome_image is None and _needs_page_order(tiff, file)
        if by_page:
            tiff = stack.enter_context(open_tiff(file.path, by_page=True))
        series = tiff.series[series_index]
        dtype = series.dtype.name
        if series.dataoffset is None:
            check_chunk_size(file.path, series.keyframe.chunks, series.dtype)
        if file.frame is not None and series.shape != series.keyframe.shape and series.keyframe.ndim == 2:
            page = series.pages[_check_frame(file, len(series.pages))]
            assert page is not None
            return Array(file.path, False, "YX", page.shape, dtype, (), pixel_size, pages=(page.index,))
        file_channel = file.channel if file.frame is None else ""
        axes = resolve_axes(file.path, series.axes, series.shape, requested_axes, default_axes, file_channel)
        return Array(file.path, False, axes, series.shape, dtype, names, pixel_size, series_index, by_page)


def _check_frame(file: ImageFile, plane_count: int) -> int:
    assert file.frame is not None
    if file.frame >= plane_count:
        raise InputError(f"The table names frame {file.frame} of {file.path}, which has {plane_count} planes.")
    return file.frame


def _needs_page_order(tiff: tifffile.TiffFile, file: ImageFile) -> bool:
    """Return whether the planes were written one at a time, so that tifffile makes a series of each."""
    first, *others = tiff.series
    if file.series or not any(other.shape == first.shape for other in others):
        return first.is_multifile
    if len(first.pages) == 1 and first.keyframe.ndim == 2:
        return True
    if file.series is None:
        raise _make_series_error(file.path, len(tiff.series))
    return False


def _read_tiff_metadata(tiff: tifffile.TiffFile) -> tuple[tuple[str, ...], PixelSize | None]:
    """Return the channel names and the pixel size of a file without OME-XML."""
    if tiff.is_metaseries:
        plane = (tiff.metaseries_metadata or {}).get("PlaneInfo", {})
        y_size, x_size = (plane.get(f"spatial-calibration-{axis}") for axis in "yx")
        unit = str(plane.get("spatial-calibration-units")) if plane.get("spatial-calibration-state") else ""
        return (str(plane.get("_IllumSetting_") or plane.get("image-name", "")),), convert_pixel_size(
            y_size, x_size, unit
        )
    page = tiff.pages.first
    x_resolution, y_resolution = page.resolution
    if not (x_resolution > 0 and y_resolution > 0):
        return (), None
    if tiff.is_imagej:
        metadata = tiff.imagej_metadata or {}
        labels = metadata.get("Labels", ())
        names = (labels,) if isinstance(labels, str) else tuple(labels)
        # Fiji also stores file names and positions in a stack as labels. Those do not name a stain.
        if any(":" in name or ".tif" in name.lower() for name in names) or len(names) == 1:
            names = ()
        return names, convert_pixel_size(1 / y_resolution, 1 / x_resolution, str(metadata.get("unit", "")))
    unit = getattr(page.resolutionunit, "name", "")
    if unit == "INCH":
        pixel_size = convert_pixel_size(2.54 / y_resolution, 2.54 / x_resolution, "cm")
    else:
        pixel_size = convert_pixel_size(1 / y_resolution, 1 / x_resolution, unit)
    lower, upper = _PLAUSIBLE_PIXEL_SIZES
    return (), pixel_size if pixel_size and lower <= pixel_size[1] <= upper else None


def _read_ome_channels(
    file: ImageFile, image: OmeImage, requested_axes: Sequence[str], follow_links: bool
) -> list[Channel]:
    """Read one image of an OME-TIFF dataset that has several images or several files."""
    if file.frame is not None:
        pages = sorted(image.pages[file.path].values())
        page = pages[0] if len(pages) == 1 else pages[_check_frame(file, len(pages))]
        array = _read_page_header(file.path, image, {(0, 0, 0): page}, ())
        return build_channels(array, file._replace(frame=None))
    if not follow_links or len(image.pages) == 1:
        return build_channels(_read_page_header(file.path, image, image.pages[file.path], requested_axes), file)
    channels = []
    for path, pages_by_plane in sorted(image.pages.items(), key=lambda item: min(item[1])):
        array = _read_page_header(path, image, pages_by_plane, requested_axes)
        channel_indices = sorted({channel_index for _, channel_index, _ in pages_by_plane})
        for channel, channel_index in zip(build_channels(array, file), channel_indices, strict=True):
            alias = f"c{channel_index}"
            channels.append(replace(channel, name=channel.name if channel.is_named else alias, alias=alias))
    return channels


def _read_page_header(
    path: str, image: OmeImage, pages_by_plane: dict[tuple[int, int, int], int], requested_axes: Sequence[str]
) -> Array:
    times, channels, depths = (sorted(set(indices)) for indices in zip(*pages_by_plane, strict=True))
    if len(pages_by_plane) != len(times) * len(channels) * len(depths):
        raise InputError(f"The channels in {path} have different z planes. Save each tile as one complete stack.")
    pages = tuple(pages_by_plane[plane] for plane in product(times, channels, depths))
    with wrap_read_errors(path), open_tiff(path, by_page=True) as tiff:
        page = tiff.pages[max(pages)]
        assert page.dtype is not None
        check_chunk_size(path, page.chunks, page.dtype)
    shape = (len(times), len(channels), len(depths), *page.shape)
    axes = resolve_axes(path, "TCZYX", shape, requested_axes)
    names = tuple(image.channel_names[index] for index in channels if index < len(image.channel_names))
    return Array(path, False, axes, shape, page.dtype.name, names, image.pixel_size, pages=pages)
