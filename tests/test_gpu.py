"""A CUDA device agrees with the CPU. Run with `pytest -m gpu`."""

import numpy as np
import pytest
import torch

import opscorrect as oc
from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.filters import FilterBank
from opscorrect.model.losses import (
    compute_balanced_invariance_loss,
    compute_invariance_loss,
    compute_log_affinity,
    compute_supcon_loss,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device")]


def test_losses_and_gradients_match_cpu():
    generator = torch.Generator().manual_seed(0)
    z = torch.nn.functional.normalize(torch.randn(512, 64, generator=generator))
    y = torch.randint(32, (512,), generator=generator)
    e = torch.randint(4, (512,), generator=generator)
    results = []
    for device in ("cpu", "cuda"):
        embedding = z.detach().to(device).requires_grad_()
        target = y.to(device)
        env = e.to(device)
        q = compute_log_affinity(embedding)
        loss = (
            compute_supcon_loss(q, target)
            + compute_invariance_loss(q, env)
            + compute_balanced_invariance_loss(q, env, env % 2)
        )
        results.append((loss.cpu(), torch.autograd.grad(loss, embedding)[0].cpu()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_filter_outputs_and_gradients_match_cpu():
    pixels = torch.randn(300, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        bank = FilterBank(4, 32, 64).to(device)
        bank.fit_whitening(pixels.to(device))
        outputs = bank(pixels.to(device))
        results.append((outputs.cpu(), torch.autograd.grad(outputs.mean(), bank.filters)[0].cpu()))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("reused", [False, True])
def test_loader_gives_stored_crops(reused):
    store = np.random.default_rng(0).integers(0, 65536, (500, 2, 8, 8), dtype=np.uint16)
    loader = BatchLoader(store, np.arange(500), torch.device("cuda"), reused=reused)
    assert (loader.resident_store is not None) == reused
    for cells, crops in loader.stream_batches(torch.randperm(500).split(20)):
        np.testing.assert_array_equal(crops.cpu(), store[cells.cpu()])


def test_embeddings_of_one_run_match_cpu(run):
    on_cpu, on_gpu = (oc.embed(run, device=device) for device in ("cpu", "cuda"))
    for key in ("X_zc", "X_zs"):
        assert np.sum(on_cpu.obsm[key] * on_gpu.obsm[key], axis=1).min() > 0.99
    np.testing.assert_allclose(on_cpu.obsm["X_raw"], on_gpu.obsm["X_raw"], atol=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_reaches_cpu_scores(run, screen, compiled):
    settings = {"steps": run.recipe.steps, "batch_size": run.recipe.batch_size, "compile": compiled}
    on_gpu = oc.train(plates=screen / "plates.zarr", device="cuda", **settings)
    assert on_gpu.history.content.iloc[-1] == pytest.approx(run.history.content.iloc[-1], rel=0.1)
    first, second = (oc.embed(trained, device="cpu") for trained in (run, on_gpu))
    for score in (oc.tl.guide_map, oc.tl.well_f1, oc.tl.knn_mixing):
        assert score(second) == pytest.approx(score(first), abs=0.12)


def test_new_plates_with_covariates_match_cpu(screen):
    options = {"plates": screen / "plates.zarr", "covariate": "crowding", "steps": 20, "device": "cuda"}
    run = oc.train(query="well != 'A1'", **options)
    on_cpu, on_gpu = (oc.embed(run, plates=options["plates"], query="x > -1", device=name) for name in ("cpu", "cuda"))
    assert "new" in set(on_gpu.obs.split)
    assert np.quantile(np.sum(on_cpu.X * on_gpu.X, axis=1), 0.01) > 0.99
