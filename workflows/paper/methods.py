"""Each method as a model for the product's training step, whose loss is `content + weight * invariance`."""

from collections.abc import Callable
from itertools import combinations
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.model import encoders
from opscorrect.model.losses import compute_invariance_loss, compute_log_affinity, compute_supcon_loss
from opscorrect.model.scbd import SCBD, Batch, Calibration

DIMENSIONS = 128
_CHANNEL_COUNT = 3
_MAX_PIXEL_VALUE = 255

Codes = TypeVar("Codes", Tensor, np.ndarray)


class ThreeConvolutions(encoders.Backbone):
    """A small encoder for digits. The product's `small` encoder pools over rings, and cannot tell a 6 from a 9."""

    feature_count = 128

    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for output_count in (16, 32, 64):
            convolution = nn.Conv2d(channel_count, output_count, 3, 2, 1)
            self.layers.extend([convolution, nn.BatchNorm2d(output_count), nn.ReLU(inplace=True)])
            channel_count = output_count
            size = (size + 1) // 2
        dense = nn.Linear(channel_count * size**2, self.feature_count)
        self.layers.extend([nn.Flatten(), dense, nn.BatchNorm1d(self.feature_count), nn.ReLU()])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels)


ENCODERS: dict[str, Callable[[int, int], encoders.Backbone]] = {
    "three_convolutions": ThreeConvolutions,
    **encoders.ENCODERS,
}


def _build_head(input_count: int, output_count: int = DIMENSIONS) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_count, input_count), nn.GELU(), nn.Linear(input_count, output_count))


class Method(SCBD):
    """`zs` changes `zc` only through the balancing sampler, so it is trained only `with_style`."""

    penalty_weight = 1.0
    """The weight of the penalty at alpha 1. It centers the method's useful range on the alphas that are tried."""

    def __init__(self, encoder: str, size: int, class_count: int, envs: list[int], with_style: bool) -> None:
        super().__init__(_CHANNEL_COUNT)
        self.scale.fill_(_MAX_PIXEL_VALUE)
        self.class_count = class_count
        self.envs = envs
        self.needs_mixed_batch = with_style
        self.backbone = ENCODERS[encoder](_CHANNEL_COUNT, size)
        self.build_heads(self.backbone.feature_count)
        if with_style:
            self.style_backbone = ENCODERS[encoder](_CHANNEL_COUNT, size)
            self.style_head = _build_head(self.backbone.feature_count)

    def build_heads(self, feature_count: int) -> None:
        raise NotImplementedError

    def compute_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and the penalty that alpha weighs."""
        raise NotImplementedError

    def encode_images(self, images: Tensor) -> Tensor:
        return self.run_backbone(self.backbone, images / _MAX_PIXEL_VALUE)

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the representation that the method makes invariant."""
        return features

    def assign_strata(self, label: Codes, env: Codes) -> Codes:
        """Return the classes that `zs` is trained to separate."""
        return env * self.class_count + label

    def compute_zs(self, images: Tensor) -> Tensor:
        return F.normalize(self.style_head(self.run_backbone(self.style_backbone, images / _MAX_PIXEL_VALUE)))

    def compute_losses(
        self, batch: Batch, mixed_batch: Batch, calibration: Calibration, augmentation_index: Tensor
    ) -> dict[str, Tensor]:
        content, penalty = self.compute_objective(batch)
        style = torch.zeros_like(content)
        if self.needs_mixed_batch:
            strata = self.assign_strata(mixed_batch.target, mixed_batch.env)
            style = compute_supcon_loss(compute_log_affinity(self.compute_zs(mixed_batch.crops)), strata)
        return {"content": content, "style": style, "invariance": penalty}


class BlockDisentanglement(Method):
    """Makino et al. 2025. A linear probe predicts the label afterward."""

    def build_heads(self, feature_count: int) -> None:
        self.head = _build_head(feature_count)

    def embed_features(self, features: Tensor) -> Tensor:
        return F.normalize(self.head(features))

    def compute_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        log_affinity = compute_log_affinity(self.embed_features(self.encode_images(batch.crops)))
        return compute_supcon_loss(log_affinity, batch.target), compute_invariance_loss(log_affinity, batch.env)


class SimCLR(BlockDisentanglement):
    """After Chen et al. 2020: the only positive of a view is the other view of its image. It uses no class label."""

    def assign_strata(self, label: Codes, env: Codes) -> Codes:
        return env

    def compute_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Take two views of half of the batch, so that a step costs the same as for the other methods."""
        env = batch.env[::2]
        views = _warp_images(batch.crops[::2].repeat(2, 1, 1, 1))
        image_indices = torch.arange(len(env), device=env.device)
        return super().compute_objective(Batch(views, image_indices.repeat(2), env.repeat(2)))


def _warp_images(images: Tensor) -> Tensor:
    """Apply a small random affine map. There is no color jitter, which would remove the color without the sampler."""
    warps = torch.eye(2, 3, device=images.device) + 0.5 * (torch.rand(len(images), 2, 3, device=images.device) - 0.5)
    return F.grid_sample(images, F.affine_grid(warps, list(images.shape), False), align_corners=False)


class ERM(Method):
    """Cross-entropy. It has no penalty, so its alpha multiplies the weight decay by 1 + alpha."""

    def build_heads(self, feature_count: int) -> None:
        self.classifier = nn.Linear(feature_count, self.class_count)

    def compute_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.encode_images(batch.crops)
        label = batch.target.long()
        logits = self.classifier(features)
        return F.cross_entropy(logits, label), self.compute_penalty(features, logits, label, batch.env)

    def compute_penalty(self, features: Tensor, logits: Tensor, label: Tensor, env: Tensor) -> Tensor:
        return logits.new_zeros(())

    def group_rows(self, env: Tensor) -> list[Tensor]:
        """Return the rows of each environment that has two or more in the batch."""
        groups = (torch.where(env == code)[0] for code in self.envs)
        return [rows for rows in groups if len(rows) > 1]


class CORAL(ERM):
    """Sun and Saenko 2016: the mean squared difference in means and covariances between pairs of environments."""

    penalty_weight = 32.0

    def compute_penalty(self, features: Tensor, logits: Tensor, label: Tensor, env: Tensor) -> Tensor:
        moments = [(features[rows].mean(0), features[rows].T.cov()) for rows in self.group_rows(env)]
        distances = [F.mse_loss(a[0], b[0]) + F.mse_loss(a[1], b[1]) for a, b in combinations(moments, 2)]
        return sum(distances, logits.new_zeros(())) / max(1, len(distances))


class IRM(ERM):
    """Arjovsky et al. 2019, IRMv1: the squared gradient of each environment's loss in a scale on the logits.

    The square is a product over two halves, which makes it unbiased. Its weight is at most 1 for a third of the steps.
    """

    penalty_weight = 8.0

    def compute_penalty(self, features: Tensor, logits: Tensor, label: Tensor, env: Tensor) -> Tensor:
        gradients = ((logits.softmax(1) - F.one_hot(label, self.class_count)) * logits).sum(1)
        squares = [gradients[rows[::2]].mean() * gradients[rows[1::2]].mean() for rows in self.group_rows(env)]
        return sum(squares, logits.new_zeros(())) / max(1, len(squares))


class DANN(ERM):
    """Ganin et al. 2016: an adversary predicts the environment, and the encoder receives its reversed gradient.

    The adversary's steps do not depend on alpha, because Adam rescales them.
    """

    penalty_weight = 0.5

    def build_heads(self, feature_count: int) -> None:
        super().build_heads(feature_count)
        self.adversary = _build_head(feature_count, max(self.envs) + 1)

    def compute_penalty(self, features: Tensor, logits: Tensor, label: Tensor, env: Tensor) -> Tensor:
        return F.cross_entropy(self.adversary(2 * features.detach() - features), env.long())


METHODS: dict[str, type[Method]] = {
    "scbd": BlockDisentanglement,
    "erm": ERM,
    "coral": CORAL,
    "dann": DANN,
    "irm": IRM,
    "simclr": SimCLR,
}
