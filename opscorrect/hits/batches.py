"""Blocks: the sets of environments within which perturbations and controls are compared."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import UndefinedScore
from opscorrect.hits.replicates import WELLS, Replicates, encode_pairs, find_example_rows
from opscorrect.io.tables import to_categorical
from opscorrect.stats.moments import count_pairs

MIN_LIBRARY_OVERLAP = 0.7
"""Environments hold one library if their cells share guides at least this often, relative to a fully pooled screen."""
MAX_OVERLAP = 2.0


@dataclass(frozen=True)
class Batches:
    """Where each cell grew. A block is a sub-library under one condition or, if arrayed, an environment."""

    env: np.ndarray
    location: np.ndarray
    """Each cell's well within its environment."""
    condition: np.ndarray
    """The condition of each environment."""
    library: np.ndarray
    """The sub-library of each environment."""
    block: np.ndarray
    """The block of each environment."""

    @classmethod
    def from_annotation(cls, annotation: Annotation, replicates: Replicates) -> "Batches":
        """Find the sub-libraries from the guides that environments share."""
        env = np.zeros(len(replicates.index_by_cell), np.int32)
        with suppress(UndefinedScore):
            env = annotation.env + 1
        # An environment that the user names may span conditions.
        env, _, condition = encode_pairs(env, annotation.design_condition + 1)
        location = env
        for name in ("plate", "well"):
            if name in annotation.obs:
                location = encode_pairs(location, to_categorical(annotation.obs[name]).cat.codes.to_numpy() + 1)[0]
        if replicates.kind == WELLS:
            return cls(env, location, condition, np.zeros(len(condition), int), np.arange(len(condition)))
        guides = np.where(replicates.table["is_control"], -1, replicates.identity)
        guide_of_cell = np.append(guides, -1).astype(np.int32)[replicates.index_by_cell]
        library = find_libraries(count_pairs(env, guide_of_cell, (len(condition), max(1, guides.max() + 1))))
        return cls(env, location, condition, library, encode_pairs(library, condition)[0])

    def merge_by_library(self) -> "Batches":
        """Return batches in which each sub-library is one environment, whatever its conditions."""
        libraries = np.arange(self.library.max() + 1)
        return Batches(self.library[self.env], self.location, np.zeros_like(libraries), libraries, libraries)

    def get_block_values(self, env_values: np.ndarray) -> np.ndarray:
        """Look up `condition` or `library` for each block."""
        return env_values[find_example_rows(self.block, self.block.max() + 1)]


def find_libraries(counts: sparse.csr_array) -> np.ndarray:
    """Cluster environments by the guides that they share. `counts` is (environment, guide), without controls."""
    env_sizes = counts.sum(1)
    has_guides = env_sizes > 0
    library = np.zeros(len(env_sizes), int)
    if has_guides.sum() < 2:
        return library
    counts = counts[np.flatnonzero(has_guides)]
    shared = (sparse.csr_array(counts / np.maximum(counts.sum(0) - 1, 1)) @ counts.T).toarray()
    overlap = shared * env_sizes.sum() / np.outer(env_sizes[has_guides], env_sizes[has_guides])
    distances = squareform(MAX_OVERLAP - overlap.clip(max=MAX_OVERLAP), checks=False)
    library[has_guides] = fcluster(linkage(distances, "average"), MAX_OVERLAP - MIN_LIBRARY_OVERLAP, "distance") - 1
    # An environment of controls alone joins the largest library.
    library[~has_guides] = np.bincount(library, env_sizes).argmax()
    return library
