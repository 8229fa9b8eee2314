from pathlib import Path

import pytest
import yaml
from toy import Toy

import opscorrect as oc
from opscorrect.cli import main

CONFIG = """
out: results
gpus: 0
screen: {plates: tiles, column: {gene: symbol}, channels: [0, 2], crop: 16}
design: {env: [plate]}
train: {steps: 2, batch-size: 32, learning_rate: 1e-3, compile: false}
embed: {baseline: by_well}
profiles: {min_cells: 2}
"""


@pytest.fixture(autouse=True)
def _write_screen():
    Toy.make().write_plain().cells.rename(columns={"gene": "symbol"}).to_csv("cells.csv", index=False)
    Path("config.yaml").write_text(CONFIG)


def test_config_gives_same_run_as_command_line_and_python(run_command):
    run_command("train", "--config", "config.yaml")
    options = "--plates tiles --column gene=symbol --channels 0,2 --crop 16 --env plate --steps 2 --batch-size 32"
    assert "up to date" in run_command("train", *options.split(), "--learning-rate", 0.001, "--out", "results/run")
    run = oc.train(config="config.yaml")
    assert run.path == Path("results/run").absolute()
    assert run.manifest["channels"] == ["c0", "c2"]
    run_command("embed", "--config", "config.yaml")
    assert "X_by_well" in oc.embed(config="config.yaml").obsm
    run_command("profiles", "--config", "config.yaml")
    assert Path("results/profiles/hits.csv").is_file()


def test_arguments_override_config(run_command):
    run_command("ingest", "--crop", 24, "--config", "config.yaml")
    run_command("train", "--config", "config.yaml", "--crops", "results/crops", "--steps", 1, "--env", "well")
    manifest = oc.open_run("results/run").manifest
    assert (manifest["crop"], manifest["recipe"]["steps"], manifest["design"]["env"]) == (24, 1, ["well"])
    assert oc.ingest(config="config.yaml", crop=20, out="other").crop == 20


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trian: {steps: 2}", "unknown section trian"),
        ("train: {step: 2}", "step, which is not an option of train"),
        ("train: {steps: many}", "'many' is not a valid integer"),
        ("train: {steps: [1, 2]}", "takes one"),
        ("train: [steps]", "must map options"),
        ("- train", "must hold sections"),
        ("train: {steps: 2", "Cannot read config.yaml"),
        ("train: !!python/object/apply:os.getcwd []", "Cannot read config.yaml"),
    ],
)
def test_invalid_config_names_cause(text, expected, run_failing_command):
    Path("config.yaml").write_text(text)
    assert expected in run_failing_command("train", "--config", "config.yaml")


def test_config_file_is_not_overwritten(run_failing_command):
    assert "overwrite" in run_failing_command("embed", "--config", "config.yaml", "--out", "config.yaml", "--force")


@pytest.mark.parametrize("name", sorted(main.commands))
def test_command_and_function_read_config(name, run_failing_command):
    Path("config.yaml").write_text(yaml.safe_dump({"unknown": {}}))
    assert "unknown section" in run_failing_command(name, "--config", "config.yaml")
    with pytest.raises(oc.InputError, match="unknown section"):
        getattr(oc, name)(config="config.yaml")
