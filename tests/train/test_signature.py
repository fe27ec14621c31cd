import argparse
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import losses, models
from jaxdata import preprocess as pp
from jaxdata._train.signature import signature
from tests.train.toys import arrays, compilations, data, fit, linear

SCALE = 1.0


def scaled(model, batch, key):
    return SCALE * jnp.ones(len(batch["X"])) + 0 * model(batch["X"])[:, 0]


def test_a_second_run_with_everything_made_afresh_compiles_nothing():
    images = np.random.default_rng(0).integers(0, 256, (40, 2, 2, 1), np.uint8)
    train, test = jd.from_arrays({"image": images, "label": np.arange(40) % 3}).split([0.5, 0.5])

    def run(seed, steps):
        model = models.MLP(4, 3, hidden=(4,), rngs=nnx.Rngs(seed))
        prepare = pp.chain(pp.preprocess_batch, pp.class_weight(np.array([1.0, 2.0, 3.0])))
        loss = functools.partial(losses.cross_entropy, label_smoothing=0.1)
        shared = {"preprocess": prepare, "loss": loss}
        stream, tx = train.stream(8, seed=seed), optax.adam(1e-3)
        fit(model, tx, stream, steps=steps, seed=seed, validation=test, **shared)
        jd.evaluate(model, test, **shared)
        jd.predict(model, test, preprocess=prepare)

    with compilations() as first:
        run(0, 5)
    with compilations() as second:
        run(1, 77)
    assert first
    assert second == []


def test_a_changed_global_number_is_never_served_from_an_old_program(monkeypatch):
    step, model = jd.make_train_step(scaled), linear()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for scale in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert jd.evaluate(model, data(), loss=scaled)["loss"] == scale
        assert step(model, optimizer, arrays(8), jax.random.key(0))["loss"] == scale
        result = fit(model, optax.sgd(0.1), data().stream(8), steps=1, loss=scaled)
        assert result.history[0]["loss"] == scale


def test_a_number_that_the_callback_changes_takes_effect(monkeypatch):
    result = fit(
        linear(),
        optax.sgd(0.1),
        data().stream(8),
        steps=4,
        log_every=2,
        loss=scaled,
        callback=lambda step, metrics: monkeypatch.setitem(globals(), "SCALE", 2.0),
    )
    assert [entry["loss"] for entry in result.history] == [1.0, 2.0]


def test_a_number_that_the_model_reads_takes_effect(monkeypatch):
    class Scaling(nnx.Module):
        def __call__(self, x):
            return self.helper(x)

        def helper(self, x):
            return SCALE * x

    for scale in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        np.testing.assert_array_equal(jd.predict(Scaling(), data()), scale * arrays()["X"])


@pytest.mark.parametrize(
    "make",
    [
        optax.adam,
        lambda rate: optax.adamw(optax.cosine_decay_schedule(rate, 10)),
        lambda rate: optax.MultiSteps(optax.sgd(rate), 2),
        lambda rate: pp.chain(pp.standardize(np.full(3, rate), 1.0), pp.random_flip()),
        lambda rate: functools.partial(losses.cross_entropy, label_smoothing=rate),
    ],
)
def test_library_closures_compare_by_their_settings(make):
    assert signature(make(0.1)) == signature(make(0.1))
    assert signature(make(0.1)) != signature(make(0.2))


class Plain:
    rate = 1


class Slotted:
    __slots__ = ("rate",)


@dataclasses.dataclass
class Settings:
    rate: int = 1


@pytest.mark.parametrize(
    "holder",
    [Plain(), Plain, Slotted(), Settings(), argparse.Namespace(), types.ModuleType("mine")],
)
def test_an_attribute_that_a_function_reads_is_part_of_its_signature(holder):
    def outer():
        return inner()

    def inner():
        return holder.rate

    found = []
    for rate in (1, 2, 1.0, True, 1):
        holder.rate = rate
        found.append(signature(outer))
    assert len(set(found)) == 4
    assert found[0] == found[-1]


def test_containers_arrays_and_captured_models_are_part_of_a_signature():
    config, table, teacher = {"rates": [1]}, np.ones(3), linear()

    def function():
        return config, table, teacher

    found = [signature(function)]
    config["rates"][0] = 2
    found.append(signature(function))
    table[1] = 2
    found.append(signature(function))
    teacher.bias[...] += 1
    assert len({*found, signature(function)}) == 4


def test_what_a_function_does_not_read_is_not_part_of_its_signature(monkeypatch):
    class Trainer:
        def __init__(self):
            self.SCALE, self.log = 1, []

        def loss(self):
            return self.SCALE

        def report(self):
            return SCALE, self.log

    trainer = Trainer()
    before = signature(trainer.loss)
    trainer.log.append(0.5)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert signature(trainer.loss) == before
