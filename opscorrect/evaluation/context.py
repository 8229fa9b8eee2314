"""The state that the scores, the verdict and the plots of one evaluation share."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

import numpy as np
import torch

from opscorrect.cells.annotation import Annotation, LabelOptions
from opscorrect.errors import InputError, UndefinedScore, format_names
from opscorrect.evaluation.gene_reference import GeneReference
from opscorrect.evaluation.guide_sums import GuideSums
from opscorrect.evaluation.inputs import KEY_SEPARATOR, ScoredInputs
from opscorrect.evaluation.partition import CellPartition
from opscorrect.evaluation.scorer import Scorer
from opscorrect.evaluation.shared_reader import RowSample, SharedReader
from opscorrect.evaluation.subsamples import Subsamples
from opscorrect.evaluation.summary import EmbeddingSummary
from opscorrect.evaluation.umap import UmapSample
from opscorrect.hits.profiles import Profiles, find_hits
from opscorrect.io.h5ad_reader import RowSelection
from opscorrect.paths import PathInput

_MAX_TESTED_VALUE_COUNT = 150_000_000


class EvaluationContext:
    """Several embeddings of the same cells. The verdict judges the first of `keys`. Every result is computed once.

    With `collects_subsamples`, the data of the screen-size curve are collected during the same pass over each matrix.
    """

    def __init__(
        self,
        inputs: ScoredInputs,
        labels: LabelOptions,
        *,
        corum: PathInput | None = None,
        gene_table: PathInput | None = None,
        seed: int = 0,
        device: torch.device | None = None,
        collects_subsamples: bool = False,
    ) -> None:
        if seed < 0:
            raise InputError(f"--seed must be 0 or more, not {seed}.")
        self.inputs = inputs
        self.embeddings = inputs.embeddings
        self.manifest = inputs.embeddings.manifest
        self.keys = list(inputs.matrices)
        self.seed = seed
        self.device = device or torch.device("cpu")
        self.annotation = Annotation(self.embeddings.obs, self.manifest, labels)
        self.partition = CellPartition(self.annotation, seed, max(m.shape[1] for m in inputs.matrices.values()))
        self.reference = GeneReference(self.annotation, corum, gene_table)
        self._scorers = {
            key: Scorer(EmbeddingSummary(matrix, self.partition, self.device), self.reference)
            for key, matrix in inputs.matrices.items()
        }
        self._get_profiles = cache(self._find_hits)
        self.get_umap_sample = cache(lambda: UmapSample(self.get_scorer()))
        self.get_subsamples = cache(lambda: Subsamples.from_annotation(self.annotation, seed))
        self._collects_subsamples = collects_subsamples
        self._tested_readers: dict[str, SharedReader] = {}
        if collects_subsamples:
            self.get_scorer().summary.reader.register_factory(self._create_level_sums)

    @property
    def baseline_keys(self) -> list[str]:
        """The embeddings with which the first is compared. `X_zs` is meant to hold no biology."""
        return [key for key in self.keys[1:] if key.rpartition(KEY_SEPARATOR)[2] != "X_zs"]

    @property
    def biology_score(self) -> str:
        """The name of the score that the plots show by default."""
        return "guide_map" if self.reference.complexes is None else "corum_auprc"

    def select_keys(self, keys: list[str]) -> "EvaluationContext":
        """Return a context of the embeddings `keys`, which shares all results with this one."""
        unknown_keys = [key for key in keys if key not in self._scorers]
        if unknown_keys:
            raise InputError(f"{unknown_keys[0]} was not evaluated. rep takes {format_names(self._scorers)}.")
        selection = copy(self)
        selection.keys = keys
        return selection

    def get_scorer(self, key: str | None = None) -> Scorer:
        return self._scorers[key or self.keys[0]]

    def get_profiles(self) -> Profiles:
        """Return the result of the hit test for the first embedding."""
        profiles = self._get_profiles(self.keys[0])
        if isinstance(profiles, InputError):
            raise profiles
        return profiles

    def get_tested_rep(self, key: str) -> str | None:
        """Return the `rep` argument of `find_hits` that tests the embedding `key` as `opscorrect profiles` would."""
        if key not in self.inputs.reps:
            raise UndefinedScore(f"Hits are tested in the first file only, and {key} is in another.")
        return None if self.inputs.reps[key] == "X_zc" else self.inputs.reps[key]

    def pop_level_sums(self) -> GuideSums:
        """Return the first embedding's guide sums for each level of the subsamples, and release them."""
        return self.get_scorer().summary.reader.pop_result(self._create_level_sums)

    def pop_tested_matrices(self) -> dict[str, Any]:
        """Return the subsamples' `tested_rows` of each matrix. Those that the hit test reads are in memory if small."""
        rows = self.get_subsamples().tested_rows
        matrices = {rep: RowSelection(matrix, rows) for rep, matrix in self.embeddings.matrices.items()}
        return matrices | {
            rep: reader.pop_result(self._create_tested_sample).values
            for rep, reader in self._tested_readers.items()
            if self._can_collect_tested_rows(rep)
        }

    def _create_level_sums(self) -> GuideSums:
        self.reference.get_complexes()
        feature_count = self.get_scorer().summary.matrix.shape[1]
        return GuideSums(self.annotation, self.get_subsamples().level, feature_count, self.device)

    def _create_tested_sample(self) -> RowSample:
        return RowSample(self.get_subsamples().tested_rows, len(self.annotation.obs))

    def _can_collect_tested_rows(self, rep: str) -> bool:
        value_count = len(self.get_subsamples().tested_rows) * self.embeddings.matrices[rep].shape[1]
        return value_count <= _MAX_TESTED_VALUE_COUNT

    def _iter_tested_blocks(self, rep: str) -> Iterator[np.ndarray]:
        """Read the first file's matrix `rep` for the hit test, in a pass that also serves its other users."""
        readers = [self._scorers[key].summary.reader for key, name in self.inputs.reps.items() if name == rep]
        reader = readers[0] if readers else SharedReader(self.embeddings.matrices[rep])
        self._tested_readers[rep] = reader
        with suppress(UndefinedScore):
            if self._collects_subsamples and self._can_collect_tested_rows(rep):
                reader.register_factory(self._create_tested_sample)
        return reader.iter_blocks()

    def _find_hits(self, key: str) -> Profiles | InputError:
        """Return an error as a value, so that the cache also holds a test that cannot be run."""
        try:
            rep = self.get_tested_rep(key)
            return find_hits(
                self.embeddings,
                self.annotation,
                rep=rep,
                seed=self.seed,
                device=self.device,
                read_blocks=self._iter_tested_blocks,
            )
        except InputError as error:
            return error
