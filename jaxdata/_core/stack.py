"""Collecting transformed examples into a batch."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import Batch, as_value, flatten
from jaxdata._core.source import Source


class Stack:
    """A batch that several threads fill, one example at a time.

    Every field must come out in one shape, except a variable-length field that the transform
    handed back untouched, which stays an object array.
    """

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self._source, self._rows = source, rows
        self._lock = threading.Lock()
        self._batch: Batch = {}
        self._ragged: set[str] = set()

    def put(self, slot: int, before: Mapping[str, Any], after: Any) -> None:
        """Store what the transform made of the example `before`."""
        if not isinstance(after, Mapping) or not after:
            raise TypeError(f"transform must return a dict of fields, got {after!r:.80}.")
        values = {name: as_value(value) for name, value in flatten(after).items()}
        with self._lock:
            if not self._batch:
                self._allocate(before, values)
        if values.keys() != self._batch.keys():
            raise self._mismatch(slot, f"fields {list(values)}", str(list(self._batch)))
        for name, value in values.items():
            column = self._batch[name]
            if name in self._ragged:
                column[slot] = value
            elif value.shape == column.shape[1:] and value.dtype == column.dtype:
                column[slot, ...] = value
            else:
                got = f"{name!r} as {value.dtype}{list(value.shape)}"
                raise self._mismatch(slot, got, f"{column.dtype}{list(column.shape[1:])}")

    def finish(self) -> Batch:
        """The batch, once every slot is filled."""
        return self._batch

    def _allocate(self, before: Mapping[str, Any], values: Batch) -> None:
        for name, value in values.items():
            field = self._source.spec.get(name)
            varies = field and None in field.shape and field.kind not in ("image", "mask")
            if varies and value is before.get(name):
                self._ragged.add(name)
                self._batch[name] = np.empty(len(self._rows), object)
            else:
                self._batch[name] = np.empty((len(self._rows), *value.shape), value.dtype)

    def _mismatch(self, slot: int, got: str, others: str) -> DataError:
        return DataError(
            f"{self._source.locate(int(self._rows[slot]))}: transform gave {got}, but {others} "
            "for another example. Give every example the same fields, shapes and dtypes."
        )
