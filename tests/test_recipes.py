"""Each recipe of docs/recipes.md runs as it is printed, and does what the page says."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from threadpoolctl import threadpool_limits

import jaxdata as jd
from tests.docs_helpers import run_section, sections

pytestmark = pytest.mark.slow

PAGE = "recipes.md"
TESTED = set()


def recipe(heading):
    """Give the test the variables of this recipe, as `page`."""
    TESTED.add(heading)
    return pytest.mark.parametrize("page", [heading], indirect=True, ids=[""])


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(**run_section(PAGE, request.param))


def accuracy(page):
    return jd.evaluate(page.model, page.test, preprocess=page.prepare)["accuracy"]


def pixels(dataset):
    return dataset.column("image").reshape(-1, 64) / 256


def assert_resumed(page, steps):
    """A run that was stopped on the way equals the page's, and it did come from the checkpoint."""
    page.run(steps * 7 // 10, "stopped")
    resumed = page.run(steps, "stopped")
    ours, theirs = (nnx.state(m, nnx.Not(nnx.RngKey)) for m in (page.model, resumed))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b)
    page.run.__globals__["train"] = page.train[1:]
    with pytest.raises(ValueError, match="another stream"):
        page.run(steps + 1, "stopped")


@recipe("A Linen TrainState")
def test_a_train_state_learns_and_resumes(page):
    assert isinstance(page.state, page.TrainState) and page.state.step == 200
    assert accuracy(page) > 0.9
    assert_resumed(page, 200)


@recipe("An Equinox model")
def test_an_equinox_model_learns_and_resumes(page):
    assert page.model.rngs.default.count[...] == 200  # dropout drew a key at each step
    plain = jax.jit(jax.vmap(lambda x: page.eqx.nn.inference_mode(page.net)(x)))(pixels(page.test))
    logits = jd.predict(page.model, page.test, preprocess=page.prepare)
    np.testing.assert_allclose(logits, plain, atol=1e-4)
    assert (logits.argmax(1) == page.test.column("label")).mean() > 0.9
    assert_resumed(page, 200)


@recipe("A GAN with two optimizers")
def test_a_gan_learns_and_resumes_with_both_optimizers(page):
    gan, real, fake = page.model, pixels(page.train), np.asarray(page.samples)
    assert gan.generator_optimizer.step[...] == gan.critic_optimizer.step[...] == 1000
    assert np.abs(fake.mean(0) - real.mean(0)).mean() < 0.1  # grey pictures are 0.3 away
    assert np.corrcoef(fake.std(0), real.std(0))[0, 1] > 0.7  # they vary where digits do
    np.testing.assert_array_equal(page.generator.head.kernel[...], gan.generator.head.kernel[...])
    assert_resumed(page, 1000)


@recipe("Two views of each image")
def test_two_views_differ_and_an_encoder_learns_to_match_them(page):
    assert page.result.history[-1]["matched"] > 0.3  # chance is 1 / 64
    batch = page.test[:64].to_arrays()
    views = jax.jit(page.two_views)(batch, jax.random.key(0))
    assert (np.abs(views["X"] - views["X2"]).max((1, 2, 3)) > 0.1).mean() > 0.7
    pair = page.pairs.at(0)
    assert (pair["first"] != pair["second"]).any((1, 2, 3)).mean() > 0.7

    few = page.test[:5]  # padded to 8
    scores = jd.evaluate(page.encoder, few, preprocess=page.two_views, loss=page.contrastive)
    z = np.array(page.encoder(pixels(few)))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    expected = -np.log(softmax(z.astype(float) @ z.T / 0.1, axis=1).diagonal()).mean()
    assert scores["loss"] == pytest.approx(expected, abs=1e-5)


@recipe("AUC and a confusion matrix")
def test_auc_and_confusion_equal_scikit_learns_on_the_plain_arrays(page):
    head, labels = page.model.head, page.test.column("label")
    scores = softmax(pixels(page.test) @ np.array(head.kernel[...]) + np.array(head.bias[...]), 1)
    expected = metrics.roc_auc_score(labels, scores, multi_class="ovr")
    assert page.auc == pytest.approx(expected, abs=1e-5) and page.auc > 0.98
    confusion = metrics.confusion_matrix(labels, scores.argmax(1))
    np.testing.assert_array_equal(page.confusion, confusion)


@recipe("K-fold cross-validation")
def test_folds_partition_the_rows_and_score_as_scikit_learn_does(page):
    x = np.concatenate([pixels(fold) for fold in page.folds])
    y = np.concatenate([fold.column("label") for fold in page.folds])
    assert sorted(x.tolist()) == sorted(pixels(page.train).tolist())
    np.testing.assert_array_equal(pixels(page.rest), x[: -len(page.held_out)])
    split = PredefinedSplit(np.repeat(range(5), [len(fold) for fold in page.folds]))
    with threadpool_limits(1):  # idle BLAS threads spin
        expected = cross_val_score(LogisticRegression(max_iter=300), x, y, cv=split)
    np.testing.assert_allclose(page.accuracies, expected, atol=0.025)


@recipe("Albumentations")
def test_albumentations_gives_the_same_batches_on_any_threads(page):
    stream = functools.partial(page.train.stream, 64, seed=0, transform=page.albument)
    alone, interval = stream(threads=0), sys.getswitchinterval()
    expected = [next(alone)["image"] for _ in range(6)]
    sys.setswitchinterval(1e-5)  # so that threads take turns within an example
    try:
        with stream(threads=4) as threaded:
            np.testing.assert_array_equal([next(threaded)["image"] for _ in range(6)], expected)
    finally:
        sys.setswitchinterval(interval)
    assert len(page.pipelines) > 2
    np.testing.assert_array_equal(page.stream.at(5)["image"], expected[5])

    # Three independent coins leave an eighth of the images alone; one seed for all leaves half.
    plain = [page.train.stream(64, seed=0).at(step)["image"] for step in range(6)]
    assert np.equal(plain, expected).all((2, 3, 4)).mean() == pytest.approx(1 / 8, abs=0.05)


KERAS_CHECK = """
assert keras.backend.backend() == "jax"
by_hand = new_model()
for batch in map(stream.at, range(6 * steps_per_epoch)):
    by_hand.train_on_batch(batch["image"], batch["label"])
for ours, theirs in zip(model.get_weights(), by_hand.get_weights(), strict=True):
    np.testing.assert_array_equal(ours, theirs)
logits = model.predict_on_batch(test.column("image"))
assert (logits.argmax(1) == test.column("label")).mean() > 0.9
"""
TESTED.add(KERAS := "Keras 3 on JAX")


def test_keras_learns_and_resumes_with_no_batch_repeated_or_skipped(tmp_path):
    # In a process of its own, as Keras keeps the backend of its first import.
    script = sections(PAGE)[KERAS] + KERAS_CHECK
    environment = os.environ | {"KERAS_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@recipe("A stream in your own Orbax manager")
def test_a_loop_resumes_from_its_own_orbax_manager(page):
    assert accuracy(page) > 0.9
    assert_resumed(page, 100)


def test_every_recipe_is_tested():
    without_code = {"Coming from other loaders", "Experiments", "Notebooks and Colab"}
    assert sections(PAGE).keys() - without_code == TESTED
