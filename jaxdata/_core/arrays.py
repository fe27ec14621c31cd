"""Columns that are already in memory or mapped, as a source."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location, listing
from jaxdata._core.fields import (
    JSON,
    Batch,
    Field,
    Spec,
    as_times,
    as_value,
    deep_copy,
    describe,
    flatten,
    has_dicts,
    implied_kind,
    is_flat,
    object_array,
    widen,
)
from jaxdata._core.fingerprint import WHOLE_BYTES, batch_digest
from jaxdata._core.results import conform_column
from jaxdata._core.rows import Rows, pick
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._core.workers.pickling import by_reference

_ONE_DTYPE = "So that nothing is rounded, give it as integers of one dtype, as floats, or as text."


class ArraySource(Source):
    """Columns held by reference."""

    known_by = "sampled_columns"

    def __init__(self, columns: Batch, spec: Spec) -> None:
        self._columns, self.spec = columns, spec
        # `take` copies a whole strided array before gathering from it; indexing does not.
        self._plain = {
            name
            for name, column in columns.items()
            if isinstance(column, np.ndarray)
            and column.flags.c_contiguous
            and column.flags.aligned
            and column.dtype == spec[name].dtype
            and None not in spec[name].shape
            and spec[name] != JSON
        }

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @functools.cached_property
    def fingerprint(self) -> str:
        return batch_digest(self._columns)

    @property
    def sampled_columns(self) -> list[np.ndarray]:
        """Those that are too large for the fingerprint to have seen all of."""
        return [column for column in self._columns.values() if column.nbytes > WHOLE_BYTES]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": {k: by_reference(v) for k, v in self._columns.items()}}

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def column(self, rows: Rows, field: str) -> Column | None:
        return Column(self._columns[field], rows) if field in self._plain else None

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = {}
        for name in fields:
            column, field = self._columns[name], self.spec[name]
            if name in decoding.borrowed and is_flat(field):
                batch[name] = column[rows]
            elif name in decoding.borrowed and name in self._plain:
                batch[name] = object_array([column[row] for row in rows.tolist()])
            elif name in self._plain:
                batch[name] = column.take(rows, 0)
            elif None in field.shape or field == JSON:
                batch[name] = object_array([deep_copy(value, field) for value in column[rows]])
            else:
                batch[name] = column[rows].astype(field.dtype, order="C", copy=False)
        return batch

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        # Datasets over the same arrays, or slices of them, have rows at the same addresses. The
        # largest column decides, as different inputs may well share their labels; among equals,
        # floats, which no conversion has copied.
        columns = [column for _, column in sorted(self._columns.items()) if column.strides[0]]
        if not columns:
            return super().origins(rows)
        column = max(columns, key=lambda column: (column.nbytes, column.dtype.kind == "f"))
        start, step = column.ctypes.data, column.strides[0]
        return [("memory", pick(range(start, start + len(self) * step, step), rows))]


def _from_objects(values: np.ndarray, place: Location) -> tuple[np.ndarray, Field]:
    """A column from Python values: text, numbers, or arrays whose lengths may vary."""
    for text in (str, bytes):
        if all(isinstance(value, text) for value in values):
            return values, Field((), text)
    times = as_times(values)
    if times is not None:
        return times, Field((), times.dtype)
    field: Any = None
    for row, value in enumerate(values):
        try:
            field = widen(field, describe(value)) if row else describe(value)
        except TypeError as error:
            raise ValueError(
                f"{place}, row {row}: {error}. Fill in or drop missing values."
            ) from None
    try:
        return conform_column(values, field, lambda i: place.within(f"row {i}"), _ONE_DTYPE), field
    except DataError as error:
        raise ValueError(str(error)) from None


def _as_array(values: Any, place: Location) -> np.ndarray:
    """A list, a series or an array as NumPy's, unless that would change a value."""
    if isinstance(values, list | tuple):
        if values and isinstance(values[0], str | bytes):
            return object_array(values)  # NumPy would give each the room of the longest
        try:
            return as_value(values)
        except TypeError as error:
            raise ValueError(f"{place}: {error}. {_ONE_DTYPE}") from None
    if np.ma.is_masked(values):
        raise ValueError(f"{place} has masked values. Fill them in with .filled(value).")
    dtype: Any = getattr(values, "type", getattr(values, "dtype", None))
    if getattr(dtype, "tz", None):  # pandas would make objects of times with a zone
        return np.asarray(values, f"M8[{dtype.unit}]")
    array = np.asarray(values)
    # Frames make floats of integers with gaps.
    had_gaps = str(dtype).lower().startswith(("int", "uint")) and array.dtype.kind == "f"
    if had_gaps and (np.abs(array) >= 2**53).any():
        raise ValueError(
            f"{place} has missing values, and integers too large to be floats. "
            "Fill it in with .fillna(value)."
        )
    return array


def _column(name: str, values: Any) -> tuple[np.ndarray, Field]:
    if isinstance(getattr(values, "field", None), Field):  # it stays on disk
        return values, values.field
    if hasattr(getattr(values, "cat", None), "codes"):
        return np.asarray(values.cat.codes, np.int64), Field(
            (), np.int64, names=values.cat.categories
        )
    place = Location(f"Field {name!r}")
    array = _as_array(values, place)
    if array.dtype.names:
        raise ValueError(
            f"{place} is {array.dtype}, which a batch can't hold. Convert it to numbers."
        )
    if not array.ndim:
        raise ValueError(f"{place} needs one value per row, got {values!r:.80}.")
    if has_dicts(array):
        return conform_column(array, JSON, lambda i: place.within(f"row {i}"), "Correct it."), JSON
    shape = array.shape[1:]
    if array.dtype == object:
        flat, item = _from_objects(array.reshape(-1), place)
        field = dataclasses.replace(item, shape=shape + item.shape)
        return flat.reshape(array.shape + flat.shape[1:]), field
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return array, Field(shape, dtype, kind=implied_kind(shape, dtype))


def array_source(data: Mapping[Any, Any], source: type[ArraySource] = ArraySource) -> ArraySource:
    """A source over named arrays, lists or series of one length."""
    columns, spec = {}, {}
    for name, values in flatten(data).items():
        columns[name], spec[name] = _column(name, values)
    check_names(spec)
    if len(set(map(len, columns.values()))) > 1:
        counts = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"Every field needs the same number of rows, but {counts}.")
    return source(columns, spec)


def check_names(names: Mapping[str, Any]) -> None:
    """Refuse reserved names. `_weight` is how users give sample weights."""
    if reserved := [name for name in names if name.startswith("_") and name != "_weight"]:
        raise ValueError(
            f"Names starting with '_' are reserved, got {listing(reserved)}; rename them."
        )
