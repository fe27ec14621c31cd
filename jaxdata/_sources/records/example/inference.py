"""Layouts for Examples that come without a schema, from a sample of them and the user's spec."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.fields import PICTURES, Field
from jaxdata._images import codec
from jaxdata._sources.records.example import large, proto, tensor_proto
from jaxdata._sources.records.example.decoding import MAX_INFLATED_BYTES, run_sums
from jaxdata._sources.records.example.layout import Encoding, Layout, list_kind

# Bytes values of one feature of one record that are looked into.
_VALUES_PER_RECORD = 4
# These stay bytes unless spec= asks for an image. Text can start as a PPM or PBM does.
_NOT_INFERRED = ("ppm", "pbm", "bigtiff")


class ColourError(proto.RecordError):
    """A colour image among grey ones."""


@dataclasses.dataclass
class Seen:
    """What a sample holds under one key."""

    key: str
    stepped: bool
    kind: str | None = None
    records: int = 0
    #: The numbers of values in a record, or in a step; and of steps. Missing counts as 0.
    widths: set[int] = dataclasses.field(default_factory=set)
    steps: set[int] = dataclasses.field(default_factory=set)
    #: Some bytes values, each with the index of its record.
    strings: list[tuple[int, bytes]] = dataclasses.field(default_factory=list)
    _large: dict[Any, bytes] = dataclasses.field(default_factory=dict)

    def add(self, index: int, lists: Sequence[tuple[str | None, Any]]) -> None:
        """Take note of the kind and values of one record's feature, or of its steps."""
        self.records += 1
        self.steps.add(len(lists))
        strings: list[bytes] = []
        for kind, values in lists:
            if kind and (values or not self.kind) and not any(self.widths):
                self.kind = kind
            self.widths.add(len(values))
            if kind == "bytes_list":
                strings += values[: _VALUES_PER_RECORD - len(strings)]
        self.strings += [(index, self._kept(value)) for value in strings]

    def _kept(self, value: bytes) -> bytes:
        """One large value stands for all with the same image header, or with none."""
        if len(value) < large.MIN_BYTES:
            return value
        header = None
        with contextlib.suppress(ValueError):
            header = codec.sniff(value) and codec.header(value)
        return self._large.setdefault(header, value)

    def headers(self, declared: bool = False) -> dict[tuple, int]:
        """Each distinct image header and a record that has it; none unless most are images."""
        if self.kind != "bytes_list":
            return {}
        found: dict[tuple, int] = {}
        count = 0
        for index, data in self.strings:
            with contextlib.suppress(ValueError):
                if (format := codec.sniff(data)) and (declared or format not in _NOT_INFERRED):
                    *shape, dtype = codec.header(data)
                    if format == "tiff" and shape[2] > 2:  # saved states hold this field as uint8
                        dtype = np.dtype(np.uint8)
                    found.setdefault((*shape, dtype), index)
                    count += 1
        # The rest are damaged images, which a read reports.
        return found if 2 * count >= len(self.strings) else {}


def survey(payloads: Iterable[memoryview]) -> dict[str, Seen]:
    """What these records hold, by field name, sorted."""
    found: dict[tuple[str, bool], Seen] = {}

    def under(key: str, stepped: bool) -> Seen:
        if (key, stepped) not in found:
            found[key, stepped] = Seen(key, stepped)
        return found[key, stepped]

    count, start = 0, b""
    for payload in payloads:
        for (key, stepped), lists in proto.lists_of(payload, count).items():
            under(key, stepped).add(count, lists)
        start = start if count else bytes(payload[:64])
        count += 1
        payload = lists = None  # type: ignore[assignment]  # let go before the next is read
    if not found:
        raise proto.not_an_example(start, 0)
    named = {}
    for (key, stepped), seen in sorted(found.items()):
        if seen.records < count:
            (seen.steps if stepped else seen.widths).add(0)
        named[proto.LIST_PREFIX + key if stepped and (key, False) in found else key] = seen
    return named


def _constant(values: set) -> Any:
    """The one value in the set, if there is one and it is not 0."""
    return (next(iter(values)) or None) if len(values) == 1 else None


def infer(seen: Seen) -> Layout:
    """One value is a scalar, a constant length a vector, image bytes an image."""
    width = () if seen.widths == {1} else (_constant(seen.widths),)
    lengths = (_constant(seen.steps), *width) if seen.stepped else width
    if headers := seen.headers():
        channels = _constant({header[2] for header in headers}) or 3
        size = _constant({header[:2] for header in headers}) or (None, None)
        dtype = _constant({header[3].name for header in headers}) or "uint8"
        item = Field((*size, channels), dtype, kind="image")
        return Layout(seen.key, item, "image", lengths, stepped=seen.stepped)
    dtype = proto.LIST_DTYPES[seen.kind or "bytes_list"]
    if seen.stepped:
        return Layout(seen.key, Field((), dtype), lengths=lengths, stepped=True)
    return Layout(seen.key, Field(lengths, dtype))


def declare(name: str, field: Field, seen: Seen) -> Layout:
    """The layout that makes `field` of what is stored."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"spec gives {name!r} as {field}, but {reason}.")

    kind = seen.kind or list_kind(field.dtype)
    layout = Layout(seen.key, field, stepped=seen.stepped)
    depth = int(seen.stepped)
    if kind != "bytes_list" and field.dtype == object:
        raise refuse(f"it is stored as {kind}. Give a numeric dtype")
    if field.dtype == object and _holds_string_tensors(field, seen):
        layout = dataclasses.replace(layout, encoding="tensor")
        depth += max(seen.widths) > 1
    elif kind != "bytes_list" or field.dtype == object:
        layout = dataclasses.replace(layout, stored=kind)
        depth += seen.stepped and field.shape[1:2] == (None,)
    elif seen.headers(declared=len(field.shape) >= 3):
        depth = len(field.shape) - 3
        if not seen.stepped <= depth <= 1 + seen.stepped:
            raise refuse("it holds encoded images. End the shape with height, width and channels")
        if field.dtype not in (np.uint8, np.uint16, np.float32):
            raise refuse("it holds encoded images, which decode to uint8 or uint16")
        field = dataclasses.replace(field, kind=field.kind if field.kind in PICTURES else "image")
        layout = dataclasses.replace(layout, encoding="image")
    else:
        names = {known.encode() for known in field.names or ()}
        if any(data in names for _, data in seen.strings):
            raise refuse("it holds class names, not ids. Read it as str, and convert it with map")
        layout = dataclasses.replace(layout, encoding=_buffer_encoding(seen))
        depth += max(seen.widths, default=0) > 1
    if depth > len(field.shape):
        raise refuse("each record holds a sequence of them. Start the shape with None")
    item = dataclasses.replace(field, shape=field.shape[depth:])
    layout = dataclasses.replace(layout, item=item, lengths=field.shape[:depth])
    if layout.has_shapes or (depth and layout.encoding == "none" and None in item.shape):
        raise refuse("the records don't say what the lengths are. Fix all but one of them")
    return layout


def _buffer_encoding(seen: Seen) -> Encoding:
    sample = [data for _, data in seen.strings[:4]]
    if sample and all(map(_is_tensor, sample)):
        return "tensor"
    return "zlib" if sample and all(map(_is_zlib, sample)) else "bytes"


def _holds_string_tensors(field: Field, seen: Seen) -> bool:
    """Whether the values are tensors of the field's rank. A scalar of bytes is left as it is."""
    rank = len(field.shape) - seen.stepped - (max(seen.widths, default=0) > 1)
    if not seen.strings or (rank < 1 and field.kind != "text"):
        return False
    try:
        tensors = (tensor_proto.parse(data) for _, data in seen.strings[:4])
        return all(tensor.dtype == object for tensor in tensors)
    except ValueError:
        return False


def _is_tensor(data: bytes) -> bool:
    """A serialized tensor's header gives its length twice, so other bytes don't pass for one."""
    try:
        tensor_proto.parse(data)
    except ValueError:
        return False
    return True


def check_grey(key: str, column: proto.Column) -> None:
    """Refuse a colour image in a field inferred as grey, which decoding would convert."""
    # Small PNGs are many, and their first bytes tell the channels.
    plain: set[bytes] = set()
    for position, data in enumerate(column.values.tolist()):
        if data[:26] in plain:
            continue
        try:
            channels = codec.header(data)[2]
        except ValueError:
            continue  # decoding reports it
        if channels >= 3:
            counts = column.counts.clip(0)
            counts = counts if column.widths is None else run_sums(column.widths, counts)
            raise ColourError(
                np.searchsorted(counts.cumsum(), position, "right"),
                f"{key!r} holds a colour image, but the sampled ones are grey",
            )
        if codec.sniff(data) == "png":
            plain.add(data[:26])


def _is_zlib(data: bytes) -> bool:
    """zlib data ends in a checksum, so other bytes don't pass for it."""
    inflater, step = zlib.decompressobj(), 1 << 14
    size = 0
    with contextlib.suppress(zlib.error):
        for at in range(0, len(data), step):
            size += len(inflater.decompress(data[at : at + step]))
            if inflater.eof or size > MAX_INFLATED_BYTES:
                return True
    return False
