"""Reading from object stores and web servers: anonymous access, retries, and the meaning of status 403."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import cache
from http import HTTPStatus
from typing import Any, TypeVar

import fsspec
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from opscorrect.errors import InputError, OpscorrectError

RETRY_DELAYS = (0.25, 0.5, 1, 2, 4, 8)
"""Seconds to wait before each repetition of a failed request."""
ACCESS_HINT = "Check the address. For a public bucket pass --anonymous; for a private one, set its credentials."
_S3_PROTOCOLS = ("s3", "s3a")
_GCS_PROTOCOLS = ("gs", "gcs")

T = TypeVar("T")


@cache
def _open_filesystem(protocol: str, anonymous: bool) -> fsspec.AbstractFileSystem:
    options: dict[str, Any] = {"use_listings_cache": False}
    if protocol in _S3_PROTOCOLS:
        # With more than one connection for each object, s3fs sends a HEAD request before every GET.
        options["max_concurrency"] = 1
    if anonymous and protocol in _S3_PROTOCOLS:
        options["anon"] = True
    if anonymous and protocol in _GCS_PROTOCOLS:
        options["token"] = "anon"
    try:
        return fsspec.filesystem(protocol, **options)
    except ImportError as error:
        raise InputError(
            f"Reading {protocol}:// addresses needs a package that is not installed ({error}). "
            "For S3 and Google Cloud Storage, run: pip install 'opscorrect[cloud]'"
        ) from error
    except ValueError as error:
        raise InputError(f"Cannot open {protocol}:// addresses: {error}. Check --plates.") from error


def _get_status(error: Exception) -> int | None:
    """Return the HTTP status of a failed request. Each file system reports it in a different way."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return HTTPStatus.FORBIDDEN
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def send_request(url: str, anonymous: bool, request: Callable[[fsspec.AbstractFileSystem, str], T]) -> T:
    """Call `request(filesystem, url)`, and repeat it after a transient failure.

    Parameters
    ----------
    url
        The address of an object or a prefix.
    anonymous
        Whether to send no credentials. S3 is also read anonymously if the machine has none.
    request
        The operation.

    Returns
    -------
    object
        The result of `request`.

    Raises
    ------
    FileNotFoundError
        If the object does not exist.
    PermissionError
        If access is denied. A bucket that cannot be listed answers in this way for an absent object too.
    OpscorrectError
        If every attempt fails.
    """
    protocol = url.partition("://")[0]
    delays = iter(RETRY_DELAYS)
    while True:
        filesystem = _open_filesystem(protocol, anonymous)
        try:
            return request(filesystem, url)
        except Exception as error:
            status = _get_status(error)
            if type(error).__name__ == "NoCredentialsError" and not anonymous:
                anonymous = True
                continue
            if status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(url) from error
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise PermissionError(f"access is denied ({status})") from error
            delay = next(delays, None)
            if delay is None:
                raise OpscorrectError(
                    f"The server did not deliver {url} in {len(RETRY_DELAYS) + 1} attempts: "
                    f"{str(error) or type(error).__name__}. Check the connection, then run the same command again; "
                    "finished tiles are kept."
                ) from error
            time.sleep(delay)


def read_object(url: str, anonymous: bool, start: int | None = None, end: int | None = None) -> bytes:
    """Return the bytes `[start:end]` of an object. Errors are those of `send_request`."""
    return send_request(url, anonymous, lambda system, path: system.cat_file(path, start=start, end=end))


class RemoteArrayStore(Store):
    """A read-only Zarr store for the array at `url`, which fetches each chunk with one request."""

    supports_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(self, url: str, anonymous: bool) -> None:
        super().__init__(read_only=True)
        self.url = url
        self.anonymous = anonymous
        self._metadata_key: str | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteArrayStore) and other.url == self.url

    def read_key(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return the bytes `[start:end]` of `key`, or None if it is absent."""
        is_metadata = key in ("zarr.json", ".zarray", ".zattrs")
        try:
            content = read_object(f"{self.url}/{key}", self.anonymous, start, end)
        except FileNotFoundError:
            return None
        except PermissionError:
            # An absent chunk reads as zeros, so it must be told from credentials that have expired.
            if self._metadata_key and not is_metadata:
                self._check_access(self._metadata_key)
            return None
        if is_metadata:
            self._metadata_key = key
        return content

    def _check_access(self, key: str) -> None:
        try:
            read_object(f"{self.url}/{key}", self.anonymous)
        except PermissionError as error:
            raise OpscorrectError(
                f"Access to {self.url} was withdrawn while it was being read. Renew the credentials, then run the "
                "same command again; finished tiles are kept."
            ) from error

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if byte_range is None:
            start, end = None, None
        elif isinstance(byte_range, RangeByteRequest):
            start, end = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start, end = byte_range.offset, None
        else:
            start, end = -byte_range.suffix, None
        content = await asyncio.to_thread(self.read_key, key, start, end)
        if content is None:
            return None
        # A web server may ignore the range and send the whole object.
        if start is not None and (start < 0 or (end is not None and len(content) > end - start)):
            content = content[start:end]
        return prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.read_key, key, 0, 1) is not None

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError
