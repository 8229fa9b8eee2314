"""The rate of each stage against its baseline, on a simulated screen with the paper's geometry.

python workflows/benchmarks/stages.py [--cells N] [--device cuda] [--stage NAME]
"""

import gc
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import click
import numpy as np
import pandas as pd
import plain
import synthetic
import tifffile
import torch
from dask.system import CPU_COUNT
from measuring import describe_hardware, drop_page_cache, measure_seconds, measure_steady_rate
from torch.nn import functional as F

import opscorrect as oc
from opscorrect.datasets.images import Crops
from opscorrect.datasets.loader import BatchLoader
from opscorrect.datasets.samplers import SAMPLERS, EpochSampler
from opscorrect.devices import choose_device
from opscorrect.evaluation.partition import MAX_SAMPLE_SIZE
from opscorrect.metrics.mixing import MAX_QUERY_COUNT
from opscorrect.runs.recipes import CELLS_PER_TARGET, choose_recipe
from opscorrect.training.step import TrainingStep

_REPEAT_COUNT = 3
_BASELINE_EPOCH_COUNT = 6
_CHECKPOINT_COUNT = 10
_MAX_STEP_COUNT = 10_000


def print_rates(stage: str, rate: float, baseline_rate: float) -> None:
    click.echo(f"| {stage} | {rate:,.0f} | {baseline_rate:,.0f} | {rate / baseline_rate:.2f} |")


def _encode_labels(crops: Crops) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of each cell's well and gene; -1 for a cell with no gene."""
    return pd.factorize(crops.cells["well"])[0], pd.factorize(crops.cells["gene"])[0]


def load_baseline_batches(
    crops: Crops, batch_size: int, batch_count: int, device: torch.device, by_gene: bool = False
) -> plain.Batches:
    cells = crops.cells.iloc[np.argsort(crops.pixels.slots)]
    return plain.load_batches(plain.CropDataset(crops.pixels.store, cells), batch_size, batch_count, device, by_gene)


def start_baseline_training(
    crops: Crops, batch_size: int, step_count: int, device: torch.device
) -> Iterator[torch.Tensor]:
    """On a CPU the decoders are omitted, because one step with them takes most of a minute."""
    batches = load_baseline_batches(crops, batch_size, step_count, device)
    return plain.train_steps(plain.build_encoders("resnet18", device), batches, device.type == "cuda", 1e-4)


def start_paper_training(crops: Crops, batch_size: int, device: torch.device, out: Path) -> Iterator[torch.Tensor]:
    """Yield the losses of the training steps of `--recipe paper`, which are compiled on a GPU."""
    run = oc.train(crops=crops, recipe="paper", steps=1, batch_size=batch_size, device=str(device), out=out)
    fitted = run.load_model(device)
    loader = BatchLoader(crops.pixels.store, crops.pixels.slots, device, reused=True)
    recipe = choose_recipe("paper", len(crops.cells), batch_size=batch_size)
    step = TrainingStep(fitted.model, recipe, loader, *_encode_labels(crops), device.type == "cuda")
    return step.run_steps(range(_MAX_STEP_COUNT), fitted.calibration, 1)


def compare_scores(cell_count: int, gene_count: int, directory: Path, device: torch.device) -> tuple[float, float]:
    """Return the cells per second of three scores, and of their baseline."""
    obs = synthetic.draw_labels(cell_count, gene_count)
    adata = anndata.AnnData(synthetic.draw_points(obs, 0.1, 0), obs.set_axis(obs.index.astype(str)))
    corum = directory / "score_complexes.csv"
    complex_of_gene = synthetic.write_complexes(corum, gene_count)
    functions = (partial(oc.tl.corum_auprc, corum=corum), oc.tl.well_f1, oc.tl.knn_mixing)
    start = time.perf_counter()
    scores = [function(adata, device=str(device)) for function in functions]
    middle = time.perf_counter()
    expected = plain.compute_scores(adata.X, obs, complex_of_gene, MAX_SAMPLE_SIZE, MAX_QUERY_COUNT)
    end = time.perf_counter()
    click.echo(f"AUPRC, well F1 and mixing: {np.round(scores, 3)} against the baseline's {np.round(expected, 3)}")
    return cell_count / (middle - start), cell_count / (end - middle)


class StageBenchmark:
    def __init__(self, directory: Path, cell_count: int, device: torch.device) -> None:
        self.directory = directory
        self.cell_count = cell_count
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.batch_size = 2048 if self.on_gpu else 512

    @cached_property
    def screen(self) -> Path:
        return oc.simulate(
            self.directory / "screen",
            cells=self.cell_count,
            genes=100,
            wells=4,
            tile_size=2960,
            cell_size=62,
            seed=1000,
        )

    def ingest_crops(self, size: int) -> Crops:
        out = self.directory / f"crops{size}"
        return oc.ingest(plates=self.screen / "plates.zarr", crop=plain.CROP, size=size, out=out)

    def measure_ingest(self) -> None:
        plate = self.screen / "plates.zarr"
        cells = pd.read_parquet(self.screen / "cells.parquet")
        read_compressed = partial(plain.read_zarr_tile, plate)
        tiff_directory = self.directory / "tiffs"
        tiff_directory.mkdir()
        get_tiff_path = f"{tiff_directory}/{{}}_s{{}}.tif".format
        for well, tile in cells[["well", "tile"]].drop_duplicates().to_numpy():
            image = read_compressed(well, tile)
            tifffile.imwrite(get_tiff_path(well, tile), image, metadata={"axes": "CYX"}, photometric=1)
        os.sync()

        def measure_median_rate(function: Callable[[], object]) -> float:
            return self.cell_count / float(np.median([measure_seconds(function) for _ in range(_REPEAT_COUNT)]))

        def measure_ingest_rate(plates: Path) -> float:
            outputs = (self.directory / f"{plates.stem}_crops{index}" for index in range(_REPEAT_COUNT))
            table = self.screen / "cells.parquet"
            ingest = partial(oc.ingest, plates=plates, cells=table, crop=plain.CROP, size=plain.SIZE)
            return measure_median_rate(lambda: ingest(out=next(outputs)))

        def read_tiff(well: str, tile: int) -> np.ndarray:
            return tifffile.imread(get_tiff_path(well, tile))

        baseline_rate = measure_median_rate(partial(plain.process_tiles, read_tiff, cells, True))
        print_rates("Ingest, uncompressed TIFF", measure_ingest_rate(tiff_directory), baseline_rate)
        rate = measure_ingest_rate(plate)
        for label, extract_crops in (("", True), (", against only decoding", False)):
            baseline_rate = measure_median_rate(partial(plain.process_tiles, read_compressed, cells, extract_crops))
            print_rates(f"Ingest, compressed Zarr{label}", rate, baseline_rate)

    def _create_synthetic_cache(self, cell_count: int, side: int) -> Path:
        paths = synthetic.render_crops(self.directory / f"synthetic{side}", cell_count, 50, side, self.device)
        return oc.ingest(
            crops=paths["crops"], cells=paths["cells"], size=side, out=self.directory / f"cache{side}"
        ).path

    @staticmethod
    def _open_cache(path: Path, state: str) -> Crops:
        gc.collect()  # Pages that an earlier memory map still holds cannot be dropped.
        if state == "cold":
            drop_page_cache(path / "pixels.npy")
        else:
            np.load(path / "pixels.npy", "r").max()
        return oc.open_crops(path)

    def _measure_loader(self, crops: Crops, sampler_name: str, batch_count: int) -> float:
        rng = np.random.default_rng(0)
        sampler = SAMPLERS[sampler_name](*_encode_labels(crops), self.batch_size // CELLS_PER_TARGET, CELLS_PER_TARGET)
        warmup_count = batch_count // 10
        steps = range(warmup_count + batch_count)
        drawn = (sampler.draw_step(0, step) if isinstance(sampler, EpochSampler) else sampler(rng) for step in steps)
        indices = (torch.from_numpy(cells.astype(np.int64)) for cells in drawn)
        batches = BatchLoader(crops.pixels.store, crops.pixels.slots, self.device).stream_batches(indices)
        return measure_steady_rate(self.batch_size, (pixels for _, pixels in batches), warmup_count, batch_count)

    def _measure_baseline_loader(self, crops: Crops, batch_count: int) -> float:
        warmup_count = 2 * CPU_COUNT
        batches = load_baseline_batches(crops, self.batch_size, warmup_count + batch_count, self.device)
        return measure_steady_rate(self.batch_size, (batch[0] for batch in batches), warmup_count, batch_count)

    def measure_feeding(self) -> None:
        """Use caches so large that a cold read seldom meets a crop that an earlier read brought in."""
        cache = self._create_synthetic_cache(500_000, plain.SIZE)
        baseline_cache = self._create_synthetic_cache(40_000, plain.CROP)
        for state, batch_count in (("cold", 100), ("warm", 400)):
            baseline_rate = self._measure_baseline_loader(self._open_cache(baseline_cache, state), batch_count // 10)
            for sampler in ("epochs", "wells", "genes"):
                rate = self._measure_loader(self._open_cache(cache, state), sampler, batch_count)
                print_rates(f"Feeding, {state}, {sampler} sampler", rate, baseline_rate)

    def measure_training(self) -> None:
        warmup_count, timed_count = (16, 48) if self.on_gpu else (1, 4)
        large_crops = self.ingest_crops(plain.CROP)
        steps = start_baseline_training(large_crops, self.batch_size, warmup_count + timed_count, self.device)
        baseline_rate = measure_steady_rate(self.batch_size, steps, warmup_count, timed_count)
        crops = self.ingest_crops(plain.SIZE)
        steps = start_paper_training(crops, self.batch_size, self.device, self.directory / "paper")
        rate = measure_steady_rate(self.batch_size, steps, warmup_count, timed_count)
        print_rates("Training, paper recipe", rate, baseline_rate)

    def measure_quality(self) -> None:
        """Train the baseline for six epochs, and score it ten times. Scoring is not timed."""
        crops = self.ingest_crops(plain.SIZE)
        corum = self.screen / "complexes.tsv"
        step_count = max(1, _BASELINE_EPOCH_COUNT * self.cell_count // self.batch_size // _CHECKPOINT_COUNT)
        encoders = plain.build_encoders("resnet18" if self.on_gpu else "small", self.device)
        batches = load_baseline_batches(
            self.ingest_crops(plain.CROP), self.batch_size, _CHECKPOINT_COUNT * step_count, self.device, by_gene=True
        )
        steps = plain.train_steps(encoders, batches, self.on_gpu, 1e-4 if self.on_gpu else 3e-4)
        loader = BatchLoader(crops.pixels.store, crops.pixels.slots, self.device)
        obs = crops.cells.set_axis(crops.cells.index.astype(str))
        elapsed = 0.0
        checkpoints = []
        for _ in range(_CHECKPOINT_COUNT):
            encoders.train()
            elapsed += self.batch_size * step_count / measure_steady_rate(self.batch_size, steps, 0, step_count)
            encoders.eval()
            zc = loader.collect_outputs(
                lambda pixels, _: F.normalize(encoders[0](plain.normalize_pixels(pixels))), np.arange(len(obs))
            )
            checkpoints.append((oc.tl.corum_auprc(anndata.AnnData(zc, obs), corum), elapsed))
        best_auprc, best_seconds = max(checkpoints)
        click.echo(f"The baseline's best AUPRC is {best_auprc:.2f}, after {best_seconds:.1f} s of {elapsed:.1f}.")
        out = self.directory / "quality"
        seconds = measure_seconds(partial(oc.train, crops=crops, out=out, device=str(self.device)))
        auprc = oc.tl.corum_auprc(oc.embed(out, device=str(self.device)), corum)
        click.echo(f"The default has {auprc:.2f} after {seconds:.1f} s, {seconds / best_seconds:.2f} of that time.")

    def measure_embedding(self) -> None:
        batch_count = 200 if self.on_gpu else 10
        batches = load_baseline_batches(self.ingest_crops(plain.CROP), self.batch_size, 1 + batch_count, self.device)
        baseline_rate = measure_steady_rate(self.batch_size, plain.embed_batches(batches, self.device), 1, batch_count)
        crops = self.ingest_crops(plain.SIZE)
        device = str(self.device)
        for recipe in ("paper", "default"):
            out = self.directory / recipe
            run = oc.train(crops=crops, recipe=recipe, steps=1, batch_size=self.batch_size, device=device, out=out)
            seconds = measure_seconds(partial(oc.write_embeddings, run, out=f"{out}.h5ad", device=device))
            print_rates(f"Embedding, {recipe} recipe", self.cell_count / seconds, baseline_rate)

    def measure_scores(self) -> None:
        rates = compare_scores(1_000_000, synthetic.GENE_COUNT, self.directory, self.device)
        print_rates("Scores of 1,000,000 cells", *rates)


_STAGES = ("ingest", "feeding", "training", "quality", "embedding", "scores")


@click.command(help=__doc__)
@click.option("--cells", "cell_count", type=int, help="Cells in the screen.  [default: 50000, or 200000 on a GPU]")
@click.option("--stage", "stages", type=click.Choice(_STAGES), multiple=True, default=_STAGES)
@click.option("--device", "device_name", help="[default: a GPU if there is one]")
def main(cell_count: int | None, stages: tuple[str, ...], device_name: str | None) -> None:
    device = choose_device(device_name)
    click.echo(f"Simulated data; {describe_hardware(device)}")
    click.echo("| Stage | Cells/s | Baseline's cells/s | Ratio |")
    with TemporaryDirectory() as directory:
        default_count = 200_000 if device.type == "cuda" else 50_000
        benchmark = StageBenchmark(Path(directory), cell_count or default_count, device)
        for stage in stages:
            getattr(benchmark, f"measure_{stage}")()


if __name__ == "__main__":
    main()
