import argparse
import dataclasses
import functools
import gc
import os
import types
import warnings
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl import flags
from flax import nnx

import jaxdata as jd
from jaxdata import losses, models
from jaxdata import preprocess as pp
from jaxdata._core.identity.walker import snapshot
from tests.train.toys import arrays, compilations, data, fit, linear

SCALE = 1.0


def scaled(model, batch, key):
    return SCALE * jnp.ones(len(batch["X"])) + 0 * model(batch["X"])[:, 0]


@pytest.mark.slow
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


@pytest.mark.slow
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
def test_an_attribute_that_a_function_reads_is_watched(holder):
    def outer():
        return inner()

    def inner():
        return holder.rate

    found = []
    for rate in (1, 2, 1.0, True, 1):
        holder.rate = rate
        found.append(snapshot(outer))
    assert len(set(found)) == 4
    assert found[0] == found[-1]


def test_containers_arrays_and_captured_models_are_watched():
    config, table, teacher = {"rates": [1]}, np.ones(3), linear()

    def function():
        return config, table, teacher

    found = [snapshot(function)]
    config["rates"][0] = 2
    found.append(snapshot(function))
    table[1] = 2
    found.append(snapshot(function))
    teacher.bias[...] += 1
    assert len({*found, snapshot(function)}) == 4


def test_what_a_function_does_not_read_is_not_watched(monkeypatch):
    class Trainer:
        def __init__(self):
            self.SCALE, self.log = 1, []

        def loss(self):
            return self.SCALE

        def report(self):
            return SCALE, self.log

    trainer = Trainer()
    before = snapshot(trainer.loss)
    trainer.log.append(0.5)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert snapshot(trainer.loss) == before


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("RATE", "0")


def attribute(holder):
    return (lambda: holder.rate), lambda rate: setattr(holder, "rate", rate)


def item(container, key):
    return (lambda: container[key]), functools.partial(container.__setitem__, key)


def flag():
    values = flags.FlagValues()
    flags.DEFINE_float("rate", 0.0, "A rate.", flag_values=values)
    values.mark_as_parsed()
    return attribute(values)


def variable():
    held = nnx.Variable(jnp.zeros(()))
    return (lambda: held[...]), lambda rate: held.set_value(jnp.float32(rate))


def environment():
    return (lambda: float(os.environ["RATE"])), lambda rate: os.environ.update(RATE=str(rate))


def host_callback():
    box = {}

    def read():
        rate = np.float32(box["rate"])
        return jax.pure_callback(lambda: rate, jax.ShapeDtypeStruct((), np.float32))

    return read, lambda rate: box.update(rate=rate)


#: Ways to hold a number, each as (read, write).
WITHIN_REACH = {
    "object": lambda: attribute(Plain()),
    "class": lambda: attribute(type("Config", (), {})),
    "slot": lambda: attribute(Slotted()),
    "dataclass": lambda: attribute(Settings()),
    "namespace": lambda: attribute(argparse.Namespace()),
    "module": lambda: attribute(types.ModuleType("mine")),
    "dict": lambda: item({}, "rate"),
    "list": lambda: item([0, 0], 1),
    "array": lambda: item(np.zeros(9, np.float32), 4),
    "variable": variable,
    "host callback": host_callback,
    "large dict": lambda: item(dict.fromkeys(range(30_000), 0), 7),
    "large array": lambda: item(np.zeros(99_000, np.float32), 1),
    "function attribute": lambda: attribute(lambda: None),
}
OUT_OF_REACH = {
    "flag": flag,
    "environment": environment,
}


def loss_of(read):
    return lambda model, batch, key: read() + 0 * model(batch["X"])[:, 0]


def losses_of(loss, **options):
    stream = data().stream(8)
    result = fit(linear(), optax.sgd(0.1), stream, loss=loss, resident=False, **options)
    return [entry["loss"] for entry in result.history]


@pytest.mark.slow
@pytest.mark.parametrize("way", WITHIN_REACH | OUT_OF_REACH)
def test_each_call_reads_a_number_anew_however_it_is_held(way):
    read, write = (WITHIN_REACH | OUT_OF_REACH)[way]()
    loss = loss_of(read)

    def shift(batch, key):
        return {"X": read() + 0 * batch["X"]}

    for rate in (3.0, 5.0):
        write(rate)
        assert losses_of(loss, steps=1) == [rate]
        assert jd.evaluate(linear(), data(), loss=loss) == {"loss": rate}
        assert (jd.predict(nnx.Sequential(), data(), preprocess=shift) == rate).all()


@pytest.mark.slow
@pytest.mark.parametrize("way", WITHIN_REACH)
def test_a_run_follows_a_number_within_reach_without_a_warning(way):
    read, write = WITHIN_REACH[way]()
    write(3.0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = losses_of(loss_of(read), steps=2, log_every=1, callback=lambda *_: write(5.0))
    assert found == [3, 5]


@pytest.mark.slow
@pytest.mark.parametrize("way", OUT_OF_REACH)
@pytest.mark.parametrize("stop_at", [2, None])
def test_a_change_that_a_run_missed_is_reported_at_its_end(way, stop_at):
    read, write = OUT_OF_REACH[way]()
    write(3.0)

    def callback(step, metrics):
        write(5.0)
        return step == stop_at

    with pytest.raises(ValueError, match="changed during the run.*nnx.Variable"):
        losses_of(loss_of(read), steps=3, log_every=1, callback=callback)


def test_a_change_after_the_last_step_is_not_reported():
    read, write = flag()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert losses_of(loss_of(read), steps=1, callback=lambda *_: write(5.0)) == [0]


@pytest.mark.slow
def test_a_run_follows_the_settings_of_its_model_in_validation_too():
    class Shifted(nnx.Module):
        def __init__(self):
            self.layer, self.settings = linear(), Settings()

    model = Shifted()
    result = fit(
        model,
        optax.sgd(0.1),
        data().stream(8),
        steps=2,
        loss=lambda m, b, k: m.settings.rate + 0 * m.layer(b["X"])[:, 0],
        validation=data(seed=1),
        eval_every=1,
        callback=lambda *_: setattr(model.settings, "rate", 4),
    )
    assert [(e["loss"], e["val_loss"]) for e in result.history] == [(1, 1), (4, 4)]


@pytest.mark.slow
def test_a_run_traces_its_step_and_its_validation_once():
    traces = mock.Mock()

    def loss(model, batch, key):
        traces()
        return losses.cross_entropy(model, batch)

    options = {"steps": 12, "loss": loss, "validation": data(seed=1), "eval_every": 3}
    fit(linear(), optax.adam(0.1), data().stream(8), **options)
    assert traces.call_count == 2
    fit(linear(), optax.adam(0.1), data().stream(8), callback=lambda *_: None, **options)
    assert traces.call_count == 2 + 4  # each once more, at the end


def test_programs_that_differ_only_in_the_field_or_the_metric_name_are_told_apart():
    rows = jd.from_arrays({"a": np.full(4, 1, np.float32), "b": np.full(4, 2, np.float32)})
    for name, value in {"a": 1, "b": 2}.items():
        got = jd.evaluate(linear(), rows, loss=lambda m, b, k, n=name: (b[n], {n: b[n]}))
        assert got == {"loss": value, name: value}


@pytest.mark.slow
@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("size", [4, 4000])  # JAX 0.12 passes large constants as arguments
def test_data_models_and_what_functions_captured_are_freed_after_a_call(call, size):
    def use():
        columns, table, model = arrays(), np.arange(size, dtype=np.float32), linear()
        rows, on_device = jd.from_arrays(columns), jnp.ones(size)

        def preprocess(batch, key):
            return batch | {"X": batch["X"] * (on_device * table).mean() / size / len(rows)}

        if call == "fit":
            options = {"steps": 2, "validation": data(seed=1), "callback": lambda *_: None}
            fit(model, optax.sgd(0.1), rows.stream(8), preprocess=preprocess, **options)
        else:
            getattr(jd, call)(model, rows, preprocess=preprocess)
        held = [columns["X"], rows, model, model.kernel.get_raw_value(), table, on_device]
        return [weakref.ref(value) for value in held]

    references = use()
    gc.collect()
    assert [reference() is None for reference in references] == [True] * len(references)
