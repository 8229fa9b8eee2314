"""Nuisance variables that differ between the cells of a well: position in the tile, crowding and user columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from opscorrect.cells.identity import combine_tile_names, hash_names
from opscorrect.errors import InputError, format_names

CROWDING = "crowding"
_CROWDING_NEIGHBOR_COUNT = 5
_TILE_SEPARATION = 1e8  # An offset between tiles that exceeds any distance within one.
_MAX_POSITION = 1.2
_MAX_STANDARD_DEVIATIONS = 5
_MAX_SUMMARY_CELL_COUNT = 1_000_000


def compute_crowding(tile: np.ndarray, positions: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Compute minus the log distance from each of `queries` to the fifth nearest cell of its tile, or NaN if none."""
    points = np.column_stack([tile * _TILE_SEPARATION, positions])
    tree = KDTree(points, balanced_tree=False)
    distances = tree.query(
        points[queries], [_CROWDING_NEIGHBOR_COUNT + 1], distance_upper_bound=_TILE_SEPARATION / 10, workers=-1
    )[0][:, 0]
    return np.where(np.isfinite(distances), -np.log(distances + 1e-9), np.nan)


def _get_positions(cell_table: pd.DataFrame) -> np.ndarray:
    return np.column_stack([cell_table[axis].to_numpy(np.float32, na_value=np.nan) for axis in "yx"])


def _measure_crowding(cell_table: pd.DataFrame, excluded_cells: pd.DataFrame) -> np.ndarray:
    """Measure crowding among all segmented cells, so that it does not depend on which of them are selected."""
    tables = [cell_table]
    if len(excluded_cells) and {"plate", "well", "tile", "y", "x"} <= set(excluded_cells):
        tables.append(excluded_cells)
    tiles = [combine_tile_names(table) for table in tables]
    keys = [np.append(hash_names(tile.cat.categories), np.uint64(0))[tile.cat.codes] for tile in tiles]
    positions = np.concatenate([_get_positions(table) for table in tables])
    located = np.flatnonzero(np.isfinite(positions).all(1))
    queries = np.flatnonzero(located < len(cell_table))
    if not len(queries):
        raise InputError(f"--covariate {CROWDING} needs the cells' coordinates, but the table has no y and x columns.")
    crowding = np.full(len(cell_table), np.nan, np.float32)
    tile = pd.factorize(np.concatenate(keys)[located])[0]
    crowding[located[queries]] = compute_crowding(tile, positions[located], queries)
    return crowding


def _read_numeric_column(cell_table: pd.DataFrame, name: str, aliases: Mapping[str, str]) -> np.ndarray:
    column_name = name if name in cell_table else aliases.get(name, name)
    if column_name not in cell_table:
        numeric_names = [other for other, dtype in cell_table.dtypes.items() if dtype.kind in "iuf"]
        raise InputError(
            f"--covariate {name} is not a column of the cell table. Use {CROWDING}, or one of its numeric columns: "
            f"{format_names(numeric_names)}."
        )
    column = cell_table[column_name]
    try:
        return pd.to_numeric(column.astype(object) if column.dtype == "category" else column).to_numpy(
            np.float32, na_value=np.nan
        )
    except (TypeError, ValueError):
        raise InputError(
            f"--covariate {name} must be numeric, but has the values {format_names(column.dropna().unique(), 3)}. "
            "Use --env for a categorical batch variable."
        ) from None


def check_covariates(cell_table: pd.DataFrame, names: Sequence[str], aliases: Mapping[str, str]) -> None:
    """Refuse a covariate that is not a numeric column, before any crop is extracted."""
    for name in names:
        if name != CROWDING:
            _read_numeric_column(cell_table, name, aliases)


@dataclass(frozen=True)
class Covariates:
    """The raw values for each cell: (cell, 2) `positions` in the tile, and (cell, covariate) `values`."""

    positions: np.ndarray
    values: np.ndarray

    @classmethod
    def from_cells(
        cls, cell_table: pd.DataFrame, excluded_cells: pd.DataFrame, names: Sequence[str], aliases: Mapping[str, str]
    ) -> "Covariates":
        """Read the covariates `names`. `crowding` is measured unless the table has a column of that name."""
        values = np.empty((len(cell_table), len(names)), np.float32)
        for index, name in enumerate(names):
            if name == CROWDING and name not in cell_table:
                values[:, index] = _measure_crowding(cell_table, excluded_cells)
            else:
                values[:, index] = _read_numeric_column(cell_table, name, aliases)
            if not np.isfinite(values[:, index]).any():
                raise InputError(f"--covariate {name} has no finite value in {len(cell_table):,} cells.")
        return cls(_get_positions(cell_table), values)

    def fit_scaling(self) -> np.ndarray:
        """Return the (2, column) offset and scale of `positions`, which map a tile to -1..1, and then of `values`."""
        positions = self.positions[np.isfinite(self.positions).all(1)]
        low, high = (positions.min(0), positions.max(0)) if len(positions) else np.zeros((2, 2))
        values = np.ma.masked_invalid(self.values[:: 1 + len(self.values) // _MAX_SUMMARY_CELL_COUNT].astype(float))
        offset = np.r_[(high + low) / 2, values.mean(0).filled(0)]
        scale = np.r_[(high - low) / 2, values.std(0).filled(0)]
        return np.stack([offset, np.where(scale > 0, scale, np.inf)]).astype(np.float32)

    def scale_values(self, cell_indices: np.ndarray, scaling: np.ndarray) -> np.ndarray:
        """Return the scaled and clipped positions and values of some cells. A missing or constant one gives zeros."""
        raw = np.hstack([self.positions[cell_indices], self.values[cell_indices]])
        scaled = (np.where(np.isfinite(raw), raw, scaling[0]) - scaling[0]) / scaling[1]
        limits = np.array([_MAX_POSITION] * 2 + [_MAX_STANDARD_DEVIATIONS] * self.values.shape[1], np.float32)
        return scaled.clip(-limits, limits)
