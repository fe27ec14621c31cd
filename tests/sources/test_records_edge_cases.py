"""Serialized tensors, empty shards, changed files and large records, against TensorFlow."""

import errno
import os
import shutil
import tracemalloc
import zlib
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import jaxdata as jd
from jaxdata import Field
from jaxdata._core.errors import FileAccessError
from jaxdata._io import checksums, files
from jaxdata._sources.records.example import varints
from tests.sources.test_records import feature, write


def serialized(value):
    return tf.io.serialize_tensor(value).numpy()


@pytest.mark.parametrize("dtype", ["int8", "uint64", "bool", "float16", "complex64", "bfloat16"])
def test_serialized_tensors_vary_along_any_axes(tmp_path, dtype):
    dtype = Field((), dtype).dtype
    shapes = [(2, 1, 3), (0, 4, 2), (3, 0, 0), (1, 1, 1)]
    values = [np.arange(np.prod(shape)).reshape(shape).astype(dtype) for shape in shapes]
    rows = [
        {"x": serialized(v), "made": tf.make_tensor_proto(v).SerializeToString()} for v in values
    ]
    spec = dict.fromkeys(rows[0], Field((None, None, None), dtype))
    ds = jd.from_tfrecords(write(tmp_path / "d", rows), spec=spec)
    for read in (ds, jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "copy"))):
        for row, value in zip(read, values, strict=True):
            for found in row.values():
                assert (found.dtype, found.shape) == (dtype, value.shape)
                assert found.tobytes() == value.tobytes()


def test_serialized_tensors_of_strings(tmp_path):
    grids = [[["é", ""], ["b", "c"]], [["long" * 50]]]
    rows = [
        {"grid": serialized(g), "line": serialized(g[0]), "one": serialized(g[0][0])} for g in grids
    ]
    path = write(tmp_path / "d", rows)
    spec = {"grid": Field((None, None), str), "line": Field((None,), bytes), "one": Field((), str)}
    for row, grid in zip(jd.from_tfrecords(path, spec=spec), grids, strict=True):
        assert row["grid"].tolist() == grid and row["one"] == grid[0][0]
        assert row["line"].tolist() == [word.encode() for word in grid[0]]
    assert jd.from_tfrecords(path, spec={"one": Field((), bytes)})[1]["one"] == rows[1]["one"]


def test_an_empty_file_is_refused_unless_it_is_listed_or_a_part_file(tmp_path):
    for i, numbers in enumerate([[], [5, 6], [], [7]]):
        write(tmp_path / f"beam-0000{i}-of-00004", [{"n": n} for n in numbers])
        write(tmp_path / f"part-0000{i}", [{"n": n} for n in numbers])
    assert jd.from_tfrecords(tmp_path / "part-*").column("n").tolist() == [5, 6, 7]
    write(tmp_path / "day1", [{"n": 1}])
    write(tmp_path / "day2", [])
    for pattern in ("beam-*", "day*"):
        with pytest.raises(jd.DataError, match="is empty.*pass the shards as a list"):
            jd.from_tfrecords(tmp_path / pattern)
    assert jd.from_tfrecords(sorted(tmp_path.glob("beam-*"))).column("n").tolist() == [5, 6, 7]
    with pytest.raises(jd.DataError, match="there is no record in it"):
        jd.from_tfrecords(tmp_path / "part-00000")


def test_an_emptied_shard_of_a_written_set_is_damage(tmp_path):
    paths = jd.write_tfrecords(jd.from_arrays({"n": np.arange(9)}), tmp_path / "d", shards=3)
    Path(paths[1]).write_bytes(b"")
    with pytest.raises(jd.DataError, match=r"d-00001-of-00003.*empty"):
        jd.from_tfrecords(tmp_path)


def test_a_file_that_is_gone_or_changed_is_not_called_damaged(tmp_path):
    paths = [write(tmp_path / name, [{"n": 1}]) for name in "ab"]
    ds = jd.from_tfrecords(paths, cache=False)
    os.utime(paths[0], (1, 1))
    os.remove(paths[1])
    for read in (lambda: ds[0], lambda: ds[1], lambda: jd.from_tfrecords(paths)):
        with pytest.raises(FileAccessError):
            read()


@pytest.mark.parametrize(("whole", "changed"), [(True, [700]), (False, range(600, 700))])
def test_a_state_notices_new_labels_but_not_a_new_place(tmp_path, monkeypatch, whole, changed):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(checksums, "_WHOLE_BYTES", whole << 20)
    path = write(tmp_path / "a", [{"y": 1}] * 2000)
    state = jd.from_tfrecords(path).stream(4).get_state()
    try:
        files.put(path, "memory://moved/a")
        for moved in (shutil.copy(path, tmp_path / "b"), "memory://moved/a"):
            jd.from_tfrecords(moved).stream(4).set_state(state)
    finally:
        fsspec.filesystem("memory").store.clear()
    other = write(tmp_path / "c", [{"y": 1 + (i in changed)} for i in range(2000)])
    stream = jd.from_tfrecords(other).stream(4)
    with pytest.raises(ValueError, match="other content"):
        stream.set_state(state)
    stream.set_state({key: value for key, value in state.items() if key != "checksums"})


def test_an_integer_is_not_rounded_into_a_float_field(tmp_path):
    path = write(tmp_path / "d", [{"n": 2**24}, {"n": 2**24 + 1}])
    ds = jd.from_tfrecords(path, spec={"n": "float32"}, cache=False)
    assert ds[0]["n"] == 2**24
    with pytest.raises(jd.DataError, match="record 1 .*16777217, which float32 can't hold"):
        ds[1]


def test_a_full_disk_names_the_shard(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*roomy.*d-00000"):
        jd.write_tfrecords(jd.from_arrays({"n": [1]}), tmp_path / "roomy" / "d")


def test_blockwise_records_equal_batchwise_ones(tmp_path, monkeypatch):
    rng, count = np.random.default_rng(0), 70_000
    wide = rng.integers(-(2**63), 2**63, (2, count)) >> rng.integers(0, 64, (2, count))
    columns = {name: wide.astype(name) for name in ("int8", "uint16", "int64", "uint64", "bool")}
    floats = ("float16", "float64", "complex64", ml_dtypes.bfloat16)
    columns |= {np.dtype(d).name: rng.normal(size=(2, count)).astype(d) for d in floats}
    ds = jd.from_arrays(columns | {"words": np.array([["a", ""], ["é" * count, "b"]], object)})
    (blockwise,) = jd.write_tfrecords(ds, tmp_path / "a")
    for name, column in jd.from_tfrecords(blockwise, cache=False).to_arrays().items():
        np.testing.assert_array_equal(column, ds.column(name), strict=True)
    first = tf.train.Example.FromString(next(iter(tf.data.TFRecordDataset(blockwise))).numpy())
    assert first.features.feature["int64"].int64_list.value[:] == wide[0].tolist()
    monkeypatch.setattr(varints, "BLOCK", 1 << 30)
    (batchwise,) = jd.write_tfrecords(ds, tmp_path / "b")
    assert Path(blockwise).read_bytes() == Path(batchwise).read_bytes()


def test_a_large_sequence_example_from_tensorflow(tmp_path):
    steps = np.random.default_rng(0).integers(-300, 300, (3, 100_000))
    lists = {"x": tf.train.FeatureList(feature=[feature(step) for step in steps.tolist()])}
    record = tf.train.SequenceExample(
        context={"feature": {"name": feature(b"a"), "none": feature(None)}},
        feature_lists={"feature_list": lists},
    )
    path = write(tmp_path / "d", [record.SerializeToString()])
    row = jd.from_tfrecords(path)[0]
    assert np.array_equal(row["x"], steps) and row["name"] == b"a" and not len(row["none"])
    with pytest.raises(jd.DataError, match="which int8 can't hold"):
        jd.from_tfrecords(path, spec={"x": Field(steps.shape, "int8")})[0]


def test_a_large_tensor_in_zlib_is_recognised(tmp_path):
    path = write(tmp_path / "d", [{"x": zlib.compress(bytes(65 << 20), 1)}])
    assert len(jd.from_tfrecords(path, spec={"x": Field((None,), "uint8")})[0]["x"]) == 65 << 20


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float64"])
def test_a_large_row_takes_at_most_seven_times_its_size(tmp_path, dtype):
    size = 8 << 20
    row = np.random.default_rng(0).integers(0, 256, size, np.uint8).view(dtype)
    ds = jd.from_arrays({"x": row[None]})
    tracemalloc.start()
    try:
        found = jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "d"), cache=False)[0]["x"]
        assert tracemalloc.get_traced_memory()[1] < 7 * size
    finally:
        tracemalloc.stop()
    assert np.array_equal(found, row, equal_nan=True)
