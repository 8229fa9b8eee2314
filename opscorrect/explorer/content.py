"""The tables of the page: each gene's statistics, guides, measurements, nearest genes and position on the map."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, format_names
from opscorrect.genes.clusters import MIN_GENE_COUNT, Clusters, compute_map_positions
from opscorrect.genes.profiles import CLASS, HIT_LEVEL, GeneProfiles, find_similar_rows
from opscorrect.hits.results import Profiles
from opscorrect.pl.genes import CLUSTER_COLORS

NEIGHBOR_COUNT = 10
_NUMBER_COLUMNS = ("n_cells", "n_guides", "effect", "p_value", "q_value", "penetrance")
_SIGNIFICANT_DIGITS = 4


def build_content(genes: GeneProfiles, profiles: Profiles | None, clusters: Clusters, seed: int) -> dict[str, Any]:
    """Build the page's data. Each entry of `columns` is a list with a value for each row of `genes.table`."""
    table = genes.table
    columns: dict[str, list[Any]] = {"gene": list(table["gene"]), CLASS: list(table[CLASS])}
    for name in table.select_dtypes("number").columns.intersection(_NUMBER_COLUMNS):
        columns[name] = table[name].tolist() if table[name].dtype.kind == "i" else _round_values(table[name])
    columns["is_hit"] = mark_hits(table).tolist()
    columns["neighbors"] = _list_neighbors(genes)
    if profiles is not None:
        columns["one_guide"] = table["one_guide"].tolist()
        columns["guides"] = _list_guides(table, profiles)
        if genes.shifts is not None:
            columns["channels"] = list(table["channels"])
            columns["moved"] = [_parse_shifts(text) for text in table["moved"]]

    rows = index_genes(table).get_indexer(index_genes(clusters.genes.obs))
    if np.any(rows < 0):
        raise InputError(
            f"--clusters has {format_names(clusters.genes.obs_names[rows < 0], 3)}, which these profiles lack. "
            "Run opscorrect cluster on the same profiles."
        )
    labels = np.full(len(table), -1)
    labels[rows] = clusters.genes.obs["cluster"].astype(int)
    positions = np.full((len(table), 2), np.nan)
    positions[rows] = clusters.genes.obsm["X_umap"]
    for _, class_rows in genes.iter_classes():
        if np.count_nonzero(labels[class_rows] >= 0) < MIN_GENE_COUNT:
            labels[class_rows] = -1
            positions[class_rows] = compute_map_positions(genes.values[class_rows], seed)
    columns |= {"cluster": labels.tolist(), "x": _round_values(positions[:, 0]), "y": _round_values(positions[:, 1])}
    return {
        "columns": columns,
        "by": genes.record.get("by"),
        "terms": genes.terms,
        "hit_level": HIT_LEVEL,
        "cluster_names": list(clusters.genes.obs["cluster_name"].astype("category").cat.categories),
        "cluster_colors": CLUSTER_COLORS,
        "warning": _write_warning(profiles),
        "notes": [*(profiles.notes if profiles else ()), *clusters.notes],
    }


def index_genes(table: pd.DataFrame) -> pd.MultiIndex:
    """Index the rows of `table` by gene and class."""
    return pd.MultiIndex.from_arrays([table["gene"].astype(object), table[CLASS].astype(object)])


def mark_hits(table: pd.DataFrame) -> np.ndarray:
    """Mark the rows of `table` whose q-value is under `HIT_LEVEL`."""
    q_values = pd.to_numeric(table.get("q_value", np.full(len(table), np.nan)), errors="coerce")
    return np.asarray(q_values, float) < HIT_LEVEL


def _write_warning(profiles: Profiles | None) -> str:
    """Explain why no gene can be called a hit, if none can."""
    if profiles is None or profiles.hits["q_value"].notna().any():
        return ""
    return f"There are no q-values, so nothing here is a hit. {profiles.notes[-1]}"


def _round_values(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if np.isfinite(value) else None for value in values]


def _parse_shifts(text: str) -> list[tuple[str, float]]:
    """Parse the column `moved`, which reads "name +0.52; name -0.31"."""
    return [(name, float(shift)) for name, shift in re.findall(r"(.+?) ([+-]\d+\.\d+)(?:; |$)", text)]


def _list_neighbors(genes: GeneProfiles) -> list[list[tuple[int, float]]]:
    neighbor_lists: list[list[tuple[int, float]]] = [[] for _ in range(len(genes.table))]
    for _, rows in genes.iter_classes():
        neighbors, cosines = find_similar_rows(genes.values[rows], np.arange(len(rows)), NEIGHBOR_COUNT)
        for row, neighbor_rows, values in zip(rows, rows[neighbors].tolist(), cosines.round(2).tolist(), strict=True):
            neighbor_lists[row] = list(zip(neighbor_rows, values, strict=True))
    return neighbor_lists


def _list_guides(table: pd.DataFrame, profiles: Profiles) -> list[list[tuple[Any, ...]]]:
    """List each gene's guides as (name, cell count, effect, p-value, whether it is an outlier)."""
    guides = profiles.guide_table
    guides[CLASS] = guides[profiles.by] if profiles.by else ""
    records = zip(
        guides["guide"].astype(str),
        guides["n_cells"].tolist(),
        _round_values(guides["effect"]),
        _round_values(guides["p_value"]),
        guides["is_outlier"].tolist(),
        strict=True,
    )
    guide_lists: list[list[tuple[Any, ...]]] = [[] for _ in range(len(table))]
    for row, record in zip(index_genes(table).get_indexer(index_genes(guides)), records, strict=True):
        if row >= 0:
            guide_lists[row].append(record)
    return guide_lists
