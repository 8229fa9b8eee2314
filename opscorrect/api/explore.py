"""The `explore` command."""

from pathlib import Path

from anndata import AnnData

from opscorrect.api.config import accept_config
from opscorrect.api.gene_input import GeneInput
from opscorrect.errors import InputError, UndefinedScore
from opscorrect.explorer.content import build_content
from opscorrect.explorer.galleries import build_images
from opscorrect.explorer.page import compute_image_budget, read_page_manifest, render_page
from opscorrect.genes.cell_samples import CropStore
from opscorrect.genes.clusters import MAX_GENE_COUNT, Clusters, ClusterSettings, cluster_profiles, open_clusters
from opscorrect.hits.results import Profiles
from opscorrect.io.h5ad_reader import open_embeddings
from opscorrect.outputs import FileOutput, create_manifest
from opscorrect.outputs.manifests import find_h5ad_manifest
from opscorrect.paths import PathInput
from opscorrect.progress import log


@accept_config("explore")
def explore(
    profiles: PathInput | Profiles | AnnData = "profiles",
    *,
    clusters: PathInput | Clusters | None = None,
    embeddings: PathInput | None = None,
    crops: PathInput | None = None,
    out: PathInput = "explore.html",
    seed: int = 0,
    force: bool = False,
    config: PathInput | None = None,
) -> Path:
    """Write one offline page, under 50 MB, with the gene map, the hits, and each gene's cells, guides and neighbors.

    Parameters
    ----------
    profiles
        The output of `opscorrect.profiles`, or another tool's `.h5ad` file or AnnData with one row for each gene.
    clusters
        The output of `opscorrect.cluster`, whose map and cluster names are then shown. By default the hits are
        clustered with that function's defaults.
    embeddings
        The `.h5ad` file of the cells, if it has moved or `opscorrect.profiles` was given an AnnData.
    crops
        The crop cache, if it has moved. If no crops are found, the page has no images.
    out
        The output file.
    seed
        The seed of the cells that are shown, and of the clusters.
    force
        Whether to replace an output that was made with other inputs or settings.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    pathlib.Path
        The page.

    Raises
    ------
    InputError
        If there are over 50,000 profiles, `embeddings` or `crops` does not give the images, or `out` holds another
        output and `force` is False.
    """
    source = GeneInput.from_argument(profiles, None, reads_responders=True)
    if len(source.genes.table) > MAX_GENE_COUNT:
        raise InputError(
            f"There are {len(source.genes.table):,} profiles, and the page's limit is {MAX_GENE_COUNT:,}. "
            "Run opscorrect profiles with a higher --min-cells, or fewer classes of --by."
        )
    gene_clusters = clusters if clusters is None or isinstance(clusters, Clusters) else open_clusters(clusters)
    recorded_path = source.profiles.embeddings_path if source.profiles else None
    embeddings_path = Path(embeddings) if embeddings else recorded_path
    try:
        store = _open_crops(source.profiles, embeddings_path, crops)
    except UndefinedScore as error:
        if embeddings or crops:
            raise
        log.warning(f"The page will have no images. {error}")
        store = None
    cluster_state = gene_clusters and (gene_clusters.genes.obs.to_csv(), gene_clusters.genes.obsm["X_umap"].tolist())
    output = FileOutput.from_settings(
        out,
        "explorer",
        inputs=[*source.paths, clusters, embeddings, crops],
        settings=(source.compute_fingerprint(), cluster_state, store and store.manifest["key"], seed),
        read_manifest=read_page_manifest,
    )
    if output.is_up_to_date(force):
        return output.path

    # The page is for sharing, so its manifest has no paths.
    manifest = create_manifest(output.kind, output.key)
    gene_clusters = gene_clusters or cluster_profiles(source.genes, ClusterSettings(seed=seed))
    content = build_content(source.genes, source.profiles, gene_clusters, seed)
    byte_budget = compute_image_budget(manifest, content)
    images = None
    if store and source.profiles and embeddings_path:
        with open_embeddings(embeddings_path) as cells:
            images = build_images(source.genes, source.profiles, cells, store, byte_budget, seed)
        missing_count = images["random"].count(None)
        if missing_count:
            log.warning(f"To stay under 50 MB, the {missing_count:,} profiles of highest p-value have no images.")
    with output.stage_output() as directory:
        output.get_staged_path(directory).write_text(render_page(manifest, content, images), encoding="utf-8")
    return output.path


def _open_crops(profiles: Profiles | None, embeddings_path: Path | None, crops: PathInput | None) -> CropStore | None:
    """Open the crop cache, or return None if the screen has no images. Raise `UndefinedScore` if it cannot be found."""
    if profiles is None:
        if embeddings_path or crops:
            raise UndefinedScore("--embeddings and --crops need the whole directory that opscorrect profiles wrote.")
        return None
    if embeddings_path is None or not embeddings_path.is_file():
        raise UndefinedScore(f"The cells are not in {embeddings_path or 'a file'}. Name their file with --embeddings.")
    manifest = find_h5ad_manifest(embeddings_path) or {}
    return CropStore.from_embeddings(manifest, embeddings_path, crops) if manifest.get("size") or crops else None
