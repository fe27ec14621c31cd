"""Collecting transformed examples into a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import Batch, as_value, deep_copy
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._core.view import View

# NumPy lets go of the interpreter lock to copy 500 items or more. For values up to this size,
# getting it back from another thread takes longer than the copy.
_SMALL_BYTES = 16 << 10


class Collator:
    """A batch that is filled one example at a time.

    Every field must come out in one shape, except a variable-length field that the transform
    handed back untouched in every example, which stays an object array. Nothing may depend on
    which example comes first.
    """

    def __init__(self, view: View) -> None:
        self._view, self._size = view, len(view.rows)
        self._batch: Batch = {}
        self._ragged: set[str] = set()
        self._touched: set[str] = set()
        self._writers: dict[str, Callable[[int, Any], bool]] = {}

    def put(self, slot: int, before: Mapping[str, Any], after: Any) -> None:
        """Store what the transform made of the example `before`."""
        if type(after) is dict and len(after) == len(self._writers) > 0:
            for name, write in self._writers.items():
                if not write(slot, after.get(name)):
                    break
            else:
                return
        self._put_any(slot, before, after)

    def _put_any(self, slot: int, before: Mapping[str, Any], after: Any) -> None:
        values = {k: as_value(value) for k, value in returned_fields(after, "transform").items()}
        if not self._batch:
            self._allocate(values)
        if values.keys() != self._batch.keys():
            raise self._mismatch(slot, f"fields {list(values)}", str(list(self._batch)))
        for name, value in values.items():
            column = self._batch[name]
            if name in self._ragged:
                if value is not before.get(name):
                    self._touched.add(name)
                    value = deep_copy(value)
                column[slot] = value
            else:
                self._store(name, column, slot, value)

    def finish(self) -> Batch:
        """The batch, once every slot is filled."""
        for name in sorted(self._touched):
            values = self._batch[name]
            self._batch[name] = np.empty((len(values), *values[0].shape), values[0].dtype)
            for slot, value in enumerate(values):
                self._store(name, self._batch[name], slot, value)
        return self._batch

    def _store(self, name: str, column: np.ndarray, slot: int, value: np.ndarray) -> None:
        if value.shape != column.shape[1:] or value.dtype != column.dtype:
            got = f"{name!r} as {value.dtype}{list(value.shape)}"
            raise self._mismatch(slot, got, f"{column.dtype}{list(column.shape[1:])}")
        column[slot, ...] = value

    def _allocate(self, values: Batch) -> None:
        for name, value in values.items():
            field = self._view.source.spec.get(name)
            if field and None in field.shape and field.kind not in ("image", "mask"):
                self._ragged.add(name)
                self._batch[name] = np.empty(self._size, object)
            else:
                self._batch[name] = np.empty((self._size, *value.shape), value.dtype)
        if not self._ragged:
            self._writers = {name: _writer(column) for name, column in self._batch.items()}

    def _mismatch(self, slot: int, got: str, others: str) -> DataError:
        return self._view.locate(slot).error(
            f"transform gave {got}, but {others} for another example. "
            "Give every example the same fields, shapes and dtypes."
        )


def _writer(column: np.ndarray) -> Callable[[int, Any], bool]:
    """A function that stores a value in a slot if it plainly fits, and says whether it did."""
    shape, dtype, size = column.shape[1:], column.dtype, column[:1].nbytes
    numbers = dtype.kind in "biuf" and dtype.isnative
    scalars: set[type] = set()
    if not shape and numbers:
        scalars = {dtype.type, *(kind for kind in (bool, float) if dtype == kind)}
    elif not shape and dtype.kind == "O":
        scalars = {str, bytes}
    small = numbers and 0 < size <= _SMALL_BYTES
    memory = column.reshape(-1).view(np.uint8).data if small else None

    def write(slot: int, value: Any) -> bool:
        if type(value) in scalars:
            column[slot] = value
            return True
        if type(value) is not np.ndarray:
            if type(value) is not int:
                return False
            value = np.asarray(value)  # its size decides its dtype
        if value.shape != shape or value.dtype != dtype:
            return False
        if memory is not None and value.flags.c_contiguous:
            memory[slot * size : (slot + 1) * size] = value.tobytes()
        else:
            column[slot, ...] = value
        return True

    return write
