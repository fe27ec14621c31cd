"""Byte ranges of files that are indexed once: local, remote, or a plain copy in the cache.

Files are opened for each read and never mapped, so that thousands need only a few descriptors.
"""

import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.cache.folder import cache_root, replacing, warn_unwritable
from jaxdata._core.cache.index import Index
from jaxdata._core.errors import CacheWriteError, FileAccessError, Location, writing
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import grouped
from jaxdata._core.source import FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files, plain, remote
from jaxdata._io.access import REOPEN, check_unchanged, index_all, read_chunks, reading, versions_of
from jaxdata._io.spool import SPOOL

#: `scan(file, path)` reads plain bytes to their end. Its arrays include `starts`, by row. Its
#: `repr` is the key of the kept index, so it must name everything that decides them.
Scan = Callable[[BinaryIO, str], Batch]
#: Bytes of a shard, by its number: `(shard, starts, stops)`.
Ranges = tuple[int, np.ndarray, np.ndarray]

# A smaller file is scanned sooner than a kept index is opened, or a thread is of use.
_SMALL_BYTES = 256 << 10
# Ranges this close share a read.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 2 << 10, 64 << 10
_MAX_PREFETCH_BYTES = 4 << 30


class IndexedFile:
    """A file and its index. It pickles without the index, and finds or makes that again."""

    def __init__(self, version: FileVersion, scan: Scan, encoding: str | None) -> None:
        self.version, self.path = version, version.path
        self._scan, self._encoding = scan, encoding
        self._arrays: Batch | None = None
        self._copy: str | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return type(self), (self.version, self._scan, self._encoding)

    @property
    def index(self) -> Batch:
        """What the scan gave."""
        with self._lock:
            if self._arrays is None:
                small = self.version.size < _SMALL_BYTES and not files.is_remote(self.path)
                if small and not self._is_converted():
                    self._arrays = self._build()
                else:
                    key = [repr(self._scan), self._encoding, self.version]
                    self._arrays = Index(key, self._build, f"{self.path}: index").arrays
            return self._arrays

    def _compression(self) -> str | None:
        with reading(self.path):
            return plain.compression(files.read_range(self.path, 0, min(self.version.size, 10)))

    def _is_converted(self) -> bool:
        return bool(self._encoding or self._compression())

    def _build(self) -> Batch:
        def scan(file: BinaryIO) -> Batch:
            return self._scan(file, self.path)

        local, copy_bytes = self.path, -1
        if self._is_converted():
            arrays = self._convert(scan)
            copy_bytes = os.path.getsize(str(self._copy))
        elif files.is_remote(local) and not (local := self._download()):
            arrays = scan(plain.as_file(read_chunks(self.version)))
        else:
            with reading(self.path), open(local, "rb") as file:
                arrays = scan(file)
        check_unchanged(self.version)
        return arrays | {"copy_bytes": np.array(copy_bytes)}

    def _download(self) -> str:
        return SPOOL.find(self.version) or SPOOL.keep(self.version, read_chunks(self.version)) or ""

    def _copy_name(self) -> str:
        return f"inflated-{digest('plain', self.version, self._encoding)}"

    def _convert(self, consume: Callable[[BinaryIO], Any]) -> Any:
        """Write the plain copy while `consume` reads it."""
        try:
            return self._convert_to(cache_root() / self._copy_name(), consume)
        except CacheWriteError as error:
            warn_unwritable(error)
        return self._convert_to(SPOOL.folder() / self._copy_name(), consume)

    def _convert_to(self, copy: Path, consume: Callable[[BinaryIO], Any]) -> Any:
        chunks = read_chunks(self.version)
        if codec := self._compression():
            chunks = plain.inflate(chunks, codec)
        if self._encoding:
            chunks = plain.to_utf8(chunks, self._encoding)

        def written(partial: Path) -> Iterator[bytes]:
            for chunk in itertools.chain([b""], chunks):
                with writing(copy), partial.open("ab") as file:
                    file.write(chunk)
                yield chunk

        with contextlib.ExitStack() as stack:
            with writing(copy):
                partial = stack.enter_context(replacing(copy))
            result = consume(plain.as_file(written(partial)))
            check_unchanged(self.version)
        self._copy = str(copy)
        return result

    def local(self) -> str | None:
        """Where the plain bytes are on this machine. A copy that is gone is made again."""
        if (size := self.index["copy_bytes"]) < 0:
            return SPOOL.find(self.version) if files.is_remote(self.path) else self.path
        with self._lock:
            self._copy = self._copy or str(cache_root() / self._copy_name())
            if not os.path.isfile(self._copy) or os.path.getsize(self._copy) != size:
                check_unchanged(self.version)
                self._convert(lambda file: self._scan(file, self.path))
            return self._copy

    def read(self, local: str, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        """Ranges of `local`."""
        apart = np.ones(len(starts), bool)
        apart[1:] = (starts[1:] < stops[:-1]) | (starts[1:] > stops[:-1] + _LOCAL_GAP_BYTES)
        spans, parts = list(zip(starts.tolist(), stops.tolist(), strict=True)), []
        with reading(self.path), open(local, "rb") as file:
            for a, b in itertools.pairwise([*np.flatnonzero(apart).tolist(), len(spans)]):
                first = file.seek(spans[a][0])
                run = file.read(spans[b - 1][1] - first)
                parts += [run[start - first : stop - first] for start, stop in spans[a:b]]
            status = os.fstat(file.fileno())
        if local == self.path and (status.st_size, status.st_mtime_ns) != self.version[1:3]:
            raise FileAccessError(f"{self.path} has changed {REOPEN}", path=self.path)
        return parts


@dataclasses.dataclass(frozen=True, eq=False)
class _Window:
    parts: dict[tuple[int, int, int], bytes]


class IndexedFiles:
    """Indexed files whose rows are laid end to end. Safe on any thread."""

    def __init__(self, paths: Sequence[str], scan: Scan, encoding: str | None = None) -> None:
        self.versions = versions_of(paths)
        self.remote = any(map(files.is_remote, paths))
        for path in paths:
            if not files.is_remote(path) and not os.path.isfile(path):
                raise FileAccessError(f"{path} is a pipe or device. Save it as a file.", path=path)
        self.files = [IndexedFile(version, scan, encoding) for version in self.versions]
        self._reset()
        self.counts = index_all(lambda file: len(file.index["starts"]), self.files)
        self._edges = np.array([0, *itertools.accumulate(self.counts)], np.int64)

    def _reset(self) -> None:
        self._windows: weakref.WeakSet[_Window] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_windows", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def require_rows(self, what: str) -> None:
        """Refuse files that hold nothing between them."""
        if not len(self):
            path, others = self.files[0].path, " or the other files" * (len(self.files) > 1)
            raise Location(path, path).error(f"there is no {what} in it{others}.")

    def shards(self, rows: Any) -> Any:
        """The number of each row's file."""
        return self._edges.searchsorted(rows, "right") - 1

    def find(self, row: int) -> tuple[IndexedFile, int]:
        """A row's file, and its number there."""
        shard = self.shards(row)
        return self.files[shard], int(row - self._edges[shard])

    def by_file(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each file of these rows: its number, their positions in `rows`, and their numbers."""
        for shard, positions in grouped(self.shards(rows)):
            positions = positions[rows[positions].argsort(kind="stable")]
            yield shard, positions, rows[positions] - self._edges[shard]

    def read(self, wanted: Sequence[Ranges]) -> list[list[bytes]]:
        """The bytes of each group of ranges."""
        local = [self.files[shard].local() for shard, _, _ in wanted]
        far = [_keys(*ranges) for ranges, path in zip(wanted, local, strict=True) if not path]
        found = self._fetch([key for keys in far for key in keys]) if far else {}
        return [
            self.files[shard].read(path, starts, stops)
            if path
            else [found[key] for key in _keys(shard, starts, stops)]
            for (shard, starts, stops), path in zip(wanted, local, strict=True)
        ]

    def prefetch(self, wanted: Sequence[Ranges]) -> object:
        """Fetch remote ranges in bulk. `read` serves them from memory while the result is kept."""
        keys = [key for each in wanted if not self.files[each[0]].local() for key in _keys(*each)]
        if not keys or sum(stop - start for _, start, stop in keys) > _MAX_PREFETCH_BYTES:
            return None
        window = _Window(self._fetch(keys))
        with self._lock:
            self._windows.add(window)
        return window

    def _fetch(self, keys: list[tuple[int, int, int]]) -> dict[tuple[int, int, int], bytes]:
        with self._lock:
            windows = list(self._windows)
        found = {key: b"" for key in keys if key[1] == key[2]}
        for window in windows:
            found |= {key: window.parts[key] for key in keys if key in window.parts}
        if missing := {key: bytearray(key[2] - key[1]) for key in keys if key not in found}:
            spans = [
                remote.Span(self.files[shard].path, start, memoryview(into))
                for (shard, start, _), into in missing.items()
            ]
            try:
                remote.fill(spans, _REMOTE_GAP_BYTES)
            finally:
                # The bytes have no checksums, so only its version tells a replaced object.
                touched = [self.versions[shard] for shard in {key[0] for key in missing}]
                concurrently(check_unchanged, touched, remote.REQUESTS)
            del spans
        return found | {key: bytes(missing.pop(key)) for key in list(missing)}


def _keys(shard: int, starts: np.ndarray, stops: np.ndarray) -> list[tuple[int, int, int]]:
    return list(zip(itertools.repeat(shard), starts.tolist(), stops.tolist()))
