"""The profiles of one embedding, and the scores of how much biology they hold."""

from functools import cache, cached_property

import numpy as np
import pandas as pd

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.gene_reference import GeneReference
from opscorrect.evaluation.partition import ALL_SUBSETS, UNTRAINED_SUBSETS
from opscorrect.evaluation.summary import EmbeddingSummary
from opscorrect.hits.replicates import average_guides_by_gene
from opscorrect.metrics import bootstrap
from opscorrect.metrics.corum import GenePairs
from opscorrect.metrics.retrieval import GuideRetrieval


class BiologyScorer:
    """Guide and gene profiles, and their scores. With `held_out`, a profile holds only cells not trained on."""

    def __init__(self, summary: EmbeddingSummary, reference: GeneReference) -> None:
        self._summary = summary
        self._partition = summary.partition
        self._reference = reference
        self.get_gene_profiles = cache(self._average_genes)
        self.get_pairs = cache(self._pair_genes)

    def compute_guide_profiles(self, held_out: bool) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the labels and the profile of each guide."""
        if held_out:
            self._partition.get_untrained_mask()
        return self._summary.guide_sums.compute_profiles(UNTRAINED_SUBSETS if held_out else ALL_SUBSETS)

    def compute_null_auprcs(self, held_out: bool) -> np.ndarray:
        """Compute the AUPRC under permutations of the genes within each sub-library."""
        libraries = self._partition.libraries[self.get_gene_profiles(held_out)[0]["gene"]].to_numpy()
        return self.get_pairs(held_out).compute_null_auprcs(libraries, self._partition.seed)

    def compute_guide_map(self, held_out: bool) -> float:
        """Compute `guide_map`. Its queries are never guides that were trained on, with or without `held_out`."""
        if held_out:
            self._partition.get_untrained_mask()
        return float(self._average_precisions.mean())

    def bootstrap_guide_map(self) -> np.ndarray:
        retrieval = self._retrieval[0]
        counts = np.ones(len(retrieval.queries))
        gene = retrieval.gene[retrieval.queries]
        return bootstrap.bootstrap_ratio(self._average_precisions, counts, gene, self._partition.seed)

    def compute_null_guide_maps(self) -> np.ndarray:
        """Compute `guide_map` with each query assigned to another gene of its sub-library."""
        retrieval, gene_names = self._retrieval
        return retrieval.compute_null_maps(self._partition.libraries[gene_names].to_numpy(), self._partition.seed)

    def _average_genes(self, held_out: bool) -> tuple[pd.DataFrame, np.ndarray]:
        return average_guides_by_gene(*self.compute_guide_profiles(held_out))

    def _pair_genes(self, held_out: bool) -> GenePairs:
        self._reference.get_complexes()
        return self._reference.pair_genes(*self.get_gene_profiles(held_out))

    @cached_property
    def _retrieval(self) -> tuple[GuideRetrieval, np.ndarray]:
        """The retrieval task, in which all guides are candidates, and the name of each guide's gene."""
        terms = self._partition.annotation.terms
        table, profiles = self.compute_guide_profiles(held_out=False)
        if table["guide"].isna().all():
            raise UndefinedScore("The cells have no guides.")
        is_candidate = (table["guide"].notna() & ~table["is_control"]).to_numpy()
        is_query = np.ones(len(table), bool)
        if self._partition.has_trained_cells:
            annotation = self._partition.annotation
            assert annotation.is_untrained is not None
            trained_counts = np.bincount(annotation.units.index_by_cell + 1, ~annotation.is_untrained)[1:]
            is_query = trained_counts[table.index] == 0
            if not is_query[is_candidate].any():
                raise UndefinedScore(
                    f"All {is_candidate.sum():,} {terms.guides} have cells with split='train', so their labels may be "
                    "memorized. To score them regardless, delete obs['split']."
                )
        gene_names = table["gene"].to_numpy(object)[is_candidate]
        return GuideRetrieval(profiles[is_candidate], pd.factorize(gene_names)[0], is_query[is_candidate]), gene_names

    @cached_property
    def _average_precisions(self) -> np.ndarray:
        return self._retrieval[0].compute_average_precisions(self._summary.device)
