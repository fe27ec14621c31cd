import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxdata as jd
from jaxdata import losses

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (6, 4)).astype(np.float32)
LABELS = np.array([0, 3, 1, 2, 2, 1])
FLAGS = RNG.integers(0, 2, (6, 4))


def score(loss, outputs, targets, **options):
    """The loss of a model that returns its input."""
    return loss(lambda x: x, {"X": outputs, "y": targets}, **options)


@pytest.fixture(scope="module")
def keras():
    import tensorflow as tf

    return tf.keras


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_equals_keras_for_every_form_of_label(keras, smoothing):
    hot = np.eye(4, dtype=np.float32)[LABELS]
    expected = keras.losses.categorical_crossentropy(hot, LOGITS, True, smoothing)
    for labels in (LABELS, LABELS[:, None], LABELS.astype(float), hot, hot.astype(int)):
        loss, metrics = score(losses.cross_entropy, LOGITS, labels, label_smoothing=smoothing)
        np.testing.assert_allclose(loss, expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(metrics["accuracy"], LOGITS.argmax(1) == LABELS)


def test_cross_entropy_of_soft_targets_equals_keras(keras):
    soft = RNG.dirichlet(np.ones(4), 6).astype(np.float32)
    expected = keras.losses.categorical_crossentropy(soft, LOGITS, True)
    np.testing.assert_allclose(score(losses.cross_entropy, LOGITS, soft)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_binary_cross_entropy_equals_keras(keras, smoothing):
    loss, metrics = score(losses.binary_cross_entropy, LOGITS, FLAGS, label_smoothing=smoothing)
    expected = keras.losses.binary_crossentropy(FLAGS, LOGITS, True, smoothing)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    np.testing.assert_allclose(metrics["accuracy"], ((LOGITS > 0) == FLAGS).mean(1))


def test_squared_error_equals_keras(keras):
    loss, metrics = score(losses.squared_error, LOGITS, FLAGS)
    np.testing.assert_allclose(loss, keras.losses.MSE(FLAGS, LOGITS), rtol=1e-6)
    expected = keras.losses.MAE(FLAGS, LOGITS)
    np.testing.assert_allclose(metrics["absolute_error"], expected, rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.binary_cross_entropy, losses.squared_error])
def test_a_column_is_aligned_with_a_vector_and_nothing_else_broadcasts(loss):
    outputs, targets = LOGITS[:, 0], FLAGS[:, 0]
    expected = score(loss, outputs, targets)[0]
    assert expected.shape == (6,)
    np.testing.assert_array_equal(score(loss, outputs[:, None], targets)[0], expected)
    np.testing.assert_array_equal(score(loss, outputs, targets[:, None])[0], expected)
    for wrong in (targets, targets[:, None], FLAGS[:1]):
        with pytest.raises(ValueError, match=r"shape \(6, 4\) but 'y'"):
            score(loss, LOGITS, wrong)


@pytest.mark.parametrize(
    ("loss", "outputs", "labels"),
    [
        (losses.cross_entropy, LOGITS[:2], np.array([1, -1])),
        (losses.cross_entropy, LOGITS[:2], np.array([[0.0, 1, 0, 0], [0, 0, 0, 0]])),
        (losses.binary_cross_entropy, LOGITS[:2, 0], np.array([1, -1])),
    ],
)
def test_an_unlabelled_row_is_masked_and_has_no_loss_or_gradient(loss, outputs, labels):
    loss = functools.partial(loss, label_smoothing=0.1)
    values, metrics = score(loss, outputs, labels)
    assert metrics["_mask"].tolist() == [True, False] and values[1] == metrics["accuracy"][1] == 0
    gradient = jax.grad(lambda x: score(loss, x, labels)[0].sum())(outputs)
    assert gradient[0].all() and not gradient[1].any()


@pytest.mark.parametrize(
    ("loss", "outputs", "labels"),
    [
        (losses.cross_entropy, LOGITS[:2], [1, 4]),
        (losses.cross_entropy, LOGITS[:2], [1, -2]),
        (losses.cross_entropy, LOGITS[:2], [1, -1.5]),
        (losses.cross_entropy, LOGITS[:2], [[0, 1, 0, 0], [np.nan] * 4]),
        (losses.binary_cross_entropy, LOGITS[:2, 0], [1, 2]),
    ],
)
def test_a_label_out_of_range_raises_eagerly_and_is_nan_under_jit(loss, outputs, labels):
    with pytest.raises(ValueError, match="'y' holds"):
        score(loss, outputs, np.array(labels))
    values, metrics = jax.jit(functools.partial(score, loss))(outputs, np.array(labels))
    assert np.isnan(values).tolist() == [False, True] and metrics["_mask"].all()


def test_cross_entropy_averages_over_the_labelled_positions_of_a_row():
    each = -log_softmax(LOGITS, 1)[np.arange(6), LABELS]
    labels = np.array([[0, 3, -1], [2, 2, 1]])
    loss = score(losses.cross_entropy, LOGITS.reshape(2, 3, 4), labels)[0]
    np.testing.assert_allclose(loss, [each[:2].mean(), each[3:].mean()], rtol=1e-5)


def test_extreme_logits_give_finite_losses():
    logits = np.float32([[0, 0, -np.inf], [1e4, -1e4, 0]])
    loss = score(losses.cross_entropy, logits, np.array([0, 1]))[0]
    np.testing.assert_allclose(loss, [np.log(2), 2e4], rtol=1e-6)
    loss = score(losses.binary_cross_entropy, np.float32([1e4, 1e4]), np.array([0, 1]))[0]
    np.testing.assert_allclose(loss, [1e4, 0])


def test_wrong_calls_say_what_is_wrong():
    with pytest.raises(ValueError, match="binary_cross_entropy"):
        score(losses.cross_entropy, LOGITS[:, :1], LABELS)
    with pytest.raises(ValueError, match=r"needs shape \(6,\)"):
        score(losses.cross_entropy, LOGITS, FLAGS[:, :3])
    with pytest.raises(ValueError, match="label_smoothing"):
        score(losses.cross_entropy, LOGITS, LABELS, label_smoothing=2)
    with pytest.raises(ValueError, match="preprocess_batch"):
        losses.cross_entropy(lambda x: x, {"image": LOGITS, "label": LABELS})
    with pytest.raises(TypeError, match="returned tuple"):
        losses.squared_error(lambda x: (x, x), {"X": LOGITS, "y": LOGITS})


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_ignored_class_is_in_neither_the_loss_nor_the_accuracy(wrap):
    logits, labels = LOGITS.reshape(2, 3, 4), np.array([[0, 255, 1], [255, 255, 255]], np.uint8)
    loss, metrics = wrap(functools.partial(score, losses.cross_entropy, ignore=255))(logits, labels)
    expected = -log_softmax(logits[0], -1)[[0, 2], [0, 1]].mean()
    np.testing.assert_allclose(loss, [expected, 0], rtol=1e-5)
    assert metrics["accuracy"][0] == np.mean(logits[0, [0, 2]].argmax(-1) == [0, 1])
    assert metrics["_mask"].tolist() == [True, False]
    for labels in (LABELS, np.eye(4)[LABELS]):
        _, metrics = score(losses.cross_entropy, LOGITS, labels, ignore=2)
        assert metrics["_mask"].tolist() == (LABELS != 2).tolist()


@pytest.mark.parametrize(
    ("shapes", "fill"),
    [
        ([(2,), (4,)], lambda ds: ds.pad({"y": 5})),
        ([(2,), (4,)], lambda ds: ds.pad({"y": 5}, side="left", value=np.nan)),
        ([(2, 3), (4, 3)], lambda ds: ds.pad({"y": 5})),
        ([(2, 3), (4, 3)], lambda ds: ds.pack({"y": 5})),
        ([(2, 3, 1), (4, 2, 1)], lambda ds: ds.pad({"y": (5, 4)})),
    ],
)
def test_the_padding_of_y_adds_nothing_to_a_loss(shapes, fill):
    rows = [RNG.random(shape, np.float32) for shape in shapes]
    batch = fill(jd.from_arrays({"y": rows})).to_arrays()
    batch["X"] = np.full(batch["y"].shape, 2, np.float32)
    loss, metrics = losses.squared_error(lambda x, **segments: x, batch)
    np.testing.assert_allclose(loss, [np.square(2 - y).mean() for y in rows], rtol=1e-5)
    np.testing.assert_allclose(metrics["absolute_error"], [2 - y.mean() for y in rows], rtol=1e-5)
    loss, _ = losses.binary_cross_entropy(lambda x, **segments: x, batch)
    np.testing.assert_allclose(loss, [np.logaddexp(0, 2) - 2 * y.mean() for y in rows], rtol=1e-5)


@pytest.mark.parametrize("frames", [2, 5])
def test_a_target_that_is_padded_along_a_later_axis_is_refused(frames):
    rows = [np.random.default_rng(0).random((4, n)) for n in (1, frames)]
    batch = jd.from_arrays({"y": rows}).pad({"y": 6}).to_arrays()
    with pytest.raises(ValueError, match="padded along their first axis"):
        jd.losses.squared_error(lambda x: x, batch | {"X": batch["y"]})
