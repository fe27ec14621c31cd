"""Examples and tensors through protobuf, without TensorFlow. It reads any valid encoding."""

import functools
from typing import Any

# The parts of TensorFlow's example.proto and tensor.proto that we read. A SequenceExample also
# parses an Example, since its context has the same field number, so "Record" is both. It leaves
# each Feature as bytes, for `lists`. Its metadata is that of `wire.METADATA_FIELD`.
_DESCRIPTOR = """
name: "example.proto" package: "jd" syntax: "proto3"
message_type {
  name: "Record"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "lists" number: 2 type_name: "FeatureLists" }
  field { name: "metadata" number: 0x6A64 type: TYPE_BYTES }
}
message_type {
  name: "Features"
  field { name: "item" number: 1 label: LABEL_REPEATED type_name: "ItemEntry" }
  nested_type {
    name: "ItemEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_BYTES }
  }
}
message_type {
  name: "FeatureLists"
  field { name: "item" number: 1 label: LABEL_REPEATED type_name: "ItemEntry" }
  nested_type {
    name: "ItemEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "FeatureList" }
  }
}
message_type {
  name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 oneof_index: 0 type_name: "BytesList" }
  field { name: "float_list" number: 2 oneof_index: 0 type_name: "FloatList" }
  field { name: "int64_list" number: 3 oneof_index: 0 type_name: "Int64List" }
}
message_type {
  name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
message_type {
  name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "shape" number: 2 type_name: "Shape" }
  field { name: "content" number: 4 type: TYPE_BYTES }
  field { name: "float_val" number: 5 label: LABEL_REPEATED type: TYPE_FLOAT }
  field { name: "double_val" number: 6 label: LABEL_REPEATED type: TYPE_DOUBLE }
  field { name: "int_val" number: 7 label: LABEL_REPEATED type: TYPE_INT32 }
  field { name: "string_val" number: 8 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "scomplex_val" number: 9 label: LABEL_REPEATED type: TYPE_FLOAT }
  field { name: "int64_val" number: 10 label: LABEL_REPEATED type: TYPE_INT64 }
  field { name: "bool_val" number: 11 label: LABEL_REPEATED type: TYPE_BOOL }
  field { name: "dcomplex_val" number: 12 label: LABEL_REPEATED type: TYPE_DOUBLE }
  field { name: "half_val" number: 13 label: LABEL_REPEATED type: TYPE_INT32 }
  field { name: "uint32_val" number: 16 label: LABEL_REPEATED type: TYPE_UINT32 }
  field { name: "uint64_val" number: 17 label: LABEL_REPEATED type: TYPE_UINT64 }
}
message_type {
  name: "Shape"
  field { name: "dim" number: 2 label: LABEL_REPEATED type_name: "Dim" }
}
message_type {
  name: "Dim"
  field { name: "size" number: 1 type: TYPE_UINT64 }
}
"""


@functools.cache
def message_class(name: str) -> Any:
    """The class of a message. Its pool is private, so it can't clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"jd.{name}"))


def parse(data: bytes | memoryview, name: str = "Record") -> Any:
    """A message. Other bytes raise ValueError."""
    from google.protobuf.message import DecodeError

    try:
        return message_class(name).FromString(bytes(data))
    except DecodeError as error:
        raise ValueError(error) from None
