import itertools
import signal
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from jaxdata._train.loop import feed, pace, weights
from jaxdata._train.step import compile
from tests.train.toys import Net, arrays, assert_same, data, fit, jitter, linear, numbers

SGD = optax.sgd(0.1)


def train(model=None, stream=None, **options):
    """The same program for most tests, so that it is compiled once."""
    model = linear() if model is None else model
    return fit(model, SGD, data().stream(8) if stream is None else stream, **options)


def trained(steps):
    train(model := linear(), steps=steps)
    return model


def witness(model, optimizer, batch, key):
    """Reports the batch and the key, in numbers that float32 holds exactly."""
    seen = (batch["row"] * jnp.arange(1, 9)).sum()
    return {"batch": seen, "key": jax.random.key_data(key)[0] >> 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "route",
    [
        {},
        {"resident": True, "steps_per_dispatch": 1, "donate": False},
        {"resident": False},
        {"resident": False, "steps_per_dispatch": 1},
        {"resident": False, "steps_per_dispatch": 4},
        "iterator",
    ],
    ids=str,
)
def test_every_route_sees_the_same_batches_and_keys(route):
    rows = data(row=np.arange(50), name=["text"] * 50)[::-1]
    stream = jd.mix([rows[:20], rows[20:]], 8, seed=3)
    seen = [int((stream.at(s)["row"] * np.arange(1, 9)).sum()) for s in range(30)]
    keys = [jax.random.fold_in(jax.random.key(7), s) for s in range(30)]
    keys = [int(jax.random.key_data(key)[0]) >> 8 for key in keys]
    if route == "iterator":
        stream, route = (batch for batch in stream), {}
    result = train(stream=stream, steps=30, seed=7, log_every=10, train_step=witness, **route)
    assert result.history == [
        {"step": s + 10, "batch": sum(seen[s : s + 10]) / 10, "key": sum(keys[s : s + 10]) / 10}
        for s in (0, 10, 20)
    ]


@pytest.mark.slow
def test_where_logs_cut_the_run_changes_no_bit():
    models = [Net(), Net(), Net()]
    for model, log_every in zip(models, (1, 7, 100), strict=True):
        train(model, steps=70, log_every=log_every, preprocess=jitter)
    assert_same(models[0], models[1])
    assert_same(models[0], models[2])
    train(streamed := Net(), steps=70, preprocess=jitter, resident=False)
    assert_same(models[0], streamed, 1e-4)


@pytest.fixture
def dispatches(monkeypatch):
    """The feeds' (kind, capacity) of each dispatch."""
    seen = []
    for kind in (feed.Resident, feed.Streamed):

        def take(self, step, count, real=kind.take):
            seen.append((type(self).__name__, self.capacity))
            return real(self, step, count)

        monkeypatch.setattr(kind, "take", take)
    return seen


@pytest.mark.slow
def test_the_route_follows_the_data_and_the_memory_budget(dispatches, monkeypatch):
    train(steps=1)
    train(stream=data().stream(8, transform=lambda example, rng: example), steps=1)
    train(stream=data().map(lambda example: example).stream(8), steps=1)
    monkeypatch.setattr(feed, "free_memory", lambda placement: 1000)
    train(steps=1)
    assert dispatches == [("Resident", 32), ("Streamed", 1), ("Streamed", 1), ("Streamed", 32)]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rule is for the CPU")
@pytest.mark.parametrize("resident", [True, False])
def test_convolutions_stay_out_of_the_loop_on_the_cpu(dispatches, resident):
    convolution = nnx.Conv(1, 1, 2, rngs=nnx.Rngs(0))
    train(
        convolution,
        steps=1,
        resident=resident,
        loss=lambda m, b, k: nnx.remat(type(m).__call__)(m, b["X"][..., None])[:, 0, 0],
    )
    assert dispatches == [("Resident" if resident else "Streamed", 1)]


@pytest.mark.slow
def test_validation_runs_each_epoch_and_at_the_end():
    model, held_out = linear(), data(seed=1)
    result = train(model, epochs=2.5, log_every=10, validation=held_out)
    # An epoch is 6.25 steps.
    assert [(e["step"], "val_loss" in e) for e in result.history] == [
        (7, True),
        (10, False),
        (13, True),
        (16, True),
    ]
    last = result.history[-1]
    assert list(last) == ["step", "loss", "accuracy", "grad_norm", "val_loss", "val_accuracy"]
    assert last["val_accuracy"] == jd.evaluate(model, held_out)["accuracy"]
    assert result.step == 16
    assert result.examples_per_second > 0


@pytest.mark.slow
def test_logged_means_are_over_the_labelled_rows():
    labels = np.where(np.arange(48) < 13, -1, arrays(48)["y"])
    rows, model = data(48, y=labels), linear()
    (entry,) = fit(model, optax.sgd(0.0), rows.stream(8, shuffle=False), epochs=1).history
    del entry["grad_norm"]
    assert entry == pytest.approx({"step": 6, **jd.evaluate(model, rows)})


def test_the_stream_is_read_by_step_and_not_moved():
    stream, model = data().stream(8), linear()
    next(stream)
    with warnings.catch_warnings(action="error", category=UserWarning):
        train(model, stream, steps=9)
    assert stream.step == 1
    assert_same(model, trained(9))


def test_an_optimizer_carries_on_from_its_step_and_its_schedule():
    def slope(model, batch, key):
        return jnp.broadcast_to(model.bias[0], batch["y"].shape)

    model, tx = linear(), optax.sgd(lambda step: 1.0 + step)
    result = fit(model, tx, data().stream(8), steps=4, loss=slope)
    result = fit(model, result.optimizer, data().stream(8), steps=10, loss=slope)
    assert (result.step, float(model.bias[0])) == (10, -sum(range(1, 11)))
    with pytest.warns(UserWarning, match="Nothing was trained: the optimizer is at step 10"):
        fit(model, result.optimizer, data().stream(8), steps=10, loss=slope)


def test_a_callback_stops_the_run_and_the_last_entry_is_validated():
    model = linear()
    options = {"validation": data(seed=1), "eval_every": 50, "log_every": 4}
    result = train(model, steps=99, callback=lambda step, metrics: step == 8, **options)
    assert (result.step, "val_loss" in result.history[-1]) == (8, True)
    assert_same(model, trained(8))


@pytest.mark.slow
@pytest.mark.parametrize("room", [2**30, 0])
def test_arrays_that_the_user_kept_are_never_donated(monkeypatch, room):
    monkeypatch.setattr(weights, "free_memory", lambda placement: room)
    model = linear()
    kept = {0: model.kernel[...]}
    train(model, steps=6, log_every=2, callback=lambda s, _: kept.update({s: model.kernel[...]}))
    for step in (0, 2, 4, 6):
        np.testing.assert_array_equal(kept[step], trained(step).kernel[...])


@pytest.mark.slow
def test_changes_that_the_callback_makes_to_the_model_are_trained_on():
    def reset(step, metrics):
        if step == 3:
            nnx.update(model, nnx.state(linear()))

    model, expected = linear(), linear()
    train(model, steps=6, log_every=3, callback=reset)
    train(expected, [data().stream(8).at(s) for s in (3, 4, 5)])
    assert_same(model, expected, 1e-6)


def test_an_iterator_is_pulled_in_step_on_this_thread_and_sees_the_model():
    model, seen, stream = linear(), [], data().stream(8)
    buffer = stream.at(0)

    def batches():
        for batch in stream:
            seen.append((threading.current_thread(), model.bias[...]))
            for name in buffer:
                buffer[name][:] = batch[name]
            yield buffer

    train(model, batches(), steps=5)
    assert [thread for thread, _ in seen] == [threading.current_thread()] * 5
    np.testing.assert_allclose(seen[3][1], trained(3).bias[...], atol=1e-6)
    assert_same(model, trained(5), 1e-6)


def test_an_iterator_may_end_the_run_or_give_device_arrays():
    assert train(stream=data(48).batches(8)).step == 6
    with pytest.warns(UserWarning, match="ran out at step 6 of 9"):
        assert train(stream=data(48).batches(8), steps=9).history[-1]["step"] == 6
    model = linear()
    train(model, jd.to_device(itertools.islice(data().stream(8), 5)))
    assert_same(model, trained(5), 1e-6)


@pytest.mark.parametrize("room", [2**30, 0])
def test_the_model_is_whole_after_an_error_in_the_data(monkeypatch, room):
    monkeypatch.setattr(weights, "free_memory", lambda placement: room)

    def batches():
        yield from itertools.islice(data().stream(8), 3)
        raise OSError("unplugged")

    with pytest.raises(OSError, match="unplugged"):
        train(model := linear(), batches(), donate=True)
    assert_same(model, trained(3), 1e-6)


def test_ctrl_c_in_a_donating_dispatch_waits_until_the_weights_are_back(monkeypatch):
    expected, model, real = trained(5), linear(), compile.Program.__call__

    def run_then_interrupt(*arguments):
        result = real(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(compile.Program, "__call__", run_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(model, steps=99, log_every=5, steps_per_dispatch=32)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(model, expected)


@pytest.mark.skipif(jax.device_count() > 1, reason="XLA aborts when one of several devices fails")
def test_a_step_that_fails_on_the_device_leaves_the_last_logged_weights():
    def check(step):
        if step == 5:
            raise RuntimeError("device fault")
        return step

    def step(model, optimizer, batch, key):
        optimizer.step[...] = jax.pure_callback(check, optimizer.step[...], optimizer.step[...]) + 1
        model.bias[...] += 1
        return {"at": optimizer.step[...]}

    with pytest.raises(Exception, match="device fault"):
        train(model := linear(), steps=9, log_every=4, train_step=step)
    assert model.bias[...].tolist() == [4, 4, 4]


def test_without_room_for_a_rollback_copy_the_first_arrays_are_freed_before_a_step(monkeypatch):
    monkeypatch.setattr(weights, "free_memory", lambda placement: 0)
    model, freed = linear(), []
    original = weakref.ref(model.kernel.get_raw_value())

    def batches():
        freed.append(original() is None)
        yield from itertools.islice(data().stream(8), 2)

    train(model, batches(), donate=True)
    assert freed == [True]
    assert_same(model, trained(2), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: nnx.set_graph_mode(False),
    ],
)
def test_settings_of_jax_and_flax_change_no_result(setting, tmp_path):
    model, restored, expected = linear(), linear(), trained(2)
    with setting():
        for steps in (1, 2):
            train(model, steps=steps, validation=data(8, seed=1), checkpoint_dir=tmp_path)
        jd.restore(restored, tmp_path)
        logits = jd.predict(restored, data(8))
    assert_same(model, expected, 1e-6)
    np.testing.assert_allclose(logits, expected(arrays(8)["X"]), atol=1e-5)


def test_fit_runs_off_the_main_thread():
    model = linear()
    thread = threading.Thread(target=train, args=(model,), kwargs={"steps": 3})
    thread.start()
    thread.join()
    assert_same(model, trained(3))


@pytest.mark.slow
def test_a_loss_that_is_not_finite_names_the_step_and_leaves_finite_weights():
    x, model, expected = arrays()["X"], linear(), linear()
    x[43, 1] = np.nan
    stream = data(X=x).stream(8, shuffle=False)
    with pytest.raises(FloatingPointError, match=r"nan at step 5\. .*'X' holds NaN.*before step 4"):
        train(model, stream, steps=20, log_every=4)
    train(expected, stream, steps=4)
    assert_same(model, expected)


def test_a_gradient_that_is_not_finite_is_caught_on_the_last_step_too():
    def root(model, batch, key):
        return jnp.broadcast_to(jnp.sqrt(model.bias[0]), batch["y"].shape)

    with pytest.raises(FloatingPointError, match="no longer finite after step 0"):
        train(model := linear(), steps=1, loss=root)
    assert all(np.isfinite(array).all() for array in numbers(model))


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_a_label_outside_the_classes_names_the_step_the_field_and_the_count(plain):
    labels = arrays(48)["y"]
    labels[20] = 9
    rows = jd.from_arrays({"X": arrays(48)["X"], "kind": labels})
    stream = rows.batches(8) if plain else rows.stream(8, shuffle=False)
    with pytest.raises(ValueError, match=r"step 2: .*9.*3 classes.*'kind'"):
        train(stream=stream, steps=6, preprocess=pp.rename({"kind": "y"}))


def test_fields_that_a_device_cannot_hold_are_named():
    with pytest.raises(ValueError, match="'id' holds 8589934592"):
        train(stream=data(id=np.full(50, 2**33)).stream(8), steps=1)
    with pytest.raises(KeyError, match="stays on the host"):
        train(stream=data(name=["a"] * 50).stream(8), steps=1, loss=lambda m, b, k: b["name"])
    with pytest.raises(ValueError, match="'y' holds text or varies in length"):
        train(stream=data(y=["a"] * 50).stream(8), steps=1)


def test_validation_is_tried_before_any_training():
    model = linear()
    with pytest.raises(ValueError, match="before any training"):
        train(model, steps=5, validation=data(seed=1).select("X"))
    with pytest.raises(ValueError, match="every label is -1"):
        train(model, steps=5, validation=data(y=np.full(50, -1)))
    assert_same(model, linear())


@pytest.mark.slow
def test_validation_rows_that_are_trained_on_are_refused_unless_named_so():
    rows = data(60)
    for stream in (rows[:50].stream(8), rows[:50].batches(10)):
        with pytest.raises(ValueError, match="shares 10 rows with the training"):
            train(stream=stream, steps=1, validation=rows[40:])
    sets = {"val": rows[50:], "train_sample": rows[:10]}
    result = train(stream=rows[:50].stream(8), steps=1, validation=sets)
    assert {"val_loss", "train_sample_loss"} <= set(result.history[-1])


@pytest.mark.slow
def test_history_and_weights_are_the_same_after_sigterm_and_after_a_longer_rerun(tmp_path):
    options = {"log_every": 10, "validation": data(seed=1), "eval_every": 15, "preprocess": jitter}
    expected = train(whole := Net(), steps=34, **options)
    options["checkpoint_dir"] = tmp_path

    def terminate(step, metrics):
        signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        train(Net(), steps=23, callback=terminate, **options)
    assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (143, before)
    shorter = train(Net(), steps=23, **options)
    assert train(Net(), steps=23, **options).history == shorter.history
    resumed = Net()
    assert train(resumed, steps=34, **options).history == expected.history
    assert_same(resumed, whole)


@pytest.mark.slow
def test_a_run_that_its_callback_stopped_carries_on(tmp_path):
    options = {"steps": 50, "log_every": 5, "checkpoint_dir": tmp_path}
    first = train(callback=lambda step, metrics: step == 10, **options)
    again = train(callback=lambda step, metrics: step == 10, **options)
    assert (first.step, again.step) == (10, 50)
    assert again.history == train(steps=50, log_every=5).history


@pytest.mark.slow
def test_a_negative_sample_weight_is_refused():
    weighted = jd.from_arrays(data().to_arrays() | {"_weight": np.full(len(data()), -2.0)})
    with pytest.raises(ValueError, match="'_weight' holds -2"):
        train(linear(), weighted.stream(8), steps=3)


def test_fit_says_when_the_input_is_the_bottleneck(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace, "perf_counter", lambda: now[0])
    monkeypatch.setattr(pace, "_IN_FLIGHT", 0)  # so that no step is running while a batch is made

    def slow(model):
        for batch in itertools.islice(data().stream(8), 9):
            model.bias[...].block_until_ready()
            now[0] += 1
            yield batch

    with pytest.warns(UserWarning, match="input is the bottleneck"):
        result = train(model := linear(), slow(model))
    assert result.input_wait == 1
    assert result.examples_per_second == 8


def test_progress_goes_to_stderr_unless_turned_off(capsys):
    train(steps=3)
    assert capsys.readouterr() == ("", "")
    jd.fit(linear(), SGD, data().stream(8), steps=3)
    out, err = capsys.readouterr()
    assert (out, "3/3" in err, "accuracy" in err) == ("", True, True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": None}, ValueError, "either steps or epochs"),
        ({"epochs": 1}, ValueError, "either steps or epochs"),
        ({"steps": 1.5}, TypeError, "steps must be a whole number"),
        ({"steps": None, "epochs": -1}, ValueError, "not negative"),
        ({"steps": None, "epochs": 1, "stream": []}, ValueError, "epochs needs a Stream"),
        ({"stream": data()}, TypeError, r"dataset.stream\(batch_size\)"),
        ({"stream": data().stream(8, shard=(0, 2))}, ValueError, "Leave shard= out"),
        ({"stream": [], "checkpoint_dir": "x"}, ValueError, "checkpoint_dir needs a Stream"),
        ({"stream": [{"X": np.ones((2, 4)), "y": [0]}]}, ValueError, "differ in length"),
        ({"eval_every": 5}, ValueError, "does nothing without validation"),
        ({"checkpoint_every": 5}, ValueError, "does nothing without checkpoint_dir"),
        ({"log_every": 0}, ValueError, "log_every must be at least 1"),
        ({"seed": 2**32}, ValueError, "seed must be below"),
        ({"resident": "yes"}, ValueError, "resident must be True, False"),
        ({"resident": True, "stream": data().stream(8, transform=max)}, ValueError, "a transform"),
        ({"preprocess": [jitter]}, TypeError, "preprocess.chain"),
        ({"loss": losses.cross_entropy, "train_step": witness}, ValueError, "replaces loss"),
        ({"optimizer": optax.adam}, TypeError, "Optax transformation"),
    ],
)
def test_wrong_calls_say_what_to_do(options, error, message):
    usual = {"optimizer": SGD, "stream": data().stream(8), "steps": 1}
    with pytest.raises(error, match=message):
        fit(linear(), **usual | options)
