"""Numbers as people write them, and which mark is a column's decimal one."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.csv.options import MISSING
from jaxdata._sources.csv.rows import whole
from jaxdata._sources.csv.table import Table

_SPACES = " \u00a0\u202f'\u2019"
_EITHER = "decimal='.' or decimal=','"
_STARTS_NUMBER = np.isin(np.arange(256), list(b"0123456789+-.,iI\xe2"))
_STARTS_WORD = ~_STARTS_NUMBER & ~np.isin(np.arange(256), list(b"nN#?<"))


def _pattern(decimal: str) -> str:
    mark, group = re.escape(decimal), f"[{_SPACES}{'.' if decimal == ',' else ','}]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^(?i)[-+{chr(0x2212)}]?(({digits}({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf(inity)?)$"


def mask(truths: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's."""
    return truths.to_numpy(zero_copy_only=False)


def _bytes(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells' bytes end to end, and where each cell starts."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def is_mostly_words(cells: pa.Array) -> bool:
    """Whether first letters alone show that numbers are at most half of the values."""
    words, numbers, unseen = 0, 0, len(cells)
    for part in filter(len, getattr(cells, "chunks", [cells])):
        data, edges = _bytes(part)
        counts = np.bincount(data[edges[:-1][np.diff(edges) > 0]], minlength=256)
        words += int(counts[_STARTS_WORD].sum())
        numbers += int(counts[_STARTS_NUMBER].sum())
        if words >= max(numbers + (unseen := unseen - len(part)), 1):
            return True
    return False


def is_missing(cells: pa.Array) -> np.ndarray:
    """Which cells are empty or say so, as "NA" does."""
    return mask(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)))


def normalize(cells: pa.Array, decimal: str) -> pa.Array:
    """Numbers respelled as Arrow reads them, and null for whatever is no number."""
    cells = whole(cells)
    held = _bytes(cells)[0].tobytes() if len(cells) else b""
    others = held.translate(None, b"0123456789+-eE" + decimal.encode())
    if not others:
        plain = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
        plain = pc.if_else(pc.equal(plain, ""), None, plain)
        try:
            plain.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
        else:
            return plain
    numbers = pc.if_else(pc.match_substring_regex(cells, _pattern(decimal)), cells, None)
    changes = dict.fromkeys(_SPACES + ("." if decimal == "," else ","), "")
    for old, new in (changes | {decimal: ".", "\u2212": "-"}).items():
        if old != new and old.encode() in held:
            numbers = pc.replace_substring(numbers, old, new)
    return numbers


class _Evidence(NamedTuple):
    """What a column's own values say of its decimal mark."""

    #: The mark under which more of them are numbers.
    mark: str | None = None
    #: How many values only that mark explains; 0 unless the column is one of numbers.
    votes: int = 0
    #: A row that either mark explains, as 1,234 is.
    doubt: int | None = None
    all_marked: bool = False


def _evidence(cells: pa.Array | np.ndarray) -> _Evidence:
    if isinstance(cells, np.ndarray):
        return (
            _Evidence(".", min(len(cells), 500))
            if cells.dtype.kind == "f" and (cells[:500] % 1 > 0).any()
            else _Evidence()
        )
    if not len(cells) or is_mostly_words(cells):
        return _Evidence()
    cells = whole(cells)
    held = _bytes(cells)[0].tobytes()
    if b"," not in held and b"." not in held:
        return _Evidence()
    # One value that only the column's mark explains is enough, and the first rows mostly have it.
    for part in (cells[:500], cells):
        dot, comma = (mask(pc.match_substring_regex(part, _pattern(mark))) for mark in ".,")
        dots, commas = int((dot & ~comma).sum()), int((comma & ~dot).sum())
        present = ~is_missing(part)
        if dots or commas:
            mark, fits = (",", comma) if commas > dots else (".", dot)
            # Lists such as 6,23 and 4,17,9 are no numbers, and say nothing of other columns.
            return _Evidence(mark, max(dots, commas) if (fits == present).all() else 0)
    marked = dot & mask(pc.match_substring_regex(cells, "[.,]"))
    if not marked.any() or dot.sum() <= present.sum() / 2:
        return _Evidence()
    return _Evidence(doubt=int(marked.argmax()), all_marked=bool((marked == present).all()))


def find_decimals(
    table: Table, wanted: Mapping[str, int], ignored: Collection[int] = ()
) -> dict[str, str]:
    """The decimal mark of each wanted column of text, given by name and position.

    A column's own values decide. Other columns of numbers count only where those can't,
    and the `ignored` ones never.
    """
    options, commas_split = table.options, table.delimiter == ","
    texts = [name for name, i in wanted.items() if not isinstance(table.columns[i], np.ndarray)]
    if options.decimal or not texts:
        return dict.fromkeys(texts, options.decimal or ".")
    found = {name: _evidence(table.columns[wanted[name]]) for name in texts}
    every = [*found.values()]
    if any(own.doubt is not None or own.mark for own in every):
        seen = {wanted[name] for name in texts} | set(ignored)
        every += [_evidence(column) for i, column in enumerate(table.columns) if i not in seen]
    votes = {mark: sum(own.votes for own in every if own.mark == mark) for mark in ".,"}
    marks, undecided = {}, [name for name in texts if found[name].doubt is not None]
    for name in undecided:
        row = found[name].doubt or 0
        cell, line = table.columns[wanted[name]][row].as_py(), table.lines[row]
        said = f"{cell!r} could be a fraction or thousands in column {name!r}"
        # 1.234 is in doubt by itself only with semicolons, the delimiter of decimal-comma locales.
        if "." in cell and table.delimiter != ";":
            grouped = votes[","] > votes["."] and not (commas_split or found[name].all_marked)
            marks[name] = "," if grouped else "."
        elif bool(votes["."]) != bool(votes[","]):
            marks[name] = "." if votes["."] else ","
        else:
            raise options.error(line, said, _EITHER, "write it without a thousands separator")
        if "." in cell and votes[","]:
            taken = "a fraction" if marks[name] == "." else "thousands"
            options.warn(line, f"{said}, and is read as {taken}", _EITHER, "write it another way")
    dotted = votes["."] or "." in marks.values()
    usual = "." if (commas_split and dotted) or votes["."] >= votes[","] else ","
    for name in texts:
        own = found[name]
        if own.votes and own.mark != usual and not (commas_split and own.mark == "."):
            # Among columns with the other mark, 6,23 may be a list and 24.12 a date.
            guess = f"column {name!r} is not read as numbers with a decimal {own.mark!r}"
            options.warn(
                None, f"{guess}, unlike the others", f"decimal={own.mark!r} if it should be"
            )
            marks[name] = usual
        elif own.votes and own.mark == "," and commas_split:
            guess = f"the commas in column {name!r} are read as decimal marks"
            options.warn(None, guess, "decimal=',' to confirm that, or decimal='.' for lists")
        elif own.mark == "," and not own.votes and (commas_split or votes["."]):
            marks[name] = "."
        marks.setdefault(name, own.mark or usual)
    return marks
