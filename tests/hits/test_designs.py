"""What the correction keeps: the effect of a condition, and an effect common to a sub-library."""

import numpy as np
import pytest
from calibration_designs import Design, draw_table

import opscorrect as oc


def measure_distance(cells, first, second):
    return np.linalg.norm(cells.X[first].mean(0) - cells.X[second].mean(0))


def test_condition_is_kept_and_its_wells_are_mixed():
    table, _ = draw_table(Design(0, feature_count=20, gene_count=30, has_condition=True, effect_size=1.5))
    table.drop(columns="is_late").to_parquet("cells.parquet")
    cells = oc.embed(oc.train(features="cells.parquet", condition="treatment", steps=0))
    is_treated = (cells.obs.treatment == "drug").to_numpy()
    is_control = cells.obs.is_control.to_numpy()
    is_even = np.arange(cells.n_obs) % 2 == 0
    noise = measure_distance(cells, is_control & is_treated & is_even, is_control & is_treated & ~is_even)
    assert measure_distance(cells, is_control & is_treated, is_control & ~is_treated) > 5 * noise
    assert oc.tl.knn_mixing(cells) > 0.88
    assert oc.tl.well_f1_chance(cells) == pytest.approx(1 / 3)


def test_effect_common_to_a_sub_library_is_kept_and_called():
    table, _ = draw_table(Design(0, library_count=2, feature_count=20, gene_count=30))
    table.loc[(table.plate == "P1") & (table.gene != "nontargeting"), "feature3"] += 2
    table.drop(columns="is_late").to_parquet("cells.parquet")
    cells = oc.embed(oc.train(features="cells.parquet", steps=0))
    is_second = (cells.obs.plate == "P1").to_numpy()
    is_control = cells.obs.is_control.to_numpy()
    between_controls = measure_distance(cells, is_control & is_second, is_control & ~is_second)
    assert measure_distance(cells, ~is_control & is_second, ~is_control & ~is_second) > 4 * between_controls
    is_hit = oc.profiles(cells).hits.sort_values("gene").q_value.to_numpy() < 0.05
    assert is_hit[1::2].all()
    assert is_hit[::2].sum() <= 2
