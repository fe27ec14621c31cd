"""Arrow columns by random access, wherever they are kept."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import Location
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.rows import grouped
from jaxdata._core.source import Checksums, FileVersion
from jaxdata._sources.arrow import values
from jaxdata._sources.arrow.schema import leaves_of, plain_type
from jaxdata._sources.records.tfrecord import DAMAGED

# Saved states depend on these three.
_SAMPLE_ROWS = 256
_WHOLE_BYTES = 64 << 20
_DIGEST_ROWS = 16384


class Found(NamedTuple):
    """Of the rows that were asked for, those at `positions` are items `items` of `array`.

    `memo` keeps what a reader has worked out about the array, for as long as the array is kept.
    """

    array: pa.Array
    items: np.ndarray
    positions: np.ndarray
    memo: dict[str, Any]


class Table:
    """Columns of equal length. A table gives `__len__`, `find` and `fingerprint`, and pickles."""

    #: The columns, with the types that they are stored in.
    schema: pa.Schema
    file_versions: Sequence[FileVersion] = ()
    remote = False

    def __len__(self) -> int:
        raise NotImplementedError

    def find(self, column: str, rows: np.ndarray) -> Iterator[Found]:
        """The arrays that hold these rows, all of one plain type."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Identity of the data, whatever its path."""
        raise NotImplementedError

    def checksums(self) -> frozenset[Checksums]:
        """As for a `Source`."""
        return frozenset()

    def prefetch(self, rows: np.ndarray, columns: Sequence[str]) -> object:
        """As for a `Source`."""
        return None

    def locate(self, row: int) -> Location:
        """Where a row is stored."""
        return Location(f"row {row}", record=row)

    def take(self, column: str, rows: np.ndarray) -> pa.Array:
        """One or more rows of a column, in this order."""
        # Not `ChunkedArray.take`, which joins all chunks of a list or text column first.
        found = self.find(column, rows)
        parts = [(values.take(array, items), at) for array, items, at, _ in found]
        if len(parts) == 1:
            joined, positions = parts[0]
        else:
            joined = pa.concat_arrays([array for array, _ in parts])
            positions = np.concatenate([at for _, at in parts])
        in_order = (positions[1:] > positions[:-1]).all()
        return joined if in_order else values.take(joined, positions.argsort())


class Chunks:
    """Arrays laid end to end. Each goes through `prepare(array, its first row)` when first used."""

    def __init__(
        self, arrays: list[pa.Array], prepare: Callable[[pa.Array, int], pa.Array] | None = None
    ) -> None:
        self._arrays, self._prepare = arrays, prepare
        self._edges = np.cumsum([0, *map(len, arrays)])
        self._ready: dict[int, tuple[pa.Array, dict[str, Any]]] = {}

    def find(self, rows: np.ndarray) -> Iterator[Found]:
        """As for a `Table`."""
        chunks = self._edges.searchsorted(rows, "right") - 1
        items = rows - self._edges[chunks]
        for chunk, at in grouped(chunks):
            if chunk not in self._ready:
                array, first = self._arrays[chunk], int(self._edges[chunk])
                self._ready[chunk] = self._prepare(array, first) if self._prepare else array, {}
            array, memo = self._ready[chunk]
            yield Found(array, items[at], at, memo)


def as_plain(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """An array in the plain type of its column."""
    while isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    return array if array.type == kind else array.cast(kind)


class MemoryTable(Table):
    """A `pyarrow.Table`, in memory or mapped, read in place."""

    def __init__(self, table: pa.Table) -> None:
        self.table, self.schema = table, table.schema
        self._columns: dict[str, Chunks] = {}

    def __reduce__(self) -> tuple:
        return MemoryTable, (self.table,)

    def __len__(self) -> int:
        return self.table.num_rows

    def find(self, column: str, rows: np.ndarray) -> Iterator[Found]:
        """The chunks that hold these rows."""
        if column not in self._columns:
            stored = self.table.column(column)
            prepare = functools.partial(self._prepare, column, plain_type(stored.type))
            self._columns[column] = Chunks(stored.chunks, prepare)
        return self._columns[column].find(rows)

    def _prepare(self, column: str, kind: pa.DataType, array: pa.Array, row: int) -> pa.Array:
        try:
            # Arrow trusts a mapped file's offsets, and would read outside it.
            array.validate(full=bool(self.file_versions))
        except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
            problem = f"{column!r} is not valid in the {len(array):,} rows from here ({error})"
            raise self.locate(row).error(f"{problem}. {DAMAGED}") from None
        return as_plain(array, kind)

    def fingerprint(self) -> str:
        """A digest of the values, however they are chunked: of all to 64 MiB, else of a sample."""
        if not len(self):
            return digest(0)
        found, size = self._digest(sample := evenly_spaced(len(self), _SAMPLE_ROWS))
        if size * len(self) > _WHOLE_BYTES * len(sample):
            return digest(len(self), found)
        starts = range(0, len(self), _DIGEST_ROWS)
        parts = (np.arange(start, min(start + _DIGEST_ROWS, len(self))) for start in starts)
        return digest(len(self), [self._digest(rows)[0] for rows in parts])

    def _digest(self, rows: np.ndarray) -> tuple[Mapping[str, Any], int]:
        """A digest of each leaf of these rows, and the bytes in their values."""
        found, size = {}, 0
        taken = functools.lru_cache(1)(lambda column: self.take(column, rows))
        for name, leaf in leaves_of(self.schema, {}).items():
            if leaf.field is None:
                continue
            items = values.items_of(
                taken(leaf.column), leaf, (None,) * leaf.depth, lambda i: self.locate(int(rows[i]))
            )
            stored = values.stored_values(items)
            if stored.dtype == object:
                texts = [x.encode() if isinstance(x, str) else x or b"" for x in stored]
                data, stored = b"".join(texts), np.fromiter(map(len, texts), np.int64)
            else:
                data = b""
            parts = [*items.levels, values.nulls_of(items.array), stored]
            found[name] = [*map(array_digest, parts), hashlib.sha256(data).hexdigest()]
            size += stored.nbytes + len(data)
        return found, size
