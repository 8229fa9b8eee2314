from pathlib import Path

import pandas as pd
import pytest

import opscorrect as oc
from opscorrect.cells.query import evaluate_query
from opscorrect.io.tables import normalize_dtypes

CELLS = normalize_dtypes(
    pd.DataFrame(
        {
            "plate": ["1", "1", "3", "3b"],
            "well": ["A1", "B2", "A1", "B2"],
            "tile": ["1", "2", "10", "2"],
            "gene": ["MYC", "nontargeting", None, "KRAS"],
            "y": [10.0, 70.0, 30.0, 90.0],
            "hours": [24, 24, 48, 48],
        }
    )
)


@pytest.mark.parametrize(
    ("query", "expected_rows"),
    [
        ("plate != 3", [0, 1, 3]),
        ("plate == '001'", [0, 1]),
        ("plate in [1.0, '3b']", [0, 1, 3]),
        ("well != 'A01'", [1, 3]),
        ("'r01c01' == well", [0, 2]),
        ("~well.isin(['b02'])", [0, 2]),
        ("well not in ('A/1',) and tile == '02'", [1, 3]),
        ("tile > 2", [2]),
        ("tile != 1 & tile < 5", [1, 3]),
        ("`Row` < 20 | gene.isin(['KRAS'])", [0, 3]),
        ("not gene.str.startswith('non')", [0, 2, 3]),
        ("gene.str.contains('(my|kr)', case=False)", [0, 3]),
        ("gene.notna() and y.between(50, 80)", [1]),
        ("hours == '48'", [2, 3]),
        ("hours != 0", [0, 1, 2, 3]),
    ],
)
def test_evaluate_query_selects_expected_rows(query, expected_rows):
    assert list(CELLS.index[evaluate_query(CELLS, query, {"y": "row"})]) == expected_rows


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("well != 'C3'", "'C3' matches no cell.*A1, B2"),
        ("plate not in [1, 4]", "4 matches no cell"),
        ("gene != 'myc'", "'myc' matches no cell"),
        ("hours != 36", "36 matches no cell"),
        ("~gene.str.startswith('NTC')", "matches no cell"),
        ("gene.str.contains('(')", "invalid regular expression"),
        ("plate > 1", "true or false"),
        ("y + 1", "true or false"),
        ("y > 999", "keeps no cell"),
        ("area > 1", "column area"),
        ("y >", "not an expression"),
        ("(y > 1", "not an expression"),
        ("@pd", "not an expression"),
        ("y.to_csv('written')", "not supported"),
        ("y.__class__", "not supported"),
    ],
)
def test_evaluate_query_refuses_with_cause(query, cause):
    with pytest.raises(oc.InputError, match=cause):
        evaluate_query(CELLS, query, {})
    assert not Path("written").exists()
