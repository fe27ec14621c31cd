"""Layouts for Examples that come without a schema, from a sample of them and the user's spec."""

import contextlib
import dataclasses
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import PICTURES, Field
from jaxdata._images.codec import open_image
from jaxdata._images.file import ImageFile
from jaxdata._images.infer import infer_image
from jaxdata._images.pixels import DEPTHS
from jaxdata._io.slices import Slices
from jaxdata._sources.records.example import proto, tensor_proto
from jaxdata._sources.records.example.decoding import MAX_INFLATED_BYTES
from jaxdata._sources.records.example.layout import Encoding, Layout, list_kind

# Bytes values that are looked into: of one record's feature, and to tell how a tensor is encoded.
_VALUES = 4
# These stay bytes unless spec= asks for an image. Text can start as a PPM or PBM does.
_NOT_INFERRED = ("ppm", "pbm", "bigtiff")
_INFLATE_STEP = 1 << 14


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
    #: Some bytes values, and the row of each.
    strings: list[bytes] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)

    def add(self, row: int, lists: Sequence[tuple[str | None, Any]]) -> None:
        """Take note of the kind and values of one record's feature, or of its steps."""
        self.records += 1
        self.steps.add(len(lists))
        strings: list[bytes] = []
        for kind, values in lists:
            if kind and (values or not self.kind) and not any(self.widths):
                self.kind = kind
            self.widths.add(len(values))
            if kind == "bytes_list":
                strings += values[: _VALUES - len(strings)]
        self.strings += strings
        self.rows += [row] * len(strings)

    def images(self, declared: bool = False) -> list[ImageFile]:
        """The values that are image files, if most are. The rest are damaged, as a read reports."""
        found = []
        for data in self.strings if self.kind == "bytes_list" else ():
            with contextlib.suppress(ValueError):
                file = open_image(data)
                if declared or (file.format not in _NOT_INFERRED and file.dtype in DEPTHS):
                    found.append(file)
        return found if 2 * len(found) >= len(self.strings) else []


def survey(records: Iterable[tuple[int, memoryview]]) -> dict[str, Seen]:
    """What these (row, record) pairs hold, by field name, sorted. The first is row 0."""
    found: dict[tuple[str, bool], Seen] = {}
    count, start = 0, b""
    for row, payload in records:
        for key, lists in proto.lists_of(payload, row).items():
            if key not in found:
                found[key] = Seen(*key)
            found[key].add(row, lists)
        start = start if count else bytes(payload[:64])
        count += 1
        payload = lists = None  # type: ignore[assignment]  # let go before the next is read
    if not found:
        raise proto.not_an_example(start, 0)
    named = {}
    for (name, stepped), seen in sorted(found.items()):
        if seen.records < count:
            (seen.steps if stepped else seen.widths).add(0)
        named[proto.full_name(name, stepped and (name, False) in found)] = seen
    return named


def _constant(values: set[int]) -> int | None:
    """The one value in the set, if there is one and it is not 0."""
    return (next(iter(values)) or None) if len(values) == 1 else None


def infer(name: str, seen: Seen) -> Layout:
    """One value is a scalar, a constant length a vector, image bytes an image."""
    width = () if seen.widths == {1} else (_constant(seen.widths),)
    lengths = (_constant(seen.steps), *width) if seen.stepped else width
    if images := seen.images():
        sample = [file.data for file in images]
        item, _ = infer_image(sample, lambda i: Location(""), channels="shared")
        if any(file.format == "tiff" and file.channels > 2 for file in images):
            item = dataclasses.replace(item, dtype="uint8")  # as saved states hold this field
        grey = name if item.shape[-1] in (1, 2) else ""
        return Layout(seen.key, item, "image", lengths, stepped=seen.stepped, inferred=grey)
    dtype = proto.LIST_DTYPES[seen.kind or "bytes_list"]
    if seen.stepped:
        return Layout(seen.key, Field((), dtype), lengths=lengths, stepped=True)
    return Layout(seen.key, Field(lengths, dtype))


def declare(name: str, field: Field, seen: Seen) -> Layout:
    """The layout that makes `field` of what is stored."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"spec gives {name!r} as {field}, but {reason}.")

    kind = seen.kind or list_kind(field.dtype)
    encoding: Encoding
    # Where each bytes value is a tensor, steps and several values in a list are sequences of them.
    depth = int(seen.stepped) + int(max(seen.widths, default=0) > 1)
    if kind != "bytes_list" and field.dtype == object:
        raise refuse(f"it is stored as {kind}. Give a numeric dtype")
    # A scalar of bytes is left as it is, though it may hold a tensor.
    is_parsed = field.kind == "text" or len(field.shape) > depth
    if field.dtype == object and is_parsed and _tensor_dtypes(seen) == {np.dtype(object)}:
        encoding = "tensor"
    elif kind != "bytes_list" or field.dtype == object:
        encoding = "none"
        depth = 2 if seen.stepped and field.shape[1:2] == (None,) else int(seen.stepped)
    elif seen.images(declared=len(field.shape) >= 3):
        encoding, depth = "image", len(field.shape) - 3
        if depth - seen.stepped not in (0, 1):
            raise refuse("it holds encoded images. End the shape with height, width and channels")
        if field.dtype.kind not in "iu" and field.dtype != np.float32:
            raise refuse("it holds encoded images, which decode to integers such as uint8")
        field = dataclasses.replace(field, kind=field.kind if field.kind in PICTURES else "image")
    elif {known.encode() for known in field.names or ()}.intersection(seen.strings):
        raise refuse("it holds class names, not ids. Read it as str, and convert it with map")
    elif _tensor_dtypes(seen):
        encoding = "tensor"
    else:
        is_zlib = seen.strings and all(map(_is_zlib, seen.strings[:_VALUES]))
        encoding = "zlib" if is_zlib else "bytes"
    if depth > len(field.shape):
        raise refuse("each record holds a sequence of them. Start the shape with None")
    item = dataclasses.replace(field, shape=field.shape[depth:])
    stored = kind if encoding == "none" else None
    layout = Layout(
        seen.key, item, encoding, field.shape[:depth], stepped=seen.stepped, stored=stored
    )
    if layout.has_shapes or (depth and encoding == "none" and None in item.shape):
        raise refuse("the records don't say what the lengths are. Fix all but one of them")
    return layout


def _tensor_dtypes(seen: Seen) -> set[np.dtype]:
    """The dtypes of the first values, if all are serialized tensors.

    A tensor's header gives its length twice, so other bytes don't pass for one.
    """
    try:
        return {tensor_proto.parse(data).dtype for data in seen.strings[:_VALUES]}
    except ValueError:
        return set()


def _is_zlib(data: bytes) -> bool:
    """zlib data ends in a checksum, so other bytes don't pass for it."""
    inflater, size = zlib.decompressobj(), 0
    with contextlib.suppress(zlib.error):
        for at in range(0, len(data), _INFLATE_STEP):
            size += len(inflater.decompress(data[at : at + _INFLATE_STEP]))
            if inflater.eof or size > MAX_INFLATED_BYTES:
                return True
    return False


def check_known(records: Slices, known: Collection[str]) -> None:
    """Refuse a feature that the sample lacked, which would otherwise be left out unnoticed."""
    for index, payload in enumerate(records.views()):
        for key, lists in proto.lists_of(payload, index).items():
            name = proto.full_name(*key)
            if name not in known:
                kind = next((kind for kind, _ in lists if kind), "bytes_list")
                field = f"jaxdata.Field((None,), {proto.LIST_DTYPES[kind]!r}, default=[])"
                raise proto.RecordError(
                    index,
                    f"it holds {name!r}, which the sampled records lack",
                    f"To read it, pass spec={{{name!r}: {field}}}. To leave it out, name the "
                    "others in fields=.",
                )
