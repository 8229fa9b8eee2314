"""Keys of `obsm` and columns of `obs` that `embed` writes and the analysis commands read."""

EMBEDDING_KEYS = ("X_zc", "X_zs", "X_raw")
MEASUREMENTS = "measurements"
CROP_ROW = "crop_row"
GENE_SUPERVISED_KEYS = ("X_projection", "X_ivae", "X_mcvae", "X_paper0", "X_paper1")
"""Baselines that are trained on gene labels, so that a gene with no effect can still separate from the controls."""


ROLES = ("plate", "well", "tile", "label", "y", "x", "gene", "guide", "image")
