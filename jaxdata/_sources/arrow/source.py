"""A table of Arrow columns as a Source."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.arrays import check_names
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, listing, log, unknown
from jaxdata._core.fields import (
    PICTURES,
    Batch,
    Field,
    Spec,
    check_fields,
    check_spec,
    collate,
    is_dense,
)
from jaxdata._core.fingerprint import array_digest, digest
from jaxdata._core.rows import Rows, take_spans
from jaxdata._core.source import STRICT, Checksums, Column, Decoding, Source
from jaxdata._images import codec
from jaxdata._images.pixels import has_plane, resize_frames, resized_shape
from jaxdata._sources.arrow import images, schema, values
from jaxdata._sources.arrow.schema import Leaf
from jaxdata._sources.arrow.table import Found, MemoryTable, Table
from jaxdata._sources.options import ReadOptions

# The first rows, because any others cost a row group each. Specs, and so states, depend on it.
_SAMPLE_ROWS = 32
# Up to this many spans of one array are sliced sooner than their indices are worked out.
_FEW_SPANS = 8


class _Lists(NamedTuple):
    """An array of lists. `numbers` are their items, if those need no conversion."""

    offsets: np.ndarray
    nulls: np.ndarray | None
    numbers: np.ndarray | None


class ArrowSource(Source):
    """The leaves of a table, as its Hugging Face `features` and the user's `spec` describe them."""

    def __init__(
        self, table: Table, features: Mapping[str, Any], spec: Spec | None, options: ReadOptions
    ) -> None:
        self._table, self._size = table, options.image_size
        self.file_versions, self.remote = table.file_versions, table.remote
        self.cacheable = bool(table.file_versions)
        self._guessed: set[str] = set()
        self._mixed: dict[str, str] = {}
        declared = {} if spec is None else check_spec(spec)
        self._leaves = self._choose(features, declared, options.fields)
        self._stored_spec: dict[str, Any] = {n: leaf.field for n, leaf in self._leaves.items()}
        self.spec = {name: self._settle(name, name in declared) for name in list(self._leaves)}
        has_images = any(leaf.encoded for leaf in self._leaves.values())
        self.preferred_read_rows = 256 if has_images else 8192

    def _choose(
        self, features: Mapping[str, Any], declared: Spec, fields: Sequence[str] | None
    ) -> dict[str, Leaf]:
        asked = [fields] if isinstance(fields, str) else fields
        untold = [
            column.name
            for column in self._table.schema
            if schema.is_file(column.type) and column.name not in features
            if asked is None or column.name in asked
        ]
        sniffed = {column: {"_type": "Image"} for column in untold if self._has_images(column)}
        leaves = schema.leaves_of(self._table.schema, {**features, **sniffed})
        for name, field in declared.items():
            if name not in leaves:
                raise ValueError(f"spec=: {unknown('field', name, leaves)}")
            leaves[name] = schema.declare(name, leaves[name], field)
        readable = {name: leaf for name, leaf in leaves.items() if leaf.field is not None}
        if asked is None and (left_out := [name for name in leaves if name not in readable]):
            log.warning("Left out, as always null or of no NumPy type: %s", listing(left_out))
        chosen = check_fields(readable if asked is None else asked, readable)
        if "_mask" in chosen:
            raise ValueError("The name '_mask' is reserved for padding. Leave it out with fields=.")
        return {name: readable[name] for name in chosen}

    def _sample(self, leaf: Leaf) -> values.Items:
        rows = np.arange(min(len(self), _SAMPLE_ROWS))
        array = self._table.take(leaf.column, rows)
        return values.items_of(array, leaf, (None,) * leaf.depth, self.locate)

    def _has_images(self, column: str) -> bool:
        sample = self._sample(Leaf(column, ("bytes",), 0, None)).array if len(self) else None
        first = sample and next(filter(None, sample.to_pylist()), None)
        return isinstance(first, bytes) and codec.sniff(first) is not None

    def _settle(self, name: str, declared: bool) -> Field:
        """A field with the size and channels that its images will have."""
        leaf, field = self._leaves[name], self._stored_spec[name]
        if leaf.encoded:
            sample = self._sample(leaf) if len(self) else None
            if sample and schema.is_file(sample.array.type):
                # Images that are only named can change while the table stays the same.
                data, paths = (values.member_of(sample.array, m) for m in ("bytes", "path"))
                self.cacheable &= not (values.nulls_of(data) & ~values.nulls_of(paths)).any()
            if not declared:
                self._guessed |= {name} if field.shape[-1] is None else set()
                field, sizes = images.infer(field, images.contents(sample) if sample else [])
                if len(sizes) > 1 and not leaf.depth and not self._size:
                    self._mixed[name] = " and ".join(f"{h}x{w}" for h, w in sizes[:2])
        if self._size and self._resizes(field):
            field = dataclasses.replace(field, shape=resized_shape(field.shape, self._size))
        if leaf.encoded:
            self._leaves[name] = dataclasses.replace(leaf, field=field)
        return dataclasses.replace(field, default=None)

    def _resizes(self, field: Field) -> bool:
        return self._size is not None and field.kind in PICTURES and has_plane(field)

    def dataset(self, options: ReadOptions, name: str) -> Dataset:
        """The Dataset, with the automatic cache if files alone decide the rows."""
        options = dataclasses.replace(options, fields=None, cache=self.cacheable and options.cache)
        return options.dataset(self, name, self.decoding)

    def __len__(self) -> int:
        return len(self._table)

    @property
    def decoding(self) -> dict[str, str]:
        """What decides the rows besides the files and the spec: the defaults, as JSON."""
        fields = {n: field for n, field in self._stored_spec.items() if field.default is not None}
        return {name: array_digest(schema.default_items(field)) for name, field in fields.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self._table.fingerprint(), self.decoding)

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        return self._table.checksums()

    def locate(self, row: int) -> Location:
        return self._table.locate(row)

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in self._mixed.keys() & fields:
            place = self.locate(0)
            raise DataError(
                f"The images of {name!r} differ in size, so they can't form a batch: "
                f"{place.path or 'the table'} has {self._mixed[name]}. Pass "
                "image_size=(height, width), or use a transform from jaxdata.images.",
                path=place.path,
            )

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self._table.prefetch(rows, list({self._leaves[n].column: 0 for n in fields}))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not len(rows):
            return {name: collate([], self.spec[name]) for name in fields}
        taken = functools.cache(lambda column: self._table.take(column, rows))
        return {n: self._decode(n, taken(self._leaves[n].column), rows, decoding) for n in fields}

    def _decode(self, name: str, array: Any, rows: np.ndarray, decoding: Decoding) -> np.ndarray:
        def locate(i: int) -> Location:
            return self.locate(int(rows[i])).within(repr(name))

        leaf, field = self._leaves[name], self.spec[name]
        advice = self._advice[name]
        if leaf.encoded:
            guessed = name in self._guessed
            return images.decode(
                array, leaf, locate, advice, size=self._size, decoding=decoding, guessed=guessed
            )
        column = values.decode(array, leaf, locate, advice)
        if self._size and self._resizes(field):
            nearest = field.kind == "mask"
            return collate([resize_frames(v, self._size, nearest) for v in column], field)
        return column

    @functools.cached_property
    def _advice(self) -> dict[str, str]:
        return {name: self._null_advice(name) for name in self.spec}

    def _null_advice(self, name: str) -> str:
        field = self.spec[name] if self._leaves[name].encoded else self._stored_spec[name]
        dtype = "bytes" if field.dtype == object else f'"{field.dtype}"'
        default = {"O": 'b""', "b": "False", "M": '"NaT"', "m": '"NaT"'}.get(field.dtype.kind, "0")
        kind = f', kind="{field.kind}"' if field.kind in PICTURES else ""
        described = f"jaxdata.Field({field.shape}, {dtype}{kind}, default={default})"
        return f"Give it a default, as in spec={{{name!r}: {described}}}, or use drop_damaged()."

    def _lists(self, name: str, found: Found) -> _Lists:
        """The outermost lists of a field in an array."""
        if name not in found.memo:
            array, members = found.array, iter(self._leaves[name].members)
            while not schema.is_list(array.type):
                array = values.member_of(array, next(members))
            nulls = values.nulls_of(array) if array.null_count else None
            ready = _is_ready(items := array.values, self.spec[name])
            numbers = values.numbers_of(items) if ready else None
            found.memo[name] = _Lists(values.offsets_of(array), nulls, numbers)
        return found.memo[name]

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return {name: self._lengths(rows, name) for name in fields}

    def _lengths(self, rows: np.ndarray, name: str) -> np.ndarray:
        if not self._leaves[name].depth or self.spec[name].shape[0] is not None:
            return super().lengths(rows, [name])[name]
        lengths = np.empty(len(rows), np.int64)
        for found in self._table.find(self._leaves[name].column, rows):
            (offsets, nulls, _), items = self._lists(name, found), found.items
            counts = offsets[items + 1] - offsets[items]
            lengths[found.positions] = counts if nulls is None else counts * ~nulls[items]
        return lengths

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        return {name: self._read_spans(rows, name, starts, stops) for name in fields}

    def _read_spans(
        self, rows: np.ndarray, name: str, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        field = self.spec[name]
        if field.shape != (None,) or field.dtype.kind not in "iuf" or not len(rows):
            return super().read_spans(rows, [name], starts, stops)[name]
        parts, order = [], []
        for found in self._table.find(self._leaves[name].column, rows):
            (offsets, _, numbers), at = self._lists(name, found), found.positions
            if numbers is None:  # there are nulls to fill, or a cast to check
                parts.append(super().read_spans(rows[at], [name], starts[at], stops[at])[name])
            elif len(at) > _FEW_SPANS:
                firsts = offsets[found.items]
                parts.append(take_spans(numbers, firsts + starts[at], firsts + stops[at]))
            else:
                spans = zip(offsets[found.items].tolist(), at.tolist(), strict=True)
                parts += [numbers[i + starts[j] : i + stops[j]].copy() for i, j in spans]
            order.append(at)
        positions = np.concatenate(order)
        ends = np.empty(len(rows), np.int64)
        ends[positions] = (stops - starts)[positions].cumsum()
        return take_spans(np.concatenate(parts), ends - (stops - starts), ends)


def _is_ready(array: Any, field: Field) -> bool:
    """Whether an array's buffer holds the very items of a numeric field."""
    numeric = types.is_integer(array.type) or types.is_floating(array.type)
    return numeric and not array.null_count and schema.item_dtype(array.type) == field.dtype


class TableSource(ArrowSource):
    """An Arrow table in memory. Its dictionary columns are class fields, as pandas' are."""

    def __init__(self, table: Any) -> None:
        features = schema.features_of(table.schema)
        for i, column in enumerate(table.schema):
            if types.is_dictionary(column.type):
                unified = table.column(i).unify_dictionaries()
                names = unified.chunk(0).dictionary.to_pylist() if unified.num_chunks else []
                ids = [chunk.indices.cast(pa.int64()) for chunk in unified.chunks]
                table = table.set_column(i, column.name, pa.chunked_array(ids, pa.int64()))
                features[column.name] = {"_type": "ClassLabel", "names": names}
        self._chunks = MemoryTable(table)
        super().__init__(self._chunks, features, None, ReadOptions())
        check_names(self.spec)

    def _null_advice(self, name: str) -> str:
        return "Fill it in with fill_null, or use drop_damaged()."

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return not any(self._leaves[name].encoded for name in fields)

    def column(self, rows: Rows, field: str) -> Column | None:
        leaf, arrays = self._leaves[field], []
        if leaf.members or not is_dense(self.spec[field]):
            return None
        for array in self._chunks.table.column(leaf.column).chunks:
            count, array = len(array), getattr(array, "storage", array)
            while types.is_fixed_size_list(array.type) and not array.null_count:
                array = array.flatten()
            if not _is_ready(array, self.spec[field]):
                return None
            shape: Any = (count, *self.spec[field].shape)
            arrays.append(values.numbers_of(array).reshape(shape))
        return Column(arrays, rows) if arrays else None

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self._chunks.table), rows)]
