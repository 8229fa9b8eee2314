"""Gives all the images of a screen the same channels, in the same order."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opscorrect.errors import InputError, format_names
from opscorrect.io.images import Channel, Image, has_channel_names
from opscorrect.screen.masks import MASK_WORDS, is_label_image
from opscorrect.screen.source import Source

_MASK_NAME = re.compile(rf"(?:(?:{MASK_WORDS})[ _.-]*)*(?:masks?|labels?|seg\w*|objects?)[ _.-]*\w*", re.IGNORECASE)


def match_channels(images: list[Image], source: Source, channel_order: Sequence[str] = ()) -> list[Image]:
    """Select the same stains in every image: by name where both images have names, and otherwise by position.

    Parameters
    ----------
    images
        The images of a screen.
    source
        Its `channel_names` name unnamed channels, and its `channels` select among all.
    channel_order
        The channels of a trained run. If the images have them, they are selected in that order.

    Returns
    -------
    list of Image
        The images with the selected channels.

    Raises
    ------
    InputError
        If the images have different stains, or the order of some cannot be known.
    """
    if not source.channels:
        images = _drop_mask_channels(images)
    if source.channel_names:
        images = _apply_channel_names(images, source.channel_names, is_new_screen=bool(channel_order))
    named_images = [image for image in images if has_channel_names(image.names)]
    common_names = Counter(tuple(image.names) for image in named_images or images).most_common(1)[0][0]
    reference = next(image for image in images if tuple(image.names) == common_names)
    if len(named_images) < len(images):
        _check_single_order(named_images, images, reference)
    selected = _select_reference_channels(reference, source.channels, channel_order)
    return [replace(image, channels=_match_image(image, reference, selected, source.channels)) for image in images]


def _drop_mask_channels(images: list[Image]) -> list[Image]:
    """Drop channels that are named like a mask and hold labels."""
    examples = {channel.name: channel for image in reversed(images) for channel in image.channels}
    mask_names = {
        name
        for name, channel in examples.items()
        if _MASK_NAME.fullmatch(name) and is_label_image(channel.planes[0], channel.index)
    }
    if not mask_names:
        return images
    return [image.select_channels([name for name in image.names if name not in mask_names]) for image in images]


def _apply_channel_names(images: list[Image], names: Sequence[str], is_new_screen: bool) -> list[Image]:
    are_named = all(has_channel_names(image.names) for image in images)
    if are_named and not is_new_screen and _fold_names(images[0].names) != _fold_names(names):
        raise InputError(
            f"--channel-names {','.join(names)} is for channels without names, but {images[0].path} names its "
            f"channels {format_names(images[0].names)}. Select among those with --channels."
        )
    results = []
    for image in images:
        if not has_channel_names(image.names):
            if len(image.channels) != len(names):
                raise InputError(
                    f"--channel-names gives {len(names)} names ({format_names(names)}), but {image.path} has "
                    f"{len(image.channels)} channels. Name every channel, in the order of the files."
                )
            channels = (replace(channel, name=name) for channel, name in zip(image.channels, names, strict=True))
            image = replace(image, channels=tuple(channels))
        results.append(image)
    return results


def _fold_names(names: Sequence[str]) -> list[str]:
    return [name.casefold() for name in names]


def _check_single_order(named_images: list[Image], images: list[Image], reference: Image) -> None:
    """Refuse to match unnamed channels by position if the named images do not agree on one order."""
    other = next((image for image in named_images if _fold_names(image.names) != _fold_names(reference.names)), None)
    if other:
        unnamed = next(image for image in images if not has_channel_names(image.names))
        raise InputError(
            f"{reference.path} has the channels {format_names(reference.names)} and {other.path} has "
            f"{format_names(other.names)}, so the order in {unnamed.path}, which names none, is unknown. Give it with "
            "--channel-names."
        )


def _select_reference_channels(
    reference: Image, selectors: Sequence[str], channel_order: Sequence[str]
) -> tuple[Channel, ...]:
    selected = reference.select_channels(selectors).channels
    run_channels = tuple(filter(None, map(reference.find_channel, channel_order)))
    if not channel_order or len(run_channels) < len(channel_order):
        return selected
    # Positions that selected the run's stains in its training screen may hold other stains here.
    is_selected_by_name = has_channel_names(channel_order) and not has_channel_names(selectors)
    return run_channels if is_selected_by_name or set(run_channels) == set(selected) else selected


def _match_image(
    image: Image, reference: Image, selected: tuple[Channel, ...], selectors: Sequence[str]
) -> tuple[Channel, ...]:
    """Return the channels of `image` that correspond to the channels `selected` of `reference`."""
    has_same_count = len(image.channels) == len(reference.channels)
    are_named = has_channel_names(image.names) and has_channel_names(reference.names)
    attribute = "name" if are_named else "alias"
    channels_by_name = {getattr(channel, attribute).casefold(): channel for channel in image.channels}
    matches = [channels_by_name.get(getattr(channel, attribute).casefold()) for channel in selected]
    if not all(matches) and has_same_count:
        by_position = [image.channels[reference.channels.index(channel)] for channel in selected]
        if are_named:
            # With --channels by position, the user declares that differently named channels are the same stains.
            has_moved = any(
                match not in (None, channel) or (match is None and reference.find_channel(channel.name))
                for match, channel in zip(matches, by_position, strict=True)
            )
            is_positional = bool(selectors) and not has_channel_names(selectors) and not has_moved
        else:
            is_positional = 1 in (len(image.arrays), len(reference.arrays))
        if is_positional:
            matches = [*by_position]
    if not all(matches) or not (has_same_count or selectors):
        raise InputError(
            f"{image.path} has the channels {format_names(image.names)}, but {reference.path} has "
            f"{format_names(reference.names)}. Restore the file if it is damaged or one is missing, or choose shared "
            "channels with --channels. If they are the same stains under other names, give their indices there."
        )
    return tuple(
        replace(match, name=channel.name) if not match.is_named else match
        for match, channel in zip(matches, selected, strict=True)
        if match
    )
