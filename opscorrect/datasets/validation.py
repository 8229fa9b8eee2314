"""Checks that correcting a screen would not remove its biology. `train` and `inspect` share them."""

import numpy as np
import pandas as pd

from opscorrect.cells.confounding import check_design
from opscorrect.cells.design import Design, apply_design, is_usable
from opscorrect.cells.leakage import check_label_leakage
from opscorrect.datasets.features import FeatureDataset
from opscorrect.datasets.resolve import ScreenInput
from opscorrect.errors import InputError, format_names

_MAX_LEAKAGE_VALUE_COUNT = 50_000_000
_MAX_LEAKAGE_CELL_COUNT = 200_000


def apply_training_design(screen: ScreenInput, design: Design) -> tuple[pd.DataFrame, dict[str, str]]:
    """Apply `design` to the cells of `screen`, and return them with a description of the design by topic.

    Raises `InputError` if the cells cannot be trained on.
    """
    cells = apply_design(screen.cells, screen.aliases, design, training=True)
    summary = review_design(screen, cells, design)
    if "Refused" in summary:
        raise InputError(summary["Refused"])
    return cells, summary


def review_design(screen: ScreenInput, cells: pd.DataFrame, design: Design) -> dict[str, str]:
    """Describe the design of `cells` by topic. The topic "Refused" gives the reason why they cannot be trained on."""
    confounding = check_design(cells, screen.aliases, design)
    summary = {"Controls": _describe_controls(cells), "Confounding": str(confounding)}
    if confounding.error:
        summary["Refused"] = confounding.error
    elif isinstance(screen, FeatureDataset):
        row_count = min(_MAX_LEAKAGE_VALUE_COUNT // len(screen.channels), _MAX_LEAKAGE_CELL_COUNT)
        rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_usable(cells)))[:row_count])
        try:
            check_label_leakage(screen.values[rows], screen.channels, cells[["gene", "guide"]].iloc[rows])
        except InputError as error:
            summary["Refused"] = str(error)
    return summary


def _describe_controls(cells: pd.DataFrame) -> str:
    controls = cells.loc[cells["is_control"], ["gene", "env"]]
    text = f"{format_names(controls['gene'].unique(), 3)} ({len(controls):,} cells)"
    envs_without_controls = sorted(set(cells["env"].unique()) - set(controls["env"].unique()))
    if envs_without_controls and len(controls):
        text += f"; none in {format_names(envs_without_controls, 4)}"
    return text
