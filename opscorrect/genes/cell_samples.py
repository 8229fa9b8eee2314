"""Draws cells of genes, with control cells of the same wells, and finds their crops."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.datasets.images import PIXELS
from opscorrect.errors import UndefinedScore, wrap_read_errors
from opscorrect.io.h5ad_reader import Embeddings
from opscorrect.outputs import Manifest, find_manifest
from opscorrect.paths import PathInput
from opscorrect.stats.grouped import rank_within_groups

MIN_RESPONDER_PROBABILITY = 0.5


@dataclass(frozen=True)
class CropStore:
    """The memory-mapped (slot, channel, y, x) pixels of a crop cache, and its manifest."""

    pixels: np.ndarray
    manifest: Manifest

    @classmethod
    def from_embeddings(cls, manifest: Manifest, embeddings_path: Path | None, crops: PathInput | None) -> "CropStore":
        """Open the cache that the `manifest` of embeddings records, or `crops` if it has moved."""
        recorded = manifest.get("crops")
        if not recorded:
            raise UndefinedScore("These embeddings record no crop cache, so there are no images of their cells.")
        base_directory = embeddings_path.parent if embeddings_path else Path()
        directories = [Path(crops)] if crops else [base_directory / path for path in recorded["paths"]]
        for directory in directories:
            cache_manifest = find_manifest(directory) or {}
            if cache_manifest.get("key") == recorded["key"]:
                with wrap_read_errors(directory, "Write it again with opscorrect ingest --force."):
                    return cls(np.load(directory / PIXELS, mmap_mode="r"), cache_manifest)
        raise UndefinedScore(
            f"The crops that were embedded are not in {directories[-1]}. If they moved, name their directory with "
            "--crops, or crops= in Python."
        )

    @property
    def field_width(self) -> tuple[float, str]:
        """The side of a crop and its unit: micrometers if the pixel size is known, else pixels of the images."""
        pixel_size = self.manifest["source"].get("pixel_size")
        return self.manifest["crop"] * (pixel_size or 1), "µm" if pixel_size else "px"

    @property
    def scale_bar(self) -> tuple[float, str]:
        """The length of a scale bar as a fraction of a crop's side, at most a half, and its label."""
        width, unit = self.field_width
        magnitude = 10 ** np.floor(np.log10(width / 2))
        length = max(step * magnitude for step in (1, 2, 5) if step * magnitude <= width / 2)
        return length / width, f"{length:g} {unit}"


@dataclass(frozen=True)
class CellSample:
    """Cells of several groups, sorted by group and in random order within each.

    Attributes
    ----------
    rows, groups
        Each cell's row in `obs`, and its group.
    control_rows
        The row of the control that is shown with each cell, or -1 if there is none.
    match_levels
        For each control, the index in `CellSampler.level_names` of what it shares with its cell.
    """

    rows: np.ndarray
    groups: np.ndarray
    control_rows: np.ndarray
    match_levels: np.ndarray


class CellSampler:
    """Draws cells at random, and gives each a control of its class and condition from the nearest batch."""

    def __init__(self, annotation: Annotation, is_control: np.ndarray, classes: np.ndarray | None, seed: int) -> None:
        """Take a mask of the usable controls, and each cell's class code if controls must share it."""
        self._annotation = annotation
        self._rng = np.random.default_rng(seed)
        self._control_rows = self._rng.permutation(np.flatnonzero(is_control))
        self._classes = classes
        obs = annotation.obs
        plate = [name for name in ("plate",) if name in obs]
        levels = {"the same wells": [*plate, "well"]} if "well" in obs else {}
        if "env" in obs:
            levels.setdefault(f"the same {annotation.terms.environments}", ["env"])
        if plate:
            levels.setdefault("the same plates", plate)
        self._levels: dict[str, list[str]] = levels | {"other batches": []}

    @property
    def level_names(self) -> list[str]:
        """What a control can share with its cell, from the most to the least specific."""
        return list(self._levels)

    def draw_cells(self, groups: np.ndarray, count: int) -> CellSample:
        """Draw up to `count` cells from each of the `groups` of cells. Group -1 is omitted."""
        rows = np.flatnonzero(groups >= 0)
        ranks = rank_within_groups(groups[rows], self._rng.random(len(rows)))
        rows = rows[ranks < count]
        rows = rows[np.lexsort((ranks[ranks < count], groups[rows]))]
        control_rows = np.full(len(rows), -1)
        match_levels = np.zeros(len(rows), int)
        for level, columns in enumerate(self._levels.values()):
            unmatched = np.flatnonzero(control_rows < 0)
            if len(unmatched) and len(self._control_rows):
                control_rows[unmatched] = self._match_controls(rows[unmatched], groups[rows[unmatched]], columns)
                match_levels[unmatched] = level
        return CellSample(rows, groups[rows], control_rows, match_levels)

    def _match_controls(self, rows: np.ndarray, groups: np.ndarray, columns: list[str]) -> np.ndarray:
        """Give a group's nth cell in a stratum that stratum's nth control, so that all groups share few controls."""
        all_rows = np.concatenate([rows, self._control_rows])
        keys = [self._annotation.obs[name].iloc[all_rows].factorize()[0] for name in columns]
        keys += [codes[all_rows] for codes in (self._annotation.design_condition, self._classes) if codes is not None]
        strata = pd.MultiIndex.from_arrays(keys).to_frame(index=False).groupby(list(range(len(keys)))).ngroup()
        cell_strata, control_strata = np.split(strata.to_numpy(), [len(rows)])
        pool_sizes = np.bincount(control_strata, minlength=strata.max() + 1)
        pool_starts = np.cumsum(pool_sizes) - pool_sizes
        pools = self._control_rows[np.argsort(control_strata, kind="stable")]
        ranks = pd.Series(rows).groupby([groups, cell_strata]).cumcount().to_numpy()
        has_control = ranks < pool_sizes[cell_strata]
        return np.where(has_control, pools[(pool_starts[cell_strata] + ranks) % len(pools)], -1)


def mark_cells(annotation: Annotation, is_selected_unit: pd.Series) -> np.ndarray:
    """Expand a mask of the rows of `annotation.units.table` to the cells that pass quality control."""
    return np.append(is_selected_unit.to_numpy(bool), False)[annotation.units.index_by_cell]


def mark_responders(embeddings: Embeddings, responders: pd.DataFrame) -> np.ndarray:
    """Mark the cells to which the table `responders` gives more than `MIN_RESPONDER_PROBABILITY`."""
    cell_ids = responders["cell_id"][responders["probability"] > MIN_RESPONDER_PROBABILITY]
    index = pd.Index(cell_ids.unique(), dtype=object)
    return np.concatenate([index.get_indexer(block) >= 0 for block in embeddings.iter_cell_ids()])
