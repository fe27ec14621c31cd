"""Numeric tensors as `tf.io.serialize_tensor` writes them: dtype, shape, then the raw buffer."""

import contextlib
import math

from jaxdata._core.fields import as_dtype
from jaxdata._formats.example.proto import message_class

# By TensorFlow's DataType number.
_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8"}
_DTYPES |= {8: "complex64", 9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16"}
_DTYPES |= {18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"}


def parse(data: bytes) -> tuple[str, tuple[int, ...], bytes]:
    """The dtype's name, the shape and the buffer. Other bytes raise ValueError(reason)."""
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError, KeyError):
        tensor = message_class("Tensor").FromString(data)
        tensor.DiscardUnknownFields()
        name, buffer = _DTYPES[tensor.dtype], tensor.content
        shape = tuple(dim.size for dim in tensor.shape.dim)
        whole = tensor.HasField("shape") and tensor.ByteSize() == len(data)
        if whole and len(buffer) == math.prod(shape) * as_dtype(name).itemsize:
            return name, shape, buffer
    raise ValueError("is not a numeric tensor from tf.io.serialize_tensor")
