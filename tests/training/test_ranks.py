"""Two real processes under torchrun, against one."""

import os
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pytest
import torch
from toy import Toy

import opscorrect as oc

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
ONE_STEP = """
import os, torch, opscorrect as oc
from opscorrect.runs import recipes
from opscorrect.training.step import TrainingStep
recipes.has_fast_bfloat16 = lambda _: False
original = TrainingStep.run_steps
def run_steps(self, *arguments):
    torch.manual_seed(0)
    # With the initial weights of the head, no gradient reaches the backbone.
    if self.recipe.filter_count:
        self.model.prototype_loss.cross_covariance.normal_(0, 10)
    else:
        torch.nn.init.normal_(self.model.content_head[-1].weight, 0, 0.1)
    for terms in original(self, *arguments):
        gradients = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        name = self.recipe.name + self.recipe.encoder
        torch.save({"terms": terms, **gradients}, f"{name}-{self.ranks.size}-{self.ranks.rank}.pt")
        yield terms
TrainingStep.run_steps = run_steps
for recipe, encoder in (("default", "filters"), ("default", "small"), ("paper", "small")):
    out = f"{recipe}{encoder}{os.environ.get('WORLD_SIZE', 1)}"
    oc.train(plates="tiles", recipe=recipe, encoder=encoder, steps=1, batch_size=80, crop=16, out=out, device="cpu")
"""
ONE_RANK_STOPS = """
import os, signal
from opscorrect.cli import main
from opscorrect.runs.recipes import Recipe
original = Recipe.get_learning_rate
def get_learning_rate(self, step):
    if step == 9 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return original(self, step)
Recipe.get_learning_rate = get_learning_rate
main()
"""


@pytest.fixture(autouse=True)
def _use_loopback_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.slow
def test_two_ranks_give_loss_and_gradients_of_one():
    Toy.make(tiles=range(4)).write_plain()
    Path("step.py").write_text(ONE_STEP)
    subprocess.run([*TORCHRUN, "step.py"], check=True)
    subprocess.run([sys.executable, "step.py"], check=True)
    for recipe in ("defaultfilters", "defaultsmall", "papersmall"):
        single, first, second = (torch.load(f"{recipe}-{name}.pt") for name in ("1-0", "2-0", "2-1"))
        assert next(value for name, value in single.items() if "content_backbone" in name).abs().max() > 1e-4
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        torch.testing.assert_close(first["terms"], single["terms"], atol=0, rtol=1e-5)
        assert all((first[name] - value).norm() < 5e-3 * value.norm() + 1e-5 for name, value in single.items())


@pytest.mark.slow
def test_commands_under_torchrun_stop_and_resume_together(screen):
    train = [
        "train",
        "--plates",
        str(screen / "plates.zarr"),
        "--steps",
        "60",
        "--batch-size",
        "128",
        "--device",
        "cpu",
    ]
    Path("stop.py").write_text(ONE_RANK_STOPS)
    assert subprocess.run([*TORCHRUN, "stop.py", *train], capture_output=True, check=False).returncode
    error_output = subprocess.run(
        [*TORCHRUN, "-m", "opscorrect", *train], capture_output=True, text=True, check=True
    ).stderr
    assert error_output.count("Continuing from step 10 of 60") == 1
    subprocess.run([*TORCHRUN, "-m", "opscorrect", "embed", "--device", "cpu"], check=True)
    distributed = anndata.read_h5ad("embeddings.h5ad")
    single = oc.embed(device="cpu")
    assert list(distributed.obs_names) == list(single.obs_names)
    np.testing.assert_allclose(distributed.X, single.X, atol=2e-3)
    assert oc.tl.guide_map(distributed, held_out=True) > 0.25
    assert sorted(os.listdir()) == ["crops", "embeddings.h5ad", "run", "stop.py"]  # noqa: PTH208
