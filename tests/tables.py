"""Feature tables whose every effect is known, and spreadsheet variants of any table. Neither uses the package."""

from pathlib import Path

import numpy as np
import pandas as pd


def make_feature_table(genes=60, cells=160, width=40, effect=1.5, guide_effect=0.05, controls=40, wells=4, seed=0):
    """Draw `cells` for each gene of four guides. Gene n of the first half moves feature n % 5, up if n is even."""
    rng = np.random.default_rng(seed)
    guide_gene = np.r_[np.repeat(np.arange(genes), 4), np.full(controls, genes)]
    gene_shift = np.zeros((genes + 1, width))
    active_genes = np.arange(genes // 2)
    gene_shift[active_genes, active_genes % 5] = effect * (-1.0) ** active_genes
    cell_count = len(guide_gene) * cells // 4
    guide = rng.integers(0, len(guide_gene), cell_count)
    well = rng.integers(0, wells, cell_count)
    values = rng.normal(size=(cell_count, width))
    values += (gene_shift[guide_gene] + guide_effect * rng.normal(size=(len(guide_gene), width)))[guide]
    values = values * rng.lognormal(0, 0.2, (wells, width))[well] + rng.normal(size=(wells, width))[well]
    gene_names = np.array([f"G{number:03d}" for number in range(genes)] + ["nontargeting"])
    labels = {
        "well": np.char.add("A", (well + 1).astype(str)),
        "gene": gene_names[guide_gene[guide]],
        "guide": np.char.add("sg", guide.astype(str)),
    }
    return pd.DataFrame(labels).join(pd.DataFrame(values.astype(np.float32)).add_prefix("shape"))


def as_anndata(table):
    import anndata

    values = table.filter(regex="^shape").set_axis(table.index.astype(str).astype(object))
    return anndata.AnnData(values, obs=table.drop(columns=values.columns).set_axis(values.index))


def _format_csv(table, **options):
    return table.to_csv(**{"index": False} | options)


def _format_r_table(table):
    """Format as R's write.table does: row names without a header field, spaces, and NA."""
    rows = table.set_axis(np.arange(1, len(table) + 1).astype(str))
    return rows.to_csv(sep=" ", index_label=False, na_rep="NA")


def _write_workbook(table, path, **options):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"Notes": ["Exported for analysis"]}).to_excel(writer, sheet_name="Notes", index=False)
        table.to_excel(writer, sheet_name="Data", index=False, **options)


TEXT_VARIANTS = {
    "semicolons and decimal commas": lambda table: _format_csv(table, sep=";", decimal=","),
    "semicolons and points": lambda table: _format_csv(table, sep=";"),
    "tabs and decimal commas": lambda table: _format_csv(table, sep="\t", decimal=","),
    "quoted decimal commas": lambda table: _format_csv(table, decimal=","),
    "byte-order mark": lambda table: "\ufeff" + _format_csv(table),
    "spaces around names": lambda table: _format_csv(table.rename(columns=" {} ".format)),
    "title": lambda table: "Screen 7, exported; by hand\n\n" + _format_csv(table),
    "padded title": lambda table: "Screen 7;2024;;;;;;;\n;;;;;;;;\n" + _format_csv(table, sep=";", decimal=","),
    "separator hint": lambda table: "sep=;\n" + _format_csv(table, sep=";"),
    "empty rows": lambda table: _format_csv(table).replace("\n", "\n\n,,,,,,,,\n  \n", 2) + ",,,\n",
    "totals row": lambda table: _format_csv(table) + "Total" + "," * (table.shape[1] - 1) + "\n",
    "unnamed index": lambda table: table.to_csv(),
    "index saved twice": lambda table: table.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "windows line ends": lambda table: _format_csv(table, lineterminator="\r\n"),
    "everything quoted": lambda table: _format_csv(table, quoting=1),
    "columns reversed": lambda table: _format_csv(table.iloc[:, ::-1]),
    "R write.csv": lambda table: table.to_csv(na_rep="NA"),
    "R write.table": _format_r_table,
}
OTHER_VARIANTS = {
    "Windows-1252": (".csv", lambda table, path: table.to_csv(path, index=False, encoding="cp1252")),
    "UTF-16": (".txt", lambda table, path: table.to_csv(path, index=False, sep="\t", encoding="utf-16")),
    "gzip": (".tsv.gz", lambda table, path: table.to_csv(path, index=False, sep="\t")),
    "workbook": (".xlsx", lambda table, path: table.to_excel(path, index=False)),
    "offset second sheet": (".xlsx", lambda table, path: _write_workbook(table, path, startrow=2, startcol=1)),
}
VARIANTS = (*TEXT_VARIANTS, *OTHER_VARIANTS)


def write_named_variant(table, stem, name):
    """Save `table` in the variant `name`, at `stem` with that variant's suffix, and return the path."""
    if name in TEXT_VARIANTS:
        path = Path(f"{stem}.csv")
        path.write_bytes(TEXT_VARIANTS[name](table).encode())
    else:
        suffix, write_table = OTHER_VARIANTS[name]
        path = Path(f"{stem}{suffix}")
        write_table(table, path)
    return path


def write_table_variant(table, stem, rng):
    """Save `table` in a random variant, and return the path."""
    return write_named_variant(table, stem, VARIANTS[rng.integers(len(VARIANTS))])
