"""The run behind fixtures/v1/checkpoint: `train(Total(), folder, 3)` with format version 1.

Those files stand for users' checkpoints. Never write them anew; add a folder for a new format.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd


class Total(nnx.Module):
    def __init__(self):
        self.total = nnx.Param(jnp.zeros(()))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def train(model, folder, steps):
    stream = jd.from_arrays({"x": np.arange(16, dtype=np.float32)}).stream(2, shuffle=False)
    options = {"steps": steps, "log_every": 1, "progress": False, "checkpoint_dir": folder}
    optimizer = optax.sgd(1.0, momentum=0.5)
    return jd.fit(
        model, optimizer, stream, loss=lambda m, b, key: -m.total[...] * b["x"], **options
    )


def expected(steps):
    """Gradient descent with momentum, worked by hand; every number is exact in float32."""
    total = velocity = 0.0
    for step in range(steps):
        velocity = 0.5 * velocity + (2 * step + 0.5)
        total += velocity
    return total
