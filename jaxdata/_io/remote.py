"""Object stores and web servers through fsspec: clear errors, and merged, concurrent reads.

Endpoints, credentials and retries are the driver's business. Failures raise `RemoteError`.

Web servers have no such driver, so a failed or broken reply is asked for up to six times, with
growing pauses. An object that is replaced during a run raises `DataError`, unless it was downloaded
whole. One with no ETag, generation or time is downloaded on opening, and that copy is read.
"""

import collections
import contextlib
import errno
import functools
import glob as globbing
import hashlib
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdata._core.cache.temporary import scratch_folder
from jaxdata._core.errors import FileAccessError, RemoteError
from jaxdata._core.source import FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io.url import Url, is_http

PART_BYTES = 8 << 20
REQUESTS = 16
#: Files that are fetched at once.
DOWNLOADS = 8
_WORTH_LISTING = 8
_HTTP_ATTEMPTS = 6

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CREDENTIALS = {
    "s3fs": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, "
    "set FSSPEC_S3='{\"anon\": true}'",
    "gcsfs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}
# Times come last: a listing and a single look-up round them differently.
_VERSION_KEYS = ["generation", "ETag", "etag", "blob_id"]
_VERSION_KEYS += ["mtime", "LastModified", "last_modified", "Last-Modified", "created"]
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
    if is_http(f"{scheme}://"):
        # Quoting a URL anew would spoil its signature, and ranges count the bytes as stored.
        session = {"requote_redirect_url": False, "headers": {"Accept-Encoding": "identity"}}
        driver = functools.partial(driver, encoded=True, client_kwargs=session)
    return driver(use_listings_cache=False, skip_instance_cache=True)


def _explain(url: Url, error: BaseException) -> RemoteError:
    """A driver's error as one of ours. Drivers share no exceptions, so names and codes decide."""
    if is_http(url) and isinstance(error, FileNotFoundError):
        error = error.__cause__ or error  # fsspec calls every failed look-up a missing file
    name, status = type(error).__name__, getattr(error, "status" if is_http(url) else "code", None)
    reason = url.redact(f"{name}: {error}")
    if isinstance(error, FileNotFoundError) or status == 404:
        return RemoteNotFoundError(errno.ENOENT, "No such object", url)
    if (
        isinstance(error, PermissionError)
        or "Credential" in name
        or name in ("RefreshError", "ProfileNotFound")
        or status in (401, 403)
        or str(error).startswith("Forbidden")
    ):
        driver = _DRIVERS.get(url.partition("://")[0], "")
        check = _CREDENTIALS.get(driver, "the URL's password or signature")
        return RemotePermissionError(
            f"{url}: credentials are missing or were refused ({reason}). Check {check}."
        )
    if isinstance(error, OSError):
        rejected = error.errno in (errno.EINVAL, errno.ENOSPC)
    else:
        wrong_call = ValueError | TypeError | NotImplementedError | MemoryError
        rejected = isinstance(error, wrong_call) or name == "ParamValidationError"
    if rejected:
        return RemoteError(f"{url}: the request was rejected ({reason}).")
    return RemoteConnectionError(
        f"{url}: gave up ({reason}). Check the network and the store's endpoint."
    )


def request(path: str, method: str, *args: Any, **options: Any) -> Any:
    """Call a method of the path's fsspec file system. `args` stand in for the path, if given."""
    url = Url.of(path)
    with _lock:
        filesystem = _filesystem(url.partition("://")[0], os.getpid())

    def attempt() -> Any:
        try:
            return getattr(filesystem, method)(*(args or [url.full]), **options)
        except Exception as error:
            explained = _explain(url, error)
            if not isinstance(explained, FileNotFoundError):
                _filesystem.cache_clear()  # so that settings corrected in a notebook take effect
        raise explained  # out here, so that no traceback shows the driver's message

    if not is_http(url):
        return attempt()
    import tenacity  # the other drivers retry by themselves

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(RemoteConnectionError),
        stop=tenacity.stop_after_attempt(_HTTP_ATTEMPTS),
        wait=tenacity.wait_random_exponential(0.1),
        reraise=True,
    )(attempt)


def kind(path: str) -> str | None:
    """Whether the path is a "file" or a "directory", or None."""
    try:
        return request(path, "info")["type"]
    except FileNotFoundError:
        return None


def entries(folder: str) -> dict[str, dict[str, Any]]:
    """What the driver says of each name in a folder."""
    own = folder.partition("://")[2].strip("/")  # consoles mark a folder with an empty object
    found = {entry["name"].strip("/"): entry for entry in request(folder, "ls", detail=True)}
    return {name.rpartition("/")[2]: entry for name, entry in found.items() if name != own}


def glob(folder: str, pattern: str) -> list[str]:
    """The names below a folder that match. A subfolder's ends in "/"."""
    try:
        escaped = globbing.escape(Url.of(folder).full)
        found = request(folder, "glob", f"{escaped}/{pattern}", detail=True)
    except FileNotFoundError:
        return []
    start = len(request(folder, "_strip_protocol").rstrip("/")) + 1
    return [n[start:] if e["type"] == "file" else f"{n[start:]}/" for n, e in found.items()]


def file_version(path: str, entry: dict[str, Any] | None = None) -> FileVersion:
    """An object's size and version, from its entry in a listing or else by a request."""
    url = Url.of(path)
    if url.copy is None:
        entry = entry or request(url, "info")
        if entry["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "It is a folder, not a file", url)
        versions = [entry[key] for key in _VERSION_KEYS if entry.get(key)]
        if versions and entry["size"] is not None:
            return FileVersion(url, int(entry["size"]), str(versions[0]).strip('"'))
        url = _snapshot(url)
    return FileVersion(url, os.path.getsize(str(url.copy)), os.path.basename(str(url.copy)))


def _snapshot(url: Url) -> Url:
    """Download an object whose changes could not be noticed, and name the copy by its content."""
    download = scratch_folder() / "download"
    request(url, "get_file", url.full, str(download))
    with download.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    copied = Url.of(url.full)
    copied.copy = str(download.rename(download.with_name(checksum)))
    return copied


def file_versions(paths: Sequence[str]) -> list[FileVersion]:
    """`file_version` of each path, from a listing where many share a folder."""
    listed: dict[str, dict[str, Any]] = {}
    for folder, count in collections.Counter(path.rpartition("/")[0] for path in paths).items():
        if count >= _WORTH_LISTING and not is_http(folder):
            # Some buckets allow reading but not listing.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                listed |= {f"{folder}/{name}": entry for name, entry in entries(folder).items()}
    return concurrently(lambda path: file_version(path, listed.get(path)), paths, REQUESTS)


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes that the object is known to have."""
    if start == stop:
        return b""
    if copy := Url.of(path).copy:
        with open(copy, "rb") as file:
            file.seek(start)
            return file.read(stop - start)
    data = request(path, "cat_file", start=start, end=stop)
    if len(data) != stop - start:
        cause = "The file has changed since it was opened; open the dataset again."
        if len(data) > stop - start:
            cause = "The server ignores range requests. Download the file, and read the copy."
        raise FileAccessError(
            f"{path}: asked for {stop - start:,} bytes at byte {start} and got {len(data):,}. "
            f"{cause}",
            path=path,
        )
    return data


def fill(spans: Sequence[Span], gap: int) -> None:
    """Fetch spans. Those up to `gap` bytes apart share a request."""

    parts = [
        Span(path, start + at, into[at : at + PART_BYTES])
        for path, start, into in spans
        for at in range(0, len(into), PART_BYTES)
    ]
    # Spans may overlap, as when a file is listed twice. fsspec's merging then cuts some short.
    requests: list[list[Span]] = []
    last, first, end = "", 0, 0
    for part in sorted(parts, key=lambda part: part[:2]):
        stop = part.start + len(part.into)
        if part.path != last or part.start - end > gap or stop - first > PART_BYTES:
            requests.append([])
            last, first, end = part.path, part.start, stop
        requests[-1].append(part)
        end = max(end, stop)
    concurrently(_fetch, requests, REQUESTS)


def _fetch(spans: list[Span]) -> None:
    path, first, _ = spans[0]
    data = memoryview(read_range(path, first, max(start + len(into) for _, start, into in spans)))
    for _, start, into in spans:
        into[:] = data[start - first :][: len(into)]
