"""`evaluate`: score embeddings, and write the report."""

from collections.abc import Iterable
from os import PathLike

from anndata import AnnData

from opscorrect.api.config import accept_config
from opscorrect.cells.annotation import LabelOptions
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.devices import choose_device
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.evaluation import Evaluation, evaluate_embeddings
from opscorrect.evaluation.inputs import select_inputs
from opscorrect.io.h5ad_reader import load_embeddings
from opscorrect.outputs import DirectoryOutput, check_inputs_current
from opscorrect.paths import PathInput, to_strings
from opscorrect.progress import log
from opscorrect.report.render import PAGE
from opscorrect.report.storage import add_screen_size, read_report, write_report


@accept_config("evaluate")
def evaluate(
    embeddings: PathInput | AnnData | Iterable[PathInput | AnnData] = DEFAULT_OUTPUTS["embed"],
    *,
    corum: PathInput | None = None,
    gene_table: PathInput | None = None,
    rep: str | Iterable[str] | None = None,
    env: str | Iterable[str] | None = None,
    target: str | None = None,
    control: str | Iterable[str] | None = None,
    out: PathInput | None = None,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Evaluation:
    """Score the batch effect and the biology of embeddings from any tool, and judge the first.

    Parameters
    ----------
    embeddings
        An `.h5ad` file, which is read in blocks, or an AnnData. A list of them is compared on the cells whose
        `obs_names` are in all, with the labels of the first; its keys have the form "file:X_zc".
    corum
        A file of protein complexes: CORUM, clusters, pairs, long or GMT.
    gene_table
        HGNC's gene table. Previous symbols are matched to `corum`, and chromosome-arm bias is measured and removed
        from the gene profiles that the complex scores use.
    rep
        Keys of `obsm`, or "X". The default is `X_zc`, `X_zs` and the baselines, and `X_zc` or `X` of further files.
    env
        The columns that define a batch. The default is that of the run, or the well.
    target
        The column of the perturbation. The default is that of the run, or the gene.
    control
        Names or globs of the negative controls. The default is that of the run, or the usual non-targeting names.
    out
        The output directory, for `report.html`, its figures and its tables. Nothing is written without it.
    seed
        The seed of subsamples, probes, permutations and bootstrap replicates.
    device
        "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
    force
        Whether to replace an output that was made with other inputs or settings.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Evaluation
        The scores, the verdict, the notes and a methods paragraph.

    Raises
    ------
    InputError
        If a file, key or column is absent, the files share no cells, or `out` holds another output and `force` is
        False.
    """
    sources = [embeddings] if isinstance(embeddings, str | PathLike | AnnData) else list(embeddings)
    labels = LabelOptions(env=to_strings(env), target=target, control=to_strings(control))
    check_inputs_current(sources)
    inputs = select_inputs([load_embeddings(source) for source in sources], to_strings(rep))
    context = EvaluationContext(
        inputs,
        labels,
        corum=corum,
        gene_table=gene_table,
        seed=seed,
        device=choose_device(device),
        collects_subsamples=out is not None,
    )
    if out is None:
        return evaluate_embeddings(context)
    # An AnnData in memory has no file to fingerprint, so it is identified by its scores.
    is_in_memory = any(isinstance(source, AnnData) for source in sources)
    scored = evaluate_embeddings(context) if is_in_memory else None
    settings = (context.keys, labels, seed, corum is None, scored and (scored.metrics, scored.verdict))
    output = DirectoryOutput.from_settings(out, "report", inputs=[*sources, corum, gene_table], settings=settings)
    evaluation = output.reuse_or_compute(
        compute=lambda: add_screen_size(scored or evaluate_embeddings(context)),
        write=write_report,
        read=read_report,
        force=force,
    )
    log.info(f"The report is {output.path / PAGE}.")
    return evaluation
