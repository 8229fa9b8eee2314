"""`read_sample`: load a balanced sample of the cells of a large file."""

import json
from collections.abc import Iterable

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData

from opscorrect.cells.roles import find_column
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.errors import InputError
from opscorrect.io.h5ad_frames import read_h5ad_frame, read_h5ad_index
from opscorrect.io.h5ad_reader import open_embeddings, take_rows
from opscorrect.paths import PathInput, to_strings
from opscorrect.stats.grouped import rank_within_groups

_CANDIDATE_MARGIN = 50


def read_sample(
    path: PathInput = DEFAULT_OUTPUTS["embed"],
    cells: int = 100_000,
    *,
    by: str | Iterable[str] = "gene",
    seed: int = 0,
) -> AnnData:
    """Load a sample of an `.h5ad` file that may be too large for memory, with equally many cells from each group.

    Small groups are over-represented, so take proportions from the whole file.

    Parameters
    ----------
    path
        The `.h5ad` file.
    cells
        The number of cells to load.
    by
        The columns of `obs` that define the groups. Cells with a missing value are a group.
    seed
        The seed of the sample.

    Returns
    -------
    AnnData
        The sampled cells in the order of the file, with `X`, `obs` and `obsm`.

    Raises
    ------
    InputError
        If the file or a column is absent, or `cells` is below 1.
    """
    if cells < 1:
        raise InputError(f"cells must be 1 or more, not {cells}.")
    with open_embeddings(path) as embeddings, h5py.File(path) as file:
        obs = embeddings.obs
        columns = [find_column(obs, name, embeddings.manifest.get("aliases", {}), "by") for name in to_strings(by)]
        groups = np.zeros(len(obs), int)
        if columns:
            groups = obs.groupby(columns, observed=True, dropna=False).ngroup().to_numpy()
        rows = _draw_balanced_rows(groups, cells, seed)
        matrices = {key: take_rows(matrix, rows) for key, matrix in embeddings.matrices.items()}
        return AnnData(
            matrices.pop("X", None),
            obs.iloc[rows].set_axis(pd.Index(embeddings.read_cell_ids(rows), dtype=object)),
            read_h5ad_frame(file, "var").set_axis(pd.Index(read_h5ad_index(file, "var"), dtype=object)),
            {"opscorrect": json.dumps(embeddings.manifest)} if embeddings.manifest else {},
            obsm=matrices,
        )


def _draw_balanced_rows(groups: np.ndarray, row_count: int, seed: int) -> np.ndarray:
    """Draw `row_count` sorted rows: one from each group in turn, until a group has no more."""
    random_key = np.random.default_rng(seed).random(len(groups))
    sizes = np.bincount(groups)
    quota = 1
    while np.minimum(sizes, quota).sum() < min(row_count, len(groups)):
        quota *= 2
    # Only the rows with the lowest keys of a large group can be drawn, so only those are ranked.
    candidates = np.flatnonzero(random_key * sizes[groups] < 2 * quota + _CANDIDATE_MARGIN)
    ranks = rank_within_groups(groups[candidates], random_key[candidates])
    return np.sort(candidates[np.lexsort((random_key[candidates], ranks))[:row_count]])
