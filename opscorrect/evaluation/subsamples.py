"""The nested random subsamples of the cells that the screen-size curve analyzes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from opscorrect.cells.annotation import Annotation
from opscorrect.errors import UndefinedScore
from opscorrect.genes.cell_samples import mark_cells

_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_MIN_CELLS_PER_GENE = 8
_TESTED_GENE_COUNT_RANGE = (100, 500)
_MAX_TESTED_CELL_COUNT = 150_000
_MAX_CONTROL_CELL_COUNT = 50_000
_MIN_CONTROL_UNIT_COUNT = 200


@dataclass(frozen=True)
class Subsamples:
    """The subsamples depend only on the labels, so their values can be collected while the scores read a matrix.

    Attributes
    ----------
    cells_per_gene
        The median in the whole screen.
    level
        A cell of level n is in the subsamples of `fractions[n:]`.
    tested_rows
        The sorted rows of the genes and controls on which the hit test is repeated.
    """

    fractions: list[float]
    cells_per_gene: float
    level: np.ndarray
    tested_rows: np.ndarray

    @classmethod
    def from_annotation(cls, annotation: Annotation, seed: int) -> "Subsamples":
        """Draw the subsamples. Raise `UndefinedScore` if the genes have too few cells for two of them."""
        units = annotation.units
        guides = units.table.assign(n_cells=np.bincount(units.index_by_cell + 1)[1:])
        gene_sizes = guides[~guides["is_control"]].groupby("gene", observed=True)["n_cells"].sum()
        cells_per_gene = gene_sizes.median() if len(gene_sizes) else 0
        fractions = [fraction for fraction in _FRACTIONS if fraction * cells_per_gene >= _MIN_CELLS_PER_GENE]
        if len(fractions) < 2:
            raise UndefinedScore(
                f"The median {annotation.terms.target} has {cells_per_gene:.0f} cells; subsampling needs "
                f"{2 * _MIN_CELLS_PER_GENE}."
            )
        rng = np.random.default_rng(seed)
        level = np.searchsorted(fractions, rng.random(len(annotation.obs), np.float32)).astype(np.int8)
        return cls(fractions, cells_per_gene, level, _select_tested_rows(annotation, guides, gene_sizes, rng))


def _select_tested_rows(
    annotation: Annotation, guides: pd.DataFrame, gene_sizes: pd.Series, rng: np.random.Generator
) -> np.ndarray:
    """Select the cells of as many random genes and control guides as the limits allow."""
    gene_count = int(np.clip(_MAX_TESTED_CELL_COUNT / gene_sizes.mean(), *_TESTED_GENE_COUNT_RANGE))
    genes = rng.permutation(gene_sizes.index.to_numpy(object))[:gene_count]
    controls = guides["n_cells"][guides["is_control"]].sample(frac=1, random_state=rng)
    control_count = max(_MIN_CONTROL_UNIT_COUNT, np.count_nonzero(controls.cumsum() <= _MAX_CONTROL_CELL_COUNT))
    is_tested = guides["gene"].isin(genes) | guides.index.isin(controls.index[:control_count])
    return np.flatnonzero(mark_cells(annotation, is_tested))
