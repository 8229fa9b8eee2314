"""Convolutional backbones for any number of channels. Each maps (cell, channel, y, x) to (cell, feature)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from opscorrect.model.features import make_ring_weights

_STEM_WIDTH = 64
_DENSENET_GROWTH_RATE = 32
_DENSENET_BOTTLENECK_WIDTH = 128
_POOL_MAX_RADIUS = 0.7


class Backbone(nn.Module):
    """A network that returns `feature_count` values for each cell."""

    feature_count: int


def _build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    return [_build_conv(in_channels, out_channels, kernel_size, stride), nn.BatchNorm2d(out_channels)]


def _build_conv_norm_relu(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    return [*_build_conv_norm(in_channels, out_channels, kernel_size, stride), nn.ReLU(inplace=True)]


def _build_norm_relu_conv(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), _build_conv(in_channels, out_channels, kernel_size)]


class _ResidualBlock(nn.Module):
    def __init__(self, body: list[nn.Module], in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        keeps_shape = in_channels == out_channels and stride == 1
        self.shortcut = nn.Sequential(*([] if keeps_shape else _build_conv_norm(in_channels, out_channels, 1, stride)))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class _DenseLayer(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class _ImageNetBackbone(Backbone):
    """The ImageNet stem, followed by `layers` and global average pooling."""

    def __init__(
        self, channel_count: int, layers: list[nn.Module], feature_count: int, init_mode: Literal["fan_in", "fan_out"]
    ) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.stem = nn.Sequential(*_build_conv_norm_relu(channel_count, _STEM_WIDTH, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.Sequential(*layers)
        for module in self.layers.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode=init_mode)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.stem(x)).mean((2, 3))


def _build_resnet(channel_count: int, depths: tuple[int, ...], bottleneck: bool) -> Backbone:
    """Build a ResNet (He et al. 2016) with `depths` blocks in its stages."""
    layers: list[nn.Module] = []
    width = _STEM_WIDTH
    for stage, depth in enumerate(depths):
        inner_width = _STEM_WIDTH << stage
        output_width = 4 * inner_width if bottleneck else inner_width
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            if bottleneck:
                body = _build_conv_norm_relu(width, inner_width, 1)
                body += _build_conv_norm_relu(inner_width, inner_width, 3, stride)
                body += _build_conv_norm(inner_width, output_width, 1)
            else:
                body = _build_conv_norm_relu(width, inner_width, 3, stride)
                body += _build_conv_norm(inner_width, output_width, 3)
            layers.append(_ResidualBlock(body, width, output_width, stride))
            width = output_width
    return _ImageNetBackbone(channel_count, layers, width, "fan_out")


def _build_densenet121(channel_count: int) -> Backbone:
    """Build DenseNet-121 (Huang et al. 2017)."""
    layers: list[nn.Module] = []
    width = _STEM_WIDTH
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage > 0:
            layers += [*_build_norm_relu_conv(width, width // 2, 1), nn.AvgPool2d(2, ceil_mode=True)]
            width //= 2
        for _ in range(depth):
            bottleneck = _build_norm_relu_conv(width, _DENSENET_BOTTLENECK_WIDTH, 1)
            growth = _build_norm_relu_conv(_DENSENET_BOTTLENECK_WIDTH, _DENSENET_GROWTH_RATE, 3)
            layers.append(_DenseLayer(*bottleneck, *growth))
            width += _DENSENET_GROWTH_RATE
    return _ImageNetBackbone(channel_count, [*layers, nn.BatchNorm2d(width), nn.ReLU()], width, "fan_in")


class _RingPool(nn.Module):
    weights: Tensor

    def __init__(self, size: int, ring_count: int) -> None:
        super().__init__()
        weights = make_ring_weights(size, ring_count, _POOL_MAX_RADIUS)
        self.register_buffer("weights", weights.T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.weights @ x.permute(0, 2, 3, 1).flatten(1, 2)).flatten(1)


class _SmallBackbone(Backbone):
    """Six convolutions in three stages. Each stage is pooled over rings, which separate a cell from its neighbors."""

    def __init__(self, channel_count: int, size: int, base_width: int = 16) -> None:
        super().__init__()
        self.feature_count = 0
        self.stages = nn.ModuleList()
        self.pools = nn.ModuleList()
        for width, kernel_size, ring_count in ((base_width, 4, 4), (2 * base_width, 3, 3), (4 * base_width, 3, 2)):
            size = size // 2 if kernel_size == 4 else (size + 1) // 2
            block = _ResidualBlock(_build_conv_norm(width, width, 3), width, width)
            self.stages.append(nn.Sequential(*_build_conv_norm_relu(channel_count, width, kernel_size, 2), block))
            self.pools.append(_RingPool(size, ring_count))
            self.feature_count += ring_count * width
            channel_count = width

    def forward(self, x: Tensor) -> Tensor:
        pooled = []
        for stage, pool in zip(self.stages, self.pools, strict=True):
            x = stage(x)
            pooled.append(pool(x))
        return torch.cat(pooled, 1)


ENCODERS: dict[str, Callable[[int, int], Backbone]] = {
    "small": _SmallBackbone,
    "resnet18": lambda channel_count, _: _build_resnet(channel_count, (2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda channel_count, _: _build_resnet(channel_count, (3, 4, 6, 3), bottleneck=True),
    "densenet121": lambda channel_count, _: _build_densenet121(channel_count),
}
"""Builders that take the number of channels and the side length of the input."""
