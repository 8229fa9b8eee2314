"""Record why a row is left out, or why an embedded cell is kept out of training and profiles."""

import numpy as np
import pandas as pd

from opscorrect.keys import ROLES

LEFT_OUT = ("query", "missing_image", "no_centre", "outside_image", "repeated_row", "blank", "not_finite")
QC = ("two_genes", "tile_overlap", "tile_edge", "partly_blank", "not_in_keep_list", "no_environment", "mostly_missing")


class ExclusionReasons:
    """At most one reason for each row: the first that it is marked with.

    Parameters
    ----------
    names
        The possible reasons.
    rows
        The number of rows, or a categorical column of earlier reasons.
    """

    def __init__(self, names: tuple[str, ...], rows: int | pd.Series) -> None:
        self.names = ("", *names)
        self.codes = (
            np.zeros(rows, np.int8)
            if isinstance(rows, int)
            else rows.cat.set_categories(self.names).cat.codes.to_numpy().clip(0)
        )

    @property
    def is_included(self) -> np.ndarray:
        return self.codes == 0

    def mark_rows(self, name: str, rows: np.ndarray) -> None:
        """Give the reason `name` to the rows of the mask `rows` that have none yet."""
        self.codes[rows & self.is_included] = self.names.index(name)

    def to_categorical(self) -> pd.Categorical:
        """Return each row's reason, which is the empty string where there is none."""
        return pd.Categorical.from_codes(self.codes, pd.Index(self.names, dtype=object))

    def list_excluded_rows(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the roles and the `reason` of the rows of `cells` that have one."""
        marked = cells.loc[~self.is_included, [role for role in ROLES if role in cells]]
        return marked.assign(reason=self.to_categorical()[~self.is_included])

    def format_counts(self) -> str:
        """Count the rows by reason, as text."""
        return count_reasons(pd.Series(self.to_categorical()))


def count_reasons(reasons: pd.Series) -> str:
    """Count the values of a column of reasons, as text."""
    counts = reasons[reasons != ""].value_counts()
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"
