"""`evaluate` and the functions of `oc.tl`, on files from opscorrect and from other tools."""

import pickle
from collections import Counter
from itertools import combinations
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from scipy.stats import zscore
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import opscorrect as oc
from opscorrect.evaluation.scorer import SCORES

COMPLEXES = {"One, large": ["A", "B", "C"], "Two": ["C", "D"], "Three": ["NANS", "SEPTIN7"], "Four": ["MT-CO1", "E"]}
GENES = ["A", "B", "C", "D", "NANS", "E", "F", "SEPT7", "MT-CO1"]
PAIRS = [pair for genes in COMPLEXES.values() for pair in combinations(genes, 2)]
COMPLEX_FILES = {
    "corum5.txt": "complex_name\torganism\tcomment\tsubunits_gene_name\n"
    + "".join(f'{name}\tHuman\t"two\nlines"\t{";".join(genes)}\n' for name, genes in COMPLEXES.items())
    + "Rodent\tMouse\t\tA;F\n",
    "corum3.txt": "subunits(Gene name)\tOrganism\tComplexName\n"
    + "".join(f"{'; '.join(genes)};None;\tHuman\t{name}\n" for name, genes in COMPLEXES.items())
    + "\tHuman\tEmpty\n",
    "clusters.tsv": "".join(f"{name}\t{' '.join(genes)}\n" for name, genes in COMPLEXES.items()),
    "pairs.txt": "entity1,entity2\n" + "".join(f"{a},{b}\n{b},{a}\n" for a, b in PAIRS),
    "pairs_saved.csv": "\ufeffMy pairs;\nEntity1;Entity2\r\n" + "".join(f"{a};{b}\r\n;\r\n" for a, b in PAIRS),
    "long.tsv": "gene_name\tgroup\n" + "".join(f"{g}\t{name}\n" for name, genes in COMPLEXES.items() for g in genes),
    "sets.gmt": "".join("\t".join([name, "a description", *genes]) + "\n" for name, genes in COMPLEXES.items()),
}


def make_foreign_cells(convert=np.asarray):
    """Cells as another tool might save them: no guides, no plates, and other column names."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"ko": rng.choice(GENES, 400), "batch": rng.choice(["x", "y"], 400)}, dtype=object)
    return anndata.AnnData(convert(rng.normal(size=(400, 5))), obs.set_axis(obs.index.astype(str).astype(object)))


def compute_expected_auprc(profiles, pairs):
    genes = sorted({gene for pair in pairs for gene in pair if set(pair) <= set(profiles.index)})
    cosine = cosine_similarity(pd.DataFrame(zscore(profiles.to_numpy(float)), profiles.index).loc[genes])
    indices = list(combinations(range(len(genes)), 2))
    truth = [(genes[i], genes[j]) in pairs or (genes[j], genes[i]) in pairs for i, j in indices]
    return average_precision_score(truth, [cosine[index] for index in indices])


@pytest.mark.parametrize("name", COMPLEX_FILES)
def test_evaluate_reads_each_complex_format_and_matches_symbols_exactly(name):
    Path(name).write_bytes(COMPLEX_FILES[name].encode())
    adata = make_foreign_cells()
    evaluation = oc.evaluate(adata, corum=name, target="ko")
    assert "7 of the screen's 9 ko values match the complex file. 6 share a complex with another: 5 " in str(evaluation)
    expected = compute_expected_auprc(adata.to_df().groupby(adata.obs.ko, observed=True).mean(), PAIRS)
    assert evaluation["X"]["corum_auprc"] == pytest.approx(expected)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_evaluate_gives_none_and_reason_for_undefined_score(convert):
    make_foreign_cells(convert).write_h5ad("other.h5ad")
    evaluation = oc.evaluate("other.h5ad", target="ko", env="batch", rep="X")
    scores = evaluation["X"]
    defined_names = [name for name in SCORES if scores[name] is not None]
    assert defined_names == ["well_f1", "well_f1_mlp", "well_f1_chance", "knn_mixing"]
    assert scores["knn_mixing"] == oc.tl.knn_mixing(make_foreign_cells(), env="batch")
    assert set(scores["held_out"].values()) == {None}
    assert all(reason in str(evaluation) for reason in ("No complex file", "no guides", "no cells as held out"))
    assert pickle.loads(pickle.dumps(evaluation)) == evaluation


def test_evaluate_accepts_single_well():
    adata = make_foreign_cells()
    adata.obs["well"] = ["A1", "A01"] * 200
    evaluation = oc.evaluate(adata, target="ko")
    assert evaluation["X"]["well_f1"] is None
    assert "only one well" in str(evaluation)


def test_evaluate_command_names_cause_of_bad_input(run_failing_command):
    adata = make_foreign_cells()
    adata.obsm["X_nan"] = np.where(np.arange(400)[:, None] == 7, np.nan, adata.X)
    adata.write_h5ad("other.h5ad")
    Path("notes.txt").write_text("nothing,here\n1,2\n")
    labels = ("--target", "ko", "--env", "batch")
    assert "--target" in run_failing_command("evaluate", "other.h5ad")
    assert "X_nan, X" in run_failing_command("evaluate", "other.h5ad", "--rep", "X_pca")
    assert "row 7" in run_failing_command("evaluate", "other.h5ad", *labels, "--rep", "X_nan")
    assert "must be a CORUM" in run_failing_command("evaluate", "other.h5ad", "--corum", "notes.txt")
    assert "must be an .h5ad" in run_failing_command("evaluate", "notes.txt")
    assert "--device" in run_failing_command("evaluate", "other.h5ad", "--device", "tpu")
    assert "--seed" in run_failing_command("evaluate", "other.h5ad", "--seed", -1)
    assert "duplicate" in run_failing_command("evaluate", "other.h5ad", "./other.h5ad")
    assert not Path("report").exists()


def test_evaluate_agrees_with_tl_functions_and_pandas(embeddings, screen):
    corum = screen / "complexes.tsv"
    metrics = oc.evaluate(embeddings, corum=corum, rep="X_zc")["X_zc"]
    adata = anndata.read_h5ad(embeddings)
    for name in SCORES:
        arguments = [corum] if name.startswith("corum") else []
        assert getattr(oc.tl, name)(adata, *arguments) == pytest.approx(metrics[name])
        assert getattr(oc.tl, name)(adata, *arguments, held_out=True) == pytest.approx(metrics["held_out"][name])

    members = pd.read_csv(corum, sep="\t").subunits_gene_name.str.split(";")
    pairs = {pair for genes in members for pair in combinations(genes, 2)}
    for scores, cells in ((metrics, adata), (metrics["held_out"], adata[adata.obs.split != "train"])):
        cells = cells[cells.obs.qc_reason == ""]
        guides = cells.to_df().groupby([cells.obs.gene, cells.obs.guide], observed=True).mean()
        genes = guides.groupby("gene", observed=True).mean()
        assert scores["corum_auprc"] == pytest.approx(compute_expected_auprc(genes, pairs))
        np.testing.assert_allclose(oc.tl.profiles(cells).to_df().loc[genes.index], genes, atol=1e-6)
        guide_profiles = oc.tl.profiles(cells, "guide").to_df()
        np.testing.assert_allclose(guide_profiles.loc[guides.index.get_level_values("guide")], guides, atol=1e-6)


def test_evaluate_seeds_and_reports_subsample(monkeypatch):
    monkeypatch.setattr("opscorrect.evaluation.partition.MAX_SAMPLE_SIZE", 100)
    options = {"target": "ko", "env": "batch"}
    first, repeated, other = (oc.evaluate(make_foreign_cells(), seed=seed, **options) for seed in (1, 1, 2))
    assert first.metrics == repeated.metrics != other.metrics
    assert "use 100 cells" in str(first)


def test_scores_and_plots_read_each_matrix_once(monkeypatch):
    adata = make_foreign_cells()
    adata.obsm["X_other"] = -adata.X
    adata.write_h5ad("other.h5ad")
    row_counts = Counter()
    read_dataset = h5py.Dataset.__getitem__

    def count_rows(dataset, *arguments, **keywords):
        values = read_dataset(dataset, *arguments, **keywords)
        row_counts[dataset.name] += np.size(values) // 5
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", count_rows)
    evaluation = oc.evaluate("other.h5ad", rep=["X", "X_other"], target="ko", env="batch")
    assert row_counts["/obsm/X_other"] == 400
    counts_before_plots = row_counts.copy()
    for plot in (oc.pl.umap, oc.pl.plate, oc.pl.agreement):
        plot(evaluation, rep="X_other", ax=Figure().subplots())
    assert row_counts == counts_before_plots


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_evaluation_reads_its_file_again_without_locking_it(convert):
    adata = make_foreign_cells(convert)
    adata.write_h5ad("other.h5ad")
    Path("pairs.txt").write_text(COMPLEX_FILES["pairs.txt"])
    evaluation = oc.evaluate("other.h5ad", target="ko", corum="pairs.txt")
    auprcs = oc.pl.screen_size(evaluation, ax=Figure().subplots()).lines[0].get_ydata()
    assert auprcs[-1] == pytest.approx(evaluation["X"]["corum_auprc"])
    adata[:100].copy().write_h5ad("other.h5ad")
    with pytest.raises(oc.InputError, match="changed or removed"):
        oc.pl.screen_size(evaluation, ax=Figure().subplots())


def test_evaluate_compares_files_on_shared_cells_in_any_order():
    rng = np.random.default_rng(1)
    first = make_foreign_cells()
    second = first.copy()
    second.X = first.X + 5.0 * (first.obs.batch == "x").to_numpy()[:, None]
    second.obs["split"] = np.where(np.arange(400) % 2, "train", "held_out")
    for name, cells in (("a", first[:350]), ("b", second[rng.permutation(np.arange(50, 400))])):
        Path(name).mkdir()
        cells.copy().write_h5ad(f"{name}/embeddings.h5ad")
    Path("pairs.txt").write_text(COMPLEX_FILES["pairs.txt"])
    labels = {"target": "ko", "env": "batch"}
    evaluation = oc.evaluate(["a/embeddings.h5ad", "b/embeddings.h5ad"], corum="pairs.txt", **labels)
    assert list(evaluation.metrics) == ["a:X", "b:X"]
    assert "share 300 cells" in str(evaluation)
    for key, cells in (("a:X", first[50:350]), ("b:X", second[50:350])):
        assert evaluation[key]["knn_mixing"] == pytest.approx(oc.tl.knn_mixing(cells, **labels))
        assert evaluation[key]["corum_auprc"] == pytest.approx(oc.tl.corum_auprc(cells, "pairs.txt", **labels))
        assert evaluation[key]["held_out"]["knn_mixing"] == pytest.approx(oc.tl.knn_mixing(cells[::2], **labels))


def test_evaluate_refuses_files_whose_ids_denote_different_cells():
    first = make_foreign_cells()
    first.obs["gene"] = first.obs.ko
    renumbered = first[::-1].copy()
    renumbered.obs_names = first.obs_names
    with pytest.raises(oc.InputError, match=r"different values of obs\['gene'\]"):
        oc.evaluate([first, renumbered])
    renumbered.obs_names = "cell" + first.obs_names
    with pytest.raises(oc.InputError, match="input1 has 0, input2 has cell0"):
        oc.evaluate([first, renumbered])


def test_measurements_let_scanpy_rank_planted_feature():
    import scanpy as sc

    adata = make_foreign_cells()
    adata.obs["ko"] = adata.obs.ko.astype("category")
    with pytest.raises(oc.InputError, match="no named"):
        oc.tl.measurements(adata)
    adata.obsm["measurements"] = adata.X + 10 + np.outer(adata.obs.ko == "A", [0, 0, 2, 0, 0])
    adata.uns["opscorrect"] = '{"measurements": ["area", "DNA_intensity", "actin_texture", "width", "height"]}'
    measurements = oc.tl.measurements(adata)
    sc.tl.rank_genes_groups(measurements, "ko", groups=["A"], reference="B", method="t-test")
    assert sc.get.rank_genes_groups_df(measurements, "A").names[0] == "actin_texture"


def read_funk_profiles(data):
    table = pd.read_parquet(data / "ops_gene_profiles/df_standardized_mitosis.parquet")
    return anndata.AnnData(table[[str(index) for index in range(64)]].to_numpy(), table[["mitotic_index"]])


def test_funk_profiles_give_reference_auprc(data):
    read_funk_profiles(data).write_h5ad("funk.h5ad")
    evaluation = oc.evaluate("funk.h5ad", corum=data / "corum/CORUM_clusters.tsv")
    assert "1,195 share a complex with another: 19,053 positive pairs of 713,415" in str(evaluation)
    assert evaluation["X"]["corum_auprc"] == pytest.approx(0.1973, abs=5e-5)


def test_gene_table_removes_arm_bias_of_funk_profiles(data):
    options = {"corum": data / "corum/CORUM_clusters.tsv", "gene_table": data / "hgnc/hgnc_complete_set.txt.gz"}
    evaluation = oc.evaluate(read_funk_profiles(data), **options)
    scores = evaluation["X"]
    assert scores["arm_bias_auroc"] == pytest.approx(0.563, abs=0.002)
    assert scores["arm_bias_auroc_corrected"] < 0.52
    assert scores["corum_auprc"] > 0.2
    assert "Lazar NH" in evaluation.methods


def test_gene_table_reports_each_match_and_refuses_other_perturbations():
    Path("pairs.txt").write_text(COMPLEX_FILES["pairs.txt"])
    Path("hgnc.tsv").write_text("symbol\tprev_symbol\tlocation\nSEPTIN7\tSEPT7|CDC10\t7p14.2\n")
    adata = make_foreign_cells()
    evaluation = oc.evaluate(adata, corum="pairs.txt", gene_table="hgnc.tsv", target="ko")
    assert evaluation.symbol_matches.to_numpy().tolist() == [["SEPT7", "SEPTIN7", "SEPTIN7", "matched"]]
    profiles = adata.to_df().groupby(adata.obs.ko, observed=True).mean().rename({"SEPT7": "SEPTIN7"})
    assert evaluation["X"]["corum_auprc"] == pytest.approx(compute_expected_auprc(profiles, PAIRS))
    with pytest.raises(oc.InputError, match="none of the screen's batches"):
        oc.evaluate(adata, gene_table="hgnc.tsv", target="batch")
