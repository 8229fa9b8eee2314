"""Validates the names given to `--baseline`, and computes those baselines."""

from collections.abc import Iterator, Sequence

import numpy as np

from opscorrect.baselines import BASELINES, FEATURE_BASELINES, BaselineContext
from opscorrect.baselines.linear import check_harmony
from opscorrect.baselines.table import fit_table_features
from opscorrect.cells.design import Design
from opscorrect.choices import BASELINE_NAMES
from opscorrect.datasets.dataset import Dataset
from opscorrect.errors import InputError, format_names

_UNTRAINED_NAMES = ("features", "by_well", "tvn", "harmony", "table")


def resolve_baseline_names(requested_names: Sequence[str], cell_count: int, images: bool) -> list[str]:
    """Expand `all`, and raise `InputError` for a baseline that cannot be computed, before any work starts."""
    unknown_names = set(requested_names) - {*BASELINE_NAMES, "all"}
    if unknown_names:
        choices = format_names(BASELINE_NAMES, len(BASELINE_NAMES))
        raise InputError(f"--baseline must be all or one of {choices}, not {min(unknown_names)}.")
    names = [name for name in requested_names if name != "all"]
    if "all" in requested_names:
        names = [*(BASELINES if images else FEATURE_BASELINES), *names]
    image_names = set(names) - set(FEATURE_BASELINES)
    if image_names and not images:
        raise InputError(
            f"--baseline {min(image_names)} needs images. For a feature table, use {format_names(FEATURE_BASELINES)}."
        )
    if "harmony" in names:
        check_harmony(cell_count)
    return list(dict.fromkeys(names))


def compute_baselines(
    names: list[str], context: BaselineContext, dataset: Dataset, design: Design
) -> tuple[list[str], Iterator[list[np.ndarray]]]:
    """Fit the baselines. Return their keys in `obsm`, and an iterator over blocks of their rows."""
    trained_names = [name for name in names if name not in _UNTRAINED_NAMES]
    if trained_names and not context.is_training.any():
        raise InputError(
            f'--baseline {trained_names[0]} is trained on cells with split="train", but 0 of {len(dataset.cells):,} '
            f"input cells have it. Include the training plates, or use one of {format_names(_UNTRAINED_NAMES)}."
        )
    if "tvn" in names and not (context.labels.is_control & context.labels.is_usable).any():
        raise InputError("--baseline tvn needs controls, and the input has none. Name them with train --control.")
    embedders = [
        fit_table_features(context, dataset, design.columns) if name == "table" else BASELINES[name](context)
        for name in names
    ]
    return [f"X_{name}" for name in names], context.embed_all_cells(embedders) if embedders else iter(())
