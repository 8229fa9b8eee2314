"""Plots of an AnnData of cells, or of the result of `evaluate`. Each takes `ax`, and returns the axes drawn on."""

from opscorrect.pl.batch import plate, surroundings, umap
from opscorrect.pl.biology import agreement, complexes, corum
from opscorrect.pl.cells import montage
from opscorrect.pl.comparison import scores, tradeoff, training
from opscorrect.pl.genes import gene_map
from opscorrect.pl.hit_plots import calibration, hits, moved, screen_size

__all__ = [
    "agreement",
    "calibration",
    "complexes",
    "corum",
    "gene_map",
    "hits",
    "montage",
    "moved",
    "plate",
    "scores",
    "screen_size",
    "surroundings",
    "tradeoff",
    "training",
    "umap",
]
