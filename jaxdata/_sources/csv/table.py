"""Delimited text, as people and programs save it, to columns."""

import dataclasses
import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdata._core.errors import Location
from jaxdata._sources.csv.dialect import (
    QuoteError,
    find_dialect,
    head_of,
    is_number,
    mixes_tabs_and_spaces,
)
from jaxdata._sources.csv.layout import find_layout
from jaxdata._sources.csv.options import Options
from jaxdata._sources.csv.rows import Column, RowReader, line_offset
from jaxdata._sources.csv.text import as_utf8

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.I)


@dataclasses.dataclass
class Table:
    """Columns, with the line on which each row starts."""

    options: Options
    names: list[str]
    columns: list[Column]
    lines: np.ndarray
    delimiter: str
    has_header: bool

    def place(self, row: int) -> Location:
        """Where a row was written."""
        return self.options.at(self.lines[row])

    def keep(self, rows: np.ndarray) -> None:
        """Leave only the rows of a mask."""
        if not rows.all():
            self.lines, mask = self.lines[rows], pa.array(rows)
            for i, column in enumerate(self.columns):
                is_text = not isinstance(column, np.ndarray)
                self.columns[i] = column.filter(mask) if is_text else column[rows]


def _repeated_headers(table: Table, header: list[str]) -> np.ndarray:
    """The rows that equal the header in every column of text."""
    same = np.full(len(table.lines), len(header) > 1)
    words = [i for i, name in enumerate(header) if name and not is_number(name)]
    if not words or any(isinstance(table.columns[i], np.ndarray) for i in words):
        return np.zeros_like(same)
    for column, name in zip(table.columns, header, strict=True):
        if not isinstance(column, np.ndarray) and same.any():
            same &= pc.equal(column, name).to_numpy(zero_copy_only=False)
    return same


def _refuse_totals(table: Table) -> None:
    """A spreadsheet's row of totals would pass for an example."""
    first = table.columns[0]
    if len(table.lines) > 2 and not isinstance(first, np.ndarray):
        word = first[-1].as_py()
        if _TOTAL.fullmatch(word) and pc.index(first, word).as_py() == len(first) - 1:
            raise table.options.error(
                table.lines[-1],
                f"{word!r} looks like a row of totals, not an example",
                "skip_footer=1 to leave it out, or skip_footer=0 to keep it",
                "",
            )


def _refuse_merged_rows(data: bytes, table: Table, first_line: int) -> None:
    """In a file written without quoting, two stray quotes would make one row of many."""
    lines = data[line_offset(data, first_line) :].split(b"\n")
    if all(line.count(b"\t") == len(table.names) - 1 for line in lines if line.strip()):
        gaps = np.flatnonzero(np.diff(table.lines) > 1)
        raise table.options.error(
            table.lines[gaps[0] if len(gaps) else -1],
            "a quoted value spans lines that could each be a row",
            "quoting=False if they are rows, or quoting=True",
            "remove the quotes",
        )


def _read(
    data: bytes, options: Options, numeric: Callable[[list[str]], Collection[int]] | None
) -> Table:
    head = head_of(data)
    dialect, sample = find_dialect(head, options)
    if dialect.delimiter == "\t" and options.quoting is None and b'"' in head:
        # The head may end inside a value, so only the whole file can tell an open quote.
        try:
            sum(1 for _ in dialect.rows(head))
        except QuoteError as error:
            if head is data or "end of data" not in error.args[1]:
                raise QuoteError(*error.args, dialect) from None
    try:
        if not sample:
            sum(1 for _ in dialect.rows(data))
            raise options.error(None, "the file is empty", "", "leave it out, or save it again")
        layout = find_layout(sample, head, dialect, options)
        reader = RowReader(data, dialect, layout, options)
        found = reader.by_arrow(numeric(layout.names) if numeric else ()) or reader.by_rows()
    except QuoteError as error:
        raise QuoteError(*error.args, dialect) from None
    table = Table(options, layout.names, *found, dialect.delimiter, layout.header is not None)
    if dialect[:2] == ("\t", '"') and reader.multiline and options.quoting is None:
        _refuse_merged_rows(data, table, layout.first_line)
    if layout.header and (same := _repeated_headers(table, layout.header)).any():
        # Files joined with `cat` repeat their header.
        if any(isinstance(column, np.ndarray) for column in table.columns):
            return _read(data, options, None)
        if not any(is_number(cell) for cells in layout.body for cell in cells):
            guess = "passed over, as it repeats the header"
            options.warn(table.lines[same][0], guess, "header=False to keep every row")
        table.keep(~same)
    if options.skip_blank_rows is None and (gaps := [n for n, gap in reader.blank.items() if gap]):
        options.warn(
            gaps[0],
            f"blank rows are passed over ({len(gaps):,} in all)",
            "skip_blank_rows=False if they stand for missing values, or skip_blank_rows=True",
        )
    return table


def read_table(
    data: bytes, options: Options, numeric: Callable[[list[str]], Collection[int]] | None = None
) -> Table:
    """Read a file's bytes, finding whatever `options` leave open.

    `numeric` picks, from the names, the positions of the columns that need not come as text.
    """
    data = as_utf8(data, options)
    if hint := re.match(rb'"?sep=(.)"?(?=[\r\n])', data):
        options = dataclasses.replace(options, delimiter=options.delimiter or hint[1].decode())
        data = data[hint.end() :]
    if options.skip_rows:  # the lines stay, empty, so that the rest keep their numbers
        data = b"\n" * options.skip_rows + data[line_offset(data, options.skip_rows + 1) :]
    if options.skip_footer:
        data = data.rstrip().rsplit(b"\n", options.skip_footer)[0]
    if options.delimiter in (None, " ") and mixes_tabs_and_spaces(head_of(data)):
        data, options = data.replace(b"\t", b" "), dataclasses.replace(options, delimiter=" ")
    try:
        table = _read(data, options, numeric)
    except QuoteError as error:
        line, reason, dialect = error.args
        if dialect.delimiter != "\t" or options.quoting is not None:
            raise options.error(
                line,
                f"{reason}. A quote is probably left open",
                "quoting=False if quotes are ordinary characters",
                'close it, and write a quote inside a quoted value twice ("")',
            ) from None
        options.warn(
            line, "a quote here encloses no value, so all are kept as text", "quoting=False"
        )
        table = _read(data, dataclasses.replace(options, delimiter="\t", quoting=False), numeric)
    if options.skip_footer is None and options.has_arguments:
        _refuse_totals(table)
    return table
