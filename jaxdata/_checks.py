"""Checks on a batch's values that work both eagerly and inside `jit`.

Shapes and dtypes are always known, so they always raise. Values are known only eagerly: a compiled
program can't raise, so there a bad value becomes NaN, which `fit` and `evaluate` then explain.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._core.errors import unknown

FIELD_ADVICE = "Choose another with field=, or rename one first."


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


def require(batch: Mapping[str, Any], field: str, advice: str = "") -> None:
    """Raise unless `batch` is a mapping that has `field`."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"Expected a batch, a dict of arrays, got {type(batch).__name__}.")
    if field not in batch:
        raise FieldError(f"{unknown('field', field, batch)} {advice}".strip(), field)


def numbers(batch: Mapping[str, Any], field: str, advice: str = "") -> Any:
    """A numeric field of the batch, as the NumPy or JAX array that it is."""
    require(batch, field, advice)
    value = batch[field]
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if value.dtype.kind in "OUST":
        raise TypeError(
            f"{field!r} holds text or values of varying length, not an array of numbers. "
            "Convert it with ds.map, or give it a fixed length with ds.pad."
        )
    return value


def pictures(batch: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, tuple[Any, int]]:
    """Each field with its height axis; the width axis is the next one."""
    found = {}
    for name in names:
        x = numbers(batch, name, FIELD_ADVICE)
        if x.ndim < 3:
            raise ValueError(
                f"Expected images of shape [batch, height, width, channels], but {name!r} has "
                f"shape {x.shape}."
            )
        found[name] = x, max(x.ndim - 3, 1)
    sizes = {name: x.shape[axis : axis + 2] for name, (x, axis) in found.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"Fields that move together need one height and width, got {sizes}.")
    return found


def is_float(value: Any) -> bool:
    """Whether an array holds floating-point numbers, bfloat16 included."""
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def whole_between(values: Any, low: int, high: int, field: str, expected: str) -> tuple[Any, Any]:
    """The values as int32, and which of them are whole numbers in `[low, high)`."""
    if isinstance(values, jax.core.Tracer):
        traced: Any = values
        ids = traced.astype(jnp.int32)
        # Casting back finds fractions, NaN and integers that don't fit.
        valid = (ids >= low) & (ids < high) & (ids.astype(traced.dtype) == traced)
        if jnp.issubdtype(traced.dtype, jnp.unsignedinteger):
            valid &= ids >= 0
        return ids, valid
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return jax.jit(lambda v: whole_between(v, low, high, field, expected))(values)
    exact = np.asarray(values).astype(np.float64)
    valid = (exact >= low) & (exact < high) & (exact == np.floor(exact))
    if not valid.all():
        raise FieldError(
            f"{field!r} holds {np.asarray(values)[~valid][0]}; expected {expected}.", field
        )
    return values.astype(np.int32), True


def class_ids(labels: Any, classes: int, field: str) -> tuple[Any, Any]:
    """Labels as int32, and which of them are a class or -1."""
    expected = f"a label in 0..{classes - 1}, one of {classes} classes, or -1 for none"
    return whole_between(labels, -1, classes, field, expected)


def check_values(valid: Any, values: Any, field: str, expected: str) -> None:
    """Raise if `valid`, computed from `values`, is known now and has a False."""
    if isinstance(valid, jax.core.Tracer) or not getattr(valid, "is_fully_addressable", True):
        return
    if len(bad := np.asarray(values)[~np.asarray(valid)]):
        raise FieldError(f"{field!r} holds {bad[0]}; expected {expected}.", field)
