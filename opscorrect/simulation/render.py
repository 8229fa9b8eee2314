"""Renders the fluorescence of a tile of cells from their traits.

Shapes are computed first, as a label image. Each stain is then a function of a pixel's position in its cell, so the
work is a few array operations for each pixel, whatever the number of cells. Positions are complex numbers relative to
the nucleus, and lengths are in pixels of a cell of `REFERENCE_DIAMETER`.
"""

from functools import cache

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from opscorrect.simulation.structures import add_structures
from opscorrect.simulation.truth import CHANNELS, TRAITS, CellSample

REFERENCE_DIAMETER = 26.0

_TEXTURE_SIDE = 512
_TEXTURE_OVERSAMPLING = 4
_MAX_CELL_RADIUS = 25
_PIXELS_PER_CHUNK = 100_000
_ROWS_PER_CHUNK = 64
_REPULSION_STEPS = 12
_STRUCTURE_RADIUS_FRACTION = 0.85


@cache
def _create_texture(row_sigma: float, column_sigma: float) -> np.ndarray:
    """Create smooth periodic noise of unit variance, which each cell reads at a random offset."""
    rng = np.random.default_rng([int(10 * row_sigma), int(10 * column_sigma)])
    noise = rng.normal(size=(_TEXTURE_SIDE, _TEXTURE_SIDE))
    noise = ndimage.gaussian_filter(noise, (row_sigma, column_sigma), mode="wrap")
    return (noise / noise.std()).astype(np.float32).ravel()


def _antialias_edge(signed_distance: np.ndarray) -> np.ndarray:
    return np.clip(0.5 + signed_distance, 0, 1)


def _draw_nucleus_centers(count: int, side: int, diameter: float, rng: np.random.Generator) -> np.ndarray:
    """Draw (y, x) positions uniformly, then repel them until the nuclei no longer overlap."""
    points = rng.uniform(0, side, (count, 2))
    spacing = 0.76 * diameter
    for _ in range(_REPULSION_STEPS):
        first, second = KDTree(points, boxsize=side).query_pairs(spacing, output_type="ndarray").T
        difference = (points[first] - points[second] + side / 2) % side - side / 2
        distance = np.linalg.norm(difference, axis=1, keepdims=True) + 1e-6
        displacement = 0.6 * (spacing - distance) * difference / distance
        np.add.at(points, first, displacement)
        np.subtract.at(points, second, displacement)
        points = points % side % side  # The first modulo rounds a tiny negative value up to `side`.
    margin = 0.15 * diameter
    return (margin + points * (1 - 2 * margin / side)).astype(np.int64)


class _CellGeometry:
    """Shape parameters of the cells of a tile. Rotations are complex numbers of modulus 1."""

    def __init__(self, traits: np.ndarray, rng: np.random.Generator) -> None:
        count = len(traits)

        def draw_rotations() -> np.ndarray:
            return np.exp(2j * np.pi * rng.random(count)).astype(np.complex64)

        self.traits = dict(zip(TRAITS, np.clip(traits, -4, 4).T, strict=True))
        self.rotation = draw_rotations()
        self.third_harmonic_phase = draw_rotations()
        self.fifth_harmonic_phase = draw_rotations()
        self.centrosome_direction = draw_rotations()
        # Cells late in the cycle are larger and have more DNA.
        self.cycle = rng.choice(np.array([-0.4, 0.3, 1], np.float32), count, p=[0.55, 0.25, 0.2])
        self.radius = 13.5 * self.compute_multiplier("cell_area", 0.12) * (1 + 0.08 * self.cycle)
        self.elongation = 1 + 0.22 * self.compute_multiplier("cell_elongation", 0.45)
        self.lobe_amplitude = 0.08 * self.compute_multiplier("cell_lobes", 0.35)
        self.nucleus_radius = 5.8 * self.compute_multiplier("nucleus_area", 0.1) * (1 + 0.1 * self.cycle)
        self.nucleus_elongation = 1 + 0.13 * self.compute_multiplier("nucleus_elongation", 0.45)
        nucleus_axis = 1 + 0.5 * draw_rotations()
        self.nucleus_rotation = nucleus_axis / np.abs(nucleus_axis)
        self.nucleus_offset = 1.8 * self.compute_multiplier("nucleus_offset", 0.4) * draw_rotations()
        fiber_angle = 0.7 * self.compute_multiplier("actin_fibre_alignment", -0.5)
        self.fiber_rotation = np.exp(1j * fiber_angle * np.sign(self.centrosome_direction.real))
        self.texture_origin = rng.integers(0, _TEXTURE_SIDE, (2, count), dtype=np.int32)

    def compute_multiplier(self, trait: str, log_deviation: float) -> np.ndarray:
        """Convert a trait to a log-normal multiplier for each cell."""
        return np.exp(log_deviation * self.traits[trait])

    def compute_relative_radius(self, cell_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return 0 at the center of a cell and 1 on the outline that it would have without neighbors."""
        positions = positions * self.rotation[cell_indices] - self.nucleus_offset[cell_indices]
        elongation = self.elongation[cell_indices]
        positions = positions.real / elongation + 1j * (positions.imag * elongation)
        distance = np.abs(positions) + 1e-3
        direction = positions / distance
        third_harmonic = direction * direction * direction
        lobes = (third_harmonic * self.third_harmonic_phase[cell_indices]).real
        lobes += 0.6 * (third_harmonic * direction * direction * self.fifth_harmonic_phase[cell_indices]).real
        return distance / (self.radius[cell_indices] * (1 + self.lobe_amplitude[cell_indices] * lobes))


def _compute_mask(geometry: _CellGeometry, centers: np.ndarray, side: int, scale: float) -> np.ndarray:
    """Assign each pixel to the nearest nucleus among the cells whose outline covers it."""
    radius = int(_MAX_CELL_RADIUS * scale)
    rows, columns = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    in_disk = rows**2 + columns**2 <= radius**2
    rows = rows[in_disk]
    columns = columns[in_disk]
    positions = ((rows + 1j * columns) / scale).astype(np.complex64)
    # A key has the squared distance in its high 32 bits and the label in its low 32 bits.
    distance_keys = (rows**2 + columns**2).astype(np.int64) << 32
    unassigned = np.iinfo(np.int64).max
    padded_side = side + 2 * radius
    keys = np.full(padded_side**2, unassigned)
    center_indices = (centers[:, 0] + radius) * padded_side + centers[:, 1] + radius
    pixel_offsets = rows * padded_side + columns
    for chunk in np.array_split(np.arange(len(centers)), 1 + len(centers) * len(positions) // _PIXELS_PER_CHUNK):
        is_covered = geometry.compute_relative_radius(chunk[:, None], positions) < 1
        is_covered |= np.abs(positions) < 1.2 * geometry.nucleus_radius[chunk, None]
        chunk_indices, pixels = np.nonzero(is_covered)
        cell_indices = chunk[chunk_indices]
        cell_keys = distance_keys[pixels] + cell_indices + 1
        np.minimum.at(keys, center_indices[cell_indices] + pixel_offsets[pixels], cell_keys)
    keys = keys.reshape(padded_side, padded_side)[radius:-radius, radius:-radius]
    return np.where(keys == unassigned, 0, keys).astype(np.uint32)


def _compute_stains(
    geometry: _CellGeometry, cell_indices: np.ndarray, positions: np.ndarray, border: np.ndarray
) -> list[np.ndarray]:
    """Compute the four stains at some pixels, from each one's cell, position and proximity to the cell's border."""
    origin = geometry.texture_origin[:, cell_indices]

    def get_multiplier(trait: str, log_deviation: float) -> np.ndarray:
        return geometry.compute_multiplier(trait, log_deviation)[cell_indices]

    def get_trait(trait: str) -> np.ndarray:
        return geometry.traits[trait][cell_indices]

    def sample_texture(row_sigma: float, column_sigma: float, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        rows = (np.floor(_TEXTURE_OVERSAMPLING * y).astype(np.int32) + origin[0]) & (_TEXTURE_SIDE - 1)
        columns = (np.floor(_TEXTURE_OVERSAMPLING * x).astype(np.int32) + origin[1]) & (_TEXTURE_SIDE - 1)
        texture = _create_texture(_TEXTURE_OVERSAMPLING * row_sigma, _TEXTURE_OVERSAMPLING * column_sigma)
        return texture[rows * _TEXTURE_SIDE + columns]

    rotated = positions * geometry.rotation[cell_indices]
    y = rotated.real
    x = rotated.imag
    in_nucleus_frame = rotated * geometry.nucleus_rotation[cell_indices]
    elongation = geometry.nucleus_elongation[cell_indices]
    radius = geometry.nucleus_radius[cell_indices]
    depth = np.sqrt((in_nucleus_frame.real / elongation) ** 2 + (in_nucleus_frame.imag * elongation) ** 2) / radius
    nucleus = _antialias_edge((1 - depth) * radius)
    nucleus_thickness = nucleus * np.sqrt(np.clip(1.15 - 0.6 * depth**2, 0, None))
    relative_radius = geometry.compute_relative_radius(cell_indices, positions)
    thickness = np.clip(1.15 - relative_radius**2, 0.15, 1) * (1 - 0.6 * border)
    cytoplasm = thickness * (1 - 0.7 * nucleus)

    nucleoli = _antialias_edge(2 * (sample_texture(1.3, 1.3, y, x) - 1.2 + 0.4 * get_trait("nucleoli")))
    nucleoli *= depth < 0.75
    dna = 5000 * get_multiplier("dna_level", 0.14) * (1 + 0.15 * geometry.cycle[cell_indices]) * nucleus_thickness
    dna *= 1 + 0.13 * get_multiplier("chromatin_texture", 0.4) * sample_texture(0.7, 0.7, y, x)
    dna *= 1 + 0.3 * get_multiplier("nuclear_rim", 0.45) * np.minimum(depth, 1) ** 4

    from_centrosome = rotated - 0.9 * radius * geometry.centrosome_direction[cell_indices]
    distance = np.abs(from_centrosome)
    microtubules = sample_texture(4, 0.6, distance, np.angle(from_centrosome) * np.float32(32 / np.pi))
    tubulin = 1 + 0.9 * get_multiplier("tubulin_perinuclear", 0.45) * np.exp(-4 * (depth - 1.15) ** 2)
    tubulin += 0.9 * get_multiplier("tubulin_polarity", 0.5) * np.exp(-(distance**2) / 18)
    tubulin *= 1 + 0.18 * get_multiplier("tubulin_fibres", 0.4) * microtubules * np.minimum(distance / 5, 1)

    foci = np.clip(sample_texture(0.8, 0.8, x, y) - 1.6 + 0.35 * get_trait("gh2ax_foci"), 0, 1)
    gh2ax = nucleus_thickness * (700 * get_multiplier("gh2ax_level", 0.25) + 4000 * foci) * (1 - 0.5 * nucleoli)

    in_fiber_frame = rotated * geometry.fiber_rotation[cell_indices]
    stress_fibers = np.clip(sample_texture(7, 0.6, in_fiber_frame.real, in_fiber_frame.imag), 0, None)
    puncta = np.clip(sample_texture(0.9, 0.9, y, x) - 2 + 0.35 * get_trait("actin_puncta"), 0, 1)
    actin = thickness * (1 - 0.3 * nucleus) * (1 + 0.55 * get_multiplier("actin_fibres", 0.45) * stress_fibers)
    actin += 1.1 * get_multiplier("actin_cortex", 0.35) * border * (1 + 0.3 * sample_texture(2, 2, y, x)) + 3 * puncta
    return [
        dna * (1 - 0.6 * nucleoli) + 80 * thickness,
        2200 * get_multiplier("tubulin_level", 0.18) * cytoplasm * tubulin,
        gh2ax + 220 * get_multiplier("gh2ax_cytoplasm", 0.35) * cytoplasm,
        1500 * get_multiplier("actin_level", 0.18) * actin,
    ]


def render_fluorescence(
    sample: CellSample, side: int, diameter: float, templates: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Render a (channel, y, x) float32 tile and its label mask, in which cell i of `sample` has label i + 1.

    With `templates` of None, the cells have no small structures.
    """
    scale = diameter / REFERENCE_DIAMETER
    geometry = _CellGeometry(sample.traits, rng)
    centers = _draw_nucleus_centers(len(sample.traits), side, diameter, rng)
    mask = _compute_mask(geometry, centers, side, scale)
    outline = np.zeros(mask.shape, np.float32)
    for lines, labels in ((outline, mask), (outline.T, mask.T)):
        differs = labels[1:] != labels[:-1]
        lines[1:][differs] = lines[:-1][differs] = 1
    border = np.minimum(scale * ndimage.gaussian_filter(outline, 0.8 * scale), 1)

    fluorescence = np.zeros((len(CHANNELS), side, side), np.float32)
    for first_row in range(0, side, _ROWS_PER_CHUNK):
        rows, columns = np.nonzero(mask[first_row : first_row + _ROWS_PER_CHUNK])
        rows += first_row
        cell_indices = mask[rows, columns].astype(np.intp) - 1
        offsets = rows - centers[cell_indices, 0] + 1j * (columns - centers[cell_indices, 1])
        positions = (offsets / scale).astype(np.complex64)
        fluorescence[:, rows, columns] = _compute_stains(geometry, cell_indices, positions, border[rows, columns])
    np.maximum(fluorescence, 0, out=fluorescence)
    if templates is not None:
        add_structures(
            fluorescence,
            mask,
            centers=centers,
            radii=_STRUCTURE_RADIUS_FRACTION * scale * geometry.radius,
            structure_counts=sample.structure_counts,
            templates=templates,
            rng=rng,
        )
    return fluorescence, mask
