import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdata as jd
from jaxdata._io.overlap import shared_rows
from tests.formats.pictures import photo, saved


def write(root, names, size=(8, 6)):
    """PNGs under any name; the i-th holds photo(seed=i)."""
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(saved(photo(*size, seed=i), "PNG"))
    return root


def labelled(ds):
    names = ds.spec["label"].names
    return {f: names[i] for f, i in zip(ds.column("file"), ds.column("label"), strict=True)}


def test_class_folders_equal_keras(tmp_path):
    import tensorflow as tf

    for i, name in enumerate(["dog/b.jpg", "dog/a.JPEG", "Zebra/c.jpg", "cat/deep/d.jpg"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(saved(photo(30 + i, 41, seed=i), "JPEG"))
    (tmp_path / "empty").mkdir()
    theirs = tf.keras.utils.image_dataset_from_directory(
        tmp_path, image_size=(20, 24), shuffle=False
    )
    images, labels = next(theirs.as_numpy_iterator())
    ds = jd.from_images(tmp_path, image_size=(20, 24))
    assert list(ds.spec["label"].names) == theirs.class_names
    assert [str(tmp_path / name) for name in ds.column("file")] == theirs.file_paths
    assert_array_equal(ds.column("label"), labels)
    assert np.abs(ds.column("image") - images).max() <= 1


def test_every_kind_of_file_comes_out_as_upright_rgb(tmp_path):
    y, x = np.mgrid[:16, :24]
    colour = np.stack([y * 6 + 60, x * 4 + 40, 200 - x * 3], -1).astype(np.uint8)
    grey = colour[..., 1:2]
    cases = {
        "cmyk.jpg": (saved(colour, "JPEG", "CMYK", quality=95), colour),
        "deep.png": (saved(grey.astype(np.uint16) * 256 + 255, "PNG"), grey),
        "deep.tif": (saved(grey.astype(np.uint16) * 256 + 255, "TIFF"), grey),
        "grey.JPG": (saved(grey, "JPEG", quality=95), grey),
        "palette.png": (saved(grey, "PNG", "P"), grey),
        "really_png.jpg": (saved(colour, "PNG"), colour),
        "rgba.PNG": (saved(np.dstack([colour, grey]), "PNG"), colour),
        "turned.jpg": (saved(np.rot90(colour), "JPEG", orientation=6, quality=95), colour),
    }
    for name, (data, _) in cases.items():
        (tmp_path / name).write_bytes(data)
    ds = jd.from_images(tmp_path)
    assert list(ds.spec) == ["image", "file"]
    batch = ds.to_arrays()
    assert batch["image"].shape == (len(cases), 16, 24, 3)
    for name, pixels in zip(batch["file"], batch["image"], strict=True):
        assert np.abs(pixels.astype(int) - cases[name][1]).max() <= 8, name
    assert jd.from_images(tmp_path, channels=1, kind="image")[0]["image"].shape == (16, 24, 1)


@pytest.mark.filterwarnings("error")
def test_clutter_is_passed_over_and_other_files_are_mentioned(tmp_path):
    clutter = [".DS_Store", "a/Thumbs.db", "a/._1.png", "__MACOSX/a/1.png", ".git/x.png", "README"]
    write(tmp_path, ["a/1.png", "license/2.png", *clutter])
    assert labelled(jd.from_images(tmp_path)) == {"a/1.png": "a", "license/2.png": "license"}
    with pytest.raises(jd.DataError, match="b/3.heic"):
        jd.from_images(write(tmp_path, ["b/3.heic"]))


def test_classes_make_train_and_test_agree(tmp_path):
    write(tmp_path, ["train/ant/1.png", "train/bee/1.png", "train/cow/1.png", "test/cow/1.png"])
    names = jd.from_images(tmp_path / "train").spec["label"].names
    assert jd.from_images(tmp_path / "test", classes=names)[0]["label"] == 2
    with pytest.raises(jd.DataError, match="1.png: There is no class 'bee'"):
        jd.from_images(tmp_path / "train", classes=["cow", "ant"])
    with pytest.raises(jd.DataError, match="look like splits"):
        jd.from_images(tmp_path)
    assert len(jd.from_images(tmp_path, classes=["train", "test"])) == 4


def test_classes_named_by_numbers_sort_by_value(tmp_path):
    ds = jd.from_images(write(tmp_path, [f"{n}/x.png" for n in range(12)]))
    assert ds.spec["label"].names == tuple(map(str, range(12)))


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\nc,pug\na,collie\nb.1,beagle\n",
        "a.png,collie\nb.1.jpg,beagle\nc.png,pug\n",
        "a,collie\nb.1,beagle\nc,pug\n",
        "\ufeffbreed; id\r\n\r\npug; c.png\r\ncollie; a.PNG\r\nbeagle; b.1.jpg\r\n",
        ",id,breed\n0,photos\\a.png,collie\n1,./b.1.jpg,beagle\n2,/x/photos/c.png,pug\n",
        "id,age,label\na,1,collie\nb.1,2,beagle\nc,3,pug\nc,3,pug\n",
    ],
)
def test_labels_csv_is_joined_by_name(tmp_path, text):
    write(tmp_path, ["a.png", "b.1.jpg", "c.png"])
    (tmp_path / "labels.csv").write_bytes(text.encode())
    ds = jd.from_images(tmp_path)
    assert labelled(ds) == {"a.png": "collie", "b.1.jpg": "beagle", "c.png": "pug"}
    assert_array_equal(ds.where(label="pug")[0]["image"], photo(8, 6, seed=2))
    assert "label" not in jd.from_images(tmp_path, labels=False).spec


def test_classes_that_look_alike_must_be_confirmed(tmp_path):
    labels = {"a": "Pug", "b": "pug"}
    with pytest.raises(jd.DataError, match=r"looks like 'Pug'.*classes=\['Pug', 'pug'\]"):
        jd.from_images(write(tmp_path, ["a.png", "b.png"]), labels=labels)
    assert jd.from_images(tmp_path, labels=labels, classes=["Pug", "pug"])[1]["label"] == 1


def test_a_folder_survives_tfrecords_with_its_jpegs_copied(tmp_path):
    plain = saved(photo(8, 8), "JPEG")
    folder = write(tmp_path / "in", ["a/1.png"], (8, 8))
    (folder / "a/2.jpg").write_bytes(plain)
    (folder / "a/3.jpg").write_bytes(saved(photo(8, 8), "JPEG", orientation=6))
    ds = jd.from_images(folder)
    (path,) = jd.write_tfrecords(ds, tmp_path / "out", shards=1)
    assert_array_equal(jd.from_tfrecords(path).column("image"), ds.column("image"))
    with open(path, "rb") as file:
        assert plain in file.read()


def test_numeric_ids_are_told_from_numeric_labels(tmp_path):
    write(tmp_path / "photos", ["0.png", "1.png", "2.png"])
    for text in (",label,id\n0,1,2\n1,1,0\n2,0,1\n", "2,1\n0,1\n1,0\n"):
        (tmp_path / "y.csv").write_text(text)
        ds = jd.from_images(tmp_path / "photos", labels=tmp_path / "y.csv")
        assert ds.column("label").tolist() == [1, 0, 1]


def test_labels_from_chosen_columns_or_a_mapping(tmp_path):
    write(tmp_path, ["a.png", "cafe\u0301.png"])
    (tmp_path / "y.csv").write_bytes("id,breed,sex\na,pug,m\ncaf\xe9,collie,f\n".encode())
    with pytest.raises(jd.DataError, match="columns="):
        jd.from_images(tmp_path, labels="y.csv")
    for options in (
        {"labels": "y.csv", "columns": ("id", "sex")},
        {"labels": "y.csv", "columns": (0, 2)},
        {"labels": {"a": "m", "caf\xe9.png": "f"}},
    ):
        assert list(labelled(jd.from_images(tmp_path, **options)).values()) == ["m", "f"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,x\nb.png,y\nb.jpg,y\nlost,y", "labels.csv, line 5: there is no image 'lost'"),
        ("a,x\nb.png,y", "labels.csv has no label for 'b.jpg'"),
        ("a,x\nb,y", "line 3: 'b' could be 'b.jpg' or 'b.png'"),
        ("a,x\na.png,y", "line 3: 'a.png' is labelled 'y', but 'x' at .*line 2"),
        ("a,x\nb.png,\nb.jpg,y", "line 3: the label of 'b.png' is empty"),
    ],
)
def test_labels_that_dont_pair_with_images_are_named(tmp_path, rows, message):
    write(tmp_path, ["a.png", "b.png", "b.jpg"])
    (tmp_path / "labels.csv").write_text(f"id,breed\n{rows}\n")
    with pytest.raises(jd.DataError, match=message):
        jd.from_images(tmp_path)


@pytest.mark.parametrize("cache", [False, "auto"])
@pytest.mark.parametrize("keep", [0, 0.7])
def test_a_truncated_image_is_named_when_read(tmp_path, cache, keep):
    data = saved(photo(40, 40), "JPEG")
    write(tmp_path, ["a/1.png", "b/3.png"], (40, 40))
    (tmp_path / "a/2.jpg").write_bytes(data[: int(len(data) * keep)])
    ds = jd.from_images(tmp_path, cache=cache)
    with pytest.raises(jd.DataError, match=r"2\.jpg: the (JPEG is truncated|image is empty)"):
        next(ds.stream(3))
    assert next(ds.where(label="b").stream(2))["image"].shape == (2, 40, 40, 3)


@pytest.mark.parametrize("odd", ["000.png", "001.png"], ids=["in the sample", "outside it"])
def test_mixed_sizes_ask_for_image_size(tmp_path, odd):
    write(write(tmp_path, [f"{i:03}.png" for i in range(100)]), [odd], (5, 7))
    ds = jd.from_images(tmp_path)
    with pytest.raises(jd.DataError, match=f"{odd}.* 5x7.*image_size="):
        next(ds.stream(100))
    assert ds[int(odd[:3])]["image"].shape == (5, 7, 3)
    assert ds.map(jd.images.resize(4)).column("image").shape == (100, 4, 4, 3)
    assert next(ds.stream(100, transform=jd.images.resize(4)))["image"].shape == (100, 4, 4, 3)


def test_labels_and_names_open_no_image(tmp_path):
    ds = jd.from_images(write(tmp_path, [f"{c}/{i}.png" for c in "ab" for i in range(5)]))
    small = ds.map(jd.images.resize(4))
    for path in tmp_path.glob("*/*.png"):
        path.unlink()
    with pytest.raises(jd.DataError, match="0.png has been removed"):
        ds[0]
    for whole in (ds, small):
        train, _ = whole.split([0.8, 0.2], stratify="label")
        assert len(train.groups("label")[0]) == 4
        assert len(whole.column("file")) == 10


def test_state_survives_a_move_but_not_other_images(tmp_path):
    stream = jd.from_images(write(tmp_path / "here", ["a/1.png", "a/2.png", "b/3.png"])).stream(2)
    next(stream)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    moved = jd.from_images(tmp_path / "there").stream(2)
    moved.set_state(stream.get_state())
    assert_array_equal(next(moved)["image"], next(stream)["image"])
    os.rename(tmp_path / "there/a/2.png", tmp_path / "there/b/2.png")
    with pytest.raises(ValueError):
        jd.from_images(tmp_path / "there").stream(2).set_state(stream.get_state())


def test_the_cache_follows_changed_labels_and_images(tmp_path):
    write(tmp_path, ["a.png", "b.png"])
    for seed, labels in enumerate([{"a": 0, "b": 1}, {"a": 1, "b": 0}]):
        batch = jd.from_images(tmp_path, labels=labels, cache=True).to_arrays()
        assert batch["label"].tolist() == list(labels.values())
        assert_array_equal(batch["image"][seed], photo(8, 6, seed=seed))
    write(tmp_path, ["b.png"])
    assert_array_equal(
        jd.from_images(tmp_path, labels=labels, cache=True).column("image")[1], photo(8, 6)
    )


def test_wrong_folders_and_calls_say_what_to_do(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        jd.from_images(tmp_path / "absent")
    with pytest.raises(jd.DataError, match="has no images"):
        jd.from_images(tmp_path)
    write(tmp_path, ["a/1.png", "loose.png"])
    with pytest.raises(jd.DataError, match="'loose.png'.*labels=False"):
        jd.from_images(tmp_path)
    with pytest.raises(TypeError, match="classes="):
        jd.from_images(tmp_path, labels=["a"])
    with pytest.raises(FileNotFoundError, match="y.csv"):
        jd.from_images(tmp_path, labels="y.csv")
    (tmp_path / "a/gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(jd.DataError, match="gone.png"):
        jd.from_images(tmp_path, labels=False)


def test_a_link_to_a_folder_above_repeats_no_image(tmp_path):
    (write(tmp_path, ["a/1.png"]) / "a/loop").symlink_to(tmp_path)
    assert jd.from_images(tmp_path).column("file").tolist() == ["a/1.png"]


@pytest.mark.parametrize("options", [{}, {"labels": False}])
def test_splits_are_not_read_as_one(tmp_path, options):
    write(tmp_path, ["Train/1.png", "val/2.png", "extra/3.png"])
    with pytest.raises(jd.DataError, match="look like splits") as caught:
        jd.from_images(tmp_path, **options)
    assert caught.value.splits == {"train": str(tmp_path / "Train"), "val": str(tmp_path / "val")}


def test_a_table_may_choose_one_split(tmp_path):
    write(tmp_path, ["train/1.png", "train/2.png", "test/3.png"])
    (tmp_path / "labels.csv").write_text("id,label\n1,a\n2,b\n")
    assert len(jd.from_images(tmp_path, unlabelled="drop")) == 2


def test_a_git_lfs_pointer_is_named(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
    (tmp_path / "1.png").write_text(pointer)
    with pytest.raises(jd.DataError, match="1.png is a Git LFS pointer"):
        jd.from_images(tmp_path)


def test_overlap_is_counted_by_file(tmp_path):
    write(tmp_path, ["a/1.png", "a/2.png", "b/3.png"])
    whole, a, b = (jd.from_images(tmp_path / part)._view for part in ("", "a", "b"))
    assert (shared_rows(whole, a), shared_rows(whole, b), shared_rows(a, b)) == (2, 1, 0)


@pytest.mark.parametrize("labels", [(3, 1), (3.0, 1.0)])
def test_numbers_in_a_table_or_mapping_keep_their_value_as_ids(tmp_path, labels):
    write(tmp_path, ["a.png", "b.png"])
    (tmp_path / "labels.csv").write_text("id,label\na,{}\nb,{}\n".format(*labels))
    table = jd.from_csv(tmp_path / "labels.csv", label="label")
    for given in (None, dict(zip("ab", labels, strict=True))):
        ds = jd.from_images(tmp_path, labels=given)
        assert ds.column("label").tolist() == [3, 1]
        assert ds.spec["label"] == table.spec["label"]


@pytest.mark.parametrize("stray", ["n/a", "NaN", "#DIV/0!", "about 3", "inf"])
def test_a_stray_cell_among_class_numbers_does_not_renumber_them(tmp_path, stray):
    write(tmp_path, [f"{name}.png" for name in "abcde"])
    (tmp_path / "labels.csv").write_text(f"id,label\ne,10\nd,{stray}\nc,2\nb,1\na,2\n", "utf-8")
    with pytest.raises(jd.DataError, match=r"labels\.csv, line 3.*classes="):
        jd.from_images(tmp_path)
    confirmed = jd.from_images(tmp_path, classes=["1", "2", "10", stray])
    assert confirmed.column("label").tolist() == [1, 0, 1, 3, 2]


def test_class_numbers_may_have_decimal_commas_and_names_may_look_missing(tmp_path):
    write(tmp_path, ["a.png", "b.png"])
    (tmp_path / "labels.csv").write_text("id;label\na;10,0\nb;2,0\n")
    assert jd.from_images(tmp_path).column("label").tolist() == [10, 2]
    named = jd.from_images(tmp_path, labels={"a": "none", "b": "mild"})
    assert labelled(named) == {"a.png": "none", "b.png": "mild"}


def test_fractions_and_lists_are_not_made_into_class_names(tmp_path):
    write(tmp_path, ["a.png", "b.png"])
    with pytest.raises(jd.DataError, match=r"labels\['b'\].*'0\.25' is no class"):
        jd.from_images(tmp_path, labels={"a": 1, "b": 0.25})
    with pytest.raises(TypeError, match="one class"):
        jd.from_images(tmp_path, labels={"a": ["cat"], "b": ["cat", "dog"]})


def test_a_picture_of_sixteen_greys_is_not_taken_for_a_mask(tmp_path):
    from PIL import Image

    greys = 17 * np.random.default_rng(0).integers(0, 16, (16, 16), np.uint8)
    Image.fromarray(greys).save(tmp_path / "a.png")
    assert len(np.unique(jd.from_images(tmp_path, image_size=11)[0]["image"])) > 16
