"""Augmentation on the device, against Pillow and arithmetic; and mixed precision."""

import colorsys
import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageEnhance, ImageOps

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp
from jaxdata._augment import colours, pixels
from tests.formats.pictures import photo

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
PHOTO = (np.asarray(photo(40, 56)) * 0.7 + 20).astype(np.uint8)
PICTURE = Image.fromarray(PHOTO)
FILL = (10, 20, 30)


def apply(op, x, key=KEY, **fields):
    with jax.numpy_rank_promotion("raise"):
        return jax.tree.map(np.asarray, jax.jit(op)({"X": x, **fields}, key))


def copies(count, image=PHOTO):
    return np.repeat(image[None], count, 0)


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


def pillows_change(name, sign, strength):
    def affine(*matrix):
        return PICTURE.transform(PICTURE.size, Image.AFFINE, matrix, fillcolor=FILL)

    amount = sign * strength
    if name in ("brightness", "color", "contrast", "sharpness"):
        return getattr(ImageEnhance, name.title())(PICTURE).enhance(1 + 0.9 * amount)
    return {
        "identity": PICTURE,
        "shear_x": affine(1, 0.3 * amount, 0, 0, 1, 0),
        "shear_y": affine(1, 0, 0, 0.3 * amount, 1, 0),
        "translate_x": affine(1, 0, int(150 / 331 * 56 * amount), 0, 1, 0),
        "translate_y": affine(1, 0, 0, 0, 1, int(150 / 331 * 40 * amount)),
        "rotate": PICTURE.rotate(30 * amount, fillcolor=FILL),
        "posterize": ImageOps.posterize(PICTURE, 8 - round(4 * strength)),
        "solarize": ImageOps.solarize(PICTURE, 255 * (1 - strength)),
        "autocontrast": ImageOps.autocontrast(PICTURE),
        "equalize": ImageOps.equalize(PICTURE),
    }[name]


@pytest.mark.parametrize("magnitude", [9, 23])
def test_rand_augment_makes_each_of_pillows_changes_equally_often(magnitude):
    results = apply(pp.rand_augment(1, magnitude, fill=FILL), copies(420))["X"]
    counts = dict.fromkeys(colours.CHANGES, 0)
    changes = list(itertools.product(colours.CHANGES, (1, -1)))
    expected = np.array([pillows_change(*change, magnitude / 30) for change in changes])
    for result in results:
        errors = distance(result, expected)
        best = errors.mean((1, 2, 3)).argmin()
        assert (errors[best] > 2).mean() < 0.01, changes[best]
        counts[changes[best][0]] += 1
    assert 15 <= min(counts.values()) <= max(counts.values()) <= 48


def test_floats_are_augmented_as_their_levels_are():
    op = pp.rand_augment(1)
    assert distance(apply(op, copies(64) / 255)["X"] * 255, apply(op, copies(64))["X"]).max() < 0.51


def test_color_jitter_is_pillows_changes_in_any_order():
    factors = {"Brightness": 1.5, "Contrast": 1.8, "Color": 0.2}
    expected = []
    for order in itertools.permutations(factors):
        picture = PICTURE
        for name in order:
            picture = getattr(ImageEnhance, name)(picture).enhance(factors[name])
        expected.append(picture)
    results = apply(pp.color_jitter(*[(f, f) for f in factors.values()]), copies(60))["X"]
    errors = np.array([distance(each, expected).mean((1, 2, 3)) for each in results])
    assert errors.min(1).max() < 2 and len(set(errors.argmin(1))) >= 4


def test_hue_turns_as_in_colorsys_and_factors_fill_their_range():
    colours = PHOTO[:4, :4] / 255
    hsv = [colorsys.rgb_to_hsv(*colour) for colour in colours.reshape(-1, 3)]
    expected = [colorsys.hsv_to_rgb((h - 0.2) % 1, s, v) for h, s, v in hsv]
    turned = apply(pp.color_jitter(hue=(-0.2, -0.2)), colours[None])["X"]
    assert_allclose(turned.reshape(-1, 3), expected, atol=1e-5)
    factors = apply(pp.color_jitter(0.4, hue=0.1), np.full((500, 2, 2), 0.5))["X"][:, 0, 0] * 2
    assert_allclose(np.quantile(factors, [0, 0.5, 1]), [0.6, 1, 1.4], atol=0.05)


@pytest.mark.parametrize("size", [(12, 16), (50, 70)])
def test_a_box_is_resized_as_by_pillow(size):
    ours = pixels.resize_box(jnp.asarray(PHOTO, float), jnp.array([3.0, 5, 30, 41]), size)
    theirs = PICTURE.crop((5, 3, 46, 33)).resize(size[::-1], Image.BILINEAR)
    assert distance(ours, theirs).max() <= 1.01


def test_crops_have_the_asked_areas_and_ratios_and_evaluation_takes_the_centre():
    where = np.stack(np.mgrid[:40, :40], -1).astype(np.float32)
    crops = apply(pp.random_resized_crop(80, (0.25, 0.5), (1, 2)), copies(300, where))["X"]
    height, width = (crops[:, -1, -1] - crops[:, 0, 0] + 1).T
    assert_allclose(np.quantile(height * width / 1600, [0, 0.5, 1]), [0.25, 0.375, 0.5], atol=0.03)
    assert_allclose(np.quantile(width / height, [0, 0.5, 1]), [1, 2**0.5, 2], atol=0.1)
    assert (crops.min(), crops.max()) == (0, pytest.approx(39))
    central = apply(pp.random_resized_crop(40), copies(1), None)["X"]
    assert_array_equal(central[0], PHOTO[:, 8:48])


def test_erasing_paints_one_box_of_some_images():
    results = apply(pp.random_erasing(0.75, value=(1, 2, 3)), copies(400))["X"]
    painted = (results != PHOTO).any(-1)
    areas = painted.any(1).sum(1) * painted.any(2).sum(1)
    assert_array_equal(areas, painted.sum((1, 2)))
    assert (results[painted] == (1, 2, 3)).all() and abs((areas > 0).mean() - 0.75) < 0.07
    assert_allclose(np.quantile(areas[areas > 0] / 2240, [0, 1]), [0.02, 0.33], atol=0.02)
    noise = apply(pp.random_erasing(1, value="random"), np.full((50, 20, 20), 9.0))["X"]
    assert abs(noise[noise != 9].std() - 1) < 0.05


@pytest.mark.parametrize("make", [pp.mixup, pp.cutmix])
def test_labels_and_weights_are_mixed_as_the_pixels_are(make):
    labels = np.arange(400) % 4
    labels[[5, 6]], mask = -1, np.arange(400) != 20
    x = np.eye(4, dtype=np.float32)[labels][:, None, None] * np.ones((1, 16, 16, 1), np.float32)
    mixed = apply(make(4, 0.5), x, y=labels, _mask=mask, _weight=labels + 1.0)
    real = labels >= 0
    assert_allclose(mixed["X"].mean((1, 2))[real], mixed["y"][real], atol=1e-5)
    assert_allclose(mixed["_weight"], mixed["y"] @ [1, 2, 3, 4], atol=1e-5)
    assert_array_equal(mixed["X"][[5, 6, 7, 20, 21]], x[[5, 6, 7, 20, 21]])
    own = mixed["y"][np.arange(400), labels][real]
    if make is pp.mixup:  # the moments of Beta(0.5, 0.5)
        assert_allclose([own.mean(), own.var()], [0.5, 0.125], atol=0.04)
    assert own.min() < 0.4 and own.max() > 0.95
    plain = apply(make(4), x, None, y=labels)
    assert_array_equal(plain["X"], x)
    assert_array_equal(apply(make(4), x, None)["X"], x)
    assert_array_equal(plain["y"], np.eye(4)[labels] * real[:, None])


OPERATIONS = [
    pp.random_resized_crop(6),
    pp.color_jitter(0.4, 0.4, 0.4, 0.1),
    pp.rand_augment(),
    pp.random_erasing(1),
    pp.mixup(3),
    pp.cutmix(3),
]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((8, 8), np.uint8), ((2, 8, 8, 3), jnp.bfloat16), ((8, 8, 1), np.uint16)]
)
def test_dtypes_and_ranks_are_kept_and_a_videos_frames_change_alike(shape, dtype):
    x = np.random.default_rng(0).random((3, *shape)) * (1 if dtype is jnp.bfloat16 else 255)
    if len(shape) == 4:
        x[:, 1] = x[:, 0]
    result = apply(pp.chain(*OPERATIONS), x.astype(dtype), y=np.arange(3))["X"]
    assert result.dtype == dtype and result.shape[1:] == tuple(6 if n == 8 else n for n in shape)
    assert np.isfinite(result.astype(float)).all()
    assert len(shape) < 4 or (result[:, 0] == result[:, 1]).all()


def test_standardized_images_are_refused_rather_than_clipped():
    prepare = pp.chain(pp.preprocess_batch, pp.standardize(0.5, 0.2), pp.color_jitter(0.1))
    stream = jd.from_arrays({"image": copies(4), "label": np.arange(4)}).stream(2)
    model = models.MLP(PHOTO.size, 4, (), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="Put color_jitter before standardize"):
        jd.fit(model, optax.sgd(0.1), stream, steps=1, preprocess=prepare, progress=False)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pp.chain(pp.rand_augment), r"write rand_augment\(...\)"),
        (lambda: pp.color_jitter(hue=0.6), "within -0.5 to 0.5"),
        (lambda: pp.color_jitter(-0.1), "a number from 0"),
        (lambda: pp.rand_augment(2, 31), "from 0 to 30"),
        (lambda: apply(pp.rand_augment(fill=128), copies(1) / 255), "from 0 to 1"),
        (lambda: apply(pp.rand_augment(), np.zeros((2, 3, 8, 8))), "channels last"),
        (lambda: apply(pp.random_erasing(value="random"), copies(1)), "is for floats"),
        (lambda: pp.mixup(3)({"X": copies(1), "y": np.array([3])}), "holds 3"),
        (lambda: apply(pp.random_erasing(value=0.5), copies(1)), "is for floats"),
        (lambda: pp.mixup({"X": 1}, KEY), "with parentheses"),
        (lambda: pp.mixup(0.2), "classes"),
        (lambda: pp.rescale(dtype=jnp.int8), "float type"),
    ],
)
def test_wrong_calls_name_the_fix(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


def test_operations_that_make_floats_take_a_dtype():
    batch = {"image": copies(2), "X": copies(2), "y": np.array([0, 2]), "a": np.array([1, 3])}
    for make, field in [
        (pp.rescale, "X"),
        (functools.partial(pp.standardize, 128, 64), "X"),
        (pp.standardize_per_image, "X"),
        (functools.partial(pp.one_hot, 3), "y"),
        (functools.partial(pp.stack, ["a", "y"], "both"), "both"),
    ]:
        half = make(dtype=jnp.bfloat16)(batch)[field]
        assert half.dtype == jnp.bfloat16
        assert_array_equal(half, make()(batch)[field].astype(jnp.bfloat16))
    assert pp.preprocess_batch({"image": copies(1)}, dtype=jnp.bfloat16)["X"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(models.MLP, 64, 10, (32,), batch_norm=True),
        functools.partial(models.CNN, (8, 8, 1), 10, channels=(8,), hidden=(), batch_norm=True),
    ],
)
def test_bfloat16_compute_learns_with_float32_weights(make):
    train, test = jd.load("digits", split=["train", "test"])
    model = make(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    prepare = functools.partial(pp.preprocess_batch, dtype=jnp.bfloat16)
    jd.fit(model, optax.adam(1e-2), train.stream(64), steps=100, preprocess=prepare, progress=False)
    assert {x.dtype for x in jax.tree.leaves(nnx.state(model))} == {np.dtype("float32")}
    assert model(np.zeros((2, 8, 8, 1))).dtype == jnp.bfloat16
    assert jd.predict(model, test[:2], preprocess=prepare).dtype == np.float32
    assert jd.evaluate(model, test, preprocess=prepare)["accuracy"] > 0.9


def test_every_product_of_a_bfloat16_resnet_is_in_bfloat16():
    def logits(x):
        return models.ResNet18(3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(x)

    equations = jax.make_jaxpr(logits)(jnp.zeros((1, 32, 32, 3))).eqns
    products = [e for e in equations if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert len(products) == 21
    assert {v.aval.dtype for e in products for v in e.invars} == {np.dtype(jnp.bfloat16)}


ON_FOUR_DEVICES = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jaxdata import preprocess as pp

op, key = pp.chain(pp.color_jitter(0.4, 0.4, 0.4, 0.1), pp.rand_augment(1)), jax.random.key(0)
images = np.random.default_rng(0).integers(0, 256, (8, 24, 24, 3), np.uint8)
alone = np.asarray(jax.jit(op)({"X": images}, key)["X"])
with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))):
    batch = {"X": jax.device_put(images, jax.P("data"))}
    program = jax.jit(op).lower(batch, key).compile()
    print(np.array_equal(program(batch, key)["X"], alone), "all-gather" in program.as_text())
"""


def test_each_device_recolours_its_own_rows_to_the_same_bits():
    said = subprocess.check_output([sys.executable, "-c", ON_FOUR_DEVICES], text=True)
    assert said.split() == ["True", "False"]


@pytest.mark.parametrize("op", [pp.color_jitter(0.4, 0.4, 0.4, 0.1), pp.rand_augment(1)])
def test_a_gpu_recolours_all_rows_at_once_and_alike(op, monkeypatch):
    batch = {"X": np.stack([np.roll(PHOTO, i, 1) for i in range(24)])}
    in_turn = np.asarray(op(batch, KEY)["X"], int)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    jax.clear_caches()
    assert (in_turn != op(batch, KEY)["X"]).mean() < 0.01  # halves may round either way


def test_color_jitter_can_be_differentiated():
    op = pp.color_jitter(brightness=(1.5, 1.5), hue=0.1)
    grey = np.full((2, 4, 4, 1), 0.5, np.float32)
    assert_allclose(jax.grad(lambda x: op({"X": x}, KEY)["X"].sum())(grey), 1.5)
