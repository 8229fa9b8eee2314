import anndata
import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def make_cells():
    """Build an AnnData of Gaussian noise with batch offsets: genes G000 on, four guides each, and control guides."""

    def build_anndata(gene_count=60, cells_per_guide=40, feature_count=12, control_count=60, guide_std=0.05, seed=0):
        rng = np.random.default_rng(seed)
        genes = [f"G{number:03d}" for number in range(gene_count) for _ in range(4)] + ["nontargeting"] * control_count
        guide = rng.permutation(np.repeat(np.arange(len(genes)), cells_per_guide))
        well = rng.integers(4, size=len(guide))
        values = rng.normal(size=(len(guide), feature_count)) + rng.normal(size=(4, feature_count))[well]
        values += guide_std * rng.normal(size=(len(genes), feature_count))[guide]
        obs = pd.DataFrame(
            {
                "well": [f"A{number + 1}" for number in well],
                "gene": np.array(genes)[guide],
                "guide": [f"sg{number}" for number in guide],
            },
            [f"cell{row}" for row in range(len(guide))],
        )
        return anndata.AnnData(values.astype(np.float32), obs)

    return build_anndata
