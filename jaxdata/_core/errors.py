"""The library's exception, its logger, and checks shared by public calls."""

import contextlib
import difflib
import errno
import logging
import math
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

log = logging.getLogger("jaxdata")

StrPath = str | os.PathLike[str]


class DataError(Exception):
    """A fault in the data. The message names the file, the record or line, and the fix.

    Attributes:
        path: The file at fault, if there is one.
        record: The record of that file, from 0, or its line, from 1, if one is at fault.

    Example:
        >>> try:
        ...     jd.from_arrays({"ids": [[1], [2, 3, 4]]}).pad({"ids": 2}).to_arrays()
        ... except jd.DataError as error:
        ...     print(error)
        row 1: 'ids' has shape (3,), more than (2,). Pad to a greater length, or pass truncate=True.
    """

    def __init__(self, *args: Any, path: str | None = None, record: int | None = None) -> None:
        super().__init__(*args)
        self.path, self.record = path, record

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")


class FileAccessError(DataError):
    """A file can't be opened or read, or has changed since it was. Its records may be sound."""


class RemoteError(OSError):
    """A request to an object store failed."""


class CacheWriteError(OSError):
    """A cache or a temporary copy can't be written. Reading may go on without it."""


class JaxdataWarning(UserWarning):
    """The category of every warning that jaxdata gives.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jd.JaxdataWarning):
        ...     rows = jd.from_arrays({"x": [1, 2]})
    """

    def __init__(self, message: str) -> None:
        """Gives the class a signature, as every public name has. `__new__` keeps the message."""


def printable(text: str, keep: str = "") -> str:
    """Text with its control characters escaped, so that a file can't send a terminal commands."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def advise(message: str) -> None:
    """Warn, at the line of the user's code that called jaxdata."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message, keep="\n"), JaxdataWarning, stacklevel=level)


class Location(NamedTuple):
    """Where a row is stored. It prints as `text`."""

    text: str
    path: str | None = None
    record: int | None = None

    @classmethod
    def of(cls, path: str) -> "Location":
        """A whole file."""
        return cls(path, path)

    def __str__(self) -> str:
        return printable(self.text)

    def error(self, problem: str) -> DataError:
        """The error of a problem here."""
        return DataError(f"{self.text}: {problem}", path=self.path, record=self.record)

    def within(self, part: str) -> "Location":
        """A part of this row, such as a field."""
        return self._replace(text=f"{self.text}, {part}")


#: Names the place of the i-th of some values.
Locate = Callable[[int], Location]


def listing(items: Iterable[Any], limit: int = 12) -> str:
    """Quote the first few items for a message."""
    items = list(items)
    text = ", ".join(repr(item) for item in items[:limit]) or "none"
    return text + (f" and {len(items) - limit} more" if len(items) > limit else "")


def differing(these: Mapping, those: Mapping) -> list:
    """The keys whose values differ, sorted."""
    return sorted(key for key in {*these, *those} if these.get(key) != those.get(key))


def unknown(what: str, name: Any, known: Iterable[Any]) -> str:
    """Say that `name` is not among `known`, with the near matches."""
    known = list(known)
    near = difflib.get_close_matches(str(name).lower(), [str(k) for k in known], n=5)
    hint = f" Did you mean {listing(near)}?" if near else ""
    return f"There is no {what} {name!r}.{hint} Available: {listing(known)}."


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse an argument that is none of its choices."""
    if value not in choices:
        raise ValueError(unknown(name, value, choices))


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or say why it can't serve as `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def optional_number(name: str, value: Any, minimum: int = 1) -> int | None:
    """`whole_number` for an argument that may be None."""
    return None if value is None else whole_number(name, value, minimum)


def height_width(name: str, size: Any) -> tuple[int, int]:
    """Accept one number or a (height, width) pair."""
    pair = tuple(size) if isinstance(size, Iterable) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"{name} must be a number or (height, width), got {size!r}.")
    return whole_number(name, pair[0]), whole_number(name, pair[1])


def call_user(doing: Callable[[], str], function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's code, and note on its exception what it was `doing`."""
    try:
        return function(*args)
    except Exception as error:
        note = f"While {doing()}."
        error.add_note(note)
        if isinstance(error, StopIteration):  # it would end the user's loop, as if the data had
            raise RuntimeError(f"Your function raised StopIteration. {note}") from error
        raise


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Give the install command if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{error}. Run `pip install 'jaxdata[{extra}]'`.") from error


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Blame a cache's file or folder for the OSErrors of a block that only writes to it."""
    try:
        yield
    except OSError as error:
        raise CacheWriteError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def naming_full_disk(path: StrPath, advice: str = "") -> Iterator[None]:
    """Give a path to the error of running out of room, which a write to an open file lacks.

    TensorStore gives only the text of that error.
    """
    try:
        yield
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error) and not getattr(error, "filename", None):
                raise OSError(code, os.strerror(code) + advice, str(path)) from error
        raise


def positive_interval(name: str, pair: Any, limit: float) -> tuple[float, float]:
    """A `(low, high)` argument, checked."""
    if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] <= limit or math.isinf(pair[1]):
        bound = "" if math.isinf(limit) else f" <= {limit:g}"
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{bound}, got {pair!r}.")
    return float(pair[0]), float(pair[1])
