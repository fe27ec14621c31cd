"""The order in which batches are sent, programs dispatched and results fetched."""

import itertools
import re
import threading

import jax
import numpy as np
import optax
import pytest

import jaxdata as jd
from jaxdata._device.placement import Placement
from jaxdata._train.step.compile import Program
from tests.train.toys import arrays, assert_same, data, fit, linear


@pytest.fixture
def events(monkeypatch):
    """The letters of what happens: a batch is Sent, a program Dispatched, a result Fetched."""
    seen = []

    def record(owner, name, letter):
        real = getattr(owner, name)

        def recorded(*arguments, **options):
            seen.append(letter)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, recorded)

    record(Placement, "put_batch", "S")
    record(Program, "__call__", "D")
    record(Placement, "to_host", "F")
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [1, 2])
def test_fit_sends_the_next_batch_before_it_dispatches_a_step(events, stacked):
    speed = {"resident": False, "steps_per_dispatch": stacked, "log_every": 3 * stacked}
    fit(linear(), optax.sgd(0.1), data().stream(8), steps=6 * stacked, **speed)
    assert re.fullmatch("F*(SSDSDDF+){2}", "".join(events))


@pytest.mark.slow
def test_predict_fetches_a_result_only_once_later_batches_are_sent_and_dispatched(events):
    jd.predict(linear(), data(40), batch_size=8)
    assert "".join(events) == "SSDSDSDFSDFDFFF"


@pytest.mark.slow
def test_evaluate_sends_the_next_batch_before_it_dispatches(events):
    jd.evaluate(linear(), data(24), batch_size=8)
    assert "".join(events).startswith("SSDSDDF")


@pytest.mark.slow
def test_a_batch_that_fails_while_it_is_read_ahead_lets_the_step_before_it_finish():
    def stream(bad):
        ids = np.where(np.arange(50) == 24, bad, 0)
        return data(id=ids).stream(8, shuffle=False)

    speed = {"resident": False, "steps_per_dispatch": 1}
    with pytest.raises(ValueError, match="'id' holds 8589934592"):
        fit(model := linear(), optax.sgd(0.1), stream(2**33), steps=6, **speed)
    fit(expected := linear(), optax.sgd(0.1), stream(0), steps=3, **speed)
    assert_same(model, expected)


@pytest.mark.slow
def test_fit_reads_on_threads_from_its_second_batch_on():
    on_main = []

    def note(batch, rng):
        on_main.append(threading.current_thread() is threading.main_thread())
        return batch

    fit(linear(), optax.sgd(0.1), data().stream(8, batch_transform=note, threads=2), steps=6)
    assert on_main[:6] == [True] + [False] * 5


def test_to_device_sends_ahead_contiguous_and_narrowed(monkeypatch):
    sent, real = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sent.append(x) or real(x, *to))
    x = np.asfortranarray(arrays(8)["X"], np.float64)
    batch = next(jd.to_device(itertools.repeat({"X": x}), prefetch=2))
    assert [(each.flags.c_contiguous, each.dtype) for each in sent] == [(True, np.float32)] * 3
    np.testing.assert_array_equal(batch["X"], x)
