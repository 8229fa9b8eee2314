"""A field of view: the files that hold it, its channels and its segmentation masks."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from opscorrect.errors import InputError, format_names
from opscorrect.io.arrays import Array, PixelSize
from opscorrect.outputs import compute_fingerprint

BLOCK_SIZE = 4096
"""A larger image is read in squares of this side."""
_POSITIONAL_NAME = re.compile(r"((c|ch|channel|w|wavelength)[ _:-]?)?\d+([_:]\d+)?", re.IGNORECASE)


class ImageFile(NamedTuple):
    """One file of an image, or the image's group in a store.

    Attributes
    ----------
    channel
        The channel that the file's name or the table gives it, or "". Files of one channel are z planes.
    series, frame
        The image within a file of several, and the one plane of it to use.
    stain
        The channel's name according to an index file.
    """

    channel: str
    path: str
    series: int | None = None
    frame: int | None = None
    stain: str = ""


@dataclass(frozen=True)
class ImageLocation:
    """An image whose header has not been read.

    Attributes
    ----------
    plates
        The possible names of its plate, the most certain first. Unless `is_plate_declared`, they are the names of
        its directories.
    well_candidates, tile_candidates
        Where the storage does not determine the name, its value under each possible scheme, or None where a scheme
        does not apply. The last two schemes differ only in counting from 0 or from 1.
    masks
        Its segmentation masks, in order of preference.
    """

    files: tuple[ImageFile, ...]
    plates: tuple[str, ...] = ()
    is_plate_declared: bool = False
    well: str | None = None
    tile: str | None = None
    in_store: bool = False
    masks: tuple[str, ...] = ()
    channel_names: tuple[str, ...] = ()
    axes: str | None = None
    pixel_size: PixelSize | None = None
    well_candidates: tuple[str | None, ...] = ()
    tile_candidates: tuple[str | None, ...] = ()

    @property
    def path(self) -> str:
        return self.files[0].path


def format_well_name(row: int, column: int) -> str:
    """Return a name such as A1 for the zero-based `row` and `column`. Rows after Z are AA, AB and so on."""
    prefix = chr(ord("A") + row // 26 - 1) if row >= 26 else ""
    return f"{prefix}{chr(ord('A') + row % 26)}{column + 1}"


@dataclass(frozen=True)
class Channel:
    """Channel `index` of each array in `planes`, which are projected by their maximum.

    `alias` is the name that the channel has without metadata, such as c0 or ch1.
    """

    name: str
    planes: tuple[Array, ...]
    index: int
    alias: str

    @property
    def is_named(self) -> bool:
        """Whether `name` identifies a stain, rather than a position."""
        return is_stain_name(self.name)


def is_stain_name(name: str) -> bool:
    # A bare number of three digits is a wavelength.
    return bool(name) and (not _POSITIONAL_NAME.fullmatch(name) or bool(re.fullmatch(r"(ch)?[3-9]\d\d", name)))


def has_channel_names(channels: Sequence[str]) -> bool:
    """Return whether any of the names `channels` identifies a stain."""
    return any(map(is_stain_name, channels))


def build_channels(array: Array, file: ImageFile) -> list[Channel]:
    """Name the channels of `array`: by a stain in the file's name, else by its metadata, else by position."""
    count = array.get_length("C")
    stem = f"ch{file.channel}" if file.channel.isdigit() else file.channel
    if file.frame is not None and count > 1:
        if file.frame >= count:
            raise InputError(f"The table names plane {file.frame} of {file.path}, which has {count} planes.")
        return [Channel(stem, (array,), file.frame, stem)]
    if not stem:
        aliases = [f"c{index}" for index in range(count)]
    else:
        aliases = [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
    names = [name.strip() for name in ((file.stain,) if file.stain else array.names)]
    are_distinct = len({name.casefold() for name in names if name}) == len(names) == count
    if not are_distinct or (stem and (is_stain_name(stem) or not has_channel_names(names))):
        names = aliases
    return [Channel(name, (array,), index, aliases[index]) for index, name in enumerate(names)]


@dataclass(frozen=True)
class Mask:
    """A label image. `scale` is the number of image pixels that one of its pixels spans, along y and x."""

    array: Array
    scale: tuple[float, float]


@dataclass(frozen=True)
class Image:
    """The channels of a field of view, and the masks that cover it, in order of preference."""

    channels: tuple[Channel, ...]
    masks: tuple[Mask, ...] = ()
    pixel_size: PixelSize | None = None

    @classmethod
    def from_channels(cls, channels: Iterable[Channel], pixel_size: PixelSize | None = None) -> "Image":
        """Build an image in which channels with one alias are z planes of one channel."""
        channels_by_alias: dict[str, Channel] = {}
        for channel in channels:
            earlier = channels_by_alias.get(channel.alias)
            channels_by_alias[channel.alias] = (
                replace(earlier, planes=earlier.planes + channel.planes) if earlier else channel
            )
        merged = list(channels_by_alias.values())
        if len({channel.name.casefold() for channel in merged}) < len(merged):
            merged = [replace(channel, name=channel.alias) for channel in merged]
        image = cls(tuple(merged))
        for array in image.arrays:
            if array.plane_shape != image.shape:
                raise InputError(
                    f"{array.path} has the size {array.plane_shape} and {image.path} has {image.shape}, but they are "
                    "taken as one tile. Exclude the one that is not a stain with --pattern."
                )
        declared_size = next((array.pixel_size for array in image.arrays if array.pixel_size), None)
        return replace(image, pixel_size=pixel_size or declared_size)

    @property
    def path(self) -> str:
        return self.channels[0].planes[0].path

    @property
    def names(self) -> list[str]:
        return [channel.name for channel in self.channels]

    @property
    def stamp_names(self) -> list[str]:
        """The channel names as they enter fingerprints, which hold the alias of a channel in a file of its own."""
        return [channel.name if re.fullmatch(r"c\d+", channel.alias) else channel.alias for channel in self.channels]

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels[0].planes[0].plane_shape

    @property
    def arrays(self) -> list[Array]:
        return list(dict.fromkeys(array for channel in self.channels for array in channel.planes))

    @property
    def mask(self) -> Array | None:
        return self.masks[0].array if self.masks else None

    @property
    def z_plane_count(self) -> int:
        return max(sum(array.get_length("Z") for array in channel.planes) for channel in self.channels)

    def find_channel(self, selector: str) -> Channel | None:
        """Return the channel with the name or alias `selector`, in any letter case, or with that index from 0."""
        channels = {str(index): channel for index, channel in enumerate(self.channels)}
        channels |= {channel.alias.casefold(): channel for channel in self.channels}
        channels |= {channel.name.casefold(): channel for channel in self.channels}
        return channels.get(selector.casefold())

    def select_channels(self, selectors: Sequence[str]) -> "Image":
        """Return the image with the channels that `selectors` name, in that order; with all if it is empty."""
        channels = []
        for selector in selectors:
            channel = self.find_channel(selector)
            if channel is None:
                raise InputError(
                    f"{self.path} has no channel {selector}. --channels takes {format_names(self.names, 20)}, or "
                    f"indices from 0 to {len(self.channels) - 1}."
                )
            channels.append(channel)
        return replace(self, channels=tuple(channels)) if channels else self

    def read(self, rows: slice, columns: slice) -> list[np.ndarray]:
        """Read a region of each channel. Each array is read once."""
        regions = {}
        for array in self.arrays:
            indices = sorted({channel.index for channel in self.channels if array in channel.planes})
            regions[array] = dict(zip(indices, array.read(rows, columns, indices), strict=True))
        return [
            reduce(np.maximum, (regions[array][channel.index] for array in channel.planes)) for channel in self.channels
        ]

    def compute_stamp(self, include_masks: bool) -> str:
        """Return a fingerprint that changes with the image's files and with the planes that are selected in them."""
        arrays = self.arrays + [mask.array for mask in self.masks if include_masks]
        selection: list[object] = [
            (name, channel.index, channel.planes[0].axes)
            for name, channel in zip(self.stamp_names, self.channels, strict=True)
        ]
        selection += [(array.series, array.pages) for array in arrays if array.series or array.pages]
        return compute_fingerprint(selection, [array.compute_stamp() for array in arrays])
