import numpy as np
import torch
from pooled_tables import make_pooled_table, train_on_table
from scipy.spatial.distance import jensenshannon

from opscorrect.training.balancing import compute_js_divergence
from opscorrect.training.step import TrainingStep


def test_js_divergence_matches_scipy():
    scores = np.random.default_rng(0).dirichlet(np.ones(7) / 3, 5)
    expected = jensenshannon(scores[:, None], scores[None, :2], axis=2) ** 2
    actual = compute_js_divergence(torch.tensor(scores), torch.tensor(scores[:2]))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_pid_groups_each_hold_one_sub_library(monkeypatch):
    table = make_pooled_table(effect=0)
    table[["shape0", "shape1", "shape2", "shape3"]] += 4 * np.eye(4)[table.well.str[1].astype(int) - 1]
    table = table[(table.gene == "nontargeting") | ((table.gene < "G010") == (table.well < "A3"))]
    batches = []
    draw_batches = TrainingStep.draw_batches

    def record_batches(*arguments):
        for batch in draw_batches(*arguments):
            batches.append(batch.numpy())
            yield batch

    monkeypatch.setattr(TrainingStep, "draw_batches", record_batches)
    train_on_table(table, sampler="pid", steps=90, batch_size=128, alpha=1)
    wells = table.well.to_numpy()[np.stack(batches[30:])].reshape(60, 2, 64)
    first_library_fraction = (wells < "A3").mean(2)
    assert np.mean(np.maximum(first_library_fraction, 1 - first_library_fraction)) > 0.9
    assert np.mean(wells[:, 0] != wells[:, 1]) > 0.6
