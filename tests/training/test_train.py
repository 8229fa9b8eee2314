import json
import re
import shutil
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from pooled_tables import make_pooled_table, train_on_table
from toy import Toy

import opscorrect as oc
from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.scbd import Batch, Calibration
from opscorrect.runs.recipes import choose_recipe
from opscorrect.training.step import TrainingStep

QUICK = {"steps": 6, "batch_size": 64, "crop": 32, "device": "cpu"}


def test_run_directory_holds_no_pickles_and_scores_held_out_cells(run):
    assert {path.suffix for path in run.path.iterdir()} == {".json", ".safetensors", ".csv", ".npy"}
    assert run.manifest["versions"]["torch"] == torch.__version__
    history = run.history
    assert history.content.iloc[-1] < history.content.iloc[0]
    assert history.held_out_guide_map.iloc[-1] > 0.25
    assert history.held_out_knn_mixing.iloc[-1] > 0.7


def test_held_out_split_takes_whole_guides_or_cells_without_guides(embeddings):
    obs = anndata.read_h5ad(embeddings).obs.dropna(subset="guide")
    assert obs.groupby("guide", observed=True).split.nunique().max() == 1
    held_out = obs[(obs.split == "held_out") & ~obs.is_control]
    assert list(held_out.groupby("gene", observed=True).guide.nunique()) == [1] * 16

    Toy.make(tiles=range(8)).write_plain().cells.drop(columns="guide").to_csv("cells.csv")
    obs = oc.embed(oc.train(plates="tiles", **QUICK)).obs
    assert (obs.split == "held_out").groupby(obs.gene, observed=True).mean().between(0.05, 0.4).all()


def test_batches_exclude_held_out_and_flagged_cells(monkeypatch):
    batches = []
    draw_batches = TrainingStep.draw_batches

    def record_batches(*arguments):
        for batch in draw_batches(*arguments):
            batches.append(batch.numpy())
            yield batch

    monkeypatch.setattr(TrainingStep, "draw_batches", record_batches)
    table = make_pooled_table(cell_count=1000)
    table.loc[::7, ["gene", "guide"]] = None
    obs = oc.embed(train_on_table(table, steps=20, batch_size=64, alpha=1)).obs.iloc[np.concatenate(batches)]
    assert (set(obs.split), set(obs.qc_reason), obs.gene.isna().sum()) == ({"train"}, {""}, 0)


def test_paper_recipe_has_published_settings_and_loss():
    recipe = choose_recipe("paper", 100_000)
    assert (recipe.encoder, recipe.sampler, recipe.batch_size, recipe.alpha) == ("resnet18", "genes", 128 * 16, 1)
    assert (recipe.get_learning_rate(0), recipe.get_learning_rate(recipe.steps - 1), recipe.weight_decay) == (
        1e-4,
        1e-4,
        0.01,
    )
    Toy.make().write_plain()
    run = oc.train(plates="tiles", recipe="paper", **QUICK | {"steps": 2, "alpha": 3})
    last = run.history.iloc[-1]
    assert last.loss == pytest.approx(last.content + last["style"] + 3 * last.invariance, rel=1e-5)
    np.testing.assert_allclose(np.linalg.norm(oc.embed(run).X, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("sampler", ["genes", "wells"])
def test_loss_is_finite_for_genes_with_one_cell(sampler):
    toy = Toy.make().write_plain()
    toy.cells.assign(gene=toy.cells.index.astype(str), guide="").to_csv("cells.csv")
    run = oc.train(plates="tiles", sampler=sampler, **QUICK)
    assert np.isfinite(run.history.loss).all()
    assert np.isfinite(oc.embed(run).X).all()


@pytest.mark.parametrize("level", [0, 700])
def test_embeddings_are_bounded_with_constant_channel_and_one_cell_well(level):
    toy = Toy.make(wells=("A1", "B2", "C3"))
    for image in toy.images.values():
        image[1] = level
    single_control = toy.cells.query("well == 'C3'").head(1).assign(gene="nontargeting")
    toy.cells = pd.concat([toy.cells.query("well != 'C3'"), single_control])
    toy.write_plain()
    adata = oc.embed(oc.train(plates="tiles", size=24, **QUICK))
    assert adata.n_obs == len(toy.cells)
    assert all(np.abs(values).max() < 50 for values in adata.obsm.values())


def test_embeddings_do_not_depend_on_image_units():
    toy = Toy.make()
    embedded = []
    for name, unit in (("counts", 1), ("fractions", 2.0**-16)):
        toy.write_tiffs(
            name + "/{plate}/{well}_s{tile}.tif", planes={k: (a * unit).astype("f4") for k, a in toy.images.items()}
        )
        toy.cells.to_csv("cells.csv")
        embedded.append(oc.embed(oc.train(plates=name, out=f"run-{name}", **QUICK)).X)
    np.testing.assert_allclose(*embedded, atol=1e-4)


def test_divergence_stops_training_and_keeps_last_finite_state(run_failing_command):
    Toy.make().write_plain()
    message = run_failing_command(
        "train", "--plates", "tiles", "--steps", 8, "--batch-size", 64, "--learning-rate", 1e30
    )
    assert "not finite" in message
    assert not Path("run").exists()
    assert np.isfinite(oc.embed(re.search(r"kept as the run (\S+)\.", message)[1]).X).all()


def test_run_with_other_crop_size_keeps_existing_cache():
    Toy.make().write_plain()
    first = oc.train(plates="tiles", **QUICK)
    before = oc.embed(first).X
    second = oc.train(plates="tiles", out="second", **QUICK | {"crop": 24})
    assert (oc.open_crops("crops").size, second.manifest["size"]) == (32, 24)
    shutil.rmtree("crops")
    np.testing.assert_array_equal(oc.embed(first).X, before)


def test_bfloat16_backbones_agree_with_float32(monkeypatch):
    Toy.make().write_plain()
    dtypes = set()
    forward = torch.nn.Conv2d.forward

    def record_dtype(module, x):
        output = forward(module, x)
        dtypes.add(output.dtype)
        return output

    monkeypatch.setattr(torch.nn.Conv2d, "forward", record_dtype)
    monkeypatch.setattr("opscorrect.runs.recipes.has_fast_bfloat16", lambda _: True)
    run = oc.train(plates="tiles", recipe="paper", encoder="small", **QUICK | {"steps": 2, "batch_size": 32})
    rounded = oc.embed(run).X
    assert dtypes == {torch.bfloat16}
    monkeypatch.setattr("opscorrect.runs.recipes.has_fast_bfloat16", lambda _: False)
    exact = oc.embed(run).X
    assert torch.float32 in dtypes
    assert np.sum(rounded * exact, axis=1).min() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "encoder"), [("default", "filters"), ("default", "small"), ("paper", "small")])
def test_compiled_step_has_no_graph_break_and_matches_eager_step(monkeypatch, recipe, encoder):
    monkeypatch.setattr("opscorrect.runs.recipes.has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    Toy.make().write_plain()
    options = QUICK | {"plates": "tiles", "recipe": recipe, "encoder": encoder, "steps": 3}
    eager, compiled = (oc.train(out=str(flag), compile=flag, **options) for flag in (False, True))
    np.testing.assert_allclose(compiled.history.loss, eager.history.loss, rtol=0.01)


def fail_compilation(*arguments, **options):
    def raise_error(*_):
        raise RuntimeError("No working C++ compiler found")

    return raise_error


def test_failed_compilation_is_an_error_only_if_it_was_requested(monkeypatch):
    monkeypatch.setattr(torch, "compile", fail_compilation)
    with pytest.raises(oc.OpscorrectError, match=r"--compile failed: No working C\+\+ compiler"):
        train_on_table(make_pooled_table(cell_count=500), steps=1, compile=True)

    device = torch.device("cpu")
    recipe = choose_recipe("default", 64, batch_size=32)
    codes = np.arange(64) % 2
    loader = BatchLoader(np.random.default_rng(0).random((64, 3), np.float32), np.arange(64), device)
    step = TrainingStep(recipe.build_model(3, 0, device), recipe, loader, 0 * codes, codes, compiled=None)
    (terms,) = step.run_steps(range(1), Calibration.create_identity(3, 3), 1)
    assert terms.isfinite().all()


@pytest.mark.parametrize("encoder", [pytest.param("densenet121", marks=pytest.mark.slow), "resnet18"])
def test_default_recipe_trains_and_embeds_with_large_encoder(encoder):
    Toy.make(plates=("1",)).write_plain()
    run = oc.train(plates="tiles", encoder=encoder, size=32, **QUICK | {"steps": 1, "batch_size": 32})
    np.testing.assert_allclose(np.linalg.norm(oc.embed(run).X, axis=1), 1, rtol=1e-5)


def test_newer_run_format_is_refused(run, run_failing_command):
    shutil.copytree(run, "run")
    Path("run/opscorrect.json").write_text(json.dumps(run.manifest | {"format": 99}))
    assert "Upgrade opscorrect" in run_failing_command("embed")


@pytest.mark.parametrize(("name", "encoder"), [("default", "filters"), ("default", "small"), ("paper", None)])
def test_loss_runs_on_meta_device_without_host_tensors(name, encoder):
    """The meta device holds no values, and refuses to mix with the CPU."""
    with torch.device("meta"):
        batch = Batch(torch.empty(32, 4, 32, 32), *torch.empty(2, 32, dtype=torch.int64))
        augmentation_index = torch.empty((), dtype=torch.int64)
    model = (
        choose_recipe(name, 1000, has_images=True, encoder=encoder).build_model(4, 32, torch.device("cpu")).to("meta")
    )
    model.run_backbone = lambda backbone, pixels: backbone(pixels)
    statistics = (torch.empty(2, width, device="meta") for width in (4, 4, *[model.feature_count] * 4))
    calibration = Calibration(batch.env[:2], *statistics)
    sum(model.compute_losses(batch, batch, calibration, augmentation_index).values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.content_backbone.parameters())
