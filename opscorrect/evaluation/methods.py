"""A methods paragraph with references, generated from the settings of the run and of the evaluation."""

from collections.abc import Iterator
from contextlib import suppress

from opscorrect import __version__
from opscorrect.errors import InputError
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.metrics.bootstrap import REPLICATE_COUNT
from opscorrect.metrics.mixing import NEIGHBOR_COUNT
from opscorrect.metrics.probes import HIDDEN_UNIT_COUNT
from opscorrect.outputs import Manifest

_REFERENCES = {
    "Benjamini and Hochberg 1995": (
        "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and powerful approach to "
        "multiple testing. Journal of the Royal Statistical Society B 57, 289-300. "
        "doi:10.1111/j.2517-6161.1995.tb02031.x"
    ),
    "Kalinin et al. 2025": (
        "Kalinin AA, Arevalo J, Serrano E, et al. (2025). A versatile information retrieval framework for evaluating "
        "profile strength and similarity. Nature Communications 16, 5181. doi:10.1038/s41467-025-60306-2"
    ),
    "Lazar et al. 2024": (
        "Lazar NH, Celik S, Chen L, et al. (2024). High-resolution genome-wide mapping of chromosome-arm-scale "
        "truncations induced by CRISPR-Cas9 editing. Nature Genetics 56, 1482-1493. doi:10.1038/s41588-024-01758-y"
    ),
    "Makino et al. 2025": (
        "Makino T, Park JW, Tagasovska N, et al. (2025). Supervised contrastive block disentanglement. arXiv:2502.07281"
    ),
    "McInnes et al. 2018": (
        "McInnes L, Healy J, Melville J (2018). UMAP: uniform manifold approximation and projection for dimension "
        "reduction. arXiv:1802.03426"
    ),
}


def describe_methods(context: EvaluationContext) -> str:
    """Describe what was done to the first embedding, followed by the references that the text cites."""
    sentences = [*_describe_run(context), *_describe_scores(context), *_describe_hit_test(context)]
    paragraph = " ".join(sentences)
    references = [reference for citation, reference in _REFERENCES.items() if citation in paragraph]
    return "\n\n".join([paragraph, *references])


def _describe_run(context: EvaluationContext) -> Iterator[str]:
    manifest = context.manifest
    rep = context.inputs.reps[context.keys[0]]
    cell_count = len(context.annotation.obs)
    if "recipe" not in manifest or rep not in ("X", "X_zc"):
        yield f"The embedding {rep} of {cell_count:,} cells was evaluated with opscorrect {__version__}."
        return
    terms = context.annotation.terms
    recipe = manifest["recipe"]
    design = manifest["design"]
    yield (
        f"{_describe_input(manifest, cell_count)} were embedded with opscorrect {manifest['version']}, which is based "
        f"on supervised contrastive block disentanglement (Makino et al. 2025), with the {terms.environment} as the "
        f"batch variable and the {terms.target} as the perturbation."
    )
    if design.get("condition"):
        yield f"Batches were compared only within levels of {design['condition']}, whose effect was kept."
    labels = terms.guides if manifest.get("contrasted") == "guides" else terms.targets
    network = manifest.get("network") or {"is_used": True}
    schedule = f"{network.get('steps', recipe['steps']):,} steps of {recipe['batch_size']:,} cells"
    if recipe["name"] == "paper":
        yield f"Two {recipe['encoder']} encoders were trained with the published loss for {schedule}."
    else:
        yield from _describe_default_recipe(context, labels, schedule, network["is_used"])
    alpha = manifest["alpha"]["alpha"] if isinstance(manifest.get("alpha"), dict) else manifest.get("alpha")
    if isinstance(alpha, int | float):
        choice = ", chosen on held-out cells" if recipe["alpha"] == "auto" else ""
        yield f"The weight of batch invariance was alpha = {alpha:g}{choice}, and the seed was {recipe['seed']}."
    if context.partition.has_trained_cells and context.annotation.is_untrained is not None:
        yield f"Of the cells, {context.annotation.is_untrained.sum():,} were not trained on."


def _describe_input(manifest: Manifest, cell_count: int) -> str:
    channels = manifest["channels"]
    if not manifest["size"]:
        return f"{cell_count:,} cells, each described by {len(channels):,} features,"
    return (
        f"Images of {cell_count:,} cells ({', '.join(channels)}; crops of {manifest['crop']} pixels, resized to "
        f"{manifest['size']})"
    )


def _describe_default_recipe(
    context: EvaluationContext, labels: str, schedule: str, uses_network: bool
) -> Iterator[str]:
    recipe = context.manifest["recipe"]
    environment = context.annotation.terms.environment
    inputs = ["Fixed morphological features" if context.manifest["size"] else "The features"]
    if recipe.get("pretrained"):
        inputs.append(f"principal components of the frozen encoder {recipe['pretrained']}")
    if uses_network:
        network = "a contrastive network"
        if recipe.get("filter_count"):
            network = f"{recipe['filter_count']} rotation-invariant filters, trained to predict mean phenotypes"
        inputs.append(f"the outputs of {network} ({schedule})")
    yield (
        f"{' and '.join(inputs)} were standardized in each {environment} and projected onto the linear directions that "
        f"best separate {labels}."
    )
    if not uses_network:
        yield "No neural network contributed to the corrected embedding."
    if recipe.get("architecture", 1) > 1:
        yield (
            f"The mean and covariance of each {environment} were then aligned, and effects of the tile and of the "
            "position in it were removed where the input recorded them."
        )
    if recipe.get("covariates"):
        yield f"The effects of {', '.join(recipe['covariates'])} were removed by regression."


def _describe_scores(context: EvaluationContext) -> Iterator[str]:
    terms = context.annotation.terms
    scorer = context.get_scorer()
    with suppress(InputError):
        scorer.get_score("knn_mixing")
        yield (
            f"Batch effects were measured by the enrichment of same-{terms.environment} cells among {NEIGHBOR_COUNT} "
            f"nearest neighbors, and by the macro F1 of a logistic regression and of a network with "
            f"{HIDDEN_UNIT_COUNT} hidden units at predicting the {terms.environment}."
        )
    with suppress(InputError):
        scorer.get_score("guide_map")
        queries = f"held-out {terms.guides}" if context.partition.has_trained_cells else terms.guides
        yield (
            f"Consistency was the mean average precision (Kalinin et al. 2025) with which {queries} retrieved the "
            f"other {terms.guides} of their {terms.target} by cosine similarity."
        )
    with suppress(InputError):
        pairs = scorer.biology.get_pairs(False)
        yield (
            "Complex recovery was the average precision of the cosine similarity between z-scored gene profiles at "
            f"finding the {pairs.is_positive.sum():,} pairs, among {len(pairs.scored_genes):,} genes, that share a "
            f"complex in {context.reference.complex_file_name}."
        )
        if context.reference.gene_table:
            yield (
                "For that score, previous gene symbols were matched through HGNC's table, and chromosome-arm bias "
                "(Lazar et al. 2024) was removed from the gene profiles."
            )
    yield (
        f"Intervals are percentiles of {REPLICATE_COUNT} bootstrap replicates, and cells were visualized with UMAP "
        "(McInnes et al. 2018)."
    )


def _describe_hit_test(context: EvaluationContext) -> Iterator[str]:
    with suppress(InputError):
        profiles = context.get_profiles()
        hits = profiles.hits
        if hits["p_value"].isna().all():
            return
        yield f"Each {context.annotation.terms.target} was compared with {hits['null'].iloc[0]} by a permutation test."
        if hits["q_value"].notna().any():
            yield "P-values were adjusted to control the false discovery rate (Benjamini and Hochberg 1995)."
        yield profiles.calibration_message
