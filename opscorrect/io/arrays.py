"""One array of pixels on disk: its header, and regions of its channels."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr

from opscorrect.errors import InputError, OpscorrectError, wrap_read_errors
from opscorrect.io.object_stores import RemoteArrayStore, send_request
from opscorrect.outputs import compute_fingerprint, get_file_stamp
from opscorrect.paths import is_url

MAX_AXIS_LENGTHS: dict[str, int] = {"Y": 1 << 19, "X": 1 << 19, "C": 64, "Z": 256, "T": 1}
MAX_CHUNK_BYTES = 1 << 31
MAX_UNDECLARED_CHANNEL_COUNT = 8
MAX_WHOLE_TIFF_BYTES = 1 << 28
"""A compressed TIFF of more bytes is decoded by strips or tiles."""
_STAMPED_CHUNK_BYTES = 1 << 16

PixelSize = tuple[float, float]
"""Micrometres per pixel along y and x."""

_MICROMETRES_PER_UNIT = {
    1e-4: ("angstrom", "\u00e5"),
    1e-3: ("nm", "nanometer", "nanometre"),
    1.0: ("um", "\u03bcm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"),
    1e3: ("mm", "millimeter", "millimetre"),
    1e4: ("cm", "centimeter", "centimetre"),
    1e6: ("m", "meter", "metre"),
}


def convert_pixel_size(y_size: object, x_size: object, y_unit: str, x_unit: str | None = None) -> PixelSize | None:
    """Convert a declared pixel size to micrometres. Return None if it is absent or its unit is not a length."""
    sizes = []
    for size, unit in ((y_size, y_unit), (x_size, x_unit or y_unit)):
        factor = next((factor for factor, names in _MICROMETRES_PER_UNIT.items() if unit.casefold() in names), None)
        if size is None or factor is None or not 0 < float(str(size)) < math.inf:
            return None
        sizes.append(float(f"{float(str(size)) * factor:.6g}"))
    return sizes[0], sizes[1]


@dataclass(frozen=True)
class Array:
    """The header of an array in a Zarr store or in a TIFF, `.npy` or `.hdf` file.

    Attributes
    ----------
    axes
        One of T, C, Z, Y and X for each dimension.
    names
        The channel names that the file declares.
    series
        The index of the array among the series of a TIFF file.
    by_page
        Whether a TIFF file is read as the stack of its pages, without its metadata.
    pages
        If not empty, the indices of the TIFF pages that hold the planes, in row-major order.
    anonymous
        Whether an object store is read without credentials.
    """

    path: str
    is_zarr: bool
    axes: str
    shape: tuple[int, ...]
    dtype: str
    names: tuple[str, ...] = ()
    pixel_size: PixelSize | None = None
    series: int = 0
    by_page: bool = False
    pages: tuple[int, ...] = ()
    anonymous: bool = False

    def __post_init__(self) -> None:
        if np.dtype(self.dtype).kind not in "buif":
            raise InputError(f"{self.path} has pixels of type {self.dtype}. They must be integers or floats.")
        for axis, length in zip(self.axes, self.shape, strict=True):
            if not 0 < length <= MAX_AXIS_LENGTHS[axis]:
                raise InputError(
                    f"{self.path} declares the size {self.shape}, with {length:,} along {axis}; the limit is "
                    f"{MAX_AXIS_LENGTHS[axis]:,}. If its header is correct but its axes are not {self.axes}, "
                    "set --axes."
                )

    def get_length(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.get_length("Y"), self.get_length("X")

    def read(self, rows: slice, columns: slice, channels: Sequence[int]) -> list[np.ndarray]:
        """Read a region of each of `channels` as (y, x). A z stack is projected by its maximum, plane by plane."""
        with wrap_read_errors(self.path), self._open_pixels() as pixels:
            if self.is_zarr and not is_url(self.path) and "C" in self.axes and pixels.chunks[self.axes.index("C")] == 1:
                # The allocator reuses a buffer of one plane, where one for all channels faults in new pages.
                return [self._read_channel_range(pixels, rows, columns, index, index)[0] for index in channels]
            region = self._read_channel_range(pixels, rows, columns, min(channels), max(channels))
        return [region[index - min(channels)] for index in channels]

    def _read_channel_range(self, pixels: Any, rows: slice, columns: slice, first: int, last: int) -> np.ndarray:
        """Read the channels from `first` to `last` as (channel, y, x)."""
        selection = {"Y": rows, "X": columns, "C": slice(first, last + 1), "T": 0}
        projection = None
        for z in range(self.get_length("Z")):
            plane = self._read_selection(pixels, tuple(selection.get(axis, z) for axis in self.axes))
            projection = plane if projection is None else np.maximum(projection, plane)
        remaining_axes = [axis for axis in self.axes if axis in "CYX"]
        region = np.asarray(projection).transpose([remaining_axes.index(axis) for axis in "CYX" if axis in self.axes])
        return region.reshape(-1, *region.shape[-2:])

    def compute_stamp(self) -> str:
        """Return a fingerprint that changes when the array's files do."""
        if not self.is_zarr:
            return compute_fingerprint(get_file_stamp(Path(self.path)))
        if not is_url(self.path):
            files = sorted(path for path in Path(self.path).rglob("*") if path.is_file())
            return compute_fingerprint([(str(path)[len(self.path) :], get_file_stamp(path)) for path in files])
        with wrap_read_errors(self.path):
            if not self.path.startswith("http"):
                with suppress(PermissionError):
                    listing = send_request(self.path, self.anonymous, lambda system, url: system.find(url, detail=True))
                    return compute_fingerprint(listing)
            return self._compute_unlisted_stamp()

    def _compute_unlisted_stamp(self) -> str:
        """Fingerprint the metadata and the start of the first chunk, since a request for each chunk is too slow."""
        store = RemoteArrayStore(self.path, self.anonymous)
        metadata = zarr.open_array(store, mode="r").metadata
        metadata_url = f"{self.path}/{'zarr.json' if metadata.zarr_format == 3 else '.zarray'}"
        metadata_info = send_request(metadata_url, self.anonymous, lambda system, url: system.info(url))
        chunk = store.read_key(metadata.encode_chunk_key((0,) * len(self.shape)), 0, _STAMPED_CHUNK_BYTES)
        return compute_fingerprint(metadata_info, self.shape, hashlib.sha256(chunk or b"").hexdigest())

    @contextmanager
    def _open_pixels(self) -> Iterator[Any]:
        if self.is_zarr:
            yield open_zarr_array(self.path, self.anonymous)
        elif is_plain_array(self.path):
            with open_plain_array(self.path) as pixels:
                yield pixels
        else:
            with open_tiff(self.path, self.by_page or bool(self.pages)) as tiff:
                yield _PageStack(tiff, self) if self.pages else self._open_series(tiff)

    def _open_series(self, tiff: tifffile.TiffFile) -> Any:
        series = tiff.series[self.series]
        if series.dataoffset is not None and series.keyframe.is_memmappable:
            return np.memmap(self.path, tiff.byteorder + series.dtype.char, "r", series.dataoffset, self.shape)
        if series.nbytes <= MAX_WHOLE_TIFF_BYTES:
            return series.asarray(maxworkers=1).reshape(self.shape)
        return zarr.open_array(series.aszarr(level=0), mode="r")

    def _read_selection(self, pixels: Any, selection: tuple[Any, ...]) -> np.ndarray:
        try:
            return np.asarray(pixels[selection])
        except OpscorrectError:
            raise
        except Exception:
            if self.is_zarr:
                self._raise_chunk_error(pixels, selection)
            raise

    def _raise_chunk_error(self, pixels: zarr.Array, selection: tuple[Any, ...]) -> None:
        """Read the chunks one at a time to name the damaged one, which the codecs' errors do not."""
        chunk_shape = pixels.shards or pixels.chunks
        parts_by_axis = []
        for item, length, step in zip(selection, self.shape, chunk_shape, strict=True):
            start, stop = item.indices(length)[:2] if isinstance(item, slice) else (item, item + 1)
            chunk_indices = range(start // step, math.ceil(stop / step))
            parts_by_axis.append([(i, slice(max(i * step, start), min((i + 1) * step, stop))) for i in chunk_indices])
        for parts in product(*parts_by_axis):
            chunk_index, chunk_selection = zip(*parts, strict=True)
            with wrap_read_errors(f"{self.path}/{pixels.metadata.encode_chunk_key(chunk_index)}"):
                pixels[chunk_selection]


class _PageStack:
    """The pages `array.pages` of a TIFF file, indexed like an array whose last two axes are a page."""

    def __init__(self, tiff: tifffile.TiffFile, array: Array) -> None:
        self.tiff = tiff
        self.page_indices = np.reshape(array.pages, array.shape[:-2])

    def __getitem__(self, selection: tuple[Any, ...]) -> np.ndarray:
        page_indices = np.asarray(self.page_indices[selection[:-2]])
        planes = [self._open_page(int(index))[selection[-2:]] for index in page_indices.flat]
        return np.stack(planes).reshape(page_indices.shape + planes[0].shape)

    def _open_page(self, index: int) -> Any:
        page = self.tiff.pages[index]
        if page.nbytes <= MAX_WHOLE_TIFF_BYTES:
            return page.asarray(maxworkers=1)
        return zarr.open_array(page.aszarr(), mode="r")


def open_zarr_array(path: str, anonymous: bool) -> zarr.Array:
    return zarr.open_array(RemoteArrayStore(path, anonymous) if is_url(path) else path, mode="r")


def open_tiff(path: str, by_page: bool) -> tifffile.TiffFile:
    """Open a TIFF file. With `by_page`, metadata that describe series or other files are ignored."""
    flags: dict[str, Any] = {"is_shaped": False, "is_ome": False, "is_mmstack": False} if by_page else {}
    return tifffile.TiffFile(path, **flags)


def is_plain_array(path: str) -> bool:
    """Return whether `path` is a `.npy` or `.hdf` file, which declares no axes."""
    return path.endswith((".npy", ".hdf"))


@contextmanager
def open_plain_array(path: str) -> Iterator[Any]:
    if path.endswith(".npy"):
        yield np.load(path, mmap_mode="r")
        return
    import h5py

    with h5py.File(path) as file:
        check_chunk_size(path, file["image"].chunks or (), file["image"].dtype)
        yield file["image"]


def check_chunk_size(path: str, shape: Sequence[int], dtype: np.dtype) -> None:
    """Refuse an array whose unit of decoding, of size `shape`, exceeds `MAX_CHUNK_BYTES`."""
    if math.prod(shape) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise InputError(
            f"{path} declares a size of {tuple(shape)} that has to be decoded in one piece; the limit is 2 GiB. "
            "If its header is correct, save it in smaller chunks or tiles."
        )


def resolve_axes(
    path: str,
    declared_axes: str,
    shape: Sequence[int],
    requested_axes: Sequence[str],
    default_axes: str | None = None,
    file_channel: str = "",
) -> str:
    """Assign a letter to each dimension of an array, inferring only what has one plausible reading.

    Parameters
    ----------
    path
        The array, for the error message.
    declared_axes
        The letters that its metadata give. Others than C, Z, T, Y and X stand for an unknown axis.
    shape
        Its shape.
    requested_axes
        The values of `--axes`. The one with the right number of letters overrides the metadata.
    default_axes
        The axes of the pipeline's three-dimensional files.
    file_channel
        The channel in the file's name, if any.

    Returns
    -------
    str
        One letter for each dimension, with T for those of length 1.

    Raises
    ------
    InputError
        If the axes are ambiguous.
    """
    axes_by_count = {len(axes): axes for axes in reversed(requested_axes)}
    if len(shape) in axes_by_count:
        return axes_by_count[len(shape)]
    dimensions = [dimension for dimension, length in enumerate(shape) if length > 1]
    letters = "".join(declared_axes[dimension] for dimension in dimensions)
    is_undeclared = not set(letters) & set("CZT")
    if len(dimensions) in axes_by_count:
        letters = axes_by_count[len(dimensions)]
    elif len(dimensions) == 2 and is_undeclared:
        letters = "YX"
    elif len(dimensions) == 3 and is_undeclared:
        lengths = [shape[dimension] for dimension in dimensions]
        # In a file named after its channels, such as DAPI-GFP, any other number of planes may be a z stack.
        if not file_channel or len(file_channel.split("-")) == min(lengths):
            letters = _infer_channel_axis(lengths) or default_axes or letters
    elif "C" not in letters:
        letters = letters.replace("S", "C")
    if not {"Y", "X"} <= set(letters) <= set("CZYX") or len(set(letters)) < len(letters):
        raise InputError(
            f"Cannot tell the axes of {path}, which has shape {tuple(shape)} and declares {declared_axes}. "
            "Name them with --axes, such as CYX, YXC, ZYX or ZCYX."
        )
    letter_by_dimension = dict(zip(dimensions, letters, strict=True))
    return "".join(letter_by_dimension.get(dimension, "T") for dimension in range(len(shape)))


def _infer_channel_axis(lengths: Sequence[int]) -> str | None:
    is_first_short = lengths[0] <= MAX_UNDECLARED_CHANNEL_COUNT
    is_last_short = lengths[-1] <= MAX_UNDECLARED_CHANNEL_COUNT
    if is_first_short == is_last_short:
        return None
    return "CYX" if is_first_short else "YXC"
