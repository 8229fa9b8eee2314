"""A function for each score, and for the profiles and the named measurements of an AnnData."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from opscorrect.cells.annotation import LabelOptions
from opscorrect.devices import choose_device
from opscorrect.errors import InputError, format_names
from opscorrect.evaluation.context import EvaluationContext
from opscorrect.evaluation.inputs import select_inputs
from opscorrect.evaluation.scorer import Scorer
from opscorrect.hits.replicates import format_profile_names
from opscorrect.io.h5ad_reader import Embeddings
from opscorrect.keys import MEASUREMENTS
from opscorrect.paths import PathInput, to_absolute_path, to_strings

Names: TypeAlias = str | Iterable[str] | None


def _create_scorer(
    adata: AnnData,
    rep: str | None,
    env: Names,
    target: str | None,
    control: Names,
    seed: int,
    device: str | None,
    corum: PathInput | None = None,
    gene_table: PathInput | None = None,
) -> Scorer:
    embeddings = Embeddings.from_anndata(adata)
    inputs = select_inputs([embeddings], [embeddings.resolve_key(rep)])
    labels = LabelOptions(env=to_strings(env), target=target, control=to_strings(control))
    context = EvaluationContext(
        inputs, labels, corum=corum, gene_table=gene_table, seed=seed, device=choose_device(device)
    )
    if corum is not None and not adata.is_view:
        adata.uns["corum"] = to_absolute_path(corum)
    return context.get_scorer()


def corum_auprc(
    adata: AnnData,
    corum: PathInput,
    *,
    gene_table: PathInput | None = None,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the average precision of the cosine between gene profiles at finding pairs that share a complex.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    corum
        A file of protein complexes. Its path is stored in `adata.uns["corum"]`, for the plots.
    gene_table
        HGNC's gene table, to match previous symbols and to remove chromosome-arm bias.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        From 0 to 1; chance is about `corum_auprc_chance`.

    Raises
    ------
    UndefinedScore
        If no two genes share a complex.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device, corum, gene_table)
    return scorer.get_score("corum_auprc", held_out)


def corum_auprc_chance(
    adata: AnnData,
    corum: PathInput,
    *,
    gene_table: PathInput | None = None,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the fraction of the scored pairs of genes that share a complex.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    corum
        A file of protein complexes. Its path is stored in `adata.uns["corum"]`, for the plots.
    gene_table
        HGNC's gene table, to match previous symbols and to remove chromosome-arm bias.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        The chance level of `corum_auprc`.

    Raises
    ------
    UndefinedScore
        If no two genes share a complex.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device, corum, gene_table)
    return scorer.get_score("corum_auprc_chance", held_out)


def corum_paper_area(
    adata: AnnData,
    corum: PathInput,
    *,
    gene_table: PathInput | None = None,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the area under precision against recall by the two-tailed protocol of Makino et al. 2025.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    corum
        A file of protein complexes. Its path is stored in `adata.uns["corum"]`, for the plots.
    gene_table
        HGNC's gene table, to match previous symbols and to remove chromosome-arm bias.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        Chance is about 0.38 times `corum_auprc_chance`.

    Raises
    ------
    UndefinedScore
        If no two genes share a complex.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device, corum, gene_table)
    return scorer.get_score("corum_paper_area", held_out)


def corum_recall(
    adata: AnnData,
    corum: PathInput,
    *,
    gene_table: PathInput | None = None,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the fraction of same-complex pairs that lie in the top or bottom 5% of all pairs of genes.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    corum
        A file of protein complexes. Its path is stored in `adata.uns["corum"]`, for the plots.
    gene_table
        HGNC's gene table, to match previous symbols and to remove chromosome-arm bias.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        From 0 to 1; chance is 0.1.

    Raises
    ------
    UndefinedScore
        If no two genes share a complex.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device, corum, gene_table)
    return scorer.get_score("corum_recall", held_out)


def well_f1(
    adata: AnnData,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the macro F1 of a logistic regression that predicts a cell's batch.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        From about `well_f1_chance`, for mixed batches, to 1.

    Raises
    ------
    UndefinedScore
        If there are fewer than two batches.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device)
    return scorer.get_score("well_f1", held_out)


def well_f1_mlp(
    adata: AnnData,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the macro F1 of a neural network that predicts a cell's batch from its whitened embedding.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        From about `well_f1_chance`, for mixed batches, to 1.

    Raises
    ------
    UndefinedScore
        If there are fewer than two batches.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device)
    return scorer.get_score("well_f1_mlp", held_out)


def well_f1_chance(
    adata: AnnData,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the chance level of `well_f1` and `well_f1_mlp`.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        One over the number of batches.

    Raises
    ------
    UndefinedScore
        If there are fewer than two batches.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device)
    return scorer.get_score("well_f1_chance", held_out)


def knn_mixing(
    adata: AnnData,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the fraction of same-batch cells among 30 nearest neighbors that is expected, over that observed.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        1 if batches are mixed; 1/n if n equal batches lie apart.

    Raises
    ------
    UndefinedScore
        If there are fewer than two batches.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device)
    return scorer.get_score("knn_mixing", held_out)


def guide_map(
    adata: AnnData,
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> float:
    """Compute the mean average precision with which a guide retrieves the other guides of its gene.

    Controls are excluded. Guides that have cells with `obs["split"] == "train"` are candidates, but never queries.

    Parameters
    ----------
    adata
        Cells, or profiles of guides or genes.
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    float
        From 0 to 1; chance falls with the number of guides.

    Raises
    ------
    UndefinedScore
        If no query guide has another guide of its gene.
    """
    scorer = _create_scorer(adata, rep, env, target, control, seed, device)
    return scorer.get_score("guide_map", held_out)


def profiles(
    adata: AnnData,
    level: Literal["gene", "guide"] = "gene",
    *,
    rep: str | None = None,
    held_out: bool = False,
    env: Names = None,
    target: str | None = None,
    control: Names = None,
    seed: int = 0,
    device: str | None = None,
) -> AnnData:
    """Average the cells of each guide, and then the guides of each gene. Cells with a `qc_reason` are omitted.

    If the run had a `condition`, each cell is first centered on the controls of its own condition. These are plain
    means, which include the cells that were trained on; `opscorrect.profiles` gives profiles that are free of
    memorized labels.

    Parameters
    ----------
    adata
        Cells, or profiles of guides.
    level
        "gene" or "guide".
    rep
        A key of `obsm`, or "X". The default is "X_zc" if it exists.
    held_out
        Whether to use only the cells that were not trained on.
    env, target, control, seed, device
        As in `opscorrect.evaluate`.

    Returns
    -------
    AnnData
        One row for each gene or guide. `obs` has `gene`, `is_control`, `n_cells`, and `n_guides` or `guide`.

    Raises
    ------
    InputError
        If no cell has a perturbation.
    """
    if level not in ("gene", "guide"):
        raise InputError(f"level must be gene or guide, not {level}.")
    biology = _create_scorer(adata, rep, env, target, control, seed, device).biology
    table, means = biology.get_gene_profiles(held_out) if level == "gene" else biology.compute_guide_profiles(held_out)
    names = pd.Index(format_profile_names(table).to_numpy(), dtype=object)
    return AnnData(means.astype(np.float32), table.set_axis(names))


def measurements(adata: AnnData) -> AnnData:
    """Return the named measurements as the variables of a new AnnData, for `scanpy.tl.rank_genes_groups` and plots.

    Parameters
    ----------
    adata
        Cells from `opscorrect.embed` or `opscorrect.read_sample`, or gene profiles from `opscorrect.profiles`.

    Returns
    -------
    AnnData
        `X` is a copy of `obsm["measurements"]`, and `var_names` are their names. `obs` and the other entries of `obsm`
        are kept. Values can be negative, so scanpy's log fold changes are meaningless: rank by its scores.

    Raises
    ------
    InputError
        If `adata` has no named measurements.
    """
    values = adata.obsm.get(MEASUREMENTS)
    names = (
        values.columns
        if isinstance(values, pd.DataFrame)
        else Embeddings.from_anndata(adata).manifest.get(MEASUREMENTS)
    )
    if values is None or names is None:
        raise InputError(
            f"adata has no named obsm['{MEASUREMENTS}']; its obsm has {format_names(adata.obsm)}. "
            "Embed the screen again with this version of opscorrect."
        )
    return AnnData(
        np.array(values),
        adata.obs.copy(),
        pd.DataFrame(index=pd.Index(names, dtype=object)),
        obsm={key: matrix for key, matrix in adata.obsm.items() if key != MEASUREMENTS},
    )
