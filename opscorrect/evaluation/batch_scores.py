"""The batch scores of one embedding, on one sample of cells."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import pandas as pd

from opscorrect.errors import UndefinedScore
from opscorrect.evaluation.summary import EmbeddingSummary
from opscorrect.metrics import bootstrap, probes
from opscorrect.metrics.mixing import Neighborhoods

_PROBES = {"well_f1": probes.fit_logistic, "well_f1_mlp": probes.fit_mlp}


class BatchScorer:
    """Compares environments within each condition, and averages over conditions in proportion to their cells.

    With `held_out`, the sample holds only cells that were not trained on.
    """

    def __init__(self, summary: EmbeddingSummary, held_out: bool) -> None:
        self._summary = summary
        self._annotation = summary.partition.annotation
        self._seed = summary.partition.seed
        self._get_predictions = cache(self._run_probes)
        self.rows = summary.partition.get_sample(held_out)

    def compute_probe_f1(self, name: str) -> float:
        """Compute `well_f1` or `well_f1_mlp`."""
        return float(self._average([probes.compute_macro_f1(*labels) for labels in self._get_predictions(name)]))

    def bootstrap_probe_f1(self, name: str) -> np.ndarray:
        return self._average([bootstrap.bootstrap_f1(*labels, self._seed) for labels in self._get_predictions(name)])

    def compute_chance_f1(self) -> float:
        env_counts = [np.count_nonzero(np.bincount(self._annotation.env[rows]) > 1) for rows in self._condition_rows]
        return float(self._average(list(1 / np.maximum(env_counts, 2))))

    def compute_mixing(self) -> float:
        return float(self._average([neighborhoods.compute_mixing() for neighborhoods in self._neighborhoods]))

    def compute_mixing_given_target(self) -> float:
        """Compute mixing against the chance level at which each perturbation keeps its own environments."""
        units = self._annotation.units
        gene_by_unit = np.append(pd.factorize(units.table["gene"])[0], -1)
        scores = [
            neighborhoods.compute_mixing(gene_by_unit[units.index_by_cell[rows]])
            for neighborhoods, rows in zip(self._neighborhoods, self._condition_rows, strict=True)
        ]
        return float(self._average(scores))

    def bootstrap_mixing(self) -> np.ndarray:
        replicates = [
            bootstrap.bootstrap_ratio(neighborhoods.expected, neighborhoods.observed, neighborhoods.queries, self._seed)
            for neighborhoods in self._neighborhoods
        ]
        return self._average(replicates)

    def tabulate_neighbors(self) -> pd.DataFrame:
        """List the `observed` and `expected` fraction of same-environment neighbors, indexed by each query's row."""
        return pd.concat(
            pd.DataFrame({"observed": part.observed, "expected": part.expected}, rows[part.queries])
            for part, rows in zip(self._neighborhoods, self._condition_rows, strict=True)
        )

    @cached_property
    def _condition_rows(self) -> list[np.ndarray]:
        """The sampled rows of each condition that has environments to compare."""
        condition = self._annotation.condition[self.rows]
        parts = [self.rows[condition == code] for code in np.unique(condition)]
        parts = [rows for rows in parts if np.ptp(self._annotation.env[rows])]
        if not parts:
            raise UndefinedScore(
                f"There is only one {self._annotation.terms.environment} to compare. Name another column with --env."
            )
        return parts

    @cached_property
    def _neighborhoods(self) -> list[Neighborhoods]:
        return [
            Neighborhoods(self._summary.get_points(rows), self._annotation.env[rows], self._seed, self._summary.device)
            for rows in self._condition_rows
        ]

    def _run_probes(self, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        env = self._annotation.env
        return [
            probes.run_probe(self._summary.get_points(rows), env[rows], _PROBES[name], self._seed, self._summary.device)
            for rows in self._condition_rows
        ]

    def _average(self, scores: Sequence[float] | Sequence[np.ndarray]) -> np.ndarray:
        return np.average(scores, 0, [len(rows) for rows in self._condition_rows])
