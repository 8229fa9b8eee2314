"""Ingest on a Dask cluster of real local processes."""

import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster
from toy import Toy, ingest

from opscorrect.datasets.ingest import PixelWriter


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        yield cluster


def test_a_worker_that_is_killed_loses_no_cell(cluster, monkeypatch):
    toy = Toy.make(tiles=range(20))
    toy.write_plates("plates/{plate}.zarr")
    toy.cells.to_csv("cells.csv")
    victims, killed, fill = [next(iter(cluster.workers.values())).pid], [], PixelWriter.write_block

    def fill_and_kill(*arguments):
        for victim in victims[:1] if not killed else ():
            killed.append(sum(len(worker.processing) for worker in cluster.scheduler.workers.values()))
            os.kill(victim, signal.SIGKILL)
        fill(*arguments)

    monkeypatch.setattr(PixelWriter, "write_block", fill_and_kill)
    crops = ingest("plates", scheduler=cluster.scheduler_address)
    assert killed[0] > 2
    toy.check(crops)
    monkeypatch.setattr(PixelWriter, "write_block", fill)
    np.testing.assert_array_equal(crops.pixels, ingest("plates", out="local").pixels)


def test_a_workers_error_names_the_file(cluster, run_failing_command):
    toy = Toy.make()
    toy.write_plates("plates/{plate}.zarr")
    toy.cells.to_csv("cells.csv")
    next(path for path in Path("plates/2.zarr/B/2/1/0/c").rglob("*") if path.is_file()).write_bytes(b"damaged")
    assert "2.zarr/B/2/1/0/c" in run_failing_command(
        "ingest", "--plates", "plates", "--scheduler", cluster.scheduler_address
    )


def test_an_address_with_no_scheduler_is_refused(run_failing_command, monkeypatch):
    monkeypatch.setattr("opscorrect.datasets.dask_workers.CONNECTION_TIMEOUT", 0.3)
    Toy.make().write_plain()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        assert "No Dask scheduler answers" in run_failing_command("ingest", "--plates", "tiles", "--scheduler", address)
    assert not Path("crops").exists()
