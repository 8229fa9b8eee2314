"""The embeddings to score: those of one file, or those of several files on the cells that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, format_names
from opscorrect.io.h5ad_reader import Embeddings, RowSelection
from opscorrect.keys import EMBEDDING_KEYS

KEY_SEPARATOR = ":"
_IDENTITY_COLUMNS = ["gene", "guide", "well"]
_MAX_LABEL_MISMATCH_FRACTION = 0.05


@dataclass(frozen=True)
class ScoredInputs:
    """Matrices whose rows are the cells of `embeddings`.

    Attributes
    ----------
    embeddings
        The first file, restricted to the shared cells. Its labels and its manifest apply to every matrix.
    matrices
        By the key that the scores are reported under. The first is the one that the verdict judges.
    reps
        For each key from the first file, its name in `embeddings.matrices`.
    """

    embeddings: Embeddings
    matrices: dict[str, Any]
    reps: dict[str, str]
    notes: tuple[str, ...] = ()


def select_inputs(files: Sequence[Embeddings], reps: Sequence[str]) -> ScoredInputs:
    """Select the matrices `reps`. The default is the first file's embeddings and baselines, and each other's `X_zc`."""
    if not files:
        raise InputError("The list of embeddings is empty. Name at least one .h5ad file or AnnData.")
    if len(files) == 1:
        keys = [files[0].resolve_key(rep) for rep in reps or _list_default_reps(files[0])]
        return ScoredInputs(files[0], {key: files[0].matrices[key] for key in keys}, {key: key for key in keys})

    names = _name_files(files)
    reps_by_file = _distribute_reps(files, names, reps)
    rows_by_file = _match_cells(files, names)
    shared_files = [select_cells(file, rows) for file, rows in zip(files, rows_by_file, strict=True)]
    _check_labels_agree(shared_files, names)
    # Each file's first embedding is listed first, because those are the ones that are compared.
    pairs = [(index, rep) for index, file_reps in enumerate(reps_by_file) for rep in file_reps]
    pairs.sort(key=lambda pair: pair[1] != reps_by_file[pair[0]][0])
    counts = ", ".join(f"{name} has {len(file.obs):,}" for name, file in zip(names, files, strict=True))
    return ScoredInputs(
        _merge_splits(shared_files),
        {f"{names[index]}{KEY_SEPARATOR}{rep}": shared_files[index].matrices[rep] for index, rep in pairs},
        {f"{names[0]}{KEY_SEPARATOR}{rep}": rep for rep in reps_by_file[0]},
        (f"The files share {len(rows_by_file[0]):,} cells ({counts}). The labels are those of {names[0]}.",),
    )


def select_cells(embeddings: Embeddings, rows: np.ndarray) -> Embeddings:
    """Restrict `embeddings` to `rows`, without reading its matrices."""
    if np.array_equal(rows, np.arange(len(embeddings.obs))):
        return embeddings
    matrices = {key: RowSelection(matrix, rows) for key, matrix in embeddings.matrices.items()}
    return Embeddings(embeddings.obs.iloc[rows], embeddings.manifest, matrices)


def _list_default_reps(embeddings: Embeddings) -> list[str]:
    keys = (*EMBEDDING_KEYS, *embeddings.manifest.get("baselines", ()))
    return [key for key in keys if key in embeddings.matrices] or [embeddings.resolve_key(None)]


def _name_files(files: Sequence[Embeddings]) -> list[str]:
    """Name each file by the shortest end of its path that is distinct, and an AnnData by its position."""
    paths = [
        file.path.absolute().with_suffix("").parts if file.path else (f"input{index}",)
        for index, file in enumerate(files, 1)
    ]
    if len(set(paths)) < len(paths):
        raise InputError(f"The files {format_names(file.path for file in files)} include a duplicate. Name each once.")
    while len({path[-1] for path in paths}) == 1:
        paths = [path[:-1] or path for path in paths]
    names = []
    for path in paths:
        depth = 1
        while sum(other[-depth:] == path[-depth:] for other in paths) > 1:
            depth += 1
        names.append("/".join(path[-depth:]))
    return names


def _distribute_reps(files: Sequence[Embeddings], names: Sequence[str], reps: Sequence[str]) -> list[list[str]]:
    if not reps:
        return [_list_default_reps(files[0]), *([file.resolve_key(None)] for file in files[1:])]
    reps_by_file = [[rep for rep in dict.fromkeys(reps) if rep in file.matrices] for file in files]
    for name, file, file_reps in zip(names, files, reps_by_file, strict=True):
        if not file_reps:
            raise InputError(
                f"{name} has none of --rep {format_names(reps)}. Add one of {format_names(file.matrices)}."
            )
    unknown_reps = set(reps).difference(*reps_by_file)
    if unknown_reps:
        raise InputError(f"None of {format_names(names)} has --rep {format_names(sorted(unknown_reps))}. Remove it.")
    return reps_by_file


def _match_cells(files: Sequence[Embeddings], names: Sequence[str]) -> list[np.ndarray]:
    """Find the rows of the shared cells in each file, in the order of the first. Ids are compared by 64-bit hashes."""
    hashes_by_file = []
    for name, file in zip(names, files, strict=True):
        blocks = [pd.util.hash_array(cell_ids, categorize=False) for cell_ids in file.iter_cell_ids()]
        hashes = pd.Index(np.concatenate(blocks))
        if not hashes.is_unique:
            duplicate = file.read_cell_ids(np.flatnonzero(hashes.duplicated())[:1])[0]
            raise InputError(f"{name} has the cell id {duplicate} twice. Comparing files requires unique obs_names.")
        hashes_by_file.append(hashes)
    shared = reduce(lambda first, second: first[second.get_indexer(first) >= 0], hashes_by_file)
    if shared.empty:
        examples = (
            f"{name} has {file.read_cell_ids(np.arange(1))[0]}" for name, file in zip(names, files, strict=True)
        )
        raise InputError(f"The files share no cell id: {format_names(examples)}. Give them the same obs_names.")
    return [hashes.get_indexer(shared) for hashes in hashes_by_file]


def _check_labels_agree(files: Sequence[Embeddings], names: Sequence[str]) -> None:
    """Refuse ids that denote different cells in two files, as row numbers do after a file was sorted or filtered."""
    for name, file in zip(names[1:], files[1:], strict=True):
        for column in files[0].obs.columns.intersection(file.obs.columns).intersection(_IDENTITY_COLUMNS):
            if _has_mismatches(files[0].obs[column], file.obs[column]):
                raise InputError(
                    f"Cells with the same id have different values of obs['{column}'] in {names[0]} and {name}, so "
                    "they are not the same cells. Give each cell the same obs_names entry in both files."
                )


def _has_mismatches(first: pd.Series, second: pd.Series) -> bool:
    """Compare the cells whose labels are spelled alike in both files."""
    first_labels = pd.Categorical(first)
    second_codes = pd.Categorical(second).set_categories(first_labels.categories).codes
    is_comparable = (first_labels.codes >= 0) & (second_codes >= 0)
    mismatch_count = np.count_nonzero(is_comparable & (first_labels.codes != second_codes))
    return bool(mismatch_count > _MAX_LABEL_MISMATCH_FRACTION * is_comparable.sum())


def _merge_splits(files: Sequence[Embeddings]) -> Embeddings:
    """Return the first file, in which a cell is held out only if no file was trained on it."""
    masks = [(file.obs["split"] == "train").to_numpy(bool, na_value=False) for file in files if "split" in file.obs]
    if not masks:
        return files[0]
    split = pd.Categorical.from_codes(np.logical_or.reduce(masks).astype(np.int8), ["held_out", "train"])
    return replace(files[0], obs=files[0].obs.assign(split=split))
