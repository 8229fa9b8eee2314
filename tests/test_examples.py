"""The examples, the workflow and the manual."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml
from IPython.core.interactiveshell import InteractiveShell
from matplotlib import pyplot as plt

import opscorrect as oc

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _put_environment_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def examples_directory(tmp_path_factory, monkeypatch):
    """One working directory for all examples, so that they share a simulated screen and its run."""
    directory = tmp_path_factory.getbasetemp() / "examples"
    directory.mkdir(exist_ok=True)
    monkeypatch.chdir(directory)
    with plt.rc_context():
        yield directory
    plt.close("all")


def execute_notebook(name, capsys):
    """Run a notebook in this process, which has its imports loaded. Return its output and its number of figures."""
    shell = InteractiveShell.instance()
    try:
        for cell in nbformat.read(ROOT / "examples" / name, 4).cells:
            if cell.cell_type == "code":
                shell.run_cell(cell.source).raise_error()
    finally:
        InteractiveShell.clear_instance()
    return capsys.readouterr().out, len(plt.get_fignums())


@pytest.mark.slow
def test_quick_start_script_mixes_wells(examples_directory, capsys):
    runpy.run_path(str(ROOT / "examples/quick_start.py"))
    raw_f1, corrected_f1 = map(float, re.findall(r"well F1 ([\d.]+)", capsys.readouterr().out))
    assert corrected_f1 < 0.35 < 0.8 < raw_f1
    assert Path("output/genes.png").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_text", "expected_figure_count"),
    [
        ("1_quick_start.ipynb", "Good: the correction worked", 2),
        ("2_gene_map.ipynb", "Simulated complex", 2),
        ("3_feature_table.ipynb", "60 features", 1),
        ("5_paper_figures.ipynb", "in Simulated complex", 2),
    ],
)
def test_notebook_prints_result_and_draws(examples_directory, capsys, name, expected_text, expected_figure_count):
    text, figure_count = execute_notebook(name, capsys)
    assert expected_text in text
    assert figure_count == expected_figure_count
    if "gene_map" in name:
        assert ">Simulated complex" in Path("output/gene_map.svg").read_text()


@pytest.mark.slow
def test_real_data_notebook_reproduces_auprc(examples_directory, capsys, data, monkeypatch):
    monkeypatch.setenv("OPSCORRECT_TEST_DATA", str(data))
    text, figure_count = execute_notebook("4_real_data.ipynb", capsys)
    assert "AUPRC 0.1973" in text
    assert figure_count == 3


def run_snakemake(*arguments):
    command = ["snakemake", "--snakefile", ROOT / "workflows/Snakefile", "--configfile", ROOT / "workflows/config.yaml"]
    command += ["--cores", "1", "--config", "out=my results", "train={steps: 2}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def list_pending_rules():
    output = run_snakemake("gpus=0", "ranks=2", "--dry-run")
    return set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE)) - {"all"}


@pytest.mark.slow
def test_workflow_runs_with_two_ranks_and_repeats_only_affected_rules():
    oc.simulate("screen", cells=900, genes=12, wells=3, gene_effect=3)
    gpu_resources = re.findall(r"resources:.*gpu=1.*", run_snakemake("--dry-run"))
    assert len(gpu_resources) == 2
    assert all("nodes=1" in line and "cpus_per_task=16" in line for line in gpu_resources)
    assert "--nproc-per-node=2 -m -- opscorrect embed" in run_snakemake("gpus=0", "ranks=2", "--printshellcmds")
    np.testing.assert_allclose(
        anndata.read_h5ad("my results/embeddings.h5ad").X, oc.embed("my results/run").X, atol=1e-4
    )
    assert len(pd.read_csv("my results/profiles/hits.csv")) == 12
    assert "X_by_well" in Path("my results/report/report.html").read_text("utf-8")
    assert Path("my results/explore.html").is_file()

    Path("screen/complexes.tsv").write_text(Path("screen/complexes.tsv").read_text() + "\n")
    assert list_pending_rules() == {"evaluate", "cluster", "explore"}
    shutil.rmtree("screen/plates.zarr/A/1/0/0/c")
    assert {"ingest", "train", "embed", "profiles"} <= list_pending_rules()


@pytest.mark.slow
def test_site_builds_with_references_from_code():
    command = ["mkdocs", "build", "--strict", "-q", "-f", ROOT / "mkdocs.yml", "-d", Path("site").absolute()]
    subprocess.run(command, check=True)
    assert "--null-genes" in Path("site/commands/index.html").read_text("utf-8")
    assert "enriched_complexes" in Path("site/api/index.html").read_text("utf-8")


def test_navigation_lists_every_page():
    navigation = str(yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"])
    assert set(re.findall(r"[\w-]+\.md", navigation)) == {path.name for path in (ROOT / "docs").glob("*.md")}


def test_python_reference_lists_every_export():
    documented_names = set(re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE))
    assert set(oc.__all__) - documented_names == set()


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "development.md"])
def test_developer_page_names_only_existing_paths(page):
    paths = re.findall(r"`([\w./]+(?:\.pyi?|/))`", (ROOT / "docs" / page).read_text("utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "opscorrect" / path).exists()] == []


def test_architecture_page_names_every_package():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    packages = [path.parent.name for path in (ROOT / "opscorrect").glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}/`" not in text] == []
