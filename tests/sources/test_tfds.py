"""Opening prepared datasets: rows, splits, versions, metadata and damage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import jaxdata as jd
from jaxdata._io.overlap import shared_rows
from tests.sources.tfds_helpers import assert_same, builder_class, prepare, tfds_rows

pytestmark = pytest.mark.slow

FEATURES = {
    "id": np.int64,
    "image": tfds.features.Image(shape=(4, 5, 3)),
    "label": tfds.features.ClassLabel(names=["cat", "dog", "eel"]),
    "text": tfds.features.Text(),
}
SHARD = "toy-train.tfrecord-00002-of-00004"


def toy_rows(ids):
    images = np.random.default_rng(0).integers(0, 256, (len(ids), 4, 5, 3), np.uint8)
    rows = zip(ids, images, strict=True)
    return [{"id": i, "image": image, "label": i % 3, "text": f"é{i}"} for i, image in rows]


Toy = builder_class(
    "toy", FEATURES, {"train": toy_rows(range(250)), "test": toy_rows(range(-9, 0))}
)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return prepare(Toy, tmp_path_factory.mktemp("toy"), shards=4)


@pytest.fixture
def copy(toy, tmp_path):
    return Path(shutil.copytree(toy.data_dir, tmp_path / "toy" / "1.0.0"))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("cache", [False, True])
def test_rows_equal_tfds_load_in_file_order(toy, cache):
    config = tfds.ReadConfig(interleave_cycle_length=1)
    theirs = tfds.load("toy", split="train", data_dir=toy.data_dir_root, read_config=config)
    ours = jd.load("toy", data_dir=toy.data_dir_root, cache=cache)
    assert_same(list(ours), list(tfds.as_numpy(theirs)))


def test_array_record_holds_the_same_rows(toy, tmp_path):
    builder = prepare(Toy, tmp_path, shards=3, file_format="array_record")
    assert_same(list(jd.load(builder, split="train[7:]+test")), tfds_rows(toy, "train[7:]+test"))


@pytest.mark.parametrize(
    "split",
    [
        *("test", "all", "train[:80%]+test", "test + train[:3] + test", "train[1%:3%]"),
        *("train[:5%]", "train[10:20%]", "train[-12.5%:]", "train[-70:-3]", "train[1_0:2_00]"),
        *("train[1shard]", "train[-1shard]", "train[1:3shard]", "train[:-1shard]"),
        tfds.Split.TRAIN,
        tfds.core.ReadInstruction("train", 3, 50, "%", rounding="pct1_dropremainder"),
        tfds.core.ReadInstruction("test", to=4) + "train[:2]",
        *tfds.even_splits("train[5:]+test", 3),
    ],
    ids=str,
)
def test_split_expressions_choose_the_rows_that_tfds_does(toy, split):
    ours = jd.from_tfds_dir(toy.data_dir, split=split)
    assert ours.column("id").tolist() == [row["id"] for row in tfds_rows(toy, split)]


def test_a_list_of_splits_gives_a_list_that_knows_its_overlap(toy):
    head, tail, test = jd.load(toy, split=["train[:100]", "train[90:]", "test"])
    assert (len(head), len(tail), len(test)) == (100, 160, 9)
    assert shared_rows(head._view, tail._view) == 10
    assert shared_rows(head._view, test._view) == 0


def test_an_epoch_of_a_sum_of_splits_holds_every_row_once(toy):
    with jd.load(toy, split="all").stream(37, seed=1) as stream:
        ids = np.concatenate([next(stream)["id"] for _ in range(7)])
    assert sorted(ids) == list(range(-9, 250))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("tran", "Did you mean 'train'"),
        ("train[:251]", "250 rows"),
        ("train[:101%]", "100%"),
        ("train[9shard]", "4 shards"),
        ("train[20:10]", "before it starts"),
        ("all[:5]", "can't be sliced"),
        *((s, "Write it like") for s in ("", "train[:]", "train[5]", "train[ :5]", "train[1.5:]")),
        *((s, "Write it like") for s in ("train+", "train[1%:2shard]", "train[1:2:3]")),
    ],
)
def test_bad_splits_are_explained(toy, split, message):
    with pytest.raises(ValueError, match=message):
        jd.load(toy, split=split)


def test_wrong_calls_are_refused_before_any_preparing(toy, tmp_path):
    root = tmp_path / "root"
    with pytest.raises(TypeError, match="split must be"):
        jd.load("digits", split=None, data_dir=root)
    with pytest.raises(TypeError, match="read option 'batch_size'"):
        jd.load("digits", batch_size=3, data_dir=root)
    with pytest.raises(ValueError, match="from_tfds_dir"):
        jd.load(toy.data_dir, data_dir=root)
    with pytest.raises(TypeError, match="from_tfds_dir"):
        jd.load(tmp_path, data_dir=root)
    with pytest.raises(ValueError, match="keeps its data in"):
        jd.load(toy, data_dir=root)
    with pytest.raises(FileNotFoundError, match="download=False"):
        jd.load("digits", data_dir=root, download=False)
    assert not root.exists()


def test_read_options_apply(toy):
    dataset = jd.load(toy, fields=["image"], image_size=(8, 6))
    assert next(iter(dataset.batches(2)))["image"].shape == (2, 8, 6, 3)
    assert list(dataset.spec) == ["image"]


def test_the_data_dir_comes_from_the_environment(toy, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(toy.data_dir_root))
    dataset = jd.load("Toy", split="test")
    assert dataset.spec["label"].names == ("cat", "dog", "eel")
    assert (dataset.info.name, dataset.info.split) == ("toy", "test")
    assert dataset.info.splits == {"train": 250, "test": 9}


def add_variant(copy, place):
    folder = Path(shutil.copytree(copy, copy.parent / place))
    config, _, version = place.rpartition("/")
    edit(folder / "dataset_info.json", lambda info: info.update(version=version, configName=config))


def test_the_highest_finished_version_wins_unless_one_is_named(copy, tmp_path):
    for place in ("1.9.0", "1.10.0", "2.0.1", "09.0.0", "incomplete.AB_9.0.0"):
        add_variant(copy, place)
    (copy.parent / "3.0.0").mkdir()
    for name, version in {"toy": "2.0.1", "toy:1.*.*": "1.10.0", "toy:1.9.0": "1.9.0"}.items():
        assert jd.load(name, data_dir=tmp_path).info.version == version
    assert jd.load(Toy, data_dir=tmp_path).info.version == "1.0.0"
    with pytest.raises(FileNotFoundError, match="toy:2.0.1"):
        jd.load("toy:4.0.0", data_dir=tmp_path, download=False)
    with pytest.raises(FileNotFoundError, match="Did you mean .*2.0.1"):
        jd.from_tfds_dir(copy.parent)


def test_the_default_config_is_the_one_tfds_recorded(tmp_path):
    configs = [tfds.core.BuilderConfig(name=name) for name in ("big", "small")]
    attributes = {"BUILDER_CONFIGS": configs, "DEFAULT_BUILDER_CONFIG_NAME": "small"}
    cls = builder_class("sized", {"id": np.int64}, {"train": [{"id": 1}]}, **attributes)
    for config in ("big", "small"):
        prepare(cls, tmp_path, config=config)
    assert jd.load("sized", data_dir=tmp_path).info.name == "sized/small"
    assert jd.load("sized/big:1.0.0", data_dir=tmp_path).info.name == "sized/big"
    cls.DEFAULT_BUILDER_CONFIG_NAME = "big"
    assert jd.load(cls, data_dir=tmp_path).info.name == "sized/big"


def test_a_registered_builder_follows_its_own_version(copy, tmp_path, monkeypatch):
    newer = builder_class("toy", FEATURES, {}, VERSION=tfds.core.Version("1.1.0"))
    monkeypatch.setitem(tfds.core.registered._DATASET_REGISTRY, "toy", newer)
    with pytest.raises(FileNotFoundError, match="not prepared"):
        jd.load("toy", data_dir=tmp_path, download=False)
    assert len(jd.load("toy:1.0.0", data_dir=tmp_path)) == 250


def test_a_dataset_prepared_anew_is_not_served_from_the_old_cache(tmp_path):
    for ids in ([1, 2, 3], [4, 5, 6]):
        shutil.rmtree(tmp_path / "again", ignore_errors=True)
        cls = builder_class("again", {"id": np.int64}, {"train": [{"id": i} for i in ids]})
        prepare(cls, tmp_path)
        assert sorted(jd.load("again", data_dir=tmp_path, cache=True).column("id")) == ids


def test_old_metadata_and_other_templates_are_read(toy, copy):
    def age(info):
        del info["fileFormat"]
        info["supervisedKeys"] = {"input": "image", "output": "label"}
        for split in info["splits"]:
            del split["filepathTemplate"]
            if split["name"] == "test":
                split["filepathTemplate"] = "{SPLIT}/{NUM_SHARDS}_{SHARD_INDEX}"

    edit(copy / "dataset_info.json", age)
    (copy / "test").mkdir()
    for i, path in enumerate(sorted(copy.glob("toy-test.*"))):
        path.rename(copy / "test" / f"00004_0000{i}")
    dataset = jd.from_tfds_dir(copy, split="all")
    assert dataset.info.supervised_keys == ("image", "label")
    assert_same(list(dataset), tfds_rows(toy, "all"))


def first_record_only(data):
    return data[: 16 + int.from_bytes(data[:8], "little")]


@pytest.mark.parametrize(
    "cut", [lambda data: data[:-9], first_record_only, lambda data: b"", None], ids=[*"abcd"]
)
def test_a_short_or_missing_shard_is_named_on_opening(copy, cut):
    if cut:
        (copy / SHARD).write_bytes(cut((copy / SHARD).read_bytes()))
    else:
        (copy / SHARD).unlink()
    with pytest.raises(jd.DataError, match=SHARD):
        jd.from_tfds_dir(copy)
    assert len(jd.from_tfds_dir(copy, split="test")) == 9


def test_a_flipped_bit_is_named_with_its_record(copy):
    data = bytearray((copy / SHARD).read_bytes())
    data[len(first_record_only(data)) + 30] ^= 1
    (copy / SHARD).write_bytes(data)
    with pytest.raises(jd.DataError, match=f"{SHARD}, record 1 "):
        jd.from_tfds_dir(copy).to_arrays()


def test_a_wrong_byte_count_alone_is_no_fault(copy):
    edit(copy / "dataset_info.json", lambda info: info["splits"][0].update(numBytes="7"))
    assert len(jd.from_tfds_dir(copy, split="all").column("id")) == 259


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dataset_info.json", '{"name": "to', "dataset_info.json: it can't be read"),
        ("dataset_info.json", "[]", "dataset_info.json: it can't be read"),
        ("dataset_info.json", '{"name": "toy", "splits": [{"name": "train"}]}', "no data"),
        ("features.json", "{}", "features.json: it can't be read"),
        ("features.json", None, "no features.json"),
        ("label.labels.txt", "cat\ndog\n", "3 classes, but label.labels.txt lists 2"),
    ],
)
def test_damaged_metadata_is_named(copy, file, content, message):
    (copy / file).unlink() if content is None else (copy / file).write_text(content)
    with pytest.raises(jd.DataError, match=message):
        jd.from_tfds_dir(copy)


def test_a_blocked_version_is_refused(copy):
    edit(copy / "dataset_info.json", lambda info: info.update(isBlocked="labels are wrong"))
    with pytest.raises(jd.DataError, match="labels are wrong"):
        jd.from_tfds_dir(copy)
