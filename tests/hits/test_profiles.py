import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

import opscorrect as oc


def add_effects(cells, size, gene_count=30):
    """Move feature n % 5 of each gene n below `gene_count`: up if n is even, else down."""
    for number in range(gene_count):
        cells.X[cells.obs.gene == f"G{number:03d}", number % 5] += size * (-1) ** number
    return cells


def test_profiles_command_finds_hits_and_names_their_features(make_cells, run_command):
    cells = add_effects(make_cells(cells_per_guide=60), 1.5)
    cells.obs.join(cells.to_df().add_prefix("shape")).to_parquet("table.parquet", index=False)
    oc.write_embeddings(oc.train(features="table.parquet", steps=0))
    output = run_command("profiles")
    assert "The null is 60 control guides (nontargeting)" in output
    hits = pd.read_csv("profiles/hits.csv").set_index("gene").sort_index()
    assert list(hits)[:5] == ["n_cells", "n_guides", "effect", "p_value", "q_value"]
    assert (len(hits), set(hits.n_guides)) == (60, {4})
    np.testing.assert_allclose(hits.q_value, false_discovery_control(hits.p_value))
    assert (hits.q_value[:30] < 0.05).all()
    assert (hits.q_value[30:] < 0.05).sum() <= 4
    assert not hits.one_guide[:30].any()
    assert hits.effect[30:].median() < 0.3 < 1 < hits.effect[:30].min()
    assert [moved[:8] for moved in hits.moved[:30]] == [f"shape{n % 5} {'+-'[n % 2]}" for n in range(30)]
    assert hits.guide_effects.iloc[0].count("sg") == 4
    assert output.partition("\n")[0] in run_command("profiles")

    guides = anndata.read_h5ad("profiles/guides.h5ad")
    genes = anndata.read_h5ad("profiles/genes.h5ad")
    expected = guides.to_df().groupby(guides.obs.gene, observed=True).mean().loc[genes.obs_names]
    np.testing.assert_allclose(genes.X, expected, atol=1e-5)
    wells = pd.read_parquet("profiles/pycytominer.parquet")
    sums = (
        wells.filter(regex="^zc_")
        .mul(wells.Metadata_n_cells, axis=0)
        .groupby(wells.Metadata_guide, observed=True)
        .sum()
    )
    np.testing.assert_allclose(guides.X, sums.loc[guides.obs_names] / 60, atol=1e-4)


def test_profiles_of_another_tools_embedding_are_means_less_the_controls(make_cells):
    cells = make_cells(gene_count=6)
    guides = oc.profiles(cells).guides
    expected = cells.to_df().groupby(cells.obs.guide).mean() - cells.X[cells.obs.gene == "nontargeting"].mean(0)
    np.testing.assert_allclose(guides.X, expected.loc[guides.obs_names], atol=1e-5)


def test_copairs_reads_the_pycytominer_table(make_cells):
    from copairs.map import average_precision

    cells = add_effects(make_cells(gene_count=10, control_count=8, cells_per_guide=80), 8, gene_count=5)
    oc.profiles(cells, out="profiles")
    table = pd.read_parquet("profiles/pycytominer.parquet")
    assert len(table) == 48 * 4
    metadata = table.filter(regex="^Metadata_")
    features = table.drop(columns=metadata.columns).to_numpy()
    pairs = ["Metadata_gene"], ["Metadata_Well"], [], ["Metadata_gene"]
    precision = average_precision(metadata, features, *pairs, progress_bar=False).average_precision
    assert precision[metadata.Metadata_gene.astype(str) < "G005"].mean() > 0.9


def test_effect_is_in_cell_standard_deviations_and_one_guide_makes_no_hit(make_cells):
    cells = add_effects(make_cells(cells_per_guide=200, feature_count=8), 0.8)
    cells.X[cells.obs.guide == "sg200", 7] += 6
    cells.X[cells.obs.guide == "sg0", 0] -= 0.8
    profiles = oc.profiles(cells, out="profiles")
    hits = profiles.hits.set_index("gene").sort_index()
    assert hits.effect[1:30].mean() == pytest.approx(0.8, abs=0.03)
    assert hits.one_guide["G050"]
    assert hits.q_value["G050"] > 0.05
    guides = pd.read_csv("profiles/guides.csv").set_index("guide")
    assert list(guides)[:5] == ["gene", "n_cells", "effect", "p_value", "is_outlier"]
    assert guides.effect["sg200"] == pytest.approx(6, rel=0.1)
    assert guides.disagreement["sg200"] == pytest.approx(6, rel=0.1)
    assert guides.p_value["sg200"] == pytest.approx(1 / 61)
    assert set(guides.index[guides.is_outlier]) == {"sg0", "sg200"}


@pytest.mark.parametrize("template", ["{}\n", "Unexpressed genes\n\nGene;tpm\n{};0\n"])
def test_null_genes_allow_for_the_effect_of_cutting(make_cells, template):
    cells = add_effects(make_cells(gene_count=120), 1.5, gene_count=60)
    cells.X[cells.obs.gene != "nontargeting", 9] += 1
    header, _, line_end = template.partition("{}")
    Path("null.csv").write_text(header + "".join(f"G{number:03d}{line_end}" for number in range(90, 120)))
    default, adjusted = (oc.profiles(cells, null_genes=path).hits.sort_values("gene") for path in (None, "null.csv"))
    assert (default.q_value[60:] < 0.05).mean() > 0.5
    assert adjusted.p_value.notna().all()
    assert (adjusted.p_value[60:] < 0.05).mean() < 0.15
    assert (adjusted.q_value[:60] < 0.05).mean() > 0.9
    assert adjusted.null.iloc[0].startswith("120 guides of 30 null genes")


def make_staged_cells(make_cells, seed):
    """Give mitotic cells an offset, and G007 an effect in them alone."""
    cells = make_cells(cells_per_guide=100, seed=seed)
    is_mitotic = np.arange(cells.n_obs) % 2 == 0
    cells.obs["stage"] = np.where(is_mitotic, "mitotic", "interphase")
    cells.X[is_mitotic, 0] += 5
    cells.X[is_mitotic & (cells.obs.gene == "G007"), 1] += 2
    return cells


def test_by_calls_only_the_planted_gene_and_class_in_most_screens(make_cells):
    tables = [oc.profiles(make_staged_cells(make_cells, seed), by="stage").hits for seed in range(8)]
    calls = [table.query("q_value < 0.05")[["gene", "stage"]].to_numpy().tolist() for table in tables]
    assert all(screen_calls[0] == ["G007", "mitotic"] for screen_calls in calls)
    # Beside one true hit, Benjamini-Hochberg admits a second with a probability of 0.1, or 0.8 in 8 screens.
    assert sum(map(len, calls)) <= len(calls) + 2
    assert np.mean([table.p_value[1:] < 0.05 for table in tables]) < 0.065


def test_by_tests_each_class_against_its_controls(make_cells):
    cells = make_staged_cells(make_cells, 0)
    profiles = oc.profiles(cells, by="Stage", out="profiles")
    assert len(profiles.hits) == 120
    hits = profiles.hits.set_index(["gene", "stage"])
    assert hits.q_value["G007", "mitotic"] < 0.05
    assert hits.effect["G007", "mitotic"] == pytest.approx(2, abs=0.2)
    assert hits.effect.drop(("G007", "mitotic")).max() < 0.5
    assert (hits.p_value < 0.05).sum() <= 12
    assert "G007|mitotic" in profiles.genes.obs_names


@pytest.mark.parametrize(
    ("select_cells", "message"),
    [
        (lambda cells: anndata.AnnData(cells.X, cells.obs.drop(columns="guide")), "no guides"),
        (lambda cells: cells[cells.obs.gene != "nontargeting"].copy(), "--null-genes"),
    ],
)
def test_without_guides_or_controls_there_are_profiles_and_no_p_values(make_cells, select_cells, message, run_command):
    select_cells(make_cells(gene_count=6)).write_h5ad("embeddings.h5ad")
    assert message in run_command("profiles")
    hits = pd.read_csv("profiles/hits.csv")
    assert (len(hits), hits.p_value.count()) == (6, 0)


def test_min_cells_drops_small_genes_and_bad_options_are_refused(make_cells, run_failing_command):
    cells = make_cells(gene_count=6)
    cells.obs["effect"] = "a"
    cells[(cells.obs.gene != "G002") | (np.arange(cells.n_obs) % 9 == 0)].copy().write_h5ad("embeddings.h5ad")
    assert sorted(oc.profiles(min_cells=50).hits.gene) == ["G000", "G001", "G003", "G004", "G005"]
    Path("null.txt").write_text("OR4F5\n")
    assert "none of the screen's genes" in run_failing_command("profiles", "--null-genes", "null.txt")
    assert "stage" in run_failing_command("profiles", "--by", "stage")
    assert "from their controls" in run_failing_command("profiles", "--by", "guide")
    assert "Rename that column" in run_failing_command("profiles", "--by", "effect")
    assert "needs --interaction" in run_failing_command("profiles", "--reference", "A1")
    assert "which has A1, A2" in run_failing_command("profiles", "--interaction", "well", "--reference", "B1")
    assert not Path("profiles").exists()


def test_stored_profiles_equal_computed_ones(make_cells):
    cells = add_effects(make_cells(gene_count=8), 2, gene_count=4)
    cells.obs["gene"] = cells.obs.gene.replace({"G000": "=1+1", "G001": "NA"})
    cells.obs["dose"] = np.where(cells.obs.well < "A3", "0", "10")
    cells.write_h5ad("embeddings.h5ad")
    computed, stored = (oc.profiles(by="dose", interaction="dose", out="profiles") for _ in range(2))
    assert stored.embeddings_path == Path("embeddings.h5ad").absolute()
    for name in ("hits", "guide_table", "calibration", "responders", "pycytominer", "proportions", "interactions"):
        assert getattr(stored, name).to_csv() == getattr(computed, name).to_csv()


def test_gene_table_removes_the_offset_of_a_chromosome_arm_from_all_profiles(make_cells):
    cells = make_cells(cells_per_guide=20)
    genes = [f"G{number:03d}" for number in range(60)]
    locations = [f"{1 + number // 10}q21" for number in range(60)]
    pd.DataFrame({"symbol": genes, "prev_symbol": "", "location": locations}).to_csv("hgnc.txt", sep="\t", index=False)
    cells.X[cells.obs.gene < "G010"] += 3

    def measure_offset(table, gene_column, feature_column):
        means = table.groupby(gene_column, observed=True)[feature_column].mean()
        return means[genes[:10]].mean() - means[genes[10:]].mean()

    for gene_table, expected in ((None, 3), ("hgnc.txt", 0)):
        profiles = oc.profiles(cells, gene_table=gene_table)
        for data in (profiles.genes, profiles.guides):
            assert measure_offset(data.obs.join(data.to_df()), "gene", "0") == pytest.approx(expected, abs=0.2)
        assert measure_offset(profiles.pycytominer, "Metadata_gene", "zc_0") == pytest.approx(expected, abs=0.2)
    assert profiles.genes.obs.chromosome_arm["G010"] == "2q"


def test_channel_direction_follows_intensity_and_not_texture(embeddings):
    cells = anndata.read_h5ad(embeddings)
    names = pd.Index(json.loads(cells.uns["opscorrect"])["measurements"])
    values = np.random.default_rng(0).normal(size=(cells.n_obs, len(names)))
    gene = cells.obs.gene[~cells.obs.is_control].value_counts().index[0]
    values[cells.obs.gene == gene] += 0.6 * names.str.match("DNA_intensity_ring") - 2 * names.str.match(
        "(DNA|actin)_fine_texture_ring[01]"
    )
    cells.obsm["measurements"] = values.astype(np.float32)
    changes = oc.profiles(cells).hits.set_index("gene").channels[gene]
    assert changes == "DNA up; actin pattern"


def test_hits_in_images_are_the_active_genes(embeddings, screen):
    hits = oc.profiles(embeddings).hits.query("q_value < 0.05")
    is_active = pd.read_parquet(screen / "truth/genes.parquet").set_index("gene").active
    assert is_active[hits.gene].mean() > 0.8
    assert len(hits) >= is_active.sum() / 2
    assert hits.channels.astype(str).str.match("(DNA|tubulin|gH2AX|actin) (up|down|pattern)").mean() > 0.8
