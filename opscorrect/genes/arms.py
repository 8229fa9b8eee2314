"""Measures and removes chromosome-arm bias: Cas9 cuts on one arm give similar profiles, whatever the gene does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, format_names
from opscorrect.io.gene_table import GeneTable
from opscorrect.stats.grouped import normalize_rows, standardize_columns

MIN_GENE_COUNT = 5
"""With fewer genes on an arm, their shared phenotypes cannot be told from the arm's offset."""
MIN_NULL_GENE_COUNT = 3
_COSINE_BIN_COUNT = 1 << 16
_BLOCK_ROW_COUNT = 256
_MIN_STD_RATIO = 1e-3


@dataclass(frozen=True)
class ArmCorrection:
    """The result of `remove_arm_bias`.

    Attributes
    ----------
    profiles
        The (gene, dimension) corrected profiles.
    offsets
        What was subtracted from each gene. Subtract the same from its guides.
    arms
        Each gene's chromosome arm, or None.
    auroc_before, auroc_after
        The same-arm AUROC, which is 0.5 without bias and NaN if it is undefined.
    message
        A summary for the user.
    """

    profiles: np.ndarray
    offsets: np.ndarray
    arms: list[str | None]
    auroc_before: float
    auroc_after: float
    message: str


def measure_arm_bias(genes: Sequence[str], profiles: np.ndarray, gene_table: GeneTable) -> float:
    """Compute the AUROC with which the cosine of z-scored profiles separates same-arm pairs from other pairs.

    Parameters
    ----------
    genes
        The symbol of each row. Rows with no known arm, such as controls, form no pairs.
    profiles
        The (gene, dimension) profiles.
    gene_table
        HGNC's table.

    Returns
    -------
    float
        0.5 without bias, or NaN if there is no pair of one of the two kinds.
    """
    codes = _encode_arms(gene_table.get_arms(genes))
    unit_profiles = normalize_rows(standardize_columns(profiles))[codes >= 0].astype(np.float32)
    codes = codes[codes >= 0]
    # Histograms keep the memory linear in the number of genes.
    counts = np.zeros(2 * _COSINE_BIN_COUNT)
    for start in range(0, len(codes), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        cosines = unit_profiles[block] @ unit_profiles[start:].T
        bins = ((cosines + 1) * (_COSINE_BIN_COUNT / 2)).astype(np.int32).clip(0, _COSINE_BIN_COUNT - 1)
        bins[codes[block, None] == codes[start:]] += _COSINE_BIN_COUNT
        counts += np.bincount(bins[np.triu(np.ones(bins.shape, bool), 1)], minlength=len(counts))
    other_arm, same_arm = counts.reshape(2, -1)
    comparison_count = same_arm.sum() * other_arm.sum()
    return float(same_arm @ (np.cumsum(other_arm) - other_arm / 2) / comparison_count) if comparison_count else np.nan


def remove_arm_bias(
    genes: Sequence[str], profiles: np.ndarray, gene_table: GeneTable, null_genes: Collection[str] | None = None
) -> ArmCorrection:
    """Subtract from each gene the offset of its chromosome arm.

    An offset is the robust mean of the arm's genes less that of all arms, shrunk toward zero by its sampling error.
    It comes from the arm's null genes if there are `MIN_NULL_GENE_COUNT`, else from all its genes if there are
    `MIN_GENE_COUNT`. Other arms, and rows with no known arm, are unchanged.

    Parameters
    ----------
    genes
        The symbol of each row. Pass one cell class at a time.
    profiles
        The (gene, dimension) profiles.
    gene_table
        HGNC's table.
    null_genes
        Genes that are not expressed, so that a cut in them has no effect but that of the arm.

    Returns
    -------
    ArmCorrection
        The corrected profiles, and the same-arm AUROC before and after.

    Raises
    ------
    InputError
        If `gene_table` gives the arm of none of `genes`.
    """
    arms = gene_table.get_arms(genes)
    offsets, is_corrected, uses_null_genes = _compute_offsets(genes, profiles, arms, null_genes)
    corrected = profiles - offsets
    auroc_before = measure_arm_bias(genes, profiles, gene_table)
    auroc_after = measure_arm_bias(genes, corrected, gene_table)
    if is_corrected.any():
        source = f" ({uses_null_genes.sum():,} with offsets from null genes)" if null_genes else ""
        message = (
            f"Chromosome-arm bias was removed from the profiles of {is_corrected.sum():,} of {len(arms):,} "
            f"genes{source}. The same-arm AUROC went from {auroc_before:.3f} to {auroc_after:.3f}; 0.5 is no bias."
        )
    else:
        message = f"Chromosome-arm bias was not removed, because fewer than two arms have {MIN_GENE_COUNT} genes."
    return ArmCorrection(corrected, offsets, arms, auroc_before, auroc_after, message)


def compute_arm_offsets(
    genes: Sequence[str], profiles: np.ndarray, gene_table: GeneTable, null_genes: Collection[str] | None = None
) -> np.ndarray:
    """Compute the `offsets` of `remove_arm_bias`, without its AUROCs, whose cost is quadratic in the genes."""
    return _compute_offsets(genes, profiles, gene_table.get_arms(genes), null_genes)[0]


def _compute_offsets(
    genes: Sequence[str], profiles: np.ndarray, arms: list[str | None], null_genes: Collection[str] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each gene's offset, whether one was estimated, and whether it came from null genes."""
    codes = _encode_arms(arms)
    if not np.any(codes >= 0):
        raise InputError(
            f"--gene-table gives no chromosome arm for any of {format_names(genes)}. It needs human gene symbols; "
            "omit it for other perturbations."
        )
    # The total standard deviation would give little weight to a dimension that the bias dominates.
    known = pd.DataFrame(profiles[codes >= 0], dtype=np.float64)
    std = np.maximum(
        (known - known.groupby(codes[codes >= 0]).transform("mean")).std(ddof=0), _MIN_STD_RATIO * known.std(ddof=0)
    ).to_numpy()
    scaled = profiles / np.where(std > 0, std, np.inf)
    null_codes = np.where(pd.Index(genes).isin(list(null_genes or ())), codes, -1)
    null_offsets = _estimate_offsets(scaled, null_codes, MIN_NULL_GENE_COUNT)
    arm_offsets = _estimate_offsets(scaled, codes, MIN_GENE_COUNT)
    # Offsets from null genes are relative to the mean of their own arms, which need not be that of all arms.
    shared_codes = [code for code in null_offsets if code in arm_offsets]
    if shared_codes:
        weights = np.bincount(null_codes + 1)[1:][shared_codes]
        center = np.average([arm_offsets[code] for code in shared_codes], axis=0, weights=weights)
        null_offsets = {code: offset + center for code, offset in null_offsets.items()}
    arm_offsets |= null_offsets
    offsets = np.zeros_like(profiles)
    for code, offset in arm_offsets.items():
        offsets[codes == code] = offset * std
    return offsets, np.isin(codes, list(arm_offsets)), np.isin(codes, list(null_offsets))


def _encode_arms(arms: list[str | None]) -> np.ndarray:
    return pd.factorize(np.array(arms, object))[0]


def _estimate_offsets(values: np.ndarray, codes: np.ndarray, min_count: int) -> dict[int, np.ndarray]:
    """Estimate the offset of each arm code that has `min_count` rows. Rows of code -1 are omitted."""
    estimated_codes = np.flatnonzero(np.bincount(codes + 1)[1:] >= min_count)
    if len(estimated_codes) < 2:
        return {}
    estimates = [_compute_robust_mean(values[codes == code]) for code in estimated_codes]
    center = np.average([mean for mean, _ in estimates], axis=0, weights=np.bincount(codes + 1)[1 + estimated_codes])
    offsets = {}
    for code, (mean, squared_error) in zip(estimated_codes, estimates, strict=True):
        squared_norm = np.sum((mean - center) ** 2)
        james_stein_factor = 1 - squared_error / squared_norm if squared_norm > squared_error else 0
        offsets[int(code)] = james_stein_factor * (mean - center)
    return offsets


def _compute_robust_mean(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Compute a mean in which distant rows have less weight, and the expected squared norm of its error."""
    squared_distances = np.sum((values - np.median(values, axis=0)) ** 2, axis=1)
    weights = 1 / np.maximum(squared_distances, np.median(squared_distances) or 1)
    weights /= weights.sum()
    mean = weights @ values
    return mean, float(weights**2 @ (np.sum((values - mean) ** 2, axis=1) / (1 - weights)))
