"""The verdict, and its behavior on screens in which no gene has an effect."""

import json
from collections import Counter
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import opscorrect as oc
from opscorrect.evaluation.screen_size import compute_screen_size_curve
from opscorrect.outputs import create_manifest, write_h5ad


def make_screen(seed=0, library_count=1, cells_per_guide=10):
    """Noise for 60 genes of 4 guides and 40 control guides, in two wells for each sub-library."""
    rng = np.random.default_rng(seed)
    guide = np.arange(280).repeat(cells_per_guide)
    gene = np.minimum(guide // 4, 60)
    library = np.where(gene < 60, gene * library_count // 60, rng.integers(0, library_count, len(gene)))
    well = 2 * library + rng.integers(0, 2, len(gene))
    obs = pd.DataFrame(
        {
            "gene": np.append([f"G{index}" for index in range(60)], "nontargeting")[gene],
            "guide": [f"sg{index}" for index in guide],
            "well": [f"A{index + 1}" for index in well],
            "gene_index": gene,
            "library": library,
        },
        [f"cell{index}" for index in range(len(gene))],
    )
    pd.DataFrame({"gene": [f"G{index}" for index in range(60)], "group": np.arange(60) // 5}).to_csv("complexes.csv")
    return anndata.AnnData(rng.normal(size=(len(obs), 10)), obs)


def add_effects(adata, labels, size, seed=1):
    return adata.X + size * np.random.default_rng(seed).normal(size=(labels.max() + 1, 10))[np.asarray(labels)]


@pytest.mark.parametrize(
    ("rep", "corum", "level", "text"),
    [
        (["good", "weak"], "complexes.csv", "good", "It beats the best baseline, weak"),
        (["good"], None, "good", "Retrieval of the same gene by guides"),
        (["batch"], "complexes.csv", "bad", "The wells are still apart"),
        (["X"], "complexes.csv", "bad", "No biology is found"),
        (["X"], None, "bad", "No biology is found"),
        (["weak", "good"], "complexes.csv", "bad", "Biology is lost against the baseline good"),
        (["good"], "few.csv", "unsure", "Only 2 pairs"),
    ],
)
def test_verdict_follows_scores(rep, corum, level, text):
    adata = make_screen(cells_per_guide=5)
    adata.obsm["good"] = add_effects(adata, adata.obs.gene_index // 5, 1)
    adata.obsm["weak"] = add_effects(adata, adata.obs.gene_index // 5, 0.25)
    adata.obsm["batch"] = adata.obsm["good"] + 5 * (adata.obs.well == "A1").to_numpy()[:, None]
    Path("few.csv").write_text("gene,group\nG0,a\nG1,a\nG5,b\nG6,b\n")
    headline, *findings = oc.evaluate(adata, rep=rep, corum=corum).verdict
    assert headline.level == level
    assert any(text in finding.text for finding in findings)


def test_memorized_labels_show_in_no_score_or_figure():
    adata = make_screen(cells_per_guide=16)
    is_trained = (adata.obs.guide.str[2:].astype(int) % 4 > 0).to_numpy()
    adata.X = np.where(is_trained[:, None], add_effects(adata, adata.obs.gene_index, 3), adata.X)
    assert oc.tl.guide_map(adata) > 0.4
    adata.obs["split"] = np.where(is_trained, "train", "held_out")
    evaluation = oc.evaluate(adata)
    assert evaluation["X"]["guide_map"] < 0.08
    assert evaluation.verdict[0].level == "bad"

    sample = evaluation.context.get_umap_sample()
    is_highlighted = ~sample.gene.isna()
    layout = sample.get_layout(evaluation.context.get_scorer())[is_highlighted]
    assert cross_val_score(KNeighborsClassifier(), layout, sample.gene.codes[is_highlighted]).mean() < 0.3
    title = oc.pl.agreement(evaluation, ax=Figure().subplots()).get_title()
    assert abs(float(title.partition("r = ")[2])) < 0.1


@pytest.mark.parametrize("corum", ["complexes.csv", None])
def test_sub_library_offsets_are_not_judged_as_biology(corum):
    adata = make_screen(library_count=3)
    adata.X = add_effects(adata, adata.obs.library, 0.25)
    evaluation = oc.evaluate(adata, corum=corum)
    if corum:
        assert evaluation["X"]["corum_auprc"] > 2 * evaluation["X"]["corum_auprc_chance"]
    assert any("No biology" in text and "3 sub-libraries" in text for _, text in evaluation.verdict)


@pytest.mark.parametrize("is_new_plate", [False, True])
def test_held_out_cells_reveal_batch_effect_that_fitted_cells_hide(is_new_plate):
    adata = make_screen(cells_per_guide=16)
    is_held_out = np.arange(adata.n_obs) % 4 == 0
    adata.obs["split"] = np.where(is_held_out, "held_out", "train")
    if is_new_plate:
        adata.obs = adata.obs.assign(split="new", fits_statistics=~is_held_out)
    adata.X[is_held_out & (adata.obs.well == "A1"), 0] += 3
    assert any(level == "bad" and "apart: among held-out" in text for level, text in oc.evaluate(adata).verdict)


def test_failed_calibration_makes_verdict_bad_and_plots_still_draw():
    adata = make_screen()
    adata.X = add_effects(adata, adata.obs.gene_index // 5, 1)
    evaluation = oc.evaluate(adata)
    assert "calibrated on this screen" in str(evaluation)
    assert evaluation.verdict[0].level == "good"
    without_controls = oc.evaluate(adata[adata.obs.gene != "nontargeting"]).verdict
    assert [without_controls[0].level, without_controls[-1].level] == ["good", "note"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opscorrect.hits.calling.judge_calibration", lambda *_: ("failed", "Decoys are not uniform."))
        evaluation = oc.evaluate(adata)
    assert evaluation.verdict[1] == ("bad", "Decoys are not uniform.")
    assert "withheld" in oc.pl.hits(evaluation, ax=Figure().subplots()).get_title()
    assert "failed" in oc.pl.calibration(evaluation, ax=Figure().subplots()).get_title()


def test_profiles_are_centered_on_controls_of_their_condition():
    adata = make_screen()
    is_treated = adata.obs.well == "A2"
    adata.obs["condition"] = np.where(is_treated, "drug", "DMSO")
    adata.uns["opscorrect"] = json.dumps({"design": {"target": "gene", "condition": "treatment"}})
    adata.X[is_treated] += 10
    adata = adata[~(is_treated & (adata.obs.gene_index < 6) & (np.arange(adata.n_obs) % 4 > 0))]
    values = adata.to_df()
    control_means = values[adata.obs.gene == "nontargeting"].groupby(adata.obs.condition).mean()
    centered = values - control_means.loc[adata.obs.condition].to_numpy()
    expected = centered.groupby([adata.obs.gene, adata.obs.guide]).mean().groupby("gene").mean()
    for env in (None, "well"):
        np.testing.assert_allclose(oc.tl.profiles(adata, env=env).to_df().loc[expected.index], expected, atol=1e-5)


def test_messages_use_names_of_user_columns():
    adata = make_screen(cells_per_guide=2)
    adata.obs = adata.obs.rename(columns={"gene": "Metadata_Compound", "well": "flask"})
    text = str(oc.evaluate(adata, target="Metadata_Compound", env="flask"))
    assert "The flasks are" in text
    assert "same compound" in text


def test_screen_size_curve_matches_analysis_of_full_screen_and_rises():
    adata = make_screen(cells_per_guide=16)
    adata.X = add_effects(adata, (adata.obs.gene_index // 5 + 1) % 13, 0.2)
    ax = oc.pl.screen_size(adata, corum="complexes.csv", ax=Figure().subplots())
    (cells_per_gene, hit_fraction), (_, auprc) = (line.get_data() for line in ax.lines)
    assert list(cells_per_gene) == [8, 16, 32, 64]
    assert hit_fraction[-1] == pytest.approx((oc.profiles(adata).hits.q_value < 0.05).mean())
    assert auprc[-1] == pytest.approx(oc.tl.corum_auprc(adata, "complexes.csv"))
    assert hit_fraction[0] < hit_fraction[-1] - 0.2
    assert auprc[0] < auprc[-1] - 0.2


@pytest.mark.parametrize("max_value_count", [0, 10**9])
def test_screen_size_curve_is_collected_in_the_pass_of_the_scores(monkeypatch, max_value_count):
    adata = make_screen(cells_per_guide=8)
    adata.obsm["X_zc"] = add_effects(adata, (adata.obs.gene_index // 5 + 1) % 13, 0.3)
    adata.obsm["measurements"] = np.tanh(adata.obsm["X_zc"])
    names = [f"feature{index}" for index in range(10)]
    manifest = create_manifest("embeddings", "", contrasted="guides", measurements=names, size=0, channels=[])
    adata.uns["opscorrect"] = json.dumps(manifest)
    write_h5ad(Path("cells.h5ad"), adata)
    expected = compute_screen_size_curve(oc.evaluate(adata, corum="complexes.csv").context)
    value_counts = Counter()
    read_dataset = h5py.Dataset.__getitem__

    def count_values(dataset, *arguments, **keywords):
        values = read_dataset(dataset, *arguments, **keywords)
        value_counts[dataset.name] += np.size(values)
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", count_values)
    monkeypatch.setattr("opscorrect.evaluation.context._MAX_TESTED_VALUE_COUNT", max_value_count)
    monkeypatch.setattr("opscorrect.report.render.render_figures", lambda *_: [])
    evaluation = oc.evaluate("cells.h5ad", corum="complexes.csv", out="report")
    pd.testing.assert_frame_equal(evaluation.screen_size, expected)
    assert expected.notna().all(axis=None)
    assert value_counts["/obsm/X_zc"] == adata.X.size
    assert (value_counts["/obsm/measurements"] == adata.X.size) == (max_value_count > 0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device")
def test_scores_on_gpu_match_cpu():
    adata = make_screen(cells_per_guide=300)
    adata.X = add_effects(adata, adata.obs.gene_index // 5, 0.03)
    adata.X = add_effects(adata, pd.factorize(adata.obs.well)[0], 0.3, seed=2)
    cpu, gpu = (oc.evaluate(adata, corum="complexes.csv", device=device)["X"] for device in ("cpu", "cuda"))
    assert gpu.pop("held_out") == cpu.pop("held_out")
    assert gpu.pop("well_f1_mlp") == pytest.approx(cpu.pop("well_f1_mlp"), abs=0.02)
    assert gpu == pytest.approx(cpu, abs=1e-3)
