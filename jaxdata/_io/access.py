"""Reading a file that is held to the version that was opened."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence

from jaxdata._core.errors import DataError, FileAccessError, Location, RemoteError
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.remote import PART_BYTES
from jaxdata._io.url import is_http

_CHUNK_BYTES = 1 << 20
_LFS, _LFS_SIZES = b"version https://git-lfs.", range(120, 150)
#: The most that a file may declare for one row, chunk or array.
MAX_BYTES = 2 << 30
REOPEN = "since it was opened; open the dataset again."


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Report a file that can't be read as a fault of the data, never of the cache."""
    try:
        yield
    except FileNotFoundError:
        raise FileAccessError(f"{path} has been removed {REOPEN}", path=path) from None
    except RemoteError:
        raise
    except OSError as error:
        raise FileAccessError(f"{path} can't be read: {error.strerror}.", path=path) from error


@contextlib.contextmanager
def parsing(place: Location, *versions: FileVersion) -> Iterator[None]:
    """Blame a file for whatever a library raises on reading it.

    It also raises if one of the `versions` has changed by the end of the block.
    """
    try:
        yield
    except (DataError, RemoteError, ImportError):
        raise
    except Exception as error:
        raise place.error(
            f"it can't be read ({error!r:.300}). If it is truncated or damaged, write or download "
            "it again; if it is compressed as a whole, unpack it."
        ) from error
    finally:
        for version in versions:
            check_unchanged(version)


def check_declared(place: Location, size: int) -> None:
    """Refuse a size that a file declares, before that much is allocated."""
    if size > MAX_BYTES:
        raise place.error(f"{size:,} bytes in one piece is over 2 GiB. Save it in smaller ones.")


class RangeFile(io.IOBase):
    """A local or remote file for a library to read, which holds no descriptor."""

    def __init__(self, version: FileVersion) -> None:
        self._version, self._position = version, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._version.size)[whence]
        return self._position

    def read(self, size: int) -> bytes:  # type: ignore[override]
        data = read_range(self._version, self._position, self._position + size)
        self._position += len(data)
        return data


def read_chunks(version: FileVersion, first: int = PART_BYTES) -> Iterator[bytes]:
    """A file's stored bytes in order, in pieces that grow from `first` bytes."""
    path, size = version[:2]
    start, step = 0, first
    while start < size:
        step = min(step, PART_BYTES if files.is_remote(path) else _CHUNK_BYTES)
        yield read_range(version, start, start + step)
        start, step = start + step, step * 4


def read_range(version: FileVersion, start: int, stop: int) -> bytes:
    """Some of a file's stored bytes; fewer if it ends before `stop`."""
    with reading(version.path):
        return files.read_range(version.path, start, min(stop, version.size))


def check_unchanged(version: FileVersion) -> None:
    """Raise if a file has been replaced or removed."""
    with reading(path := version.path):
        if files.file_version(path)[1:3] != version[1:3]:
            raise FileAccessError(f"{path} has changed {REOPEN}", path=path)


def versions_of(paths: Sequence[str]) -> list[FileVersion]:
    """`files.file_versions`, for files that are about to be opened."""
    try:
        return files.file_versions(paths)
    except FileNotFoundError as error:
        path = error.filename
        fix = f"Check the path. If it is the prefix of some shards, pass '{path}-*'."
        if is_http(path) and "*" in path:
            fix = "A web server can't be searched; pass a list, or a range such as {0..9}."
        raise FileAccessError(f"{path} does not exist. {fix}", path=path) from None
    except OSError as error:
        with reading(error.filename):
            raise


def check_is_data(version: FileVersion) -> None:
    """Refuse a pipe, and what Git LFS leaves in the place of a file that it has not fetched."""
    path = version.path
    if not files.is_remote(path) and not os.path.isfile(path):
        raise FileAccessError(f"{path} is a pipe or device. Save it as a file.", path=path)
    if version.size in _LFS_SIZES and read_range(version, 0, version.size).startswith(_LFS):
        raise FileAccessError(
            f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
            path=path,
        )
