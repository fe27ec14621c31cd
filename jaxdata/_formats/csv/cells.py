"""Columns of text to typed arrays, refusing what could be read in two ways."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from jaxdata._core.errors import DataError, listing
from jaxdata._core.fields import Field
from jaxdata._formats.csv.table import MISSING, TEXT

Place = Callable[[int], str]

_SPACES = " \u00a0\u202f'\u2019"
_MAX_CLASS_ID = 100_000
_TRUTHS = ("false", "true")


def _pattern(decimal: str) -> re.Pattern[str]:
    mark, group = re.escape(decimal), f"[{_SPACES}{'.' if decimal == ',' else ','}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return re.compile(
        rf"[-+\u2212]?(({whole}({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf(inity)?)", re.I | re.A
    )


_NUMBERS = {decimal: _pattern(decimal) for decimal in ".,"}


def find_decimal(columns: Sequence[np.ndarray], delimiter: str, place: Place) -> str:
    """One file's decimal mark, told by the values that only one mark explains."""
    votes = {".": 0, ",": 0}
    doubt = None
    for column in columns:
        marked = np.flatnonzero(
            (np.strings.find(column, ",") >= 0) | (np.strings.find(column, ".") >= 0)
        )
        for row in marked[:: 1 + len(marked) // 500]:
            marks = [mark for mark in votes if _NUMBERS[mark].fullmatch(column[row])]
            if len(marks) == 1:
                votes[marks[0]] += 1
            # 1.234 is in doubt only with semicolons, the delimiter of decimal-comma locales.
            elif marks and doubt is None and ("," in column[row] or delimiter == ";"):
                doubt = f"{place(row)}: {column[row]!r}"
    if doubt and not any(votes.values()):
        raise DataError(
            f"{doubt} could be a fraction or thousands. Pass decimal='.' or decimal=','."
        )
    return "," if votes[","] > votes["."] else "."


def normalize(column: np.ndarray, decimal: str) -> np.ndarray:
    """Numbers respelled as Python reads them, and "" for whatever is no number."""
    allowed = "0123456789+-eE" + decimal
    if not np.strings.lstrip(column, allowed).astype(bool).any():
        plain = np.strings.replace(column, ",", ".") if decimal == "," else column
        try:
            plain[plain != ""].astype(np.float64)
        except ValueError:
            pass
        else:
            return plain
    table = str.maketrans(decimal + "\u2212", ".-", _SPACES + ("." if decimal == "," else ","))
    is_number = _NUMBERS[decimal].fullmatch
    return np.array([c.translate(table) if is_number(c) else "" for c in column.tolist()], TEXT)


def is_missing(cells: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Which cells are empty or say so, as "NA" does."""
    missing = numbers == ""
    missing[missing] = [cell.lower() in MISSING for cell in cells[missing].tolist()]
    return missing


def _integers(numbers: np.ndarray) -> np.ndarray | None:
    try:
        return numbers.astype(np.int64)
    except (ValueError, OverflowError):
        return None


def check_stray_words(
    name: str,
    cells: np.ndarray,
    numbers: np.ndarray,
    missing: np.ndarray,
    place: Place,
    fix: str = "name every class with classes=",
) -> None:
    """Refuse a few words among numbers, since one slip would turn the whole column into text."""
    words = np.flatnonzero((numbers == "") & ~missing)
    if not len(words):
        return
    share = len(words) / np.count_nonzero(~missing)
    message = (
        f"{place(words[0])}: {cells[words[0]]!r} is not a number, though most of column "
        f"{name!r} is. Correct it, or {fix}."
    )
    if share <= 0.25:
        raise DataError(message)
    if share < 0.5:
        warnings.warn(f"{message} It is read as text.", stacklevel=4)


def infer(
    name: str, cells: np.ndarray, numbers: np.ndarray, place: Place
) -> tuple[np.ndarray, Field]:
    """int64, float64 (missing is NaN), bool or text, whichever keeps every value."""
    missing = is_missing(cells, numbers)
    words = np.flatnonzero((numbers == "") & ~missing)
    text = cells, Field((), str)
    if len(words):
        if len(words) == len(cells) and all(cell.lower() in _TRUTHS for cell in cells):
            return _truths(cells), Field((), bool)
        fix = f"pass spec={{{name!r}: jaxdata.Field((), str)}} for text"
        check_stray_words(name, cells, numbers, missing, place, fix)
        return text
    present = numbers[~missing]
    digits = np.strings.isdigit(np.strings.lstrip(present, "+-"))
    lengths = np.strings.str_len(present)
    if (digits & (lengths > 1) & np.strings.startswith(present, "0")).any():
        return text  # codes such as 007
    if digits.all() and not missing.any() and (whole := _integers(numbers)) is not None:
        return whole, Field((), np.int64)
    if digits.all() and (lengths > 15).any():
        return text  # identifiers that a float would round
    return np.where(missing, "nan", numbers).astype(np.float64), Field((), np.float64)


def _truths(cells: np.ndarray) -> np.ndarray:
    return np.strings.startswith(cells, "t") | np.strings.startswith(cells, "T") | (cells == "1")


def convert(
    name: str, cells: np.ndarray, numbers: np.ndarray, field: Field, place: Place
) -> np.ndarray:
    """A column as the field that the user declared."""
    if field.dtype == object:
        filled = cells if field.default is None else np.where(cells == "", field.default, cells)
        return np.strings.encode(filled) if field.kind == "bytes" else filled
    missing = is_missing(cells, numbers)
    if field.dtype == bool:
        values = _truths(cells)
        bad = np.array([cell.lower() not in (*_TRUTHS, "0", "1") for cell in cells], bool)
    else:
        known = np.where(numbers == "", "0", numbers).astype(TEXT)
        exact = _integers(known) if field.dtype.kind in "iu" else None
        exact = known.astype(np.float64) if exact is None else exact
        with np.errstate(all="ignore"):
            values = exact.astype(field.dtype)
        changed = (
            values != exact if field.dtype.kind in "iu" else np.isinf(values) != np.isinf(exact)
        )
        bad = changed | (numbers == "")
    if field.default is not None or field.dtype.kind not in "iub":
        values[missing] = np.nan if field.default is None else field.default
        bad &= ~missing
    if bad.any():
        row = int(bad.argmax())
        raise DataError(
            f"{place(row)}: {cells[row]!r} in column {name!r} does not fit {field.dtype.name}. "
            "Correct it, declare another dtype, or give the Field a default for missing values."
        )
    return values


def first_fraction(values: np.ndarray) -> int | None:
    """The first row that is no whole number, and so no class id."""
    fractions = (values != np.round(values)) | np.isinf(values)
    return int(fractions.argmax()) if fractions.any() else None


def as_classes(
    name: str, cells: np.ndarray, numbers: np.ndarray, names: Sequence[str] | None, place: Place
) -> tuple[np.ndarray, Field]:
    """Class ids and their names. An empty cell has no label: -1."""
    missing = is_missing(cells, numbers)
    numeric = (missing | (numbers != "")).all() and not missing.all()
    if numeric:
        values = np.where(missing, "0", numbers).astype(np.float64)
        if names is None and (row := first_fraction(values)) is not None:
            raise DataError(
                f"{place(row)}: {cells[row]!r} in column {name!r} is no class. For a regression "
                "target, leave label= out."
            )
        ids = (values >= 0).all() and values.max() < _MAX_CLASS_ID
        if names is None or not set(cells[~missing].tolist()) <= set(names):
            cells = np.array([f"{value:.15g}" for value in values], TEXT)
        if names is None:
            found = range(int(values.max()) + 1) if ids else np.unique(values[~missing])
            names = [f"{value:.15g}" for value in found]
    else:
        if names is None:
            check_stray_words(name, cells, numbers, missing, place)
            names = sorted(set(cells.tolist()) - {""})
        missing = cells == ""
    index = {known: i for i, known in enumerate(names)}
    labels = np.array([index.get(cell, -2) for cell in cells.tolist()], np.int64)
    labels[missing] = -1
    if (labels == -2).any():
        row = int(labels.argmin())
        raise DataError(
            f"{place(row)}: {cells[row]!r} in column {name!r} is not among the classes "
            f"{listing(names)}. Correct it, or add it to classes=."
        )
    return labels, Field((), np.int64, names=names)
