"""The run directory: settings as JSON and arrays as safetensors, so that opening a run executes no code."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from opscorrect.correction.alignment import Alignment
from opscorrect.correction.calibration import Reference
from opscorrect.correction.corrector import Corrections, CovariateDesign
from opscorrect.correction.effects import Effects
from opscorrect.correction.local import LocalEffects
from opscorrect.errors import InputError, wrap_read_errors
from opscorrect.model.default import DefaultSCBD
from opscorrect.model.pretrained import load_pretrained_encoder
from opscorrect.model.scbd import SCBD, Calibration
from opscorrect.outputs import Manifest, compute_file_digest, read_manifest
from opscorrect.paths import PathInput
from opscorrect.runs.migration import migrate_format_1, migrate_manifest
from opscorrect.runs.recipes import Recipe
from opscorrect.runs.storage import DAMAGED_RUN_HINT, load_array_groups, load_arrays, save_arrays
from opscorrect.stats.pca import PrincipalComponents

WEIGHTS = "weights.safetensors"
CELLS = "cells.safetensors"
HISTORY = "history.csv"
FEATURES = "features.npy"
"""The feature cache. Only some runs have one, and it may be deleted."""
ENTRIES = (WEIGHTS, CELLS, HISTORY)
SPLITS = ("train", "held_out", "new")

Record = TypeVar("Record")


@dataclass(frozen=True)
class FittedModel:
    """Everything that embedding needs. The paper recipe and runs of formats 1 and 2 have no `corrections`."""

    model: SCBD
    calibration: Calibration
    reference: Reference
    components: PrincipalComponents
    pretrained_components: PrincipalComponents | None = None
    corrections: Corrections | None = None

    def export_arrays(self) -> dict[str, dict[str, Tensor | np.ndarray]]:
        """Return the arrays to store, by the stored name of their group."""
        records: dict[str, Any] = {
            "pixels": self.reference.pixels,
            "described": self.reference.features,
            "components": self.components,
            "pretrained": self.pretrained_components,
        }
        if self.corrections:
            records["design"] = self.corrections.design
            records["design_effects"] = self.corrections.design_effects
            records["local"] = self.corrections.local
            records["alignment"] = self.corrections.alignment
        groups: dict[str, dict[str, Tensor | np.ndarray]] = {
            group: {field.name: np.ascontiguousarray(getattr(record, field.name)) for field in fields(record)}
            for group, record in records.items()
            if record
        }
        return groups | {"model": self.model.state_dict(), "calibration": self.calibration._asdict()}

    @classmethod
    def load(cls, path: Path, model: SCBD, device: torch.device, version: int | None = None) -> "FittedModel":
        """Load the file `path` into an untrained `model`. `version` is its run format, by default the current one."""
        groups = load_array_groups(path)

        def build_record(record_type: type[Record], group: str) -> Record:
            return record_type(**{name: value.numpy() for name, value in groups[group].items()})

        with wrap_read_errors(path, DAMAGED_RUN_HINT):
            if version == 1:
                migrate_format_1(groups, model)
            model.load_state_dict(groups["model"])
            if isinstance(model, DefaultSCBD):
                model.uses_network = bool(groups["model"]["projection"][model.fixed_count :].any())
            corrections = None
            if "local" in groups:
                corrections = Corrections(
                    build_record(CovariateDesign, "design"),
                    build_record(Effects, "design_effects"),
                    build_record(LocalEffects, "local"),
                    build_record(Alignment, "alignment"),
                )
            return cls(
                model,
                Calibration(**{name: value.to(device) for name, value in groups["calibration"].items()}),
                Reference(build_record(Effects, "pixels"), build_record(Effects, "described")),
                build_record(PrincipalComponents, "components"),
                build_record(PrincipalComponents, "pretrained") if "pretrained" in groups else None,
                corrections,
            )


class RecognizedCells(NamedTuple):
    """What a run stores about each cell of a screen. All but `split` are -1 for a cell that it has not seen."""

    split: np.ndarray
    """An index into `SPLITS`."""
    env: np.ndarray
    tile: np.ndarray
    row: np.ndarray
    """The cell's row in the feature cache."""


@dataclass(frozen=True)
class Run:
    """A trained model on disk. It can be passed wherever its path can.

    Attributes
    ----------
    path
        The run directory.
    manifest
        The content of its `opscorrect.json`.
    """

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.recipe})"

    @property
    def recipe(self) -> Recipe:
        """The settings that the run was trained with."""
        settings = {field.name: self.manifest["recipe"][field.name] for field in fields(Recipe)}
        settings["covariates"] = tuple(settings["covariates"])
        return Recipe(**settings)

    @property
    def history(self) -> pd.DataFrame:
        """The mean of each loss term since the previous row, and the held-out scores at the end of each stage."""
        return pd.read_csv(self.path / HISTORY)

    @property
    def alpha(self) -> dict[str, Any]:
        """The `alpha` that was used and, if training selected it, the `reason` and the `trials`."""
        return dict(self.manifest.get("alpha") or {"alpha": self.recipe.alpha})

    @property
    def network(self) -> dict[str, Any]:
        """Whether the network `is_used` and, if training tested that, its held-out `gain`, `steps` and `reason`."""
        return dict(self.manifest.get("network") or {"is_used": True})

    @cached_property
    def digest(self) -> str:
        """A hash of the weights."""
        with wrap_read_errors(self.path / WEIGHTS, DAMAGED_RUN_HINT):
            return compute_file_digest(self.path / WEIGHTS)

    def load_model(self, device: torch.device) -> FittedModel:
        """Load the model onto `device`, in evaluation mode."""
        model = self.recipe.build_model(len(self.manifest["channels"]), self.manifest["size"], device)
        return FittedModel.load(self.path / WEIGHTS, model.eval(), device, self.manifest["format"])

    def load_pretrained_encoder(self, device: torch.device) -> nn.Module | None:
        """Load the frozen encoder that the run used, if any, and check that its weights are unchanged."""
        stored = self.manifest.get("pretrained")
        if not stored:
            return None

        encoder = load_pretrained_encoder(stored["name"], len(self.manifest["channels"]), self.manifest["size"])
        if encoder.weights_digest != stored["weights_digest"]:
            raise InputError(
                f"The weights of {stored['name']} have the digest {encoder.weights_digest}, but the run {self.path} "
                f"used {stored['weights_digest']}. Restore those weights, or train again."
            )
        return encoder.to(device)

    def look_up_cells(self, signatures: np.ndarray) -> RecognizedCells:
        """Look up cells by the hash of their id and their pixels or feature values."""
        stored = {name: value.numpy() for name, value in load_arrays(self.path / CELLS, "cells").items()}
        queries = signatures.view(np.int64)
        indices = np.searchsorted(stored["signature"], queries).clip(max=len(stored["signature"]) - 1)
        is_known = stored["signature"][indices] == queries
        split = np.where(is_known, stored["held_out"][indices], np.int8(SPLITS.index("new")))
        # Formats 1 and 2 store only the environment.
        env, tile, row = (
            np.where(is_known, stored[name][indices], -1) if name in stored else np.full(len(queries), -1, np.int8)
            for name in ("env", "tile", "row")
        )
        return RecognizedCells(split, env, tile, row)


def save_cells(
    directory: Path, signatures: np.ndarray, held_out: np.ndarray, env: np.ndarray, tile: np.ndarray
) -> None:
    """Store what `Run.look_up_cells` returns. The cells are in the order of the feature cache."""
    order = np.argsort(signatures.view(np.int64))
    columns = {"signature": signatures.view(np.int64), "held_out": held_out, "env": env.astype(np.int16), "tile": tile}
    arrays = {name: column[order] for name, column in columns.items()}
    arrays["row"] = order.astype(np.int32)
    save_arrays(directory / CELLS, {"cells": arrays})


def open_run(path: PathInput) -> Run:
    """Open a directory that `train` wrote.

    Parameters
    ----------
    path
        The run directory.

    Returns
    -------
    Run
        The run. Its weights are not read until they are needed.

    Raises
    ------
    InputError
        If `path` holds no finished run, or one from a later release.
    """
    directory = Path(path)
    hint = "Run opscorrect train, or set --run."
    if directory.name and directory.with_name(directory.name + ".partial").is_dir():
        hint = "Its training was interrupted: repeat that command."
    return Run(directory.absolute(), migrate_manifest(read_manifest(directory, "run", hint)))
