"""`fit` beside the tutorial loop and the bare compiled step, all with Adam at batch 128."""

import importlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd

_SECONDS = 4


def _model(name: str) -> nnx.Module:
    if name == "mlp":
        return jd.models.MLP(784, 10, hidden=(128,), rngs=nnx.Rngs(0))
    if name == "narrow":
        return jd.models.MLP(784, 10, hidden=(16,) * 6, rngs=nnx.Rngs(0))
    return jd.models.CNN((28, 28, 1), 10, rngs=nnx.Rngs(0))


def rate(run: Callable[[int], Any], batch: int = 128) -> dict[str, float]:
    """Examples a second of `run(steps)`, once it is compiled, over about four seconds."""
    jax.block_until_ready(run(2))
    steps = 4
    while True:
        began = time.perf_counter()
        jax.block_until_ready(run(steps))
        seconds = time.perf_counter() - began
        if seconds > _SECONDS / 2:
            return {"rate": steps * batch / seconds}
        steps = int(steps * min(_SECONDS / seconds, 10))


def _loss(model: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def _step(model: Any, optimizer: nnx.Optimizer, batch: Any, loss: Callable = _loss) -> jax.Array:
    value, grads = nnx.value_and_grad(loss)(model, batch)
    optimizer.update(model, grads)
    return value


def fit(_: Path, model: str, **switches: Any) -> dict[str, float]:
    """Whole calls of `fit`, with shuffling, dequantizing noise and metrics."""
    network, stream = _model(model), jd.load("fashion_mnist", download=False).stream(128)
    options = {"preprocess": jd.preprocess.preprocess_batch, "progress": False, **switches}
    return rate(lambda n: jd.fit(network, optax.adam(1e-3), stream, steps=n, **options).step)


def bare(_: Path, model: str) -> dict[str, float]:
    """Flat, donated state and one constant float batch: no input, noise or accuracy."""
    batch = jd.load("fashion_mnist", download=False).stream(128).at(0)
    x, y = jnp.asarray(batch["image"] / 256, jnp.float32), jnp.asarray(batch["label"])
    return bare_rate(_model(model), _loss, (x, y))


def bare_rate(network: nnx.Module, loss: Callable, batch: Any, size: int = 128) -> dict[str, float]:
    """The rate of a hand-written step on `loss(network, batch)`, for `size` examples a batch."""
    graph, state = nnx.split((network, nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)))
    leaves, tree = jax.tree.flatten(state)

    def flat_step(leaves: list[jax.Array], batch: Any) -> Any:
        pair = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
        value = _step(*pair, batch, loss)
        return jax.tree.leaves(nnx.state(pair)), value

    compiled = jax.jit(flat_step, donate_argnums=0)

    def run(steps: int) -> Any:
        for _ in range(steps):
            leaves[:], value = compiled(leaves, batch)
        return value

    return rate(run, size)


def own_loop(_: Path, ours: bool, model: str) -> dict[str, float]:
    """A user's loop over a stream, with `make_train_step` or the same step under `nnx.jit`."""
    network, stream = _model(model), jd.load("fashion_mnist", download=False).stream(128)
    optimizer = nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)
    key, prepare = jax.random.key(0), jd.preprocess.preprocess_batch

    def plain(network: Any, optimizer: nnx.Optimizer, batch: Any, key: jax.Array) -> Any:
        def objective(network: Any) -> Any:
            loss, metrics = jd.losses.cross_entropy(network, prepare(batch, key))
            return loss.mean(), metrics["accuracy"].mean()

        metrics, grads = nnx.value_and_grad(objective, has_aux=True)(network)
        optimizer.update(network, grads)
        return metrics

    step = jd.make_train_step(preprocess=prepare) if ours else nnx.jit(plain)

    def run(steps: int) -> Any:
        for _ in range(steps):
            metrics = step(network, optimizer, next(stream), key)
        return metrics

    return rate(run)


def saving(_: Path, blocking: bool) -> dict[str, float]:
    """How long a checkpoint of 1 GB holds up training; a blocking one is `jaxdata.save`."""
    importlib.import_module("orbax.checkpoint")  # a run pays for this once

    network, stream = _model("mlp"), jd.load("fashion_mnist", download=False).stream(128)
    rng = np.random.default_rng(0)
    network.tables = nnx.List(
        nnx.Variable(jnp.asarray(rng.standard_normal(15_625_000, np.float32))) for _ in range(16)
    )
    began, gaps = time.perf_counter(), []

    def callback(step: int, _: Any) -> None:
        nonlocal began
        gaps.append(time.perf_counter() - began)
        if not blocking and step > 8 and step % 8 == 7:  # real checkpoints lie further apart
            while not Path(folder, f"jaxdata-step-{step - 7:08d}", "manifest.json").exists():
                time.sleep(0.01)
        if step % 8 == 4:  # or the tables would count as frozen, and be stored only once
            for table in network.tables:
                table[...] = (table[...] + 1).block_until_ready()
        began = time.perf_counter()
        if blocking and step % 8 == 0:
            jd.save(network, folder)

    with tempfile.TemporaryDirectory() as folder:
        options = {} if blocking else {"checkpoint_dir": folder, "checkpoint_every": 8}
        options |= {
            "log_every": 1,
            "callback": callback,
            "preprocess": jd.preprocess.preprocess_batch,
        }
        jd.fit(network, optax.sgd(0.1), stream, steps=31, progress=False, **options)
    seconds = float(np.median(gaps[8::8]) - np.median(gaps[1:8]))
    return {"rate": 1 / seconds, "seconds": seconds, "step": float(np.median(gaps[1:8]))}


def tutorial(data: Path, model: str, eager: bool = True) -> dict[str, float]:
    """The tutorial recipe's batches and an `nnx.jit` step, dequantizing before it or inside it."""
    from benchmarks import tf_data

    network, batches = _model(model), iter(tf_data.tutorial(data))
    optimizer = nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)
    key, inner = jax.random.key(0), nnx.jit(_step) if eager else _step

    def whole(network: Any, optimizer: nnx.Optimizer, batch: Any, step: Any) -> jax.Array:
        noise = jax.random.uniform(jax.random.fold_in(key, step), batch["image"].shape)
        return inner(network, optimizer, ((batch["image"] + noise) / 256, batch["label"]))

    outer = whole if eager else nnx.jit(whole)

    def run(steps: int) -> Any:
        for step in range(steps):
            loss = outer(network, optimizer, next(batches), step)
        return loss

    run(470)  # an epoch, which fills its cache and compiles the short last batch
    return rate(run)
