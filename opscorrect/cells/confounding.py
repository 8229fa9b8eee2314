"""Check that the environment can be removed without removing the biology."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from opscorrect.cells.design import Design, combine_batch_columns, is_usable, merge_control_targets
from opscorrect.cells.environment_columns import find_unnamed_columns
from opscorrect.cells.roles import RESERVED, find_column
from opscorrect.errors import InputError, format_names
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.gene_lists import describe_dates
from opscorrect.io.tables import combine_categories
from opscorrect.stats.contingency import build_contingency_table, compute_theils_u, find_linked_groups

MAX_ENVIRONMENT_COUNT = 4096
MAX_PAIR_COUNT = 100_000_000  # Of an environment and a target: samplers keep a count for each.
_MIN_REPORTED_FRACTION = 0.05
_MAX_EXPLAINED_FRACTION = 0.9
_MIN_SHARED_CELL_COUNT = 10
_MAX_SUGGESTED_LEVEL_COUNT = 500


@dataclass(frozen=True)
class Confounding:
    """The result of checking a design.

    Attributes
    ----------
    target_by_env, env_by_target
        The fraction of the target's entropy that the environment explains, and the reverse.
    error
        Why the design is refused, with the options to change; None if it can be trained.
    """

    target_by_env: float = 0.0
    env_by_target: float = 0.0
    error: str | None = None

    def __str__(self) -> str:
        summary = (
            f"the environment determines {self.target_by_env:.0%} of the target, "
            f"and the target {self.env_by_target:.0%} of the environment"
        )
        if max(self.target_by_env, self.env_by_target) < _MIN_REPORTED_FRACTION or self.error:
            return summary
        return f"{summary}; environments are compared through the controls and targets that they share"


def check_design(cell_table: pd.DataFrame, aliases: Mapping[str, str], design: Design) -> Confounding:
    """Check that a screen can be trained on with this design.

    Parameters
    ----------
    cell_table
        Cells returned by `apply_design`.
    aliases
        The user's name for the column of each role.
    design
        The design that was applied.

    Returns
    -------
    The measured confounding. Its `error` is set if the environment is confounded with the target, if a column that
    may be biology varies only between environments, or if labels are dates or differ only in letter case.
    """
    cell_table = cell_table[is_usable(cell_table)]
    if error := describe_dates(cell_table["gene"].unique().astype(object), f"--target {design.target}"):
        return Confounding(error=error)
    confounding = _check_confounding(cell_table, design)
    if confounding.error:
        return confounding
    if columns := _find_erased_columns(cell_table, aliases, design):
        return replace(confounding, error=_describe_erased_columns(columns, design))
    return replace(confounding, error=_describe_spelling_variants(cell_table, design))


def check_new_environments(
    cell_table: pd.DataFrame, aliases: Mapping[str, str], design: Design, batch_columns: Sequence[str] = ()
) -> None:
    """Check that embedding these cells with a trained run removes no difference that may be biology.

    Parameters
    ----------
    cell_table
        Cells returned by `apply_design`.
    aliases
        The user's name for the column of each role.
    design
        The run's design.
    batch_columns
        The columns of embed's `--env`, which the user declares to be batch effects.

    Raises
    ------
    InputError
        If another column that is not plainly technical varies only between environments.
    """
    cell_table = cell_table[cell_table["qc_reason"] == ""]
    if columns := _find_erased_columns(cell_table, aliases, replace(design, env=(*design.env, *batch_columns))):
        raise InputError(
            f"{_describe_columns(columns)} To keep a biological difference, train with "
            f"{_format_options('--condition', list(columns)[:1])}. To remove a batch effect, embed with "
            f"{_format_options('--env', [*batch_columns, *columns])}."
        )


def _check_confounding(cell_table: pd.DataFrame, design: Design) -> Confounding:
    """Measure the confounding of the usable cells. An error names a column that would work as `--env`."""
    if cell_table.empty:
        return Confounding(error="Cannot train: every cell with a perturbation has a qc_reason. Try a smaller --crop.")
    target = merge_control_targets(cell_table)
    condition = cell_table["condition"].cat.codes if design.condition else pd.Series(0, index=cell_table.index)
    confounding = _measure_confounding(cell_table["env"], target, condition.to_numpy())
    if not confounding.error:
        return confounding
    options = f"{_format_options('--env', design.env)} --target {design.target}"
    action = _suggest_environment(cell_table, target, condition)
    return replace(confounding, error=f"Cannot train with {options}: {confounding.error}. {action}")


def _suggest_environment(cell_table: pd.DataFrame, target: pd.Series, condition: pd.Series) -> str:
    candidates = [
        name
        for name in cell_table
        if name not in RESERVED and 1 < cell_table[name].nunique() <= _MAX_SUGGESTED_LEVEL_COUNT
    ]
    for name in ("plate", "well", *candidates):
        env = combine_categories([combine_batch_columns(cell_table, [name]), condition])
        if env.notna().all() and not _measure_confounding(env, target, condition.to_numpy()).error:
            return f"Use {_format_options('--env', [name])}."
    return "No other column would work: training needs at least two environments that share controls or targets."


def _measure_confounding(env: pd.Series, target: pd.Series, condition: np.ndarray) -> Confounding:
    """Measure each condition separately, since correction never crosses one, and return the worst."""
    env_count = env.nunique()
    target_count = target.nunique()
    levels = np.unique(condition)
    if target_count < 2:
        return Confounding(
            error=f"there is only one target ({format_names(target.unique())}) among the cells that pass"
        )
    if env_count <= len(levels):
        return Confounding(error=f"there is only one environment ({format_names(env.unique(), 3)}) to compare")
    if env_count > MAX_ENVIRONMENT_COUNT or env_count * target_count > MAX_PAIR_COUNT:
        return Confounding(
            error=f"{env_count:,} environments with {target_count:,} targets are over the limit of "
            f"{MAX_ENVIRONMENT_COUNT:,} environments and {MAX_PAIR_COUNT:,} pairs"
        )
    results = [_measure_condition(env[condition == level], target[condition == level]) for level in levels]
    return max(results, key=lambda result: (bool(result.error), result.env_by_target))


def _measure_condition(env: pd.Series, target: pd.Series) -> Confounding:
    env_codes, env_names = pd.factorize(env, sort=True)
    target_codes = pd.factorize(target, sort=True)[0]
    confounding = Confounding(*compute_theils_u(env_codes, target_codes))
    if confounding.target_by_env > _MAX_EXPLAINED_FRACTION:
        error = "each environment holds one perturbation, so removing it would remove the biology"
        return replace(confounding, error=error)
    counts = build_contingency_table(env_codes, target_codes)
    groups = find_linked_groups(counts, _MIN_SHARED_CELL_COUNT)
    group_sizes = np.bincount(groups, counts.sum(1))
    # Unlinked environments are an error only beyond chance, and not when they hold only a few cells.
    is_unlinked = (groups != group_sizes.argmax()) & (group_sizes[groups] >= 2 * _MIN_SHARED_CELL_COUNT)
    if confounding.env_by_target > _MIN_REPORTED_FRACTION and is_unlinked.any():
        error = (
            f"{format_names(env_names[is_unlinked], 4)} share no controls or targets with the rest, "
            "so removing the environment would remove the biology"
        )
        return replace(confounding, error=error)
    return confounding


def _find_erased_columns(cell_table: pd.DataFrame, aliases: Mapping[str, str], design: Design) -> dict[str, list]:
    named_columns = [find_column(cell_table, name, aliases, "--env") for name in design.env]
    named_columns += [aliases.get(role, "") for role in ("well_row", "well_column")]
    return find_unnamed_columns(cell_table, named_columns, conditioned=bool(design.condition))


def _format_options(option: str, values: Sequence[str]) -> str:
    return " ".join(f"{option} {shlex.quote(value)}" for value in values)


def _describe_columns(columns: Mapping[str, list]) -> str:
    descriptions = (
        f"{name} ({format_names(('empty' if pd.isna(value) else value for value in values), 4)})"
        for name, values in columns.items()
    )
    return f"Correction would remove differences in {format_names(descriptions)}: these vary only between environments."


def _describe_erased_columns(columns: Mapping[str, list], design: Design) -> str:
    if design.condition:
        keep_action = f"combine it with {design.condition} in one column and name that with --condition"
    else:
        keep_action = "add " + " or ".join(_format_options("--condition", [name]) for name in list(columns)[:3])
    return (
        f"{_describe_columns(columns)} To keep a biological difference, {keep_action}. "
        f"To remove a batch effect, use {_format_options('--env', [*design.env, *columns])}."
    )


def _describe_spelling_variants(cell_table: pd.DataFrame, design: Design) -> str | None:
    """Refuse names such as TP53 and tp53. Targets with separate guides, such as Dl and dl of the fly, may differ so."""
    perturbed_cells = cell_table.loc[~cell_table["is_control"], ["gene", "guide"]].drop_duplicates()
    for variants in _group_variants(perturbed_cells["gene"]):
        guides = perturbed_cells["guide"][perturbed_cells["gene"].isin(variants)].dropna().astype(object)
        if guides.empty or guides.duplicated().any():
            return _format_variants(f"--target {design.target}", variants)
    pairs = cell_table[["gene", "guide"]].drop_duplicates()
    for variants in _group_variants(pairs["guide"]):
        if pairs["gene"][pairs["guide"].isin(variants)].duplicated().any():
            return _format_variants("The guide column", variants)
    for variants in _group_variants(cell_table["condition"]) if design.condition else ():
        return _format_variants(f"--condition {design.condition}", variants)
    return None


def _group_variants(column: pd.Series) -> list[list[str]]:
    groups = defaultdict(list)
    for name in column.dropna().unique():
        groups[normalize_column_name(name).rstrip(".")].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _format_variants(subject: str, variants: list[str]) -> str:
    return (
        f"{subject} has the values {format_names(map(repr, variants))}, which differ only in letter case or "
        "punctuation. Spell them alike if they are the same, or rename one."
    )
