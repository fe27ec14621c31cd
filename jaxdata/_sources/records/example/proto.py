"""tf.train.Example and SequenceExample as columns, through protobuf and without TensorFlow."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.fields import object_array
from jaxdata._sources.records.example import large, wire
from jaxdata._sources.records.tfrecord import Pieces, Records

LIST_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}
# Below this, NumPy's cost per call outweighs protobuf's cost per value.
LOCK_STEP_RECORDS = 64
#: Sets the name of a feature list apart from that of a context feature.
LIST_PREFIX = "feature_lists/"
#: Where a TensorProto without a raw buffer has its elements: each field's number and type.
TENSOR_LISTS = {
    "float_val": (5, "FLOAT"),
    "double_val": (6, "DOUBLE"),
    "int_val": (7, "INT32"),
    "string_val": (8, "BYTES"),
    "scomplex_val": (9, "FLOAT"),
    "int64_val": (10, "INT64"),
    "bool_val": (11, "BOOL"),
    "dcomplex_val": (12, "DOUBLE"),
    "half_val": (13, "INT32"),
    "uint32_val": (16, "UINT32"),
    "uint64_val": (17, "UINT64"),
}


class RecordError(ValueError):
    """A fault in one record of a batch; whoever knows the file turns it into a DataError."""

    def __init__(self, index: Any, reason: str) -> None:
        super().__init__(reason)
        self.index = int(index)


class NotExampleError(RecordError):
    """A record that protobuf can't parse."""


class Key(NamedTuple):
    """A feature to read: its name, its kind of list, and whether it is among the feature lists."""

    name: str
    kind: str
    stepped: bool = False

    @property
    def full_name(self) -> str:
        """The name as `parse` reports it."""
        return LIST_PREFIX * self.stepped + self.name


class Column(NamedTuple):
    """One feature of many records."""

    #: Every record's values, end to end.
    values: np.ndarray
    #: Values in each record, or steps for a feature list; -1 where the feature is missing.
    counts: np.ndarray
    #: For a feature list, the values in each step.
    widths: np.ndarray | None = None


@functools.cache
def message_class(name: str = "Record") -> Any:
    """The class of "Record", a SequenceExample, or of "Tensor", the used part of a TensorProto.

    A SequenceExample also parses an Example: its context has the same field number.
    The descriptors live in a private pool, so they can't clash with TensorFlow's.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="jd", syntax="proto3")

    def add(message: Any, name: str, number: int, kind: str, many: bool = False) -> Any:
        field = message.field.add(name=name, number=number)
        field.label = field.LABEL_REPEATED if many else field.LABEL_OPTIONAL
        if kind.isupper():
            field.type = getattr(field, f"TYPE_{kind}")
        else:
            field.type, field.type_name = field.TYPE_MESSAGE, f".jd.{kind}"
        return field

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for number, kind in enumerate(LIST_DTYPES, 1):
        add(file.message_type.add(name=kind), "value", 1, kind[:-5].upper(), many=True)
        add(feature, kind, number, kind).oneof_index = 0
    add(file.message_type.add(name="Steps"), "feature", 1, "Feature", many=True)
    record = file.message_type.add(name="Record")
    for number, (part, value) in enumerate([("features", "Feature"), ("lists", "Steps")], 1):
        holder = file.message_type.add(name=f"{value}Map")
        entry = holder.nested_type.add(name="ItemEntry")
        entry.options.map_entry = True
        add(entry, "key", 1, "STRING")
        add(entry, "value", 2, value)
        add(holder, "item", 1, f"{value}Map.ItemEntry", many=True)
        add(record, part, number, f"{value}Map")
    add(record, "metadata", wire.METADATA_FIELD, "BYTES")
    add(file.message_type.add(name="Dim"), "size", 1, "UINT64")
    add(file.message_type.add(name="Shape"), "dim", 2, "Dim", many=True)
    tensor = file.message_type.add(name="Tensor")
    for field in [("dtype", 1, "INT32"), ("shape", 2, "Shape"), ("content", 4, "BYTES")]:
        add(tensor, *field)
    for list_name, (number, kind) in TENSOR_LISTS.items():
        add(tensor, list_name, number, kind, many=True)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"jd.{name}"))


def parse_one(payload: bytes | memoryview, index: int = 0) -> Any:
    """One record as a message with `features.item`, `lists.item` and `metadata`."""
    from google.protobuf.message import DecodeError

    try:
        return message_class().FromString(bytes(payload))
    except (DecodeError, UnicodeDecodeError):
        raise not_an_example(payload, index) from None


def metadata(payload: memoryview) -> bytes:
    """What a record holds in `wire.METADATA_FIELD`."""
    if len(payload) >= large.MIN_BYTES:
        with contextlib.suppress(wire.UnusualError):
            return bytes(dict(large.fields(payload)).get(wire.METADATA_FIELD, b""))
    return parse_one(payload).metadata


def lists_of(payload: memoryview, index: int) -> dict[tuple[str, bool], list[tuple[Any, Any]]]:
    """By name and whether it has steps: the kind and values of a feature, or of each step."""
    if len(payload) >= large.MIN_BYTES:
        with contextlib.suppress(wire.UnusualError):
            return {
                key: [(values.kind, values) for values in large.lists(value, key[1])]
                for key, value in large.features(payload).items()
            }

    def listed(feature: Any) -> tuple[Any, Any]:
        kind = feature.WhichOneof("kind")
        return kind, getattr(feature, kind).value if kind else ()

    message = parse_one(payload, index)
    found = {(key, False): [listed(feature)] for key, feature in message.features.item.items()}
    steps = message.lists.item.items()
    return found | {(key, True): [*map(listed, each.feature)] for key, each in steps}


def not_an_example(payload: bytes | memoryview, index: int) -> NotExampleError:
    """The fault of a record that holds something else."""
    start = bytes(payload[:24])
    return NotExampleError(
        index, f"this is not a tf.train.Example or SequenceExample; it begins {start!r}"
    )


def parse(
    records: Records, keys: Iterable[Key], dtypes: Mapping[Key, np.dtype] | None = None
) -> tuple[dict[Key, Column], set[str]]:
    """These features of every record, and the names of all features that the records hold.

    The numbers of large records come in their `dtypes`, where these hold them.
    """
    keys = list(dict.fromkeys(keys))
    with contextlib.suppress(wire.UnusualError):
        if (records.ends - records.starts).max(initial=0) >= large.MIN_BYTES:
            return parse_large(records, keys, dtypes or {})
        if len(records) >= LOCK_STEP_RECORDS and not any(key.stepped for key in keys):
            return parse_in_lock_step(records, keys)
    return parse_with_protobuf([records[i] for i in range(len(records))], keys)


def parse_in_lock_step(records: Records, keys: Sequence[Key]) -> tuple[dict[Key, Column], set[str]]:
    """`parse` for records as protobuf libraries write them; others raise `wire.UnusualError`."""
    found = wire.Features(records.buffer, records.starts, records.ends)
    columns: dict[Key, Column] = {}
    for kind in LIST_DTYPES:
        alike = [key for key in keys if key.kind == kind]
        parsed = found.columns([key.name for key in alike], kind)
        columns |= {key: Column(*each) for key, each in zip(alike, parsed, strict=True)}
    return columns, set(found.names)


def parse_large(
    records: Records, keys: Sequence[Key], dtypes: Mapping[Key, np.dtype]
) -> tuple[dict[Key, Column], set[str]]:
    """`parse_in_lock_step`, for few records and with little memory."""
    found = [large.features(payload) for payload in records.views()]
    columns = {}
    for key in keys:
        values = [features.get((key.name, key.stepped)) for features in found]
        dtype = dtypes.get(key, np.dtype(LIST_DTYPES[key.kind]))
        columns[key] = _large_column(values, key, dtype)
    return columns, {LIST_PREFIX * stepped + name for each in found for name, stepped in each}


def _large_column(stored: list[memoryview | None], key: Key, dtype: np.dtype) -> Column:
    counts, filled = np.full(len(stored), -1), []
    widths: list[int] = []
    for index, value in enumerate(stored):
        if value is None:
            continue
        steps = list(large.lists(value, key.stepped))
        for values in filter(None, steps):
            _check_kind(values.kind, key, index)
            filled.append(values)
        widths += map(len, steps)
        if key.stepped or steps[0].kind:
            counts[index] = len(steps) if key.stepped else widths[-1]
    joined = large.join(filled, sum(widths), key.kind, dtype)
    return Column(joined, counts, np.array(widths, np.int64) if key.stepped else None)


def _check_kind(kind: str | None, key: Key, index: int) -> None:
    if kind != key.kind:
        raise RecordError(index, f"{key.name!r} is stored as {kind}, not {key.kind}")


def parse_with_protobuf(
    payloads: Sequence[bytes], keys: Sequence[Key]
) -> tuple[dict[Key, Column], set[str]]:
    """`parse` for any records."""
    gathered: list[tuple[Key, list, list, list]] = [(key, [], [], []) for key in keys]
    names: set[str] = set()
    for index, payload in enumerate(payloads):
        message = parse_one(payload, index)
        features = message.features.item
        names.update(features)
        if message.HasField("lists"):
            names.update(LIST_PREFIX + name for name in message.lists.item)
        for key, values, counts, widths in gathered:
            if not key.stepped:
                counts.append(_gather(features.get(key.name), key, values, index))
            elif (steps := message.lists.item.get(key.name)) is None:
                counts.append(-1)
            else:
                widths.extend(max(_gather(step, key, values, index), 0) for step in steps.feature)
                counts.append(len(steps.feature))
    columns = {
        key: Column(
            object_array(values) if key.kind == "bytes_list" else _numbers(values, key.kind),
            np.array(counts, np.int64),
            np.array(widths, np.int64) if key.stepped else None,
        )
        for key, values, counts, widths in gathered
    }
    return columns, names


def _gather(feature: Any, key: Key, values: list, index: int) -> int:
    """Add a feature's values to `values`, and count them."""
    kind = None if feature is None else feature.WhichOneof("kind")
    if kind is None:
        return -1
    found = getattr(feature, kind).value
    if kind != key.kind and found:
        _check_kind(kind, key, index)
    values += found[:]
    return len(found)


def _numbers(values: list, kind: str) -> np.ndarray:
    return np.fromiter(values, LIST_DTYPES[kind], len(values))


def serialize(columns: Mapping[Key, Column], count: int) -> Sequence[bytes | Pieces]:
    """`count` Examples. Keys go in the order given, so equal input gives equal bytes."""
    if _holds_large(columns, count):
        each = [_entries(key, column) for key, column in columns.items()]
        return [large.example(entries) for entries in zip(*each, strict=True)]
    parts = [wire.entries(key.name, key.kind, c.values, c.counts) for key, c in columns.items()]
    return [wire.delimited(1, b"".join(entries)) for entries in zip(*parts, strict=True)]


def _holds_large(columns: Mapping[Key, Column], count: int) -> bool:
    sizes = np.zeros(count)
    for key, (values, counts, _) in columns.items():
        if key.kind == "bytes_list":
            sizes += np.bincount(np.arange(count).repeat(counts), [*map(len, values)], count)
        else:
            sizes += counts * values.itemsize
    return bool(sizes.max(initial=0) >= large.MIN_BYTES)


def _entries(key: Key, column: Column) -> Iterator[tuple[str, str, np.ndarray]]:
    for values in np.split(column.values, column.counts.cumsum()[:-1]):
        yield key.name, key.kind, values
