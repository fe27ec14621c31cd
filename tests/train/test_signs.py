"""Labels of -1 and +1, against -1 for no label."""

import functools

import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from tests.train.toys import arrays, data, fit

pytestmark = pytest.mark.slow

SIGNS = np.where(arrays()["X"] > 0, 1, -1)
SGD = optax.sgd(0.1)


def model(outputs):
    return nnx.Linear(4, outputs, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("outputs", "y", "options"),
    [
        (2, SIGNS[:, 0], {}),
        (2, SIGNS[:, 0], {"preprocess": pp.one_hot(2)}),
        (1, SIGNS[:, 0].astype(float), {"loss": losses.binary_cross_entropy}),
        (4, SIGNS, {"loss": losses.binary_cross_entropy}),
    ],
    ids=["ids", "one-hot", "binary", "multi-label"],
)
def test_classes_numbered_minus_and_plus_one_are_refused(outputs, y, options):
    refused = functools.partial(pytest.raises, ValueError, match=r"only labels are -1 and \+1")
    with refused():
        jd.evaluate(model(outputs), data(y=y), **options)
    with refused():
        fit(model(outputs), SGD, data(y=y).stream(8), steps=3, accumulate=2, **options)


@pytest.mark.parametrize("label", ["y", "label"])
def test_the_class_names_of_another_field_do_not_excuse_minus_one(label):
    rows = jd.from_arrays({"X": arrays()["X"], label: SIGNS[:, 0]})
    options = {"preprocess": pp.rename({label: "y"})}
    with pytest.raises(ValueError, match="only labels"):
        fit(model(2), SGD, jd.mix([rows, rows], 8, source="corpus"), steps=3, **options)
    corpus = {"corpus": jd.Field((), "int64", names=["web"])}
    with pytest.raises(ValueError, match="only labels"):
        jd.evaluate(model(2), rows.map(lambda row: row | {"corpus": 0}, spec=corpus), **options)


def test_a_long_run_on_an_iterable_is_stopped_early():
    batches = iter(data(y=SIGNS[:, 0]).stream(50))
    with pytest.raises(ValueError, match="only labels"):
        fit(model(2), SGD, batches, steps=10**9)


def hinge(model, batch, key):
    return nnx.relu(1 - batch["y"] * model(batch["X"])[:, 0]), {"_mask": batch["X"][:, 1] < 9}


@pytest.mark.parametrize("loss", [losses.squared_error, hinge])
def test_a_loss_that_takes_minus_one_as_a_value_scores_every_row(loss):
    net, rows = model(1), data(y=SIGNS[:, 0])
    fit(net, SGD, rows.stream(8), steps=3, loss=loss)
    expected = float(loss(net, rows.to_arrays(), None)[0].mean())
    assert jd.evaluate(net, rows, loss=loss)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore::jaxdata.JaxdataWarning")
def test_minus_one_is_no_label_beside_other_ids_or_class_names():
    late = data(y=np.r_[np.tile([-1, 1], 24), 0, 0])
    result = fit(model(2), SGD, late.stream(10, shuffle=False), steps=5, log_every=1)
    assert list(result.history[-1]) == ["step", "loss", "accuracy", "grad_norm"]
    pets = late[:48].map(dict, spec={"y": jd.Field((), np.int64, names=("cat", "dog"))})
    fit(net := model(2), SGD, pets.stream(8), steps=1)
    assert jd.evaluate(net, pets)["accuracy"] == (jd.predict(net, pets)[1::2].argmax(1) == 1).mean()


THREE = arrays()["y"] - 1


@pytest.mark.parametrize("options", [{}, {"preprocess": pp.one_hot(3)}], ids=["ids", "one-hot"])
def test_three_classes_numbered_from_minus_one_are_refused(options):
    refused = functools.partial(pytest.raises, ValueError, match=r"y \+ 1.*names=")
    with refused():
        fit(model(3), SGD, data(y=THREE).stream(8), steps=3, **options)
    with refused():
        jd.evaluate(model(3), data(y=THREE), **options)


def test_three_classes_from_minus_one_are_refused_for_stored_logits():
    with pytest.raises(ValueError, match="three classes"):
        jd.evaluate(nnx.Sequential(), data(X=arrays()["X"][:, :3], y=THREE))


@pytest.mark.filterwarnings("ignore::jaxdata.JaxdataWarning")
@pytest.mark.parametrize(
    ("outputs", "y", "names"),
    [(2, THREE, None), (3, np.r_[THREE[1:], 2], None), (3, THREE, ["a", "b", "c"])],
    ids=["two classes", "all three classes", "named"],
)
def test_minus_one_beside_zero_and_one_may_still_mean_no_label(outputs, y, names):
    rows = data(y=y).map(dict, spec={"y": jd.Field((), "int64", names=names)})
    fit(net := model(outputs), SGD, rows.stream(10), epochs=1)
    correct = jd.predict(net, rows).argmax(1) == y
    assert jd.evaluate(net, rows)["accuracy"] == correct[y >= 0].mean()
