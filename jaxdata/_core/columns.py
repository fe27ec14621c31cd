"""From what a parser found to a column of a batch.

A parser gives the innermost values of all rows end to end, which of them are null, and the
length of every list around them. `build_column` casts the values without loss, fills the nulls
and nests the result. The rows `[[1, None], [], [3]]` are built so:

    nesting = Nesting(locate).enter(np.array([2, 0, 1]))
    build_column("x", field, np.array([1, 0, 3]), np.array([False, True, False]), nesting)

Formats with steps of their own in between, such as decoding images, call the parts themselves.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.errors import DataError, Locate, Location, unknown
from jaxdata._core.fields import PICTURES, Field, Shape, as_value, fits, object_array

_NUMBERS = {int, float, bool}


def split(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Views of consecutive runs of these lengths."""
    bounds = itertools.pairwise([0, *lengths.cumsum().tolist()])
    return [values[start:stop] for start, stop in bounds]


class Nesting(NamedTuple):
    """How items that lie end to end form rows. Without lengths, each item is a row.

    Attributes:
        locate: Names the place of a row.
        lengths: The length of every list, for each depth from the outermost.
    """

    locate: Locate
    lengths: tuple[np.ndarray, ...] = ()

    def enter(self, lengths: np.ndarray, expected: int | None = None) -> "Nesting":
        """The nesting one level down, where each item is a list of `expected` items, or any."""
        if expected is not None:
            problem = (
                f"a list has {{}} items, where {expected} are expected. "
                "Correct it, or give that length as None in spec=."
            )
            self.check(lengths != expected, lengths, problem)
        return Nesting(self.locate, (*self.lengths, lengths))

    def place(self, item: Any) -> Location:
        """The place of the row that holds an item."""
        for lengths in reversed(self.lengths):
            item = lengths.cumsum().searchsorted(item, "right")
        return self.locate(int(item))

    def error(self, item: Any, problem: str) -> DataError:
        """The error of a problem with an item."""
        return self.place(item).error(problem)

    def check(self, wrong: np.ndarray, values: np.ndarray, problem: str) -> None:
        """Raise at the first wrong item, with its value in the place of "{}"."""
        if wrong.any():
            item = wrong.argmax()
            raise self.error(item, problem.replace("{}", str(values[item]), 1))

    def nest(
        self, values: np.ndarray, shape: Shape, dense: bool = True, stack: Callable | None = None
    ) -> np.ndarray:
        """Items as rows: axes of one array while lengths are fixed, and object arrays from there.

        `shape` starts with one length for each depth. `dense=False` says that the items
        themselves vary in shape. `stack` is given each list of items that may vary.
        """
        for length, counts in reversed(list(zip(shape, self.lengths, strict=False))):
            if dense and length is not None:
                values = values.reshape(len(counts), length, *values.shape[1:])
                continue
            rows = split(values, counts)
            if stack and not dense:
                rows = [*map(stack, rows)]
            values, dense = object_array(rows), False
        return values


def cast(values: np.ndarray, dtype: np.dtype, round_floats: bool = True) -> tuple[np.ndarray, Any]:
    """Numbers, bools or times in `dtype`, and a mask of those that this changed.

    Unless `round_floats` is off, a float may lose digits to a narrower float, though it may not
    overflow. An integer never may.
    """
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if round_floats and "float" in values.dtype.name and "float" in dtype.name:
            return result, np.isinf(result) & np.isfinite(values)
        # Comparing with a float or a finer time would convert the values too, so cast back.
        kept = result if dtype.kind in "biu" else result.astype(values.dtype)
    both_nan = (values != values) & (result != result)
    other_kind = (values.dtype.kind in "mM") != (dtype.kind in "mM")
    return result, ((kept != values) & ~both_nan) | other_kind


def _cast_objects(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Any]:
    """`cast` for Python's numbers, which may be mixed, and of any size."""
    try:
        with np.errstate(over="raise"):
            result = values.astype(dtype)
    except (OverflowError, ValueError, FloatingPointError):
        if len(values) == 1:
            return values, np.ones(1, bool)
        return values, np.concatenate([_cast_objects(one, dtype)[1] for one in values[:, None]])
    changed = result != values  # as Python compares them, which is exactly
    if "float" in dtype.name:
        changed[changed] = [type(value) is int for value in values[changed]]
    return result, changed


def parse_json(texts: Iterable[Any], locate: Locate) -> np.ndarray:
    """The column of a JSON field that is stored as text. No text is None."""
    values = []
    for text in texts:
        try:
            values.append(json.loads(text or "null"))
        except (ValueError, RecursionError) as error:
            raise locate(len(values)).error(
                f"{text!r:.60} is not JSON ({error}). Correct it, or declare 'str' in spec=."
            ) from None
    return object_array(values)


def default_value(field: Field) -> np.ndarray:
    """The field's default in its dtype: one item (0-d) or a whole value. Raises ValueError."""
    default = field.default
    if field.names and isinstance(default, str):
        default = field.names.index(default)
    given = as_value(default)
    if field.dtype == object:
        if not all(isinstance(text, str | bytes) for text in given.flat):
            raise ValueError(f"{default!r} is not text")
        texts = [text.encode() if isinstance(text, str) else text for text in given.flat]
        if field.kind == "text":
            texts = [text.decode() for text in texts]
        value = object_array(texts).reshape(given.shape)
    else:
        value, changed = cast(given, field.dtype)
        if field.dtype.kind in "biu" and changed.any():
            raise ValueError(f"it can't hold {default!r}")
    if not value.ndim or fits(value.shape, field.shape):
        return value
    return np.broadcast_to(value, [length or 1 for length in field.shape])


def _null_items(field: Field) -> np.ndarray | None:
    """What stands in for a null, if anything does: one item, or all of a value of fixed shape."""
    if field.default is not None and not (np.ndim(field.default) and None in field.shape):
        return default_value(field).reshape(-1)
    if field.kind == "text":
        return object_array([""])
    if field.kind == "label" and field.dtype.kind == "i":
        return np.array([-1])
    return np.array([np.nan]) if "float" in field.dtype.name else None


def null_advice(name: str, field: Field) -> str:
    """How to give a field a default."""
    dtype = "bytes" if field.dtype == object else f'"{field.dtype}"'
    default = {"O": 'b""', "b": "False", "M": '"NaT"', "m": '"NaT"'}.get(field.dtype.kind, "0")
    kind = f', kind="{field.kind}"' if field.kind in PICTURES else ""
    described = f"jaxdata.Field({field.shape}, {dtype}{kind}, default={default})"
    return (
        f"Give it a default, the value that a gap stands for, as in "
        f"spec={{{name!r}: {described}}}, or use drop_damaged()."
    )


def build_column(
    name: str,
    field: Field,
    values: np.ndarray,
    nulls: np.ndarray | None,
    nesting: Nesting,
    advice: Callable[[str, Field], str] = null_advice,
) -> np.ndarray:
    """One field of some rows. Raises DataError at the first row that doesn't fit it.

    Args:
        name: The field's name, for the `spec=` in errors.
        field: What a row holds. If it has more axes than there are lists, the innermost list
            is reshaped to them.
        values: The items, flat: numbers, bools or times of any dtype, or an object array. That
            holds `str` or `bytes` as the field does, or else Python's numbers or class names.
            The column may use this array's memory, and nulls are overwritten in it.
        nulls: Which items are null, or None if none is. They become the field's default, or
            else NaN, "" or the class -1. Other fields raise.
        nesting: The lists around the items.
        advice: Says what to do about a null that nothing stands in for.
    """
    missing = np.flatnonzero([] if nulls is None else nulls)
    if values.dtype != field.dtype:
        values[missing] = np.zeros((), values.dtype)
        values = _convert(name, field, values, nesting)
    if len(missing):
        fill = _null_items(field)
        if fill is None:
            raise nesting.error(missing[0], f"the value is null. {advice(name, field)}")
        values[missing] = fill[missing % len(fill)]
    if field.names and not field.shape and field.dtype.kind in "iu":
        count = len(field.names)
        problem = f"{{}} is not the id of one of {count} classes. Name every class in spec=."
        nesting.check((values < -1) | (values >= count), values, problem)
    depth = len(nesting.lengths)
    if len(field.shape) > depth:
        values = values.reshape(len(nesting.lengths[-1]), *field.shape[depth - 1 :])  # type: ignore[arg-type]
        nesting = Nesting(nesting.locate, nesting.lengths[:-1])
    return nesting.nest(values, field.shape)


def _convert(name: str, field: Field, values: np.ndarray, nesting: Nesting) -> np.ndarray:
    if values.dtype != object:
        result, changed = cast(values, field.dtype)
    else:
        if field.names is not None:
            ids = {label: i for i, label in enumerate(field.names)}
            values = object_array([ids.get(v, v) if type(v) is str else v for v in values])
        if set(map(type, values)) - _NUMBERS:
            item = [type(value) in _NUMBERS for value in values].index(False)
            problem = f"{values[item]!r:.80} is not a number. Correct it, or declare str in spec=."
            if field.names:
                problem = unknown("class", values[item], field.names)
            raise nesting.error(item, problem)
        result, changed = _cast_objects(values, field.dtype)
    nesting.check(
        changed, values, f"{{}} does not fit {field.dtype}. Give {name!r} a wider dtype in spec=."
    )
    return result
