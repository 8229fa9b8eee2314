"""The labels that scores and hit calling need, read from `obs`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
import pandas as pd

from opscorrect.cells.controls import find_controls
from opscorrect.cells.design import combine_batch_columns
from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.roles import Roles, find_column
from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.io.tables import rename_categories, to_categorical
from opscorrect.outputs import Manifest
from opscorrect.paths import to_strings

_SPLITS = ("train", "held_out", "new")
_DEFAULT_ENV_COLUMNS = ("env", "well", "plate")
_MAX_LISTED_COLUMN_COUNT = 30
_STANDARD_TERMS = (
    "gene",
    "compound",
    "drug",
    "perturbation",
    "guide",
    "barcode",
    "well",
    "plate",
    "batch",
    "replicate",
)
_REAGENT_TERMS = ("sirna", "shrna", "orf", "construct")
"""Names of the guide column that denote another kind of reagent."""


class LabelOptions(TypedDict, total=False):
    """`env` and `target` name columns of `obs`; `control` gives names or globs. The defaults are those of `train`."""

    env: str | Iterable[str] | None
    target: str | None
    control: str | Iterable[str] | None


@dataclass(frozen=True)
class Units:
    """The groups into which cells are first averaged: the guides of a gene, or the gene itself if it has none.

    Attributes
    ----------
    index_by_cell
        Each cell's row in `table`; -1 for a cell that is unassigned or has a `qc_reason`.
    table
        The columns `gene`, `guide` and `is_control`.
    """

    index_by_cell: np.ndarray
    table: pd.DataFrame


@dataclass(frozen=True)
class Terms:
    """The user's words for messages, in the singular and the plural: for example "compound" and "plates"."""

    target: str
    targets: str
    guide: str
    guides: str
    environment: str
    environments: str


def _inflect_column_name(column: str) -> tuple[str, str]:
    """Return a singular and a plural: one of `_STANDARD_TERMS` if `column` contains it as a word, else its name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)
    term = next((word.lower() for word in words if word.lower() in _STANDARD_TERMS), column)
    if not re.fullmatch(r"[A-Za-z]{3,}", term) or term.endswith(("s", "ed")):
        return f"{term} value", f"{term} values"
    if re.search(r"[^aeiou]y$", term):
        return term, f"{term[:-1]}ies"
    return term, f"{term}es" if term.endswith(("ch", "sh", "x")) else f"{term}s"


class Annotation:
    """The environments, conditions and perturbations of the cells in `obs`, as `options` and `manifest` define them."""

    def __init__(self, obs: pd.DataFrame, manifest: Manifest, options: LabelOptions) -> None:
        unknown_names = options.keys() - LabelOptions.__annotations__.keys()
        if unknown_names:
            raise TypeError(f"Unexpected keyword arguments: {format_names(unknown_names)}")
        self.obs = obs.reset_index(drop=obs.index.name is None or obs.index.name in obs)
        self.options = options
        self.design = manifest.get("design", {})
        self.aliases = dict(manifest.get("aliases", {}))
        if self.design:
            self.aliases["gene"] = self.design["target"]
        for role, name in Roles.from_columns(list(map(str, self.obs)), {}).columns.items():
            if role in (*LOCATION_KEYS, "gene", "guide") and role not in self.obs:
                self.obs[role] = self.obs[name]

    @cached_property
    def terms(self) -> Terms:
        """The user's words for the target, the guide and the environment."""
        target = self.options.get("target") or self.design.get("target") or "gene"
        env_columns = (
            to_strings(self.options.get("env"))
            or self.design.get("env")
            or [name for name in ("well", "plate") if name in self.obs and "env" not in self.obs][:1]
        )
        if "well" in env_columns:
            env_columns = [name for name in env_columns if name != "plate"]
        environment = env_columns[0] if len(env_columns) == 1 else "batch"
        guide = self.aliases.get("guide", "")
        if guide.lower() not in _REAGENT_TERMS:
            guide = "guide"
        return Terms(*_inflect_column_name(target), *_inflect_column_name(guide), *_inflect_column_name(environment))

    @cached_property
    def is_untrained(self) -> np.ndarray | None:
        """A mask of the cells that were not trained on; None if `obs` has no `split` written by `embed`."""
        split = self.obs.get("split")
        if split is None or not split.isin(_SPLITS).all():
            return None
        return (split != "train").to_numpy()

    @cached_property
    def env(self) -> np.ndarray:
        """Each cell's index in the categories of `env_names`, or -1."""
        return self.env_names.cat.codes.to_numpy(np.int32)

    @cached_property
    def env_names(self) -> pd.Series:
        """Each cell's environment."""
        names = to_strings(self.options.get("env")) or [name for name in _DEFAULT_ENV_COLUMNS if name in self.obs][:1]
        if not names:
            raise UndefinedScore("The cells have no well or plate column. Name the batch column with --env.")
        columns = [find_column(self.obs, name, self.aliases, "--env") for name in names]
        normalized_columns = {
            role: rename_categories(to_categorical(self.obs[role]), normalize_name)
            for role, normalize_name in LOCATION_KEYS.items()
            if role in self.obs
        }
        return combine_batch_columns(self.obs.assign(**normalized_columns), columns)

    @cached_property
    def design_condition(self) -> np.ndarray:
        """Each cell's code in the run's `--condition` column; all zeros if the run had none."""
        if self.design.get("condition") and "condition" in self.obs:
            return to_categorical(self.obs["condition"]).cat.codes.to_numpy()
        return np.zeros(len(self.obs), np.int8)

    @cached_property
    def condition(self) -> np.ndarray:
        """The codes within which environments are compared: `design_condition`, unless `env` is overridden."""
        return np.zeros(len(self.obs), np.int8) if self.options.get("env") else self.design_condition

    @cached_property
    def units(self) -> Units:
        """The guides, and each cell's guide."""
        target_column = self._find_target_column()
        gene = to_categorical(self.obs[target_column])
        guide = to_categorical(self.obs["guide"] if "guide" in self.obs else pd.Series(np.nan, index=self.obs.index))
        is_usable = gene.notna().to_numpy()
        if "qc_reason" in self.obs:
            is_usable = is_usable & to_categorical(self.obs["qc_reason"]).isna().to_numpy()
        pairs = gene.cat.codes.to_numpy(np.int64) * (len(guide.cat.categories) + 1) + guide.cat.codes.to_numpy() + 1
        unit_indices = np.full(len(self.obs), -1, np.int32)
        unit_indices[is_usable], distinct_pairs = pd.factorize(pairs[is_usable], sort=True)
        example_rows = np.zeros(len(distinct_pairs), int)
        example_rows[unit_indices[is_usable]] = np.flatnonzero(is_usable)
        table = pd.DataFrame({"gene": gene, "guide": guide, "is_control": self._find_controls(target_column, gene)})
        return Units(unit_indices, table.iloc[example_rows].reset_index(drop=True))

    def _find_target_column(self) -> str:
        name = self.options.get("target")
        if not name and "gene" not in self.obs:
            columns = format_names(self.obs, _MAX_LISTED_COLUMN_COUNT)
            raise InputError(f"Name the perturbation's column with --target. The cells have {columns}.")
        return find_column(self.obs, name or "gene", self.aliases, "--target")

    def _find_controls(self, target_column: str, target: pd.Series) -> np.ndarray:
        patterns = to_strings(self.options.get("control"))
        if "is_control" in self.obs and target_column == "gene" and not patterns:
            return self.obs["is_control"].astype("boolean").fillna(False).to_numpy(bool)
        gene_column = "table_gene" if "table_gene" in self.obs else "gene"
        has_genes = gene_column in self.obs and gene_column != target_column
        return find_controls(target, patterns, genes=to_categorical(self.obs[gene_column]) if has_genes else None)
