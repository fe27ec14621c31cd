"""Custom features and other containers are decoded once by TFDS."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import jaxdata as jd
from jaxdata._sources.tfds import unsupported
from jaxdata._sources.tfds.child import decode
from tests.sources.tfds_helpers import assert_same, builder_class, prepare, tfds_rows

pytestmark = pytest.mark.slow

F = tfds.features


class Doubled(F.Tensor):
    def decode_example(self, value):
        return super().decode_example(value) * 2


def row(i):
    image = np.full((2, 2, 3), i, np.uint8)
    return {
        "doubled": [i, 1],
        "image": image,
        "label": i % 2,
        "ragged": [["a"] * j for j in range(i)],
        "steps": [{"at": j, "view": image} for j in range(i + 1)],
    }


FEATURES = {
    "doubled": Doubled(shape=(2,), dtype=np.int32),
    "image": F.Image(shape=(2, 2, 3)),
    "label": F.ClassLabel(names=["even", "odd"]),
    "ragged": F.Sequence(F.Sequence(F.Text())),
    "steps": F.Dataset({"at": np.int64, "view": F.Image(shape=(2, 2, 3))}),
}


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    splits = {"train": [row(i) for i in range(5)], "test": [row(7), row(8)]}
    return prepare(builder_class("custom", FEATURES, splits), tmp_path_factory.mktemp("custom"), 2)


@pytest.fixture
def without_child(monkeypatch):
    """Runs the child's job in this process, which has TensorFlow loaded already."""
    original = vars(F.FeatureConnector)["cls_from_name"]
    monkeypatch.setattr(F.FeatureConnector, "cls_from_name", original)
    monkeypatch.setattr(
        unsupported,
        "run_in_child",
        lambda *_, classes, **job: decode.decode(print, builder=None, **job),
    )


def test_a_custom_feature_is_decoded_once_and_logged(custom, cache_dir, caplog):
    caplog.set_level("INFO", "jaxdata")
    for _ in range(2):
        dataset = jd.from_tfds_dir(custom.data_dir, split="train[1:]+test")
        assert_same(list(dataset), tfds_rows(custom, "train[1:]+test"))
    assert caplog.text.count("TFDS decodes custom once") == 2  # for each split
    assert dataset.spec["label"].names == ("even", "odd")


def test_a_changed_custom_feature_is_decoded_anew(custom, without_child, monkeypatch):
    def decode_example(self, value):
        return F.Tensor.decode_example(self, value) * 3

    assert jd.load(custom, split="test").column("doubled")[:, 1].tolist() == [2, 2]
    monkeypatch.setattr(Doubled, "decode_example", decode_example)
    assert jd.load(custom, split="test").column("doubled")[:, 1].tolist() == [3, 3]


def test_fields_without_the_custom_feature_are_read_directly(custom, cache_dir, caplog):
    caplog.set_level("INFO", "jaxdata")
    assert sorted(jd.load(custom, fields=["label"]).column("label")) == [0, 0, 0, 1, 1]
    assert "TFDS decodes" not in caplog.text


def test_image_size_applies_to_decoded_images(custom, without_child):
    dataset = jd.load(custom, split="test", image_size=(3, 5))
    for ours, theirs in zip(dataset, tfds_rows(custom, "test"), strict=True):
        value = theirs["image"][0, 0, 0]
        assert_same(ours["image"], np.full((3, 5, 3), value))
        assert_same(ours["steps/view"], np.full((value + 1, 3, 5, 3), value))


def test_a_class_name_in_features_json_imports_nothing(
    custom, tmp_path, monkeypatch, without_child
):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = Path(shutil.copytree(custom.data_dir, tmp_path / "1.0.0"))
    features = json.loads((folder / "features.json").read_text())
    features["featuresDict"]["features"]["doubled"]["pythonClassName"] = "trap.Tensor"
    (folder / "features.json").write_text(json.dumps(features))
    with pytest.raises(jd.DataError, match=r"trap\.Tensor.*import its module"):
        jd.from_tfds_dir(folder)
    assert not (tmp_path / "sprung").exists()


def test_a_record_that_tfds_cannot_decode_is_named(tmp_path, without_child):
    class Positive(F.Tensor):
        def decode_example(self, value):
            with tf.control_dependencies([tf.debugging.assert_positive(value)]):
                return tf.identity(value)

    features = {"n": Positive(shape=(), dtype=np.int64)}
    builder = prepare(builder_class("signs", features, {"train": [{"n": -1}]}), tmp_path)
    with pytest.raises(jd.DataError, match="00000-of-00001, record 0.*assertion failed"):
        jd.load(builder)


def test_parquet_is_read_and_its_rows_are_counted(tmp_path, without_child):
    cls = builder_class("columns", {"n": np.int64}, {"train": [{"n": n} for n in range(9)]})
    builder = prepare(cls, tmp_path / "parquet", 2, file_format="parquet")
    assert_same(list(jd.load(builder)), tfds_rows(prepare(cls, tmp_path / "tfrecord", 2)))

    path = Path(builder.data_dir, "dataset_info.json")
    info = json.loads(path.read_text())
    info["splits"][0]["shardLengths"][1] = "450"
    path.write_text(json.dumps(info))
    with pytest.raises(jd.DataError, match="00001-of-00002 holds . records, but .* 450"):
        jd.from_tfds_dir(builder.data_dir)


def test_parquet_needs_no_child_and_resumes_a_state_from_its_store(
    tmp_path, without_child, monkeypatch
):
    features = {"words": F.Sequence(F.Text()), "n": F.Sequence(np.int64), "image": F.Image()}
    rows = [
        {"words": ["a"] * n, "n": list(range(n)), "image": np.full((2, 3, 3), n, np.uint8)}
        for n in range(9)
    ]
    cls = builder_class("pictures", features, {"train": rows})
    folder = prepare(cls, tmp_path, 2, file_format="parquet").data_dir
    with monkeypatch.context() as patch:
        patch.setattr(unsupported, "CONTAINERS", ())
        stored = jd.from_tfds_dir(folder).stream(
            4, threads=0, transform=lambda x, _: {"n": len(x["n"])}
        )
    next(stored)
    monkeypatch.delattr(unsupported, "run_in_child")
    direct = jd.from_tfds_dir(folder).stream(
        4, threads=0, transform=lambda x, _: {"n": len(x["n"])}
    )
    direct.set_state(stored.get_state())
    assert next(direct)["n"].tolist() == next(stored)["n"].tolist()
