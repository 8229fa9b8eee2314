import inspect
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from toy import Toy

import opscorrect as oc
from opscorrect import choices
from opscorrect.baselines import BASELINES
from opscorrect.cli import main
from opscorrect.datasets.samplers import SAMPLERS
from opscorrect.io.arrays import Array
from opscorrect.model.encoders import ENCODERS
from opscorrect.runs.recipes import RECIPES
from opscorrect.screen.source import LAYOUT_NAMES

TRAIN = ("train", "--plates", "tiles", "--steps", 0)


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_help_imports_no_array_library():
    command = [sys.executable, "-X", "importtime", "-m", "opscorrect", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--plates" in result.stdout
    assert "click" in modules
    assert not modules & {"torch", "scanpy", "pandas", "numpy"}


def test_help_choices_equal_registries():
    assert set(choices.LAYOUT_NAMES) == set(LAYOUT_NAMES)
    assert set(choices.RECIPE_NAMES) == set(RECIPES)
    assert set(choices.ENCODER_NAMES) == {choices.FILTER_ENCODER, *ENCODERS}
    assert set(choices.SAMPLER_NAMES) == set(SAMPLERS)
    assert set(choices.BASELINE_NAMES) == {*BASELINES, "table"}


@pytest.mark.parametrize("name", sorted(main.commands))
def test_function_has_keyword_for_each_option(name):
    keywords = inspect.signature(getattr(oc, name)).parameters
    assert {parameter.name for parameter in main.commands[name].params} <= keywords.keys()


def test_every_export_resolves():
    assert {"Crops", "Run", "Evaluation", "Profiles", "Swaps", "Simulation", "Inspection"} <= set(oc.__all__)
    assert [getattr(oc, name).__name__.rpartition(".")[2] for name in oc.__all__] == oc.__all__


def test_demo_writes_report_and_repeats_nothing(run_command, run_failing_command, monkeypatch):
    monkeypatch.setattr("opscorrect.api.demo.CELL_COUNT", 600)
    monkeypatch.setattr("opscorrect.api.demo.GENE_COUNT", 8)
    assert "corum_auprc" in run_command("demo")
    metrics = json.loads(Path("demo/report/metrics.json").read_text())
    assert metrics["X_zc"]["well_f1"] < 0.5 * metrics["X_raw"]["well_f1"]
    assert Path("demo/report/report.html").is_file()
    modification_times = get_modification_times()
    assert run_command("demo").count("already up to date") == 4
    assert get_modification_times() == modification_times
    assert "--force" in run_failing_command("demo", "--seed", 1)


def test_changed_settings_need_force_down_the_chain(run_command, run_failing_command):
    Toy.make().write_plain()
    for arguments in (TRAIN, ["embed"], ["profiles"]):
        run_command(*arguments)
    Path("run/notes.txt").write_text("user data")
    assert "--force" in run_failing_command(*TRAIN, "--seed", 1)
    assert "Reusing the crops" in run_command(*TRAIN, "--seed", 1, "--force")
    assert Path("run/notes.txt").read_text() == "user data"
    assert "--force" in run_failing_command("embed")
    run_command("embed", "--force")
    assert "--force" in run_failing_command("profiles")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--plates", "nowhere"), "nowhere does not exist"),
        (("--cells", "none*.csv"), "none*.csv does not exist"),
        (("--env", "donor"), "column donor"),
        (("--target", "drug"), "column drug"),
        (("--column", "y=row"), "no such column"),
        (("--column", "colour=y"), "no role colour"),
        (("--query", "plate == 1 and well == 'A1'"), "only one"),
        (("--query", "gene == 'KRAS'"), "only one"),
        (("--cells", "outside.csv"), "No cell lies inside its tile"),
        (("--cells", "unlabeled.csv"), "No cell has a perturbation"),
        (("--crop", 400), "smaller --crop"),
        (("--crop", 5000), "from 8 to 512"),
        (("--layout", "unknown"), "--layout takes one of"),
        (("--encoder", "vit"), "one of filters, small, resnet18"),
        (("--recipe", "best"), "one of default, paper"),
        (("--alpha", -1), "--alpha must be"),
        (("--device", "tpu"), "cpu, cuda or cuda:N"),
        (("--device", f"cuda:{torch.cuda.device_count()}"), "Use --device cpu"),
        (("--out", "cells.csv"), "is a file"),
    ],
)
def test_train_refuses_bad_input_before_reading_pixels(arguments, expected, run_failing_command, monkeypatch):
    cells = Toy.make().write_plain().cells
    cells.assign(y=cells.y + 1000).to_csv("outside.csv")
    cells.drop(columns="gene").to_csv("unlabeled.csv")
    paths = set(Path().iterdir())
    monkeypatch.delattr(Array, "read")
    assert expected in run_failing_command(*TRAIN, *arguments)
    assert set(Path().iterdir()) == paths


def test_command_without_input_names_previous_step(run_failing_command):
    assert "Run opscorrect train" in run_failing_command("embed")
    assert "Run opscorrect embed" in run_failing_command("evaluate")
    assert "--plates" in run_failing_command("train")


def test_inspect_accounts_for_rows_and_reads_few_tiles(run_command, monkeypatch):
    toy = Toy.make(tiles=range(5)).write_plain()
    toy.cells.assign(y=toy.cells.y.mask(toy.cells.index < 2)).to_csv("cells.csv")
    read_paths = set()
    read_array = Array.read
    monkeypatch.setattr(Array, "read", lambda array, *rest: read_paths.add(array.path) or read_array(array, *rest))
    output = run_command("inspect", "--plates", "tiles", "--crop", 32, "--channel-names", "DNA,actin,ER")
    expected = ("180 in, 178 to embed", "2 no_centre", "1/A1 (43)", "DNA, actin, ER", "nontargeting", "1.04 MiB")
    assert [text for text in expected if text not in output] == []
    assert len(read_paths) == 4
    assert list(pd.read_csv("inspection/left_out.csv").label) == [1, 2]
    gene_counts = pd.read_csv("inspection/genes.csv").set_index("gene").cells
    assert gene_counts.to_dict() == toy.cells[2:].gene.value_counts().to_dict()
    assert Image.open("inspection/contact_sheet.png").convert("L").entropy() > 3


@pytest.mark.parametrize(("options", "expected"), [({"target": "drug"}, "column drug"), ({}, "dose")])
def test_inspect_reports_design_that_train_refuses(options, expected):
    cells = Toy.make().write_plain().cells
    cells.assign(dose=cells.well.map({"A1": "low", "B2": "high"})).to_csv("cells.csv")
    assert expected in oc.inspect(plates="tiles", **options).summary["Refused"]
