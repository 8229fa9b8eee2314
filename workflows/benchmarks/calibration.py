"""False positive rates of `profiles` over a grid of designs, and on relabelled controls of real screens.

usage: python calibration.py {tables,interactions,images,real,power} [--seeds 1000 1060] [--data DIRECTORY]

Every screen goes through `train`, `embed` and `profiles`. A rate is the mean over screens, with its standard error.
"""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from calibration_designs import Design, draw_table

import opscorrect as oc

LEVEL = 0.05
TRAINING_STEPS = 1
"""The test does not use the trained network, so more steps would only take longer."""
TABLE_FACTORS = (
    "library_count", "guides_per_gene", "control_guide_count", "abundance_std", "feature_count", "has_heavy_tails",
    "has_condition", "has_late_plate", "is_arrayed", "effect_size",
)  # fmt: skip
STRATA = {
    "tables": TABLE_FACTORS,
    "interactions": ("guides_per_gene", "control_guide_count", "effect_size"),
    "images": ("recipe", "confounding", "gene_effect"),
    "real": ("screen",),
    "power": ("library_count",),
}
Row = dict[str, Any]


def score_test(table: pd.DataFrame, is_true: pd.Series, name: str) -> Row:
    """Compute the rates of one screen. `is_true` is indexed by gene."""
    table = table[table["p_value"].notna()]
    is_positive = is_true.reindex(table["gene"].astype(str)).to_numpy(bool)
    is_called = (table["q_value"] < LEVEL).to_numpy()
    if not len(table):
        return {}
    return {
        f"{name} p<0.05": (table["p_value"][~is_positive] < LEVEL).mean(),
        f"{name} FDR": np.sum(is_called & ~is_positive) / max(1, is_called.sum()),
        f"{name} power": is_called[is_positive].mean() if is_positive.any() else np.nan,
    }


def score_hits(profiles: Any, is_active: pd.Series) -> Row:
    """Compute the rates of genes and of single guides, and whether the decoys failed."""
    guides = profiles.guide_table
    is_null_guide = ~is_active.reindex(guides["gene"].astype(str), fill_value=True).to_numpy(bool)
    return score_test(profiles.hits, is_active, "gene") | {
        "guide p<0.05": (guides["p_value"][is_null_guide].dropna() < LEVEL).mean(),
        "withheld": float(profiles.calibration_status == "failed"),
    }


def embed_table(design: Design) -> tuple[Any, pd.DataFrame]:
    """Train on the design's table in the working directory, without its late plates, and embed all of it."""
    table, truth = draw_table(design)
    is_late = table.pop("is_late")
    table.to_parquet("all.parquet")
    table[~is_late].to_parquet("early.parquet")
    run = oc.train(
        features="early.parquet",
        env="plate" if design.is_arrayed else "well",
        condition="treatment" if "treatment" in table else None,
        steps=TRAINING_STEPS,
    )
    return oc.embed(run, features="all.parquet" if is_late.any() else None), truth


def score_table(design: Design) -> Row:
    """Run every test of `profiles` on one design."""
    cells, truth = embed_table(design)
    profiles = oc.profiles(cells, interaction="treatment" if "treatment" in cells.obs else None)
    # A reversed effect may cancel when conditions are pooled, but the gene does act.
    row = asdict(design) | score_hits(profiles, truth["is_active"])
    if profiles.interactions is not None:
        row |= score_test(profiles.interactions, truth["interacts"], "interaction")
    proportions = oc.profiles(cells, by="stage").proportions
    assert proportions is not None
    return row | score_test(proportions[proportions["class"] == "mitotic"], truth["raises_mitosis"], "proportion")


def score_interactions(seed: int) -> Row:
    """Test interactions in the grid's design for `seed`, pooled, with a condition and 100 features at most."""
    design = replace(Design.draw(seed, max_feature_count=100), is_arrayed=False, has_condition=True)
    cells, truth = embed_table(design)
    interactions = oc.profiles(cells, interaction="treatment").interactions
    assert interactions is not None
    return asdict(design) | score_test(interactions, truth["interacts"], "interaction")


def score_power(seed: int) -> Iterator[Row]:
    """Score the same number of cells, with the same effects, as one pool and as sub-libraries."""
    for library_count in (1, 2, 4):
        with use_temporary_directory():
            cells, truth = embed_table(Design(seed, library_count, control_guide_count=100, effect_size=1.0))
        yield {"library_count": library_count} | score_test(oc.profiles(cells).hits, truth["is_active"], "gene")


def score_images(seed: int) -> Iterator[Row]:
    """Score both recipes on one simulated screen of images."""
    factors: Row = {"confounding": seed % 2, "gene_effect": 2 * (seed // 2 % 2)}
    screen = oc.simulate("screen", cells=7000, genes=60, plates=2, wells=2, guide_quirk=0.1, seed=seed, **factors)
    is_active = pd.read_parquet(screen / "truth/genes.parquet").set_index("gene")["active"] & (
        factors["gene_effect"] > 0
    )
    for recipe in ("default", "paper"):
        settings: Row = {"recipe": recipe, "encoder": "small", "steps": TRAINING_STEPS, "batch_size": 256}
        run = oc.train(plates=screen / "plates.zarr", out=recipe, **settings)
        yield {"recipe": recipe, **factors} | score_hits(oc.profiles(oc.embed(run)), is_active)


def relabel_bbbc021(data: Path, rng: np.random.Generator) -> Row:
    """In each batch, relabel two random sets of six DMSO wells as compounds."""
    wells = pd.read_csv(data / "bbbc021_wells/ljosa_jbiomolscreen_2013_per_well_mean.csv.gz")
    wells = wells.rename(columns={"Image_Metadata_Plate": "plate", "Image_Metadata_Well": "well"})
    fields = pd.read_csv(data / "bbbc021_wells/BBBC021_v1_image.csv.gz").query("Image_Metadata_Compound == 'DMSO'")
    controls = fields[["Image_Metadata_Plate_DAPI", "Image_Metadata_Well_DAPI"]].set_axis(["plate", "well"], axis=1)
    wells = wells.merge(controls.drop_duplicates()).copy()
    wells["batch"] = wells["plate"].str.split("_").str[0]
    wells["compound"] = "DMSO"
    for batch, rows in wells.groupby("batch").indices.items():
        wells.loc[rng.permutation(rows)[:12], "compound"] = [f"{batch}_{index // 6}" for index in range(12)]
    wells.to_parquet("wells.parquet")
    return {"features": "wells.parquet", "env": "batch", "target": "compound", "control": "DMSO"}


def relabel_cell_health(data: Path, rng: np.random.Generator) -> Row:
    """Relabel the 56 untreated positions as 14 genes of two guides, and 28 control guides, on all nine plates."""
    wells = (
        pd.read_parquet(data / "cell_health_wells/wells.parquet").query("gene == 'untreated'").drop(columns="target")
    )
    positions = pd.Index(rng.permutation(wells["well"].unique().astype(str))).get_indexer(wells["well"].astype(str))
    wells["guide"] = [f"guide{position}" for position in positions]
    wells["gene"] = [f"gene{position // 2}" if position < 28 else "nontargeting" for position in positions]
    wells.to_parquet("wells.parquet")
    return {"features": "wells.parquet", "env": "plate", "condition": "cell_line"}


def relabel_cpjump1(data: Path, rng: np.random.Generator, *, by_position: bool) -> Row:
    """Relabel 20 of each plate's DMSO wells as compounds: at the same positions on all plates, or at random ones."""
    cells = pd.read_parquet(data / "cpjump1_compounds/cells.parquet")
    is_control = (cells["compound"] == "DMSO").to_numpy()
    np.save("crops.npy", np.load(data / "cpjump1_compounds/crops.npz")["crops"][is_control])
    cells = cells.loc[is_control, ["plate", "well", "site", "cell"]].astype({"well": str})
    positions = rng.permutation(cells["well"].unique())
    for _, plate in cells.groupby("plate", observed=True):
        ranks = pd.Index(positions if by_position else rng.permutation(positions)).get_indexer(plate["well"])
        cells.loc[plate.index, "compound"] = [f"compound{rank}" if rank < 20 else "DMSO" for rank in ranks]
    cells.to_parquet("cells.parquet", index=False)
    return {"crops": "crops.npy", "cells": "cells.parquet", "env": "plate", "target": "compound", "control": "DMSO"}


def score_real(seed: int, data: Path) -> Iterator[Row]:
    """Score the relabelled controls of each real screen, in which no perturbation acts."""
    relabelers: dict[str, Callable[[Path, np.random.Generator], Row]] = {
        "BBBC021": relabel_bbbc021,
        "Cell Health": relabel_cell_health,
        "CPJUMP1, random wells": lambda *arguments: relabel_cpjump1(*arguments, by_position=False),
        "CPJUMP1, same positions": lambda *arguments: relabel_cpjump1(*arguments, by_position=True),
    }
    for name, relabel in relabelers.items():
        with use_temporary_directory():
            profiles = oc.profiles(
                oc.embed(oc.train(steps=TRAINING_STEPS, **relabel(data, np.random.default_rng(seed))))
            )
        yield {"screen": name} | score_hits(profiles, pd.Series(False, profiles.hits["gene"].astype(str)))


@contextlib.contextmanager
def use_temporary_directory() -> Iterator[None]:
    """Work in an empty directory, and delete it afterward."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def summarize_strata(results: pd.DataFrame, factors: tuple[str, ...]) -> pd.DataFrame:
    """Give each rate in each level of each factor, in percent."""
    rates = [name for name in results if name.endswith(("p<0.05", "FDR", "power", "withheld"))]
    strata = {"all": results} | {
        f"{factor}={level}": rows for factor in factors for level, rows in results.groupby(factor)
    }
    return pd.DataFrame(
        {
            name: {"screens": len(rows)}
            | {rate: f"{100 * rows[rate].mean():.1f}±{100 * rows[rate].sem():.1f}" for rate in rates}
            for name, rows in strata.items()
        }
    ).T


def main() -> None:
    """Run one part of the benchmark, and print its strata."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=STRATA)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 1012], metavar=("FIRST", "END"))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), help="The directory of public data.")
    parser.add_argument(
        "--out", type=lambda text: Path(text).resolve(), help="A CSV file for the rates of each screen."
    )
    arguments = parser.parse_args()
    logging.getLogger("opscorrect").setLevel(logging.ERROR)
    rows: list[Row] = []
    for seed in range(*arguments.seeds):
        with use_temporary_directory():
            if arguments.part == "tables":
                rows.append(score_table(Design.draw(seed)))
            elif arguments.part == "interactions":
                rows.append(score_interactions(seed))
            elif arguments.part == "real":
                rows += score_real(seed, arguments.data)
            else:
                rows += score_images(seed) if arguments.part == "images" else score_power(seed)
        if arguments.out:
            pd.DataFrame(rows).to_csv(arguments.out, index=False)
    print(summarize_strata(pd.DataFrame(rows), STRATA[arguments.part]).to_string())


if __name__ == "__main__":
    main()
