import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist

from opscorrect.stats.grouped import average_by_group
from opscorrect.stats.neighbors import find_nearest_neighbors


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_average_by_group_matches_pandas_and_omits_unlabeled_rows(convert):
    rng = np.random.default_rng(0)
    groups = rng.integers(-1, 6, 200)
    values = rng.normal(size=(200, 3)).astype(np.float32)
    values[groups < 0] = np.nan
    means = average_by_group(convert(values), convert(groups), 7)
    assert type(means) is type(convert(values))
    expected = pd.DataFrame(values, dtype=float).groupby(groups).mean().reindex(range(7), fill_value=0)
    np.testing.assert_allclose(np.asarray(means), expected, atol=1e-12)


@pytest.mark.parametrize("point_count", [32, 257, 9001])
def test_nearest_neighbors_match_exhaustive_search_on_sorted_points(point_count):
    rng = np.random.default_rng(0)
    points = 50 + rng.normal(size=(point_count, 3))
    points = points[np.argsort(points[:, 0])]
    queries = rng.integers(0, point_count, 100)
    distances = cdist(points[queries], points)
    neighbor_distances = np.take_along_axis(distances, find_nearest_neighbors(points, queries, 30), 1)
    np.testing.assert_allclose(np.sort(neighbor_distances), np.sort(distances)[:, 1:31], atol=1e-4)
