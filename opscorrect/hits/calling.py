"""The tables of genes and guides: effects, p-values, and the measurements that changed."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy.stats import false_discovery_control

from opscorrect.cells.annotation import Annotation, Terms
from opscorrect.errors import InputError, format_names
from opscorrect.genes.profiles import HIT_LEVEL
from opscorrect.hits.analysis import ClassAnalysis
from opscorrect.hits.batches import Batches
from opscorrect.hits.calibration import DECOY_COUNT, FAILED, judge_calibration
from opscorrect.hits.comparison import MIN_NULL_COUNT, Comparison
from opscorrect.hits.effects import estimate_effects
from opscorrect.hits.interactions import choose_reference, compare_levels
from opscorrect.hits.measurements import describe_shifts
from opscorrect.hits.proportions import compare_proportions
from opscorrect.hits.replicates import WELLS, Replicates
from opscorrect.hits.responders import find_responders
from opscorrect.hits.results import CALIBRATION_COLUMNS
from opscorrect.hits.summary import CellIndex, MatrixSummary
from opscorrect.io.gene_table import GeneTable
from opscorrect.io.h5ad_reader import Embeddings, iter_blocks
from opscorrect.keys import GENE_SUPERVISED_KEYS, MEASUREMENTS

_GENE_DEFAULTS = {
    "effect": np.nan, "p_value": np.nan, "q_value": np.nan, "one_guide": False, "guide_effects": "", "moved": "",
    "channels": "", "penetrance": np.nan,
}  # fmt: skip
_GUIDE_DEFAULTS = {"effect": np.nan, "p_value": np.nan, "is_outlier": False, "disagreement": np.nan}

BlockReader = Callable[[str], Iterator[np.ndarray]]
"""Yields consecutive blocks of the matrix that has the given key."""


@dataclass(frozen=True)
class HitSettings:
    """The options of `profiles` that decide what is compared."""

    rep: str | None = None
    by: str | None = None
    null_genes: Collection[str] | None = None
    min_cells: int = 1
    interaction: str | None = None
    reference: str | None = None
    gene_table: GeneTable | None = field(default=None, repr=False)
    seed: int = 0


@dataclass(frozen=True)
class HitTables:
    """A row for each gene and each guide in each class, in the order of `Replicates`."""

    genes: pd.DataFrame
    guides: pd.DataFrame
    shifts: np.ndarray | None
    """Each gene's shift of each named measurement."""
    calibration: pd.DataFrame
    calibration_status: str
    calibration_message: str
    notes: list[str]


class HitCaller:
    """Chooses the matrix to test, and runs the tests on one summary of it."""

    def __init__(
        self,
        embeddings: Embeddings,
        annotation: Annotation,
        settings: HitSettings,
        device: torch.device | None = None,
        read_blocks: BlockReader | None = None,
    ) -> None:
        self.read_blocks = read_blocks or (lambda key: iter_blocks(embeddings.matrices[key]))
        self.device = device
        self.embeddings = embeddings
        self.annotation = annotation
        self.settings = settings
        self.key = embeddings.resolve_key(settings.rep)
        self.index = self._index_cells(settings.by, settings.min_cells)
        self.replicates = self.index.replicates
        self._summaries: dict[str, MatrixSummary] = {}

        manifest = embeddings.manifest
        self.is_zc = bool(manifest) and self.key in ("X", "X_zc")
        self.has_learned_genes = bool(manifest) and (
            self.key in GENE_SUPERVISED_KEYS or (self.is_zc and manifest.get("contrasted") != "guides")
        )
        label_free_keys = [key for key in (MEASUREMENTS, "X_raw") if key in embeddings.matrices]
        uses_features = self.is_zc and label_free_keys and not (self.has_learned_genes and settings.rep)
        self.tested_key = label_free_keys[0] if uses_features else self.key

    @property
    def untestable_reason(self) -> str | None:
        """Why there can be no p-values, if there cannot."""
        target = self.annotation.terms.target
        if self.has_learned_genes and self.tested_key == self.key:
            return (
                f"{self.key} was trained to pull the cells of each {target} together, so even one with no effect "
                "stands out."
            )
        if not self.replicates.are_independent:
            return (
                f"The cells have no guides, and the wells hold more than one {target}, so there are no independent "
                "replicates."
            )
        return None

    def call_hits(self, *, tests_guides: bool, checks_calibration: bool) -> HitTables:
        """Test every gene. Optionally, also test each guide by itself, and check the p-values with decoys."""
        replicates = self.replicates
        genes = replicates.gene_table.assign(**_GENE_DEFAULTS, null=self._null_description)
        guides = replicates.table.assign(**_GUIDE_DEFAULTS, is_null=self.index.is_null)
        decoy_count = DECOY_COUNT if checks_calibration else 0
        calibration, uses_positions = self._add_p_values(genes, guides if tests_guides else None, decoy_count)
        self._add_effects(genes, guides, finds_outliers=tests_guides)
        null_count = len(np.unique(replicates.identity[self.index.is_null])) if uses_positions else self._null_count
        status, message = judge_calibration(calibration["p_value"].to_numpy(float), null_count, self.terms.guides)
        if status != FAILED:
            genes["q_value"] = adjust_p_values(genes["p_value"])
        notes = self._write_notes(genes, uses_positions)
        if genes["p_value"].isna().all():
            message = "There are no p-values to check with decoys."
        else:
            notes.append(message)
        return HitTables(genes, guides, self._add_measurements(genes), calibration, status, message, notes)

    def summarize_matrix(self, key: str) -> MatrixSummary:
        """Return the summary of the matrix `key`, which is read on the first call."""
        if key not in self._summaries:
            self._summaries[key] = self._summarize(key, self.index)
        return self._summaries[key]

    @cached_property
    def terms(self) -> Terms:
        """The user's words, in which a well replaces a guide if it is the replicate."""
        terms = self.annotation.terms
        return replace(terms, guide="well", guides="wells") if self.replicates.kind == WELLS else terms

    def compare_classes(self) -> pd.DataFrame:
        """Test each gene's fraction of cells in each class of the column `by`."""
        # `min_cells` applies to whole genes here, or a gene that empties a class would lose that class.
        classified = self._index_cells(self.settings.by, 1).replicates
        index = self._index_cells(None, self.settings.min_cells, classified.index_by_cell >= 0)
        return compare_proportions(index, classified, self.settings.seed)

    def compare_conditions(self, column: str) -> pd.DataFrame:
        """Test whether each gene's effect differs between the levels of `column`."""
        index = self._index_cells(column, self.settings.min_cells, option="--interaction")
        reference = choose_reference(index.replicates, self.settings.reference)
        seed = None if self.untestable_reason else self.settings.seed
        summary = self._summarize(self.tested_key, index)
        matrix = self.embeddings.matrices[self.tested_key]
        return compare_levels(summary, matrix, reference, seed).assign(reference=reference)

    def score_responders(self, genes: pd.DataFrame) -> pd.DataFrame:
        """Score the cells of the hits, and fill in the column `penetrance` of `genes`."""
        hit_rows = np.flatnonzero(genes["q_value"] < HIT_LEVEL)
        if not len(hit_rows):
            return pd.DataFrame({"cell_id": "", "gene": "", "score": 0.0, "probability": 0.0}, index=[])
        comparisons = {code: comparison for code, (_, comparison) in self._comparisons.items()}
        summary = self.summarize_matrix(self.tested_key)
        responders = find_responders(summary, self.embeddings.matrices[self.tested_key], comparisons, hit_rows)
        genes.loc[genes.index[hit_rows], "penetrance"] = responders.penetrance
        return pd.DataFrame(
            {
                "cell_id": self.embeddings.read_cell_ids(responders.cell_rows),
                "gene": genes["gene"].array[hit_rows[responders.hit]].remove_unused_categories(),
                "score": responders.scores,
                "probability": responders.probabilities,
            }
        )

    def _index_cells(
        self, by: str | None, min_cells: int, cell_mask: np.ndarray | None = None, option: str = "--by"
    ) -> CellIndex:
        replicates = Replicates.from_annotation(self.annotation, by, min_cells, cell_mask, option)
        table = replicates.table
        null_genes = self.settings.null_genes
        is_null = (table["is_control"] if null_genes is None else table["gene"].isin(null_genes)).to_numpy(bool)
        if null_genes is not None and not is_null.any():
            raise InputError(
                f"--null-genes names none of the screen's {self.annotation.terms.targets}, which are spelled "
                f"{format_names(table['gene'].unique())}."
            )
        return CellIndex.from_replicates(replicates, Batches.from_annotation(self.annotation, replicates), is_null)

    def _summarize(self, key: str, index: CellIndex) -> MatrixSummary:
        seed = self.settings.seed if key == self.tested_key and index is self.index else None
        return MatrixSummary(self.read_blocks(key), self.embeddings.matrices[key].shape[1], index, seed, self.device)

    def _iter_classes(self, key: str) -> Iterator[tuple[int, ClassAnalysis]]:
        """Yield the code and the analysis of each class that has both genes and a null."""
        for code in range(len(self.replicates.class_names)):
            analysis = ClassAnalysis.from_summary(self.summarize_matrix(key), code)
            if analysis.has_null:
                yield code, analysis

    @cached_property
    def _comparisons(self) -> dict[int, tuple[ClassAnalysis, Comparison]]:
        """Each class in units of the standard deviation of its cells."""
        axes = self.summarize_matrix(self.tested_key).whitening_axes
        return {code: (analysis, analysis.project(axes)) for code, analysis in self._iter_classes(self.tested_key)}

    @cached_property
    def _null_count(self) -> int:
        return len(self.replicates.table[self.index.is_null].drop_duplicates(["gene", "guide"]))

    @cached_property
    def _null_description(self) -> str:
        names = self.replicates.table["gene"][self.index.is_null].unique()
        kind = self.terms.guides
        if self.settings.null_genes is None:
            return f"{self._null_count:,} control {kind} ({format_names(names, 3)})"
        return f"{self._null_count:,} {kind} of {len(names):,} null genes ({format_names(names, 3)})"

    def _add_effects(self, genes: pd.DataFrame, guides: pd.DataFrame, *, finds_outliers: bool) -> None:
        for analysis, comparison in self._comparisons.values():
            effects = estimate_effects(comparison, finds_outliers=finds_outliers)
            genes.loc[analysis.gene_rows, "effect"] = effects.gene_effects
            genes.loc[analysis.gene_rows, "one_guide"] = effects.is_one_guide
            guides.loc[effects.replicates, "effect"] = effects.guide_effects
            guides.loc[effects.replicates, "disagreement"] = effects.disagreements
            guides.loc[effects.replicates, "is_outlier"] = effects.is_outlier
        texts = guides["guide"].astype(object).fillna("") + " " + guides["effect"].map("{:.2f}".format)
        joined = texts.where(guides["effect"].notna(), "").groupby(self.replicates.gene_rows).agg("; ".join)
        genes["guide_effects"] = joined.str.strip("; ")

    def _add_p_values(
        self, genes: pd.DataFrame, guides: pd.DataFrame | None, decoy_count: int
    ) -> tuple[pd.DataFrame, bool]:
        """Fill in the p-values. Return the decoys, and whether positions on the plate took the role of wells."""
        seed = self.settings.seed
        rng = np.random.default_rng([seed, 1])
        summary = self.summarize_matrix(self.tested_key)
        decoys = []
        uses_positions = False
        analyses = [] if self.untestable_reason else [analysis for _, analysis in self._iter_classes(self.tested_key)]
        for analysis in analyses:
            comparison = analysis.project(summary.test_axes)
            if guides is not None:
                replicate_p_values = comparison.compute_replicate_p_values()
                guides["p_value"] = guides["p_value"].where(np.isnan(replicate_p_values), replicate_p_values)
            merged = analysis.merge_positions(comparison, seed)
            uses_positions |= merged is not comparison
            p_values = merged.compute_p_values(seed, self.device)
            genes.loc[analysis.gene_rows, "p_value"] = p_values
            tested_genes = np.flatnonzero(np.isfinite(p_values))
            if len(tested_genes) and decoy_count:
                templates = rng.choice(tested_genes, math.ceil(decoy_count / len(analyses)))
                decoys += analysis.run_decoys(merged, templates, rng)
        rows = [(f"decoy_{number}", *decoy) for number, decoy in enumerate(decoys, 1)]
        return pd.DataFrame(rows, columns=CALIBRATION_COLUMNS), uses_positions

    def _add_measurements(self, genes: pd.DataFrame) -> np.ndarray | None:
        """Name what each hit changed, and return every gene's shift of each measurement."""
        manifest = self.embeddings.manifest
        if MEASUREMENTS not in manifest or MEASUREMENTS not in self.embeddings.matrices:
            return None
        names = manifest[MEASUREMENTS]
        shifts = np.full((len(genes), len(names)), np.nan, np.float32)
        for _, analysis in self._iter_classes(MEASUREMENTS):
            rows = analysis.gene_rows
            channels = manifest["channels"] if manifest["size"] else []
            shifts[rows], genes.loc[rows, "moved"], genes.loc[rows, "channels"] = describe_shifts(
                analysis, names, channels
            )
        genes.loc[genes["q_value"] >= HIT_LEVEL, ["moved", "channels"]] = ""
        return shifts

    def _write_notes(self, genes: pd.DataFrame, uses_positions: bool) -> list[str]:
        kind = self.terms.guides
        notes = [
            f"The null is {self._null_description}. The test compares {kind}, in {self.tested_key}, with all "
            f"{genes['n_cells'].sum():,} cells."
        ]
        library_count = len(np.unique(self.index.batches.library))
        if library_count > 1:
            notes.append(
                f"There are {library_count:,} sub-libraries. Each is compared with the null of its own batches."
            )
        if uses_positions:
            notes.append(
                "Control wells at one position are alike across plates, and the perturbations repeat their positions, "
                "so the wells of one position count as one replicate."
            )
        if self.has_learned_genes and self.tested_key != self.key:
            notes.append(f"{self.key} was trained on the labels, so the profiles are made from {self.tested_key}.")
        if not self.embeddings.manifest:
            notes.append(f"The p-values hold only if {self.tested_key} was not trained on these labels.")
        untested_count = int(np.sum(genes["p_value"].isna() & ~genes["is_control"]))
        if untested_count:
            reason = self.untestable_reason or (
                f"They need {MIN_NULL_COUNT} null {kind} or more in their own batches. Name those with --control or "
                "--null-genes."
            )
            notes.append(f"{untested_count:,} have no p-value. {reason}")
        return notes


def adjust_p_values(p_values: pd.Series) -> pd.Series:
    """Compute Benjamini-Hochberg q-values over the p-values that are not missing."""
    tested = p_values.dropna()
    return pd.Series(false_discovery_control(tested) if len(tested) else [], tested.index, float).reindex(
        p_values.index
    )
