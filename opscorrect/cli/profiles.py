"""The `profiles` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.cli import options


@click.command("profiles")
@click.argument("embeddings", default="embeddings.h5ad")
@option("--by", metavar="COLUMN", help="Test each cell class or condition separately, and the class proportions.")
@option("--interaction", metavar="COLUMN", help="Test whether each gene's effect differs between these conditions.")
@option(
    "--reference",
    metavar="LEVEL",
    help="The value of --interaction that the others are compared with.  [default: DMSO or the like, else the first]",
)
@option("--null-genes", metavar="FILE", help="Genes with no effect, to use as the null.  [default: the controls]")
@option("--gene-table", metavar="FILE", help="HGNC's table, to remove chromosome-arm bias from the profiles.")
@option("--min-cells", type=click.IntRange(1), default=1, show_default=True, help="Leave out genes with fewer cells.")
@option("--rep", metavar="KEY", help="A key of obsm, or X.  [default: X_zc]")
@options.labels
@option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed of the permutations and decoys.")
@options.out("profiles")
@options.device
@options.force
def run_profiles(**arguments: Any) -> None:
    """Average cells into guides and genes, and call hits."""
    click.echo(oc.profiles(**arguments))
