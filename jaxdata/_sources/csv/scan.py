"""One pass over a file's bytes, for what Arrow's reader does not tell or check."""

from typing import NamedTuple

import numpy as np

from jaxdata._sources.csv.dialect import Dialect

_BLOCK = 1 << 18  # stays in the processor's cache
_LF, _CR, _ZERO = b"\n\r0"


class Scan(NamedTuple):
    """The rows of a file whose quotes Arrow reads as Python does."""

    #: The offset at which each row starts, and then the end.
    starts: np.ndarray
    #: Each row's line, from 0.
    lines: np.ndarray
    #: Whether a quoted value holds a line break.
    multiline: bool
    #: Whether a cell may start like 007 or 0x1F, which Arrow would take for a number.
    has_codes: bool


def _has_codes(block: np.ndarray, delimiter: int) -> bool:
    before, at, after = block[:-2], block[1:-1], block[2:]
    found = (at == _ZERO) & (after >= _ZERO) & ((before <= ord('"')) | (before == delimiter))
    return bool(found.any() and (after[found] != delimiter).any())


def scan(data: np.ndarray, dialect: Dialect, find_codes: bool) -> Scan | None:
    """None if a quote is anywhere but around a value or doubled inside it."""
    delimiter, quote = ord(dialect.delimiter), dialect.quote and ord(dialect.quote)
    beside = np.zeros(256, bool)
    beside[[delimiter, _LF, _CR, quote or _LF]] = True
    has_codes = find_codes and _has_codes(np.insert(data[:2], 0, _LF), delimiter)
    ends, inside, is_open = [], [], 0
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        breaks = np.flatnonzero(block == _LF)
        quotes = np.flatnonzero(block == quote) if quote else breaks[:0]
        # Past either end of the file, a quote's neighbour is itself.
        before, after = quotes[is_open::2] + (start - 1), quotes[1 - is_open :: 2] + (start + 1)
        if not beside[data.take(np.concatenate([before, after]), mode="clip")].all():
            return None
        ends.append(breaks + (start + 1))
        inside.append((np.searchsorted(quotes, breaks) + is_open) % 2 == 1)
        is_open = (is_open + len(quotes)) % 2
        if find_codes and not has_codes:
            has_codes = _has_codes(data[start : start + _BLOCK + 2], delimiter)
    if is_open:
        return None
    outside = np.flatnonzero(~np.concatenate([[False], *inside]))
    starts = np.concatenate([[0], *ends])[outside]
    multiline = len(outside) <= sum(map(len, ends))
    if starts[-1] == len(data):
        return Scan(starts, outside[:-1], multiline, has_codes)
    return Scan(np.append(starts, len(data)), outside, multiline, has_codes)
