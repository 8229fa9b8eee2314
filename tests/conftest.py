import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import opscorrect as oc
from opscorrect.cli import main


def pytest_configure():
    # Workers inherit this. Two processes of one thread each finish sooner than two that compete for all cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Numba, which scanpy and UMAP load, resets OpenMP's threads. torch would then round unlike a new process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


_DATA = os.environ.get("OPSCORRECT_TEST_DATA") and Path(os.environ["OPSCORRECT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def data():
    """The directory of real public data."""
    if not _DATA:
        pytest.skip("OPSCORRECT_TEST_DATA is not set")
    return _DATA


@pytest.fixture
def run_command():
    """Run a command that must succeed, and return all that it printed."""

    def invoke_command(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return invoke_command


@pytest.fixture
def run_failing_command():
    """Run a command that must fail with one message and no traceback, and return the message."""

    def invoke_command(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code != 0, result.output
        assert result.stderr.count("Error: ") == 1
        return result.stderr.partition("Error: ")[2]

    return invoke_command


@pytest.fixture(scope="session")
def screen(tmp_path_factory):
    """A small simulated screen with strong effects."""
    directory = tmp_path_factory.mktemp("screen")
    return oc.simulate(directory, cells=3000, genes=16, wells=4, gene_effect=3, tile_size=512, seed=7)


@pytest.fixture(scope="session")
def run(screen, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    return oc.train(plates=screen / "plates.zarr", env="well", out=out, steps=60, batch_size=256, device="cpu")


@pytest.fixture(scope="session")
def embeddings(run):
    return oc.write_embeddings(run, out=run.path.parent / "embeddings.h5ad", device="cpu")
