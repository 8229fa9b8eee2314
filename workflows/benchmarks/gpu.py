"""Checks a GPU against the CPU, then times every command on a synthetic screen that is rendered on the device.

    python workflows/benchmarks/gpu.py [--cells N] [--stage NAME] [--out DIR]

It downloads nothing, and ends within `--timeout` seconds. Each stage runs in a separate process, so a failure or a
timeout does not stop the others. The default size needs 40 GB of disk space. GPU utilization and memory need
nvidia-ml-py. With `--device cpu --cells 1000 --steps 2` it tests itself.
"""

import json
import multiprocessing
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import plain
import stages
import synthetic
import torch
from measuring import describe_hardware, measure_steady_rate

import opscorrect as oc
from opscorrect.datasets.images import Crops
from opscorrect.devices import choose_device

# The timeout of each stage, as a share of `--timeout`. The stages run in this order.
STAGE_TIMEOUTS = {
    "agreement": 0.2,
    "baselines": 0.2,
    "render": 0.2,
    "ingest": 0.3,
    "train": 0.5,
    "embed": 0.25,
    "evaluate": 0.25,
    "profiles": 0.25,
    "train_paper": 0.35,
    "embed_paper": 0.2,
    "scores": 0.2,
}
_BASELINE_OF_MEASUREMENT = {
    "train_paper": "baseline training",
    "embed": "baseline embedding",
    "embed_paper": "baseline embedding",
    "scores": "baseline scores",
}
_PRELOADED_MODULES = ["anndata", "sklearn.linear_model", "sklearn.neighbors", "torch", "zarr"]
_SMALL_CELL_COUNT = 8000
_CELLS_PER_GENE = 2000
_MIN_GENE_COUNT = 20
_MAX_SCORED_CELL_COUNT = 1_000_000
_MIN_COSINE = 0.99
_MAX_P_VALUE_DIFFERENCE = 0.01
_SAMPLING_SECONDS = 0.1


@contextmanager
def monitor_gpu(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that receives the GPU's utilization in percent ten times a second, if it can be read."""
    samples: list[int] = []
    if device.type != "cuda" or not find_spec("pynvml"):
        yield samples
        return
    stop_event = threading.Event()

    def collect_samples() -> None:
        while not stop_event.wait(_SAMPLING_SECONDS):
            samples.append(torch.cuda.utilization(device))

    thread = threading.Thread(target=collect_samples, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


@dataclass
class Benchmark:
    """The stages. Each appends its measurements to `results_path`, and leaves its outputs in `directory`."""

    directory: Path
    cell_count: int
    device_name: str | None
    step_count: int | None

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.device_name)

    @property
    def results_path(self) -> Path:
        return self.directory / "results.jsonl"

    @property
    def gene_count(self) -> int:
        return max(_MIN_GENE_COUNT, self.cell_count // _CELLS_PER_GENE)

    @property
    def batch_size(self) -> int:
        return 2048 if self.device.type == "cuda" else 32

    def record_result(self, name: str, **values: float) -> None:
        with self.results_path.open("a") as file:
            file.write(json.dumps({"name": name, **values}) + "\n")

    @contextmanager
    def measure_block(self, name: str, cell_count: int) -> Iterator[None]:
        """Record the time, rate, GPU utilization and peak memory of a block that processes `cell_count` cells."""
        with monitor_gpu(self.device) as samples:
            start = time.perf_counter()
            yield
            seconds = time.perf_counter() - start
        # The resident size includes the mapped pages of the crop cache.
        values = {"resident_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
        if self.device.type == "cuda":
            values["gpu_gib"] = torch.cuda.max_memory_reserved(self.device) / 2**30
        if samples:
            values["gpu_percent"] = float(np.mean(samples))
        self.record_result(name, seconds=seconds, rate=cell_count / seconds, **values)

    def measure_steps(self, name: str, steps: Iterator[torch.Tensor], warmup_count: int, timed_count: int) -> None:
        measure_steady_rate(self.batch_size, steps, 0, warmup_count)
        with self.measure_block(name, timed_count * self.batch_size):
            measure_steady_rate(self.batch_size, steps, 0, timed_count)

    def create_small_cache(self, side: int) -> Crops:
        directory = self.directory / f"small{side}"
        count = min(self.cell_count, _SMALL_CELL_COUNT)
        paths = synthetic.render_crops(directory / "input", count, _MIN_GENE_COUNT, side, self.device)
        return oc.ingest(crops=paths["crops"], cells=paths["cells"], size=side, out=directory / "crops")

    def run_agreement(self) -> None:
        click.echo(f"Synthetic data; {describe_hardware(self.device)}")
        devices = ("cpu", str(self.device))
        crops = self.create_small_cache(plain.SIZE)
        run = oc.train(crops=crops, steps=2, device=devices[1], out=self.directory / "small_run")
        reference, embedded = (oc.embed(run, device=device) for device in devices)
        cosine = min(float(np.sum(reference.obsm[key] * embedded.obsm[key], 1).min()) for key in ("X_zc", "X_zs"))
        click.echo(f"Lowest cosine between a cell's embeddings on the two devices: {cosine:.5f}")
        expected, actual = (oc.profiles(reference, device=device).hits["p_value"] for device in devices)
        difference = float(np.abs(expected - actual).max())
        click.echo(f"Largest difference between their p-values: {difference:.2g}")
        if not (cosine >= _MIN_COSINE and difference <= _MAX_P_VALUE_DIFFERENCE):
            raise click.ClickException(f"{devices[1]} disagrees with the CPU.")

    def run_baselines(self) -> None:
        crops = self.create_small_cache(plain.CROP)
        warmup_count, timed_count = (16, 48) if self.device.type == "cuda" else (1, 1)
        steps = stages.start_baseline_training(crops, self.batch_size, warmup_count + timed_count, self.device)
        self.measure_steps("baseline training", steps, warmup_count, timed_count)
        del steps  # This stops the loader's workers.
        batches = stages.load_baseline_batches(crops, self.batch_size, warmup_count + timed_count, self.device)
        self.measure_steps("baseline embedding", plain.embed_batches(batches, self.device), warmup_count, timed_count)

    def run_render(self) -> None:
        synthetic.write_complexes(self.directory / "complexes.csv", self.gene_count)
        with self.measure_block("render", self.cell_count):
            synthetic.render_crops(self.directory / "input", self.cell_count, self.gene_count, plain.SIZE, self.device)

    def run_ingest(self) -> None:
        with self.measure_block("ingest", self.cell_count):
            oc.ingest(crops="input/crops.npy", cells="input/cells.parquet", out="crops")

    def run_train(self) -> None:
        with self.measure_block("train", self.cell_count):
            run = oc.train(crops="crops", out="run", steps=self.step_count, device=str(self.device))
        click.echo(run)

    def run_embed(self) -> None:
        with self.measure_block("embed", self.cell_count):
            oc.write_embeddings("run", out="embeddings.h5ad", device=str(self.device))

    def run_evaluate(self) -> None:
        with self.measure_block("evaluate", self.cell_count):
            evaluation = oc.evaluate("embeddings.h5ad", corum="complexes.csv", out="report", device=str(self.device))
        click.echo(evaluation)

    def run_profiles(self) -> None:
        with self.measure_block("profiles", self.cell_count):
            oc.profiles("embeddings.h5ad", out="profiles", device=str(self.device))

    def run_train_paper(self) -> None:
        steps = stages.start_paper_training(oc.open_crops("crops"), self.batch_size, self.device, Path("paper_run"))
        self.measure_steps("train_paper", steps, *((20, 300) if self.device.type == "cuda" else (1, 1)))

    def run_embed_paper(self) -> None:
        with self.measure_block("embed_paper", self.cell_count):
            oc.write_embeddings("paper_run", out="paper.h5ad", device=str(self.device))

    def run_scores(self) -> None:
        count = min(self.cell_count, _MAX_SCORED_CELL_COUNT)
        rates = stages.compare_scores(count, self.gene_count, self.directory, self.device)
        for name, rate in zip(("scores", "baseline scores"), rates, strict=True):
            self.record_result(name, seconds=count / rate, rate=rate)

    def run_stage(self, stage: str) -> None:
        os.chdir(self.directory)
        if self.device.type == "cuda":
            torch.zeros(1, device=self.device)  # Creating the CUDA context is not timed.
        getattr(self, f"run_{stage}")()


def run_in_process(benchmark: Benchmark, stage: str, timeout: float) -> str:
    """Run a stage in a child process, and return its status."""
    if timeout <= 0:
        return "not started"
    process = multiprocessing.get_context("forkserver").Process(target=benchmark.run_stage, args=(stage,))
    process.start()
    process.join(timeout)
    if process.is_alive():
        process.kill()
        process.join()
        return "timeout"
    return "failed" if process.exitcode else "ok"


def print_results(path: Path) -> None:
    results = {result["name"]: result for result in map(json.loads, path.read_text().splitlines())}
    formats = {"seconds": ".1f", "rate": ",.0f", "gpu_percent": ".0f", "gpu_gib": ".1f", "resident_gib": ".1f"}
    click.echo("| Measurement | Seconds | Cells/s | GPU busy, % | GPU GiB | Resident GiB | Ratio to baseline |")
    for name, result in results.items():
        fields = [format(result[key], spec) if key in result else "" for key, spec in formats.items()]
        baseline = results.get(_BASELINE_OF_MEASUREMENT.get(name))
        ratio = f"{result['rate'] / baseline['rate']:.1f}" if baseline else ""
        click.echo(f"| {name} | {' | '.join(fields)} | {ratio} |")


@click.command(help=__doc__)
@click.option("--cells", "cell_count", default=2_000_000, show_default=True)
@click.option("--device", "device_name", help="[default: a GPU if there is one]")
@click.option("--steps", "step_count", type=int, help="For the train stage.  [default: that of train]")
@click.option("--stage", "stage_names", type=click.Choice(list(STAGE_TIMEOUTS)), multiple=True, help="[default: all]")
@click.option("--timeout", default=460.0, show_default=True, help="Seconds for all stages together.")
@click.option("--out", type=Path, help="Keeps the outputs, so that later stages can be run by a second command.")
def main(
    cell_count: int,
    device_name: str | None,
    step_count: int | None,
    stage_names: tuple[str, ...],
    timeout: float,
    out: Path | None,
) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    deadline = time.monotonic() + timeout
    statuses = {}
    with TemporaryDirectory() as temporary_name:
        benchmark = Benchmark((out or Path(temporary_name)).resolve(), cell_count, device_name, step_count)
        benchmark.directory.mkdir(parents=True, exist_ok=True)
        benchmark.results_path.touch()
        for stage in stage_names or STAGE_TIMEOUTS:
            start = time.monotonic()
            share = 1 if stage_names else STAGE_TIMEOUTS[stage]
            statuses[stage] = run_in_process(benchmark, stage, min(share * timeout, deadline - start))
            click.echo(f"Stage {stage}: {statuses[stage]} after {time.monotonic() - start:.0f} s.")
        print_results(benchmark.results_path)
    unsuccessful = [f"{stage} ({status})" for stage, status in statuses.items() if status != "ok"]
    if unsuccessful:
        sys.exit(f"Unsuccessful stages: {', '.join(unsuccessful)}.")


if __name__ == "__main__":
    main()
