"""Tensors as `tf.io.serialize_tensor` and `tf.make_tensor_proto` write them."""

import contextlib
import math
from typing import Any

import numpy as np

from jaxdata._core.fields import object_array
from jaxdata._sources.records.example import messages

# In the order of TensorFlow's DataType numbers. Quantized types are the integers that they hold.
_DTYPES = """
    invalid float32 float64 int32 uint8 int16 int8 object complex64 int64 bool int8 uint8 int32
    bfloat16 int16 uint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2
    float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2
    float4_e2m1fn
""".split()  # noqa: SIM905


def parse(data: bytes) -> np.ndarray:
    """The tensor, perhaps read-only; strings are bytes. Other data raises ValueError(reason)."""
    import ml_dtypes  # noqa: F401  # it teaches NumPy the names of the narrow types

    with contextlib.suppress(ValueError, TypeError, IndexError):
        tensor = messages.parse(data, "Tensor")
        tensor.DiscardUnknownFields()
        if tensor.HasField("shape") and tensor.ByteSize() == len(data):
            shape = [dim.size for dim in tensor.shape.dim]
            flat = _elements(tensor, np.dtype(_DTYPES[max(tensor.dtype, 0)]))
            if len(flat) == math.prod(shape):
                return flat.reshape(shape)
    raise ValueError("is not a tensor from tf.io.serialize_tensor")


def from_buffer(data: bytes | bytearray, dtype: np.dtype) -> np.ndarray:
    """Raw elements. Any byte but 0 is True."""
    raw = np.frombuffer(data, np.uint8)
    return raw != 0 if dtype.kind == "b" else raw.view(dtype)


def _elements(tensor: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "O":
        return object_array(tensor.string_val[:])
    if content := tensor.content:
        return from_buffer(content, dtype)
    for field, values in tensor.ListFields():
        if field.name == "half_val":  # the bits of 16-bit floats
            return np.array(values[:]).astype(np.uint16).view(dtype)
        if field.name.endswith("complex_val"):
            return np.array(values[:], np.finfo(dtype).dtype).view(dtype)
        if field.name.endswith("_val"):
            return np.array(values[:]).astype(dtype)
    return np.empty(0, dtype)
