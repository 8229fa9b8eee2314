"""Ground truth of the batch effects: how each well and tile converts fluorescence to pixel values."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opscorrect.simulation.render import REFERENCE_DIAMETER
from opscorrect.simulation.settings import Simulation
from opscorrect.simulation.truth import CHANNELS, TRAITS

_BACKGROUND = 400.0
_BLUR = 0.7  # Standard deviation of the point spread function, in pixels of a cell of `REFERENCE_DIAMETER`.
_GAMMA_PIVOT = np.float32(2000)  # The intensity that gamma leaves unchanged.
_BLEED_THROUGH = np.array([0, 0.04, 0.01, 0.01])  # By spectral distance between the two channels.
_MAX_BLEED_THROUGH = 0.5
_READ_NOISE_VARIANCE = 200
_SHOT_NOISE_GAIN = 2

# Standard deviations between wells: of logarithms, but for the traits and the drift.
_GAIN_SD = 0.2
_BACKGROUND_SD = 0.15
_TRAIT_SD = 0.08
_DRIFT_SD = 0.08
_BLUR_SD = 0.2
_GAMMA_SD = 0.07
_BLEED_THROUGH_SD = float(np.log(2))
_NOISE_SD = 0.225
_PLATE_TO_WELL_RATIO = 0.7

# Standard deviations of logarithms between tiles.
_LAMP_SD = 0.06
_CHANNEL_LAMP_SD = 0.02
_FOCUS_SD = 0.12

# Vignetting belongs to the microscope. Each channel's optical axis, as (y, x) in a tile that spans -1 to 1.
_OPTICAL_AXES = ((0.1, -0.05), (-0.1, 0.1), (0.05, 0.15), (-0.05, -0.1))


@dataclass(frozen=True)
class Well:
    """One well. Arrays have one row for each channel, except `morphology`, which has one for each trait."""

    plate: str
    row: str
    column: int
    half: int
    treated: bool
    gain: np.ndarray
    background: np.ndarray
    drift: np.ndarray
    blur: np.ndarray
    gamma: np.ndarray
    bleed_through: np.ndarray
    noise: np.ndarray
    morphology: np.ndarray

    @property
    def name(self) -> str:
        """The well's name on its plate, such as A1."""
        return f"{self.row}{self.column}"


@dataclass(frozen=True)
class Tile:
    """One tile. `lamp` multiplies each channel's illumination, and `focus` multiplies the well's blur."""

    well: Well
    index: int
    lamp: np.ndarray
    focus: float


def draw_wells(settings: Simulation, rng: np.random.Generator) -> list[Well]:
    """Draw the batch effects of every well. Those of one plate share a component."""
    column_count = int(np.ceil(np.sqrt(1.5 * settings.wells)))
    well_count = settings.plates * settings.wells
    channel_count = len(CHANNELS)

    def draw_deviations(deviation: float, *shape: int) -> np.ndarray:
        plate_values = np.repeat(rng.normal(size=(settings.plates, *shape)), settings.wells, axis=0)
        well_values = rng.normal(size=(well_count, *shape))
        return settings.well_effect * deviation * (_PLATE_TO_WELL_RATIO * plate_values + well_values)

    gain = np.exp(draw_deviations(_GAIN_SD, channel_count))
    background = _BACKGROUND * np.exp(draw_deviations(_BACKGROUND_SD, channel_count))
    morphology = draw_deviations(_TRAIT_SD, len(TRAITS))
    drift = settings.well_effect * _DRIFT_SD * rng.normal(size=(well_count, channel_count, 2))
    blur = _BLUR * np.exp(draw_deviations(settings.optics_effect * _BLUR_SD, channel_count))
    gamma = np.exp(draw_deviations(settings.optics_effect * _GAMMA_SD, channel_count))
    noise = np.exp(draw_deviations(settings.optics_effect * _NOISE_SD, channel_count))
    spectral_distance = np.abs(np.subtract.outer(np.arange(channel_count), np.arange(channel_count)))
    log_ratios = draw_deviations(settings.optics_effect * _BLEED_THROUGH_SD, channel_count, channel_count)
    bleed_through = np.minimum(_BLEED_THROUGH[spectral_distance] * np.exp(log_ratios), _MAX_BLEED_THROUGH)
    return [
        Well(
            plate=f"plate{index // settings.wells + 1}",
            row=chr(ord("A") + index % settings.wells // column_count),
            column=index % settings.wells % column_count + 1,
            half=2 * index // well_count,
            treated=settings.drug_effect > 0 and index % 2 == 1,
            gain=gain[index],
            background=background[index],
            drift=drift[index],
            blur=blur[index],
            gamma=gamma[index],
            bleed_through=bleed_through[index],
            noise=noise[index],
            morphology=morphology[index],
        )
        for index in range(well_count)
    ]


def draw_tiles(settings: Simulation, wells: list[Well], rng: np.random.Generator) -> list[Tile]:
    """Draw the lamp intensity and the focus of every tile."""
    tiles = []
    for well in wells:
        for index in range(settings.tiles_per_well):
            log_lamp = _LAMP_SD * rng.normal() + _CHANNEL_LAMP_SD * rng.normal(size=len(CHANNELS))
            focus = float(np.exp(settings.tile_effect * _FOCUS_SD * rng.normal()))
            tiles.append(Tile(well, index, np.exp(settings.tile_effect * log_lamp), focus))
    return tiles


def _multiply_outer(y_profile: np.ndarray, x_profile: np.ndarray) -> np.ndarray:
    return np.outer(y_profile.astype(np.float32), x_profile.astype(np.float32))


def acquire_image(fluorescence: np.ndarray, tile: Tile, settings: Simulation, rng: np.random.Generator) -> np.ndarray:
    """Convert a (channel, y, x) float32 array of fluorescence to the uint16 image that the camera records.

    In order: bleed-through, blur, gamma, gain and its drift across the well, background, lamp, vignetting and noise.
    """
    well = tile.well
    grid_side = int(np.ceil(np.sqrt(settings.tiles_per_well)))
    grid_row, grid_column = divmod(tile.index, grid_side)
    tile_axis = np.linspace(-1, 1, fluorescence.shape[-1])
    well_y = (2 * grid_row + 1 + tile_axis) / grid_side - 1
    well_x = (2 * grid_column + 1 + tile_axis) / grid_side - 1
    falloff = np.log1p(-settings.vignetting) / 2  # A corner is at a squared distance of 2.

    mixing = (np.eye(len(CHANNELS)) + well.bleed_through).astype(np.float32)
    image = np.empty(fluorescence.shape, np.uint16)
    for channel, (axis_y, axis_x) in enumerate(_OPTICAL_AXES):
        plane = np.einsum("c,cyx->yx", mixing[channel] / _GAMMA_PIVOT, fluorescence)
        blur = well.blur[channel] * tile.focus * settings.cell_size / REFERENCE_DIAMETER
        plane = ndimage.gaussian_filter(plane, blur, truncate=3)
        np.power(plane, np.float32(well.gamma[channel]), out=plane, where=plane > 0)
        drift_y, drift_x = well.drift[channel]
        plane *= _multiply_outer(_GAMMA_PIVOT * well.gain[channel] * np.exp(drift_y * well_y), np.exp(drift_x * well_x))
        plane += np.float32(well.background[channel])
        y_illumination = tile.lamp[channel] * np.exp(falloff * (tile_axis - axis_y) ** 2)
        plane *= _multiply_outer(y_illumination, np.exp(falloff * (tile_axis - axis_x) ** 2))
        deviation = np.float32(well.noise[channel]) * np.sqrt(_SHOT_NOISE_GAIN * plane + _READ_NOISE_VARIANCE)
        plane += deviation * rng.standard_normal(plane.shape, np.float32)
        image[channel] = np.clip(plane, 0, np.iinfo(np.uint16).max)
    return image
