from itertools import combinations, product

import numpy as np
import pytest

from opscorrect.hits.permutation import permute_replicates


@pytest.mark.parametrize("stratum_count", [1, 2])
@pytest.mark.parametrize(("enumeration_limit", "tolerance"), [(0, 0.2), (1000, 1e-9)])
def test_permutation_p_values_match_a_direct_count(stratum_count, enumeration_limit, tolerance, monkeypatch):
    monkeypatch.setattr("opscorrect.hits.permutation.MAX_ENUMERATED_SET_COUNT", enumeration_limit)
    rng = np.random.default_rng(0)
    null = rng.normal(size=(14, 5))
    genes = rng.normal(size=(6, 3, 5)) + np.linspace(0, 1.2, 6)[:, None, None]
    strata = np.arange(17) % stratum_count
    p_values = permute_replicates(genes, strata[:3], null, strata[3:], 0.5, 100_000, rng)
    members = [np.flatnonzero(strata == stratum) for stratum in range(stratum_count)]
    subsets = [sum(parts, ()) for parts in product(*(combinations(rows, np.sum(rows < 3)) for rows in members))]
    for gene, p_value in zip(genes, p_values, strict=True):
        pool = np.vstack([gene, null])
        for rows in members:
            pool[rows] -= pool[rows].mean(0)
        statistics = np.array(
            [
                2 * sum(pool[i] @ pool[j] for i, j in combinations(subset, 2)) / (np.sum(pool[list(subset)] ** 2) + 1.5)
                for subset in subsets
            ]
        )
        assert p_value == pytest.approx(np.mean(statistics >= statistics[0] - 1e-9), rel=tolerance)
