"""Data that lies on the device, and the route that GPUs take."""

import jax
import numpy as np
import optax
import pytest

import jaxdata as jd
from jaxdata._device import columns
from jaxdata._device.placement import Placement
from jaxdata._train.loop import feed
from jaxdata._train.step import compile
from tests.train import toys

pytestmark = pytest.mark.slow


def train(**options):
    model, stream = toys.Net(), toys.data().stream(8)
    options = {"steps": 23, "log_every": 10, "preprocess": toys.jitter, **options}
    return model, toys.fit(model, optax.adam(1e-2), stream, **options).history


def out_of_memory(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")


def test_columns_are_sent_in_chunks_and_stored_flat(monkeypatch):
    monkeypatch.setattr(columns, "_CHUNK_BYTES", 100)
    images, asked = np.arange(23 * 12, dtype=np.int16).reshape(23, 2, 2, 3), []

    def read(view, rows):
        asked.append(len(rows))
        return {"image": images[rows.start : rows.stop]}

    view = jd.from_arrays({"image": images})._view
    monkeypatch.setattr(type(view), "read", read)
    (column,) = columns.upload(view, Placement(None)).values()
    assert column.values.shape == (23, 12) and max(asked) == 4
    np.testing.assert_array_equal(column.take(np.arange(23)[::-1]), images[::-1])


def test_data_that_does_not_fit_is_streamed_unless_residency_was_asked_for(monkeypatch):
    expected, _ = train(resident=False)
    monkeypatch.setattr(feed, "upload", out_of_memory)
    with pytest.warns(UserWarning, match="streamed instead"):
        toys.assert_same(train()[0], expected)
    with pytest.raises(RuntimeError, match="(?s)RESOURCE_EXHAUSTED.*resident=False"):
        train(resident=True)


@pytest.mark.parametrize("donated", [False, True])
def test_a_step_without_room_beside_the_data_is_taken_again_on_a_stream(monkeypatch, donated):
    expected, history = train(resident=False)
    call = compile.Program.__call__

    def crowded(self, leaves, control, *inputs):
        if inputs[-1] is not None and control[0] > 10:
            for leaf in leaves * donated:
                leaf.delete()
            out_of_memory()
        return call(self, leaves, control, *inputs)

    monkeypatch.setattr(feed, "_MAX_STEPS", 4)
    monkeypatch.setattr(feed.Resident, "max_steps", 4)
    monkeypatch.setattr(compile.Program, "__call__", crowded)
    with pytest.warns(UserWarning, match="streamed instead"):
        model, found = train()
    toys.assert_same(model, expected, 1e-5)
    assert found == [pytest.approx(entry, abs=1e-5) for entry in history]


def test_on_a_gpu_full_dispatches_have_a_static_count(monkeypatch):
    expected, _ = train(steps=103, log_every=50)
    call, counts = compile.Program.__call__, []

    def watched(self, leaves, control, count, *inputs):
        counts.append(count)
        return call(self, leaves, control, count, *inputs)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(compile.Program, "__call__", watched)
    model, _ = train(steps=103, log_every=50, steps_per_dispatch=25)
    assert counts == [None] * 4 + [3]
    toys.assert_same(model, expected, 1e-5)
