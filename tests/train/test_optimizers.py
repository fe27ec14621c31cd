import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from tests.train.toys import Net, arrays, assert_same, data, fit, linear, numbers, row_losses

SGD = optax.sgd(0.1)


@pytest.mark.parametrize("updates", [0, 2])
def test_training_further_takes_the_next_batch_however_many_updates_a_step_makes(updates):
    def step(model, optimizer, batch, key):
        optimizer.step[...] += updates
        return {"row": batch["row"][0]}

    def interrupt(step, metrics):
        if step == 5:
            raise KeyboardInterrupt

    model, stream = linear(), data(row=np.arange(50)).stream(2, shuffle=False)
    options = {"train_step": step, "log_every": 1, "steps_per_dispatch": 1}
    optimizer = fit(model, SGD, stream, steps=3, **options).optimizer
    with pytest.raises(KeyboardInterrupt):
        fit(model, optimizer, stream, steps=7, callback=interrupt, **options)
    result = fit(model, nnx.clone(optimizer), stream, steps=7, **options)
    assert result.history == [{"step": 6, "row": 10}, {"step": 7, "row": 12}]


def test_a_stream_that_was_moved_on_is_refused_with_advice_that_works():
    stream = data().stream(8)
    stream.set_state(stream.get_state() | {"step": 4})
    with pytest.raises(ValueError, match=r"to step 4, but fit would read it from step 0.*\] = 4"):
        fit(linear(), SGD, stream, steps=5)
    optimizer = nnx.Optimizer(model := linear(), SGD, wrt=nnx.Param)
    optimizer.step[...] = 4
    with warnings.catch_warnings(action="error", category=UserWarning):
        (entry,) = fit(model, optimizer, stream, steps=5).history
    assert entry["loss"] == pytest.approx(row_losses(linear(), stream.at(4))[0].mean(), rel=1e-5)
    assert fit(model, optimizer, stream, steps=6).step == 6  # the stream now lags


LEFT, RIGHT = data(seed=1), data(seed=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stream",
    [
        LEFT.stream(8, seed=1),
        LEFT.stream(4),
        LEFT.stream(8, shuffle=False),
        jd.mix([LEFT, RIGHT], 8),
    ],
)
def test_a_used_optimizer_refuses_its_data_in_another_order_also_after_other_data(stream):
    optimizer = fit(model := linear(), SGD, LEFT.stream(8), steps=1).optimizer
    fit(model, optimizer, data(seed=3).stream(8, seed=5), steps=2)
    with pytest.raises(ValueError, match="another stream.*a new optimizer"):
        fit(model, nnx.clone(optimizer), stream, steps=3)
    assert fit(model, optimizer, LEFT.stream(8, transform=lambda row, _: row), steps=3).step == 3


@pytest.mark.slow
def test_a_used_optimizer_refuses_other_mixture_weights():
    optimizer = fit(model := linear(), SGD, jd.mix([LEFT, RIGHT], 8), steps=1).optimizer
    with pytest.raises(ValueError, match="another stream"):
        fit(model, optimizer, jd.mix([LEFT, RIGHT], 8, weights=[1, 3]), steps=2)


def test_no_steps_train_nothing_and_say_so():
    with pytest.warns(UserWarning, match="Nothing was trained.*stop at step 0"):
        result = fit(model := linear(), SGD, data().stream(8), steps=0)
    assert (result.step, result.history) == (0, [])
    assert_same(model, linear())


def spoiled():
    x = arrays(24)["X"]
    x[10, 0] = np.inf
    return data(24, X=x).stream(8, shuffle=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(SGD, 3),
        optax.MultiSteps(SGD, 1, should_skip_update_fn=optax.skip_not_finite),
    ],
    ids=["apply_if_finite", "skip_not_finite"],
)
def test_a_skipped_batch_reaches_neither_weights_nor_statistics_nor_history(tx):
    model, expected, stream = Net(), Net(), spoiled()
    model.drop.rate = expected.drop.rate = 0.0
    with pytest.warns(UserWarning, match="skipped 1 update"):
        result = fit(model, tx, stream, steps=3, resident=False)
    (entry,) = fit(expected, SGD, [stream.at(0), stream.at(2)]).history
    assert_same(model, expected, 1e-6)
    assert result.history == [pytest.approx(entry | {"step": 3})]


@pytest.mark.slow
def test_an_optimizer_that_gives_up_skipping_still_raises():
    with pytest.raises(FloatingPointError, match="no longer finite"):
        fit(model := linear(), optax.apply_if_finite(SGD, 0), spoiled(), steps=3)
    assert all(np.isfinite(array).all() for array in numbers(model))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.MultiSteps.gradient_transformation])
def test_the_loss_is_passed_on_through_multi_steps(wrap):
    def keep_value(updates, state, params=None, *, value):
        return updates, {"value": value}

    inner = optax.GradientTransformationExtraArgs(lambda _: {"value": jnp.zeros(())}, keep_value)
    stream = data().stream(8)
    result = fit(linear(), wrap(optax.MultiSteps(inner, 2)), stream, steps=2, resident=False)
    kept = result.optimizer.opt_state.inner_opt_state["value"][...]
    assert kept == pytest.approx(row_losses(linear(), stream.at(1))[0].mean(), rel=1e-5)


@pytest.mark.slow
def test_schedule_free_is_validated_at_its_evaluation_weights():
    model, held_out = linear(), data(seed=1)
    tx = optax.contrib.schedule_free_sgd(1.0, b1=0.5)
    result = fit(
        model, optax.chain(optax.clip(9), tx), data().stream(8), steps=5, validation=held_out
    )
    at_training_weights = jd.evaluate(model, held_out)["loss"]
    z = result.optimizer.opt_state[1].z
    for name in ("kernel", "bias"):
        getattr(model, name)[...] = 2 * getattr(model, name)[...] - z[name][...]
    expected = row_losses(model, arrays(seed=1))[0].mean()
    assert result.history[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert abs(at_training_weights - expected) > 1e-3


def test_a_custom_step_needs_no_optimizer_and_can_train_further():
    def step(model, optimizer, batch, key):
        model.bias[...] += batch["row"].sum()
        return {}

    model, stream = linear(), data(row=np.arange(50)).stream(2, shuffle=False)
    first = fit(model, None, stream, steps=2, train_step=step)
    fit(model, first.optimizer, stream, steps=4, train_step=step)
    np.testing.assert_array_equal(model.bias[...], sum(range(8)))


def test_an_update_without_an_optimizer_is_refused():
    def step(model, optimizer, batch, key):
        optimizer.update(model, nnx.grad(lambda m: m(batch["X"]).sum())(model))
        return {}

    for train_step in (None, step):
        with pytest.raises(TypeError, match="optimizer=None"):
            fit(linear(), None, data().stream(2), steps=1, train_step=train_step)
