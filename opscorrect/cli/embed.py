"""The `embed` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import BASELINE_NAMES, DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("embed")
@options.run
@options.screen
@option(
    "--env",
    metavar="COLUMN",
    multiple=True,
    help="A column of new data that varies only between batches and is technical. Repeatable.",
)
@options.annotations
@option(
    "--baseline",
    metavar="NAME",
    multiple=True,
    help=f"Also embed with a comparison method: {', '.join(BASELINE_NAMES)} or all. Repeatable.",
)
@options.out(DEFAULT_OUTPUTS["embed"])
@options.device
@options.force
def run_embed(**arguments: Any) -> None:
    """Embed the training screen, or new plates, as an .h5ad."""
    oc.write_embeddings(**arguments)
