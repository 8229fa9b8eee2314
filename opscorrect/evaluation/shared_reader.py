"""One pass over a matrix, whose blocks go to every accumulator that has been registered."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from opscorrect.errors import InputError
from opscorrect.io.h5ad_reader import iter_indexed_blocks


class Accumulator(Protocol):
    def add_block(self, rows: slice | np.ndarray, block: np.ndarray) -> None: ...


AccumulatorType = TypeVar("AccumulatorType", bound=Accumulator)


class SharedReader:
    """Reads `matrix` in blocks. An accumulator is identified by its factory, and is kept only after a complete pass."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self._factories: list[Callable[[], Accumulator]] = []
        self._results: dict[Callable[[], Accumulator], Any] = {}

    def register_factory(self, factory: Callable[[], Accumulator]) -> None:
        """Fill an accumulator of `factory` during the next pass. If `factory` raises `InputError`, it is skipped."""
        self._factories.append(factory)

    def get_result(self, factory: Callable[[], AccumulatorType]) -> AccumulatorType:
        """Return the filled accumulator of `factory`. The matrix is read unless an earlier pass filled it."""
        if factory not in self._results:
            deque(self._fill_accumulators({factory: factory()}), 0)
        return self._results[factory]

    def pop_result(self, factory: Callable[[], AccumulatorType]) -> AccumulatorType:
        """Return the result of `get_result`, and release it."""
        self.get_result(factory)
        return self._results.pop(factory)

    def iter_blocks(self) -> Iterator[np.ndarray]:
        """Yield the blocks in storage order, and fill the registered accumulators from them."""
        return self._fill_accumulators({})

    def _fill_accumulators(self, accumulators: dict[Callable[[], Accumulator], Accumulator]) -> Iterator[np.ndarray]:
        for factory in self._factories:
            if factory not in accumulators:
                with suppress(InputError):
                    accumulators[factory] = factory()
        for rows, block in iter_indexed_blocks(self.matrix):
            for accumulator in accumulators.values():
                accumulator.add_block(rows, block)
            yield block
        self._factories.clear()
        self._results |= accumulators


class RowSample:
    """An accumulator of the `values` of the sorted `rows` of a matrix."""

    def __init__(self, rows: np.ndarray, row_count: int) -> None:
        self.rows = rows
        self.values = np.empty(0)
        self._is_sampled = np.zeros(row_count, bool)
        self._is_sampled[rows] = True

    def add_block(self, rows: slice | np.ndarray, block: np.ndarray) -> None:
        if self.values.ndim == 1:
            self.values = np.empty((len(self.rows), block.shape[1]), block.dtype)
        offsets = np.flatnonzero(self._is_sampled[rows])
        sampled_rows = rows.start + offsets if isinstance(rows, slice) else rows[offsets]
        self.values[np.searchsorted(self.rows, sampled_rows)] = block[offsets]
