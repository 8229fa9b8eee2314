"""Runs the extraction of blocks on this machine's threads, or on the workers of a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from dask.system import CPU_COUNT

from opscorrect.datasets.extraction import Block, CropBatch, extract_crops
from opscorrect.errors import InputError, OpscorrectError
from opscorrect.progress import log

CONNECTION_TIMEOUT = 10
"""Seconds."""
_MIN_PENDING_COUNT = 32
_MAX_PENDING_COUNT = 256


def _extract_block(block: Block) -> list[CropBatch]:
    return list(extract_crops(block))


@contextmanager
def open_extractor(scheduler: str | None) -> Iterator[tuple[Callable[[Block], Iterable[CropBatch]], int]]:
    """Yield a function that extracts a block's crops, and the number of blocks to run concurrently.

    Workers send their crops back. Only this process writes, so a worker that dies leaves nothing half written.

    Parameters
    ----------
    scheduler
        The address of a Dask scheduler, or None for this machine.

    Raises
    ------
    InputError
        If no scheduler answers at that address.
    """
    if scheduler is None:
        yield extract_crops, CPU_COUNT
        return
    from distributed import Client, KilledWorker

    try:
        client = Client(scheduler, timeout=CONNECTION_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at --scheduler {scheduler}. Start one, or leave the option out."
        ) from error

    def extract_remotely(block: Block) -> list[CropBatch]:
        try:
            return list(client.submit(_extract_block, block, pure=False).result())
        except KilledWorker as error:
            raise OpscorrectError(
                f"Workers keep dying on {block.image.path}. Give them more memory, and run the same command again."
            ) from error

    with client:
        if not client.nthreads():
            log.info(f"Waiting for a worker to join {scheduler}.")
            client.wait_for_workers(1)
        thread_count = sum(client.nthreads().values())
        yield extract_remotely, min(_MAX_PENDING_COUNT, max(_MIN_PENDING_COUNT, 2 * thread_count))
