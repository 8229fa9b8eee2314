"""Migration of the manifest and arrays of an earlier release's run, which then gives the same embeddings."""

import torch
from torch import Tensor
from torch.nn import functional as F

from opscorrect.model.default import DefaultSCBD
from opscorrect.model.scbd import DIMENSIONS, SCBD
from opscorrect.outputs import Manifest

_ADDED_RECIPE_FIELDS = {
    "early_stopping": False,
    "covariates": [],
    "pretrained": None,
    "architecture": 1,
    "filter_count": 0,
}
"""The implicit value of each field of `Recipe` in the runs that do not store it."""


def migrate_manifest(manifest: Manifest) -> Manifest:
    """Add the entries that the run's release did not store. `format` keeps its stored value."""
    return {"contrasted": "targets"} | manifest | {"recipe": _ADDED_RECIPE_FIELDS | manifest["recipe"]}


def migrate_format_1(groups: dict[str, dict[str, Tensor]], model: SCBD) -> None:
    """Add the texture features and the read-out that format 1 lacks, so that the head's output passes unchanged."""
    if not isinstance(model, DefaultSCBD):
        return

    def pad_columns(values: Tensor, fill_value: float = 0) -> Tensor:
        return F.pad(values, (0, model.feature_count - values.shape[1]), value=fill_value)

    state = {name: value for name, value in groups["model"].items() if not name.startswith("regression.")}
    state["content_head.0.weight"] = pad_columns(state["content_head.0.weight"])
    state["initial_projection"] = torch.zeros_like(model.initial_projection)
    state["origin"] = torch.zeros_like(model.origin)
    state["projection"] = F.pad(torch.eye(DIMENSIONS), (0, 0, model.fixed_count, 0))
    groups["model"] = state
    for name, fill_value in (("mean", 0), ("std", 1), ("gain", 1), ("shift", 0)):
        groups["calibration"][name] = pad_columns(groups["calibration"][name], fill_value)
    groups["described"] = {name: pad_columns(value) for name, value in groups["described"].items()}
