"""write_tfrecords, read back by TensorFlow and by from_tfrecords."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import jaxdata as jd
from jaxdata import Field
from jaxdata._core.fields import collate, object_array
from jaxdata._io import files
from tests.sources.test_records import pixels, png, write

V1 = Path(__file__).parents[1] / "fixtures" / "v1" / "records"
DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "bfloat16", "float16", "float32", "float64"]
SHAPES = [(), (3,), (2, 3), (0,), (None,), (None, 2), (2, None), (None, None), (None, 2, None)]


class Rows:
    def __init__(self, spec, values):
        self.spec, self._values = spec, values

    def __len__(self):
        return len(next(iter(self._values.values())))

    def read(self, indices, fields):
        return {n: collate([self._values[n][i] for i in indices], self.spec[n]) for n in fields}


def random_value(rng, field):
    shape = [rng.integers(4) if n is None else n for n in field.shape]
    count = int(np.prod(shape))
    if field.dtype == object:
        texts = ["é\0"[: rng.integers(3)] for _ in range(count)]
        return object_array(texts if field.kind == "text" else [t.encode() for t in texts]).reshape(
            shape
        )
    if "float" in field.dtype.name or field.dtype.kind == "c":
        return rng.normal(size=shape).astype(field.dtype)
    bits = np.frombuffer(rng.bytes(count * field.dtype.itemsize), np.uint8)
    return (bits > 127 if field.dtype == bool else bits.view(field.dtype)).reshape(shape)


def plain(value):
    """Nested lists that also compare dtypes and shapes."""
    if isinstance(value, str | bytes):
        return value
    if value.dtype == object:
        return value.shape, [plain(item) for item in value.flat]
    return value.dtype.name, value.shape, value.tobytes()


def assert_equal(got, expected):
    assert list(got.spec.items()) == list(expected.spec.items())
    for a, b in zip(got, expected, strict=True):
        assert {k: plain(v) for k, v in a.items()} == {k: plain(v) for k, v in b.items()}


def parsed(paths, description, compression=None):
    records = tf.data.TFRecordDataset(paths, (compression or "").upper())
    return tf.io.parse_example(list(records.as_numpy_iterator()), description)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def numbers(count, start=0):
    return jd.from_arrays({"i": np.arange(start, start + count)})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_datasets_read_back_equal_here_and_in_tensorflow(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtypes = [*DTYPES, str, bytes]
    spec = {
        f"f/{i}": Field(SHAPES[rng.integers(len(SHAPES))], dtypes[rng.integers(len(dtypes))])
        for i in rng.permutation(8)
    }
    count, compression = rng.choice([3, 80]), [None, "gzip", "zlib"][seed % 3]
    values = {name: [random_value(rng, f) for _ in range(count)] for name, f in spec.items()}
    ds = jd.Dataset(Rows(spec, values))
    paths = jd.write_tfrecords(ds, tmp_path / "d", shards=3, compression=compression)
    assert paths == [str(tmp_path / f"d-0000{i}-of-00003") for i in range(3)]
    assert_equal(jd.from_tfrecords(tmp_path / "d-*", cache=False), ds)

    for name, field in spec.items():
        floats = "float" in field.dtype.name
        dtype = tf.string if field.dtype == object else tf.float32 if floats else tf.int64
        key = f"{name}/value" if field.shape.count(None) > 1 else name
        got = parsed(paths, {key: tf.io.RaggedFeature(dtype)}, compression)[key].to_list()
        expected = [v.ravel().astype(dtype.as_numpy_dtype).tolist() for v in values[name]]
        if field.kind == "text":
            expected = [[text.encode() for text in row] for row in expected]
        assert got == expected


def varied():
    def ragged(*rows, dtype="float64"):
        return object_array([np.array(row, dtype) for row in rows])

    values = {
        "image": [pixels(0, 2, 3), pixels(1, 2, 3)],
        "label": [np.int16(1), np.int16(-1)],
        "box": [np.zeros((0, 4), "f4"), np.ones((1, 4), "f4")],
        "exact": [np.float64(0.1), np.float64(1e300)],
        "text": ["é", ""],
        "ragged": [ragged(), ragged([0.1, 2], [], [3])],
        "matrix": [np.ones((1, 2), "u1"), np.ones((0, 3), "u1")],
    }
    spec = {
        "image": Field((2, 3, 3), "uint8", kind="image"),
        "label": Field((), "int16", names=["cat", "dög"]),
        "box": Field((None, 4), "float32", kind="box", box_format="xywh"),
        "exact": Field((), "float64"),
        "text": Field((), str),
        "ragged": Field((None, None), "float64"),
        "matrix": Field((None, None), "uint8"),
    }
    return jd.Dataset(Rows(spec, values))


def test_names_kinds_and_ragged_values_survive_copying(tmp_path):
    for path in jd.write_tfrecords(varied(), tmp_path / "new" / "d", shards=2):
        shutil.copy(path, tmp_path / f"copy{path[-10]}.tfrecord")
    assert_equal(jd.from_tfrecords(tmp_path / "copy*"), varied())


def test_files_of_format_version_1_still_open():
    """The files are never written again: users have others like them."""
    assert_equal(jd.from_tfrecords(V1 / "varied-*"), varied())


@pytest.mark.parametrize(
    "field",
    [
        Field((4, 5, 1), "float32", kind="image"),
        Field((4, 5, 3), "float32", kind="image"),
        Field((4, 5, 2), "uint8", kind="image"),
        Field((4, 5, 1), "uint16", kind="mask"),
        Field((None, 4, 5, 3), "uint8", kind="video"),
        Field((2, 4, 5, 4), "uint8", kind="image"),
        Field((None, 0), "int8"),
        Field((2,), "complex64"),
        Field((), "datetime64[ns]"),
    ],
    ids=repr,
)
def test_pictures_and_rare_dtypes_read_back_exactly(tmp_path, field):
    rng = np.random.default_rng(0)
    ds = jd.Dataset(Rows({"x": field}, {"x": [random_value(rng, field) for _ in range(9)]}))
    assert_equal(jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "d")), ds)


def test_sequences_of_matrices_of_any_size_read_back(tmp_path):
    rows = [object_array([np.ones((i, 2), "i4"), np.ones((1, i), "i4")][:i]) for i in range(3)]
    ds = jd.Dataset(Rows({"x": Field((None, None, None), "int32")}, {"x": rows}))
    assert_equal(jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "d")), ds)


def test_tensorflow_parses_fixed_features_in_a_shards_first_record(tmp_path):
    (path,) = jd.write_tfrecords(varied(), tmp_path / "d")
    first = next(tf.data.TFRecordDataset(path).as_numpy_iterator())
    description = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "exact": tf.io.FixedLenFeature((), tf.float32),
    }
    got = tf.io.parse_single_example(first, description)
    np.testing.assert_array_equal(tf.io.decode_png(got["image"]), pixels(0, 2, 3))
    assert got["exact"] == np.float32(0.1)
    assert tf.train.Example.FromString(first).features.feature["label"].int64_list.value == [1]


def test_encoded_images_are_copied_even_once_cached(tmp_path):
    jpegs = [tf.io.encode_jpeg(pixels(i)).numpy() for i in range(3)]
    path = write(tmp_path / "in", [{"image": data, "frames": jpegs} for data in jpegs])
    ds = jd.from_tfrecords(path, cache=True)
    ds.to_arrays()
    description = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "frames": tf.io.FixedLenFeature((3,), tf.string),
    }
    got = parsed(jd.write_tfrecords(ds[::-1], tmp_path / "out"), description)
    assert got["image"].numpy().tolist() == jpegs[::-1]
    assert got["frames"].numpy().tolist() == [jpegs] * 3


def test_an_image_of_another_size_outside_the_sample_widens_the_field(tmp_path):
    rows = [{"image": png(0, 2, 2)}] * 3000
    rows[50] = {"image": png(1, 3, 3)}
    ds = jd.from_tfrecords(write(tmp_path / "in", rows))
    back = jd.from_tfrecords(jd.write_tfrecords(ds[48:52], tmp_path / "out"))
    np.testing.assert_array_equal(back[2]["image"], pixels(1, 3, 3))
    with pytest.raises(jd.DataError, match="differ in size.*image_size="):
        back.to_arrays()


def test_spec_overrides_written_fields(tmp_path):
    paths = jd.write_tfrecords(varied(), tmp_path / "d")
    spec = {"exact": Field((), "float32"), "label": Field((), "int16", names=["a", "b"])}
    ds = jd.from_tfrecords(paths, spec=spec)
    assert ds[0]["exact"] == np.float32(0.1) and ds.spec["label"].names == ("a", "b")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_same_data_gives_the_same_bytes(tmp_path, compression):
    for folder in "ab":
        jd.write_tfrecords(varied(), tmp_path / folder / "d", shards=2, compression=compression)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_writing_replaces_only_the_shards_with_this_prefix(tmp_path):
    other = jd.write_tfrecords(numbers(2), tmp_path / "d-test")
    old = jd.from_tfrecords(jd.write_tfrecords(numbers(9), tmp_path / "d", shards=3))
    new = jd.write_tfrecords(old[::2], tmp_path / "d", shards=2)
    assert sorted(map(str, tmp_path.iterdir())) == new + other
    assert jd.from_tfrecords(new).column("i").tolist() == [0, 2, 4, 6, 8]


def test_writing_removes_what_a_killed_write_with_this_prefix_left(tmp_path):
    kept = [".e-00000-of-00002.0badf00d.partial", ".d.notes"]
    for name in (".d-00000-of-00002.0badf00d.partial", ".d-00001-of-00003.0badf00d.earlier", *kept):
        (tmp_path / name).touch()
    jd.write_tfrecords(numbers(2), tmp_path / "d")
    assert {path.name for path in tmp_path.iterdir()} == {"d-00000-of-00001", *kept}


def test_a_failure_while_reading_leaves_the_earlier_output(tmp_path):
    def fail_late(row):
        if row["i"] == 4500:
            raise KeyboardInterrupt
        return row

    jd.write_tfrecords(numbers(9), tmp_path / "d", shards=3)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        jd.write_tfrecords(numbers(5000).map(fail_late), tmp_path / "d", shards=3)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_at_any_rename_restores_the_earlier_output(tmp_path, monkeypatch, failing):
    jd.write_tfrecords(numbers(9), tmp_path / "d", shards=3)
    before, calls, move = contents(tmp_path), iter(range(99)), files.move

    def flaky(source, target):
        if next(calls) == failing:
            raise OSError("no room")
        move(source, target)

    monkeypatch.setattr(files, "move", flaky)
    with pytest.raises(OSError, match="no room"):
        jd.write_tfrecords(numbers(9, 100), tmp_path / "d", shards=3)
    assert contents(tmp_path) == before


def test_a_cut_between_records_is_caught_when_that_shard_is_read(tmp_path):
    paths = jd.write_tfrecords(numbers(20), tmp_path / "d", shards=2)
    write(paths[1], list(tf.data.TFRecordDataset(paths[1]).as_numpy_iterator())[:7])
    ds = jd.from_tfrecords(paths, cache=False)
    assert len(ds) == 20 and ds[3]["i"] == 3
    with pytest.raises(jd.DataError, match="00001-of-00002, record 7: .*holds 7 records"):
        ds[12]


def test_shards_joined_under_another_name_are_counted_anew(tmp_path):
    paths = jd.write_tfrecords(numbers(20), tmp_path / "d", shards=2)
    (tmp_path / "all").write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    assert_equal(jd.from_tfrecords(tmp_path / "all"), numbers(20))


def test_shards_of_different_writes_are_not_mixed_up(tmp_path):
    a = jd.write_tfrecords(numbers(4), tmp_path / "a", shards=2)
    b = jd.write_tfrecords(numbers(4, 100), tmp_path / "b", shards=2)
    assert len(jd.from_tfrecords(a + b)) == 8
    with pytest.raises(jd.DataError, match="differ in the fields"):
        jd.from_tfrecords(a + jd.write_tfrecords(varied(), tmp_path / "c"))
    shutil.copy(b[1], a[1])
    with pytest.raises(jd.DataError, match="written from different data"):
        jd.from_tfrecords(a)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (path,) = jd.write_tfrecords(numbers(1), tmp_path / "d")
    (record,) = tf.data.TFRecordDataset(path).as_numpy_iterator()
    with tf.io.TFRecordWriter(path) as writer:
        writer.write(re.sub(rb'"jaxdata":\d', b'"jaxdata":9', record))
    with pytest.raises(jd.DataError, match=r"version 9.*Upgrade jaxdata"):
        jd.from_tfrecords(path)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_random_damage_raises_and_never_gives_a_wrong_row(tmp_path, compression):
    rng = np.random.default_rng(0)
    paths = jd.write_tfrecords(numbers(200), tmp_path / "d", shards=2, compression=compression)
    whole = Path(paths[1]).read_bytes()
    for _ in range(60):
        at = rng.integers(len(whole))
        middle = bytes([whole[at] ^ 1 << rng.integers(8)])
        Path(paths[1]).write_bytes(whole[:at] + (middle + whole[at + 1 :]) * rng.integers(2).item())
        try:
            got = jd.from_tfrecords(paths, cache=False).column("i")
        except jd.DataError as error:
            assert paths[1] in str(error)
        else:  # gzip's header has bytes that mean nothing
            assert compression and got.tolist() == list(range(200))


@pytest.mark.parametrize(
    ("dataset", "arguments", "error", "message"),
    [
        ({"i": [1]}, {}, TypeError, "from_arrays"),
        (numbers(2)[:0], {}, ValueError, "no rows"),
        (numbers(2), {"shards": 3}, ValueError, "2 rows can't fill 3 shards"),
        (numbers(2), {"shards": 0}, ValueError, "at least 1"),
        (numbers(2), {"compression": "zip"}, ValueError, "gzip"),
        (jd.from_arrays({"x": [0.5], "x/exact": [1]}), {}, ValueError, "'x/exact'"),
    ],
)
def test_wrong_calls_write_nothing(tmp_path, dataset, arguments, error, message):
    with pytest.raises(error, match=message):
        jd.write_tfrecords(dataset, tmp_path / "d", **arguments)
    assert not contents(tmp_path)
