"""Time and peak memory as a screen grows, with the design of the paper's screen.

    python workflows/benchmarks/scale.py --rows 2600000 --rows 26000000 --crops 40000 --crops 400000

`--rows` runs evaluate and profiles on synthetic embeddings. `--crops` runs train and embed on a synthetic crop cache
that is not in the page cache.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import click
import synthetic
from measuring import Call, describe_hardware, drop_page_cache, run_command

import opscorrect as oc
from opscorrect.devices import choose_device

_CELLS_PER_GENE = 2000


def _report_command(call: Call, cell_count: int, directory: Path) -> None:
    result = run_command(call, directory)
    click.echo(f"| {call[0]} | {cell_count:,} | {result.seconds:.0f} s | {result.peak_gib:.1f} GiB |")


@click.command(help=__doc__)
@click.option("--rows", "row_counts", type=int, multiple=True)
@click.option("--genes", "gene_count", default=synthetic.GENE_COUNT, show_default=True, help="For --rows.")
@click.option(
    "--columns",
    "column_count",
    default=synthetic.MEASUREMENT_COUNT,
    show_default=True,
    help="Measurements for each cell, for --rows. The default is what embed writes for four channels.",
)
@click.option("--crops", "crop_counts", type=int, multiple=True)
@click.option("--size", default=32, show_default=True, help="Side of the crops in pixels.")
@click.option("--steps", type=int, help="For train, whose memory does not depend on them.")
def main(
    row_counts: tuple[int, ...],
    gene_count: int,
    column_count: int,
    crop_counts: tuple[int, ...],
    size: int,
    steps: int | None,
) -> None:
    device = choose_device(None)
    click.echo(f"Synthetic data; {describe_hardware(device)}")
    for count in row_counts:
        with TemporaryDirectory() as temporary_name:
            directory = Path(temporary_name)
            synthetic.write_embeddings(directory / "embeddings.h5ad", count, gene_count, column_count)
            synthetic.write_complexes(directory / "complexes.csv", gene_count)
            _report_command(("evaluate", {"corum": "complexes.csv"}), count, directory)
            _report_command(("profiles", {}), count, directory)
            click.echo(f"The report has {(directory / 'report/report.html').stat().st_size / 1e6:.1f} MB.")
    for count in crop_counts:
        with TemporaryDirectory() as temporary_name:
            directory = Path(temporary_name)
            paths = synthetic.render_crops(directory / "input", count, max(10, count // _CELLS_PER_GENE), size, device)
            cache = oc.ingest(crops=paths["crops"], cells=paths["cells"], size=size, out=directory / "crops").path
            train_arguments: dict[str, object] = {"crops": cache}
            if steps is not None:
                train_arguments["steps"] = steps
            for call in (("train", train_arguments), ("embed", {})):
                drop_page_cache(cache / "pixels.npy")
                _report_command(call, count, directory)


if __name__ == "__main__":
    main()
