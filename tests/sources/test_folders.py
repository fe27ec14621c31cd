"""Metadata columns, masks, and files chosen by a glob or a list."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._io.overlap import shared_rows


@pytest.fixture(autouse=True)
def pets(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    for shade, name in enumerate(["cat/1.png", "cat/2.png", "dog/1.png"]):
        save(f"pets/{name}", np.full((4, 6, 3), shade, np.uint8))


def save(path, pixels, palette=False, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(path, **options)


def columns(ds, *names):
    return [[np.asarray(value).tolist() for value in ds.column(name)] for name in names]


def test_the_other_columns_of_metadata_csv_are_fields_in_the_order_of_the_files():
    Path("pets/metadata.csv").write_text(
        "age,file_name,text,class\n9,dog/1.png,a dog,old\n1,cat/1.png,a cat,young\n"
        '2,cat/2.png,"two, cats",old\n'
    )
    ds = jd.from_images("pets")
    assert list(ds.spec) == ["image", "label", "file", "age", "text"]
    assert columns(ds, "label", "age", "text") == [
        [1, 0, 0],
        [1, 2, 9],
        ["a cat", "two, cats", "a dog"],
    ]
    assert pickle.loads(pickle.dumps(ds.where(age=9)))[0]["image"].max() == 2


def test_a_file_that_metadata_jsonl_does_not_list_has_empty_values():
    rows = [
        {"file_name": "dog/1.png", "text": "a dog", "age": 9, "objects": {"ids": [1, 2]}},
        {"file_name": "cat/1.png", "text": "a cat", "age": None, "objects": {"ids": [3]}},
        {"file_name": "dog/2.png", "text": "none", "age": 0, "objects": {"ids": []}},
    ]
    Path("pets/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ds = jd.from_images("pets")
    assert columns(ds, "text", "objects/ids") == [["a cat", "", "a dog"], [[3], [], [1, 2]]]
    np.testing.assert_equal(ds.column("age"), [np.nan, np.nan, 9])


@pytest.mark.parametrize("above", ["sep=,\n", "Our pets,,\n\n"])
def test_lines_above_the_header_of_metadata_do_not_hide_its_labels(above):
    rows = "file_name,label,age\ncat/1.png,b,1\ncat/2.png,a,2\ndog/1.png,b,9\n"
    Path("pets/metadata.csv").write_text(above + rows)
    assert columns(jd.from_images("pets"), "label", "age") == [[1, 0, 1], [1, 2, 9]]


def test_the_classes_of_objects_in_metadata_are_not_the_label_of_the_file():
    files = ["cat/1.png", "cat/2.png", "dog/1.png"]
    rows = [{"file_name": name, "objects": {"category": [i]}} for i, name in enumerate(files)]
    Path("pets/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ds = jd.from_images("pets")
    assert columns(ds, "label", "objects/category") == [[0, 0, 1], [[0], [1], [2]]]


def test_two_rows_of_metadata_for_a_file_raise_unless_its_columns_are_left_out():
    Path("pets/metadata.csv").write_text("file_name,text\ncat/1.png,a\ncat/1.png,b\n")
    with pytest.raises(jd.DataError, match=r"metadata\.csv.*'cat/1.png' has a row.*fields="):
        jd.from_images("pets")
    assert len(jd.from_images("pets", fields=["image", "label"])) == 3


def test_notes_without_a_file_name_column_that_cannot_be_joined_give_no_fields():
    Path("pets/metadata.csv").write_text("image_id,finding\ncat/1,spot\ncat/1,scar\n")
    assert list(jd.from_images("pets").spec) == ["image", "label", "file"]


def test_changed_metadata_is_seen_by_caches_and_refused_by_states():
    states = []
    for age in (1, 2):
        Path("pets/metadata.csv").write_text(f"file_name,age\ncat/1.png,{age}\n")
        ds = jd.from_images("pets", cache=True)
        for each in (ds, ds.cache(), ds.cache("kept")):
            assert next(each.stream(1, shuffle=False))["age"] == age
        states.append(ds.stream(1).get_state())
    with pytest.raises(ValueError, match="another stream"):
        ds.stream(1).set_state(states[0])


def test_a_state_from_before_metadata_gave_fields_resumes():
    before = jd.from_images("pets").stream(2, seed=3)
    next(before)
    state = before.get_state()
    Path("pets/metadata.csv").write_text("file_name,age\ncat/1.png,1\n")
    after = jd.from_images("pets").stream(2, seed=3)
    after.set_state(state)
    assert next(after)["file"].tolist() == next(before)["file"].tolist()


def test_a_glob_a_list_and_a_file_choose_from_the_folder_that_they_share():
    assert columns(jd.from_images("pets/*/1.png"), "file", "label") == [
        ["cat/1.png", "dog/1.png"],
        [0, 1],
    ]
    listed = jd.from_images(["pets/dog/1.png", Path("pets/cat/2.png")])
    assert [(row["image"].max(), row["label"]) for row in listed] == [(2, 1), (1, 0)]
    assert list(jd.from_images("pets/cat/2.png").spec) == ["image", "file"]
    assert shared_rows(listed._view, jd.from_images("pets")._view) == 2


def test_rows_of_a_table_for_files_that_were_not_chosen_are_passed_over():
    Path("pets/metadata.csv").write_text(
        "file_name,label,age\ndog/1.png,a,9\ncat/1.png,c,1\ncat/2.png,b,2\ndog/2.png,a,7\n"
    )
    ds = jd.from_images(["pets/cat/2.png", "pets/dog/1.png"], columns=("file_name", "label"))
    assert columns(ds, "label", "age") == [[1, 0], [2, 9]]
    assert ds.spec["label"].names == ("a", "b", "c")


@pytest.fixture
def ids():
    ids = np.random.default_rng(0).choice(np.uint8([0, 3, 255]), (3, 4, 6))
    for each, name in zip(ids, ["cat/1.png", "cat/2_mask.png", "dog/1.bmp"], strict=True):
        save(f"masks/{name}", each, palette=name.endswith("png"))
    return ids[..., None]


@pytest.mark.parametrize("cache", [False, True])
def test_masks_are_paired_by_name_and_palettes_give_their_indices(ids, cache):
    ds = jd.from_images("pets", masks="masks", cache=cache)
    assert ds.spec["mask"] == jd.Field((4, 6, 1), "uint8", kind="mask")
    np.testing.assert_array_equal(next(ds.stream(3, shuffle=False))["mask"], ids)
    large = jd.from_images("pets", masks="masks", image_size=(8, 12), cache=cache)
    np.testing.assert_array_equal(large.column("mask"), ids.repeat(2, 1).repeat(2, 2))
    save("masks/cat/1.png", np.ones((4, 6), np.uint8))
    assert (jd.from_images("pets", masks="masks", cache=cache).column("mask")[0] == 1).all()


def test_masks_of_16_bits_keep_their_ids():
    save("masks/1.png", np.full((4, 6), 300, np.uint16))
    assert jd.from_images("pets/dog", masks="masks")[0]["mask"].max() == 300


def test_a_missing_mask_is_not_taken_from_another_folder(ids):
    Path("masks/cat/1.png").unlink()
    with pytest.raises(jd.DataError, match=r"pets/cat/1\.png: it needs one mask"):
        jd.from_images("pets", masks="masks")


@pytest.mark.parametrize("size", [None, 8])
def test_a_mask_of_another_size_raises_with_both_files(ids, size):
    save("masks/dog/1.bmp", np.zeros((8, 12), np.uint8))
    with pytest.raises(jd.DataError, match=r"dog/1\.bmp: .*\(8, 12\).*\(4, 6\) in .*dog/1\.png"):
        jd.from_images("pets", masks="masks", image_size=size)[2]
