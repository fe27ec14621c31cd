import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import stats

from jaxdata import preprocess as pp

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), np.uint8)
LABELS = np.array([0, 1, 2, -1, 2, 1, 0, 0])


def noise(key, shape=(256, 1024)):
    return np.asarray(pp.dequantize(levels=1)({"X": np.zeros(shape, np.uint8)}, key)["X"], float)


def assert_independent(a, b):
    a, b = a.ravel(), b.ravel()
    assert abs(np.corrcoef(a, b)[0, 1]) < 4.5 / math.sqrt(len(a))
    assert stats.chisquare(np.histogram2d(a, b, 32, [[0, 1], [0, 1]])[0].ravel()).pvalue > 1e-4
    assert stats.chisquare(np.histogram((a - b) % 1, 1024, (0, 1))[0]).pvalue > 1e-4


def test_preprocess_batch_gives_dequantized_x_and_y():
    batch = pp.preprocess_batch({"image": IMAGES, "label": LABELS}, KEY)
    assert batch.keys() == {"X", "y"} and batch["X"].dtype == np.float32
    np.testing.assert_array_equal(np.floor(batch["X"] * 256), IMAGES)
    assert (batch["X"] != IMAGES / 256).mean() > 0.99
    np.testing.assert_array_equal(batch["y"], LABELS)


def test_preprocess_batch_without_key_or_label_only_divides():
    np.testing.assert_array_equal(pp.preprocess_batch({"image": IMAGES})["X"], IMAGES / 256)
    deep = np.array([[0, 65535]], np.uint16)
    np.testing.assert_array_equal(pp.preprocess_batch({"image": deep})["X"], deep / 65536)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        pp.rename({"X": "Z"}),
        pp.dequantize(),
        pp.rescale(),
        pp.standardize([1, 2, 3], 2),
        pp.standardize_per_image(),
        pp.one_hot(3),
        pp.reshape(-1),
        pp.stack(["y"], into="Z"),
        pp.random_crop(4, padding=1),
        pp.random_flip(),
        pp.class_weight([1, 2, 3]),
    ],
    ids=lambda op: op.__qualname__.split(".")[0],
)
def test_operations_are_pure_pass_text_through_and_agree_under_jit(op):
    numeric = {"X": IMAGES.copy(), "y": LABELS.copy()}
    batch = {**numeric, "file": np.array(list("abcdefgh"), object)}
    eager = op(batch, KEY)
    assert eager.pop("file") is batch["file"] and batch.keys() == {"X", "y", "file"}
    np.testing.assert_array_equal(batch["X"], IMAGES)
    compiled = jax.jit(op)(numeric, KEY)
    assert compiled.keys() == eager.keys()
    for name in eager:
        np.testing.assert_allclose(compiled[name], eager[name], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "levels"),
    [("float32", n) for n in (1, 2, 17, 255, 256, 1000, 65536)]
    + [("bfloat16", n) for n in (2, 17, 255, 256)]
    + [("float16", n) for n in (17, 256, 2047, 2048)],
)
def test_dequantized_values_stay_in_their_bin_and_below_one(dtype, levels):
    x = np.concatenate([np.arange(2**17) % levels, np.full(2**20, levels - 1)])[None]
    for key in (KEY, None):
        value = pp.dequantize(levels=levels, dtype=dtype)({"X": x}, key)["X"]
        assert value.dtype == dtype
        np.testing.assert_array_equal(np.floor(np.asarray(value).astype(float) * levels), x)


def test_dequantize_without_key_gives_the_first_float_of_the_bin():
    values = np.asarray(pp.dequantize(levels=17)({"X": np.arange(17)})["X"])
    for x, (value, before) in enumerate(zip(values, np.nextafter(values, -1), strict=True)):
        assert Fraction(float(before)) < Fraction(x, 17) <= Fraction(float(value))


@pytest.mark.parametrize("levels", [17, 256])
def test_noise_is_uniform_within_a_bin(levels):
    value = pp.dequantize(levels=levels)({"X": np.full((64, 1024), 9, np.uint8)}, KEY)["X"]
    assert stats.kstest(np.asarray(value, float).ravel() * levels - 9, "uniform").pvalue > 1e-3


def test_every_bit_of_noise_is_fair():
    bits = (noise(KEY).ravel() * 2**24).astype(np.int64)
    for shift in (0, 8, 16):
        assert stats.chisquare(np.bincount(bits >> shift & 255)).pvalue > 1e-4


@pytest.mark.parametrize("lag", [1, 2, 3, 28, 784, 1024, 65536])
def test_noise_is_independent_across_pixels_and_rows(lag):
    u = noise(KEY).ravel()
    pairs = u[: len(u) // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
    assert_independent(pairs[:, 0], pairs[:, 1])


@pytest.mark.slow
def test_noise_is_independent_across_seeds_and_steps():
    assert_independent(noise(jax.random.key(0)), noise(jax.random.key(1)))
    keys = jax.vmap(lambda step: jax.random.fold_in(KEY, step))(jnp.arange(2**16))
    for series in (keys, jax.vmap(jax.random.key)(jnp.arange(2**16))):
        one = jax.vmap(lambda key: pp.dequantize(levels=1)({"X": np.zeros(2, np.uint8)}, key))
        u = np.asarray(one(series)["X"], float)
        assert_independent(u[::2], u[1::2])
        assert_independent(u[:, 0], u[:, 1])


def test_old_style_keys_give_the_same_noise():
    np.testing.assert_array_equal(noise(jax.random.PRNGKey(3)), noise(jax.random.key(3)))


@pytest.mark.slow
def test_sharding_changes_no_random_choice():
    count = math.gcd(jax.device_count(), len(IMAGES))
    op = jax.jit(pp.chain(pp.dequantize(), pp.random_crop(4, padding=1), pp.random_flip()))
    expected = op({"X": IMAGES}, KEY)["X"]
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((count,), ("rows",), (kind,), devices=jax.devices()[:count])
        sharded = jax.device_put(IMAGES, NamedSharding(mesh, PartitionSpec("rows")))
        with jax.set_mesh(mesh):
            result = np.asarray(op({"X": sharded}, KEY)["X"])
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("op", "field", "bad"),
    [
        (pp.dequantize(levels=16), "X", 16),
        (pp.dequantize(levels=17), "X", -1),
        (pp.one_hot(3), "y", 3),
        (pp.one_hot(3), "y", -2),
        (pp.one_hot(3), "y", 0.5),
        (pp.class_weight([1, 2, 3]), "y", 3),
        (pp.class_weight([1, 2, 3]), "y", -2),
    ],
)
def test_values_out_of_range_raise_eagerly_and_are_nan_under_jit(op, field, bad):
    batch = {field: np.array([1, bad])}
    with pytest.raises(ValueError, match=f"'{field}' holds {bad}"):
        op(batch)
    result = jax.jit(op)(batch)
    good, poisoned = np.asarray(result.get("_weight", result[field]))
    assert np.isfinite(good).all() and np.isnan(poisoned).all()


def test_wide_and_unsigned_labels_never_wrap():
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        pp.one_hot(3)({"y": np.array([2**32 + 1])})
    assert np.isnan(jax.jit(pp.one_hot(3))({"y": np.uint32([2**32 - 1])})["y"]).all()
    assert jax.jit(pp.one_hot(300))({"y": np.uint8([255])})["y"].argmax() == 255


def test_one_hot_of_minus_one_is_zeros():
    expected = np.eye(4)[LABELS, :3]
    np.testing.assert_array_equal(pp.one_hot(3)({"y": LABELS})["y"], expected)
    np.testing.assert_array_equal(pp.one_hot(3)({"y": LABELS[:, None]})["y"], expected)


def test_rescale_and_standardize_follow_their_formulas():
    result = pp.rescale(2 / 255, -1)({"X": IMAGES})["X"]
    np.testing.assert_allclose(result, IMAGES / 127.5 - 1, atol=1e-6)
    mean, std = IMAGES.mean((0, 1, 2)), IMAGES.std((0, 1, 2))
    result = pp.standardize(mean, std)({"X": IMAGES})["X"]
    np.testing.assert_allclose(result, (IMAGES - mean) / std, atol=1e-5)
    half = {"X": jnp.ones((2, 3), jnp.bfloat16)}
    assert pp.chain(pp.rescale(), pp.standardize(0, 1))(half)["X"].dtype == jnp.bfloat16


def test_standardize_per_image_equals_tensorflow():
    import tensorflow as tf

    images = IMAGES.copy()
    images[0], images[1], images[1, 0, 0, 0] = 7, 7, 8
    result = pp.standardize_per_image()({"X": images})["X"]
    np.testing.assert_allclose(result, tf.image.per_image_standardization(images), atol=1e-4)


def test_rename_can_swap_and_stack_keeps_its_order():
    assert pp.rename({"a": "b", "b": "a"})({"a": 1, "b": 2}) == {"b": 1, "a": 2}
    batch = {"a": np.array([1, 2]), "b": np.array([[3.5, 4], [5, 6]]), "c": np.array([True, False])}
    assert pp.stack(["c", "b", "a"])(batch)["X"].tolist() == [[1, 3.5, 4, 1], [0, 5, 6, 2]]
    np.testing.assert_array_equal(pp.reshape((2, -1))({"X": IMAGES})["X"], IMAGES.reshape(8, 2, 45))


@pytest.mark.slow
def test_random_crop_takes_every_window_equally_often_and_the_centre_without_a_key():
    image = np.arange(1, 21).reshape(4, 5, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[i : i + 4, j : j + 3].tobytes() for i in range(3) for j in range(5)]
    op, batch = pp.random_crop((4, 3), padding=1), {"X": np.stack([image] * 3000)}
    found = [windows.index(crop.tobytes()) for crop in np.asarray(op(batch, KEY)["X"], int)]
    assert stats.chisquare(np.bincount(found, minlength=15)).pvalue > 1e-3
    assert (op(batch)["X"] == image[:, 1:4]).all()


@pytest.mark.slow
@pytest.mark.parametrize("vertical", [False, True])
def test_random_flip_mirrors_half_the_examples_and_none_without_a_key(vertical):
    op, batch = pp.random_flip(vertical=vertical), {"X": np.stack([IMAGES[0]] * 1000)}
    result = np.asarray(op(batch, KEY)["X"])
    mirrored = (result == np.flip(IMAGES[0], 0 if vertical else 1)).all((1, 2, 3))
    assert 440 < mirrored.sum() < 560 and (result[~mirrored] == IMAGES[0]).all()
    np.testing.assert_array_equal(op(batch)["X"], batch["X"])


@pytest.mark.slow
def test_an_image_its_mask_and_its_video_move_together():
    batch = {"X": IMAGES, "mask": IMAGES[..., 0], "video": np.stack([IMAGES] * 2, 1)}
    op = pp.chain(pp.random_crop(3, field=list(batch)), pp.random_flip(list(batch)))
    result = jax.jit(op)(batch, KEY)
    np.testing.assert_array_equal(result["mask"], result["X"][..., 0])
    np.testing.assert_array_equal(result["video"][:, 1], result["X"])


def test_class_weight_multiplies_into_weight_for_every_form_of_label():
    op, expected = pp.class_weight([1, 2, 5]), np.array([1, 2, 5, 0, 5, 2, 1, 1])
    for labels in (LABELS, LABELS[:, None], LABELS.astype(float), np.eye(4)[LABELS, :3]):
        np.testing.assert_array_equal(op({"y": labels})["_weight"], expected)
    for before in (np.arange(8.0), np.arange(8.0)[:, None]):
        result = op({"y": LABELS, "_weight": before})["_weight"]
        np.testing.assert_array_equal(result, expected * np.arange(8))


def test_chain_gives_each_operation_its_own_key():
    op = pp.chain(pp.dequantize("a"), pp.chain(pp.dequantize("b"), pp.dequantize("c")))
    result = op(dict.fromkeys("abc", IMAGES), KEY)
    assert len({np.asarray(value).tobytes() for value in result.values()}) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pp.dequantize()({"X": IMAGES / 255}), TypeError, "needs integers.*float64"),
        (lambda: pp.dequantize()({"image": IMAGES}), ValueError, "'X'.*'image'"),
        (lambda: pp.dequantize()({"X": np.array(["a"], object)}), TypeError, "ds.pad"),
        (lambda: pp.dequantize()(IMAGES), TypeError, "Expected a batch"),
        (lambda: pp.dequantize({"X": IMAGES}), TypeError, "Make the operation first"),
        (lambda: pp.dequantize(levels=257, dtype="bfloat16"), ValueError, "only 256 levels"),
        (lambda: pp.dequantize(dtype=int), ValueError, "float32, bfloat16 or float16"),
        (lambda: pp.chain(pp.random_flip), TypeError, r"random_flip\(\.\.\.\)"),
        (lambda: pp.chain([pp.rescale()]), TypeError, "takes operations"),
        (lambda: pp.chain(lambda batch, key: None)({}), TypeError, "not a batch"),
        (lambda: pp.rename({"a": "b"})({"c": 1}), ValueError, "'a'"),
        (lambda: pp.rename({"a": "b"})({"a": 1, "b": 2}), ValueError, "named 'b'"),
        (lambda: pp.standardize(0, [1, 0]), ValueError, "positive std"),
        (lambda: pp.standardize([0, 0, 0], 1)({"X": IMAGES[..., :1]}), ValueError, r"\(3,\)"),
        (lambda: pp.standardize(np.zeros(8), 1)({"X": LABELS}), ValueError, r"\(8,\)"),
        (lambda: pp.reshape(7)({"X": IMAGES}), ValueError, "can't become"),
        (lambda: pp.stack(["y"])({"X": IMAGES, "y": LABELS}), ValueError, "already has 'X'"),
        (lambda: pp.stack(["X"])({"X": IMAGES}), ValueError, "scalars and vectors"),
        (lambda: pp.random_crop(6)({"X": IMAGES}), ValueError, "Can't crop"),
        (lambda: pp.random_flip()({"X": LABELS}), ValueError, "Expected images"),
        (lambda: pp.class_weight([1, -1]), ValueError, "not negative"),
        (lambda: pp.class_weight({0: 1}), TypeError, "class_weights"),
        (lambda: pp.class_weight([1, 2])({"y": np.eye(3)}), ValueError, "2 weights"),
    ],
)
def test_wrong_calls_say_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_no_operation_needs_rank_promotion():
    op = pp.chain(
        pp.preprocess_batch,
        pp.standardize([0.1, 0.2], [1.0, 2.0]),
        pp.random_crop(3, padding=1),
        pp.random_flip(),
        pp.standardize_per_image(),
        pp.class_weight([1.0, 2.0, 3.0]),
        pp.one_hot(3),
    )
    batch = {"image": np.arange(64, dtype=np.uint8).reshape(2, 4, 4, 2), "label": np.array([2, -1])}
    expected = jax.jit(op)(batch, jax.random.key(1))
    for run in (op, jax.jit(op)):
        with jax.numpy_rank_promotion("raise"):
            got = run(batch, jax.random.key(1))
        np.testing.assert_allclose(got["X"], expected["X"], atol=1e-5)
        assert (got["y"].tolist(), got["_weight"].tolist()) == ([[0, 0, 1], [0, 0, 0]], [3, 0])
