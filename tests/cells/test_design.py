"""Correction removes the environment and nothing else."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tables import make_feature_table, write_named_variant

import opscorrect as oc
from opscorrect.cells.confounding import check_design
from opscorrect.cells.design import Design, apply_design
from opscorrect.datasets.features import open_features
from opscorrect.screen.source import Source

QUICK = {"steps": 2, "batch_size": 64, "device": "cpu"}
WELLS = ["A1", "A2", "A3", "A4"]


@pytest.fixture
def table():
    table = make_feature_table(genes=10, cells=60, width=6, controls=8)
    return table.assign(plate=np.where(table.well < "A3", "P1", "P2"), label=table.index)


def label_cells(table, **options):
    """Return the cells of a feature table with a design applied, and the design's error."""
    table.to_parquet("table.parquet")
    design = Design(**options)
    dataset = open_features(Source(features=("table.parquet",), include=("shape*",), exclude=design.columns))
    cells = apply_design(dataset.cells, dataset.aliases, design, training=True)
    return cells, check_design(cells, dataset.aliases, design).error


def measure_distance(adata, first, second):
    """Return the distance between two groups' means, in standard deviations along the line between them."""
    difference = adata.X[first].mean(0) - adata.X[second].mean(0)
    return np.sum(difference**2) / np.std(adata.X[first] @ difference)


def test_treatment_is_refused_then_kept_as_condition_or_removed_as_env(run_failing_command):
    table = make_feature_table(genes=20, cells=100, width=10)
    is_treated = (table.well > "A2").to_numpy()
    table.assign(shape0=table.shape0 + 5 * is_treated).to_parquet("table.parquet")
    pd.DataFrame({"well": WELLS, "treatment": ["DMSO", "DMSO", "drug", "drug"]}).to_csv("map.csv")
    message = run_failing_command("train", "--features", "table.parquet", "--plate-map", "map.csv")
    assert "--condition treatment" in message
    assert "--env well --env treatment" in message

    options = {"features": "table.parquet", "plate_map": "map.csv", **QUICK}
    kept = oc.embed(oc.train(condition="treatment", **options))
    removed = oc.embed(oc.train(env=["well", "treatment"], out="removed", **options))
    assert measure_distance(kept, is_treated, ~is_treated) > 2
    assert measure_distance(removed, is_treated, ~is_treated) < 0.5


def test_new_plates_with_unnamed_treatment_are_refused_until_env_names_it(table):
    table.to_parquet("table.parquet")
    run = oc.train(features="table.parquet", **QUICK)
    table.assign(plate="P3", medium=np.where(table.well == "A1", "DMEM", "HPLM")).to_parquet("new.parquet")
    with pytest.raises(oc.InputError, match="embed with --env medium"):
        oc.embed(run, features="new.parquet")
    assert oc.embed(run, features="new.parquet", env="medium").n_obs == len(table)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hours", [24, 24, 48, 48]),
        ("cell_line", ["A549", "A549", "U2OS", "U2OS"]),
        ("compound_id", ["BRD-1", "BRD-2", "BRD-3", "BRD-4"]),
        ("pathway", ["MAPK", "MAPK", "WNT", "WNT"]),
        ("batch", ["DMSO", "DMSO", "taxol", "taxol"]),
        ("IFNg", [True, False, True, False]),
        ("added", ["taxol", None, None, None]),
        ("value", [0.1, 0.3, 1, 3]),
        ("sample_id", ["s1", "s2", "s1", "s2"]),
    ],
)
def test_check_design_refuses_column_that_may_be_biology(table, name, values):
    table[name] = table.well.map(dict(zip(WELLS, values, strict=True)))
    assert f"--env well --env {name}" in label_cells(table)[1]
    assert label_cells(table, env=("well", name))[1] is None


def test_check_design_accepts_technical_columns_and_target_annotations(table):
    columns = {
        "batch_date": ["2016-03-22", "2016-03-22", "2016-04-26", "2016-04-26"],
        "imaged": ["1/31/2024", "1/31/2024", "2/1/2024", "2/1/2024"],
        "source_file": ["a.nd2", "b.nd2", "c.nd2", "d.nd2"],
        "Microscope": ["Phenix", "Phenix", "Nikon", "Nikon"],
        "Assay_Plate_Barcode": ["BR001", "BR001", "BR002", "BR002"],
        "sample_id": ["s1", "s2", "s3", "s4"],
        "physical_plate": ["7", "7", "9", "9"],
        "col": [1, 2, 3, 4],
        "Count_Cells": [100, 230, 180, 150],
        "ImageQuality_FocusScore_DNA": [0.1, 0.4, 0.3, 0.2],
    }
    table = table.merge(pd.DataFrame({"well": WELLS} | columns))
    is_control = table.gene == "nontargeting"
    table = table[is_control | ((table.gene < "G005") == (table.plate == "P1"))]
    table = table.assign(family=np.where(table.plate == "P1", "kinase", "ligase"), note=None)
    table.loc[is_control, "family"] = None
    table.loc[table.index[0], "note"] = "debris"
    assert label_cells(table)[1] is None


@pytest.mark.parametrize(
    ("names", "expected_controls"),
    [
        (["nontargeting_1", "Non-Targeting", "NTC_3", "sgNT", "negative_control", "NO_SITE_4", "control_neg"], None),
        (["control", "control_2", "sgControl"], None),
        (["NT", "control_PLK1", "control_positive", "NTC_positive", "control", "NT5E", "CTRL"], ["NT"]),
    ],
)
def test_default_controls_are_only_unambiguous_negative_controls(table, names, expected_controls):
    table.loc[table.gene == "nontargeting", "gene"] = np.resize(names, (table.gene == "nontargeting").sum())
    cells = label_cells(table)[0]
    assert set(cells.gene[cells.is_control]) == set(expected_controls or names)


@pytest.mark.parametrize("control", [(), ("nontargeting",)])
def test_controls_are_found_through_gene_when_target_is_guide(table, control):
    cells = label_cells(table, target="guide", control=control)[0]
    assert list(cells.is_control) == list(table.gene == "nontargeting")


def test_gene_gives_no_controls_to_an_unrelated_target(table):
    assert not label_cells(table.assign(drug=table.index % 3), target="drug")[0].is_control.any()


def test_labels_that_differ_only_in_case_are_refused_unless_guides_differ(table):
    assert label_cells(table.replace({"gene": {"G000": "Dl", "G001": "dl"}}))[1] is None
    table.loc[table.index[table.gene == "G000"][0], "gene"] = "g000"
    assert "'g000'" in label_cells(table)[1]


def test_sublibraries_that_share_nothing_are_refused(table):
    assert "share no controls or targets" in label_cells(table.assign(gene=table.plate + table.gene))[1]


def test_one_target_in_each_well_is_refused_with_a_working_env(table):
    assert "Use --env plate" in label_cells(table.assign(well=table.gene))[1]


def test_several_env_columns_combine(table):
    cells = label_cells(table.assign(donor=np.resize(["d1", "d2", ""], len(table))), env=("plate", "donor"))[0]
    assert sorted(cells.env.unique()) == ["P1/d1", "P1/d2", "P2/d1", "P2/d2", "unknown"]
    assert list(cells.qc_reason == "no_environment") == list(cells.donor.isna())


@pytest.mark.parametrize("variant", ["Windows-1252", "UTF-16", "offset second sheet", "padded title", "totals row"])
def test_plate_map_variant_with_merged_plate_cells_joins_by_well(table, variant):
    doses = ["0 µM", "0 µM", "5 µM", "5 µM"]
    plate_map = pd.DataFrame({"Plate": ["P1", None, "P2", None], "Row": "A", "Column": [1, 2, 3, 4], "Dose": doses})
    path = write_named_variant(plate_map, "map", variant)
    cells = label_cells(table, plate_map=str(path), condition="dose")[0]
    assert list(cells.condition) == [doses[WELLS.index(well)] for well in table.well]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("well,drug\nA1,x\nA01,y\nA2,x\n", {}, "differing rows for the same well: A01"),
        ("well,drug\nA1,x\nA2,\nA3,y\nA4,\n", {"target": "drug"}, "merged cells"),
        ("well,drug\nA1,x\nA2,x\nA3,y\n", {"condition": "drug"}, "no value in P2/A4"),
        ("well,line\nA1,U2OS\n", {}, "already have a column line"),
        ("well,drug\nH1,x\n", {}, "No row of --plate-map"),
    ],
)
def test_unclear_plate_map_is_refused(table, text, options, cause):
    Path("map.csv").write_text(text)
    with pytest.raises(oc.InputError, match=cause):
        label_cells(table.assign(line="A549"), plate_map="map.csv", **options)


def test_plate_map_gives_genes_to_cells_that_have_none(table):
    Path("map.csv").write_text("Well,Gene Symbol\nA1,MYC\nA2,NTC\nA3,MYC\nA4,NTC\n")
    cells = label_cells(table.drop(columns=["gene", "guide"]), plate_map="map.csv", env=("plate",))[0]
    assert list(cells.is_control) == list(table.well.isin(["A2", "A4"]))


def test_annotations_and_keep_lists_join_by_cell(table):
    keys = table[["plate", "well", "label"]]
    keys.assign(stage=table.label % 2)[::-1].to_parquet("classes.parquet")
    keys.assign(keep=np.where(table.label > 2, "Yes", "No"))[1:].to_csv("keep.csv")
    cells = label_cells(table, annotations=("classes.parquet",), keep="keep.csv")[0]
    assert list(cells.stage) == list(table.label % 2)
    assert list(cells.qc_reason) == ["" if label > 2 else "not_in_keep_list" for label in table.label]

    ids = table.plate + "/" + table.well + "/0/" + table.label.astype(str)
    Path("ids.txt").write_text("\n".join(ids[::2]), encoding="utf-16")
    assert list(label_cells(table, keep="ids.txt")[0].qc_reason == "") == list(table.label % 2 == 0)


def test_real_cell_lines_need_an_option(data):
    table = pd.read_parquet(data / "cell_health_wells/wells.parquet").iloc[:, :10]
    table = table.rename(columns=lambda name: name.replace("Cells_", "shape"))
    assert "--condition cell_line" in label_cells(table, env=("plate",))[1]
    assert label_cells(table, env=("plate",), condition="cell_line")[1] is None
