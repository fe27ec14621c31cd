"""Numeric tensors as `tf.io.serialize_tensor` writes them: dtype, shape, then the raw buffer."""

import math

from jaxdata._core.fields import as_dtype

# By TensorFlow's DataType number.
_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8"}
_DTYPES |= {8: "complex64", 9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16"}
_DTYPES |= {18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"}
_NOT_A_TENSOR = "is not a numeric tensor from tf.io.serialize_tensor"


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for i, byte in enumerate(data[at : at + 9]):
        number |= (byte & 127) << 7 * i
        if byte < 128:
            return number, at + i + 1
    raise ValueError(_NOT_A_TENSOR)


def _take(data: bytes, tag: bytes) -> tuple[bytes, bytes]:
    """The contents of the field that comes first, and what follows it."""
    length, at = _varint(data, 1)
    if not data.startswith(tag) or at + length > len(data):
        raise ValueError(_NOT_A_TENSOR)
    return data[at : at + length], data[at + length :]


def parse(data: bytes) -> tuple[str, tuple[int, ...], bytes]:
    """The dtype's name, the shape and the buffer. Other bytes raise ValueError(reason)."""
    if len(data) < 4 or data[0] != 8 or data[1] not in _DTYPES:
        raise ValueError(_NOT_A_TENSOR)
    dims, rest = _take(data[2:], b"\x12")
    shape = []
    while dims:
        dim, dims = _take(dims, b"\x12")
        shape.append(_varint(dim, 1)[0] if dim else 0)
    buffer, rest = _take(rest, b"\x22") if rest else (b"", b"")
    name = _DTYPES[data[1]]
    if rest or len(buffer) != math.prod(shape) * as_dtype(name).itemsize:
        raise ValueError(_NOT_A_TENSOR)
    return name, tuple(shape), buffer
