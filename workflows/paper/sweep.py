"""Runs fits, stores the scores of each, and selects alpha by each rule."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch
from fitting import Budget, Fit, run_fit
from tasks import TaskSource

from opscorrect import __version__
from opscorrect.correction.alpha import AlphaTrial, choose_alpha
from opscorrect.outputs import compute_file_digest, compute_fingerprint, write_json
from opscorrect.progress import create_progress_bar

ALPHAS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 192.0)
_KEY_COLUMNS = ["method", "alpha", "selection", "seed"]
_CODE_DIGESTS = [
    compute_file_digest(Path(__file__).with_name(f"{name}.py")) for name in ("tasks", "methods", "fitting")
]


def _select_by_product_rule(trials: pd.DataFrame) -> float:
    return choose_alpha([AlphaTrial(*row) for row in trials[["val_accuracy", "mixing"]].itertuples()]).alpha


RULES: dict[str, Callable[[pd.DataFrame], float]] = {
    "validation": lambda trials: trials["val_accuracy"].idxmax(),
    "auto": _select_by_product_rule,
    "leave_one_out": lambda trials: trials["left_out_accuracy"].idxmax(),
    "oracle": lambda trials: trials["test_accuracy"].idxmax(),
}
"""Each takes mean scores indexed by increasing alpha. Only the oracle receives `test_accuracy`."""


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    temporary_path = path.with_suffix(".writing")
    write(temporary_path)
    temporary_path.replace(path)


@dataclass(frozen=True)
class FitCache:
    """Stores the scores of each finished fit in `directory`, keyed by its data, settings and code."""

    source: TaskSource
    budget: Budget
    device: torch.device
    directory: Path
    job_count: int

    def get_path(self, fit: Fit, suffix: str = ".json") -> Path:
        fit = fit.to_canonical()
        key = compute_fingerprint(__version__, _CODE_DIGESTS, self.source.key, asdict(self.budget), asdict(fit))
        return self.directory / f"{fit.method}-{fit.seed}-{key}{suffix}"

    def _store_fit(self, fit: Fit) -> None:
        scores = run_fit(self.source.create_task(fit.seed), fit, self.budget, self.device)
        write_atomically(self.get_path(fit), lambda path: write_json(path, scores))

    def compute_scores(self, fits: Iterable[Fit]) -> pd.DataFrame:
        """Run the fits that are not stored. Each has one thread, so its scores do not depend on `job_count`."""
        fits = list(dict.fromkeys(fits))
        pending = [fit for fit in dict.fromkeys(map(Fit.to_canonical, fits)) if not self.get_path(fit).exists()]
        pool = ProcessPoolExecutor(self.job_count, get_context("spawn"), torch.set_num_threads, (1,))
        try:
            with create_progress_bar("Fitting", len(pending), "fits") as progress_bar:
                for future in as_completed([pool.submit(self._store_fit, fit) for fit in pending]):
                    future.result()
                    progress_bar.update()
        finally:
            pool.shutdown(cancel_futures=True)
        return pd.DataFrame([asdict(fit) | json.loads(self.get_path(fit).read_text("utf-8")) for fit in fits])


@dataclass(frozen=True)
class Plan:
    """`fixed_alphas` are reported for every seed. Without `tuning_seeds`, each seed selects from its own trials."""

    methods: Sequence[str]
    fixed_alphas: Sequence[float]
    trial_alphas: Sequence[float]
    rules: Sequence[str]
    seeds: Sequence[int]
    tuning_seeds: Sequence[int]


def run_trials(cache: FitCache, plan: Plan) -> pd.DataFrame:
    """Score every trial on the seeds that select alpha."""
    seeds = plan.tuning_seeds or plan.seeds
    fits = [Fit(method, alpha, seed) for seed, method, alpha in product(seeds, plan.methods, plan.trial_alphas)]
    trials = cache.compute_scores(fits).drop(columns="held_out_env")
    if "leave_one_out" in plan.rules:
        envs = cache.source.create_task(seeds[0]).training_envs
        held_out = cache.compute_scores(replace(fit, held_out_env=env) for fit in fits for env in envs)
        keys = ["method", "alpha", "seed"]
        trials = trials.join(held_out.groupby(keys)["test_accuracy"].mean().rename("left_out_accuracy"), keys)
    return trials


def run_selected_fits(cache: FitCache, plan: Plan, trials: pd.DataFrame) -> pd.DataFrame:
    """Score each method and seed at the fixed alphas, and at the alpha that each rule selects."""
    selections = []
    for method, seed in product(plan.methods, plan.seeds):
        is_relevant = (trials["method"] == method) & trials["seed"].isin(plan.tuning_seeds or [seed])
        means = trials[is_relevant].groupby("alpha").mean(numeric_only=True)
        selections += [(method, alpha, "fixed", seed) for alpha in plan.fixed_alphas]
        for rule in plan.rules:
            visible_means = means if rule == "oracle" else means.drop(columns="test_accuracy")
            selections.append((method, float(RULES[rule](visible_means)), rule, seed))
    scores = cache.compute_scores(Fit(method, alpha, seed) for method, alpha, _, seed in selections)
    results = pd.DataFrame(selections, columns=_KEY_COLUMNS).merge(scores, how="left")
    return results[[*_KEY_COLUMNS, "val_accuracy", "test_accuracy"]]
