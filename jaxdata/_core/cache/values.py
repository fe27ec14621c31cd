"""Any one value as bytes, for the fields that a store can't keep as an array."""

import json
import math
import struct
from typing import Any

import numpy as np

from jaxdata._core.fields import as_dtype, as_value, object_array


def pack(value: Any) -> bytes:
    """One value as bytes: a tag, then text, JSON, or a shape with raw or packed items."""
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, list | dict | int | float | None):
        return b"j" + json.dumps(value).encode()
    array = as_value(value)
    shape = struct.pack(f"<B{array.ndim}q", array.ndim, *array.shape)
    if array.dtype != object:
        name = array.dtype.name.encode()
        return b"a" + shape + bytes([len(name)]) + name + array.tobytes()
    items = [pack(item) for item in array.flat]
    return b"o" + shape + struct.pack(f"<{len(items)}q", *map(len, items)) + b"".join(items)


def unpack(data: memoryview, copy: bool = True) -> Any:
    """The inverse of `pack`, as a fresh value; or without `copy`, perhaps a view of `data`."""
    tag = chr(data[0])
    if tag in "bs":
        return bytes(data[1:]) if tag == "b" else str(data[1:], "utf-8", "surrogatepass")
    if tag == "j":
        return json.loads(bytes(data[1:]))
    shape = struct.unpack_from(f"<{data[1]}q", data, 2)
    at = 2 + 8 * len(shape)
    if tag == "a":
        start = at + 1 + data[at]
        dtype = as_dtype(str(data[at + 1 : start], "ascii"))
        array = np.frombuffer(data[start:], dtype).reshape(shape)
        return array.copy() if copy or not array.flags.aligned else array
    count = math.prod(shape)
    ends = np.cumsum([at + 8 * count, *struct.unpack_from(f"<{count}q", data, at)]).tolist()
    items = [unpack(data[ends[i] : ends[i + 1]]) for i in range(count)]
    return object_array(items).reshape(shape)
