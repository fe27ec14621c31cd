"""COCO's annotations, against pycocotools."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

import jaxdata as jd

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture
def coco(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    for shade, (name, size) in enumerate(
        {"b": (40, 20), "a": (30, 36), "unlisted": (9, 9)}.items()
    ):
        Image.new("L", size, shade).save(f"pictures/{name}.png")
    noise = np.asfortranarray(np.random.default_rng(0).integers(0, 2, (20, 40), np.uint8))
    segmentations = [
        [[2, 3, 30.5, 4, 20, 18.2], [33, 1, 39, 1, 39, 9, 33, 9]],
        {"size": [20, 40], "counts": [0, 25, 700, 0, 5, 70]},
        {"size": [20, 40], "counts": rle.encode(noise)["counts"].decode()},
    ]
    boxes = [[10, 5, 20, 10], [-0.4, 0, 40.9, 20.01], [0, 0, 0, 0]]
    return {
        "images": [
            {"id": 9, "file_name": "b.png", "height": 20, "width": 40},
            {"id": 4, "file_name": "a.png", "height": 36, "width": 30},
        ],
        "categories": [{"id": 90, "name": "brush"}, {"id": 1, "name": "person"}],
        "annotations": [
            {"id": i, "image_id": 9, "category_id": [90, 1, 90][i], "iscrowd": i % 2}
            | {"bbox": boxes[i], "segmentation": segmentations[i]}
            for i in range(3)
        ],
    }


def load(coco, **options):
    Path("instances.json").write_text(json.dumps(coco))
    return jd.from_coco("instances.json", "pictures", **options)


def test_images_come_in_the_order_of_the_file_with_their_objects(coco):
    ds = pickle.loads(pickle.dumps(load(coco)))
    first, second = ds
    assert ds.spec["labels"].names == ("person", "brush")
    assert ds.column("id").tolist() == [9, 4] and second["image"].max() == 1
    assert (first["labels"].tolist(), first["crowd"].tolist()) == ([1, 0, 1], [False, True, False])
    assert first["boxes"].tolist() == [[0.25, 0.25, 0.75, 0.75], [0, 0, 1, 1], [0, 0, 0, 0]]
    assert (second["boxes"].shape, second["labels"].shape) == ((0, 4), (0,))


@pytest.mark.parametrize("cache", [False, True])
def test_polygons_and_both_kinds_of_rle_give_the_masks_of_pycocotools(coco, cache):
    ds = pickle.loads(pickle.dumps(load(coco, masks=True, cache=cache)))
    api = COCO("instances.json")
    expected = np.stack([api.annToMask(each) for each in api.imgToAnns[9]])[..., None]
    first, second = next(ds.select("masks").stream(2, shuffle=False))["masks"]
    np.testing.assert_array_equal(first, expected, strict=True)
    assert second.shape == (0, 36, 30, 1)
    doubled = load(coco, masks=True, image_size=(40, 80), cache=cache)
    masks = next(doubled.stream(2, shuffle=False))["masks"][0]
    np.testing.assert_array_equal(masks, expected.repeat(2, 1).repeat(2, 2))


def test_a_crop_takes_the_labels_and_masks_of_the_boxes_that_it_drops(coco):
    coco["annotations"][2]["bbox"] = [0, 0, 5, 5]
    ds = load(coco, masks=True)
    cropped = ds.map(jd.images.center_crop(20))[0]
    assert cropped["labels"].tolist() == [1, 0]
    np.testing.assert_allclose(cropped["boxes"][0], [0.25, 0, 0.75, 1])
    np.testing.assert_array_equal(cropped["masks"], ds[0]["masks"][:2, :, 10:30])


def test_changed_annotations_are_seen_by_the_cache_and_refused_by_a_state(coco):
    stream = load(coco, image_size=8).stream(2, shuffle=False)
    assert next(stream)["labels"][0][0] == 1
    coco["annotations"][0]["category_id"] = 1
    changed = load(coco, image_size=8).stream(2, shuffle=False)
    assert next(changed)["labels"][0][0] == 0
    with pytest.raises(ValueError, match="another stream"):
        changed.set_state(stream.get_state())


@pytest.mark.parametrize(
    ("part", "change", "said"),
    [
        ("annotations", {"image_id": 5}, r"annotations\[1\] has the image_id 5"),
        ("annotations", {"category_id": 2}, r"annotations\[1\].*category_id 2"),
        ("annotations", {"bbox": [30, 0, 13, 5]}, r"annotations\[1\].*outside b\.png"),
        ("annotations", {"bbox": [30, 0, -3, 5]}, r"annotations\[1\].*outside b\.png"),
        ("annotations", {"bbox": [1, 2]}, r"length 4.*annotations\[1\]\.bbox"),
        ("images", {"file_name": "gone.png"}, "no image 'gone.png'"),
        ("images", {"id": 9}, "an id of its own"),
    ],
)
def test_annotations_that_do_not_fit_their_images_raise_on_loading(coco, part, change, said):
    coco[part][1] |= change
    with pytest.raises(jd.DataError, match=rf"instances\.json: .*{said}"):
        load(coco)


@pytest.mark.parametrize(
    ("segmentation", "said"),
    [
        ([], "no polygon"),
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
        ({"size": [20, 40], "counts": [3, 4]}, "don't add up"),
        ({"size": [20, 40], "counts": "34"}, "don't add up"),
        ({"size": [20, 40], "counts": [3, 4000]}, "Invalid RLE"),
        ({"size": [99999, 99999], "counts": "34"}, "size"),
    ],
)
def test_a_mask_that_cannot_be_drawn_raises(coco, segmentation, said):
    coco["annotations"][1]["segmentation"] = segmentation
    assert len(load(coco)[0]["boxes"]) == 3
    with pytest.raises(jd.DataError, match=rf"instances\.json, the masks of b\.png: .*{said}"):
        load(coco, masks=True)[0]


def test_a_picture_of_another_size_than_declared_raises(coco):
    coco["images"][0] |= {"height": 10**5, "width": 10**5}
    ds = load(coco, masks=True)
    with pytest.raises(jd.DataError, match=r"b\.png: .*\(20, 40\).*instances\.json"):
        ds.select("image")[0]
    with pytest.raises(jd.DataError, match="over 2 GiB"):
        ds.select("masks")[0]


@pytest.mark.parametrize("cache", [False, True])
def test_masks_follow_a_crop_after_a_trip_through_records(coco, cache):
    ds, crop = load(coco, masks=True), jd.images.center_crop(8, resize=10)
    jd.write_tfrecords(ds, "records/coco")
    copied = jd.from_tfrecords("records", cache=cache).map(crop)
    for got, expected in zip(copied, ds.map(crop), strict=True):
        np.testing.assert_array_equal(got["masks"], expected["masks"], strict=True)


def test_masks_that_were_padded_at_their_sides_are_not_stretched_apart_from_the_picture(coco):
    padded = load(coco, masks=True).pad({"masks": (3, 50, 50)})
    with pytest.raises(ValueError, match="'masks' is 50x50.*image_size="):
        padded.map(jd.images.resize(16))


def test_boxes_given_as_shares_of_the_picture_are_refused(coco):
    for each in coco["annotations"]:
        each["bbox"] = [0.1, 0.2, 0.5, 0.5]
    with pytest.raises(jd.DataError, match=r"instances\.json: its boxes run from 0 to 1"):
        load(coco)
