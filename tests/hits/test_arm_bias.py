"""Chromosome-arm bias, from simulated images to corrected profiles."""

import re

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity


def read_profiles(directory):
    return anndata.read_h5ad(f"{directory}/genes.h5ad").to_df()


def compute_pair_auroc(profiles, labels):
    """Compute how well the cosine of gene profiles separates the pairs that share a label from other pairs."""
    profiles = profiles.apply(zscore).loc[labels.index]
    rows, columns = np.triu_indices(len(labels), 1)
    return roc_auc_score(labels.values[rows] == labels.values[columns], cosine_similarity(profiles)[rows, columns])


@pytest.mark.slow
def test_planted_arm_bias_is_measured_and_removed(run_command):
    sizes = ("--cells", 9000, "--genes", 80, "--wells", 2)
    # With this seed, two arms have three unexpressed genes.
    run_command("simulate", "--out", "screen", *sizes, "--gene-effect", 2, "--arm-effect", 2, "--seed", 11)
    run_command("train", "--plates", "screen/plates.zarr", "--steps", 0)
    run_command("embed")
    truth = pd.read_parquet("screen/truth/genes.parquet").set_index("gene")
    complexes = truth["complex"][truth["complex"] >= 0]
    run_command("profiles", "--out", "biased")
    biased_auroc = compute_pair_auroc(read_profiles("biased"), truth.chromosome_arm)
    assert biased_auroc > 0.9
    # Subtracting the mean of an arm's ten genes correlates them negatively, so even noise then scores under 0.5.
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 12)), truth.index)
    centered_noise = noise - noise.groupby(truth.chromosome_arm).transform("mean")
    centered_noise_auroc = compute_pair_auroc(centered_noise, truth.chromosome_arm)

    for directory, options in {"all": (), "null": ("--null-genes", "screen/unexpressed_genes.txt")}.items():
        output = run_command("profiles", "--out", directory, "--gene-table", "screen/gene_table.tsv", *options)
        before, after = map(float, re.search(r"AUROC went from ([\d.]+) to ([\d.]+);", output).groups())
        assert before == pytest.approx(biased_auroc, abs=0.05)
        assert after == pytest.approx(compute_pair_auroc(read_profiles(directory), truth.chromosome_arm), abs=0.002)
        assert centered_noise_auroc - 0.05 < after < 0.55
        assert compute_pair_auroc(read_profiles(directory), complexes) > compute_pair_auroc(
            read_profiles("biased"), complexes
        )
    assert re.search(r"\([1-9]\d* with offsets from null genes\)", output)
