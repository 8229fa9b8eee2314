"""Roles, genes, libraries and CellProfiler's output, as they reach the cells of a screen."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tables import write_named_variant

import opscorrect as oc
from opscorrect.screen.cell_table import read_cells
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source

SPACERS = {"AAAACCCCGGGGTTTTAAAA": "TP53", "AAAACCCCGGGTTTTTAAAA": "KRAS", "CCCCAAAAGGGGTTTTAAAA": "MYC"}


def make_cells(count=12, seed=0, **columns):
    y, x = np.random.default_rng(seed).uniform(0, 500, (2, count)).round(2)
    return pd.DataFrame({"well": "A1", "tile": 1, "label": np.arange(1, count + 1), "y": y, "x": x} | columns)


def make_objects(seed=0, image_number=1):
    names = {"label": "ObjectNumber", "y": "Location_Center_Y", "x": "Location_Center_X"}
    return make_cells(seed=seed, ImageNumber=image_number).drop(columns=["well", "tile"]).rename(columns=names)


def save_table(table, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False, **options)


def read_screen(plates="screen", **options):
    Path(plates).mkdir(exist_ok=True)
    source = Source(plates=(str(Path(plates).absolute()),), **options)
    return read_cells(DirectoryScan.from_paths(source.plates), source).cells


def list_values(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize("variant", ["UTF-16", "workbook", "R write.table", "semicolons and decimal commas"])
def test_cell_table_variant_is_found_and_read_as_clean_table(variant):
    table = make_cells(gene=["MYC", None, "KRAS"] * 4, guide=["m1", None, "k1"] * 4)
    save_table(table, "cells.csv")
    expected = read_screen()
    Path("cells.csv").unlink()
    write_named_variant(table.astype({"tile": float, "label": float}).rename(columns=str.upper), "cells", variant)
    pd.testing.assert_frame_equal(read_screen(), expected)


def test_r_missing_values_are_unassigned_in_every_role():
    table = make_cells(4, gene=["MYC", None, "KRAS", "MYC"], guide=["m", None, "k", "m"], well=["A1"] * 3 + [None])
    save_table(table.assign(gene_symbol_1=None, drug=["a", None, "b", "b"]), "cells.csv", na_rep="NA")
    cells = read_screen()
    for name in ("gene", "guide", "well"):
        assert list_values(cells[name]) == list_values(table[name])
    assert cells.drug.isna().sum() == 1
    assert not cells.two_genes.any()


@pytest.mark.parametrize(
    ("genes", "guides", "expected"),
    [
        (["nan", "NA", "NA", "MYC"], ["nan_1", "NA_1", "NA", "m"], ["nan", "NA", None, "MYC"]),
        (["NA", "NA", "NA", "NA", "MYC"], ["AC", "AG", "AT", "CC", "GG"], [None] * 4 + ["MYC"]),
        (["NA", "#N/A", "MYC"], ["m", "x", "m"], [None, None, "MYC"]),
        (["NA", "MYC"], ["", ""], [None, "MYC"]),
        (["nan", "NA", "", "MYC"], [""] * 4, ["nan", "NA", None, "MYC"]),
    ],
    ids=["own guides", "unmapped barcodes", "guide of another gene", "no guides", "beside an empty field"],
)
def test_gene_called_na_is_kept_only_where_it_cannot_be_missing(genes, guides, expected):
    save_table(make_cells(len(genes), gene=genes, guide=guides), "cells.csv")
    assert list_values(read_screen().gene) == expected


def test_gene_that_a_workbook_holds_as_date_is_refused():
    make_cells(2, gene=["MYC", pd.Timestamp("2024-03-01")]).to_excel("cells.xlsx")
    with pytest.raises(oc.InputError, match="dates in place of gene symbols: 2024-03-01"):
        read_screen()


def test_stray_text_among_labels_is_refused():
    save_table(make_cells(3, label=[1, 2, "#REF!"]), "cells.csv")
    with pytest.raises(oc.InputError, match="#REF! is not a whole number"):
        read_screen()


def test_clashing_column_names_lose_no_column():
    save_table(make_cells(split="a", table_split="b", **{"dose/ml": 1, "dose_ml": 2}), "cells.csv")
    expected = {"table_table_split": "a", "table_split": "b", "table_dose_ml": 1, "dose_ml": 2}
    assert read_screen()[list(expected)].iloc[0].to_dict() == expected


def test_duplicate_prefix_marks_two_genes():
    make_cells(3, gene="MYC", duplicate_prefix=[False, None, True]).to_parquet("cells.parquet")
    assert list(read_screen().two_genes) == [False, False, True]


@pytest.mark.parametrize("variant", ["workbook", "UTF-16", "title"])
@pytest.mark.parametrize(
    "header",
    [
        ("sgRNA Target Sequence", "Target Gene Symbol"),
        ("Barcode Sequence", "Annotated Gene Symbol"),
        ("seq", "gene_id"),
        ("spacer", "Gene"),
    ],
)
def test_library_matches_barcodes_of_unequal_length(header, variant):
    barcodes = ["AAAACCCCGGGG", "AAAACCCCGGGT", "AAAACCCCGGG", "CCCCAAAAGGGG", "ccccaaaaggg".upper(), "GGGGGGGGGGGG"]
    save_table(make_cells(6, barcode=barcodes), "cells.csv")
    library = pd.DataFrame(SPACERS.items(), columns=header).assign(score=0.5)
    cells = read_screen(library=str(write_named_variant(library, "library", variant)))
    assert list_values(cells.gene) == ["TP53", "KRAS", None, "MYC", "MYC", None]
    assert cells.guide[3] == cells.guide[4] == "CCCCAAAAGGGG"


def test_library_barcodes_may_be_shorter_than_reads_but_names_match_whole():
    save_table(make_cells(4, guide=["ACGTACGTAA", "TTTTGGGGCC", "sg1", "sg10"]), "cells.csv")
    Path("library.csv").write_text("barcode,gene\nACGTAC,MYC\nTTTTGGGG,MAX\nsg10,KRAS\n")
    assert list_values(read_screen(library="library.csv").gene) == ["MYC", "MAX", None, "KRAS"]


def test_library_with_merged_gene_cells_is_refused():
    save_table(make_cells(4, guide=list("abcd")), "cells.csv")
    Path("library.csv").write_text("guide,gene\na,MYC\nb,\nc,MAX\nd,\n")
    with pytest.raises(oc.InputError, match="merged cells"):
        read_screen(library="library.csv")


@pytest.mark.parametrize("name", ["{site}/{table}.csv", "{site}/MyExpt_{table}.csv", "site{site}_{table}.csv"])
def test_cellprofiler_run_for_each_site_joins_its_image_table(name):
    for site in (1, 2, 3):
        images = pd.DataFrame(
            {"ImageNumber": [1], "Metadata_Well": "A01", "Metadata_Site": site, "Metadata_Plate": "P"}
        )
        save_table(images, "screen/" + name.format(site=site, table="Image"))
        save_table(make_objects(site), "screen/" + name.format(site=site, table="Cells"))
        for other in ("PreCells", "ResizeCells", "Filtered_Cells", "Nuclei"):
            save_table(make_objects(9), "screen/" + name.format(site=site, table=other))
    cells = read_screen()
    assert list(cells.tile) == list(np.repeat(["1", "2", "3"], 12))
    assert list(cells.y) == [y for site in (1, 2, 3) for y in make_cells(seed=site).y]


def test_cellprofiler_site_without_cells_adds_no_rows():
    for site, count in ((1, 0), (2, 12)):
        save_table(
            pd.DataFrame({"ImageNumber": [1], "Metadata_Well": "A1", "Metadata_Site": site}), f"screen/{site}/Image.csv"
        )
        save_table(make_objects().head(count), f"screen/{site}/Cells.csv")
    assert list(read_screen().tile) == ["2"] * 12


def test_cellprofiler_run_for_each_plate_takes_directories_as_plates():
    for seed, plate in enumerate(["batch1/P1", "batch1/P2", "batch2/P3"]):
        images = pd.DataFrame({"ImageNumber": [1], "Metadata_Well": "A01", "Metadata_Site": 1})
        save_table(images, f"screen/{plate}/Image.csv")
        save_table(make_objects(seed), f"screen/{plate}/Cells.csv")
    assert list(read_screen().plate) == list(np.repeat(["P1", "P2", "P3"], 12))


def test_two_objects_given_as_cells_are_refused():
    save_table(make_objects(0), "Cells.csv")
    save_table(make_objects(1), "PreCells.csv")
    with pytest.raises(oc.InputError, match=r"PreCells\.csv give different centers"):
        read_screen(cells=("Cells.csv", "PreCells.csv"))


def test_swapped_area_shape_center_yields_to_location_center():
    table = make_objects()
    table = table.assign(AreaShape_Center_X=table.Location_Center_Y, AreaShape_Center_Y=table.Location_Center_X)
    save_table(table, "Cells.csv")
    assert list(read_screen().y) == list(table.Location_Center_Y)


def test_other_swapped_center_pairs_are_refused_until_one_is_named():
    table = make_cells()
    save_table(table.assign(i=table.x, j=table.y), "cells.csv")
    with pytest.raises(oc.InputError, match="--column y=i --column x=j"):
        read_screen()
    assert list(read_screen(columns={"y": "i", "x": "j"}).y) == list(table.x)


def test_layout_option_overrides_detection():
    save_table(make_cells(cell_0=7, cell_i=1.0, cell_j=2.0), "cells.csv")
    assert set(read_screen().y) == {1}
    assert list(read_screen(layout="generic").y) == list(make_cells().y)
