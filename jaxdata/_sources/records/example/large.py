"""Examples of megabytes, read where they lie.

Protobuf would copy such a record several times, with 8 bytes for each integer and 32 more in
Python. Like `wire`, this knows the common encoding only, and raises `UnusualError` for the rest.
"""

import array
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxdata._core.columns import cast
from jaxdata._core.fields import object_array
from jaxdata._core.rows import in_pieces
from jaxdata._sources.records.example import varints, wire
from jaxdata._sources.records.example.varints import BLOCK, UnusualError

#: From this size on, a record is large.
MIN_BYTES = 1 << 20
_KINDS = {number: kind for kind, number in wire.LIST_NUMBERS.items()}
_CONTINUED = bytes(range(128, 256))


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift, byte in zip(range(0, 35, 7), data[at : at + 5], strict=False):
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
    raise UnusualError


def fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and contents of each field of a message. All must be length-delimited."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        size, at = _varint(data, at)
        if tag & 7 != 2 or at + size > len(data):
            raise UnusualError
        yield tag >> 3, data[at : at + size]
        at += size


def _repeated(data: memoryview) -> Iterator[memoryview]:
    for number, contents in fields(data):
        if number != 1:
            raise UnusualError
        yield contents


def _sole(found: Iterator[Any], default: Any) -> Any:
    first = next(found, default)
    if next(found, None) is not None:
        raise UnusualError
    return first


class Values:
    """One Feature's list, left where it lies. A list of bytes can be sliced."""

    def __init__(self, feature: memoryview) -> None:
        number, data = _sole(fields(feature), (None, feature))
        self.kind = _KINDS.get(number)
        if number is not None and self.kind is None:
            raise UnusualError
        self.data = data if self.kind == "bytes_list" else _sole(_repeated(data), data)
        if self.kind == "bytes_list":
            self._bounds = _string_bounds(data)
            self._count = len(self._bounds) // 2
        elif self.kind == "float_list":
            self._count, rest = divmod(len(self.data), 4)
            if rest:
                raise UnusualError
        else:
            if self.data and self.data[-1] > 127:
                raise UnusualError
            self._count = sum(
                len(bytes(part).translate(None, _CONTINUED)) for part in in_pieces(self.data, BLOCK)
            )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> list[bytes]:
        spans = zip(self._bounds[::2][part], self._bounds[1::2][part], strict=True)
        return [self.data[start:stop].tobytes() for start, stop in spans]


def _string_bounds(data: memoryview) -> array.array:
    """Where each value of a list of bytes starts and ends. An episode has hundreds of frames."""
    bounds, at, end = array.array("q"), 0, len(data)
    while at < end:
        if data[at] != 0x0A:
            raise UnusualError
        if at + 2 < end and data[at + 1] > 127 >= data[at + 2]:  # the usual size of a frame
            size, at = data[at + 1] - 128 + (data[at + 2] << 7), at + 3
        else:
            size, at = _varint(data, at + 1)
        bounds.extend((at, at + size))
        at += size
    if at > end:
        raise UnusualError
    return bounds


def features(payload: memoryview) -> dict[tuple[str, bool], memoryview]:
    """Each Feature or FeatureList of a record, by its name and whether it is a list."""
    found = {}
    for part, entries in fields(payload):
        if part not in (1, 2, wire.METADATA_FIELD):
            raise UnusualError
        for entry in _repeated(entries) if part <= 2 else ():
            match [*itertools.islice(fields(entry), 3)]:
                case [(1, name), (2, value)]:
                    found[str(name, "utf-8"), part == 2] = value
                case _:
                    raise UnusualError
    return found


def lists(value: memoryview, stepped: bool) -> list[tuple[str | None, Values]]:
    """The kind and values of a Feature, or of each step of a FeatureList."""
    return [(each.kind, each) for each in map(Values, _repeated(value) if stepped else [value])]


def join(found: list[Values], count: int, dtype: np.dtype, wanted: np.dtype) -> np.ndarray:
    """The `count` values of lists whose kind has `dtype`; in `wanted`, if that holds them all."""
    if dtype.kind == "O":
        return object_array([value for values in filter(None, found) for value in values[:]])
    out, done = np.empty(count, wanted), 0
    for block in _blocks(found, dtype):
        narrowed, changed = narrow(block, out.dtype)
        if changed.any():
            out, narrowed = out.astype(dtype), block  # decoding reports the value
        out[done : done + len(block)] = narrowed
        done += len(block)
    return out


def _blocks(found: Iterable[Values], dtype: np.dtype) -> Iterator[np.ndarray]:
    """The numbers of these lists, from about `BLOCK` bytes at a time."""
    rest = bytearray()
    parts = (part for values in found for part in in_pieces(values.data, BLOCK))
    for part in itertools.chain(parts, [None]):
        if part is not None:
            rest += part
            if len(rest) < BLOCK:
                continue
        whole = np.frombuffer(
            bytes(rest if dtype.kind == "f" else rest.rstrip(_CONTINUED)), np.uint8
        )
        del rest[: len(whole)]
        if len(rest) >= 10:
            raise UnusualError
        yield whole.view("<f4") if dtype.kind == "f" else varints.decode(whole)[0]


def narrow(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Stored numbers in a field's dtype, and a mask of those that it can't hold."""
    # uint64 is stored as the int64 with the same bits.
    if values.dtype == dtype or (values.dtype, dtype) == (np.int64, np.uint64):
        return values.astype(dtype, copy=False), np.zeros(0, bool)
    if values.dtype.kind == "i" and dtype.kind in "biu":  # tokens: a third of the time of `cast`
        result = values.astype(dtype)
        return result, result != values
    return cast(values, dtype)
