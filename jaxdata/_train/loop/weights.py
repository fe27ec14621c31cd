"""The arrays of the model and the optimizer, on their way out of those objects and back in.

Between `take` and `show` the loop has arrays that nobody else can see, so it may donate them. At
all other times, such as during a callback, the model has the weights.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdata._train.job import Job
from jaxdata._train.loop.feed import free_memory
from jaxdata._train.step import flat, optimizers

# The most of the free memory that a rollback copy may take.
_ROLLBACK_FRACTION = 0.125


@jax.jit
def _count_non_finite(leaves: flat.Leaves) -> jax.Array:
    return jnp.array([jnp.sum(~jnp.isfinite(leaf), dtype=jnp.int32) for leaf in leaves])


class Weights:
    """All that a step changes.

    Attributes:
        leaves: The arrays that the loop trains.
        step: The count of steps that they have taken.
        step_in_model: That count for the arrays in the model; None if it has no usable ones.
    """

    def __init__(self, job: Job) -> None:
        self._objects, self._placement, self._donate = job.objects, job.placement, job.speed.donate
        size = 0
        for leaf in flat.split(job.objects)[1]:
            shape = job.placement.sharding_of(leaf).shard_shape(np.shape(leaf))
            size += math.prod(shape) * jax.typeof(leaf).dtype.itemsize
        room = _ROLLBACK_FRACTION * free_memory(job.placement)
        self._has_room = not job.placement.any_host(size > room)
        self.step_in_model: int | None = None
        #: What `show` gave the model, until it is taken again.
        self._shown: flat.Leaves = []

    def take(self, step: int, afresh: bool) -> tuple[int, flat.Leaves] | None:
        """Read the model's arrays. Returns a step and arrays to roll back to, if there is room."""
        if afresh:
            self.variables = flat.Variables(self._objects)
        replaced = afresh and self.were_replaced()
        leaves, self._shown = self.variables.read(self._objects), []
        if replaced:
            self._placement.check_equal(leaves)
        if self._donate and not self._has_room:
            self._take_over(leaves)
        else:
            self.leaves = self._placement.place(leaves, copy=self._donate)
        self.step = step
        if replaced:
            self._params = self.variables.structure.indices(nnx.Param)
            self._allowed = self._non_finite()  # a parameter may hold -inf on purpose
        return (step, leaves) if self._has_room else None

    def _take_over(self, leaves: flat.Leaves) -> None:
        """Copy one array at a time. Each original is freed unless the user holds it."""
        try:
            self.variables.write(self._objects, [np.zeros(0)] * len(leaves))
            for i in range(len(leaves)):
                (leaves[i],) = jax.block_until_ready(self._placement.place([leaves[i]], copy=True))
        finally:
            self.variables.write(self._objects, leaves)
        self.leaves = leaves

    def put_back(self, rollback: tuple[int, flat.Leaves] | None) -> None:
        """Leave the model with the only copy of the arrays, or of those to roll back to."""
        if rollback:
            self.step, self.leaves = rollback
        self.show()
        self.leaves = []

    def show(self) -> None:
        """Put the arrays into the model and the optimizer, unless a failed step has lost them."""
        self.step_in_model = None
        if self.leaves:
            self._shown, self.step_in_model = self._placement.give_back(self.leaves), self.step
            self.variables.write(self._objects, self._shown)

    def were_replaced(self) -> bool:
        """Whether any host's model holds other arrays than it was shown."""
        same = flat.identical(self.variables.read(self._objects), self._shown)
        return self._placement.any_host(not same)

    def are_finite(self) -> bool:
        """Whether training has put no NaN or infinity into a parameter."""
        return all(self._non_finite() <= self._allowed)

    def _non_finite(self) -> np.ndarray:
        params = [self.leaves[i] for i in self._params]
        with self._placement.context():
            return self._placement.to_host(_count_non_finite(params))

    def survived(self) -> bool:
        """After an exception, whether there still are arrays."""
        try:
            jax.block_until_ready(self.leaves)
        except Exception:  # the step failed on the device, and left nothing
            self.leaves = []
            return False
        return True

    def count_batches(self) -> None:
        """Leave the optimizer knowing the step to carry on from."""
        if self.step_in_model is not None:
            optimizers.set_batches_seen(self._objects[1], self.step_in_model)
