"""Scores the default and every baseline on simulated screens.

    python workflows/benchmarks/simulated.py --out DIR [--checkout DIR]

Seeds below 1000 are for tuning, and results are reported on the others.
"""

from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import anndata
import click
import numpy as np
import pandas as pd
from comparison import Case, Comparison, Scores, add_comparison_options, report_results

import opscorrect as oc
from opscorrect.metrics.bootstrap import bootstrap_auprc, compute_interval
from opscorrect.metrics.corum import GenePairs

SCREENS: dict[str, dict[str, Any]] = {
    "standard": {"cells": 35_000, "genes": 100},
    "confounded": {"cells": 35_000, "genes": 100, "confounding": 0.8},
    "large": {"cells": 500_000, "genes": 500, "structure_share": 0.75},
}


def score_embedding(adata: anndata.AnnData, key: str, complexes: Path, is_confounded: bool) -> Scores:
    """Where wells hold different genes, only their controls should mix."""
    comparable = adata[adata.obs["is_control"].to_numpy()].copy() if is_confounded else adata
    return {
        "corum_auprc": oc.tl.corum_auprc(adata, complexes, rep=key),
        "knn_mixing": oc.tl.knn_mixing(comparable, rep=key),
        "well_f1_mlp_over_chance": oc.tl.well_f1_mlp(comparable, rep=key) / oc.tl.well_f1_chance(comparable, rep=key),
    }


def _pair_genes(embeddings: Path, complexes: Path) -> GenePairs:
    profiles = oc.tl.profiles(anndata.read_h5ad(embeddings))
    profiles = profiles[~profiles.obs["is_control"].to_numpy()]
    members = pd.read_csv(complexes, sep="\t")["subunits_gene_name"].str.split(";")
    indices = [np.flatnonzero(profiles.obs["gene"].isin(genes)) for genes in members]
    return GenePairs.from_profiles(profiles.X, np.array([pair for rows in indices for pair in combinations(rows, 2)]))


def describe_auprc_ratio(embeddings: Path, reference: Path, complexes: Path) -> str:
    """Describe the ratio of two files' `corum_auprc`, with a 95% interval from a paired bootstrap over genes."""
    numerator, denominator = (_pair_genes(path, complexes) for path in (embeddings, reference))
    low, high = compute_interval(bootstrap_auprc(numerator, 0) / bootstrap_auprc(denominator, 0))
    scores = numerator.compute_auprc(), denominator.compute_auprc()
    return f"{scores[0]:.3f} / {scores[1]:.3f} = {scores[0] / scores[1]:.2f} ({low:.2f} to {high:.2f})"


def create_case(name: str, seed: int, out: Path) -> Case:
    screen = oc.simulate(out / "inputs" / f"{name}{seed}", seed=seed, **SCREENS[name])
    score = partial(score_embedding, complexes=screen / "complexes.tsv", is_confounded="confounding" in SCREENS[name])
    return Case(name, str(seed), {"plates": screen / "plates.zarr"}, score)


@click.command(help=__doc__)
@click.option("--screen", "names", type=click.Choice(list(SCREENS)), multiple=True, default=["standard", "confounded"])
@click.option("--seed", "seeds", type=int, multiple=True, default=[1000, 1001, 1002])
@add_comparison_options
def main(names: tuple[str, ...], seeds: tuple[int, ...], **options: Any) -> None:
    comparison = Comparison(**options)
    report_results(comparison, (create_case(name, seed, comparison.out) for name in names for seed in seeds))
    if {"default", "no_network"} <= set(comparison.methods):
        for name, seed in product(names, seeds):
            directory = comparison.out / name / str(seed)
            complexes = comparison.out / "inputs" / f"{name}{seed}" / "complexes.tsv"
            paths = directory / "default/embeddings.h5ad", directory / "no_network/embeddings.h5ad"
            click.echo(f"{name} {seed}: AUPRC with and without the network: {describe_auprc_ratio(*paths, complexes)}")


if __name__ == "__main__":
    main()
