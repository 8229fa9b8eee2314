"""The options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from click import option

from opscorrect.choices import DEFAULT_OUTPUTS, DEFAULT_SIZE, LAYOUT_NAMES
from opscorrect.keys import ROLES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combine_options(*decorators: Decorator) -> Decorator:
    """Combine option decorators into one, keeping their order in the help text."""
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def out(default: str) -> Decorator:
    """Create the `--out` option."""
    return option("--out", metavar="PATH", default=default, show_default=True, help="The path to write.")


force = option("--force", is_flag=True, help="Replace an existing output. An input is never replaced.")
scheduler = option(
    "--scheduler", metavar="ADDRESS", help="A running Dask cluster that extracts the crops.  [default: local threads]"
)
device = option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
run = option(
    "--run", metavar="PATH", default=DEFAULT_OUTPUTS["train"], show_default=True, help="A directory written by train."
)

screen = combine_options(
    option(
        "--plates",
        metavar="PATH",
        multiple=True,
        help="An OME-Zarr plate or its URL, or a directory of plates or TIFF files. Repeatable; takes globs.",
    ),
    option(
        "--crops",
        metavar="PATH",
        help="In place of --plates: a directory written by ingest, or crops that another tool extracted.",
    ),
    option(
        "--features",
        metavar="PATH",
        multiple=True,
        help="In place of images: a table or .h5ad with a row for each cell. Repeatable; takes globs.",
    ),
    option(
        "--include",
        metavar="GLOB",
        multiple=True,
        help="Columns of --features to use. Repeatable.  [default: all that measure morphology]",
    ),
    option("--exclude", metavar="GLOB", multiple=True, help="Columns of --features to omit. Repeatable."),
    option(
        "--cells",
        metavar="PATH",
        multiple=True,
        help="Cell table: Parquet, CSV, TSV, Excel or .h5ad. Repeatable; takes globs.  "
        "[default: found in or beside the plates]",
    ),
    option(
        "--layout",
        metavar="NAME",
        help=f"The pipeline that wrote the screen: {', '.join(LAYOUT_NAMES)}.  [default: detected]",
    ),
    option(
        "--pattern", help="File names, such as '{plate}/{well}_s{tile}_w{channel}.tif', if no known layout matches."
    ),
    option(
        "--column",
        metavar="ROLE=NAME",
        multiple=True,
        help=f"The table's column for a role. Repeatable. Roles: {' '.join(ROLES)}.",
    ),
    option("--library", metavar="FILE", help="A table that gives the gene of each guide."),
    option(
        "--channels",
        metavar="LIST",
        multiple=True,
        help="The channels to use: names, or indices from 0, separated by commas.  [default: all]",
    ),
    option(
        "--channel-names",
        metavar="LIST",
        multiple=True,
        help="Names for channels that the files do not name, in file order, separated by commas.",
    ),
    option(
        "--axes", multiple=True, help="The axes of files that do not declare them, such as CYX or ZCYX. Repeatable."
    ),
    option(
        "--masks",
        help="The name of a label image in a store, a file name pattern, or none.  [default: the layout's masks]",
    ),
    option("--mask-neighbours", is_flag=True, default=None, help="Blank the other cells in each crop."),
    option("--query", help="Keep only the rows that a pandas query selects, such as 'area > 100'."),
    option(
        "--crop", type=int, help="Side of the box in image pixels.  [default: from the size or spacing of the cells]"
    ),
    option(
        "--size", type=int, help=f"Side of the network's input.  [default: {DEFAULT_SIZE}, or the box if it is smaller]"
    ),
    option(
        "--pixel-size",
        type=float,
        metavar="UM",
        help="Micrometres per pixel in which --crop is counted.  [default: the most common that the images declare]",
    ),
    option("--anonymous", is_flag=True, default=None, help="Read a public bucket without credentials."),
)

annotations = combine_options(
    option("--plate-map", metavar="FILE", help="A table of columns for each well."),
    option(
        "--annotations",
        metavar="FILE",
        multiple=True,
        help="A table of columns for each cell, such as classes. Repeatable.",
    ),
    option("--keep", metavar="FILE", help="The cells to train on and to profile; the others are only embedded."),
)

labels = combine_options(
    option(
        "--env",
        metavar="COLUMN",
        multiple=True,
        help="The column that defines a batch; 'well' means plate and well. Repeatable.  [default: well]",
    ),
    option("--target", metavar="COLUMN", help="The column of the perturbation.  [default: the gene column]"),
    option(
        "--control",
        multiple=True,
        help="Name or glob of the negative controls. Repeatable.  [default: the usual spellings of non-targeting]",
    ),
)

design = combine_options(
    labels,
    option(
        "--condition",
        metavar="COLUMN",
        help="A difference between wells that is biology, such as a drug, and must be kept.",
    ),
    annotations,
)
