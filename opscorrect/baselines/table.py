"""The baseline that uses the morphology features in the user's cell tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from opscorrect.baselines.context import BaselineContext, CellBatch, Embedder
from opscorrect.baselines.linear import fit_batch_standardization
from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.joins import hash_row_keys
from opscorrect.datasets.dataset import Dataset
from opscorrect.datasets.feature_files import list_morphology_columns
from opscorrect.datasets.features import open_features
from opscorrect.datasets.loader import BatchLoader
from opscorrect.errors import InputError, format_names
from opscorrect.outputs import find_manifest
from opscorrect.runs.recipes import RECIPES
from opscorrect.screen.table_search import open_table

MIN_FEATURE_COUNT = 10
_MAX_UNMATCHED_SHARE = 0.01


def _find_feature_tables(dataset: Dataset) -> list[str]:
    """Find the cell tables of a crop cache that still exist and have columns of morphology."""
    paths = []
    for path in map(Path, (find_manifest(dataset.path) or {}).get("tables", ())):
        if not path.is_file():
            continue
        file, roles = open_table(path, dataset.source)
        if len(list_morphology_columns(file, roles)) >= MIN_FEATURE_COUNT:
            paths.append(str(path))
    return paths


def fit_table_features(context: BaselineContext, dataset: Dataset, label_columns: tuple[str, ...]) -> Embedder:
    """Apply `by_well` to the features of the cell tables. A cell that has no row there is embedded as zero."""
    paths = _find_feature_tables(dataset)
    if not paths:
        raise InputError(
            f"--baseline table found no cell table with at least {MIN_FEATURE_COUNT} columns of morphology. "
            "Pass one with --cells, or use --baseline by_well."
        )
    source = replace(dataset.source, features=tuple(paths), query=None, library=None, exclude=label_columns)
    table = open_features(source)
    if len(table.channels) < MIN_FEATURE_COUNT:
        raise InputError(
            f"--baseline table needs {MIN_FEATURE_COUNT} numeric columns that vary, and {format_names(paths, 2)} "
            f"has {len(table.channels)}. Use --baseline by_well."
        )
    keys = [role for role in LOCATION_KEYS if table.cells[role].nunique() > 1]
    keys += ["y", "x"] if table.cells["y"].notna().all() else ["label"]
    row_of_key = pd.Series(table.values.slots, hash_row_keys(table.cells, keys))
    rows = row_of_key[~row_of_key.index.duplicated()].reindex(hash_row_keys(dataset.cells, keys)).to_numpy()
    is_unmatched = np.isnan(rows)
    if is_unmatched.mean() > _MAX_UNMATCHED_SHARE:
        raise InputError(
            f"--baseline table cannot match {is_unmatched.sum():,} of {len(rows):,} cells to {format_names(paths, 2)} "
            f"by {', '.join(keys)}. Run ingest again if the table has changed."
        )
    loader = BatchLoader(table.values.store, np.nan_to_num(rows).astype(np.int64), context.loader.device)
    table_context = BaselineContext(loader, context.labels, context.is_training, RECIPES["default"])
    embed_table_rows = fit_batch_standardization(table_context)
    is_matched = loader.to_float_tensor(~is_unmatched)

    def embed_batch(batch: CellBatch) -> Tensor:
        ((_, values),) = loader.stream_batches([batch.cell_indices.cpu()])
        embedding = embed_table_rows(CellBatch(table_context, batch.cell_indices, values))
        return embedding * is_matched[batch.cell_indices, None]

    return embed_batch
