"""Files by `str` path, on a local disk or in an object store (`gs://`, `s3://`)."""

import errno
import glob as globbing
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdata._core.source import FileVersion
from jaxdata._io import remote

_URL = re.compile(r"(?!file://)[a-z][a-z0-9]+://")
_CHUNK_BYTES = 1 << 20


def is_remote(path: str) -> bool:
    """Whether a path is a URL."""
    return _URL.match(path) is not None


def normalize(path: str | os.PathLike) -> str:
    """An absolute path, or a URL, without a closing slash."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, got {path!r:.200}.")
    # pathlib folds the two slashes of a URL into one.
    text = re.sub(r"^(gs|s3):/(?!/)", r"\1://", os.fsdecode(path))
    if is_remote(text):
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def join(path: str, *parts: str) -> str:
    """A path below a folder."""
    return "/".join((path.rstrip("/"), *parts)) if is_remote(path) else os.path.join(path, *parts)


def exists(path: str) -> bool:
    """Whether there is a file or a folder."""
    return remote.kind(path) is not None if is_remote(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    """Whether there is a folder."""
    return remote.kind(path) == "directory" if is_remote(path) else os.path.isdir(path)


def list_dir(path: str) -> list[str]:
    """The names in a folder, sorted."""
    return sorted(remote.list_dir(path) if is_remote(path) else os.listdir(path))


def glob(pattern: str) -> list[str]:
    """The paths that match, sorted. As in a shell, `*` passes over hidden names."""
    if is_remote(pattern):
        return sorted(remote.glob(pattern))
    return sorted(globbing.glob(pattern, recursive=True))


def read_bytes(path: str) -> bytes:
    """A whole file."""
    return remote.read_bytes(path) if is_remote(path) else Path(path).read_bytes()


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes that the file is known to have."""
    if is_remote(path):
        return remote.read_range(path, start, stop)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def chunks(path: str, size: int, first: int) -> Iterator[bytes]:
    """A file of this size, in order, in pieces that grow from `first` bytes."""
    start, step = 0, first
    while start < size:
        step = min(step, remote.PART_BYTES if is_remote(path) else _CHUNK_BYTES)
        yield read_range(path, start, min(start + step, size))
        start, step = start + step, step * 4


def file_version(path: str) -> FileVersion:
    """A file's size and version. Raises FileNotFoundError, or IsADirectoryError."""
    if is_remote(path):
        return remote.file_version(path)
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", path)
    return FileVersion(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_versions(paths: Sequence[str]) -> list[FileVersion]:
    """`file_version` of each path, with few requests. A FileNotFoundError has `filename`."""
    listed = remote.file_versions([path for path in paths if is_remote(path)])
    return [listed.get(path) or file_version(path) for path in paths]


def put(local: str | os.PathLike, path: str) -> None:
    """Copy a local file to a path."""
    if is_remote(path):
        remote.put(os.fspath(local), path)
    else:
        shutil.copyfile(local, path)


def move(source: str, target: str) -> None:
    """Rename a file within one disk or store, replacing any at `target`."""
    (remote.move if is_remote(source) else os.replace)(source, target)


def remove(path: str) -> None:
    """Delete a file, if it is there."""
    if is_remote(path):
        remote.remove(path)
    else:
        Path(path).unlink(missing_ok=True)


def make_dirs(path: str) -> None:
    """Make a folder and those above it. Object stores need none, and buckets are never made."""
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
