"""Record files laid end to end and read by row: TFRecord, ArrayRecord, and TFDS's Parquet."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import Field, object_array
from jaxdata._core.source import FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, read_range, versions_of
from jaxdata._io.indexed import IndexedShards, check_count
from jaxdata._io.remote import DOWNLOADS
from jaxdata._io.shards import Shards
from jaxdata._io.slices import Slices
from jaxdata._io.spool import SPOOL
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.tfrecord import DAMAGED, HEADER, TRAILER, place

_MAX_OPEN_READERS = 48
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_READER_BUFFER_BYTES = 32 << 10


class TFRecords(IndexedShards):
    """TFRecord files. Give them `tfrecord.FrameScan()` as their scan."""

    gap_bytes = 0  # the bulk check needs frames with nothing between them
    compression = staticmethod(tfrecord.compression)

    def read_rows(self, rows: np.ndarray) -> Slices:
        """The payloads of these rows, with their checksums verified."""
        frames = super().read_rows(rows)
        if (bad := tfrecord.first_damaged(frames)) is not None:
            raise self.locate(int(rows[bad])).error(f"checksum mismatch. {DAMAGED}")
        return Slices(frames.buffer, frames.starts + HEADER, frames.stops - TRAILER)

    def locate(self, row: int) -> Location:
        """The file and record of a row, with its byte if the file can be indexed."""
        shard, record = self.find(row)
        file, byte = self.files[shard], None
        with contextlib.suppress(DataError, OSError, IndexError):
            inflated = " once inflated" if "copy_bytes" in file.index else ""
            byte = f"{file.index['starts'][record]}{inflated}"
        return place(file.path, record, byte)


@functools.lru_cache(_MAX_OPEN_READERS)
def _array_record_reader(version: FileVersion) -> tuple[Any, threading.Lock]:
    """A reader, and the lock for using it. It closes once evicted and no longer in use."""
    path = version.path
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise ImportError(
            f"{path} needs the array_record package. Run `pip install array-record`."
        ) from error
    read_range(version, 0, 0)  # the library reports a refusal as it does damage
    local = SPOOL.download(version) if files.is_remote(path) else path
    if local is None:
        raise OSError(
            f"{path}: remote ArrayRecord shards are read from temporary copies, and there is no "
            "room for another. Copy or mount the dataset, or use TFRecord shards."
        )
    reader = ArrayRecordReader(local, _RANDOM_ACCESS, file_reader_buffer_size=_READER_BUFFER_BYTES)
    if not reader.ok():
        raise Location.of(path).error(f"truncated, or not an ArrayRecord file. {DAMAGED}")
    return reader, threading.Lock()


class ArrayRecords(Shards):
    """Read through Google's library, which checks their hashes. Few are open at once."""

    unit = "record"

    def read_rows(self, rows: np.ndarray) -> Slices:
        """The payloads of these rows."""
        payloads = np.empty(len(rows), object)

        def read(part: tuple[int, np.ndarray, np.ndarray]) -> None:
            shard, positions, records = part
            payloads[positions] = object_array(self._read(shard, records))

        concurrently(read, [*self.by_file(rows)], DOWNLOADS if self.remote else 1)
        return Slices.of(payloads.tolist())

    def prefetch_rows(self, rows: np.ndarray) -> None:
        """Nothing: remote files are read from copies on this machine."""

    def _read(self, shard: int, records: np.ndarray) -> list[bytes]:
        version = self.versions[shard]
        try:
            reader, lock = _array_record_reader(version)
            with lock:
                check_count(version.path, reader.num_records(), self.counts[shard])
                return reader.read(records.tolist())
        except RuntimeError as error:
            _array_record_reader.cache_clear()  # a reader that has failed stays failed
            if len(records) == 1:
                raise place(version.path, int(records[0])).error(f"{error}. {DAMAGED}") from None
        finally:
            if not files.is_remote(version.path):
                check_unchanged(version)
        half = len(records) // 2
        return self._read(shard, records[:half]) + self._read(shard, records[half:])


class ParquetRecords(Shards):
    """TFDS's Parquet files, whose column `data` holds the records. The footers give the counts."""

    def __init__(self, versions: Sequence[FileVersion]) -> None:
        from jaxdata._sources.arrow.parquet_source import ParquetSource

        self._source = ParquetSource(versions, ReadOptions())
        super().__init__(versions, self._source.shards.counts)
        if self._source.spec != {"data": Field((), bytes)}:
            raise place(versions[0].path, 0).error(
                f"the file is not one binary column, 'data'. {DAMAGED}"
            )

    def read_rows(self, rows: np.ndarray) -> Slices:
        """The payloads of these rows."""
        return Slices.of(self._source.read(rows, ["data"])["data"].tolist())

    def prefetch_rows(self, rows: np.ndarray) -> object:
        """Fetch rows in bulk; reads use them for as long as the result is kept."""
        return self._source.prefetch(rows, ["data"])


Records = TFRecords | ArrayRecords | ParquetRecords


def open_records(
    paths: Sequence[str], counts: Sequence[int] | None = None, container: str = "tfrecord"
) -> Records:
    """The records of some files, in order.

    Args:
        paths: The files.
        counts: The records in each, as their metadata says. A file is held to its count when it
            is first read. ArrayRecord files need them, and Parquet files are always counted.
        container: "tfrecord", "array_record" or "parquet".
    """
    versions = versions_of(paths)
    for i, version in enumerate(versions):
        if not version.size and (counts is None or counts[i]):
            raise place(version.path, 0).error(f"the file is empty. {DAMAGED}")
    if container == "parquet":
        return ParquetRecords(versions)
    if container == "array_record":
        return ArrayRecords(versions, counts or [])
    return TFRecords(versions, tfrecord.FrameScan(), counts)
