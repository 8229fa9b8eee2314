"""Application of the fitted corrections to batches of cells, on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opscorrect.cells.covariates import Covariates
from opscorrect.correction.alignment import Alignment
from opscorrect.correction.effects import Effects, Sample
from opscorrect.correction.local import LocalEffects

_DESIGN_CHUNK_SIZE = 1 << 20


def expand_design(scaled: Tensor) -> Tensor:
    """Expand the output of `Covariates.scale_values` to the terms of the regression.

    Position has the terms of a quadratic and the fourth power of the radius, which describe vignetting. Each other
    covariate has a linear and a quadratic term.
    """
    y, x = scaled[:, :2].T
    values = scaled[:, 2:]
    return torch.column_stack([y, x, y**2, x**2, y * x, (y**2 + x**2) ** 2, values, values**2 / 2])


@dataclass(frozen=True)
class CovariateDesign:
    """How covariates are scaled, and the (environment, term) `centers` that are subtracted from their terms."""

    scaling: np.ndarray
    centers: np.ndarray

    @classmethod
    def fit(
        cls, covariates: Covariates, scaling: np.ndarray, sample: Sample, reference: Effects | int
    ) -> tuple["CovariateDesign", Effects]:
        """Center the terms as the features are. `reference` is that of a finished run, or the number of targets."""
        terms = expand_design(torch.from_numpy(covariates.scale_values(sample.rows, scaling))).numpy()
        effects = Effects.fit(terms, sample, reference) if isinstance(reference, int) else reference
        return cls(scaling, effects.estimate_environments(terms, sample, prior_cells=0)[0].astype(np.float32)), effects


@dataclass(frozen=True)
class Corrections:
    """The corrections that follow standardization. Rows are the environments or tiles of one screen."""

    design: CovariateDesign
    design_effects: Effects
    local: LocalEffects
    alignment: Alignment


class DesignEncoder:
    """The centered regression terms of the cells `cell_indices`, for batches of positions in that array."""

    def __init__(
        self, design: CovariateDesign, covariates: Covariates, cell_indices: np.ndarray, device: torch.device
    ) -> None:
        chunks = np.array_split(cell_indices, 1 + len(cell_indices) // _DESIGN_CHUNK_SIZE)
        self.scaled = torch.cat([torch.from_numpy(covariates.scale_values(rows, design.scaling)) for rows in chunks])
        self.scaled = self.scaled.to(device)
        self.centers = torch.from_numpy(design.centers).to(device)

    def encode_batch(self, positions: Tensor, env: Tensor) -> Tensor:
        return expand_design(self.scaled[positions]) - self.centers[env]


class Corrector:
    """Apply `corrections` to the cells `cell_indices`. `tile` is the tile of each cell of the screen."""

    def __init__(
        self,
        corrections: Corrections,
        covariates: Covariates,
        tile: np.ndarray,
        cell_indices: np.ndarray,
        device: torch.device,
    ) -> None:
        local = corrections.local
        alignment = corrections.alignment
        self.design_encoder = DesignEncoder(corrections.design, covariates, cell_indices, device)
        self.tile = torch.from_numpy(tile[cell_indices]).to(device)
        self.tile_scores = torch.from_numpy(local.tile_scores).to(device)
        self.loadings = torch.from_numpy(np.vstack([local.coefficients, local.tile_loadings])).to(device)
        self.matrices = torch.from_numpy(alignment.matrices).to(device)
        self.offsets = torch.from_numpy(alignment.offsets).to(device)

    def remove_local_effects(self, readout_input: Tensor, positions: Tensor, env: Tensor) -> Tensor:
        terms = torch.cat([self.design_encoder.encode_batch(positions, env), self.tile_scores[self.tile[positions]]], 1)
        return readout_input - terms @ self.loadings

    def align_embedding(self, z: Tensor, env: Tensor) -> Tensor:
        return (z[:, None] @ self.matrices[env])[:, 0] + self.offsets[env]
