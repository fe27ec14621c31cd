"""Record files laid end to end, read by row: checked, merged, and safe on any thread."""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from jaxdata._core.errors import Location, unknown
from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files, remote
from jaxdata._io.access import index_all, versions_of
from jaxdata._io.remote import Span
from jaxdata._sources.records.array_record_file import ArrayRecordFile
from jaxdata._sources.records.parquet_record_file import ParquetRecordFile
from jaxdata._sources.records.record_file import check_unchanged, reading
from jaxdata._sources.records.tfrecord import (
    DAMAGED,
    HEADER,
    TRAILER,
    Records,
    first_damaged,
    place,
)
from jaxdata._sources.records.tfrecord_file import Runs, TFRecordFile, first_record

__all__ = ["Shards", "first_record"]

_CONTAINERS = {
    "tfrecord": TFRecordFile,
    "array_record": ArrayRecordFile,
    "parquet": ParquetRecordFile,
}
# Rows that come in shorter runs than this are scattered, and a request costs more than a gap.
_SCATTERED_RUN = 3
_GAP_BYTES = 64 << 10
# A window this large has records so large that fetching them one by one loses little.
_MAX_PREFETCH_BYTES = 4 << 30
_FINGERPRINT_SHARDS = 4
_FINGERPRINT_BYTES = 256


@dataclasses.dataclass(frozen=True, eq=False)
class _Prefetched:
    rows: np.ndarray
    records: Records


class Shards:
    """The records of some files, in order.

    Files whose `counts` are given are indexed, and held to the count, only when first read.
    So are all files after unpickling: a pickle holds only their versions and counts.
    """

    def __init__(
        self,
        paths: Sequence[str],
        counts: Sequence[int | None] | None = None,
        container: Literal["tfrecord", "array_record", "parquet"] | str = "tfrecord",
    ) -> None:
        if container not in _CONTAINERS:
            raise ValueError(unknown("container", container, _CONTAINERS))
        self.file_versions = versions_of(paths)
        self.remote = any(map(files.is_remote, paths))
        self._framed = container == "tfrecord"
        self._files: list[Any] = [_CONTAINERS[container](version) for version in self.file_versions]
        given = [None] * len(paths) if counts is None else list(counts)
        for version, count in zip(self.file_versions, given, strict=True):
            if version.size == 0 and count != 0:
                raise place(version.path, 0).error(f"the file is empty. {DAMAGED}")
        self._open([i for i, count in enumerate(given) if count is None], shown=True)
        self.counts: list[int] = [
            file.open() if count is None else int(count)
            for file, count in zip(self._files, given, strict=True)
        ]
        self._edges = np.array([0, *itertools.accumulate(self.counts)], np.int64)
        self._reset()

    def _reset(self) -> None:
        self._checked: set[int] = set()
        self._prefetched: weakref.WeakSet[_Prefetched] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v for k, v in vars(self).items() if k not in ("_checked", "_prefetched", "_lock")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __len__(self) -> int:
        return int(self._edges[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identity of the files, wherever they are: sizes, counts, and the ends of a few."""

        def ends(shard: int) -> list[str]:
            path, size = self.file_versions[shard][:2]
            some = min(size, _FINGERPRINT_BYTES)
            with reading(path):
                return [files.read_range(path, at, at + some).hex() for at in (0, size - some)]

        chosen = evenly_spaced(len(self.file_versions), _FINGERPRINT_SHARDS).tolist()
        sample = concurrently(ends, chosen, remote.DOWNLOADS if self.remote else 1)
        return digest([version.size for version in self.file_versions], self.counts, sample)

    def locate(self, row: int) -> Location:
        """The file, record and byte of a row."""
        shard = int(self._edges.searchsorted(row, "right")) - 1
        return self._files[shard].locate(int(row - self._edges[shard]))

    def read(self, rows: np.ndarray) -> Records:
        """The payloads of these rows, in this order, with their checksums verified."""
        rows = np.asarray(rows, np.int64)
        if not len(rows):
            return Records.of([])
        if (rows[1:] > rows[:-1]).all():
            return self._read_ascending(rows)
        distinct, positions = np.unique(rows, return_inverse=True)
        return self._read_ascending(distinct).take(positions)

    def prefetch(self, rows: np.ndarray) -> object:
        """Fetch rows in bulk. `read` serves them from memory while the result is kept."""
        rows = np.unique(np.asarray(rows, np.int64))
        mean = sum(version.size for version in self.file_versions) / max(len(self), 1)
        if not len(rows) or mean * len(rows) > _MAX_PREFETCH_BYTES:
            return None
        window = _Prefetched(rows, self._fetch(rows))
        with self._lock:
            self._prefetched.add(window)
        return window

    def _read_ascending(self, rows: np.ndarray) -> Records:
        with self._lock:
            windows = list(self._prefetched)
        todo, found = np.arange(len(rows)), []
        for window in windows:
            at = window.rows.searchsorted(rows[todo]).clip(max=len(window.rows) - 1)
            if (held := window.rows[at] == rows[todo]).any():
                found.append((todo[held], window.records.take(at[held])))
                todo = todo[~held]
        if not found:
            return self._fetch(rows)
        if len(todo):
            found.append((todo, self._fetch(rows[todo])))
        # Copied, so that a batch doesn't keep its whole window alive.
        joined = Records.of([view for _, records in found for view in records.views()])
        return joined.take(np.argsort(np.concatenate([where for where, _ in found])))

    def _open(self, shards: Iterable[int], shown: bool = False) -> None:
        """Index these files, several at once where that helps."""
        closed = [self._files[i] for i in shards if self._files[i].count is None]
        if closed:
            index_all(lambda file: file.open(), closed, shown or self.remote)

    def _check(self, shards: list[int]) -> None:
        """Open these files, and hold them to their counts."""
        new = [shard for shard in shards if shard not in self._checked]
        self._open(new)
        for shard in new:
            file, expected = self._files[shard], self.counts[shard]
            if (count := file.open()) != expected:
                raise file.locate(min(count, expected)).error(
                    f"the file holds {count:,} records, but "
                    f"its metadata says {expected:,}. It is truncated or belongs to other data; "
                    "write or download it again."
                )
            self._checked.add(shard)

    def _fetch(self, rows: np.ndarray) -> Records:
        """Distinct, ascending rows, from the files."""
        if rows[0] < 0 or rows[-1] >= len(self):
            raise IndexError(f"Rows {rows[0]} to {rows[-1]} are not all within {len(self):,} rows.")
        shards = self._edges.searchsorted(rows, "right") - 1
        records = rows - self._edges[shards]
        cuts = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(rows)]
        touched = shards[cuts[:-1]].tolist()
        self._check(touched)
        parts = [
            (self._files[shard], slice(*bounds))
            for shard, bounds in zip(touched, itertools.pairwise(cuts), strict=True)
        ]
        if not self._framed:
            return Records.of([p for file, at in parts for p in file.read(records[at].tolist())])
        renewed = set()
        while not isinstance(got := _read_frames(parts, records), Records):
            if (shard := int(shards[got])) in renewed:
                raise self.locate(int(rows[got])).error(f"checksum mismatch. {DAMAGED}")
            renewed.add(shard)
            self._files[shard].renew()
        return got


def _read_frames(parts: list[tuple[TFRecordFile, slice]], records: np.ndarray) -> Records | int:
    """Each file's slice of `records` in one buffer, or else the position of one that is bad."""
    starts, stops = np.empty_like(records), np.empty_like(records)
    begins_run, following = np.ones(len(records), bool), records + 1
    begins_run[1:] = records[1:] != following[:-1]
    for file, at in parts:
        starts[at], stops[at] = file.offsets[records[at]], file.offsets[following[at]]
        begins_run[at.start] = True
    edges = np.concatenate([[0], np.cumsum(stops - starts)])
    buffer = np.empty(edges[-1], np.uint8)

    firsts = np.flatnonzero(begins_run)
    bounds = np.append(edges[firsts], len(buffer))
    offsets, sizes = starts[firsts].tolist(), (bounds[1:] - bounds[:-1]).tolist()
    last_runs = firsts.searchsorted([at.stop for _, at in parts]).tolist()
    reads = [
        (file, Runs(offsets[a:b], sizes[a:b], buffer.data[bounds[a] : bounds[b]]))
        for (file, _), (a, b) in zip(parts, itertools.pairwise([0, *last_runs]), strict=True)
    ]
    scattered = len(records) < _SCATTERED_RUN * len(firsts)
    if (failed := _fill(reads, _GAP_BYTES if scattered else 0)) is not None:
        return parts[failed][1].start
    bad = first_damaged(buffer, edges)
    return Records(buffer, edges[:-1] + HEADER, edges[1:] - TRAILER) if bad is None else bad


def _fill(reads: list[tuple[TFRecordFile, Runs]], gap: int) -> int | None:
    """Read each file's runs, or else give the position of a file that is not as indexed."""
    far: list[Span] = []
    try:
        wanted = [file for file, runs in reads if file.local is None and file.wants_copy(runs)]
        concurrently(TFRecordFile.copy, wanted, remote.DOWNLOADS)
        for i, (file, runs) in enumerate(reads):
            if (local := file.local) is None:
                far += runs.spans(file.version.path)
            elif not file.fill(local, runs):
                return i
        if far:
            remote.fill(far, gap)
    except (ConnectionError, PermissionError):
        raise
    except OSError:
        for file, _ in reads:
            check_unchanged(file.version)
        raise
    return None
