"""Byte ranges of files that are indexed once: local, remote, or a plain copy in the cache.

Files are opened for each read and never mapped, so that thousands need only a few descriptors.
"""

import io
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxdata._core.cache.index import Index
from jaxdata._core.errors import FileAccessError, Location
from jaxdata._core.fields import Batch
from jaxdata._core.progress import Progress
from jaxdata._core.rows import grouped
from jaxdata._core.source import FileVersion
from jaxdata._core.workers.threads import concurrently, default_threads
from jaxdata._io import files, plain, remote
from jaxdata._io.access import REOPEN, check_unchanged, read_chunks, reading
from jaxdata._io.plain_copy import PlainCopy
from jaxdata._io.prefetched import Prefetched
from jaxdata._io.shards import Shards
from jaxdata._io.slices import Slices
from jaxdata._io.spool import SPOOL

#: `scan(file, path)` reads plain bytes. It gives the offsets of the rows, as `edges` or as `starts`
#: and `stops`, and any other arrays. Its `repr` is the key of the kept index, so it must name
#: everything that decides them.
Scan = Callable[[BinaryIO, str], Batch]

# A smaller file is scanned sooner than a kept index is opened.
_SMALL_BYTES = 256 << 10
# An address is a file's number followed by this many bits of offset, so one sort orders both.
_OFFSET_BITS = 43
# Below this mean size, one system call for each range and a copy beat two calls and no copy.
_PREAD_BYTES = 16 << 10
# A request to an object store takes about as long as this many bytes do.
_REQUEST_BYTES = 256 << 10
_MIN_REQUESTS = 16
# Ranges that come in shorter runs than this are scattered, and a request costs more than a gap.
_SCATTERED_RUN, _SCATTERED_GAP_BYTES = 3, 64 << 10
# A window this large has rows so large that fetching them one by one loses little.
_MAX_PREFETCH_BYTES = 4 << 30


class Runs(NamedTuple):
    """Ranges of one file, and the memory that they fill end to end."""

    offsets: list[int]
    sizes: list[int]
    into: memoryview

    def spans(self, path: str) -> list[remote.Span]:
        """Each range with its part of the memory."""
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        pairs = zip(self.offsets, bounds, strict=True)
        return [remote.Span(path, offset, self.into[a:b]) for offset, (a, b) in pairs]

    def fill(self, file: io.FileIO) -> int:
        """Read them, and return the number of bytes that were there."""
        if hasattr(os, "pread") and len(self.into) < _PREAD_BYTES * len(self.sizes):
            data = b"".join(
                map(os.pread, itertools.repeat(file.fileno()), self.sizes, self.offsets)
            )
            self.into[: len(data)] = data
            return len(data)
        count = 0
        for _, offset, into in self.spans(""):
            file.seek(offset)
            while into and (read := file.readinto(into)):  # one call reads at most 2 GiB
                count, into = count + read, into[read:]
        return count


class IndexedFile:
    """One of `IndexedShards`, which is indexed when `index` is first asked for."""

    def __init__(self, version: FileVersion, scan: Scan, copy: PlainCopy) -> None:
        self.version, self.path, self._remote = version, version.path, files.is_remote(version.path)
        self._scan, self._copy = scan, copy
        self._arrays: Batch = {}
        self._requests = self._fetched = 0
        self._lock = threading.Lock()

    @property
    def index(self) -> Batch:
        """What the scan gave, always with `starts` and `stops`."""
        if not self._arrays:
            with self._lock:
                self._arrays = self._arrays or self._load()
        return self._arrays

    def _load(self) -> Batch:
        if self._remote or self.version.size >= _SMALL_BYTES or self._copy.is_needed():
            key = [repr(self._scan), self._copy.name]
            self._kept = Index(key, self._build, f"{self.path}: index")  # it stays open
            arrays = self._kept.arrays
        else:
            arrays = self._build()
        if "edges" in arrays:
            return arrays | {"starts": arrays["edges"][:-1], "stops": arrays["edges"][1:]}
        return arrays

    def _build(self) -> Batch:
        try:
            return self._run_scan()
        except plain.StreamError as error:
            raise Location.of(self.path).error(str(error)) from None
        finally:
            check_unchanged(self.version)  # which also explains what looks like damage

    def _run_scan(self) -> Batch:
        if self._copy.is_needed():
            return self._copy.write(lambda file: self._scan(file, self.path))
        local = SPOOL.download(self.version) if self._remote else self.path
        if local is None:
            return self._scan(plain.as_file(read_chunks(self.version)), self.path)
        with reading(self.path), open(local, "rb") as file:
            return self._scan(file, self.path)

    def fill(self, runs: Runs) -> bool:
        """Read from the file or a copy on this machine. Returns False if there is neither."""
        local = SPOOL.find(self.version) if self._remote else self.path
        if "copy_bytes" in self.index:
            with self._lock:
                local = self._copy.checked_path(self.index, runs.offsets, runs.sizes)
        if local is None:
            return False
        try:
            with io.FileIO(local) as file:
                count = runs.fill(file)
        except OSError:
            with reading(self.path):  # entered only now, as a batch may touch hundreds of files
                raise
        if not self._remote:
            check_unchanged(self.version)
        if count < len(runs.into):
            raise FileAccessError(f"{self.path} has changed {REOPEN}", path=self.path)
        return True

    def fill_from_download(self, runs: Runs) -> bool:
        """Count ranged reads, and download the file once they cost more than that would.

        Once a tenth has been fetched it is too late: an epoch should fetch the data about once.
        """
        with self._lock:
            early = self._fetched <= self.version.size // 10
            self._requests += len(runs.sizes)
            self._fetched += len(runs.into)
            if early and self._requests >= max(self.version.size // _REQUEST_BYTES, _MIN_REQUESTS):
                SPOOL.download(self.version)
                self._fetched += self.version.size  # so it is tried only once
        return self.fill(runs)


class IndexedShards(Shards):
    """Indexed files whose rows are laid end to end. Safe on any thread.

    Args:
        versions: The files.
        scan: Makes a file's index.
        counts: The rows of each file, or None where they must be counted. A file with a count is
            indexed, and held to the count, only when first read. So are all files after unpickling.
        encoding: For text, the encoding of the files without a byte-order mark.
    """

    #: Ranges this close share a read. With 0, a result's buffer holds nothing but the ranges.
    gap_bytes = 2 << 10
    #: How a file that begins with some bytes is compressed.
    compression = staticmethod(plain.compression)

    def __init__(
        self,
        versions: Sequence[FileVersion],
        scan: Scan,
        counts: Sequence[int | None] | None = None,
        encoding: str | None = None,
    ) -> None:
        self._scan, self._encoding = scan, encoding
        self.files = [
            IndexedFile(each, scan, PlainCopy(each, self.compression, encoding))
            for each in versions
        ]
        self._prefetched = Prefetched()
        self._counted: dict[int, int] = {}
        given = dict(enumerate(counts or [None] * len(versions)))
        self._count([shard for shard, count in given.items() if count is None], shown=True)
        super().__init__(versions, list((given | self._counted).values()))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple:
        return type(self), (self.versions, self._scan, self.counts, self._encoding)

    def _count(self, shards: Iterable[int], shown: bool) -> None:
        """Index those of these files that are not yet, several at once."""
        new = [shard for shard in shards if shard not in self._counted]
        if not new:
            return
        far = any(files.is_remote(self.files[shard].path) for shard in new)
        threads = remote.DOWNLOADS if far else min(default_threads(), remote.DOWNLOADS)

        def count(shard: int) -> None:
            self._counted[shard] = len(self.files[shard].index["starts"])
            progress.advance()

        with Progress("Indexing", len(new), "files", enabled=shown) as progress:
            concurrently(count, new, threads)

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The file, the start and the stop of each row."""
        shards, (starts, stops) = self.shard_of(rows), np.empty((2, len(rows)), np.int64)
        groups = grouped(shards)
        self._count([shard for shard, _ in groups], self.remote)
        for shard, at in groups:
            check_count(self.files[shard].path, self._counted[shard], self.counts[shard])
            index, own = self.files[shard].index, rows[at] - self.edges[shard]
            starts[at], stops[at] = index["starts"][own], index["stops"][own]
        return shards, starts, stops

    def read_rows(self, rows: np.ndarray) -> Slices:
        """The bytes of these rows, in this order."""
        return self.read(*self.ranges(rows))

    def prefetch_rows(self, rows: np.ndarray) -> object:
        """`prefetch` for whole rows."""
        return self.prefetch(*self.ranges(rows))

    def read(self, shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Slices:
        """The bytes of these ranges, in a buffer of their own. `shards` are int64."""
        addresses, sizes = (shards << _OFFSET_BITS) + starts, stops - starts
        found, rest = self._prefetched.find(addresses)
        fetched = self._fetch(addresses[rest], sizes[rest])
        if not found:
            return fetched
        views = [view for slices, at, _ in found for view in slices.take(at).views()]
        order = np.concatenate([*(places for *_, places in found), rest]).argsort()
        # Copied, so that a batch doesn't keep its whole window alive.
        return Slices.of(views + fetched.views()).take(order)

    def prefetch(self, shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> object:
        """Fetch ranges in bulk. `read` serves them from memory while the result is kept."""
        addresses, sizes = (shards << _OFFSET_BITS) + starts, stops - starts
        if not 0 < sizes.sum() <= _MAX_PREFETCH_BYTES:
            return None
        order = addresses.argsort()
        return self._prefetched.add(addresses[order], self._fetch(addresses, sizes).take(order))

    def _fetch(self, addresses: np.ndarray, sizes: np.ndarray) -> Slices:
        """Sort the ranges, join neighbours into runs, and read the runs into one buffer."""
        order = addresses.argsort()
        starts = addresses[order]
        stops = starts + sizes[order]
        gaps = starts[1:] - stops[:-1]
        # Whether a run begins at each range, and then that the last one ends.
        breaks = np.ones(len(starts) + 1, bool)
        breaks[1:-1] = (gaps < 0) | (gaps > self.gap_bytes)
        run_starts = starts[breaks[:-1]]
        run_sizes = stops[breaks[1:]] - run_starts
        bounds = np.concatenate([[0], run_sizes.cumsum()])
        buffer = np.empty(bounds[-1], np.uint8)

        offsets = (run_starts & (1 << _OFFSET_BITS) - 1).tolist()
        lengths = run_sizes.tolist()
        reads = []
        for shard, own in grouped(run_starts >> _OFFSET_BITS):
            a, b = own[0], own[-1] + 1
            runs = Runs(offsets[a:b], lengths[a:b], buffer.data[bounds[a] : bounds[b]])
            reads.append((self.files[shard], runs))
        far = [(file, runs) for file, runs in reads if not file.fill(runs)]
        if far:
            scattered = len(starts) < _SCATTERED_RUN * len(run_starts)
            _fill_remotely(far, _SCATTERED_GAP_BYTES if scattered else 0)

        placed = np.empty_like(starts)
        placed[order] = starts + (bounds[:-1] - run_starts)[breaks[:-1].cumsum() - 1]
        return Slices(buffer, placed, placed + sizes)


def _fill_remotely(reads: list[tuple[IndexedFile, Runs]], gap: int) -> None:
    filled = concurrently(lambda read: read[0].fill_from_download(read[1]), reads, remote.DOWNLOADS)
    reads = [read for read, done in zip(reads, filled, strict=True) if not done]
    spans = [span for file, runs in reads for span in runs.spans(file.path) if span.into]
    try:
        if spans:
            remote.fill(spans, gap)
    finally:
        # Only its version tells an object from one that has replaced it.
        concurrently(check_unchanged, [file.version for file, _ in reads], remote.REQUESTS)


def check_count(path: str, found: int, expected: int) -> None:
    """Hold a file to the number of records that its metadata gives."""
    if found != expected:
        record = min(found, expected)
        raise Location(f"{path}, record {record}", path, record).error(
            f"the file holds {found:,} records, but its metadata says {expected:,}. It is "
            "truncated or belongs to other data; write or download it again."
        )
