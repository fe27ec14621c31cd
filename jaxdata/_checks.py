"""Checks on a batch's values that work both eagerly and inside `jit`.

Shapes and dtypes are always known, so they always raise. Values are known only eagerly: a compiled
program can't raise, so there a bad value becomes NaN, which `fit` and `evaluate` then explain.
"""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdata._core.errors import unknown
from jaxdata._images.beside import Beside, check_none_is_left

Batch = Mapping[str, Any]
Key = Array | None
Operation = Callable[..., Any]


class FieldError(ValueError):
    """The field of a batch that is named `field` is missing, or holds a value that it must not."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def field_name(field: Any) -> str:
    """A `field=` argument, checked."""
    if isinstance(field, Mapping):
        raise TypeError(
            "Expected a field name, got a batch. Make the operation first, with parentheses, "
            "as in dequantize() or random_flip(), and apply the result to batches."
        )
    if not isinstance(field, str):
        raise TypeError(f"Expected a field name, got {field!r:.80}.")
    return field


def probability(p: Any) -> float:
    """A `p=` argument, checked."""
    if not isinstance(p, Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be from 0 to 1, got {p!r:.80}.")
    return float(p)


def require(batch: Batch, field: str, advice: str = "") -> None:
    """Raise unless `batch` is a mapping that has `field`."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"Expected a batch, a dict of arrays, got {type(batch).__name__}.")
    if field not in batch:
        raise FieldError(f"{unknown('field', field, batch)} {advice}".strip(), field)


def numbers(
    batch: Batch, field: str, advice: str = "Choose another with field=, or rename one first."
) -> Any:
    """A numeric field of the batch, as the NumPy or JAX array that it is."""
    require(batch, field, advice)
    value = batch[field]
    value = value if isinstance(value, Array) else np.asarray(value)
    if value.dtype.kind in "OUST":
        raise TypeError(
            f"{field!r} holds text or values of varying length, not an array of numbers. "
            "Convert it with ds.map, or give it a fixed length with ds.pad."
        )
    return value


def per_row(batch: Batch, name: str, shape: tuple[int, ...]) -> Any:
    """A field such as `_weight`, in the shape that has one value for each row."""
    column = numbers(batch, name)
    if column.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"{name!r} must hold one value per example, shape {list(shape)}, "
            f"got {list(column.shape)}."
        )
    return column.reshape(shape)


def on_field(field: str, change: Callable[[Any, Key], Any]) -> Operation:
    """The operation that replaces one field's values by `change(values, key)`."""
    field_name(field)

    def operation(batch: Batch, key: Key = None) -> Batch:
        values = change(numbers(batch, field), key)
        return {**batch, field: values}

    return operation


def check_key(key: Any) -> None:
    """Refuse the NumPy generator that a stream hands to its transforms."""
    if isinstance(key, np.random.Generator):
        raise TypeError(
            "This operation runs on the device, with a jax.random.key. Pass it to fit as "
            "preprocess=, not to a stream as transform= or batch_transform=."
        )


def moving(operation: Operation, fields: Sequence[str], masks: Beside, boxes: Beside) -> Operation:
    """An operation that moves the pixels of `fields`, made to refuse what it leaves behind."""

    def checked(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        result, x = operation(batch, key), batch[fields[0]]
        if np.ndim(x) > 2 and result[fields[0]] is not x:
            # Beside a target, `image` is only what `X` was made from.
            moved = (*fields, "image") if batch.keys() & {"y", "label"} else fields
            size = np.shape(x)[max(np.ndim(x) - 3, 1) :][:2]
            check_none_is_left(batch, moved, size, masks, boxes, batch_axes=1)
        return result

    return checked


def height_axis(x: Any, field: str) -> int:
    """Of a batch of images or videos. The width axis is the next one."""
    if x.ndim < 3:
        raise ValueError(
            f"Expected images of shape [batch, height, width, channels], but {field!r} has "
            f"shape {x.shape}. The operation takes whole batches, as preprocess= does."
        )
    return max(x.ndim - 3, 1)


def at_least_float32(x: Any) -> Array:
    """The values as float32, or as float64 if they are that."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def is_float(value: Any) -> bool:
    """Whether an array holds floating-point numbers, bfloat16 included."""
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def whole_between(values: Any, low: int, high: int, field: str, expected: str) -> tuple[Any, Any]:
    """The values as int32, and which of them are whole numbers in `[low, high)`."""
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.int32)
    # Casting back finds fractions, NaN and integers that don't fit, unless they are unsigned.
    valid = (ids >= (0 if values.dtype.kind == "u" else low)) & (ids < high)
    valid &= ids.astype(values.dtype) == values
    check_values(valid, values, field, expected)
    return ids, valid


def class_ids(labels: Any, classes: int, field: str) -> tuple[Any, Any]:
    """Labels as int32, and which of them are a class or -1."""
    if labels.dtype.kind == "i":  # -100 is "no label" to PyTorch and Hugging Face
        labels = labels + 99 * (labels == -100)
    expected = f"a label in 0..{classes - 1}, one of {classes} classes, or -1 for none"
    return whole_between(labels, -1, classes, field, expected)


def one_hot_rows(labels: Any, classes: int, field: str, dtype: Any) -> Array:
    """Class ids, `[batch]` or `[batch, 1]` or more, with a last axis of `classes` floats."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    ids, valid = class_ids(labels, classes, field)
    return jnp.where(valid[..., None], jax.nn.one_hot(ids, classes, dtype=dtype), jnp.nan)


def label_rows(labels: Any, classes: int, field: str, what: str = "classes") -> Any:
    """`[batch, classes]`, from class ids or from rows that are that already."""
    if labels.shape[1:] in ((), (1,)):
        return one_hot_rows(labels, classes, field, jnp.float32)
    if labels.shape[1:] != (classes,):
        raise ValueError(
            f"For {classes} {what}, {field!r} needs shape [batch] or [batch, {classes}], got "
            f"{labels.shape}."
        )
    return labels


def check_values(valid: Any, values: Any, field: str, expected: str) -> None:
    """Raise if `valid`, computed from `values`, is known now and has a False."""
    if isinstance(valid, jax.core.Tracer) or not getattr(valid, "is_fully_addressable", True):
        return
    if not np.all(valid):
        bad = np.asarray(values)[~np.asarray(valid)][0]
        raise FieldError(f"{field!r} holds {bad}; expected {expected}.", field)
