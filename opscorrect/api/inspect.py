"""The `inspect` function."""

from collections.abc import Iterable, Mapping

from opscorrect.api.config import accept_config
from opscorrect.api.inspection import Inspection, inspect_screen
from opscorrect.datasets.images import Crops
from opscorrect.datasets.options import DesignOptions, Paths, ScreenOptions, Strings
from opscorrect.datasets.resolve import open_input
from opscorrect.devices import choose_device
from opscorrect.paths import PathInput
from opscorrect.screen.source import Source


@accept_config("inspect")
def inspect(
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
    out: PathInput | None = None,
    device: str | None = None,
    config: PathInput | None = None,
) -> Inspection:
    """Report how a screen is interpreted, and which rows `train` would use, reading only a few of its images.

    Parameters
    ----------
    plates, crops, cells, features, library
        The location of the screen, as for `train`.
    include, exclude, layout, pattern, column, query, anonymous
        How to read its tables and files, as for `train`.
    channels, channel_names, axes, masks, mask_neighbours, crop, size, pixel_size
        How to extract its crops, as for `train`.
    env, target, control, condition, plate_map, annotations, keep
        The experimental design, as for `train`. A design that `train` would refuse is reported under "Refused".
    out
        A directory for the tables and a contact sheet of crops. An earlier inspection there is replaced.
    device
        The device for which times are estimated: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Inspection
        The summary, the cell counts and the rows that are left out.

    Raises
    ------
    InputError
        If the screen cannot be read, or `out` would overwrite an input.
    """
    arguments = dict(locals())
    torch_device = choose_device(device)
    design = DesignOptions.from_arguments(arguments).to_design()
    screen = open_input(ScreenOptions.from_arguments(arguments), Source(), label_columns=design.columns)
    return inspect_screen(screen, design, torch_device, out)
