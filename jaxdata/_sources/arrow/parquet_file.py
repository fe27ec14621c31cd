"""One Parquet file: its footer, and its columns decoded in order, a few megabytes at a time."""

import contextlib
import functools
import hashlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxdata._core.errors import DataError, Location, RemoteError
from jaxdata._core.source import FileVersion
from jaxdata._io import files, remote
from jaxdata._io.access import check_unchanged, reading
from jaxdata._sources.arrow.schema import plain_type
from jaxdata._sources.arrow.table import as_plain
from jaxdata._sources.records.tfrecord import DAMAGED, MAX_INFLATION

MAX_FOOTER_BYTES = 256 << 20
#: The most that a column may hold for each row, on average over a row group.
MAX_VALUE_BYTES = 1 << 30

_MAGIC = b"PAR1"
_TAIL_BYTES = 16 << 10
_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
# The footer doesn't tell how large the values are that a dictionary repeats.
_DICTIONARY_BATCH_ROWS = 256


class _Ranges(io.RawIOBase):
    """A local or remote file for pyarrow to read, which holds no descriptor."""

    def __init__(self, version: FileVersion) -> None:
        self._version, self._at = version, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._version.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        path, end = self._version[:2]
        start, self._at = min(self._at, end), end if size < 0 else min(self._at + size, end)
        with reading(path):
            return files.read_range(path, start, self._at)


class _UnreadError(Exception):
    """pyarrow has come as far as reading."""


class _Unreadable(_Ranges):
    def read(self, size: int = -1) -> bytes:
        raise _UnreadError


class ParquetFile:
    """A file whose footer has been read. It pickles without the footer.

    Attributes:
        version: The file.
        edges: The first row of each row group, and the number of rows.
        digest: Of the footer, which has the schema and each column's sizes, minima and maxima.
    """

    def __init__(self, version: FileVersion) -> None:
        self.version = version
        footer = self._read_footer()
        self.digest = hashlib.sha256(footer).hexdigest()[:32]
        self._metadata = metadata = self._parse(footer)
        counts = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        if min(counts, default=0) < 0 or sum(counts) != metadata.num_rows:
            raise self._fault(f"its row groups don't add up to its rows. {DAMAGED}")
        self.edges = np.cumsum([0, *counts])

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("version", "digest", "edges")}

    def __len__(self) -> int:
        return int(self.edges[-1])

    def locate(self, row: int) -> Location:
        """Where a row of this file is."""
        return Location(f"{self.version.path}, row {row}", self.version.path, row)

    def _fault(self, problem: str) -> DataError:
        return Location(self.version.path, self.version.path).error(problem)

    def _read_footer(self) -> bytes:
        path, size = self.version[:2]
        with reading(path):
            tail = files.read_range(path, max(0, size - _TAIL_BYTES), size)
            length = int.from_bytes(tail[-8:-4], "little") + 8
            if not tail.endswith(_MAGIC) or length + len(_MAGIC) > size:
                start = files.read_range(path, 0, min(size, 32))
                if start.startswith(b"version https://git-lfs"):
                    raise self._fault("this is a Git LFS pointer. Run `git lfs pull`.")
                if start.startswith(_MAGIC) or not start:
                    raise self._fault(f"the file is truncated: it has no footer. {DAMAGED}")
                raise self._fault(f"not a Parquet file; it starts {start[:16]!r}. Leave it out.")
            if length > MAX_FOOTER_BYTES:
                raise self._fault(
                    f"a footer of {length:,} bytes is above the limit of 256 MiB. "
                    "Write the file again with fewer row groups."
                )
            whole = length <= len(tail)
            return tail[-length:] if whole else files.read_range(path, size - length, size)

    def _parse(self, footer: bytes) -> Any:
        with self._footer_faults():
            return pq.read_metadata(pa.BufferReader(_MAGIC + footer))

    @contextlib.contextmanager
    def _footer_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowNotImplementedError) as error:
            reason = str(error).strip()
            raise self._fault(f"the footer can't be read ({reason}). {DAMAGED}") from None

    @functools.cached_property
    def _metadata(self) -> Any:
        check_unchanged(self.version)
        return self._parse(self._read_footer())

    def _reader(self, buffer_bytes: int = 1, kind: type[_Ranges] = _Ranges) -> Any:
        reader = pq.ParquetReader()
        reader.open(
            pa.PythonFile(kind(self.version), "r"),
            metadata=self._metadata,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        return reader

    @functools.cached_property
    def _probe(self) -> Any:
        """A reader that gets no further than the footer."""
        return self._reader(kind=_Unreadable)

    @functools.cached_property
    def _readers(self) -> dict[int, Any]:
        """By batch size, which a reader's passes share. Opening one costs for every column."""
        return {}

    def schema(self) -> pa.Schema:
        """The columns."""
        with self._footer_faults():
            schema = self._probe.schema_arrow
            # Names are decoded only when asked for.
            str([plain_type(column.type) for column in schema] + schema.names)
        return schema

    @functools.cached_property
    def _indices(self) -> dict[str, list[int]]:
        """The file's own columns, which are leaves, under each column at the top level."""
        found: dict[str, list[int]] = {}
        for index, path in enumerate(self._probe.column_paths):
            found.setdefault(path[0], []).append(index)
        return found

    def pieces(self, group: int, column: str, kind: pa.DataType, size: int) -> Iterator[pa.Array]:
        """A column of a row group, as arrays of a plain type and of about `size` bytes."""
        row, end = self.edges[group : group + 2].tolist()
        held: list[pa.Array] = []
        count = total = 0
        try:
            for array in self._batches(group, column) if end > row else ():
                held.append(array := as_plain(array, kind))
                count, total = count + len(array), total + array.get_total_buffer_size()
                if total >= size and row + count < end:
                    yield pa.concat_arrays(held)
                    row, held, count, total = row + count, [], 0, 0
            if row + count != end:
                raise ValueError("it has another number of rows than the footer says")
        except RemoteError:
            raise
        except (OSError, ValueError, IndexError, pa.ArrowNotImplementedError) as error:
            check_unchanged(self.version)
            problem = f"{column!r} can't be decoded in rows {row} to {end - 1}"
            raise self.locate(row).error(f"{problem} ({str(error).strip()}). {DAMAGED}") from None
        if held:
            yield pa.concat_arrays(held)

    def _batches(self, group: int, column: str) -> Iterator[pa.Array]:
        far, described = files.is_remote(self.version.path), self._metadata.row_group(group)
        if not far:  # asking a store would cost a request
            check_unchanged(self.version)
        small = described.num_rows <= _DICTIONARY_BATCH_ROWS and column not in self._repeated
        if small and not far and described.total_byte_size <= _BATCH_BYTES:
            count, stored = _DICTIONARY_BATCH_ROWS, 0  # measuring would cost as much as reading
        else:
            count, stored = self._measure(group, column)
        if far:  # a reader makes one request at a time
            reader = self._reader(max(1, min(stored, remote.PART_BYTES)))
        elif (reader := self._readers.get(count)) is None:
            reader = self._readers[count] = self._reader(_BUFFER_BYTES)
        for batch in reader.iter_batches(count, [group], self._indices[column], use_threads=False):
            yield batch.column(0)

    @functools.cached_property
    def _repeated(self) -> set[str]:
        """The columns with lists, in which a few stored bytes can stand for many items."""
        leaf = self._metadata.schema.column
        indices = self._indices.items()
        return {name for name, own in indices if any(leaf(i).max_repetition_level for i in own)}

    def _measure(self, group: int, column: str) -> tuple[int, int]:
        """The rows to decode at a time, and the bytes stored. Raises above the limits."""
        described = self._metadata.row_group(group)
        # Describing a damaged column aborts the process, whereas beginning to read it raises.
        with contextlib.suppress(_UnreadError):
            next(self._probe.iter_batches(1, [group], self._indices[column], use_threads=False), 0)
        chunks = [described.column(index) for index in self._indices[column]]
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        inflated = sum(chunk.total_uncompressed_size for chunk in chunks)
        # A decoded item takes at least the 4 bytes of its two levels.
        row_bytes = max(inflated, 4 * sum(c.num_values for c in chunks), 1) / described.num_rows
        if row_bytes > MAX_VALUE_BYTES or inflated > MAX_VALUE_BYTES + MAX_INFLATION * stored:
            raise self.locate(int(self.edges[group])).error(
                f"{column!r} inflates past the limit: 1 GiB a row, and for a row group 1 GiB plus "
                f"{MAX_INFLATION} times its size. Leave it out with fields=, or write smaller ones."
            )
        count = 1 << (max(1, int(_BATCH_BYTES / row_bytes)).bit_length() - 1)
        if any(c.has_dictionary_page and c.physical_type == "BYTE_ARRAY" for c in chunks):
            count = min(count, _DICTIONARY_BATCH_ROWS)
        return count, stored
