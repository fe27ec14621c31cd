"""Datasets that Hugging Face's library writes, against what it reads back. All are local."""

import io
import pickle
import shutil
import sys

import datasets as hf
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._io.overlap import shared_rows
from tests.sources.test_parquet import advised_spec, batches, plain, png, rows_of

ROWS = 40


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hf.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hf.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def make(seed=0):
    rng = np.random.default_rng(seed)
    features = {
        "image": hf.Image(),
        "label": hf.ClassLabel(names=["ash", "elm", "oak"]),
        "frames": hf.List(hf.Image(mode="RGB")),
        "grid": hf.Array2D((2, 3), "int16"),
        "steps": hf.Array3D((None, 1, 2), "float32"),
        "objects": hf.Sequence(
            {"box": hf.List(hf.Value("float32"), 4), "kind": hf.ClassLabel(names=["a", "b"])}
        ),
        "turns": hf.LargeList({"text": hf.Value("string")}),
    }

    def row(count):
        return {
            "image": png(rng.integers(256, size=(5, 4, 3), dtype=np.uint8)),
            "label": rng.integers(-1, 3),
            "frames": [png(rng.integers(256, size=(2, 3), dtype=np.uint8)) for _ in range(count)],
            "grid": rng.integers(99, size=(2, 3)),
            "steps": rng.random((count + 1, 1, 2), np.float32),
            "objects": {"box": rng.random((count, 4)).tolist(), "kind": [1] * count},
            "turns": [{"text": "é" * i} for i in range(count)],
        }

    return hf.Dataset.from_list([row(rng.integers(3)) for _ in range(ROWS)], hf.Features(features))


def their_rows(dataset):
    return [
        {
            "image": np.asarray(row["image"]).tolist(),
            "frames": [np.asarray(frame).tolist() for frame in row["frames"]],
            "turns/text": [turn["text"] for turn in row["turns"]],
            **{f"objects/{name}": value for name, value in row["objects"].items()},
            **{name: row[name] for name in ("label", "grid", "steps")},
        }
        for row in dataset
    ]


@pytest.fixture
def saved(tmp_path):
    hf.DatasetDict(train=make(), test=make(1)).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3, "test": 1}
    )
    return tmp_path / "saved"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_route_gives_the_values_of_datasets(tmp_path, seed):
    theirs = make(seed)
    theirs.save_to_disk(tmp_path / "saved", num_shards=3)
    theirs.to_parquet(tmp_path / "data" / "train.parquet", batch_size=7)
    routes = [jd.from_huggingface(x) for x in (theirs, tmp_path / "saved", tmp_path / "data")]
    for ds in [*routes, jd.from_parquet(tmp_path / "data"), jd.from_arrays(theirs.data.table)]:
        assert rows_of(ds) == their_rows(theirs)
        assert ds.spec["label"].names == ("ash", "elm", "oak")
        assert ds.spec["objects/kind"] == jd.Field((None,), "int64", names=["a", "b"])
        assert ds.spec["objects/box"].shape == (None, 4) and ds.spec["grid"].shape == (2, 3)
        assert ds.spec["image"] == jd.Field((5, 4, 3), "uint8", kind="image")
        assert batches(ds, 2, 8) == batches(routes[0], 2, 8)


@pytest.mark.slow
def test_views_of_the_same_files_keep_their_own_rows(saved, cache_dir):
    whole = hf.load_from_disk(saved)["train"]
    views = [
        whole.select(range(20)),
        whole.select(range(20, 40)),
        whole.shuffle(3),
        whole.shuffle(3).select([5, 5, 1]),
        hf.concatenate_datasets([whole.select(range(30, 35)), make(2)]),
        whole.rename_columns({"grid": "steps", "steps": "grid"}),
    ]
    for view in views:
        assert rows_of(jd.from_huggingface(view, cache=True)) == their_rows(view)
    first, second = (jd.from_huggingface(view)._view for view in views[:2])
    assert shared_rows(first, second) == 0 and shared_rows(first, first) == 20


def test_a_hub_name_goes_to_datasets(monkeypatch):
    calls = []
    monkeypatch.setattr(hf, "load_dataset", lambda *a, **k: calls.append((a, k)) or make())
    ds = jd.from_huggingface("trees/leaves", "small", split="test[:5%]", revision="v2")
    assert calls == [(("trees/leaves", "small"), {"split": "test[:5%]", "revision": "v2"})]
    assert (ds.info.name, ds.info.split, len(ds)) == ("trees/leaves", "test[:5%]", ROWS)


def test_wrong_calls_name_the_fix(saved, monkeypatch):
    with pytest.raises(ValueError, match="no split 'dev'.*'train', 'test'"):
        jd.from_huggingface(saved, split="dev")
    with pytest.raises(ValueError, match=r"with_format\(None\)"):
        jd.from_huggingface(make().with_transform(dict))
    with pytest.raises(TypeError, match="without streaming=True"):
        jd.from_huggingface(make().to_iterable_dataset())
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match=r"jaxdata\[huggingface\]"):
        jd.from_huggingface(saved)


def test_it_resumes_after_a_move_and_pickles_by_reference(saved, tmp_path):
    noise = hf.Dataset.from_dict({"x": np.random.default_rng(0).random(50_000)})
    noise.save_to_disk(tmp_path / "noise")
    ds = jd.from_huggingface(tmp_path / "noise", cache=False)
    pickled = pickle.dumps(ds)
    assert len(pickled) < 5000
    assert batches(pickle.loads(pickled), 2) == batches(ds, 2)
    stream = jd.from_huggingface(saved).stream(4)
    next(stream)
    moved = jd.from_huggingface(shutil.copytree(saved, tmp_path / "moved")).stream(4)
    moved.set_state(stream.get_state())
    assert plain(next(moved)["image"]) == plain(next(stream)["image"])
    with pytest.raises(ValueError, match="fingerprint"):
        jd.from_huggingface(saved, split="test").stream(4).set_state(stream.get_state())


def test_viewers_and_the_writer_take_it(saved, tmp_path):
    ds = jd.from_huggingface(saved)
    assert rows_of(jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "records"))) == rows_of(ds)
    assert "<img" in ds._repr_html_() and "oak" in str(jd.statistics(ds))
    boxes = {"objects/box": jd.Field((None, 4), "float32", kind="box")}
    small = jd.from_huggingface(saved, fields=["image", "objects"], spec=boxes, image_size=2)
    assert small.to_arrays()["image"].shape == (ROWS, 2, 2, 3) and len(small.spec) == 3


def test_faults_name_the_file_and_the_row(tmp_path):
    hf.Dataset.from_dict({"n": [1, 2, 3, 4, 5, None]}).save_to_disk(tmp_path / "a", num_shards=2)
    path = tmp_path / "a" / "data-00001-of-00002.arrow"
    with pytest.raises(jd.DataError, match="null") as caught:
        jd.from_huggingface(hf.load_from_disk(tmp_path / "a").select(range(4, 6))).to_arrays()
    assert (caught.value.path, caught.value.record) == (str(path), 2)
    data = path.read_bytes()
    for content in (data[:-20], data[:8] + bytes(40) + data[48:]):
        path.write_bytes(content)
        with pytest.raises(jd.DataError, match="damaged") as caught:
            jd.from_huggingface(tmp_path / "a")
        assert caught.value.path == str(path)


def test_images_by_path_are_upright_and_never_stale(tmp_path):
    def save(grey):
        exif = Image.Exif()
        exif[274] = 6
        pixels = np.arange(6, dtype=np.uint8).reshape(2, 3) + grey
        Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)

    save(0)
    named = hf.Dataset.from_dict({"image": [str(tmp_path / "a.png")]})
    named.cast_column("image", hf.Image()).to_parquet(tmp_path / "a.parquet")
    for grey in (0, 50):
        save(grey)
        upright = np.asarray(named.cast_column("image", hf.Image())[0]["image"])
        found = jd.from_parquet(tmp_path / "a.parquet").column("image")
        assert upright.shape == (3, 2) and (found[0, ..., 0] == upright).all()


def test_images_of_several_sizes_ask_for_image_size():
    Image.new("RGB", (9, 8)).save(jpeg := io.BytesIO(), "JPEG")
    images = {"image": [png(np.zeros((2, 3), np.uint8)), jpeg.getvalue()]}
    theirs = hf.Dataset.from_dict(images, hf.Features(image=hf.Image()))
    with pytest.raises(jd.DataError, match="2x3 but row 1 is 8x9. Pass image_size"):
        next(jd.from_huggingface(theirs).stream(2))
    crop = jd.images.random_resized_crop(4)
    assert next(jd.from_huggingface(theirs).stream(2, transform=crop))["image"].shape[1:] == (
        4,
        4,
        3,
    )


def test_declared_classes_must_agree_with_the_stored_ids():
    spec = {"x": jd.Field((), "int32", names=["a", "b"])}
    swapped = hf.Dataset.from_dict({"x": [0, 1]}).cast_column("x", hf.ClassLabel(names=["b", "a"]))
    with pytest.raises(ValueError, match="stored order"):
        jd.from_huggingface(swapped, spec=spec)
    beyond = jd.from_huggingface(hf.Dataset.from_dict({"x": [0, -1, 5]}), spec=spec)
    with pytest.raises(jd.DataError, match=r"row 2.*5 is not the id"):
        beyond.column("x")


def test_shards_with_other_class_names_are_refused(tmp_path):
    for names in ("ab", "ba"):
        labels = hf.Dataset.from_dict({"x": [0]}).cast_column("x", hf.ClassLabel(names=[*names]))
        labels.to_parquet(tmp_path / f"{names}.parquet")
    for spec in (None, {"x": jd.Field((), "int32", names="ab")}):
        with pytest.raises(jd.DataError, match="other class names"):
            jd.from_parquet(tmp_path / "*.parquet", spec=spec)


@pytest.mark.parametrize("mode", ["HSV", "1", "CMYK"])
def test_an_image_mode_that_is_not_applied_is_refused(mode):
    pixels = np.full((2, 2, 3), (200, 30, 90), np.uint8)
    theirs = hf.Dataset.from_dict({"image": [pixels]}, hf.Features(image=hf.Image(mode=mode)))
    with pytest.raises(jd.DataError, match=f"mode '{mode}'") as caught:
        jd.from_huggingface(theirs)
    assert (
        jd.from_huggingface(theirs, spec=advised_spec(caught.value))[0]["image"] == pixels
    ).all()


def test_sounds_by_path_are_read_from_there_and_never_stale(tmp_path):
    (sound := tmp_path / "a.wav").touch()
    column = pa.array([{"path": str(sound)}, {"bytes": b"inline"}], hf.Audio()())
    info = hf.DatasetInfo(features=hf.Features(audio=hf.Audio()))
    hf.Dataset(pa.table({"audio": column}), info).to_parquet(tmp_path / "a.parquet")
    for content in (b"first", b"second"):
        sound.write_bytes(content)
        found = jd.from_parquet(tmp_path / "a.parquet").to_arrays()
        assert found["audio/bytes"].tolist() == [content, b"inline"]
        assert found["audio/path"].tolist() == [str(sound), ""]


def test_saved_folders_of_any_format_and_with_empty_splits(tmp_path):
    full = hf.Dataset.from_dict({"n": [1, 2]}, split="test")
    empty = full.filter(lambda row: False).flatten_indices()
    hf.DatasetDict(test=full.with_format("numpy"), dev=empty).save_to_disk(tmp_path / "a")
    state = tmp_path / "a" / "test" / "state.json"
    state.write_text(state.read_text().replace("numpy", "torch"))
    ds = jd.from_huggingface(tmp_path / "a", split="test")
    assert ds.column("n").tolist() == [1, 2] and ds.info.splits == {"test": 2, "dev": 0}
    assert len(jd.from_huggingface(tmp_path / "a", split="dev")) == 0
    assert jd.from_huggingface(state.parent).info.split == "test"
    with pytest.raises(ValueError, match="no split 'train'"):
        jd.from_huggingface(state.parent, split="train")
    with pytest.raises(ValueError, match="is remote"):
        jd.from_huggingface("memory://saved")


def test_a_saved_part_is_known_by_its_folder_and_slices_by_their_rows(tmp_path):
    whole = hf.Dataset.from_dict({"n": range(50)}, split="train")
    whole.train_test_split(10).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="no split 'train'"):
        jd.from_huggingface(tmp_path / "test", split="train")
    head, tail = (
        jd.from_huggingface(hf.load_from_disk(tmp_path / "train").select(rows))._view
        for rows in (range(30), range(26, 40))
    )
    assert shared_rows(head, tail) == 4
