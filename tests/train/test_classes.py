import shutil
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from tests.train.toys import arrays, data, fit, linear

TREES = ("ash", "elm", "oak")
STILL = optax.sgd(0.0)


def named(columns, **fields):
    plain = jd.from_arrays(columns)
    return plain.map(dict, spec=fields)


def trees(rows, names, field="y"):
    """X is one-hot in the order of TREES, and the label an id among `names`."""
    x = np.array([[name == tree for tree in TREES] for name in rows], np.float32)
    y = np.array([names.index(name) if name else -1 for name in rows])
    return named({"X": x, field: y}, **{field: jd.Field((), np.int64, names=names)})


def perfect():
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    model.kernel[...] = 9 * jnp.eye(3)
    return model


def train(model, **options):
    return fit(model, STILL, trees(TREES, TREES).stream(3), steps=1, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("classes"), perfect()
    train(model, checkpoint_dir=folder)
    return model, folder


@pytest.mark.slow
@pytest.mark.parametrize("names", [("elm", "oak"), ("oak", "ash", "elm"), ("yew", "oak", "elm")])
def test_other_ids_are_aligned_by_name_in_validation_and_after_training_or_restoring(run, names):
    held_out = trees(["oak", "elm", "", "oak"], names)
    assert train(perfect(), validation=held_out).history[-1]["val_accuracy"] == 1
    jd.restore(restored := nnx.Linear(3, 3, rngs=nnx.Rngs(1)), run[1])
    for model in (run[0], restored):
        assert jd.evaluate(model, held_out)["accuracy"] == 1


def test_a_finished_run_and_a_renamed_field_are_aligned_too(run, tmp_path):
    with pytest.warns(UserWarning, match="Nothing was trained"):
        train(model := perfect(), checkpoint_dir=shutil.copytree(run[1], tmp_path / "run"))
    test = trees(["oak", "elm"], ("elm", "oak"), "kind")
    assert jd.evaluate(model, test, preprocess=pp.rename({"kind": "y"}))["accuracy"] == 1


def test_a_class_that_training_lacked_is_refused_with_advice_that_works(run):
    test = trees(["ash", "ash", "yew"], ("ash", "yew"))
    with pytest.raises(ValueError, match="classes 'yew'.*'ash', 'elm', 'oak'"):
        train(perfect(), validation=test)
    with pytest.raises(ValueError, match="classes 'yew'") as refusal:
        jd.evaluate(run[0], test)
    advice = str(refusal.value).partition("names, pass ")[2].rstrip(".")
    by_id = eval(advice, {"dataset": test, "jaxdata": jd})
    assert jd.evaluate(run[0], by_id)["accuracy"] == 2 / 3


def test_unknown_classes_of_a_field_that_is_not_read_do_no_harm(run):
    test = trees(["oak", "yew"], ("oak", "yew"))
    assert jd.predict(run[0], test).tolist() == [[0, 0, 9], [0, 0, 0]]
    assert jd.evaluate(run[0], test, loss=lambda m, b, k: m(b["X"]).sum(1)) == {"loss": 4.5}


def test_classes_that_are_only_numbered_are_compared_by_id(run):
    columns = {"X": np.eye(3, dtype=np.float32), "y": np.arange(3)}
    test = named(columns, y=jd.Field((), np.int64, names="012"))
    assert jd.evaluate(run[0], test)["accuracy"] == 1


@pytest.mark.slow
def test_multi_hot_columns_are_aligned_by_name():
    def tagged(x, y, names):
        field = jd.Field((len(names),), np.float32, names=names, kind="tensor")
        return named({"X": np.float32(x), "y": np.float32(y)}, y=field)

    test = tagged([[0, 1, 1], [0, 0, 1]], [[1, 1], [1, 0]], ("oak", "elm"))
    options = {"steps": 1, "loss": losses.binary_cross_entropy, "validation": test}
    result = fit(perfect(), STILL, tagged(np.eye(3), np.eye(3), TREES).stream(3), **options)
    assert result.history[-1]["val_accuracy"] == 1


@pytest.mark.slow
def test_fit_warns_once_of_rows_with_label_minus_one_but_not_of_padding():
    labels = np.where(np.arange(48) % 4, arrays(48)["y"], -1)
    with pytest.warns(UserWarning, match="step 3, 6 of 24 rows were left out.*label -1") as heard:
        fit(linear(), STILL, data(48, y=labels).stream(8, shuffle=False), steps=6, log_every=3)
    assert len(heard) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(linear(), STILL, data(10).batches(8, "pad"))
