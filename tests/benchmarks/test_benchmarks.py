import json
import subprocess
from pathlib import Path

import gpu
import numpy as np
import pandas as pd
import pytest
import real
from click.testing import CliRunner
from measuring import run_python
from sklearn.metrics import label_ranking_average_precision_score
from sklearn.metrics.pairwise import cosine_similarity


def test_reciprocal_rank_matches_scikit_learn():
    rng = np.random.default_rng(0)
    values = 5 + rng.normal(size=(30, 6)) + 2 * rng.normal(size=(2, 3, 30, 6))
    means = values.mean(1) - values.mean((1, 2))[:, None]
    expected = label_ranking_average_precision_score(np.eye(30), cosine_similarity(*means))
    actual = real.compute_reciprocal_rank(values.reshape(-1, 6), np.resize(np.arange(30), 180), np.arange(180) < 90)
    assert actual == pytest.approx(expected)


def test_reciprocal_rank_of_a_constant_embedding_is_the_lowest():
    labels = np.resize(np.arange(10), 20)
    assert real.compute_reciprocal_rank(np.ones((20, 3)), labels, np.arange(20) < 10) == pytest.approx(0.1)


@pytest.mark.slow
def test_real_benchmark_scores_a_held_out_replicate(data):
    arguments = f"--data {data} --out out --dataset papalexi --fold rep_1 --method default --method projection"
    assert CliRunner().invoke(real.main, arguments, catch_exceptions=False).exit_code == 0
    scores = pd.read_csv("out/results.csv").query("metric == 'reciprocal_rank'").set_index("method").value
    assert scores[["default", "projection"]].min() > 0.3  # Chance is 0.15.


@pytest.mark.slow
def test_gpu_benchmark_completes_every_stage_on_a_cpu():
    run_python([gpu.__file__, "--device=cpu", "--cells=1000", "--steps=2", "--timeout=3000", "--out=out"], Path())
    results = [json.loads(line) for line in Path("out/results.jsonl").read_text().splitlines()]
    assert {result["name"] for result in results} >= set(gpu.STAGE_TIMEOUTS) - {"agreement", "baselines"}


@pytest.mark.slow
def test_gpu_benchmark_continues_after_a_failing_stage():
    with pytest.raises(subprocess.CalledProcessError):
        run_python(
            [gpu.__file__, "--device=cpu", "--cells=100", "--stage=embed", "--stage=render", "--out=out"], Path()
        )
    assert json.loads(Path("out/results.jsonl").read_text())["name"] == "render"
