"""from_tfrecords on files that TensorFlow writes."""

import re
import shutil
import zlib

import numpy as np
import pytest
import tensorflow as tf

import jaxdata as jd
from jaxdata import Field

DTYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}


def feature(values, kind=None):
    if values is None:
        return tf.train.Feature()
    values = values if isinstance(values, list) else [values]
    kinds = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
    return tf.train.Feature(**{kind or kinds[type(values[0])]: {"value": values}})


def example(row):
    features = {k: v if isinstance(v, tf.train.Feature) else feature(v) for k, v in row.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write(path, rows, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(row if isinstance(row, bytes) else example(row))
    return str(path)


def pixels(seed, height=6, width=8, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def png(*args):
    return tf.io.encode_png(pixels(*args)).numpy()


def random_list(rng, kind, count):
    if kind == "int64_list":
        return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist()
    if kind == "float_list":
        return rng.normal(size=count).tolist()
    return [rng.bytes(rng.integers(5)) + b"\0" for _ in range(count)]


@pytest.fixture
def shards(tmp_path):
    rows = [{"i": i} for i in range(40)]
    return [write(tmp_path / f"d-0000{i}-of-00004", rows[10 * i : 10 * i + 10]) for i in range(4)]


@pytest.mark.parametrize("seed", range(18))
def test_random_schemas_read_as_tensorflow_parses_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    schema = {
        f"group/f{i}": (str(rng.choice(list(DTYPES))), [(), (3,), (None,)][rng.integers(3)])
        for i in range(rng.integers(1, 7))
    }
    payloads = []
    for i in range(rng.choice([20, 150])):
        row = {}
        for name, (kind, shape) in schema.items():
            count = (i + 1) % 4 if None in shape else int(np.prod(shape))
            if count or rng.random() < 0.7:
                listed = count or rng.random() < 0.5
                row[name] = feature(random_list(rng, kind, count) if listed else None, kind)
        payloads.append(example(row))
    ds = jd.from_tfrecords(
        write(tmp_path / "d", payloads, ["", "GZIP", "ZLIB"][seed % 3]), cache=bool(seed % 2)
    )
    got = ds.to_arrays()
    assert list(got) == list(schema)
    for name, (kind, shape) in schema.items():
        dtype, varies = DTYPES[kind], None in shape
        description = tf.io.RaggedFeature(dtype) if varies else tf.io.FixedLenFeature(shape, dtype)
        expected = tf.io.parse_example(payloads, {name: description})[name]
        assert ds.spec[name] == Field(shape, dtype.as_numpy_dtype)
        assert [np.asarray(row, object).tolist() for row in got[name]] == (
            expected.to_list() if varies else expected.numpy().tolist()
        )


def test_sequence_examples_have_a_first_axis_of_steps(tmp_path):
    def record(n):
        lists = {
            "id": [feature(i) for i in range(n)],
            "xy": [feature([i + 0.5, -1.0]) for i in range(n)],
            "tags": [feature([b"t"] * i, "bytes_list") for i in range(n)],
            "frame": [feature(png(i)) for i in range(n)],
        }
        return tf.train.SequenceExample(
            context={"feature": {"id": feature(n)}},
            feature_lists={
                "feature_list": {k: tf.train.FeatureList(feature=v) for k, v in lists.items()}
            },
        ).SerializeToString()

    ds = jd.from_tfrecords(write(tmp_path / "d", map(record, [2, 0, 3])))
    assert ds.column("id").tolist() == [2, 0, 3]
    assert ds[2]["feature_lists/id"].tolist() == [0, 1, 2]
    assert ds[0]["xy"].tolist() == [[0.5, -1], [1.5, -1]] and ds[1]["xy"].shape == (0, 2)
    assert [step.tolist() for step in ds[2]["tags"]] == [[], [b"t"], [b"t", b"t"]]
    np.testing.assert_array_equal(ds.column("frame")[2], [pixels(i) for i in range(3)])
    spec = {"xy": Field((None, 2, 1), "float64")}
    assert jd.from_tfrecords(tmp_path / "d", spec=spec)[0]["xy"].shape == (2, 2, 1)


def test_image_bytes_are_images_with_tensorflows_pixels(tmp_path):
    files = [png(0), tf.io.encode_jpeg(pixels(1)).numpy(), png(2, 6, 8, 1)]
    path = write(tmp_path / "d", [{"image": data, "name": b"BMW"} for data in files])
    ds = jd.from_tfrecords(path)
    assert ds.spec == {"image": Field((6, 8, 3), "uint8", kind="image"), "name": Field((), bytes)}
    np.testing.assert_array_equal(ds.column("image"), [tf.io.decode_image(f, 3) for f in files])
    raw = jd.from_tfrecords(path, spec={"image": Field((), bytes)})
    assert raw.column("image").tolist() == files


def test_images_of_mixed_sizes_need_an_image_size_to_be_batched(tmp_path):
    path = write(tmp_path / "d", [{"image": png(0)}, {"image": png(1, 9, 5)}])
    ds = jd.from_tfrecords(path)
    np.testing.assert_array_equal(ds[1]["image"], pixels(1, 9, 5))
    with pytest.raises(jd.DataError, match=r"record 0.* is 6x8 but .*record 1.* 9x5.*image_size="):
        next(ds.stream(2))
    resized = jd.from_tfrecords(path, image_size=4).column("image")
    np.testing.assert_allclose(resized[1], tf.image.resize(pixels(1, 9, 5), (4, 4)), atol=1)


def test_a_sequence_of_images_passes_through_an_image_transform_decoded(tmp_path):
    rows = [{"image": png(0, 9, 9), "frames": [png(1), png(2)]}] * 2
    ds = jd.from_tfrecords(write(tmp_path / "d", rows), cache=False)
    with ds.stream(2, transform=jd.images.random_resized_crop(4)) as stream:
        np.testing.assert_array_equal(next(stream)["frames"][0], [pixels(1), pixels(2)])


def test_a_truncated_image_is_named_and_spares_the_other_fields(tmp_path):
    rows = [{"image": png(i)[: 60 if i == 2 else None], "label": i} for i in range(4)]
    ds = jd.from_tfrecords(write(tmp_path / "d", rows))
    assert ds.column("label").tolist() == [0, 1, 2, 3]
    with pytest.raises(jd.DataError, match=r"d, record 2 .*'image'"):
        ds.column("image")


def test_spec_reshapes_converts_and_fills(tmp_path):
    x = np.arange(24, dtype=np.int16).reshape(2, 3, 4, 1)
    rows = [
        {"flat": (v / 2).ravel().tolist(), "raw": v.tobytes(), "zip": zlib.compress(v.tobytes())}
        | {"label": i, "text": "é".encode(), "gap": [None, 3][i]}
        for i, v in enumerate(x)
    ]
    spec = {
        "flat": Field((3, 4, 1), "float32", kind="image"),
        "raw": Field((3, 4, 1), "int16"),
        "zip": Field((None, 4, 1), "int16"),
        "label": Field((), "int32", names=["cat", "dog"]),
        "text": Field((), str),
        "gap": Field((), "float32", default=-1),
        "never": Field((2,), bytes, default="none"),
    }
    ds = jd.from_tfrecords(path := write(tmp_path / "d", rows), spec=spec)
    got = ds.to_arrays()
    np.testing.assert_array_equal(got["flat"], (x / 2).astype(np.float32), strict=True)
    np.testing.assert_array_equal(got["raw"], x, strict=True)
    np.testing.assert_array_equal(got["zip"][1], x[1], strict=True)
    assert got["text"].tolist() == ["é", "é"] and got["gap"].tolist() == [-1, 3]
    assert got["never"].tolist() == [[b"none"] * 2] * 2
    assert ds.where(label="dog").column("gap").tolist() == [3]
    resized = jd.from_tfrecords(path, spec=spec, image_size=2).column("flat")
    np.testing.assert_allclose(resized, tf.image.resize(x / 2, (2, 2)), atol=1e-4)


def test_another_default_does_not_read_the_first_ones_cache(tmp_path):
    path = write(tmp_path / "d", [{"x": 1}, {"x": None}])
    for default in (7, 8):
        ds = jd.from_tfrecords(path, spec={"x": Field((), int, default=default)}, cache=True)
        assert ds.column("x").tolist() == [1, default]


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"lable": Field((), int)}, ValueError, "Did you mean 'label'"),
        ({"label": Field((), str)}, ValueError, "stored as int64_list"),
        ({"label": Field((None, None), int)}, ValueError, "Fix all but one"),
        ({"label": Field((), "uint8", default=-1)}, ValueError, "default of 'label'"),
        ({"label": Field((2,), int, default=[1, 2, 3])}, ValueError, "default of 'label'"),
        ({"image": Field((6, 8), "uint8")}, ValueError, "height, width and channels"),
        ({"label": tf.io.FixedLenFeature((), tf.int64)}, TypeError, "jaxdata.Field"),
    ],
)
def test_a_spec_that_cannot_hold_is_refused(tmp_path, spec, error, message):
    with pytest.raises(error, match=message):
        jd.from_tfrecords(write(tmp_path / "d", [{"label": 1, "image": png(0)}]), spec=spec)


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"x": [1, 2]}, "has 2 values.*spec="),
        ({"x": None}, "is missing.*default="),
        ({"x": 1.5}, "stored as float_list"),
        (b"plain text", "not a tf.train.Example"),
    ],
)
def test_a_record_outside_the_sample_is_held_to_the_schema(tmp_path, odd, reason):
    rows = [example({"x": 1})] * 3000
    rows[50] = odd
    ds = jd.from_tfrecords(write(tmp_path / "d", rows))
    with pytest.raises(jd.DataError, match=rf"d, record 50 \(byte \d+\): .*{reason}"):
        ds.to_arrays()


def test_the_sample_reaches_the_end_and_a_feature_outside_it_is_reported(tmp_path):
    rows = [example({"x": 1})] * 3000
    rows[50], rows[-1] = {"x": 1, "rare": 1}, {"x": [1, 2]}
    ds = jd.from_tfrecords(write(tmp_path / "d", rows))
    assert ds.spec == {"x": Field((None,), "int64")}
    chosen = jd.from_tfrecords(tmp_path / "d", fields=["x"], cache=True)
    assert len(chosen.column("x")) == 3000
    with pytest.raises(jd.DataError, match=r"record 50 .*'rare'.*fields=") as caught:
        jd.from_tfrecords(tmp_path / "d", cache=True).to_arrays()
    spec = eval(re.search(r"spec=(\{.*\})", str(caught.value))[1], {"jaxdata": jd})
    rare = jd.from_tfrecords(tmp_path / "d", spec=spec).column("rare")
    assert [values.tolist() for values in rare[49:52]] == [[], [1], []]


def test_a_glob_a_folder_and_a_list_give_the_rows_in_order(tmp_path, shards):
    for name in ("README.md", ".DS_Store", "_SUCCESS"):
        (tmp_path / name).write_text("not records")
    for given in (tmp_path / "d-*", tmp_path, shards):
        assert jd.from_tfrecords(given).column("i").tolist() == list(range(40))
    assert jd.from_tfrecords(shards[2::-2]).column("i").tolist() == [*range(20, 30), *range(10)]


def test_a_shard_missing_from_a_glob_is_named(tmp_path, shards):
    (tmp_path / "d-00002-of-00004").unlink()
    for given in (tmp_path / "d-*", tmp_path, shards):
        with pytest.raises(jd.DataError, match="d-00002-of-00004 (is missing|does not exist)"):
            jd.from_tfrecords(given)


def test_shards_may_count_from_one(tmp_path, shards):
    shutil.move(shards[0], tmp_path / "d-00004-of-00004")
    assert len(jd.from_tfrecords(tmp_path / "d-*")) == 40


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d-notes.txt", b"These shards hold forty numbers.\n", r"d-notes\.txt"),
        ("d-00001-of-00004", b"", "d-00001-of-00004.*empty"),
        ("d-00000-of-00002", b"", "different sets of shards"),
    ],
)
def test_a_file_that_does_not_belong_in_a_glob_is_named(tmp_path, shards, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jd.DataError, match=message):
        jd.from_tfrecords(tmp_path / "d-*")


def test_paths_that_give_no_files_say_so(tmp_path, shards):
    with pytest.raises(jd.DataError, match=r"No file matches .*e-\*"):
        jd.from_tfrecords(tmp_path / "e-*")
    with pytest.raises(jd.DataError, match=r"does not exist.*d-\*"):
        jd.from_tfrecords(tmp_path / "d")
    with pytest.raises(ValueError, match="No files"):
        jd.from_tfrecords([])
    (tmp_path / "dataset_info.json").write_text("{}")
    with pytest.raises(ValueError, match="from_tfds_dir"):
        jd.from_tfrecords(tmp_path)


@pytest.mark.parametrize("payload", [b"1211", b"\x08\x01", b""])
def test_records_that_are_not_examples_say_so(tmp_path, payload):
    with pytest.raises(jd.DataError, match=r"d, record 0 .*not a tf\.train\.Example"):
        jd.from_tfrecords(write(tmp_path / "d", [payload] * 3))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["x", "rare"])
def test_a_feature_list_outside_the_sample_is_reported_and_can_be_declared(tmp_path, key):
    rows = [example({"x": 1})] * 3000
    rows[50] = tf.train.SequenceExample(
        context={"feature": {"x": feature(1)}},
        feature_lists={
            "feature_list": {key: tf.train.FeatureList(feature=[feature(4), feature(5)])}
        },
    ).SerializeToString()
    path, name = write(tmp_path / "d", rows), f"feature_lists/{key}"
    with pytest.raises(jd.DataError, match=f"record 50 .*'{name}'.*spec="):
        jd.from_tfrecords(path).to_arrays()
    ds = jd.from_tfrecords(path, spec={name: Field((None,), "int64", default=[])})
    assert [steps.tolist() for steps in ds.column(name)[49:52]] == [[], [4, 5], []]


def test_a_colour_image_outside_a_grey_sample_is_not_turned_grey(tmp_path):
    rows = [example({"image": png(0, 6, 8, 1)})] * 3000
    rows[50] = {"image": png(1)}
    path = write(tmp_path / "d", rows)
    with pytest.raises(jd.DataError, match=r"record 50 .*3 channels.*spec="):
        jd.from_tfrecords(path, cache=False)[40:60].to_arrays()
    for channels in (1, 3):
        ds = jd.from_tfrecords(path, spec={"image": Field((6, 8, channels), "uint8")})
        np.testing.assert_array_equal(ds[50]["image"], tf.io.decode_png(png(1), channels))


def test_a_deep_image_outside_a_grey_sample_does_not_lose_its_low_bits(tmp_path):
    depths = np.full((6, 8, 1), 300, np.uint16)
    rows = [example({"image": png(0, 6, 8, 1)})] * 3000
    rows[50] = {"image": tf.io.encode_png(depths).numpy()}
    path = write(tmp_path / "d", rows)
    with pytest.raises(jd.DataError, match=r"record 50 .*uint16.*spec="):
        jd.from_tfrecords(path, cache=False)[40:60].to_arrays()
    ds = jd.from_tfrecords(path, spec={"image": Field((6, 8, 1), "uint16")})
    np.testing.assert_array_equal(ds[50]["image"], depths)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float16", "float32", "float64", "int64"])
def test_serialized_tensors_are_read_without_their_header(tmp_path, dtype):
    values = [np.arange(3 * n).reshape(n, 3).astype(dtype) for n in (2, 0, 200)]
    rows = [{"x": value, "one": np.ones((), dtype)} for value in values]
    rows = [{k: tf.io.serialize_tensor(v).numpy() for k, v in row.items()} for row in rows]
    path = write(tmp_path / "d", rows)
    ds = jd.from_tfrecords(path, spec={"x": Field((None, 3), dtype), "one": Field((), dtype)})
    for read in (ds, jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "copy"))):
        assert read.column("one").tolist() == [1, 1, 1]
        for found, value in zip(read.column("x"), values, strict=True):
            np.testing.assert_array_equal(found, value, strict=True)
    for wrong in (Field((None, 3), "int8"), Field((None, 2), dtype)):
        with pytest.raises(jd.DataError, match=rf"record 0 .*holds {dtype}\[2, 3\]"):
            jd.from_tfrecords(path, spec={"x": wrong})[0]


def test_a_class_name_is_not_read_as_the_bytes_of_an_id(tmp_path):
    path = write(tmp_path / "d", [{"label": b"elephant"}])
    with pytest.raises(ValueError, match="class names, not ids"):
        jd.from_tfrecords(path, spec={"label": Field((), "int64", names=["cat", "elephant"])})


def test_a_source_of_records_pickles_without_its_sample(tmp_path):
    import pickle

    from jaxdata._sources.records import tfrecord
    from jaxdata._sources.records.example import proto
    from tests.formats.pictures import photo, saved

    images = np.array([saved(photo(8 + i % 2, 8, seed=i), "PNG") for i in range(200)], object)
    column = proto.Feature(images, np.ones(200, int))
    records = proto.serialize({proto.Key("image", "bytes_list"): column})
    (path := tmp_path / "d").write_bytes(b"".join(map(tfrecord.frame, records)))
    source = jd.from_tfrecords(path, cache=False)._view.source
    with pytest.raises(jd.DataError, match="differ in size") as caught:
        source.check_batchable(["image"])
    assert (caught.value.path, caught.value.record) == (str(path), 1)
    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    image = pickle.loads(pickled).read(np.array([7]), ["image"])["image"][0]
    np.testing.assert_array_equal(image, photo(9, 8, seed=7))
