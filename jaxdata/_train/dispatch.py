"""What one call to the device does: gather batches, make keys, and take several steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._device.placement import Placement
from jaxdata._train import flat
from jaxdata._train.step import Arrays, Step

#: A dispatch's metrics: their names, and an array of one row per step. One transfer fetches it.
Table = dict[tuple[str, ...], Any]


class Dispatch:
    """Steps over flat weights, ready to be traced.

    Their count is an argument, not a shape, so one program serves every count and the places where
    logs, checkpoints or a restart cut the run can't change a bit of the result.
    """

    def __init__(
        self, step: Step, placement: Placement, structure: flat.Structure, shardings: list[Any]
    ) -> None:
        def one_step(leaves: flat.Leaves, batch: Arrays, key: Any) -> tuple[flat.Leaves, Table]:
            leaves, metrics = step(structure, leaves, batch, key)
            names = tuple(sorted(metrics, key=lambda name: (name != "loss", name)))
            return leaves, {names: jnp.array([metrics[name] for name in names])}

        self._step = jax.jit(one_step)  # so that its uses below share one trace
        self._placement, self._shardings = placement, shardings

    def has_convolution(self, leaves: flat.Leaves, resident: Arrays, batch_size: int) -> bool:
        """Whether a step on rows of these columns convolves."""
        sharding = None if self._placement.mesh is None else self._placement.batch_sharding()
        batch = {
            name: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype, sharding=sharding)
            for name, x in resident.items()
        }
        return _convolves(self._step.trace(leaves, batch, jax.eval_shape(jax.random.key, 0)).jaxpr)

    def __call__(
        self, leaves: flat.Leaves, control: Any, inputs: Any, resident: Arrays | None
    ) -> tuple[flat.Leaves, Table]:
        """`control` is the first step, the count, then the seed's key.

        `inputs` is a batch, or with `resident` columns its row numbers. A list of one stands for
        several of them, stacked.
        """
        first, count, root = control[0], control[1], jax.random.wrap_key_data(control[2:])
        on_mesh = self._placement.mesh is not None

        def advance(index: Any, leaves: flat.Leaves, batch: Any) -> tuple[flat.Leaves, Table]:
            if resident is not None:
                batch = {
                    name: x.at[batch].get(mode="promise_in_bounds", wrap_negative_indices=False)
                    for name, x in resident.items()
                }
                if on_mesh:
                    batch = jax.lax.with_sharding_constraint(
                        batch, self._placement.batch_sharding()
                    )
            leaves, row = self._step(leaves, batch, jax.random.fold_in(root, first + index))
            if on_mesh:
                leaves = jax.lax.with_sharding_constraint(leaves, self._shardings)
            return leaves, row

        if not isinstance(inputs, list):
            leaves, row = advance(0, leaves, inputs)
            return leaves, jax.tree.map(lambda values: values[None], row)

        @jax.jit
        def advance_at(index: Any, leaves: flat.Leaves) -> tuple[flat.Leaves, Table]:
            return advance(index, leaves, jax.tree.map(lambda x: x[index], inputs[0]))

        def body(index: Any, carry: tuple[flat.Leaves, Table]) -> tuple[flat.Leaves, Table]:
            leaves, row = advance_at(index, carry[0])
            return leaves, jax.tree.map(lambda rows, x: rows.at[index].set(x), carry[1], row)

        zero, capacity = jnp.zeros_like(count), len(jax.tree.leaves(inputs)[0])
        row = advance_at.eval_shape(zero, leaves)[1]
        table = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row)
        return jax.lax.fori_loop(zero, count, body, (leaves, table))


def _convolves(part: Any) -> bool:
    if isinstance(part, tuple | list):
        return any(_convolves(item) for item in part)
    return any(
        equation.primitive.name == "conv_general_dilated"
        or _convolves(list(equation.params.values()))
        for equation in getattr(part, "eqns", ())
    )
