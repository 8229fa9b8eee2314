"""Messages and progress bars, both on standard error."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
log = logging.getLogger("opscorrect")

_MIN_SCALED_TOTAL = 10_000
_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 10
_THREAD_COUNT = 4


def is_main_rank() -> bool:
    """Test whether this process logs. Under torchrun, only the first rank does."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0, delay: float = 0.5) -> tqdm:
    """Create a bar that appears after `delay` seconds, and that is updated less often in a log file."""
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total >= _MIN_SCALED_TOTAL,
        delay=delay,
        mininterval=_TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS,
        smoothing=0.1,
        disable=not is_main_rank() or "TQDM_DISABLE" in os.environ,
    )


def map_in_threads(description: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply the I/O-bound `function` to each of `items` in threads, with a progress bar that counts files."""
    results = []
    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        with create_progress_bar(description, len(items), "files") as bar:
            for result in pool.map(function, items):
                results.append(result)
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return results
