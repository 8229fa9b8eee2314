"""Prefetching of scattered rows of a memory-mapped file, which may be far larger than memory."""

import mmap

import numpy as np

_WARM_BATCH_COUNT = 16  # After this many batches without a disk read, the file is assumed to be cached.
_MAX_REQUEST_BYTES = 1 << 17  # The kernel ignores the rest of a longer request.


class ReadAhead:
    """Request all rows of a future batch at once, so that their disk reads overlap.

    It does nothing for an array in memory, or on a system without `madvise`.
    """

    def __init__(self, store: np.ndarray) -> None:
        self.store = np.asarray(store)
        can_advise = isinstance(store.base, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED")
        self.mapping: mmap.mmap | None = store.base if can_advise else None  # type: ignore[assignment]
        self.offset = getattr(store, "offset", 0) % mmap.ALLOCATIONGRANULARITY
        self.read_block_count = 0
        self.cached_batch_count = 0

    def prefetch_rows(self, rows: np.ndarray) -> None:
        """Ask the kernel to read `rows`, unless recent batches came from the page cache."""
        if self.mapping is None or self._is_cached():
            return
        rows = np.unique(rows).astype(np.int64)
        row_bytes = self.store[0].nbytes
        gaps = np.flatnonzero(np.diff(rows) > 1)
        starts = (self.offset + row_bytes * rows[np.r_[0, gaps + 1]]) // mmap.PAGESIZE * mmap.PAGESIZE
        ends = self.offset + row_bytes * (rows[np.r_[gaps, -1]] + 1)
        for range_start, range_end in zip(starts.tolist(), ends.tolist(), strict=True):
            for start in range(range_start, range_end, _MAX_REQUEST_BYTES):
                self.mapping.madvise(mmap.MADV_WILLNEED, start, min(_MAX_REQUEST_BYTES, range_end - start))

    def _is_cached(self) -> bool:
        import resource  # It exists on every system that has `madvise`, but not on Windows.

        read_block_count = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self.cached_batch_count = self.cached_batch_count + 1 if read_block_count == self.read_block_count else 0
        self.read_block_count = read_block_count
        return self.cached_batch_count > _WARM_BATCH_COUNT
