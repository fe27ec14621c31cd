import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from tests.train.toys import Net, arrays, assert_same, data, fit, jitter, linear, row_losses

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def sgd(model, rate=0.1, wrt=nnx.Param):
    return nnx.Optimizer(model, optax.sgd(rate), wrt=wrt)


def test_a_step_is_weighted_gradient_descent_as_worked_by_hand():
    model, batch = linear(), arrays(8) | {"_weight": np.arange(8, dtype=np.float32)}
    batch["y"][2] = -1
    per_row, logits = row_losses(model, batch)
    weights = batch["_weight"] * (batch["y"] >= 0) / 7
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    gradient = batch["X"].T @ ((softmax - np.eye(3)[batch["y"]]) * weights[:, None])
    expected = np.array(model.kernel[...]) - 0.1 * gradient
    metrics = jd.make_train_step()(model, sgd(model), batch, KEY)
    assert metrics.keys() == {"loss", "accuracy", "grad_norm"}
    assert metrics["loss"] == pytest.approx((per_row * weights).sum(), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((logits.argmax(1) == batch["y"]).sum() / 7)
    np.testing.assert_allclose(model.kernel[...], expected, atol=1e-6)


@pytest.mark.parametrize("unlabelled", [False, True])
def test_the_weighted_loss_equals_that_of_keras(monkeypatch, tmp_path, unlabelled):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    model, batch, by_class = linear(), arrays(16), np.array([0.5, 2.0, 7.0], np.float32)
    batch["y"][:3] = -1 if unlabelled else 0
    theirs = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    logits = np.asarray(model(batch["X"]))
    expected = float(theirs(batch["y"], logits, sample_weight=by_class[batch["y"]]))
    result = fit(model, optax.sgd(0.1), [batch], preprocess=pp.class_weight(by_class))
    assert result.history[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_batch_without_any_label_changes_nothing():
    model, batch = linear(), arrays(8) | {"y": np.full(8, -1)}
    assert jd.make_train_step()(model, sgd(model), batch, KEY)["loss"] == 0
    assert_same(model, linear())


def test_padding_is_not_learnt_from():
    padded, short = linear(), linear()
    fit(padded, optax.sgd(0.1), data(5).batches(8, "pad"))
    fit(short, optax.sgd(0.1), data(5).batches(8))
    assert_same(padded, short, 1e-6)


def test_a_loop_of_make_train_step_equals_fit():
    ours, theirs, stream = Net(), Net(), data().stream(8)
    step, optimizer = jd.make_train_step(preprocess=jitter), sgd(ours)
    keys = [jax.random.fold_in(jax.random.key(5), s) for s in range(9)]
    by_hand = [step(ours, optimizer, stream.at(s), key)["loss"] for s, key in enumerate(keys)]
    result = fit(theirs, optax.sgd(0.1), stream, steps=9, seed=5, log_every=1, preprocess=jitter)
    np.testing.assert_allclose([entry["loss"] for entry in result.history], by_hand, rtol=1e-5)
    assert_same(ours, theirs, 1e-5)
    again = Net()
    fit(again, optax.sgd(0.1), stream, steps=9, seed=5, train_step=step)
    assert_same(again, theirs, 1e-5)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda m, b, k: m(b["X"]).mean(), ValueError, r"one value per example, shape \[8\]"),
        (lambda m, b, k: m(b["X"])[:, :1], ValueError, r"'loss' has shape \[8, 1\]"),
        (lambda m, b, k: (m(b["X"])[:, 0], {"top": m(b["X"])}), ValueError, "'top' has shape"),
        (lambda m, b, k: None, TypeError, "A loss returns an array"),
    ],
)
def test_a_loss_must_give_one_value_an_example(loss, error, message):
    model = linear()
    with pytest.raises(error, match=message):
        jd.make_train_step(loss)(model, sgd(model), arrays(8), KEY)


def test_wrong_arguments_of_a_step_are_named():
    model, step = linear(), jd.make_train_step()
    with pytest.raises(TypeError, match="must be an nnx.Optimizer"):
        step(model, optax.sgd(0.1), arrays(8), KEY)
    with pytest.raises(TypeError, match="A batch is a dict"):
        step(model, sgd(model), tuple(arrays(8).values()), KEY)
    with pytest.raises(ValueError, match="'_weight' must hold one value per example"):
        step(model, sgd(model), arrays(8) | {"_weight": np.ones((8, 3))}, KEY)
    with pytest.raises(ValueError, match="selects nothing"):
        step(model, sgd(model, wrt=nnx.PathContains("absent")), arrays(8), KEY)


def test_frozen_layers_keep_their_weights_and_batch_statistics():
    model, fresh = Net(), Net()
    head = nnx.All(nnx.Param, nnx.PathContains("head"))
    fit(model, sgd(model, wrt=head), data().stream(8), steps=5)
    assert_same(model.body, fresh.body)
    assert_same(model.norm, fresh.norm)
    assert not np.array_equal(model.head.kernel[...], fresh.head.kernel[...])
    assert model.norm.use_running_average is False


def test_a_model_in_evaluation_mode_trains_in_training_mode_and_keeps_its_flags():
    plain, resting = Net(), Net()
    resting.eval()
    for model in (plain, resting):
        fit(model, optax.sgd(0.1), data().stream(8), steps=5, preprocess=jitter)
    assert_same(plain, resting)
    assert plain.norm.mean[...].any()
    assert (resting.drop.deterministic, plain.drop.deterministic) == (True, False)


def test_a_part_in_evaluation_mode_stays_in_it():
    model = Net()
    model.norm.eval()
    fit(model, optax.sgd(0.1), data().stream(8), steps=5)
    assert not model.norm.mean[...].any()
    assert model.drop.rngs.count[...] == 5


@pytest.mark.parametrize("resting", [["body"], ["body", "top"]])
def test_a_frozen_part_keeps_evaluation_mode_while_the_rest_trains(resting):
    class Tuned(nnx.Module):
        def __init__(self):
            self.body, self.top = Net(), linear()
            if "top" in resting:
                self.top = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(1)), self.top)

        def __call__(self, x):
            return self.body(x) + self.top(x)

    model = Tuned()
    for name in resting:
        getattr(model, name).eval()
    optimizer = sgd(model, wrt=nnx.All(nnx.Param, nnx.PathContains("top")))
    fit(model, optimizer, data().stream(8), steps=3, resident=False)
    assert_same(model.body, Net())
    assert "top" not in resting or model.top.layers[0].rngs.count[...] == 3


def test_a_fresh_attention_layer_trains_with_its_dropout_on():
    def attention(**mode):
        return nnx.MultiHeadAttention(
            1, 2, decode=False, dropout_rate=0.5, rngs=nnx.Rngs(0), **mode
        )

    def loss(model, batch, key):
        return model(batch["X"].reshape(-1, 2, 2)).sum((1, 2))

    fresh, told = attention(), attention(deterministic=False)
    for model in (fresh, told):
        fit(model, optax.sgd(0.1), data().stream(8), steps=2, loss=loss, resident=False)
    assert_same(fresh, told)
    assert (fresh.rngs.count[...], fresh.deterministic) == (2, None)


def test_a_custom_step_gets_weights_and_its_own_metrics_on_unlabelled_data():
    def step(model, optimizer, batch, key):
        def objective(model):
            return (batch["_weight"] * jnp.square(model(batch["X"])).sum(1)).mean()

        value, grads = nnx.value_and_grad(objective)(model)
        optimizer.update(model, grads)
        return {"size": value, "weight": batch["_weight"].mean()}

    rows = jd.from_arrays({"X": arrays()["X"]})
    result = fit(
        linear(),
        optax.sgd(0.05),
        rows.stream(8),
        steps=40,
        log_every=20,
        train_step=step,
        preprocess=lambda batch, key: batch | {"_weight": jnp.full(8, 2.0)},
    )
    first, last = result.history
    assert last["size"] < first["size"] / 20
    assert (last["weight"], int(result.optimizer.step[...])) == (2.0, 40)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda m, o, b, k: 1.0, TypeError, "must return a dict"),
        (lambda m, o, b, k: {"x": b["X"]}, ValueError, "scalars.*'x'"),
        (lambda m, o, b, k: setattr(m, "new", nnx.Variable(1.0)) or {}, ValueError, "variable new"),
        (lambda m, o, b, k: m.bias.set_value(b["X"]) or {}, ValueError, "changed bias from"),
    ],
)
def test_a_faulty_custom_step_is_explained(step, error, message):
    with pytest.raises(error, match=message):
        fit(linear(), optax.sgd(0.1), data().stream(8), steps=1, train_step=step)


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_sown_values_tied_weights_and_bfloat16_train():
    class Odd(nnx.Module):
        def __init__(self):
            self.one = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
            self.two = self.one
            self.constant = jnp.array([0.0, 0.0, 0.0, -jnp.inf])
            self.calls = nnx.Variable(0)

        def __call__(self, x):
            self.sow(nnx.Intermediate, "hidden", hidden := self.one(x))
            self.calls.set_value(self.calls.get_value() + 1)
            return self.two(hidden) + self.constant

    model = Odd()
    history = fit(model, optax.adam(0.05), data().stream(8), steps=40, log_every=20).history
    assert history[1]["loss"] < history[0]["loss"]
    assert model.one is model.two
    assert (model.one.kernel.dtype, int(model.calls[...])) == (jnp.bfloat16, 40)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(8)(x))
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=not train)(linen.relu(x)))


def test_a_linen_model_trains_through_the_bridge():
    class Bridged(nnx.Module):
        def __init__(self):
            wrapped = nnx.bridge.ToNNX(LinenNet(), rngs=nnx.Rngs(0, dropout=1))
            self.net = wrapped.lazy_init(jnp.zeros((1, 4)))
            self.deterministic = False

        def __call__(self, x):
            if self.deterministic:
                return self.net(x)
            return self.net(x, train=True, mutable=["batch_stats"])

    model = Bridged()
    result = fit(model, optax.adam(0.05), data(200).stream(32), steps=60, validation=data(seed=1))
    assert result.history[-1]["val_accuracy"] > 0.8
    assert all(x.any() for x in jax.tree.leaves(nnx.state(model, nnx.BatchStat)))
    with pytest.raises(TypeError, match="jaxdata.from_linen"):
        fit(LinenNet(), optax.adam(0.05), data().stream(8), steps=1)


def test_a_hand_written_linen_loop_uses_streams_and_preprocessing():
    net, stream = linen.Dense(3), data().stream(16)
    prepare = pp.chain(jitter, pp.class_weight([1.0, 1.0, 1.0]))

    @jax.jit
    def step(params, batch, key):
        def objective(params):
            ready = prepare(batch, key)
            per_row, _ = losses.cross_entropy(lambda x: net.apply(params, x), ready)
            return (per_row * ready["_weight"]).mean()

        return jax.tree.map(lambda p, g: p - g, params, jax.grad(objective)(params))

    params = net.init(KEY, stream.at(0)["X"])
    for s in range(60):
        params = step(params, next(stream), jax.random.fold_in(KEY, s))
    assert (net.apply(params, arrays()["X"]).argmax(1) == arrays()["y"]).mean() > 0.9


def test_make_train_step_follows_changes_to_the_model_between_calls_and_lets_it_go():
    step, batch, key = jd.make_train_step(), arrays(8), jax.random.key(0)
    models = Net(), Net()
    pairs = [(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)) for model in models]
    changes = [
        lambda model: None,
        lambda model: model.head.bias.set_value(jnp.ones(3)),
        lambda model: setattr(model.head, "bias", nnx.Param(jnp.arange(3.0))),
        lambda model: setattr(model.drop, "rate", 0.0),
        lambda model: model.norm.eval(),
    ]
    for change in changes:
        for pair, train in zip(pairs, [step, jd.make_train_step()], strict=True):
            change(pair[0])
            train(*pair, batch, key)
        assert_same(*models)
    gone = weakref.ref(models[0].head)
    del models, pairs, pair
    gc.collect()
    assert gone() is None


def test_a_line_search_is_sent_to_a_train_step_of_your_own():
    with pytest.raises(TypeError, match="line search.*train_step="):
        fit(linear(), optax.lbfgs(), data().stream(8), steps=1)
