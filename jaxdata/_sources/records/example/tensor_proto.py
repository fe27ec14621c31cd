"""Tensors as `tf.io.serialize_tensor` and `tf.make_tensor_proto` write them."""

import contextlib
import math
from typing import Any

import numpy as np

from jaxdata._core.fields import object_array
from jaxdata._sources.records.example.proto import TENSOR_LISTS, message_class

# By TensorFlow's DataType number. Quantized types are the integers that they hold.
_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "object"}
_DTYPES |= {8: "complex64", 9: "int64", 10: "bool", 11: "int8", 12: "uint8", 13: "int32"}
_DTYPES |= {15: "int16", 16: "uint16", 17: "uint16", 18: "complex128", 19: "float16"}
_DTYPES |= {22: "uint32", 23: "uint64"}
_ML_DTYPES = {14: "bfloat16", 24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz"}
_ML_DTYPES |= {27: "float8_e4m3b11fnuz", 28: "float8_e5m2fnuz", 29: "int4", 30: "uint4"}
_ML_DTYPES |= {31: "int2", 32: "uint2", 33: "float4_e2m1fn"}


def parse(data: bytes) -> np.ndarray:
    """The tensor, perhaps read-only; strings are bytes. Other data raises ValueError(reason)."""
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError, KeyError, ValueError, AttributeError):
        tensor = message_class("Tensor").FromString(data)
        tensor.DiscardUnknownFields()
        if tensor.HasField("shape") and tensor.ByteSize() == len(data):
            shape = [dim.size for dim in tensor.shape.dim]
            flat = _elements(tensor, _dtype(tensor.dtype))
            if len(flat) == math.prod(shape):
                return flat.reshape(shape)
    raise ValueError("is not a tensor from tf.io.serialize_tensor")


def _dtype(number: int) -> np.dtype:
    if number in _DTYPES:
        return np.dtype(_DTYPES[number])
    name = _ML_DTYPES[number]
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def _elements(tensor: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "O":
        return object_array(tensor.string_val[:])
    if content := tensor.content:
        raw = np.frombuffer(content, np.uint8)
        return raw != 0 if dtype.kind == "b" else raw.view(dtype)
    for name in TENSOR_LISTS.keys() - {"string_val"}:
        if values := getattr(tensor, name)[:]:
            if name == "half_val":  # the bits of 16-bit floats
                return np.array(values).astype(np.uint16).view(dtype)
            if dtype.kind == "c":
                return np.array(values, np.finfo(dtype).dtype).view(dtype)
            return np.array(values).astype(dtype)
    return np.empty(0, dtype)
