"""Parquet files laid end to end."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.fields import Batch, join
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import grouped
from jaxdata._core.source import STRICT, Decoding, FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files, remote
from jaxdata._io.checksums import ChecksummedSource
from jaxdata._io.prefetched import Prefetched
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.arrow import parquet_column
from jaxdata._sources.arrow.chunks import Chunks, Selection, gather
from jaxdata._sources.arrow.parquet_column import ParquetColumn
from jaxdata._sources.arrow.parquet_file import ParquetFile
from jaxdata._sources.arrow.source import ArrowSource
from jaxdata._sources.options import ReadOptions

_MAX_PIECE_BYTES = 8 << 20


class ParquetSource(ArrowSource, ChecksummedSource):
    """The rows of Parquet files, whose columns may differ."""

    def __init__(self, versions: Sequence[FileVersion], options: ReadOptions) -> None:
        threads = remote.REQUESTS if files.is_remote(versions[0].path) else 0
        self._files = concurrently(ParquetFile, versions, threads)
        FileSource.__init__(self, Shards(versions, [*map(len, self._files)]))
        if len(self):
            self.chunk = max(self._files, key=len).chunk()
        schemas = [file.schema for file in self._files]
        keys = [digest(s.columns.names, str(s.columns.types), s.features) for s in schemas]
        # For each file, the number of the first that has the same schema.
        self._schema_ids = np.array([*map(keys.index, keys)])
        distinct = [schemas[i] for i, _ in grouped(self._schema_ids)]
        # A wide table's pieces are smaller, so that a few of each column stay in memory.
        width = len(schemas[0].columns) or 1
        self._piece_bytes = min(_MAX_PIECE_BYTES, parquet_column.RECENT.maxsize // (4 * width))
        # Spark's timestamps have a wider range than nanoseconds do.
        self._coarse_times = {
            name.partition("/")[0]
            for name, field in options.spec.items()
            if field.dtype.kind == "M" and field.dtype != "M8[ns]"
        }
        self._keep_copies = bool(options.cache)
        ArrowSource.__init__(self, distinct, options)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(digest([file.digest for file in self._files]), self.decoding)

    @functools.cached_property
    def index_columns(self) -> list[Any]:
        """The columns in which pandas or Dask stored a frame's index."""
        return (self._files[0].schema.columns.pandas_metadata or {}).get("index_columns", [])

    def _column(self, file: int, name: str) -> ParquetColumn:
        if (file, name) not in self._opened:
            unit = "us" if name in self._coarse_times else "ns"
            self._opened[file, name] = ParquetColumn(
                self._files[file], name, self._piece_bytes, unit, self._keep_copies
            )
        return self._opened[file, name]

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Arrow joins only arrays of one type, so files of each schema are read apart.
        groups = [at for _, at in grouped(self._schema_ids[self.shards.shard_of(rows)])]
        if len(groups) < 2:
            return super().read(rows, fields, decoding)
        batch = join([self.read(rows[at], fields, decoding) for at in groups])
        order = np.concatenate(groups).argsort()
        return {name: column[order] for name, column in batch.items()}

    def select(self, column: str, rows: np.ndarray) -> Iterator[Selection]:
        found, rest = self._opened.setdefault(column, Prefetched()).find(rows)
        for chunks, at, places in found:
            yield from chunks.select(at, places)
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
        threads = remote.DOWNLOADS if self.remote else 0

        def fetch_column(name: str) -> object:
            def fetch(run: tuple[int, np.ndarray]) -> pa.Array:
                file, records = run
                return gather(self._column(file, name).select(records, records, not self.remote))

            chunks = Chunks(concurrently(fetch, runs, threads))
            return self._opened.setdefault(name, Prefetched()).add(rows, chunks)

        columns = {self._fields[name].column for name in fields if runs}
        return concurrently(fetch_column, list(columns), threads)
