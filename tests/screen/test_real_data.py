import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from toy import ingest

import opscorrect as oc
from opscorrect.io.complexes import read_complexes


def box(image, cell, side):
    top, left = round(cell.y) - side // 2, round(cell.x) - side // 2
    return image[:, top : top + side, left : left + side]


@pytest.mark.parametrize("writer", ["iohub", "ngio"])
def test_stores_give_the_crops_of_the_tiffs_that_they_came_from(data, writer):
    store = ingest(data / f"ome_zarr/lincs_{writer}/SQ00015198.zarr", out="store")
    tiffs = ingest(data / "lincs_tiles/tiles", query="plate == 'SQ00015198' and site <= 2", out="tiffs")
    first, second = (crops.cells.sort_values(["well", "tile", "y", "x"]).index for crops in (store, tiffs))
    assert len(first) == 1924
    assert set(store.cells.qc_reason) == {"", "tile_edge"}
    assert store.channels == ["DNA", "ER", "RNA", "AGP", "Mito"]
    np.testing.assert_array_equal(store.pixels[first], tiffs.pixels[second])
    cell = next(tiffs.cells.query("qc_reason == ''").itertuples())
    np.testing.assert_array_equal(
        tiffs.pixels[cell.Index], box(tifffile.imread(data / "lincs_tiles" / cell.image), cell, 32)
    )


@pytest.mark.parametrize(
    ("store", "well", "tile", "array", "centre"),
    [
        ("hcs_ngff_2D.zarr", "A2", 2, "A/02/2/0", 60),
        ("plate_ones.zarr", "B3", 0, "B/03/0/0", 500),
        ("plate_ones_mip.zarr", "B03", 0, "B/03/0/0", 500),
        ("v0.5_hcs", "A1", 0, "A/1/0/0", 4),
    ],
)
def test_stores_of_other_writers(data, store, well, tile, array, centre):
    pd.DataFrame({"well": [well], "tile": tile, "y": centre, "x": centre}).to_csv("cells.csv")
    crops = ingest(data / "ome_zarr" / store, cells="cells.csv", crop=8, size=8)
    pixels = zarr.open_array(data / "ome_zarr" / store / array, mode="r")[:]
    projected = pixels.reshape(pixels.shape[-4:]).max(1)
    np.testing.assert_array_equal(crops.pixels[0], box(projected, crops.cells.iloc[0], 8))


@pytest.mark.parametrize(
    ("directory", "key", "files", "options"),
    [
        ("harmony", {"well": "A01", "tile": 1}, "*.tiff", {}),
        ("metaxpress", {"well": "E7", "tile": 2}, "*_s2_w?[!_]*", {}),
        ("nf1/images", {"well": "H12", "tile": 1}, "H12*", {"pattern": "{well}_01_*_{tile}_{channel}_001.tif"}),
        ("ome_tiff", {"image": "170918_tn_neutrophil_migration_wave.ome.tif"}, "170918*", {}),
    ],
)
def test_instrument_tiffs(data, directory, key, files, options):
    pd.DataFrame(key | {"y": [200], "x": 300}).to_csv("cells.csv")
    crops = ingest(data / "tiffs" / directory, cells="cells.csv", **options)
    image = np.stack([tifffile.imread(path) for path in sorted((data / "tiffs" / directory).glob(files))])
    np.testing.assert_array_equal(crops.pixels[0], box(image, crops.cells.iloc[0], 32))


def test_an_image_of_zeros_is_read_and_refused(data, run_failing_command):
    pd.DataFrame({"image": ["ome.tiff"], "y": 3, "x": 3}).to_csv("cells.csv")
    assert oc.inspect(plates=data / "tiffs/ome_tiff", cells="cells.csv").summary["Channels"].count(",") == 1
    assert "1 blank" in run_failing_command("ingest", "--plates", data / "tiffs/ome_tiff", "--cells", "cells.csv")


def test_binary_masks_size_the_crop_but_hold_no_labels(data, run_failing_command):
    options = {"pattern": "{well}_01_*_{tile}_{channel}_001.tif", "masks": "{well}_01_*_{tile}_RFP_001_MaskCells.tif"}
    pd.DataFrame({"well": ["B7"], "tile": 3, "y": 400, "x": 600}).to_csv("cells.csv")
    assert "from the masks" in oc.inspect(plates=data / "tiffs/nf1", cells="cells.csv", **options).summary["Crop"]
    pd.DataFrame({"well": "B7", "tile": 3, "label": [1, 2]}).to_csv("cells.csv")
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert "binary mask" in run_failing_command(
        "ingest", "--plates", data / "tiffs/nf1", "--cells", "cells.csv", *words
    )


def test_ready_cut_funk_crops(data):
    crops = oc.ingest(crops=data / "funk22_crops", size=96)
    assert len(crops.cells) == 10
    for cell in crops.cells.itertuples():
        name = f"{cell.gene};{cell.guide};{cell.plate};{cell.well};{cell.tile};{cell.label}.npy"
        np.testing.assert_array_equal(crops.pixels[cell.Index], np.load(data / "funk22_crops" / name))


@pytest.mark.parametrize(
    ("tables", "rows", "assigned"),
    [("10X_*.csv", 12_843, 5788), ("20X_*.csv", 3637, 0), ("min_cp_*.csv", 3637, 0)],
)
def test_cell_tables_of_a_pooled_screen(data, tmp_path, tables, rows, assigned):
    (tmp_path / "tiles").mkdir()
    for name in ("A1_s1", "A1_s100", "A2_s1", "A2_s100"):
        tifffile.imwrite(f"tiles/{name}.tif", np.ones((3000, 3000), np.uint8), compression="zlib")
    cells = ingest(cells=data / "ops_cell_tables" / tables).cells
    assert (len(cells), cells.gene.notna().sum()) == (rows, assigned)
    if assigned:
        cell = cells.query("well == 'A1' and tile == '1' and label == 2").iloc[0]
        assert (cell.gene, cell.guide, round(cell.y, 2), round(cell.x, 2)) == (
            "ESPL1",
            "GAGGTATTATTGAGGCGCAG",
            11.61,
            99.28,
        )
        assert ((cells.gene == "nontargeting").sum(), cells.gene.nunique()) == (142, 2201)
        joined = ingest(
            cells=data / "ops_cell_tables" / tables,
            library=data / "ops_gene_profiles/funk22-cellprofiler-univariate-ipca90.parquet",
        ).cells
        assert joined.gene.notna().sum() == assigned


@pytest.mark.parametrize(
    ("name", "genes", "pairs"),
    [
        ("CORUM.txt", 3505, 37_649),
        ("HuMAP.txt", 7368, 58_538),
        ("CORUM_clusters.tsv", 3541, None),
        ("corum_group_benchmark.tsv", 5069, None),
    ],
)
def test_complex_files(data, name, genes, pairs):
    complexes = read_complexes(data / "corum" / name)
    assert len(complexes.genes) == genes
    assert pairs in (None, len(complexes.list_partner_pairs(sorted(complexes.genes))))


@pytest.mark.parametrize("name", ["CORUM_humanComplexes.txt", "coreComplexes.txt"])
def test_corum_tables(data, name):
    table = pd.read_csv(data / "corum" / name, sep="\t", keep_default_na=False).query("Organism == 'Human'")
    human = {frozenset(map(str.strip, genes.split(";"))) - {"", "None"} for genes in table["subunits(Gene name)"]}
    read = {genes for _, genes in read_complexes(data / "corum" / name).members}
    assert human - {frozenset()} <= read
    assert not any(gene.isupper() for genes in read - human for gene in genes)


def test_lincs_by_well_is_refused_and_by_plate_is_not(data, run_failing_command):
    directory = data / "lincs_tiles"
    message = run_failing_command("train", "--plates", directory / "tiles", "--env", "well", "--target", "compound")
    assert "remove the biology" in message
    assert "Use --env plate." in message
    summary = oc.inspect(plates=directory / "tiles", env="plate", target="compound", control="DMSO").summary
    assert summary["Rows"] == "31,328 in, 31,328 to embed"
    assert "Refused" not in summary
    assert "tile_overlap" not in summary["Not trained"]
