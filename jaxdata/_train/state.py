"""Who holds the weights while they train.

The run works on copies that nobody else can see, so it may donate them. The model meanwhile holds
the last weights known to be finite, which is what it keeps if the run fails.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdata._device.placement import Placement
from jaxdata._train import flat
from jaxdata._train.feed import free_memory

# The most of the free memory that a spare set of weights may take.
_SPARE_FRACTION = 0.125


@jax.jit
def _copies(leaves: flat.Leaves) -> flat.Leaves:
    return [jnp.copy(leaf) for leaf in leaves]


@jax.jit
def _non_finite(leaves: flat.Leaves) -> Any:
    return jnp.array([jnp.sum(~jnp.isfinite(leaf), dtype=jnp.int32) for leaf in leaves])


class Weights:
    """The arrays of a model and its optimizer, flat and on the devices."""

    def __init__(self, model: Any, optimizer: Any, placement: Placement, donate: bool) -> None:
        self._objects, self._placement, self._donate = (model, optimizer), placement, donate
        self.structure, leaves = flat.split(self._objects)
        self._variables = flat.variables(self._objects, leaves)
        self.leaves = placement.place(leaves)
        size = sum(leaf.addressable_data(0).nbytes for leaf in self.leaves)
        self._spare = not placement.any_host(size > _SPARE_FRACTION * free_memory(placement))
        #: The arrays that the model holds, unless they have been given up for donation.
        self._shown: flat.Leaves | None = leaves
        self._adopt()

    def _adopt(self) -> None:
        state = self.structure.treedef.unflatten(range(len(self.leaves)))
        self._params = jax.tree.leaves(nnx.filter_state(state, nnx.Param))
        self._allowed = self._count_non_finite()  # a parameter may hold -inf on purpose
        self._release()

    def _count_non_finite(self) -> Any:
        with self._placement.context():
            return self._placement.to_host(_non_finite([self.leaves[i] for i in self._params]))

    def _release(self) -> None:
        if self._donate and not self._spare:
            self._store(self.leaves)
            self._shown = None

    def are_finite(self) -> bool:
        """Whether training has put no NaN or infinity into a parameter."""
        return bool((self._count_non_finite() <= self._allowed).all())

    def show(self, earlier: flat.Leaves | None = None) -> None:
        """Put the current weights, or ones that `spare` gave, into the model."""
        self._shown = self._placement.give_back(self.leaves) if earlier is None else earlier
        self._store(self._shown)

    def _store(self, leaves: flat.Leaves) -> None:
        if self._variables is None:
            self.structure.update(self._objects, leaves)
            return
        for variable, leaf in zip(self._variables, leaves, strict=True):
            variable.set_raw_value(leaf)

    def were_replaced(self) -> bool:
        """Whether the model holds other arrays than `show` gave it. Quick enough for every step."""
        if self._variables is None:
            return not _same(flat.split(self._objects)[1], self._shown)
        return not _same([variable.get_raw_value() for variable in self._variables], self._shown)

    def reclaim(self, visited: bool) -> None:
        """Take the weights back after `show`, with the changes of users' code if it has run."""
        if visited:
            self.structure, leaves = flat.split(self._objects)
            self._variables = flat.variables(self._objects, leaves)
            replaced, self._shown = not _same(leaves, self._shown), leaves
            if self._placement.any_host(replaced):
                self.leaves = self._placement.place(leaves)
                self._adopt()
                return
        if self._donate:
            with self._placement.context():
                self.leaves = _copies(self.leaves)
            self._release()

    def spare(self) -> flat.Leaves | None:
        """The arrays that the model holds now, if there is room to keep them."""
        return self._shown if self._spare else None

    def are_worth_showing(self) -> bool:
        """After an exception: whether the current weights are better than those in the model."""
        try:
            jax.block_until_ready(self.leaves)
        except Exception:  # the step failed on the device, and left nothing
            return False
        # With several hosts a check could wait for ever on one that has not failed.
        return self._shown is None or self._placement.hosts > 1 or self.are_finite()


def _same(these: flat.Leaves, those: flat.Leaves | None) -> bool:
    return those is not None and len(these) == len(those) and all(map(operator.is_, these, those))
