"""Opens the screen that the options name: images, a crop cache or a feature table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from opscorrect.cells.identity import hash_cell_ids
from opscorrect.datasets.dataset import Dataset
from opscorrect.datasets.features import open_features
from opscorrect.datasets.images import Crops, open_crops
from opscorrect.datasets.options import ScreenOptions, format_option
from opscorrect.datasets.pending import PendingCrops
from opscorrect.distributed import SINGLE_PROCESS, DistributedContext
from opscorrect.errors import InputError, format_names
from opscorrect.outputs import check_inputs_current, find_manifest
from opscorrect.progress import log
from opscorrect.screen.screen import open_screen
from opscorrect.screen.source import Source

ScreenInput = Dataset | PendingCrops
"""A screen whose cell table is read. `load_dataset` makes its values available."""

_FEATURE_ONLY_OPTIONS = {"include", "exclude"}
_FEATURE_OPTIONS = {"features", "column", "library", "query", *_FEATURE_ONLY_OPTIONS}


def open_source(source: Source, channel_order: Sequence[str] = ()) -> ScreenInput:
    """Open the feature tables or the images of `source`."""
    if not source.features:
        return PendingCrops(source, channel_order)
    dataset = open_features(source, channel_order)
    dataset.log_row_counts()
    return dataset


def open_input(
    options: ScreenOptions, defaults: Source, *, channel_order: Sequence[str] = (), label_columns: Iterable[str] = ()
) -> ScreenInput:
    """Open the screen that `options` name. `defaults` fills the unset options."""
    _check_option_combination(options)
    cache = find_cache(options)
    if cache is None:
        return open_source(options.to_source(defaults, label_columns), channel_order)
    _check_cache_options(options, cache)
    check_cache_current(cache)
    return cache if options.query == cache.source.query else cache.where(options.query)


def load_dataset(
    screen: ScreenInput, beside: Path, ranks: DistributedContext = SINGLE_PROCESS, scheduler: str | None = None
) -> Dataset:
    """Return the dataset of `screen`. Crops that have no cache yet are extracted beside the path `beside`."""
    return screen.extract(beside, ranks, scheduler) if isinstance(screen, PendingCrops) else screen


def list_input_paths(screen: ScreenInput) -> list[object]:
    """List the paths that an output made from `screen` must not overwrite."""
    source = screen.source
    cache_path = screen.path if isinstance(screen, Crops) else None
    return [*source.plates, *source.cells, *source.features, source.library, cache_path]


def log_summary(summary: Mapping[str, str]) -> None:
    """Log the text of each topic of `summary`."""
    for topic, text in summary.items():
        log.info(f"{topic}: {text}")


def find_cache(options: ScreenOptions) -> Crops | None:
    """Open `options.crops` if it is a crop cache, as opposed to crops that another tool extracted."""
    if options.crops is None or isinstance(options.crops, Crops):
        return options.crops
    path = Path(options.crops[0])
    return open_crops(path) if len(options.crops) == 1 and find_manifest(path) else None


def check_cache_current(cache: Crops) -> None:
    """Raise `InputError` if the tables or the images have changed since `cache` was written."""
    manifest = find_manifest(cache.path) or {}
    if "dependencies" in manifest:
        check_inputs_current([cache.path])
        return
    # Releases before 0.3 recorded no state of the inputs, so the labels themselves are compared.
    try:
        current_cells = open_screen(cache.source).cells
    except (InputError, OSError):
        return
    if not _index_labels(cache.cells).isin(_index_labels(current_cells)).all():
        raise InputError(
            f"{cache.path} is out of date: {format_names(manifest['tables'], 3)} changed after it was written. "
            "Run opscorrect ingest again with --force."
        )


def _index_labels(cells: pd.DataFrame) -> pd.Index:
    labels = cells[["gene", "guide"]].assign(cell_id=hash_cell_ids(cells))
    return pd.Index(pd.util.hash_pandas_object(labels, index=False))


def _check_option_combination(options: ScreenOptions) -> None:
    names = options.get_set_values().keys()
    if options.features:
        image_options = names - _FEATURE_OPTIONS
        if image_options:
            raise InputError(f"{format_option(min(image_options))} is for images, so it cannot go with --features.")
    elif names & _FEATURE_ONLY_OPTIONS:
        name = min(names & _FEATURE_ONLY_OPTIONS)
        raise InputError(f"{format_option(name)} chooses among the columns of --features, which was not given.")
    elif {"plates", "crops"} <= names or not options.names_screen:
        raise InputError(
            "Give the screen with one of --plates (images), --crops (made by ingest) or --features (a table)."
        )


def _check_cache_options(options: ScreenOptions, cache: Crops) -> None:
    compatible_values = {"crop": cache.crop, "size": cache.size}
    conflicts = [
        format_option(name)
        for name, value in options.get_set_values().items()
        if name not in ("crops", "query") and value != compatible_values.get(name, False)
    ]
    if conflicts:
        raise InputError(
            f"{cache.path} is cut already, so {format_names(sorted(conflicts))} cannot apply. "
            "Pass that to ingest, or use --plates."
        )
