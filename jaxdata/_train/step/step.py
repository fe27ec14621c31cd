"""One training step: preprocessing, the gradient, and the update."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxdata._checks import at_least_float32
from jaxdata._core.errors import listing
from jaxdata._train.metrics import GRAD_NORM, SKIPPED
from jaxdata._train.step import ema, flat, modes, optimizers
from jaxdata._train.step.accumulate import accumulated
from jaxdata._train.step.batches import Arrays, Preprocess, explaining_absent_fields, preprocessed
from jaxdata._train.step.objective import Loss, objective

TrainStep = Callable[[Any, Any, Any, Any], Mapping[str, Any]]


def check_functions(**functions: Any) -> None:
    """Refuse arguments that are neither functions nor None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            advice = " Join several with preprocess.chain." if name == "preprocess" else ""
            raise TypeError(f"{name} must be a function, got {function!r:.80}.{advice}")


class Step(NamedTuple):
    """A step as plain Python over flat arrays, ready to be traced."""

    loss: Loss | None
    preprocess: Preprocess | None
    custom: TrainStep | None = None
    accumulate: int = 1
    #: The decay of the averaged weights, if there are any.
    ema: float | None = None
    #: Gives a batch the class ids that the model has learnt.
    align: Any = dict

    @explaining_absent_fields()
    def __call__(
        self, structure: flat.Structure, leaves: flat.Leaves, batch: Arrays, key: Any
    ) -> tuple[flat.Leaves, Arrays]:
        model, optimizer = objects = structure.merge(leaves)
        modes.for_training(*objects)
        update = self.custom or self._gradient_step
        metrics = update(model, optimizer, *self.prepare(batch, key))
        _check_scalars(metrics)
        if self.ema:
            ema.update(model, optimizer, self.ema)
        after = structure.leaves_after(objects, leaves)
        skipped = optimizers.skipped_update(optimizer)
        if skipped is not None:
            metrics = {**metrics, SKIPPED: skipped}
            for i in structure.indices(nnx.BatchStat):  # the bad batch has reached these too
                after[i] = jnp.where(skipped, leaves[i], after[i])
        return after, jax.tree.map(at_least_float32, dict(metrics))

    def prepare(self, batch: Arrays, key: Any) -> tuple[Arrays, Any]:
        """The preprocessed batch, and the key that is left for the loss."""
        batch = self.align(batch)
        if self.preprocess is None:
            return batch, key
        first, second = jax.random.split(key)
        return preprocessed(self.preprocess, batch, first), second

    def _gradient_step(self, model: Any, optimizer: Any, batch: Arrays, key: Any) -> Arrays:
        trained = nnx.DiffState(0, optimizer.wrt)

        def gradient(model: Any, batch: Arrays, key: Any) -> tuple[Any, Arrays]:
            with nnx.set_graph_mode(True):  # tree mode has no DiffState
                function = nnx.grad(
                    lambda model: objective(self.loss, model, batch, key),
                    argnums=trained,
                    has_aux=True,
                )
            return function(model)

        if self.accumulate > 1:
            grads, metrics = accumulated(gradient, self.accumulate, model, batch, key)
        else:
            grads, metrics = gradient(model, batch, key)
        if not jax.tree.leaves(grads):
            raise ValueError(f"The optimizer's wrt={optimizer.wrt!r} selects nothing to train.")
        extras = {"value": metrics["loss"]} if optimizers.takes_value(optimizer.tx) else {}
        try:
            optimizer.update(model, grads, **extras)
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise TypeError(
                "The optimizer needs more than the gradient and the loss, as a line search does: "
                f"{error}. Pass a train_step= that calls optimizer.update(model, grads, ...) with "
                "those; for optax.lbfgs they are value=, grad= and value_fn=."
            ) from error
        return {GRAD_NORM: optax.tree.norm(jax.tree.map(at_least_float32, grads))} | metrics


def _check_scalars(metrics: Any) -> None:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"train_step must return a dict such as {{'loss': loss}}, got {metrics!r:.80}. "
            "It changes the model and the optimizer in place."
        )
    if wrong := [name for name, value in metrics.items() if name == "step" or jnp.ndim(value)]:
        raise ValueError(
            f"A step's metrics are scalars, and none is named 'step'; change {listing(wrong)}."
        )
