"""The lock-step parser and the serialiser against protobuf, and layouts written by hand."""

import tracemalloc
import zlib

import numpy as np
import pytest
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from jaxdata import DataError, Field
from jaxdata._core.errors import Location
from jaxdata._core.fields import object_array
from jaxdata._io.slices import Slices
from jaxdata._sources.records.example import decoding, proto, wire
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.proto import Feature, Key
from jaxdata._sources.records.example.varints import UnusualError

NAMES = ["", "a", "b", "image/encoded", "image/encodeD", "größe", "k" * 8, "k" * 9, "x" * 130]


def random_values(rng, kind, count):
    if kind == "int64_list":
        return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist()
    if kind == "float_list":
        return rng.normal(size=count).astype(np.float32).tolist()
    return [rng.bytes(rng.choice([0, 3, 127, 128, 200])) for _ in range(count)]


def random_records(rng, count):
    names = rng.permutation(NAMES)[: rng.integers(1, 6)].tolist()
    keys = [Key(name, str(rng.choice(list(proto.LIST_DTYPES)))) for name in names]
    most = rng.choice([2, 5, 150])
    payloads = []
    for _ in range(count):
        entries = []
        for i in rng.permutation(len(keys)):
            message = Example()
            feature = message.features.feature[keys[i].name]
            if rng.random() > 0.1:
                stored = getattr(feature, keys[i].kind)
                stored.SetInParent()
                stored.value.extend(random_values(rng, keys[i].kind, rng.integers(most)))
            if rng.random() > 0.1:
                entries.append(message.features.SerializeToString())
        payloads.append(wire.delimited(1, b"".join(entries)))
    return payloads, [*keys, Key("absent", "float_list")]


def with_protobuf(payloads, keys):
    records = [Example.FromString(payload).features.feature for payload in payloads]
    columns = {}
    for key in keys:
        found = [each.get(key.name) for each in records]
        rows = [f and f.WhichOneof("kind") and getattr(f, key.kind).value[:] for f in found]
        flat = [value for row in rows for value in row or ()]
        counts = np.array([-1 if row is None else len(row) for row in rows])
        columns[key] = Feature(np.fromiter(flat, proto.LIST_DTYPES[key.kind], len(flat)), counts)
    return columns, set().union(*records)


def assert_same(got, expected):
    assert got[1] == expected[1]
    for key, column in expected[0].items():
        assert got[0][key].values.dtype == column.values.dtype
        np.testing.assert_array_equal(got[0][key].values, column.values)
        np.testing.assert_array_equal(got[0][key].counts, column.counts)


@pytest.mark.parametrize("seed", range(40))
def test_lock_step_parsing_equals_protobuf(seed):
    rng = np.random.default_rng(seed)
    payloads, keys = random_records(rng, 20)
    payloads[3] += wire.delimited(wire.METADATA_FIELD, b"{}" * 100)
    order = rng.integers(20, size=30)
    assert_same(
        proto.parse_in_lock_step(Slices.of(payloads).take(order), keys),
        with_protobuf([payloads[i] for i in order], keys),
    )


@pytest.mark.parametrize("seed", range(10))
def test_parsing_one_by_one_equals_protobuf(seed):
    payloads, keys = random_records(np.random.default_rng(seed), 20)
    assert_same(proto.parse_each(Slices.of(payloads), keys, {}), with_protobuf(payloads, keys))


@pytest.mark.slow
def test_lock_step_parsing_of_damaged_records_declines_or_equals_protobuf():
    rng = np.random.default_rng(0)
    accepted = declined = 0
    for _ in range(40):
        payloads, keys = random_records(rng, 3)
        for _ in range(40):
            damaged, victim = list(payloads), rng.integers(3)
            data = bytearray(damaged[victim])
            at = rng.integers(min(len(data), rng.choice([24, 1 << 20])))
            data[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.bytes(rng.choice([0, 1, 1, 1]))
            damaged[victim] = bytes(data)
            try:
                got = proto.parse_in_lock_step(Slices.of(damaged), keys)
            except UnusualError:
                declined += 1
                continue
            # It looks only into the features that are asked for.
            if got[1] <= {key.name for key in keys}:
                assert_same(got, with_protobuf(damaged, keys))
                accepted += 1
    assert min(accepted, declined) > 200


def entry(feature):
    return wire.delimited(1, wire.delimited(1, b"a") + wire.delimited(2, feature))


def ints(*values):
    return wire.delimited(3, wire.delimited(1, bytes(values)))


@pytest.mark.parametrize(
    "unusual",
    [
        wire.delimited(1, entry(wire.delimited(3, b"\x08\x07\x08\x08"))),
        wire.delimited(1, entry(wire.delimited(3, b"\n\x01\x07\n\x01\x08"))),
        wire.delimited(1, entry(ints(1)) + entry(ints(7, 8))),
        wire.delimited(1, entry(ints(1))) + wire.delimited(1, entry(ints(7, 8))),
        wire.delimited(9, b"other") + wire.delimited(1, entry(ints(7, 8))),
    ],
    ids=["unpacked", "two runs", "key twice", "joined messages", "unknown field"],
)
def test_unusual_encodings_are_read_as_protobuf_reads_them(unusual):
    key = Key("a", "int64_list")
    payloads = [wire.delimited(1, entry(ints(5)))] * proto.LOCK_STEP_RECORDS + [unusual]
    column = proto.parse(Slices.of(payloads), [key])[0][key]
    assert column.values[-3:].tolist() == [5, 7, 8]
    assert column.counts[-2:].tolist() == [1, 2]


@pytest.mark.parametrize("kind", proto.LIST_DTYPES)
def test_serialising_gives_the_bytes_that_protobuf_gives(kind):
    rng = np.random.default_rng(1)
    rows = [random_values(rng, kind, count) for count in (0, 1, 2, 40, 5000, 0)]
    flat = [value for row in rows for value in row]
    values = object_array(flat) if kind == "bytes_list" else np.array(flat, proto.LIST_DTYPES[kind])
    got = proto.serialize({Key("k", kind): Feature(values, np.array([*map(len, rows)]))})
    for payload, row in zip(got, rows, strict=True):
        message = Example()
        stored = getattr(message.features.feature["k"], kind)
        stored.SetInParent()
        stored.value.extend(row)
        assert payload == message.SerializeToString()


def decode(layout, **features):
    """Each keyword is a key's last part, and holds a list of values (or None) for each record."""
    columns = {}
    for key in layout.keys:
        rows = features[key.name.split("/")[-1]]
        flat = [value for row in rows for value in row or []]
        dtype = proto.LIST_DTYPES[key.kind]
        counts = np.array([-1 if row is None else len(row) for row in rows])
        columns[key] = Feature(np.fromiter(flat, dtype, len(flat)), counts)
    return decoding.decode(layout, columns, locate=lambda i: Location(f"record {i}"))


def test_nested_sequences_follow_their_row_lengths():
    column = decode(
        Layout("k", Field((), "int8"), lengths=(None, None)),
        ragged_flat_values=[[1, 2, 3], [], [4]],
        ragged_row_lengths_0=[[2, 0, 1], [], [1]],
    )
    assert [[part.tolist() for part in row] for row in column] == [[[1, 2], [], [3]], [], [[4]]]


def test_nested_sequences_of_fixed_lengths_are_dense():
    column = decode(
        Layout("k", Field((), "int8"), lengths=(2, 1)),
        ragged_flat_values=[[1, 2]],
        ragged_row_lengths_0=[[1, 1]],
    )
    assert column.dtype == np.int8 and column.tolist() == [[[1], [2]]]


def test_a_sequence_of_another_length_than_its_layouts_is_named():
    with pytest.raises(DataError, match="record 1, 'k': a list has 1 items, where 2"):
        decode(Layout("k", Field((), "int64"), lengths=(2,)), k=[[1, 2], [1]])


def test_an_optional_value_that_is_missing_is_the_least_of_its_dtype():
    column = decode(Layout("k", Field((2,), "int16"), optional=True), k=[None, [1, 2]])
    assert column.tolist() == [[-32768, -32768], [1, 2]]


@pytest.mark.parametrize(
    ("layout", "features", "reason"),
    [
        (Layout("k", Field((), "int64")), {"k": [[1], None]}, "is missing"),
        (Layout("k", Field((), "int64")), {"k": [[1], [1, 2]]}, "has 2 values"),
        (Layout("k", Field((), "uint8")), {"k": [[1], [256]]}, "holds 256"),
        (Layout("k", Field((), "bool")), {"k": [[1], [2]]}, "holds 2"),
        (Layout("k", Field((), "uint8", default=0)), {"k": [None, [-1]]}, "holds -1"),
        (Layout("k", Field((None, 2), "int64")), {"k": [[], [1, 2, 3]]}, "has 3 values"),
        (Layout("k", Field((), str)), {"k": [[b"a"], [b"\xff"]]}, "not UTF-8"),
        (Layout("k", Field((), "int16"), "bytes"), {"k": [[b"ab"], [b"abc"]]}, "holds 3 bytes"),
        (
            Layout("k", Field((None,), "uint8"), "zlib"),
            {"k": [[zlib.compress(b"a")], [zlib.compress(b"abc")[:-2]]]},
            "cut short",
        ),
        (
            Layout("k", Field((None, None), "uint8"), "bytes"),
            {"value": [[b"a"], [b"a"]], "shape": [[1, 1], [2**40, 2**40]]},
            "stored shape",
        ),
        (
            Layout("k", Field((), "int64"), lengths=(None, None)),
            {"ragged_flat_values": [[1], [1]], "ragged_row_lengths_0": [[1], [2, -1]]},
            "row lengths",
        ),
    ],
)
def test_a_record_that_does_not_fit_its_layout_is_named(layout, features, reason):
    with pytest.raises(proto.RecordError, match=reason) as caught:
        decode(layout, **features)
    assert caught.value.index == 1


@pytest.mark.parametrize("shape", [(4,), (None,)])
def test_inflation_stops_at_the_limit(shape, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_INFLATED_BYTES", 1 << 20)
    bomb = zlib.compress(bytes(32 << 20), 1)
    tracemalloc.start()
    try:
        with pytest.raises(proto.RecordError, match="inflates to more than"):
            decode(Layout("k", Field(shape, "uint8"), "zlib"), k=[[bomb]])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
