"""Tables as spreadsheets and R save them read as the clean table does, or are refused."""

import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables import VARIANTS, write_named_variant

import opscorrect as oc
from opscorrect.io.complexes import read_complexes
from opscorrect.io.gene_lists import read_genes
from opscorrect.io.layouts import KNOWN_COLUMNS
from opscorrect.io.tables import TableFile, to_numeric

TABLE = pd.DataFrame(
    {
        "well": ["A1", "A2", "B1", "B2"],
        "label": [1, 2, 3, 1400],
        "y": [0.25, 1234.5, -3.125, np.nan],
        "dose": ["5 µM", "0 µM", None, "étoposide"],
        "keep": [True, False, True, True],
    }
)
COMPLEXES = [{"TP53", "KRAS"}, {"MAX", "MYC"}]
COMPLEX_TABLES = {
    "CORUM": {"ComplexName": ["A, bé", "B"], "Organism": "Human", "subunits(Gene name)": ["TP53;KRAS", "MAX; MYC"]},
    "hu.MAP": {"HuMAP2_ID": ["HuMAP2_0", "HuMAP2_1"], "Confidence": [1, 3], "genenames": ["TP53 KRAS", "MAX MYC"]},
    "brieflow STRING": {
        "gene_name_variants": ["TP53 P53", "KRAS", "MAX", "MYC BHLHE39"],
        "pair": [1, 1, 2, 2],
        "gene_name": ["TP53", "KRAS", "MAX", "MYC"],
    },
    "pairs": {"protein1": ["TP53", "MAX"], "protein2": ["KRAS", "MYC"], "combined_score": [900, 950]},
}  # fmt: skip


def read_table(path):
    return TableFile(Path(path), KNOWN_COLUMNS).read()


def to_lists(table):
    return table.astype(object).where(table.notna(), None).to_dict("list")


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_file_reads_variant_as_clean_table(variant):
    assert to_lists(read_table(write_named_variant(TABLE, "table", variant))) == to_lists(TABLE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_genes_reads_variant_as_clean_list(variant):
    table = pd.DataFrame({"gene": ["C1orf43", "SEPT7", "TP53"], "symbol": ["a", "b", "c"], "tpm": [0.5, 0, 0.25]})
    assert read_genes(write_named_variant(table, "genes", variant)) == list(table.gene)


@pytest.mark.parametrize("variant", ["UTF-16", "workbook", "offset second sheet", "title", "semicolons and points"])
@pytest.mark.parametrize("shape", COMPLEX_TABLES)
def test_read_complexes_reads_each_shape_and_variant(shape, variant):
    path = write_named_variant(pd.DataFrame(COMPLEX_TABLES[shape]), "complexes", variant)
    assert [genes for _, genes in read_complexes(path).members] == COMPLEXES


def test_headerless_lists_are_read_from_workbooks_and_space_separated_text():
    pd.DataFrame([["a", "TP53 KRAS"], ["b", "MAX MYC"]]).to_excel("clusters.xlsx", header=False, index=False)
    Path("links.txt").write_text("protein1 protein2 combined_score\nTP53 KRAS 900\nMAX MYC 950\n")
    for name in ("clusters.xlsx", "links.txt"):
        assert [genes for _, genes in read_complexes(Path(name)).members] == COMPLEXES
    pd.DataFrame(["TP53", "KRAS"]).to_excel("genes.xlsx", header=False, index=False)
    assert read_genes(Path("genes.xlsx")) == ["TP53", "KRAS"]


def test_windows_1252_is_found_after_a_long_ascii_start():
    Path("table.csv").write_bytes(("well,dose\n" + "A1,none at all\n" * 100_000 + "A2,5 µM\n").encode("cp1252"))
    assert read_table("table.csv").dose.iloc[-1] == "5 µM"


@pytest.mark.parametrize("date", ["1-Mar", "02-Sep", "Mar-01", "01. Mrz", "2024-09-02", "9/2/2024", "45537"])
def test_dates_in_gene_lists_and_complexes_are_refused(date):
    Path("genes.txt").write_text(f"TP53\nKRAS\n{date}\nMYC\n")
    Path("pairs.csv").write_text(f"entity1,entity2\nTP53,{date}\nMAX,MYC\n")
    for read_file, name in ((read_genes, "genes.txt"), (read_complexes, "pairs.csv")):
        with pytest.raises(oc.InputError, match=f"dates in place of gene symbols: {date}"):
            read_file(Path(name))


def test_symbols_and_ids_that_resemble_dates_are_kept():
    for genes in (["MARCH1", "SEPT2", "DEC1", "Oct-4", "NKX2-1"], ["45537", "7157", "3845"]):
        Path("genes.txt").write_text("\n".join(genes))
        assert read_genes(Path("genes.txt")) == genes


def test_workbook_merged_ranges_fill_their_cells():
    workbook = openpyxl.Workbook()
    for row in ([], [None, "well", "drug"], [None, "A1", "DMSO"], [None, "A2"], [None, "A3"], [None, "A4", "taxol"]):
        workbook.active.append(row)
    workbook.active.merge_cells("C3:C4")
    workbook.save("map.xlsx")
    assert to_lists(read_table("map.xlsx"))["drug"] == ["DMSO", "DMSO", None, "taxol"]


def test_workbook_with_a_table_on_two_sheets_is_refused():
    with pd.ExcelWriter("map.xlsx") as writer:
        for name in ("plate 1", "plate 2"):
            TABLE.to_excel(writer, sheet_name=name)
    with pytest.raises(oc.InputError, match="sheets plate 1, plate 2"):
        read_table("map.xlsx")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('well,y\nA1,"1,234"\nA2,50\n', "1,234"),
        ("well;y\nA1;1.234\nA2;50\n", "1.234"),
        ("well\ty\tx\nA1\t1.234\t0,5\nA2\t50\t7,25\n", "1.234"),
        ("well,y\nA1,12 px\nA2,50\n", "12 px"),
    ],
)
def test_ambiguous_number_is_refused_with_its_value(text, value):
    Path("table.csv").write_text(text)
    with pytest.raises(oc.InputError, match=f"holds '{value}'"):
        to_numeric(read_table("table.csv").y, "y")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cells.csv", b"", "is empty"),
        ("cells.csv", b"well,y,x\nA1,1,2\nA2,3,4\nA3,", "Expected 3 columns"),
        ("cells.csv", b"well,y,y\nA1,1,2\n", "more than one column called y"),
        ("cells.xlsx", b"well,y,x\n", "Cannot read"),
        ("cells.parquet", b"well,y,x\n", "Cannot read"),
    ],
)
def test_damaged_table_is_refused_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(oc.InputError, match=cause) as error:
        read_table(name)
    assert name in str(error.value)


def test_parquet_dataset_parts_may_differ_in_type():
    Path("cells.parquet").mkdir()
    pq.write_table(pa.table({"y": [1], "gene": [None]}), "cells.parquet/0.parquet")
    pq.write_table(pa.table({"y": [2.5], "gene": ["MYC"]}), "cells.parquet/1.parquet")
    assert to_lists(read_table("cells.parquet")) == {"y": [1, 2.5], "gene": [None, "MYC"]}


@pytest.mark.parametrize("option", ["cells", "features"])
def test_row_limit_is_checked_from_metadata_of_all_files(option):
    pq.write_table(pa.table({name: pa.repeat(1.0, 3_000_000) for name in "yxab"}), "part")
    with Path("part").open("r+b") as file:  # Reading any row now fails.
        file.seek(4)
        file.write(bytes(64))
    for index in range(67):
        os.link("part", f"{index}.parquet")
    Path("tiles").mkdir()
    with pytest.raises(oc.InputError, match="201,000,000 rows are over the limit of 200,000,000"):
        oc.inspect(**{option: "*.parquet"} | ({"plates": "tiles"} if option == "cells" else {}))
