"""One batch's gradient as the weighted mean of its micro-batches' gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jaxdata._train.metrics import ROWS, UNLABELLED
from jaxdata._train.step import flat
from jaxdata._train.step.objective import mean, with_mask


def accumulated(gradient: Callable, count: int, model: Any, batch: dict, key: Any) -> tuple:
    """What `gradient(model, batch, key)` gives, from `count` calls on parts of the batch.

    The model's state, such as dropout's, goes from each call to the next.
    """
    structure, leaves = flat.split((model,))
    scalars = {name: x for name, x in batch.items() if not any(map(jnp.ndim, jax.tree.leaves(x)))}
    parts = _split({name: x for name, x in batch.items() if name not in scalars}, count)

    dtypes = None  # of the gradients, known once `sums` has been traced

    @jax.jit
    def sums(leaves: flat.Leaves, index: Any) -> tuple:
        nonlocal dtypes
        objects = structure.merge(leaves)
        part = jax.tree.map(lambda x: x[:, index], parts) | scalars
        grads, metrics = gradient(*objects, part, jax.random.fold_in(key, index))
        dtypes = jax.tree.map(jnp.result_type, grads)
        counts = {name: metrics.pop(name) for name in (ROWS, UNLABELLED) if name in metrics}
        weight = counts[ROWS].astype(metrics["loss"].dtype)
        # Gradients in bfloat16 are thereby summed in float32.
        weighted = jax.tree.map(lambda x: x * weight, (grads, metrics))
        return structure.leaves_after(objects, leaves), (weighted, counts)

    def add(carry: Any, index: Any) -> tuple:
        leaves, more = sums(carry[0], index)
        return (leaves, jax.tree.map(jnp.add, carry[1], more)), None

    traced = sums.trace(leaves, jnp.uint32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.out_info[1])
    unroll = jax.default_backend() == "cpu" and convolves(traced.jaxpr)
    indices = jnp.arange(count, dtype=jnp.uint32)
    (leaves, (totals, counts)), _ = jax.lax.scan(add, (leaves, zeros), indices, unroll=unroll)
    structure.update((model,), leaves)
    grads, metrics = jax.tree.map(lambda total: mean(total, counts[ROWS]), totals)
    return jax.tree.map(jnp.astype, grads, dtypes), metrics | counts


def _split(batch: dict[str, Any], count: int) -> dict[str, Any]:
    """Each field as `[rows, count, ...]`. Every `count`-th row lies on every device."""
    lengths = {name: len(jax.tree.leaves(x)[0]) for name, x in batch.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"accumulate splits a batch by rows, but its fields have {lengths}.")
    rows = max(lengths.values())
    if rows % count:  # such as the last batch of a pass
        index = jnp.arange(rows + -rows % count)
        batch = with_mask(jax.tree.map(lambda x: x[index % rows], batch), index < rows)
    return jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:]), batch)


def convolves(jaxpr: Any) -> bool:
    """Whether a jaxpr convolves. XLA's CPU backend runs such gradients far slower in a loop."""
    primitives = {equation.primitive.name for equation in jaxpr.eqns}
    return "conv_general_dilated" in primitives or any(map(convolves, subjaxprs(jaxpr)))
