"""Outputs follow their inputs: through edits, moves and copies."""

import json
import os
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import tifffile
from tables import make_feature_table
from toy import Toy

import opscorrect as oc
from opscorrect.outputs import dependencies

QUICK = {"steps": 0, "device": "cpu"}
TRAINING = {"plates": "tiles", "crop": 16, "query": "label != 9", "keep": "keep.txt", "annotations": "classes.txt"}


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        keys = Toy.make().write_plain().cells[["plate", "well", "tile", "label"]]
        keys.query("label > 1").to_csv("keep.txt", index=False)
        keys.assign(phase=np.where(keys.label % 2, "mitotic", "interphase")).to_csv("classes.txt", index=False)
        oc.profiles(oc.write_embeddings(oc.train(**TRAINING, **QUICK)), out="profiles")
    return directory


@pytest.fixture
def project(project_template):
    """A copy of the project. The original still exists, unchanged, at the paths that the manifests record."""
    shutil.copytree(project_template, ".", dirs_exist_ok=True)
    return anndata.read_h5ad("embeddings.h5ad")


def rename_gene():
    """Edit the table without changing its size or modification time."""
    table = Path("cells.csv")
    status = table.stat()
    table.write_text(table.read_text().replace("KRAS", "NRAS"))
    os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))


def invert_image():
    path = "tiles/1/A1_s0.tif"
    tifffile.imwrite(path, 5000 - tifffile.imread(path), photometric="minisblack")


def remove_recorded_state():
    """Make the cache and the run look like those of release 0.2."""
    for path in (Path("crops/opscorrect.json"), Path("run/opscorrect.json")):
        manifest = json.loads(path.read_text())
        del manifest["dependencies"]
        path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(("change_input", "name"), [(rename_gene, "cells.csv"), (invert_image, "tiles")])
def test_every_command_refuses_changed_input(project, change_input, name, run_failing_command):
    change_input()
    for arguments in (
        ("train", "--crops", "crops", "--out", "other"),
        ("embed",),
        ("embed", "--force"),
        ("embed", "--crops", "crops", "--force"),
        ("swap",),
        ("evaluate",),
        ("profiles",),
        ("profiles", "--force"),
    ):
        assert f"{name} changed after" in run_failing_command(*arguments), arguments
    with pytest.raises(oc.InputError, match=f"{name} changed after"):
        dependencies.check_inputs_current(["profiles"])
    with pytest.raises(oc.InputError, match="other inputs"):
        oc.train(**TRAINING, **QUICK)


def test_cache_without_recorded_state_refuses_changed_labels(project, run_command, run_failing_command):
    remove_recorded_state()
    run_command("embed", "--force")
    rename_gene()
    assert "out of date" in run_failing_command("embed", "--force")


@pytest.mark.parametrize("options", [{"plates": "tiles"}, {"cells": "cells.csv"}], ids=str)
def test_named_training_screen_has_new_labels_and_keeps_query_and_keep(project, options):
    rename_gene()
    adata = oc.embed(out="embeddings.h5ad", force=True, **options)
    expected = project.obs.assign(gene=project.obs.gene.astype(str).replace("KRAS", "NRAS"))
    columns = ["gene", "qc_reason", "phase", "split"]
    assert adata.n_obs == project.n_obs == 64
    pd.testing.assert_frame_equal(adata.obs.loc[expected.index, columns].astype(str), expected[columns].astype(str))
    assert "NRAS" in set(oc.profiles("embeddings.h5ad", out="profiles", force=True).hits.gene)


def test_named_training_cache_keeps_query_and_keep(project):
    pd.testing.assert_frame_equal(oc.embed(crops="crops").obs, project.obs)


def test_empty_query_embeds_whole_training_screen(project):
    assert oc.embed(plates="tiles", query="").n_obs == 72


def test_training_screen_mixed_with_new_plates_needs_explicit_query(project):
    Toy.make(plates=["3"]).write_tiffs("more/{plate}/{well}_s{tile}.tif")
    with pytest.raises(oc.InputError, match="mix the training screen"):
        oc.embed(plates=["tiles", "more"])


def test_edited_annotations_make_embeddings_out_of_date(project, run_command, run_failing_command):
    Path("classes.txt").write_text(Path("classes.txt").read_text().replace("mitotic", "dead"))
    assert "classes.txt changed after" in run_failing_command("profiles", "--force")
    assert "--force" in run_failing_command("embed")
    assert "dead" in set(oc.embed(out="embeddings.h5ad", force=True).obs.phase)
    run_command("profiles", "--force")


def test_moved_project_is_up_to_date_and_rebuilds_its_cache(tmp_path, monkeypatch, run_command):
    Path("before").mkdir()
    monkeypatch.chdir("before")
    keys = Toy.make().write_plain().cells[["plate", "well", "tile", "label"]]
    keys.assign(phase=keys.label % 2).to_csv("classes.txt", index=False)
    expected = oc.embed(oc.train(plates="tiles", crop=16, annotations="classes.txt", **QUICK), out="embeddings.h5ad")
    monkeypatch.chdir(tmp_path)
    Path("before").rename("after")
    assert "up to date" in run_command("embed", "--run", "after/run", "--out", "after/embeddings.h5ad")
    shutil.rmtree("after/crops")
    np.testing.assert_array_equal(oc.embed("after/run").X, expected.X)
    Path("after/classes.txt").rename("renamed.txt")
    assert oc.embed("after/run", annotations="renamed.txt").obs.phase.equals(expected.obs.phase)


def test_new_modification_times_alone_do_not_block_embed(project, run_command):
    for path in (Path("cells.csv"), *Path("tiles").rglob("*.tif")):
        path.touch()
    np.testing.assert_allclose(oc.embed(out="embeddings.h5ad", force=True).X, project.X, atol=1e-6)
    run_command("profiles", "--force")


def test_reordered_table_keeps_run_up_to_date(project, run_command):
    pd.read_csv("cells.csv").iloc[::-1].to_csv("cells.csv", index=False)
    weights_time = Path("run/weights.safetensors").stat().st_mtime_ns
    oc.train(**TRAINING, **QUICK)
    assert Path("run/weights.safetensors").stat().st_mtime_ns == weights_time
    np.testing.assert_allclose(oc.embed().X, project.X, atol=1e-6)


def test_added_plate_or_deleted_inputs_keep_embeddings_valid(project, run_command):
    Toy.make(plates=["3"]).write_tiffs("tiles/{plate}/{well}_s{tile}.tif")
    assert "up to date" in run_command("profiles")
    shutil.rmtree("tiles")
    Path("cells.csv").unlink()
    assert "up to date" in run_command("embed")


def test_embeddings_of_new_feature_table_follow_that_table(run_failing_command):
    table = make_feature_table(genes=6, cells=40, width=6, controls=8)
    table.to_parquet("training.parquet")
    table.assign(well=table.well.str.replace("A", "B")).to_parquet("new.parquet")
    oc.write_embeddings(oc.train(features="training.parquet", **QUICK), features="new.parquet")
    assert Path("new.parquet").resolve() in dependencies.expand_inputs([Path("embeddings.h5ad").resolve()])
    table.replace("G000", "FIXED").to_parquet("new.parquet")
    assert "new.parquet changed after" in run_failing_command("profiles")


def test_many_images_are_recorded_as_patterns(monkeypatch):
    monkeypatch.setattr(dependencies, "MAX_MEMBER_COUNT", 2)
    directory = Path("tiles [1]").absolute()
    directory.mkdir()
    paths = [directory / f"{index}.tif" for index in range(3)]
    for path in paths:
        path.write_text("pixels")
    dependency = dependencies.record_image_dependency(directory, paths)
    (directory / "notes.txt").touch()
    assert dependency["members"] == ["*.tif"]
    assert not dependencies.has_changed(dependency)
    paths[1].write_text("other pixels")
    assert dependencies.has_changed(dependency)
