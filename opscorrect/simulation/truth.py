"""Ground truth of the biology: the effects of genes, guides and a drug, and the cells drawn from them.

A cell has one value for each of `FACTORS`, with a cell-to-cell standard deviation of 1: the named `TRAITS`, then the
abundance of each kind of small structure. Every effect is a shift in that space.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

from opscorrect.simulation.settings import Simulation

CHANNELS = ("DNA", "tubulin", "gH2AX", "actin")
TRAITS = (
    "cell_area", "cell_elongation", "cell_lobes", "nucleus_area", "nucleus_elongation", "nucleus_offset",
    "dna_level", "chromatin_texture", "nucleoli", "nuclear_rim",
    "tubulin_level", "tubulin_perinuclear", "tubulin_polarity", "tubulin_fibres",
    "gh2ax_level", "gh2ax_foci", "gh2ax_cytoplasm",
    "actin_level", "actin_cortex", "actin_fibres", "actin_fibre_alignment", "actin_puncta",
)  # fmt: skip
STRUCTURES = tuple(f"structure_{number:02d}" for number in range(1, 25))
FACTORS = TRAITS + STRUCTURES
STRUCTURES_PER_CELL = 8
CONTROL = "nontargeting"

_COMPLEX_MEMBER_SHARE = 0.7
_MEMBER_INACTIVE_SHARE = 0.05
_NONMEMBER_INACTIVE_SHARE = 0.65
_UNEXPRESSED_SHARE = 0.6  # Of the inactive genes outside complexes.
_INTERACTING_SHARE = 0.25
_CLASS_CHANGING_SHARE = 0.15
_CONTROL_MITOTIC_FRACTION = 0.05
_MITOTIC_SHIFTS = {"cell_area": -2.5, "cell_elongation": -2, "nucleus_area": -2, "dna_level": 3, "tubulin_level": 2}
_GUIDE_LOG_ODDS_SCALE = 2.5  # Guide-specific standard deviation of the log odds of mitosis, over `guide_quirk`.
_ARMS = tuple(f"{chromosome}{side}" for chromosome in (*range(1, 13), *range(16, 21), "X") for side in "pq")
_MIN_GENES_PER_ARM = 10
_BARCODE_LENGTH = 20
_STRUCTURE_COUNT_MEAN = STRUCTURES_PER_CELL / len(STRUCTURES)


@dataclass(frozen=True)
class Library:
    """Ground-truth tables, each with one column for the shift of each of `FACTORS`.

    `drug` holds the drug's shift for each gene at full guide efficacy; its last row is that of the controls.
    """

    genes: pd.DataFrame
    guides: pd.DataFrame
    drug: pd.DataFrame


@dataclass(frozen=True)
class CellSample:
    """Cells drawn from a library. Each array has one row for each cell."""

    guide_indices: np.ndarray
    responds: np.ndarray
    is_mitotic: np.ndarray
    traits: np.ndarray
    structure_counts: np.ndarray

    @property
    def factor_values(self) -> np.ndarray:
        """The traits and the standardized structure counts, in the order of `FACTORS`."""
        abundances = (self.structure_counts - _STRUCTURE_COUNT_MEAN) / np.sqrt(_STRUCTURE_COUNT_MEAN)
        return np.hstack([self.traits, abundances], dtype=np.float32)


def _draw_directions(rng: np.random.Generator, count: int, structure_share: float) -> np.ndarray:
    """Draw sparse unit vectors over `FACTORS` that have `structure_share` of their squared length on structures."""
    shape = (count, len(FACTORS))
    vectors = rng.normal(size=shape) * np.where(rng.random(shape) < 0.25, 1, 0.2)
    traits, structures = np.split(vectors, [len(TRAITS)], axis=1)
    structures -= structures.mean(axis=1, keepdims=True)  # The number of structures in a cell is constant.
    traits *= np.sqrt(1 - structure_share) / np.linalg.norm(traits, axis=1, keepdims=True)
    structures *= np.sqrt(structure_share) / np.linalg.norm(structures, axis=1, keepdims=True)
    return vectors


def _build_shift_table(shifts: np.ndarray, columns: Mapping[str, object]) -> pd.DataFrame:
    return pd.DataFrame(dict(columns) | dict(zip(FACTORS, shifts.T, strict=True)))


def _get_shifts(table: pd.DataFrame) -> np.ndarray:
    return table[list(FACTORS)].to_numpy()


def _append_control(gene_values: np.ndarray | pd.Series, value: float = 0) -> np.ndarray:
    """Append the controls' row to an array with one row for each gene."""
    values = np.asarray(gene_values)
    return np.concatenate([values, np.full((1, *values.shape[1:]), value, values.dtype)])


def _draw_genes(settings: Simulation, rng: np.random.Generator) -> pd.DataFrame:
    count = settings.genes
    member_count = max(2, round(_COMPLEX_MEMBER_SHARE * count))
    complex_sizes = rng.integers(2, 8, count)
    complexes = np.full(count, -1)
    complexes[rng.permutation(count)[:member_count]] = np.repeat(np.arange(count), complex_sizes)[:member_count]
    in_complex = complexes >= 0

    shifts = _draw_directions(rng, count, settings.structure_share)
    complex_shifts = _draw_directions(rng, count, settings.structure_share)
    shifts[in_complex] = 0.9 * complex_shifts[complexes[in_complex]] + 0.45 * shifts[in_complex]
    is_active = rng.random(count) > np.where(in_complex, _MEMBER_INACTIVE_SHARE, _NONMEMBER_INACTIVE_SHARE)
    shifts *= (settings.gene_effect * is_active * rng.lognormal(0, 0.35, count))[:, None]

    is_unexpressed = ~is_active & ~in_complex & (rng.random(count) < _UNEXPRESSED_SHARE)
    is_expressed = ~(is_unexpressed & (settings.arm_effect > 0))
    changes_class = is_expressed & (rng.random(count) < _CLASS_CHANGING_SHARE) & (settings.class_effect > 0)
    arm_count = int(np.clip(count // _MIN_GENES_PER_ARM, 2, len(_ARMS)))
    columns = {
        "gene": np.array([f"GENE{number:04d}" for number in range(1, count + 1)], dtype=object),
        "complex": complexes,
        "active": is_active & (settings.gene_effect > 0),
        "half": rng.permutation(count) % 2,
        "responding_fraction": rng.uniform(settings.min_penetrance, 1, count),
        "expressed": is_expressed,
        "changes_class": changes_class,
        "chromosome_arm": np.array(_ARMS, dtype=object)[rng.permutation(count) % arm_count],
    }
    return _build_shift_table(shifts, columns)


def _draw_guides(settings: Simulation, genes: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    control_count = max(12, len(genes) * settings.guides // 8)
    gene_indices = np.repeat(np.arange(len(genes) + 1), [settings.guides] * len(genes) + [control_count])
    count = len(gene_indices)
    efficacy = np.where(gene_indices < len(genes), rng.beta(4, 1.3, count), 0)

    arm_shifts = settings.arm_effect * _draw_directions(rng, len(_ARMS), 0)
    gene_arm_shifts = arm_shifts[pd.Index(_ARMS).get_indexer(genes["chromosome_arm"])]
    shifts = efficacy[:, None] * _append_control(_get_shifts(genes) + gene_arm_shifts)[gene_indices]
    shifts += settings.guide_quirk * rng.normal(size=shifts.shape)

    log_odds = logit(_CONTROL_MITOTIC_FRACTION) + _GUIDE_LOG_ODDS_SCALE * settings.guide_quirk * rng.normal(size=count)
    log_odds += settings.class_effect * efficacy * _append_control(genes["changes_class"])[gene_indices]
    codes = rng.choice(4**_BARCODE_LENGTH, count, replace=False)
    columns = {
        "guide": ["".join("ACGT"[code >> 2 * index & 3] for index in range(_BARCODE_LENGTH)) for code in codes],
        "gene": np.append(genes["gene"].to_numpy(object), CONTROL)[gene_indices],
        "gene_index": gene_indices,
        "efficacy": efficacy,
        "abundance": rng.lognormal(0, 0.3, count),
        "mitotic_fraction": expit(log_odds) if settings.class_effect > 0 else 0.0,
    }
    return _build_shift_table(shifts, columns)


def _draw_drug(settings: Simulation, genes: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    count = len(genes)
    is_selected = genes["expressed"].to_numpy() & (rng.random(count) < _INTERACTING_SHARE) & (settings.drug_effect > 0)
    reverses = is_selected & genes["active"].to_numpy() & (rng.random(count) < settings.reversal_share)
    length = settings.interaction_effect * settings.gene_effect
    interactions = length * is_selected[:, None] * _draw_directions(rng, count, settings.structure_share)
    interactions[reverses] = -2 * _get_shifts(genes)[reverses]
    shifts = settings.drug_effect * _draw_directions(rng, 1, settings.structure_share) + _append_control(interactions)
    columns: Mapping[str, object] = {
        "gene": np.append(genes["gene"].to_numpy(object), CONTROL),
        "interacts": _append_control(interactions.any(axis=1)),
        "reverses": _append_control(reverses),
    }
    return _build_shift_table(shifts, columns)


def draw_library(settings: Simulation, rng: np.random.Generator) -> Library:
    """Draw the effects of the genes, the guides and the drug."""
    genes = _draw_genes(settings, rng)
    return Library(genes, _draw_guides(settings, genes, rng), _draw_drug(settings, genes, rng))


class CellSampler:
    """Draws the cells of wells from a library."""

    def __init__(self, settings: Simulation, library: Library) -> None:
        guides = library.guides
        gene_indices = guides["gene_index"].to_numpy()
        efficacy = guides["efficacy"].to_numpy()[:, None]
        drug_shifts = _get_shifts(library.drug)
        self._drug_shift = drug_shifts[-1]
        self._interactions = efficacy * (drug_shifts - self._drug_shift)[gene_indices]
        self._knockout_shifts = efficacy * _append_control(_get_shifts(library.genes))[gene_indices]
        self._other_shifts = _get_shifts(guides) - self._knockout_shifts
        self._responding_fractions = _append_control(library.genes["responding_fraction"])[gene_indices]
        self._mitotic_fractions = guides["mitotic_fraction"].to_numpy()
        self._mitotic_shift = np.array([_MITOTIC_SHIFTS.get(factor, 0) for factor in FACTORS])
        preference = settings.confounding * _append_control(2 * library.genes["half"] - 1)[gene_indices]
        weights = guides["abundance"].to_numpy() * np.stack([1 - preference, 1 + preference])
        self._guide_probabilities = weights / weights.sum(axis=1, keepdims=True)

    def draw_cells(
        self, count: int, rng: np.random.Generator, *, half: int, treated: bool, trait_shift: np.ndarray
    ) -> CellSample:
        """Draw `count` cells of a well that is in `half` (0 or 1) of the screen and shifts traits by `trait_shift`."""
        probabilities = self._guide_probabilities[half]
        guide_indices = rng.choice(len(probabilities), count, p=probabilities)
        responds = rng.random(count) < self._responding_fractions[guide_indices]
        is_mitotic = rng.random(count) < self._mitotic_fractions[guide_indices]
        shifts = self._other_shifts[guide_indices] + responds[:, None] * self._knockout_shifts[guide_indices]
        shifts += is_mitotic[:, None] * self._mitotic_shift
        if treated:
            shifts += self._drug_shift + responds[:, None] * self._interactions[guide_indices]

        trait_shifts, structure_shifts = np.split(shifts, [len(TRAITS)], axis=1)
        traits = rng.normal(size=trait_shifts.shape) + trait_shift + trait_shifts
        # To first order, these log odds shift each standardized count by `structure_shifts`.
        kind_probabilities = softmax(structure_shifts / np.sqrt(_STRUCTURE_COUNT_MEAN), axis=1)
        structure_counts = rng.multinomial(STRUCTURES_PER_CELL, kind_probabilities)
        return CellSample(guide_indices, responds, is_mitotic, traits.astype(np.float32), structure_counts)
