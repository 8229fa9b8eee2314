"""The scores of one embedding, by name, with their intervals and their chance levels."""

from functools import cache

import numpy as np

from opscorrect.evaluation.batch_scores import BatchScorer
from opscorrect.evaluation.biology_scores import BiologyScorer
from opscorrect.evaluation.gene_reference import GeneReference
from opscorrect.evaluation.summary import EmbeddingSummary
from opscorrect.metrics import bootstrap
from opscorrect.metrics.corum import GenePairs

_COMPLEX_SCORES = {
    "corum_auprc": GenePairs.compute_auprc,
    "corum_auprc_chance": GenePairs.compute_chance,
    "corum_paper_area": GenePairs.compute_paper_area,
    "corum_recall": GenePairs.compute_recall,
}
SCORES = (*_COMPLEX_SCORES, "well_f1", "well_f1_mlp", "well_f1_chance", "knn_mixing", "guide_map")
INTERVAL_SCORES = ("corum_auprc", "guide_map", "knn_mixing", "well_f1_mlp", "well_f1")


class Scorer:
    """Computes each result once, for the table, the verdict and the plots. `held_out` selects the untrained cells.

    Every method raises `UndefinedScore` if the score has no value on these cells.
    """

    def __init__(self, summary: EmbeddingSummary, reference: GeneReference) -> None:
        self.summary = summary
        self.biology = BiologyScorer(summary, reference)
        self._get_batch_scorer = cache(lambda held_out: BatchScorer(summary, held_out))
        self._get_score = cache(self._compute_score)
        self._get_replicates = cache(self._bootstrap_score)
        self.get_null_scores = cache(self._compute_null_scores)

    def get_batch_scorer(self, held_out: bool = False) -> BatchScorer:
        return self._get_batch_scorer(self._is_subset(held_out))

    def get_score(self, name: str, held_out: bool = False) -> float:
        """Return one of `SCORES`."""
        return self._get_score(name, self._is_subset(held_out))

    def get_replicates(self, name: str, held_out: bool = False) -> np.ndarray:
        """Return the bootstrap replicates of one of `INTERVAL_SCORES`."""
        return self._get_replicates(name, self._is_subset(held_out) and name != "guide_map")

    def get_estimate(self, name: str, held_out: bool = False) -> tuple[float, float, float]:
        """Return one of `INTERVAL_SCORES`, and the ends of its 95% interval."""
        return self.get_score(name, held_out), *bootstrap.compute_interval(self.get_replicates(name, held_out))

    def get_chance(self, name: str, held_out: bool = False) -> float:
        """Return the value of one of `INTERVAL_SCORES` for an embedding that is unrelated to the labels."""
        if name == "knn_mixing":
            return 1.0
        if name.startswith("well_f1"):
            return self.get_score("well_f1_chance", held_out)
        return float(self.get_null_scores(name, self._is_subset(held_out) and name != "guide_map").mean())

    def _is_subset(self, held_out: bool) -> bool:
        """If no cell was trained on or fitted, the held-out scores are those of all cells."""
        partition = self.summary.partition
        return held_out and (partition.annotation.is_untrained is None or partition.has_fitted_cells)

    def _compute_score(self, name: str, held_out: bool) -> float:
        if name in _COMPLEX_SCORES:
            return _COMPLEX_SCORES[name](self.biology.get_pairs(held_out))
        if name == "guide_map":
            return self.biology.compute_guide_map(held_out)
        batch_scorer = self._get_batch_scorer(held_out)
        if name == "knn_mixing":
            return batch_scorer.compute_mixing()
        return batch_scorer.compute_chance_f1() if name == "well_f1_chance" else batch_scorer.compute_probe_f1(name)

    def _bootstrap_score(self, name: str, held_out: bool) -> np.ndarray:
        if name == "corum_auprc":
            return bootstrap.bootstrap_auprc(self.biology.get_pairs(held_out), self.summary.partition.seed)
        if name == "guide_map":
            return self.biology.bootstrap_guide_map()
        batch_scorer = self._get_batch_scorer(held_out)
        return batch_scorer.bootstrap_mixing() if name == "knn_mixing" else batch_scorer.bootstrap_probe_f1(name)

    def _compute_null_scores(self, name: str, held_out: bool) -> np.ndarray:
        """Draw `corum_auprc` or `guide_map` with the genes permuted within their sub-libraries."""
        if name == "guide_map":
            return self.biology.compute_null_guide_maps()
        return self.biology.compute_null_auprcs(held_out)
