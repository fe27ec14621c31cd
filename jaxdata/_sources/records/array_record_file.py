"""One ArrayRecord file, read through Google's library, with a bounded number open at once."""

import functools
import threading
from typing import Any

from jaxdata._core.errors import Location
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.spool import SPOOL
from jaxdata._sources.records.record_file import RecordFile, check_unchanged, read_chunks, reading
from jaxdata._sources.records.tfrecord import DAMAGED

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
    if local == version.path:
        check_unchanged(version)
        with reading(local):  # the library reports a refusal as it does damage
            files.read_range(local, 0, 0)
    reader = ArrayRecordReader(local, _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER_BYTES)
    if not reader.ok():
        reader.close()  # raises the reason
        raise RuntimeError("")
    return reader, threading.Lock()


class ArrayRecordFile(RecordFile):
    """A shard. `open` must come before `read`."""

    def _index(self) -> int:
        path = self.version.path
        self._local = self._download() if files.is_remote(path) else path
        return self._reader()[0].num_records()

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
            path = self.version.path
            raise Location(path, path).error(f"{problem}. {DAMAGED}") from None

    def read(self, records: list[int]) -> list[bytes]:
        """These payloads. The library checks their hashes."""
        reader, lock = self._reader()
        try:
            with lock:
                return reader.read(records)
        except RuntimeError as error:
            _reader.cache_clear()  # a reader that has failed stays failed
            if self._local == self.version.path:
                check_unchanged(self.version)
            if len(records) == 1:
                raise self.locate(records[0]).error(f"{error}. {DAMAGED}") from None
        half = len(records) // 2
        return self.read(records[:half]) + self.read(records[half:])
