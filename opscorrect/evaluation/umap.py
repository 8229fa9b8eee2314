"""The cells of a UMAP, which are the same for every embedding."""

from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.partition import ALL_SUBSETS, TRAINED_SUBSETS
from opscorrect.evaluation.scorer import Scorer
from opscorrect.evaluation.summary import EmbeddingSummary
from opscorrect.hits.replicates import average_guides_by_gene
from opscorrect.stats.grouped import compute_excess_distance, rank_within_groups
from opscorrect.stats.umap_layout import compute_umap

_MIN_CELL_COUNT = 30
_RANDOM_CELL_COUNT = 2500
_HIGHLIGHTED_GENE_COUNT = 6
_CELLS_PER_HIGHLIGHTED_GENE = 80


class UmapSample:
    """A random sample of cells, with extra cells of the genes that lie furthest out in the embedding of `scorer`.

    If some cells were trained on, those select the genes and only the others are shown. Neither memorized labels nor
    the selection can then separate a gene that has no effect.
    """

    def __init__(self, scorer: Scorer) -> None:
        partition = scorer.summary.partition
        units = partition.annotation.units
        self.is_held_out = partition.has_trained_cells
        sample = partition.get_sample(self.is_held_out)
        if len(sample) < _MIN_CELL_COUNT:
            raise UndefinedScore(f"A UMAP requires {_MIN_CELL_COUNT} cells not trained on; there are {len(sample)}.")
        highlighted = pd.Index([], dtype=object)
        with suppress(UndefinedScore):
            highlighted = self._select_genes(scorer.summary, sample)
        gene = np.append(highlighted.get_indexer(units.table["gene"].astype(object)), -1)[units.index_by_cell[sample]]
        random_rank = np.random.default_rng(partition.seed).permutation(len(sample))
        is_extra = (gene >= 0) & (rank_within_groups(gene + 1, random_rank) < _CELLS_PER_HIGHLIGHTED_GENE)
        is_shown = (random_rank < _RANDOM_CELL_COUNT) | is_extra
        self.rows = sample[is_shown]
        self.gene = pd.Categorical.from_codes(gene[is_shown], highlighted)
        self.env = partition.annotation.env_names.array[self.rows].remove_unused_categories()
        self.get_layout = cache(self._compute_layout)

    def _select_genes(self, summary: EmbeddingSummary, sample: np.ndarray) -> pd.Index:
        units = summary.partition.annotation.units
        subsets = TRAINED_SUBSETS if self.is_held_out else ALL_SUBSETS
        genes, profiles = average_guides_by_gene(*summary.guide_sums.compute_profiles(subsets))
        points = summary.get_points(sample)
        distances = compute_excess_distance(profiles - profiles.mean(0), genes["n_cells"].to_numpy(), points)
        genes = genes.iloc[np.argsort(-distances)]
        ranked = pd.Index(genes["gene"][~genes["is_control"]], dtype=object)
        sampled_units = np.unique(units.index_by_cell[sample])
        return ranked[ranked.isin(units.table["gene"].iloc[sampled_units[sampled_units >= 0]])][
            :_HIGHLIGHTED_GENE_COUNT
        ]

    def _compute_layout(self, scorer: Scorer) -> np.ndarray:
        return compute_umap(scorer.summary.get_points(self.rows).astype(np.float32), scorer.summary.partition.seed)
