"""A frozen pretrained image encoder, applied to crops with any number of channels."""

import hashlib
import inspect
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.errors import InputError, format_names
from opscorrect.model.features import make_pixel_grid
from opscorrect.paths import PathInput

_WEIGHT_PATTERN = "model*.safetensors"
_DOWNLOAD_PATTERNS = ["config.json", _WEIGHT_PATTERN, "model.safetensors.index.json"]
_COLOR_COUNT = 3
_MAGNIFICATION = 1.75
_MAX_INPUT_SIDE = 224
_CONVOLUTIONAL_STRIDE = 32
_LAYER_COUNT = 4
_WINDOW_SIGMA = 0.45  # In half sides of the crop.
_PIXEL_MEAN = 0.5
_PIXEL_SD = 0.35
_IMAGES_PER_CHUNK = {"cpu": 64, "cuda": 2048}


class PretrainedEncoder(nn.Module):
    """Maps (cell, channel, y, x) pixels, log-compressed with a background of 0, to (cell, feature).

    Channels are encoded three at a time as the colors of an enlarged image. The features are the outputs of four
    evenly spaced layers, averaged under a Gaussian window on the central cell.

    Attributes
    ----------
    feature_count
        Number of output columns.
    weights_digest
        SHA-256 of the weight files.
    """

    def __init__(self, network: Any, weights_digest: str, channel_count: int, size: int) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.weights_digest = weights_digest
        is_transformer = hasattr(network.config, "num_attention_heads")
        stride = network.config.patch_size if is_transformer else _CONVOLUTIONAL_STRIDE
        self._grid_side = max(2, round(min(_MAGNIFICATION * size, _MAX_INPUT_SIDE) / stride))
        self._input_side = self._grid_side * stride
        self._options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
            self._options["interpolate_pos_encoding"] = True
        self._image_count = -(-channel_count // _COLOR_COUNT)
        # The last image is completed with the first channels.
        self._channel_indices = [index % channel_count for index in range(_COLOR_COUNT * self._image_count)]
        self.feature_count: int = self(torch.zeros(1, channel_count, size, size)).shape[1]

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that a cell's features never depend on its minibatch."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Encode a batch of crops."""
        images = pixels[:, self._channel_indices].reshape(-1, _COLOR_COUNT, *pixels.shape[2:])
        chunk_size = _IMAGES_PER_CHUNK.get(pixels.device.type, _IMAGES_PER_CHUNK["cpu"])
        features = torch.cat([self._encode_images(chunk) for chunk in images.split(chunk_size)])
        return features.reshape(len(pixels), -1)

    def _encode_images(self, images: Tensor) -> Tensor:
        images = F.interpolate((images - _PIXEL_MEAN) / _PIXEL_SD, self._input_side, mode="bilinear", antialias=True)
        layers = self.network(pixel_values=images, **self._options).hidden_states
        depth = len(layers) - 1
        indices = sorted({-(-depth * step // _LAYER_COUNT) for step in range(1, _LAYER_COUNT + 1)})
        return torch.cat([self._average_center(layers[index].float()) for index in indices], 1)

    def _average_center(self, layer: Tensor) -> Tensor:
        """Average (image, token, feature) patch tokens, or an (image, feature, y, x) map, under the window."""
        # Class and register tokens precede the patch tokens.
        tokens = layer.flatten(2).mT if layer.ndim == 4 else layer[:, -(self._grid_side**2) :]
        y, x = make_pixel_grid(round(tokens.shape[1] ** 0.5))
        weights = (-(y**2 + x**2) / (2 * _WINDOW_SIGMA**2)).softmax(0).to(tokens.device)
        return (weights @ tokens).float()


def _locate_model(name: PathInput) -> Path:
    """Return the directory `name`, or that of the Hugging Face model `name`, which is downloaded unless cached."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(os.fspath(name), allow_patterns=_DOWNLOAD_PATTERNS))
    except Exception as error:  # The client raises errors of several HTTP libraries, with no common base class.
        raise InputError(
            f"--pretrained {name} is not a directory, and cannot be downloaded from Hugging Face "
            f"({type(error).__name__}). Give a model id such as facebook/dinov2-small, or a directory that holds "
            "config.json and model.safetensors."
        ) from error


def _compute_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def load_pretrained_encoder(name: PathInput, channel_count: int, size: int) -> PretrainedEncoder:
    """Load a vision model on the CPU. Only safetensors weights are read, and no code of the model's is executed.

    Parameters
    ----------
    name
        A Hugging Face model id, or a local directory that holds config.json and model.safetensors.
    channel_count
        Number of channels in a crop.
    size
        Side of a crop in pixels.

    Returns
    -------
    PretrainedEncoder
        The frozen encoder.

    Raises
    ------
    InputError
        If transformers is not installed, or `name` is not a complete image encoder with safetensors weights.
    """
    if not find_spec("transformers"):
        raise InputError("--pretrained requires transformers: pip install 'opscorrect[pretrained]'.")
    directory = _locate_model(name)
    weight_paths = sorted(directory.glob(_WEIGHT_PATTERN))
    if not weight_paths:
        raise InputError(
            f"--pretrained {name} has no model.safetensors. Other weight formats can execute code and are not loaded."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):  # Layers that the weights omit are initialized at random.
            network, loading_info = transformers.AutoModel.from_pretrained(
                directory,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        encoder = PretrainedEncoder(network, _compute_digest(weight_paths), channel_count, size)
    except Exception as error:  # Each architecture fails in a different way on an input that it does not accept.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--pretrained {name} cannot be used as an image encoder: {cause} "
            "Use a vision model that transformers implements, such as facebook/dinov2-small."
        ) from error
    missing_names = sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler."))
    if missing_names:
        raise InputError(f"--pretrained {name} has no weights for {format_names(missing_names, 3)}. Download it again.")
    return encoder
