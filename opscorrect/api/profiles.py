"""The `profiles` command."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from anndata import AnnData

from opscorrect.api.config import accept_config
from opscorrect.cells.annotation import Annotation, LabelOptions
from opscorrect.devices import choose_device
from opscorrect.hits.calling import HitSettings
from opscorrect.hits.profiles import compute_profiles
from opscorrect.hits.results import Profiles
from opscorrect.hits.storage import open_profiles, write_profiles
from opscorrect.io.gene_lists import read_genes
from opscorrect.io.gene_table import read_gene_table
from opscorrect.io.h5ad_reader import open_embeddings
from opscorrect.outputs import DirectoryOutput, check_inputs_current
from opscorrect.paths import PathInput, to_strings


@accept_config("profiles")
def profiles(
    embeddings: PathInput | AnnData = "embeddings.h5ad",
    *,
    by: str | None = None,
    interaction: str | None = None,
    reference: str | None = None,
    null_genes: PathInput | Iterable[str] | None = None,
    gene_table: PathInput | None = None,
    min_cells: int = 1,
    rep: str | None = None,
    env: str | Iterable[str] | None = None,
    target: str | None = None,
    control: str | Iterable[str] | None = None,
    out: PathInput | None = None,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Profiles:
    """Average cells into guides and genes, and test each gene against the null.

    Parameters
    ----------
    embeddings
        An `.h5ad` file, which is read in blocks, or an AnnData of cells.
    by
        A column of cell classes or conditions. Each class is tested against its own null, and each gene's fraction
        of cells in each class is tested too.
    interaction
        A column of conditions. Each gene's effect at each level is compared with its effect at `reference`.
    reference
        A value of `interaction`. The default is one with a name like `DMSO`, or else the first in sorted order.
    null_genes
        Genes that are known to have no effect, as a file or a list. They replace the controls as the null.
    gene_table
        HGNC's table of genes. With it, chromosome-arm bias is measured and removed from the profiles.
    min_cells
        Genes with fewer cells are left out; with `by`, in that class.
    rep
        A key of `obsm`, or `X`. The default is `X_zc`.
    env
        The columns that define a batch. The default is that of the run.
    target
        The column of the perturbation. The default is that of the run.
    control
        Names or globs of the negative controls. The default is that of the run.
    out
        The output directory. Nothing is written without it.
    seed
        The seed of the permutations and the decoys.
    device
        "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
    force
        Whether to replace an output that was made with other inputs or settings.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Profiles
        The profiles, the hits and the other tables.

    Raises
    ------
    InputError
        If a named column or value is absent, or `out` holds another output and `force` is False.
    """
    torch_device = choose_device(device)
    null_names = read_genes(Path(null_genes)) if isinstance(null_genes, str | PathLike) else null_genes
    settings = HitSettings(
        rep=rep,
        by=by,
        null_genes=None if null_names is None else sorted(set(null_names)),
        min_cells=min_cells,
        interaction=interaction,
        reference=None if reference is None else str(reference),
        gene_table=None if gene_table is None else read_gene_table(gene_table),
        seed=seed,
    )
    labels = LabelOptions(env=to_strings(env), target=target, control=to_strings(control))

    def compute_result() -> Profiles:
        with open_embeddings(embeddings) as cells:
            return compute_profiles(cells, Annotation(cells.obs, cells.manifest, labels), settings, torch_device)

    if out is None:
        check_inputs_current([embeddings])
        return compute_result()
    # An AnnData in memory has no file to fingerprint, so it is identified by its results.
    result = compute_result() if isinstance(embeddings, AnnData) else None
    state = None if result is None else (result.hits.to_csv(), result.genes.X.sum(0).tolist())
    output = DirectoryOutput.from_settings(
        out, "profiles", inputs=[embeddings, null_genes, gene_table], settings=(settings, labels, state)
    )
    return output.reuse_or_compute(
        compute=lambda: result or compute_result(), write=write_profiles, read=open_profiles, force=force
    )
