"""What the device's operations do about the fields beside the images, and beside the tokens."""

import functools

import jax
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).integers(1, 200, (4, 4, 4, 1), np.uint8)
MOVING = {
    "flip": pp.random_flip,
    "crop": functools.partial(pp.random_crop, 3),
    "resized": functools.partial(pp.random_resized_crop, 4),
    "rand_augment": pp.rand_augment,
    "mixup": functools.partial(pp.mixup, 4),
    "cutmix": functools.partial(pp.cutmix, 4),
}


@pytest.mark.parametrize("make", MOVING.values(), ids=MOVING)
def test_masks_and_boxes_are_left_behind_only_on_request(make):
    def trace(operation, **more):
        plain = {"X": X, "image": X, "y": np.eye(4), "pose": np.ones((4, 2, 2)), "box": np.ones(4)}
        return jax.eval_shape(operation, plain | more, jax.random.key(0))

    for name, value in [("clean", X), ("mask", X[:, ::2, ::2, 0]), ("bbox", np.ones((4, 4)))]:
        with pytest.raises(ValueError, match=rf"'{name}'.*(masks|boxes)=\(\)"):
            trace(make(), **{name: value})
    trace(make())
    trace(make(masks=(), boxes=()), clean=X, bbox=np.ones((4, 4)))


def test_a_label_map_follows_a_crop_and_has_no_label_on_the_padding():
    batch, key = {"X": X, "y": X[..., 0].astype("int32")}, jax.random.key(0)
    with pytest.raises(ValueError, match="masks='y'"):
        pp.random_flip()(batch, key)
    both = pp.chain(pp.random_flip(masks="y"), pp.random_crop(4, padding=2, masks="y"))
    moved = jax.device_get(jax.jit(both)(batch, key))
    pixels = moved["X"][..., 0].astype(int)
    np.testing.assert_array_equal(moved["y"], np.where(pixels > 0, pixels, -1))
    assert moved["y"].min() == -1


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
def test_an_operation_given_to_a_stream_points_to_preprocess(argument):
    rows = jd.from_arrays({"X": X, "y": np.arange(4)})
    others = [pp.dequantize(), pp.color_jitter(1), pp.random_erasing(), pp.reshape(-1)]
    for operation in [*(make() for make in MOVING.values()), *others, pp.standardize_per_image()]:
        with pytest.raises(TypeError, match="preprocess="):
            rows.stream(2, **{argument: operation}).at(0)


CHATS = {
    "input_ids": [[7, 8, 0, 3], [5, 0, 1]],
    "attention_mask": [[1, 1, 1, 1], [1, 1, 1]],
    "labels": [[-100, -100, 0, 3], [5, 0, 1]],
}
LAYOUTS = {
    "packed": lambda ds: ds.pack(dict.fromkeys(CHATS, 8)).to_arrays(),
    "right": lambda ds: ds.pad(dict.fromkeys(CHATS, 8), value=9).to_arrays(),
    "left": lambda ds: ds.pad(dict.fromkeys(CHATS, 8), side="left").to_arrays(),
    "buckets": lambda ds: next(iter(ds.batches(2, buckets={name: [8] for name in CHATS}))),
}


@pytest.mark.parametrize("mask", [None, "labels"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hugging_face_labels_choose_the_targets_even_in_a_row_without_minus_100(layout, mask):
    made = jax.jit(pp.next_token("input_ids", mask=mask))(LAYOUTS[layout](jd.from_arrays(CHATS)))
    x, y = np.asarray(made["X"]), np.asarray(made["y"])
    assert sorted(zip(x[y != -1], y[y != -1], strict=True)) == [(0, 1), (0, 3), (5, 0), (8, 0)]


def test_an_attention_mask_marks_the_padding_of_its_own_tokens():
    ids, mask = np.array([[7, 8, 0, 0], [0, 0, 5, 6]]), np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
    expected = [[8, -1, -1, -1], [-1, -1, 6, -1]]
    for field, name in [("tokens", ""), ("input_ids", ""), ("chosen_input_ids", "chosen_")]:
        batch = {field: ids, f"{name}attention_mask": mask}
        assert pp.next_token(field)(batch)["y"].tolist() == expected
    pair = {"input_ids": ids, "attention_mask": mask, "answer": ids + 1}
    assert pp.next_token("answer")(pair)["y"].tolist() == [[9, 1, 1, -1], [1, 6, 7, -1]]


def test_labels_that_are_not_the_tokens_raise_unless_they_are_plainly_something_else():
    tokens = {"tokens": np.array([[7, 8, 9]])}
    with pytest.raises(ValueError, match="'labels' holds -100.*unshifted"):
        pp.next_token()(tokens | {"labels": np.array([[-100, 9, -100]])})
    with pytest.raises(ValueError, match="unshifted"):
        pp.next_token(mask="labels")(tokens | {"labels": np.array([[8, 9, 0]])})
    for tags in ([[0, 0, 2]], [0]):
        assert pp.next_token()(tokens | {"labels": np.array(tags)})["y"].tolist() == [[8, 9, -1]]


@pytest.mark.parametrize(
    "name", ["cross_entropy", "binary_cross_entropy", "squared_error", "token_cross_entropy"]
)
def test_every_loss_hands_on_the_segments_of_packed_rows(name):
    loss, given = getattr(losses, name), []

    def model(x, segment_ids, positions):
        given.append([segment_ids.tolist(), positions.tolist()])
        return np.zeros((1, 3, 2) if name in ("cross_entropy", "token_cross_entropy") else (1, 3))

    packed = jd.from_arrays({"ids": [[1, 0], [1]]}).pack({"ids": 3}).to_arrays()
    renamed = pp.rename({"ids": "X"})(packed) | {"y": packed["ids"]}
    for batch in (pp.next_token("ids")(packed), renamed):
        loss(model, batch)
        with pytest.raises(TypeError, match="rows are packed"):
            loss(lambda x: x, batch)
    assert given == [[[[1, 1, 2]], [[0, 1, 0]]]] * 2


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.token_cross_entropy])
def test_minus_100_is_no_label(loss):
    batch = {"X": np.log([[[0.5, 0.5], [0.25, 0.75]]]), "y": np.array([[-100, 1]])}
    np.testing.assert_allclose(loss(lambda x: x, batch)[0], [-np.log(0.75)], rtol=1e-6)
