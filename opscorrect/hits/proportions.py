"""Whether a gene changes the fraction of its cells in each class."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from opscorrect.hits.analysis import ClassAnalysis
from opscorrect.hits.replicates import WELLS, Replicates, find_example_rows
from opscorrect.hits.summary import CellIndex, MatrixSummary
from opscorrect.stats.moments import count_pairs

COLUMNS = ["gene", "class", "fraction", "null_fraction", "p_value"]
ROWS_PER_BLOCK = 100_000


def compare_proportions(index: CellIndex, classified: Replicates, seed: int) -> pd.DataFrame:
    """Test each gene's fraction of cells in each class. `index` is of replicates that are not split by class.

    The permutation test of the class's indicator allows for guide-specific effects, and Fisher's test for the skew of
    small counts. The p-value is the larger of the two.
    """
    class_of_cell = np.append(classified.class_codes, -1).astype(np.int8)[classified.index_by_cell]
    class_count = len(classified.class_names)
    batches = index.batches
    env_class = class_of_cell[find_example_rows(np.where(class_of_cell >= 0, batches.env, -1), len(batches.block))]
    if index.replicates.kind != WELLS and np.all((class_of_cell < 0) | (class_of_cell == env_class[batches.env])):
        # A class that is a property of the environment, such as a drug, would be removed with the environment.
        index = CellIndex.from_replicates(index.replicates, batches.merge_by_library(), index.is_null)

    def iter_indicators() -> Iterator[np.ndarray]:
        for start in range(0, len(class_of_cell), ROWS_PER_BLOCK):
            yield np.eye(class_count, dtype=np.float32)[class_of_cell[start : start + ROWS_PER_BLOCK]]

    summary = MatrixSummary(iter_indicators(), class_count, index, None)
    analysis = ClassAnalysis.from_summary(summary, 0)
    parts = summary.parts
    gene = analysis.gene[parts.replicate]
    gene_count = len(analysis.gene_rows)
    cell_counts = np.bincount(gene + 1, parts.cell_counts, gene_count + 1)[1:]
    block_null_counts = np.bincount(parts.block, parts.cell_counts * index.is_null[parts.replicate]).clip(1)
    block_counts = count_pairs(parts.block, gene, (len(block_null_counts), gene_count), parts.cell_counts)
    # The size of a null whose fraction is as precise as that of the null in each gene's blocks.
    null_counts = cell_counts**2 / (1 / block_null_counts @ block_counts**2)
    fractions = summary.moments.means + summary.moments.mean
    genes = index.replicates.gene_table["gene"].iloc[analysis.gene_rows].astype(object).to_numpy()
    tables = []
    for code, name in enumerate(classified.class_names):
        fraction, shift = (
            np.bincount(gene + 1, parts.cell_counts * values[:, code], gene_count + 1)[1:] / cell_counts
            for values in (fractions, parts.means)
        )
        table = pd.DataFrame({"gene": genes, "class": name, "fraction": fraction.round(12).clip(0, 1)})
        table["null_fraction"] = (fraction - shift).clip(0, 1) if analysis.has_null else np.nan
        table["p_value"] = np.nan
        if analysis.has_null and index.replicates.are_independent and summary.cell_covariance[code, code] > 1e-12:
            comparison = analysis.project(np.eye(class_count)[:, [code]])
            guide_p_values = analysis.merge_positions(comparison, seed).compute_p_values(seed)
            count_p_values = _compute_fisher_p_values(fraction, cell_counts, fraction - shift, null_counts)
            table["p_value"] = np.maximum(guide_p_values, count_p_values)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)[COLUMNS]


def _compute_fisher_p_values(
    fractions: np.ndarray, cell_counts: np.ndarray, null_fractions: np.ndarray, null_counts: np.ndarray
) -> np.ndarray:
    """Compute two-sided p-values of Fisher's exact test, as twice the smaller tail."""
    null_counts = np.rint(null_counts)
    observed = np.rint(fractions * cell_counts)
    margins = cell_counts + null_counts, observed + np.rint(null_fractions.clip(0, 1) * null_counts), cell_counts
    return np.minimum(1, 2 * np.minimum(hypergeom.cdf(observed, *margins), hypergeom.sf(observed - 1, *margins)))
