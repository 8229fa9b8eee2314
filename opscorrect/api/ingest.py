"""The `ingest` function."""

from collections.abc import Iterable, Mapping

from opscorrect.api.config import accept_config
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.datasets.images import Crops, open_crops
from opscorrect.datasets.ingest import write_cache
from opscorrect.datasets.options import Paths, ScreenOptions, Strings
from opscorrect.datasets.pending import PendingCrops
from opscorrect.datasets.resolve import log_summary, open_input
from opscorrect.errors import InputError
from opscorrect.paths import PathInput
from opscorrect.screen.source import Source


@accept_config("ingest")
def ingest(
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
    scheduler: str | None = None,
    out: PathInput = DEFAULT_OUTPUTS["ingest"],
    force: bool = False,
    config: PathInput | None = None,
) -> Crops:
    """Extract the crop of every cell into the directory `out`, and open it.

    Parameters
    ----------
    plates, crops, cells, features, library
        The location of the screen, as for `train`.
    include, exclude, layout, pattern, column, query, anonymous
        How to read its tables and files, as for `train`.
    channels, channel_names, axes, masks, mask_neighbours, crop, size, pixel_size
        How to extract its crops, as for `train`.
    scheduler
        Address of a Dask cluster that extracts the crops. By default, local threads do.
    out
        Directory of the crop cache.
    force
        Whether to replace an existing `out`.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Crops
        The crops and their cell table. Pass them to `train` as `crops`.

    Raises
    ------
    InputError
        If the screen cannot be read or has no images, `out` would overwrite an input, or `out` holds other crops and
        `force` is False.
    """
    options = ScreenOptions.from_arguments(locals())
    if options.features:
        raise InputError("A table of features has no crops to cut. Pass it to train as it is.")
    screen = open_input(options, Source())
    if not isinstance(screen, PendingCrops):
        raise InputError(f"{screen.path} was made by ingest. Pass it to train as it is.")
    log_summary(screen.describe_input())
    output = screen.create_output(out)
    if not output.is_up_to_date(force):
        write_cache(screen.plan, output, scheduler)
    cache = open_crops(out)
    cache.log_row_counts()
    return cache
