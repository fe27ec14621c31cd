"""An exponential moving average of the weights.

It is kept on the optimizer, so it is placed, checkpointed and carried on with that state.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdata._checks import at_least_float32
from jaxdata._device.placement import on_own_mesh
from jaxdata._train.checkpoints.snapshot import Snapshot

_ATTRIBUTE = "jaxdata_ema"
#: What comes before a weight's name, among the optimizer's arrays in a checkpoint.
PREFIX = f"{_ATTRIBUTE}.weights."


class _Average(nnx.Module):
    """The debiased average of each weight, by its name, and the count of steps in it."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self.count = nnx.Variable(jnp.zeros((), jnp.uint32))
        # In bfloat16, a step's share would round to nothing.
        self.weights = nnx.data(
            {
                name: nnx.Variable(at_least_float32(x))
                for name, x in weights.items()
                if jnp.issubdtype(x.dtype, jnp.inexact)
            }
        )


def attach(model: nnx.Module, optimizer: nnx.Optimizer, averaged: Any) -> None:
    """Average the float variables that a filter selects, or with None stop averaging."""
    if averaged is None:
        if hasattr(optimizer, _ATTRIBUTE):
            delattr(optimizer, _ATTRIBUTE)
    elif not hasattr(optimizer, _ATTRIBUTE):
        weights = Snapshot(model, averaged).arrays
        with on_own_mesh(weights), jax.transfer_guard("allow"):
            setattr(optimizer, _ATTRIBUTE, _Average(weights))


def update(model: nnx.Module, optimizer: nnx.Optimizer, decay: float) -> None:
    """Add the model's weights. The result is that of `optax.ema(decay, debias=True)`."""
    average, weights = getattr(optimizer, _ATTRIBUTE), Snapshot(model).arrays
    count = average.count.get_value() + 1
    average.count.set_value(count)
    share = (1 - decay) / -jnp.expm1(count.astype(jnp.float32) * math.log(decay))
    for name, variable in average.weights.items():
        old, new = variable.get_value(), weights[name]
        # A weight may hold -inf on purpose.
        variable.set_value(jnp.where(old == new, old, old + share * (new - old)))


def averaged_model(model: nnx.Module, optimizer: nnx.Optimizer) -> nnx.Module | None:
    """A copy of the model with the averaged weights, if there are any."""
    if not hasattr(optimizer, _ATTRIBUTE):
        return None
    copy = nnx.clone(model)
    state, weights = Snapshot(copy), nnx.as_pure(getattr(optimizer, _ATTRIBUTE).weights)
    with on_own_mesh(weights):
        state.update({name: x.astype(state.arrays[name].dtype) for name, x in weights.items()})
    return copy
