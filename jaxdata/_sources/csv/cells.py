"""Columns of text to typed arrays, refusing what could be read in two ways."""

import dataclasses
import decimal
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._core.fields import Field
from jaxdata._sources.csv.numbers import is_missing, mask
from jaxdata._sources.csv.options import Place

_TRUTHS = ("false", "true")
_ISO_DATE = re.compile(r"\d{4}(-\d\d(-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z|[-+][\d:]+)?)?)?)?")


def floats(numbers: pa.Array) -> np.ndarray:
    """Normalized numbers as float64, with NaN for null."""
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _integers(numbers: pa.Array) -> np.ndarray | None:
    try:
        return pc.ascii_ltrim(numbers, "+").cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _is_in(cells: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    return mask(pc.is_in(pc.ascii_lower(cells), pa.array(words, cells.type)))


def has_codes(numbers: pa.Array) -> bool:
    """Whether a value such as 007 would lose digits as a number."""
    padded = pc.and_(pc.starts_with(numbers, "0"), pc.greater(pc.binary_length(numbers), 1))
    return bool(pc.any(pc.and_(padded, pc.ascii_is_decimal(numbers))).as_py())


def check_stray_words(
    name: str, cells: pa.Array, numbers: pa.Array, missing: np.ndarray, place: Place, fix: str
) -> None:
    """Refuse a few words among numbers, since one slip would turn the whole column into text."""
    words = np.flatnonzero(mask(numbers.is_null()) & ~missing)
    if not len(words):
        return
    share = len(words) / np.count_nonzero(~missing)
    problem = (
        f"{cells[words[0]].as_py()!r} is not a number, though most of column {name!r} is. "
        f"Correct it, or {fix}."
    )
    if share <= 0.25:
        raise place(words[0]).error(problem)
    if share < 0.5:
        warnings.warn(f"{place(words[0])}: {problem} It is read as text.", stacklevel=2)


def infer_words(cells: pa.Array) -> tuple[pa.Array | np.ndarray, Field]:
    """A column that is not one of numbers, as bool or text."""
    if cells[0].as_py().lower() in _TRUTHS and _is_in(cells, _TRUTHS).all():
        return _is_in(cells, ("true",)), Field((), bool)
    return cells, Field((), str)


def infer(
    name: str, cells: pa.Array, numbers: pa.Array, place: Place
) -> tuple[pa.Array | np.ndarray, Field]:
    """int64, float64 (missing is NaN), bool or text, whichever keeps every value."""
    missing = is_missing(cells) if numbers.null_count else np.zeros(len(cells), bool)
    if numbers.null_count > np.count_nonzero(missing):
        fix = f"pass spec={{{name!r}: 'str'}} for text"
        check_stray_words(name, cells, numbers, missing, place, fix)
        return infer_words(cells)
    if has_codes(numbers):
        return cells, Field((), str)
    digits = pc.ascii_is_decimal(pc.ascii_ltrim(numbers, "+-"))
    all_digits = pc.all(digits, min_count=0).as_py()
    if all_digits and not missing.any() and (whole := _integers(numbers)) is not None:
        return whole, Field((), np.int64)
    values = floats(numbers)
    long = pc.any(pc.and_(digits, pc.greater(pc.binary_length(numbers), 15))).as_py()
    if long and first_fraction(values[~missing]) is None:
        return cells, Field((), str)  # identifiers that a float would round
    if (
        np.isinf(values).any()
        and (
            np.isinf(values)
            & ~mask(pc.match_substring(cells.fill_null(""), "inf", ignore_case=True))
        ).any()
    ):
        return cells, Field((), str)  # codes such as 12E999
    return values, Field((), np.float64)


def _dates(name: str, cells: pa.Array, field: Field, place: Place) -> tuple[np.ndarray, Field]:
    missing, texts = is_missing(cells) | _is_in(cells, ("nat",)), cells.to_pylist()
    # NumPy would take any whole number for a year.
    shortest = 4 if np.datetime_data(field.dtype)[0] == "Y" else 7
    exact = []
    with warnings.catch_warnings(action="ignore"):  # that a time with a zone becomes UTC
        for row, text in enumerate(texts):
            try:
                if not (missing[row] or (len(text) >= shortest and _ISO_DATE.fullmatch(text))):
                    raise ValueError(text)
                exact.append(np.datetime64("NaT" if missing[row] else text))
            except ValueError:
                raise place(row).error(
                    f"{text!r} in column {name!r} is no date like 2024-12-31 or 2024-12-31 "
                    f"23:59:59. Correct it, or pass spec={{{name!r}: 'str'}} and parse it yourself."
                ) from None
    found = np.array(exact, "datetime64")
    values = found.astype(field.dtype)
    if (bad := (values.astype(found.dtype) != found) & ~missing).any():
        row = int(bad.argmax())
        raise place(row).error(
            f"{texts[row]!r} in column {name!r} does not fit {field.dtype.name}. Pass "
            f"spec={{{name!r}: {found.dtype.name!r}}}."
        )
    if field.default is not None:
        values[missing] = field.default
    return values, dataclasses.replace(field, dtype=values.dtype)


def _whole_numbers(numbers: pa.Array, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Integers of a dtype that never pass through a float, and which of them don't fit."""
    limits = np.iinfo(dtype)
    if (exact := _integers(numbers)) is not None:
        return exact.astype(dtype), (exact < limits.min) | (exact > limits.max)
    found = [decimal.Decimal(number) for number in numbers.to_pylist()]
    fits = [limits.min <= n <= limits.max and n == int(n) for n in found]
    values = [int(n) if fit else 0 for n, fit in zip(found, fits, strict=True)]
    return np.array(values, dtype), ~np.array(fits, bool)


def as_text(cells: pa.Array, field: Field) -> pa.Array | np.ndarray:
    """A column that the user declared as `str` or `bytes`."""
    if (default := field.default) is not None:
        default = default.decode() if isinstance(default, bytes) else str(default)
        cells = pc.if_else(pc.equal(cells, ""), pa.scalar(default, cells.type), cells)
    return (
        np.array(cells.cast(pa.large_binary()).to_pylist(), "S") if field.kind == "bytes" else cells
    )


def convert(
    name: str, cells: pa.Array, numbers: pa.Array, field: Field, place: Place
) -> tuple[np.ndarray, Field]:
    """A column as the numbers, truth values or dates that the user declared."""
    if field.dtype.kind == "M":
        return _dates(name, cells, field, place)
    missing, known = is_missing(cells), numbers.fill_null("0")
    if field.dtype == bool:
        values, bad = _is_in(cells, ("true", "1")), ~_is_in(cells, (*_TRUTHS, "0", "1"))
    else:
        if field.dtype.kind in "iu":
            values, bad = _whole_numbers(known, field.dtype)
        else:
            with np.errstate(all="ignore"):
                values = (exact := floats(known)).astype(field.dtype)
            bad = np.isinf(values) != np.isinf(exact)
        bad |= mask(numbers.is_null())
    if field.default is not None or field.dtype.kind not in "iub":
        values[missing] = np.nan if field.default is None else field.default
        bad &= ~missing
    if bad.any():
        row = int(bad.argmax())
        other = "str" if not (numbers[row].is_valid or missing[row]) else "float64"
        raise place(row).error(
            f"{cells[row].as_py()!r} in column {name!r} does not fit {field.dtype.name}. Correct "
            f"it, declare another dtype as in spec={{{name!r}: {other!r}}}, or give the Field a "
            "default for missing values."
        )
    return values, field


def first_fraction(values: np.ndarray) -> int | None:
    """The first row that is no whole number, and so no class id."""
    fractions = (values != np.round(values)) | np.isinf(values)
    return int(fractions.argmax()) if fractions.any() else None
