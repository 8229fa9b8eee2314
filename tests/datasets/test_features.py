"""Reading and training on tables of features."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from tables import as_anndata, make_feature_table, write_named_variant

import opscorrect as oc
from opscorrect.datasets.feature_columns import select_morphology_names
from opscorrect.datasets.features import open_features
from opscorrect.paths import resolve_paths
from opscorrect.screen.source import Source

QUICK = {"steps": 4, "batch_size": 64, "device": "cpu"}
SHAPES = [f"shape{number}" for number in range(8)]
METADATA_NAMES = """
    Metadata_Dose cell_id ImageNumber Cells_Number_Object_Number Nuclei_Parent_Cells Cells_AreaShape_Center_X
    Cells_Location_CenterMassIntensity_Y_DNA Cells_AreaShape_BoundingBoxMaximum_X cell_i nucleus_bounds_2 i_0 x_um
    centroid-0 DNA.m.cx Cells_Neighbors_FirstClosestObjectNumber_5 Q_min_0 Q_recap_3 barcode_count gene_id peak
    cell_barcode_count_0 replicate cell_0 global_y CellID FieldID CentroidX XPosition spot_x spot_y x_pos_0
    cell_min_feret_r0 nucleus_max_feret_c1 channels_min i_phenotype cell_phenotype fov_distance_0 pixel_size_x_0
""".split()  # noqa: SIM905
MORPHOLOGY_NAMES = """
    Cells_AreaShape_Area Cells_AreaShape_EulerNumber Nuclei_Intensity_MassDisplacement_DNA actin.b.q05 17 X_12
    Cells_Neighbors_NumberOfNeighbors_5 Cells_RadialDistribution_FracAtD_ER_1of4 nucleus_DAPI_mean emb_3 dist.10.nn
    Cells_Intensity_MeanIntensity_gH2A_X mean_gH2A_X MHC_I MHC_class_I_mean nucleus_ID1_mean cell_max_feret_diameter
""".split()  # noqa: SIM905


@pytest.fixture
def table():
    return make_feature_table(genes=10, cells=60, width=8, controls=8).round(4)


def read_features(pattern, **options):
    return open_features(Source(features=resolve_paths("--features", pattern), **options))


def check_dataset(dataset, table):
    assert sorted(dataset.channels) == SHAPES
    np.testing.assert_allclose(dataset.values, table[dataset.channels], atol=1e-6)
    for name in ("well", "gene", "guide"):
        assert list(dataset.cells[name]) == list(table[name])


def write_legacy_frame(group, frame):
    """Write a frame as anndata 0.7 did: codes, with a reference to their categories."""
    text = h5py.string_dtype()
    group.attrs.update({"_index": "_index", "encoding-type": "dataframe", "encoding-version": "0.1.0"})
    group.attrs.create("column-order", np.array(list(frame), object), dtype=text)
    group.create_dataset("_index", data=np.array(frame.index.astype(str), object), dtype=text)
    for name, column in frame.astype("category").items():
        categories = group.create_dataset(
            f"__categories/{name}", data=np.array(column.cat.categories, object), dtype=text
        )
        categories.attrs["ordered"] = False
        group.create_dataset(name, data=column.cat.codes.to_numpy()).attrs["categories"] = categories.ref


def test_commands_remove_wells_and_keep_genes(run_command):
    table = make_feature_table(genes=40, width=20)
    table.to_csv("table.csv")
    run_command("train", "--features", "table.csv", "--env", "well", "--steps", 30)
    run_command("embed")
    adata = anndata.read_h5ad("embeddings.h5ad")
    assert list(adata.obs.guide) == list(table.guide)
    assert oc.tl.knn_mixing(adata) > 0.93 > 0.4 > oc.tl.knn_mixing(adata, rep="X_raw")
    assert oc.tl.guide_map(adata, held_out=True) > 0.15
    assert "20: shape0, shape1" in run_command("inspect", "--features", "table.csv")


@pytest.mark.parametrize("variant", ["padded title", "workbook", "UTF-16", "R write.table", "totals row"])
def test_spreadsheet_variant_reads_as_clean_table(table, variant):
    check_dataset(read_features(write_named_variant(table, "table", variant)), table)


def test_parts_in_different_formats_and_letter_case_are_stacked(table):
    table[:300].to_parquet("part1.parquet")
    table[300:].iloc[:, ::-1].rename(columns=str.upper).to_csv("part2.tsv.gz", sep="\t")
    check_dataset(read_features("part*"), table)


@pytest.mark.parametrize("name", ["table.parquet", "table"])
def test_partitioned_parquet_directory_is_one_table(table, name):
    table.to_parquet(name, partition_cols=["well"], index=False)
    check_dataset(read_features(name), table.sort_values("well", kind="stable"))


def test_h5ad_with_sparse_values_and_string_dtype_keeps_its_names(table):
    adata = as_anndata(table.astype({"gene": "string", "well": "string"}))
    adata.obs_names = pd.Index("cell-" + adata.obs_names, dtype="string")
    adata.X = sparse.csr_matrix(adata.X)
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad("table.h5ad", convert_strings_to_categoricals=False)
    with pd.option_context("future.infer_string", True):
        check_dataset(read_features("table.h5ad"), table)
    assert list(oc.embed(oc.train(features="table.h5ad", **QUICK)).obs_names) == list(adata.obs_names)


def test_h5ad_of_anndata_0_7_gives_names_and_not_codes(table):
    with h5py.File("table.h5ad", "w") as file:
        file["X"] = table[SHAPES].to_numpy()
        write_legacy_frame(file.create_group("obs"), table.drop(columns=SHAPES))
        write_legacy_frame(file.create_group("var"), pd.DataFrame(index=SHAPES))
    check_dataset(read_features("table.h5ad"), table)


def test_h5ad_of_anndata_0_6_gives_names_and_not_codes(table):
    labels = table.drop(columns=SHAPES).astype("category")
    with h5py.File("table.h5ad", "w") as file:
        file["X"] = table[SHAPES].to_numpy()
        arrays = [np.array(table.index, "S"), *(labels[name].cat.codes for name in labels)]
        file["obs"] = np.rec.fromarrays(arrays, names=["index", *labels])
        file["var"] = np.rec.fromarrays([np.array(SHAPES, "S")], names=["index"])
        for name in labels:
            file[f"uns/{name}_categories"] = np.array(labels[name].cat.categories, "S")
    check_dataset(read_features("table.h5ad"), table)


@pytest.mark.parametrize("pattern", ["screen/*/cells.parquet", "screen"])
def test_directories_with_same_wells_are_plates(table, pattern):
    for plate, part in (("P1", table[:300]), ("P2", table[300:])):
        Path("screen", plate).mkdir(parents=True)
        part.to_parquet(f"screen/{plate}/cells.parquet")
    assert list(read_features(pattern).cells.plate) == ["P1"] * 300 + ["P2"] * (len(table) - 300)


def test_files_with_same_cell_ids_and_no_plate_are_refused(table):
    table = table.assign(label=table.index // 2, well=np.repeat(table.well[::2].to_numpy(), 2))
    table[::2].to_parquet("P1.parquet")
    table[1::2].to_parquet("P2.parquet")
    with pytest.raises(oc.InputError, match="no plate column"):
        read_features("P?.parquet")


def test_cellprofiler_features_get_wells_from_image_table(table):
    for well, part in table.groupby("well"):
        Path(well).mkdir()
        part.drop(columns="well").assign(ImageNumber=1, ObjectNumber=range(len(part))).to_csv(f"{well}/Cells.csv")
        Path(well, "Image.csv").write_text(f"ImageNumber,Metadata_Well\n1,{well}\n")
    check_dataset(read_features("*/Cells.csv"), table.sort_values("well", kind="stable"))


@pytest.mark.parametrize("has_labels", [True, False])
def test_repeated_rows_are_left_out(table, has_labels):
    table = table.assign(label=table.index) if has_labels else table
    pd.concat([table, table[:5], table[5:6].assign(gene="OTHER")]).to_parquet("table.parquet", index=False)
    dataset = read_features("table.parquet")
    assert len(dataset.cells) == len(table)
    assert list(dataset.left_out.reason) == ["repeated_row"] * 6
    assert (dataset.cells.qc_reason == "two_genes").sum() == 1


def test_coarse_features_without_ids_are_not_repeated_rows(table):
    table.drop(columns=SHAPES[2:]).round().to_parquet("table.parquet")
    assert len(read_features("table.parquet").cells) == len(table)


def test_select_morphology_names_drops_only_metadata():
    assert select_morphology_names(METADATA_NAMES + MORPHOLOGY_NAMES) == MORPHOLOGY_NAMES


def test_ids_and_coordinates_are_recognized_by_values(table):
    rng = np.random.default_rng(0)
    table = table.assign(y=rng.normal(500, 100, len(table)), x=rng.normal(500, 100, len(table)))
    metadata = {
        "u": rng.uniform(0, 2960, len(table)),
        "nr": table.groupby("well").cumcount(),
        "edge": table.y - rng.uniform(5, 15, len(table)),
        "hours": table.well.map({"A1": 24, "A2": 24, "A3": 48, "A4": 48}),
    }
    measurements = {
        "size": rng.lognormal(7, 0.4, len(table)).round(),
        "foci": rng.poisson(2, len(table)),
        "tilt": rng.uniform(-90, 90, len(table)),
    }
    table.assign(**metadata, **measurements).to_parquet("table.parquet")
    dataset = read_features("table.parquet")
    assert dataset.channels == [*SHAPES, *measurements]
    assert list(dataset.cells.hours) == list(metadata["hours"])
    assert "u" in read_features("table.parquet", include=("*", "u")).channels


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "format_column",
    [
        lambda values: ["#DIV/0!", *map(str, values[1:])],
        lambda values: ["error", *(str(int(value > 0)) for value in values[1:])],
        lambda values: [f"({-value})" if value < 0 else str(value) for value in values],
    ],
    ids=["spreadsheet error", "few distinct values", "negatives in brackets"],
)
def test_stray_text_in_a_feature_is_refused(table, suffix, format_column):
    getattr(table.assign(shape2=format_column(table.shape2)), f"to_{suffix}")(f"table.{suffix}")
    with pytest.raises(oc.InputError, match=r"Column shape2 of .* not plainly a number"):
        read_features(f"table.{suffix}")
    assert len(read_features(f"table.{suffix}", exclude=("shape2",)).channels) == 7


def test_numbers_stored_as_parquet_text_are_features(table):
    table.astype({"shape2": str}).to_parquet("table.parquet")
    check_dataset(read_features("table.parquet"), table)


def test_uninformative_columns_are_named_and_missing_values_do_not_reveal_the_well(run_command):
    table = make_feature_table(genes=30, width=8).assign(flat=3.0, sparse=np.nan)
    table = table.assign(cell_x=table.index % 97, Q_min=table.shape0)
    table.loc[table.index % 3 == 0, "sparse"] = table.shape1
    table.loc[table.index % 4 == 0, "shape0"] = np.inf
    table.loc[table.well == "A2", "shape6"] = np.nan
    table.loc[0, [*SHAPES, "sparse"]] = np.nan
    table.loc[1, SHAPES[:6]] = np.nan
    table.to_csv("table.csv")
    output = run_command("train", "--features", "table.csv", "--steps", 10)
    for text in (
        "their names: cell_x, Q_min",
        "as constant: flat",
        "or infinite: sparse",
        "in: shape0",
        "1 not_finite",
    ):
        assert text in output
    assert oc.open_run("run").manifest["channels"] == SHAPES
    adata = oc.embed()
    assert (adata.n_obs, adata.obs.qc_reason.iloc[0]) == (len(table) - 1, "mostly_missing")
    assert oc.tl.knn_mixing(adata) > 0.9


@pytest.mark.parametrize("kind", ["code", "noisy", "indicator", "guide"])
def test_column_that_encodes_the_label_is_refused(kind, table, run_failing_command):
    code = pd.factorize(table.guide if kind == "guide" else table.gene)[0]
    noise = np.random.default_rng(0).normal(0, 0.01 if kind == "noisy" else 0, len(code))
    table.assign(score=(code == 3).astype(float) if kind == "indicator" else code + noise).to_parquet("table.parquet")
    assert "--exclude score" in run_failing_command("train", "--features", "table.parquet")


def test_include_and_exclude_choose_columns_and_design_columns_are_never_features(table):
    table.assign(lot=table.index % 2, cell_x=table.shape0).to_parquet("table.parquet")
    assert read_features("table.parquet", include=("SHAPE[1-3]",), exclude=("shape2",)).channels == ["shape1", "shape3"]
    dataset = read_features("table.parquet", include=("shape0", "cell_x"), query="shape0 > 0")
    assert (dataset.channels, len(dataset.cells)) == (["shape0", "cell_x"], (table.shape0 > 0).sum())
    assert oc.train(features="table.parquet", include="*", env=["well", "lot"], **QUICK).manifest["channels"] == SHAPES

    adata = as_anndata(table)
    adata.obsm["X_net"] = adata.X[:, :3]
    adata.write_h5ad("table.h5ad")
    assert read_features("table.h5ad", include=("X_net*",)).channels == ["X_net_0", "X_net_1", "X_net_2"]
    with pytest.raises(oc.InputError, match="matches no numeric column"):
        read_features("table.h5ad", include=("area*",))


def test_embed_takes_the_runs_columns_from_a_new_table(table, run_failing_command):
    table.to_csv("table.csv")
    run = oc.train(features="table.csv", **QUICK)
    table.assign(extra=table.shape0**2).iloc[:, ::-1].to_csv("new.csv")
    np.testing.assert_allclose(oc.embed(run, features="new.csv").X, oc.embed(run).X, atol=1e-5)
    table.drop(columns="shape3").to_csv("short.csv")
    assert "no numbers called shape3" in run_failing_command("embed", "--features", "short.csv")


def test_formulas_stay_text_in_inspection_files(table):
    table.assign(gene="=" + table.gene).to_csv("table.csv")
    oc.inspect(features="table.csv", out="inspection")
    assert "'=G000" in set(pd.read_csv("inspection/genes.csv").gene)


@pytest.mark.parametrize(
    ("name", "feature_count"),
    [
        ("breinig_cells/test_processed.tsv.gz", 24),
        ("cell_health_wells/wells.parquet", 244),
        ("papalexi_cells/cells.parquet", 299),
    ],
)
def test_real_tables_give_their_measurements(data, name, feature_count):
    dataset = read_features(data / name)
    assert len(dataset.channels) == feature_count
    assert dataset.left_out.empty
