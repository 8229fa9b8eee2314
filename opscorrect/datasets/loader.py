"""Transfer of batches of crops or feature rows from disk to the device."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from opscorrect.datasets.read_ahead import ReadAhead
from opscorrect.distributed import SINGLE_PROCESS, DistributedContext
from opscorrect.progress import create_progress_bar

T = TypeVar("T")
_PREFETCH_COUNT = 8
_CPU_BATCH_VALUE_COUNT = 256 * 4096
_GPU_BATCH_VALUE_COUNT = 4096 * 4096
_BATCH_SIZE_RANGE = (64, 4096)
_MAX_RESIDENT_FRACTION = 0.5  # Of the free GPU memory.


def _prefetch_items(items: Iterable[T]) -> Iterator[T]:
    """Yield the same items, each of which is produced `_PREFETCH_COUNT` items before it is consumed."""
    items = iter(items)
    queue = deque(islice(items, _PREFETCH_COUNT))
    while queue:
        queue.extend(islice(items, 1))
        yield queue.popleft()


def split_sample_shape(sample_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the channel count and side length of a crop or, for a row of a table, its column count and 0."""
    return sample_shape[0], sample_shape[1] if len(sample_shape) > 1 else 0


def concatenate_batches(batches: Iterable[list[Tensor]], row_count: int) -> np.ndarray:
    """Copy the single tensor of each of `batches` into one array of `row_count` rows on the host."""
    result = np.empty(0)
    start = 0
    with create_progress_bar("Measuring cells", row_count, "cells", delay=10) as progress_bar:
        for (batch,) in batches:
            values = batch.cpu().numpy()
            if start == 0:
                result = np.empty((row_count, *values.shape[1:]), values.dtype)
            result[start : start + len(values)] = values
            start += len(values)
            progress_bar.update(len(values))
    return result


class BatchLoader:
    """Load rows of `store` as float32 tensors on `device`. `store_rows` gives the row of each cell.

    With `reused`, a store that fits is copied to a GPU once. Any other store is prefetched from disk, and threads copy
    its batches to a GPU on a separate stream. Cell indices are always chosen on the host, so the host never waits.
    """

    def __init__(
        self,
        store: np.ndarray,
        store_rows: np.ndarray,
        device: torch.device,
        *,
        reused: bool = False,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.read_ahead = ReadAhead(store)
        self.store_rows = store_rows
        self.device = device
        self.ranks = ranks
        with warnings.catch_warnings(action="ignore"):  # torch warns that the store is read-only.
            tensor = torch.from_numpy(store)
        self.dtype = tensor.dtype
        # torch cannot index uint16 on every device, so those values are transferred as int16.
        self.store = tensor.view(torch.int16) if tensor.dtype == torch.uint16 else tensor
        self.input_shape = split_sample_shape(store.shape[1:])
        self.copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        value_count = _GPU_BATCH_VALUE_COUNT if self.copy_stream else _CPU_BATCH_VALUE_COUNT
        self.batch_size = int(np.clip(value_count // store[0].size, *_BATCH_SIZE_RANGE))
        self.resident_store: Tensor | None = None
        if self.copy_stream and reused and store.nbytes < _MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]:
            self.copy_store_to_device()

    @property
    def cell_count(self) -> int:
        return len(self.store_rows)

    def to_float_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(self.device)

    def to_index_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device)

    def copy_store_to_device(self) -> None:
        self.resident_store = self.store.to(self.device)

    def stream_batches(
        self, batches: Iterable[Tensor], select_cells: Callable[[Tensor], Tensor] = lambda batch: batch
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each index tensor of `batches` on the device, with the inputs of the cells `select_cells(batch)`."""

        def request_rows(batch: Tensor) -> tuple[Tensor, np.ndarray]:
            rows = self.store_rows[select_cells(batch).numpy()]
            if self.resident_store is None:
                self.read_ahead.prefetch_rows(rows)
            return batch, rows

        requests = _prefetch_items(map(request_rows, batches))
        if not self.copy_stream:
            yield from ((batch, self._decode_payload(self._read_payload(rows))) for batch, rows in requests)
            return
        with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
            for transfer in _prefetch_items(pool.submit(self._transfer_batch, *request) for request in requests):
                batch, payload, copy_event = transfer.result()
                compute_stream = torch.cuda.current_stream(self.device)
                compute_stream.wait_event(copy_event)
                batch.record_stream(compute_stream)
                payload.record_stream(compute_stream)
                yield batch, self._decode_payload(payload)

    def stream_padded_batches(self, cell_indices: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this rank's positions in `cell_indices`, and their inputs. Consecutive batches go to the ranks in turn.

        Every batch is padded to `batch_size` by repeating the last cell. Kernels then round identically, so the
        result for a cell does not depend on the other cells of its batch.
        """
        ranks = self.ranks
        starts = range(ranks.rank * batch_size, len(cell_indices) + ranks.rank * batch_size, batch_size * ranks.size)
        batches = (torch.arange(start, start + batch_size).clamp_(max=len(cell_indices) - 1) for start in starts)
        return self.stream_batches(batches, lambda positions: torch.from_numpy(cell_indices[positions.numpy()]))

    def map_tensors(
        self,
        function: Callable[[Tensor, Tensor], list[Tensor]],
        cell_indices: np.ndarray,
        batch_size: int | None = None,
    ) -> Iterator[list[Tensor]]:
        """Yield `function(inputs, positions in cell_indices)` for each batch, on the device of every rank."""
        remaining_count = len(cell_indices)
        for positions, inputs in self.stream_padded_batches(cell_indices, batch_size or self.batch_size):
            with torch.no_grad():
                outputs = [torch.cat(self.ranks.all_gather(output)) for output in function(inputs, positions)]
            yield [output[:remaining_count] for output in outputs]
            remaining_count -= len(outputs[0])

    def map_batches(
        self, function: Callable[[Tensor, Tensor], list[Tensor]], cell_indices: np.ndarray
    ) -> Iterator[list[np.ndarray]]:
        """Yield the outputs of `map_tensors` on the host."""
        for outputs in self.map_tensors(function, cell_indices):
            yield [output.cpu().numpy() for output in outputs]

    def collect_outputs(self, function: Callable[[Tensor, Tensor], Tensor], cell_indices: np.ndarray) -> np.ndarray:
        """Concatenate the single output of `function` over all batches, on the host."""
        batches = self.map_tensors(lambda *batch: [function(*batch)], cell_indices)
        return concatenate_batches(batches, len(cell_indices))

    def _read_payload(self, rows: np.ndarray) -> Tensor:
        """Return what must be transferred: the inputs or, if the store is on the device, their row indices."""
        indices = torch.from_numpy(rows.astype(np.int64))
        return self.store.index_select(0, indices) if self.resident_store is None else indices

    def _decode_payload(self, payload: Tensor) -> Tensor:
        values = payload if self.resident_store is None else self.resident_store[payload]
        return values.view(self.dtype).float()

    def _transfer_batch(self, batch: Tensor, rows: np.ndarray) -> tuple[Tensor, Tensor, torch.cuda.Event]:
        with torch.cuda.device(self.device), torch.cuda.stream(self.copy_stream):
            batch = batch.pin_memory().to(self.device, non_blocking=True)
            payload = self._read_payload(rows).pin_memory().to(self.device, non_blocking=True)
            return batch, payload, torch.cuda.current_stream().record_event()
