"""The training state, and its way out of the user's model and back in.

Between `read_from_model` and `write_to_model` the loop has arrays that nobody else can see, so it
may donate them. At all other times, such as while hooks run, the model has the weights.
"""

import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdata._device.placement import Placement
from jaxdata._train.loop.feed import free_memory
from jaxdata._train.step import flat

# The most of the free memory that a rollback copy may take.
_ROLLBACK_FRACTION = 0.125


class State(NamedTuple):
    """All that a step changes: the count of steps, and the arrays of the model and optimizer."""

    step: int
    structure: flat.Structure
    leaves: flat.Leaves


@jax.jit
def _count_non_finite(leaves: flat.Leaves) -> Any:
    return jnp.array([jnp.sum(~jnp.isfinite(leaf), dtype=jnp.int32) for leaf in leaves])


class Weights:
    """Moves the state between a model with its optimizer and the devices."""

    def __init__(self, objects: tuple[Any, Any], placement: Placement, donate: bool) -> None:
        self._objects, self._placement, self._donate = objects, placement, donate
        size = 0
        for leaf in flat.split(objects)[1]:
            shape = placement.sharding_of(leaf).shard_shape(np.shape(leaf))
            size += math.prod(shape) * jax.typeof(leaf).dtype.itemsize
        self._has_room = not placement.any_host(size > _ROLLBACK_FRACTION * free_memory(placement))
        #: What `write_to_model` gave the model, until it is read again.
        self._written: State | None = None

    def read_from_model(self, step: int, after_user_code: bool) -> tuple[State, State | None]:
        """The state to train, and the rollback copy if there is room for one."""
        placement, written, self._written = self._placement, self._written, None
        if written is None or after_user_code:
            structure, leaves = flat.split(self._objects)
            self._variables = structure, flat.variables(self._objects, leaves)
        else:
            structure, leaves = written.structure, written.leaves
        replaced = written is None or (
            after_user_code and placement.any_host(not _same(leaves, written.leaves))
        )
        del written
        if replaced:
            placement.check_equal(leaves)
        rollback_copy = State(step, structure, leaves) if self._has_room else None
        if self._donate and not self._has_room:
            self._take_over(structure, leaves)
        else:
            leaves = placement.place(leaves, copy=self._donate)
        if replaced:
            self._params = structure.indices(nnx.Param)
            self._allowed = self._non_finite(leaves)  # a parameter may hold -inf on purpose
        return State(step, structure, leaves), rollback_copy

    def _take_over(self, structure: flat.Structure, leaves: flat.Leaves) -> None:
        """Copy one array at a time. Each original is freed unless the user holds it."""
        try:
            self._store(structure, [np.zeros(0)] * len(leaves))
            for i in range(len(leaves)):
                (leaves[i],) = jax.block_until_ready(self._placement.place([leaves[i]], copy=True))
        finally:
            self._store(structure, leaves)

    def write_to_model(self, state: State) -> None:
        """Put the state into the model and the optimizer."""
        self._written = state._replace(leaves=self._placement.give_back(state.leaves))
        self._store(state.structure, self._written.leaves)

    def _store(self, structure: flat.Structure, leaves: flat.Leaves) -> None:
        known, variables = self._variables
        if variables is None or structure is not known:
            structure.update(self._objects, leaves)
            return
        for variable, leaf in zip(variables, leaves, strict=True):
            variable.set_raw_value(leaf)

    def were_replaced(self) -> bool:
        """Whether the model holds other arrays than were written. Quick enough for every step."""
        assert self._written is not None
        if (variables := self._variables[1]) is None:
            return not _same(flat.split(self._objects)[1], self._written.leaves)
        return not _same([v.get_raw_value() for v in variables], self._written.leaves)

    def is_finite(self, state: State) -> bool:
        """Whether training has put no NaN or infinity into a parameter."""
        return bool((self._non_finite(state.leaves) <= self._allowed).all())

    def _non_finite(self, leaves: flat.Leaves) -> Any:
        with self._placement.context():
            return self._placement.to_host(_count_non_finite([leaves[i] for i in self._params]))

    def after_exception(self, state: State, rollback_copy: State | None) -> State | None:
        """The best state to leave in the model."""
        try:
            jax.block_until_ready(state.leaves)
        except Exception:  # the step failed on the device, and left nothing
            return rollback_copy
        # With several hosts a check could wait for ever on one that has not failed.
        sound = rollback_copy is None or self._placement.hosts > 1 or self.is_finite(state)
        return state if sound else rollback_copy


def _same(these: flat.Leaves, those: flat.Leaves) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
