"""Find the columns whose differences correction would remove, because they vary only between environments."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from opscorrect.cells.design import merge_control_targets
from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.cells.roles import RESERVED
from opscorrect.io.delimited import split_words

_MAX_SAMPLE_SIZE = 500_000
_MIN_FILLED_FRACTION = 0.5  # Of an environment's cells. A sparser column describes cells, not environments.

# These expressions are searched in the output of `split_words`.
_BIOLOGICAL_NAME = re.compile(
    r"_(treat[a-z]*|drug|compound|cpd|pert[a-z]*|dose|dosage|conc[a-z]*|condition|stim[a-z]*|ligand|cytokine|medium"
    r"|media|line|cellline|clone|genotype|strain|donor|patient|subject|tissue|disease|virus|infect[a-z]*|moi|arm"
    r"|timepoint|time_point|hours?|days?|weeks?|passage|dox[a-z]*)s?_"
)
_BIOLOGICAL_VALUE = re.compile(r"_(dmso|vehicle|(un)?treated|drug|mock|(un)?stim(ulated)?|wt|wild_?type|ko)_")
_FILE_NAME = re.compile(r"_(path|file|folder|dir|directory|url|uri)(name|path)?s?_")
_TECHNICAL_NAME = re.compile(
    r"_(date|datetime|timestamp|(acquisition|imaging|scan)_time|batch|rep|replicate|run|lot|operator|user"
    r"|instrument|microscope|scope|imager|machine|camera|objective|magnification|binning|pixel_size|exposure_ms"
    r"|software|pipeline|version|(sub_?)?library|(sub_?)?pool|plate_?map|layout"
    r"|qc|quality|focus|blur|illumination|snr|(mapping|mapped|assignment|call)_(rate|fraction|percent))s?_"
    r"|^_((metadata|image|assay|table|plate|well|site|tile|field|row|col|column|position|barcode|source|\d+)_)+"
    r"((name|id|uid|number|num|no|index|idx|x|y|z|\d+)_)*$"
)
_MEASUREMENT_NAME = re.compile(
    r"_(count|confluenc[ey]|mean|median|std|stdev|mad|(n|num|number|total)_(of_)?(cell|nuclei|object|read|site|tile))s?_"
    r"|_(cell|read)s_(per_)?(well|plate)_|^_ncells_$|^_cells_$"
    # CellProfiler's measurements of an image.
    r"|^_(image_)?(intensity|granularity|texture|correlation|threshold|area_occupied|align|crop|execution_time"
    r"|module_error|md_5|group_(index|number|length)|height|width|scaling|channel|frame|series|image_set)_"
)
_ID_NAME = re.compile(r"_(id|uid|uuid|barcode|serial|plate|well)_$")
_DATE_OR_PATH = re.compile(
    r"((19|20)\d\d([-_./]?)[01]\d\3[0-3]\d|[0-3]?\d[-./][0-3]?\d[-./](19|20)\d\d)([ T_][\d:.+Z-]+)?"
    r"|([A-Za-z]:\\|\\\\|/|\w+://).+|.+\.(tiff?|nd2|czi|zarr|png|csv|parquet|h5|hdf5?)",
    re.IGNORECASE,
)


def find_unnamed_columns(
    cell_table: pd.DataFrame, named_columns: Collection[str], conditioned: bool
) -> dict[str, list]:
    """Find the columns that vary only between environments, and that may describe biology.

    Parameters
    ----------
    cell_table
        Cells returned by `apply_design`.
    named_columns
        The columns that the user has named, which are skipped.
    conditioned
        Whether the `condition` column is in use. Differences between conditions are not removed.

    Returns
    -------
    The distinct values of each such column, in which a missing value counts as a value.
    """
    sample = cell_table.iloc[:: 1 + len(cell_table) // _MAX_SAMPLE_SIZE]
    env_codes = pd.factorize(sample["env"])[0]
    target_codes = pd.factorize(merge_control_targets(sample))[0]
    environments = sample.iloc[np.unique(env_codes, return_index=True)[1]].reset_index(drop=True)
    conditions = environments["condition"] if conditioned else np.zeros(len(environments))
    skipped_columns = {*RESERVED, *LOCATION_KEYS, *named_columns}
    columns = {}
    for name in sample.columns.difference(list(skipped_columns), sort=False):
        values = _get_environment_values(sample[name], env_codes)
        if values is None or values.groupby(conditions, observed=True).nunique(dropna=False).max() <= 1:
            continue
        if not _is_technical(name, values, environments["plate"]) and not _describes_target(sample[name], target_codes):
            columns[name] = list(values.unique())
    return columns


def _get_environment_values(column: pd.Series, env_codes: np.ndarray) -> pd.Series | None:
    """Return the column's value in each environment, or None if it varies within one."""
    groups = column.groupby(env_codes, observed=True)
    filled_fraction = groups.count() / groups.size()
    is_sparse = filled_fraction.between(0, _MIN_FILLED_FRACTION, inclusive="neither").any()
    return None if is_sparse or groups.nunique().max() > 1 else groups.first()


def _describes_target(column: pd.Series, target_codes: np.ndarray) -> bool:
    """Test whether the column is an annotation of the target, such as a gene family. Correction keeps those."""
    has_target = target_codes >= 0
    value_counts = column[has_target].groupby(target_codes[has_target], observed=True).nunique(dropna=False)
    return len(value_counts) > 1 and bool(value_counts.max() == 1)


def _is_technical(name: str, values: pd.Series, plates: pd.Series) -> bool:
    """Test whether a column with these values, one for each environment, is plainly technical."""
    words = split_words(name)
    texts = [str(value).removesuffix(".0") for value in values.dropna().unique()]
    if _FILE_NAME.search(words) or all(_DATE_OR_PATH.fullmatch(text) for text in texts):
        return True
    if _BIOLOGICAL_NAME.search(words) or any(_BIOLOGICAL_VALUE.search(split_words(text)) for text in texts):
        return False
    if _TECHNICAL_NAME.search(words) or (_MEASUREMENT_NAME.search(words) and values.dtype.kind in "fiu"):
        return True
    plate_pair_count = len(set(zip(plates, values.astype(str), strict=True)))
    is_one_to_one = len(texts) == len(values) or len(texts) == plates.nunique() == plate_pair_count
    return bool(_ID_NAME.search(words)) and is_one_to_one and all(re.search(r"\d", text) for text in texts)
