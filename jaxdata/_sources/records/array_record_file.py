"""One ArrayRecord file, read through Google's library, with a bounded number open at once."""

import functools
import threading
from typing import Any

from jaxdata._core.errors import DataError
from jaxdata._core.source import FileVersion
from jaxdata._formats.tfrecord import DAMAGED
from jaxdata._io import files
from jaxdata._io.spool import SPOOL
from jaxdata._sources.records.tfrecord_file import read_chunks

_MAX_OPEN = 48
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 32 << 10


@functools.lru_cache(_MAX_OPEN)
def _reader(local: str, version: FileVersion) -> tuple[Any, threading.Lock]:
    """A reader, and the lock for using it. It closes once evicted and no longer in use."""
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise ImportError(
            f"{version.path} needs the array_record package. Run `pip install array-record`."
        ) from error
    reader = ArrayRecordReader(local, _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER_BYTES)
    if not reader.ok():
        reader.close()  # raises the reason
        raise RuntimeError("")
    return reader, threading.Lock()


class ArrayRecordFile:
    """A shard. `open` must come before `read`."""

    def __init__(self, version: FileVersion) -> None:
        self.version = version
        self.is_open = False
        self._local, self._count = version.path, 0
        self._lock = threading.Lock()

    def open(self) -> int:
        """Read the file's own index, once, and return the number of records."""
        with self._lock:
            if not self.is_open:
                if files.is_remote(self.version.path):
                    self._local = self._download()
                self._count, self.is_open = self._reader()[0].num_records(), True
        return self._count

    def _download(self) -> str:
        copy = SPOOL.find(self.version) or SPOOL.keep(self.version, read_chunks(self.version))
        if copy is None:
            raise OSError(
                f"{self.version.path}: remote ArrayRecord shards are read from temporary "
                "copies, and there is no room for another. Copy or mount the dataset, or use "
                "TFRecord shards."
            )
        return copy

    def _reader(self) -> tuple[Any, threading.Lock]:
        try:
            return _reader(self._local, self.version)
        except RuntimeError as error:
            reason = f" ({error})" if str(error) else ""
            problem = f"truncated, or not an ArrayRecord file{reason}"
            raise DataError(f"{self.version.path}: {problem}. {DAMAGED}") from None

    def read(self, records: list[int]) -> list[bytes]:
        """These payloads. The library checks their hashes."""
        reader, lock = self._reader()
        try:
            with lock:
                return reader.read(records)
        except RuntimeError as error:
            _reader.cache_clear()  # a reader that has failed stays failed
            if len(records) == 1:
                raise DataError(f"{self.locate(records[0])}: {error}. {DAMAGED}") from None
        half = len(records) // 2
        return self.read(records[:half]) + self.read(records[half:])

    def locate(self, record: int) -> str:
        """Where a record is, for messages."""
        return f"{self.version.path}, record {record}"
