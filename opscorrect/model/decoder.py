"""A decoder from embeddings to crops, and its likelihood."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HIDDEN_WIDTH = 256


class Decoder(nn.Module):
    """Map (cell, `input_count`) to (cell, `channel_count`, `size`, `size`), with two upsampling steps."""

    def __init__(self, input_count: int, channel_count: int, size: int, width: int = 16) -> None:
        super().__init__()
        self.size = size
        initial_size = math.ceil(size / 4)
        self.layers = nn.Sequential(
            nn.Linear(input_count, _HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(_HIDDEN_WIDTH, 2 * width * initial_size**2),
            nn.GELU(),
            nn.Unflatten(1, (2 * width, initial_size, initial_size)),
            nn.Conv2d(2 * width, 4 * width, 3, padding=1),
            nn.PixelShuffle(2),
            nn.GELU(),
            nn.Conv2d(width, 4 * channel_count, 3, padding=1),
            nn.PixelShuffle(2),
        )

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(z)[..., : self.size, : self.size]


class Gaussian(nn.Module):
    """The negative log-likelihood of each crop, with a learned standard deviation for each channel."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((channel_count,), -1.0))

    def forward(self, prediction: Tensor, pixels: Tensor) -> Tensor:
        error = F.mse_loss(prediction.float(), pixels, reduction="none").mean((2, 3))
        return (error * (-2 * self.log_std).exp() / 2 + self.log_std).sum(1) * pixels[0, 0].numel()
