"""A gene's nearest genes, and the complexes that are enriched in clusters of genes."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from opscorrect.cells.roles import find_column
from opscorrect.errors import InputError, format_names
from opscorrect.genes.enrichment import compute_enrichment
from opscorrect.genes.profiles import CLASS, GeneProfiles, find_similar_rows, is_centered, label_genes
from opscorrect.hits.results import Profiles
from opscorrect.io.complexes import read_complexes
from opscorrect.io.h5ad_reader import Embeddings
from opscorrect.paths import PathInput
from opscorrect.tl.functions import profiles

_ENRICHMENT_COLUMNS = {
    "cluster": "cluster",
    "gene_set": "complex",
    "overlap": "overlap",
    "set_size": "complex_genes",
    "cluster_size": "cluster_genes",
    "genes": "genes",
    "p_value": "p_value",
    "q_value": "q_value",
}


def nearest_genes(
    adata: AnnData | Profiles,
    gene: str,
    count: int = 10,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: str | Iterable[str] | None = None,
    target: str | None = None,
    control: str | Iterable[str] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Find the genes whose profiles have the highest cosine with that of `gene`. Controls are omitted.

    The gene profiles of `opscorrect.profiles` are used as they are, and compared only within a class of `by`. Any other
    input is averaged by gene and z-scored, as for `corum_auprc`.

    Parameters
    ----------
    adata
        The result of `opscorrect.profiles`, or an AnnData of genes, guides or cells.
    gene
        The gene. With classes, "KIF11" gives the neighbors in every class and "KIF11|mitotic" those in one.
    count
        The number of neighbors, in each class.
    rep, held_out, env, target, control, seed
        As in `opscorrect.tl.profiles`.

    Returns
    -------
    pandas.DataFrame
        `gene` and `cosine`, in descending order of cosine; with classes, also the column of `by`.

    Raises
    ------
    InputError
        If there is no such gene.
    """
    adata = adata.genes if isinstance(adata, Profiles) else adata
    embeddings = Embeddings.from_anndata(adata)
    if is_centered(embeddings.manifest) and "guide" in adata.obs:
        raise InputError("These are the profiles of guides. Pass those of genes, from profiles/genes.h5ad.")
    if not is_centered(embeddings.manifest):
        means = profiles(adata, rep=rep, held_out=held_out, env=env, target=target, control=control, seed=seed)
        embeddings = Embeddings.from_anndata(means)
        rep = None
    genes = GeneProfiles.from_embeddings(embeddings, rep)
    names = genes.table["gene"].to_numpy(object)
    by = genes.record.get("by")
    tables = []
    for class_name, rows in genes.iter_classes():
        queries = np.flatnonzero((names[rows] == gene) | (names[rows] + f"|{class_name}" == gene))
        if len(queries):
            neighbors, cosines = find_similar_rows(genes.values[rows], queries, count)
            class_column = {by: class_name} if by else {}
            tables.append(pd.DataFrame({"gene": names[rows[neighbors[0]]], **class_column, "cosine": cosines[0]}))
    if not tables:
        raise InputError(
            f"There is no {genes.terms['target']} called {gene}, or it is a control. They are spelled "
            f"{format_names(dict.fromkeys(names))}."
        )
    return pd.concat(tables, ignore_index=True)


def enriched_complexes(genes: AnnData, corum: PathInput, groupby: str = "leiden") -> pd.DataFrame:
    """Test each complex for enrichment in clusters that you have made, as `opscorrect.cluster` does for its own.

    The test is hypergeometric, and its background is the genes that have a cluster.

    Parameters
    ----------
    genes
        One row for each gene. Controls are omitted.
    corum
        A file of protein complexes or gene sets.
    groupby
        The column of `obs` that holds the clusters.

    Returns
    -------
    pandas.DataFrame
        A row for each cluster and complex that share two genes or more. `q_value` counts every pair that could be
        tested.

    Raises
    ------
    InputError
        If a gene has several rows, or `groupby` is not a column.
    """
    labels = genes.obs[find_column(genes.obs, groupby, {}, "groupby")].to_numpy()
    table = label_genes(genes.obs, None).drop(columns=CLASS)
    partition = pd.Series(labels, table["gene"])[~table["is_control"].to_numpy()].dropna()
    enrichment = compute_enrichment([partition], read_complexes(Path(corum)))
    return enrichment[list(_ENRICHMENT_COLUMNS)].rename(columns=_ENRICHMENT_COLUMNS)
