"""The speed baselines: a straightforward implementation of each stage with the usual libraries."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import zarr
from dask.system import CPU_COUNT
from scipy.spatial.distance import cdist
from skimage.transform import resize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, scale
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from opscorrect.datasets.samplers import GeneSampler
from opscorrect.model.encoders import ENCODERS
from opscorrect.model.losses import compute_invariance_loss, compute_log_affinity, compute_supcon_loss
from opscorrect.model.scbd import DIMENSIONS, build_head

CROP = 100
SIZE = 32
CHANNEL_COUNT = 4
_CELLS_PER_GENE = 16
_DECODER_WIDTH = 128
_NEIGHBOR_COUNT = 30

Batches = Iterator[list[Tensor]]


def read_zarr_tile(plate: Path, well: str, tile: int) -> np.ndarray:
    return np.asarray(zarr.open_array(plate / well[0] / well[1:] / str(tile) / "0", mode="r")[:])


def process_tiles(read_tile: Callable[[str, int], np.ndarray], cells: pd.DataFrame, extract_crops: bool) -> None:
    """Decode every tile on all cores and, with `extract_crops`, slice and resize each cell."""

    def process_tile(group: tuple[tuple[str, int], pd.DataFrame]) -> list[np.ndarray]:
        (well, tile), tile_cells = group
        image = read_tile(well, tile)
        if not extract_crops:
            return []
        corners = (tile_cells[["y", "x"]].round().astype(int) - CROP // 2).clip(lower=0).to_numpy()
        boxes = (image[:, y : y + CROP, x : x + CROP] for y, x in corners)
        return [resize(box, (len(box), SIZE, SIZE), preserve_range=True).astype(np.uint16) for box in boxes]

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(process_tile, cells.groupby(["well", "tile"])))


def normalize_pixels(crops: Tensor) -> Tensor:
    return (crops.asinh() - 7) / 7


class CropDataset(Dataset):
    """Reads one 100-pixel crop and one DataFrame row for each call, then resizes and normalizes the crop."""

    def __init__(self, pixels: np.ndarray, cells: pd.DataFrame) -> None:
        self.pixels = pixels
        self.cells = cells.assign(target=pd.factorize(cells["gene"])[0], env=pd.factorize(cells["well"])[0])

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        row = self.cells.iloc[index]
        crop = torch.from_numpy(self.pixels[index].astype(np.float32))
        crop = F.interpolate(crop[None], (SIZE, SIZE), mode="bilinear", antialias=True)[0]
        return normalize_pixels(crop), row["target"], row["env"]


def load_batches(
    dataset: CropDataset, batch_size: int, batch_count: int, device: torch.device, by_gene: bool = False
) -> Batches:
    rng = np.random.default_rng(0)
    target = dataset.cells["target"].to_numpy()
    labeled = np.flatnonzero(target >= 0)
    sample_genes = GeneSampler(labeled, target[labeled], batch_size // _CELLS_PER_GENE, _CELLS_PER_GENE)
    batches = [labeled[sample_genes(rng)] if by_gene else rng.choice(labeled, batch_size) for _ in range(batch_count)]
    loader = DataLoader(
        dataset,
        batch_sampler=[batch.tolist() for batch in batches],
        num_workers=CPU_COUNT,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    return ([part.to(device) for part in batch] for batch in loader)


def build_encoders(name: str, device: torch.device) -> nn.ModuleList:
    """Build the encoders of `zc` and `zs`."""
    backbones = [ENCODERS[name](CHANNEL_COUNT, SIZE) for _ in range(2)]
    width = backbones[0].feature_count
    return nn.ModuleList(nn.Sequential(backbone, build_head(width, width)) for backbone in backbones).to(device)


def _build_decoder() -> nn.Sequential:
    """Build a decoder from an embedding to maps of 32 pixels, in four doublings."""
    width = 2 * _DECODER_WIDTH
    layers = [nn.Linear(DIMENSIONS, 4 * width), nn.GELU(), nn.Unflatten(1, (width, 2, 2))]
    for output_width in (width, width, width, _DECODER_WIDTH):
        upsample = nn.ConvTranspose2d(width, width, 3, 2, 1, output_padding=1)
        layers += [upsample, nn.GELU(), nn.Conv2d(width, output_width, 3, padding=1), nn.GELU()]
    return nn.Sequential(*layers)


def train_steps(
    encoders: nn.ModuleList, batches: Batches, with_decoders: bool, learning_rate: float
) -> Iterator[Tensor]:
    """Train with the paper's recipe in eager float32, and yield the loss of each step."""
    decoders = nn.ModuleList()
    if with_decoders:
        decoders.extend([_build_decoder(), _build_decoder(), nn.Conv2d(_DECODER_WIDTH, CHANNEL_COUNT, 1)])
        decoders.to(next(encoders.parameters()).device)
    optimizer = torch.optim.AdamW([*encoders.parameters(), *decoders.parameters()], learning_rate)
    for pixels, target, env in batches:
        zc, zs = (F.normalize(encoder(pixels)) for encoder in encoders)
        loss = (
            compute_supcon_loss(compute_log_affinity(zc), target)
            + compute_supcon_loss(compute_log_affinity(zs), env)
            + compute_invariance_loss(compute_log_affinity(zc), env)
        )
        if with_decoders:
            loss = loss + F.mse_loss(decoders[2](decoders[0](zc.detach()) + decoders[1](zs.detach())), pixels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


@torch.no_grad()
def embed_batches(batches: Batches, device: torch.device) -> Iterator[Tensor]:
    encoders = build_encoders("resnet18", device).eval()
    for pixels, _, _ in batches:
        yield torch.cat([F.normalize(encoder(pixels)) for encoder in encoders], 1).cpu()


def compute_scores(
    points: np.ndarray, obs: pd.DataFrame, complex_of_gene: pd.Series, sample_size: int, query_count: int
) -> tuple[float, float, float]:
    """Compute `corum_auprc` of all cells, and `well_f1` and `knn_mixing` of a sample."""
    guides = pd.DataFrame(points, obs.index).groupby([obs["gene"], obs["guide"]], observed=True).mean()
    genes = guides.groupby("gene", observed=True).mean().astype(float).apply(scale).loc[complex_of_gene.index]
    upper = np.triu_indices(len(genes), 1)
    shares_complex = complex_of_gene.to_numpy()[:, None] == complex_of_gene.to_numpy()
    auprc = average_precision_score(shares_complex[upper], 1 - cdist(genes, genes, "cosine")[upper])

    rows = np.random.default_rng(0).permutation(len(obs))[:sample_size]
    points = points[rows]
    env = obs["well"].cat.codes.to_numpy()[rows]
    standardized = StandardScaler().fit_transform(points)
    fit_points, test_points, fit_env, test_env = train_test_split(standardized, env, train_size=0.6, random_state=0)
    probe = LogisticRegression(class_weight="balanced", max_iter=1000).fit(fit_points, fit_env)

    index = NearestNeighbors(n_neighbors=_NEIGHBOR_COUNT + 1).fit(points)
    neighbors = index.kneighbors(points[:query_count], return_distance=False)[:, 1:]
    chance = np.sum((np.bincount(env) / len(env)) ** 2)
    mixing = chance / np.mean(env[neighbors] == env[:query_count, None])
    return auprc, f1_score(test_env, probe.predict(test_points), average="macro"), mixing
