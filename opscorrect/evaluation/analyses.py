"""Analyses of one embedding that are plotted but not scored."""

import numpy as np
import pandas as pd

from opscorrect.cells.covariates import compute_crowding
from opscorrect.cells.design import combine_batch_columns
from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.partition import TRAINED_EVEN, TRAINED_ODD, UNTRAINED_EVEN, UNTRAINED_ODD
from opscorrect.hits.replicates import average_guides_by_gene
from opscorrect.metrics.spatial import compute_explained_variance, compute_tile_variance
from opscorrect.stats.grouped import normalize_rows, standardize_columns

_AGREEMENT_GENE_COUNT_RANGE = (5, 1000)
_MIN_SPATIAL_CELL_COUNT = 200
_MAX_SPATIAL_CELL_COUNT = 20_000


def compute_agreement(context: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
    """Compute the cosine of each pair of genes in alternate environments, and in the remaining ones.

    The second half holds no cell that was trained on, because memorized labels would agree between the halves.
    """
    terms = context.annotation.terms
    if not np.ptp(context.annotation.env):
        raise UndefinedScore(f"There is only one {terms.environment} to compare. Name another column with --env.")
    odd_subsets = (UNTRAINED_ODD,) if context.partition.has_trained_cells else (TRAINED_ODD, UNTRAINED_ODD)
    halves = []
    for subsets in ((TRAINED_EVEN, UNTRAINED_EVEN), odd_subsets):
        genes, profiles = average_guides_by_gene(*context.get_scorer().summary.guide_sums.compute_profiles(subsets))
        halves.append(pd.DataFrame(profiles, genes["gene"]))
    shared_genes = halves[0].index.intersection(halves[1].index).sort_values()
    min_count, max_count = _AGREEMENT_GENE_COUNT_RANGE
    if len(shared_genes) < min_count:
        raise UndefinedScore(
            f"{len(shared_genes)} {terms.targets} are in both halves of the {terms.environments}; "
            f"{min_count} are needed."
        )
    shared_genes = np.random.default_rng(context.seed).permutation(shared_genes)[:max_count]
    first, second = (normalize_rows(standardize_columns(half.loc[shared_genes].to_numpy())) for half in halves)
    upper_triangle = np.triu_indices(len(shared_genes), 1)
    return (first @ first.T)[upper_triangle], (second @ second.T)[upper_triangle]


def rank_complexes(context: EvaluationContext) -> pd.DataFrame:
    """Rank the complexes with at least two genes in the screen by their mean cosine, allowing for their size."""
    biology = context.get_scorer().biology
    pairs = biology.get_pairs(False)
    genes = pd.Index(biology.get_gene_profiles(False)[0]["gene"])
    index_by_gene = {gene: index for index, gene in enumerate(genes)}
    name_by_members = {
        tuple(sorted(index_by_gene[gene] for gene in members if gene in index_by_gene)): name
        for name, members in context.reference.get_complexes().members
    }
    rows = []
    for members, name in name_by_members.items():
        if len(members) > 1:
            profiles = pairs.profiles[list(members)]
            cosine = (np.sum(profiles.sum(0) ** 2) - np.sum(profiles**2)) / (len(members) * (len(members) - 1))
            rows.append((name or ", ".join(genes[list(members)]), len(members), cosine))
    table = pd.DataFrame(rows, columns=["complex", "genes", "cosine"])
    evidence = (table["cosine"] - pairs.cosine.mean()) * np.sqrt(table["genes"] - 1)
    return table.iloc[np.argsort(-evidence.to_numpy(), kind="stable")]


def compute_spatial_effects(context: EvaluationContext, keys: list[str]) -> pd.DataFrame:
    """Compute the variance of a cell's tile, position and crowding that each embedding explains within a well."""
    obs = context.annotation.obs
    sample = context.partition.get_sample(False)
    if len(sample) < _MIN_SPATIAL_CELL_COUNT or not {"well", "tile"} & set(obs):
        raise UndefinedScore(
            f"Spatial effects require {_MIN_SPATIAL_CELL_COUNT} cells with a well or tile column; there are "
            f"{len(sample):,} cells."
        )
    tile = combine_batch_columns(obs, ["tile"]).cat.codes.to_numpy(np.int32) + 1
    random_key = np.random.default_rng(context.seed).random(tile.max() + 1)
    sampled_fraction = min(1, _MAX_SPATIAL_CELL_COUNT / len(sample))
    is_selected_tile = random_key <= np.quantile(random_key[tile[sample]], sampled_fraction)
    rows = sample[is_selected_tile[tile[sample]]]
    well = np.zeros(len(rows), np.int32)
    if "well" in obs:
        well = combine_batch_columns(obs.iloc[rows], ["well"]).cat.codes.to_numpy(np.int32) + 1
    covariates = _measure_covariates(obs, tile, np.flatnonzero(is_selected_tile[tile]), rows)
    has_tiles = len(np.unique(tile[rows])) > len(np.unique(well))
    if not has_tiles and not covariates:
        raise UndefinedScore("The cells have neither several tiles in a well, nor y and x coordinates.")

    columns = {}
    for key in keys:
        points = context.get_scorer(key).summary.get_points(rows)
        columns[key] = {"Tile": compute_tile_variance(points, tile[rows], well)} if has_tiles else {}
        columns[key] |= {name: compute_explained_variance(points, values, well) for name, values in covariates.items()}
    return pd.DataFrame(columns)


def _measure_covariates(
    obs: pd.DataFrame, tile: np.ndarray, tile_rows: np.ndarray, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Measure the position and crowding of `rows`. `tile_rows` are all cells of their tiles."""
    if not all(axis in obs and obs[axis].dtype.kind in "iuf" for axis in "yx"):
        return {}
    positions = obs[["y", "x"]].iloc[tile_rows].to_numpy(float, na_value=np.nan)
    if not np.isfinite(positions).all() or not np.ptp(positions, axis=0).all():
        return {}
    indices = np.searchsorted(tile_rows, rows)
    covariates = {
        "Row in the tile": positions[indices, 0],
        "Column in the tile": positions[indices, 1],
        "Distance from its center": np.linalg.norm(positions[indices] - positions.mean(0), axis=1),
        "Crowding": compute_crowding(tile[tile_rows], positions, indices),
    }
    return {name: values for name, values in covariates.items() if np.isfinite(values).sum() >= _MIN_SPATIAL_CELL_COUNT}
