"""The `embed` and `write_embeddings` functions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata

from opscorrect.api.config import accept_config
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.datasets.images import Crops
from opscorrect.datasets.options import DesignOptions, Paths, ScreenOptions, Strings
from opscorrect.devices import choose_device
from opscorrect.distributed import init_distributed
from opscorrect.errors import InputError
from opscorrect.inference.embed import embed_screen
from opscorrect.paths import PathInput, to_strings
from opscorrect.runs.run import open_run


@accept_config("embed")
def embed(
    run: PathInput = DEFAULT_OUTPUTS["train"],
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
    plate_map: PathInput | None = None,
    annotations: Paths = None,
    keep: PathInput | None = None,
    baseline: Strings = None,
    out: PathInput | None = None,
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> anndata.AnnData:
    """Embed a screen and return the result in memory. For a screen too large for that, use `write_embeddings`.

    Parameters
    ----------
    run
        A run, or the directory that `train` wrote.
    plates, crops, cells, features, library
        The location of a screen, as for `train`. By default, the training screen.
    include, exclude, layout, pattern, column, query, anonymous
        How to read its tables and files, as for `train`. The training screen keeps the run's `query`.
    channels, channel_names, axes, masks, mask_neighbours, crop, size, pixel_size
        How to extract its crops, as for `train`. By default, as the run did.
    env
        Columns of new data that vary only between batches and are technical, so that correction may remove them.
    plate_map, annotations, keep
        Tables to join to the cells, as for `train`. The training screen keeps those of the run.
    baseline
        Names of comparison methods, or "all". Each is stored as `obsm["X_<name>"]`.
    out
        An .h5ad file to write as well.
    device
        "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
    force
        Whether to replace an existing `out`.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    AnnData
        `X` and `obsm["X_zc"]` are the corrected embedding, `obsm["X_zs"]` is the embedding of the batch, and
        `obsm["X_raw"]` is the uncorrected baseline.

    Raises
    ------
    InputError
        If the screen does not match the run, the training screen has changed, `out` would overwrite an input, or
        `out` holds another result and `force` is False.
    """
    arguments = dict(locals())
    if out is None and init_distributed(choose_device(device)).size > 1:
        raise InputError("Under torchrun, give embed an `out` that every rank can read.")
    with TemporaryDirectory() as directory:
        arguments["out"] = out or Path(directory, DEFAULT_OUTPUTS["embed"])
        return anndata.read_h5ad(write_embeddings(**arguments))


@accept_config("embed")
def write_embeddings(
    run: PathInput = DEFAULT_OUTPUTS["train"],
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
    plate_map: PathInput | None = None,
    annotations: Paths = None,
    keep: PathInput | None = None,
    baseline: Strings = None,
    out: PathInput = DEFAULT_OUTPUTS["embed"],
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Path:
    """Embed a screen and stream the result to the .h5ad file `out`.

    Parameters
    ----------
    run, baseline, device, force, config, env, plate_map, annotations, keep
        As for `embed`.
    plates, crops, cells, features, library, include, exclude, layout, pattern, column, query, anonymous
        As for `embed`.
    channels, channel_names, axes, masks, mask_neighbours, crop, size, pixel_size
        As for `embed`.
    out
        The file to write.

    Returns
    -------
    Path
        The path of the file.

    Raises
    ------
    InputError
        If the screen does not match the run, the training screen has changed, `out` would overwrite an input, or
        `out` holds another result and `force` is False.
    """
    arguments = locals()
    return embed_screen(
        open_run(run),
        ScreenOptions.from_arguments(arguments),
        DesignOptions.from_arguments(arguments),
        baseline_names=to_strings(baseline),
        out=out,
        device=choose_device(device),
        force=force,
    )
