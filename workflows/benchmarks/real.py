"""Scores the default and every baseline on real data, on plates that training did not see.

    python workflows/benchmarks/real.py --data DIR --out DIR

`--data` holds the public data sets that the tests use.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import click
import numpy as np
import pandas as pd
from comparison import Case, Comparison, Scores, add_comparison_options, report_results
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import opscorrect as oc

_COMPOUND_DESIGN = {"env": "plate", "target": "compound", "control": "DMSO"}
_LINCS_CROP = 32


def compute_reciprocal_rank(values: np.ndarray, labels: np.ndarray, is_query: np.ndarray) -> float:
    """Compute the mean reciprocal rank with which each label's mean query cell retrieves its mean other cell.

    Each of the two sets of means is centered, and the similarity is the cosine. Ties count against the match.
    """
    shared_labels = np.intersect1d(labels[is_query], labels[~is_query])
    means = [pd.DataFrame(values[rows]).groupby(labels[rows]).mean() for rows in (is_query, ~is_query)]
    queries, references = (table.loc[shared_labels] - table.loc[shared_labels].mean() for table in means)
    distances = cdist(queries, references, "cosine")
    ranks = np.sum(~(distances > distances.diagonal()[:, None]), axis=1)
    return float(np.mean(1 / ranks))


def _score_retrieval(adata: anndata.AnnData, key: str, column: str, held_out: str) -> Scores:
    is_treated = ~adata.obs["is_control"].to_numpy()
    labels = adata.obs["gene"].to_numpy(str)
    is_query = adata.obs[column].to_numpy(str) == held_out
    rank = compute_reciprocal_rank(adata.obsm[key][is_treated], labels[is_treated], is_query[is_treated])
    return {"reciprocal_rank": rank, "knn_mixing": oc.tl.knn_mixing(adata, rep=key)}


def _score_compound_probe(adata: anndata.AnnData, key: str, compound_of_well: pd.Series, held_out: str) -> Scores:
    compounds = compound_of_well[adata.obs["well"].to_numpy(str)].to_numpy(str)
    is_scored = adata.obs["plate"].to_numpy(str) == held_out
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=300))
    predicted = probe.fit(adata.obsm[key][~is_scored], compounds[~is_scored]).predict(adata.obsm[key][is_scored])
    f1 = f1_score(compounds[is_scored], predicted, average="macro")
    return {"compound_f1": f1, "knn_mixing": oc.tl.knn_mixing(adata, rep=key)}


def _score_mechanisms(adata: anndata.AnnData, key: str, mechanisms: pd.DataFrame) -> Scores:
    """Score the share of treatments whose nearest treatment with another compound has the same mechanism."""
    obs = adata.obs.assign(compound=adata.obs["gene"].astype(object)).reset_index(drop=True)
    obs = obs.merge(mechanisms, on=["compound", "concentration"], how="left")
    treatments = obs[~obs["is_control"]].groupby(["compound", "concentration"])
    labels = treatments[["gene", "moa", "batch"]].first().astype(object)
    is_same = {name: labels[name].to_numpy()[:, None] == labels[name].to_numpy() for name in labels}
    values = adata.obsm[key] - adata.obsm[key][obs["is_control"]].mean(0)
    means = np.stack([values[treatments.groups[name]].mean(0) for name in labels.index])
    exclusions = {"mechanism": is_same["gene"], "mechanism_other_batch": is_same["gene"] | is_same["batch"]}
    scores = {}
    for metric, is_excluded in exclusions.items():
        nearest = np.where(is_excluded, np.inf, cdist(means, means, "cosine")).argmin(1)
        is_correct = is_same["moa"][np.arange(len(means)), nearest]
        scores[metric] = float(is_correct[(is_same["moa"] & ~is_excluded).any(1)].mean())
    return scores


def _write_once(path: Path, write: Callable[[Path], object]) -> Path:
    """Write an input unless it exists: a new modification time would make the runs out of date."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    return path


def list_cpjump1_cases(data: Path, inputs: Path) -> Iterator[Case]:
    cells = pd.read_parquet(data / "cpjump1_compounds/cells.parquet")
    cells = cells[["plate", "well", "site", "cell", "y", "x", "compound"]]
    crops = np.load(data / "cpjump1_compounds/crops.npz")["crops"]

    def write_subset(name: str, rows: np.ndarray) -> dict[str, object]:
        return {
            "crops": _write_once(inputs / name / "crops.npy", partial(np.save, arr=crops[rows])),
            "cells": _write_once(inputs / name / "cells.parquet", partial(cells[rows].to_parquet, index=False)),
        }

    every_plate = write_subset("all", np.ones(len(cells), bool))
    for plate in sorted(cells["plate"].unique()):
        training = write_subset(plate, cells["plate"].to_numpy() != plate)
        score = partial(_score_retrieval, column="plate", held_out=plate)
        yield Case("cpjump1", plate, training | _COMPOUND_DESIGN, score, every_plate)


def list_lincs_cases(data: Path, inputs: Path) -> Iterator[Case]:
    """Of the held-out plate's labels, `embed` gets only those of the controls."""
    tiles = data / "lincs_tiles/tiles"
    cells = pd.read_csv(data / "lincs_tiles/cells.csv.gz").drop(columns=["image", "batch_date"])
    compound_of_well = cells.groupby("well")["compound"].first()
    for plate in sorted(cells["plate"].unique()):
        is_held_out = cells["plate"] == plate
        masked = cells.assign(compound=cells["compound"].mask(is_held_out & (cells["compound"] != "DMSO")))
        training = _write_once(
            inputs / f"without_{plate}.parquet", partial(cells[~is_held_out].to_parquet, index=False)
        )
        scored = _write_once(inputs / f"masked_{plate}.parquet", partial(masked.to_parquet, index=False))
        train_arguments = {"plates": tiles, "cells": training, "crop": _LINCS_CROP, **_COMPOUND_DESIGN}
        score = partial(_score_compound_probe, compound_of_well=compound_of_well, held_out=plate)
        yield Case("lincs", plate, train_arguments, score, {"plates": tiles, "cells": scored})


def list_papalexi_cases(data: Path, inputs: Path) -> Iterator[Case]:
    """Add `label` to the table, which has no cell ids, so that `embed` recognizes the training cells."""
    cells = pd.read_parquet(data / "papalexi_cells/cells.parquet")
    cells["label"] = np.arange(len(cells))
    path = _write_once(inputs / "all.parquet", partial(cells.to_parquet, index=False))
    for replicate in sorted(cells["replicate"].unique()):
        write = partial(cells[cells["replicate"] != replicate].to_parquet, index=False)
        train_arguments = {"features": _write_once(inputs / f"without_{replicate}.parquet", write), "env": "replicate"}
        score = partial(_score_retrieval, column="replicate", held_out=replicate)
        yield Case("papalexi", replicate, train_arguments, score, {"features": path})


def list_bbbc021_cases(data: Path, inputs: Path) -> Iterator[Case]:
    """No plate is held out. The target is the compound, and training never sees the mechanisms that are scored."""
    directory = data / "bbbc021_wells"
    wells = pd.read_csv(directory / "BBBC021_v1_image.csv.gz").filter(like="Image_Metadata")
    wells = wells.set_axis(["plate", "well", "compound", "concentration"], axis=1).drop_duplicates()
    table = pd.read_csv(directory / "ljosa_jbiomolscreen_2013_per_well_mean.csv.gz")
    table = table.rename(columns={"Image_Metadata_Plate": "plate", "Image_Metadata_Well": "well"}).merge(wells)
    table = table.assign(batch=table["plate"].str.partition("_")[0])
    path = _write_once(inputs / "wells.parquet", table.to_parquet)
    score = partial(_score_mechanisms, mechanisms=pd.read_csv(directory / "BBBC021_v1_moa.csv"))
    yield Case("bbbc021", "all", {"features": path, **_COMPOUND_DESIGN, "env": "batch"}, score)


DATASETS = {
    "cpjump1": list_cpjump1_cases,
    "lincs": list_lincs_cases,
    "papalexi": list_papalexi_cases,
    "bbbc021": list_bbbc021_cases,
}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(resolve_path=True, path_type=Path), required=True)
@click.option("--dataset", "datasets", type=click.Choice(list(DATASETS)), multiple=True, default=list(DATASETS))
@click.option("--fold", "folds", multiple=True, help="A plate or replicate to hold out.  [default: each in turn]")
@add_comparison_options
def main(data: Path, datasets: tuple[str, ...], folds: tuple[str, ...], **options: Any) -> None:
    comparison = Comparison(**options)
    cases = (case for name in datasets for case in DATASETS[name](data, comparison.out / "inputs" / name))
    results = report_results(comparison, (case for case in cases if not folds or case.fold in folds))
    click.echo(results.groupby(["dataset", "metric", "method"], sort=False)["value"].mean().rename("mean").to_string())


if __name__ == "__main__":
    main()
