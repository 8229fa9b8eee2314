"""Reading and writing of a run's tensors, and the mapping between their Python names and their stored keys."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from opscorrect.errors import wrap_read_errors

DAMAGED_RUN_HINT = "The run is damaged: train again with --force."

STORED_KEYS = {
    "model": {
        "content_backbone": "content_trunk",
        "style_backbone": "style_trunk",
        "initial_projection": "start",
        "origin": "centre",
        "projection": "axes",
    },
    "calibration": {"mean": "centre", "std": "spread"},
}
"""For each group, the stored key of each Python name that differs from it. Stored keys never change.

A name is a dataclass field, or the first component of a path in a `state_dict`.
"""

ArrayGroups = Mapping[str, Mapping[str, Tensor | np.ndarray]]


def _translate_name(name: str, translations: Mapping[str, str]) -> str:
    first, separator, rest = name.partition(".")
    return translations.get(first, first) + separator + rest


def save_arrays(path: Path, groups: ArrayGroups) -> None:
    """Replace the file `path` atomically. Each array is stored under the key `group/name`."""
    tensors = {}
    for group, arrays in groups.items():
        for name, array in arrays.items():
            key = f"{group}/{_translate_name(name, STORED_KEYS.get(group, {}))}"
            tensors[key] = torch.as_tensor(array).detach().cpu().contiguous().clone()
    temporary_path = path.with_suffix(".writing")
    with temporary_path.open("wb") as file:
        file.write(save(tensors))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def load_array_groups(path: Path) -> dict[str, dict[str, Tensor]]:
    """Read the arrays of every group, by their Python names."""
    groups: dict[str, dict[str, Tensor]] = {}
    with wrap_read_errors(path, DAMAGED_RUN_HINT):
        for key, tensor in load_file(path).items():
            group, _, stored_name = key.partition("/")
            python_names = {stored: name for name, stored in STORED_KEYS.get(group, {}).items()}
            groups.setdefault(group, {})[_translate_name(stored_name, python_names)] = tensor
    return groups


def load_arrays(path: Path, group: str) -> dict[str, Tensor]:
    """Read the arrays of one group, by their Python names."""
    return load_array_groups(path).get(group, {})
