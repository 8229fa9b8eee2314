"""From gene profiles to clusters of hits, with their enrichment and their positions on a map."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.genes.enrichment import ENRICHMENT_COLUMNS, compute_enrichment
from opscorrect.genes.leiden import RESOLUTION_COLUMNS, Partition, partition_profiles
from opscorrect.genes.profiles import CLASS, HIT_LEVEL, GeneProfiles, prefix_class
from opscorrect.genes.symbols import match_symbols
from opscorrect.io.complexes import Complexes
from opscorrect.io.gene_table import GeneTable
from opscorrect.outputs import Manifest, create_manifest, read_manifest, write_csv, write_h5ad
from opscorrect.paths import PathInput
from opscorrect.stats.grouped import normalize_rows
from opscorrect.stats.umap_layout import compute_umap

MIN_GENE_COUNT = 6
"""With fewer genes, each is its own cluster."""
MAX_GENE_COUNT = 50_000
MIN_STABILITY_GAIN = 0.5
"""The fraction of the interval from the stability of noise to 1 that clusters must reach, or get a caution."""
_MIN_UMAP_GENE_COUNT = 20
_SHOWN_CLUSTER_COUNT = 15


@dataclass(frozen=True)
class ClusterSettings:
    """The options of `cluster` that decide the partition."""

    max_q: float = HIT_LEVEL
    all_genes: bool = False
    resolution: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        """Refuse values that are out of range."""
        if not 0 < self.max_q <= 1:
            raise InputError(f"--max-q is {self.max_q}. It must be above 0 and at most 1.")
        if self.resolution is not None and not 0 < self.resolution < np.inf:
            raise InputError(f"--resolution is {self.resolution}. It must be above 0.")


@dataclass(frozen=True, repr=False)
class Clusters:
    """Clusters of genes.

    Attributes
    ----------
    genes
        The profiles that were clustered. `obs` has `cluster`, `cluster_name` and `stability`, and `obsm["X_umap"]` has
        the positions on the gene map.
    """

    genes: AnnData

    @property
    def clusters(self) -> pd.DataFrame:
        """A row for each clustered gene: `gene`, `cluster`, `class` if there are classes, and `stability`."""
        table = self.genes.obs[["gene", "cluster", CLASS, "stability"]].astype({"gene": str, "cluster": int})
        return self._drop_empty_class(table.sort_values(["cluster", "gene"], ignore_index=True))

    @property
    def enrichment(self) -> pd.DataFrame:
        """A row for each cluster and gene set that share two genes or more, in ascending order of p-value."""
        return pd.DataFrame(self._record["enrichment"])

    @property
    def resolutions(self) -> pd.DataFrame:
        """The number of clusters and the stability at each Leiden resolution, and which one was chosen."""
        return self._drop_empty_class(pd.DataFrame(self._record["resolutions"]))

    @property
    def symbol_matches(self) -> pd.DataFrame | None:
        """With a gene table and a complex file, each pair of symbols that was matched or was ambiguous."""
        columns = self._record["symbol_matches"]
        return None if columns is None else pd.DataFrame(columns)

    @property
    def notes(self) -> list[str]:
        """What was clustered, and any reason for caution."""
        return list(self._record["notes"])

    @property
    def _record(self) -> Manifest:
        return dict(json.loads(self.genes.uns["opscorrect"]))

    def _drop_empty_class(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if self._record["by"] else table.drop(columns=CLASS)

    def __repr__(self) -> str:
        lines = self.notes
        groups = list(self.genes.obs.groupby("cluster", observed=True))
        for _, rows in groups[:_SHOWN_CLUSTER_COUNT]:
            lines.append(f"Cluster {rows['cluster_name'].iloc[0]}. {format_names(rows['gene'], 6)}")
        if len(groups) > _SHOWN_CLUSTER_COUNT:
            lines.append(f"There are {len(groups) - _SHOWN_CLUSTER_COUNT:,} more clusters.")
        return "\n".join(lines)


def cluster_profiles(
    profiles: GeneProfiles,
    settings: ClusterSettings,
    gene_sets: Complexes | None = None,
    gene_table: GeneTable | None = None,
    null_genes: Collection[str] | None = None,
) -> Clusters:
    """Cluster the hits of each class. `gene_sets` only annotate the clusters, and never change them."""
    is_selected, selection_note = _select_genes(profiles, settings)
    notes = [selection_note]
    if is_selected.sum() > MAX_GENE_COUNT:
        raise InputError(f"{selection_note} The limit is {MAX_GENE_COUNT:,}: lower --max-q.")
    symbol_matches = None
    if gene_table is not None:
        profiles, arm_notes = profiles.remove_arm_bias(gene_table, null_genes)
        notes += arm_notes
        if gene_sets is not None:
            matches = match_symbols(gene_sets, profiles.table["gene"], gene_table)
            gene_sets = matches.complexes
            symbol_matches = matches.table.to_dict("list")
            notes.append(matches.message)
    if gene_sets is not None and gene_sets.genes.isdisjoint(profiles.table["gene"]):
        raise InputError(
            f"--corum names none of {format_names(profiles.table['gene'], 4)}. Its symbols are spelled "
            f"{format_names(sorted(gene_sets.genes), 4)}."
        )

    table = profiles.table.assign(cluster=-1, stability=np.nan)
    positions = np.zeros((len(table), 2), np.float32)
    resolution_rows = []
    for name, class_rows in profiles.iter_classes():
        rows = class_rows[is_selected[class_rows]]
        if not len(rows):
            continue
        first_label = table["cluster"].max() + 1
        positions[rows] = compute_map_positions(profiles.values[rows], settings.seed)
        if len(rows) < MIN_GENE_COUNT:
            table.loc[rows, "cluster"] = first_label + np.arange(len(rows))
            notes.append(prefix_class(name, f"Clustering needs {MIN_GENE_COUNT}, so each is listed by itself."))
            continue
        partition = partition_profiles(profiles.values[rows], settings.resolution, settings.seed)
        table.loc[rows, "cluster"] = first_label + partition.labels
        table.loc[rows, "stability"] = partition.row_stability
        resolution_rows += [(name, *row) for row in partition.resolutions.itertuples(index=False)]
        notes.append(prefix_class(name, _describe_partition(partition)))

    table = table[is_selected]
    enrichment = pd.DataFrame(columns=ENRICHMENT_COLUMNS)
    if gene_sets is not None:
        partitions = [rows.set_index("gene")["cluster"] for _, rows in table.groupby(CLASS)]
        enrichment = compute_enrichment(partitions, gene_sets)
    record = create_manifest(
        "clusters",
        "",
        by=CLASS if profiles.record.get("by") else None,
        terms=profiles.terms,
        notes=notes,
        enrichment=enrichment.to_dict("list"),
        resolutions=pd.DataFrame(resolution_rows, columns=[CLASS, *RESOLUTION_COLUMNS]).to_dict("list"),
        symbol_matches=symbol_matches,
    )
    genes = AnnData(
        profiles.values[is_selected].astype(np.float32),
        _format_obs(table, enrichment),
        obsm={"X_umap": positions[is_selected]},
        uns={"opscorrect": json.dumps(record)},
    )
    return Clusters(genes)


def compute_map_positions(values: np.ndarray, seed: int) -> np.ndarray:
    """Compute (row, 2) positions from the directions of `values`: UMAP, or principal components of a few rows."""
    unit_values = normalize_rows(values)
    if len(values) >= _MIN_UMAP_GENE_COUNT:
        return compute_umap(unit_values, seed)
    left_vectors, singular_values, _ = np.linalg.svd(unit_values - unit_values.mean(axis=0), full_matrices=False)
    return np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]


def _select_genes(profiles: GeneProfiles, settings: ClusterSettings) -> tuple[np.ndarray, str]:
    """Return a mask of the rows to cluster, and a sentence that explains it."""
    table = profiles.table
    total = f"{len(table):,} {'profiles' if profiles.record.get('by') else profiles.terms['targets']}"
    if settings.all_genes:
        return np.ones(len(table), bool), f"All {total} were clustered, whether or not they are hits."
    if "q_value" not in table:
        return np.ones(len(table), bool), f"The input has no column q_value, so all {total} were clustered."
    q_values = pd.to_numeric(table["q_value"], errors="coerce").to_numpy(float)
    if np.isnan(q_values).all():
        return np.zeros(len(table), bool), (
            "Nothing was clustered, because the q-values are withheld or missing; opscorrect profiles gives the "
            "reason. --all-genes clusters every profile, but such clusters may be batch effects or noise."
        )
    is_hit = q_values < settings.max_q
    outcome = "" if is_hit.any() else " Nothing was clustered."
    return is_hit, f"{is_hit.sum():,} of {total} have q < {settings.max_q:g}.{outcome}"


def _describe_partition(partition: Partition) -> str:
    (chosen,) = partition.resolutions.query("is_chosen").itertuples()
    message = (
        f"Clusters: {chosen.n_clusters:,}, at resolution {chosen.resolution:g}. Their stability is "
        f"{chosen.stability:.2f}; profiles with no clusters give {partition.null_stability:.2f}."
    )
    if chosen.stability - partition.null_stability < MIN_STABILITY_GAIN * (1 - partition.null_stability):
        message += " The difference is small, so the boundaries between clusters may be arbitrary."
    return message


def _format_obs(table: pd.DataFrame, enrichment: pd.DataFrame) -> pd.DataFrame:
    """Index `table` by name, and name each cluster after its number and the fraction of it in its most enriched set."""
    best_sets = enrichment[enrichment["q_value"] < HIT_LEVEL].drop_duplicates("cluster")
    suffixes = {row.cluster: f": {row.overlap}/{row.cluster_size} in {row.gene_set}" for row in best_sets.itertuples()}
    labels = np.unique(table["cluster"])
    names = [f"{label}{suffixes.get(label, '')}" for label in labels]
    columns = {
        "gene": pd.Categorical(table["gene"]),
        CLASS: pd.Categorical(table[CLASS]),
        "cluster": pd.Categorical.from_codes(table["cluster"], labels.astype(str)),
        "cluster_name": pd.Categorical.from_codes(table["cluster"], names),
    }
    index = [f"{gene}|{name}" if name else gene for gene, name in zip(table["gene"], table[CLASS], strict=True)]
    return table.assign(**columns).set_axis(pd.Index(index, dtype=object))


def write_clusters(clusters: Clusters, directory: Path) -> None:
    """Write the tables and `genes.h5ad` to `directory`."""
    write_h5ad(directory / "genes.h5ad", clusters.genes)
    for name in ("clusters", "enrichment", "resolutions", "symbol_matches"):
        table = getattr(clusters, name)
        if table is not None:
            write_csv(directory / f"{name}.csv", table)


def open_clusters(path: PathInput) -> Clusters:
    """Read a directory that `cluster` wrote. Raise `InputError` if `path` is not one."""
    directory = Path(path)
    read_manifest(directory, "clusters", "Run opscorrect cluster first.")
    with wrap_read_errors(directory, "Write it again with opscorrect cluster --force."):
        return Clusters(anndata.read_h5ad(directory / "genes.h5ad"))
