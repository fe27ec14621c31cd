"""The list of one Feature. Numbers stay packed, as protobuf would make an object of each.

That takes 8 bytes for an integer and 32 more in Python, and 50 times as long for a large tensor.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.columns import cast
from jaxdata._core.fields import object_array
from jaxdata._sources.records.example import messages, varints, wire

# A Feature's tag and length, and then those of its packed numbers, if it has any.
_HEAD = re.compile(
    rb"(?s)(?:(?P<float_list>\x12)|(?P<int64_list>\x1a))(?:[\x80-\xff]*.\n)?[\x80-\xff]*."
)
_WHOLE_VARINTS = re.compile(rb"(?s).{1,%d}(?<=[\0-\x7f])" % varints.BLOCK)


class _Packed:
    """The bytes of some numbers, with their count as the length."""

    def __init__(self, data: memoryview, kind: str) -> None:
        self.data = data
        if kind == "float_list":
            self._count, is_cut = divmod(len(data), 4)
        else:
            self._count = int(np.count_nonzero(np.frombuffer(data, np.uint8) < 128))
            is_cut = len(data) and data[-1] > 127
        if is_cut:
            raise ValueError("the last number is cut short")

    def __len__(self) -> int:
        return self._count


def of_feature(data: bytes) -> tuple[str | None, Any]:
    """The kind and values of a serialized Feature. Other bytes raise ValueError."""
    head: Any = _HEAD.match(data)
    if head and head[0] == wire.list_head(head.lastgroup, len(data) - head.end()):
        return head.lastgroup, _Packed(memoryview(data)[head.end() :], head.lastgroup)
    feature = messages.parse(data, "Feature")
    kind = feature.WhichOneof("kind")
    if kind in (None, "bytes_list"):
        return kind, feature.bytes_list.value
    feature.DiscardUnknownFields()  # and so it is written again in the usual way
    return of_feature(feature.SerializeToString())


def join(found: Sequence[Any], kind: str, wanted: Any) -> np.ndarray:
    """The values of lists of one kind, end to end. Integers are in `wanted`, if it holds all."""
    if kind == "bytes_list":
        return object_array([*itertools.chain.from_iterable(found)])
    data = bytearray().join(values.data for values in found)
    if kind == "float_list":
        return np.frombuffer(data, "<f4")
    out, done = np.zeros(sum(map(len, found)), wanted), 0
    for part in _WHOLE_VARINTS.finditer(data):
        block, _ = varints.decode(np.frombuffer(part[0], np.uint8))
        narrowed, changed = narrow(block, out.dtype)
        if changed.any():
            out, narrowed = out.astype(np.int64), block  # decoding reports the value
        out[done : done + len(block)] = narrowed
        done += len(block)
    return out


def narrow(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Stored numbers in a field's dtype, and a mask of those that it can't hold."""
    # uint64 is stored as the int64 with the same bits.
    if values.dtype == dtype or (values.dtype, dtype) == (np.int64, np.uint64):
        return values.astype(dtype, copy=False), np.zeros(0, bool)
    return cast(values, dtype)
