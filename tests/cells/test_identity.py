import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from opscorrect.cells.identity import hash_cell_ids, normalize_well_key


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.integers(1, 16), st.integers(1, 24))
def test_normalize_well_key_unifies_spellings(row, column):
    letter = chr(64 + row)
    spellings = [f"{letter}{column:02}", f"{letter.lower()}{column}", f"{letter}/{column}", f"r{row:02}c{column:02}"]
    assert set(map(normalize_well_key, spellings)) == {f"{letter}{column}"}


def test_hash_cell_ids_matches_stored_runs():
    cells = pd.DataFrame({"plate": "1", "well": "A01", "tile": "0", "label": [3, -1], "y": 1.5, "x": 2.0})
    expected = np.array([7160321967084456832, 12472056105655825860], np.uint64)
    np.testing.assert_array_equal(hash_cell_ids(cells), expected)
