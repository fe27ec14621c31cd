"""From the parsed features of many records to one column of a batch, checked against a Layout."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.columns import Nesting, parse_json, split
from jaxdata._core.errors import Locate
from jaxdata._core.fields import Field, Shape, Size, collate, fits, object_array, stack_frames
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images import codec
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._images.pixels import is_resizable, resize_frames
from jaxdata._media.recording import Frames
from jaxdata._sources.defaults import default_row
from jaxdata._sources.records.example import lists, tensor_proto
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.proto import Feature, Features, RecordError, owner, run_sums
from jaxdata._sources.records.example.tensor_proto import from_buffer

#: The most that one zlib-encoded tensor may inflate to.
MAX_INFLATED_BYTES = 1 << 30


def decode(
    layout: Layout,
    columns: Features,
    *,
    image_size: Size | None = None,
    decoding: Decoding = STRICT,
    locate: Locate,
    borrowed: bool = False,
) -> np.ndarray:
    """One field of every record. Raises RecordError, or DataError through `locate`.

    A `borrowed` sequence of image files comes as `Frames`.
    """
    column = columns[layout.values_key]
    field = layout.field(image_size)
    if not len(column.counts):
        return collate([], field)
    fill = _fill(layout, field)
    present = column.counts > (0 if None not in field.shape else -1)
    if fill is None or present.all():
        return _Decoder(layout, columns, image_size, decoding, locate).column(borrowed)
    kept = np.flatnonzero(present)
    out = collate([fill.copy() for _ in present], field)
    if len(kept):
        rest = {key: _keep(columns[key], present) for key in layout.keys}
        try:
            found = _Decoder(layout, rest, image_size, decoding, lambda i: locate(kept[i])).column()
        except RecordError as error:
            raise RecordError(kept[error.index], str(error)) from None
        if found.ndim < out.ndim:  # images left encoded, or of other sizes
            out = object_array(out)
        out[kept] = found
    return out


def _keep(column: Feature, kept: np.ndarray) -> Feature:
    if column.widths is not None:  # records without steps have nothing to remove
        return column._replace(counts=column.counts[kept])
    return Feature(column.values[kept.repeat(column.counts.clip(0))], column.counts[kept])


def _fill(layout: Layout, field: Field) -> np.ndarray | None:
    """The value of a record that lacks the feature, if it has one."""
    default = layout.item.default
    if default is None:
        if not layout.optional or None in field.shape:
            return None
        default = _minimum(field.dtype)
    return default_row(dataclasses.replace(field, default=default))


def _minimum(dtype: np.dtype) -> Any:
    import ml_dtypes

    if dtype.kind in "bO":
        return "" if dtype.kind == "O" else False
    return np.iinfo(dtype).min if dtype.kind in "iu" else ml_dtypes.finfo(dtype).min


def _unit(shape: Shape) -> int:
    return math.prod(n for n in shape if n is not None)


def inflate(data: bytes, max_bytes: int) -> bytes:
    """Decompress zlib data, never to more than `max_bytes` bytes."""
    inflater = zlib.decompressobj()
    try:
        raw = inflater.decompress(data, max_bytes + 1)
    except zlib.error as error:
        raise ValueError(f"is not valid zlib data ({error})") from None
    if len(raw) > max_bytes:
        raise ValueError(f"inflates to more than {max_bytes:,} bytes")
    if not inflater.eof:
        raise ValueError("holds zlib data that is cut short")
    return raw


class _Decoder:
    """Decodes the items of all records as one flat array, then nests them."""

    def __init__(
        self,
        layout: Layout,
        columns: Features,
        image_size: Size | None,
        decoding: Decoding,
        locate: Locate,
    ) -> None:
        self._layout, self._columns = layout, columns
        self._decoding, self._locate = decoding, locate
        self._item = layout.item
        self._size = image_size if is_resizable(layout.item) else None
        self._is_encoded = layout.encoding == "image" and not (decoding.decode_images or self._size)
        self._values, self._found, widths = columns[layout.values_key]
        #: Stored values in each record.
        self._counts = self._found.clip(0)
        #: The length of every sequence, for each depth.
        self._levels: list[np.ndarray] = []
        #: Items in each record.
        self._items = np.ones_like(self._counts)
        self._shapes = self._stored_shapes() if layout.has_shapes else None
        if widths is not None:
            self._count_steps(self._counts, widths)
        elif layout.lengths:
            self._count_sequences()

    def _fault(self, record: Any, reason: str) -> RecordError:
        return RecordError(record, f"{self._layout.key!r} {reason}")

    def _check_counts(self, good: np.ndarray) -> None:
        if good.all():
            return
        record = good.argmin()
        has = "is missing" if self._found[record] < 0 else f"has {self._counts[record]} values"
        stored = "" if self._layout.encoding == "none" else f" encoded as {self._layout.encoding}"
        raise self._fault(record, f"{has}, where {self._layout.field()}{stored} is expected")

    def _stored_shapes(self) -> np.ndarray:
        values, counts, _ = self._columns[self._layout.shapes_key]
        counts, declared = counts.clip(0), self._item.shape
        rank = len(declared)
        good = counts % rank == 0 if self._layout.lengths else counts == rank
        if not good.all():
            raise self._fault(good.argmin(), f"has no stored shape of {rank} dimensions")
        self._items = counts // rank
        shapes = values.reshape(-1, rank)
        for i, shape in enumerate(shapes.tolist()):
            if not fits(shape, declared) or min(shape) < 0 or math.prod(filter(None, shape)) >> 48:
                reason = f"has the stored shape {tuple(shape)}, where {self._item} is expected"
                raise self._fault(owner(self._items, i), reason)
        return shapes

    def _values_per_item(self) -> int:
        if self._layout.encoding != "none":
            return 1
        if None in self._item.shape:
            raise self._fault(0, "is a sequence of tensors whose lengths were not stored")
        return _unit(self._item.shape)

    def _count_steps(self, steps: np.ndarray, widths: np.ndarray) -> None:
        unit, nested = self._values_per_item(), len(self._layout.lengths) > 1
        good = widths % max(unit, 1) == 0 if nested else widths == unit
        if not good.all():
            reason = f"has a step of {widths[good.argmin()]} values, where "
            raise self._fault(
                owner(steps, good.argmin()), f"{reason}{self._layout.field()} is expected"
            )
        self._counts = run_sums(widths, steps)
        self._levels = [steps, widths // max(unit, 1)] if nested else [steps]
        self._items = run_sums(self._levels[1], steps) if nested else steps

    def _count_sequences(self) -> None:
        if self._shapes is None:
            unit = self._values_per_item()
            self._items = self._counts // max(unit, 1)
            self._check_counts(self._counts == self._items * unit)
        below = self._items
        for key in reversed(self._layout.length_keys):
            lengths, counts, _ = self._columns[key]
            counts = counts.clip(0)
            bad = (lengths < 0) | (lengths > below.max())
            good = (run_sums(lengths, counts) == below) & (run_sums(bad, counts) == 0)
            if not good.all():
                raise self._fault(good.argmin(), "has row lengths that don't add up to its values")
            self._levels.insert(0, lengths)
            below = counts
        self._levels.insert(0, below)

    def column(self, borrowed: bool = False) -> np.ndarray:
        """The decoded column."""
        layout = self._layout
        nesting = Nesting(lambda record: self._locate(record).within(repr(layout.key)))
        for length, counts in zip(layout.lengths, self._levels, strict=True):
            nesting = nesting.enter(counts, length)
        has_size = None not in layout.decoded_item(self._size).shape
        is_video = self._item.kind == "video"
        if layout.encoding == "none":
            values = self._listed()
        else:
            self._check_counts(self._counts == self._items)
            if layout.encoding != "image":
                values = self._buffers()
            elif borrowed and len(layout.lengths) == 1 and (is_video or has_size):
                return object_array(
                    [
                        Frames(files, nesting.locate(i), self._item, self._images)
                        for i, files in enumerate(split(self._values, self._items))
                    ]
                )
            else:
                values = self._images(self._values, nesting.place, self._is_encoded)
        if self._size and layout.encoding != "image":
            resized = [resize_frames(v, self._size, layout.holds_ids) for v in values]
            values = collate(resized, layout.decoded_item(self._size))
        if self._is_encoded and layout.lengths:
            rows = nesting.nest(values, layout.lengths, dense=False)
            return object_array([EncodedSequence(items, layout.field()) for items in rows])
        return nesting.nest(values, layout.lengths, has_size, stack_frames if is_video else None)

    def _listed(self) -> np.ndarray:
        shape, values = self._item.shape, self._cast()
        if self._shapes is not None:
            sizes = self._shapes.prod(1)
            self._check_counts(self._counts == run_sums(sizes, self._items))
            parts = zip(split(values, sizes), self._shapes, strict=True)
            return object_array([part.reshape(stored) for part, stored in parts])
        unit = _unit(shape)
        if None not in shape:
            self._check_counts(self._counts == self._items * unit)
            return values.reshape(int(self._items.sum()), *shape)  # type: ignore[arg-type]
        self._check_counts(self._counts % unit == 0 if unit else self._counts == 0)
        rows = split(values, self._counts)
        if len(shape) > 1:
            free = [(-1 if unit else 0) if n is None else n for n in shape]
            rows = [row.reshape(free) for row in rows]
        return object_array(rows)

    def _cast(self) -> np.ndarray:
        if self._item.kind == "text":
            return object_array(self._each(_text))
        if self._item.kind == "json":
            return parse_json(self._values, lambda i: self._locate(owner(self._counts, i)))
        values, changed = lists.narrow(self._values, self._item.dtype)
        if changed.any():
            reason = f"holds {self._values[changed.argmax()]}, which {values.dtype} can't hold"
            raise self._fault(owner(self._counts, changed.argmax()), reason)
        return values

    def _each(self, convert: Callable[..., Any], *more: Any) -> list:
        """Convert each stored value; `convert` raises ValueError with the reason."""
        done: list = []
        try:
            done.extend(map(convert, self._values, *more))
        except ValueError as error:
            raise self._fault(owner(self._counts, len(done)), str(error)) from None
        return done

    def _buffers(self) -> np.ndarray:
        item = self._item
        if self._layout.encoding == "tensor":
            return collate(self._each(self._parsed), item)
        if None in item.shape:
            shapes = itertools.repeat(item.shape) if self._shapes is None else self._shapes.tolist()
            return object_array(self._each(self._tensor, shapes))
        raw = self._each(functools.partial(self._raw, shape=item.shape))
        return from_buffer(bytearray().join(raw), item.dtype).reshape(len(raw), *item.shape)  # type: ignore[arg-type]

    def _parsed(self, data: bytes) -> np.ndarray:
        item, tensor = self._item, tensor_proto.parse(data)
        if tensor.dtype != item.dtype or not fits(tensor.shape, item.shape):
            raise ValueError(f"holds {Field(tensor.shape, tensor.dtype)}, where {item} is expected")
        if item.kind == "text":
            return object_array([*map(_text, tensor.flat)]).reshape(tensor.shape)
        return tensor.copy() if None in item.shape else tensor

    def _raw(self, data: bytes, shape: Shape) -> bytes:
        size, varies = _unit(shape) * self._item.dtype.itemsize, None in shape
        if self._layout.encoding == "zlib":
            data = inflate(data, MAX_INFLATED_BYTES if varies else min(size, MAX_INFLATED_BYTES))
        if len(data) % size if varies and size else len(data) != size:
            wanted = f"a multiple of {size}" if varies else size
            described = Field(shape, self._item.dtype)
            raise ValueError(f"holds {len(data)} bytes, where {described} needs {wanted}")
        return data

    def _tensor(self, data: bytes, shape: Shape) -> np.ndarray:
        flat = from_buffer(bytearray(self._raw(data, shape)), self._item.dtype)
        return flat.reshape([len(flat) // max(_unit(shape), 1) if n is None else n for n in shape])

    def _images(self, files: np.ndarray, locate: Locate, encoded: bool = False) -> np.ndarray:
        item = self._layout.decoded_item(self._size)
        return codec.decode_column(
            files.tolist(),
            dataclasses.replace(item, kind="mask") if self._layout.mask_frames else item,
            size=self._size,
            decoding=STRICT if self._levels and not encoded else self._decoding,
            locate=locate,
            inferred=self._layout.inferred,
        )


def _text(value: bytes) -> str:
    try:
        return value.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise ValueError(f"is not UTF-8 text: {value[:40]!r}") from None
