"""Numbers as people write them, and which mark is a file's decimal one.

`marks` is the decimal mark followed by the separator of thousands, as in ".,". It leaves out what
the file gives no evidence for, so that 1,234 is then no number, and is refused.
"""

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._core.classes import MISSING

_SPACES = " \u00a0\u202f'\u2019"
_MAY_BE_THOUSANDS = re.compile(r"[-+]?\d+\.\d{3}").fullmatch
#: A number, with any currency, unit or bound: 7, $1,200, 4.5 kg, 12%, <5 or (30); not 2nd or 12B.
is_quantity = re.compile(
    r"""(?x)
    [-+\u2212(<>~≤≥=]* \s? ([A-Z]{0,3}[$¢-¥฿₠-₿] | USD|EUR|GBP|CHF|JPY|CNY|INR|Rs\.?|kr\.?)? \s?-?
    (\d+ ([.,'\u2019\s]\d{3} | ,\d\d,\d{3})* ([.,]\d+)? | [.,]\d+) ([eE][-+]?\d+)?
    ( [-)] | \s?([$¢-¥฿₠-₿%‰'"] | °\w? | [KMGT]i?B | [KMVW])
    | \s([a-zµμ][\w/^.]{0,11} | [A-Z]{1,3} | [A-Z]{1,2}[a-z] | [A-Z]\w?/\w+)
    | (?!st|nd|rd|th)[a-zµμ][a-zA-Z/²³]{0,4} )?
    """
).fullmatch


def matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Which cells match a pattern. Arrow would compile it again for each chunk."""
    return np.asarray(pc.match_substring_regex(cells.combine_chunks(), pattern))


def is_among(cells: pa.ChunkedArray, words: Sequence[str] = MISSING) -> np.ndarray:
    """Which cells are one of some words, in any case. By default, which are missing."""
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(words, cells.type)))


def _sample(cells: pa.ChunkedArray) -> list[str]:
    """Up to some 300 values, from all over a column."""
    step = 1 + len(cells) // 300
    return [
        text
        for chunk in cells.chunks
        for text in chunk[::step].to_pylist()
        if text.lower() not in MISSING
    ]


def is_prose(cells: pa.ChunkedArray) -> bool:
    """Whether a sample shows that few cells even resemble numbers, which spares a full pass."""
    sample = _sample(cells)
    return 4 * len([*filter(is_quantity, sample)]) < len(sample)


def _pattern(marks: str) -> str:
    point, group = marks[:1] or "\0", _SPACES + marks[1:]
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{point}]\d*)?|[{point}]\d+"
    return f"(?i)^[-+\u2212]?(({digits})(e[-+]?\\d+)?|inf(inity)?)$"


def find_marks(columns: Sequence[pa.ChunkedArray], delimiter: str) -> str:
    """The marks of a file, told by values such as 1,5 that only one reading explains."""
    if any(cells.type == pa.float64() for cells in columns):
        return ".,"
    texts = {text for cells in columns if not is_prose(cells) for text in _sample(cells)}
    dots, commas = (
        len([*filter(re.compile(_pattern(marks)).match, texts)]) for marks in (".,", ",.")
    )
    if dots > commas:
        return ".,"
    # 1.234 is a fraction, except beside semicolons, which come with decimal commas.
    if delimiter != ";" and (dots == commas or any(map(_MAY_BE_THOUSANDS, texts))):
        return "."
    return ",." if commas > dots else ""


def read_numbers(cells: pa.ChunkedArray, marks: str) -> tuple[pa.ChunkedArray, np.ndarray]:
    """The numbers respelled as Arrow reads them, and their values. Other cells are null and NaN."""
    numbers = cells
    if not marks.startswith("."):
        numbers = pc.replace_substring(numbers, ".", "_")
    if marks.startswith(","):
        numbers = pc.replace_substring(numbers, ",", ".")
    # Most columns need no more, or only to lose their missing values. Patterns are far slower.
    with contextlib.suppress(pa.ArrowInvalid):
        return _with_values(numbers)
    with contextlib.suppress(pa.ArrowInvalid):
        return _with_values(pc.if_else(is_among(cells), None, numbers))
    numbers = pc.if_else(matches(cells, _pattern(marks)), numbers, None)
    numbers = pc.replace_substring_regex(numbers, f"[{_SPACES},_]", "")
    return _with_values(pc.replace_substring(numbers, "\u2212", "-"))


def _with_values(numbers: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """int64 if all are written as integers and fit, else float64."""
    with contextlib.suppress(pa.ArrowInvalid):  # nulls make NumPy's array one of floats
        return numbers, pc.ascii_ltrim(numbers, "+").cast(pa.int64()).to_numpy()
    return numbers, numbers.cast(pa.float64()).to_numpy()
