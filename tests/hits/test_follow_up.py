"""Interactions, class proportions and responding cells."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import opscorrect as oc


def test_interaction_finds_changed_and_reversed_effects_but_not_equal_ones(make_cells, run_command):
    cells = make_cells(cells_per_guide=80, control_count=100)
    is_treated = (cells.obs.well > "A2").to_numpy()
    cells.obs["treatment"] = np.where(is_treated, "Cisplatin", "DMSO")
    for number in range(40):
        # Reversed, only under the drug, and twice the same in both.
        untreated, treated = [(1, -1), (0, 1.5), (2, 2), (2, 2)][number // 10]
        is_gene = cells.obs.gene == f"G{number:03d}"
        cells.X[is_gene, number % 5] += np.where(is_treated[is_gene], treated, untreated)
    cells.write_h5ad("embeddings.h5ad")
    run_command("profiles", "--interaction", "treatment")
    table = pd.read_csv("profiles/interactions.csv")
    assert list(table)[:5] == ["gene", "level", "effect", "p_value", "q_value"]
    assert set(table.level) == {"Cisplatin"}
    assert (table.q_value[:20] < 0.05).all()
    assert (table.q_value[20:] < 0.05).sum() <= 3
    assert table.effect[:10].mean() == pytest.approx(2, abs=0.15)
    assert table.effect[10:20].mean() == pytest.approx(1.5, abs=0.15)
    assert set(oc.profiles(cells, interaction="treatment", reference="cisplatin").interactions.level) == {"DMSO"}


def add_treatment(cells):
    """Treat half of the wells, and return whether each cell is treated."""
    is_treated = (cells.obs.well > "A2").to_numpy()
    cells.obs["treatment"] = np.where(is_treated, "drug", "DMSO")
    return is_treated


@pytest.mark.parametrize("disturbance", ["well gain", "drug variance", "gene variance", "off-target control"])
def test_equal_effects_give_no_interaction_under_a_disturbance(make_cells, disturbance):
    p_values = []
    for seed in range(3):
        cells = make_cells(cells_per_guide=80, feature_count=30, control_count=10, seed=seed)
        rng = np.random.default_rng(seed)
        is_treated = add_treatment(cells)
        well = pd.factorize(cells.obs.well)[0]
        gene = pd.factorize(cells.obs.gene, sort=True)[0]
        cells.X -= cells.to_df().groupby(well).transform("mean").to_numpy()
        if disturbance == "drug variance":
            cells.X[is_treated, :10] *= 2
        if disturbance == "gene variance":
            cells.X[gene < 30] *= 1.5
        cells.X[gene < 30] += rng.normal(0, 0.5, (30, 30))[gene[gene < 30]]
        if disturbance == "well gain":
            cells.X *= rng.lognormal(0, 0.3, (4, 30))[well]
        if disturbance == "off-target control":
            cells.X[is_treated & (cells.obs.guide == "sg245")] += rng.normal(0, 0.8, 30)
        p_values.append(oc.profiles(cells, interaction="treatment").interactions.p_value)
    assert np.mean(np.array(p_values) < 0.05) < 0.1


def test_interaction_is_found_with_two_guides_and_few_controls(make_cells):
    cells = make_cells(cells_per_guide=80, control_count=8)
    cells = cells[(cells.obs.gene == "nontargeting") | (cells.obs.guide.str[2:].astype(int) % 2 == 0)].copy()
    is_treated = add_treatment(cells)
    for number in range(5):
        cells.X[is_treated & (cells.obs.gene == f"G{number:03d}"), number] += 2.5
    # Two guides among eight controls give 45 sets, so the controls alone would allow no q-value under 0.26.
    table = oc.profiles(cells, interaction="treatment").interactions
    assert list(table.gene[table.q_value < 0.05]) == [f"G{number:03d}" for number in range(5)]


def test_interaction_runs_on_the_cell_lines_of_cell_health(data):
    run = oc.train(features=data / "cell_health_wells/wells.parquet", env="plate", condition="cell_line", steps=0)
    table = oc.profiles(oc.embed(run), interaction="cell_line").interactions
    assert table.groupby("level").p_value.count().to_dict() == {"ES2": 56, "HCC44": 56}


def test_proportions_find_a_raised_mitotic_index_in_confounded_wells(make_cells):
    cells = make_cells(cells_per_guide=80, control_count=100)
    cells = cells[(cells.obs.gene == "nontargeting") | ((cells.obs.gene < "G030") == (cells.obs.well < "A3"))].copy()
    expected = np.where(cells.obs.well < "A3", 0.05, 0.2) + 0.25 * (cells.obs.gene < "G010")
    cells.obs["stage"] = np.where(np.random.default_rng(0).random(cells.n_obs) < expected, "mitotic", "interphase")
    table = oc.profiles(cells, by="stage").proportions
    assert list(table) == ["gene", "class", "fraction", "null_fraction", "p_value", "q_value"]
    table = table[table["class"] == "mitotic"].set_index("gene")
    fractions = (cells.obs.stage == "mitotic").groupby(cells.obs.gene, observed=True).mean()
    np.testing.assert_allclose(table.fraction, fractions[table.index], atol=1e-6)
    np.testing.assert_allclose(table.null_fraction, np.repeat([0.05, 0.2], 30), atol=0.02)
    assert (table.q_value[:10] < 0.05).all()
    assert (table.q_value[10:] < 0.05).sum() <= 1


def test_proportions_find_depletion_under_a_condition_that_fills_whole_wells(make_cells):
    cells = make_cells(cells_per_guide=80)
    cells.obs["treatment"] = np.where(cells.obs.well > "A2", "drug", "DMSO")
    is_lost = (cells.obs.gene < "G005") & (cells.obs.treatment == "drug") & (np.arange(cells.n_obs) % 4 > 0)
    table = oc.profiles(cells[~is_lost].copy(), by="treatment").proportions.query("`class` == 'drug'")
    assert list(table.gene[table.q_value < 0.05]) == [f"G{number:03d}" for number in range(5)]


@pytest.mark.parametrize("guide_count", [4, 1])
def test_penetrance_and_responder_probabilities_match_the_truth(make_cells, guide_count):
    cells = make_cells(gene_count=16, cells_per_guide=100, control_count=200, feature_count=30)
    if guide_count == 1:
        cells.obs["guide"] = cells.obs.guide.where(cells.obs.gene == "nontargeting", cells.obs.gene)
    penetrance = pd.Series(np.linspace(0.2, 1, 9), [f"G{number:03d}" for number in range(9)])
    responds = np.random.default_rng(1).random(cells.n_obs) < cells.obs.gene.map(penetrance).fillna(0)
    rows = np.flatnonzero(responds)
    cells.X[rows, cells.obs.gene.iloc[rows].str[1:].astype(int)] += 4
    cells.write_h5ad("embeddings.h5ad")
    hits = oc.profiles(out="profiles").hits.set_index("gene")
    np.testing.assert_allclose(hits.penetrance[penetrance.index], penetrance, atol=0.1)
    assert hits.penetrance[hits.q_value >= 0.05].isna().all()
    responders = pd.read_parquet("profiles/responders.parquet").set_index("cell_id")
    responders = responders[responders.gene.isin(penetrance.index)]
    assert list(responders) == ["gene", "score", "probability"]
    assert (responders.gene.astype(str) == cells.obs.gene[responders.index].astype(str)).all()
    assert roc_auc_score(responds[responders.index], responders.probability) > 0.97
    # Cells that do not respond score as controls do, since their own noise is not in the direction.
    assert responders.score[~responds[responders.index]].mean() == pytest.approx(0, abs=0.12)
