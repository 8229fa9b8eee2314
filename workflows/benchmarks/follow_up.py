"""Interactions, class proportions and penetrance against simulated truth, and responders against Mixscape.

usage: python follow_up.py [conditions|penetrance|mixscape] [--seeds 1000 1002] [--data DIRECTORY]
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from calibration import LEVEL, Row, use_temporary_directory
from scipy.stats import mannwhitneyu, norm, spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors

import opscorrect as oc
from opscorrect.simulation.truth import FACTORS

SCREEN: Row = {"cells": 36_000, "genes": 60, "wells": 6}
STRONG_EFFECT = 3
"""The shift of a strong gene's responding cells, in cell-to-cell standard deviations."""
ORACLE_DIRECTION_COUNT = 24


def count_calls(table: pd.DataFrame, is_true: pd.Series) -> Row:
    """Count the true and the false calls. `is_true` is indexed by gene."""
    is_positive = is_true.reindex(table["gene"].astype(str)).to_numpy(bool)
    is_called = table["q_value"].to_numpy() < LEVEL
    return {
        "planted": is_positive.sum(),
        "found": np.sum(is_called & is_positive),
        "false": np.sum(is_called & ~is_positive),
        "null": np.sum(~is_positive),
        "null p<0.05": np.sum(table["p_value"][~is_positive] < LEVEL),
    }


def compute_oracle_features(cells: AnnData, screen: Path) -> dict[str, np.ndarray]:
    """Return two inputs for the test that need the simulator's truth, and so show what limits its power.

    They are the directions of the measurements that best predict each cell's true factor values, and those values.
    """
    keys = cells.obs[["well", "tile", "label"]].astype(str)
    truth = keys.merge(pd.read_parquet(screen / "truth/cells.parquet").astype(dict.fromkeys(keys, str)), how="left")
    factors, measurements = (
        (table - table.groupby(keys["well"].to_numpy()).transform("mean")).to_numpy(float)
        for table in (truth[list(FACTORS)], pd.DataFrame(np.asarray(cells.obsm["measurements"])))
    )
    predictions = Ridge(10).fit(measurements, factors).predict(measurements)
    directions = PCA(ORACLE_DIRECTION_COUNT, random_state=0).fit_transform(predictions)
    return {"known directions": directions, "true factors": factors}


def score_conditions(seed: int) -> pd.DataFrame:
    """Count the calls on a screen with a drug and a cell class."""
    screen = oc.simulate("screen", drug_effect=2, reversal_share=0.5, class_effect=2.5, seed=seed, **SCREEN)
    cells = oc.embed(oc.train(plates=screen / "plates.zarr", condition="treatment", steps=0))
    profiles = oc.profiles(cells, by="phase", interaction="treatment")
    assert profiles.proportions is not None
    assert profiles.interactions is not None
    drug, genes = (pd.read_parquet(screen / f"truth/{name}.parquet").set_index("gene") for name in ("drug", "genes"))
    mitotic = profiles.proportions[profiles.proportions["class"] == "mitotic"]
    counts = {"interactions": count_calls(profiles.interactions, drug["interacts"])}
    for name, features in compute_oracle_features(cells, screen).items():
        interactions = oc.profiles(AnnData(features, cells.obs), interaction="treatment").interactions
        assert interactions is not None
        counts[f"interactions, {name}"] = count_calls(interactions, drug["interacts"])
    counts["proportions"] = count_calls(mitotic, genes["changes_class"])
    return pd.DataFrame(counts).T


def score_penetrance(seed: int) -> pd.DataFrame:
    """Return the estimated and the true penetrance of each hit, and the effect of its responding cells."""
    screen = oc.simulate("screen", gene_effect=4, min_penetrance=0.2, seed=seed, **SCREEN)
    hits = oc.profiles(oc.embed(oc.train(plates=screen / "plates.zarr", steps=0))).hits.dropna(subset="penetrance")
    truth = pd.read_parquet(screen / "truth/genes.parquet").set_index("gene").loc[hits["gene"].astype(str)]
    fractions = truth["responding_fraction"].to_numpy()
    return pd.DataFrame({"error": hits["penetrance"] - fractions, "shift": hits["effect"] / fractions})[
        truth["active"].to_numpy()
    ]


def run_mixscape(table: pd.DataFrame, gene: str) -> pd.DataFrame | None:
    """Classify the cells of `gene` as Papalexi et al. 2021 describe, or return None if under 5 transcripts differ.

    A cell's signature is its difference from its 20 nearest controls of the same replicate. Signatures are projected
    on the mean difference of the perturbed cells, in the differential transcripts, and a mixture with a fixed control
    component is fitted. That is repeated with the cells that it calls perturbed.
    """
    values = table.filter(regex="^rna_").to_numpy(float)
    is_control = (table["gene"] == "nontargeting").to_numpy()
    components = PCA(40, random_state=0).fit_transform((values - values.mean(0)) / values.std(0))
    rows = np.flatnonzero(is_control | (table["gene"] == gene))
    signatures = np.zeros_like(values)
    for replicate in table["replicate"].unique():
        is_member = (table["replicate"] == replicate).to_numpy()
        controls = np.flatnonzero(is_member & is_control)
        queries = rows[is_member[rows]]
        neighbors = NearestNeighbors(n_neighbors=20).fit(components[controls]).kneighbors(components[queries])[1]
        signatures[queries] = values[queries] - values[controls[neighbors]].mean(1)
    cells = rows[~is_control[rows]]
    is_differential = mannwhitneyu(values[cells], values[is_control]).pvalue < LEVEL / values.shape[1]
    if is_differential.sum() < 5:
        return None
    signatures = signatures[:, is_differential]
    probabilities = np.ones(len(cells))
    for _ in range(10):
        direction = signatures[cells[probabilities > 0.5]].mean(0) - signatures[is_control].mean(0)
        scores = signatures[cells] @ direction
        null_scores = signatures[is_control] @ direction
        null_density = norm.pdf(scores, null_scores.mean(), null_scores.std())
        for _ in range(50):
            mean = np.average(scores, weights=probabilities)
            density = norm.pdf(scores, mean, np.sqrt(np.average((scores - mean) ** 2, weights=probabilities)))
            weight = min(probabilities.mean(), 0.99)
            probabilities = weight * density / (weight * density + (1 - weight) * null_density)
    return pd.DataFrame({"score": scores, "probability": probabilities}, table.index[cells])


def compare_with_mixscape(data: Path) -> pd.DataFrame:
    """Compare the responders of each hit of the Papalexi screen with Mixscape's."""
    table = pd.read_parquet(data / "papalexi_cells/cells.parquet")
    table.assign(Metadata_row=table.index).to_parquet("cells.parquet")
    cells = oc.embed(oc.train(features="cells.parquet", env="replicate"))
    profiles = oc.profiles(cells)
    print(profiles.hits.iloc[:12, :6].to_string())
    assert profiles.responders is not None
    responders = profiles.responders.set_index(cells.obs["Metadata_row"][profiles.responders["cell_id"]].to_numpy(int))
    rows = {}
    for gene, ours in responders.groupby("gene", observed=True):
        reference = run_mixscape(table, str(gene))
        if reference is not None:
            reference = reference.loc[ours.index]
            rows[gene] = {
                "Spearman": spearmanr(ours["score"], reference["score"]).statistic,
                "same class": np.mean((ours["probability"] > 0.5) == (reference["probability"] > 0.5)),
                "penetrance": ours["probability"].mean(),
                "Mixscape's": reference["probability"].mean(),
            }
    return pd.DataFrame(rows).T


def score_seeds(score: Callable[[int], pd.DataFrame], seeds: range) -> pd.DataFrame:
    """Run `score` for each seed in an empty directory. The seed is the first level of the result's index."""
    tables = {}
    for seed in seeds:
        with use_temporary_directory():
            tables[seed] = score(seed)
    return pd.concat(tables)


def main() -> None:
    """Print one comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["conditions", "penetrance", "mixscape"], nargs="?", help="The default is all.")
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 1002], metavar=("FIRST", "END"))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), help="The directory of public data.")
    arguments = parser.parse_args()
    if arguments.part == "mixscape" and not arguments.data:
        parser.error("mixscape needs --data.")
    seeds = range(*arguments.seeds)
    if arguments.data and arguments.part in (None, "mixscape"):
        with use_temporary_directory():
            print(compare_with_mixscape(arguments.data).round(2).to_string(), flush=True)
    if arguments.part in (None, "conditions"):
        calls = score_seeds(score_conditions, seeds)
        print(calls.to_string(), calls.groupby(level=1, sort=False).sum().to_string(), sep="\n\n", flush=True)
    if arguments.part in (None, "penetrance"):
        errors = score_seeds(score_penetrance, seeds)
        strata = errors["error"].groupby(np.where(errors["shift"] >= STRONG_EFFECT, "strong", "weak"))
        print(strata.agg(genes="size", median_error="median", within_a_tenth=lambda error: (error.abs() <= 0.1).sum()))


if __name__ == "__main__":
    main()
