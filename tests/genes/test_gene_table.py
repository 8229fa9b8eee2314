from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import scale

import opscorrect as oc
from opscorrect.genes.arms import measure_arm_bias, remove_arm_bias
from opscorrect.genes.symbols import match_symbols
from opscorrect.io.complexes import Complexes, read_complexes
from opscorrect.io.gene_table import GeneTable, read_gene_table

ROWS = [
    ("NEW1", "OLD1|OLDER1", "17p13.1"),
    ("NEW2", "OLD2|SHARED", "Xq28"),
    ("NEW3", "SHARED|REUSED", "1q21-q22"),
    ("REUSED", "", "Xp22.33 and Yp11.2"),
    ("C1orf43", "", "2pter-q12"),
    ("MT-ND1", "", "mitochondria"),
]


def write_gene_table(columns=("symbol", "prev_symbol", "location"), separator="\t", delimiter="|"):
    rows = [(symbol, previous.replace("|", delimiter), location) for symbol, previous, location in ROWS]
    pd.DataFrame(rows, columns=columns).to_csv("genes.txt", sep=separator, index=False)
    return "genes.txt"


def simulate_arms(arm_sizes, arm_effect, seed=0):
    rng = np.random.default_rng(seed)
    arms = np.repeat(np.arange(len(arm_sizes)), arm_sizes)
    genes = [f"G{index}" for index in range(len(arms))]
    profiles = rng.normal(size=(len(arms), 30)) + arm_effect * rng.normal(size=(len(arm_sizes), 30))[arms]
    return genes, profiles, GeneTable({gene: f"{arm}p" for gene, arm in zip(genes, arms, strict=True)}, {})


def test_read_gene_table_gives_an_arm_only_for_locations_on_one_arm():
    table = read_gene_table(write_gene_table())
    symbols = ["NEW1", "OLD2", "NEW3", "SHARED", "REUSED", "C1orf43", "MT-ND1", "nontargeting"]
    assert table.get_arms(symbols) == ["17p", "Xq", "1q", None, None, None, None, None]


def test_read_gene_table_reads_a_custom_download_like_the_complete_set():
    expected = read_gene_table(write_gene_table())
    assert (
        read_gene_table(write_gene_table(("Approved symbol", "Previous symbols", "Chromosome"), ";", ", ")) == expected
    )


def test_read_gene_table_names_the_missing_columns():
    Path("genes.csv").write_text("symbol,name\nTP53,tumor protein\n")
    with pytest.raises(oc.InputError, match="no column prev_symbol, location"):
        read_gene_table("genes.csv")


@pytest.mark.parametrize(
    ("genes", "symbol", "expected_member", "expected_statuses"),
    [
        (["NEW1"], "OLD1", "NEW1", ["matched"]),
        (["OLD1"], "NEW1", "OLD1", ["matched"]),
        (["OLD1"], "OLDER1", "OLD1", ["matched"]),
        (["C1ORF43"], "C1orf43", "C1ORF43", ["matched"]),
        (["NEW1", "OLD1"], "NEW1", "NEW1", []),
        (["OLD1", "OLDER1"], "NEW1", "NEW1", ["ambiguous", "ambiguous"]),
        (["NEW2"], "SHARED", "SHARED", ["ambiguous"]),
        (["SHARED"], "NEW2", "NEW2", ["ambiguous"]),
        (["NEW3"], "REUSED", "REUSED", ["ambiguous"]),
        (["REUSED"], "NEW3", "NEW3", ["ambiguous"]),
    ],
)
def test_match_symbols_renames_only_unambiguous_members(genes, symbol, expected_member, expected_statuses):
    complexes = Complexes([("complex", frozenset({symbol, "PARTNER"}))])
    matches = match_symbols(complexes, genes, read_gene_table(write_gene_table()))
    assert matches.complexes.genes == {expected_member, "PARTNER"}
    assert list(matches.table["status"]) == expected_statuses
    assert (f"{genes[0]} = {symbol}" in matches.message) == bool(expected_statuses)


def test_measure_arm_bias_equals_the_auroc_of_scikit_learn():
    genes, profiles, table = simulate_arms([100, 150, 50], 0.2)
    arms = np.array(table.get_arms(genes))
    pairs = np.triu_indices(len(genes), 1)
    expected = roc_auc_score((arms[:, None] == arms)[pairs], cosine_similarity(scale(profiles))[pairs])
    assert measure_arm_bias(genes, profiles, table) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("arm_effect", [0, 0.5, 3])
def test_remove_arm_bias_leaves_an_auroc_near_one_half(arm_effect):
    correction = remove_arm_bias(*simulate_arms([40] * 20, arm_effect))
    assert correction.auroc_after == pytest.approx(0.5, abs=0.04)
    assert correction.auroc_before > 0.75 or np.std(correction.offsets) < 0.05


def test_remove_arm_bias_changes_neither_small_arms_nor_the_neighbors_of_a_strong_hit():
    genes, profiles, table = simulate_arms([2, 4, 6, 50, 50], 0)
    profiles[[0, 1, 6]] += 20
    offsets = remove_arm_bias(genes, profiles, table).offsets
    assert not offsets[:6].any()
    assert np.abs(offsets).max() < 0.5


def test_remove_arm_bias_with_null_genes_keeps_a_phenotype_that_most_of_an_arm_shares():
    genes, profiles, table = simulate_arms([40] * 10, 1)
    profiles[10:40, 0] += 10
    null_genes = [gene for index, gene in enumerate(genes) if index % 40 < 10]
    assert remove_arm_bias(genes, profiles, table, null_genes).profiles[10:40, 0].mean() == pytest.approx(10, abs=1)
    assert remove_arm_bias(genes, profiles, table).profiles[10:40, 0].mean() < 5


def test_remove_arm_bias_refuses_names_that_are_not_in_the_table():
    with pytest.raises(oc.InputError, match="no chromosome arm for any of DMSO, taxol"):
        remove_arm_bias(["DMSO", "taxol"], np.eye(2), read_gene_table(write_gene_table()))


def test_remove_arm_bias_on_funk_profiles_lowers_auroc_and_keeps_corum_auprc(data):
    frame = pd.read_parquet(data / "ops_gene_profiles/df_standardized_mitosis.parquet").iloc[:, :64]
    genes = list(frame.index)
    correction = remove_arm_bias(genes, frame.to_numpy(), read_gene_table(data / "hgnc/hgnc_complete_set.txt.gz"))

    complexes = read_complexes(data / "corum/CORUM_clusters.tsv").members
    membership = np.array([frame.index.isin(members) for _, members in complexes], np.float32)
    is_partner = (membership.T @ membership > 0) & ~np.eye(len(genes), dtype=bool)
    kept = is_partner.any(axis=1)
    pairs = np.triu_indices(kept.sum(), 1)
    auprc_before, auprc_after = (
        average_precision_score(is_partner[kept][:, kept][pairs], cosine_similarity(scale(values)[kept])[pairs])
        for values in (frame.to_numpy(float), correction.profiles.astype(float))
    )
    assert correction.auroc_before == pytest.approx(0.563, abs=0.002)
    assert 0.48 < correction.auroc_after < 0.52
    assert auprc_before == pytest.approx(0.1973, abs=1e-4)
    assert auprc_after > auprc_before


def test_remove_arm_bias_aligns_arms_with_null_genes_and_arms_without():
    genes, profiles, gene_table = simulate_arms([40] * 8, 3)
    correction = remove_arm_bias(genes, profiles, gene_table, [*genes[:20], *genes[40:60]])
    assert "(80 with offsets from null genes)" in correction.message
    arm_means = correction.profiles.reshape(8, 40, -1).mean(1)
    # The planted offsets have a length of about 16, and the error of a mean of 20 genes is about 1.
    assert np.linalg.norm(arm_means - np.median(arm_means, axis=0), axis=1).max() < 1.5
