"""The images of the page: for each gene, some of its cells and their controls, within a budget of bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation, LabelOptions
from opscorrect.cells.roles import find_column
from opscorrect.errors import InputError
from opscorrect.explorer.content import index_genes, mark_hits
from opscorrect.explorer.sheets import SHEET_CELL_COUNT, SheetEncoder
from opscorrect.genes.cell_samples import CellSample, CellSampler, CropStore, mark_cells, mark_responders
from opscorrect.genes.profiles import GeneProfiles
from opscorrect.hits.results import Profiles
from opscorrect.io.h5ad_reader import Embeddings
from opscorrect.io.tables import to_categorical
from opscorrect.keys import CROP_ROW
from opscorrect.progress import create_progress_bar

MAX_CELL_COUNT = 12
_PLANS = (
    (MAX_CELL_COUNT, None, False),
    (MAX_CELL_COUNT, 90, False),
    (8, 80, False),
    (6, 70, False),
    (6, 70, True),
    (4, 70, True),
    (3, 60, True),
)
"""In order of preference: cells for each gene, JPEG quality or None for PNG, and whether large crops are binned."""
_BUDGET_MARGIN = 0.95
_INDEX_BYTES_PER_CELL = 18  # The indices of a cell and its control, and the match level, in JSON.


@dataclass(frozen=True)
class _Gallery:
    """The crop slots of one gene's cells, and of their controls or -1."""

    kind: str
    row: int
    slots: np.ndarray
    control_slots: np.ndarray
    match_levels: np.ndarray


def build_images(
    genes: GeneProfiles, profiles: Profiles, embeddings: Embeddings, store: CropStore, byte_budget: int, seed: int
) -> dict[str, Any]:
    """Draw and encode the cells of each gene. If `byte_budget` is too small, the genes of highest p-value get none.

    `random` and `responders` hold, for each row of `genes.table`, None or the indices in `sheets` of its cells, those
    of their controls, and the match levels.
    """
    galleries, level_names = _draw_galleries(genes, profiles, embeddings, seed)
    encoder = SheetEncoder.from_sample(store.pixels, _list_slots(galleries, MAX_CELL_COUNT), seed)
    required_galleries = [gallery for gallery in galleries if gallery.kind == "random"]
    for cell_count, quality, is_binned in _PLANS:
        encoder = encoder.with_format(quality, is_binned)
        bytes_per_cell = encoder.estimate_bytes_per_cell() + _INDEX_BYTES_PER_CELL
        if bytes_per_cell * len(_list_slots(required_galleries, cell_count)) < _BUDGET_MARGIN * byte_budget:
            break

    slots = _list_slots(galleries, cell_count)
    byte_budget -= _INDEX_BYTES_PER_CELL * cell_count * len(galleries)
    sheets = []
    with create_progress_bar("Encoding", len(slots), "cells") as progress_bar:
        for start in range(0, len(slots), SHEET_CELL_COUNT):
            sheet = encoder.encode_sheet(slots[start : start + SHEET_CELL_COUNT])
            byte_budget -= len(sheet) + len('"",')
            if byte_budget < 0:
                break
            sheets.append(sheet)
            progress_bar.update(SHEET_CELL_COUNT)

    index_of_slot = {slot: index for index, slot in enumerate(slots[: len(sheets) * SHEET_CELL_COUNT].tolist())}
    index_of_slot[-1] = -1
    entries: dict[str, list[Any]] = {kind: [None] * len(genes.table) for kind in ("random", "responders")}
    for gallery in galleries:
        cells, controls = (
            [index_of_slot.get(slot) for slot in values[:cell_count].tolist()]
            for values in (gallery.slots, gallery.control_slots)
        )
        if None not in (*cells, *controls):
            entries[gallery.kind][gallery.row] = (cells, controls, gallery.match_levels[:cell_count].tolist())
    bar_fraction, bar_label = store.scale_bar
    return entries | {
        "channels": embeddings.manifest["channels"],
        "level_names": level_names,
        "scale_bar": {"fraction": bar_fraction, "label": bar_label},
        **encoder.describe_sheets(),
        "sheets": sheets,
    }


def _list_slots(galleries: list[_Gallery], cell_count: int) -> np.ndarray:
    """List the distinct crops that `galleries` show, in order of first use."""
    parts = [values[:cell_count] for gallery in galleries for values in (gallery.slots, gallery.control_slots)]
    slots = pd.unique(np.concatenate(parts))
    return slots[slots >= 0]


def _draw_galleries(
    genes: GeneProfiles, profiles: Profiles, embeddings: Embeddings, seed: int
) -> tuple[list[_Gallery], list[str]]:
    """Return the galleries in order of priority, and the names of the match levels."""
    annotation = Annotation(embeddings.obs, embeddings.manifest, LabelOptions(**genes.record.get("labels", {})))
    units = annotation.units
    class_codes = np.zeros(len(units.index_by_cell), np.int8)
    class_names = [""]
    if profiles.by:
        classes = to_categorical(annotation.obs[find_column(annotation.obs, profiles.by, annotation.aliases, "--by")])
        class_codes = classes.cat.codes.to_numpy()
        class_names = list(classes.cat.categories)
    # The last row and column serve the cells whose unit or class is -1.
    gene_rows = np.full((len(units.table) + 1, len(class_names) + 1), -1, np.int32)
    pairs = pd.MultiIndex.from_product([units.table["gene"].astype(object), class_names])
    gene_rows[:-1, :-1] = index_genes(genes.table).get_indexer(pairs).reshape(len(units.table), -1)
    groups = gene_rows[units.index_by_cell, class_codes]
    if groups.max() < 0:
        raise InputError(
            f"The embeddings have no cell of these {genes.terms['targets']}. Run opscorrect profiles again."
        )

    guides = profiles.guides.obs
    control_names = guides["gene"][guides["is_control" if guides["is_control"].any() else "is_null"]]
    sampler = CellSampler(
        annotation, mark_cells(annotation, units.table["gene"].isin(control_names)), class_codes, seed
    )
    slots = np.append(embeddings.obs[CROP_ROW].to_numpy(), -1)
    galleries = _split_sample("random", sampler.draw_cells(groups, MAX_CELL_COUNT), slots)
    if profiles.responders is not None and len(profiles.responders):
        responder_groups = np.where(mark_responders(embeddings, profiles.responders), groups, -1)
        galleries += _split_sample("responders", sampler.draw_cells(responder_groups, MAX_CELL_COUNT), slots)
    is_hit = mark_hits(genes.table)
    p_values = genes.table["p_value"].fillna(1).to_numpy()
    galleries.sort(key=lambda gallery: (gallery.kind != "random", not is_hit[gallery.row], p_values[gallery.row]))
    return galleries, sampler.level_names


def _split_sample(kind: str, sample: CellSample, slots: np.ndarray) -> list[_Gallery]:
    return [
        _Gallery(kind, row, slots[sample.rows[cells]], slots[sample.control_rows[cells]], sample.match_levels[cells])
        for row, cells in pd.Series(sample.rows).groupby(sample.groups).indices.items()
    ]
