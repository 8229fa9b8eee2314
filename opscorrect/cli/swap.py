"""The `swap` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_DECODER_STEPS, DEFAULT_OUTPUTS, DEFAULT_PAIR_COUNT, MAX_DRAWN_PAIR_COUNT
from opscorrect.cli import options


@click.command("swap")
@options.run
@option("--gene", multiple=True, help="A perturbation whose cells to draw. Repeatable.  [default: the strongest]")
@option(
    "--pairs",
    type=click.IntRange(1, MAX_DRAWN_PAIR_COUNT),
    default=DEFAULT_PAIR_COUNT,
    show_default=True,
    help="Number of pairs of cells.",
)
@option(
    "--steps",
    type=int,
    help="Training steps of the decoder.  "
    f"[default: {DEFAULT_DECODER_STEPS['cpu']}, or {DEFAULT_DECODER_STEPS['cuda']} on a GPU]",
)
@option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Seed of the decoder and of the choice of cells.",
)
@options.out(DEFAULT_OUTPUTS["swap"])
@options.device
@options.force
def run_swap(**arguments: Any) -> None:
    """Draw pairs of cells with zc and zs exchanged."""
    oc.swap(**arguments)
