"""The `inspect` command."""

from typing import Any

import click

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("inspect")
@options.screen
@options.design
@options.out(DEFAULT_OUTPUTS["inspect"])
@options.device
def run_inspect(**arguments: Any) -> None:
    """Report how a screen is read, and which rows are left out."""
    click.echo(oc.inspect(**arguments))
