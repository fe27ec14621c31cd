"""Lines as Python values, equal to those of `json`.

`parse` reads anything and says what is wrong. `members_of` takes half the time, as it makes no dict
for a line; at anything unusual it gives None.
"""

import functools
import json
import operator
from typing import Any

import msgspec

from jaxdata._io.plain import not_utf8
from jaxdata._sources.text.survey import NOUNS

_FAULTS = (msgspec.DecodeError, ValueError, RecursionError)
_decode = msgspec.json.Decoder(dict).decode


def parse(line: bytes) -> dict[str, Any] | str | None:
    """A line's object, or else what is wrong with it, or None if it is blank."""
    try:
        return _decode(line)
    except _FAULTS:  # also at NaN and half a surrogate pair, which `json` writes and reads
        pass
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        value = json.loads(text)
    except UnicodeDecodeError as error:
        return not_utf8(error)
    except (ValueError, RecursionError) as error:
        return (
            f"{text!r:.60} is not JSON ({getattr(error, 'msg', error)!s:.80}). Write a whole "
            "object on each line and end it in a line feed, or write one array of objects."
        )
    if isinstance(value, dict):
        return value
    return f"it holds {NOUNS.get(type(value).__name__, 'null')}, not an object."


@functools.lru_cache(maxsize=64)
def _decoder(keys: tuple[str, ...]) -> msgspec.json.Decoder:
    """Decodes these keys as the attributes f0, f1, and so on."""
    names = {f"f{i}": key for i, key in enumerate(keys)}
    fields: Any = [(name, Any, None) for name in names]
    row = msgspec.defstruct("Row", fields, rename=names, gc=False)
    return msgspec.json.Decoder(row)


def members_of(data: bytes, count: int, keys: tuple[str, ...]) -> dict[str, list[Any]] | None:
    """The values under these keys in `count` lines."""
    try:
        rows = _decoder(keys).decode_lines(data)
    except _FAULTS:
        return None
    if len(rows) != count:
        return None
    return {key: [*map(operator.attrgetter(f"f{i}"), rows)] for i, key in enumerate(keys)}
