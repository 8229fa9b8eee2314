"""The `cluster` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("cluster")
@click.argument("profiles", default=DEFAULT_OUTPUTS["profiles"])
@option("--corum", metavar="FILE", help="Complexes or gene sets that annotate the clusters: CORUM, pairs, long or GMT.")
@option("--gene-table", metavar="FILE", help="HGNC's gene table, to match previous symbols and remove arm bias.")
@option("--null-genes", metavar="FILE", help="Unexpressed genes, from which --gene-table estimates the arm bias.")
@option("--max-q", type=float, default=0.05, show_default=True, help="Cluster the genes with a lower q-value.")
@option("--all-genes", is_flag=True, help="Cluster every gene, whether or not it is a hit.")
@option("--resolution", type=float, help="Leiden's resolution.  [default: the most stable]")
@option("--rep", metavar="KEY", help="A key of obsm, in another tool's .h5ad file.  [default: X]")
@option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed of Leiden and the map.")
@options.out(DEFAULT_OUTPUTS["cluster"])
@options.force
def run_cluster(**arguments: Any) -> None:
    """Cluster the hits, annotate the clusters and draw a gene map.

    PROFILES is the output of profiles, or an .h5ad file with one row for each gene.
    """
    click.echo(oc.cluster(**arguments))
