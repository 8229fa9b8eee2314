"""Pipelines as their sources write them, beyond the plain layouts."""

from pathlib import Path

import numpy as np
import pytest
from toy import GUIDES, KEYS, Toy, ingest, write_group, write_image

import opscorrect as oc


def test_harmony_names_with_a_time_point_are_read():
    toy = Toy.make(plates=("1",), tiles=(1, 2))
    images = {
        (plate, {"A1": "r01c01", "B2": "r02c02"}[well], tile): image
        for (plate, well, tile), image in toy.images.items()
    }
    toy.write_tiffs("tiles/{well}f0{tile}p01-ch0{channel}t01.tiff", planes=images)
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest())


def test_brieflow_all_zero_cell_mask_yields_to_the_nuclei():
    toy = Toy.make()
    stem = "out/phenotype/images/P-{plate}_W-{well}_T-{tile}__"
    toy.write_tiffs(stem + "aligned.tiff")
    toy.write_tiffs(stem + "nuclei.tiff", planes=toy.masks)
    toy.write_tiffs(stem + "cells.tiff", planes={key: 0 * mask for key, mask in toy.masks.items()})
    toy.cells.drop(columns=["y", "x"]).to_csv("cells.csv", index=False)
    toy.check(ingest("out", cells="cells.csv"))


def test_scallops_takes_the_phenotype_labels_and_single_round_names():
    toy = Toy.make(plates=("run1",), tiles=(0,))
    warped_masks = Toy.make(plates=("run1",), tiles=(0,), seed=1).masks
    for store, group in (("stitch", "images"), ("segment", "labels"), ("pheno-to-iss-registered", "labels")):
        write_group(f"ops/{store}.zarr", "0.4")
        write_group(f"ops/{store}.zarr/{group}", "0.4")
    for key, image in toy.images.items():
        name = f"{key[0]}-{key[1]}"
        write_image(Path(f"ops/stitch.zarr/images/{name}-1"), image, "0.4", dataset="s0")
        for store, masks in (("segment", toy.masks), ("pheno-to-iss-registered", warped_masks)):
            write_image(Path(f"ops/{store}.zarr/labels/{name}-cell"), masks[key][None], "0.4", dataset="s0")
    toy.cells.drop(columns=["tile", "y", "x"]).to_csv("cells.csv", index=False)
    toy.check(ingest("ops/stitch.zarr", cells="cells.csv"))


def test_czi_merged_well_with_a_free_text_plate_name_keeps_every_tile():
    toy = Toy.make(plates=("1",), tiles=(0,))
    toy.write_plates("agg/agg.zarr", axes="TCZYX", name="A screen of HeLa cells", mask=None)
    cells = toy.cells.assign(tile=np.arange(len(toy.cells)) % 3)
    table = cells[["plate", "tile", "y", "x"]].assign(
        well_row=cells.well.str[0],
        well_col=cells.well.str[1:].astype(int),
        cell_uid=cells[[*KEYS, "label"]].astype(str).agg("_".join, axis=1),
        barcode=cells.guide,
        perturbation_id=cells.guide,
    )
    table.to_parquet("agg/cell_data.parquet")
    Path("agg/metadata").mkdir()
    lines = ["barcode,gene_symbol", *map(",".join, GUIDES.items())]
    Path("agg/metadata/perturbation_library.csv").write_text("\n".join(lines))
    toy.check(ingest("agg/agg.zarr"))


def test_cellprofiler_columns_that_name_one_file_give_each_channel_once():
    toy = Toy.make(plates=("1",))
    toy.write_tiffs("tiles/{well}_{tile}.tif")
    cells = toy.cells
    file_names = cells.well + "_" + cells.tile.astype(str) + ".tif"
    table = cells[["gene", "guide"]].assign(
        ImageNumber=file_names.factorize()[0] + 1,
        ObjectNumber=cells.label,
        Metadata_Well=cells.well,
        Metadata_Site=cells.tile,
        Location_Center_Y=cells.y,
        Location_Center_X=cells.x,
    )
    for frame, stain in enumerate(["DNA", "ER", "Mito"]):
        table[f"FileName_{stain}"] = file_names
        table[f"Frame_{stain}"] = frame
    table.to_csv("Cells.csv", index=False)
    crops = ingest(cells="Cells.csv")
    assert crops.channels == ["DNA", "ER", "Mito"]
    toy.check(crops)


def test_layout_that_matches_no_image_is_refused():
    Toy.make().write_plain()
    with pytest.raises(oc.InputError, match="--layout"):
        ingest(layout="harmony")
