"""The `ingest` command."""

from typing import Any

import click

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("ingest")
@options.screen
@options.scheduler
@options.out(DEFAULT_OUTPUTS["ingest"])
@options.force
def run_ingest(**arguments: Any) -> None:
    """Extract the crop of every cell into a cache."""
    oc.ingest(**arguments)
