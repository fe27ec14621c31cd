"""Parquet files laid end to end."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import advise
from jaxdata._core.fields import Batch, join
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import grouped
from jaxdata._core.source import STRICT, Checksums, Decoding, FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files, remote
from jaxdata._io.checksums import checksums_of
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.arrow import parquet_column, values
from jaxdata._sources.arrow.chunks import Chunks, Selection
from jaxdata._sources.arrow.parquet_column import ParquetColumn
from jaxdata._sources.arrow.parquet_file import ParquetFile
from jaxdata._sources.arrow.schema import TableSchema
from jaxdata._sources.arrow.source import ArrowSource
from jaxdata._sources.options import ReadOptions

_MAX_PIECE_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class _Prefetched:
    """Distinct, ascending rows of some columns, in memory."""

    rows: np.ndarray
    columns: dict[str, Chunks]


class ParquetSource(ArrowSource, FileSource):
    """The rows of Parquet files, whose columns may differ."""

    def __init__(self, versions: Sequence[FileVersion], options: ReadOptions) -> None:
        is_remote = any(files.is_remote(version.path) for version in versions)
        self._files = concurrently(ParquetFile, versions, remote.REQUESTS if is_remote else 0)
        FileSource.__init__(self, Shards(versions, [len(file) for file in self._files]))
        distinct: dict[str, TableSchema] = {}
        keys = []
        for file in self._files:
            schema = file.schema()
            keys.append(digest(schema.columns.names, str(schema.columns.types), schema.features))
            distinct.setdefault(keys[-1], schema)
        #: For each file, a number that it shares with those of the same schema.
        self._schema_ids = np.unique(keys, return_inverse=True)[1]
        # A wide table's pieces are smaller, so that a few of each column stay in memory.
        width = max(len(schema.columns) for schema in distinct.values()) or 1
        self._piece_bytes = min(_MAX_PIECE_BYTES, parquet_column.RECENT.maxsize // (4 * width))
        # Spark's timestamps have a wider range than nanoseconds do.
        self._coarse_times = {
            name.partition("/")[0]
            for name, field in options.spec.items()
            if field.dtype.kind == "M" and field.dtype != "M8[ns]"
        }
        self._keep_copies = bool(options.cache)
        self.__setstate__({})
        ArrowSource.__init__(self, list(distinct.values()), options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_columns", "_prefetched", "_lock"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._columns: dict[tuple[int, str], ParquetColumn] = {}
        self._prefetched: weakref.WeakSet[_Prefetched] = weakref.WeakSet()
        self._lock = threading.Lock()

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(digest([file.digest for file in self._files]), self.decoding)

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        return frozenset([checksums_of(self.file_versions)])

    def _column(self, file: int, name: str) -> ParquetColumn:
        with self._lock:
            if (file, name) not in self._columns:
                unit = "us" if name in self._coarse_times else "ns"
                self._columns[file, name] = ParquetColumn(
                    self._files[file], name, self._piece_bytes, unit, self._keep_copies
                )
            return self._columns[file, name]

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Arrow joins only arrays of one type, so files of each schema are read apart.
        groups = [at for _, at in grouped(self._schema_ids[self.shards.shard_of(rows)])]
        if len(groups) < 2:
            return super().read(rows, fields, decoding)
        batch = join([self.read(rows[at], fields, decoding) for at in groups])
        order = np.concatenate(groups).argsort()
        return {name: column[order] for name, column in batch.items()}

    def select(self, column: str, rows: np.ndarray) -> Iterator[Selection]:
        with self._lock:
            windows = [window for window in self._prefetched if column in window.columns]
        rest = np.arange(len(rows))
        for window in windows:
            at = window.rows.searchsorted(rows[rest]).clip(max=len(window.rows) - 1)
            held = window.rows[at] == rows[rest]
            yield from window.columns[column].select(at[held], rest[held])
            rest = rest[~held]
        for file, at, records in self.shards.by_file(rows[rest]):
            yield from self._column(file, column).select(records, rest[at])

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        """Decode each row group that these rows lie in once, and keep only the rows."""
        rows = np.unique(rows)
        runs = [
            (file, records[at])
            for file, _, records in self.shards.by_file(rows)
            for _, at in grouped(self._files[file].edges.searchsorted(records, "right"))
        ]
        parts: dict[str, list[pa.Array]] = {self._fields[name].column: [] for name in fields}
        jobs = [(name, self._column(file, name), own) for name in parts for file, own in runs]

        def fetch(job: tuple[str, ParquetColumn, np.ndarray]) -> list[pa.Array]:
            _, column, records = job
            selections = column.select(records, records, may_copy=not self.remote)
            return [values.take(array, items) for array, items, _ in selections]

        fetched = concurrently(fetch, jobs, remote.DOWNLOADS if self.remote else 0)
        for (name, *_), arrays in zip(jobs, fetched, strict=True):
            parts[name] += arrays
        if self.remote and any(column.is_scattered for _, column, _ in jobs):
            size = 4 * max(np.diff(file.edges).max(initial=1) for file in self._files)
            advise(
                "These blocks are much smaller than the Parquet row groups, so each group is "
                f"downloaded many times an epoch. Use jaxdata.Blocks(size={size}, window=2)."
            )
        window = _Prefetched(
            rows, {name: Chunks(arrays) for name, arrays in parts.items() if arrays}
        )
        with self._lock:
            self._prefetched.add(window)
        return window
