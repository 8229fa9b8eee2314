"""The `explore` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("explore")
@click.argument("profiles", default=DEFAULT_OUTPUTS["profiles"])
@option("--clusters", metavar="PATH", help="The output of cluster, for the map.  [default: cluster without annotation]")
@option("--embeddings", metavar="FILE", help="The cells, if they have moved.  [default: those that profiles read]")
@option("--crops", metavar="PATH", help="The crop cache, if it has moved.  [default: the one that embed read]")
@option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed of the cells shown and the map.")
@options.out(DEFAULT_OUTPUTS["explore"])
@options.force
def run_explore(**arguments: Any) -> None:
    """Write an offline page for browsing genes and their cells.

    PROFILES is the output of profiles, or an .h5ad file with one row for each gene.
    """
    click.echo(f"Open {oc.explore(**arguments)} in a browser.")
