"""Training in stages. After each stage the correction is fitted, the held-out cells are scored and the run is saved."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from opscorrect.cells.covariates import Covariates
from opscorrect.cells.labels import Labels, TrainingSplit
from opscorrect.datasets.loader import BatchLoader
from opscorrect.errors import OpscorrectError
from opscorrect.model.default import DefaultSCBD, FilterSCBD, TableSCBD
from opscorrect.progress import create_progress_bar, log
from opscorrect.runs.recipes import MIN_FILTER_CELL_COUNT, Recipe
from opscorrect.runs.run import HISTORY, WEIGHTS, FittedModel
from opscorrect.runs.storage import ArrayGroups, load_arrays, save_arrays
from opscorrect.signals import SECONDS_PER_CHECKPOINT, defer_stop_signals
from opscorrect.stats.contingency import build_contingency_table
from opscorrect.training.balancing import MAX_EXAMPLE_COUNT, assign_matched_groups
from opscorrect.training.fitting import StageResult
from opscorrect.training.preparation import MAX_UNCORRECTED_CELL_COUNT, prepare_fitter
from opscorrect.training.step import TrainingStep
from opscorrect.training.style import train_style_head
from opscorrect.training.validation import SCORE_NAMES

CHECKPOINT = "checkpoint.safetensors"
_COLUMNS = ("step", "loss", "content", "style", "invariance", "alpha", *SCORE_NAMES, "network_gain")
_AUTOMATIC_LOSS_ALPHA = 1.0
"""With `--alpha auto`, only the read-out selects alpha. In the loss, a high one would dominate the content term."""
_STEPS_PER_ROW = 25  # The host waits for the device only once in this many steps.
_MIN_STAGE_STEP_COUNT = 500
_MAX_STAGE_COUNT = 10
_MIN_FILTER_STAGE_STEP_COUNT = 50
_MAX_FILTER_STAGE_COUNT = 2
"""Each stage of the filters ends with a pass over the cells, which gives the next one its prototypes."""
_MIN_PID_STAGE_COUNT = 3
_MIN_IMAGE_TRIAL_STEP_COUNT = 50
_MIN_TABLE_TRIAL_STEP_COUNT = 200


def plan_stages(recipe: Recipe, training_cell_count: int, is_table: bool) -> list[int]:
    """List the last step of each stage. With early stopping, the first stage is a trial of about one epoch."""
    if not recipe.steps:
        return []
    min_stage_count = _MIN_PID_STAGE_COUNT if recipe.sampler == "pid" else 1
    stage_count = min(recipe.steps // _MIN_STAGE_STEP_COUNT, _MAX_STAGE_COUNT)
    if recipe.filter_count:
        stage_count = min(recipe.steps // _MIN_FILTER_STAGE_STEP_COUNT, _MAX_FILTER_STAGE_COUNT)
    ends = np.unique(np.linspace(0, recipe.steps, max(stage_count, min_stage_count) + 1).astype(int))[1:].tolist()
    if not recipe.early_stopping or recipe.filter_count:
        return ends
    epoch_step_count = min(math.ceil(training_cell_count / recipe.batch_size), recipe.steps // 2)
    trial_end = max(epoch_step_count, _MIN_TABLE_TRIAL_STEP_COUNT if is_table else _MIN_IMAGE_TRIAL_STEP_COUNT)
    return [trial_end, *(end for end in ends if end > trial_end)] if trial_end < recipe.steps else [recipe.steps]


class Trainer:
    """Write the weights and the history to `directory`, and resume from the checkpoint there if there is one.

    `step` is the number of steps taken, and `fitted_step` that at the end of the last finished stage. `encoder` is
    the pretrained encoder, if the recipe has one.
    """

    def __init__(
        self,
        recipe: Recipe,
        loader: BatchLoader,
        labels: Labels,
        covariates: Covariates,
        split: TrainingSplit,
        directory: Path,
        *,
        compiled: bool | None,
        encoder: nn.Module | None = None,
    ) -> None:
        self.recipe = recipe
        self.loader = loader
        self.ranks = loader.ranks
        self.labels = labels
        self.directory = directory
        self.model = recipe.build_model(*loader.input_shape, loader.device)
        self.history: list[dict[str, float]] = []
        self.recent_terms: list[Tensor] = []
        self.groups = np.empty(0, np.int16)
        self.step = self.fitted_step = 0
        self.alpha = _AUTOMATIC_LOSS_ALPHA if recipe.fixed_alpha is None else recipe.fixed_alpha
        self.style_loss = 0.0
        restored = None
        if self.ranks.run_on_main_rank((directory / CHECKPOINT).exists):
            restored = FittedModel.load(directory / CHECKPOINT, self.model, loader.device)
        self.is_restored = restored is not None
        self.fitter = prepare_fitter(
            self.model, recipe, loader, labels, covariates, split, directory, encoder, restored
        )
        self.training_step = TrainingStep(
            self.model, recipe, loader, labels.env, split.gradient_classes, compiled, self.fitter.reader.cache
        )
        if restored:
            self.fitted = restored
            self._restore_progress()

    def train_model(self) -> dict[str, Any]:
        """Run the remaining stages, and return the entries `alpha` and `network` of the run's manifest."""
        recipe = self.recipe
        stage_ends = plan_stages(recipe, len(self.training_step.rows), isinstance(self.model, TableSCBD))
        if not self.is_restored:
            result = self._fit_initial_model()
        with create_progress_bar("Training", recipe.steps, "steps", self.step) as self.progress_bar:
            for stage_end in (end for end in stage_ends if end > self.fitted_step):
                result, is_final = self._run_stage(stage_end)
                self._save_stage(result, is_final=is_final)
                if is_final:
                    break
        return self._summarize_training(result)

    def _fit_initial_model(self) -> StageResult:
        """Train `zs` if it is trained separately, and fit the correction of the untrained model."""
        if isinstance(self.model, DefaultSCBD):
            sample = self.fitter.sample
            features = self.fitter.reader.read_uncorrected(sample.rows[:MAX_UNCORRECTED_CELL_COUNT])
            env = self.loader.to_index_tensor(sample.env[: len(features)])
            head = self.model.style_head
            self.style_loss = train_style_head(head, self.loader.to_float_tensor(features), env, self.recipe.seed)
            self.ranks.broadcast_tensors(*(parameter.data for parameter in head.parameters()))
            self.model.uses_network = False
        is_final = not self.recipe.steps
        result = self._fit_stage(is_final=is_final)
        if is_final:
            self.history.append({"step": 0, "style": self.style_loss, "alpha": self.alpha})
        self._save_stage(result, is_final=is_final)
        return result

    def _run_stage(self, stage_end: int) -> tuple[StageResult, bool]:
        """Train up to `stage_end` and fit the correction. The stage is final if it is the last, or stops early."""
        if isinstance(self.model, DefaultSCBD):
            self.model.uses_network = True
        if self.recipe.sampler == "pid" and self.fitted_step:
            if self.step == self.fitted_step:
                self.groups = self._match_groups()
            self.training_step.set_sampler_groups(self.groups)
        self._take_steps(stage_end)
        is_final = stage_end == self.recipe.steps
        result = self._fit_stage(is_final=is_final)
        self.model.uses_network = self.ranks.run_on_main_rank(lambda: self.model.uses_network)
        if self.recipe.early_stopping and not self.model.uses_network:
            if not result.is_complete:
                result = replace(self._fit_stage(is_final=True), network_gain=result.network_gain)
            is_final = True
        return result, is_final

    def _fit_stage(self, *, is_final: bool) -> StageResult:
        result = self.fitter.fit_stage(is_final=is_final)
        if result is None:
            raise self._make_divergence_error()
        return result

    def _match_groups(self) -> np.ndarray:
        rows = self.training_step.rows
        env = self.labels.env
        classes = self.fitter.split.classes
        shape = len(self.labels.env_names), len(classes.target)
        counts = build_contingency_table(env[rows], classes.index_by_cell[rows], shape)
        examples = self.fitter.sample.rows[:MAX_EXAMPLE_COUNT]
        model = self.model.eval()
        return assign_matched_groups(
            lambda crops: model.embed_style(crops)[0], self.loader, rows, examples, env[examples], counts
        )

    def _take_steps(self, stage_end: int) -> None:
        checkpoint_time = time.monotonic()
        with defer_stop_signals() as is_stop_requested:
            for terms in self.training_step.run_steps(range(self.step, stage_end), self.fitted.calibration, self.alpha):
                self.step += 1
                self.recent_terms.append(terms)
                if len(self.recent_terms) == _STEPS_PER_ROW or self.step == stage_end:
                    self._append_history_row()
                self.progress_bar.update()
                is_due = time.monotonic() - checkpoint_time > SECONDS_PER_CHECKPOINT
                must_stop, is_due = self.ranks.reduce_flags(is_stop_requested(), is_due)
                if must_stop or is_due or self.step == stage_end:
                    self._save_checkpoint()
                    checkpoint_time = time.monotonic()
                if must_stop:
                    log.warning(f"Stopped at step {self.step:,}. The same command continues from there.")
                    raise OpscorrectError(f"Training was stopped at step {self.step:,}.")

    def _average_recent_terms(self) -> list[float]:
        means = torch.stack(self.recent_terms).mean(0).tolist() if self.recent_terms else []
        if not np.isfinite(means).all():
            raise self._make_divergence_error()
        return means

    def _append_history_row(self) -> None:
        means = dict(zip(("loss", *self.model.terms), self._average_recent_terms(), strict=True))
        means["loss"] += self.style_loss
        self.history.append({"step": self.step, "alpha": self.alpha, "style": self.style_loss} | means)
        self.recent_terms.clear()

    def _make_divergence_error(self) -> OpscorrectError:
        if not self.step:
            return OpscorrectError("The features of some cells are not finite. Check the units of the input.")
        return OpscorrectError(
            f"The loss was not finite by step {self.step}, so training stopped. The last good state, from step "
            f"{self.fitted_step}, is kept as the run {self.directory}. "
            "Train again with a lower --learning-rate or --alpha."
        )

    def _save_stage(self, result: StageResult, *, is_final: bool) -> None:
        """Save a finished stage. After the final one the checkpoint is unchanged, so a resumed run only fits again."""
        if isinstance(self.model, FilterSCBD) and result.prototypes is not None:
            self.model.prototype_loss.start_stage(self.loader.to_float_tensor(result.prototypes))
        self.ranks.broadcast_tensors(*self.model.buffers())
        self.fitted = result.fitted
        self.fitted_step = self.step
        if self.history:
            self.history[-1] |= result.scores
            if result.network_gain is not None:
                self.history[-1]["network_gain"] = result.network_gain
        if self.ranks.is_main_rank:
            history = self._tabulate_history().astype({"step": int})
            empty_columns = [name for name in (*SCORE_NAMES, "network_gain") if history[name].isna().all()]
            history.drop(columns=empty_columns).to_csv(self.directory / HISTORY, index=False, float_format="%.7g")
            save_arrays(self.directory / WEIGHTS, self.fitted.export_arrays())
        if not is_final:
            self._save_checkpoint()

    def _tabulate_history(self) -> pd.DataFrame:
        return pd.DataFrame(self.history, columns=list(_COLUMNS), dtype=float)

    def _save_checkpoint(self) -> None:
        self._average_recent_terms()  # A diverged state must not replace a good one.
        if not self.ranks.is_main_rank:
            return
        progress: dict[str, Tensor | np.ndarray] = {
            "counts": np.array([self.step, self.fitted_step]),
            "style_loss": np.array([self.style_loss]),
            "history": self._tabulate_history().to_numpy(copy=True),
            "recent": torch.stack(self.recent_terms) if self.recent_terms else torch.empty(0),
            "groups": self.groups,
        }
        if isinstance(self.model, FilterSCBD):
            progress["prototypes"] = self.model.prototype_loss.prototypes
        state: ArrayGroups = {"optimizer": self.training_step.get_optimizer_state(), "progress": progress}
        save_arrays(self.directory / CHECKPOINT, {**self.fitted.export_arrays(), **state})

    def _restore_progress(self) -> None:
        path = self.directory / CHECKPOINT
        self.training_step.restore_optimizer_state(load_arrays(path, "optimizer"))
        progress = load_arrays(path, "progress")
        self.step, self.fitted_step = progress["counts"].tolist()
        self.style_loss = progress["style_loss"].item()
        self.history = [dict(zip(_COLUMNS, row, strict=True)) for row in progress["history"].tolist()]
        self.recent_terms = list(progress["recent"].to(self.loader.device))
        self.groups = progress["groups"].numpy()
        if isinstance(self.model, FilterSCBD):
            self.model.prototype_loss.prototypes = progress["prototypes"].to(self.loader.device)
        log.info(f"Continuing from step {self.step:,} of {self.recipe.steps:,}.")

    def _summarize_training(self, result: StageResult) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        if result.alpha_choice:
            summary["alpha"] = asdict(result.alpha_choice)
            log.info(f"Alpha is {result.alpha_choice.alpha:g}. {result.alpha_choice.reason}")
        if isinstance(self.model, DefaultSCBD):
            reason = _describe_network(self.model.uses_network, result.network_gain, self.step, self.recipe)
            summary["network"] = {
                "is_used": self.model.uses_network,
                "gain": result.network_gain,
                "steps": self.step,
                "reason": reason,
            }
            log.info(reason)
        return summary


def _describe_network(is_used: bool, gain: float | None, step_count: int, recipe: Recipe) -> str:
    planned_step_count = recipe.steps
    if not planned_step_count and recipe.early_stopping:
        return (
            f"With fewer than {MIN_FILTER_CELL_COUNT:,} cells, the labels are too weak to train a network, so zc uses "
            "the fixed features alone. To train one anyway, set --steps."
        )
    if not planned_step_count:
        return "No network was trained (--steps 0), so zc uses the fixed features alone."
    if gain is None:
        return "No held-out cell can show that the network adds signal, so zc uses the fixed features alone."
    if is_used:
        return f"The network raises the signal of held-out cells by {gain:.0%} over the fixed features alone."
    outcome = "zc uses the fixed features alone"
    if step_count < planned_step_count:
        outcome = f"training stopped early and {outcome}. To train for longer, set --steps"
    return (
        f"After {step_count:,} of {planned_step_count:,} steps, the network adds nothing significant to the signal of "
        f"held-out cells ({gain:+.1%}), so {outcome}."
    )
