"""Arrow arrays of plain types as NumPy arrays.

Buffers are viewed directly, because pyarrow's own conversions import pandas, which takes longer
than opening a dataset does. Shards may differ in their columns, so whatever an array lacks on the
way down to a field is null.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.columns import Nesting, build_column, parse_json
from jaxdata._core.errors import FileAccessError
from jaxdata._core.fields import JSON, Field, Shape, object_array
from jaxdata._core.results import conform_column
from jaxdata._sources.arrow.schema import ArrowField, is_file, is_list, item_dtype, parse_inner_json


def numbers_of(array: pa.Array) -> np.ndarray:
    """Numbers, bools or times, in place where they can be. A null's value is arbitrary."""
    dtype = np.dtype(item_dtype(array.type))
    if not len(array):
        return np.empty(0, dtype)
    if array.type.bit_width != 8 * dtype.itemsize:  # bits, or days or seconds in 32 bits
        return numbers_of(array.cast("uint8" if dtype.kind == "b" else "int32")).astype(dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def nulls_of(array: pa.Array) -> np.ndarray:
    """Which items are null."""
    return numbers_of(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def is_ready(array: pa.Array, field: Field) -> bool:
    """Whether an array's buffer holds the very items of a numeric field."""
    numeric = types.is_integer(array.type) or types.is_floating(array.type)
    return numeric and not array.null_count and field.dtype == item_dtype(array.type)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Where each list starts in `array.values`, and where the last one ends."""
    if types.is_fixed_size_list(array.type):
        return (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    return numbers_of(array.offsets) if len(array) else np.zeros(1, np.int64)


def take(array: pa.Array, positions: np.ndarray) -> pa.Array:
    """A copy of the items at one or more positions."""
    if (np.diff(positions) == 1).all():
        return pa.concat_arrays([array.slice(positions[0], len(positions))])
    data = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), len(positions), [None, data]))


def step_into(array: pa.Array, step: str | None) -> pa.Array:
    """A member of a struct, null wherever the struct is; or for None, the array as lists."""
    if step is None:
        return array if is_list(array.type) else pa.nulls(len(array), pa.list_(pa.null()))
    index = array.type.get_field_index(step) if types.is_struct(array.type) else -1
    if index < 0:
        return pa.nulls(len(array))
    return array.flatten()[index] if array.null_count else array.field(index)


def leaf_items(
    array: pa.Array, found: ArrowField, nesting: Nesting, wanted: Shape = ()
) -> tuple[pa.Array, Nesting]:
    """A field's innermost items. A null list is empty, or all nulls if `wanted` gives a length."""
    lengths = iter(wanted)
    for step in found.steps:
        array = step_into(array, step)
        if step is not None:
            continue
        length = next(lengths, None)
        counts = np.where(nulls_of(array), length or 0, np.diff(offsets_of(array)))
        nesting = nesting.enter(counts.astype(np.int64), length)
        if length and array.null_count:
            import pyarrow.compute as pc  # which is slow to import

            array = pc.list_slice(array, 0, length, return_fixed_size_list=True).values
        else:
            array = array.flatten()
    return array, nesting


def stored_values(array: pa.Array, nesting: Nesting) -> np.ndarray:
    """Items as a fresh array of their own dtype, with zero or None for a null."""
    if types.is_decimal(array.type):  # by way of text, so that a float is the nearest one
        array = array.cast("string")
    if item_dtype(array.type) not in (str, bytes):
        values = numbers_of(array).copy()
        if array.null_count:
            values[nulls_of(array)] = np.zeros((), values.dtype)
        return values
    try:
        return object_array(array.to_pylist())
    except UnicodeDecodeError as error:
        item = array.cast("large_binary").to_pylist().index(error.object)
        raise nesting.error(item, f"{error.object[:40]!r} is not UTF-8 text. Correct it.") from None


def read_files(array: pa.Array, nesting: Nesting) -> list:
    """Each file's bytes, read from its path if the column holds none; None for a null."""
    if not is_file(array.type):
        return array.to_pylist()
    contents = step_into(array, "bytes").to_pylist()
    for i, path in enumerate(step_into(array, "path").to_pylist() if None in contents else ()):
        if contents[i] is None and path is not None:
            if not os.path.isfile(path):
                place = nesting.place(i)
                raise FileAccessError(
                    f"{place}: it is given only by the path {path!r:.200}, which is no local "
                    "file. Restore it, or embed the files, as save_to_disk does.",
                    path=place.path,
                    record=place.record,
                )
            contents[i] = Path(path).read_bytes()
    return contents


def decode(
    array: pa.Array, found: ArrowField, rows: Nesting, advice: Callable[..., str]
) -> np.ndarray:
    """One field of the rows of a column. `advice` is as for `build_column`."""
    field, depth = found.field, len(found.lengths)
    wanted = field.shape
    if len(wanted) > depth:  # the innermost list stands for several axes
        wanted = (*wanted[: depth - 1], math.prod(wanted[depth - 1 :]))
    items, nesting = leaf_items(array, found, rows, wanted)
    nulls, stored = nulls_of(items), item_dtype(items.type)
    if field.kind == "json":
        values = items.to_pylist()
        if stored in (str, bytes):
            values = parse_json(values, nesting.place)
        else:
            parsed = (parse_inner_json(value, found.feature) for value in values)
            values = conform_column(parsed, JSON, nesting.place, "Leave it out of spec=.")
        return nesting.nest(values, wanted)
    if found.files:
        values = object_array(read_files(items, nesting))
        nulls = np.array([data is None for data in values], bool)
    elif stored is None:
        values, nulls = np.zeros(len(items), field.dtype), np.ones(len(items), bool)
    elif field.kind == "text" and stored not in (str, bytes):  # as spec= asks
        values = stored_values(items.cast("string"), nesting)
    else:
        values = stored_values(items, nesting)
    if values.dtype == object and field.dtype.kind == "f" and field.names is None:
        values = object_array([*map(_as_float, values)])
    return build_column(found.name, field, values, nulls, nesting, advice)


def _as_float(text: str) -> float | str:
    """Text that is no number is left for `build_column` to refuse."""
    try:
        return float(text)
    except (TypeError, ValueError):
        return text
