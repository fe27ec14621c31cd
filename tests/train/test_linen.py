"""`from_linen`, against Linen's own `apply`."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxdata as jd
from tests.train.toys import arrays, assert_same, data, fit

pytestmark = pytest.mark.slow

X = arrays()["X"]


class Net(linen.Module):
    rate: float = 0.5

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(8)(x))
        return linen.Dense(3)(linen.Dropout(self.rate, deterministic=not train)(x))


class Noisy(linen.Module):
    @linen.compact
    def __call__(self, x, *, deterministic=False):
        return linen.Dense(3)(linen.Dropout(0.5)(x, deterministic))


def wrapped(module, seed=0):
    return jd.from_linen(module, X[:1], rngs=nnx.Rngs(seed))


def variables(model):
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    return {name: nnx.to_pure_dict(nnx.state(model.net, kind)) for name, kind in kinds.items()}


def test_a_step_updates_weights_and_batch_statistics_as_linen_does():
    model, batch = wrapped(net := Net(0.0)), arrays()
    start = variables(model)

    def loss(params):
        logits, new = net.apply(start | {"params": params}, X, True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), new

    grads, new = jax.jit(jax.grad(loss, has_aux=True))(start["params"])
    new["params"] = jax.tree.map(lambda w, g: w - 0.1 * g, start["params"], grads)
    fit(model, optax.sgd(0.1), [batch])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), variables(model), new)


@pytest.mark.parametrize(
    ("net", "mode"),
    [
        (Net(), {"train": False}),
        (Noisy(), {"deterministic": True}),
        (linen.Sequential([linen.Dense(3)]), {}),
    ],
)
def test_dropout_is_on_in_training_and_off_in_evaluation(net, mode):
    model = wrapped(net)
    result = fit(model, optax.sgd(0.1), data().stream(8), steps=3, validation=data(seed=1))
    expected = net.apply(variables(model), X, **mode)
    np.testing.assert_allclose(jd.predict(model, data()), expected, atol=1e-5)
    scores = jd.evaluate(model, data(seed=1))
    assert result.history[-1]["val_loss"] == pytest.approx(scores["loss"], rel=1e-5)
    assert np.array_equal(model(X), model(X)) == (not mode)


def test_a_run_resumes_and_restores(tmp_path):
    def train(steps, **options):
        model = wrapped(Net())
        fit(model, optax.adam(0.1), data().stream(8), steps=steps, accumulate=2, ema=0.5, **options)
        return model

    train(2, checkpoint_dir=tmp_path)
    assert_same(resumed := train(4, checkpoint_dir=tmp_path), train(4))
    jd.restore(other := wrapped(Net(), 1), tmp_path)
    assert jd.evaluate(other, data()) == jd.evaluate(resumed, data())


def test_a_bridge_by_hand_is_not_evaluated_in_training_mode():
    bridge = nnx.bridge.ToNNX(Noisy(), rngs=nnx.Rngs(0)).lazy_init(X)
    for model in (bridge, nnx.Sequential(bridge)):
        with pytest.raises(ValueError, match="deterministic=False.*from_linen"):
            jd.predict(model, data())
    found = jd.predict(bridge, data(), fn=lambda m, batch: m(batch["X"], deterministic=True))
    np.testing.assert_allclose(found, bridge(X, deterministic=True), atol=1e-5)


def test_a_bridge_without_modes_takes_class_names():
    bridge = nnx.bridge.ToNNX(linen.Dense(3), rngs=nnx.Rngs(0)).lazy_init(X)
    rows = data().map(dict, spec={"y": jd.Field((), np.int64, names="abc")})
    fit(bridge, optax.sgd(0.1), rows.stream(8), steps=1)
    assert (jd.class_names(bridge), bridge(X).shape) == ({"y": ("a", "b", "c")}, (50, 3))


def test_a_mode_that_is_a_field_is_switched():
    class Block(linen.Module):
        deterministic: bool = True

        def setup(self):
            self.dense, self.dropout = linen.Dense(3), linen.Dropout(0.5)

        def __call__(self, x):
            return self.dropout(self.dense(x), self.deterministic)

    model = wrapped(Block())
    assert 0.3 < (model(X) == 0).mean() < 0.7
    want = Block().apply({"params": variables(model)["params"]}, X)
    np.testing.assert_allclose(jd.predict(model, data()), want, atol=1e-5)


def test_dropout_that_no_mode_reaches_is_refused():
    class Hidden(linen.Module):
        @linen.compact
        def __call__(self, x, **options):
            return linen.Dropout(0.5, deterministic=not options.get("train"))(linen.Dense(3)(x))

    with pytest.raises(ValueError, match="Hidden would train with its dropout off.*train=False"):
        wrapped(Hidden())


def test_a_module_around_a_trained_one_has_its_classes_unless_it_adds_layers():
    model = wrapped(linen.Dense(3))
    rows = data().map(dict, spec={"y": jd.Field((), np.int64, names="abc")})
    fit(model, optax.sgd(0.1), rows.stream(8), steps=1)
    assert jd.class_names(nnx.Sequential(model, nnx.Dropout(0), nnx.log_softmax)) == {
        "y": ("a", "b", "c")
    }
    assert jd.class_names(nnx.Sequential(model, nnx.Linear(3, 3, rngs=nnx.Rngs(0)))) == {}
