"""Object stores through fsspec: clear errors, and merged, concurrent reads.

Endpoints, credentials and retries are the driver's business. Failures raise `RemoteError`.
"""

import bisect
import collections
import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxdata._core.errors import FileAccessError, RemoteError
from jaxdata._core.source import FileVersion
from jaxdata._core.threads import concurrently

T = TypeVar("T")

PART_BYTES = 8 << 20
REQUESTS = 16
#: Files that are fetched at once.
DOWNLOADS = 8
_WORTH_LISTING = 8

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CREDENTIALS = {
    "s3fs": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, "
    "set FSSPEC_S3='{\"anon\": true}'",
    "gcsfs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}
_lock = threading.Lock()


class RemoteNotFoundError(RemoteError, FileNotFoundError):
    """The store has no such object."""


class RemotePermissionError(RemoteError, PermissionError):
    """Credentials are missing or were refused."""


class RemoteConnectionError(RemoteError, ConnectionError):
    """The store can't be reached, or keeps failing."""


class Span(NamedTuple):
    """Bytes of a file from `start`, and the memory that they are to fill."""

    path: str
    start: int
    into: memoryview


@functools.cache
def _filesystem(scheme: str, process: int) -> Any:
    """One client per process: a forked child can't use its parent's."""
    import fsspec

    try:
        driver = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        fix = f"Run `pip install {_DRIVERS[scheme]}`." if scheme in _DRIVERS else str(error)
        raise ImportError(f"{scheme}:// paths need a driver that isn't installed. {fix}") from error
    except ValueError:
        raise ValueError(f"No driver knows {scheme}:// paths. Use gs:// or s3://.") from None
    return driver(use_listings_cache=False, skip_instance_cache=True)


def _is_refusal(error: Exception) -> bool:
    """Drivers share no exception for this."""
    name = type(error).__name__
    return (
        isinstance(error, PermissionError)
        or "Credential" in name
        or name in ("RefreshError", "ProfileNotFound")
        or getattr(error, "code", None) in (401, 403)
        or str(error).startswith("Forbidden")
    )


def _is_rejection(error: Exception) -> bool:
    """Whether the request itself is at fault."""
    if isinstance(error, OSError):
        return error.errno in (errno.EINVAL, errno.ENOSPC)
    wrong_call = ValueError | TypeError | NotImplementedError | MemoryError
    return isinstance(error, wrong_call) or type(error).__name__ == "ParamValidationError"


def _request(path: str, call: Callable[[Any], T]) -> T:
    """`call(filesystem)`, with the driver's errors explained."""
    scheme = path.partition("://")[0]
    with _lock:
        filesystem = _filesystem(scheme, os.getpid())
    try:
        return call(filesystem)
    except FileNotFoundError as error:
        raise RemoteNotFoundError(errno.ENOENT, "No such object", path) from error
    except Exception as error:
        _filesystem.cache_clear()  # so that settings corrected in a notebook take effect
        reason = f"{type(error).__name__}: {error}"
        if _is_refusal(error):
            check = _CREDENTIALS.get(_DRIVERS.get(scheme, ""), "the driver's credentials")
            raise RemotePermissionError(
                f"{path}: credentials are missing or were refused ({reason}). Check {check}."
            ) from error
        if _is_rejection(error):
            raise RemoteError(f"{path}: the request was rejected ({reason}).") from error
        raise RemoteConnectionError(
            f"{path}: gave up ({reason}). Check the network and the store's endpoint."
        ) from error


def kind(path: str) -> str | None:
    """Whether the path is a "file" or a "directory", or None."""
    try:
        return _request(path, lambda fs: fs.info(path))["type"]
    except FileNotFoundError:
        return None


def _entries(folder: str) -> dict[str, dict[str, Any]]:
    found = _request(folder, lambda fs: fs.ls(folder, detail=True))
    own = folder.partition("://")[2].strip("/")  # consoles mark a folder with an empty object
    return {
        name.rpartition("/")[2]: entry
        for entry in found
        if (name := entry["name"].strip("/")) != own
    }


def list_dir(path: str) -> list[str]:
    """The names in a folder."""
    return list(_entries(path))


def glob(pattern: str) -> list[str]:
    """The URLs that match."""
    scheme, hidden = pattern.partition("://")[0], pattern.rpartition("/")[2].startswith(".")
    try:
        found = _request(pattern, lambda fs: fs.glob(pattern))
    except FileNotFoundError:
        return []
    shown = (name for name in found if hidden or not name.rpartition("/")[2].startswith("."))
    return [f"{scheme}://{name.strip('/')}" for name in shown]


def _file_version(path: str, entry: dict[str, Any]) -> FileVersion:
    if entry["type"] == "directory":
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", path)
    # Times come last: a listing and a single look-up round them differently.
    keys = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")
    version = next((entry[key] for key in keys if entry.get(key)), "")
    return FileVersion(path, int(entry["size"]), str(version).strip('"'))


def file_version(path: str) -> FileVersion:
    """An object's size and version."""
    return _file_version(path, _request(path, lambda fs: fs.info(path)))


def file_versions(paths: Sequence[str]) -> dict[str, FileVersion]:
    """`file_version` of each path, from a listing where many share a folder."""
    found: dict[str, dict[str, Any]] = {}
    for folder, count in collections.Counter(path.rpartition("/")[0] for path in paths).items():
        if count >= _WORTH_LISTING:
            # Some buckets allow reading but not listing.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                found |= {f"{folder}/{name}": entry for name, entry in _entries(folder).items()}
    rest = [path for path in paths if path not in found]
    asked = dict(zip(rest, concurrently(file_version, rest, REQUESTS), strict=True))
    return {path: asked.get(path) or _file_version(path, found[path]) for path in paths}


def read_bytes(path: str) -> bytes:
    """A whole object."""
    return _request(path, lambda fs: fs.cat_file(path))


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes that the object is known to have."""
    if start == stop:
        return b""
    data = _request(path, lambda fs: fs.cat_file(path, start=start, end=stop))
    if len(data) != stop - start:
        raise FileAccessError(
            f"{path}: asked for {stop - start:,} bytes at byte {start} and got {len(data):,}. "
            "The file has changed since it was opened; open the dataset again.",
            path=path,
        )
    return data


def fill(spans: Sequence[Span], gap: int) -> None:
    """Fetch spans. Those up to `gap` bytes apart share a request."""
    from fsspec.utils import merge_offset_ranges

    parts = [
        Span(path, start + at, into[at : at + PART_BYTES])
        for path, start, into in spans
        for at in range(0, len(into), PART_BYTES)
    ]
    parts.sort(key=lambda part: (part.path, part.start, len(part.into)))
    ranges = [(path, start, start + len(into)) for path, start, into in parts]
    paths, starts, stops = map(list, zip(*ranges, strict=True))

    def fetch(request: tuple[str, int, int]) -> None:
        path, first, last = request
        data = memoryview(read_range(*request))
        low, high = (bisect.bisect(ranges, (path, at)) for at in (first, last))
        for _, start, into in parts[low:high]:
            if start + len(into) <= last:  # spans overlap if a file is listed twice
                into[:] = data[start - first : start - first + len(into)]

    merged = merge_offset_ranges(paths, starts, stops, max_gap=gap, max_block=PART_BYTES)
    concurrently(fetch, list(zip(*merged, strict=True)), REQUESTS)


def put(local: str, path: str) -> None:
    """Upload a file. The object appears whole or not at all."""
    _request(path, lambda fs: fs.put_file(local, path))


def move(source: str, target: str) -> None:
    """Copy, then delete: as two requests, each is safe to repeat."""
    _request(source, lambda fs: fs.cp_file(source, target))
    remove(source)


def remove(path: str) -> None:
    """Delete an object, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        _request(path, lambda fs: fs.rm_file(path))
