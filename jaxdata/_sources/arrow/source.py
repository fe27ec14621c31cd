"""Arrow columns as a Source, wherever they are kept."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.columns import Nesting, default_value, null_advice
from jaxdata._core.errors import DataError, listing, log, unknown
from jaxdata._core.fields import PICTURES, Batch, Field, check_fields, collate
from jaxdata._core.fingerprint import array_digest
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._images import codec
from jaxdata._images.infer import Sizes, check_undeclared_mask, infer_image, sizes_differ
from jaxdata._images.pixels import has_plane, resize_frames, resized_shape
from jaxdata._sources.arrow import images, schema, values
from jaxdata._sources.arrow.chunks import Selection, gather
from jaxdata._sources.arrow.schema import ArrowField, TableSchema
from jaxdata._sources.options import ReadOptions

# The first rows, because any others cost a row group each. Specs, and so states, depend on it.
_SAMPLE_ROWS = 32


class ArrowSource(Source):
    """The fields of Arrow columns, as their schemas and the user's `spec=` describe them.

    A subclass gives `__len__`, `select` and `fingerprint`. The first two must work by the time
    that it calls `__init__`, which looks at the first images.

    Attributes:
        decoding: What decides the rows besides the files and the spec: the defaults, as JSON.
    """

    advice = staticmethod(null_advice)

    def __init__(self, schemas: Sequence[TableSchema], options: ReadOptions) -> None:
        self._size = options.image_size
        self._inferred: set[str] = set()
        self._image_sizes: dict[str, Sizes] = {}
        self._fields = self._choose_fields(schemas, options)
        self.decoding = {
            name: array_digest(default_value(found.field).reshape(-1))
            for name, found in self._fields.items()
            if found.field.default is not None
        }
        self.spec = {name: self._final_field(name, name in options.spec) for name in self._fields}
        has_files = any(found.files for found in self._fields.values())
        self.preferred_read_rows = 256 if has_files else 8192

    def select(self, column: str, rows: np.ndarray) -> Iterator[Selection]:
        """The arrays that hold these rows, in plain types."""
        raise NotImplementedError

    def _choose_fields(
        self, schemas: Sequence[TableSchema], options: ReadOptions
    ) -> dict[str, ArrowField]:
        undescribed = {
            column.name
            for each in schemas
            for column in each.columns
            if schema.is_file(column.type) and column.name not in each.features
            if options.fields is None or column.name in options.fields
        }
        sniffed = {name: {"_type": "Image"} for name in undescribed if self._has_images(name)}
        fields = schema.unify(
            {s.place: schema.fields_of(s._replace(features=sniffed | s.features)) for s in schemas}
        )
        for name, field in options.spec.items():
            if name not in fields:
                raise ValueError(f"spec=: {unknown('field', name, fields)}")
            fields[name] = schema.declare(name, fields[name], field)
        readable = {name: found for name, found in fields.items() if found.field is not None}
        if not readable:
            raise schemas[0].place.error(
                f"no column holds a value; there are {listing(fields)}. To read one all the same, "
                "give it a type in spec=."
            )
        if left_out := fields.keys() - readable:
            log.info("Left out, as always null or of no NumPy type: %s", listing(left_out))
        chosen = check_fields(readable if options.fields is None else options.fields, readable)
        if "_mask" in chosen:
            raise ValueError("The name '_mask' is reserved for padding. Leave it out with fields=.")
        for name in chosen:
            if readable[name].problem:
                raise DataError(readable[name].problem, path=schemas[0].place.path)
        return {name: readable[name] for name in chosen}

    def _sample(self, found: ArrowField) -> Iterator[tuple[pa.Array, Nesting]]:
        """The items of the first rows, for each array that holds some of those."""
        for array, items, rows in self.select(
            found.column, np.arange(min(len(self), _SAMPLE_ROWS))
        ):
            yield values.items_of(
                values.take(array, items), found, self._nesting(rows, found.column)
            )

    def _nesting(self, rows: np.ndarray, name: str) -> Nesting:
        return Nesting(lambda i: self.locate(int(rows[i])).within(repr(name)))

    def _has_images(self, column: str) -> bool:
        sample = self._sample(ArrowField(column, ("bytes",)))
        first = next((data for items, _ in sample for data in items.to_pylist() if data), None)
        return isinstance(first, bytes) and codec.sniff(first) is not None

    def _final_field(self, name: str, declared: bool) -> Field:
        """A field with the size and channels that its images will have."""
        found = self._fields[name]
        field, sample = found.field, list(self._sample(found)) if found.files else []
        for items, _ in sample:
            # Files that are only named can change while the table stays the same.
            absent = [values.nulls_of(values.step_into(items, key)) for key in ("bytes", "path")]
            if (absent[0] & ~absent[1]).any():
                self.cacheable = False
        if found.is_image and None in field.shape[-3:]:
            files = [data for part in sample for data in values.read_files(*part)]
            field = self._infer_image(name, files)
            if not declared:
                check_undeclared_mask(name, files, field, resized=self._size is not None)
        if self._resizes(field):
            field = dataclasses.replace(field, shape=resized_shape(field.shape, self._size))
        if found.is_image:
            self._fields[name] = found._replace(field=field)
        return dataclasses.replace(field, default=None)

    def _infer_image(self, name: str, files: list[bytes | None]) -> Field:
        field = self._fields[name].field
        # Where rows hold lists of images, their sizes may vary and `locate` goes unused.
        *lists, _, _, channels = field.shape
        seen, sizes = infer_image(
            files, lambda i: self.locate(0 if lists else i), channels="widest", exif=True
        )
        if channels is None:
            self._inferred.add(name)
            field = dataclasses.replace(field, dtype=np.result_type(field.dtype, seen.dtype))
        if len(sizes) > 1 and not lists and not self._size:
            self._image_sizes[name] = sizes
        size = (None, None) if lists else seen.shape[:2]
        return dataclasses.replace(field, shape=(*lists, *size, channels or seen.shape[2]))

    def _resizes(self, field: Field) -> bool:
        return self._size is not None and field.kind in PICTURES and has_plane(field)

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in self._image_sizes.keys() & fields:
            raise sizes_differ(name, self._image_sizes[name])

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not len(rows):
            return {name: collate([], self.spec[name]) for name in fields}
        gathered = functools.cache(lambda column: gather(self.select(column, rows)))
        return {
            name: self._decode(name, gathered(self._fields[name].column), rows, decoding)
            for name in fields
        }

    def _decode(self, name: str, array: Any, rows: np.ndarray, decoding: Decoding) -> np.ndarray:
        found, field, nesting = self._fields[name], self.spec[name], self._nesting(rows, name)
        if found.is_image:
            inferred = name in self._inferred
            return images.decode(
                name, array, found, nesting, size=self._size, decoding=decoding, inferred=inferred
            )
        column = values.decode(name, array, found, nesting, self.advice)
        if self._resizes(field):
            nearest = field.kind == "mask"
            return collate([resize_frames(v, self._size, nearest) for v in column], field)
        return column

    def _outer_lists(self, name: str, rows: np.ndarray) -> Iterator[Selection]:
        """`select`, gone down to a field's outermost lists."""
        column, steps, *_ = self._fields[name]
        for array, items, positions in self.select(column, rows):
            lists = functools.reduce(values.step_into, steps[: steps.index(None) + 1], array)
            yield Selection(lists, items, positions)

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return {name: self._lengths(rows, name) for name in fields}

    def _lengths(self, rows: np.ndarray, name: str) -> np.ndarray:
        if not self._fields[name].depth or self.spec[name].shape[0] is not None:
            return super().lengths(rows, [name])[name]
        lengths = np.empty(len(rows), np.int64)
        for lists, items, positions in self._outer_lists(name, rows):
            offsets = values.offsets_of(lists)
            lengths[positions] = offsets[items + 1] - offsets[items]
            if lists.null_count:
                lengths[positions[values.nulls_of(lists)[items]]] = 0
        return lengths

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        return {name: self._read_spans(rows, name, starts, stops) for name in fields}

    def _read_spans(
        self, rows: np.ndarray, name: str, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        field, spans = self.spec[name], {}
        for lists, items, at in self._outer_lists(name, rows) if field.shape == (None,) else ():
            if not values.is_ready(lists.values, field):  # there are nulls to fill, or a cast
                break
            numbers, firsts = values.numbers_of(lists.values), values.offsets_of(lists)[items]
            bounds = np.stack([at, firsts + starts[at], firsts + stops[at]], axis=1).tolist()
            # Copies, so that each decoded piece of a file can go.
            spans |= {position: numbers[start:stop].copy() for position, start, stop in bounds}
        if not spans or len(spans) < len(rows):
            return super().read_spans(rows, [name], starts, stops)[name]
        return np.concatenate([spans[position] for position in range(len(rows))])
