"""Draws docs/before_after.png from the demo, which it runs in `demo/` unless that is up to date."""

from pathlib import Path

import anndata
from matplotlib.figure import Figure

import opscorrect as oc

oc.demo()
adata = anndata.read_h5ad("demo/embeddings.h5ad")
figure = Figure((11, 3.5), layout="constrained")
*umap_axes, curve_ax = figure.subplots(1, 3)
for ax, rep, title in zip(umap_axes, ("X_raw", "X_zc"), ("Before", "After"), strict=True):
    oc.pl.umap(adata, rep=rep, ax=ax)
    ax.get_legend().remove()
    ax.set_title(f"{title}: simulated cells, colored by well")
oc.pl.corum(adata, "demo/complexes.tsv", rep=["X_zc", "X_raw"], ax=curve_ax)
curve_ax.set_title("Genes that share a complex")
curve_ax.legend(curve_ax.lines, ["After", "Before", "Chance"], frameon=False)
figure.savefig(Path(__file__).parents[1] / "docs" / "before_after.png", dpi=110, metadata={"Software": None})
