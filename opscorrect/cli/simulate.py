"""The `simulate` command."""

from typing import Any

import click
from click import option

import opscorrect as oc
from opscorrect.cli import options


@click.command("simulate")
@option("--out", metavar="PATH", required=True, help="Output directory.")
@option("--cells", type=int, help="Number of cells in the screen.  [default: 60000]")
@option("--genes", type=int, help="Number of targeted genes.  [default: 150]")
@option("--guides", type=int, help="Number of guides for each gene.  [default: 4]")
@option("--plates", type=int, help="Number of plates.  [default: 1]")
@option("--wells", type=int, help="Number of wells on each plate.  [default: 12]")
@option(
    "--gene-effect",
    type=float,
    help="Length of a typical gene's shift, in cell-to-cell standard deviations.  [default: 1]",
)
@option(
    "--structure-share",
    type=float,
    help="Share of a gene's squared shift that is on small structures; 0 draws none.  [default: 0.25]",
)
@option(
    "--min-penetrance",
    type=float,
    help="Each gene's fraction of responding cells is uniform from this to 1.  [default: 1]",
)
@option(
    "--guide-quirk", type=float, help="Standard deviation of the guide-specific effect on each trait.  [default: 0.04]"
)
@option("--well-effect", type=float, help="Multiplies every batch effect of wells and plates.  [default: 1]")
@option(
    "--optics-effect",
    type=float,
    help="Multiplies the wells' differences in blur, gamma, bleed-through and noise.  [default: 1]",
)
@option(
    "--tile-effect", type=float, help="Multiplies the tiles' differences in lamp intensity and focus.  [default: 1]"
)
@option(
    "--vignetting",
    type=float,
    help="Fraction of the illumination that is lost in the corners of a tile.  [default: 0.25]",
)
@option(
    "--drug-effect", type=float, help="If above 0, the length of a drug's shift of every second well.  [default: 0]"
)
@option(
    "--interaction-effect",
    type=float,
    help="Length of a gene-by-drug interaction, relative to the gene effect.  [default: 1.5]",
)
@option(
    "--reversal-share",
    type=float,
    help="Share of the interacting active genes whose effect the drug reverses.  [default: 0]",
)
@option(
    "--class-effect",
    type=float,
    help="If above 0, the increase in the log odds of mitosis that some genes cause.  [default: 0]",
)
@option(
    "--arm-effect",
    type=float,
    help="If above 0, the length of the shift shared by cuts on one chromosome arm.  [default: 0]",
)
@option("--confounding", type=float, help="0 puts every gene in every well; 1 makes two sub-libraries.  [default: 0]")
@option("--tile-size", type=int, help="Side of a tile in pixels.  [default: up to 1024]")
@option("--cell-size", type=float, help="Diameter of a typical cell in pixels.  [default: 26]")
@option("--format", metavar="NAME", help="zarr (NGFF 0.5), zarr2 (NGFF 0.4) or tiff.  [default: zarr]")
@option("--seed", type=int, help="Random seed.  [default: 0]")
@options.force
def run_simulate(**arguments: Any) -> None:
    """Write a simulated screen and its ground truth."""
    oc.simulate(**{name: value for name, value in arguments.items() if value is not None})
