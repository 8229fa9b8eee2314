"""The `evaluate` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.cli import options


@click.command("evaluate")
@click.argument("embeddings", nargs=-1)
@option("--corum", metavar="FILE", help="Protein complexes: CORUM, clusters, pairs, long or GMT.")
@option("--gene-table", metavar="FILE", help="HGNC's gene table, to match previous symbols and remove arm bias.")
@option(
    "--rep",
    metavar="KEY",
    multiple=True,
    help="A key of obsm, or X. Repeatable.  [default: X_zc, X_zs and the baselines]",
)
@options.labels
@option("--seed", type=int, default=0, show_default=True, help="The seed of subsamples, probes and permutations.")
@options.device
@options.out(DEFAULT_OUTPUTS["evaluate"])
@options.force
def run_evaluate(embeddings: tuple[str, ...], **arguments: Any) -> None:
    """Score the embeddings of an .h5ad file from any tool, and write the report.

    EMBEDDINGS is embeddings.h5ad by default. Several files are compared on the cells that they share.
    """
    click.echo(oc.evaluate(embeddings or DEFAULT_OUTPUTS["embed"], **arguments))
