"""The library's exception, its logger, and checks shared by public calls."""

import difflib
import logging
import operator
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("jaxdata")


class DataError(Exception):
    """A fault in the data. The message names the file, the record or line, and the fix."""


def listing(items: Iterable[Any], limit: int = 12) -> str:
    """Quote the first few items for a message."""
    items = list(items)
    text = ", ".join(repr(item) for item in items[:limit]) or "none"
    return text + (f" and {len(items) - limit} more" if len(items) > limit else "")


def unknown(what: str, name: Any, known: Iterable[Any]) -> str:
    """Say that `name` is not among `known`, with the near matches."""
    known = list(known)
    near = difflib.get_close_matches(str(name).lower(), [str(k) for k in known], n=5)
    hint = f" Did you mean {listing(near)}?" if near else ""
    return f"There is no {what} {name!r}.{hint} Available: {listing(known)}."


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or say why it can't serve as `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def height_width(name: str, size: Any) -> tuple[int, int]:
    """Accept one number or a (height, width) pair."""
    pair = tuple(size) if isinstance(size, Iterable) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"{name} must be a number or (height, width), got {size!r}.")
    return whole_number(name, pair[0]), whole_number(name, pair[1])


def user_fault(error: Exception, note: str) -> None:
    """Say where users' code failed. Its StopIteration would end their loop as if data had."""
    error.add_note(note)
    if isinstance(error, StopIteration):
        raise RuntimeError(f"Your function raised StopIteration. {note}") from error
