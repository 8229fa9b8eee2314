import numpy as np
import pandas as pd
import pytest

from opscorrect.cells.leakage import check_label_leakage
from opscorrect.errors import InputError


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_leakage_check_matches_variance_ratios_near_its_thresholds(missing_fraction):
    rng = np.random.default_rng(0)
    gene = rng.integers(0, 40, 2000)
    noise_scales = np.geomspace(0.01, 3, 40)
    values = rng.normal(size=(40, 40))[gene] + noise_scales * rng.normal(size=(2000, 40))
    values = np.hstack([values, np.exp(4 * values), values.round(), values + 1e3 * (gene[:, None] == 0)])
    values[rng.random(values.shape) < missing_fraction] = np.nan
    table = pd.DataFrame(values)
    value_ratios, rank_ratios = (
        (frame - frame.groupby(gene).transform("mean")).var() / frame.var() for frame in (table, table.rank())
    )
    is_leaking = ((value_ratios < 1e-3) | (rank_ratios < 1e-2)).to_numpy()
    labels = pd.DataFrame({"gene": gene})
    check_label_leakage(values[:, ~is_leaking], list(map(str, table.columns[~is_leaking])), labels)
    for index in np.flatnonzero(is_leaking):
        with pytest.raises(InputError, match="leak only encodes the target"):
            check_label_leakage(values[:, [index]], ["leak"], labels)
