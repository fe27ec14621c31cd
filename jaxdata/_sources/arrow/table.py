"""A `pyarrow.Table`, in memory or mapped, read in place."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.arrays import check_names
from jaxdata._core.columns import Nesting
from jaxdata._core.errors import Location
from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.rows import Rows, in_pieces
from jaxdata._core.view import copied_column
from jaxdata._sources.arrow import values
from jaxdata._sources.arrow.chunks import Chunks, Selection, gather
from jaxdata._sources.arrow.schema import TableSchema, fields_of
from jaxdata._sources.arrow.source import ArrowSource
from jaxdata._sources.options import ReadOptions

# Saved states depend on these three.
_SAMPLE_ROWS = 256
_WHOLE_BYTES = 64 << 20
_DIGEST_ROWS = 16384

TABLE = Location("The table")


class InPlaceSource(ArrowSource):
    """The rows of a table, with Hugging Face's `features` of it."""

    known_by = "table"

    def __init__(self, table: pa.Table, features: dict[str, Any], options: ReadOptions) -> None:
        self.table = table
        super().__init__([TableSchema(table.schema, features, TABLE)], options)

    def __len__(self) -> int:
        return self.table.num_rows

    def select(self, column: str, rows: np.ndarray) -> Iterator[Selection]:
        if column not in self._opened:
            path = (lambda row: self.locate(row).path) if self.file_versions else None
            self._opened[column] = Chunks(self.table[column].chunks, path)
        return self._opened[column].select(rows, np.arange(len(rows)))

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self.table), rows)]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the values, however they are chunked: of all up to 64 MiB, else of a sample."""
        count = len(self)
        if not count:
            return digest(digest(0), self.decoding)
        sample = evenly_spaced(count, _SAMPLE_ROWS)
        digests, size = self._digest_rows(sample)
        if size * count <= _WHOLE_BYTES * len(sample):
            parts = in_pieces(np.arange(count), _DIGEST_ROWS)
            digests = [self._digest_rows(rows)[0] for rows in parts]
        return digest(digest(count, digests), self.decoding)

    def _digest_rows(self, rows: np.ndarray) -> tuple[Any, int]:
        """A digest of each field of these rows, and the bytes in their values."""
        digests, size = {}, 0
        for name, found in fields_of(TableSchema(self.table.schema, {}, TABLE)).items():
            if found.field is None:
                continue
            array = gather(self.select(found.column, rows))
            items, nesting = values.leaf_items(
                array, found, Nesting(self.locator(rows, repr(name)))
            )
            stored, data = values.stored_values(items, nesting), b""
            if stored.dtype == object:
                texts = [x.encode() if isinstance(x, str) else x or b"" for x in stored]
                data, stored = b"".join(texts), np.fromiter(map(len, texts), np.int64)
            parts = [*nesting.lengths, values.nulls_of(items), stored]
            digests[name] = [*map(array_digest, parts), hashlib.sha256(data).hexdigest()]
            size += stored.nbytes + len(data)
        return digests, size


class TableSource(InPlaceSource):
    """A table in memory. Its dictionary columns are class fields, as pandas' are."""

    def __init__(self, table: pa.Table) -> None:
        features = TableSchema.of(table.schema, TABLE).features
        for i, column in enumerate(table.schema):
            if types.is_dictionary(column.type):
                unified = table[i].combine_chunks()
                table = table.set_column(i, column.name, unified.indices.cast("int64"))
                features[column.name] = {"names": unified.dictionary.to_pylist()}
        super().__init__(table, features, ReadOptions())
        check_names(self.spec)

    @staticmethod
    def advice(name: str, field: Field) -> str:
        """`from_arrays` has no `spec=` to give a default in."""
        return "Fill it in with fill_null, or use drop_damaged()."

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return not any(self._fields[name].files for name in fields)

    column = copied_column
