"""Delimited text, as people and spreadsheets save it, to columns of text."""

import codecs
import collections
import csv
import dataclasses
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdata._core.errors import DataError, listing

MAX_BYTES = 4 << 30
MAX_CELL = 16 << 20
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "<na>")
TEXT = np.dtypes.StringDType()

# On a tie the comma loses, since it is also a decimal mark.
_DELIMITERS = "\t;|,"
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.I)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.I)
_SAMPLE_ROWS = 200

Row = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Table:
    """Stripped cells by column, with the line on which each row starts."""

    path: str
    names: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray
    delimiter: str
    has_header: bool


def _read_bytes(path: str) -> bytes:
    data = Path(path).read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                # Measured first, so that a refusal needs no memory.
                if file.seek(MAX_BYTES + 1) > MAX_BYTES:
                    raise DataError(f"{path} inflates to more than 4 GiB. Unpack it first.")
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path}: damaged gzip data ({error}). Copy it again.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a spreadsheet or zip file, not text. Save it as CSV.")
    return data


def _as_utf8(path: str, data: bytes, encoding: str | None) -> bytes:
    head = data[:4096]
    if encoding is not None:
        codecs.lookup(encoding)
    elif head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        try:
            text = data.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            # Valid accents beside a stray byte mean damaged UTF-8, not Windows-1252.
            if encoding or not data.decode("utf-8", "ignore").isascii():
                raise
            text = data.decode("cp1252")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: not valid {encoding or 'UTF-8 or Windows-1252'} text. "
            "Pass encoding=, or save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: binary data, not CSV text. Leave the file out.")
    return text.lstrip("\ufeff").rstrip("\x1a").encode()


def _rows(path: str, data: bytes, delimiter: str) -> Iterator[Row]:
    """Rows that hold anything, with their first line."""
    if b'" ' in data:
        # Spaces after a closing quote are padding, which the strict parser would refuse.
        start = rb"(?<![^\r\n%s])" % re.escape(delimiter.encode())
        data = re.sub(start + rb'( *"[^"]*(?:""[^"]*)*+") *', rb"\1", data)
    source = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=None)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. A quote is probably left open; a quote inside a "
            'quoted value is written twice ("").'
        ) from None


def _sample(path: str, data: bytes, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    data = data[: data.find(b"\n", 2 * MAX_CELL) + 1 or None]
    try:
        for line, cells in itertools.islice(_rows(path, data, delimiter), _SAMPLE_ROWS):
            rows.append((line, [cell.strip() for cell in cells]))
    except DataError:
        pass  # the full pass reports it, if this delimiter is chosen
    return rows


def _width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = collections.Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _find_delimiter(path: str, data: bytes) -> str:
    def agreement(delimiter: str) -> int:
        width, rows = _width(_sample(path, data, delimiter))
        return rows if width > 1 else 0

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) else ","


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _is_header(path: str, rows: list[Row]) -> bool:
    (line, first), rest = rows[0], [cells for _, cells in rows[1:] if cells != rows[0][1]]
    numbers, repeated = [], False
    for i, cell in enumerate(first):
        below = [cells[i] for cells in rest if i < len(cells) and cells[i].lower() not in MISSING]
        if _is_number(cell):
            numbers.append(cell)
        elif cell.lower() not in MISSING:
            if sum(map(_is_number, below)) > len(below) / 2:
                return True
            repeated = repeated or cell in below
    if repeated:
        return False
    counted = [int(cell) for cell in numbers if cell.isdigit() and len(cell) < 10]
    steps = {b - a for a, b in itertools.pairwise(counted)}
    years = all(1900 <= n <= 2100 for n in counted)
    if counted and len(counted) == len(numbers) and steps == {1} and (years or not counted[0]):
        raise DataError(
            f"{path}, line {line}: can't tell whether {listing(first, 5)} are column names or "
            "data. Pass header=True or header=False."
        )
    return not numbers


def _title_rows(rows: list[Row], header: bool | str) -> int:
    """How many leading rows are a title or notes rather than the table."""
    width = _width(rows)[0]
    used = max(max(i + 1 for i, cell in enumerate(cells) if cell) for _, cells in rows)
    for count, (_, cells) in enumerate(rows):
        lone = not any(cells[1:]) and used > 1
        short = len(cells) < min(width, used) - 1 or (cells[0][:1] == "#" and len(cells) < width)
        if not (lone and len(cells) < width if header is False else lone or short):
            return count
    return 0


def _column_names(path: str, row: Row) -> list[str]:
    line, cells = row
    names = [cell or str(i) for i, cell in enumerate(cells)]
    if repeated := [name for name, n in collections.Counter(names).items() if n > 1]:
        raise DataError(
            f"{path}, line {line}: several columns are named {listing(repeated)}. Rename them, or "
            "pass header=False if this line is data."
        )
    return names


def _collect(path: str, rows: Iterator[Row], width: int) -> tuple[list[np.ndarray], np.ndarray]:
    blocks, lines = [np.empty((0, width), TEXT)], []
    while chunk := list(itertools.islice(rows, 1 + (1 << 16) // width)):
        for line, cells in chunk:
            if len(cells) != width:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise DataError(
                        f"{path}, line {line}: expected {width} values, found {len(cells)} "
                        f"({listing(cells, 4)[:120]}). Fix or remove the line, quote values that "
                        "hold the delimiter, or pass delimiter=."
                    )
                del cells[width:]
            lines.append(line)
        blocks.append(np.strings.strip(np.array([cells for _, cells in chunk], TEXT)))
    columns = [np.concatenate([block[:, i] for block in blocks]) for i in range(width)]
    return columns, np.array(lines, np.int64)


def _refuse_totals(path: str, columns: list[np.ndarray], lines: np.ndarray) -> None:
    """A spreadsheet's row of totals would pass for an example."""
    if len(lines) > 2 and _TOTAL.fullmatch(word := columns[0][-1]) and word not in columns[0][:-1]:
        raise DataError(
            f"{path}, line {lines[-1]}: {word!r} looks like a row of totals, not an example. "
            "Remove it; if it is data, move it up a line."
        )


def read_table(
    path: str | Path,
    header: bool | str = "auto",
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read one file, finding its encoding, delimiter and header unless they are given."""
    path = str(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    data = _as_utf8(path, _read_bytes(path), encoding)
    if hint := re.match(rb'"?sep=(.)"?(?=[\r\n])', data):
        delimiter, data = delimiter or hint[1].decode(), data[hint.end() :]
    delimiter = delimiter or _find_delimiter(path, data)
    rows = _rows(path, data, delimiter)
    if not (sample := _sample(path, data, delimiter)):
        next(rows, None)
        raise DataError(f"{path} is empty. Leave it out, or save it again.")
    skipped = _title_rows(sample, header)
    has_header = _is_header(path, sample[skipped:]) if header == "auto" else bool(header)
    if skipped and not has_header and header == "auto":
        raise DataError(
            f"{path}, line {sample[0][0]}: can't tell whether this short line is a title, a header "
            "or data. Remove it, or pass header= or delimiter=."
        )
    line, first = sample[skipped]
    # A delimiter at the end of every line makes a column with no name and no values.
    while len(first) > 1 and not any("".join(c[len(first) - 1 :]) for _, c in sample[skipped:]):
        first = first[:-1]
    names = _column_names(path, (line, first)) if has_header else [*map(str, range(len(first)))]
    columns, lines = _collect(path, itertools.islice(rows, skipped + has_header, None), len(names))
    if has_header and len(first) > 1:
        # Files joined with `cat` repeat their header.
        keep = np.any([column != cell for column, cell in zip(columns, first, strict=True)], 0)
        if not keep.all():
            columns, lines = [column[keep] for column in columns], lines[keep]
    _refuse_totals(path, columns, lines)
    return Table(path, names, columns, lines, delimiter, has_header)
