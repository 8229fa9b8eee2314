"""The default model. `zc` is a linear read-out of fixed features and of a network that learns what those miss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.model.bands import BandFeatures, list_band_names
from opscorrect.model.encoders import ENCODERS, Backbone
from opscorrect.model.features import EngineeredFeatures
from opscorrect.model.filters import FilterBank
from opscorrect.model.losses import compute_balanced_invariance_loss, compute_log_affinity, compute_supcon_loss
from opscorrect.model.prototypes import PrototypeLoss
from opscorrect.model.scbd import DIMENSIONS, SCBD, Batch, Calibration, build_head, compress_pixels
from opscorrect.model.texture import TextureFeatures, list_texture_names

BOUND = 6.0
"""Standardized features are clipped to this many standard deviations, so that debris cannot dominate a mean."""
PRETRAINED_COMPONENT_COUNT = 64
_HIDDEN_COUNT = 256
_BATCH_PRIOR_CELL_COUNT = 2
_TABLE_LINEAR_RANGE = 3  # In robust standard deviations.


class DefaultSCBD(SCBD):
    """`extract_features` returns `learned_count` outputs of a backbone, and then `fixed_count` fixed features.

    The read-out's input is the standardized fixed features, and then the `network_count` outputs of the network.
    """

    terms: tuple[str, ...] = ("content", "invariance")
    uses_statistics = True
    initial_projection: Tensor
    """The read-out of the fixed features alone, to which the loss adds the output of the content head."""
    origin: Tensor
    projection: Tensor
    """`origin` and `projection` are the final read-out."""

    def __init__(self, channel_count: int, learned_count: int, fixed_count: int, style_input_count: int) -> None:
        super().__init__(channel_count)
        self.learned_count = learned_count
        self.fixed_count = fixed_count
        self.feature_count = learned_count + fixed_count
        self.network_count = self.add_content_head()
        self.style_head = nn.Sequential(
            nn.BatchNorm1d(style_input_count), *build_head(style_input_count, _HIDDEN_COUNT)
        )
        self.register_buffer("initial_projection", torch.zeros(fixed_count, DIMENSIONS))
        self.register_buffer("origin", torch.zeros(fixed_count + self.network_count))
        self.register_buffer("projection", torch.zeros(fixed_count + self.network_count, DIMENSIONS))

    def add_content_head(self) -> int:
        """Add the modules that follow the standardized features, and return their number of outputs."""
        self.content_head = build_head(self.feature_count, _HIDDEN_COUNT)
        for parameter in self.content_head[-1].parameters():
            nn.init.zeros_(parameter)
        return DIMENSIONS

    def apply_content_head(self, standardized: Tensor) -> Tensor:
        return self.content_head(standardized)

    def compute_readout_input(self, features: Tensor, calibration: Calibration) -> Tensor:
        standardized = standardize_features(features, calibration)
        fixed = standardized[:, self.learned_count :]
        if not self.uses_network:
            return F.pad(fixed, (0, self.network_count))
        return torch.cat([fixed, self.apply_content_head(standardized)], 1)

    def apply_readout(self, readout_input: Tensor) -> Tensor:
        return (readout_input - self.origin) @ self.projection

    def select_measurements(self, readout_input: Tensor, uncorrected: Tensor) -> Tensor:
        return readout_input[:, : self.fixed_count]

    def embed_style(self, crops: Tensor, uncorrected: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if uncorrected is None:
            uncorrected = self.measure_uncorrected(crops)[1]
        return F.normalize(self.style_head(uncorrected)), uncorrected

    def augment_crops(self, crops: Tensor, augmentation_index: Tensor) -> Tensor:
        return crops

    def compute_losses(
        self, batch: Batch, mixed_batch: Batch, calibration: Calibration, augmentation_index: Tensor
    ) -> dict[str, Tensor]:
        """Compute the terms of `zc`. `zs` does not affect them, and is trained separately."""
        calibration = calibration.select_rows(batch.env)
        local = self.ranks.get_local_slice(len(batch.env))
        crops = self.augment_crops(batch.crops, augmentation_index)
        features = self.extract_features(
            crops, calibration.background[local], calibration.scale[local], batch.cached_features
        )
        features = self.ranks.gather_rows(features, len(batch.env))
        # The fixed features keep their stored statistics; only the learned ones change during training.
        env_weights = _compute_env_weights(batch.env)
        learned = features[:, : self.learned_count]
        learned_mean = env_weights @ learned
        learned_std = (env_weights @ (learned - learned_mean).square() + 1e-5).sqrt()
        calibration = calibration._replace(
            mean=torch.cat([learned_mean, calibration.mean[:, self.learned_count :]], 1),
            std=torch.cat([learned_std, calibration.std[:, self.learned_count :]], 1),
        )
        fixed, network_output = self.compute_readout_input(features, calibration).tensor_split([self.fixed_count], 1)
        return self.compute_terms(fixed @ self.initial_projection, network_output, batch, calibration, env_weights)

    def compute_terms(
        self, initial_z: Tensor, network_output: Tensor, batch: Batch, calibration: Calibration, env_weights: Tensor
    ) -> dict[str, Tensor]:
        """Compute `terms` from the read-out of the fixed features alone and the output of the network."""
        affinity = compute_log_affinity(F.normalize(initial_z + network_output))
        return {
            "content": compute_supcon_loss(affinity, batch.target),
            "invariance": compute_balanced_invariance_loss(affinity, batch.env, calibration.condition),
        }


class ImageSCBD(DefaultSCBD):
    """The default model for crops.

    With `pretrained`, the last fixed features are principal components of a frozen encoder, which exist only in the
    feature cache. `architecture` 1 is that of run formats 1 and 2: no band features, and a backbone for `zs`.
    """

    augmentation_indices: Tensor

    def __init__(
        self, channel_count: int, size: int, content_backbone: Backbone, architecture: int, pretrained: bool
    ) -> None:
        engineered = EngineeredFeatures(channel_count, size)
        extractors: list[EngineeredFeatures | BandFeatures] = [TextureFeatures(channel_count, size)]
        style_backbone = None
        style_input_count = engineered.feature_count
        if architecture == 1:
            style_backbone = ENCODERS["small"](channel_count, size)
            style_input_count += style_backbone.feature_count
        else:
            extractors.append(BandFeatures(channel_count, size))
        pretrained_count = PRETRAINED_COMPONENT_COUNT if pretrained else 0
        fixed_count = sum(extractor.feature_count for extractor in extractors) + pretrained_count
        super().__init__(channel_count, content_backbone.feature_count, fixed_count, style_input_count)
        self.pretrained_count = pretrained_count
        self.engineered = engineered
        self.extractors = nn.ModuleList(extractors)
        self.content_backbone = content_backbone
        self.style_backbone = style_backbone
        grid = torch.arange(size * size).view(size, size)
        indices = [image.rot90(quarter_count).flatten() for image in (grid, grid.T) for quarter_count in range(4)]
        self.register_buffer("augmentation_indices", torch.stack(indices), persistent=False)

    @property
    def needs_crops(self) -> bool:  # type: ignore[override]
        return self.uses_network or self.style_backbone is not None

    def list_measurement_names(self, channels: Sequence[str]) -> list[str]:
        names = list_texture_names(channels)
        if self.style_backbone is None:
            names += list_band_names(channels)
        return names + [f"pretrained_component{index}" for index in range(self.pretrained_count)]

    def measure_fixed_features(self, pixels: Tensor) -> Tensor:
        """Measure the fixed features, apart from the pretrained ones, of the output of `compress_pixels`."""
        return torch.cat([extractor(pixels) for extractor in self.extractors], 1)

    def extract_features(
        self, crops: Tensor, background: Tensor, scale: Tensor, cached_features: Tensor | None = None
    ) -> Tensor:
        if cached_features is not None and not self.uses_network:
            return F.pad(cached_features, (self.learned_count, 0))
        pixels = compress_pixels(crops, background, scale)
        fixed = self.measure_fixed_features(pixels) if cached_features is None else cached_features
        if not self.uses_network:
            return F.pad(fixed, (self.learned_count, 0))
        return torch.cat([self.run_backbone(self.content_backbone, pixels), fixed], 1)

    def embed_style(self, crops: Tensor, uncorrected: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.style_backbone is None:
            return super().embed_style(crops, uncorrected)
        pixels, uncorrected = self.measure_uncorrected(crops)
        style_input = torch.cat([self.run_backbone(self.style_backbone, pixels), uncorrected], 1)
        return F.normalize(self.style_head(style_input)), uncorrected

    def augment_crops(self, crops: Tensor, augmentation_index: Tensor) -> Tensor:
        indices = self.augmentation_indices.index_select(0, augmentation_index.view(1))
        planes = crops.flatten(2).flatten(0, 1)
        return planes.gather(1, indices.expand(len(planes), -1)).view_as(crops)


class FilterSCBD(ImageSCBD):
    """The default model with a `FilterBank`, whose outputs go directly to the read-out.

    They are standardized in each environment, so the loss needs no invariance term.
    """

    terms = ("content",)
    content_backbone: FilterBank

    def add_content_head(self) -> int:
        self.prototype_loss = PrototypeLoss(DIMENSIONS + self.learned_count)
        return self.learned_count

    def apply_content_head(self, standardized: Tensor) -> Tensor:
        return standardized[:, : self.learned_count]

    def run_backbone(self, backbone: Backbone, pixels: Tensor) -> Tensor:
        """Run in float32, because whitening amplifies the rounding errors of fine detail."""
        return backbone(pixels)

    def augment_crops(self, crops: Tensor, augmentation_index: Tensor) -> Tensor:
        """Return the crops unchanged. The filters are applied at all rotations, and a structure may be chiral."""
        return crops

    def compute_terms(
        self, initial_z: Tensor, network_output: Tensor, batch: Batch, calibration: Calibration, env_weights: Tensor
    ) -> dict[str, Tensor]:
        inputs = torch.cat([DIMENSIONS**0.5 * initial_z, network_output], 1)  # The variances of `initial_z` sum to 1.
        return {"content": self.prototype_loss(inputs, batch.target, env_weights)}


class TableSCBD(DefaultSCBD):
    """The default model for rows of a feature table, which take the place of crops. A missing value is NaN."""

    def __init__(self, column_count: int) -> None:
        super().__init__(column_count, 0, column_count, column_count)

    def list_measurement_names(self, channels: Sequence[str]) -> list[str]:
        return list(channels)

    def measure_uncorrected(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        features = self.extract_features(crops, self.background, self.scale)
        return features, features

    def extract_features(
        self, crops: Tensor, background: Tensor, scale: Tensor, cached_features: Tensor | None = None
    ) -> Tensor:
        """Impute missing values, and apply an arcsinh that is linear for typical values and compresses outliers."""
        scaled = (torch.where(crops.isnan(), background, crops) - self.background) / self.scale
        return _TABLE_LINEAR_RANGE * (scaled / _TABLE_LINEAR_RANGE).clamp(-1e15, 1e15).asinh()


def standardize_features(features: Tensor, calibration: Calibration) -> Tensor:
    """Standardize and clip each cell's features by its row of `calibration`, and restore its condition's effect."""
    standardized = ((features - calibration.mean) / calibration.std).clamp(-BOUND, BOUND)
    return standardized * calibration.gain + calibration.shift


def _compute_env_weights(env: Tensor) -> Tensor:
    """Compute the matrix that averages over each cell's environment, with shrinkage toward the whole batch."""
    weights = (env[:, None] == env).float() + _BATCH_PRIOR_CELL_COUNT / len(env)
    return weights / weights.sum(1, keepdim=True)
