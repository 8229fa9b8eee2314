"""Training of the default recipe's `zs`. It never changes `zc`, so it is trained first, and only until it converges."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.model.losses import compute_log_affinity, compute_supcon_loss

_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
_STEPS_PER_CHECK = 40
_MAX_CHECK_COUNT = 25
_MIN_IMPROVEMENT = 0.02  # Of the mean loss between two checks.


def train_style_head(head: nn.Module, features: Tensor, env: Tensor, seed: int) -> float:
    """Train `head` to cluster the rows of `features` by `env`, and return its final loss."""
    rng = np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, fused=True)
    batch_size = int(np.clip(len(env), 2, _BATCH_SIZE))
    head.train()
    best_loss = np.inf
    for _ in range(_MAX_CHECK_COUNT):
        batches = torch.from_numpy(rng.integers(len(env), size=(_STEPS_PER_CHECK, batch_size))).to(features.device)
        loss_sum = features.new_zeros(())
        for batch in batches:
            loss = compute_supcon_loss(compute_log_affinity(F.normalize(head(features[batch]))), env[batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss_sum += loss.detach()
        mean_loss = loss_sum.item() / _STEPS_PER_CHECK
        if not mean_loss < best_loss - _MIN_IMPROVEMENT:
            break
        best_loss = mean_loss
    head.eval()
    return mean_loss
