"""The loss terms of Supervised Contrastive Block Disentanglement (Makino et al. 2025, arXiv 2502.07281)."""

import torch
from torch import Tensor

TEMPERATURE = 0.1


def compute_log_affinity(z: Tensor) -> Tensor:
    """Compute q[i, j], the log-softmax over j of z_i . z_j / 0.1. As in the paper's code, j = i is included."""
    return ((z / TEMPERATURE) @ z.T).log_softmax(1)


def _match_labels(labels: Tensor) -> Tensor:
    """Return the mask of the pairs of different cells that have equal labels."""
    return (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)


def _normalize_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    weights = mask.to(dtype)
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


def compute_supcon_loss(q: Tensor, labels: Tensor) -> Tensor:
    """Compute the negative mean log-affinity to the other cells with the same label; 0 for a cell that has none."""
    return -(q * _normalize_mask(_match_labels(labels), q.dtype)).sum() / len(q)


def compute_invariance_loss(q: Tensor, env: Tensor) -> Tensor:
    """Compute the paper's term: the log-affinity summed inside a cell's environment minus that outside, over B."""
    sign = _match_labels(env).to(q.dtype) - (env[:, None] != env).to(q.dtype)
    return (q * sign).mean(1).abs().mean()


def compute_balanced_invariance_loss(q: Tensor, env: Tensor, condition: Tensor) -> Tensor:
    """Compute half the difference between the mean log-affinity inside an environment and to the rest of its condition.

    With two environments of equal size this equals the paper's term. With more, the paper's term is dominated by the
    larger sum, and is lower for a contracted embedding than for a mixed one.
    """
    inside = _match_labels(env)
    outside = (env[:, None] != env) & (condition[:, None] == condition)
    difference = (q * (_normalize_mask(inside, q.dtype) - _normalize_mask(outside, q.dtype))).sum(1)
    return 0.5 * (difference.abs() * (inside.any(1) & outside.any(1))).mean()
