"""The subsets and samples of cells that the scores use. They are the same for every embedding."""

from contextlib import suppress
from functools import cache, cached_property

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import UndefinedScore
from opscorrect.hits.batches import find_libraries
from opscorrect.stats.moments import count_pairs

MAX_SAMPLE_SIZE = 200_000
_MIN_SAMPLE_SIZE = 20_000
_MAX_SAMPLE_VALUE_COUNT = 64_000_000
_MIN_LIBRARY_GENE_COUNT = 3
_FITS_STATISTICS = "fits_statistics"

# Each cell is in one of four subsets, by its training status and the parity of its environment's index.
SUBSET_COUNT = 4
TRAINED_EVEN, UNTRAINED_EVEN, TRAINED_ODD, UNTRAINED_ODD = ALL_SUBSETS = tuple(range(SUBSET_COUNT))
TRAINED_SUBSETS = (TRAINED_EVEN, TRAINED_ODD)
UNTRAINED_SUBSETS = (UNTRAINED_EVEN, UNTRAINED_ODD)


class CellPartition:
    """The cells of `annotation`. `feature_count` is that of the widest embedding, and limits the sample size."""

    def __init__(self, annotation: Annotation, seed: int, feature_count: int) -> None:
        self.annotation = annotation
        self.seed = seed
        self.max_sample_size = min(MAX_SAMPLE_SIZE, max(_MIN_SAMPLE_SIZE, _MAX_SAMPLE_VALUE_COUNT // feature_count))
        self.get_sample = cache(self._draw_sample)

    @cached_property
    def has_trained_cells(self) -> bool:
        """Whether an embedding may have memorized the labels of some cells."""
        return self.annotation.is_untrained is not None and not self.annotation.is_untrained.all()

    @cached_property
    def has_fitted_cells(self) -> bool:
        """Whether some cells were trained on, or fitted the correction of a batch that was embedded after training."""
        return self.has_trained_cells or (
            self.annotation.is_untrained is not None and _FITS_STATISTICS in self.annotation.obs
        )

    @cached_property
    def subset(self) -> np.ndarray:
        """Each cell's subset. If the file records no split, all cells count as trained."""
        subset = np.zeros(len(self.annotation.obs), np.int8)
        if self.annotation.is_untrained is not None:
            subset += self.annotation.is_untrained
        with suppress(UndefinedScore):
            subset += np.where(self.annotation.env % 2, TRAINED_ODD, TRAINED_EVEN).astype(np.int8)
        return subset

    @cached_property
    def libraries(self) -> pd.Series:
        """The sub-library that holds most cells of each gene, as a code. Very small sub-libraries are merged."""
        units = self.annotation.units
        gene, names = pd.factorize(units.table["gene"].astype(object))
        try:
            env = self.annotation.env + 1
        except UndefinedScore:
            return pd.Series(0, names)
        gene_by_cell = np.append(np.where(units.table["is_control"], -1, gene), -1).astype(np.int32)[
            units.index_by_cell
        ]
        env_libraries = find_libraries(count_pairs(env, gene_by_cell, (env.max() + 1, len(names))))
        library = count_pairs(env_libraries[env], gene_by_cell, (env_libraries.max() + 1, len(names))).argmax(0)
        return pd.Series(np.where(np.bincount(library)[library] < _MIN_LIBRARY_GENE_COUNT, -1, library), names)

    def get_untrained_mask(self) -> np.ndarray:
        """Mark the cells that were not trained on. Raise `UndefinedScore` if there are none."""
        if self.annotation.is_untrained is None or not self.annotation.is_untrained.any():
            raise UndefinedScore("The file marks no cells as held out or new in obs['split'].")
        return self.annotation.is_untrained

    def _draw_sample(self, held_out: bool) -> np.ndarray:
        """Draw the sorted rows on which the batch scores are computed."""
        is_eligible = self.annotation.env >= 0
        if held_out:
            is_eligible &= self.get_untrained_mask()
        if held_out and _FITS_STATISTICS in self.annotation.obs:
            # A small new batch is fitted on all of its cells, and must not vanish from the sample.
            is_out_of_sample = is_eligible & ~self.annotation.obs[_FITS_STATISTICS].to_numpy(bool, na_value=False)
            has_out_of_sample_cells = np.bincount(self.annotation.env + 1, is_out_of_sample) > 0
            is_eligible &= is_out_of_sample | ~has_out_of_sample_cells[self.annotation.env + 1]
        rows = np.flatnonzero(is_eligible)
        if len(rows) <= self.max_sample_size:
            return rows
        return np.sort(np.random.default_rng(self.seed).choice(rows, self.max_sample_size, replace=False))
