"""Faults that other tools have had. Those of channel axes, symbols, pairs and spread are tested with their modules."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from toy import GUIDES, SHAPE, Toy, ingest

import opscorrect as oc

QUICK = {"steps": 2, "batch_size": 32, "crop": 32, "device": "cpu"}


def test_rows_and_columns(run_failing_command):
    toy = Toy.make().write_plain()
    toy.cells.rename(columns={"y": "i", "x": "j"}).to_csv("cells.csv")
    toy.check(ingest())
    toy.cells.rename(columns={"y": "x", "x": "y"}).to_csv("cells.csv")
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_mask.tif", planes=toy.masks)
    assert "--column y=x --column x=y" in run_failing_command("ingest", "--plates", "tiles", "--force")
    toy.check(ingest(column=["y=x", "x=y"]))


def test_well_spellings_are_one_well_and_opaque_names_stay():
    toy = Toy.make(wells=("A1", "Well1", "3")).write_plain()
    spellings = np.resize(["A1", "A01", "a1", "A/1", "r01c01"], len(toy.cells))
    toy.cells.assign(well=toy.cells.well.mask(toy.cells.well == "A1", spellings)).to_csv("cells.csv")
    crops = ingest()
    toy.check(crops)
    assert sorted(crops.cells.well.unique()) == ["3", "A01", "Well1"]


def test_keys_of_different_types_match():
    toy = Toy.make().write_plain()
    for number, kind in enumerate((int, str, float)):
        toy.cells[number::3].astype({"plate": kind, "tile": kind, "label": kind}).to_parquet(f"part{number}.parquet")
    crops = ingest(cells="part*.parquet")
    toy.check(crops)
    assert sorted(crops.cells.plate.unique()) == ["1", "2"]


def test_a_library_join_adds_no_rows_and_names_repeats(run_command):
    toy = Toy.make().write_plain()
    toy.cells.drop(columns="gene").to_csv("cells.csv")
    rows = [(guide + "ACGT", gene) for guide, gene in GUIDES.items()] + [("AAACACGT", "TP53"), ("TTTAACGT", "EGFR")]
    pd.DataFrame(rows, columns=["sgRNA", "Gene Symbol"]).to_csv("library.csv", index=False)
    assert "repeats AAAC, TTTA" in run_command("ingest", "--plates", "tiles", "--library", "library.csv")
    cells = oc.open_crops("crops").cells
    assert len(cells) == len(toy.cells)
    assert cells.gene[cells.guide == "TTTA"].isna().all()
    sure = cells[cells.guide != "TTTA"]
    assert list(sure.gene) == [GUIDES[guide] for guide in sure.guide]


def test_repeated_rows_are_named_and_listed(run_command):
    toy = Toy.make().write_plain()
    first = toy.cells.head(3)
    extra = [first[:1], first[1:2].assign(gene="OTHER"), first[2:].assign(y=first.y + 7)]
    pd.concat([toy.cells, *extra]).to_csv("cells.csv")
    assert "repeats the cells 1/A1/0/1, 1/A1/0/2, 1/A1/0/3" in run_command("ingest", "--plates", "tiles", "--crop", 32)
    crops = oc.open_crops("crops")
    assert sorted(crops.left_out.label) == [1, 2]
    assert set(crops.left_out.reason) == {"repeated_row"}
    assert len(crops.cells) == len(toy.cells) + 1
    assert list(crops.cells.query("qc_reason == 'two_genes'").label) == [2]


def test_a1_on_two_plates_is_two_environments():
    Toy.make(wells=("A1",), tiles=range(4)).write_plain()
    adata = oc.embed(oc.train(plates="tiles", env="well", **QUICK))
    assert sorted(adata.obs.env.unique()) == ["1/A1", "2/A1"]
    assert adata.obs_names.is_unique


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_genes_named_like_missing_values_are_kept_beside_an_empty_field(suffix):
    toy = Toy.make().write_plain()
    Path("cells.csv").unlink()
    table = toy.cells.assign(gene=np.resize(["nan", "NA", "", "None", "NTC", "MYC"], len(toy.cells)), guide="")
    getattr(table, f"to_{suffix}")(f"cells.{suffix}")
    obs = oc.embed(oc.train(plates="tiles", **QUICK)).obs
    assert obs.gene.value_counts().to_dict() == dict.fromkeys(["nan", "NA", "None", "NTC", "MYC"], 12)
    assert set(obs.gene[obs.is_control]) == {"NTC"}
    assert set(obs.split[obs.gene.isna()]) == {"held_out"}


def test_controls_with_a_name_each_and_a_well_with_none(run_command, run_failing_command):
    toy = Toy.make(tiles=range(4)).write_plain()
    names = ["nontargeting_AAAC", "nontargeting_intergenic_7", "Non-Targeting", "NTC_3", "CTRL", "NT5E", "TP53"]
    table = toy.cells.assign(gene=np.resize(names, len(toy.cells)))
    table[(table.well != "B2") | (table.plate != "2") | table.gene.isin(names[4:])].to_csv("cells.csv")
    assert "none in 2/B2" in run_command("inspect", "--plates", "tiles")
    adata = oc.embed(oc.train(plates="tiles", **QUICK))
    assert set(adata.obs.gene[adata.obs.is_control]) == set(names[:4])
    assert np.isfinite(adata.X).all()
    assert "matches no target" in run_failing_command("train", "--plates", "tiles", "--control", "DMSO")


def test_a_missing_chunk_gives_blank_crops_that_are_left_out():
    toy = Toy.make(("1",))
    toy.write_plates("p.zarr", chunk=75)
    toy.cells.to_csv("cells.csv")
    Path("p.zarr/A/1/0/0/c/1/0/0").unlink()
    shutil.rmtree("p.zarr/B/2/1/0/c")
    crops = ingest("p.zarr")
    first = toy.cells.query("well == 'A1' and tile == 0")
    in_hole, touching = first.query("y < 75 and x < 75"), first.query("y < 90 and x < 90")
    assert set(crops.left_out.reason) == {"blank"}
    assert set(crops.left_out.query("well == 'A1'").label) == set(in_hole.label)
    assert len(crops.left_out) == len(in_hole) + 9
    assert set(crops.cells.query("qc_reason == 'partly_blank'").label) == set(touching.label) - set(in_hole.label)
    assert len(crops.pixels) == len(crops.cells) == len(toy.cells) - len(crops.left_out)
    for row, cell in enumerate(crops.cells.astype({"tile": int}).itertuples()):
        np.testing.assert_array_equal(crops.pixels[row, 0], toy.crop(cell)[0])


def test_layout_is_read_by_declared_name(run_failing_command):
    toy = Toy.make(("1",), ("A1", "B2", "C3"), tiles=(5, 141))
    toy.images = {k: np.pad(a, ((0, 0), (0, 40 * (k[1] == "B2")), (0, 0)), "edge") for k, a in toy.images.items()}
    toy.write_plates("p.zarr", mask=None)
    shutil.rmtree("p.zarr/C")
    toy.cells.to_csv("cells.csv")
    assert "p.zarr/C/3, which the plate lists but which is absent" in run_failing_command(
        "ingest", "--plates", "p.zarr"
    )
    toy.cells = toy.cells.query("well != 'C3'")
    toy.cells.to_csv("cells.csv")
    toy.check(ingest("p.zarr"))


def test_every_row_is_embedded_or_listed():
    toy = Toy.make().write_plain()
    height, width = SHAPE
    odd = {
        101: (0, 0.0, 0.0, "tile_edge"),
        102: (0, height - 0.4, width - 1.0, "tile_edge"),
        103: (0, -3.0, 50.0, "outside_image"),
        104: (0, 50.0, width + 1.0, "outside_image"),
        105: (0, np.nan, 50.0, "no_centre"),
        106: (0, np.inf, 50.0, "no_centre"),
        107: (9, 50.0, 50.0, "missing_image"),
        108: (np.nan, 50.0, 50.0, "missing_image"),
    }
    rows = [("1", "A1", tile, label, y, x, "MYC", "TTTA") for label, (tile, y, x, _) in odd.items()]
    table = pd.concat([toy.cells, pd.DataFrame(rows, columns=toy.cells.columns)])
    table.to_csv("cells.csv")
    obs = oc.embed(oc.train(plates="tiles", query="label != 9", **QUICK)).obs
    left_out = pd.read_csv("crops/left_out.csv")
    assert len(obs) + len(left_out) == len(table)
    reasons = dict(zip(obs.label, obs.qc_reason, strict=True)) | dict(zip(left_out.label, left_out.reason, strict=True))
    assert reasons == dict.fromkeys(range(1, 9), "") | {9: "query"} | {label: row[3] for label, row in odd.items()}
    crops = oc.open_crops("crops")
    mirrored = np.pad(toy.images["1", "A1", 0], ((0, 0), (16, 16), (16, 16)), "reflect")
    np.testing.assert_array_equal(crops.pixels[crops.cells.label == 101][0], mirrored[:, :32, :32])
    np.testing.assert_array_equal(crops.pixels[crops.cells.label == 102][0], mirrored[:, -32:, -33:-1])


def test_awkward_columns_reach_the_h5ad():
    toy = Toy.make().write_plain()
    count = len(toy.cells)
    awkward = toy.cells.assign(
        nothing=None,
        lists=[[1, 2]] * count,
        flags=np.resize(np.array([True, None, False], object), count),
        counts=pd.array(np.resize(np.array([1, None], object), count), "Int64"),
        when=pd.Timestamp("2024-05-01"),
        split="theirs",
        **{"dose/ml": 1.5},
    )
    awkward[::2].assign(mixed=7).to_parquet("a.parquet")
    awkward[1::2].assign(mixed="seven").to_parquet("b.parquet")
    oc.write_embeddings(oc.train(plates="tiles", cells="?.parquet", **QUICK))
    obs = anndata.read_h5ad("embeddings.h5ad").obs
    assert obs.nothing.isna().all()
    assert set(obs.mixed) == {"7", "seven"}
    assert (obs["flags"].sum(), obs["flags"].isna().sum(), obs.counts.sum()) == (count / 3, count / 3, count / 2)
    assert (set(obs.table_split), set(obs.dose_ml), set(obs.lists)) == ({"theirs"}, {1.5}, {"[1 2]"})


def test_cells_with_two_genes_are_flagged():
    toy = Toy.make().write_plain()
    second = toy.cells.gene.where(toy.cells.label == 1).mask(toy.cells.label == 2, "OTHER")
    for columns in ({"gene_symbol_1": second}, {"mapped_single_gene": toy.cells.label != 2}):
        toy.cells.assign(**columns).to_csv("cells.csv")
        cells = ingest().cells
        assert list(cells.qc_reason == "two_genes") == list(cells.label == 2)


@pytest.mark.parametrize("seed", range(3))
def test_cells_where_tiles_overlap_count_once(seed):
    rng = np.random.default_rng(seed)
    toy = Toy.make(("1",), ("A1",), range(4))
    toy.images = dict.fromkeys(toy.images, rng.integers(1, 99, (1, 500, 500), dtype=np.uint16))
    well = pd.DataFrame(rng.uniform(0, 950, (1500, 2)), columns=["y", "x"]).rename_axis("label").reset_index()
    well["gene"] = well["guide"] = rng.choice([*map(str, range(60)), *[""] * 10], len(well))
    tiles = []
    for tile, corner in enumerate([(0, 0), (0, 450), (450, 0), (450, 450)]):
        indices = well[["y", "x"]] - np.array(corner) + rng.normal(0, 0.3, (len(well), 2))
        tiles.append(well.assign(tile=tile, **indices)[indices.gt(0).all(axis=1) & indices.lt(499).all(axis=1)])
    toy.cells = pd.concat(tiles).assign(plate="1", well="A1")
    toy.write_plain()
    cells = ingest().cells
    assert len(cells) > len(well) + 100
    assert cells[cells.qc_reason == ""].label.is_unique
    assert cells[cells.qc_reason != "tile_overlap"].label.nunique() == cells.label.nunique()


@pytest.mark.parametrize("guides", [3, 7, 12])
def test_cells_on_a_lattice_are_not_taken_for_overlap(guides):
    toy = Toy.make(("1",), ("A1",), range(4))
    grid = [(tile, y, x) for tile in range(4) for y in range(10, 150, 14) for x in range(10, 170, 14)]
    toy.cells = pd.DataFrame(grid, columns=["tile", "y", "x"]).assign(plate=1, well="A1")
    toy.cells["gene"] = np.arange(len(grid)) % guides
    toy.write_plain()
    assert "tile_overlap" not in set(ingest().cells.qc_reason)
