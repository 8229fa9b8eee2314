"""Feature tables of pooled screens with known effects, to which tests add one nuisance at a time."""

import anndata
import numpy as np
import pandas as pd

import opscorrect as oc


def make_pooled_table(cell_count=6000, gene_count=20, feature_count=8, effect=1.0, well_count=4, seed=0):
    """Draw independent normal features. Gene n has 4 guides, and adds `effect` to feature n % 4 if n is even."""
    rng = np.random.default_rng(seed)
    guide = rng.integers(0, 5 * gene_count, cell_count)
    gene = np.minimum(guide // 4, gene_count)
    values = rng.normal(size=(cell_count, feature_count))
    values[np.arange(cell_count), gene // 2 % 4] += effect * ((gene % 2 == 0) & (gene < gene_count))
    gene_names = np.array([f"G{index:03d}" for index in range(gene_count)] + ["nontargeting"])
    labels = {
        "well": np.char.add("A", rng.integers(1, well_count + 1, cell_count).astype(str)),
        "tile": rng.integers(0, 8, cell_count),
        "y": rng.uniform(0, 1000, cell_count),
        "x": rng.uniform(0, 1000, cell_count),
        "gene": gene_names[gene],
        "guide": np.char.add("sg", guide.astype(str)),
    }
    return pd.DataFrame(labels).join(pd.DataFrame(values).add_prefix("shape"))


def train_on_table(table, name="table", **options):
    table.to_parquet(f"{name}.parquet")
    return oc.train(features=f"{name}.parquet", out=f"{name}-run", device="cpu", **{"steps": 0, "alpha": 1} | options)


def embed_table(run, table, name="new") -> anndata.AnnData:
    table.to_parquet(f"{name}.parquet")
    return oc.embed(run, features=f"{name}.parquet", device="cpu")


def get_measurements(adata):
    """Return the labels of the cells, joined to their corrected features."""
    values = pd.DataFrame(adata.obsm["measurements"], adata.obs_names).add_prefix("shape")
    return adata.obs.join(values)
