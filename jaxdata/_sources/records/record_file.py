"""What every kind of record file has: a version that it is held to, and a small pickle."""

import threading

from jaxdata._core.errors import Location
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import REOPEN, check_unchanged, read_chunks, reading
from jaxdata._sources.records.tfrecord import place

__all__ = ["REOPEN", "RecordFile", "check_unchanged", "read_chunks", "reading"]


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
