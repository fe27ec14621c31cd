"""One small training job with dropout, batch norm and noise, and ways to run it in processes."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp

ROWS, BATCH, TAPE = 50, 8, 200


class Tape(nnx.Variable):
    pass


class Net(nnx.Module):
    """Keeps a tape of the rows and noise it was trained on, which checkpoints carry along."""

    def __init__(self, seed=0, hidden=8, dropout=0.2, **first):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(16, hidden, use_bias=False, rngs=rngs, **first)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.last = nnx.Linear(hidden, 3, rngs=rngs)
        self.steps = Tape(jnp.zeros((), jnp.int32))
        self.rows = Tape(jnp.full((TAPE, BATCH), -1, jnp.int32))
        self.noise = Tape(jnp.zeros((TAPE, BATCH)))

    def __call__(self, x):
        x = nnx.relu(self.norm(self.first(x.reshape(len(x), -1))))
        return self.last(self.drop(x) if self.drop else x)


def taping_loss(model, batch, key):
    if model.norm.use_running_average:
        return losses.cross_entropy(model, batch, key)
    step = model.steps[...]
    model.rows[...] = model.rows[...].at[step].set(batch["id"])
    model.noise[...] = model.noise[...].at[step].set(batch["X"][:, 0, 0, 0])
    model.steps[...] = step + 1
    return losses.cross_entropy(model, batch, key)


def columns(rows=ROWS):
    ids = np.arange(rows)
    image = (ids[:, None] * 7919 + np.arange(16) * 104729) ** 2 % 251
    return {
        "image": image.astype(np.uint8).reshape(rows, 4, 4, 1),
        "label": ids % 3,
        "id": ids,
        "name": np.array([f"row {i}" for i in ids], object),
    }


def data(rows=ROWS):
    return jd.from_arrays(columns(rows))


class Watched:
    """A source that notes which rows were read."""

    def __init__(self):
        self.spec, self.seen = data().spec, []

    def __len__(self):
        return ROWS

    def read(self, indices, fields):
        self.seen += indices.tolist()
        return {name: columns()[name][indices] for name in fields}


def train(model, steps, *, stream=None, optimizer=None, **options):
    options = {"progress": False, "loss": taping_loss, "log_every": 4, **options}
    stream = data().stream(BATCH, seed=1) if stream is None else stream
    optimizer = optax.adam(1e-2) if optimizer is None else optimizer
    return jd.fit(model, optimizer, stream, steps=steps, preprocess=pp.preprocess_batch, **options)


def whole(array):
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.is_fully_addressable:
        return np.array(array)
    return multihost_utils.process_allgather(array, tiled=True)


def weights(owner):
    flat = nnx.to_flat_state(nnx.state(owner))
    return {".".join(map(str, path)): whole(variable[...]) for path, variable in flat}


def assert_same(got, expected, tolerance=0.0):
    """The tape and the random state must be equal; the rest, to within the tolerance."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        exact = name == "noise" or value.dtype.kind != "f"
        np.testing.assert_allclose(got[name], value, 0, 0 if exact else tolerance, err_msg=name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(module, *arguments, devices=1, output=subprocess.PIPE):
    """A Python process on simulated CPU devices, which is gone when the block ends."""
    environment = {**os.environ, "no_grpc_proxy": "127.0.0.1"}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": ""}
    with subprocess.Popen(
        [sys.executable, "-m", f"tests.train.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
