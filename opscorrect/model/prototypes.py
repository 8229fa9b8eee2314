"""The objective of the filter bank: to match each cell to the prototype of its class.

A prototype is the mean embedding of the other guides of the cell's gene. It averages hundreds of cells, where the
positives of a contrastive batch are 15, so its gradient has a small fraction of the variance.
"""

import torch
from torch import Tensor, nn

from opscorrect.model.scbd import DIMENSIONS

_MEMORY_CELL_COUNT = 120_000
_PRIOR_CELL_COUNT = 10_000
"""The ridge. About a hundred inputs together explain under 1% of the variance, so each coefficient is small."""


class PrototypeLoss(nn.Module):
    """The share of the prototypes' variance that a linear map of `input_count` standardized values leaves unexplained.

    The map is the ridge regression for the preceding batches, whose moments decay exponentially. It is thus near its
    optimum at every step, and no cell has been fitted before its loss is computed.
    """

    prototypes: Tensor
    """(class, dimension). Only checkpoints store it."""
    covariance: Tensor
    cross_covariance: Tensor

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(1, DIMENSIONS), persistent=False)
        self.register_buffer("covariance", torch.zeros(input_count, input_count))
        self.register_buffer("cross_covariance", torch.zeros(input_count, DIMENSIONS))

    def start_stage(self, prototypes: Tensor) -> None:
        """Replace the prototypes, and discard the moments that refer to the earlier ones."""
        self.prototypes = prototypes
        self.covariance.zero_()
        self.cross_covariance.zero_()

    def forward(self, inputs: Tensor, target: Tensor, env_weights: Tensor) -> Tensor:
        """`env_weights` is the (cell, cell) matrix that averages over each cell's environment."""
        expected = self.prototypes[target]
        inputs, expected = (values - env_weights @ values for values in (inputs, expected))
        with torch.no_grad():
            ridge = _PRIOR_CELL_COUNT * torch.eye(len(self.covariance), device=inputs.device)
            weights = torch.linalg.solve_ex(self.covariance + ridge, self.cross_covariance)[0]
            decay = 1 - len(inputs) / _MEMORY_CELL_COUNT
            self.covariance.addmm_(inputs.T, inputs, beta=decay)
            self.cross_covariance.addmm_(inputs.T, expected, beta=decay)
        return (inputs @ weights - expected).square().mean() / (expected.square().mean() + 1e-12)
