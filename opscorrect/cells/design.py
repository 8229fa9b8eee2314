"""The experimental design: which columns are the batch, the perturbation and the condition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from opscorrect.cells.controls import find_controls
from opscorrect.cells.exclusions import QC, ExclusionReasons
from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.library import LIBRARY_CONTROL
from opscorrect.cells.roles import find_column, match_column
from opscorrect.cells.side_tables import join_annotations, join_plate_map, mark_listed_cells
from opscorrect.errors import InputError, format_names
from opscorrect.io.tables import combine_categories, make_constant_column, rename_categories, to_categorical


@dataclass(frozen=True)
class Design:
    """An experimental design. The attributes are the command-line options of the same names."""

    env: tuple[str, ...] = ("well",)
    target: str = "gene"
    control: tuple[str, ...] = ()
    condition: str | None = None
    plate_map: str | None = None
    annotations: tuple[str, ...] = ()
    keep: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.env, self.target, *([self.condition] if self.condition else []))


def combine_batch_columns(cell_table: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Combine `columns` into one categorical. A well is qualified by its plate, and a tile by its well."""
    hierarchy = list(LOCATION_KEYS)
    names = []
    for name in columns:
        names += hierarchy[: hierarchy.index(name) + 1] if name in hierarchy else [name]
    return combine_categories(to_categorical(cell_table[name]) for name in dict.fromkeys(names) if name in cell_table)


def apply_design(
    cell_table: pd.DataFrame, aliases: Mapping[str, str], design: Design, *, training: bool
) -> pd.DataFrame:
    """Join the design's tables to the cells, and label each cell.

    Parameters
    ----------
    cell_table
        The cells, with roles as columns.
    aliases
        The user's name for the column of each role.
    design
        The design.
    training
        Whether targets and controls are required. New plates need neither.

    Returns
    -------
    A copy of the table with `env`, `gene`, `is_control`, `qc_reason` and, if one is named, `condition` filled in.

    Raises
    ------
    InputError
        If a named column is absent, a table cannot be joined, or a cell has no condition.
    """
    cell_table = cell_table.copy(deep=False)
    qc = ExclusionReasons(QC, cell_table["qc_reason"])
    if design.plate_map:
        cell_table = join_plate_map(cell_table, Path(design.plate_map), aliases, design.columns)
    for path in design.annotations:
        cell_table = join_annotations(cell_table, Path(path), aliases)
    if design.keep:
        qc.mark_rows("not_in_keep_list", ~mark_listed_cells(cell_table, Path(design.keep), aliases))
    env_columns = [find_column(cell_table, name, aliases, "--env") for name in design.env]
    env = _combine_env_columns(cell_table, env_columns)
    unknown_env = make_constant_column("unknown", cell_table)
    if design.condition:
        _assign_condition(cell_table, find_column(cell_table, design.condition, aliases, "--condition"), env)
        unknown_env = combine_categories([unknown_env, cell_table["condition"]])
        split_env = combine_categories([env, cell_table["condition"]])
        if len(split_env.cat.categories) > len(env.cat.categories):
            env = split_env
    _assign_targets(cell_table, aliases, design, training)
    if env.isna().any():
        qc.mark_rows("no_environment", env.isna().to_numpy())
        env = to_categorical(env.astype(object).where(env.notna(), unknown_env.astype(object)))
    return cell_table.assign(env=env, qc_reason=qc.to_categorical())


def _combine_env_columns(cell_table: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Combine the columns of `--env`. A later column may be empty throughout a batch, as in an untreated well."""
    filled_table = cell_table.copy(deep=False)
    for index, name in enumerate(columns[1:], start=1):
        if name not in LOCATION_KEYS and cell_table[name].isna().any():
            batches = combine_batch_columns(filled_table, columns[:index]).cat.codes
            is_empty = cell_table[name].isna().groupby(batches).transform("all")
            filled_table[name] = to_categorical(cell_table[name]).astype(object).mask(is_empty, "empty")
    return combine_batch_columns(filled_table, columns)


def _assign_targets(cell_table: pd.DataFrame, aliases: Mapping[str, str], design: Design, training: bool) -> None:
    """Set `gene` to the target, and `is_control`. Genes that are not the target move to `table_gene`."""
    if training:
        find_column(cell_table, design.target, aliases, "--target")
    target_column = match_column(cell_table, design.target, aliases)
    target = to_categorical(cell_table[target_column]) if target_column else make_constant_column(None, cell_table)
    if training and target.isna().all():
        filled_columns = (name for name in cell_table if cell_table[name].notna().any())
        raise InputError(
            "No cell has a perturbation. Name its column with --target or --column gene=NAME, or join a "
            f"--library. The columns are {format_names(filled_columns, 30)}."
        )
    genes = None
    if target_column != "gene" and cell_table["gene"].notna().any():
        genes = to_categorical(cell_table["gene"])
        cell_table["table_gene"] = genes
    cell_table["gene"] = target
    is_control = find_controls(target, design.control, required=training, genes=genes)
    if LIBRARY_CONTROL in cell_table and not design.control:
        library_genes = rename_categories(cell_table[LIBRARY_CONTROL], lambda flag: "control" if flag else "other")
        is_control = is_control | find_controls(target, ["control"], required=False, genes=library_genes)
    cell_table["is_control"] = is_control


def _assign_condition(cell_table: pd.DataFrame, column: str, env: pd.Series) -> None:
    condition = to_categorical(cell_table[column])
    if condition.isna().any():
        raise InputError(
            f"--condition {column} has no value in {format_names(env[condition.isna()].unique())}. "
            "Write it in every row, also where a spreadsheet had merged cells."
        )
    if "condition" in cell_table and not to_categorical(cell_table["condition"]).equals(condition):
        cell_table["table_condition"] = cell_table["condition"]
    cell_table["condition"] = condition


def is_usable(cell_table: pd.DataFrame) -> pd.Series:
    """Mark the cells that can be trained on or held out."""
    return cell_table["gene"].notna() & (cell_table["qc_reason"] == "")


def merge_control_targets(cell_table: pd.DataFrame) -> pd.Series:
    """Return the target with all controls as one category, however many names they have."""
    controls = set(cell_table.loc[cell_table["is_control"], "gene"].unique())
    return rename_categories(cell_table["gene"], lambda name: "(controls)" if name in controls else name)
