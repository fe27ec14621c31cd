"""Boxes follow the image transforms, and take their group's entries with them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdata as jd
from jaxdata import images

HEIGHT, WIDTH = 40, 64
BOXES = jd.Field((None, 4), "float32", kind="box")
LABELS = jd.Field((None,), "int32", names="abcdefgh")
MASKS = jd.Field((None, None, None, 1), "uint8", kind="mask")


def scene(seed):
    """An image whose pixels say where they are, and boxes on whole pixels, each with a mask."""
    rng, count = np.random.default_rng(seed), seed % 7
    starts = rng.integers(0, (HEIGHT - 4, WIDTH - 4), (count, 2))
    corners = np.hstack([starts, np.minimum(starts + rng.integers(2, 24, (count, 2)), (40, 64))])
    masks = np.zeros((count, HEIGHT, WIDTH, 1), np.uint8)
    for mask, (top, left, bottom, right) in zip(masks, corners, strict=True):
        mask[top:bottom, left:right] = 1
    return {
        "image": np.dstack([*np.mgrid[:HEIGHT, :WIDTH], np.zeros((HEIGHT, WIDTH))]).astype("uint8"),
        "boxes": np.float32(corners / [HEIGHT, WIDTH, HEIGHT, WIDTH]),
        "labels": np.arange(count, dtype=np.int32),
        "masks": masks,
        "id": seed,
    }


def scenes(*fields):
    spec = {"boxes": BOXES, "labels": LABELS, "masks": MASKS}
    ds = jd.Dataset([scene(i) for i in range(14)], spec=spec)
    return ds.select(*fields) if fields else ds


def first_batch(ds, transform, size=14, **options):
    return ds.stream(size, shuffle=False, transform=transform, **options).at(0)


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return pytest.importorskip("albumentations")


@pytest.mark.slow
@pytest.mark.parametrize("min_visibility", [0.0, 0.41])
@pytest.mark.parametrize("name", ["random_crop", "random_resized_crop", "center_crop"])
def test_boxes_equal_albumentations(albumentations, name, min_visibility):
    options = {"resize": 30} if name == "center_crop" else {"flip": True}
    size = (80, 128) if name == "random_resized_crop" else (20, 26)
    # As a mask, the image keeps its coordinates, and so tells where it was cut.
    crop = getattr(images, name)(size, masks="image", min_visibility=min_visibility, **options)
    batch, dropped = first_batch(scenes("image", "boxes", "labels"), crop, 56), 0
    for i, pixels in enumerate(batch["image"].astype(int)):
        (top, left, _), (bottom, right, _) = pixels.min((0, 1)), pixels.max((0, 1)) + 1
        steps = [albumentations.Crop(left, top, right, bottom), albumentations.Resize(*size)]
        if name == "center_crop":
            steps = [albumentations.SmallestMaxSize(30), albumentations.CenterCrop(*size)]
        if pixels[0, 0, 1] > pixels[0, -1, 1]:
            steps.append(albumentations.HorizontalFlip(p=1))
        # Below a thousandth of a pixel, it keeps what rounding leaves of a box beside the crop.
        rules = {"min_visibility": min_visibility, "min_area": 1e-3}
        given, rules = scene(i % 14), albumentations.BboxParams("albumentations", ["ids"], **rules)
        want = albumentations.Compose(steps, rules)(
            image=given["image"], bboxes=given["boxes"][:, [1, 0, 3, 2]], ids=given["labels"]
        )
        assert batch["labels"][i].tolist() == list(want["ids"])
        want = np.reshape(want["bboxes"], (-1, 4))[:, [1, 0, 3, 2]]
        assert_allclose(batch["boxes"][i], want, atol=1e-5)
        dropped += len(given["boxes"]) - len(want)
    assert dropped > 10


def test_each_box_stays_around_its_mask_through_a_chain():
    chain = images.chain(images.resize_shorter(80), images.random_crop(48, flip=True))
    batch = first_batch(scenes(), chain)
    assert 5 < sum(map(len, batch["boxes"])) < 42 and batch["id"].tolist() == [*range(14)]
    for boxes, masks in zip(batch["boxes"], batch["masks"], strict=True):
        assert masks.shape[1:] == (48, 48, 1)
        for box, mask in zip(boxes, masks, strict=True):
            where = np.argwhere(mask[..., 0])
            assert_allclose(box * 48, [*where.min(0), *where.max(0) + 1], atol=1e-3)


@pytest.mark.parametrize(
    ("layout", "given", "cropped", "stretched"),
    [
        ("XYXY", [20, 4, 36, 16], [0, 0, 12, 4], [10, 1, 18, 4]),
        ("YXYX", [4, 20, 16, 36], [0, 0, 4, 12], [1, 10, 4, 18]),
        ("XYWH", [20, 4, 16, 12], [0, 0, 12, 4], [10, 1, 8, 3]),
        ("REL_XYXY", [0.25, 0.1, 0.5, 0.4], [0, 0, 0.5, 0.25], [0.25, 0.1, 0.5, 0.4]),
    ],
)
def test_boxes_keep_their_format(layout, given, cropped, stretched):
    box = jd.Field((4,), np.array(given).dtype, kind="box", box_format=layout)
    ds = jd.Dataset([{"image": scene(0)["image"], "where": given}], spec={"where": box})
    for transform, want in [
        (images.center_crop(16), cropped),
        (images.resize((10, 32)), stretched),
    ]:
        moved = ds.map(transform)
        assert moved.spec["where"] == box
        assert_allclose(moved[0]["where"], want)


def test_only_the_fields_of_a_box_s_own_group_lose_entries():
    row = {
        "image": scene(0)["image"],
        "labels": [7, 8],
        "objects/bbox": np.float32([[0, 0, 0.1, 0.1], [0, 0, 1, 1]]),
        "objects/name": ["corner", "all"],
    }
    spec = {"labels": LABELS, "objects/bbox": BOXES, "objects/name": jd.Field((None,), str)}
    got = jd.Dataset([row], spec=spec).map(images.center_crop(8))[0]
    assert (got["labels"].tolist(), got["objects/name"].tolist()) == ([7, 8], ["all"])


def test_another_list_beside_the_boxes_raises_until_the_group_is_named():
    example = scene(3) | {"tokens": np.arange(5)}
    with pytest.raises(ValueError, match=r"'tokens'.*boxes=\{'boxes': \['labels'\]\}"):
        images.center_crop(8, masks="masks", boxes="boxes")(example)
    got = images.center_crop(8, masks="masks", boxes={"boxes": ["labels", "masks"]})(example)
    assert (
        len(got["tokens"]) == 5 and len(got["boxes"]) == len(got["labels"]) == len(got["masks"]) < 3
    )


def test_masks_without_a_channel_axis_go_with_their_boxes():
    example, crop = scene(6), images.center_crop(20, masks="masks", boxes="boxes")
    flat = crop(example | {"masks": example["masks"][..., 0]})
    assert_array_equal(flat["masks"], crop(example)["masks"][..., 0])


@pytest.mark.parametrize("value", [None, {"labels": 99}])
def test_padding_before_a_crop_equals_padding_after_it(value):
    ds, crop = scenes("image", "boxes", "labels"), images.center_crop(20)
    lengths = {"boxes": 6, "labels": 6}
    want = ds.map(crop).pad(lengths, value=value).to_arrays()
    assert ds.map(crop).spec["labels"] == LABELS and ds.map(crop).spec["boxes"] == BOXES
    assert (want["boxes_length"] < np.arange(14) % 7).any()
    for padded in (ds.pad(lengths, value=value), ds.pad(lengths, value=value).cache()):
        np.testing.assert_equal(first_batch(padded, crop), want)
        np.testing.assert_equal(padded.map(crop).to_arrays(), want)
    if value is None:
        np.testing.assert_equal(first_batch(ds, crop, buckets={n: [6] for n in lengths}), want)
        with pytest.raises(ValueError, match='side="right"'):
            first_batch(ds.pad(lengths, side="left"), crop)


def test_bucketed_masks_are_cropped_and_padded_again():
    masks = jd.Field((None, HEIGHT, WIDTH, 1), "uint8", kind="mask")
    ds = scenes().map(lambda example: example, spec={"masks": masks})
    crop, lengths = images.center_crop(20), dict.fromkeys(["boxes", "labels", "masks"], 6)
    got = first_batch(ds, crop, buckets={name: [6] for name in lengths})
    np.testing.assert_equal(got, ds.map(crop).pad(lengths).to_arrays())


def test_boxes_and_their_masks_stay_ragged_even_in_a_batch_of_one():
    batch = first_batch(scenes()[3:], images.random_crop(30), 1)
    assert {batch[name].shape for name in ("boxes", "labels", "masks")} == {(1,)}
    assert scenes()[[3, 3]].map(images.center_crop(40)).spec["masks"].shape == (None, 40, 40, 1)


def test_boxes_of_a_clip_keep_their_places():
    clip = {
        "video": np.zeros((2, 8, 8, 3), np.uint8),
        "boxes": np.float32([[0, 0, 0.1, 0.1], [0, 0, 1, 1]]),
    }
    got = jd.Dataset([clip], spec={"boxes": BOXES}).map(images.center_crop(4))[0]
    assert got["video"].shape == (2, 4, 4, 3)
    assert got["boxes"].tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


def test_boxes_beside_two_pictures_follow_neither_unasked():
    row = {"left": scene(0)["image"], "right": scene(0)["image"][:9], "where": scene(2)["boxes"]}
    with pytest.raises(ValueError, match="boxes='where'"):
        jd.Dataset([row], spec={"where": BOXES}).map(images.center_crop(8, field="right"))


def test_a_random_crop_reaches_every_place_equally():
    ds = scenes("image")
    pixels = first_batch(ds, images.random_crop((38, 61)), 2400)["image"]
    assert_array_equal(
        pixels - pixels[:, :1, :1], np.broadcast_to(ds[0]["image"][:38, :61], pixels.shape)
    )
    counts = np.unique(pixels[:, 0, 0], axis=0, return_counts=True)[1]
    assert len(counts) == 3 * 4 and counts.min() > 150


def test_wrong_calls_say_what_to_do():
    with pytest.raises(ValueError, match="resize_shorter"):
        first_batch(scenes("image"), images.random_crop(41))
    with pytest.raises(TypeError, match="random_crop needs.*transform="):
        scenes("image").map(images.random_crop(4))
    with pytest.raises(ValueError, match="no field 'bbox'"):
        first_batch(scenes("image"), images.random_crop(4, boxes="bbox"))
    with pytest.raises(ValueError, match="min_visibility"):
        images.random_crop(4, min_visibility=30)


def test_a_function_may_change_the_length_of_a_field_whose_length_varies():
    def large_only(example, rng):
        kept = example["labels"] > 3
        return {"boxes": list(example["boxes"][kept]), "masks": example["masks"][kept]}

    batch = first_batch(scenes(), large_only, 7)
    assert [each.shape for each in batch["boxes"]] == [(0, 4)] * 5 + [(1, 4), (2, 4)]
    assert [len(each) for each in batch["masks"]] == [0] * 5 + [1, 2]
    assert {each.dtype.name for each in batch["boxes"]} == {"float32"}
    padded = first_batch(scenes(), lambda example, rng: {"labels": np.resize(example["labels"], 3)})
    assert padded["labels"].shape == (14, 3)


@pytest.mark.parametrize("layout", ["xywh", "CXCYWH"])
def test_boxes_of_an_unknown_format_are_not_moved_by_a_guess(layout):
    rows = jd.from_arrays({"image": np.zeros((1, 8, 8, 3), "uint8"), "b": [[[4.0, 4, 2, 2]]]})
    rows = rows.map(dict, spec={"b": jd.Field((1, 4), "float64", kind="box", box_format=layout)})
    with pytest.raises(ValueError, match=f"no box_format '{layout}'.*'XYWH'"):
        rows.map(jd.images.center_crop(4))
