"""Collecting transformed examples into a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import JSON, Batch, Example, Spec, as_value, deep_copy
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._core.transforms.pad import padding
from jaxdata._core.view import View

# Types that decide the dtype. An int's size does, and a timedelta's unit.
_SCALARS = bool | float | str | bytes | np.bool_ | np.floating | np.int32 | np.int64


class Collator:
    """A batch that is filled one example at a time.

    Every field must come out in one shape, but for those of variable length. These stay object
    arrays, unless the transform changed them to one shape and does not call them `ragged`.
    Nothing may depend on which example comes first.
    """

    def __init__(self, view: View, ragged: Set[str]) -> None:
        self._ragged = ragged
        self._view, self._size = view, len(view)
        self._batch: Batch = {}
        self._names: Set[str] | None = None
        #: For each field: its column, a value's shape (None if ragged) and dtype, and the scalar
        #: type that needs no check.
        self._targets: dict[str, tuple] = {}
        self._touched: set[str] = set()

    def put(self, slot: int, before: Mapping[str, Any], after: Any) -> None:
        """Store what the transform made of the example `before`."""
        if type(after) is not dict or after.keys() != self._names:
            after = returned_fields(after, "transform", self._view.spec)
            if not self._batch:
                self._allocate(after)
                self._names = self._batch.keys()
            if after.keys() != self._names:
                raise self._mismatch(slot, f"fields {list(after)}", str(list(self._batch)))
        for name, value in after.items():
            column, shape, dtype, scalar = self._targets[name]
            if type(value) is scalar or scalar is JSON:
                column[slot] = value
            elif shape is None:
                if value is not before.get(name):
                    self._touched.add(name)
                    value = deep_copy(as_value(value))
                column[slot] = value
            elif type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                column[slot, ...] = self._checked(slot, name, value, shape, dtype)
            else:
                column[slot, ...] = value

    def finish(self) -> Batch:
        """The batch, once every slot is filled."""
        for name in sorted(self._touched - self._ragged):
            values: Any = self._batch[name]
            model = max(values, key=np.size)
            for slot, value in enumerate(values):
                if value.shape == (0,):  # an empty list has no dtype, nor the axes of its items
                    values[slot] = np.empty((0, *model.shape[1:]), model.dtype)
                elif (value.ndim, value.dtype) != (model.ndim, model.dtype):
                    self._checked(slot, name, value, model.shape, model.dtype)
            if all(value.shape == model.shape for value in values):
                self._batch[name] = np.stack(values)
        return self._batch

    def _allocate(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            field, array = self._view.source.spec.get(name), as_value(value)
            is_picture = field and field.kind in ("image", "mask")
            if field == JSON and value is not array:  # unless the transform made an array of it
                column = np.empty(self._size, object)
                self._targets[name] = column, None, None, JSON
            # A single picture must have one size. A stack, such as a mask for each box, need not.
            elif (
                field
                and None in field.shape
                and (not is_picture or field.shape[3:] or name in self._ragged)
            ):
                if is_picture:
                    self._touched.add(name)
                column = np.empty(self._size, object)
                self._targets[name] = column, None, None, None
            else:
                column = np.empty((self._size, *array.shape), array.dtype)
                scalar = type(value) if isinstance(value, _SCALARS) else None
                self._targets[name] = column, array.shape, array.dtype, scalar
            self._batch[name] = column

    def _checked(self, slot: int, name: str, value: Any, shape: tuple, dtype: Any) -> np.ndarray:
        array = as_value(value)
        if array.shape != shape or array.dtype != dtype:
            got = f"{name!r} as {array.dtype}{list(array.shape)}"
            raise self._mismatch(slot, got, f"{dtype}{list(shape)}")
        return array

    def _mismatch(self, slot: int, got: str, others: str) -> DataError:
        return self._view.locate(slot).error(
            f"transform gave {got}, but {others} for another example. "
            "Give every example the same fields, shapes and dtypes."
        )


def within_padding(transform: Callable, padded: Spec, example: Example, rng: Any) -> Any:
    """Transform a bucket's example, whose `padded` fields may come out longer or shorter.

    A transform that keeps their lengths sees the padding, so what it derives from them is padded
    too. One that doesn't would take the padding for items, so it runs again without.
    """
    state = rng.bit_generator.state
    result = transform(copy.deepcopy(example), rng)
    names = padded.keys() & result if isinstance(result, Mapping) else ()
    if all(np.shape(result[name])[:1] == padded[name].shape[:1] for name in names):
        return result
    rng.bit_generator.state = state
    for name in padded:
        example[name] = example[name][: example[f"{name}_length"]]
    result = dict(transform(example, rng))
    for name in sorted(names):
        items, edge = as_value(result[name]), padded[name].shape[:1]
        if items.shape[:1] > edge or not items.ndim:
            raise ValueError(
                f"transform gave {name!r} the shape {items.shape}, in a bucket of {edge[0]}. "
                "A row's bucket goes by its length before the transform, so lengthen rows with map."
            )
        field = dataclasses.replace(padded[name], shape=edge + items.shape[1:], dtype=items.dtype)
        result[name], result[f"{name}_length"] = padding(field, 1)[0], np.int64(len(items))
        result[name][: len(items)] = items
    return result
