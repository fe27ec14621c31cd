"""Arrow arrays of plain types as NumPy arrays.

Buffers are viewed directly, because pyarrow's own conversions import pandas, which takes longer
than opening a dataset does.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.errors import DataError, Location, unknown
from jaxdata._core.fields import Field, Shape, object_array
from jaxdata._sources.arrow.schema import Leaf, default_items, is_list, item_dtype, list_lengths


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
    dtype = item_dtype(array.type)
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array.buffers()[1], array)
    width = array.type.bit_width // 8
    stored = dtype if width == dtype.itemsize else np.int32
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width)
    return values.astype(dtype, copy=False)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Where each list starts in `array.values`, and where the last one ends."""
    if types.is_fixed_size_list(array.type):
        return (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    return numbers_of(array.offsets) if len(array) else np.zeros(1, np.int64)


def take(array: pa.Array, positions: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """A copy of the items at these positions, with a null wherever `nulls` says."""
    count = len(positions)
    if nulls is None and count and (count == 1 or (np.diff(positions) == 1).all()):
        return pa.concat_arrays([array.slice(positions[0], count)])
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), count, [valid, data]))


def member_of(array: pa.Array, name: str) -> pa.Array:
    """A member of a struct, null wherever the struct is."""
    index = array.type.get_field_index(name)
    return array.flatten()[index] if array.null_count else array.field(index)


class Items(NamedTuple):
    """The innermost items of some rows, end to end.

    Attributes:
        array: The items.
        levels: The length of every list, for each depth.
        locate: Names the place of a row.
    """

    array: pa.Array
    levels: list[np.ndarray]
    locate: Callable[[int], Location]

    def place(self, item: Any) -> Location:
        """The place of the row that holds an item."""
        for lengths in reversed(self.levels):
            item = lengths.cumsum().searchsorted(item, "right")
        return self.locate(int(item))

    def fault(self, item: Any, problem: str) -> DataError:
        """The error of a problem with an item."""
        return self.place(item).error(problem)


def items_of(
    array: pa.Array, leaf: Leaf, wanted: Shape, locate: Callable[[int], Location]
) -> Items:
    """Go down a column to a leaf. A null list is empty, or all nulls if its length is fixed."""
    members = list(leaf.members)
    levels: list[np.ndarray] = []
    while members or len(levels) < leaf.depth:
        if not is_list(array.type):
            array = member_of(array, members.pop(0))
            continue
        offsets, nulls, length = offsets_of(array), nulls_of(array), wanted[len(levels)]
        lengths = np.where(nulls, 0, np.diff(offsets)).astype(np.int64)
        if length is not None and (wrong := (lengths != length) & ~nulls).any():
            raise Items(array, levels, locate).fault(
                first := wrong.argmax(),
                f"a list has {lengths[first]} items, where {length} are expected. "
                "Correct it, or give that length as None in spec=.",
            )
        if not array.null_count:
            array = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        elif length is None:
            array = array.flatten()
        else:
            positions = (offsets[:-1, None] + np.arange(length)).ravel()
            array = take(array.values, positions, nulls.repeat(length))
            lengths[:] = length
        levels.append(lengths)
    return Items(array, levels, locate)


def stored_values(items: Items) -> np.ndarray:
    """The items as a fresh array of their own dtype, with zero or None for a null."""
    array = items.array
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
        raise items.fault(item, f"{error.object[:40]!r} is not UTF-8 text. Correct it.") from None


def decode(
    array: pa.Array, leaf: Leaf, locate: Callable[[int], Location], advice: str
) -> np.ndarray:
    """One field of the rows of a column. `advice` says what to do about a null."""
    field = leaf.field
    assert field is not None
    wanted = list_lengths(leaf, field)
    items = items_of(array, leaf, wanted, locate)
    if types.is_null(items.array.type):
        values = np.zeros(len(items.array), field.dtype)
    else:
        values = _cast(stored_values(items), field, items)
    if items.array.null_count:
        nulls = nulls_of(items.array)
        if (fill := _fill(field)) is None:
            raise items.fault(nulls.argmax(), f"the value is null. {advice}")
        values[nulls] = fill[np.flatnonzero(nulls) % len(fill)]
    if field.names and not field.shape and field.dtype.kind in "iu":
        _check_ids(values, len(field.names), items)
    if len(field.shape) == leaf.depth:
        return nest(values, items.levels, wanted)
    inner: Any = field.shape[leaf.depth - 1 :]
    return nest(values.reshape(len(items.levels[-1]), *inner), items.levels[:-1], wanted[:-1])


def _check_ids(ids: np.ndarray, count: int, items: Items) -> None:
    if (bad := (ids < -1) | (ids >= count)).any():
        problem = f"{ids[bad.argmax()]} is not the id of one of {count} classes."
        raise items.fault(bad.argmax(), f"{problem} Correct it, or name every class in spec=.")


def _fill(field: Field) -> np.ndarray | None:
    if field.default is not None:
        return default_items(field)
    if field.kind == "text":
        return object_array([""])
    if field.kind == "label" and field.dtype.kind == "i":
        return np.array([-1])
    return np.array([np.nan]) if "float" in field.dtype.name else None


def _cast(values: np.ndarray, field: Field, items: Items) -> np.ndarray:
    if values.dtype == field.dtype:
        return values
    if values.dtype == object:
        return _parse(values.tolist(), field, items)
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype)
        if values.dtype.kind == field.dtype.kind == "f":  # rounding is what was asked for
            changed = np.isinf(cast) & np.isfinite(values)
        else:
            changed = cast.astype(values.dtype) != values
            if values.dtype.kind in "iu":  # the way back undoes a change of sign
                changed |= (cast < 0) != (values < 0)
    if changed.any():
        problem = f"{values[changed.argmax()]} does not fit {field.dtype}. Widen it in spec=."
        raise items.fault(changed.argmax(), problem)
    return cast


def _parse(texts: list[str | None], field: Field, items: Items) -> np.ndarray:
    """Class names as ids, or decimals as floats."""
    ids = {name: i for i, name in enumerate(field.names or ())}
    convert: Any = float if field.names is None else ids.__getitem__
    done: list[Any] = []
    try:
        done.extend(0 if text is None else convert(text) for text in texts)
    except KeyError:
        raise items.fault(len(done), unknown("class", texts[len(done)], ids)) from None
    except ValueError:
        raise items.fault(len(done), f"{texts[len(done)]!r:.80} is not a number.") from None
    return np.array(done, field.dtype)


def nest(
    values: np.ndarray, levels: Sequence[np.ndarray], wanted: Shape, dense: bool = True
) -> np.ndarray:
    """Items as rows: axes of one array while lengths are fixed, and object arrays from there."""
    for length, counts in reversed(list(zip(wanted, levels, strict=True))):
        if dense and length is not None:
            values = values.reshape(len(counts), length, *values.shape[1:])
        else:
            bounds = itertools.pairwise([0, *counts.cumsum().tolist()])
            values, dense = object_array([values[start:stop] for start, stop in bounds]), False
    return values
