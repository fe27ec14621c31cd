"""Columns that are already in memory or mapped, as a source."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location, listing
from jaxdata._core.fields import (
    Batch,
    Field,
    Spec,
    as_times,
    check_unrounded,
    deep_copy,
    describe,
    flatten,
    is_dense,
    object_array,
    slices_of,
    widen,
)
from jaxdata._core.fingerprint import batch_digest
from jaxdata._core.results import conform_column
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._core.workers.pickling import by_reference

_ONE_DTYPE = "Give the field as integers of one dtype, as floats, or as text."


class ArraySource(Source):
    """Columns held by reference."""

    def __init__(self, columns: Batch, spec: Spec) -> None:
        self._columns, self.spec = columns, spec
        # `take` copies a whole strided array before gathering from it; indexing does not.
        self._plain = {
            name
            for name, column in columns.items()
            if column.flags.c_contiguous
            and column.flags.aligned
            and column.dtype == spec[name].dtype
            and None not in spec[name].shape
        }

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @functools.cached_property
    def fingerprint(self) -> str:
        return batch_digest(self._columns)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": {k: by_reference(v) for k, v in self._columns.items()}}

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def column(self, rows: Rows, field: str) -> Column | None:
        return Column([self._columns[field]], rows) if field in self._plain else None

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return {
            name: np.fromiter((len(self._columns[name][row]) for row in rows.tolist()), np.int64)
            for name in fields
        }

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        batch = {n: slices_of(self._columns[n], rows, starts, stops, self.spec[n]) for n in fields}
        return {
            n: deep_copy(items) if items.dtype == object else items for n, items in batch.items()
        }

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {name: self._read(name, rows) for name in fields}

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        column, field = self._columns[name], self.spec[name]
        if name in self._plain:
            return column.take(rows, 0)
        if None in field.shape:
            return object_array([deep_copy(value) for value in column[rows]])
        return column[rows].astype(field.dtype, order="C", copy=False)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        # Two datasets over the same arrays hold the same rows.
        places = [(c.ctypes.data, c.shape, c.strides) for c in self._columns.values()]
        return [(places, rows)]


def _from_objects(name: str, values: Any) -> tuple[np.ndarray, Field]:
    """A column from Python values: text, numbers, or arrays whose lengths may vary."""
    for text in (str, bytes):
        if all(isinstance(value, text) for value in values):
            return values if isinstance(values, np.ndarray) else object_array(values), Field(
                (), text
            )
    if (times := as_times(values)) is not None:
        return times, Field((), times.dtype)
    field = None
    for row, value in enumerate(values):
        try:
            field = describe(value) if field is None else widen(field, describe(value))
        except TypeError as error:
            raise ValueError(
                f"Field {name!r}, row {row}: {error}. Fill in or drop missing values."
            ) from None
    assert field is not None

    def place(row: int) -> Location:
        return Location(f"Field {name!r}, row {row}")

    try:
        return conform_column(values, field, place, _ONE_DTYPE), field
    except DataError as error:
        raise ValueError(str(error)) from None


def _column(name: str, values: Any) -> tuple[np.ndarray, Field]:
    if hasattr(getattr(values, "cat", None), "codes"):
        codes = values.cat.codes.to_numpy().astype(np.int64)
        return codes, Field((), np.int64, names=values.cat.categories)
    if np.ma.is_masked(values):
        raise ValueError(f"Field {name!r} has masked values. Fill them in with .filled(value).")
    dtype: Any = getattr(values, "dtype", None)
    if getattr(dtype, "tz", None):  # pandas would make objects of times with a zone
        values = values.to_numpy(f"M8[{dtype.unit}]")
    # Arrow and Polars name their types in words.
    named = str(getattr(values, "type", dtype)).lower().startswith(("int", "uint"))
    integers = named or getattr(dtype, "kind", None) in ("i", "u")
    if isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes):
        return _from_objects(name, values)  # NumPy would give each the room of the longest
    try:
        array = np.asarray(values)
    except ValueError:
        return _from_objects(name, values)
    # Frames make floats of integers with gaps.
    if integers and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        raise ValueError(
            f"Field {name!r} has missing values, and integers too large to be floats. "
            "Fill it in with .fillna(value)."
        )
    if array.dtype.names:
        raise ValueError(
            f"Field {name!r} is {getattr(values, 'dtype', array.dtype)}, which a batch can't hold. "
            "Convert it to numbers."
        )
    if array.dtype == np.float64 and isinstance(values, list | tuple):
        try:
            check_unrounded(values, array)
        except TypeError as error:
            raise ValueError(f"Field {name!r}: {error}. {_ONE_DTYPE}") from None
    if not array.ndim:
        raise ValueError(f"Field {name!r} needs one value per row, got {values!r:.80}.")
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        array = np.array(values, object)  # NumPy would make text of numbers, and drop NULs
    if array.dtype == object and array.ndim == 1:
        return _from_objects(name, array)
    if array.dtype == object:
        flat, field = _from_objects(name, array.reshape(-1))
        shape = (*array.shape[1:], *field.shape)
        return flat.reshape(len(array), *shape), dataclasses.replace(field, shape=shape)
    field = Field(
        array.shape[1:],
        array.dtype.newbyteorder("=") if array.dtype.kind in "iufmM" else array.dtype,
    )
    if len(array) and is_dense(field):
        field = dataclasses.replace(field, kind=describe(array[0]).kind)
    return array, field


def array_source(data: Mapping[Any, Any]) -> ArraySource:
    """A source over named arrays, lists or series of one length."""
    found = {name: _column(name, values) for name, values in flatten(data).items()}
    check_names(found)
    lengths = {name: len(column) for name, (column, _) in found.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise ValueError(f"Every field needs the same number of rows, but {counts}.")
    columns = {name: column for name, (column, _) in found.items()}
    return ArraySource(columns, {name: field for name, (_, field) in found.items()})


def check_names(names: Mapping[str, Any]) -> None:
    """Refuse reserved names. `_weight` is how users give sample weights."""
    if reserved := [name for name in names if name.startswith("_") and name != "_weight"]:
        raise ValueError(
            f"Names starting with '_' are reserved, got {listing(reserved)}; rename them."
        )
