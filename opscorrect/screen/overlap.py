"""Finds cells that were imaged twice because tiles overlap.

Few tables give the position of a tile, so the overlap is inferred from the cells: a shared strip appears as several
cells of the same guides that have the same displacement from one tile to the other.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from opscorrect.cells.identity import group_row_indices

MAX_OVERLAP_FRACTION = 0.3
_TOLERANCE = 3.0
"""The distance in pixels by which the two centres of one cell may differ."""
_MIN_CELL_COUNT = 3
_MIN_MATCHED_FRACTION = 0.6
_MAX_PAIRS_PER_CELL = 8
_MIN_PAIR_BUDGET = 200_000
"""The candidate pairs of a well are limited to this many or to `_MAX_PAIRS_PER_CELL`, so that time grows linearly."""
_NEIGHBOR_COUNT = 3
_BIN_SIZE = 4 * _TOLERANCE
_BIN_BITS = 14


def find_repeated_cells(centers: np.ndarray, shapes: np.ndarray, tiles: np.ndarray, guides: np.ndarray) -> np.ndarray:
    """Of each cell that occurs in two tiles of one well, mark the copy that is nearer its tile's edge.

    Parameters
    ----------
    centers, shapes
        (cell, 2): the centre of each cell, and the shape of its tile.
    tiles, guides
        The code of each cell's tile and guide. The guide is -1 where none was read.

    Returns
    -------
    numpy.ndarray
        A boolean for each cell.
    """
    tiles = np.unique(tiles, return_inverse=True)[1]
    is_repeated = np.zeros(len(tiles), bool)
    edge_distances = np.minimum(centers, shapes - centers).min(axis=1)
    rows_by_tile = group_row_indices(tiles)
    trees: dict[int, KDTree] = {}
    for axis in (0, 1):
        first_rows, second_rows = _list_candidate_pairs(centers, shapes, tiles, guides, axis)
        for first_tile, second_tile, offset in _vote_on_offsets(centers, tiles, first_rows, second_rows):
            rows = rows_by_tile[first_tile]
            other_rows = rows_by_tile[second_tile]
            if second_tile not in trees:
                trees[second_tile] = KDTree(centers[other_rows])
            shifted = centers[rows] - offset
            margins = np.minimum(shifted, shapes[other_rows[0]] - shifted).min(axis=1)
            is_near = margins > -2 * _TOLERANCE
            rows = rows[is_near]
            is_inside = margins[is_near] > _TOLERANCE
            distances, nearest = trees[second_tile].query(shifted[is_near], distance_upper_bound=_TOLERANCE)
            matches = np.append(other_rows, -1)[nearest]
            has_same_guide = (guides[rows] == guides[matches]) | (guides[rows] < 0) | (guides[matches] < 0)
            is_match = np.isfinite(distances) & has_same_guide
            if is_match[is_inside].sum() >= max(_MIN_CELL_COUNT, _MIN_MATCHED_FRACTION * is_inside.sum()):
                is_repeated[np.where(edge_distances[rows] < edge_distances[matches], rows, matches)[is_match]] = True
    return is_repeated


def _list_candidate_pairs(
    centers: np.ndarray, shapes: np.ndarray, tiles: np.ndarray, guides: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pair cells near the end of a tile along `axis` with cells of the same guide near the start of another."""
    fractions = centers[:, axis] / shapes[:, axis]
    end_rows = np.flatnonzero((guides >= 0) & (fractions > 1 - MAX_OVERLAP_FRACTION))
    start_rows = np.flatnonzero((guides >= 0) & (fractions < MAX_OVERLAP_FRACTION))
    budget = max(_MIN_PAIR_BUDGET, _MAX_PAIRS_PER_CELL * len(end_rows))
    guide_count = int(guides.max()) + 1
    end_counts, start_counts = (np.bincount(guides[rows], minlength=guide_count) for rows in (end_rows, start_rows))
    if end_counts @ start_counts <= budget:
        end_indices, start_indices = _join_keys(guides[end_rows], guides[start_rows], budget)
        first_rows = end_rows[end_indices]
        second_rows = start_rows[start_indices]
    else:
        # Pairs of one guide grow with the square of the cells. Two neighbouring cells are a far rarer key.
        end_pairs, end_keys = _describe_neighbors(centers, tiles, guides, end_rows)
        start_pairs, start_keys = _describe_neighbors(centers, tiles, guides, start_rows)
        end_indices, start_indices = _join_keys(end_keys, start_keys, budget)
        pair_codes = end_pairs[end_indices].ravel() * len(tiles) + start_pairs[start_indices].ravel()
        first_rows, second_rows = np.divmod(pd.unique(pair_codes), len(tiles))
    is_across_tiles = tiles[first_rows] != tiles[second_rows]
    return first_rows[is_across_tiles], second_rows[is_across_tiles]


def _describe_neighbors(
    centers: np.ndarray, tiles: np.ndarray, guides: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of neighbours among `rows`, and for each a key of their guides and relative position."""
    points = centers[rows] + np.outer(tiles[rows], [4 * np.abs(centers).max(), 0])
    neighbor_indices = KDTree(points).query(points, _NEIGHBOR_COUNT + 1)[1][:, 1:].clip(max=len(rows) - 1)
    pairs = np.column_stack([rows.repeat(_NEIGHBOR_COUNT), rows[neighbor_indices.ravel()]])
    pairs = pairs[tiles[pairs[:, 0]] == tiles[pairs[:, 1]]]
    bins = np.floor((centers[pairs[:, 1]] - centers[pairs[:, 0]]) / _BIN_SIZE).astype(np.int64) & 0xFF
    guide_pairs = guides[pairs[:, 0]].astype(np.int64) * (int(guides.max()) + 1) + guides[pairs[:, 1]]
    return pairs, guide_pairs << 16 | bins[:, 0] << 8 | bins[:, 1]


def _join_keys(left: np.ndarray, right: np.ndarray, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of up to `budget` pairs with equal keys, taking the rarest keys first."""
    left_order = np.argsort(left, kind="stable")
    right_order = np.argsort(right, kind="stable")
    starts, stops = (np.searchsorted(right[right_order], left[left_order], side) for side in ("left", "right"))
    rarest = np.argsort(stops - starts, kind="stable")
    rarest = rarest[np.cumsum((stops - starts)[rarest]) <= budget]
    counts = (stops - starts)[rarest]
    positions = np.arange(counts.sum()) + np.repeat(starts[rarest] - (np.cumsum(counts) - counts), counts)
    return np.repeat(left_order[rarest], counts), right_order[positions]


def _vote_on_offsets(
    centers: np.ndarray, tiles: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the pairs of tiles whose cells agree on one displacement at least twice as often as on any other."""
    offsets = centers[first_rows] - centers[second_rows]
    tile_count = int(tiles.max()) + 1
    tile_pairs = tiles[first_rows].astype(np.int64) * tile_count + tiles[second_rows]
    winners = []
    # On two grids half a bin apart, a cluster of displacements is whole in at least one.
    for shift in (0.25, 0.75):
        bins = np.floor(offsets / _BIN_SIZE + shift).astype(np.int64) & ((1 << _BIN_BITS) - 1)
        bin_codes, bin_keys = pd.factorize(tile_pairs << 2 * _BIN_BITS | bins[:, 0] << _BIN_BITS | bins[:, 1])
        is_supported = np.bincount(bin_codes)[bin_codes] >= _MIN_CELL_COUNT
        if not is_supported.any():
            continue
        groups = pd.DataFrame(offsets[is_supported], columns=["y", "x"]).groupby(bin_keys[bin_codes[is_supported]])
        tally = groups.median().assign(votes=groups.size()).sort_values("votes", ascending=False, kind="stable")
        tally["tile_pair"] = tally.index.to_numpy() >> 2 * _BIN_BITS
        best = tally.groupby("tile_pair")[["y", "x"]].transform("first")
        is_elsewhere = (tally[["y", "x"]] - best).abs().max(axis=1) > 2 * _TOLERANCE
        runner_up_votes = (tally["votes"] * is_elsewhere).groupby(tally["tile_pair"]).transform("max")
        winners.append(tally[~tally["tile_pair"].duplicated() & (tally["votes"] >= 2 * runner_up_votes)])
    if winners:
        table = pd.concat(winners).sort_values("votes", ascending=False, kind="stable").drop_duplicates("tile_pair")
        for tile_pair, offset in zip(table["tile_pair"], table[["y", "x"]].to_numpy(), strict=True):
            yield (*divmod(int(tile_pair), tile_count), offset)
