"""The tables and column names of each pipeline. `screen/conventions.py` has the names of its images.

Of several patterns or columns, the first that occurs is used.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layout:
    """One pipeline's conventions. Images and tables are recognised separately, since users mix them.

    Attributes
    ----------
    signature
        The table is this layout's if it has every column of one of these sets.
    columns
        Candidates for each role. Beside the user's roles there are `well_row` and `well_column`; `uid`, which
        ends in the label; `area` and `nucleus_area`; `single_gene`, false where two genes were read, and
        `second_gene`; `ambiguous_barcode`, true where the barcode matches several guides; `image_number`; and
        `y_shift` and `x_shift`, which are added to the centres.
    centers
        Candidate (row, column) pairs.
    tables, table_directories
        The layout's cell tables, and their directories relative to a directory one or two levels above the plates.
    side_tables
        Tables that are joined to those.
    library
        The guide library, relative to the table.
    plate_is_store
        False if the store's name says nothing about the plate.
    stitched
        Whether its tables go only with stores of stitched wells.
    """

    name: str
    signature: tuple[tuple[str, ...], ...] = ()
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    centers: tuple[tuple[str, str], ...] = ()
    tables: tuple[str, ...] = ()
    table_directories: tuple[str, ...] = ()
    side_tables: tuple[str, ...] = ()
    library: str | None = None
    plate_is_store: bool = True
    stitched: bool = False

    @property
    def option_value(self) -> str:
        """Return the value of `--layout` that selects this layout."""
        return self.name.split()[0].lower()


_CELLPROFILER_CENTERS = tuple(
    (f"{prefix}_center_y", f"{prefix}_center_x")
    for objects in ("cells_", "", "nuclei_", "metadata_cells_", "metadata_nuclei_")
    for prefix in (f"{objects}areashape", f"{objects}location")
)

GENERIC = Layout(
    "generic",
    columns={
        "plate": ("plate", "metadata_plate", "plate_id", "image_metadata_plate"),
        "well": ("well", "metadata_well", "well_id", "image_metadata_well"),
        "tile": ("tile", "site", "field", "fov", "metadata_site", "metadata_tile", "metadata_field"),
        "label": ("label", "cell", "cell_label", "cell_id"),
        "gene": ("gene", "gene_symbol", "gene_symbol_0", "gene_name", "metadata_gene", "metadata_gene_symbol"),
        "guide": ("guide", "sgrna", "sgrna_0", "barcode", "barcode_0", "cell_barcode_0", "metadata_guide",
                  "metadata_sgrna", "metadata_barcode"),
        "image": ("image",),
        "area": ("area", "cell_area", "cells_areashape_area"),
        "nucleus_area": ("nucleus_area", "nuclei_areashape_area"),
        "single_gene": ("mapped_single_gene",),
        "second_gene": ("gene_symbol_1",),
        "ambiguous_barcode": ("duplicate_prefix", "duplicate_prefix_0"),
    },
    centers=(
        ("y", "x"), ("cell_i", "cell_j"), ("i", "j"), ("centroid-0", "centroid-1"), ("centroid_y", "centroid_x"),
        ("center_y", "center_x"), ("centre_y", "centre_x"), *_CELLPROFILER_CENTERS,
    ),
)  # fmt: skip

LAYOUTS = (
    Layout(
        "brieflow",
        signature=(("cell_0", "tile"),),
        columns={"label": ("cell_0",), "gene": ("gene_symbol_0",), "guide": ("cell_barcode_0", "sgrna_0")},
        centers=(("cell_i", "cell_j"), ("nucleus_i", "nucleus_j")),
        tables=("P-{plate}_W-{well}__merge_final.parquet",),
        table_directories=("merge/parquets",),
    ),
    Layout(
        "CZI OPS standard",
        signature=(("cell_uid", "well_row", "well_col"),),
        columns={
            "well_row": ("well_row",),
            "well_column": ("well_col",),
            "uid": ("cell_uid",),
            "gene": ("gene_symbol", "perturbation_id"),
            "guide": ("barcode",),
        },
        tables=("cell_data.parquet",),
        library="metadata/perturbation_library.csv",
        plate_is_store=False,
    ),
    Layout(
        "PERISCOPE",
        signature=(("metadata_foci_well",),),
        columns={
            "plate": ("metadata_foci_plate",),
            "well": ("metadata_foci_well",),
            "tile": ("metadata_foci_site_location",),
            "label": ("metadata_cells_objectnumber",),
            "gene": ("metadata_foci_barcode_matchedto_genecode",),
            "guide": ("metadata_foci_barcode_matchedto_barcode",),
            "y_shift": ("align_yshift_dapi_painting",),
            "x_shift": ("align_xshift_dapi_painting",),
        },
        centers=_CELLPROFILER_CENTERS,
        tables=("*single_cell*",),
    ),
    Layout(
        "SCALLOPS",
        signature=(("cells_areashape_center_y", "barcode_0"),),
        columns={"guide": ("barcode_0",)},
        centers=_CELLPROFILER_CENTERS,
        tables=("merge-sbs-metadata/{plate}-{well}.parquet", "merge/{plate}-{well}.parquet", "{plate}-{well}.parquet"),
        table_directories=("merge-sbs-metadata", "merge"),
        stitched=True,
    ),
    Layout(
        "CellProfiler",
        signature=(("imagenumber",), ("metadata_imagenumber",), ("objectnumber",)),
        columns={
            "plate": ("metadata_plate", "image_metadata_plate"),
            "well": ("metadata_well", "image_metadata_well"),
            "tile": ("metadata_site", "image_metadata_site"),
            "label": ("metadata_cytoplasm_parent_cells", "cells_objectnumber", "objectnumber", "metadata_objectnumber"),
            "image_number": ("imagenumber", "metadata_imagenumber"),
            "area": ("cells_areashape_area", "areashape_area"),
        },
        centers=_CELLPROFILER_CENTERS,
        tables=("*Cells.csv", "*Nuclei.csv"),
        side_tables=("*Image.csv",),
    ),
    Layout(
        "Funk 2022",
        signature=(("cell_i", "sgrna_0"),),
        columns={"gene": ("gene_symbol_0",), "guide": ("sgrna_0",)},
        centers=(("cell_i", "cell_j"),),
        tables=("*cp_phenotype*.parquet",),
    ),
    Layout(
        "Feldman",
        signature=(("tile", "cell", "i", "j"), ("cell", "i_nucleus"), ("cell", "cell_barcode_0")),
        columns={"label": ("cell",), "area": ("area_cell",), "nucleus_area": ("area_nucleus", "area")},
        centers=(("i", "j"), ("i_cell", "j_cell"), ("i_nucleus", "j_nucleus")),
        tables=("combined.csv", "*X_{well}_Tile-{tile}.sbs_info.csv", "*X_{well}_Tile-{tile}.phenotype.csv"),
        table_directories=("tables",),
        side_tables=("*X_{well}_Tile-{tile}.cells.csv",),
    ),
    GENERIC,
)  # fmt: skip

GENE_COLUMNS = (
    *GENERIC.columns["gene"], "target_gene_symbol", "annotated_gene_symbol", "target_gene", "target_gene_name",
    "gene_target", "hgnc_symbol", "symbol",
)  # fmt: skip
"""Names of the gene column in a guide library or a gene list."""
KNOWN_COLUMNS = frozenset(
    name for layout in LAYOUTS for names in (*layout.columns.values(), *layout.centers) for name in names
)
