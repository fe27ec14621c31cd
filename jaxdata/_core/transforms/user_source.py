"""Users' own sources."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import check_names
from jaxdata._core.errors import DataError, Location, user_fault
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


class UserSource(Source):
    """Holds an object with `__len__`, `spec` and `read` to what its spec promises."""

    def __init__(self, source: Any, spec: Spec | None) -> None:
        if missing := [name for name in ("__len__", "spec", "read") if not hasattr(source, name)]:
            raise TypeError(
                f"A source needs __len__ and __getitem__, or __len__, spec and read(indices, "
                f"fields); {type(source).__name__} lacks {', '.join(missing)}. For arrays, use "
                "jaxdata.from_arrays."
            )
        self.spec = check_spec(source.spec) | check_spec(spec or {})
        self._source = source
        self._length = len(source)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": Cloudpickled(self._source)}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        try:
            got = self._source.read(rows.copy(), list(fields))
        except Exception as error:
            user_fault(error, f"While reading {type(self._source).__name__}.")
            raise
        if not hasattr(got, "get"):
            raise TypeError(f"A source's read must return a dict of arrays, got {got!r:.80}.")
        return {name: self._checked(name, got.get(name), rows) for name in fields}

    def _checked(self, name: str, values: Any, rows: np.ndarray) -> np.ndarray:
        field, owner = self.spec[name], f"{type(self._source).__name__}.read"
        if values is None or len(values) != len(rows):
            count = 0 if values is None else len(values)
            raise DataError(f"{owner} gave {count} values of {name!r} for {len(rows)} indices.")

        def place(i: int) -> Location:
            return Location(f"{owner}, {name!r}, row {rows[i]}")

        return checked_column(values, field, place, "Correct the source or its spec.")

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self._source), rows)]


class Indexable(UserSource):
    """Anything with `__len__` and `__getitem__`, such as a PyTorch or Grain dataset."""

    def __init__(self, source: Any, spec: Spec | None) -> None:
        self._source, self._length = source, len(source)
        declared = check_spec(spec or {})
        if not self._length:
            raise ValueError(f"{type(source).__name__} is empty, so its fields can't be learnt.")
        if self._length == sys.maxsize:  # Grain's length for an endless dataset
            raise ValueError(
                f"{type(source).__name__} is endless. Leave out repeat(), as streams repeat."
            )
        sample = [self._example(row) for row in evenly_spaced(self._length, 8).tolist()]
        check_names(sample[0])
        check_fields(declared or sample[0], sample[0])
        owner = type(source).__name__
        self.spec = {n: declared.get(n) or infer_field(sample, n, owner) for n in sample[0]}
        if batch_digest(self._example(0)) != batch_digest(sample[0]):
            raise ValueError(
                f"{self.locate(0)} gave two different results, so runs could not be repeated. "
                "Leave randomness out of __getitem__, and pass it as stream(transform=...)."
            )

    def _example(self, row: int) -> Example:
        try:
            item = self._source[row]
        except Exception as error:
            user_fault(error, f"While reading {self.locate(row)}.")
            raise
        return {name: deep_copy(v) for name, v in as_example(item, self.locate(row)).items()}

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        results = [self._example(row) for row in rows.tolist()]
        advice = "If it varies, declare it: Dataset(obj, spec={name: Field((None,), dtype)})."
        return collate_results(
            results, self.spec, fields, lambda i: self.locate(rows[i]), "__getitem__", advice
        )

    def locate(self, row: int) -> Location:
        return Location(f"{type(self._source).__name__}[{row}]", record=int(row))


def user_source(source: Any, spec: Spec | None) -> Source:
    """The adapter for a user's object."""
    columns = isinstance(source, Mapping | np.ndarray | str | bytes) or hasattr(source, "columns")
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not columns
    has_read = hasattr(source, "read") and hasattr(source, "spec")
    return (Indexable if indexable and not has_read else UserSource)(source, spec)
