import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import opscorrect as oc


@pytest.mark.slow
def test_scanpy_clusters_cell_guide_and_gene_files_as_written(embeddings, run_command):
    run_command("profiles", embeddings)
    for path in (embeddings, "profiles/guides.h5ad", "profiles/genes.h5ad"):
        adata = sc.read_h5ad(path)
        sc.pp.neighbors(adata)
        sc.tl.umap(adata, maxiter=20)
        sc.tl.leiden(adata, flavor="igraph")
        adata.write_h5ad("clustered.h5ad")
        assert np.isfinite(sc.read_h5ad("clustered.h5ad").obsm["X_umap"]).all()


def test_aggregated_table_equals_the_gene_profiles(embeddings):
    genes = oc.profiles(embeddings, out="profiles").genes
    table = pd.read_csv("profiles/aggregated.tsv", sep="\t")
    assert list(table)[:3] == ["gene_symbol_0", "cell_count", "PC_0"]
    assert list(table.gene_symbol_0) == list(genes.obs_names)
    assert list(table.cell_count) == list(genes.obs.n_cells)
    np.testing.assert_allclose(table.loc[:, "PC_0":], genes.X, atol=1e-6)


def test_read_sample_takes_equal_numbers_of_each_group(embeddings):
    all_cells = anndata.read_h5ad(embeddings)
    sample = oc.read_sample(embeddings, 900)
    assert sorted(set(sample.obs.gene.value_counts(dropna=False))) == [50]
    pd.testing.assert_frame_equal(sample.obs, all_cells.obs.loc[sample.obs_names], check_categorical=False)
    for key, values in sample.obsm.items():
        np.testing.assert_array_equal(values, all_cells[sample.obs_names].obsm[key])
    assert oc.tl.well_f1(sample) < 0.35
    assert set(oc.read_sample(embeddings, 900, seed=1).obs_names) != set(sample.obs_names)

    columns = ["gene", "well"]
    group_sizes = all_cells.obs.groupby(columns, observed=True).size()
    sample_sizes = oc.read_sample(embeddings, 2500, by=columns).obs.groupby(columns, observed=True).size()
    assert ((sample_sizes == group_sizes) | (sample_sizes >= sample_sizes.max() - 1)).all()
    assert oc.read_sample(embeddings).n_obs == all_cells.n_obs
