"""Trains one method with the product's training step, and scores it."""

import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from methods import ERM, IRM, METHODS, Method, SimCLR
from tasks import TEST, TRAIN, VALIDATION, Task

from opscorrect.datasets.loader import BatchLoader
from opscorrect.devices import has_fast_bfloat16
from opscorrect.errors import UndefinedScore
from opscorrect.metrics.mixing import compute_knn_mixing
from opscorrect.metrics.probes import fit_logistic
from opscorrect.model.scbd import Calibration
from opscorrect.runs.recipes import RECIPES, use_seed
from opscorrect.stats.contingency import build_contingency_table
from opscorrect.training.auxiliary import make_uniform_sampler
from opscorrect.training.balancing import MAX_EXAMPLE_COUNT, assign_matched_groups
from opscorrect.training.step import TrainingStep

BALANCED_SUFFIX = "+pid"
_WEIGHT_DECAY = 0.01
_PHASE_COUNT = 3
_MAX_PROBE_IMAGE_COUNT = 20_000
_MAX_MIXING_IMAGE_COUNT = 10_000
_SIMCLR_EXAMPLE_COUNT = 64


@dataclass(frozen=True)
class Budget:
    """The settings that are equal for all methods."""

    encoder: str
    steps: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class Fit:
    method: str
    """A key of `METHODS`, followed by `BALANCED_SUFFIX` for the balancing sampler."""
    alpha: float
    seed: int
    held_out_env: int | None = None
    """A training environment that replaces the test set."""

    def to_canonical(self) -> "Fit":
        """Return the simplest equivalent fit: with an alpha of 0, the penalized classifiers are ERM."""
        return replace(self, method="erm") if self.method in ("coral", "dann", "irm") and not self.alpha else self


def train_method(
    task: Task, fit: Fit, budget: Budget, device: torch.device, with_style: bool = False
) -> tuple[Method, BatchLoader]:
    """Train in three phases. The balancing sampler matches its groups before the second and the third."""
    method_type = METHODS[fit.method.removesuffix(BALANCED_SUFFIX)]
    is_balanced = fit.method.endswith(BALANCED_SUFFIX)
    recipe = replace(
        RECIPES["default"],
        steps=budget.steps,
        batch_size=budget.batch_size,
        learning_rate=budget.learning_rate,
        weight_decay=_WEIGHT_DECAY * (1 + fit.alpha) if method_type is ERM else _WEIGHT_DECAY,
        seed=fit.seed,
    )
    loader = BatchLoader(task.pixels, np.arange(len(task.label)), device, reused=True)
    target = np.where(task.split == TRAIN, 0 if method_type is SimCLR else task.label, -1)
    calibration = Calibration.create_identity(task.pixels.shape[1], 1, device)
    with use_seed(fit.seed, device):
        size = task.pixels.shape[-1]
        model = method_type(budget.encoder, size, task.label.max() + 1, task.training_envs, with_style or is_balanced)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        model.autocast = has_fast_bfloat16(device)
        step = TrainingStep(model, recipe, loader, task.env, target, compiled=False)
        step.sampler = make_uniform_sampler(np.arange(len(step.rows)), budget.batch_size)  # type: ignore[assignment]
        for start, stop in pairwise(np.linspace(0, budget.steps, _PHASE_COUNT + 1).astype(int)):
            if is_balanced and start:
                step.set_sampler_groups(assign_balancing_groups(model, loader, task))
            weight = fit.alpha * method_type.penalty_weight
            if method_type is IRM and start == 0:
                weight = min(weight, 1)
            deque(step.run_steps(range(start, stop), calibration, weight), 0)
    return model.eval(), loader


def assign_balancing_groups(model: Method, loader: BatchLoader, task: Task) -> np.ndarray:
    """Group images by their posterior over labels given `zs`. For SimCLR, a few images serve as the labels."""
    rows = task.get_rows(TRAIN)
    shuffled_rows = np.random.default_rng(0).permutation(rows)
    if isinstance(model, SimCLR):
        examples = shuffled_rows[:_SIMCLR_EXAMPLE_COUNT]
        strata = np.arange(len(examples))
        counts = np.eye(len(examples))
    else:
        examples = shuffled_rows[:MAX_EXAMPLE_COUNT]
        strata = np.unique(model.assign_strata(task.label[examples], task.env[examples]), return_inverse=True)[1]
        counts = build_contingency_table(strata, task.label[examples])
    return assign_matched_groups(model.eval().compute_zs, loader, rows, examples, strata, counts)


@torch.no_grad()
def score_method(task: Task, model: Method, loader: BatchLoader) -> dict[str, float]:
    """Score a classifier by its last layer, and a contrastive model by a linear probe before its head."""

    def encode_rows(rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(
            loader.collect_outputs(lambda images, _: model.encode_images(images), rows)
        ).nan_to_num()

    rng = np.random.default_rng(0)
    rows = {"val_accuracy": rng.permutation(task.get_rows(VALIDATION)), "test_accuracy": task.get_rows(TEST)}
    features = {name: encode_rows(split_rows) for name, split_rows in rows.items()}
    if isinstance(model, ERM):
        predictions = {name: model.classifier(x.to(loader.device)).argmax(1).cpu() for name, x in features.items()}
    else:
        probe_rows = rng.permutation(task.get_rows(TRAIN))[:_MAX_PROBE_IMAGE_COUNT]
        classes, class_indices = np.unique(task.label[probe_rows], return_inverse=True)
        probe_features = encode_rows(probe_rows)
        mean = probe_features.mean(0)
        std = probe_features.var(0).mean().sqrt() + 1e-6
        predict_class = fit_logistic((probe_features - mean) / std, torch.from_numpy(class_indices))
        predictions = {name: classes[predict_class((x - mean) / std).numpy()] for name, x in features.items()}
    scores = {name: float(np.mean(task.label[rows[name]] == np.asarray(predictions[name]))) for name in rows}

    mixing_rows = rows["val_accuracy"][:_MAX_MIXING_IMAGE_COUNT]
    embedding = model.embed_features(features["val_accuracy"][:_MAX_MIXING_IMAGE_COUNT].to(loader.device))
    try:
        points = embedding.nan_to_num().cpu().numpy()
        scores["mixing"] = compute_knn_mixing(points, task.env[mixing_rows], strata=task.label[mixing_rows])
    except UndefinedScore:
        scores["mixing"] = 0.0
    return scores


def run_fit(task: Task, fit: Fit, budget: Budget, device: torch.device) -> dict[str, float]:
    start = time.perf_counter()
    if fit.held_out_env is not None:
        task = task.hold_out_env(fit.held_out_env)
    scores = score_method(task, *train_method(task, fit, budget, device))
    return scores | {"seconds": time.perf_counter() - start}
