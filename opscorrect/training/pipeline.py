"""The steps of `train`: open and check the screen, choose the recipe, fit the model and write the run."""

import platform
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from os.path import relpath
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opscorrect.cells.covariates import Covariates, check_covariates
from opscorrect.cells.design import Design, is_usable
from opscorrect.cells.labels import Labels, TrainingSplit
from opscorrect.choices import DEFAULT_SIZE
from opscorrect.datasets.dataset import Dataset
from opscorrect.datasets.images import Crops
from opscorrect.datasets.loader import BatchLoader
from opscorrect.datasets.options import Options, ScreenOptions, compute_design_digests, list_design_paths
from opscorrect.datasets.resolve import ScreenInput, list_input_paths, load_dataset, log_summary, open_input
from opscorrect.datasets.validation import apply_training_design
from opscorrect.devices import has_fast_bfloat16
from opscorrect.distributed import DistributedContext, init_distributed
from opscorrect.errors import InputError
from opscorrect.model.pretrained import load_pretrained_encoder
from opscorrect.outputs import MANIFEST, DirectoryOutput, Manifest, compute_fingerprint, write_json
from opscorrect.paths import PathInput, to_absolute_path, to_strings
from opscorrect.progress import log
from opscorrect.runs.recipes import Recipe, choose_recipe
from opscorrect.runs.run import ENTRIES, FEATURES, Run, open_run, save_cells
from opscorrect.screen.source import Source
from opscorrect.training.memory import choose_batch_size
from opscorrect.training.trainer import Trainer

_MIN_COMPILED_STEP_COUNT = 2000
"""On a GPU. On a CPU, the compiled step is slower than the eager one."""


@dataclass(frozen=True)
class TrainingOptions(Options):
    """The name of the recipe, overrides of its fields, and how to run it."""

    recipe: str = "default"
    encoder: str | None = None
    pretrained: str | None = None
    covariate: tuple[str, ...] | None = None
    sampler: str | None = None
    alpha: float | str | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int | None = None
    compile: bool | None = None
    scheduler: str | None = None

    @staticmethod
    def parse_value(name: str, value: Any) -> Any:
        if name == "covariate":
            return to_strings(value)
        return to_strings(value)[0] if name == "pretrained" else value

    def to_recipe(self, cell_count: int, **overrides: Any) -> Recipe:
        """Choose the recipe for a screen with `cell_count` cells to train on."""
        covariates = tuple(dict.fromkeys(self.covariate or ()))
        return choose_recipe(self.recipe, cell_count, **self.get_set_values(), covariates=covariates, **overrides)


def train_run(
    screen_options: ScreenOptions,
    design: Design,
    options: TrainingOptions,
    *,
    out: PathInput,
    device: torch.device,
    force: bool,
) -> Run:
    """Train on a screen and write the run to `out`, unless that is up to date. An interrupted run is continued."""
    ranks = init_distributed(device)
    options.to_recipe(1, has_images=True)  # Invalid settings are refused before the screen is opened.
    screen = _open_screen(screen_options, design, options)
    cells, design_summary = apply_training_design(screen, design)
    log_summary(design_summary)
    recipe = _choose_recipe(options, screen, int(is_usable(cells).sum()), device, ranks)
    labeling = design.env, design.target, design.control, design.condition, compute_design_digests(design)
    key = compute_fingerprint(screen.key, labeling, asdict(recipe))
    inputs = [*list_input_paths(screen), *list_design_paths(design), options.pretrained]
    output = DirectoryOutput(out, "run", key, inputs, screen.record_dependencies())
    if ranks.run_on_main_rank(lambda: output.is_up_to_date(force)):
        return open_run(out)

    check_covariates(cells, recipe.covariates, screen.aliases)
    encoder = None
    if recipe.pretrained:
        encoder = load_pretrained_encoder(recipe.pretrained, *screen.sample_shape[:2]).to(device)

    with ExitStack() as stack:
        entries = list(ENTRIES)
        directory = ranks.run_on_main_rank(lambda: stack.enter_context(output.stage_output(entries, resume=True)))
        dataset = load_dataset(screen, output.path, ranks, options.scheduler)
        if dataset is not screen:  # Extraction may have found blank crops, and an older cache has another order.
            cells, _ = apply_training_design(dataset, design)
        labels = Labels.from_cells(cells, conditioned=bool(design.condition))
        covariates = Covariates.from_cells(cells, dataset.left_out, recipe.covariates, dataset.aliases)
        split = TrainingSplit.from_labels(labels, recipe.seed, has_readout=recipe.name == "default")
        manifest = _create_manifest(output, recipe, design, dataset, labels, device)
        manifest["source"] = asdict(dataset.source)
        manifest["crops"]["query"] = screen_options.query if isinstance(screen, Crops) else None
        manifest["contrasted"] = "guides" if split.classes.are_guides else "targets"
        if encoder:
            manifest["pretrained"] = {
                "name": _locate_model(recipe.pretrained),
                "weights_digest": encoder.weights_digest,
            }
        if ranks.is_main_rank:
            write_json(directory / MANIFEST, manifest)
            is_measured = np.bincount(labels.env, labels.is_usable) > 0
            envs = np.where(is_measured[labels.env], labels.env, -1)
            save_cells(directory, dataset.compute_signatures(), split.held_out, envs, labels.tile)
        schedule = f": {'up to ' if recipe.early_stopping else ''}{recipe.steps:,} steps of {recipe.batch_size}"
        log.info(
            f"Training on {np.sum(labels.is_usable & ~split.held_out):,} cells in {len(labels.env_names):,} "
            f"environments, with {np.sum(labels.is_usable & split.held_out):,} held out"
            f"{schedule if recipe.steps else ','} on {device}."
        )
        loader = BatchLoader(dataset.values.store, dataset.values.slots, device, reused=True, ranks=ranks)
        compiled = options.compile
        gains_from_compilation = device.type == "cuda" and recipe.steps >= _MIN_COMPILED_STEP_COUNT
        if compiled is None and (recipe.filter_count or not gains_from_compilation):
            compiled = False
        trainer = Trainer(recipe, loader, labels, covariates, split, directory, compiled=compiled, encoder=encoder)
        manifest |= trainer.train_model()
        if ranks.is_main_rank:
            write_json(directory / MANIFEST, manifest)
            if (directory / FEATURES).exists():
                entries.append(FEATURES)
    ranks.run_on_main_rank(lambda: log.info(f"Wrote {out}."))
    return open_run(out)


def _locate_model(name: str | None) -> str | None:
    """Make the path of a local model absolute, so that `embed` finds it from any directory."""
    return to_absolute_path(name) if name and Path(name).is_dir() else name


def _open_screen(screen_options: ScreenOptions, design: Design, options: TrainingOptions) -> ScreenInput:
    is_paper_recipe = options.recipe == "paper"
    if screen_options.features and (is_paper_recipe or options.encoder or options.pretrained):
        raise InputError(
            "--recipe paper, --encoder and --pretrained are for images, so they cannot go with --features."
        )
    defaults = Source(size=DEFAULT_SIZE if is_paper_recipe else None)
    screen = open_input(screen_options, defaults, label_columns=(*design.columns, *(options.covariate or ())))
    log_summary(screen.describe_input())
    if is_paper_recipe and screen.sample_shape[-1] != DEFAULT_SIZE:
        log.warning(f"The paper's crops are {DEFAULT_SIZE} pixels wide; these are {screen.sample_shape[-1]}.")
    return screen


def _choose_recipe(
    options: TrainingOptions, screen: ScreenInput, cell_count: int, device: torch.device, ranks: DistributedContext
) -> Recipe:
    adapt_recipe = partial(options.to_recipe, cell_count, has_images=screen.has_images, uses_gpu=device.type == "cuda")
    recipe = adapt_recipe()
    if device.type != "cuda" or options.batch_size is not None:
        return recipe
    memory = ranks.run_on_main_rank(lambda: ranks.size * torch.cuda.get_device_properties(device).total_memory)
    return adapt_recipe(batch_size=choose_batch_size(recipe, screen.sample_shape, memory))


def _create_manifest(
    output: DirectoryOutput, recipe: Recipe, design: Design, dataset: Dataset, labels: Labels, device: torch.device
) -> Manifest:
    library_versions = {name: version(name) for name in ("torch", "numpy", "pandas", "zarr")}
    return output.create_manifest(
        recipe=asdict(recipe),
        design=asdict(design),
        crops={"key": dataset.key, "paths": [relpath(dataset.path, output.path), to_absolute_path(dataset.path)]},
        **dataset.get_manifest_entries(),
        device=str(device),
        bfloat16=has_fast_bfloat16(device),
        versions={"python": platform.python_version(), **library_versions},
        conditions=labels.condition_names,
        environments=labels.env_names,
        targets=labels.target_names,
        target_cells=np.bincount(labels.target[labels.is_usable], minlength=len(labels.target_names)).tolist(),
    )
