"""The filter bank and its prototypes."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from opscorrect.correction.prototypes import compute_prototypes
from opscorrect.model.filters import FilterBank
from opscorrect.model.prototypes import PrototypeLoss


def make_bank(channel_count, size):
    torch.manual_seed(0)
    pixels = torch.randn(60, channel_count, size, size).cumsum(2)
    bank = FilterBank(channel_count, size, 6)
    bank.fit_whitening(pixels)
    return bank, pixels


@pytest.mark.parametrize(("channel_count", "size"), [(1, 9), (3, 21), (5, 32)])
def test_outputs_are_invariant_to_quarter_rotations_and_independent_of_other_cells(channel_count, size):
    bank, pixels = make_bank(channel_count, size)
    expected = bank(pixels)
    assert expected.std(0).min() > 1e-3
    torch.testing.assert_close(bank(pixels.rot90(1, (2, 3))), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(bank(pixels[-1:]), expected[-1:], atol=1e-4, rtol=1e-4)


def test_outputs_and_gradient_match_dense_computation(monkeypatch):
    monkeypatch.setattr("opscorrect.model.filters._CPU_CHUNK_SCORE_COUNT", 100_000)
    bank, pixels = make_bank(2, 32)
    similarities = torch.einsum(
        "cpi,rij,fj->cfpr", bank._normalize_patches(pixels), bank.rotations, F.normalize(bank.filters)
    )
    expected = 10 * similarities.amax(3).topk(4).values.pow(4).sum(2)
    actual = bank(pixels)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(outputs.square().sum(), bank.filters)[0] for outputs in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_prototypes_have_no_noise_of_their_own_class_and_weight_axes_by_reliability():
    rng = np.random.default_rng(0)
    class_target = np.repeat(np.arange(4000), 3)
    noise = rng.normal(size=(len(class_target), 2))
    means = noise + [1, 0] * rng.normal(size=(4000, 1))[class_target]
    sizes = np.full(len(means), 50.0)
    prototypes = compute_prototypes(50 * means, sizes, class_target)
    assert np.abs(prototypes.T @ noise / len(noise)).max() < 0.05
    # The mean of two other classes has the reliability 1 / (1 + 1 / 2). Its shrinkage by 1 / 1.3 is undone.
    np.testing.assert_allclose(prototypes.var(0), [0, 1.3 * 2 / 3], atol=0.05)


@pytest.mark.parametrize("explained_share", [0, 0.5])
def test_prototype_loss_is_the_unexplained_share_of_variance(explained_share):
    torch.manual_seed(0)
    loss = PrototypeLoss(64)
    loss.start_stage(torch.randn(5000, 64))
    env_weights = torch.full((512, 512), 1 / 512)
    values = []
    for target in torch.randint(5000, (200, 512)):
        inputs = explained_share**0.5 * loss.prototypes[target] + (1 - explained_share) ** 0.5 * torch.randn(512, 64)
        values.append(loss(inputs, target, env_weights))
    assert values[0] == pytest.approx(1)
    assert np.mean(values[-10:]) == pytest.approx(1 - explained_share, abs=0.02)
