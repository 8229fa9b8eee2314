"""The losses against loops written from their definitions."""

import pytest
import torch

from opscorrect.model.losses import (
    compute_balanced_invariance_loss,
    compute_invariance_loss,
    compute_log_affinity,
    compute_supcon_loss,
)
from opscorrect.model.scbd import Batch, PaperSCBD


def compute_naive_affinity(z):
    cells = range(len(z))
    logits = [[z[i] @ z[j] / 0.1 for j in cells] for i in cells]
    return [[value - torch.log(sum(torch.exp(v) for v in row)) for value in row] for row in logits]


def compute_naive_supcon(z, u):
    total = 0 * z.sum()
    for i, row in enumerate(compute_naive_affinity(z)):
        if same := [q for j, q in enumerate(row) if j != i and u[j] == u[i]]:
            total = total - sum(same) / len(same)
    return total / len(z)


def compute_naive_invariance(z, e):
    total = 0
    for i, row in enumerate(compute_naive_affinity(z)):
        inside = sum(q for j, q in enumerate(row) if j != i and e[j] == e[i])
        outside = sum(q for j, q in enumerate(row) if e[j] != e[i])
        total = total + abs(inside - outside) / len(z)
    return total / len(z)


def compute_naive_balanced(z, e):
    total = 0 * z.sum()
    for i, row in enumerate(compute_naive_affinity(z)):
        inside = [q for j, q in enumerate(row) if j != i and e[j] == e[i]]
        outside = [q for j, q in enumerate(row) if e[j] != e[i] and e[j] % 2 == e[i] % 2]
        if inside and outside:
            total = total + abs(sum(inside) / len(inside) - sum(outside) / len(outside)) / 2
    return total / len(z)


@pytest.mark.parametrize(
    ("loss", "naive"),
    [
        (compute_supcon_loss, compute_naive_supcon),
        (compute_invariance_loss, compute_naive_invariance),
        (lambda q, e: compute_balanced_invariance_loss(q, e, e % 2), compute_naive_balanced),
    ],
)
@pytest.mark.parametrize("classes", [1, 2, 5, 1000])
def test_loss_values_and_gradients_match_loops(loss, naive, classes):
    generator = torch.Generator().manual_seed(classes)
    raw = torch.randn(14, 6, dtype=torch.float64, generator=generator, requires_grad=True)
    labels = torch.randint(classes, (14,), generator=generator)
    z = torch.nn.functional.normalize(raw)
    actual = loss(compute_log_affinity(z), labels)
    expected = naive(z, labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, raw, retain_graph=True) for value in (actual, expected)))


def test_paper_model_applies_each_term_to_its_embedding():
    torch.manual_seed(0)
    model = PaperSCBD(4, 32, "small").eval()
    batch = Batch(3000 * torch.rand(12, 4, 32, 32), torch.arange(12) % 3, torch.arange(12) // 6)
    pixels = (torch.arcsinh(batch.crops) - 7) / 7
    zc = torch.nn.functional.normalize(model.content_head(model.content_backbone(pixels)))
    zs = torch.nn.functional.normalize(model.style_head(model.style_backbone(pixels)))
    expected = {
        "content": compute_naive_supcon(zc, batch.target),
        "style": compute_naive_supcon(zs, batch.env),
        "invariance": compute_naive_invariance(zc, batch.env),
    }
    torch.testing.assert_close(model.compute_losses(batch, None, None, None), expected)
