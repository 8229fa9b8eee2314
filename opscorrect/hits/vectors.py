"""The exported profiles, in which nothing that was fitted to a replicate's own gene remains."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import special_ortho_group

from opscorrect.hits.parts import Parts
from opscorrect.hits.replicates import encode_pairs, find_example_rows
from opscorrect.hits.summary import MatrixSummary
from opscorrect.hits.weighting import FOLD_COUNT, assign_folds
from opscorrect.stats.grouped import accumulate_by_group
from opscorrect.stats.linalg import compute_reliability_weights, compute_whitening_axes, estimate_gene_covariance

MAX_PROFILE_DIMENSION = 64
MIN_RELATIVE_WEIGHT = 0.15


@dataclass(frozen=True)
class ProfileMap:
    """An affine map from the rows of a matrix to profiles: its group's offset, then its replicate's fold's matrix."""

    summary: MatrixSummary
    offsets: np.ndarray
    folds: np.ndarray
    matrices: np.ndarray | None
    """(fold, feature, axis), or None for plain means."""
    replicate_offsets: np.ndarray | None = None
    """Subtracted from each replicate's profile at the end."""

    @classmethod
    def from_fixed_embedding(cls, summary: MatrixSummary) -> "ProfileMap":
        """Give plain means, less that of the condition's null."""
        offsets = summary.compute_condition_offsets(removes_batch_effects=False)
        return cls(summary, offsets, np.zeros(len(summary.index.is_null), int), None)

    @classmethod
    def from_weighted_embedding(cls, summary: MatrixSummary) -> "ProfileMap":
        """Keep the axes of `zc`, and replace its weighting of directions by a cross-fitted one."""
        axes = compute_whitening_axes(summary.cell_covariance)
        fitted = cls._cross_fit(summary, axes, removes_batch_effects=False)
        return fitted._append_axes((axes / np.linalg.norm(axes, axis=0)).T)

    @classmethod
    def from_measurements(cls, summary: MatrixSummary) -> "ProfileMap":
        """Weight features that were not trained on labels, and keep at most `MAX_PROFILE_DIMENSION` components."""
        fitted = cls._cross_fit(summary, summary.test_axes, removes_batch_effects=True)
        profiles = fitted.compute_replicate_profiles()
        components = np.linalg.eigh(profiles.T @ profiles)[1][:, ::-1][:, :MAX_PROFILE_DIMENSION]
        if components.shape[1] > 1:
            # Scores of gene pairs standardize each axis, which would undo weights that the axes do not share.
            components = components @ special_ortho_group.rvs(components.shape[1], random_state=0)
        return fitted._append_axes(components)

    @classmethod
    def _cross_fit(cls, summary: MatrixSummary, axes: np.ndarray, *, removes_batch_effects: bool) -> "ProfileMap":
        replicates = summary.index.replicates
        is_control = replicates.table["is_control"].to_numpy(bool)
        # All classes of a gene are in one fold, since they share its guides.
        folds = assign_folds(np.where(is_control, -1, replicates.table["gene"].factorize()[0]), summary.index.is_null)
        offsets = summary.compute_condition_offsets(removes_batch_effects=removes_batch_effects)
        parts = summary.subtract_offsets(offsets)
        parts = replace(parts, means=parts.means @ axes)
        matrices = []
        for fold in range(FOLD_COUNT):
            training_parts = parts.select_rows((~is_control & (folds != fold))[parts.replicate])
            matrices.append(axes @ _fit_reliability_weights(training_parts, replicates.gene_rows))
        return cls(summary, offsets, folds, np.stack(matrices))

    def _append_axes(self, axes: np.ndarray) -> "ProfileMap":
        assert self.matrices is not None
        return replace(self, matrices=self.matrices @ axes)

    def _transform_rows(self, rows: np.ndarray, replicate: np.ndarray) -> np.ndarray:
        profiles = rows
        if self.matrices is not None:
            profiles = np.empty((len(rows), self.matrices.shape[2]), rows.dtype)
            for fold, matrix in enumerate(self.matrices):
                is_in_fold = self.folds[replicate] == fold
                profiles[is_in_fold] = rows[is_in_fold] @ matrix.astype(rows.dtype)
        if self.replicate_offsets is None:
            return profiles
        return profiles - self.replicate_offsets[replicate].astype(rows.dtype)

    def compute_replicate_profiles(self) -> np.ndarray:
        """Compute the profile of each row of the table of replicates."""
        merged = self.summary.subtract_offsets(self.offsets).merge_blocks()
        return self._transform_rows(merged.means, merged.replicate)

    def compute_well_profiles(self, blocks: Iterable[np.ndarray], obs: pd.DataFrame) -> pd.DataFrame:
        """Compute a profile for each replicate in each well, as a table with pycytominer's `Metadata_` columns."""
        index = self.summary.index
        replicates = index.replicates
        row, replicate, _ = encode_pairs(replicates.index_by_cell, index.batches.location)
        dimension = self.offsets.shape[1] if self.matrices is None else self.matrices.shape[2]
        profiles = np.zeros((len(replicate), dimension), np.float32)
        offsets = self.offsets.astype(np.float32)
        start = 0
        for block in blocks:
            cells = start + np.flatnonzero(row[start : start + len(block)] >= 0)
            centered = block[cells - start].astype(np.float32) - offsets[index.group[cells]]
            accumulate_by_group(profiles, self._transform_rows(centered, replicates.index_by_cell[cells]), row[cells])
            start += len(block)
        cell_counts = np.bincount(row[row >= 0])
        profiles /= cell_counts[:, None]

        names = {"plate": "Plate", "well": "Well", "env": "env", "condition": "condition"}
        locations = obs.filter(names).iloc[find_example_rows(row, len(replicate))].rename(columns=names)
        labels = replicates.format_obs(replicates.table).iloc[replicate].assign(n_cells=cell_counts)
        locations = locations.drop(columns=labels.columns, errors="ignore")
        metadata = pd.concat([table.reset_index(drop=True) for table in (locations, labels)], axis=1)
        features = pd.DataFrame(profiles, columns=[f"zc_{axis}" for axis in range(dimension)], copy=False)
        return pd.concat([metadata.add_prefix("Metadata_"), features], axis=1)


def _fit_reliability_weights(parts: Parts, gene: np.ndarray) -> np.ndarray:
    """Fit a symmetric matrix that weights each direction of whitened `parts` by its share of signal in a gene."""
    identity = np.eye(parts.means.shape[1])
    if not len(parts):
        return identity
    guides = parts.center_on(parts).merge_blocks()
    signal = estimate_gene_covariance(guides.means, guides.cell_counts, gene[guides.replicate])
    if signal is None:
        return identity
    gene_sizes = np.bincount(gene[guides.replicate], guides.cell_counts)
    axes, weights = compute_reliability_weights(signal, identity, np.median(gene_sizes[gene_sizes > 0]))
    return (axes * np.maximum(weights / (weights.max() or 1), MIN_RELATIVE_WEIGHT)) @ axes.T
