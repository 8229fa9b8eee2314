"""Real signals, sent at chosen calls in real processes."""

import multiprocessing
import signal
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from signaled import run_signaled_command
from toy import Toy

import opscorrect as oc
from opscorrect.outputs import DirectoryOutput

TRAIN = ["train", "--plates", "tiles", "--crop", "16", "--steps", "30", "--batch-size", "32", "--sampler", "pid"]
STEP = ("opscorrect.runs.recipes", "Recipe", "get_learning_rate")
FIT = ("opscorrect.training.fitting", "CorrectionFitter", "fit_stage")
READOUT = ("opscorrect.model.default", "DefaultSCBD", "apply_readout")


def run_until_signal(signal_number, method, call_number, arguments):
    """Run a command in a process that gets the signal on that call of `method`, and return its error output."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opscorrect.api.train", "opscorrect.api.embed", "torch._dynamo"])
    process = context.Process(target=run_signaled_command, args=(signal_number, method, call_number, arguments))
    process.start()
    process.join()
    error_output = Path("stderr.txt").read_text()
    Path("stderr.txt").unlink()
    assert process.exitcode != 0
    assert "Traceback" not in error_output
    return error_output


def test_interrupted_training_resumes_to_identical_run(run_command):
    Toy.make(tiles=range(4), channels=1).write_plain()
    run_command(*TRAIN, "--out", "uninterrupted")
    assert "Stopped at step 7" in run_until_signal(signal.SIGTERM, STEP, 7, TRAIN)
    with pytest.raises(oc.InputError, match="interrupted"):
        oc.embed()
    assert "Continuing from step 7 of" in run_until_signal(signal.SIGINT, STEP, 7, TRAIN)
    assert "Continuing from step 14 of" in run_until_signal(signal.SIGKILL, STEP, 9, TRAIN)
    assert "Continuing from step 20 of" in run_until_signal(signal.SIGKILL, FIT, 1, TRAIN)
    assert "Continuing from step 30 of" in run_command(*TRAIN)

    expected = oc.open_run("uninterrupted")
    resumed = oc.open_run("run")
    assert (resumed.digest, resumed.alpha, resumed.network) == (expected.digest, expected.alpha, expected.network)
    pd.testing.assert_frame_equal(resumed.history, expected.history)
    assert {path.name for path in resumed.path.iterdir()} == {path.name for path in expected.path.iterdir()}


def test_interrupted_embedding_resumes_to_identical_file(run, embeddings, run_command):
    arguments = ["embed", "--run", str(run.path)]
    run_until_signal(signal.SIGKILL, READOUT, 4, arguments)
    assert not Path("embeddings.h5ad").exists()
    assert "Continuing from cell 256 of" in run_until_signal(signal.SIGTERM, READOUT, 5, arguments)
    assert "Continuing from cell 1,280 of" in run_command(*arguments)
    resumed = anndata.read_h5ad("embeddings.h5ad")
    for key, expected in anndata.read_h5ad(embeddings).obsm.items():
        np.testing.assert_array_equal(resumed.obsm[key], expected)
    assert [path.name for path in Path().iterdir()] == ["embeddings.h5ad"]


def test_overtaken_command_keeps_output_of_other_command():
    Toy.make().write_plain()
    slow = DirectoryOutput(Path("crops"), "crops", "0" * 32)
    assert not slow.is_up_to_date(force=False)
    oc.ingest(plates="tiles")
    with pytest.raises(oc.OpscorrectError, match="has just written"), slow.stage_output():
        pass
    assert len(oc.open_crops("crops").cells) == 72
