"""One column of one Parquet file by random access: decoded as needed, or from a local copy.

A row group can only be decoded from its start. Reads in order, or by blocks, carry a pass over it
on, piece by piece. Scattered reads would decode it again and again, so they get a copy to map.
"""

import bisect
import functools
import itertools
import operator
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
import pyarrow as pa

from jaxdata._core.cache.folder import ensure_stores, open_store, warn_unwritable
from jaxdata._core.cache.shared import cache_root
from jaxdata._core.cache.store import Store, StoreWriter
from jaxdata._core.cache.temporary import scratch_folder
from jaxdata._core.errors import CacheWriteError, DataError, FileAccessError, advise, log
from jaxdata._core.fields import Field, object_array
from jaxdata._core.fingerprint import digest
from jaxdata._core.progress import Progress
from jaxdata._core.source import Decoding
from jaxdata._io import files
from jaxdata._io.access import check_unchanged
from jaxdata._sources.arrow.chunks import Chunks, Selection
from jaxdata._sources.arrow.parquet_file import ParquetFile, coalesce

#: The latest decoded pieces and unfinished passes, over all files, each with its bytes.
RECENT: Any = cachetools.LRUCache(128 << 20, getsizeof=operator.itemgetter(1))
_recent_lock = threading.Lock()
_COPY_CHUNK_BYTES = 32 << 20


def _remember(key: Hashable, value: Any, piece: pa.Array) -> None:
    """Keep a piece, or the pass that gave it, whose buffers count as that much again."""
    with _recent_lock:
        RECENT[key] = value, min(piece.get_total_buffer_size(), RECENT.maxsize)


class ParquetColumn:
    """Rows of a column.

    Args:
        file: Where the column is.
        name: Its name at the top level.
        piece_bytes: How much to decode at a time.
        int96_unit: The unit in which to read Spark's timestamps.
        keep: Whether a copy belongs in the shared cache, rather than in a temporary folder.
    """

    def __init__(
        self, file: ParquetFile, name: str, piece_bytes: int, int96_unit: str, keep: bool
    ) -> None:
        if not files.is_remote(file.version.path):  # memory or a copy may spare us the file
            check_unchanged(file.version)
        self._file, self._name, self._keep = file, name, keep
        self._pieces = functools.partial(file.pieces, name, piece_bytes, int96_unit)
        self._key = f"inflated-{digest('parquet 2', file.version, name, int96_unit)}"
        #: For each row group: a lock, and the first row of each piece that has been seen.
        self._groups: dict[int, tuple] = {}
        self._unused, self._lock, self._may_copy = 0, threading.Lock(), True
        self._copy: Chunks | None = None
        if keep and (store := open_store(cache_root() / self._key)):
            self._use_copy(store)

    def select(
        self, rows: np.ndarray, positions: np.ndarray, may_copy: bool = True
    ) -> Iterator[Selection]:
        """The arrays that hold these ascending rows, which were asked for at these positions.

        `may_copy` is false for the blocks of remote files, which are meant to spare the disk.
        """
        done = 0
        while done < len(rows):
            # Reads have decoded the column twice over, and used under a quarter of that.
            if self._copy is None and self._unused > 2 * len(self._file):
                if may_copy:
                    self._make_copy()
                else:
                    advise(
                        "These blocks are much smaller than the Parquet row groups, so each group "
                        "is downloaded many times an epoch. Use jaxdata.Blocks('auto')."
                    )
            if self._copy is not None:
                yield from self._copy.select(rows[done:], positions[done:])
                return
            start, piece = self._piece(int(rows[done]))
            stop = int(rows.searchsorted(start + len(piece)))
            self._unused = max(0, self._unused - 4 * (stop - done))
            yield Selection(piece, rows[done:stop] - start, positions[done:stop])
            done = stop

    def _piece(self, row: int) -> tuple[int, pa.Array]:
        """The first row of the piece that holds a row, and the piece."""
        number = bisect.bisect(self._file.edges, row) - 1
        first, last = self._file.edges[number : number + 2].tolist()
        lock, starts = self._groups.setdefault(number, (threading.Lock(), [first]))
        with lock:  # which is also the key of the group's unfinished pass
            start = starts[bisect.bisect(starts, row) - 1]
            with _recent_lock:
                piece, _ = RECENT.get((self._key, start), ((), 0))
                if row < start + len(piece):
                    return start, piece
                (end, pieces), _ = RECENT.pop(lock, ((last, None), 0))
            if end > row:
                end, pieces = first, self._pieces(number)
            while end <= row:
                piece = next(pieces)
                start, end = end, end + len(piece)
                self._unused += len(piece)
                _remember((self._key, start), piece, piece)
                if start > starts[-1]:
                    starts.append(start)
            if end < last:
                _remember(lock, (end, pieces), piece)
            return start, piece

    def _use_copy(self, store: Store) -> None:
        streams = store.read(np.arange(len(store)), ["ipc"], Decoding(borrowed=("ipc",)))["ipc"]
        arrays = [pa.ipc.open_stream(pa.py_buffer(each)).read_next_batch()[0] for each in streams]
        self._copy = Chunks(arrays, lambda _: str(store.folder))  # which keeps the store open

    def _make_copy(self) -> None:
        with self._lock:
            if not self._may_copy:
                return
            try:
                path = (cache_root() if self._keep else scratch_folder()) / self._key
                self._use_copy(*ensure_stores([path], self._write_copy))
            except CacheWriteError as error:
                warn_unwritable(error)
            except FileAccessError:
                raise
            except DataError as error:  # the rows that are asked for may be sound
                log.info("Reading %s without a local copy: %s", self._file.version.path, error)
            self._may_copy = False

    def _write_copy(self, folders: list[Path]) -> None:
        """A store whose rows are Arrow streams, uncompressed, so that they can be mapped."""
        groups = np.flatnonzero(np.diff(self._file.edges)).tolist()
        pieces = itertools.chain.from_iterable(map(self._pieces, groups))
        title = f"Copying {self._name} of {self._file.version.path.rpartition('/')[2]}"
        writer = StoreWriter(folders[0], {"ipc": Field((None,), np.uint8)}, identified=False)
        with Progress(title, len(self._file)) as progress:
            # Large arrays, whatever the row groups' size: each that a read touches has a cost.
            for chunk in coalesce(pieces, _COPY_CHUNK_BYTES):
                batch, sink = pa.record_batch([chunk], [self._name]), pa.BufferOutputStream()
                pa.ipc.new_stream(sink, batch.schema).write_batch(batch)
                writer.append({"ipc": object_array([np.frombuffer(sink.getvalue(), np.uint8)])})
                progress.advance(len(chunk))
        writer.finish(f"{self._file.version.path}: {self._name}")
