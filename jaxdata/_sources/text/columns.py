"""Parsed JSON values as a column of a batch. No value is changed to fit its field."""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from jaxdata._core.errors import Location, listing
from jaxdata._core.fields import Field, object_array
from jaxdata._sources.text.survey import Steps

_NULL = type(None)


def column(
    values: list[Any], steps: Steps, name: str, field: Field, locate: Callable[[int], Location]
) -> np.ndarray:
    """What lies `steps` within each value. `steps` enters a list for each axis of the field."""
    return _Builder(name, field, locate).build(values, np.arange(len(values)), steps, field.shape)


class _Builder:
    """Works on all values of one depth at once. `rows` holds the row that each is from."""

    def __init__(self, name: str, field: Field, locate: Callable[[int], Location]) -> None:
        self._name, self._field, self._locate = name, field, locate

    def _advice(self, dtype: str, extra: str = "") -> str:
        shape = self._field.shape
        return f"spec={{{self._name!r}: jaxdata.Field({shape}, {dtype}{extra})}}"

    def _refuse(self, values: list, rows: np.ndarray, bad: Iterable, problem: str) -> NoReturn:
        i = next(i for i, wrong in enumerate(bad) if wrong)
        value = "is null or missing" if values[i] is None else f"holds {values[i]!r:.60}"
        raise self._locate(int(rows[i])).error(f"{self._name!r} {value}, {problem}.")

    def _require(self, values: list, rows: np.ndarray, allowed: set[type], noun: str) -> set[type]:
        if (types := set(map(type, values))) - allowed:
            bad = (type(value) not in allowed for value in values)
            self._refuse(values, rows, bad, f"not {noun}. Correct it, or change spec=")
        return types

    def build(self, values: list, rows: np.ndarray, steps: Steps, shape: tuple) -> np.ndarray:
        if not steps:
            return (
                self._texts(values) if self._field.dtype == object else self._numbers(values, rows)
            )
        if (key := steps[0]) is not None:
            self._require(values, rows, {dict, _NULL}, "an object")
            members = [None if value is None else value.get(key) for value in values]
            return self.build(members, rows, steps[1:], shape)
        if _NULL in self._require(values, rows, {list, _NULL}, "a list"):
            absent = self._absent_list(shape)
            values = [absent if value is None else value for value in values]
        lengths = [*map(len, values)]
        if shape[0] is not None and set(lengths) - {shape[0]}:
            bad = (length != shape[0] for length in lengths)
            self._refuse(values, rows, bad, f"not {shape[0]} items. Declare that length as None")
        flat = list(itertools.chain.from_iterable(values))
        items = self.build(flat, rows.repeat(lengths), steps[1:], shape[1:])
        if None not in shape:
            return items.reshape(len(values), *shape)
        edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return object_array([items[start:stop].copy() for start, stop in edges])

    def _absent_list(self, shape: tuple) -> list:
        default = self._field.default
        if np.ndim(default) == len(shape):
            return np.asarray(default).tolist()
        return [None] * (shape[0] or 0)

    def _default(self) -> Any:
        default = self._field.default
        return None if np.ndim(default) else np.asarray(default, object).item()

    def _texts(self, values: list) -> np.ndarray:
        if set(map(type, values)) != {str}:
            absent = self._default() or ""
            values = [absent if value is None else _as_text(value) for value in values]
        if self._field.kind == "bytes":
            values = [v.encode(errors="surrogatepass") if type(v) is str else v for v in values]
        return object_array(values)

    def _numbers(self, values: list, rows: np.ndarray) -> np.ndarray:
        field, dtype = self._field, self._field.dtype
        whole, types = dtype.kind in "iub", set(map(type, values))
        if _NULL in types:
            absent = self._default()
            absent = absent.item() if isinstance(absent, np.generic) else absent
            if absent is None and (not whole or field.kind == "label"):
                absent = -1 if whole else np.nan
            if absent is None:
                zero = f", default={dtype.type(0).item()}"
                fix = f"Pass {self._advice(repr(dtype.name), zero)}, or declare floats to get NaN"
                bad = (value is None for value in values)
                self._refuse(values, rows, bad, f"and {dtype} has no value for that. {fix}")
            values = [absent if value is None else value for value in values]
        if field.names is not None:
            ids = {name: i for i, name in enumerate(field.names)}
            values = [ids.get(value, value) if type(value) is str else value for value in values]
            if any(odd := [type(v) not in (int, bool) or not -1 <= v < len(ids) for v in values]):
                self._refuse(
                    values, rows, odd, f"not a class among {listing(ids)}. Add it to names"
                )
        types = self._require(values, rows, {int, float, bool}, "a number")
        if (array := _exactly(values, types, dtype)) is None:
            bad = (_exactly([value], {type(value)}, dtype) is None for value in values)
            fix = f"Declare a wider type, or pass {self._advice('str')}"
            self._refuse(values, rows, bad, f"which does not fit {dtype}. {fix}")
        return array


def _as_text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def _exactly(values: list, types: set[type], dtype: np.dtype) -> np.ndarray | None:
    """Numbers as an array, unless one would change. A float may lose digits to a narrower one."""
    try:
        with np.errstate(over="raise"):
            array = np.array(values, dtype)
    except (OverflowError, ValueError, FloatingPointError):
        return None
    if dtype.kind in "iub":
        same = types <= ({bool} if dtype.kind == "b" else {int, bool}) or array.tolist() == values
    else:
        pairs = zip(values, array.tolist(), strict=True) if int in types else ()
        same = all(given == kept for given, kept in pairs if type(given) is int)
    return array if same else None
