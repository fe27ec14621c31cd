"""Users' own sources."""

import contextlib
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import check_names
from jaxdata._core.errors import DataError, Location, call_user
from jaxdata._core.fields import (
    Batch,
    Example,
    Spec,
    check_fields,
    check_spec,
    deep_copy,
)
from jaxdata._core.fingerprint import batch_digest, evenly_spaced
from jaxdata._core.results import as_example, checked_column, collate_results, infer_field
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._core.workers.pickling import Cloudpickled

# By the id of a user's object.
_locks: dict[int, Any] = {}


class UserSource(Source):
    """Holds an object with `__len__`, `spec` and `read` to what its spec promises."""

    def __init__(self, source: Any, declared: Spec, thread_safe: bool) -> None:
        self._source, self._name, self._thread_safe = source, type(source).__name__, thread_safe
        with self._turn():
            self.spec = self._learn_spec(declared)
        self._length = len(source)

    def _turn(self) -> contextlib.AbstractContextManager:
        """What a thread holds while it reads the object, through whichever Dataset."""
        if self._thread_safe:
            return contextlib.nullcontext()
        owner = getattr(self._source, "dataset", self._source)  # PyTorch's subsets share theirs
        return _locks.setdefault(id(owner), threading.RLock())

    def _learn_spec(self, declared: Spec) -> Spec:
        if missing := [
            name for name in ("__len__", "spec", "read") if not hasattr(self._source, name)
        ]:
            raise TypeError(
                f"A source needs __len__ and __getitem__, or __len__, spec and read(indices, "
                f"fields); {self._name} lacks {', '.join(missing)}. For arrays, use "
                "jaxdata.from_arrays."
            )
        return {**check_spec(self._source.spec), **declared}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": Cloudpickled(self._source)}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        with self._turn():  # until the values are copied, as the source may reuse its buffers
            got = call_user(
                lambda: f"reading {self._name}", self._source.read, rows.copy(), list(fields)
            )
            if not hasattr(got, "get"):
                raise TypeError(f"A source's read must return a dict of arrays, got {got!r:.80}.")
            return {name: self._checked(name, got.get(name), rows) for name in fields}

    def _checked(self, name: str, values: Any, rows: np.ndarray) -> np.ndarray:
        owner, count = f"{self._name}.read", 0 if values is None else len(values)
        if count != len(rows):
            raise DataError(f"{owner} gave {count} values of {name!r} for {len(rows)} indices.")
        return checked_column(
            values,
            self.spec[name],
            lambda i: Location(f"{owner}, {name!r}, row {rows[i]}"),
            "Correct the source or its spec.",
        )

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self._source), rows)]


class Indexable(UserSource):
    """Anything with `__len__` and `__getitem__`, such as a PyTorch or Grain dataset."""

    def _learn_spec(self, declared: Spec) -> Spec:
        length = len(self._source)
        if not length:
            raise ValueError(f"{self._name} is empty, so its fields can't be learnt.")
        if length == sys.maxsize:  # Grain's length for an endless dataset
            raise ValueError(f"{self._name} is endless. Leave out repeat(), as streams repeat.")
        self.spec = declared
        sample = [self._example(row) for row in evenly_spaced(length, 8).tolist()]
        first = sample[0]
        check_names(first)
        check_fields(declared or first, first)
        spec = {name: declared.get(name) or infer_field(sample, name, self._name) for name in first}
        if batch_digest(self._example(0)) != batch_digest(first):
            raise ValueError(
                f"{self.locate(0)} gave two different results, so runs could not be repeated. "
                "Leave randomness out of __getitem__, and pass it as stream(transform=...)."
            )
        return spec

    def _example(self, row: int) -> Example:
        place = self.locate(row)
        item = call_user(lambda: f"reading {place}", self._source.__getitem__, row)
        example = as_example(item, place, self.spec)
        return {name: deep_copy(value, self.spec.get(name)) for name, value in example.items()}

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        with self._turn():
            results = [self._example(row) for row in rows.tolist()]
        advice = "If it varies, declare it: Dataset(obj, spec={name: Field((None,), dtype)})."
        return collate_results(
            results, self.spec, fields, self.locator(rows), "__getitem__", advice
        )

    def locate(self, row: int) -> Location:
        return Location(f"{self._name}[{row}]", record=int(row))


def user_source(source: Any, spec: Spec | None, thread_safe: bool) -> Source:
    """The adapter for a user's object."""
    columns = isinstance(source, Mapping | np.ndarray | str | bytes) or hasattr(source, "columns")
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not columns
    has_read = hasattr(source, "read") and hasattr(source, "spec")
    adapter = Indexable if indexable and not has_read else UserSource
    return adapter(source, check_spec(spec or {}), thread_safe)
