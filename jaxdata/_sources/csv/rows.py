"""The rows below a header, as columns. Arrow parses them; uneven files go row by row."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdata._core.errors import listing
from jaxdata._sources.csv.dialect import Dialect
from jaxdata._sources.csv.layout import Layout
from jaxdata._sources.csv.options import MISSING, Options
from jaxdata._sources.csv.scan import Scan, scan

TEXT = pa.large_string()
#: An Arrow array of stripped text, or a NumPy array of numbers whose text could mean nothing else.
Column: TypeAlias = Any

_NULLS = sorted({f(word) for word in MISSING for f in (str.lower, str.upper, str.title)} | {"NaN"})
# In UTF-8, the first byte of any white space, and the last but one of any beyond ASCII.
_STARTS_SPACE = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])
_IN_WIDE_SPACE = np.isin(np.arange(256), [0xC2, 0x80, 0x81, 0x9A])
_NULL = "|".join(map(re.escape, _NULLS))
_PLAIN = re.compile(rf"(?:(?:-?(?!0[0-9])[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?|{_NULL})\n)*+")


def whole(column: Column) -> Column:
    """A column in one piece. Arrow's reader gives a piece for each block of the file."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def line_offset(data: bytes, line: int) -> int:
    """Where a line, from 1, starts."""
    at = 0
    for _ in range(line - 1):
        at = data.find(b"\n", at) + 1 or len(data)
    return at


def _number_types(layout: Layout, dialect: Dialect, options: Options) -> dict[int, bool]:
    """The columns that start with plain numbers, and whether those have fractions."""
    found = {}
    columns = ["\n".join(cells) + "\n" for cells in zip(*layout.body, strict=False)]
    decimal = options.decimal or ("." if dialect.delimiter == "," else None)
    if decimal is None and any("," in column for column in columns):
        decimal = ","
    for i, cells in enumerate(columns[: len(layout.names)]):
        # Only a dot that can't separate thousands settles the decimal mark.
        sure = decimal == "." or (not decimal and re.search(r"\.(?!\d{3}\n)|(?<!\d)0\.", cells))
        if _PLAIN.fullmatch(cells) and (sure if "." in cells else re.search(r"\d", cells)):
            found[i] = "." in cells
    return found


def _parse(
    data: pa.Buffer,
    dialect: Dialect,
    width: int,
    multiline: bool,
    longest: int,
    types: dict[int, pa.DataType | None],
) -> dict[int, pa.ChunkedArray]:
    """Some columns, each of its type or, for None, of the type that Arrow infers."""
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            column_names=[*map(str, range(width))],
            # Each block costs something for each column, and must hold any row.
            block_size=min(max(1 << 20, 2 * longest, min(width << 12, 16 << 20)), 2**31 - 1),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=multiline,
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types={str(i): kind for i, kind in types.items() if kind},
            null_values=_NULLS,
            true_values=[],
            false_values=[],
            include_columns=[*map(str, types)],
        ),
    )
    return dict(zip(types, table.columns, strict=True))


def _as_numbers(column: pa.ChunkedArray, has_fractions: bool) -> np.ndarray | None:
    """Arrow's numbers, unless only their text can tell what they are."""
    if column.type not in (pa.int64(), pa.float64()) or not len(column):
        return None
    values = column.to_numpy()
    if values.dtype.kind == "i":
        return values
    if not has_fractions and column.type == pa.float64():
        return None
    # Large whole numbers may be identifiers, which a float rounds.
    large = max(np.fmax.reduce(values), -np.fmin.reduce(values)) >= 1e14
    return None if large and not (np.abs(values - np.trunc(values)) > 0).any() else values


def _as_text(column: pa.ChunkedArray, has_crlf: bool) -> pa.ChunkedArray:
    parts = [pc.utf8_trim_whitespace(part) if _is_padded(part) else part for part in column.chunks]
    column = pa.chunked_array(parts, TEXT)
    return pc.replace_substring(column, "\r\n", "\n") if has_crlf else column


def _is_padded(cells: pa.Array) -> bool:
    """Whether any cell may start or end with white space. Trimming copies them all."""
    _, offsets, buffer = cells.buffers()
    if not buffer:
        return False
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8)
    at = [edges[:-1], edges[1:] - 2, edges[1:] - 1]
    first, before, last = np.frombuffer(buffer, np.uint8).take(at, mode="clip")
    return bool((_STARTS_SPACE[first] | _IN_WIDE_SPACE[before] | (last <= ord(" "))).any())


def _blank_rows(data: bytes, rows: Scan, start: int, dialect: Dialect) -> np.ndarray:
    """The rows with nothing but delimiters, white space and empty quotes."""
    delimiter, quote = re.escape(dialect.delimiter), re.escape(dialect.quote or " ")
    filler = rf"(?:\s|{delimiter}|{quote}\s*{quote}(?!{quote}))*+"
    starts, array = rows.starts + start, np.frombuffer(data, np.int8)
    may_be = np.arange(len(rows.lines))
    for step in range(6):
        at = np.minimum(starts[may_be] + step, starts[may_be + 1] - 1)
        found = array[at]
        marks = (found == ord(dialect.delimiter)) | (found == ord(dialect.quote or " "))
        may_be = may_be[(found <= ord(" ")) | marks]
    is_blank = re.compile(filler).fullmatch
    blank = [
        row for row in may_be.tolist() if is_blank(data[starts[row] : starts[row + 1]].decode())
    ]
    return np.array(blank, np.int64)


class RowReader:
    """Reads the rows below a file's header."""

    def __init__(self, data: bytes, dialect: Dialect, layout: Layout, options: Options) -> None:
        self._data, self._dialect, self._layout, self._options = data, dialect, layout, options
        self._first_line = max(layout.first_line, 1 + (options.skip_rows or 0))
        self._start = line_offset(data, self._first_line)
        #: The lines of rows without values, and whether each could be a row of missing values.
        self.blank: dict[int, bool] = {}
        self.multiline = False

    def _note_blank(self, line: int, cells: int, quoted: bool) -> None:
        one = len(self._layout.names) == 1
        if not (one and quoted and self._layout.width == 1):
            self.blank[line] = one or cells >= len(self._layout.names)

    def by_arrow(self, numeric: Collection[int]) -> tuple[list[Column], np.ndarray] | None:
        """None where rows are uneven, or quotes stray or padded."""
        data, dialect, layout, start = self._data, self._dialect, self._layout, self._start
        if start == len(data) or not dialect.delimiter.isascii():
            return None
        if dialect.delimiter == " " and dialect.padded:
            runs = (data.find(run, start) >= 0 for run in (b"  ", b"\n ", b" \n", b" \r"))
            if data.startswith(b" ", start) or any(runs):
                return None
        types = _number_types(layout, dialect, self._options) if numeric else {}
        types = {i: has_fractions for i, has_fractions in types.items() if i in numeric}
        kinds = dict.fromkeys(range(layout.width), TEXT)
        kinds |= {i: pa.float64() if types[i] else None for i in types}
        parse = functools.partial(_parse, pa.py_buffer(data)[start:], dialect, layout.width)
        multiline = any("\n" in "".join(cells) for cells in layout.body)
        # Arrow starts on the sample's word, and the scan meanwhile finds whether that holds.
        with ThreadPoolExecutor(1) as pool:
            early = pool.submit(parse, multiline, 0, kinds)
            rows = scan(np.frombuffer(data, np.uint8, offset=start), dialect, bool(types))
        if rows is None:
            return None
        self.multiline = rows.multiline
        blank = _blank_rows(data, rows, start, dialect)
        lines = rows.lines + self._first_line
        for row in blank.tolist():
            text = data[start + rows.starts[row] : start + rows.starts[row + 1]].decode()
            self._note_blank(int(lines[row]), text.count(dialect.delimiter) + 1, '"' in text)
        kept = np.ones(len(lines), bool)
        kept[np.isin(lines, _skipped(self.blank, self._options))] = False

        def kept_rows(found: dict[int, pa.ChunkedArray]) -> dict[int, pa.ChunkedArray]:
            if len(next(iter(found.values()))) != len(kept):
                raise pa.ArrowInvalid("The rows differ from those scanned.")
            mask = None if kept.all() else pa.array(kept)
            return found if mask is None else {i: c.filter(mask) for i, c in found.items()}

        columns: dict[int, Column] = {}
        texts = {}
        if multiline >= rows.multiline:
            with contextlib.suppress(pa.ArrowInvalid):
                texts = kept_rows(early.result())
                for i, has_fractions in types.items():
                    values = _as_numbers(texts.pop(i), has_fractions)
                    if values is not None and not rows.has_codes:
                        columns[i] = values
        del early
        if rest := [i for i in range(layout.width) if i not in columns and i not in texts]:
            try:
                longest = int(np.diff(rows.starts).max())
                texts |= kept_rows(parse(rows.multiline, longest, dict.fromkeys(rest, TEXT)))
            except pa.ArrowInvalid:
                return None
        if not kept.any():
            return None
        has_crlf = rows.multiline and b"\r" in data
        columns |= {i: _as_text(texts.pop(i), has_crlf) for i in list(texts)}
        named = len(layout.names)
        if any(pc.max(pc.binary_length(columns[i])).as_py() for i in range(named, layout.width)):
            return None
        return [columns[i] for i in range(named)], lines[kept]

    def by_rows(self) -> tuple[list[Column], np.ndarray]:
        """Row by row, to even out what Arrow can't take, or else to find the line at fault."""
        width, lines = len(self._layout.names), []
        self.blank, blocks = {}, [pa.array([], TEXT)]
        rows = self._dialect.rows(self._data)
        while chunk := list(itertools.islice(rows, 1 + (1 << 16) // width)):
            flat: list[str] = []
            for line, cells in chunk:
                if line < self._first_line:
                    continue
                if not (cells and (cells[0].strip() or "".join(cells).strip())):
                    self._note_blank(line, len(cells), cells == [""])
                    if _is_skipped(self.blank.get(line), self._options):
                        continue
                    cells = [""] * width
                elif len(cells) < width or "".join(cells[width:]).strip():
                    raise self._uneven(line, cells)
                lines.append(line)
                flat += cells[:width]
            blocks.append(pc.utf8_trim_whitespace(pa.array(flat, TEXT)))
        every = pa.concat_arrays(blocks)
        self.multiline = bool(pc.any(pc.match_substring(every, "\n")).as_py())
        columns = [every.take(np.arange(i, len(every), width)) for i in range(width)]
        return columns, np.array(lines, np.int64)

    def _uneven(self, line: int, cells: list[str]) -> Exception:
        width = len(self._layout.names)
        problem = f"expected {width} values, found {len(cells)} ({listing(cells, 4)[:120]})"
        other = "\t" if self._dialect.delimiter == "," else ","
        arguments = f"another delimiter, such as delimiter={other!r}"
        if self._layout.header and {len(row) for row in self._layout.body} == {width + 1} != {2}:
            names = ["row", *self._layout.names]
            arguments = f"header=True, names={names!r} if rows start with a name of their own"
        elif self._data.count(b"\n") <= line + 1 and self._options.skip_footer is None:
            arguments = f"skip_footer=1 if it is a note, or {arguments}"
        edit = "fix or remove the line, and quote values that hold the delimiter"
        return self._options.error(line, problem, arguments, edit)


def _is_skipped(may_be_data: bool | None, options: Options) -> bool:
    return may_be_data is not None and not (may_be_data and options.skip_blank_rows is False)


def _skipped(blank: dict[int, bool], options: Options) -> list[int]:
    return [line for line, may_be_data in blank.items() if _is_skipped(may_be_data, options)]
