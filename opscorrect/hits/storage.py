"""The files of a `profiles` directory."""

from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

import anndata
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from opscorrect.errors import wrap_read_errors
from opscorrect.hits.results import Profiles
from opscorrect.outputs import Manifest, read_manifest, write_csv, write_h5ad
from opscorrect.outputs.dependencies import locate_input
from opscorrect.paths import PathInput, to_absolute_path

_PARQUET_TABLES = ("responders", "pycytominer")
_CSV_TABLES = ("calibration", "proportions", "interactions")
_ROW_GROUP_SIZE = 2**16
_TEXT_COLUMNS = {"gene": str, "class": str, "level": str, "decoy": str}


def write_profiles(profiles: Profiles, directory: Path) -> Manifest:
    """Write every file to `directory`, and return the entries for its manifest."""
    write_h5ad(directory / "genes.h5ad", profiles.genes)
    write_h5ad(directory / "guides.h5ad", profiles.guides)
    write_csv(directory / "hits.csv", profiles.hits)
    write_csv(directory / "guides.csv", profiles.guide_table)
    for name in (*_CSV_TABLES, *_PARQUET_TABLES):
        table = getattr(profiles, name)
        if table is not None and name in _CSV_TABLES:
            write_csv(directory / f"{name}.csv", table)
        elif table is not None:
            _write_parquet(directory / f"{name}.parquet", table)
    for name, table in _format_brieflow_tables(profiles).items():
        write_csv(directory / name, table, "\t")
    path = profiles.embeddings_path
    return {"notes": profiles.notes, "embeddings": None if path is None else to_absolute_path(path)}


def _write_parquet(path: Path, table: pd.DataFrame) -> None:
    """Convert and write one row group at a time. Floats do not compress, so they are stored plainly."""
    schema = pa.Schema.from_pandas(table, preserve_index=False)
    labels = [str(name) for name in table if table[name].dtype.kind != "f"]
    compression = dict.fromkeys(schema.names, "none") | dict.fromkeys(labels, "snappy")
    with pq.ParquetWriter(path, schema, use_dictionary=labels, compression=compression) as writer:
        for start in range(0, max(1, len(table)), _ROW_GROUP_SIZE):
            rows = table.iloc[start : start + _ROW_GROUP_SIZE].copy()  # The copy makes each column contiguous.
            writer.write_table(pa.Table.from_pandas(rows, schema, preserve_index=False))


def open_profiles(path: PathInput) -> Profiles:
    """Read a directory that `profiles` wrote.

    Parameters
    ----------
    path
        The directory.

    Returns
    -------
    Profiles
        The profiles and every table that the directory has.

    Raises
    ------
    InputError
        If `path` is not a complete output of `profiles`.
    """
    return read_profiles(Path(path), _PARQUET_TABLES)


def read_profiles(directory: Path, large_tables: Collection[str]) -> Profiles:
    """Read `directory`. Of `responders` and `pycytominer`, which grow with the cells, only `large_tables` are read."""
    manifest = read_manifest(directory, "profiles", "Run opscorrect profiles first.")
    with wrap_read_errors(directory, "Write it again with opscorrect profiles --force."):
        genes = anndata.read_h5ad(directory / "genes.h5ad")
        guides = anndata.read_h5ad(directory / "guides.h5ad")
        tables = {
            file.stem: _read_csv(file) if file.suffix == ".csv" else pd.read_parquet(file)
            for file in (directory / name for name in manifest["files"])
            if file.stem in (*_CSV_TABLES, *large_tables)
        }
    recorded_path = manifest.get("embeddings")
    embeddings_path = Path(locate_input(recorded_path, manifest, directory)) if recorded_path else None
    return Profiles(genes, guides, embeddings_path=embeddings_path, **tables)


def _read_csv(path: Path) -> pd.DataFrame:
    """Read a table, without the apostrophes by which `write_csv` keeps text from being a formula."""
    table = pd.read_csv(path, dtype=_TEXT_COLUMNS, keep_default_na=False, na_values=[""], float_precision="round_trip")
    return table.replace(dict.fromkeys(_TEXT_COLUMNS.keys() & set(table), r"^'(?=[-=+@\t\r])"), "", regex=True)


def _format_brieflow_tables(profiles: Profiles) -> dict[str, pd.DataFrame]:
    """Build the table that brieflow's cluster step reads, for each class: the gene, its cell count, then `PC_0` on."""
    genes = profiles.genes
    labels = pd.DataFrame({"gene_symbol_0": genes.obs["gene"], "cell_count": genes.obs["n_cells"]})
    table = labels.join(genes.to_df().set_axis([f"PC_{axis}" for axis in range(genes.n_vars)], axis=1))
    if not profiles.by:
        return {"aggregated.tsv": table}
    classes = table.groupby(genes.obs[profiles.by], observed=True)
    return {f"aggregated_{quote(name, safe='')}.tsv": rows for name, rows in classes}
