import os
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from opscorrect.datasets.loader import BatchLoader
from opscorrect.runs.recipes import choose_recipe
from opscorrect.training.memory import choose_batch_size, measure_bytes_per_cell


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
def test_loader_gives_same_crops_from_host_and_resident_store(dtype):
    store = np.random.default_rng(0).integers(0, 65536, (50, 2, 8, 8)).astype(dtype)
    store_rows = np.arange(50)[::-2]
    cells = torch.tensor([3, 0, 24, 3])
    loader = BatchLoader(store, store_rows, torch.device("cpu"))
    for _ in range(2):
        ((_, crops),) = loader.stream_batches([cells])
        np.testing.assert_array_equal(crops, store[store_rows][cells])
        loader.copy_store_to_device()


def test_threaded_transfer_keeps_order_and_synchronizes_streams(monkeypatch):
    """CUDA is mocked here; `tests/test_gpu.py` runs the real streams."""
    compute_stream = Mock()
    recorded_streams = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded_streams.append(stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: compute_stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    loader = BatchLoader(np.arange(1000, dtype=np.uint16).reshape(-1, 1, 1, 1), np.arange(1000), torch.device("cpu"))
    loader.copy_stream = Mock()
    cell_indices = np.random.default_rng(0).permutation(1000)
    for count, (positions, crops) in enumerate(loader.stream_padded_batches(cell_indices, 8), 1):
        np.testing.assert_array_equal(positions, np.arange(8 * count - 8, 8 * count))
        np.testing.assert_array_equal(crops.flatten(), cell_indices[positions])
        assert compute_stream.wait_event.call_count == count
        assert recorded_streams == [compute_stream] * 2 * count
    assert count == 125


def test_uncached_file_gives_first_and_last_rows():
    store = np.random.default_rng(0).integers(0, 65536, (3000, 3, 9, 9), dtype=np.uint16)
    with open("pixels.npy", "wb") as file:  # noqa: PTH123
        np.save(file, store)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader = BatchLoader(np.load("pixels.npy", mmap_mode="r"), np.arange(3000), torch.device("cpu"))
    assert loader.read_ahead.mapping is not None
    for cells, crops in loader.stream_batches([torch.tensor([2999, 0, 7, 7]), torch.arange(3000)]):
        np.testing.assert_array_equal(crops, store[cells])


def test_batch_size_shrinks_for_small_gpu():
    recipe = choose_recipe("default", 26_000_000, encoder="resnet18")
    small, large = (measure_bytes_per_cell(recipe, (4, size, size)) for size in (32, 96))
    assert 64 * 16 * 16 * 4 < small < 1e6
    assert large / small == pytest.approx(9, rel=0.15)
    assert [choose_batch_size(recipe, (4, 96, 96), gigabytes << 30) for gigabytes in (80, 16, 4)] == [2048, 512, 128]
