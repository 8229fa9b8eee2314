"""Exact nearest neighbors by matrix products, on the CPU or a GPU."""

import math

import numpy as np
import torch

from opscorrect.stats.grouped import to_tensor

_GROUP_SIZE = 16
"""Points whose similarities to a query are reduced to one maximum."""
_SUPERGROUP_SIZE = 16
"""Groups whose maxima are reduced to one maximum."""
_TILE_SHAPES = {"cpu": (2048, 512), "cuda": (65_536, 2048)}
"""Points and queries in one matrix product. On a CPU the product must stay in the cache."""
_PADDING_SIMILARITY = -1e30


def find_nearest_neighbors(
    points: np.ndarray, queries: np.ndarray, count: int, device: torch.device | None = None
) -> np.ndarray:
    """Find the `count` nearest Euclidean neighbors of the rows `queries` of `points`, each query itself excluded.

    Distances are ranked by the similarity `q . p - |p|^2 / 2`. The nearest points lie in the groups with the highest
    maxima, and those groups in the supergroups with the highest maxima, so `topk` only sees a few values of each.

    Returns
    -------
    numpy.ndarray
        Row indices of shape (query, `count`), in no particular order.
    """
    device = device or torch.device("cpu")
    tile_size, batch_size = _TILE_SHAPES.get(device.type, _TILE_SHAPES["cpu"])
    supergroup_point_count = _GROUP_SIZE * _SUPERGROUP_SIZE
    tile_size = min(tile_size, supergroup_point_count * math.ceil(len(points) / supergroup_point_count))
    augmented = _augment_points(to_tensor(points, device), tile_size)
    batches = to_tensor(queries, device).long().split(batch_size)
    return torch.cat([_search_batch(augmented, batch, count, tile_size) for batch in batches]).cpu().numpy()


def _augment_points(points: torch.Tensor, tile_size: int) -> torch.Tensor:
    """Center `points`, append `-|p|^2 / 2` as a column, and pad the rows to a multiple of `tile_size`."""
    points = points if points.is_floating_point() else points.double()
    centered = (points - points.mean(0)).float()
    augmented = centered.new_zeros(tile_size * math.ceil(len(points) / tile_size), points.shape[1] + 1)
    augmented[: len(points), :-1] = centered
    augmented[: len(points), -1] = -0.5 * torch.linalg.vector_norm(centered, dim=1) ** 2
    augmented[len(points) :, -1] = _PADDING_SIMILARITY
    return augmented


def _search_batch(augmented: torch.Tensor, queries: torch.Tensor, count: int, tile_size: int) -> torch.Tensor:
    vectors = augmented[queries]
    vectors[:, -1] = 1
    columns = vectors.T.contiguous()
    similarity = augmented.new_empty(tile_size, len(queries))
    group_maxima = augmented.new_empty(len(augmented) // _GROUP_SIZE, len(queries))
    for tile, maxima in zip(augmented.split(tile_size), group_maxima.split(tile_size // _GROUP_SIZE), strict=True):
        torch.mm(tile, columns, out=similarity)
        torch.amax(similarity.view(-1, _GROUP_SIZE, len(queries)), 1, out=maxima)

    # One more than `count` is selected, because the query is its own nearest point.
    supergroup_maxima = group_maxima.view(-1, _SUPERGROUP_SIZE, len(queries)).amax(1).T.contiguous()
    groups = _list_members(_select_highest(supergroup_maxima, count + 1), _SUPERGROUP_SIZE)
    groups = groups.gather(1, _select_highest(group_maxima.T.gather(1, groups), count + 1))
    candidates = _list_members(groups, _GROUP_SIZE)
    similarity = _compute_group_similarity(augmented, groups, vectors)
    similarity.masked_fill_(candidates == queries[:, None], -torch.inf)
    return candidates.gather(1, _select_highest(similarity, count))


def _compute_group_similarity(augmented: torch.Tensor, groups: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Compute the similarity of each query vector to the points of its `groups`."""
    grouped = augmented.view(-1, _GROUP_SIZE * augmented.shape[1])
    tile_size, batch_size = _TILE_SHAPES.get(augmented.device.type, _TILE_SHAPES["cpu"])
    chunk_size = max(1, tile_size * batch_size // (groups.shape[1] * grouped.shape[1]))
    similarities = []
    for chunk_groups, chunk_vectors in zip(groups.split(chunk_size), vectors.split(chunk_size), strict=True):
        candidates = grouped.index_select(0, chunk_groups.flatten()).view(len(chunk_groups), -1, augmented.shape[1])
        similarities.append(torch.bmm(chunk_vectors[:, None], candidates.mT)[:, 0])
    return torch.cat(similarities)


def _select_highest(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.topk(min(count, values.shape[1]), sorted=False).indices


def _list_members(groups: torch.Tensor, group_size: int) -> torch.Tensor:
    return (group_size * groups[:, :, None] + torch.arange(group_size, device=groups.device)).flatten(1)
