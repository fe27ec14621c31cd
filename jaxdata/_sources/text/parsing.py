"""Lines as Python values, equal to those of `json`."""

import json
from typing import Any

import msgspec

from jaxdata._io.plain import not_utf8
from jaxdata._sources.text.survey import NOUNS

_decode = msgspec.json.Decoder(dict).decode


def parse(line: bytes) -> dict[str, Any] | str | None:
    """A line's object, or else what is wrong with it, or None if it is blank."""
    try:
        return _decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # also at NaN and half a surrogate pair, which `json` writes and reads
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
