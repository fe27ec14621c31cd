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

from jaxdata._core.columns import Nesting, build_column
from jaxdata._core.errors import FileAccessError
from jaxdata._core.fields import Field, Shape, object_array
from jaxdata._sources.arrow.schema import ArrowField, is_file, is_list, item_dtype


def _bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def nulls_of(array: pa.Array) -> np.ndarray:
    """Which items are null."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), bool(array.null_count))
    return ~_bits(array.buffers()[0], array)


def numbers_of(array: pa.Array) -> np.ndarray:
    """Numbers, bools or times, in place where they can be. A null's value is arbitrary."""
    dtype = np.dtype(item_dtype(array.type))
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array.buffers()[1], array)
    width = array.type.bit_width // 8
    stored = dtype if width == dtype.itemsize else np.int32
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width)
    return values.astype(dtype, copy=False)


def is_ready(array: pa.Array, field: Field) -> bool:
    """Whether an array's buffer holds the very items of a numeric field."""
    numeric = types.is_integer(array.type) or types.is_floating(array.type)
    return numeric and not array.null_count and field.dtype == item_dtype(array.type)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Where each list starts in `array.values`, and where the last one ends."""
    if types.is_fixed_size_list(array.type):
        return (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    return numbers_of(array.offsets) if len(array) else np.zeros(1, np.int64)


def take(array: pa.Array, positions: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """A copy of the items at these positions, with a null wherever `nulls` says."""
    count = len(positions)
    if nulls is None and count and (np.diff(positions) == 1).all():
        return pa.concat_arrays([array.slice(positions[0], count)])
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), count, [valid, data]))


def step_into(array: pa.Array, step: str | None) -> pa.Array:
    """A member of a struct, null wherever the struct is; or for None, the array as lists."""
    if step is None:
        return array if is_list(array.type) else pa.nulls(len(array), pa.list_(pa.null()))
    index = array.type.get_field_index(step) if types.is_struct(array.type) else -1
    if index < 0:
        return pa.nulls(len(array))
    return array.flatten()[index] if array.null_count else array.field(index)


def items_of(
    array: pa.Array, found: ArrowField, nesting: Nesting, wanted: Shape = ()
) -> tuple[pa.Array, Nesting]:
    """A field's innermost items. A null list is empty, or all nulls if `wanted` gives a length."""
    lengths = iter(wanted)
    for step in found.steps:
        array = step_into(array, step)
        if step is not None:
            continue
        offsets, nulls, length = offsets_of(array), nulls_of(array), next(lengths, None)
        counts = np.where(nulls, length or 0, np.diff(offsets)).astype(np.int64)
        nesting = nesting.enter(counts, length)
        if length is None or not array.null_count:
            array = array.flatten()
        else:
            positions = (offsets[:-1, None] + np.arange(length)).ravel()
            array = take(array.values, positions, nulls.repeat(length))
    return array, nesting


def stored_values(array: pa.Array, nesting: Nesting) -> np.ndarray:
    """Items as a fresh array of their own dtype, with zero or None for a null."""
    if types.is_decimal(array.type):  # by way of text, so that a float is the nearest one
        array = array.cast(pa.string())
    if item_dtype(array.type) not in (str, bytes):
        values = numbers_of(array).copy()
        if array.null_count:
            values[nulls_of(array)] = np.zeros((), values.dtype)
        return values
    try:
        return object_array(array.to_pylist())
    except UnicodeDecodeError as error:
        item = array.cast(pa.large_binary()).to_pylist().index(error.object)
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
    name: str, array: pa.Array, found: ArrowField, rows: Nesting, advice: Callable[..., str]
) -> np.ndarray:
    """One field of the rows of a column. `advice` is as for `build_column`."""
    field, depth = found.field, found.depth
    wanted = field.shape
    if len(wanted) > depth:  # the innermost list stands for several axes
        wanted = (*wanted[: depth - 1], math.prod(wanted[depth - 1 :]))
    items, nesting = items_of(array, found, rows, wanted)
    if found.files:
        values = object_array(read_files(items, nesting))
        return build_column(name, field, values, np.equal(values, None), nesting, advice)
    if item_dtype(items.type) is None:
        items, values = pa.nulls(len(items)), np.zeros(len(items), field.dtype)
    else:
        if field.dtype == object and item_dtype(items.type) not in (str, bytes):
            items = items.cast(pa.large_string())  # numbers that spec= declares as text
        values = stored_values(items, nesting)
    if values.dtype == object and field.dtype.kind == "f" and field.names is None:
        values = object_array([_as_float(text) for text in values])
    nulls = nulls_of(items) if items.null_count else None
    return build_column(name, field, values, nulls, nesting, advice)


def _as_float(text: str) -> float | str:
    """Text that is no number is left for `build_column` to refuse."""
    try:
        return float(text)
    except (TypeError, ValueError):
        return text
