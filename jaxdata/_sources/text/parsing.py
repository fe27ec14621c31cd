"""Lines as Python values, equal to those of `json`.

`parse` reads anything and says what is wrong. `members_of` and `known_members` take half the time,
as they make no dict for a line and skip text that isn't needed; at anything unusual they give None.
"""

import contextlib
import functools
import json
import operator
from typing import Any

import msgspec

from jaxdata._io.plain import not_utf8
from jaxdata._sources.text.survey import NOUNS, Survey

Members = dict[str, list[Any]]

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
def _decoder(keys: tuple[str, ...], raw: tuple[str, ...], closed: bool) -> msgspec.json.Decoder:
    """Decodes these keys as f0, f1, ..., leaving `raw` ones unparsed. `closed` allows no others."""
    names = {f"f{i}": key for i, key in enumerate(keys)}
    fields: Any = [
        (name, msgspec.Raw, msgspec.Raw(b"null")) if key in raw else (name, Any, None)
        for name, key in names.items()
    ]
    row = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=closed, gc=False)
    return msgspec.json.Decoder(row)


def _transposed(rows: list[Any], keys: tuple[str, ...]) -> Members:
    return {key: [*map(operator.attrgetter(f"f{i}"), rows)] for i, key in enumerate(keys)}


def members_of(lines: list[Any], keys: tuple[str, ...]) -> Members | None:
    """Each line's value under each of these keys."""
    with contextlib.suppress(*_FAULTS):
        return _transposed([*map(_decoder(keys, (), False).decode, lines)], keys)
    return None


def known_members(data: bytes, count: int, survey: Survey) -> Members | None:
    """The members of `count` lines that have only the survey's keys, with "" for any text."""
    keys = tuple(survey.members)
    texts = tuple(key for key in keys if "words" in survey.members[key].types)
    by_first_byte = {ord('"'): "", ord("n"): None}
    with contextlib.suppress(*_FAULTS, KeyError):
        rows = _decoder(keys, texts, True).decode_lines(data)
        members = _transposed(rows, keys)
        for key in texts:
            members[key] = [by_first_byte[memoryview(raw)[0]] for raw in members[key]]
        if len(rows) == count:
            return members
    return None
