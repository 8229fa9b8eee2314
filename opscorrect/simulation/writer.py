"""Writes a simulated screen to disk, a few tiles at a time."""

import math
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from dask import compute, delayed
from dask.system import CPU_COUNT

from opscorrect.progress import create_progress_bar
from opscorrect.simulation.optics import Tile, Well, acquire_image, draw_tiles, draw_wells
from opscorrect.simulation.render import REFERENCE_DIAMETER, render_fluorescence
from opscorrect.simulation.settings import Simulation
from opscorrect.simulation.stores import TiffWriter, ZarrWriter
from opscorrect.simulation.structures import draw_templates
from opscorrect.simulation.truth import FACTORS, CellSampler, Library, draw_library

_CELL_TABLE = "cells.parquet"
_COMPLEXES = "complexes.tsv"
_GENE_TABLE = "gene_table.tsv"
_UNEXPRESSED_GENES = "unexpressed_genes.txt"
_TRUTH = "truth"
_UNASSIGNED_SHARE = 0.08
_TILES_PER_THREAD = 8


def get_image_entry(settings: Simulation) -> str:
    """Return the name of the directory that holds the images."""
    return "tiles" if settings.format == "tiff" else "plates.zarr"


def list_entries(settings: Simulation) -> list[str]:
    """List the files and directories that `write_screen` creates."""
    annotations = [_GENE_TABLE, _UNEXPRESSED_GENES] if settings.arm_effect > 0 else []
    return [get_image_entry(settings), _CELL_TABLE, _COMPLEXES, _TRUTH, *annotations]


def write_screen(settings: Simulation, directory: Path) -> None:
    """Write the images, the cell table, the annotations and the ground truth into `directory`."""
    library_rng, optics_rng, structure_rng = np.random.default_rng(settings.seed).spawn(3)
    library = draw_library(settings, library_rng)
    wells = draw_wells(settings, optics_rng)
    tiles = draw_tiles(settings, wells, optics_rng)
    templates = None
    if settings.structure_share > 0:
        templates = draw_templates(settings.cell_size / REFERENCE_DIAMETER, structure_rng)
    _write_truth(library, wells, tiles, directory / _TRUTH)
    _write_annotations(settings, library, directory)

    image_root = directory / get_image_entry(settings)
    image_writer: TiffWriter | ZarrWriter
    if settings.format == "tiff":
        image_writer = TiffWriter(image_root)
    else:
        image_writer = ZarrWriter(image_root, wells, settings.tiles_per_well, 2 if settings.format == "zarr2" else 3)
    sampler = CellSampler(settings, library)
    labels = {name: pa.array(library.guides[name].to_numpy(object), pa.string()) for name in ("gene", "guide")}
    cell_counts = np.diff(np.linspace(0, settings.cells, len(tiles) + 1).round().astype(int))

    def write_tile(tile_number: int) -> tuple[pa.Table, pa.Table]:
        """Write the images of a tile, and return its rows of the cell table and of the ground truth."""
        tile = tiles[tile_number]
        well = tile.well
        count = cell_counts[tile_number]
        rng = np.random.default_rng([settings.seed, 1, tile_number])
        sample = sampler.draw_cells(count, rng, half=well.half, treated=well.treated, trait_shift=well.morphology)
        fluorescence, mask = render_fluorescence(sample, settings.tile_side, settings.cell_size, templates, rng)
        image_writer.write_tile(tile, acquire_image(fluorescence, tile, settings, rng), mask)

        keys: dict[str, Any] = {name: [value] * count for name, value in _identify_tile(tile).items()}
        keys["label"] = np.arange(1, count + 1)
        columns = keys | _measure_regions(mask, count)
        assigned_guides = pa.array(sample.guide_indices, mask=rng.random(count) < _UNASSIGNED_SHARE)
        columns |= {name: values.take(assigned_guides) for name, values in labels.items()}
        if settings.drug_effect > 0:
            columns["treatment"] = ["drug" if well.treated else "vehicle"] * count
        if settings.class_effect > 0:
            columns["phase"] = np.where(sample.is_mitotic, "mitotic", "interphase")
        truth = keys | dict(zip(FACTORS, sample.factor_values.T, strict=True)) | {"responds": sample.responds}
        return pa.table(columns), pa.table(truth)

    paths = (directory / _CELL_TABLE, directory / _TRUTH / _CELL_TABLE)
    writers: dict[Path, pq.ParquetWriter] = {}
    chunk_count = math.ceil(len(tiles) / (_TILES_PER_THREAD * CPU_COUNT))
    with create_progress_bar("Simulating", settings.cells, "cells") as progress, ExitStack() as stack:
        for chunk in np.array_split(np.arange(len(tiles)), chunk_count):
            results = compute(*(delayed(write_tile, pure=False)(number) for number in chunk), scheduler="threads")
            for path, tile_tables in zip(paths, zip(*results, strict=True), strict=True):
                table = pa.concat_tables(tile_tables)
                if path not in writers:
                    writers[path] = stack.enter_context(pq.ParquetWriter(path, table.schema))
                writers[path].write_table(table)
            progress.update(int(cell_counts[chunk].sum()))


def _identify_tile(tile: Tile) -> dict[str, object]:
    return {"plate": tile.well.plate, "well": tile.well.name, "tile": tile.index}


def _measure_regions(mask: np.ndarray, count: int) -> dict[str, np.ndarray]:
    rows, columns = np.nonzero(mask)
    cell_indices = mask[rows, columns] - 1
    area = np.bincount(cell_indices, minlength=count)
    y = np.bincount(cell_indices, rows, count) / area
    x = np.bincount(cell_indices, columns, count) / area
    return {"y": y, "x": x, "area": area}


def _write_truth(library: Library, wells: list[Well], tiles: list[Tile], directory: Path) -> None:
    directory.mkdir()
    library.genes.to_parquet(directory / "genes.parquet")
    library.guides.to_parquet(directory / "guides.parquet")
    library.drug.to_parquet(directory / "drug.parquet")
    well_rows = [
        asdict(well) | {"well": well.name, "drift": well.drift.ravel(), "bleed_through": well.bleed_through.ravel()}
        for well in wells
    ]
    pd.DataFrame(well_rows).to_parquet(directory / "wells.parquet")
    tile_rows = [_identify_tile(tile) | {"lamp": tile.lamp, "focus": tile.focus} for tile in tiles]
    pd.DataFrame(tile_rows).to_parquet(directory / "tiles.parquet")


def _write_annotations(settings: Simulation, library: Library, directory: Path) -> None:
    genes = library.genes
    build_complex_table(library).to_csv(directory / _COMPLEXES, sep="\t", index=False)
    if settings.arm_effect == 0:
        return
    gene_table = {
        "hgnc_id": [f"HGNC:{number + 1}" for number in genes.index],
        "symbol": genes["gene"],
        "locus_group": "protein-coding gene",
        "location": genes["chromosome_arm"] + "11.2",
        "alias_symbol": "",
        "prev_symbol": "OLD" + genes["gene"],
    }
    pd.DataFrame(gene_table).to_csv(directory / _GENE_TABLE, sep="\t", index=False)
    genes.loc[~genes["expressed"], "gene"].to_csv(directory / _UNEXPRESSED_GENES, index=False, header=False)


def build_complex_table(library: Library) -> pd.DataFrame:
    """Build the table of the simulated complexes, in the format of CORUM 5."""
    members = library.genes.query("complex >= 0").groupby("complex")["gene"].agg(";".join)
    return pd.DataFrame(
        {
            "complex_id": members.index + 1,
            "complex_name": [f"Simulated complex {number + 1}" for number in members.index],
            "organism": "Human",
            "subunits_gene_name": members.to_numpy(),
        }
    )
