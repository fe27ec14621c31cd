"""Class names stay with a model, and further training respects them."""

import copy

import cloudpickle
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from tests.train.test_classes import STILL, TREES, named, perfect, train, trees
from tests.train.toys import fit

pytestmark = pytest.mark.slow

BACKWARDS = TREES[::-1]


class Headed(nnx.Module):
    def __init__(self):
        self.head = perfect()

    def __call__(self, x):
        return self.head(x)


def test_copies_keep_the_names_and_the_state_holds_only_arrays():
    model = Headed()
    assert jd.class_names(model) == {}
    before = jax.tree.structure(nnx.state(model))
    averaged = train(model, ema=0.5).ema_model
    pickled = cloudpickle.loads(cloudpickle.dumps(model))
    copies = nnx.clone(model), nnx.merge(*nnx.split(model)), copy.deepcopy(model), pickled, averaged
    for each in copies:
        assert jd.class_names(each) == {"y": TREES}
        assert jd.evaluate(each, trees(TREES, BACKWARDS))["accuracy"] == 1
    assert jax.tree.structure(nnx.state(model)) == before


FEEDS = {
    "resident": lambda rows: rows.stream(2),
    "transformed": lambda rows: rows.stream(2, transform=lambda example, rng: example),
    "batches": lambda rows: rows.batches(2),
}


@pytest.mark.parametrize("feed", FEEDS.values(), ids=FEEDS)
@pytest.mark.parametrize("names", [BACKWARDS, ("ash", "oak"), ("oak", "yew", "ash")])
def test_further_training_gives_classes_the_ids_that_were_learnt(feed, names):
    train(model := perfect())
    rows = trees(["ash", "oak"], names)
    entry = fit(model, STILL, feed(rows), steps=1, validation=trees(TREES, BACKWARDS)).history[-1]
    assert entry["accuracy"] == entry["val_accuracy"] == 1
    assert jd.class_names(model) == {"y": TREES}


def test_a_fresh_model_resumes_an_aligned_run_with_the_same_ids(tmp_path):
    train(model := perfect())
    stream = trees(TREES, BACKWARDS).stream(3)
    fit(model, STILL, stream, steps=1, checkpoint_dir=tmp_path)
    result = fit(fresh := perfect(), STILL, stream, steps=2, checkpoint_dir=tmp_path)
    assert result.history[-1]["accuracy"] == 1
    assert jd.class_names(fresh) == {"y": TREES}


def test_what_cannot_be_aligned_is_refused():
    train(model := perfect())
    with pytest.raises(ValueError, match="classes 'yew'.*new head"):
        fit(model, STILL, trees(["oak", "yew"], ("oak", "yew")).stream(2), steps=1)
    hot = trees(TREES, BACKWARDS).stream(3, transform=lambda e, rng: e | {"y": np.eye(3)[e["y"]]})
    with pytest.raises(ValueError, match="transform renames or reshapes"):
        fit(model, STILL, hot, steps=1)


def test_new_classes_of_a_field_that_is_not_read_do_no_harm():
    def stream(sites):
        columns = {"X": np.eye(3, dtype="float32"), "y": np.arange(3), "site": np.arange(3)}
        return named(columns, site=jd.Field((), np.int64, names=sites)).stream(3)

    fit(model := perfect(), STILL, stream("abc"), steps=1)
    assert fit(model, STILL, stream("bcd"), steps=1).history[-1]["accuracy"] == 1


@pytest.mark.parametrize("names", [("elm", "oak"), ("oak", "yew", "ash"), BACKWARDS])
def test_a_new_head_learns_its_datas_own_ids(names):
    train(model := Headed())
    model.head = nnx.Linear(3, len(names), rngs=nnx.Rngs(0))
    rows = trees(names, names)
    fit(model, optax.adam(0.3), rows.stream(len(names)), steps=40)
    assert jd.class_names(model) == {"y": names}
    assert jd.predict(model, rows).argmax(1).tolist() == list(range(len(names)))


def test_an_adapter_is_no_new_head_and_wholly_new_classes_need_none():
    train(model := Headed())
    model.head = nnx.LoRA(3, 2, 3, base_module=model.head, rngs=nnx.Rngs(0))
    assert jd.class_names(model) == {"y": TREES}
    fit(model, STILL, trees(["fir", "yew"], ("fir", "yew")).stream(2), steps=1)
    assert jd.class_names(model) == {"y": ("fir", "yew")}


CASTS = {
    "int": lambda rows: rows.map(lambda e: {"X": e["X"], "y": int(e["label"])}),
    "batched": lambda rows: rows.map(
        lambda b: {"X": b["X"], "y": b["label"].astype(np.int32)}, batched=True
    ),
    "wrapped": lambda rows: jd.concat([CASTS["int"](rows).map(dict).cache(), CASTS["int"](rows)]),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_label_that_map_casts_is_still_aligned(cast):
    training = cast(trees(TREES, TREES, "label"))
    held_out = cast(trees(["elm", "oak"], ("elm", "oak"), "label"))
    assert training.spec["y"].names is None  # as in 0.2, whose states hold its digest
    result = fit(model := perfect(), STILL, training.stream(3), steps=1, validation=held_out)
    assert jd.class_names(model) == {"y": TREES}
    assert result.history[-1]["val_accuracy"] == jd.evaluate(model, held_out)["accuracy"] == 1
    with pytest.raises(ValueError, match="classes 'yew'"):
        jd.evaluate(model, cast(trees(["yew"], ("elm", "yew"), "label")))


def test_ids_that_map_changes_for_any_class_are_taken_as_they_are():
    train(model := perfect())
    # Every row has the one class whose id stays, so only trying the others shows the change.
    rows = trees(["elm"] * 4, BACKWARDS).map(lambda e: e | {"y": 2 - int(e["y"])})
    train_on = fit(other := perfect(), STILL, rows.stream(2), steps=1)
    assert (jd.class_names(other), train_on.history[-1]["accuracy"]) == ({}, 1)
    mended = trees(TREES, BACKWARDS).map(lambda e: e | {"y": 2 - int(e["y"])})
    assert jd.evaluate(model, mended)["accuracy"] == 1


def test_a_declared_field_keeps_its_ids_though_it_is_cast():
    train(model := perfect())
    rows = trees(TREES, BACKWARDS).map(lambda e: e | {"y": int(e["y"])}, spec={"y": "int64"})
    assert jd.evaluate(model, rows)["accuracy"] == pytest.approx(1 / 3)
