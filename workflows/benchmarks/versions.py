"""Time of the default train and embed, and of the demo, against a checkout of an earlier commit.

    python workflows/benchmarks/versions.py --checkout DIR [--part default] [--part demo]

Both versions read the same simulated tiles, and this version scores both. Each version's demo simulates its own screen.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import click
from measuring import describe_hardware, run_command
from simulated import SCREENS, score_embedding

import opscorrect as oc
from opscorrect.devices import choose_device

_PARTS = ("default", "demo")


def _time_default(screen: Path, directory: Path, checkout: Path | None) -> float:
    seconds = run_command(("train", {"plates": screen / "plates.zarr"}), directory, checkout=checkout).seconds
    seconds += run_command(("embed", {}), directory, checkout=checkout).seconds
    adata = anndata.read_h5ad(directory / "embeddings.h5ad")
    scores = score_embedding(adata, "X_zc", screen / "complexes.tsv", is_confounded=False)
    click.echo(f"{checkout or 'This version'}: " + ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    return seconds


@click.command(help=__doc__)
@click.option("--checkout", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--seed", default=1000, show_default=True)
def main(checkout: Path, parts: tuple[str, ...], seed: int) -> None:
    click.echo(f"Simulated data; {describe_hardware(choose_device(None))}")
    with TemporaryDirectory() as root:
        for part in parts:
            seconds = []
            for version in (None, checkout):
                directory = Path(root, part, "earlier" if version else "current")
                directory.mkdir(parents=True)
                if part == "demo":
                    seconds.append(run_command(("demo", {}), directory, checkout=version).seconds)
                else:
                    screen = oc.simulate(Path(root, "screen"), seed=seed, **SCREENS["standard"])
                    seconds.append(_time_default(screen, directory, version))
            click.echo(f"| {part} | {seconds[0]:.0f} s | {seconds[1]:.0f} s earlier | {seconds[0] / seconds[1]:.2f} |")


if __name__ == "__main__":
    main()
