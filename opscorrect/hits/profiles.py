"""Assembles the profiles, the hits and the other tables of a screen."""

import json
from collections.abc import Collection
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import InputError
from opscorrect.genes.arms import remove_arm_bias
from opscorrect.hits.calibration import FAILED
from opscorrect.hits.calling import BlockReader, HitCaller, HitSettings, HitTables, adjust_p_values
from opscorrect.hits.results import Profiles
from opscorrect.hits.vectors import ProfileMap
from opscorrect.io.gene_table import GeneTable
from opscorrect.io.h5ad_reader import Embeddings, iter_blocks
from opscorrect.keys import MEASUREMENTS
from opscorrect.outputs import Manifest, create_manifest
from opscorrect.stats.grouped import average_by_group


def compute_profiles(
    embeddings: Embeddings, annotation: Annotation, settings: HitSettings, device: torch.device | None = None
) -> Profiles:
    """Compute the profiles and every table that `settings` asks for."""
    if settings.reference and not settings.interaction:
        raise InputError(f"--reference {settings.reference} needs --interaction, the column that has that value.")
    caller = HitCaller(embeddings, annotation, settings, device)
    interactions = caller.compare_conditions(settings.interaction) if settings.interaction else None
    proportions = caller.compare_classes() if settings.by else None
    tables = caller.call_hits(tests_guides=True, checks_calibration=True)
    for table in (interactions, proportions):
        if table is not None:
            q_values = np.nan if tables.calibration_status == FAILED else adjust_p_values(table["p_value"])
            table.insert(table.columns.get_loc("p_value") + 1, "q_value", q_values)
    responders = caller.score_responders(tables.genes)

    key = caller.tested_key if caller.has_learned_genes else caller.key
    profile_map = _fit_profile_map(caller, key)
    if settings.gene_table:
        profile_map = _remove_arm_bias(profile_map, tables, settings.gene_table, settings.null_genes)
    profiles = _build_profiles(caller, tables, profile_map.compute_replicate_profiles())
    del caller  # Frees the summary of the measurements, which is as large as the table of wells.
    return replace(
        profiles,
        responders=responders,
        pycytominer=profile_map.compute_well_profiles(iter_blocks(embeddings.matrices[key]), annotation.obs),
        proportions=proportions,
        interactions=interactions,
    )


def find_hits(
    embeddings: Embeddings,
    annotation: Annotation,
    *,
    rep: str | None = None,
    seed: int = 0,
    check_calibration: bool = True,
    device: torch.device | None = None,
    read_blocks: BlockReader | None = None,
) -> Profiles:
    """Compute only the table of hits, in one pass over the cells. The profiles of the result have no columns."""
    caller = HitCaller(embeddings, annotation, HitSettings(rep=rep, seed=seed), device, read_blocks)
    tables = caller.call_hits(tests_guides=False, checks_calibration=check_calibration)
    return _build_profiles(caller, tables, np.zeros((len(tables.guides), 0)))


def _fit_profile_map(caller: HitCaller, key: str) -> ProfileMap:
    summary = caller.summarize_matrix(key)
    if key != caller.key:
        return ProfileMap.from_measurements(summary)
    if caller.is_zc and not caller.has_learned_genes:
        return ProfileMap.from_weighted_embedding(summary)
    return ProfileMap.from_fixed_embedding(summary)


def _remove_arm_bias(
    profile_map: ProfileMap, tables: HitTables, gene_table: GeneTable, null_genes: Collection[str] | None
) -> ProfileMap:
    """Subtract each chromosome arm's offset from the profiles. Add `chromosome_arm` and notes to `tables`."""
    genes = tables.genes
    gene_rows = profile_map.summary.index.replicates.gene_rows
    profiles = average_by_group(profile_map.compute_replicate_profiles(), gene_rows, len(genes))
    offsets = np.zeros_like(profiles)
    genes["chromosome_arm"] = ""
    for name, rows in genes.groupby("class").indices.items():
        correction = remove_arm_bias(list(genes["gene"].iloc[rows]), profiles[rows], gene_table, null_genes)
        offsets[rows] = correction.offsets
        genes.loc[rows, "chromosome_arm"] = [arm or "" for arm in correction.arms]
        tables.notes.append(f"{name}: {correction.message}" if name else correction.message)
    tables.notes.append("Effects and p-values do not depend on that correction.")
    return replace(profile_map, replicate_offsets=offsets[gene_rows])


def _build_profiles(caller: HitCaller, tables: HitTables, guide_profiles: np.ndarray) -> Profiles:
    replicates = caller.replicates
    manifest = caller.embeddings.manifest
    record = create_manifest(
        "profiles",
        "",
        rep=caller.key,
        by=replicates.by,
        notes=tables.notes,
        terms=asdict(caller.terms),
        labels=caller.annotation.options,
        calibration_status=tables.calibration_status,
        calibration_message=tables.calibration_message,
        **{name: manifest[name] for name in ("design", "aliases") if name in manifest},
    )
    gene_profiles = average_by_group(guide_profiles, replicates.gene_rows, len(tables.genes))
    genes = _build_anndata(gene_profiles, replicates.format_obs(tables.genes), record)
    if tables.shifts is not None:
        genes.obsm[MEASUREMENTS] = pd.DataFrame(tables.shifts, genes.obs_names, manifest[MEASUREMENTS])
    guides = _build_anndata(guide_profiles, replicates.format_obs(tables.guides), record)
    return Profiles(genes, guides, tables.calibration, embeddings_path=caller.embeddings.path)


def _build_anndata(profiles: np.ndarray, obs: pd.DataFrame, record: Manifest) -> AnnData:
    """Wrap `profiles` with their principal components, since scanpy's own PCA refuses 50 rows or fewer."""
    profiles = profiles.astype(np.float32)
    centered = profiles - profiles.mean(0)
    obsm = {record["rep"]: profiles, "X_pca": centered @ np.linalg.svd(centered, full_matrices=False)[2].T}
    obsm.pop("X", None)
    return AnnData(profiles, obs, obsm=obsm, uns={"opscorrect": json.dumps(record)})
