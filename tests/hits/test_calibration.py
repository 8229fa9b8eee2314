"""No false hit in any design: null screens that go through train, embed and profiles."""

from dataclasses import replace

import calibration
import numpy as np
import pandas as pd
import pytest
from calibration_designs import Design, draw_table

import opscorrect as oc


def compute_pair_z_score(profiles, labels):
    """How many standard errors more alike the profiles with one label are than all pairs."""
    rows, columns = np.triu_indices(len(labels), 1)
    similarity = np.corrcoef(profiles - profiles.mean(0))[rows, columns]
    is_same = np.asarray(labels)[rows] == np.asarray(labels)[columns]
    return (similarity[is_same].mean() - similarity.mean()) / similarity.std() * np.sqrt(is_same.sum())


def test_random_designs_hold_the_error_rates():
    rows = []
    for seed in range(2000, 2008):
        design = replace(Design.draw(seed, max_feature_count=40), gene_count=60, cells_per_guide=15)
        with calibration.use_temporary_directory():
            rows.append(
                calibration.score_table(replace(design, control_guide_count=max(40, design.control_guide_count // 4)))
            )
    rates = pd.DataFrame(rows).mean(numeric_only=True)
    assert 0.015 < rates["gene p<0.05"] < 0.08
    assert rates["guide p<0.05"] < 0.07
    assert rates["proportion p<0.05"] < 0.07
    assert rates["gene FDR"] < 0.15
    assert rates["withheld"] == 0


@pytest.mark.parametrize(("library_count", "has_late_plate"), [(3, False), (2, True)])
def test_null_sub_libraries_give_no_hit_and_no_structure(library_count, has_late_plate):
    design = Design(1, library_count, control_guide_count=50, feature_count=150, has_late_plate=has_late_plate)
    table, _ = draw_table(design)
    features = table.filter(regex="^feature").columns
    table[features] = np.random.default_rng(0).standard_normal((len(table), len(features)), np.float32)
    is_late = table.pop("is_late")
    table[~is_late].to_parquet("early.parquet")
    table.to_parquet("all.parquet")
    profiles = oc.profiles(oc.embed(oc.train(features="early.parquet", steps=0), features="all.parquet"))
    assert (profiles.hits.p_value < 0.05).sum() <= 12
    assert profiles.hits.q_value.min() > 0.05
    assert profiles.calibration_status == "passed"
    assert f"There are {library_count} sub-libraries" in str(profiles)
    guides = profiles.guides[~profiles.guides.obs.is_control]
    assert compute_pair_z_score(guides.X, guides.obs.gene) < 3
    genes = profiles.genes[~profiles.genes.obs.is_control]
    assert compute_pair_z_score(genes.X, np.arange(120) % library_count) < 3


def test_new_genes_on_a_late_plate_get_the_effect_that_they_have():
    table, _ = draw_table(Design(1, library_count=2, control_guide_count=100, has_late_plate=True))
    rng = np.random.default_rng(0)
    number = pd.to_numeric(table.gene.str[1:], errors="coerce").fillna(-1).to_numpy(int)
    values = rng.standard_normal((len(table), 100), np.float32)
    # Genes 0 to 39 act, each along a feature of its own. The odd ones are on the late plate.
    is_active = (number >= 0) & (number < 40)
    values[np.flatnonzero(is_active), number[is_active]] += 1.6
    table[table.filter(regex="^feature").columns] = values
    is_late = table.pop("is_late")
    table[~is_late].to_parquet("early.parquet")
    table.to_parquet("all.parquet")
    cells = oc.embed(oc.train(features="early.parquet", steps=0), features="all.parquet")
    hits = oc.profiles(cells).hits.sort_values("gene")
    assert hits.effect[0:40:2].median() == pytest.approx(1.6, rel=0.12)
    assert hits.effect[1:40:2].median() == pytest.approx(1.6, rel=0.12)
    assert (hits.q_value[:40] < 0.05).mean() > 0.9
    assert (hits.q_value[40:] < 0.05).sum() <= 5


def test_genes_depleted_under_a_drug_get_unrelated_profiles():
    cells, _ = calibration.embed_table(Design(2, feature_count=30, has_condition=True))
    profiles = oc.profiles(cells)
    genes = profiles.genes[~profiles.genes.obs.is_control]
    assert compute_pair_z_score(genes.X, np.where(np.arange(120) % 7 == 0, -1, np.arange(120))) < 3
    assert np.abs(profiles.genes["nontargeting"].X).max() < 0.1 * np.abs(genes.X).max()


def test_profiles_of_an_embedding_that_learned_the_genes_come_from_measurements():
    cells, _ = calibration.embed_table(Design(3, cells_per_guide=5, feature_count=60))
    profiles = oc.profiles(cells)
    assert "the profiles are made from measurements" in str(profiles)
    guides = profiles.guides[~profiles.guides.obs.is_control]
    assert compute_pair_z_score(guides.X, guides.obs.gene) < 3
    assert oc.profiles(cells, rep="X_zc").hits.p_value.isna().all()


def test_relabelled_dmso_wells_of_bbbc021_give_no_hit(data):
    options = calibration.relabel_bbbc021(data, np.random.default_rng(0))
    hits = oc.profiles(oc.embed(oc.train(steps=0, **options))).hits
    assert hits.p_value.count() >= 18
    assert hits.q_value.min() > 0.05


def test_papalexi_screen_gives_the_interferon_pathway(data):
    run = oc.train(features=data / "papalexi_cells/cells.parquet", env="replicate", steps=0)
    profiles = oc.profiles(oc.embed(run))
    hits = set(profiles.hits.query("q_value < 0.05").gene)
    assert {"IFNGR1", "IFNGR2", "JAK2", "STAT1", "IRF1"} <= hits
    assert len(hits) >= 9
    assert profiles.calibration_status == "unchecked"
    assert "too few controls" in str(profiles)


def test_decoys_withhold_q_values_if_genes_are_confounded_with_an_unnamed_batch(make_cells, run_command):
    cells = make_cells(cells_per_guide=60)
    cells.obs["plate"] = "P1"
    cells = cells[(cells.obs.gene == "nontargeting") | ((cells.obs.gene < "G030") == (cells.obs.well < "A3"))].copy()
    cells.write_h5ad("embeddings.h5ad")
    assert "q-values are withheld" in run_command("profiles", "--env", "plate")
    assert pd.read_csv("profiles/hits.csv").q_value.isna().all()
    decoys = pd.read_csv("profiles/calibration.csv")
    assert list(decoys) == ["decoy", "n_cells", "n_guides", "p_value"]
    assert (decoys.p_value < 0.05).mean() > 0.5
    corrected = oc.profiles(cells, env="well")
    assert corrected.calibration_status == "passed"
    assert corrected.hits.q_value.min() > 0.05


@pytest.mark.parametrize("position_std", [0, 0.4])
def test_shared_plate_map_makes_no_hit_of_a_position(make_cells, position_std):
    cells = make_cells(gene_count=60, control_count=120, cells_per_guide=10, guide_std=0.2)
    number = cells.obs.pop("guide").str[2:].astype(int).to_numpy()
    cells.obs["plate"] = (number % 4).astype(str)
    cells.obs["well"] = [f"W{position}" for position in number // 4]
    cells.X += position_std * np.random.default_rng(1).normal(size=(90, 12))[number // 4]
    profiles = oc.profiles(cells, env="plate")
    assert ("count as one replicate" in str(profiles)) == (position_std > 0)
    assert (profiles.hits.p_value < 0.05).mean() < 0.15


@pytest.mark.parametrize(("thinned", "guide_count"), [("genes", 4), ("controls", 4), ("genes", 1), ("controls", 1)])
def test_unequal_cell_counts_make_no_hits(make_cells, thinned, guide_count):
    cells = make_cells(gene_count=300, control_count=150, guide_std=0.1, seed=1)
    is_control = cells.obs.gene == "nontargeting"
    if guide_count == 1:
        cells.obs["gene"] = cells.obs.gene.where(is_control, cells.obs.guide)
    is_kept = (is_control != (thinned == "controls")) | (np.arange(cells.n_obs) % 5 == 0)
    assert (oc.profiles(cells[is_kept].copy()).hits.p_value < 0.05).mean() < 0.085
