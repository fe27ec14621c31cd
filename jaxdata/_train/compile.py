"""Compiled programs, kept between calls, and the one that runs several training steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._train import flat
from jaxdata._train.signature import remembered, signature
from jaxdata._train.step import Arrays, Step

#: A dispatch's metrics: their names, and an array of one line per step. One transfer fetches it.
Table = dict[tuple[str, ...], Any]


class Program:
    """A compiled function that is shared by all functions of the same signature."""

    def __init__(self, function: Callable[..., Any], donate: bool) -> None:
        self._function = function
        self.traces = 0
        self.run = jax.jit(self._trace, donate_argnums=(0,) * donate)

    def _trace(self, *arguments: Any) -> Any:
        self.traces += 1
        return self._function(*arguments)

    @classmethod
    def of(cls, function: Callable[..., Any], donate: bool = False) -> "Program":
        """The program of this function, which may donate its first argument."""
        program = remembered((signature(function), donate), lambda: cls(function, donate))
        # New shapes trace the caller's function: what an earlier one reads may have changed since.
        program._function = function  # noqa: SLF001
        return program


@dataclasses.dataclass(frozen=True)
class OneStep:
    """A step of fixed structure, with its metrics as one vector."""

    step: Step
    structure: flat.Structure

    def __call__(self, leaves: flat.Leaves, batch: Arrays, key: Any) -> tuple[flat.Leaves, Table]:
        leaves, metrics = self.step(self.structure, leaves, batch, key)
        names = tuple(sorted(metrics, key=lambda name: (name != "loss", name)))
        return leaves, {names: jnp.array([metrics[name] for name in names])}

    def has_convolution(self, leaves: flat.Leaves, batch: Arrays) -> bool:
        """Whether the step convolves. The trace that tells is used again when compiling."""
        traced = Program.of(self).run.trace(leaves, batch, jax.random.key(0))
        return _convolves(traced.jaxpr)


def _convolves(part: Any) -> bool:
    if isinstance(part, tuple | list):
        return any(_convolves(item) for item in part)
    return any(
        equation.primitive.name == "conv_general_dilated"
        or _convolves(list(equation.params.values()))
        for equation in getattr(part, "eqns", ())
    )


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Up to `capacity` steps in one call.

    The count is an argument, not a shape, so one program serves every count and the places where
    logs, checkpoints or a restart cut the run can't change a bit of the result.
    """

    one: OneStep
    capacity: int
    #: On a mesh: the shardings that the arrays must keep, and that of a batch.
    shardings: tuple[Any, ...] | None
    batch_sharding: Any

    def __call__(
        self, leaves: flat.Leaves, control: Any, inputs: Any, resident: Arrays | None
    ) -> tuple[flat.Leaves, Table]:
        """`control` is the first step, the count, then the seed's key; `inputs` a batch a step.

        With `resident` columns, `inputs` holds row numbers instead.
        """
        first, count, root = control[0], control[1], jax.random.wrap_key_data(control[2:])
        step = Program.of(self.one).run

        def advance(index: Any, leaves: flat.Leaves) -> tuple[flat.Leaves, Table]:
            batch = inputs if self.capacity == 1 else jax.tree.map(lambda x: x[index], inputs)
            if resident is not None:
                batch = {
                    name: column.at[batch].get(
                        mode="promise_in_bounds", wrap_negative_indices=False
                    )
                    for name, column in resident.items()
                }
                if self.shardings is not None:
                    batch = jax.lax.with_sharding_constraint(batch, self.batch_sharding)
            leaves, line = step(leaves, batch, jax.random.fold_in(root, first + index))
            if self.shardings is not None:
                leaves = jax.lax.with_sharding_constraint(leaves, list(self.shardings))
            return leaves, line

        if self.capacity == 1:
            leaves, line = advance(0, leaves)
            return leaves, {names: values[None] for names, values in line.items()}

        def body(index: Any, carry: tuple[flat.Leaves, Table]) -> tuple[flat.Leaves, Table]:
            leaves, line = advance(index, carry[0])
            return leaves, {names: carry[1][names].at[index].set(line[names]) for names in line}

        zero = jnp.zeros_like(count)
        shapes = jax.eval_shape(advance, zero, leaves)[1]
        table = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(zero, count, body, (leaves, table))
