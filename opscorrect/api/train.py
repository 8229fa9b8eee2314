"""The `train` function."""

from collections.abc import Iterable, Mapping

from opscorrect.api.config import accept_config
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.datasets.images import Crops
from opscorrect.datasets.options import DesignOptions, Paths, ScreenOptions, Strings
from opscorrect.devices import choose_device
from opscorrect.paths import PathInput
from opscorrect.runs.run import Run
from opscorrect.training.pipeline import TrainingOptions, train_run


@accept_config("train")
def train(
    *,
    plates: Paths = None,
    crops: PathInput | Crops | None = None,
    cells: Paths = None,
    features: Paths = None,
    include: Strings = None,
    exclude: Strings = None,
    layout: str | None = None,
    pattern: str | None = None,
    column: Mapping[str, str] | Strings = None,
    library: PathInput | None = None,
    channels: str | Iterable[str | int] | None = None,
    channel_names: Strings = None,
    axes: Strings = None,
    masks: str | None = None,
    mask_neighbours: bool | None = None,
    query: str | None = None,
    crop: int | None = None,
    size: int | None = None,
    pixel_size: float | None = None,
    anonymous: bool | None = None,
    env: Strings = None,
    target: str | None = None,
    control: Strings = None,
    condition: str | None = None,
    plate_map: PathInput | None = None,
    annotations: Paths = None,
    keep: PathInput | None = None,
    recipe: str = "default",
    encoder: str | None = None,
    pretrained: PathInput | None = None,
    covariate: Strings = None,
    sampler: str | None = None,
    alpha: float | str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    compile: bool | None = None,
    scheduler: str | None = None,
    out: PathInput = DEFAULT_OUTPUTS["train"],
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Run:
    """Train the batch correction on a screen, and write the run to the directory `out`.

    Give the screen with one of `plates`, `crops` and `features`. An argument that takes several values also takes one.

    Parameters
    ----------
    plates
        OME-Zarr plates or their URLs, or directories of plates or TIFF files. Globs are expanded.
    crops
        A crop cache written by `ingest`, or crops that another tool extracted.
    cells
        The cell tables. By default they are searched for in and beside `plates`.
    features
        Tables or .h5ad files with one row of features for each cell, in place of images.
    include
        Globs of the columns of `features` to use. By default, all that measure morphology.
    exclude
        Globs of the columns of `features` to omit.
    layout
        Name of the pipeline that wrote the screen. By default it is detected.
    pattern
        File name pattern for an unknown layout, such as "{plate}/{well}_s{tile}_w{channel}.tif".
    column
        The table's column for each role, such as `{"gene": "gene_symbol"}`.
    library
        A table that gives the gene of each guide.
    channels
        Names or zero-based indices of the channels to use. By default, all.
    channel_names
        Names for channels that the files do not name, in file order.
    axes
        Axis order of files that do not declare it, such as "CYX" or "ZCYX".
    masks
        Name of a label image in a store, or a file name pattern. By default, the layout's masks.
    mask_neighbours
        Whether to blank the other cells in each crop.
    query
        A pandas query that selects the rows of the cell table to use.
    crop
        Side of the box around a cell, in image pixels. By default it follows the size or spacing of the cells.
    size
        Side of the network's input, in pixels. By default 32, or `crop` if that is smaller.
    pixel_size
        Micrometres per pixel in which `crop` is counted. By default, the most common value that the images declare.
    anonymous
        Whether to read a public bucket without credentials.
    env
        Columns that define a batch. The default, "well", groups by plate and well.
    target
        The column of the perturbation. By default, the gene column.
    control
        Names or globs of the negative controls. By default, the usual spellings of non-targeting.
    condition
        A column that differs between wells and is biology to keep, such as a drug.
    plate_map
        A table of columns for each well.
    annotations
        Tables of columns for each cell, such as cell classes.
    keep
        A list of the cells to train on and to profile. The others are only embedded.
    recipe
        Training configuration: "default", or "paper" for the published one.
    encoder
        Network: "filters", "small", "resnet18", "resnet50" or "densenet121". By default, the recipe's.
    pretrained
        A Hugging Face model id or a local directory, whose frozen features are added to the model's.
    covariate
        Nuisance variables that vary within a well: "crowding", or numeric columns.
    sampler
        How minibatches are drawn: "epochs", "genes", "wells" or "pid". By default, the recipe's.
    alpha
        Weight of the invariance term, or "auto". By default, the recipe's.
    steps
        Number of training steps; 0 fits the correction without a network. By default it follows the number of
        cells (0 for images of under 100,000), and training stops early if the network adds nothing on held-out cells.
    batch_size
        Cells in a training step; a multiple of 16.
    learning_rate
        Learning rate of AdamW.
    seed
        Seed of the held-out split, the initial weights and the minibatches. By default 0.
    compile
        Whether to use `torch.compile`. By default, for long runs on a GPU.
    scheduler
        Address of a Dask cluster that extracts the crops. By default, local threads do.
    out
        Output directory. The crop cache is created in its parent directory, unless a matching cache exists.
    device
        "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
    force
        Whether to replace an existing `out`.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Run
        The trained run. Pass it to `embed`.

    Raises
    ------
    InputError
        If the screen cannot be read, `env` is confounded with `target`, `out` would overwrite an input, or `out`
        holds a run with other inputs or settings and `force` is False.
    """
    arguments = locals()
    return train_run(
        ScreenOptions.from_arguments(arguments),
        DesignOptions.from_arguments(arguments).to_design(),
        TrainingOptions.from_arguments(arguments),
        out=out,
        device=choose_device(device),
        force=force,
    )
