"""Decode text files, which may be compressed."""

import unicodedata
from pathlib import Path

import pyarrow as pa
from charset_normalizer import from_bytes

BLOCK_SIZE = 1 << 20
_ENCODINGS = ["utf_16", "utf_8", "cp1252"]  # In order of preference.
_NON_ASCII_BYTES = bytes(range(128, 256))


def _choose_encoding(content: bytes) -> str:
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False)
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def _trim_partial_character(block: bytes) -> bytes:
    return block.rstrip(_NON_ASCII_BYTES) if len(block) == BLOCK_SIZE else block


def find_encoding(path: Path) -> str:
    """Return the encoding of a file of any size, as its first block that is not ASCII shows it."""
    with pa.input_stream(path, compression="detect") as stream:
        blocks = iter(lambda: stream.read(BLOCK_SIZE), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
    return _choose_encoding(_trim_partial_character(block))


def read_text(path: Path, *, first_block_only: bool = False) -> str:
    """Read a UTF-8, UTF-16 or Windows-1252 file, or only its first `BLOCK_SIZE` bytes."""
    with pa.input_stream(path, compression="detect") as stream:
        content = _trim_partial_character(stream.read(BLOCK_SIZE)) if first_block_only else stream.read()
    return unicodedata.normalize("NFC", content.decode(_choose_encoding(content))).removeprefix("\N{BYTE ORDER MARK}")
