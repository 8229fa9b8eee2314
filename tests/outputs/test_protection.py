"""No command overwrites an input, and a full disk gives one error."""

import errno
import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from tables import as_anndata, make_feature_table
from toy import Toy

import opscorrect as oc
from opscorrect.outputs import DirectoryOutput, write_h5ad

QUICK = {"steps": 0, "device": "cpu"}


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(byte_count):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    """A run on linked images with every kind of side table, and a run on a feature table."""
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        toy = Toy.make().write_plain()
        toy.write_plates("stores/{plate}.zarr")
        Path("tiles/1/A1_s0.tif").rename("linked.tif")
        Path("tiles/1/A1_s0.tif").symlink_to("../../linked.tif")
        toy.cells.drop(columns="gene").to_csv("cells.csv", index=False)
        toy.cells[["guide", "gene"]].drop_duplicates().to_csv("library.txt", index=False)
        keys = toy.cells[["plate", "well", "tile", "label"]]
        keys.to_csv("keep.txt", index=False)
        keys.assign(phase=keys.label % 2).to_csv("classes.txt", index=False)
        pd.DataFrame({"well": ["A1", "B2"], "medium": "DMEM"}).to_csv("map.txt", index=False)
        tables = {"library": "library.txt", "keep": "keep.txt", "annotations": "classes.txt", "plate_map": "map.txt"}
        oc.train(plates="tiles", crop=16, **tables, **QUICK)
        as_anndata(make_feature_table(genes=6, cells=40, width=6, controls=8)).write_h5ad("table.h5ad")
        oc.write_embeddings(oc.train(features="table.h5ad", out="table_run", **QUICK))
    return directory


@pytest.fixture
def project(project_template):
    shutil.copytree(project_template, ".", symlinks=True, dirs_exist_ok=True)
    Path("alias.csv").symlink_to("cells.csv")
    Path("run_alias").symlink_to("run")
    os.link("cells.csv", "hard.txt")


@pytest.mark.parametrize(
    "out",
    [
        "cells.csv",
        "tiles/../cells.csv",
        "alias.csv",
        "hard.txt",
        "library.txt",
        "keep.txt",
        "classes.txt",
        "map.txt",
        "tiles/2/B2_s1.tif",
        "linked.tif",
        "crops/pixels.npy",
        "crops/new.h5ad",
        "run/weights.safetensors",
        "run/new/new.h5ad",
        "run_alias/new.h5ad",
        "table_run/new.h5ad",
        "stores/1.zarr/A/new.h5ad",
    ],
)
def test_embed_force_refuses_path_that_run_reads(project, out, run_failing_command):
    before = read_tree()
    assert "Choose another --out" in run_failing_command("embed", "--out", out, "--force")
    assert read_tree() == before


@pytest.mark.parametrize(
    "arguments",
    [
        ("embed", "--run", "table_run", "--out", "table.h5ad"),
        ("embed", "--run", "table_run", "--features", "copy.h5ad", "--out", "copy.h5ad"),
        ("embed", "--run", "table_run", "--features", "copy.h5ad", "--out", "table.h5ad"),
        ("ingest", "--plates", "tiles", "--out", "tiles"),
        ("ingest", "--plates", "tiles", "--out", "tiles/1"),
        ("ingest", "--plates", "tiles", "--cells", "crops/cells.parquet", "--out", "crops"),
        ("ingest", "--plates", "tiles", "--out", "run/crops"),
        ("simulate", "--cells", 100, "--genes", 4, "--wells", 2, "--out", "run/screen"),
        ("profiles", "--out", "table_run/profiles"),
        ("evaluate", "--out", "crops/report"),
    ],
    ids=lambda arguments: " ".join(map(str, arguments)),
)
def test_command_force_refuses_input_or_sealed_directory(project, arguments, run_failing_command):
    shutil.copy("table.h5ad", "copy.h5ad")
    before = read_tree()
    assert "Choose another --out" in run_failing_command(*arguments, "--force")
    assert read_tree() == before


def test_profiles_force_refuses_to_replace_file_that_it_reads(project, run_command, run_failing_command):
    run_command("profiles")
    before = read_tree()
    assert "would overwrite the input" in run_failing_command("profiles", "profiles/guides.h5ad", "--force")
    assert read_tree() == before


def test_new_output_is_allowed_in_input_directory(run_command):
    Toy.make().write_plain()
    run_command("ingest", "--plates", ".")
    assert "already up to date" in run_command("ingest", "--plates", ".")


def test_force_keeps_foreign_files_and_other_outputs(run_command, run_failing_command):
    Toy.make().write_plain()
    Path("user").mkdir()
    Path("user/cells.parquet").write_text("user data")
    assert "did not write" in run_failing_command("ingest", "--plates", "tiles", "--out", "user", "--force")
    assert Path("user/cells.parquet").read_text() == "user data"
    run_command("ingest", "--plates", "tiles")
    assert "holds an opscorrect crops" in run_failing_command("train", "--plates", "tiles", "--out", "crops", "--force")


def write_figures(names, directory):
    (directory / "figures").mkdir()
    for name in names:
        (directory / "figures" / name).write_text(name)


def test_directory_output_replaces_only_listed_nested_files():
    for names in ([], ["a.svg", "b.svg"], ["b.svg", "c.svg"]):
        output = DirectoryOutput.from_settings("report", "report", inputs=[], settings=names)
        output.reuse_or_compute(compute=names.copy, write=write_figures, read=None, force=True)
        Path("report/figures").mkdir(exist_ok=True)
        Path("report/figures/edited.svg").touch()
    assert sorted(path.name for path in Path("report/figures").iterdir()) == ["b.svg", "c.svg", "edited.svg"]


def test_directory_output_ignores_listed_paths_outside_itself():
    Path("report").mkdir()
    Path("notes.txt").write_text("user data")
    manifest = {"kind": "report", "format": 1, "key": "", "files": ["../notes.txt", str(Path("notes.txt").resolve())]}
    Path("report/opscorrect.json").write_text(json.dumps(manifest))
    output = DirectoryOutput("report", "report", "0" * 32)
    output.reuse_or_compute(compute=list, write=write_figures, read=None, force=True)
    assert Path("notes.txt").read_text() == "user data"


def test_second_writer_of_one_output_is_refused(run_failing_command):
    Toy.make().write_plain()
    Path("crops.partial").mkdir()
    with FileLock("crops.partial/lock"):
        assert "Another command is writing" in run_failing_command("ingest", "--plates", "tiles")


@pytest.mark.parametrize("byte_count", [100, 5_000, 40_000, 300_000])
def test_write_h5ad_raises_oserror_on_full_disk(byte_count):
    adata = anndata.AnnData(np.ones((2000, 64), np.float32))
    with pytest.raises(OSError, match=os.strerror(errno.EFBIG)), limit_file_size(byte_count):
        write_h5ad(Path("genes.h5ad"), adata)


def test_write_h5ad_accepts_pandas_string_dtype():
    obs = pd.DataFrame({"gene": ["A", "A", None], "guide": ["a", "b", "c"]}, index=list("xyz"), dtype="string")
    adata = anndata.AnnData(np.ones((3, 2)), obs=obs)
    adata.obs.index = adata.obs.index.astype("string")
    write_h5ad(Path("genes.h5ad"), adata)
    assert anndata.read_h5ad("genes.h5ad").obs.to_csv() == obs.to_csv()


@pytest.mark.parametrize("byte_count", [20_000, 200_000])
def test_embed_reports_full_disk_and_then_completes(project, byte_count):
    with pytest.raises(oc.OpscorrectError, match=r"Cannot write again\.h5ad"), limit_file_size(byte_count):
        oc.write_embeddings("table_run", out="again.h5ad")
    assert not Path("again.h5ad").exists()
    np.testing.assert_allclose(oc.embed("table_run", out="again.h5ad").X, anndata.read_h5ad("embeddings.h5ad").X)


def test_full_disk_error_of_any_type_becomes_one_message():
    output = DirectoryOutput("report", "report", "0" * 32)
    with pytest.raises(oc.OpscorrectError, match="Cannot write report: No space"), output.stage_output():
        raise RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")
    assert not list(Path().iterdir())
