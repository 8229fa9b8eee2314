"""Time and peak memory of every command and option, at two sizes that differ by a factor of ten.

    python workflows/benchmarks/commands.py [--part NAME] [--scale 0.1]

Each part grows one dimension of the input. A call runs in a new process that has already imported the package, and a
command's time includes starting Python and its imports. Growth is the ratio of the CPU times at the two sizes; above
ten it is superlinear.
"""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import click
import numpy as np
import pandas as pd
import synthetic
import tifffile
from measuring import Call, describe_hardware, run_command, run_forked_call

from opscorrect.devices import choose_device

_SIZE_RATIO = 10
_GENE_COUNT = 50
_STEP_COUNT = 20
_CELLS_PER_DENSE_TILE = 2000
_DENSE_TILE_SIDE = 512

LabeledCalls = Iterator[tuple[str, Call]]
"""Each call must be run in the part's directory before the next is requested."""


def list_pipeline_calls(cell_count: int, directory: Path) -> LabeledCalls:
    """Run every command, from tiles with the cell size of the paper's screen."""
    geometry = {"cells": cell_count, "genes": 20, "wells": 2, "cell_size": 62, "gene_effect": 3}
    zarr_input = {"plates": "screen/plates.zarr", "crop": 100}
    corum = {"corum": "screen/complexes.tsv"}
    yield "simulate", ("simulate", geometry | {"out": "screen"})
    yield "inspect", ("inspect", zarr_input)
    yield "ingest", ("ingest", zarr_input | {"out": "crops"})
    yield "train", ("train", {"crops": "crops"})
    yield "embed", ("embed", {"out": "embeddings.h5ad"})
    yield "evaluate", ("evaluate", corum | {"out": "report"})
    yield "profiles", ("profiles", {"out": "profiles"})
    yield "cluster", ("cluster", corum | {"out": "clusters"})
    yield "explore", ("explore", {"clusters": "clusters"})
    yield "swap", ("swap", {"steps": _STEP_COUNT, "out": "swap.png"})


def _list_table_calls(cell_count: int, column_count: int, well_count: int, directory: Path) -> LabeledCalls:
    obs = synthetic.draw_labels(cell_count, _GENE_COUNT)[["gene", "guide"]].rename(index=str)
    obs["well"] = pd.Categorical([f"W{row % well_count}" for row in range(cell_count)])
    values = synthetic.draw_measurements(synthetic.draw_points(obs, 0.3, 0), column_count, 0)
    anndata.AnnData(values, obs).write_h5ad(directory / "features.h5ad")
    yield "train", ("train", {"features": "features.h5ad", "steps": _STEP_COUNT})
    yield "embed", ("embed", {"out": "embeddings.h5ad"})
    yield "evaluate --rep X_zc", ("evaluate", {"rep": "X_zc"})
    yield "profiles", ("profiles", {"out": "profiles"})


def list_column_calls(column_count: int, directory: Path) -> LabeledCalls:
    """Grow the columns of a table of 8,000 cells."""
    return _list_table_calls(8000, column_count, 8, directory)


def list_well_calls(well_count: int, directory: Path) -> LabeledCalls:
    """Grow the wells of a table of 20,000 cells and 100 columns."""
    return _list_table_calls(20_000, 100, max(2, well_count), directory)


def list_pixel_calls(pixel_count: int, directory: Path) -> LabeledCalls:
    """Grow the pixels of 2,000 crops."""
    side = 8 * round(math.sqrt(pixel_count) / 8)
    paths = synthetic.render_crops(directory / "input", 2000, 10, side, choose_device("cpu"))
    yield "ingest", ("ingest", paths | {"size": side, "out": "crops"})
    yield "train", ("train", {"crops": "crops", "steps": _STEP_COUNT // 4, "batch_size": 256})
    yield "embed", ("embed", {"out": "embeddings.h5ad"})


def list_dense_tile_calls(cell_count: int, directory: Path) -> LabeledCalls:
    """Grow the tiles of one well, in which the search for overlapping tiles has the most candidates."""
    rng = np.random.default_rng(0)
    cells = synthetic.draw_labels(cell_count, 1000)[["label", "gene", "guide"]]
    y, x = rng.uniform(5, _DENSE_TILE_SIDE - 5, (2, cell_count))
    cells = cells.assign(well="A1", tile=cells["label"] // _CELLS_PER_DENSE_TILE, y=y, x=x)
    cells.to_parquet(directory / "cells.parquet")
    (directory / "tiles").mkdir()
    for tile in cells["tile"].unique():
        pixels = rng.integers(100, 4000, (_DENSE_TILE_SIDE, _DENSE_TILE_SIDE), np.uint16)
        tifffile.imwrite(directory / f"tiles/A1_s{tile}.tif", pixels)
    arguments = {"plates": "tiles", "cells": "cells.parquet", "crop": 16}
    yield "inspect", ("inspect", arguments)
    yield "ingest", ("ingest", arguments | {"size": 16, "out": "crops"})


def list_option_calls(gene_count: int, directory: Path) -> LabeledCalls:
    """Grow the genes, of 40 cells each, under each option of the analysis commands."""
    synthetic.write_embeddings(directory / "embeddings.h5ad", 40 * gene_count, gene_count, column_count=70)
    os.link(directory / "embeddings.h5ad", directory / "copy.h5ad")
    synthetic.write_complexes(directory / "complexes.csv", gene_count)
    synthetic.write_gene_table(directory / "genes.tsv", gene_count)
    null_genes = [f"G{number}" for number in range(0, gene_count, 10)]
    (directory / "null.txt").write_text("\n".join(null_genes))
    options: dict[str, list[dict[str, Any]]] = {
        "profiles": [
            {"out": "profiles"},
            {"by": "phase", "min_cells": 3},
            {"interaction": "treatment"},
            {"null_genes": "null.txt", "gene_table": "genes.tsv"},
            {"rep": "X_raw"},
        ],
        "evaluate": [{"rep": "X_zc", "corum": "complexes.csv", "gene_table": "genes.tsv", "out": "report"}],
        "cluster": [
            {"all_genes": True, "corum": "complexes.csv", "gene_table": "genes.tsv", "out": "clusters"},
            {"all_genes": True, "resolution": 1.0},
        ],
        "explore": [{"clusters": "clusters"}],
    }
    for name, argument_sets in options.items():
        for arguments in argument_sets:
            flags = [f"--{key.replace('_', '-')}" for key in arguments if key != "out"]
            yield " ".join([name, *flags]), (name, arguments)
    yield "evaluate, two files", ("evaluate", {"embeddings": ["embeddings.h5ad", "copy.h5ad"], "rep": "X_zc"})


_PARTS: dict[str, tuple[Callable[[int, Path], LabeledCalls], int]] = {
    "cells": (list_pipeline_calls, 10_000),
    "columns": (list_column_calls, 4000),
    "wells": (list_well_calls, 384),
    "pixels": (list_pixel_calls, 128**2),
    "dense-tiles": (list_dense_tile_calls, 400_000),
    "genes": (list_option_calls, 1000),
}
"""The calls of each part, and its larger size."""


def _report_part(part: str, scale: float) -> None:
    list_calls, large_size = _PARTS[part]
    small_cpu_seconds: dict[str, float] = {}
    for size in (round(scale * large_size / _SIZE_RATIO), round(scale * large_size)):
        with TemporaryDirectory() as temporary_name:
            directory = Path(temporary_name)
            for label, call in list_calls(size, directory):
                result = run_forked_call(call, directory)
                growth = f"{result.cpu_seconds / small_cpu_seconds[label]:.1f}" if label in small_cpu_seconds else ""
                small_cpu_seconds[label] = result.cpu_seconds
                click.echo(
                    f"| {size:,} {part} | {label} | {result.seconds:.1f} | {result.cpu_seconds:.1f} | {growth} | "
                    f"{result.peak_gib:.1f} |"
                )


def _report_command_lines(cell_count: int) -> None:
    click.echo(f"\n| Command line, {cell_count:,} cells | Seconds | Peak GiB |\n|---|---|---|")
    with TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        for label, call in list_pipeline_calls(cell_count, directory):
            result = run_command(call, directory)
            click.echo(f"| {label} | {result.seconds:.1f} | {result.peak_gib:.1f} |")


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice([*_PARTS, "command-line"]), multiple=True, help="[default: all]")
@click.option("--scale", default=1.0, show_default=True, help="A factor for both sizes.")
def main(parts: tuple[str, ...], scale: float) -> None:
    click.echo(f"Simulated data; {describe_hardware(choose_device(None))}")
    click.echo("| Size | Call | Seconds | CPU seconds | Growth | Peak GiB |\n|---|---|---|---|---|---|")
    for part in parts or _PARTS:
        if part in _PARTS:
            _report_part(part, scale)
    if not parts or "command-line" in parts:
        _report_command_lines(round(scale * _PARTS["cells"][1] / _SIZE_RATIO))


if __name__ == "__main__":
    main()
