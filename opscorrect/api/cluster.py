"""The `cluster` command."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from anndata import AnnData
from matplotlib.figure import Figure

from opscorrect.api.config import accept_config
from opscorrect.api.gene_input import GeneInput
from opscorrect.errors import InputError
from opscorrect.genes.clusters import Clusters, ClusterSettings, cluster_profiles, open_clusters, write_clusters
from opscorrect.genes.profiles import CLASS
from opscorrect.hits.results import Profiles
from opscorrect.io.complexes import read_complexes
from opscorrect.io.gene_lists import read_genes
from opscorrect.io.gene_table import read_gene_table
from opscorrect.outputs import DirectoryOutput, check_inputs_current
from opscorrect.paths import PathInput
from opscorrect.pl.common import save_vector_files
from opscorrect.pl.genes import gene_map

_FIGURE_SIZE = (9, 6)
_PNG_DPI = 200


@accept_config("cluster")
def cluster(
    profiles: PathInput | Profiles | AnnData = "profiles",
    *,
    corum: PathInput | None = None,
    gene_table: PathInput | None = None,
    null_genes: PathInput | Iterable[str] | None = None,
    max_q: float = 0.05,
    all_genes: bool = False,
    resolution: float | None = None,
    rep: str | None = None,
    out: PathInput | None = None,
    seed: int = 0,
    force: bool = False,
    config: PathInput | None = None,
) -> Clusters:
    """Cluster the hits with Leiden, test each cluster for enriched gene sets, and lay out a gene map.

    Parameters
    ----------
    profiles
        The output of `opscorrect.profiles`, or another tool's `.h5ad` file or AnnData with one row for each gene.
        Classes of `by` are clustered separately.
    corum
        A file of protein complexes or gene sets. It annotates the clusters, and never changes them.
    gene_table
        HGNC's gene table, to match previous symbols and to remove chromosome-arm bias.
    null_genes
        With `gene_table`, unexpressed genes from which to estimate the bias, as a file or a list.
    max_q
        Genes with a lower q-value are clustered. If the input has no column `q_value`, all genes are.
    all_genes
        Whether to cluster every gene, even if it is not a hit or its q-value is withheld.
    resolution
        Leiden's resolution. The default is the one whose clusters change least when genes are left out.
    rep
        A key of `obsm`. The default is `X`, or `X_zc` in a file that `opscorrect.profiles` did not write.
    out
        The output directory. Nothing is written without it.
    seed
        The seed of Leiden, the subsamples and the map.
    force
        Whether to replace an output that was made with other inputs or settings.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Clusters
        The clusters and their enrichment. Both are empty if there is no hit.

    Raises
    ------
    InputError
        If a gene has several rows, `corum` names none of the genes, or `out` holds another output and `force` is False.
    """
    settings = ClusterSettings(max_q, all_genes, resolution, seed)
    if null_genes is not None and gene_table is None:
        raise InputError("--null-genes needs --gene-table, because cluster uses them only for chromosome-arm bias.")
    source = GeneInput.from_argument(profiles, rep)
    gene_sets = None if corum is None else read_complexes(Path(corum))
    table = None if gene_table is None else read_gene_table(gene_table)
    null_names = sorted(read_genes(Path(null_genes)) if isinstance(null_genes, str | PathLike) else null_genes or ())
    if null_genes is not None and not source.genes.table["gene"].isin(null_names).any():
        raise InputError("--null-genes names none of the profiles. Check the spelling of its symbols.")

    def compute_clusters() -> Clusters:
        return cluster_profiles(source.genes, settings, gene_sets, table, null_names)

    if out is None:
        check_inputs_current([profiles])
        return compute_clusters()
    output = DirectoryOutput.from_settings(
        out,
        "clusters",
        inputs=[*source.paths, corum, gene_table, null_genes],
        settings=(settings, null_names, source.compute_fingerprint()),
    )
    return output.reuse_or_compute(compute=compute_clusters, write=_write_files, read=open_clusters, force=force)


def _write_files(clusters: Clusters, directory: Path) -> None:
    write_clusters(clusters, directory)
    for class_name in clusters.genes.obs[CLASS].unique():
        stem = f"gene_map_{quote(class_name, safe='')}" if class_name else "gene_map"
        figure = Figure(_FIGURE_SIZE, layout="constrained")
        gene_map(clusters, cell_class=class_name, ax=figure.subplots())
        figure.savefig(directory / f"{stem}.png", dpi=_PNG_DPI)
        save_vector_files(figure, directory / stem)
