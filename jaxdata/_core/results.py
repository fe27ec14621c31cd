"""What users' code returns, as examples, fields and checked columns."""

import array
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.columns import cast, split
from jaxdata._core.errors import Locate, Location, listing
from jaxdata._core.fields import (
    JSON,
    Batch,
    Example,
    Field,
    Spec,
    as_value,
    collate,
    deep_copy,
    describe,
    fits,
    flatten,
    is_dense,
    object_array,
    widest,
)


def as_example(item: Any, place: object, spec: Spec) -> Example:
    """A dict or an `(X, y)` pair as a flat dict of arrays, and of `spec`'s JSON values."""
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"X": item[0], "y": item[1]}
    if not isinstance(item, Mapping) or not item:
        raise TypeError(f"{place}: expected a dict or an (X, y) pair, got {item!r:.80}.")
    # tfds.as_numpy leaves ragged tensors as they are.
    return {
        k: v if spec.get(k) == JSON else as_value(v.numpy() if hasattr(v, "row_splits") else v)
        for k, v in flatten(item, spec).items()
    }


def infer_field(results: Sequence[Example], name: str, maker: str) -> Field:
    """A field that holds this value of each result."""
    try:
        return widest(result[name] for result in results if name in result)
    except TypeError as error:
        raise TypeError(f"{maker}'s field {name!r}: {error}.") from None


def check_same_fields(
    result: Mapping[str, Any], spec: Spec, place: Callable[[], Location], maker: str
) -> None:
    """Refuse a result whose fields are not those of the first."""
    if result.keys() != spec.keys():
        raise place().error(
            f"{maker} gave the fields {listing(result)}, but {listing(spec)} for the first row. "
            "Return the same fields for each."
        )


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r:.80} is no JSON value")
    return value.tolist()


def _conform(value: Any, field: Field) -> Any:
    """`value` in the field's dtype. A TypeError or an OverflowError if that would change it."""
    if field == JSON:  # as a cache or a record will give it back
        return json.loads(json.dumps(value, default=_as_list))
    array = as_value(value)
    if array.dtype == object and field.dtype != object and len(field.shape) > 1 == array.ndim:
        inner = dataclasses.replace(field, shape=field.shape[1:])
        return object_array([_conform(item, inner) for item in array])
    # An empty list doesn't show the axes of its items.
    if array.shape == (0,) and field.shape[:1] == (None,):
        return np.empty([length or 0 for length in field.shape], field.dtype)
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        return array
    has_text = array.size and object in (array.dtype, field.dtype)
    if not fits(array.shape, field.shape) or (has_text and describe(array).kind != field.kind):
        raise TypeError(f"expected {field}, got {describe(value)}")
    if array.dtype == field.dtype or not array.size:
        return array.astype(field.dtype, copy=False)
    result, changed = cast(array, field.dtype, round_floats=False)
    if not changed.any():
        return result
    if array.dtype.kind in "iu" and field.dtype.kind in "iu":
        raise OverflowError(f"expected {field}, but {array[changed][0]} does not fit {field.dtype}")
    raise TypeError(f"expected {field}, got {describe(value)}")


def conform_column(values: Iterable[Any], field: Field, place: Locate, advice: str) -> np.ndarray:
    """Collate values that users' code made, naming the first that doesn't fit."""
    checked = []
    for i, value in enumerate(values):
        try:
            checked.append(_conform(value, field))
        except OverflowError as error:
            raise place(i).error(f"{error}. Declare a wider dtype in spec=.") from None
        except TypeError as error:
            raise place(i).error(f"{error}. {advice}") from None
    return collate(checked, field)


def collate_results(
    results: Sequence[Example],
    spec: Spec,
    fields: Sequence[str],
    locate: Locate,
    maker: str,
    advice: str,
) -> Batch:
    """Some fields of these examples as a batch, naming the first value that doesn't fit."""
    for i, result in enumerate(results):
        check_same_fields(result, spec, lambda: locate(i), maker)  # noqa: B023

    def column(name: str) -> np.ndarray:
        values, part = [result[name] for result in results], f"field {name!r} after {maker}"
        return conform_column(values, spec[name], lambda i: locate(i).within(part), advice)

    return {name: column(name) for name in fields}


def checked_column(values: Any, field: Field, place: Locate, advice: str) -> np.ndarray:
    """A whole column from users' code, as a copy: that code may reuse its buffers."""
    exact = isinstance(values, np.ndarray) and values.dtype == field.dtype
    if exact and is_dense(field) and values.shape[1:] == field.shape:
        return np.array(values)
    if field.shape == (None,) and (column := _token_column(values, field.dtype)) is not None:
        return column
    if None in field.shape:
        values = [deep_copy(value) for value in values]
    return conform_column(values, field, place, advice)


def _token_column(values: Any, dtype: np.dtype) -> np.ndarray | None:
    """Lists of integers that fit `dtype`, checked all at once. None for any other values."""
    if dtype.kind not in "iu" or not len(values):
        return None
    # "I" converts four times as fast as NumPy does, and refuses floats and negative numbers.
    buffer = array.array("I")
    try:
        for value in values:
            buffer.fromlist(value)
    except (TypeError, OverflowError):
        return None
    items, changed = cast(np.frombuffer(buffer, np.uintc), dtype)
    return None if changed.any() else object_array(split(items, np.array([*map(len, values)])))
