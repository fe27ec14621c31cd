"""Parsed JSON values as a column of a batch. No value is changed to fit its field."""

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.columns import Nesting, build_column
from jaxdata._core.errors import Locate
from jaxdata._core.fields import Field, object_array
from jaxdata._sources.text.survey import BLANK, ITEMS, NOUNS

_NULL = type(None)


def parse_number(text: str, other: Callable[[str], Any]) -> Any:
    """The integer that text spells, or what `other` makes of it, or else that text."""
    for parse in (int, other):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(text)
    return text


def json_column(
    values: list[Any],
    steps: Sequence[str],
    name: str,
    field: Field,
    locate: Locate,
) -> np.ndarray:
    """What lies `steps` within each value. `steps` enters a list for each axis of the field."""
    nesting = Nesting(locate)
    for step in steps:
        container = list if step == ITEMS else dict
        if set(map(type, values)) - {container, _NULL}:
            item = [type(value) in (container, _NULL) for value in values].index(False)
            raise nesting.error(
                item,
                f"{name!r} holds {values[item]!r:.60}, not {NOUNS[container.__name__]}. "
                "Correct it, or change spec=.",
            )
        if container is dict:
            values = [None if value is None else value.get(step) for value in values]
            continue
        shape = field.shape[len(nesting.lengths) :]
        whole_default = np.ndim(field.default) == len(shape)
        absent = np.asarray(field.default).tolist() if whole_default else [None] * (shape[0] or 0)
        values = [absent if value is None else value for value in values]
        nesting = nesting.enter(np.fromiter(map(len, values), np.int64), shape[0])
        values = list(itertools.chain.from_iterable(values))
    if field.kind == "json":
        return nesting.nest(object_array(values), field.shape)
    types = set(map(type, values))
    if field.dtype == object:
        if types != {str} or field.kind == "bytes":
            values = [_as_text(value, field) for value in values]
    elif str in types and field.names is None:
        values = [_as_number(value) if type(value) is str else value for value in values]
        types.add(_NULL)
    nulls = np.array([value is None for value in values], bool) if _NULL in types else None
    return build_column(name, field, object_array(values), nulls, nesting)


def _as_number(text: str) -> Any:
    return None if BLANK.fullmatch(text) else parse_number(text, float)


def _as_text(value: Any, field: Field) -> str | bytes | None:
    if value is None and field.default is not None:
        return None
    if type(value) is not str:
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return value.encode(errors="surrogatepass") if field.kind == "bytes" else value
