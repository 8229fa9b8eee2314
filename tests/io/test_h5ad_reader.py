import h5py
import numpy as np
import pytest

from opscorrect.io.h5ad_reader import take_rows


@pytest.mark.parametrize("chunks", [None, (16, 100)])
def test_take_rows_matches_indexing_for_dense_and_sparse_rows(chunks):
    values = np.random.default_rng(0).random((2500, 1000), np.float32)
    rows = np.r_[0:5, 5, 5, 40, 900, 1990:2010:2, 2499]
    with h5py.File("matrix.h5", "w") as file:
        matrix = file.create_dataset("X", data=values, chunks=chunks)
        np.testing.assert_array_equal(take_rows(matrix, rows), values[rows])
