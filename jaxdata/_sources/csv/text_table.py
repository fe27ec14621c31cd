"""A file of delimited text as columns of text cells.

A sample of the first rows settles the dialect, the title and the header. Arrow then parses the
rest. It needs rows of one width and no padding around quotes, so other files are tidied first.
"""

import codecs
import contextlib
import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdata._core.errors import DataError, Location, listing
from jaxdata._core.source import FileVersion
from jaxdata._io import plain
from jaxdata._io.access import check_unchanged, read_range
from jaxdata._sources.csv.dialect import Dialect, find_dialect, is_number
from jaxdata._sources.csv.header import find_start
from jaxdata._sources.csv.options import CsvOptions, LineError, at_line

# Lines of plain numbers, one of which has a fraction that can't be taken for thousands.
_FRACTIONS = re.compile(
    r"(?=[^.]*+(?s:.*?)\.(?!\d{3}\n)\d*[1-9])((-?(?!0\d)\d++(\.\d++)?(e[-+]?\d\d)?)?\n)*+"
)
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt):?")


@dataclasses.dataclass
class TextTable:
    """Columns of trimmed text, with the line on which each row starts."""

    path: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    has_header: bool = True
    delimiter: str = ","

    def place(self, row: int) -> Location:
        """Where a row was written."""
        return at_line(self.path, self.lines[row])

    def rows_equal(self, cells: list[str]) -> np.ndarray:
        """A mask of the rows that hold just these cells."""
        same = np.ones(len(self.lines), bool)
        for column, cell in zip(self.columns, cells, strict=True):
            if not same.any():
                break
            if column.type == pa.float64():
                same &= cell == "" and column.is_null()
            else:
                same &= pc.equal(column, cell)
        return same


def read_table(version: FileVersion, options: CsvOptions) -> TextTable:
    """Read a file, finding whatever `options` leave open."""
    data = read_range(version, 0, version.size)
    check_unchanged(version)
    try:
        data = _as_utf8(data, options)
        return _parse(version.path, data, options)
    except LineError as error:
        line, problem = error.args
    except plain.StreamError as error:
        raise DataError(f"{version.path}: {error}", path=version.path) from None
    except UnicodeDecodeError as error:  # of one row
        line, problem = data.count(b"\n", 0, data.find(error.object)) + 1, plain.not_utf8(error)
    raise at_line(version.path, line).error(problem)


def _as_utf8(data: bytes, options: CsvOptions) -> bytes:
    """The text without a byte-order mark, and with "\\n" at the end of every line."""
    if codec := plain.compression(data):
        data = b"".join(plain.inflate([data], codec))
    encoding = plain.encoding_of(data, options.encoding)
    if encoding != "utf-8":
        data = b"".join(plain.to_utf8([data], encoding))
    if b"\0" in data and options.encoding != "utf-8":
        raise LineError(
            data.count(b"\n", 0, data.find(b"\0")) + 1,
            "binary data, not CSV text. Is it a spreadsheet or a zip file? Save it as CSV. For "
            "UTF-16 pass encoding='utf-16-le' or encoding='utf-16-be', and to keep "
            "NUL characters in text, encoding='utf-8'.",
        )
    data = data.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


def _line_offset(data: bytes, lines: int) -> int:
    """Where the text after so many lines starts."""
    return re.match(rb"(?:.*\n){0,%d}" % lines, data).end()  # type: ignore[union-attr]


def _parse(path: str, data: bytes, options: CsvOptions) -> TextTable:
    if options.skip_rows:  # the lines stay, empty, so that the rest keep their numbers
        data = b"\n" * options.skip_rows + data[_line_offset(data, options.skip_rows) :]
    if options.skip_footer:
        data = data.rstrip().rsplit(b"\n", options.skip_footer)[0] + b"\n"
    dialect, sample = find_dialect(data, options)
    if dialect.delimiter == "\t" and options.quoting == "auto":
        _check_tsv_quotes(data)
    if not sample:
        raise LineError(1, "the file is empty. Leave it out, or save it again.")
    first, has_header = find_start(sample, data, dialect, options)
    above = first.line - 1
    if has_header:
        above += 1 + "".join(first.cells).count("\n") + options.skip_after_header
    elif first is sample[0]:
        above = options.skip_rows or 0
    types = [pa.large_string()] * len(first.cells)
    if options.floats and options.decimal != ",":
        body = [cells[: len(types)] for line, cells in sample if line > above]
        for i, cells in enumerate(zip(*body, strict=False)):
            if _FRACTIONS.fullmatch("\n".join(cells) + "\n"):
                types[i] = pa.float64()
    columns, lines = _read_rows(data, above, types, dialect)
    header = [*map(str.strip, first.cells)] if has_header else [""] * len(columns)
    table = TextTable(path, header, columns, lines, has_header, dialect.delimiter)
    _drop_non_rows(table, data, options)
    _name_columns(table, first.line, options)
    return table


def _check_tsv_quotes(data: bytes) -> None:
    """Tab-separated text is often written with no quoting. Two quotes would then merge its rows."""
    unclosed = re.search(rb'"(?<![^\t\n]")[^"\t\n]*[\t\n]', data)
    if unclosed and len({line.count(b"\t") for line in data.splitlines() if line}) == 1:
        raise LineError(
            data.count(b"\n", 0, unclosed.start()) + 1,
            "a quote is not closed on this line, though each line could be a row. Pass "
            "quoting=False if quotes are ordinary characters, or quoting=True.",
        )


def _read_rows(
    data: bytes, above: int, types: list[pa.DataType], dialect: Dialect
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The columns below so many lines, and the line on which each row starts."""
    texts = [pa.large_string()] * len(types)
    body = pa.py_buffer(data)[_line_offset(data, above) :]
    # Each block costs something for each column.
    block_size = max(1 << 20, min(len(types), 4096) << 12)

    def read_as_it_is() -> list[pa.ChunkedArray] | None:
        for attempt in (types, texts):  # a column of floats may hold other things below the sample
            with contextlib.suppress(pa.ArrowInvalid):
                return _arrow_read(body, attempt, dialect, block_size)
        return None

    with ThreadPoolExecutor(1) as pool:  # Arrow parses while the quotes are checked
        reading = pool.submit(read_as_it_is)
        columns = reading.result() if dialect.has_regular_quotes(data) else None
    if columns is None:
        # Arrow wants a row, and each row within one block.
        tidy = b"\n" + _tidy(bytes(body), above + 1, len(types), dialect)
        columns = [each[1:] for each in _arrow_read(tidy, texts, dialect, min(len(tidy), 1 << 30))]
    heights = np.ones(len(columns[0]), np.int64)
    # Only quoted values hold line breaks. NumPy counts them four times quicker than `bytes.count`.
    blocks = np.array_split(np.frombuffer(body, np.uint8), 200) if dialect.quote else []
    is_multiline = sum(np.count_nonzero(block == ord("\n")) for block in blocks) > len(heights)  # type: ignore[misc]
    for i, column in enumerate(columns):
        if column.type != pa.float64():
            if is_multiline:
                heights += pc.count_substring(column, "\n")
            if any(map(_may_be_padded, column.chunks)):  # a trimmed copy is seldom needed
                columns[i] = pc.utf8_trim_whitespace(column)
    return columns, above + 1 + heights.cumsum() - heights


def _may_be_padded(cells: pa.Array) -> bool:
    """Whether a cell starts or ends with a byte that white space could have."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
    ends = np.frombuffer(data or b"a", np.int8).take([edges, edges - 1], mode="clip")
    # Bytes beyond ASCII are negative. Only cells with one at an end are looked at closely.
    suspects = cells.filter((ends[0, :-1] <= 32) | (ends[1, 1:] <= 32))
    return pc.utf8_trim_whitespace(suspects) != suspects


def _arrow_read(
    body: bytes | pa.Buffer, types: list[pa.DataType], dialect: Dialect, block_size: int
) -> list[pa.ChunkedArray]:
    """Every type is given, since Arrow's own choice would turn 007 into 7."""
    named = {str(i): each for i, each in enumerate(types)}
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(
            column_names=[*named],
            block_size=block_size,
            use_threads=pa.__version__ >= "23",  # earlier ones may deadlock after an error
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            # False is quicker, but splits a value whose line break falls at the end of a block.
            newlines_in_values=bool(dialect.quote),
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(column_types=named, null_values=[""]),
    ).columns


def _tidy(body: bytes, first_line: int, width: int, dialect: Dialect) -> bytes:
    """The same lines without padding or spare delimiters. Raises for what can't be mended."""
    is_stray = re.compile(f"(?!{dialect.quoted}$){dialect.quote or '(?!)'}").match
    rows = []
    for line, cells in dialect.rows(body, first_line):
        if any(map(is_stray, cells)):
            raise LineError(
                line,
                "a quote is left open, or text follows it. Close it, and write a quote inside a "
                'quoted value twice (""); or pass quoting=False if quotes are ordinary characters.',
            )
        if not any(cells):
            cells = [""] * width
        if len(cells) < width or any(cells[width:]):
            below = first_line + body.rstrip().count(b"\n") + 1 - line
            raise LineError(
                line,
                f"expected {width} values, found {len(cells)} ({listing(cells, 4):.120}). Fix or "
                "remove the line, and quote values that hold the delimiter. Or pass "
                f"skip_footer={below} if notes begin here, skip_rows={line - 1} if the table does, "
                "or for a single column a delimiter that it lacks, such as delimiter='\\t'.",
            )
        rows.append(dialect.delimiter.join(cells[:width]) + "\n")
    return "".join(rows).encode()


def _drop_non_rows(table: TextTable, data: bytes, options: CsvOptions) -> None:
    """Leave out blank rows and repeats of the header, and refuse a row of totals."""
    dropped, is_single = table.rows_equal([""] * len(table.names)), len(table.names) == 1
    if dropped.any() and (is_single or options.skip_blank_rows is False):
        # A missing value is written as "" in a single column, and a row of them as ",,".
        dropped &= np.array([not line.strip(b" ") for line in data.split(b"\n")])[table.lines - 1]
    if is_single and options.skip_blank_rows is False:
        return
    if is_single and options.skip_blank_rows is None and dropped[:-1].any():
        raise table.place(int(dropped.argmax())).error(
            "an empty line in a single column may be a missing value. Pass "
            "skip_blank_rows=False if it is, or skip_blank_rows=True."
        )
    # Files joined with `cat` repeat their header.
    if not is_single and not all(map(is_number, filter(None, table.names))):
        dropped |= table.rows_equal(table.names)
    if dropped.any():
        table.columns = [column.filter(~dropped) for column in table.columns]
        table.lines = table.lines[~dropped]
    if options.skip_footer is None and len(table.lines) > 2:
        word = str(table.columns[0][-1])
        if _TOTAL.fullmatch(word) and table.columns[0].to_pylist().count(word) == 1:
            raise table.place(-1).error(
                f"{word!r} looks like a row of totals, not an example. Pass skip_footer=1 to "
                "leave it out, or skip_footer=0 to keep it."
            )


def _name_columns(table: TextTable, line: int, options: CsvOptions) -> None:
    """Name the unnamed columns by their position."""
    names, columns = table.names, table.columns
    # A delimiter at the end of every line makes a column with no name and no values.
    while (
        len(names) > len(options.names or names[:1])
        and not names[-1]
        and not any(columns[-1].to_pylist())
    ):
        del names[-1], columns[-1]
    table.names = [
        name or (f"Unnamed: {i}" if str(i) in names else str(i)) for i, name in enumerate(names)
    ]
    if options.names is None and len(set(table.names)) < len(names):
        apart = [f"{name}.{i}" if name in names[:i] else name for i, name in enumerate(table.names)]
        raise LineError(
            line,
            f"several columns have one name. Pass names={apart!r:.2000}, or header=False if this "
            "row is data.",
        )
