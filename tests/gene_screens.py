"""Small screens whose genes fall into known modules."""

import anndata
import numpy as np
import pandas as pd

MODULE_COUNT = 4
FEATURE_COUNT = 16


def simulate_module_cells(hit_count=24, gene_count=40, seed=0):
    """Gene n, if under `hit_count`, shifts feature n % 4 in interphase cells and feature n // 6 + 8 in mitotic ones."""
    rng = np.random.default_rng(seed)
    guide_genes = np.append(np.repeat(np.arange(gene_count), 3), np.full(60, gene_count))
    guides = np.repeat(np.arange(len(guide_genes)), 30)
    genes = guide_genes[guides]
    is_mitotic = rng.random(len(guides)) < 0.5
    values = rng.normal(size=(len(guides), FEATURE_COUNT))
    rows = np.flatnonzero(genes < hit_count)
    values[rows, np.where(is_mitotic[rows], genes[rows] // 6 + 8, genes[rows] % MODULE_COUNT)] += 4
    names = np.array([f"G{index:02d}" for index in range(gene_count)] + ["nontargeting"])
    obs = {
        "gene": names[genes],
        "guide": [f"sg{index}" for index in guides],
        "well": rng.choice(["A1", "A2"], len(guides)),
        "phase": np.where(is_mitotic, "mitotic", "interphase"),
    }
    return anndata.AnnData(values.astype(np.float32), pd.DataFrame(obs).rename(index=str))


def simulate_gene_profiles(module_count, module_size, noise=0.5, seed=0):
    """Create another tool's gene profiles, in which gene n belongs to module n // `module_size`."""
    rng = np.random.default_rng(seed)
    modules = np.repeat(np.arange(module_count), module_size)
    values = rng.normal(size=(module_count, 32))[modules] + noise * rng.normal(size=(len(modules), 32))
    return anndata.AnnData(
        values, pd.DataFrame({"module": modules}, [f"G{index:02d}" for index in range(len(modules))])
    )
