"""What one call to the device does: gather batches, make keys, and take several steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._device.columns import Column
from jaxdata._device.placement import Placement
from jaxdata._train.step import flat
from jaxdata._train.step.accumulate import convolves
from jaxdata._train.step.batches import Arrays
from jaxdata._train.step.step import Step

#: A dispatch's metrics: their names, and a row of values, or several rows. One transfer fetches it.
Table = dict[tuple[str, ...], Any]
_Carry = tuple[flat.Leaves, Table]


class Dispatch:
    """Steps over flat weights, ready to be traced.

    Their count is an argument, not a shape, so one program serves every count and the places where
    logs, checkpoints or a restart cut the run can't change a bit of the result. A GPU stops to test
    such a count at every step, so there full dispatches get a second program, of the same body.
    """

    def __init__(
        self, step: Step, placement: Placement, structure: flat.Structure, shardings: list[Any]
    ) -> None:
        def one_step(leaves: flat.Leaves, batch: Arrays, key: Any) -> _Carry:
            leaves, metrics = step(structure, leaves, batch, key)
            names = tuple(sorted(metrics, key=lambda name: (name != "loss", name)))
            return leaves, {names: jnp.array([metrics[name] for name in names])}

        self._step = jax.jit(one_step)  # so that its uses below share one trace
        self._placement, self._shardings = placement, shardings
        #: Left to itself, XLA may return a weight split otherwise than the next call takes it.
        self.out_shardings = placement.mesh and (shardings, None)

    def has_convolution(self, leaves: flat.Leaves, batch: Arrays) -> bool:
        """Whether a step on batches like this one convolves."""
        return convolves(self._step.trace(leaves, batch, jax.eval_shape(jax.random.key, 0)).jaxpr)

    def __call__(
        self,
        leaves: flat.Leaves,
        control: Any,
        count: Any,
        inputs: Any,
        resident: dict[str, Column] | None,
    ) -> _Carry:
        """The new weights, and the metrics.

        `control` is the first step, then the seed's key. `inputs` is a batch, or with `resident`
        columns its row numbers. A list of one stands for several of them, stacked, of which the
        first `count` are used; None is all.
        """
        first, root = control[0], jax.random.wrap_key_data(control[1:])

        stacked, zero = isinstance(inputs, list), jnp.zeros_like(first)

        @jax.jit
        def advance(index: Any, leaves: flat.Leaves) -> _Carry:
            batch = jax.tree.map(lambda x: x[index], inputs[0]) if stacked else inputs
            if resident:
                batch = {name: column.take(batch) for name, column in resident.items()}
                batch = self._constrained(batch, self._placement.batch_sharding())
            leaves, row = self._step(leaves, batch, jax.random.fold_in(root, first + index))
            return self._constrained(leaves, self._shardings), row

        if not stacked:
            return advance(zero, leaves)

        def body(index: Any, carry: _Carry) -> _Carry:
            leaves, row = advance(index, carry[0])
            return leaves, jax.tree.map(lambda rows, x: rows.at[index].set(x), carry[1], row)

        capacity = len(jax.tree.leaves(inputs)[0])
        row = advance.eval_shape(zero, leaves)[1]
        table = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row)
        stop = jnp.uint32(capacity) if count is None else count
        return jax.lax.fori_loop(zero, stop, body, (leaves, table))

    def _constrained(self, arrays: Any, shardings: Any) -> Any:
        on_mesh = self._placement.mesh
        return jax.lax.with_sharding_constraint(arrays, shardings) if on_mesh else arrays
