"""What every kind of record file has: a version that it is held to, and a small pickle."""

import contextlib
import threading
from collections.abc import Iterator

from jaxdata._core.errors import FileAccessError, Location, RemoteError
from jaxdata._core.source import FileVersion
from jaxdata._formats.tfrecord import place
from jaxdata._io import files
from jaxdata._io.remote import PART_BYTES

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


class RecordFile:
    """A shard, to be opened before it is read. It pickles as its version alone."""

    def __init__(self, version: FileVersion, unpickled: bool = False) -> None:
        self.version, self._unpickled = version, unpickled
        #: The number of records, once the file is open.
        self.count: int | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return type(self), (self.version, True)

    def open(self) -> int:
        """Load or build the index, once, and return the number of records."""
        with self._lock:
            if self.count is None:
                # Asking a store costs a request, which a version just listed doesn't need.
                if self._unpickled or not files.is_remote(self.version.path):
                    check_unchanged(self.version)
                self.count = self._index()
            return self.count

    def _index(self) -> int:
        raise NotImplementedError

    def locate(self, record: int) -> Location:
        """Where a record is."""
        return place(self.version.path, record)
