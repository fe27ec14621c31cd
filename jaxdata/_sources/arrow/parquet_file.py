"""One Parquet file: its footer, and its columns decoded in order, a few megabytes at a time."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxdata._core.errors import DataError, Location, RemoteError
from jaxdata._core.fields import in_chunks
from jaxdata._core.source import FileVersion
from jaxdata._io import files, remote
from jaxdata._io.access import RangeFile, check_unchanged, read_range
from jaxdata._io.plain import MAX_RATIO
from jaxdata._sources.arrow.schema import TableSchema, plain_type
from jaxdata._sources.records.tfrecord import DAMAGED

MAX_FOOTER_BYTES = 256 << 20
#: The most that a column may hold for each row, on average over a row group.
MAX_VALUE_BYTES = 1 << 30

_MAGIC = b"PAR1"
_TAIL_BYTES = 16 << 10
_BUFFER_BYTES = 1 << 20
# The footer doesn't tell how large the values are that a dictionary repeats.
_DICTIONARY_BATCH_ROWS = 256
_FAULTS = OSError, ValueError, IndexError, pa.ArrowNotImplementedError
_ENCRYPTED = "is encrypted. Decrypt it with pyarrow.parquet.encryption, and write a plain copy"


class _Unreadable(RangeFile):
    """Stops pyarrow once it has checked the footer's account of what it is to read."""

    def read(self, size: int) -> bytes:  # type: ignore[override]
        raise EOFError


def coalesce(arrays: Iterable[pa.Array], size: int) -> Iterator[pa.Array]:
    """Consecutive arrays, joined until they hold `size` bytes."""
    return map(pa.concat_arrays, in_chunks(arrays, pa.Array.get_total_buffer_size, size))


class ParquetFile:
    """A file whose footer has been read. It pickles without the footer.

    Attributes:
        version: The file.
        edges: The first row of each row group, and the number of rows.
        schema: The columns.
        digest: Of the footer, which has the schema and each column's sizes, minima and maxima.
    """

    def __init__(self, version: FileVersion) -> None:
        self.version, self._place = version, Location.of(version.path)
        footer = self._read_footer()
        self.digest = hashlib.sha256(footer).hexdigest()[:32]
        try:
            self._metadata = metadata = pq.read_metadata(pa.BufferReader(_MAGIC + footer))
            columns = self._probe.schema_arrow
            # Names are decoded only when asked for.
            str([plain_type(column.type) for column in columns] + columns.names)
            counts = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            if min(counts, default=0) < 0 or sum(counts) != metadata.num_rows:
                raise ValueError("its row groups don't add up to its rows")
        except _FAULTS as error:
            reason = str(error).strip()
            raise self._place.error(f"the footer can't be read ({reason}). {DAMAGED}") from None
        self.edges, self.schema = np.cumsum([0, *counts]), TableSchema.of(columns, self._place)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("version", "_place", "digest", "edges")}

    def chunk(self) -> tuple[int, int]:
        """The rows of the first row group, and about the bytes that they take once decoded."""
        group = self._metadata.row_group(0)
        return (
            group.num_rows or 1,
            group.total_byte_size + 8 * group.num_columns * group.num_rows + 1,
        )

    def __len__(self) -> int:
        return int(self.edges[-1])

    def _error(self, row: int, problem: str) -> DataError:
        return self._place._replace(record=int(row)).within(f"row {row}").error(problem)

    def _read_footer(self) -> bytes:
        size = self.version.size
        tail = read_range(self.version, max(0, size - _TAIL_BYTES), size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PARE"):
            raise self._place.error(f"the file {_ENCRYPTED}.")
        if not tail.endswith(_MAGIC) or length + len(_MAGIC) > size:
            start = read_range(self.version, 0, 16)
            if start.startswith(_MAGIC) or not start:
                raise self._place.error(f"the file is truncated: it has no footer. {DAMAGED}")
            raise self._place.error(
                f"not a Parquet file; it starts {start!r}. If it is one that was compressed as a "
                "whole, unpack it; otherwise leave it out."
            )
        if length > MAX_FOOTER_BYTES:
            raise self._place.error(
                f"a footer of {length:,} bytes is above the limit of 256 MiB. "
                "Write the file again with fewer row groups."
            )
        if length > len(tail):
            return read_range(self.version, size - length, size)
        return tail[-length:]

    @functools.cached_property
    def _metadata(self) -> Any:
        """After unpickling, the footer is read again."""
        check_unchanged(self.version)
        return ParquetFile(self.version)._metadata

    def _open(self, file: type[RangeFile], buffer_bytes: int = 1, int96_unit: str = "ns") -> Any:
        # `pq.ParquetFile` chooses columns by dotted names, which confuses "a.b" with a's member b.
        reader = pq.ParquetReader()
        reader.open(
            pa.PythonFile(file(self.version), "r"),
            metadata=self._metadata,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )
        return reader

    @functools.cached_property
    def _probe(self) -> Any:
        """A reader that gets no further than the footer."""
        return self._open(_Unreadable)

    @functools.cached_property
    def _leaves(self) -> dict[str, dict[int, Any]]:
        """Parquet's own columns under each column at the top level, by their number."""
        found: dict[str, dict[int, Any]] = {}
        for index, path in enumerate(self._probe.column_paths):
            found.setdefault(path[0], {})[index] = self._metadata.schema.column(index)
        return found

    def pieces(self, column: str, size: int, int96_unit: str, group: int) -> Iterator[pa.Array]:
        """A column of a row group, as plain arrays of about `size` bytes. Nulls if it is absent."""
        row, end = self.edges[group : group + 2].tolist()
        if column not in self._leaves:
            yield pa.nulls(end - row)
            return
        try:
            for piece in coalesce(self._batches(group, column, size, int96_unit), size):
                check_unchanged(self.version)  # after the read, so that no change goes unseen
                if row + len(piece) > end:
                    break
                yield piece
                row += len(piece)
            if row != end:
                raise ValueError("it has another number of rows than the footer says")
        except RemoteError:
            raise
        except _FAULTS as error:
            check_unchanged(self.version)
            reason = str(error).strip()
            problem = f"can't be decoded in rows {row} to {end - 1} ({reason}). {DAMAGED}"
            if "crypt" in reason:
                problem = f"{_ENCRYPTED}, or leave the column out with fields=."
            raise self._error(row, f"{column!r} {problem}") from None

    def _batches(self, group: int, column: str, size: int, unit: str) -> Iterator[pa.Array]:
        leaves, count = self._leaves[column], self._batch_rows(group, column, size)

        def read(unit: str) -> Iterator[pa.Array]:
            # A reader makes one request at a time.
            buffer = remote.PART_BYTES if files.is_remote(self.version.path) else _BUFFER_BYTES
            reader = self._open(RangeFile, buffer, unit)
            for batch in reader.iter_batches(count, [group], list(leaves), use_threads=False):
                yield batch[0].cast(plain_type(batch[0].type, large=True))

        if unit != "ns" or all(leaf.physical_type != "INT96" for leaf in leaves.values()):
            yield from read(unit)
            return
        # pyarrow lets a time wrap around that nanoseconds can't count, whereas a cast raises.
        for array, microseconds in zip(read("ns"), read("us"), strict=True):
            try:
                microseconds.cast(array.type)
            except pa.ArrowInvalid:
                raise self._error(
                    self.edges[group],
                    f"{column!r} holds a time out of the range of datetime64[ns], 1678 to 2261, "
                    f"in this row group. Pass spec={{{column!r}: 'datetime64[us]'}}.",
                ) from None
            yield array

    def _batch_rows(self, group: int, column: str, size: int) -> int:
        """The rows to decode at a time, for up to `size` bytes. Raises above the limits."""
        described, leaves = self._metadata.row_group(group), self._leaves[column]
        # Describing a damaged column aborts the process, whereas beginning to read it raises.
        with contextlib.suppress(EOFError):
            next(self._probe.iter_batches(1, [group], list(leaves), use_threads=False), None)
        chunks = [*map(described.column, leaves)]
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        inflated = sum(chunk.total_uncompressed_size for chunk in chunks)
        # A decoded item takes at least the 4 bytes of its two levels.
        row_bytes = max(inflated, 4 * sum(c.num_values for c in chunks), 1) / described.num_rows
        if row_bytes > MAX_VALUE_BYTES or inflated > MAX_VALUE_BYTES + MAX_RATIO * stored:
            raise self._error(
                self.edges[group],
                f"{column!r} inflates past the limit: 1 GiB a row, and for a row group 1 GiB plus "
                f"{MAX_RATIO} times its size. Leave it out with fields=, or write smaller ones.",
            )
        count = 1 << (max(1, int(size / row_bytes)).bit_length() - 1)
        if any(c.has_dictionary_page and c.physical_type == "BYTE_ARRAY" for c in chunks):
            return min(count, _DICTIONARY_BATCH_ROWS)
        return count
