"""Defers SIGTERM and SIGINT until the current step is finished and saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_PER_CHECKPOINT = 60
"""The maximum amount of work that SIGKILL can lose."""


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that tests whether a stop signal has arrived. The signal is raised again when the block ends."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
