"""One screen, saved as each pipeline saves it, is read with no options."""

import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from toy import GUIDES, KEYS, Toy, ingest, write_bare, write_group, write_image

import opscorrect as oc


def save(table, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path) if str(path).endswith("parquet") else table.to_csv(path, index=False)


def brieflow_tables(toy):
    names = {"label": "cell_0", "y": "cell_i", "x": "cell_j", "gene": "gene_symbol_0", "guide": "cell_barcode_0"}
    decoys = {"site": 77, "cell_1": 5, "i_0": 9000.0, "j_0": 9000.0, "i_1": 3.0, "j_1": 3.0, "mapped_single_gene": True}
    features = pd.DataFrame(1.5, toy.cells.index, [f"nucleus_DAPI_{n}" for n in range(100)])
    table = toy.cells.rename(columns=names).assign(**decoys).join(features).astype({"plate": float})
    for (plate, well), part in table.groupby(["plate", "well"]):
        save(part, f"out/merge/parquets/P-{plate:.0f}_W-{well}__merge_final.parquet")


@pytest.mark.parametrize("plates", ["out", "out/phenotype", "out/phenotype/images"])
def test_brieflow_tiff(plates):
    toy = Toy.make()
    toy.write_tiffs("out/phenotype/images/P-{plate}_W-{well}_T-{tile}__aligned.tiff")
    toy.write_tiffs("out/phenotype/images/P-{plate}_W-{well}_T-{tile}__cells.tiff", planes=toy.masks)
    Toy.make(seed=1).write_tiffs("out/sbs/images/P-{plate}_W-{well}_T-{tile}__aligned.tiff")
    save(Toy.make(seed=1).cells, "out/phenotype/cells.csv")
    brieflow_tables(toy)
    crops = ingest(plates)
    toy.check(crops)
    assert "site" in crops.cells
    assert not any(name.startswith("nucleus_DAPI") for name in crops.cells)


@pytest.mark.parametrize("plates", ["out", "out/phenotype/*.zarr"])
def test_brieflow_zarr(plates):
    toy = Toy.make()
    toy.write_plates("out/phenotype/aligned_{plate}.zarr", axes="tczyx", name="aligned_{plate}")
    Toy.make(seed=1).write_plates("out/phenotype/illumination_corrected_{plate}.zarr")
    brieflow_tables(toy)
    toy.check(ingest(plates))


FUNK = {"y": "cell_i", "x": "cell_j", "gene": "gene_symbol_0", "guide": "sgRNA_0"}
FUNK_PLATES = ("20200202_6W-LaC024A", "20200202_6W-LaC024D")


def test_funk_raw_sites_with_z_planes():
    toy = Toy.make(plates=FUNK_PLATES)
    directory = "screen/{plate}/phenotype/images/input/DAPI-GFP-A594/20X_DAPI-GFP-A594_{well}_"

    def stack(path, pixels):
        axes = "ZCYX" if pixels.ndim == 3 else "ZYX"
        tifffile.imwrite(path, np.stack([pixels // 2, pixels, pixels // 3]), imagej=True, metadata={"axes": axes})

    toy.write_tiffs(directory + "A594_Site-{tile}.tif", stack, {key: image[0] for key, image in toy.images.items()})
    toy.write_tiffs(
        directory + "DAPI-GFP_Site-{tile}.tif", stack, {key: image[1:] for key, image in toy.images.items()}
    )
    table = toy.cells.rename(columns=FUNK).drop(columns="label")
    for number in (0, 1):
        save(table[number::2], f"screen/interphase_cp_phenotype_normalized.parquet/part.{number}.parquet")
    crops = ingest("screen")
    toy.check(crops)
    assert crops.channels == ["A594", "DAPI-GFP_0", "DAPI-GFP_1"]


def test_funk_processed_tiles():
    def write(path, pixels):
        with h5py.File(path, "w") as file:
            file["image"] = pixels

    toy = Toy.make(plates=FUNK_PLATES)
    toy.write_tiffs("screen/{plate}/process_ph/images/20X_{well}_DAPI-GFP-A594_Tile-{tile}.aligned.hdf", write)
    save(toy.cells.rename(columns=FUNK), "screen/single_cells.csv")
    toy.check(ingest("screen"))


@pytest.mark.parametrize("tag", ["phenotype_aligned", "phenotype", "aligned"])
def test_feldman(tag):
    toy = Toy.make(plates=("1",))
    toy.write_tiffs(f"process/10X_{{well}}_Tile-{{tile}}.{tag}.tif", lambda p, a: tifffile.imwrite(p, a, imagej=True))
    toy.write_tiffs("process/10X_{well}_Tile-{tile}.cells.tif", planes=toy.masks)
    toy.write_tiffs("process/10X_{well}_Tile-{tile}.nuclei.tif", planes=toy.masks)
    table = toy.cells.rename(columns={"label": "cell", "y": "i", "x": "j", "gene": "gene_symbol", "guide": "sgRNA"})
    for (well, tile), part in table.groupby(["well", "tile"]):
        stem = f"process/10X_{well}_Tile-{tile}"
        save(part[["cell", "tile", "well", "gene_symbol", "sgRNA"]][::-1], f"{stem}.cells.csv")
        save(part[["i", "j", "cell", "tile", "well"]].assign(area=81, bounds="(1, 2, 3, 4)"), f"{stem}.sbs_info.csv")
    toy.check(ingest("process"))


@pytest.mark.parametrize("plates", ["ops", "ops/stitch.zarr"])
def test_scallops(plates):
    toy = Toy.make(plates=("run-1", "run-2"), tiles=(0,))
    for group in ("stitch.zarr", "stitch.zarr/images", "stitch.zarr/labels", "segment.zarr", "segment.zarr/labels"):
        write_group(f"ops/{group}", "0.4")
    names = {"y": "Cells_AreaShape_Center_Y", "x": "Cells_AreaShape_Center_X", "gene": "gene_symbol"}
    for key, part in toy.cells.rename(columns=names | {"guide": "barcode_0"}).groupby(KEYS):
        name = f"{key[0]}-{key[1]}"
        write_image(Path(f"ops/stitch.zarr/images/{name}"), toy.images[key], "0.4", dataset="s0", chunk=64)
        write_image(Path(f"ops/stitch.zarr/labels/{name}-mask"), toy.masks[key][None] * 0 + 1, "0.4", dataset="s0")
        write_image(Path(f"ops/segment.zarr/labels/{name}-cell"), toy.masks[key][None], "0.4", dataset="s0")
        save(part.drop(columns=KEYS).set_index("label"), f"ops/merge/{name}.parquet")
    crops = ingest(plates)
    toy.check(crops)
    assert set(crops.cells.plate) == {"run-1", "run-2"}
    assert set(crops.cells.label) == set(range(1, 10))
    assert "cells are 10 across" in oc.inspect(plates=plates).summary["Crop"]


def test_czi(run_command):
    toy = Toy.make(plates=("1",))
    toy.images = {key: image.astype(np.float32) - 2000.5 for key, image in toy.images.items()}
    toy.write_plates("agg/agg.zarr", axes="TCZYX", name=None, mask="cell_seg")
    names = [{"index": index, "name": name} for index, name in enumerate(["Phase", "GFP", "DNA"])]
    zarr.open_group("agg/agg.zarr").attrs["channels_metadata"] = names[::-1]
    cells = toy.cells
    table = cells[["plate", "tile", "y", "x"]].assign(
        well_row=cells.well.str[0],
        well_col=cells.well.str[1:].astype(int),
        cell_uid="1_" + cells.well + "_" + cells.tile.astype(str) + "_" + cells.label.astype(str),
        barcode=cells.guide,
        perturbation_id="id_" + cells.guide,
    )
    save(table, "agg/cell_data.parquet")
    library = pd.DataFrame({"barcode": list(GUIDES), "gene_symbol": list(GUIDES.values())})
    roles = np.where(library.gene_symbol == "MYC", "control", "targeting")
    save(library.assign(role=roles), "agg/metadata/perturbation_library.csv")
    crops = ingest("agg/agg.zarr")
    toy.check(crops)
    assert crops.channels == ["Phase", "GFP", "DNA"]
    assert set(crops.cells.label) == set(range(1, 10))
    assert oc.inspect(plates="agg").summary["Controls"].startswith("MYC, nontargeting")
    shutil.rmtree("agg/metadata")
    assert "--library" in run_command("inspect", "--plates", "agg")


@pytest.mark.parametrize("shift", [0, 3])
def test_periscope(shift):
    toy = Toy.make(plates=("CP257A", "CP257B"), wells=("Well1", "Well2"), tiles=(1, 2))
    for index, name in enumerate(["DNA", "ER", "Mito"]):
        planes = {key: image[index] for key, image in toy.images.items()}
        toy.write_tiffs(f"images/{{plate}}_{{well}}/Corr{name}/Corr{name}_Site_{{tile}}.tiff", planes=planes)
    toy.write_tiffs("images/{plate}_{well}/Cycle01_A/Cycle01_A_Site_{tile}.tiff", planes=toy.masks)
    table = toy.cells.assign(y=toy.cells.y - shift)
    table.columns = [
        *(f"Metadata_Foci_{name}" for name in ("plate", "well", "site_location")),
        "Metadata_Cells_ObjectNumber",
        *(f"Cells_AreaShape_Center_{axis}" for axis in "YX"),
        *(f"Metadata_Foci_Barcode_MatchedTo_{name}" for name in ("GeneCode", "Barcode")),
    ]
    if shift:
        table = table.assign(Align_Yshift_DAPI_Painting=shift, Align_Xshift_DAPI_Painting=0)
    for plate, part in table.groupby("Metadata_Foci_plate"):
        save(part, f"{plate}_single_cell.csv.gz")
    toy.check(ingest("images"))


def test_cellprofiler():
    toy = Toy.make()
    toy.write_tiffs("images/{plate}/img_{well}_{tile}_{channel}.tif")
    number = toy.cells.groupby(KEYS).ngroup() + 1
    fields = toy.cells[KEYS].assign(ImageNumber=number).drop_duplicates()
    for channel, name in enumerate(["DNA", "ER", "Mito"]):
        fields[f"FileName_{name}"] = "img_" + fields.well + "_" + fields.tile.astype(str) + f"_{channel}.tif"
        fields[f"PathName_{name}"] = "D:\\screen\\" + fields.plate
    names = {"plate": "Metadata_Plate", "well": "Metadata_Well", "tile": "Metadata_Site"}
    save(fields.rename(columns=names), "MyExpt_Image.csv")
    objects = toy.cells.rename(columns={"label": "ObjectNumber", "y": "Location_Center_Y", "x": "Location_Center_X"})
    save(objects.drop(columns=KEYS).assign(ImageNumber=number), "MyExpt_Cells.csv")
    crops = ingest("images")
    toy.check(crops)
    assert crops.channels == ["DNA", "ER", "Mito"]


@pytest.mark.parametrize("backend", ["anndata_v1", "parquet", "csv", "json"])
def test_ngio_tables_with_centres_from_masks(backend):
    toy = Toy.make()
    toy.write_plates("plates/{plate}.zarr")
    save(Toy.make(seed=1).cells, "plates/cells.csv")
    for (plate, well, tile), part in toy.cells.groupby(KEYS):
        directory = Path(f"plates/{plate}.zarr/{well[0]}/{well[1:]}/{tile}/tables")
        zarr.create_group(directory, attributes={"tables": ["calls", "boxes"]})
        zarr.create_group(directory / "boxes", attributes={"type": "roi_table"})
        table = part[["label", "gene", "guide"]]
        if backend == "anndata_v1":
            obs = table.astype(str).astype(object).set_index("label")
            anndata.io.write_elem(zarr.open_group(directory), "calls", anndata.AnnData(np.ones((len(obs), 1)), obs))
        elif backend == "json":
            zarr.create_group(directory / "calls" / "table", attributes=table.to_dict("list"))
        else:
            save(table, directory / "calls" / f"table.{backend}")
        described = {"type": "feature_table", "backend": backend, "region": {"path": "../labels/cells"}}
        zarr.open_group(directory / "calls").attrs.update(described | {"index_key": "label"})
    toy.check(ingest("plates"))


def test_pattern_and_column_cover_the_rest_and_errors_suggest_them(run_failing_command):
    toy = Toy.make()
    toy.write_tiffs("tiles/scan {plate}/field{tile}.{well}.c{channel}.TIFF")
    save(toy.cells.rename(columns={"y": "down", "x": "across", "gene": "KO"}), "table.csv")
    command = ("ingest", "--plates", "tiles", "--cells", "table.csv")
    assert "--pattern" in run_failing_command(*command)
    pattern = "scan {plate}/field{tile}.{well}.c{channel}.tif"
    assert "--column y=NAME" in run_failing_command(*command, "--pattern", pattern)
    toy.check(ingest(cells="table.csv", pattern=pattern, column={"y": "down", "x": "across", "gene": "ko"}))


def test_image_column_and_h5ad_table():
    toy = Toy.make()
    toy.write_tiffs("tiles/{plate}{well}{tile}.tif")
    cells = toy.cells
    obs = cells.drop(columns="tile").assign(image="tiles/" + cells.plate + cells.well + cells.tile.astype(str) + ".tif")
    anndata.AnnData(obs=obs.set_axis(obs.index.astype(str).astype(object))).write_h5ad("cells.h5ad")
    toy.check(ingest())


def test_two_candidate_tables_are_not_guessed_between(run_failing_command):
    toy = Toy.make().write_plain()
    shutil.move("cells.csv", "old.csv")
    toy.cells.to_csv("new.csv")
    message = run_failing_command("ingest", "--plates", "tiles")
    assert all(word in message for word in ("old.csv", "new.csv", "--cells"))


def test_a_table_of_another_plate_is_refused(run_failing_command):
    Toy.make(plates=("2",)).write_plates("{plate}.zarr")
    save(Toy.make(plates=("1",)).cells, "cells.csv")
    assert "No cell is on any of the images" in run_failing_command("ingest", "--plates", "2.zarr")


def test_a_table_without_plates_is_refused_on_two(run_failing_command):
    toy = Toy.make().write_plain()
    save(toy.cells.query("plate == '1'").drop(columns="plate"), "cells.csv")
    assert "--column" in run_failing_command("ingest", "--plates", "tiles")


def test_ready_cut_crops():
    toy = Toy.make()
    crops = np.stack([toy.crop(cell) for cell in toy.cells.itertuples()])
    save(toy.cells, "table.csv")
    for name, array in (("first.npy", crops), ("last.npy", crops.transpose(0, 2, 3, 1))):
        np.save(name, array)
        toy.check(oc.ingest(crops=name, cells="table.csv", force=True))
    Path("cut").mkdir()
    for number, crop in enumerate(crops):
        write_bare(f"cut/cell{number}.tif", crop)
    save(toy.cells.assign(file=[f"cell{number}.tif" for number in range(len(crops))])[::-1], "cut/metadata.csv")
    toy.check(oc.ingest(crops="cut", force=True))
    toy.check(oc.ingest(crops="cut", crop=16, force=True), lambda crop: crop[:, 8:24, 8:24])


@pytest.mark.parametrize(("plates", "directory"), [(("1", "2"), "tiles/1"), (("P7", "new"), "tiles/P7")])
def test_directory_of_another_plate_is_refused_and_an_unnamed_one_is_not(run_failing_command, plates, directory):
    toy = Toy.make(plates).write_plain()
    save(toy.cells[toy.cells.plate == plates[1]], "cells.csv")
    assert "No cell is on any of the images" in run_failing_command(
        "ingest", "--plates", directory, "--cells", "cells.csv"
    )
    toy.cells = toy.cells[toy.cells.plate == plates[1]]
    shutil.move(f"tiles/{plates[1]}", "images")
    toy.check(ingest("images"))


@pytest.mark.parametrize("kind", ["image column", "table in each directory", "table in each store"])
def test_folders_that_hold_the_same_wells_are_plates(kind):
    toy = Toy.make(("P1", "P2"))
    toy.write_plates("tiles/{plate}.zarr") if "store" in kind else toy.write_tiffs("tiles/{plate}/{well}_s{tile}.tif")
    table = toy.cells.drop(columns="plate")
    if kind == "image column":
        save(
            table.assign(image=[f"tiles/{c.plate}/{c.well}_s{c.tile}.tif" for c in toy.cells.itertuples()]), "cells.csv"
        )
    else:
        for plate, part in table.groupby(toy.cells.plate):
            save(part, f"tiles/{plate}{'.zarr' * ('store' in kind)}/cells.csv")
    crops = ingest()
    toy.check(crops)
    assert set(crops.cells[KEYS].astype(str).agg("/".join, axis=1)) == {"/".join(map(str, key)) for key in toy.images}


def test_ready_cut_crops_whose_labels_repeat_are_all_kept():
    toy = Toy.make()
    np.save("crops.npy", np.stack([toy.crop(cell) for cell in toy.cells.itertuples()]))
    save(toy.cells.drop(columns=["tile", "y", "x"]), "cells.csv")
    cells = oc.ingest(crops="crops.npy").cells.sort_values("label")
    assert (list(cells.gene), set(cells.qc_reason)) == (list(toy.cells.gene), {""})


def test_a_stray_table_does_not_pass_for_a_layouts():
    toy = Toy.make().write_plain()
    save(Toy.make(seed=1).cells, "old-cells.parquet")
    toy.check(ingest())
