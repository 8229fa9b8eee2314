"""Decodes pairs of cells with `zc` and `zs` exchanged, to show what each embedding holds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from opscorrect.datasets.loader import BatchLoader
from opscorrect.devices import use_mixed_precision
from opscorrect.errors import InputError, format_names
from opscorrect.inference.embed import CalibratedScreen
from opscorrect.model.decoder import Decoder, Gaussian
from opscorrect.model.scbd import SCBD, compress_pixels
from opscorrect.runs.recipes import RECIPES, use_seed
from opscorrect.stats.grouped import average_by_group, compute_excess_distance
from opscorrect.training.auxiliary import make_uniform_sampler, train_auxiliary_model

_MIN_FEATURE_MAP_COUNT = 8
_DECODER_BATCH_SIZE = 128
_MAX_TRAINING_CELL_COUNTS = {"cpu": 20_000, "cuda": 200_000}
_MAX_DEFAULT_TARGET_COUNT = 6
_CANDIDATE_COUNT = 5
"""The first cell of a pair is the one of this many random cells that shows its perturbation most strongly."""
_MIN_STD = 1e-6


class AdditiveDecoder(nn.Module):
    """A 1x1 convolution of `Dec_c(zc) + Dec_s(zs)`. It learns from detached embeddings, and never changes them."""

    def __init__(self, model: SCBD, size: int, zc: Tensor, zs: Tensor) -> None:
        super().__init__()
        self.background = model.background
        self.scale = model.scale
        self.autocast = model.autocast
        channel_count = len(model.scale)
        map_count = max(_MIN_FEATURE_MAP_COUNT, channel_count)
        self.decoders = nn.ModuleList(Decoder(z.shape[1], map_count, size) for z in (zc, zs))
        self.output_layer = nn.Conv2d(map_count, channel_count, 1)
        self.likelihood = Gaussian(channel_count)
        self.means = [z.mean(0) for z in (zc, zs)]
        self.stds = [z.var(0).mean().sqrt() + _MIN_STD for z in (zc, zs)]

    def forward(self, *embeddings: Tensor) -> Tensor:
        parts = zip(self.decoders, embeddings, self.means, self.stds, strict=True)
        with use_mixed_precision(embeddings[0], self.autocast):
            content, style = (decoder((z - mean) / std) for decoder, z, mean, std in parts)
            return self.output_layer(content + style).float()

    @torch.no_grad()
    def decode_crops(self, zc: Tensor, zs: Tensor) -> np.ndarray:
        """Decode crops in the units of the images."""
        compressed = self(zc, zs)
        normalized = compressed.abs().expm1().copysign(compressed)
        return (normalized * self.scale[:, None, None] + self.background[:, None, None]).cpu().numpy()


def fit_decoder(model: SCBD, loader: BatchLoader, zc: Tensor, zs: Tensor, steps: int, seed: int) -> AdditiveDecoder:
    """Train a decoder on the crops of `loader`. `zc` and `zs` have a row for each of its cells."""
    with use_seed(seed, loader.device):
        decoder = AdditiveDecoder(model, loader.store.shape[-1], zc, zs).to(loader.device)

    def compute_loss(indices: Tensor, crops: Tensor) -> Tensor:
        expected = compress_pixels(crops, model.background, model.scale)
        return decoder.likelihood(decoder(zc[indices], zs[indices]), expected).mean()

    recipe = replace(RECIPES["default"], steps=steps, seed=seed)
    sampler = make_uniform_sampler(np.arange(len(zc)), _DECODER_BATCH_SIZE)
    train_auxiliary_model("Fitting the decoder", decoder, recipe, loader, sampler, compute_loss)
    return decoder


def decode_swapped_pairs(
    screen: CalibratedScreen, targets: Sequence[str], pair_count: int, step_count: int, seed: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Choose pairs of cells, and decode them.

    Return the rows of the pairs, of shape (pair, 2), and their original, reconstructed and swapped crops.
    """
    rng = np.random.default_rng(seed)
    values = screen.dataset.values
    rows = _sample_training_rows(screen, targets, pair_count, rng)
    loader = BatchLoader(values.store, values.slots[rows], screen.embedder.reader.loader.device)
    blocks = [block[:2] for block in screen.embedder.embed_cells(rows)]
    zc = np.concatenate([block[0] for block in blocks])
    zs = np.concatenate([block[1] for block in blocks])
    pairs = _choose_pairs(screen.cells.iloc[rows], zc, targets, pair_count, rng)
    content = loader.to_float_tensor(zc)
    style = loader.to_float_tensor(zs)
    decoder = fit_decoder(screen.embedder.fitted.model, loader, content, style, step_count, seed)
    indices = loader.to_index_tensor(pairs)
    originals = values[rows[pairs]].astype(np.float32)
    decoded = [
        decoder.decode_crops(content[indices.flatten()], style[style_indices.flatten()]).reshape(originals.shape)
        for style_indices in (indices, indices.flip(1))
    ]
    return rows[pairs], [originals, *decoded]


def _sample_training_rows(
    screen: CalibratedScreen, targets: Sequence[str], pair_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample the usable cells that train the decoder, including some of each of `targets`."""
    cell_targets = screen.cells["gene"]
    missing_targets = set(targets) - set(cell_targets[screen.labels.is_usable].unique())
    if missing_targets:
        raise InputError(
            f"No usable cell has --gene {min(missing_targets)}. "
            f"The perturbations are spelled {format_names(cell_targets.cat.categories)}."
        )
    rows = rng.permutation(np.flatnonzero(screen.labels.is_usable))
    target_rows = [rows[(cell_targets == name).to_numpy()[rows]][:pair_count] for name in targets]
    return np.unique(
        np.concatenate([rows[: _MAX_TRAINING_CELL_COUNTS[screen.embedder.reader.loader.device.type]], *target_rows])
    )


def _choose_pairs(
    cells: pd.DataFrame, zc: np.ndarray, targets: Sequence[str], pair_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Pair perturbed cells with controls from other environments or, if there are none, with other cells."""
    target_codes, target_names = pd.factorize(cells["gene"].astype(object))
    is_control = cells["is_control"].to_numpy()
    env_codes = cells["env"].cat.codes.to_numpy()
    means = average_by_group(zc - zc.mean(0), target_codes, len(target_names))
    distances = compute_excess_distance(means, np.bincount(target_codes), zc)
    distances[target_codes[is_control]] = -np.inf
    default_count = np.clip(np.isfinite(distances).sum(), 1, _MAX_DEFAULT_TARGET_COUNT)
    selected_codes = target_names.get_indexer(targets) if targets else np.argsort(-distances)[:default_count]
    pairs = []
    for code in np.resize(selected_codes, pair_count):
        candidates = rng.choice(np.flatnonzero(target_codes == code), _CANDIDATE_COUNT)
        first = candidates[np.argmax(zc[candidates] @ means[code])]
        is_other_env = env_codes != env_codes[first]
        partner_masks = is_other_env & is_control, is_other_env & (target_codes != code), target_codes >= 0
        is_partner = next(mask for mask in partner_masks if mask.any())
        pairs.append((first, rng.choice(np.flatnonzero(is_partner))))
    return np.array(pairs)
