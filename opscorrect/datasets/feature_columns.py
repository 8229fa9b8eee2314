"""Tell a table's measurements of morphology from its ids, coordinates and metadata."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.joins import hash_row_keys
from opscorrect.io.delimited import normalize_column_name

# These expressions are searched in the output of `_split_name`.
_METADATA_NAME = re.compile(
    r"_(metadata|parent|(image|object|table)_?(number|num)|unnamed|file_?name|path_?name|execution_?time"
    r"|module_?error|md5_?digest|barcode[a-z]*|channels_min)s?_|closestobjectnumber_|^_q_"
    r"|_(location|centroid|cent(er|re)_?mass|bounding_?box[a-z]*|bbox|bounds)_|_cent(er|re)_[xyzrc]_|_feret_[rc][01]_"
)
_MEASUREMENT_NAME = re.compile(r"_(intensity|texture|granularity|correlation|distribution|area_?shape|neighbors)_")
_POSSIBLE_METADATA_NAME = re.compile(
    # Ids and the experimental design.
    r"_(id|uid|uuid|(?<!shape_)index|idx|label|group|plate|well|tile|site|field|fov|row|col|column|batch|rep|replicate"
    r"|donor|date|time|timepoint|day|dose|concentration|class(?!_i+_)|cluster|split|fold|pixel_size)s?_"
    r"|^_cell_(\d|phenotype|sbs|number|num)_$"
    # Positions.
    r"|_(coords?|coordinates?|position|pos|global|stage|cx|cy)_|^_[ij]_\d_$|^_[xyzij](_[a-z]+)?_$"
    r"|^_distance_$|^_(cells?|nucle(us|i)|cytoplasm|object|image|local|pixel|offset|shift)_[xyzij]_$"
    # What was sequenced, and how well.
    r"|_(gene|guide|sg_?rna|reads?|umis?|mapped|matched[a-z]*|phred|quality|qc|peak|confidence|recomb)_"
)
_STATISTIC_NAME = re.compile(r"_(area|mean|median|std|sum|int|max|min|perimeter|volume|angle|orientation|phase)_")
_PARTNER_AXES = {"x": "y", "y": "x", "z": "x", "i": "j", "j": "i"}
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})|(?<=^[XY])(?=[A-Z][a-z])")

_MAX_SAMPLE_SIZE = 5000
_SAMPLE_BLOCK_COUNT = 10
_MIN_SAMPLE_SIZE = 100
_MIN_COORDINATE_RANGE = 200
_MAX_UNIFORM_DISTANCE = 0.08  # Kolmogorov-Smirnov. Positions in a round well give 0.06, and a normal sample 0.2.
_MIN_POSITION_CORRELATION = 0.98
_MIN_EXPECTED_TIE_COUNT = 10


def _split_name(name: str) -> str:
    """Return the words of a name in lower case, with an underscore before and after each. Digits stay attached."""
    words = normalize_column_name(_CAMEL_CASE_BOUNDARY.sub("_", name))
    return "_" + re.sub(r"[\W_]+", "_", words).strip("_") + "_"


def select_morphology_names(names: Sequence[str], all_names: Collection[str] = ()) -> list[str]:
    """Select the names that may be measurements of morphology.

    Parameters
    ----------
    names
        The candidate columns.
    all_names
        The table's other columns. A name that ends in an axis is a coordinate if the other axis has a column too, so
        `spot_x` beside `spot_y` is dropped and the stain `gH2A_X` is kept.

    Returns
    -------
    The selected names, in order.
    """
    known_words = set(map(_split_name, (*names, *all_names)))

    def is_morphology(words: str) -> bool:
        if _METADATA_NAME.search(words):
            return False
        if _MEASUREMENT_NAME.search(words):
            return True
        stem, _, last_word = words[:-1].rpartition("_")
        has_partner_axis = last_word in _PARTNER_AXES and f"{stem}_{_PARTNER_AXES[last_word]}_" in known_words
        return not has_partner_axis and not _POSSIBLE_METADATA_NAME.search(words)

    return [name for name in names if is_morphology(_split_name(name))]


def is_measurement_name(name: str) -> bool:
    """Test whether a name plainly denotes a measurement, such as an area or an intensity."""
    words = _split_name(name)
    return bool(_MEASUREMENT_NAME.search(words) or _STATISTIC_NAME.search(words))


def match_columns(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Select the `names` that equal one of `patterns`, or match it as a glob in any letter case."""
    globs = list(map(normalize_column_name, patterns))
    return [
        name for name in names if name in patterns or any(fnmatchcase(normalize_column_name(name), g) for g in globs)
    ]


def find_metadata_by_values(values: np.ndarray, names: Sequence[str], cell_table: pd.DataFrame) -> dict[str, str]:
    """Find the columns whose values show that they are not measurements of single cells.

    Parameters
    ----------
    values
        The (cell, column) values, in the table's order.
    names
        The columns' names.
    cell_table
        The cells, with every role.

    Returns
    -------
    What each such column is. A finding that applies to most columns is taken for a property of the features.
    """
    if len(values) < _MIN_SAMPLE_SIZE:
        return {}
    block_size = _MAX_SAMPLE_SIZE // _SAMPLE_BLOCK_COUNT
    starts = np.linspace(0, max(0, len(values) - block_size), _SAMPLE_BLOCK_COUNT).astype(int)
    rows = np.unique(np.minimum(starts[:, None] + np.arange(block_size), len(values) - 1))
    sample = pd.DataFrame(values[rows], dtype=np.float64)
    sampled_cells = cell_table.iloc[rows].reset_index(drop=True)
    tiles = pd.factorize(hash_row_keys(sampled_cells, list(LOCATION_KEYS)))[0]
    spread_rows = np.unique(np.linspace(0, len(values) - 1, _MAX_SAMPLE_SIZE).astype(int))
    has_other_name = ~np.array([is_measurement_name(name) for name in names])
    findings = {
        "a coordinate or an id": _mark_uniform_columns(values[spread_rows], has_other_name),
        "a coordinate": _mark_position_columns(sample, sampled_cells[["y", "x"]], tiles),
        "an id": _mark_id_columns(sample, tiles) & has_other_name,
        "constant in each image": _mark_image_columns(sample, tiles),
    }
    return {
        names[index]: finding
        for finding, is_marked in findings.items()
        if 2 * is_marked.sum() <= len(names)
        for index in np.flatnonzero(is_marked).tolist()
    }


def _mark_uniform_columns(sample: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Mark columns that are spread evenly over a range too wide for an angle or a quantile."""
    is_uniform = np.zeros(sample.shape[1], bool)
    ranges = np.fmax.reduce(sample) - np.fmin.reduce(sample)
    for index in np.flatnonzero(is_candidate & (ranges > _MIN_COORDINATE_RANGE)):
        column = np.sort(sample[np.isfinite(sample[:, index]), index])
        distance = np.abs((column - column[0]) / ranges[index] - np.linspace(0, 1, len(column))).max()
        is_uniform[index] = len(column) >= _MIN_SAMPLE_SIZE and distance < _MAX_UNIFORM_DISTANCE
    return is_uniform


def _mark_position_columns(sample: pd.DataFrame, centers: pd.DataFrame, tiles: np.ndarray) -> np.ndarray:
    """Mark columns that follow an axis of the centers within each tile, such as the edges of a bounding box."""
    if centers.isna().all(axis=None) or len(tiles) - tiles.max() < _MIN_SAMPLE_SIZE:
        return np.zeros(sample.shape[1], bool)
    residuals, positions = (
        np.nan_to_num((table - table.groupby(tiles).transform("mean")).to_numpy(), posinf=0, neginf=0)
        for table in (sample, centers)
    )
    norms = np.outer(np.linalg.norm(residuals, axis=0), np.linalg.norm(positions, axis=0))
    return (np.abs(residuals.T @ positions) > _MIN_POSITION_CORRELATION * norms).any(axis=1)


def _mark_id_columns(sample: pd.DataFrame, tiles: np.ndarray) -> np.ndarray:
    """Mark whole numbers that count up from row to row, or that never repeat in a tile where chance would repeat."""
    is_id = np.zeros(sample.shape[1], bool)
    tile_sizes = np.bincount(tiles)
    pair_count = np.sum(tile_sizes * (tile_sizes - 1) / 2)
    for index in np.flatnonzero((sample.to_numpy() == np.rint(sample.to_numpy())).all(axis=0)):
        column = sample[index].to_numpy()
        expected_tie_count = pair_count / (np.ptp(column) + 1)
        has_ties = pd.DataFrame({"tile": tiles, "value": column}).duplicated().any()
        is_counter = np.mean(np.diff(column) == 1) > 0.5
        is_id[index] = is_counter or (not has_ties and expected_tie_count >= _MIN_EXPECTED_TIE_COUNT)
    return is_id


def _mark_image_columns(sample: pd.DataFrame, tiles: np.ndarray) -> np.ndarray:
    """Mark columns that differ between tiles or wells, and never within one."""
    has_neighbors = np.bincount(tiles)[tiles] > 1
    if len(tiles) - tiles.max() < _MIN_SAMPLE_SIZE:
        return np.zeros(sample.shape[1], bool)
    groups = sample[has_neighbors].groupby(tiles[has_neighbors])
    minima = groups.min()
    return (~(minima < groups.max()).any() & (minima.min() < minima.max())).to_numpy()
