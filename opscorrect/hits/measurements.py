"""The named measurements that a gene changed, and the direction in which it changed each channel's intensity."""

import re
from collections.abc import Sequence

import numpy as np

from opscorrect.hits.analysis import ClassAnalysis
from opscorrect.stats.grouped import average_by_group

MAX_NAMED_COUNT = 5
MIN_STANDARD_ERRORS = 3.5


def describe_shifts(
    analysis: ClassAnalysis, names: Sequence[str], channels: Sequence[str]
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return each gene's shift of each measurement, its largest shifts as text, and the channels that changed."""
    shifts, is_significant = _compute_shifts(analysis, _build_intensity_weights(names, channels))
    clear_shifts = shifts * is_significant
    measurement_texts = []
    channel_texts = []
    for shift, intensities in zip(clear_shifts[:, : len(names)], clear_shifts[:, len(names) :], strict=True):
        largest = [index for index in np.argsort(-np.abs(shift))[:MAX_NAMED_COUNT] if shift[index]]
        measurement_texts.append("; ".join(f"{names[index]} {shift[index]:+.2f}" for index in largest))
        changes = {
            channels[index]: "up" if intensities[index] > 0 else "down"
            for index in np.argsort(-np.abs(intensities))
            if intensities[index]
        }
        for index in largest:
            for channel in channels:
                if f"_{channel}_" in f"_{names[index]}":
                    changes.setdefault(channel, "pattern")
        channel_texts.append("; ".join(f"{channel} {change}" for channel, change in changes.items()))
    return shifts[:, : len(names)], measurement_texts, channel_texts


def _build_intensity_weights(names: Sequence[str], channels: Sequence[str]) -> np.ndarray:
    """Build (measurement, channel) weights that average each channel's ring intensities by the area of the ring."""
    weights = np.zeros((len(names), len(channels)))
    for column, channel in enumerate(channels):
        for row, name in enumerate(names):
            if match := re.fullmatch(rf"{re.escape(channel)}_intensity_ring(\d+)", name):
                weights[row, column] = int(match[1]) + 0.5
    return weights


def _compute_shifts(analysis: ClassAnalysis, combinations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute (gene, column) shifts in cell-to-cell standard deviations, and whether each exceeds its noise.

    The columns are the measurements, and then the `combinations` of them.
    """
    summary = analysis.summary
    parts = summary.parts.select_rows(analysis.part_rows)
    guides = parts.merge_blocks()
    covariance = summary.cell_covariance
    std = np.sqrt(np.append(np.diag(covariance), np.sum(combinations * (covariance @ combinations), axis=0)).clip(0))
    means = np.hstack([guides.means, guides.means @ combinations.astype(np.float32)])
    means /= np.where(std > 1e-6, std, np.inf)
    gene = analysis.gene[guides.replicate]
    gene_count = len(analysis.gene_rows)
    shifts = average_by_group(means, gene, gene_count)
    is_null = summary.index.is_null[guides.replicate]
    if np.count_nonzero(is_null) < 2:
        return shifts, np.zeros(shifts.shape, bool)

    precisions = guides.cell_counts[is_null]
    guide_variances = np.average(means[is_null] ** 2 - 1 / precisions[:, None], 0, precisions).clip(0)
    sampling_variances = average_by_group(1 / guides.cell_counts[:, None], gene, gene_count)
    variances = (guide_variances + sampling_variances) / np.bincount(gene[gene >= 0])[:, None]
    # The error of the null's mean, in the blocks that hold each gene.
    is_null_part = summary.index.is_null[parts.replicate]
    null_sizes = np.bincount(parts.block, parts.cell_counts * is_null_part)
    block_sizes = np.zeros((gene_count + 1, len(null_sizes)))
    np.add.at(block_sizes, (analysis.gene[parts.replicate], parts.block), parts.cell_counts)
    shares = block_sizes[:-1] / block_sizes[:-1].sum(1, keepdims=True)
    center_variances = shares**2 @ (1 / np.where(null_sizes > 0, null_sizes, null_sizes.sum()))
    variances += center_variances[:, None] + guide_variances / np.count_nonzero(is_null)
    return shifts, shifts**2 > MIN_STANDARD_ERRORS**2 * variances
