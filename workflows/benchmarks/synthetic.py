"""Inputs of any size for the speed benchmarks, drawn much faster than `simulate` renders them."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from opscorrect.inference.h5ad_writer import add_embeddings, start_h5ad
from opscorrect.outputs import create_manifest

GENE_COUNT = 5050
MEASUREMENT_COUNT = 540
"""The number of measurements that `embed` writes for four channels."""
WELL_COUNT = 34
_GUIDES_PER_GENE = 4
_GENES_PER_COMPLEX = 5
_MAX_COMPLEX_GENE_COUNT = 1200
_CELLS_PER_TILE = 600
_MIN_CELLS_PER_WELL = 500
_TILE_SIDE = 2960
_CHANNEL_COUNT = 4
_FACTOR_COUNT = 64
_GENE_EFFECT = 0.15
_VALUES_PER_CHUNK = 2**25
_ROWS_PER_BLOCK = 100_000


def _name_codes(codes: np.ndarray, prefix: str) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index([f"{prefix}{n}" for n in range(codes.max() + 1)], dtype=object))


def draw_labels(cell_count: int, gene_count: int = GENE_COUNT, max_well_count: int = WELL_COUNT) -> pd.DataFrame:
    """Draw a cell table with the design of the paper's screen: pooled wells, and 4 guides for each gene."""
    rng = np.random.default_rng(0)
    rows = np.arange(cell_count)
    well_count = int(np.clip(cell_count // _MIN_CELLS_PER_WELL, 2, max_well_count))
    control_guide_count = max(20, gene_count // 20)
    guides = rng.integers(0, _GUIDES_PER_GENE * gene_count + control_guide_count, cell_count)
    genes = _name_codes(np.minimum(guides // _GUIDES_PER_GENE, gene_count), "G")
    tile_count = max(1, cell_count // well_count // _CELLS_PER_TILE)
    columns = {
        "plate": _name_codes(np.zeros_like(rows), "P"),
        "well": _name_codes(rows * well_count // cell_count, "W"),
        "tile": _name_codes(rng.integers(0, tile_count, cell_count), "T"),
        "label": rows,
        "y": _TILE_SIDE * rng.random(cell_count),
        "x": _TILE_SIDE * rng.random(cell_count),
        "gene": genes.rename_categories({f"G{gene_count}": "nontargeting"}),
        "guide": _name_codes(guides, "sg"),
    }
    return pd.DataFrame(columns)


def _draw_gene_effects(labels: pd.DataFrame) -> np.ndarray:
    """Draw one row for each gene. The genes of a complex share an effect, and the controls have none."""
    genes = labels["gene"].cat.categories
    effects = _GENE_EFFECT * np.random.default_rng(1).standard_normal((len(genes), _FACTOR_COUNT), np.float32)
    effects = effects[np.arange(len(genes)) // _GENES_PER_COMPLEX]
    effects[genes == "nontargeting"] = 0
    return effects


def draw_points(labels: pd.DataFrame, well_effect: float, seed: int) -> np.ndarray:
    """Draw an embedding of correlated noise with gene and well effects."""
    shared_rng = np.random.default_rng(0)
    well_count = max(WELL_COUNT, len(labels["well"].cat.categories))
    well_effects = well_effect * shared_rng.standard_normal((well_count, _FACTOR_COUNT), np.float32)
    mixing = shared_rng.standard_normal((_FACTOR_COUNT, _FACTOR_COUNT), np.float32)
    points = np.random.default_rng([2, seed]).standard_normal((len(labels), _FACTOR_COUNT), np.float32)
    points += well_effects[labels["well"].cat.codes] + _draw_gene_effects(labels)[labels["gene"].cat.codes]
    return points @ mixing


def write_complexes(path: Path, gene_count: int = GENE_COUNT) -> pd.Series:
    """Write the complex of each gene, and return it."""
    numbers = np.arange(min(gene_count, _MAX_COMPLEX_GENE_COUNT))
    complex_of_gene = pd.Series(numbers // _GENES_PER_COMPLEX, [f"G{number}" for number in numbers])
    complex_of_gene.rename("group").rename_axis("gene_name").to_csv(path)
    return complex_of_gene


def write_gene_table(path: Path, gene_count: int) -> None:
    """Write a table in HGNC's format that spreads the genes over the arms of 22 chromosomes."""
    rows = [(f"G{number}", "", f"{1 + number % 22}{'pq'[number // 22 % 2]}11") for number in range(gene_count)]
    pd.DataFrame(rows, columns=["symbol", "prev_symbol", "location"]).to_csv(path, sep="\t", index=False)


def draw_measurements(points: np.ndarray, column_count: int, seed: int) -> np.ndarray:
    """Draw a matrix of full rank: random combinations of the columns of `points`, plus independent noise."""
    loadings = np.random.default_rng(3).standard_normal((points.shape[1], column_count), np.float32) / points.shape[1]
    measurements = np.random.default_rng([4, seed]).random((len(points), column_count), np.float32)
    measurements += points @ loadings
    return measurements


def write_embeddings(
    path: Path, cell_count: int, gene_count: int, column_count: int = MEASUREMENT_COUNT, well_count: int = WELL_COUNT
) -> None:
    """Write an .h5ad with the matrices that `embed` writes, and `column_count` measurements.

    One guide in four is held out. The column `phase` has three classes, and `treatment` alternates between wells.
    """
    obs = draw_labels(cell_count, gene_count, well_count)
    obs["env"] = obs["well"]
    obs["is_control"] = obs["gene"] == "nontargeting"
    obs["split"] = pd.Categorical.from_codes(np.sign(obs["guide"].cat.codes % _GUIDES_PER_GENE), ["held_out", "train"])
    obs["qc_reason"] = pd.Categorical.from_codes(np.zeros(cell_count, np.int8), [""])
    obs["phase"] = pd.Categorical.from_codes(np.random.default_rng(5).integers(0, 3, cell_count), ["G1", "S", "G2"])
    obs["treatment"] = pd.Categorical.from_codes(obs["well"].cat.codes % 2, ["DMSO", "drug"])
    names = [f"feature{number}" for number in range(column_count)]
    manifest = create_manifest("embeddings", "", contrasted="guides", measurements=names, size=0, channels=[])
    start_h5ad(path, obs, manifest)
    block_size = min(_ROWS_PER_BLOCK, _VALUES_PER_CHUNK // column_count)

    def draw_block(start: int) -> list[np.ndarray]:
        labels = obs[start : start + block_size]
        zc = draw_points(labels, 0.02, start)
        zs = draw_points(labels, 1, start)
        return [zc, zs, (zc + zs)[:, :50], draw_measurements(zc, column_count, start)]

    add_embeddings(path, map(draw_block, range(0, cell_count, block_size)), 0)


def render_crops(directory: Path, cell_count: int, gene_count: int, side: int, device: torch.device) -> dict[str, Path]:
    """Render crops on `device`, write them under `directory`, and return the arguments of `ingest`.

    A cell is a Gaussian spot, modulated by smooth radial patterns whose weights the genes shift. Each well has a gain
    and an offset for each channel.
    """
    directory.mkdir(parents=True, exist_ok=True)
    paths = {"crops": directory / "crops.npy", "cells": directory / "cells.parquet"}
    labels = draw_labels(cell_count, gene_count)
    labels.to_parquet(paths["cells"])
    generator = torch.Generator(device).manual_seed(0)

    def draw_normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    axis = torch.linspace(-1, 1, side, device=device)
    radius = torch.hypot(axis[:, None], axis).flatten()
    radial_profiles = F.interpolate(draw_normal(_FACTOR_COUNT, _CHANNEL_COUNT, 12), 150, mode="linear")
    patterns = 0.04 * radial_profiles[..., (100 * radius).long()].flatten(1)
    spot = 3000 * torch.exp(-3 * radius**2)
    gains = torch.exp(0.2 * draw_normal(WELL_COUNT, _CHANNEL_COUNT, 1))
    offsets = 400 * torch.exp(0.15 * draw_normal(WELL_COUNT, _CHANNEL_COUNT, 1))
    effects = torch.from_numpy(_draw_gene_effects(labels)).to(device)
    codes = torch.from_numpy(np.stack([labels[name].cat.codes for name in ("gene", "well")], 1).astype(np.int64))

    header = {"descr": "<u2", "fortran_order": False, "shape": (cell_count, _CHANNEL_COUNT, side, side)}
    with paths["crops"].open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in codes.to(device).split(_VALUES_PER_CHUNK // patterns.shape[1]):
            genes, wells = chunk.T
            factors = draw_normal(len(chunk), _FACTOR_COUNT) + effects[genes]
            pixels = (factors @ patterns).exp_().unflatten(1, (_CHANNEL_COUNT, -1)).mul_(spot)
            pixels.mul_(gains[wells]).add_(offsets[wells]).add_(draw_normal(*pixels.shape), alpha=40)
            # Values in this range have the same bytes as int16 and as uint16.
            pixels.clamp_(0, torch.iinfo(torch.int16).max).short().cpu().numpy().tofile(file)
    return paths
