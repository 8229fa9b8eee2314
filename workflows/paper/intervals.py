"""Means over seeds, with their confidence intervals and paired tests."""

import numpy as np
import pandas as pd
from fitting import BALANCED_SUFFIX
from scipy import stats


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Summarize test accuracy in percent, with 95% t intervals.

    Each row is paired by seed with SCBD under the same selection or, if it has the balancing sampler, with the same
    method without it. `p_holm` corrects for all the tests of the table.
    """
    selections = results["selection"].where(results["selection"] != "fixed", results["alpha"].map("fixed {:g}".format))
    groups = {key: group.set_index("seed") for key, group in results.groupby([selections, "method"], sort=False)}
    rows = []
    for (selection, method), group in groups.items():
        accuracy = 100 * group["test_accuracy"]
        row = {
            "selection": selection,
            "method": method,
            "alpha": group["alpha"].mode()[0],
            "seeds": len(group),
            "validation": 100 * group["val_accuracy"].mean(),
            "test": accuracy.mean(),
            "sd": accuracy.std(),
            "interval": _compute_half_width(accuracy),
        }
        reference = method.removesuffix(BALANCED_SUFFIX) if method.endswith(BALANCED_SUFFIX) else "scbd"
        if reference != method and (selection, reference) in groups:
            differences = accuracy - 100 * groups[selection, reference]["test_accuracy"]
            row["against"] = reference
            row["gap"] = differences.mean()
            row["gap_interval"] = _compute_half_width(differences)
            row["p"] = stats.ttest_1samp(differences, 0).pvalue if differences.std() > 0 else np.nan
        rows.append(row)
    table = pd.DataFrame(rows).sort_values("selection", kind="stable", ignore_index=True)
    if "p" in table:
        sorted_p_values = table["p"].dropna().sort_values()
        table["p_holm"] = (sorted_p_values * np.arange(len(sorted_p_values), 0, -1)).cummax().clip(upper=1)
    return table


def _compute_half_width(values: pd.Series) -> float:
    return stats.t.ppf(0.975, len(values) - 1) * values.sem()
