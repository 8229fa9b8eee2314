"""Find the negative controls among the targets."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from opscorrect.errors import InputError, format_names

_SEPARATOR = r"[-_. ]"
_GUIDE_PREFIX = rf"((sg|si|sh|g)?{_SEPARATOR}?)"
_GUIDE_SUFFIX = rf"({_SEPARATOR}*(\d+|(sg|sgrna|g|grna|guide){_SEPARATOR}?\d*)|{_SEPARATOR}[acgt]{{8,}})*"
_NEGATIVE_CONTROL = re.compile(
    rf"(?!.*pos(itive|con|{_SEPARATOR}|$)){_GUIDE_PREFIX}("
    rf"((control|ctrl){_SEPARATOR}?)?(non?{_SEPARATOR}?target|neg(ative)?{_SEPARATOR}?(control|ctrl|con\b)).*"
    rf"|(control|ctrl){_SEPARATOR}?(neg(ative)?|ntc?){_GUIDE_SUFFIX}"
    rf"|(no_site|no_current|one_intergenic_site|one_non-gene_site){_GUIDE_SUFFIX}"  # The Broad Institute's libraries.
    rf"|ntc\d*({_SEPARATOR}.*)?"
    rf"|nt((?={_SEPARATOR}|g|sg){_GUIDE_SUFFIX})?)",  # NTS, NT3 and NT5E are genes.
    re.IGNORECASE,
)
_UNSPECIFIED_CONTROL = re.compile(rf"{_GUIDE_PREFIX}control{_GUIDE_SUFFIX}", re.IGNORECASE)  # CTRL is a gene.


def find_controls(
    target: pd.Series, patterns: Sequence[str], *, required: bool = True, genes: pd.Series | None = None
) -> np.ndarray:
    """Mark the cells whose target is a negative control.

    Parameters
    ----------
    target
        The categorical target of each cell.
    patterns
        The names or globs of `--control`. Without any, only unambiguous names of negative controls match, such as
        `nontargeting_3` and `NTC`. A bare `control` matches if there is no such name; `control_PLK1` never does.
    required
        Whether a pattern that selects no cell is an error.
    genes
        The categorical gene of each cell, if `target` is another column, such as the barcode. A target is also a
        control if every cell of it that has a gene has a control gene.

    Returns
    -------
    A boolean for each cell.

    Raises
    ------
    InputError
        If `required` and a pattern selects no cell.
    """
    names = list(target.cat.categories)
    gene_names = [] if genes is None else list(genes.cat.categories)
    if not patterns:
        return _select_cells(target, genes, _match_default_names([*names, *gene_names]))
    is_control = np.zeros(len(target), bool)
    for pattern in patterns:
        matches = [
            name
            for name in (*names, *gene_names)
            if name == pattern or fnmatchcase(name.casefold(), pattern.casefold())
        ]
        is_match = _select_cells(target, genes, matches)
        if required and not is_match.any():
            raise InputError(
                f"--control {pattern} matches no target. Use one of the targets' names: {format_names(names, 12)}."
            )
        is_control |= is_match
    return is_control


def _match_default_names(names: list[str]) -> list[str]:
    """Select the names of negative controls. Beside those, a bare `control` may be a positive control."""
    negative_names = [name for name in names if _NEGATIVE_CONTROL.fullmatch(name)]
    return negative_names or [name for name in names if _UNSPECIFIED_CONTROL.fullmatch(name)]


def _select_cells(target: pd.Series, genes: pd.Series | None, control_names: list[str]) -> np.ndarray:
    is_control = target.isin(control_names).to_numpy()
    if genes is None:
        return is_control
    has_control_gene = genes.isin(control_names).to_numpy()
    has_other_gene = genes.notna().to_numpy() & ~has_control_gene
    codes = target.cat.codes.to_numpy()
    is_control_target = np.zeros(len(target.cat.categories) + 1, bool)
    is_control_target[codes[has_control_gene]] = True
    is_control_target[codes[has_other_gene]] = False
    is_control_target[-1] = False
    return is_control | is_control_target[codes]
