"""Recognises derived copies of an image, such as `DAPI_corrected` beside `DAPI`, by their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from opscorrect.io.images import ImageLocation

_DERIVED_WORDS = (
    r"(?:illum(?:ination)?[_-]?)?corr(?:ected)?|illum|aligned|registered|rescaled|resized|scaled|norm(?:ali[sz]ed)?|"
    r"bg[_-]?sub(?:tracted)?|flat(?:field)?|denoised|deconv(?:olved)?|smoothed|enhanced|filtered|processed|mip|"
    r"max(?:[_-]?proj(?:ection)?)?|copy|backup|8[_-]?bit|downsampled"
)
_DERIVED_SUFFIX = re.compile(rf"(?:[ _.-]+(?:{_DERIVED_WORDS})| ?\(\d+\))+$", re.IGNORECASE)
_DERIVED_PREFIX = re.compile(rf"^(?i:{_DERIVED_WORDS})(?:[ _-]+|(?=[A-Z]))")
_ORIGINAL_AFFIX = re.compile(r"^(?i:orig(?:inal)?|raw)(?:[ _-]+|(?=[A-Z]))|[ _.-]+(?i:orig(?:inal)?|raw)$")
_SUFFIXED_NUMBER = re.compile(r"(\d+)[ _.-]+[a-z].*", re.IGNORECASE)


def get_original_name(name: str) -> str:
    """Return `name` without a suffix that marks a derived copy, such as `_illum_corr` or `_mip`."""
    return _DERIVED_SUFFIX.sub("", name) or name


def is_derived_name(file_name: str) -> bool:
    stem = re.sub(r"(\.ome)?\.\w+$", "", file_name)
    return get_original_name(stem) != stem


def drop_derived_channels(locations: list[ImageLocation], requested_channels: Sequence[str]) -> list[ImageLocation]:
    """Drop the files of each channel that is a derived copy of another, unless `requested_channels` names it."""
    channels = {file.channel for location in locations for file in location.files}
    originals = set()
    copies = defaultdict(list)
    for channel in channels:
        suffixed_number = _SUFFIXED_NUMBER.fullmatch(channel)
        original = suffixed_number[1] if suffixed_number else _DERIVED_PREFIX.sub("", get_original_name(channel))
        if original == channel:
            originals.add(_ORIGINAL_AFFIX.sub("", channel).casefold())
        else:
            copies[_ORIGINAL_AFFIX.sub("", original).casefold()].append(channel)
    requested = {name.casefold() for name in requested_channels}
    dropped = {channel for name in originals for channel in copies[name] if channel.casefold() not in requested}
    if not dropped:
        return locations
    return [
        replace(location, files=tuple(file for file in location.files if file.channel not in dropped) or location.files)
        for location in locations
    ]
