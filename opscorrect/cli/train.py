"""The `train` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.choices import DEFAULT_OUTPUTS, ENCODER_NAMES, RECIPE_NAMES, SAMPLER_NAMES
from opscorrect.cli import options


def parse_alpha(text: str) -> float | str:
    """Parse a number or the word "auto"."""
    return "auto" if text.lower() == "auto" else float(text)


@click.command("train")
@options.screen
@options.design
@option(
    "--covariate",
    metavar="NAME",
    multiple=True,
    help="A nuisance that varies within a well: crowding, or a numeric column. Repeatable.",
)
@option(
    "--recipe",
    metavar="NAME",
    default=RECIPE_NAMES[0],
    show_default=True,
    help=f"Training configuration: {', '.join(RECIPE_NAMES)}.",
)
@option("--alpha", type=parse_alpha, metavar="X|auto", help="Weight of the invariance term.  [default: the recipe's]")
@option("--sampler", metavar="NAME", help=f"Minibatch sampler: {', '.join(SAMPLER_NAMES)}.  [default: the recipe's]")
@option("--encoder", metavar="NAME", help=f"Network: {', '.join(ENCODER_NAMES)}.  [default: the recipe's]")
@option(
    "--pretrained",
    metavar="MODEL",
    help="Add the frozen features of a Hugging Face model id or local directory, such as facebook/dinov2-small.",
)
@option(
    "--steps",
    type=int,
    help="Number of training steps; 0 fits the correction without a network.  "
    "[default: follows the number of cells, with early stopping]",
)
@option("--batch-size", type=int, help="Cells in a step; a multiple of 16.  [default: the recipe's]")
@option("--learning-rate", type=float, help="Learning rate of AdamW.  [default: the recipe's]")
@option("--seed", type=int, default=0, show_default=True, help="Seed of the split, the weights and the minibatches.")
@option("--compile/--no-compile", default=None, help="Use torch.compile.  [default: for long runs on a GPU]")
@options.scheduler
@options.out(DEFAULT_OUTPUTS["train"])
@options.device
@options.force
def run_train(**arguments: Any) -> None:
    """Train the batch correction, extracting the crops if necessary."""
    oc.train(**arguments)
