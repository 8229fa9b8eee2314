"""The command-line options and the outputs that all data sets share."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import pandas as pd
from dask.system import CPU_COUNT
from figures import decode_swaps, draw_curves, draw_swaps
from filelock import FileLock, Timeout
from fitting import BALANCED_SUFFIX, Budget, Fit
from intervals import summarize_results
from methods import ENCODERS
from sweep import ALPHAS, RULES, FitCache, Plan, run_selected_fits, run_trials, write_atomically
from tasks import TaskSource

from opscorrect.devices import choose_device
from opscorrect.errors import OpscorrectError

EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_DEFAULT_METHODS = ("scbd", "erm", "coral", "dann", "irm")
_OTHER_METHODS = (f"scbd{BALANCED_SUFFIX}", "simclr", f"simclr{BALANCED_SUFFIX}")
_DEFAULT_SEEDS = tuple(range(10))
_DEFAULT_TUNING_SEEDS = (100, 101, 102)
_MAX_ALPHA = 1e9


def _parse_alpha(text: str) -> float | str:
    if text == "auto":
        return text
    if not 0 <= float(text) < _MAX_ALPHA:
        raise ValueError(f"{text} is neither auto nor a number of 0 or more.")
    return float(text)


def add_options(command: Callable[..., None]) -> Callable[..., None]:
    seed_type = click.IntRange(0, 2**32)
    count_type = click.IntRange(1)
    repeatable_option = partial(click.option, multiple=True)
    options = [
        click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True),
        repeatable_option(
            "--method",
            type=click.Choice([*_DEFAULT_METHODS, *_OTHER_METHODS], case_sensitive=False),
            help=f"{BALANCED_SUFFIX} adds the balancing sampler.  [default: {', '.join(_DEFAULT_METHODS)}]",
        ),
        repeatable_option(
            "--alpha",
            type=_parse_alpha,
            help=f"A number, or auto, which tries {', '.join(map('{:g}'.format, ALPHAS))}.  [default: auto]",
        ),
        repeatable_option("--seed", type=seed_type, help="Seeds to report.  [default: 0 to 9]"),
        repeatable_option(
            "--tune-seed",
            type=seed_type,
            help="Seeds that select alpha.  [default: each reported seed; with no --seed or --alpha, 100 to 102]",
        ),
        click.option("--encoder", type=click.Choice(list(ENCODERS))),
        click.option("--steps", type=count_type),
        click.option("--batch-size", type=count_type),
        click.option("--learning-rate", type=float),
        click.option("--device", help="[default: a GPU if there is one]"),
        click.option("--jobs", type=count_type, help="Concurrent fits.  [default: one for each core, or one on a GPU]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _create_plan(options: Mapping[str, Any], env_count: int) -> Plan:
    methods, alphas, seeds, tuning_seeds = (
        tuple(dict.fromkeys(options[name])) for name in ("method", "alpha", "seed", "tune_seed")
    )
    if not (tuning_seeds or seeds or alphas):
        tuning_seeds = _DEFAULT_TUNING_SEEDS
    seeds = seeds or _DEFAULT_SEEDS
    if set(tuning_seeds) & set(seeds):
        raise click.UsageError("--tune-seed and --seed must not share a seed.")
    explicit_alphas = sorted(set(alphas) - {"auto"})
    has_auto = "auto" in alphas or not alphas
    trial_alphas = sorted({*explicit_alphas, *(ALPHAS if has_auto else ())})
    is_applicable = {"auto": has_auto, "leave_one_out": env_count > 2}
    rules = [rule for rule in RULES if len(trial_alphas) > 1 and is_applicable.get(rule, True)]
    fixed_alphas = explicit_alphas if tuning_seeds else trial_alphas
    return Plan(methods or _DEFAULT_METHODS, fixed_alphas, trial_alphas, rules, seeds, tuning_seeds)


def _get_swap_figure(cache: FitCache, results: pd.DataFrame) -> Path:
    """Draw the first seed, at the alpha that `auto` selected or else at the largest, unless it is stored."""
    seed = int(results["seed"].iloc[0])
    rows = results[(results["method"] == "scbd") & (results["seed"] == seed)]
    if (rows["selection"] == "auto").any():
        rows = rows[rows["selection"] == "auto"]
    fit = Fit("scbd", float(rows["alpha"].max()), seed)
    path = cache.get_path(fit, ".png")
    if not path.exists():
        images = decode_swaps(cache.source.create_task(seed), fit, cache.budget, cache.device)
        write_atomically(path, partial(draw_swaps, *images))
    return path


def _write_outputs(cache: FitCache, plan: Plan, out: Path) -> None:
    trials = run_trials(cache, plan)
    results = run_selected_fits(cache, plan, trials)
    summary = summarize_results(results)
    for name, table in {"results": results, "sweep": trials, "summary": summary}.items():
        write_atomically(out / f"{name}.csv", partial(table.to_csv, index=False))
    click.echo(summary.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    write_atomically(out / "curve.png", partial(draw_curves, trials))
    (out / "swap.png").unlink(missing_ok=True)
    if "scbd" in plan.methods:
        write_atomically(out / "swap.png", partial(shutil.copyfile, _get_swap_figure(cache, results)))


def run_experiment(open_source: Callable[[Path], TaskSource], budget: Budget, options: Mapping[str, Any]) -> None:
    """Run the command. `open_source` takes a directory in which it may store decoded images."""
    budget = replace(budget, **{name: options[name] for name in asdict(budget) if options[name] is not None})
    out = options["out"]
    cache_directory = out / "fits"
    try:
        device = choose_device(options["device"])
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / "lock", timeout=0):
            source = open_source(cache_directory)
            job_count = options["jobs"] or (CPU_COUNT if device.type == "cpu" else 1)
            plan = _create_plan(options, len(source.create_task(0).training_envs))
            _write_outputs(FitCache(source, budget, device, cache_directory, job_count), plan, out)
    except Timeout:
        raise click.ClickException(f"Another command is writing {out}. Wait for it, or set another --out.") from None
    except (OpscorrectError, OSError) as error:
        raise click.ClickException(str(error)) from None
