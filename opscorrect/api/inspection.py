"""The summary of a screen that `inspect` prints and writes."""

import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from opscorrect.cells.design import Design, apply_design, combine_batch_columns, is_usable
from opscorrect.cells.exclusions import count_reasons
from opscorrect.datasets.extraction import Block, extract_crops
from opscorrect.datasets.options import list_design_paths
from opscorrect.datasets.pending import PendingCrops
from opscorrect.datasets.resolve import ScreenInput, list_input_paths
from opscorrect.datasets.validation import review_design
from opscorrect.errors import InputError, format_names
from opscorrect.inference.h5ad_writer import estimate_h5ad_bytes
from opscorrect.outputs import MANIFEST, DirectoryOutput, write_csv, write_json
from opscorrect.paths import PathInput
from opscorrect.pl.contact_sheet import draw_contact_sheet
from opscorrect.training.estimate import estimate_durations

CONTACT_SHEET = "contact_sheet.png"

_SAMPLED_BLOCK_COUNT = 4
_SAMPLED_CELL_COUNT = 24
_MEASUREMENTS_PER_CHANNEL = 135
"""The approximate number of label-free image features that `embed` stores for each channel."""


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of `inspect`. It prints as its summary.

    Attributes
    ----------
    summary
        The text of each topic, such as "Channels" or "Controls".
    wells
        The numbers of `cells` and of `usable` cells in each plate and well.
    genes
        The same numbers for each perturbation.
    left_out
        The rows of the cell table that will not be embedded, each with a `reason`.
    """

    summary: dict[str, str]
    wells: pd.DataFrame
    genes: pd.DataFrame
    left_out: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(f"{topic:<12} {text}" for topic, text in self.summary.items())


@dataclass(frozen=True)
class _Sample:
    rows: np.ndarray
    values: np.ndarray
    ingest_seconds: float = 0
    """The time that extracting all crops would take at the rate of this sample."""


def inspect_screen(screen: ScreenInput, design: Design, device: torch.device, out: PathInput | None) -> Inspection:
    """Summarize `screen` and, unless `out` is None, write the tables and a contact sheet to that directory."""
    cells, design_summary = _summarize_design(screen, design)
    wells = _count_cells(cells, ["plate", "well"])
    genes = _count_cells(cells, ["gene"])
    sample = _sample_cells(screen)
    summary = screen.describe_input() | _summarize_rows(screen, cells) | _summarize_counts(cells, wells, genes, design)
    summary |= design_summary | _estimate_costs(screen, cells, sample, device)
    if out is not None:
        inputs = [*list_input_paths(screen), *list_design_paths(design)]
        output = DirectoryOutput(out, "inspection", screen.key, inputs)
        tables = {"left_out.csv": screen.left_out, "wells.csv": wells, "genes.csv": genes}
        entries = [CONTACT_SHEET, *tables] if screen.has_images else list(tables)
        with output.stage_output(entries) as directory:
            if screen.has_images:
                draw_contact_sheet(sample.values, cells.iloc[sample.rows], screen.channels, directory / CONTACT_SHEET)
            for name, table in tables.items():
                write_csv(directory / name, table)
            write_json(directory / MANIFEST, output.create_manifest(summary=summary))
        summary["Wrote"] = ", ".join(str(output.path / name) for name in entries)
    return Inspection(summary, wells, genes, screen.left_out)


def _summarize_design(screen: ScreenInput, design: Design) -> tuple[pd.DataFrame, dict[str, str]]:
    """Apply `design`. An error that `train` would raise is reported, so that the rest of the summary still shows."""
    try:
        cells = apply_design(screen.cells, screen.aliases, design, training=True)
    except InputError as error:
        return screen.cells, {"Refused": str(error)}
    return cells, review_design(screen, cells, design)


def _count_cells(cells: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    groups = is_usable(cells).groupby([cells[name] for name in columns], observed=True)
    return groups.agg(cells="size", usable="sum").reset_index()


def _summarize_rows(screen: ScreenInput, cells: pd.DataFrame) -> dict[str, str]:
    left_out_text = count_reasons(screen.left_out["reason"])
    if isinstance(screen, PendingCrops):
        left_out_text += " (blank crops show only when cut)"
    return {
        "Rows": f"{len(cells) + len(screen.left_out):,} in, {len(cells):,} to embed",
        "Left out": left_out_text,
        "Not trained": f"{count_reasons(cells['qc_reason'])}; {cells['gene'].isna().sum():,} unassigned",
    }


def _summarize_counts(cells: pd.DataFrame, wells: pd.DataFrame, genes: pd.DataFrame, design: Design) -> dict[str, str]:
    plate_counts = wells.groupby("plate", observed=True)["cells"].sum()
    well_counts = combine_batch_columns(cells, ["well"]).value_counts(sort=False)
    target_counts = genes["cells"]
    target_text = f"{len(genes):,}"
    if len(genes):
        target_text += (
            f", with {target_counts.min():,} to {target_counts.max():,} cells each "
            f"(median {target_counts.median():,.0f})"
        )
    return {
        "Plates": format_names((f"{plate} ({count:,})" for plate, count in plate_counts.items()), 12),
        "Wells": format_names((f"{well} ({count:,})" for well, count in well_counts.items()), 36),
        "Genes" if design.target == "gene" else "Targets": target_text,
    }


def _sample_cells(screen: ScreenInput) -> _Sample:
    """Read the values of a few cells from across the screen."""
    rng = np.random.default_rng(0)
    if not isinstance(screen, PendingCrops):
        rows = rng.permutation(len(screen.cells))[:_SAMPLED_CELL_COUNT]
        return _Sample(rows, screen.values[rows])
    plan = screen.plan
    block_indices = np.unique(np.linspace(0, len(plan.blocks) - 1, _SAMPLED_BLOCK_COUNT).astype(int))
    blocks = [plan.blocks[index] for index in block_indices]
    next(extract_crops(Block.from_screen(plan.screen, blocks[0][:1])))  # The first call imports the codecs.
    start_time = time.perf_counter()
    batches = [batch.pixels for rows in blocks for batch in extract_crops(Block.from_screen(plan.screen, rows))]
    pixels = np.concatenate(batches)
    cell_seconds = (time.perf_counter() - start_time) / len(pixels)
    selected = np.sort(rng.permutation(len(pixels))[:_SAMPLED_CELL_COUNT])
    ingest_seconds = cell_seconds * len(screen.cells) / min(CPU_COUNT, len(plan.blocks))
    return _Sample(np.concatenate(blocks)[selected], pixels[selected], ingest_seconds)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("h", 3600), ("min", 60)):
        if seconds > 2 * unit_seconds:
            return f"{round(seconds / unit_seconds)} {unit}"
    return f"{max(1, round(seconds))} s"


def _estimate_costs(screen: ScreenInput, cells: pd.DataFrame, sample: _Sample, device: torch.device) -> dict[str, str]:
    measurement_count = len(screen.channels) * (_MEASUREMENTS_PER_CHANNEL if screen.has_images else 1)
    disk_text = f"{format_bytes(estimate_h5ad_bytes(cells, measurement_count))} of embeddings"
    durations = estimate_durations(screen.sample_shape, int(is_usable(cells).sum()), len(cells), device)
    if isinstance(screen, PendingCrops):
        disk_text = f"{format_bytes(screen.plan.bytes)} of crops, {disk_text}"
        durations = {"ingest": sample.ingest_seconds} | durations
    time_text = ", ".join(f"{stage} {_format_duration(seconds)}" for stage, seconds in durations.items())
    return {"Disk": disk_text, "Time": f"{time_text} (estimated from a few tiles and steps on {device})"}
