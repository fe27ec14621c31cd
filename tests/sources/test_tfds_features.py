"""Every TFDS feature reads as TFDS's TensorFlow decoder reads it."""

import io
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import jaxdata as jd
from tests.sources.tfds_helpers import assert_same, builder_class, prepare, tfds_rows

pytestmark = pytest.mark.slow

F = tfds.features
ROWS = 6
rng = np.random.default_rng(0)


def pixels(*shape, dtype=np.uint8):
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def picture(mode, file_format):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels(9, 11, 3)).convert(mode).save(file, file_format)
    return io.BytesIO(file.getvalue())


def tensor(shape, dtype, **options):
    return F.Tensor(shape=shape, dtype=dtype, **options)


def box(i):
    return F.BBox(0.1, i / 10, 0.5, 0.9)


def nested(i, item):
    return [[item(k) for k in range((i + j) % 3)] for j in range(i % 4)]


# name: (feature, its value in row i)
CASES = {
    "bool": (np.bool_, lambda i: i % 2 == 0),
    "int8": (tensor((2, 3), np.int8), lambda i: pixels(2, 3).view(np.int8)),
    "int32": (F.Scalar(np.int32), lambda i: -i),
    "uint32": (np.uint32, lambda i: np.uint32(2**32 - 1 - i)),
    "uint64": (np.uint64, lambda i: np.uint64(2**64 - 1 - i)),
    "float16": (tensor((2,), np.float16), lambda i: floats(2).astype(np.float16)),
    "float64": (np.float64, lambda i: 0.1 * i),
    "bfloat16": (
        tensor((3,), tf.bfloat16, encoding="bytes"),
        lambda i: floats(3).astype(ml_dtypes.bfloat16),
    ),
    "bytes": (tensor((2, 2), np.float64, encoding="bytes"), lambda i: rng.normal(size=(2, 2))),
    "zlib": (tensor((None, 2), np.bool_, encoding="zlib"), lambda i: floats(i + 1, 2) > 0),
    "first_free": (tensor((None, 2), np.float32), lambda i: floats(i, 2)),
    "last_free": (tensor((2, None), np.float32), lambda i: floats(2, i + 1)),
    "two_free": (tensor((None, None), np.uint8, encoding="zlib"), lambda i: pixels(i + 1, 2)),
    "strings": (tensor((2,), np.str_), lambda i: ["a", "b" * i]),
    "text": (F.Text(), lambda i: "é" * i + "\0"),
    "label": (F.ClassLabel(names=["no", "yes"]), lambda i: i % 3 - 1),
    "image/class": (F.ClassLabel(names=["x", "y"]), lambda i: i % 2),
    "numbered": (F.ClassLabel(num_classes=7), lambda i: i),
    "box": (F.BBoxFeature(), box),
    "xywh": (F.BBoxFeature(bbox_format="XYWH"), lambda i: np.float32([1, 2, 3, i])),
    "audio": (F.Audio(), lambda i: np.arange(i + 1)),
    "stereo": (F.Audio(shape=(None, 2), dtype=np.float32), lambda i: floats(i + 1, 2)),
    "png": (F.Image(shape=(3, 4, 1)), lambda i: pixels(3, 4, 1)),
    "jpeg": (F.Image(encoding_format="jpeg"), lambda i: pixels(16 + i, 23, 3)),
    "png16": (F.Image(shape=(3, 4, 3), dtype=np.uint16), lambda i: pixels(3, 4, 3, dtype="u2")),
    "depth": (F.Image(shape=(3, 4, 1), dtype=np.float32), lambda i: floats(3, 4, 1)),
    "files": (
        F.Image(encoding_format="jpeg"),
        lambda i: picture(
            ["L", "CMYK", "RGBA", "P", "1", "RGB"][i], ["JPEG", "JPEG", *["PNG"] * 3, "BMP"][i]
        ),
    ),
    "mask": (F.LabeledImage(labels=["sky", "sea"], shape=(3, 4, 1)), lambda i: pixels(3, 4, 1) % 2),
    "video": (F.Video((None, 4, 5, 3)), lambda i: list(pixels(i + 1, 4, 5, 3))),
    "clip": (F.Video((2, 4, 5, 1)), lambda i: list(pixels(2, 4, 5, 1))),
    "pair": (F.Translation(["en", "fr"]), lambda i: {"en": f"e{i}", "fr": f"f{i}"}),
    "many": (
        F.TranslationVariableLanguages(["de", "en"]),
        lambda i: {"en": "a", "de": ["b"] * (i + 1)},
    ),
    "list": (F.Sequence(np.int32), lambda i: list(range(i))),
    "three": (F.Sequence(F.Text(), length=3), lambda i: ["a", "", str(i)]),
    "pictures": (F.Sequence(F.Image(shape=(2, 2, 3))), lambda i: list(pixels(i, 2, 2, 3))),
    "packed": (
        F.Sequence(tensor((2,), np.float32, encoding="zlib")),
        lambda i: list(floats(i + 1, 2)),
    ),
    "grids": (
        F.Sequence(tensor((None, None), np.float32, encoding="bytes")),
        lambda i: [floats(2, i + 1)] * 2,
    ),
    "objects": (
        F.Sequence({"box": F.BBoxFeature(), "label": F.ClassLabel(names=["p", "q"])}),
        lambda i: [{"box": box(j), "label": j % 2} for j in range(i)],
    ),
    "ragged": (F.Sequence(F.Sequence(np.int64)), lambda i: nested(i, int)),
    "words": (F.Sequence({"of": F.Sequence(F.Text())}), lambda i: {"of": nested(i, str)}),
    "deep": (
        F.Sequence(F.Sequence(F.Sequence(tensor((2,), np.float32)))),
        lambda i: nested(i, lambda k: list(floats(k + 1, 2))),
    ),
    "steps": (
        F.Dataset({"seen": {"image": F.Image(shape=(2, 2, 3))}, "reward": np.float32}),
        lambda i: [{"seen": {"image": pixels(2, 2, 3)}, "reward": j / 3} for j in range(i + 1)],
    ),
    "maybe_int": (tensor((), np.int32, optional=True), lambda i: i if i % 2 else None),
    "maybe_float": (F.Scalar(np.float32, optional=True), lambda i: 1.5 if i % 2 else None),
    "maybe_bool": (tensor((), np.bool_, optional=True), lambda i: True if i % 2 else None),
    "maybe_text": (F.Text(optional=True), lambda i: "here" if i % 2 else None),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    features = {name: feature for name, (feature, _) in CASES.items()}
    rows = [{name: make(i) for name, (_, make) in CASES.items()} for i in range(ROWS)]
    return prepare(
        builder_class("zoo", features, {"train": rows}), tmp_path_factory.mktemp("zoo"), 2
    )


@pytest.fixture(scope="module")
def expected(zoo):
    # Items that may differ in shape are separate arrays here, while TensorFlow stacks them.
    return [row | {"grids": list(row["grids"])} for row in tfds_rows(zoo)]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_feature_equals_tfds(zoo, expected, name, cache):
    theirs = [{k: v for k, v in row.items() if f"{k}/".startswith(f"{name}/")} for row in expected]
    assert_same(list(jd.from_tfds_dir(zoo.data_dir, fields=[name], cache=cache)), theirs)


def test_the_spec_carries_kinds_names_and_lengths(zoo, expected):
    spec = jd.from_tfds_dir(zoo.data_dir).spec
    assert spec.keys() == expected[0].keys()
    assert spec["objects/label"] == jd.Field((None,), np.int64, names=["p", "q"])
    assert spec["image/class"].names == ("x", "y")
    assert spec["numbered"].names == tuple("0123456")
    assert spec["mask"] == jd.Field((3, 4, 1), np.uint8, names=["sky", "sea"], kind="mask")
    assert spec["video"] == jd.Field((None, 4, 5, 3), np.uint8, kind="video")
    assert (spec["box"].box_format, spec["xywh"].box_format) == (None, "XYWH")
    assert (spec["audio"].kind, spec["deep"].shape) == ("audio", (None, None, None, 2))


def old(name, **content):
    return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}


def oldest_dialect():
    ints = old("feature.Tensor", shape=[], dtype="int32")
    return old(
        "features_dict.FeaturesDict",
        jpeg=old("image_feature.Image", shape=[None, None, 3], dtype="uint8", encoding_format=None),
        label=old("class_label_feature.ClassLabel", num_classes=2),
        text=old("text_feature.Text"),
        box=old("bounding_boxes.BBoxFeature"),
        list=old("sequence_feature.Sequence", feature=ints, length=None),
        zlib=old("tensor_feature.Tensor", shape=[None, 2], dtype="bool", encoding="zlib"),
        pair=old("translation_feature.Translation", languages=["en", "fr"]),
        video=old(
            "video_feature.Video",
            shape=[None, 4, 5, 3],
            encoding_format="png",
            ffmpeg_extra_args=[],
        ),
    )


@pytest.mark.parametrize("dialect", ["oldest", "middle", "middle as text"])
def test_older_dialects_of_features_json_are_read(zoo, expected, tmp_path, dialect):
    folder = Path(shutil.copytree(zoo.data_dir, tmp_path / "1.0.0"))
    current = json.loads((folder / "features.json").read_text())
    content = current["featuresDict"]
    middle = {
        "type": current["pythonClassName"],
        "content": json.dumps(content) if "text" in dialect else content,
        "proto_cls": "tensorflow_datasets.FeaturesDict",
    }
    features = oldest_dialect() if dialect == "oldest" else middle
    (folder / "features.json").write_text(json.dumps(features))
    assert F.FeatureConnector.from_json(features), "TFDS accepts it too"
    ours = jd.from_tfds_dir(folder)
    assert len(ours.spec) == (9 if dialect == "oldest" else len(expected[0]))
    assert ours.spec["label"].names == ("no", "yes")
    assert_same(list(ours), [{name: row[name] for name in ours.spec} for row in expected])


def test_sequences_that_tfds_writes_but_cannot_read(tmp_path):
    features = {
        "grid": F.Sequence(F.Sequence(np.int64, length=3), length=2),
        "lost": F.Sequence(tensor((None,), np.int64)),
    }
    rows = [{"grid": [[1, 2, 3], [4, 5, 6]], "lost": [[1, 2], [3, 4]]}]
    builder = prepare(builder_class("odd", features, {"train": rows}), tmp_path)
    assert jd.load(builder, fields=["grid"]).column("grid").tolist() == [rows[0]["grid"]]
    with pytest.raises(jd.DataError, match="lost"):
        jd.load(builder).column("lost")
