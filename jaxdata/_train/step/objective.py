"""From a loss's values for each row to means: masks, weights and counts."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdata import losses
from jaxdata._checks import at_least_float32, per_row
from jaxdata._train.metrics import MINUS, PLAIN, ROWS, UNLABELLED
from jaxdata._train.step.batches import Arrays

Loss = Callable[..., Any]

#: Among a loss's metrics, how many items each row's values are means of.
COUNT = "_count"


def per_example(loss: Loss | None, model: Any, batch: Arrays, key: Any) -> tuple[Arrays, Any]:
    """The loss and its metrics, one value per row, and which rows count. A metric may be scalar."""
    result = (loss or _default_loss(batch))(model, batch, key)
    values, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not hasattr(values, "shape") or not isinstance(metrics, Mapping) or "loss" in metrics:
        raise TypeError(
            "A loss returns an array, or (array, {name: array}) with no metric named 'loss'; "
            f"got {result!r:.120}."
        )
    columns = {
        name: at_least_float32(column) for name, column in {"loss": values, **metrics}.items()
    }
    sizes = [jnp.shape(x)[:1] for x in jax.tree.leaves(batch) if jnp.ndim(x)]
    shape = values.shape if values.shape in sizes else sizes[0]
    for name, column in columns.items():
        if column.shape != shape and (column.ndim or name in ("loss", COUNT, "_mask")):
            raise ValueError(
                f"The loss must give one value per example, shape {list(shape)}, but {name!r} has "
                f"shape {list(column.shape)}. Reduce over the other axes only: the mean over "
                "the batch is taken for you, with weights and padding accounted for."
            )
    if "_mask" in columns and jnp.shape(batch.get("y", 0))[:1] == shape:
        columns |= _signs(batch["y"].reshape(*shape, -1), _has_three_classes(model, batch))
    mask = columns.pop("_mask", jnp.ones(shape)) != 0
    return columns, with_mask(batch, mask)["_mask"]


def _default_loss(batch: Arrays) -> Loss:
    """On packed rows each token counts once, or the mean would depend on how they were packed."""
    shapes = {getattr(batch.get(name), "shape", name) for name in ("y", "segment_ids", "positions")}
    return losses.token_cross_entropy if len(shapes) == 1 else losses.cross_entropy


def _has_three_classes(model: Any, batch: Arrays) -> bool:
    """Whether a layer has three outputs, and none could be the head for two classes."""
    arrays = jax.tree.leaves(nnx.state(model, nnx.Param)) or [batch.get("X", 0)]
    return {jnp.shape(x)[-1:] for x in arrays} & {(1,), (2,), (3,)} == {(3,)}


def _signs(labels: Any, three_classes: bool) -> Arrays:
    """The columns from which `check_signs` tells a class numbered -1 from missing labels."""
    minus = labels == -1
    # A row of -1 that counts shows a loss for which that is a value like any other.
    plain = (abs(labels) != 1).any(1) | minus.all(1)
    if labels.shape[1] == 2:  # +1 as a one-hot row
        plain &= (labels != jnp.arange(2)[None]).any(1)
    if three_classes:  # 0 proves nothing then. Class 2 does, as an id or in a one-hot row.
        other = (abs(labels) != 1) & (labels != 0)
        plain &= other.any(1) | labels[:, 2:3].any(1) | minus.all(1)
    return {MINUS: minus.any(1), PLAIN: plain}


def objective(loss: Loss | None, model: Any, batch: Arrays, key: Any) -> tuple[Any, Arrays]:
    """The mean weighted loss, and all the means with the number of rows or items in them."""
    columns, mask = per_example(loss, model, batch, key)
    if "_weight" in batch:
        columns["loss"] *= _nan_if_negative(per_row(batch, "_weight", mask.shape))
    means = {}
    if COUNT not in columns:
        means[UNLABELLED] = with_mask(batch, jnp.ones_like(mask))["_mask"].sum() - mask.sum()
    counts = _nan_if_negative(jnp.where(mask, jax.lax.stop_gradient(columns.pop(COUNT, 1.0)), 0))
    means[ROWS] = counts.sum()
    for name, column in columns.items():
        means[name] = mean(jnp.where(counts != 0, column * counts, 0).sum(), means[ROWS])
    return means["loss"], means


def mean(total: Any, count: Any) -> Any:
    """`total / count`; 0, not NaN, where nothing counted."""
    return total / jnp.where(count > 0, count, 1)


def _nan_if_negative(values: Any) -> Any:
    """A compiled step can refuse only with NaN. `fit` then finds the cause."""
    return jnp.where(values < 0, jnp.nan, values)


def check_not_negative(columns: Arrays, name: str) -> None:
    """Refuse a negative `_count` or `_weight`, once its values are known."""
    lowest = np.asarray(columns.get(name, 0)).min()
    if lowest < 0:
        raise ValueError(f"{name!r} holds {lowest:g}, but it must not be negative.")


def with_mask(batch: Arrays, real: Any) -> Arrays:
    """The batch with a `_mask` that is false, too, where `real` is."""
    if "_mask" in batch:
        real &= per_row(batch, "_mask", real.shape) != 0
    return batch | {"_mask": real}


def label_fault(batch: Arrays, prepare: Callable, score: Callable) -> str | None:
    """Run preprocessing and the loss eagerly, where they check labels, and give their complaint."""
    prepared = {}
    # Code that only runs compiled must not hide the failure that is being explained.
    with contextlib.suppress(Exception), jax.disable_jit(), jax.transfer_guard("allow"):
        try:
            prepared = prepare(jax.device_put(batch))
            score(prepared)
        except ValueError as error:
            name = getattr(error, "field", "")
            for stored, values in batch.items():
                if name not in batch and np.array_equal(prepared.get(name, ()), values):
                    return f"{error} {name!r} is the field {stored!r}."
            return str(error)
    return None
