"""Lines as Python values, equal to those of `json`.

`objects_of` reads anything and says what is wrong. `members_of` and `known_members` take half the
time, as they make no dict for a line and skip text that isn't needed; at anything unusual they give
None.
"""

import functools
import json
import operator
from typing import Any

import msgspec

from jaxdata._sources.text.survey import NOUNS, Survey

Members = dict[str, list[Any]]

_ARRAY = " A JSON array is not JSON Lines: write each of its items on a line of its own."
_FAULTS = (msgspec.DecodeError, ValueError, RecursionError)
_decode = msgspec.json.Decoder(dict).decode


def parse(line: bytes) -> dict[str, Any] | str | None:
    """A line's object, or else what is wrong with it, or None if it is blank."""
    try:
        if not (text := line.decode("utf-8-sig").rstrip()):
            return None
        value = json.loads(text)
    except UnicodeDecodeError as error:
        return (
            f"{error.object[error.start : error.end]!r} is not UTF-8. Pass the encoding that the "
            'file was saved in, such as encoding="cp1252".'
        )
    except json.JSONDecodeError as error:
        return (
            f"this is not JSON ({error.msg}: character {error.pos + 1} of {text!r:.60}). Each line "
            f"must be one whole object and end in a line feed.{_ARRAY * text.startswith('[')}"
        )
    except (ValueError, RecursionError) as error:
        return f"this JSON can't be read ({error!s:.80})."
    if isinstance(value, dict):
        return value
    noun = NOUNS.get(type(value).__name__, "null")
    return f"it holds {noun}, not an object. Write one object on each line."


def objects_of(lines: list[bytes]) -> list[Any]:
    """`parse` of each line."""
    values: list[Any] = []
    for line in lines:
        try:
            values.append(_decode(line))
        except _FAULTS:  # also at NaN and half a surrogate pair, which `json` writes and reads
            values.append(parse(line))
    return values


@functools.lru_cache(maxsize=64)
def _decoder(keys: tuple[str, ...], raw: frozenset[str], closed: bool) -> msgspec.json.Decoder:
    null = msgspec.Raw(b"null")
    fields: Any = [
        (f"f{i}", *((msgspec.Raw, null) if key in raw else (Any, None)))
        for i, key in enumerate(keys)
    ]
    names = {f"f{i}": key for i, key in enumerate(keys)}
    row = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=closed, gc=False)
    return msgspec.json.Decoder(row)


def _transposed(rows: list[Any], keys: tuple[str, ...]) -> Members:
    return {key: [*map(operator.attrgetter(f"f{i}"), rows)] for i, key in enumerate(keys)}


def members_of(lines: list[bytes], keys: tuple[str, ...]) -> Members | None:
    """Each line's value under each of these keys."""
    try:
        return _transposed([*map(_decoder(keys, frozenset(), False).decode, lines)], keys)
    except _FAULTS:
        return None


def known_members(data: memoryview, count: int, survey: Survey) -> Members | None:
    """The members of `count` lines that have only the survey's keys, with "" for any text."""
    keys = tuple(map(str, survey.members))
    texts = frozenset(key for key in keys if set(survey.members[key].first) == {"str"})
    try:
        rows = _decoder(keys, texts, True).decode_lines(data)
    except _FAULTS:
        return None
    if len(rows) != count or not keys:
        return None
    members, by_first_byte = _transposed(rows, keys), {ord('"'): "", ord("n"): None}
    try:
        for key in texts:
            members[key] = [by_first_byte[memoryview(raw)[0]] for raw in members[key]]
    except KeyError:
        return None
    return members
