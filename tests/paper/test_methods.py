"""The baselines' penalties and the table's statistics, against their textbook forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from fitting import Budget, Fit, train_method
from intervals import summarize_results
from methods import METHODS
from scipy import stats
from tasks import TEST, TRAIN, VALIDATION, Task
from torch.nn import functional as F

CPU = torch.device("cpu")


def compute_penalty(name):
    torch.manual_seed(0)
    model = METHODS[name]("three_convolutions", 16, 4, [0, 2, 3], with_style=False)
    values = torch.randn(60, 128, requires_grad=True)
    label = torch.randint(4, (60,))
    env = torch.tensor([0, 2, 3])[torch.randint(3, (60,))]
    return model, values, label, env, model.compute_penalty(values, model.classifier(values), label, env)


def test_coral_penalty_matches_differences_of_means_and_covariances():
    _, values, _, env, penalty = compute_penalty("coral")
    a, b, c = (values[env == item].detach().numpy() for item in (0, 2, 3))
    distances = [
        np.mean((x.mean(0) - y.mean(0)) ** 2) + np.mean((np.cov(x.T) - np.cov(y.T)) ** 2)
        for x, y in ((a, b), (a, c), (b, c))
    ]
    assert penalty.item() == pytest.approx(np.mean(distances), rel=1e-5)


def test_irm_penalty_matches_the_product_of_half_batch_gradients():
    model, values, label, env, penalty = compute_penalty("irm")
    scale = torch.ones((), requires_grad=True)

    def compute_gradient(rows):
        return torch.autograd.grad(F.cross_entropy(model.classifier(values[rows]) * scale, label[rows]), scale)[0]

    groups = [torch.where(env == item)[0] for item in (0, 2, 3)]
    assert penalty.item() == pytest.approx(
        np.mean([compute_gradient(rows[::2]) * compute_gradient(rows[1::2]) for rows in groups]), rel=1e-4
    )


def test_dann_reverses_only_the_encoder_gradient():
    model, values, _, env, penalty = compute_penalty("dann")
    inputs = values, model.adversary[0].weight
    unreversed = torch.autograd.grad(F.cross_entropy(model.adversary(values), env), inputs)
    torch.testing.assert_close(torch.autograd.grad(penalty, inputs), (-unreversed[0], unreversed[1]))


def train_weights(fit, relabel=lambda label, _: label, **options):
    rng = np.random.default_rng(0)
    split = np.resize([TRAIN, TRAIN, VALIDATION, TEST], 400)
    label = rng.integers(3, size=400)
    task = Task(rng.integers(256, size=(400, 3, 16, 16), dtype="u1"), relabel(label, split), label * 0, split)
    task.env[:] = rng.integers(2, size=400)
    model, _ = train_method(task, fit, Budget("three_convolutions", 6, 64, 3e-3), CPU, **options)
    return torch.cat([item.flatten() for item in model.backbone.parameters()])


@pytest.mark.parametrize("method", ["coral", "dann", "irm"])
def test_penalized_method_equals_erm_only_at_alpha_0(method):
    erm = train_weights(Fit("erm", 0, 1))
    assert torch.equal(train_weights(Fit(method, 0, 1)), erm)
    assert not torch.allclose(train_weights(Fit(method, 8, 1)), erm, atol=1e-4)


def test_zs_changes_zc_only_through_the_balancing_sampler():
    without_style = train_weights(Fit("scbd", 8, 1))
    assert torch.equal(train_weights(Fit("scbd", 8, 1), with_style=True), without_style)
    assert not torch.allclose(train_weights(Fit("scbd+pid", 8, 1)), without_style, atol=1e-4)


@pytest.mark.parametrize("method", ["simclr", "simclr+pid"])
def test_simclr_learns_without_labels(method):
    assert torch.equal(
        train_weights(Fit(method, 0, 1), lambda label, _: label[::-1].copy()), train_weights(Fit(method, 0, 1))
    )


@pytest.mark.parametrize("method", ["scbd+pid", "coral"])
def test_training_ignores_validation_and_test_labels(method):
    changed = train_weights(Fit(method, 8, 1), lambda label, split: np.where(split == TRAIN, label, 2 - label))
    assert torch.equal(changed, train_weights(Fit(method, 8, 1)))


def test_summary_matches_scipy_paired_tests():
    rng = np.random.default_rng(0)
    names = ["scbd", "erm", "scbd+pid"]
    accuracy = rng.random(10) / 2 + rng.random((3, 10)) / 10 + [[0.1], [0], [0.08]]
    rows = [(name, 8, "auto", seed, 1, accuracy[index, seed]) for index, name in enumerate(names) for seed in range(10)]
    results = pd.DataFrame(rows, columns=["method", "alpha", "selection", "seed", "val_accuracy", "test_accuracy"])
    table = summarize_results(results.sample(frac=1, random_state=0)).set_index("method")
    tests = [stats.ttest_rel(100 * other, 100 * accuracy[0]) for other in accuracy[1:]]
    np.testing.assert_allclose(table.p[names[1:]], [test.pvalue for test in tests])
    np.testing.assert_allclose(table.p_holm[names[1:]], [2 * tests[0].pvalue, tests[1].pvalue])
    assert table.gap["erm"] + table.gap_interval["erm"] == pytest.approx(tests[0].confidence_interval().high)
    low = stats.ttest_1samp(100 * accuracy[0], 0).confidence_interval().low
    assert table.test["scbd"] - table.interval["scbd"] == pytest.approx(low)
