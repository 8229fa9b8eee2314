"""Scores and profiles of an AnnData, made by opscorrect or by any other tool."""

from opscorrect.tl.functions import (
    corum_auprc,
    corum_auprc_chance,
    corum_paper_area,
    corum_recall,
    guide_map,
    knn_mixing,
    measurements,
    profiles,
    well_f1,
    well_f1_chance,
    well_f1_mlp,
)
from opscorrect.tl.genes import enriched_complexes, nearest_genes

__all__ = [
    "corum_auprc",
    "corum_auprc_chance",
    "corum_paper_area",
    "corum_recall",
    "enriched_complexes",
    "guide_map",
    "knn_mixing",
    "measurements",
    "nearest_genes",
    "profiles",
    "well_f1",
    "well_f1_chance",
    "well_f1_mlp",
]
