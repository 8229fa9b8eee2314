"""Small multi-channel structures, like organelles: each kind is a rigid arrangement of three stained elements."""

import numpy as np

from opscorrect.simulation.truth import CHANNELS, STRUCTURES

# Lengths are in pixels of a cell of the reference diameter.
_RADIUS = 4
_MAX_ELEMENT_OFFSET = 1.8
_ELEMENT_COUNT = 3
_ROTATION_COUNT = 24
_SPOT_PEAKS = np.array([2000, 4000, 2000, 3000])  # For each channel; about twice its cytoplasmic intensity.
_CANDIDATE_COUNT = 6


def _render_element(shape: int, positions: np.ndarray) -> np.ndarray:
    """Render a spot (0), a rod (1) or a ring (2) at complex `positions`. The three have similar sums of squares."""
    if shape == 0:
        return np.exp(-0.5 * (np.abs(positions) / 0.9) ** 2)
    if shape == 1:
        return 0.95 * np.exp(-0.5 * ((positions.real / 1.6) ** 2 + (positions.imag / 0.55) ** 2))
    return 0.55 * np.exp(-0.5 * ((np.abs(positions) - 1.7) / 0.45) ** 2)


def draw_templates(scale: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the kinds of structure, as (channel, kind, rotation, y, x) images magnified by `scale`."""
    radius = round(_RADIUS * scale)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1] / scale
    rotations = np.exp(2j * np.pi * np.arange(_ROTATION_COUNT) / _ROTATION_COUNT)
    positions = rotations[:, None, None] * (y + 1j * x)
    templates = np.zeros((len(CHANNELS), len(STRUCTURES), *positions.shape), np.float32)
    for kind in range(len(STRUCTURES)):
        for channel in rng.choice(len(CHANNELS), _ELEMENT_COUNT, replace=False):
            direction, orientation = np.exp(2j * np.pi * rng.random(2))
            offset = _MAX_ELEMENT_OFFSET * np.sqrt(rng.random()) * direction
            element = _render_element(int(rng.integers(3)), (positions - offset) * orientation)
            templates[channel, kind] = _SPOT_PEAKS[channel] * element
    return templates


def add_structures(
    fluorescence: np.ndarray,
    mask: np.ndarray,
    *,
    centers: np.ndarray,
    radii: np.ndarray,
    structure_counts: np.ndarray,
    templates: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Add `structure_counts[cell, kind]` structures to each cell in place, at random positions and rotations.

    A structure is centered in its cell's mask, within `radii` pixels of the cell's (y, x) in `centers`.
    """
    side = len(mask)
    radius = templates.shape[-1] // 2
    flat_indices = np.repeat(np.arange(structure_counts.size), structure_counts.ravel())
    cell_indices, kinds = np.divmod(flat_indices, structure_counts.shape[1])

    shape = (len(kinds), _CANDIDATE_COUNT)
    offsets = radii[cell_indices, None] * np.sqrt(rng.random(shape)) * np.exp(2j * np.pi * rng.random(shape))
    offsets[:, -1] = 0  # The center is always in the mask.
    rows = np.clip(centers[cell_indices, :1] + offsets.real.round().astype(int), 0, side - 1)
    columns = np.clip(centers[cell_indices, 1:] + offsets.imag.round().astype(int), 0, side - 1)
    first_valid = np.argmax(mask[rows, columns] == cell_indices[:, None] + 1, axis=1)

    padded_side = side + 2 * radius
    corners = (rows * padded_side + columns)[np.arange(len(kinds)), first_valid]
    window = np.arange(2 * radius + 1)
    pixel_indices = (corners[:, None, None] + window[:, None] * padded_side + window).ravel()
    rotations = rng.integers(_ROTATION_COUNT, size=len(kinds))
    for plane, channel_templates in zip(fluorescence, templates, strict=True):
        sums = np.bincount(pixel_indices, channel_templates[kinds, rotations].ravel(), padded_side**2)
        plane += sums.reshape(padded_side, padded_side)[radius:-radius, radius:-radius]
