"""The hypergeometric test of each gene set in each cluster."""

from collections import Counter

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, hypergeom

from opscorrect.io.complexes import Complexes

MIN_OVERLAP = 2
ENRICHMENT_COLUMNS = ["cluster", "gene_set", "overlap", "p_value", "q_value", "set_size", "cluster_size", "genes"]


def compute_enrichment(partitions: list[pd.Series], gene_sets: Complexes) -> pd.DataFrame:
    """Test each gene set for enrichment in each cluster.

    The background is the genes of the partition, so a set that is merely rich in hits is not enriched. Sets with the
    same members in the background are one test. The q-values count every pair of a cluster and a set that has
    `MIN_OVERLAP` genes in the background, although only pairs that overlap by as many are listed.

    Parameters
    ----------
    partitions
        For each cell class, the cluster label of each gene, indexed by gene.
    gene_sets
        The gene sets, with the symbols of the index.

    Returns
    -------
    pandas.DataFrame
        The `ENRICHMENT_COLUMNS`, in ascending order of p-value. `set_size` counts genes of the background.
    """
    rows = []
    background_sizes = []
    test_count = 0
    for partition in partitions:
        cluster_of = partition.to_dict()
        cluster_sizes = Counter(cluster_of.values())
        set_names = _restrict_sets(gene_sets, frozenset(cluster_of))
        test_count += len(set_names) * len(cluster_sizes)
        for members, name in set_names.items():
            for label, overlap in Counter(cluster_of[gene] for gene in members).items():
                if overlap >= MIN_OVERLAP:
                    genes = ";".join(gene for gene in members if cluster_of[gene] == label)
                    rows.append((label, name, overlap, 1.0, 1.0, len(members), cluster_sizes[label], genes))
                    background_sizes.append(len(cluster_of))
    table = pd.DataFrame(rows, columns=ENRICHMENT_COLUMNS)
    if rows:
        p_values = hypergeom.sf(table["overlap"] - 1, background_sizes, table["set_size"], table["cluster_size"])
        table["p_value"] = p_values
        table["q_value"] = false_discovery_control(np.append(p_values, np.ones(test_count - len(rows))))[: len(rows)]
    return table.sort_values("p_value", kind="stable", ignore_index=True)


def _restrict_sets(gene_sets: Complexes, background: frozenset[str]) -> dict[tuple[str, ...], str]:
    """Map each distinct intersection with `background` to the name of the smallest set that gives it."""
    names: dict[tuple[str, ...], str] = {}
    for name, genes in sorted(gene_sets.members, key=lambda gene_set: len(gene_set[1])):
        members = tuple(sorted(genes & background))
        if len(members) >= MIN_OVERLAP:
            names.setdefault(members, name or ", ".join(members))
    return names
