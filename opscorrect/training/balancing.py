"""Matched groups for the `pid` sampler (Qiang et al. 2025). Within a group, `zs` is independent of the target.

The balancing score of a cell is its posterior over targets given `zs`: the sum over environments of
p(target | environment) p(environment | zs).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from opscorrect.datasets.loader import BatchLoader
from opscorrect.model.losses import TEMPERATURE
from opscorrect.stats.grouped import average_by_group

MAX_EXAMPLE_COUNT = 5000
_MAX_CLASS_COUNT = 256  # The divergence is estimated on a random subset of the classes.
_MAX_GROUP_COUNT = 64


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)


def compute_js_divergence(scores: Tensor, anchors: Tensor) -> Tensor:
    """Compute the (score, anchor) Jensen-Shannon divergences between rows that each sum to 1."""
    mixture_entropy = _compute_entropy((scores[:, None] + anchors) / 2)
    return mixture_entropy - (_compute_entropy(scores)[:, None] + _compute_entropy(anchors)) / 2


def assign_matched_groups(
    embed_style: Callable[[Tensor], Tensor],
    loader: BatchLoader,
    cell_indices: np.ndarray,
    examples: np.ndarray,
    example_env: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Assign each of `cell_indices` to the anchor with the nearest balancing score; the loader's other cells get 0.

    `embed_style` maps the loader's inputs to `zs`. The cells `examples` locate their environments, `example_env`, in
    `zs`. They also supply the anchors, by farthest-point sampling. `counts` is (environment, target).
    """
    counts = counts[:, np.random.default_rng(0).permutation(counts.shape[1])[:_MAX_CLASS_COUNT]]
    example_zs = loader.collect_outputs(lambda inputs, _: embed_style(inputs), examples)
    env_centers = F.normalize(loader.to_float_tensor(average_by_group(example_zs, example_env, len(counts))))
    target_counts = loader.to_float_tensor(counts + 1e-3)

    def compute_balancing_score(zs: Tensor) -> Tensor:
        return F.normalize((zs @ env_centers.T / TEMPERATURE).softmax(1) @ target_counts, p=1)

    candidates = compute_balancing_score(loader.to_float_tensor(example_zs))
    anchors = candidates[:1]
    min_divergence = compute_js_divergence(candidates, anchors)[:, 0]
    for _ in range(min(len(counts), _MAX_GROUP_COUNT) - 1):
        anchors = torch.cat([anchors, candidates[min_divergence.argmax()][None]])
        min_divergence = torch.minimum(min_divergence, compute_js_divergence(candidates, anchors[-1:])[:, 0])

    def find_nearest_anchor(inputs: Tensor, _: Tensor) -> Tensor:
        return compute_js_divergence(compute_balancing_score(embed_style(inputs)), anchors).argmin(1)

    groups = np.zeros(loader.cell_count, np.int16)
    groups[cell_indices] = loader.collect_outputs(find_nearest_anchor, cell_indices)
    return groups
