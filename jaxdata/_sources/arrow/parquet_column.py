"""One column of one Parquet file by random access: decoded as needed, or from a local copy."""

import bisect
import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxdata._core.cache.folder import (
    cache_root,
    locked,
    replacing,
    scratch_folder,
    warn_unwritable,
)
from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.errors import CacheWriteError, DataError, FileAccessError, log, writing
from jaxdata._core.fingerprint import digest
from jaxdata._core.progress import Progress
from jaxdata._core.rows import grouped
from jaxdata._io import files
from jaxdata._io.access import check_unchanged
from jaxdata._sources.arrow.parquet_file import ParquetFile
from jaxdata._sources.arrow.table import Chunks, Found

#: Decoded pieces that the process keeps, over all files.
MEMORY_BYTES = 128 << 20
PIECE_BYTES = 8 << 20
_COPY_CHUNK_BYTES = 32 << 20
# Reads that use one in this many of the rows that they decode waste nothing.
_FAIR_RATIO = 4


class _Recent:
    """The pieces that were used last."""

    def __init__(self) -> None:
        self._pieces: collections.OrderedDict[Hashable, tuple[pa.Array, int]]
        self._pieces, self._bytes, self._lock = collections.OrderedDict(), 0, threading.Lock()

    def get(self, key: Hashable) -> pa.Array | None:
        with self._lock:
            if key not in self._pieces:
                return None
            self._pieces.move_to_end(key)
            return self._pieces[key][0]

    def put(self, key: Hashable, piece: pa.Array) -> None:
        with self._lock:
            self._bytes -= self._pieces.pop(key, (None, 0))[1]
            self._pieces[key] = piece, piece.get_total_buffer_size()
            self._bytes += self._pieces[key][1]
            while self._bytes > MEMORY_BYTES and len(self._pieces) > 1:
                self._bytes -= self._pieces.popitem(last=False)[1][1]


_RECENT = _Recent()


class _Group:
    """A row group, which can only be decoded from its start.

    Attributes:
        starts: The first row of each piece that has been seen, ascending.
        pieces: What is left of a pass that is under way.
        upcoming: The first row of that pass's next piece.
        fault: Why there is nothing from its row on.
    """

    def __init__(self, start: int) -> None:
        self.lock, self.starts, self.upcoming = threading.Lock(), [start], start
        self.pieces: Iterator[pa.Array] | None = None
        self.fault: DataError | None = None


class ParquetColumn:
    """Rows of a column. It counts the rows that are decoded in vain, to tell when a copy pays.

    Args:
        file: Where the column is.
        name: Its name at the top level.
        kind: The plain type to give it in.
        piece_bytes: How much to decode at a time.
        keep: Whether a copy belongs in the shared cache, rather than in a temporary folder.
    """

    def __init__(
        self, file: ParquetFile, name: str, kind: pa.DataType, piece_bytes: int, keep: bool
    ) -> None:
        if not files.is_remote(file.version.path):  # memory or a copy may spare us the file
            check_unchanged(file.version)
        self._file, self._name, self._kind = file, name, kind
        self._piece_bytes, self._keep = piece_bytes, keep
        self._key = digest("parquet", file.version, name, str(kind))
        self._groups: dict[int, _Group] = {}
        self._wasted, self._lock, self._may_copy = 0, threading.Lock(), True
        self._copy = self._open_copy(cache_root() / f"inflated-{self._key}") if keep else None

    @property
    def is_wasteful(self) -> bool:
        """Whether more has been decoded in vain than making a copy would decode."""
        return self._copy is None and self._wasted > len(self._file)

    def find(self, rows: np.ndarray, copy: bool = True) -> Iterator[Found]:
        """As for a `Table`. With `copy`, a local copy is made once that pays."""
        groups = self._file.edges.searchsorted(rows, "right") - 1
        for group, at in grouped(groups) if self._copy is None else [(0, np.arange(len(rows)))]:
            if copy and self.is_wasteful:
                self._make_copy()
            if self._copy is not None:
                for found in self._copy.find(rows[at]):
                    yield found._replace(positions=at[found.positions])
                continue
            at = at[rows[at].argsort(kind="stable")]
            while len(at):
                start, piece = self._piece(group, int(rows[at[0]]))
                here, at = np.split(at, [rows[at].searchsorted(start + len(piece))])
                self._wasted = max(0, self._wasted - _FAIR_RATIO * len(here))
                yield Found(piece, rows[here] - start, here, {})

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Leave the reads of a block out of the count."""
        before = self._wasted
        try:
            yield
        finally:
            self._wasted = min(before, self._wasted)

    def _piece(self, number: int, row: int) -> tuple[int, pa.Array]:
        """The first row of the piece that holds a row, and the piece."""
        group = self._groups.setdefault(number, _Group(int(self._file.edges[number])))
        with group.lock:
            start = group.starts[bisect.bisect(group.starts, row) - 1]
            if (piece := _RECENT.get((self._key, start))) is not None and row < start + len(piece):
                return start, piece
            if (fault := group.fault) and row >= (fault.record or 0):
                raise DataError(*fault.args, path=fault.path, record=fault.record)
            pieces, end, group.pieces = group.pieces, group.upcoming, None
            if pieces is None or end > row:
                pieces = self._file.pieces(number, self._name, self._kind, self._piece_bytes)
                end = group.starts[0]
            while end <= row:
                try:
                    piece = next(pieces)
                except DataError as error:
                    group.fault = None if isinstance(error, FileAccessError) else error
                    raise
                start, end = end, end + len(piece)
                self._wasted += len(piece)
                _RECENT.put((self._key, start), piece)
                if start > group.starts[-1]:
                    group.starts.append(start)
            if end < self._file.edges[number + 1]:
                group.pieces, group.upcoming = pieces, end
                _remember_pass(group, self._piece_bytes)
            return start, piece

    def _open_copy(self, path: Path) -> Chunks | None:
        def checked(array: pa.Array, _: int) -> pa.Array:
            try:
                array.validate(full=True)
            except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
                raise FileAccessError(
                    f"{path}, a copy of {self._name!r} in {self._file.version.path}, is not "
                    f"valid ({error}). Delete it to have it made again.",
                    path=str(path),
                ) from None
            return array

        try:
            table = pa.ipc.open_file(pa.py_buffer(map_file(path))).read_all()
        except (OSError, pa.ArrowInvalid):
            return None
        return Chunks(table.column(0).chunks, checked)

    def _make_copy(self) -> None:
        with self._lock:
            if self._copy is not None or not self._may_copy:
                return
            try:
                path = (cache_root() if self._keep else scratch_folder()) / f"inflated-{self._key}"
                with locked(path):
                    if (copy := self._open_copy(path)) is None:
                        self._write_copy(path)
                self._copy = copy or self._open_copy(path)
            except CacheWriteError as error:
                warn_unwritable(error)
            except FileAccessError:
                raise
            except DataError as error:  # the rows that are asked for may be sound
                log.warning("Reading %s without a local copy: %s", self._file.version.path, error)
            self._may_copy = False

    def _write_copy(self, path: Path) -> None:
        """The column in Arrow's file format, uncompressed, so that it can be mapped."""
        file, schema = self._file, pa.schema([(self._name, self._kind)])
        title = f"Copying {self._name} of {file.version.path.rpartition('/')[2]}"
        with replacing(path) as partial, Progress(title, len(file)) as progress:
            with writing(path):
                writer = pa.ipc.new_file(str(partial), schema)
            for chunk in self._copy_chunks():
                with writing(path):
                    writer.write_batch(pa.RecordBatch.from_arrays([chunk], schema=schema))
                progress.advance(len(chunk))
            with writing(path):
                writer.close()

    def _copy_chunks(self) -> Iterator[pa.Array]:
        """Large arrays, whatever the row groups' size: each that a read touches has a cost."""
        held, size = [], 0
        for group in range(len(self._file.edges) - 1):
            for piece in self._file.pieces(group, self._name, self._kind, PIECE_BYTES):
                held.append(piece)
                size += piece.get_total_buffer_size()
                if size >= _COPY_CHUNK_BYTES:
                    yield pa.concat_arrays(held)
                    held, size = [], 0
        if held:
            yield pa.concat_arrays(held)


_passes: collections.OrderedDict[_Group, None] = collections.OrderedDict()
_passes_lock = threading.Lock()


def _remember_pass(group: _Group, size: int) -> None:
    """A pass that is under way holds buffers, so only the latest are kept."""
    with _passes_lock:
        _passes[group] = None
        _passes.move_to_end(group)
        while len(_passes) > 1 and len(_passes) * size > MEMORY_BYTES // 2:
            _passes.popitem(last=False)[0].pieces = None
