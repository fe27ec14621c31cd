"""Reading a file that is held to the version that was opened."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jaxdata._core.errors import FileAccessError, RemoteError
from jaxdata._core.progress import Progress
from jaxdata._core.source import FileVersion
from jaxdata._core.threads import concurrently, default_threads
from jaxdata._io import files
from jaxdata._io.remote import DOWNLOADS, PART_BYTES

T = TypeVar("T")

# Smaller local files are indexed sooner than threads can be of use.
_THREAD_BYTES = 512 << 10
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


def read_chunks(version: FileVersion, first: int = PART_BYTES) -> Iterator[bytes]:
    """`files.chunks`, under `reading`."""
    with reading(version.path):
        yield from files.chunks(version.path, version.size, first)


def check_unchanged(version: FileVersion) -> None:
    """Raise if a file has been replaced or removed."""
    with reading(path := version.path):
        if files.file_version(path)[1:3] != version[1:3]:
            raise FileAccessError(f"{path} has changed {REOPEN}", path=path)


def versions_of(paths: Sequence[str]) -> list[FileVersion]:
    """`files.file_versions`, for files that are about to be opened."""
    try:
        return files.file_versions(paths)
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            problem = "is missing; write or download it again."
        elif isinstance(error, IsADirectoryError):
            problem = "is a folder, not a file. Give only record files."
        elif isinstance(error, RemoteError):
            raise
        else:
            problem = f"can't be read: {error.strerror}."
        raise FileAccessError(f"{error.filename} {problem}", path=error.filename) from None


def index_all(index: Callable[[Any], T], opened: Sequence[Any], shown: bool = True) -> list[T]:
    """`index(file)` for each of some objects with a `version`, several at once where that helps."""
    if any(files.is_remote(file.version.path) for file in opened):
        threads = DOWNLOADS
    else:
        large = sum(file.version.size for file in opened) > _THREAD_BYTES * len(opened)
        threads = min(default_threads(), DOWNLOADS) if large else 0
    counting = threading.Lock()
    with Progress("Indexing", len(opened), "files", enabled=shown) as progress:

        def counted(file: Any) -> T:
            result = index(file)
            with counting:
                progress.advance()
            return result

        return concurrently(counted, opened, threads)
