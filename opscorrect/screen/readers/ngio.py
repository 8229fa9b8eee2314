"""The cell tables that ngio and Fractal keep inside a store, under each image's `tables` group."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from opscorrect.errors import wrap_read_errors
from opscorrect.io.images import ImageLocation
from opscorrect.io.layouts import KNOWN_COLUMNS
from opscorrect.io.ngff import get_store_stem, read_attributes
from opscorrect.io.tables import TableFile, concat_tables, normalize_dtypes
from opscorrect.paths import is_url
from opscorrect.screen.derived import get_original_name
from opscorrect.screen.readers import ome_zarr
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import Source


def detect(scan: DirectoryScan, source: Source) -> bool:
    return ome_zarr.detect(scan, source) and not any(map(is_url, scan.plates))


def read_tables(scan: DirectoryScan, source: Source) -> pd.DataFrame | None:
    """Return one row for each label of each image, or None if no image has a table of labels.

    Tasks that derive an image or a plate, such as `0_illum_corr` or `plate_mip.zarr`, copy its tables, and each
    round of a multiplexed field may have tables too. The cells of a field are taken once.
    """
    tables = []
    fields = set()
    for store, plate in sorted(ome_zarr.list_stores(scan, source).items(), key=lambda item: len(item[0])):
        original_store = (Path(store).parent, get_original_name(get_store_stem(store)))
        acquisitions_by_labels: dict[tuple[object, ...], object] = {}
        for image in sorted(ome_zarr.list_plate_images(store, plate, False), key=lambda image: len(image.path)):
            field = (original_store, image.well, get_original_name(image.tile or ""))
            table = None if field in fields else _read_image_tables(image)
            if table is None:
                continue
            fields.add(field)
            acquisition = _get_acquisition(image)
            labels = (image.well, frozenset(table["label"]))
            if acquisition is None or acquisitions_by_labels.setdefault(labels, acquisition) == acquisition:
                tables.append(table)
    return concat_tables(tables) if tables else None


def _get_acquisition(image: ImageLocation) -> object:
    entries = (read_attributes(str(Path(image.path).parent)) or {}).get("well", {}).get("images", ())
    return next((entry.get("acquisition") for entry in entries if str(entry["path"]) == image.tile), None)


def _read_image_tables(image: ImageLocation) -> pd.DataFrame | None:
    """Join the tables of an image that are indexed by label."""
    tables_by_region = defaultdict(list)
    for group, attributes in ome_zarr.read_table_attributes(image.path).items():
        index_name = attributes.get("index_key") or attributes.get("instance_key") or "label"
        with wrap_read_errors(group):
            table = _read_table(group, attributes.get("backend") or "anndata", index_name)
            if index_name in table:
                labels = table.pop(index_name).astype(int).rename("label")
                tables_by_region[ome_zarr.get_table_region(attributes)].append(table.set_index(labels))
    if not tables_by_region:
        return None
    # The labels of different masks do not correspond, so only the tables of one are joined: that of cells.
    tables = tables_by_region.pop("", [])
    if tables_by_region:
        tables = tables_by_region[max(tables_by_region, key=lambda region: "cell" in region.lower())] + tables
    with wrap_read_errors(f"{image.path}/tables"):
        joined = pd.concat(tables, axis=1)
    joined = joined.loc[:, ~joined.columns.duplicated()].reset_index()
    return normalize_dtypes(joined.assign(plate=image.plates[0], well=image.well, tile=image.tile))


def _read_table(group: str, backend: str, index_name: str) -> pd.DataFrame:
    for suffix in ("parquet", "csv"):
        if suffix in backend:
            return TableFile(Path(f"{group}/table.{suffix}"), KNOWN_COLUMNS).read()
    if "json" in backend:
        return pd.DataFrame(read_attributes(f"{group}/table"))
    import anndata

    adata = anndata.read_zarr(group)
    table = pd.concat([adata.obs, adata.to_df()], axis=1) if adata.X is not None else adata.obs
    return table if index_name in table else table.rename_axis(index_name).reset_index()
