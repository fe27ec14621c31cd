"""Small models and data for the tests of the training loop."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdata as jd

ROWS, FEATURES, CLASSES = 50, 4, 3


def arrays(rows=ROWS, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, FEATURES)).astype(np.float32)
    return {"X": x, "y": x[:, :CLASSES].argmax(1)}


def data(rows=ROWS, seed=0, **fields):
    return jd.from_arrays(arrays(rows, seed) | fields)


def linear():
    return nnx.Linear(FEATURES, CLASSES, rngs=nnx.Rngs(0))


class Net(nnx.Module):
    """Has every kind of state: parameters, batch statistics and a random stream."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(FEATURES, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(8, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.body(x)))))


def jitter(batch, key=None):
    noise = 0 if key is None else 0.1 * jax.random.normal(key, batch["X"].shape)
    return batch | {"X": batch["X"] + noise}


def fit(*args, **kwargs):
    return jd.fit(*args, progress=False, **kwargs)


def numbers(module):
    """Copies of all the arrays of a module."""
    leaves = jax.tree.leaves(nnx.state(module))
    keys = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
    return [np.array(jax.random.key_data(x) if k else x) for x, k in zip(leaves, keys, strict=True)]


def assert_same(one, other, tolerance=0.0):
    for a, b in zip(numbers(one), numbers(other), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def row_losses(model, batch):
    """A linear model's cross-entropy and logits, by NumPy in float64."""
    logits = batch["X"].astype(np.float64) @ np.array(model.kernel[...]) + np.array(model.bias[...])
    chosen = logits[np.arange(len(logits)), batch["y"]]
    return np.log(np.exp(logits).sum(1)) - chosen, logits


@contextlib.contextmanager
def compilations():
    """The names of the programs that XLA compiles within the block."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
