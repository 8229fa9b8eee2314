"""Scores of an `.h5ad`, and the verdict."""
