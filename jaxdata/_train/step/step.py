"""One training step: preprocessing, the objective, and the update."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdata import losses
from jaxdata._core.errors import listing
from jaxdata._train.metrics import ROWS, SKIPPED, UNLABELLED
from jaxdata._train.step import ema, flat, modes, optimizers
from jaxdata._train.step.accumulate import accumulated
from jaxdata._train.step.diagnosis import label_fault

Arrays = dict[str, Any]
Loss = Callable[..., Any]
Preprocess = Callable[..., Any]
TrainStep = Callable[[Any, Any, Any, Any], Mapping[str, Any]]

#: Among a loss's metrics, how many items each row's values are means of.
COUNT = "_count"


def check_functions(**functions: Any) -> None:
    """Refuse arguments that are neither functions nor None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            advice = " Join several with preprocess.chain." if name == "preprocess" else ""
            raise TypeError(f"{name} must be a function, got {function!r:.80}.{advice}")


def preprocessed(preprocess: Preprocess | None, batch: Arrays, key: Any = None) -> Arrays:
    """The batch after `preprocess`; no key means evaluation."""
    if preprocess is None:
        return dict(batch)
    result = preprocess(dict(batch), key)
    if not isinstance(result, Mapping):
        raise TypeError(f"preprocess must return the batch, a dict; got {type(result).__name__}.")
    # Padding must stay uncounted even when `preprocess` builds a new dict.
    return {name: batch[name] for name in ("_mask", "_weight") if name in batch} | dict(result)


def per_example(loss: Loss | None, model: Any, batch: Arrays, key: Any) -> tuple[Arrays, Any]:
    """The loss and its metrics, one value per row, and which rows count."""
    result = (loss or losses.cross_entropy)(model, batch, key)
    values, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not hasattr(values, "shape") or not isinstance(metrics, Mapping) or "loss" in metrics:
        raise TypeError(
            "A loss returns an array, or (array, {name: array}) with no metric named 'loss'; "
            f"got {result!r:.120}."
        )
    columns = {"loss": values, **metrics}
    sizes = [jnp.shape(x)[:1] for x in jax.tree.leaves(batch) if jnp.ndim(x)]
    shape = values.shape if values.shape in sizes else sizes[0]
    for name, column in columns.items():
        if jnp.shape(column) != shape:
            raise ValueError(
                f"The loss must give one value per example, shape {list(shape)}, but {name!r} has "
                f"shape {list(jnp.shape(column))}. Reduce over the other axes only: the mean over "
                "the batch is taken for you, with weights and padding accounted for."
            )
    mask = jnp.asarray(columns.pop("_mask", jnp.ones(shape)), bool)
    return {name: _widened(column) for name, column in columns.items()}, with_mask(batch, mask)[
        "_mask"
    ]


def check_not_negative(columns: Arrays, name: str) -> None:
    """Refuse a negative `_count` or `_weight`, once its values are known."""
    lowest = np.asarray(columns.get(name, 0)).min()
    if lowest < 0:
        raise ValueError(f"{name!r} holds {lowest:g}, but it must not be negative.")


def with_mask(batch: Arrays, real: Any) -> Arrays:
    """The batch with a `_mask` that is false, too, where `real` is."""
    if "_mask" in batch:
        real &= _column(batch, "_mask", real.shape).astype(bool)
    return batch | {"_mask": real}


def _column(batch: Arrays, name: str, shape: tuple[int, ...]) -> Any:
    if jnp.shape(batch[name]) not in (shape, (*shape, 1)):
        raise ValueError(
            f"{name!r} must hold one value per example, shape {list(shape)}, "
            f"got {list(jnp.shape(batch[name]))}."
        )
    return jnp.reshape(batch[name], shape)


def _widened(values: Any) -> Any:
    values = jnp.asarray(values)
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)


class Step(NamedTuple):
    """A step as plain Python over flat arrays, ready to be traced."""

    loss: Loss | None
    preprocess: Preprocess | None
    custom: TrainStep | None = None
    accumulate: int = 1
    #: The decay of the averaged weights, if there are any.
    ema: float | None = None

    def __call__(
        self, structure: flat.Structure, leaves: flat.Leaves, batch: Arrays, key: Any
    ) -> tuple[flat.Leaves, Arrays]:
        model, optimizer = objects = structure.merge(leaves)
        modes.for_training(model, optimizer)
        batch, key = self.prepare(batch, key)
        metrics = _scalars((self.custom or self._gradient_step)(model, optimizer, batch, key))
        if self.ema is not None:
            ema.update(model, optimizer, self.ema)
        after = structure.leaves_after(objects, leaves)
        skipped = optimizers.skipped_update(optimizer)
        if skipped is not None:
            metrics[SKIPPED] = _widened(skipped)
            for i in structure.indices(nnx.BatchStat):  # the bad batch has reached these too
                after[i] = jnp.where(skipped, leaves[i], after[i])
        return after, metrics

    def prepare(self, batch: Arrays, key: Any) -> tuple[Arrays, Any]:
        """The preprocessed batch, and the key that is left for the loss."""
        if self.preprocess is None:
            return batch, key
        first, second = jax.random.split(key)
        return preprocessed(self.preprocess, batch, first), second

    def label_fault(self, objects: Any, batch: Arrays, key: Any) -> str | None:
        """What is wrong with the labels or weights of a batch whose loss was not finite."""
        model, optimizer = nnx.clone(objects)
        modes.for_training(model, optimizer)

        def score(prepared: Arrays) -> None:
            check_not_negative(prepared, "_weight")
            if self.custom is None:
                check_not_negative(per_example(self.loss, model, prepared, key)[0], COUNT)
            else:
                self.custom(model, optimizer, prepared, key)

        return label_fault(batch, lambda batch: self.prepare(batch, key)[0], score)

    def _gradient_step(self, model: Any, optimizer: Any, batch: Arrays, key: Any) -> Arrays:
        gradient = functools.partial(self._gradient, optimizer.wrt)
        if self.accumulate > 1:
            gradient = functools.partial(accumulated, gradient, self.accumulate)
        grads, metrics = gradient(model, batch, key)
        takes_value = optimizers.takes_value(optimizer.tx)
        optimizer.update(model, grads, **({"value": metrics["loss"]} if takes_value else {}))
        return metrics

    def _gradient(self, wrt: Any, model: Any, batch: Arrays, key: Any) -> tuple[Any, Arrays]:
        def objective(model: Any) -> tuple[Any, Arrays]:
            columns, mask = per_example(self.loss, model, batch, key)
            if "_weight" in batch:
                weights = _column(batch, "_weight", mask.shape)
                # A compiled step can refuse only with NaN; fit then finds the cause.
                columns["loss"] *= jnp.where(weights < 0, jnp.nan, weights)
            means = _means(columns, mask)
            if COUNT not in columns:
                real = jnp.count_nonzero(batch["_mask"]) if "_mask" in batch else mask.size
                means[UNLABELLED] = real - mask.sum()
            return means["loss"], means

        with nnx.set_graph_mode(True):  # tree mode has no DiffState
            gradient = nnx.grad(objective, argnums=nnx.DiffState(0, wrt), has_aux=True)
        grads, metrics = gradient(model)
        if not jax.tree.leaves(grads):
            raise ValueError(f"The optimizer's wrt={wrt!r} selects nothing to train.")
        return grads, metrics


def _means(columns: Arrays, mask: Any) -> Arrays:
    """Each column's mean over the rows that count, or over their items if there is a `_count`."""
    counts = jnp.where(mask, jax.lax.stop_gradient(columns.get(COUNT, 1.0)), 0)
    counts = jnp.where(counts < 0, jnp.nan, counts)
    total = counts.sum()
    return {ROWS: total} | {
        name: jnp.where(counts != 0, column * counts, 0).sum() / jnp.where(total > 0, total, 1)
        for name, column in columns.items()
        if name != COUNT
    }


def _scalars(metrics: Any) -> Arrays:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"train_step must return a dict such as {{'loss': loss}}, got {metrics!r:.80}. "
            "It changes the model and the optimizer in place."
        )
    if wrong := [name for name, x in metrics.items() if name == "step" or jnp.shape(x) != ()]:
        raise ValueError(
            f"A step's metrics are scalars, and none is named 'step'; change {listing(wrong)}."
        )
    return {name: _widened(value) for name, value in metrics.items()}
