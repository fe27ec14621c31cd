"""Columns of text to typed arrays, refusing what could be read in two ways."""

import collections
import contextlib
import dataclasses
import re
import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._core.classes import MISSING, as_classes
from jaxdata._core.columns import cast, default_value
from jaxdata._core.errors import DataError, Locate, listing
from jaxdata._core.fields import Field
from jaxdata._core.workers.threads import ordered_map
from jaxdata._sources.csv.numbers import (
    find_marks,
    is_among,
    is_prose,
    is_quantity,
    matches,
    read_numbers,
)
from jaxdata._sources.csv.options import at_line
from jaxdata._sources.csv.text_table import TextTable

_FLOAT = Field((), np.float64)
_MARKS = {".": ".,", ",": ",."}
# A month, or a day that exists and perhaps a time. NumPy's own error would name no line.
_ISO_DATE = (
    r"^\d{4}-(0[1-9]|1[0-2])$|^(\d{4}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])"
    r"|\d{4}-((0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
    r"([T ]([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d+)?)?)?(Z|[-+][01]\d(:?[0-5]\d)?)?)?$"
)


class TextColumn:
    """The cells of one column of all the files, on their way to an array.

    Each way gives the values and their field. Text stays in Arrow's form.
    """

    def __init__(self, name: str, parts: list[tuple[pa.ChunkedArray, str]], place: Locate) -> None:
        """`parts` has each file's cells, and its `marks` for numbers."""
        self.name, self.parts, self.place = name, parts, place
        self.cells = _join([cells for cells, _ in parts])

    def read(self, field: Field | None) -> tuple[Any, Field]:
        """The column as `spec=` declares it, or else in the type that keeps every value."""
        if self.cells.type == pa.float64():
            if field is None:
                return self.cells.to_numpy(), _FLOAT
            raise self._refusal(
                self.cells.to_numpy() % 1 > 0,
                "is no class. For a regression target, pass label=None.",
            )
        if field is None:
            values = self._infer()
            return values, Field((), getattr(values, "dtype", str))
        if field.kind == "label":
            return self._classes(field)
        if field.dtype == object:
            return self._text(field), field
        values = self._declared(field)
        return values, dataclasses.replace(field, dtype=values.dtype)

    def _numbers(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        numbers, values = zip(*(read_numbers(*part) for part in self.parts), strict=True)
        return _join(numbers), np.concatenate(values)

    def _refusal(self, bad: np.ndarray, problem: str) -> DataError:
        """The error of the first bad row."""
        row = int(bad.argmax())
        return self.place(row).error(
            f"{self.cells[row].as_py()!r:.80} in column {self.name!r} {problem}"
        )

    def _infer(self) -> Any:
        """int64, float64 (missing is NaN), bool or text."""
        cells = self.cells
        if is_prose(cells):
            truths = ("false", "true")
            if cells[0].as_py().lower() in truths and is_among(cells, truths).all():
                return is_among(cells, ["true"])
            return cells
        numbers, values = self._numbers()
        gaps = np.isnan(values)
        if gaps.any() and (words := gaps & ~is_among(cells)).any():
            self._check_words(words, (words | ~gaps).sum())
            return cells
        # Text keeps the digits of codes such as 007 and 12E999, and of long identifiers.
        whole = values == np.trunc(values)
        suspects = np.isinf(values) | (whole & pc.starts_with(cells, "0"))
        if values.dtype.kind == "f" and (whole | gaps).all():
            suspects |= abs(values) >= 1e14
        if matches(numbers.filter(suspects), r"^0(\d+|[xX].*)$|^[-+\d]{16,}$|[eE]\+?\d{3}").any():
            return cells
        return values

    def _check_words(self, words: np.ndarray, count: int) -> None:
        """Refuse to read as text what is mostly numbers. `count` cells have a value."""
        # Tickets and parts are often numbered both as 1601 and as PC 17599. Nor is a
        # cell of several lines a slip.
        others = [text for text in self.cells.filter(words).to_pylist() if not is_quantity(text)]
        codes = [*filter(re.compile(r"^[A-Z].*\d|\n").search, others)]
        if 2 * len(others) < count and 4 * len(codes) <= count:
            raise self._refusal(
                words,
                "is not a number as it stands, though the column looks numeric. Correct it and "
                f"remove any units or currency signs, or pass spec={{{self.name!r}: 'str'}} for "
                "text. If it could be a fraction or thousands, or has the other decimal mark, "
                "pass decimal='.' or decimal=','. Right below the header, pass skip_after_header=1 "
                "for a row of units, or skip_rows=1 for the real names.",
            )

    def _classes(self, field: Field) -> tuple[np.ndarray, Field]:
        labels, floats = self._numbers()
        if (np.isnan(floats) != is_among(self.cells)).any():
            labels = self.cells
        return as_classes(
            labels.fill_null("").to_numpy(), self.place, field.names, numbers_are_ids=True
        )

    def _text(self, field: Field) -> Any:
        cells = self.cells
        if field.default is not None:
            cells = pc.if_else(pc.equal(cells, ""), default_value(field).item(), cells)
        if field.kind == "bytes":
            return np.array(cells.cast(pa.large_binary()).to_pylist(), "S")
        return cells

    def _declared(self, field: Field) -> np.ndarray:
        """Numbers, truth values or dates."""
        missing = is_among(self.cells, (*MISSING, "nat"))
        exact, invalid = self._parse(field.dtype)
        values, bad = cast(exact, field.dtype)
        bad |= invalid
        if field.default is not None or field.dtype.kind not in "iub":
            values[missing] = field.default  # None is NaN or NaT
            bad &= ~missing
        if bad.any():
            other = "str" if (invalid & ~missing).any() else exact.dtype.name
            raise self._refusal(
                bad,
                f"does not fit {field.dtype}. Correct it (dates go like 2024-12-31 23:59:59), pass "
                f"spec={{{self.name!r}: {other!r}}}, or give the Field a default for gaps.",
            )
        return values

    def _parse(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The values with all their digits, and a mask of the cells that have none."""
        if dtype.kind == "b":
            truths = is_among(self.cells, ("true", "1"))
            return truths, ~truths & ~is_among(self.cells, ("false", "0"))
        if dtype.kind == "M":
            # NumPy would take any whole number for a year.
            pattern = _ISO_DATE + r"|^\d{4}$" if dtype == "datetime64[Y]" else _ISO_DATE
            texts = pc.if_else(matches(self.cells, pattern), self.cells, "NaT").to_pylist()
            with warnings.catch_warnings(action="ignore"):  # that a time with a zone becomes UTC
                dates = np.array(texts, "datetime64")
            return dates, np.isnat(dates)
        numbers, values = self._numbers()
        invalid = np.isnan(values)
        if dtype.kind in "iu" and values.dtype.kind == "f":  # which may be rounded
            digits = pc.replace_substring_regex(numbers, r"^\+|\.0*$", "")
            with contextlib.suppress(pa.ArrowInvalid):
                return pc.if_else(invalid, "0", digits).cast(dtype.name).to_numpy(), invalid
            invalid |= abs(values) >= 2**53
        return values, invalid


def _join(parts: Any) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def read_columns(
    tables: list[TextTable],
    names: list[str],
    fields: dict[str, Field | None],
    decimal: str | None,
    place: Locate,
) -> dict[str, tuple[Any, Field]]:
    """The values and the field of each of `fields`. `names` are for the first file's columns."""
    first, parts = tables[0], collections.defaultdict(list)
    renamed = dict(zip(first.names, names, strict=True))
    for table in tables:
        if table.has_header != first.has_header or sorted(table.names) != sorted(first.names):
            raise at_line(table.path, 1).error(
                f"the columns are {listing(table.names)}, but {first.path} has "
                f"{listing(first.names)}. Leave it out, give it the same columns, or pass "
                "header=True or header=False. If only the first file has a header, join the files."
            )
        own = names if table.names == first.names else [renamed[name] for name in table.names]
        columns = dict(zip(own, table.columns, strict=True))
        numeric = [columns[n] for n, field in fields.items() if not field or field.dtype != object]
        marks = _MARKS[decimal] if decimal else find_marks(numeric, table.delimiter)
        for name in fields:
            parts[name].append((columns[name], marks))

    def read(name: str) -> tuple:
        return name, TextColumn(name, parts.pop(name), place).read(fields[name])

    return dict(ordered_map(read, fields, threaded=len(first.lines) > 100_000))
