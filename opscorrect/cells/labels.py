"""Integer labels of the cells, the classes that training contrasts, and the held-out split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from opscorrect.cells.confounding import MAX_PAIR_COUNT
from opscorrect.cells.design import merge_control_targets
from opscorrect.cells.identity import LOCATION_KEYS, combine_hashes, hash_cell_ids, hash_names
from opscorrect.io.tables import rename_categories
from opscorrect.stats.grouped import rank_within_groups

HELD_OUT_FRACTION = 0.2
HASH_RANGE = 2.0**64
_MIN_GUIDE_CELL_COUNT = 8
_MIN_GUIDED_FRACTION = 0.5
_MIN_ARRAYED_FRACTION = 0.9  # Of the cells whose well has a single target.
_MIN_NESTED_FRACTION = 0.9  # Of the cells whose guide belongs to their target alone.


@dataclass(frozen=True)
class Labels:
    """Integer codes for each cell of a screen; -1 is a missing label.

    All controls are one target, and a target under two conditions is two targets.
    """

    cell_hash: np.ndarray
    """A hash of the cell id, which orders cells pseudo-randomly and independently of the row order."""
    env: np.ndarray
    target: np.ndarray
    guide: np.ndarray
    guide_hash: np.ndarray
    """A hash of each guide's name."""
    tile: np.ndarray
    """Equal for the cells of one environment that are in one image."""
    tile_well: np.ndarray
    """For each tile, a code of its plate, well and environment."""
    is_control: np.ndarray
    passes_qc: np.ndarray
    """Whether the cell has no `qc_reason`."""
    env_names: list[str]
    target_names: list[str]
    condition_names: list[str]
    condition: np.ndarray
    """The condition of each environment."""

    @classmethod
    def from_cells(cls, cell_table: pd.DataFrame, conditioned: bool) -> "Labels":
        """Encode a table returned by `apply_design`. `conditioned` says whether its `condition` column is used."""
        env = rename_categories(cell_table["env"], str)
        gene = rename_categories(merge_control_targets(cell_table), str)
        guide = rename_categories(cell_table["guide"], str)
        condition = cell_table["condition"] if conditioned else pd.Series("", index=cell_table.index)
        condition = rename_categories(condition, str)
        condition_names = condition.cat.categories.tolist()
        env_codes, gene_codes, guide_codes, condition_codes = (
            column.cat.codes.to_numpy(np.int32) for column in (env, gene, guide, condition)
        )
        env_condition = np.zeros(len(env.cat.categories), np.int64)
        env_condition[env_codes] = condition_codes
        tile = cell_table.groupby([env, *LOCATION_KEYS], observed=True, dropna=False).ngroup().to_numpy(np.int32)
        tile_rows = np.empty(tile.max() + 1, np.int64)
        tile_rows[tile] = np.arange(len(tile))
        wells = cell_table.iloc[tile_rows].groupby(["env", "plate", "well"], observed=True, dropna=False)
        return cls(
            cell_hash=hash_cell_ids(cell_table),
            env=env_codes,
            target=np.where(gene_codes >= 0, gene_codes * len(condition_names) + condition_codes, -1),
            guide=guide_codes,
            guide_hash=hash_names(guide.cat.categories),
            tile=tile,
            tile_well=wells.ngroup().to_numpy(np.int32),
            is_control=cell_table["is_control"].to_numpy(bool),
            passes_qc=(cell_table["qc_reason"] == "").to_numpy(),
            env_names=env.cat.categories.tolist(),
            target_names=[
                f"{name} | {level}" if level else name for name in gene.cat.categories for level in condition_names
            ],
            condition_names=condition_names,
            condition=env_condition,
        )

    @property
    def is_usable(self) -> np.ndarray:
        """Whether the cell passes quality control and has a target."""
        return self.passes_qc & (self.target >= 0)


@dataclass(frozen=True)
class TrainingClasses:
    """The classes that training contrasts: the guides or, where those are unsuitable, the targets."""

    index_by_cell: np.ndarray
    """The class of each cell; -1 for a cell that is not trained on."""
    target: np.ndarray
    """The target of each class."""
    are_guides: bool

    @classmethod
    def from_labels(cls, labels: Labels, held_out: np.ndarray, by_guide: bool) -> "TrainingClasses":
        """Use the guides if `by_guide`, most cells have one, they are nested in the targets and have enough cells."""
        rows = np.flatnonzero(labels.is_usable & ~held_out)
        target = labels.target[rows].astype(np.int64)
        guide = labels.guide[rows]
        guide_count = len(labels.guide_hash)
        cell_class = np.full(len(held_out), -1, np.int32)
        if by_guide and np.mean(guide >= 0) > _MIN_GUIDED_FRACTION:
            codes, pairs = pd.factorize(target * (guide_count + 1) + guide + 1, sort=True)
            is_nested = len(pairs) < 2 * len(labels.condition_names) * guide_count + len(labels.target_names)
            has_enough_cells = np.median(np.bincount(codes)[codes]) >= _MIN_GUIDE_CELL_COUNT
            if is_nested and has_enough_cells and len(pairs) * len(labels.env_names) <= MAX_PAIR_COUNT:
                cell_class[rows] = codes
                return cls(cell_class, pairs // (guide_count + 1), are_guides=True)
        cell_class[rows] = target
        return cls(cell_class, np.arange(len(labels.target_names)), are_guides=False)


@dataclass(frozen=True)
class TrainingSplit:
    """Which cells are trained on, which are held out, and which select the settings of the read-out.

    The held-out cells select the settings, unless they share their wells with the training cells of their target, as in
    an arrayed screen without guides. They would then reward fitting a well's noise, so some whole wells select the
    settings instead. Those wells are left out of gradient descent, but are part of the final read-out.
    """

    held_out: np.ndarray
    classes: TrainingClasses
    is_validation: np.ndarray
    validates_on_wells: bool

    @classmethod
    def from_labels(cls, labels: Labels, seed: int, has_readout: bool) -> "TrainingSplit":
        """Split a screen. Without `has_readout`, the classes are the targets and there are no settings to select."""
        held_out = select_held_out_cells(labels, seed)
        classes = TrainingClasses.from_labels(labels, held_out, by_guide=has_readout)
        if has_readout and not classes.are_guides:
            in_validation_well = _select_validation_wells(labels, seed)
            if in_validation_well.any() and np.any((classes.index_by_cell >= 0) & ~in_validation_well):
                return cls(held_out, classes, in_validation_well, validates_on_wells=True)
        return cls(held_out, classes, held_out & labels.is_usable, validates_on_wells=False)

    @property
    def gradient_classes(self) -> np.ndarray:
        """The class of each cell that gradient descent sees, and -1 for the others."""
        return np.where(self.is_validation, -1, self.classes.index_by_cell)


def _select_replicates(target: np.ndarray, random_key: np.ndarray) -> np.ndarray:
    """Mark a fifth of the replicates of each target, and at least one of three or more.

    One of two is marked with probability 0.4, so most such targets keep both for training.
    """
    replicate_count = np.bincount(target)[target]
    splits_pair = (replicate_count == 2) & (combine_hashes(random_key, 1) / HASH_RANGE < 2 * HELD_OUT_FRACTION)
    marked_count = np.where(
        replicate_count > 2, np.maximum(1, np.round(HELD_OUT_FRACTION * replicate_count)), splits_pair
    )
    return rank_within_groups(target, random_key) < marked_count


def _select_validation_wells(labels: Labels, seed: int) -> np.ndarray:
    """Mark the usable cells of a fifth of each target's wells if the screen is arrayed, and otherwise no cell."""
    rows = np.flatnonzero(labels.is_usable)
    well = pd.factorize(labels.tile_well[labels.tile[rows]], sort=True)[0]
    cells = pd.DataFrame({"target": labels.target[rows], "key": labels.cell_hash[rows]}).groupby(well)
    first = cells.min()
    has_single_target = (first["target"] == cells["target"].max()).to_numpy()
    is_marked = np.zeros(len(labels.cell_hash), bool)
    if has_single_target[well].mean() > _MIN_ARRAYED_FRACTION:
        random_key = combine_hashes(first["key"].to_numpy(), seed)
        is_marked[rows] = _select_replicates(first["target"].to_numpy(), random_key)[well]
    return is_marked


def select_held_out_cells(labels: Labels, seed: int) -> np.ndarray:
    """Mark the cells not to train on: a fifth of each target's guides, or of its cells where there are no guides.

    Cells without a target are also held out.
    """
    guided_rows = np.flatnonzero(labels.is_usable & (labels.guide >= 0))
    cell_gene = labels.target[guided_rows] // len(labels.condition_names)
    guide_gene = np.full(len(labels.guide_hash), len(labels.target_names))
    np.minimum.at(guide_gene, labels.guide[guided_rows], cell_gene)
    guides = np.flatnonzero(guide_gene < len(labels.target_names))
    held_out_guides = guides[_select_replicates(guide_gene[guides], combine_hashes(labels.guide_hash[guides], seed))]
    has_no_target = labels.target < 0
    # Guides that many targets share are not their replicates: the target is another column, such as a treatment.
    if len(held_out_guides) and np.mean(cell_gene == guide_gene[labels.guide[guided_rows]]) > _MIN_NESTED_FRACTION:
        return np.isin(labels.guide, held_out_guides) | has_no_target
    held_out = (combine_hashes(labels.cell_hash, seed) / HASH_RANGE < HELD_OUT_FRACTION) | has_no_target
    return held_out if np.any(labels.is_usable & ~held_out) else has_no_target
