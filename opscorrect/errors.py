"""Exception types, and helpers that format their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_CAUSE_LENGTH = 300


class OpscorrectError(Exception):
    """Base class of the errors whose message names a cause and an action."""


class InputError(OpscorrectError, ValueError):
    """The input files or the options are invalid."""


class UndefinedScore(InputError):
    """A score has no value on these data."""


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names for a message, and count the rest."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return (", ".join(texts[:max_count]) or "none") + suffix


@contextmanager
def wrap_read_errors(
    path: object, hint: str = "Repair or replace it, then run the same command again."
) -> Iterator[None]:
    """Convert any exception of a decoder to an `InputError` that names `path`. Decoders share no exception class."""
    try:
        yield
    except (OpscorrectError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH] or type(error).__name__
        raise InputError(f"Cannot read {path}: {cause}. {hint}") from error
