from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from gene_screens import MODULE_COUNT, simulate_gene_profiles, simulate_module_cells
from matplotlib.figure import Figure
from scipy.stats import fisher_exact
from sklearn.metrics import adjusted_rand_score

import opscorrect as oc
from opscorrect.genes.enrichment import compute_enrichment
from opscorrect.io.complexes import Complexes


@pytest.fixture(scope="module")
def cells():
    return simulate_module_cells()


@pytest.fixture(scope="module")
def interphase_profiles(cells, tmp_path_factory):
    directory = tmp_path_factory.mktemp("interphase") / "profiles"
    oc.profiles(cells[cells.obs["phase"] == "interphase"].copy(), out=directory)
    return directory


@pytest.fixture(scope="module")
def class_profiles(cells):
    return oc.profiles(cells, by="phase")


def write_gene_sets(gene_sets):
    Path("sets.gmt").write_text("".join("\t".join([name, "", *genes]) + "\n" for name, genes in gene_sets.items()))
    return "sets.gmt"


def get_gene_numbers(table):
    return table["gene"].str[1:].astype(int)


def replace_q_values(profiles, q_values):
    genes = profiles.genes.copy()
    genes.obs["q_value"] = q_values
    return replace(profiles, genes=genes)


def test_cluster_command_recovers_modules_and_writes_every_file(interphase_profiles, run_command):
    gene_sets = write_gene_sets(
        {"$module$ one": [f"G{n:02d}" for n in range(1, 24, 4)], "mixed": ["G00", "G02", "G03"]}
    )
    output = run_command("cluster", interphase_profiles, "--corum", gene_sets)
    table = pd.read_csv("clusters/clusters.csv")
    assert set(table["gene"]) == set(pd.read_csv(interphase_profiles / "hits.csv").query("q_value < 0.05")["gene"])
    planted = table[get_gene_numbers(table) < 24]
    assert len(planted) == 24
    assert adjusted_rand_score(get_gene_numbers(planted) % MODULE_COUNT, planted["cluster"]) == 1
    enrichment = pd.read_csv("clusters/enrichment.csv")
    assert list(enrichment)[:5] == ["cluster", "gene_set", "overlap", "p_value", "q_value"]
    assert list(enrichment["gene_set"]) == ["$module$ one"]
    assert "in $module$ one<" in Path("clusters/gene_map.svg").read_text()
    assert Path("clusters/gene_map.pdf").is_file()

    assert "already up to date" in run_command("cluster", interphase_profiles, "--corum", gene_sets)
    assert str(oc.cluster(interphase_profiles, corum=gene_sets, out="clusters")) in output
    assert list(oc.cluster(interphase_profiles).clusters["cluster"]) == list(table["cluster"])


@pytest.mark.parametrize(("module_count", "module_size"), [(3, 3), (20, 5), (3, 40)])
def test_cluster_chooses_the_resolution_of_the_planted_modules(module_count, module_size):
    clusters = oc.cluster(simulate_gene_profiles(module_count, module_size))
    assert adjusted_rand_score(clusters.genes.obs["module"], clusters.genes.obs["cluster"]) == 1
    assert "arbitrary" not in str(clusters)


def test_cluster_on_noise_says_that_the_boundaries_may_be_arbitrary():
    assert "arbitrary" in str(oc.cluster(simulate_gene_profiles(100, 1)))


def test_cluster_with_classes_partitions_each_class_separately(class_profiles):
    clusters = oc.cluster(class_profiles, out="clusters")
    table = clusters.clusters[get_gene_numbers(clusters.clusters) < 24]
    numbers = get_gene_numbers(table)
    expected = np.where(table["class"] == "mitotic", 10 + numbers // 6, numbers % MODULE_COUNT)
    assert len(table) == 48
    assert adjusted_rand_score(expected, table["cluster"]) == 1
    assert Path("clusters/gene_map_mitotic.svg").is_file()
    with pytest.raises(oc.InputError, match="one of interphase, mitotic"):
        oc.pl.gene_map(clusters, ax=Figure().subplots())


@pytest.mark.parametrize(("q_value", "expected_text"), [(0.5, "0 of 80"), (np.nan, "withheld")])
def test_cluster_without_hits_writes_empty_tables_and_the_reason(class_profiles, q_value, expected_text):
    profiles = replace_q_values(class_profiles, q_value)
    clusters = oc.cluster(profiles, corum=write_gene_sets({"pair": ["G00", "G01"]}), out="clusters")
    assert pd.read_csv("clusters/clusters.csv").empty
    assert pd.read_csv("clusters/enrichment.csv").empty
    assert anndata.read_h5ad("clusters/genes.h5ad").n_obs == 0
    with pytest.raises(oc.UndefinedScore, match=expected_text):
        oc.pl.gene_map(clusters)
    assert len(oc.cluster(profiles, all_genes=True, resolution=1).clusters) == 80


@pytest.mark.parametrize("hit_count", [1, 2, 5])
def test_cluster_with_few_hits_lists_each_by_itself(hit_count):
    genes = simulate_gene_profiles(2, 10)
    genes.obs["q_value"] = np.where(np.arange(20) < hit_count, 0.01, 0.5)
    assert list(oc.cluster(genes, out="clusters").clusters["cluster"]) == list(range(hit_count))


def test_cluster_with_a_gene_table_removes_arm_clusters_and_reports_matches():
    genes = simulate_gene_profiles(4, 24)
    arms = np.arange(96) % 4
    genes.X += 2 * np.random.default_rng(1).normal(size=(4, 32))[arms]
    table = {
        "symbol": genes.obs_names,
        "prev_symbol": "OLD" + genes.obs_names,
        "location": [f"{n + 1}p11" for n in arms],
    }
    pd.DataFrame(table).to_csv("hgnc.tsv", sep="\t", index=False)
    gene_sets = write_gene_sets({"first": [f"OLDG{n:02d}" for n in range(8)]})
    clusters = oc.cluster(genes, corum=gene_sets, gene_table="hgnc.tsv", out="clusters")
    assert adjusted_rand_score(genes.obs["module"], clusters.genes.obs["cluster"]) == 1
    assert adjusted_rand_score(genes.obs["module"], oc.cluster(genes).genes.obs["cluster"]) < 0.5
    assert list(clusters.enrichment["overlap"]) == [8]
    assert len(pd.read_csv("clusters/symbol_matches.csv")) == 8
    with pytest.raises(oc.InputError, match="--corum names none of G00"):
        oc.cluster(genes, corum=gene_sets)


def test_cluster_command_refuses_cells_and_missing_input(cells, run_failing_command):
    assert "Run opscorrect profiles first" in run_failing_command("cluster")
    cells.write_h5ad("cells.h5ad")
    assert "one row for each gene" in run_failing_command("cluster", "cells.h5ad")


def test_enrichment_of_shuffled_gene_sets_is_calibrated():
    rng = np.random.default_rng(0)
    names = np.array([f"G{index}" for index in range(300)])
    partition = pd.Series(np.repeat(np.arange(6), [120, 80, 50, 30, 15, 5]), names)
    p_values = []
    discovery_count = 0
    for _ in range(200):
        sets = [(f"set{size}", frozenset(rng.choice(names, size, replace=False))) for size in range(3, 100, 10)]
        table = compute_enrichment([partition], Complexes(sets))
        p_values += list(table["p_value"])
        discovery_count += (table["q_value"] < 0.05).any()
    for level in (0.01, 0.05):
        assert level / 4 < np.sum(np.array(p_values) < level) / (200 * 10 * 6) <= level
    assert discovery_count / 200 <= 0.05


def test_enriched_complexes_equals_fishers_exact_test():
    genes = simulate_gene_profiles(10, 6)
    gene_sets = write_gene_sets({"whole": ["G18", "G19", "G20", "G00", "ABSENT"], "spread": ["G01", "G10", "G30"]})
    (row,) = oc.tl.enriched_complexes(genes, gene_sets, "module").itertuples()
    assert (row.cluster, row.complex, row.genes) == (3, "whole", "G18;G19;G20")
    assert row.p_value == pytest.approx(fisher_exact([[3, 1], [3, 53]], alternative="greater").pvalue)
    assert row.q_value == pytest.approx(20 * row.p_value)


def test_nearest_genes_of_cells_are_in_the_same_module(cells):
    interphase_cells = cells[cells.obs["phase"] == "interphase"]
    assert set(get_gene_numbers(oc.tl.nearest_genes(interphase_cells, "G03", 2))) < {7, 11, 15, 19, 23}
    with pytest.raises(oc.InputError, match="no gene called TP53"):
        oc.tl.nearest_genes(cells, "TP53")


def test_nearest_genes_with_classes_compares_stored_profiles_within_a_class(class_profiles):
    table = oc.tl.nearest_genes(class_profiles.genes, "G03", 5)
    neighbors = get_gene_numbers(table).groupby(table["phase"]).agg(set)
    assert neighbors.to_dict() == {"interphase": {7, 11, 15, 19, 23}, "mitotic": {0, 1, 2, 4, 5}}
    (nearest,) = oc.tl.nearest_genes(class_profiles, "G03|mitotic", 1).itertuples()
    first, second = class_profiles.genes[["G03|mitotic", f"{nearest.gene}|mitotic"]].X
    assert nearest.cosine == pytest.approx(first @ second / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-5)
