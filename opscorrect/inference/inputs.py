"""Selects the screen that a run is applied to: its training screen, or a new one that must match it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opscorrect.cells.confounding import check_new_environments
from opscorrect.cells.design import Design, apply_design
from opscorrect.datasets.dataset import Dataset
from opscorrect.datasets.images import Crops, open_crops
from opscorrect.datasets.options import DesignOptions, ScreenOptions, format_option
from opscorrect.datasets.pending import PendingCrops
from opscorrect.datasets.resolve import (
    ScreenInput,
    check_cache_current,
    find_cache,
    load_dataset,
    log_summary,
    open_input,
    open_source,
)
from opscorrect.distributed import SINGLE_PROCESS, DistributedContext
from opscorrect.errors import InputError, format_names
from opscorrect.io.images import has_channel_names
from opscorrect.outputs import find_manifest
from opscorrect.outputs.dependencies import has_changed, locate_dependencies, locate_settings
from opscorrect.progress import log
from opscorrect.runs.run import SPLITS, Run
from opscorrect.screen.source import Source, check_same_scale, from_json


def get_run_source(run: Run) -> Source:
    """Return the options that the training screen was read with, with current paths."""
    return from_json(Source, locate_settings(run.manifest, "source", run.path))


def get_run_design(run: Run) -> Design:
    """Return the experimental design of the training screen, with current paths."""
    return from_json(Design, locate_settings(run.manifest, "design", run.path))


def open_screen_to_embed(
    run: Run, options: ScreenOptions, design_options: DesignOptions, ranks: DistributedContext
) -> tuple[ScreenInput, Design]:
    """Open the screen that `options` name, by default the training screen, and return it with its design.

    The training screen keeps the run's query and tables, also when it is named again. `design_options.env` does not
    change the environments: it names columns of new data that are batch variables, and may be corrected with them.
    """
    screen, run_design, is_training_screen = _select_screen(run, options, design_options, ranks)
    design = replace(design_options, env=None).to_design(run_design)
    has_new_columns = not is_training_screen or design_options.plate_map or design_options.annotations
    if has_new_columns or isinstance(screen, PendingCrops):  # An invalid design is refused before crops are extracted.
        cells = apply_design(screen.cells, screen.aliases, design, training=False)
        if has_new_columns:
            check_new_environments(cells, screen.aliases, design, batch_columns=design_options.env or ())
    return screen, design


def _select_screen(
    run: Run, options: ScreenOptions, design_options: DesignOptions, ranks: DistributedContext
) -> tuple[ScreenInput, Design, bool]:
    """Return the screen, the parts of the run's design that apply to it, and whether it is the training screen."""
    design = get_run_design(run)
    if not options.names_screen:
        other_options = options.get_set_values().keys() - {"query"}
        if other_options:
            raise InputError(
                f"{format_option(min(other_options))} describes new plates, so it needs --plates or --crops."
            )
        return open_training_screen(run, ranks).where(options.query), design, True

    source = get_run_source(run)
    cache = find_cache(options)
    if cache is not None:
        options = replace(options, crops=cache)
    named_paths = _identify_screen(cache.source if cache else options.to_source(source))
    training_paths = _identify_screen(source)
    applied_query = cache.source.query if cache else None
    queries = [query for query in (source.query, run.manifest["crops"]["query"]) if query and query != applied_query]
    query = " and ".join(f"({query})" for query in queries) if len(queries) > 1 else next(iter(queries), None)
    is_table_only = not (options.plates or options.crops or options.features)
    is_training_screen = named_paths <= training_paths or (
        is_table_only and bool(source.plates) and not source.ready_cut
    )
    if is_training_screen:
        options = _inherit_training_options(options, source, query, is_table_only)
    else:
        is_unspecified = (query and options.query is None) or (design.keep and not design_options.keep)
        if named_paths & training_paths and is_unspecified:
            raise InputError(
                "These inputs mix the training screen with new data, and the run's --query or --keep may not apply to "
                "the new cells. Pass those options again (--query '' selects all), or embed the new data separately."
            )
        design = replace(design, plate_map=None, annotations=(), keep=None)
        source = replace(source, layout=None)
    return _open_named_screen(run, options, source), design, is_training_screen


def _identify_screen(source: Source) -> set[Path]:
    return {Path(path).resolve() for path in source.features or source.plates or source.cells}


def _inherit_training_options(
    options: ScreenOptions, source: Source, query: str | None, is_table_only: bool
) -> ScreenOptions:
    if query and options.query is None:
        log.info(f"This is the training screen, so the run's --query applies: {query}. --query '' selects all cells.")
        options = replace(options, query=query)
    if is_table_only:
        return replace(options, plates=source.plates or None)
    is_whole_screen = options.plates and len(options.plates) == len(source.plates)
    if is_whole_screen and not options.cells and all(Path(path).exists() for path in source.cells):
        return replace(options, cells=source.cells or None)
    return options


def open_training_screen(run: Run, ranks: DistributedContext = SINGLE_PROCESS) -> Dataset:
    """Open the dataset that `run` was trained on, extracting its crops again if the cache was deleted.

    Raises `InputError` if the screen has changed since training.
    """
    source = get_run_source(run)
    stored = run.manifest["crops"]
    if source.features:
        missing_paths = [path for path in source.features if not Path(path).exists()]
        if missing_paths:
            raise InputError(f"The run's table {missing_paths[0]} does not exist. Name its new path with --features.")
        dataset = load_dataset(open_source(source, run.manifest["channels"]), run.path)
        if dataset.key != stored["key"]:
            raise _create_changed_error(source.features, "--features")
        return dataset

    dependencies = [entry for entry in locate_dependencies(run.manifest, run.path) if "content" in entry]
    changed = list(filter(has_changed, dependencies))
    changed_paths = [dependency["path"] for dependency in changed]
    crops = None if changed else _find_training_cache(run)
    if crops is not None:
        if dependencies:
            return replace(crops, source=source, dependencies=dependencies)
        check_cache_current(crops)
        return crops
    try:
        screen = PendingCrops(source)
    except (InputError, OSError) as error:
        cause = f"{format_names(changed_paths, 3)} changed" if changed else f"{stored['paths'][-1]} is missing"
        raise InputError(
            f"{cause}, and the run's crops cannot be cut again. Name the screen with --plates or --crops. {error}"
        ) from error
    has_changed_table = any("members" not in dependency for dependency in changed)
    if has_changed_table and not stored["query"] and screen.key != stored["key"]:
        raise _create_changed_error(changed_paths, "--plates")
    if changed:
        log.info(f"{format_names(changed_paths, 3)} was written after training, so the crops are compared.")
    crops = screen.extract(run.path, ranks).where(stored["query"])
    # A copy of the images has other modification times, and so another key, but the same pixels.
    can_compare_pixels = bool(dependencies) and not has_changed_table
    if crops.key != stored["key"] and not (can_compare_pixels and _has_training_pixels(run, crops)):
        raise _create_changed_error(changed_paths or source.plates, "--plates")
    return crops


def _find_training_cache(run: Run) -> Crops | None:
    stored = run.manifest["crops"]
    for path in stored["paths"]:
        directory = (run.path / path).resolve()
        if (find_manifest(directory) or {}).get("kind") == "crops":
            crops = open_crops(directory).where(stored["query"])
            if crops.key == stored["key"]:
                return crops
    return None


def _has_training_pixels(run: Run, crops: Crops) -> bool:
    splits = run.look_up_cells(crops.compute_signatures()).split
    return bool((splits != SPLITS.index("new")).all())


def _create_changed_error(paths: Sequence[str], option: str) -> InputError:
    return InputError(
        f"{format_names(paths, 3)} changed after training. Train again with --force or, to embed the changed screen "
        f"with this run, name it with {option}."
    )


def _open_named_screen(run: Run, options: ScreenOptions, source: Source) -> ScreenInput:
    if bool(source.features) != bool(options.features):
        hint = "a table: use --features" if source.features else "images: use --plates or --crops"
        raise InputError(f"The run was trained on {hint}.")
    if options.include or options.exclude:
        raise InputError("The run has chosen its columns already, so --include and --exclude cannot apply.")
    channels = run.manifest["channels"]
    defaults = replace(source, query=None)
    if not source.features:
        defaults = replace(defaults, crop=run.manifest["crop"], size=run.manifest["size"])
    screen = open_input(options, defaults, channel_order=channels)
    log_summary(screen.describe_input())
    if isinstance(screen, Crops | PendingCrops):
        _check_same_channels(channels, screen.channels, is_explicit=options.channels is not None)
        _check_same_geometry(defaults, screen, is_crop_explicit=options.crop is not None)
    return screen


def _check_same_geometry(source: Source, screen: Crops | PendingCrops, *, is_crop_explicit: bool) -> None:
    if screen.size != source.size or (screen.crop != source.crop and not is_crop_explicit):
        raise InputError(
            f"The run takes crops of {source.crop} pixels as {source.size}, not {screen.crop} as {screen.size}. "
            f"Use --crop {source.crop} --size {source.size}."
        )
    if screen.source.mask_neighbours != source.mask_neighbours:
        raise InputError("These crops and the run's differ in --mask-neighbours. Use the same setting for both.")
    if isinstance(screen, Crops):
        check_same_scale(source, screen.source)


def _check_same_channels(expected: list[str], actual: list[str], *, is_explicit: bool) -> None:
    if len(actual) != len(expected):
        raise InputError(
            f"The run was trained on {len(expected)} channels ({format_names(expected)}), and these images have "
            f"{len(actual)} ({format_names(actual)}). Choose the matching ones with --channels."
        )
    if actual == expected or not (has_channel_names(expected) and has_channel_names(actual)):
        return
    has_same_order = all(name == other for name, other in zip(expected, actual, strict=True) if other in expected)
    if not (has_same_order and is_explicit):
        raise InputError(
            f"The run was trained on the channels {format_names(expected)}, and these images have "
            f"{format_names(actual)}. If they are the same stains, list them in that order with --channels."
        )
