"""Embeds a screen with a trained run, and streams the result to an .h5ad file."""

from collections import deque
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from os.path import relpath
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from opscorrect.baselines import BaselineContext
from opscorrect.baselines.registry import compute_baselines, resolve_baseline_names
from opscorrect.cells.covariates import Covariates
from opscorrect.cells.design import Design, apply_design
from opscorrect.cells.labels import Labels
from opscorrect.datasets.dataset import Dataset
from opscorrect.datasets.loader import BatchLoader
from opscorrect.datasets.options import DesignOptions, ScreenOptions, compute_design_digests, list_design_paths
from opscorrect.datasets.resolve import ScreenInput, list_input_paths, load_dataset
from opscorrect.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from opscorrect.inference.embedder import Embedder
from opscorrect.inference.environments import create_embedder
from opscorrect.inference.h5ad_writer import (
    add_embeddings,
    add_matrices,
    estimate_h5ad_bytes,
    read_completed_row_count,
    start_h5ad,
)
from opscorrect.inference.inputs import open_screen_to_embed
from opscorrect.keys import CROP_ROW, MEASUREMENTS
from opscorrect.model.scbd import DIMENSIONS
from opscorrect.outputs import FileOutput, Manifest, compute_fingerprint, find_manifest, require_space
from opscorrect.outputs.dependencies import record_dependency
from opscorrect.outputs.manifests import find_h5ad_manifest
from opscorrect.paths import PathInput, to_absolute_path
from opscorrect.progress import log
from opscorrect.runs.run import SPLITS, Run


@dataclass(frozen=True)
class CalibratedScreen:
    """A dataset with its design applied, and a run's model with the statistics of the dataset's environments."""

    dataset: Dataset
    cells: pd.DataFrame
    labels: Labels
    embedder: Embedder


def calibrate_screen(
    run: Run,
    dataset: Dataset,
    design: Design,
    device: torch.device,
    ranks: DistributedContext = SINGLE_PROCESS,
    scratch_directory: Path | None = None,
) -> CalibratedScreen:
    """Apply `design` to `dataset`, load the model of `run`, and measure the environments that it has not seen."""
    cells = apply_design(dataset.cells, dataset.aliases, design, training=False)
    labels = Labels.from_cells(cells, conditioned=bool(design.condition))
    covariates = Covariates.from_cells(cells, dataset.left_out, run.recipe.covariates, dataset.aliases)
    recognized = run.look_up_cells(dataset.compute_signatures())
    loader = BatchLoader(dataset.values.store, dataset.values.slots, device, ranks=ranks)
    embedder = create_embedder(run, loader, labels, covariates, recognized, scratch_directory)
    cells["split"] = pd.Categorical.from_codes(recognized.split, SPLITS)
    if embedder.fits_statistics is not None:
        cells["fits_statistics"] = embedder.fits_statistics
    if dataset.has_images:
        cells[CROP_ROW] = dataset.values.slots.astype(np.int32)
    return CalibratedScreen(dataset, cells, labels, embedder)


def embed_screen(
    run: Run,
    screen_options: ScreenOptions,
    design_options: DesignOptions,
    *,
    baseline_names: tuple[str, ...],
    out: PathInput,
    device: torch.device,
    force: bool,
) -> Path:
    """Write the embeddings of a screen to `out`, unless that is up to date. An interrupted file is continued."""
    ranks = init_distributed(device)
    screen_input, design = open_screen_to_embed(run, screen_options, design_options, ranks)
    baselines = resolve_baseline_names(baseline_names, len(screen_input.cells), images=screen_input.has_images)
    output = _create_output(out, run, screen_input, design, baselines)
    if ranks.run_on_main_rank(lambda: output.is_up_to_date(force)):
        return output.path

    with ExitStack() as stack:
        directory = ranks.run_on_main_rank(lambda: stack.enter_context(output.stage_output(resume=True)))
        path = output.get_staged_path(directory)
        dataset = load_dataset(screen_input, output.path, ranks)
        screen = calibrate_screen(run, dataset, design, device, ranks, directory)
        measurement_names = screen.embedder.fitted.model.list_measurement_names(dataset.channels)
        manifest = _create_manifest(output, run, design, dataset) | {MEASUREMENTS: measurement_names}
        start = ranks.run_on_main_rank(lambda: _start_or_resume_file(path, run, screen, design, baselines, manifest))
        blocks = screen.embedder.embed_cells(np.arange(start, len(screen.cells)))
        if ranks.is_main_rank:
            add_embeddings(path, blocks, start)
        deque(blocks, 0)  # The other ranks compute their share of each block.
    ranks.run_on_main_rank(lambda: log.info(f"Embedded {len(screen.cells):,} cells in {out}."))
    return output.path


def _create_output(out: PathInput, run: Run, screen: ScreenInput, design: Design, baselines: list[str]) -> FileOutput:
    design_digests = compute_design_digests(design)
    dependencies = [*screen.record_dependencies(), *map(record_dependency, list_design_paths(design))]
    contents = sorted(dependency["content"] for dependency in dependencies if "content" in dependency)
    key = compute_fingerprint(run.digest, screen.key, design_digests, contents, *baselines)
    inputs = [run.path, *list_input_paths(screen)]
    return FileOutput(out, "embeddings", key, inputs, dependencies, read_manifest=find_h5ad_manifest)


def _start_or_resume_file(
    path: Path, run: Run, screen: CalibratedScreen, design: Design, baselines: list[str], manifest: Manifest
) -> int:
    """Write the labels and the baselines, unless an earlier attempt did. Return the number of embedded rows."""
    completed_count = read_completed_row_count(path)
    if completed_count is not None:
        log.info(f"Continuing from cell {completed_count:,} of {len(screen.cells):,}.")
        return completed_count
    require_space(path, estimate_h5ad_bytes(screen.cells, len(manifest[MEASUREMENTS]) + DIMENSIONS * len(baselines)))
    values = screen.dataset.values
    loader = BatchLoader(values.store, values.slots, screen.embedder.reader.loader.device)
    context = BaselineContext(loader, screen.labels, (screen.cells["split"] == "train").to_numpy(), run.recipe)
    baseline_keys, blocks = compute_baselines(baselines, context, screen.dataset, design)
    start_h5ad(path, screen.cells, manifest | {"baselines": baseline_keys})
    add_matrices(path, baseline_keys, blocks)
    return 0


def _create_manifest(output: FileOutput, run: Run, design: Design, dataset: Dataset) -> Manifest:
    cache_manifest = find_manifest(dataset.path)
    cache_paths = [relpath(dataset.path, output.path.absolute().parent), to_absolute_path(dataset.path)]
    reason_counts = dataset.left_out["reason"].value_counts()
    return output.create_manifest(
        **{name: run.manifest[name] for name in ("recipe", "channels", "crop", "size", "versions")},
        contrasted=run.manifest["contrasted"],
        network=run.network,
        pretrained=run.manifest.get("pretrained"),
        alpha=run.alpha,
        history=run.history.to_csv(index=False),
        design=asdict(design),
        source=asdict(dataset.source),
        aliases=dataset.aliases,
        inputs={"run": run.manifest["key"], "weights": run.digest, "crops": dataset.key},
        crops={"key": cache_manifest["key"], "paths": cache_paths} if cache_manifest else None,
        left_out={reason: count for reason, count in reason_counts.items() if count},
    )
