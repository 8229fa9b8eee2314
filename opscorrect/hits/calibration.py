"""Decoy genes: sets of null replicates, with the sizes and batches of real genes, that go through the same test."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from opscorrect.cells.identity import group_row_indices
from opscorrect.hits.comparison import Comparison
from opscorrect.hits.parts import Parts
from opscorrect.stats.grouped import average_by_group

DECOY_COUNT = 200
MIN_DECOY_COUNT = 50
DECOY_DRAW_COUNT = 399
MIN_CHECKED_NULL_COUNT = 20
"""With fewer null replicates, decoys repeat each other and leave too small a null."""
LEVEL = 0.05
FALSE_ALARM_RATE = 1e-3
MAX_TOLERATED_RATE = 0.1
PASSED, FAILED, UNCHECKED = "passed", "failed", "unchecked"


@dataclass(frozen=True)
class CellSample:
    """Cells of null replicates, in the features of a `Comparison`."""

    part: np.ndarray
    """Each cell's row in `Comparison.parts`."""
    location: np.ndarray
    """The finest batch that the cell is known to be in: its well, within its environment."""
    values: np.ndarray


def run_decoys(
    comparison: Comparison, sample: CellSample, gene_locations: np.ndarray, genes: np.ndarray, rng: np.random.Generator
) -> list[tuple[int, int, float]]:
    """Imitate each of `genes` with null cells, and return each decoy's cell count, replicate count and p-value.

    Row i of `gene_locations` counts the cells of `genes[i]` in each location.
    """
    parts = comparison.parts
    null = comparison.null_parts
    cells_of_replicate = group_row_indices(parts.replicate[sample.part])
    null_location_sizes = np.bincount(sample.location, minlength=gene_locations.shape[1])
    part_gene = comparison.gene[parts.replicate]
    decoys = []
    for gene, location_sizes in zip(genes, gene_locations, strict=True):
        template = parts.select_rows(part_gene == gene)
        replicates, template_index = np.unique(template.replicate, return_inverse=True)
        # Where no null cell shares a well with the gene, as in an arrayed screen, only its blocks can be matched.
        weights = (location_sizes / np.maximum(null_location_sizes, 1))[sample.location]
        if location_sizes[null_location_sizes > 0].sum() < location_sizes.sum() / 2:
            weights = np.isin(parts.block[sample.part], template.block).astype(float)
        candidates = rng.permutation(np.unique(parts.replicate[sample.part[weights > 0]]))
        chosen_cells = []
        for index, cell_count in enumerate(np.bincount(template_index, template.cell_counts)):
            is_eligible = np.ones(len(candidates), bool)
            if comparison.is_stratified:
                is_eligible = np.isin(candidates, null.replicate[null.block == template.block[template_index == index]])
            if not is_eligible.any():
                break
            cells = cells_of_replicate[candidates[is_eligible.argmax()]]
            candidates = np.delete(candidates, is_eligible.argmax())
            cells = cells[weights[cells] > 0]
            order = np.argsort(rng.standard_exponential(len(cells)) / weights[cells])
            chosen_cells.append(cells[order[: round(cell_count)]])
        if len(chosen_cells) < len(replicates):
            continue

        cells = np.concatenate(chosen_cells)
        rows, group, cell_counts = np.unique(sample.part[cells], return_inverse=True, return_counts=True)
        means = average_by_group(sample.values[cells], group, len(rows))
        decoy = Parts(parts.replicate[rows], parts.block[rows], cell_counts.astype(float), means)
        other_null = null.select_rows(~np.isin(null.replicate, decoy.replicate))
        fold = comparison.folds[replicates[0]]
        results = comparison.compare_parts(
            decoy, np.zeros_like(comparison.gene), other_null, fold, DECOY_DRAW_COUNT, rng
        )
        decoys += [(len(cells), len(replicates), p_value) for p_value in results.values()]
    return decoys


def judge_calibration(p_values: np.ndarray, null_count: int, replicate_name: str) -> tuple[str, str]:
    """Decide whether too many decoys are significant. Return the status, and a message for the user."""
    significant_count = int(np.sum(p_values < LEVEL))
    result = f"{significant_count} of {len(p_values)} decoys, made of null {replicate_name}, have p < {LEVEL}"
    limit = max(binom.isf(FALSE_ALARM_RATE, len(p_values), LEVEL), MAX_TOLERATED_RATE * len(p_values))
    if null_count < MIN_CHECKED_NULL_COUNT or len(p_values) < MIN_DECOY_COUNT:
        return UNCHECKED, (
            f"There are too few controls to check the p-values on this screen: that takes {MIN_CHECKED_NULL_COUNT} "
            f"null {replicate_name}, and in each batch more than a perturbation has there. The screen has "
            f"{null_count:,}."
        )
    if significant_count > limit:
        return FAILED, (
            f"The p-values are not calibrated on this screen, so the q-values are withheld: {result}, where "
            f"{LEVEL:.0%} are expected. Perturbations may be confounded with a batch that --env does not name."
        )
    return PASSED, f"The p-values are calibrated on this screen: {result}, where about {LEVEL:.0%} are expected."
