"""Arrow columns as a Source, wherever they are kept."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.columns import Nesting, default_value, null_advice
from jaxdata._core.errors import listing, unknown
from jaxdata._core.fields import Batch, Field, check_fields, collate
from jaxdata._core.fingerprint import array_digest
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._images import codec
from jaxdata._images.infer import Sizes, check_undeclared_mask, infer_image, sizes_differ
from jaxdata._images.pixels import is_resizable, resize_frames, resized_field
from jaxdata._media.decoder import KINDS, MONO, Decoder
from jaxdata._sources.arrow import images, values
from jaxdata._sources.arrow.chunks import Selection, gather
from jaxdata._sources.arrow.schema import (
    ArrowField,
    TableSchema,
    declare,
    fields_of,
    is_file,
    unify,
)
from jaxdata._sources.options import ReadOptions

# The first rows, because any others cost a row group each. Specs, and so states, depend on it.
_SAMPLE_ROWS = 32
_BYTES = Field((), bytes)
# How the files of sounds start.
_SOUND = rb"(?s)(RIFF|RF64).{4}WAVE|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|FORM.{4}AIF"


class ArrowSource(Source):
    """The fields of Arrow columns, as their schemas and the user's `spec=` describe them.

    A subclass gives `__len__`, `select` and `fingerprint`. The first two must work by the time
    that it calls `__init__`, which looks at the first images.

    Attributes:
        decoding: What decides the rows besides the files and the spec: the defaults, as JSON.
    """

    advice = staticmethod(null_advice)

    def __init__(self, schemas: Sequence[TableSchema], options: ReadOptions) -> None:
        self._size: Any = options.image_size
        #: What `select` has opened. It is opened again after unpickling.
        self._opened: dict[Any, Any] = {}
        self._image_sizes: dict[str, Sizes] = {}
        self._decoders: dict[str, Decoder] = {}
        self._fields = self._choose_fields(schemas, options)
        self.decoding = {
            name: array_digest(default_value(found.field).reshape(-1))
            for name, found in self._fields.items()
            if found.field.default is not None
        }
        self.spec = {name: self._final_field(name, name in options.spec) for name in self._fields}
        self.preferred_read_rows = 256 if any(f.files for f in self._fields.values()) else 8192

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def select(self, column: str, rows: np.ndarray) -> Iterator[Selection]:
        """The arrays that hold these rows, in plain types."""
        raise NotImplementedError

    def _choose_fields(
        self, schemas: Sequence[TableSchema], options: ReadOptions
    ) -> dict[str, ArrowField]:
        fields: dict[str, ArrowField] = {}
        for each in schemas:
            self._describe_images(each, options.fields)
            for name, found in fields_of(each, options.spec).items():
                fields[name] = unify(fields.get(name), found)
        sounds = self._sounds(fields) if options.sample_rate else {}
        for name, field in {**sounds, **options.spec}.items():
            stored = fields.get(f"{name}/bytes", fields.get(name))
            if field.kind in KINDS and stored and stored.field == _BYTES:
                fields = {n: fields[n] for n in fields if not n.startswith(f"{name}/")}
                fields[name] = stored._replace(name=name, files=True)
                self._decoders[name] = Decoder(
                    field, options, self._first_files(stored), self.locate
                )
            elif name in fields:
                fields[name] = declare(fields[name], field)
            else:
                raise ValueError(f"spec=: {unknown('field', name, fields)}")
        readable = {name: found for name, found in fields.items() if found.field is not None}
        if not readable:
            raise schemas[0].place.error(
                f"no column holds a value; there are {listing(fields)}. To read one all the same, "
                "give it a type in spec=."
            )
        chosen = {
            name: readable[name] for name in check_fields(options.fields or readable, readable)
        }
        if "_mask" in chosen:
            raise ValueError("The name '_mask' is reserved for padding. Leave it out with fields=.")
        for name, found in chosen.items():
            if found.problem:
                raise found.place.within(repr(name)).error(found.problem)
        return chosen

    def _describe_images(self, schema: TableSchema, fields: Sequence[str] | None) -> None:
        """Give the feature `Image` to each column of files that has none and holds images."""
        for column in schema.columns:
            name = column.name
            if is_file(column.type) and name not in schema.features and name in (fields or [name]):
                sample = self._first_files(ArrowField(name, name, schema.place, ("bytes",)))
                first = next(filter(None, sample), None)
                if isinstance(first, bytes) and codec.sniff(first):
                    schema.features[name] = {"_type": "Image"}

    def _sounds(self, fields: dict[str, ArrowField]) -> dict[str, Field]:
        """The fields that `sample_rate=` is for."""
        sounds = {
            name.removesuffix("/bytes"): MONO
            for name, found in fields.items()
            if found.field == _BYTES
            and any(re.match(_SOUND, data or b"") for data in self._first_files(found))
        }
        if not sounds:
            raise ValueError("No column holds WAV, FLAC, Ogg or MP3 files. Leave sample_rate= out.")
        return sounds

    def _first_files(self, found: ArrowField) -> list:
        return [data for part in self._sample(found) for data in values.read_files(*part)]

    def _sample(self, found: ArrowField) -> Iterator[tuple[pa.Array, Nesting]]:
        """The items of the first rows, for each array that holds some of those."""
        first_rows = np.arange(min(len(self), _SAMPLE_ROWS))
        for array, items, rows in self.select(found.column, first_rows):
            nesting = Nesting(self.locator(rows, repr(found.name)))
            yield values.leaf_items(values.take(array, items), found, nesting)

    def _final_field(self, name: str, declared: bool) -> Field:
        """A field with the size and channels that its images will have."""
        found = self._fields[name]
        field, sample = found.field, self._sample(found) if found.files else ()
        # Files that are only named can change while the table stays the same.
        if any(is_file(items.type) and items.field("bytes").null_count for items, _ in sample):
            self.cacheable = False
        if name in self._decoders:
            return self._decoders[name].field
        if found.is_image and None in field.shape[-3:]:
            files = self._first_files(found)
            *lists, _, _, channels = field.shape
            # Where rows hold lists of images, their sizes may vary, and are never reported.
            seen, sizes = infer_image(
                files, lambda i: self.locate(0 if lists else i), channels="widest", exif=True
            )
            if len(sizes) > 1 and not lists and not self._size:
                self._image_sizes[name] = sizes
            size = (None, None) if lists else seen.shape[:2]
            dtype = field.dtype if channels else np.result_type(field.dtype, seen.dtype)
            shape = (*lists, *size, channels or seen.shape[2])
            field = dataclasses.replace(field, shape=shape, dtype=dtype)
            if not declared:
                check_undeclared_mask(name, files, field, resized=self._size is not None)
        field = resized_field(field, self._size)
        if found.is_image:
            self._fields[name] = found._replace(field=field, is_inferred=not found.field.shape[-1])
        return dataclasses.replace(field, default=None)

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in self._image_sizes.keys() & fields:
            raise sizes_differ(name, self._image_sizes[name])

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not len(rows):
            return {name: collate([], self.spec[name]) for name in fields}
        gathered = functools.cache(lambda column: gather(self.select(column, rows)))
        batch = {}
        for name in fields:
            found, field = self._fields[name], self.spec[name]
            array, nesting = gathered(found.column), Nesting(self.locator(rows, repr(name)))
            if found.is_image:
                column = images.decode(array, found, nesting, self._size, decoding)
            else:
                column = values.decode(array, found, nesting, self.advice)
                if name in self._decoders:
                    column = self._decoders[name].column(column, nesting.place, name, decoding)
                elif self._size and is_resizable(field):
                    nearest = field.kind == "mask"
                    column = collate([resize_frames(v, self._size, nearest) for v in column], field)
            batch[name] = column
        return batch

    def _outer_lists(self, name: str, rows: np.ndarray) -> Iterator[Selection]:
        """`select`, gone down to a field's outermost lists."""
        found = self._fields[name]
        steps = found.steps[: found.steps.index(None) + 1]
        for array, items, positions in self.select(found.column, rows):
            yield Selection(functools.reduce(values.step_into, steps, array), items, positions)

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        batch = {name: np.empty(len(rows), np.int64) for name in fields}
        for name, lengths in batch.items():
            if not self._fields[name].lengths or self.spec[name].shape[0] is not None:
                return super().lengths(rows, fields)
            for lists, items, positions in self._outer_lists(name, rows):
                offsets = values.offsets_of(lists)
                lengths[positions] = offsets[items + 1] - offsets[items]
                if lists.null_count:
                    lengths[positions[values.nulls_of(lists)[items]]] = 0
        return batch

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        """Copies only the spans of plain lists of numbers, however long the lists are."""
        if not len(rows) or any(self._fields[name].field.shape != (None,) for name in fields):
            return super().read_spans(rows, fields, starts, stops)
        batch = {}
        for name in fields:
            spans: list[Any] = [None] * len(rows)
            for lists, items, at in self._outer_lists(name, rows):
                if not values.is_ready(lists.values, self.spec[name]):  # nulls to fill, or a cast
                    return super().read_spans(rows, fields, starts, stops)
                numbers, firsts = values.numbers_of(lists.values), values.offsets_of(lists)[items]
                for i, start, stop in np.c_[at, firsts + starts[at], firsts + stops[at]].tolist():
                    spans[i] = numbers[start:stop].copy()  # so that a decoded piece can go
            batch[name] = np.concatenate(spans)
        return batch
