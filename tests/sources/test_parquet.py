"""Parquet files and Arrow tables, against what pyarrow reads from them."""

import base64
import datetime as dt
import decimal
import io
import itertools
import operator
import pickle
import shutil
import subprocess
import sys

import cachetools
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as pe
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._core.cache import shared
from jaxdata._sources.arrow import parquet_column, parquet_file

ITEMS = [
    *(pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()),
    *(pa.bool_(), pa.string(), pa.large_string(), pa.binary(), pa.date32(), pa.timestamp("us")),
    pa.dictionary(pa.int32(), pa.string()),
]


def random_type(rng, depth=0):
    choice = rng.integers(6) if depth < 3 else 5
    if choice == 0:
        return pa.struct({name: random_type(rng, depth + 1) for name in "ab"})
    if choice < 3:
        return rng.choice([pa.list_, pa.large_list, lambda t: pa.list_(t, 2)])(
            random_type(rng, depth + 1)
        )
    return ITEMS[rng.integers(len(ITEMS))]


def is_text(kind):
    return "string" in str(kind) and not pa.types.is_nested(kind)


def random_value(rng, kind):
    """A value, which is null now and then where a null needs no default."""
    varying = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if (varying or is_text(kind) or pa.types.is_floating(kind)) and rng.random() < 0.15:
        return None
    if pa.types.is_struct(kind):
        return {member.name: random_value(rng, member.type) for member in kind}
    if pa.types.is_nested(kind):
        return [
            random_value(rng, kind.value_type) for _ in range(rng.integers(4) if varying else 2)
        ]
    if pa.types.is_integer(kind):
        limits = np.iinfo(str(kind))
        return int(rng.integers(limits.min, limits.max, dtype=limits.dtype))
    if is_text(kind):
        return "é\0 x"[: rng.integers(5)]
    moment = dt.datetime(1960, 1, 1) + dt.timedelta(microseconds=int(rng.integers(2**51)))
    others = {"bool": rng.random() < 0.5, "binary": rng.bytes(3), "date32[day]": moment.date()}
    return (others | {"timestamp[us]": moment}).get(str(kind), rng.random())


def expected_fields(name, kind, value):
    """pyarrow's Python value as jaxdata's fields."""
    if pa.types.is_struct(kind):
        parts = [expected_fields(f"{name}/{m.name}", m.type, value[m.name]) for m in kind]
        return {key: found for part in parts for key, found in part.items()}
    if pa.types.is_nested(kind):
        inner = kind.value_type
        keys = expected_fields(name, inner, random_value(np.random.default_rng(0), inner))
        items = [expected_fields(name, inner, item) for item in value or []]
        return {key: [item[key] for item in items] for key in keys}
    return {name: value if value is not None else "" if is_text(kind) else "nan"}


def plain(value):
    if isinstance(value, np.ndarray) and value.ndim:
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return "nan" if value != value else value


def rows_of(dataset):
    return [{name: plain(value) for name, value in row.items()} for row in dataset]


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def batches(dataset, count, size=32, **options):
    with dataset.stream(size, **options) as stream:
        return [{k: plain(v) for k, v in b.items()} for b in itertools.islice(stream, count)]


def limit_memory(monkeypatch, size):
    recent = cachetools.LRUCache(size, operator.itemgetter(1))
    monkeypatch.setattr(parquet_column, "RECENT", recent)


@pytest.fixture
def little_memory(monkeypatch):
    limit_memory(monkeypatch, 16 << 10)
    monkeypatch.setattr(parquet_column, "_COPY_CHUNK_BYTES", 8 << 10)


def advised_spec(error):
    """The `spec=` that an error spells out."""
    text = str(error).split("spec={")[1]
    return eval("{" + text[: text.index("}") + 1], {"jaxdata": jd})


@pytest.fixture
def documents():
    rng = np.random.default_rng(0)
    tokens = [rng.integers(50_000, size=rng.integers(60), dtype=np.int32) for _ in range(1200)]
    return pa.table({"id": np.arange(1200), "tokens": tokens})


def shards(root, table, count=3, **options):
    size = len(table) // count
    names = [f"train-{i:05}-of-{count:05}.parquet" for i in range(count)]
    options = {"row_group_size": 100} | options
    return [write(root / n, table.slice(i * size, size), **options) for i, n in enumerate(names)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_random_tables_give_pyarrows_values(tmp_path, seed, little_memory):
    rng = np.random.default_rng(seed)
    kinds = {f"c.{i}": random_type(rng) for i in range(4)}
    table = pa.table(
        {n: pa.array([random_value(rng, k) for _ in range(60)], k) for n, k in kinds.items()}
    )
    codec = str(rng.choice(["none", "snappy", "zstd"]))
    paths = shards(tmp_path, table, row_group_size=int(rng.integers(1, 25)), compression=codec)
    expected = [
        {k: v for n in kinds for k, v in expected_fields(n, kinds[n], row[n]).items()}
        for path in paths
        for row in pq.read_table(path).to_pylist()
    ]
    order = rng.integers(60, size=90)
    chunked = pa.concat_tables([table.slice(0, 7), table.slice(7, 0), table.slice(7)])
    # A dictionary at the top of a table in memory is a class field.
    for name in [name for name in kinds if pa.types.is_dictionary(kinds[name])]:
        at = chunked.column_names.index(name)
        chunked = chunked.set_column(at, name, chunked[name].cast(pa.string()))
    from_files = [jd.from_parquet(tmp_path, cache=cache) for cache in (False, True)]
    for dataset in (*from_files, jd.from_arrays(chunked)):
        assert rows_of(dataset) == expected
        assert rows_of(dataset[order]) == [expected[i] for i in order]


def test_less_common_types(tmp_path):
    noon = dt.datetime(2024, 5, 1, 12, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    tensors = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    columns = {
        "price": pa.array([decimal.Decimal("0.07")], pa.decimal128(9, 2)),
        "exact": pa.array([decimal.Decimal("12345678901234567.89")], pa.decimal128(30, 2)),
        "when": pa.array([noon], pa.timestamp("ms", "Europe/Oslo")),
        "clock": pa.array([dt.time(0, 0, 2)], pa.time32("ms")),
        "counts": pa.array([[("a", 1), ("b", 2)]], pa.map_(pa.string(), pa.int32())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "nothing": pa.nulls(1),
    }
    for ds in (jd.from_parquet(write(tmp_path / "a", columns)), jd.from_arrays(pa.table(columns))):
        assert rows_of(ds) == [
            {
                "price": 0.07,
                "exact": "12345678901234567.89",
                "when": dt.datetime(2024, 5, 1, 10),
                "clock": dt.timedelta(seconds=2),
                "counts/key": ["a", "b"],
                "counts/value": [1, 2],
                "tensor": tensors[0].tolist(),
            }
        ]
        assert batches(ds.select("tensor"), 1, 1) == [{"tensor": tensors.tolist()}]


def test_a_spec_gives_defaults_lengths_dtypes_and_classes(tmp_path):
    columns = {"n": [1, None], "v": [[1.0, 2, 3, 4], None], "pet": ["dog", None], "big": [1, 300]}
    columns |= {"f": [1.0, np.nan], "t": np.array([0, 1500], "M8[ms]"), "sign": [1, -1]}
    path = write(tmp_path / "a.parquet", columns)
    spec = {
        "n": jd.Field((), "int8", default=-7),
        "v": jd.Field((2, 2), "float32"),
        "pet": jd.Field((), "int32", names=["cat", "dog"]),
    }
    found = jd.from_parquet(path, spec=spec).to_arrays()
    assert found["n"].tolist() == [1, -7] and found["pet"].tolist() == [1, -1]
    np.testing.assert_array_equal(found["v"], [[[1, 2], [3, 4]], np.full((2, 2), np.nan)])
    other = jd.from_parquet(path, spec=spec | {"n": jd.Field((), "int8", default=9)})
    assert other.column("n").tolist() == [1, 9]
    for name, field, message in [
        ("big", jd.Field((), "uint8"), "row 1, 'big': 300 does not fit uint8"),
        ("f", jd.Field((), "int64"), "row 1, 'f': nan does not fit"),
        ("t", jd.Field((), "M8[s]"), "row 1, 't': .*01.500 does not fit"),
        ("sign", jd.Field((), "uint64"), "row 1, 'sign': -1 does not fit"),
        ("v", jd.Field((3,), "float32"), "row 0, 'v': a list has 4 items, where 3"),
        ("pet", jd.Field((), "int8", names=["cat"]), "row 0, 'pet'.*no class 'dog'"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.from_parquet(path, spec={name: field}).column(name)
    with pytest.raises(ValueError, match=r"'pet' as int64\[\], but the data holds str"):
        jd.from_parquet(path, spec={"pet": jd.Field((), "int64")})


@pytest.mark.parametrize("values", [[3, None], [[1], [2, None]], [dt.date(2020, 1, 1), None]])
def test_a_null_without_a_default_is_located_and_the_advice_works(tmp_path, values):
    paths = [write(tmp_path / "a", {"n": values[:1] * 3}), write(tmp_path / "b", {"n": values})]
    with pytest.raises(jd.DataError, match="b, row 1, 'n': the value is null") as caught:
        jd.from_parquet(paths).to_arrays()
    assert (caught.value.path, caught.value.record) == (str(paths[1]), 1)
    spec = eval(str(caught.value).split("spec=")[1].split(", or")[0], {"jaxdata": jd})
    assert len(jd.from_parquet(paths, spec=spec).column("n")) == 5
    assert len(jd.from_parquet(paths).drop_damaged()) == 4


@pytest.mark.skipif(pa.__version__ < "19", reason="it unifies no structs")
def test_shards_that_differ_are_unified_as_pyarrow_unifies_them(tmp_path):
    tables = [
        pa.table({"x": pa.array([1, 2], "int8"), "t": pa.nulls(2), "s": [{"a": 0.5}, None]}),
        pa.table({"t": pa.array(["u"], pa.large_string()), "x": [0.5], "l": [[1, 2]]}),
        pa.table({"x": [3], "t": ["v"], "s": [{"b": "w", "a": 1}], "l": [[0.25]]}),
    ]
    paths = [write(tmp_path / str(i), table) for i, table in enumerate(tables)]
    whole = pa.concat_tables(tables, promote_options="permissive").flatten()
    expected = [
        {k: v for c in whole.schema for k, v in expected_fields(c.name, c.type, r[c.name]).items()}
        for r in whole.to_pylist()
    ]
    expected = [{name.replace(".", "/"): value for name, value in r.items()} for r in expected]
    for cache in (False, True):
        ds = jd.from_parquet(paths, cache=cache)
        assert rows_of(ds[[3, 0, 2, 1, 3]]) == [expected[i] for i in (3, 0, 2, 1, 3)]
        assert ds.spec["x"].dtype == ds.spec["l"].dtype == np.float64
    packed = jd.from_parquet(paths, cache=False).select("l").explode("l")
    assert packed.column("l").tolist() == [1, 2, 0.25]


def test_shards_are_not_unified_at_a_loss(tmp_path):
    large = write(tmp_path / "large", {"x": [2**60 + 1], "t": ["v"]})
    floats = write(tmp_path / "floats", {"x": [2.0], "t": ["w"]})
    with pytest.raises(jd.DataError, match=f"large, row 0, 'x': {2**60 + 1} does not fit float64"):
        jd.from_parquet([floats, large]).to_arrays()
    assert jd.from_parquet([floats, large], spec={"x": "int64"})[1]["x"] == 2**60 + 1
    absent = write(tmp_path / "absent", {"t": ["w"]})
    with pytest.raises(jd.DataError, match="absent, row 0, 'x': the value is null") as caught:
        jd.from_parquet([large, absent]).to_arrays()
    assert jd.from_parquet([large, absent], spec=advised_spec(caught.value))[1]["x"] == 0
    words = write(tmp_path / "words", {"x": ["none"], "t": ["w"]})
    with pytest.raises(
        jd.DataError, match=f"large, 'x': it is int64.* but str.* in {words}"
    ) as caught:
        jd.from_parquet([large, words])
    texts = jd.from_parquet([large, words], spec=advised_spec(caught.value)).column("x")
    assert texts.tolist() == [str(2**60 + 1), "none"]
    lists = write(tmp_path / "lists", {"x": [[1]], "t": ["w"]})
    for spec in (None, {"x": "float64"}):
        with pytest.raises(jd.DataError, match="nesting"):
            jd.from_parquet([large, lists], spec=spec)
    assert jd.from_parquet([large, lists], fields=["t"]).column("t").tolist() == ["v", "w"]


def test_columns_without_values_are_blamed_on_the_file(tmp_path):
    path = write(tmp_path / "a", {"tags": [[], []]})
    with pytest.raises(jd.DataError, match="a: no column holds a value.*'tags'"):
        jd.from_parquet(path)
    assert (
        rows_of(jd.from_parquet(path, spec={"tags": jd.Field((None,), str)})) == [{"tags": []}] * 2
    )


def test_spark_timestamps_keep_their_nanoseconds_and_never_wrap_around(tmp_path):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    fine = np.array(["2020-01-01T00:00:00.000000007"], "M8[ns]")
    assert jd.from_parquet(write(tmp_path / "a", {"t": fine}, **options)).column("t") == fine
    far = np.array(["2020-01-01", "0001-01-01", "9999-12-31"], "M8[us]")
    path = write(tmp_path / "b", {"t": far}, **options)
    with pytest.raises(jd.DataError, match="out of the range") as caught:
        jd.from_parquet(path).to_arrays()
    found = jd.from_parquet(path, spec=advised_spec(caught.value)).column("t")
    np.testing.assert_array_equal(found, far, strict=True)


def test_a_permuted_tensor_is_read_only_as_declared(tmp_path):
    stored = np.arange(12).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(stored.transpose(0, 2, 1))
    path = write(tmp_path / "a", {"x": tensors, "n": [1, 2]})
    with pytest.raises(jd.DataError, match="permuted") as caught:
        jd.from_parquet(path)
    assert (jd.from_parquet(path, spec=advised_spec(caught.value)).column("x") == stored).all()
    assert len(jd.from_parquet(path, fields=["n"])) == 2


def test_unnamed_row_labels_are_no_fields(tmp_path):
    for name, fields in [(None, ["x"]), ("__null_dask_index__", ["x"]), ("day", ["x", "day"])]:
        pd.DataFrame({"x": [1, 2]}, pd.Index([7, 3], name=name)).to_parquet(tmp_path / "a")
        assert list(jd.from_parquet(tmp_path / "a").spec) == fields


class PlainKeys(pe.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)

    def unwrap_key(self, wrapped, name):
        return base64.b64decode(wrapped)


@pytest.mark.parametrize("plain_footer", [False, True])
@pytest.mark.parametrize("rows", [2, 1000])
def test_an_encrypted_file_is_named_as_such(tmp_path, plain_footer, rows):
    config = pe.EncryptionConfiguration(
        "a", column_keys={"b": ["x"]}, plaintext_footer=plain_footer
    )
    factory = pe.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(pe.KmsConnectionConfig(), config)
    columns = {"x": np.arange(rows), "open": np.arange(rows)}
    path = write(tmp_path / "a", columns, encryption_properties=properties)
    with pytest.raises(jd.DataError, match=r"(file|'x') is encrypted") as caught:
        jd.from_parquet(path).to_arrays()
    assert caught.value.path == str(path)
    if plain_footer:
        assert jd.from_parquet(path, fields=["open"]).column("open").tolist() == [*range(rows)]


def test_opening_takes_calls_in_proportion_to_the_columns(tmp_path):
    def calls(width):
        paths = [write(tmp_path / str(n), {f"c{i}": [n] for i in range(width)}) for n in (1, 0.5)]
        events = []
        sys.setprofile(lambda *_: events.append(0))
        try:
            jd.from_parquet(paths)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 5 * calls(100)


def test_folders_are_searched_and_a_gap_is_noticed(tmp_path, documents):
    paths = shards(tmp_path / "data", documents)
    write(tmp_path / "_temporary" / "x.parquet", documents)
    write(tmp_path / "data" / "empty.parquet", documents.slice(0, 0))
    assert jd.from_parquet(tmp_path).column("id").tolist() == list(range(1200))
    assert len(jd.from_parquet(tmp_path / "data" / "empty.parquet").column("tokens")) == 0
    paths[1].unlink()
    with pytest.raises(jd.DataError, match="train-00001-of-00003.parquet is missing"):
        jd.from_parquet(tmp_path / "data" / "train-*")


def test_truncated_and_foreign_files_are_named(tmp_path, documents):
    data = write(path := tmp_path / "a.parquet", documents).read_bytes()
    for content, message in [
        (data[: len(data) // 2], "truncated"),
        (b"", "truncated"),
        (data[:-200] + bytes(192) + data[-8:], "footer can't be read|metadata"),
        (data[:-8] + b"\xff\xff\xff\x7fPAR1", "truncated"),
        (b"id,x\n1,2\n", "not a Parquet file"),
        (b"version https://git-lfs.github.com/spec/v1\n" + bytes(90), "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(jd.DataError, match=message) as caught:
            jd.from_parquet(path)
        assert caught.value.path == str(path)


def test_any_damaged_byte_of_a_footer_is_located_if_it_is_noticed(tmp_path):
    data = write(tmp_path / "a", {"n": [[1], [2, 3]]}, store_schema=False).read_bytes()
    faults = 0
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        (path := tmp_path / str(at)).write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        try:
            jd.from_parquet(path, cache=False).to_arrays()
        except jd.DataError as error:
            faults += 1
            assert error.path == str(path)
    assert faults > 20


def test_a_damaged_page_costs_only_its_rows_and_its_column(tmp_path, documents, little_memory):
    options = {"row_group_size": 20, "write_page_checksum": True, "compression": "none"}
    path = write(tmp_path / "a.parquet", documents.slice(0, 400), **options)
    chunk = pq.read_metadata(path).row_group(3).column(1)
    data = bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + 100] ^= 1
    path.write_bytes(data)
    ds = jd.from_parquet(path, cache=False)
    assert ds.column("id").tolist() == list(range(400))
    with pytest.raises(jd.DataError, match="'tokens' can't be decoded in rows 60 to 79") as caught:
        ds.to_arrays()
    assert (caught.value.path, caught.value.record) == (str(path), 60)
    sound = ds.drop_damaged()
    assert sound.column("id").tolist() == [*range(60), *range(80, 400)]
    for batch in batches(sound, 4):
        assert batch["tokens"] == documents["tokens"].take(batch["id"]).to_pylist()


def test_sizes_above_the_limits_are_refused_before_decoding(tmp_path, monkeypatch):
    path = write(tmp_path / "a", {"x": [bytes(5 << 20)]}, compression="zstd")
    monkeypatch.setattr(parquet_file, "MAX_VALUE_BYTES", 1 << 20)
    with pytest.raises(jd.DataError, match="row 0: 'x' inflates past the limit"):
        jd.from_parquet(path)[0]
    with open(path, "r+b") as file:  # sparse
        file.seek(1 << 30)
        file.write((900 << 20).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(jd.DataError, match="footer of .* above the limit of 256 MiB"):
        jd.from_parquet(path)


@pytest.mark.slow
def test_only_a_shuffle_makes_a_local_copy_and_only_once(
    tmp_path, documents, cache_dir, little_memory, monkeypatch
):
    monkeypatch.setattr("jaxdata._core.cache.policy.AUTO_BYTES", 0)
    paths = shards(tmp_path / "data", documents)
    ds = jd.from_parquet(paths, fields=["tokens"])
    for _ in range(2):
        assert plain(ds.column("tokens")) == documents["tokens"].to_pylist()
    assert not shared.entries()
    expected = batches(jd.from_arrays(documents).select("tokens"), 12)
    assert batches(ds, 12) == expected
    assert [entry["kind"] for entry in shared.entries()] == ["inflated"] * 3
    with monkeypatch.context() as patch:
        patch.delattr(parquet_file.ParquetFile, "_batches")
        assert batches(jd.from_parquet(paths, fields=["tokens"]), 12) == expected
    with open(shared.entries()[0]["path"] + "/0.bin", "r+b") as copy:
        copy.truncate(1000)
    assert batches(jd.from_parquet(paths, fields=["tokens"]), 12) == expected
    shared.clear()
    assert batches(jd.from_parquet(paths, fields=["tokens"], cache=False), 12) == expected
    assert not shared.entries()


def test_a_stream_resumes_over_moved_files_but_not_over_changed_ones(tmp_path):
    def stream(name, x):
        options = {"compression": "none", "use_dictionary": False}
        return jd.from_parquet(write(tmp_path / name, {"x": x}, **options)).stream(4)

    first = stream("a", np.arange(50))
    next(first)
    moved = stream("b", np.arange(50))
    moved.set_state(state := first.get_state())
    assert next(moved)["x"].tolist() == next(first)["x"].tolist()
    for other, message in [(np.arange(1, 51), "fingerprint"), (np.arange(50)[::-1], "content")]:
        with pytest.raises(ValueError, match=message):
            stream("c", other).set_state(state)


def test_a_pickle_is_small_and_notices_a_changed_file(tmp_path, documents):
    paths = shards(tmp_path, documents)
    ds = jd.from_parquet(paths, cache=False)
    expected = batches(ds, 2)
    pickled = pickle.dumps(ds)
    assert len(pickled) < 5000
    assert batches(pickle.loads(pickled), 2) == expected
    shutil.copy(paths[1], paths[0])
    with pytest.raises(jd.DataError, match="has changed"):
        batches(pickle.loads(pickled), 40)


def test_lengths_and_spans_come_from_the_offsets(tmp_path, documents, monkeypatch, little_memory):
    lists = [None if i % 9 == 0 else x for i, x in enumerate(documents["tokens"].to_pylist())]
    table = pa.table({"doc": [{"ids": x} for x in lists]})
    rng = np.random.default_rng(1)
    rows = rng.integers(1200, size=300)
    lengths = np.array([len(lists[row] or []) for row in rows])
    starts = rng.integers(lengths + 1)
    stops = rng.integers(starts, lengths + 1)
    spans = [t for r, a, b in zip(rows, starts, stops, strict=True) for t in (lists[r] or [])[a:b]]
    paths = shards(tmp_path, table)
    narrow = jd.from_parquet(paths, spec={"doc/ids": jd.Field((None,), "uint16")})
    found = narrow._view.source.read_spans(rows, ["doc/ids"], starts, stops)
    assert found["doc/ids"].tolist() == spans and found["doc/ids"].dtype == np.uint16
    monkeypatch.delattr("jaxdata._sources.arrow.values.decode")
    for ds in (jd.from_parquet(paths), jd.from_arrays(pa.concat_tables([table[:5], table[5:]]))):
        source = ds._view.source
        assert source.lengths(rows, ["doc/ids"])["doc/ids"].tolist() == lengths.tolist()
        assert source.read_spans(rows, ["doc/ids"], starts, stops)["doc/ids"].tolist() == spans
        few = source.read_spans(rows[:5], ["doc/ids"], starts[:5], stops[:5])["doc/ids"]
        assert few.tolist() == spans[: (stops - starts)[:5].sum()]


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_images_without_metadata(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 4, 3), dtype=np.uint8)
    files = [png(image) for image in pixels]
    path = write(tmp_path / "a", {"a": [{"bytes": f, "path": "x"} for f in files], "b": files})
    ds = jd.from_parquet(path)
    np.testing.assert_array_equal(ds.column("a"), pixels)
    assert ds.column("b").tolist() == files
    spec = {"b": jd.Field((None, None, 3), "uint8", kind="image")}
    small = jd.from_parquet(path, spec=spec, image_size=(3, 2)).to_arrays()
    assert small["a"].shape == (5, 3, 2, 3) and (small["a"] == small["b"]).all()


def test_a_later_colour_image_is_not_made_grey(tmp_path):
    colour = np.full((2, 2, 3), (9, 80, 200), np.uint8)
    files = [png(colour[..., 0])] * 40 + [png(colour)]
    path = write(tmp_path / "a", {"image": [{"bytes": f, "path": "x"} for f in files]})
    with pytest.raises(jd.DataError, match="row 40, 'image': the image has 3 channels") as caught:
        jd.from_parquet(path).to_arrays()
    spec = eval(str(caught.value).split("spec=")[1][:-1], {"jaxdata": jd})
    np.testing.assert_array_equal(jd.from_parquet(path, spec=spec)[40]["image"], colour)


def test_streaming_parquet_imports_no_heavy_library(tmp_path, documents):
    script = (
        "import sys, jaxdata as jd; next(jd.from_parquet(sys.argv[1]).stream(8));"
        "print(sorted({'tensorflow', 'jax', 'pandas', 'datasets'} & set(sys.modules)))"
    )
    path = write(tmp_path / "a", documents)
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[]\n"


def test_polars_frames_and_series():
    frame = pl.DataFrame(
        {
            "text": ["a long text, which a view keeps apart", None],
            "kind": pl.Series(["y", None], dtype=pl.Enum(["x", "y"])),
            "words": [["a"], []],
            "day": [dt.date(2020, 2, 29)] * 2,
        }
    )
    ds = jd.from_arrays(frame)
    assert ds.spec["kind"].names == ("x", "y")
    assert rows_of(ds[::-1]) == [
        {"text": "", "kind": -1, "words": [], "day": dt.date(2020, 2, 29)},
        frame.row(0, named=True) | {"kind": 1},
    ]
    assert jd.from_arrays({"n": pl.Series([4, 5])}).column("n").tolist() == [4, 5]
    for make in (pl.Series, pa.array):
        with pytest.raises(ValueError, match="too large to be floats"):
            jd.from_arrays({"id": make([2**60 + 1, None])})
    with pytest.raises(jd.DataError, match="row 1, 'n': the value is null.*fill_null"):
        jd.from_arrays(pl.DataFrame({"n": [1, None]})).to_arrays()


def test_a_table_is_known_by_its_values_and_gathered_from_one_array():
    def fingerprint(table):
        return jd.from_arrays(table)._view.fingerprint()

    x = np.arange(3000.0)
    table = pa.table({"x": x, "t": [str(i) for i in range(3000)]})
    assert fingerprint(table) == fingerprint(pa.concat_tables([table[:9], table[9:]]))
    assert fingerprint(table) != fingerprint(table.set_column(0, "x", [np.where(x == 5, 0, x)]))
    view = (ds := jd.from_arrays(table))._view
    assert np.array_equal(view.source.column(view.rows, "x").array, x)
    assert batches(pickle.loads(pickle.dumps(ds)), 2) == batches(ds, 2)


def test_dates_become_datetime64_and_survive_every_store(tmp_path):
    zoned = pd.to_datetime(["2020-01-01T01:00:00.000000001+01:00", None])
    frame = pd.DataFrame(
        {
            "zoned": zoned,
            "objects": pd.Series([zoned[0], zoned[0]], dtype=object),
            "day": [dt.date(1969, 7, 20), None],
            "wait": pd.to_timedelta([1, 2], "s").as_unit("s"),
        }
    )
    expected = {
        "zoned": np.array(["2020-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
        "objects": np.array(["2020-01-01T00:00:00.000000001"] * 2, "M8[ns]"),
        "day": np.array(["1969-07-20", "NaT"], "M8[D]"),
        "wait": np.array([1, 2], "m8[s]"),
    }
    ds = jd.from_arrays(frame)
    written = jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "records"))
    for each in (ds, ds.map(dict).cache(tmp_path / "cache"), written):
        for name, column in each.to_arrays().items():
            np.testing.assert_array_equal(column, expected[name], strict=True)
    assert "1969-07-20" in ds._repr_html_() and jd.as_dataframe(ds)["day"][0].year == 1969
    assert "day" in str(jd.statistics(ds))
