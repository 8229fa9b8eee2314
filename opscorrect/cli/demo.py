"""The `demo` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("demo")
@options.out(DEFAULT_OUTPUTS["demo"])
@option("--seed", type=int, default=0, show_default=True, help="Seed of the simulation and of training.")
@options.device
@options.force
def run_demo(**arguments: Any) -> None:
    """Simulate a small screen, then train, embed and evaluate."""
    click.echo(oc.demo(**arguments))
