"""Where a table starts in its file, and what its columns are called."""

import collections
import itertools
import re
from typing import NamedTuple

from jaxdata._core.errors import listing
from jaxdata._sources.csv.dialect import Dialect, Row, common_width, is_number
from jaxdata._sources.csv.options import MISSING, Options

_USUAL_NAME = re.compile(
    r"(.*[_ ])?(id|name|text|label|class|category|target|title|type|file|filename|path|date"
    r"|sentence|question|description)s?",
    re.I,
)
_EITHER = "header=True or header=False"


class Layout(NamedTuple):
    """The columns' names, and the first line that may hold data."""

    names: list[str]
    #: The header's cells as written, if there is one.
    header: list[str] | None
    first_line: int
    #: Cells in a line. Those past the names are empty, from a delimiter that ends every line.
    width: int
    #: The sample's rows of data.
    body: list[list[str]]


def _columns(rows: list[Row]) -> list[list[str]]:
    """The values below each cell of the first row."""
    first = rows[0].cells
    rest = [cells for _, cells in rows[1:] if cells != first]
    found = itertools.islice(itertools.zip_longest(first, *rest, fillvalue=""), len(first))
    return [[cell for cell in column[1:] if cell.lower() not in MISSING] for column in found]


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not is_number(cell)


def _heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row has a word above a column of numbers, as only a header does."""
    first = rows[0].cells
    for i in (i for i, cell in enumerate(first) if _is_word(cell)):
        below = [c[i] for _, c in rows[1:] if c[i:] and c != first and c[i].lower() not in MISSING]
        if sum(map(is_number, below)) > len(below) / 2:
            return True
    return False


def _counts_rows(rows: list[Row]) -> bool:
    firsts = [cells[0] for _, cells in rows]
    return any(firsts == [str(start + i) for i in range(len(rows))] for start in (0, 1))


def _is_like(cell: str, below: list[str]) -> bool:
    """Whether a word belongs with those below: one of them, or the same but for its digits."""
    if cell in below or {value.lower() for value in (cell, *below)} == {"true", "false"}:
        return True
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", cell))))
    return sum(bool(pattern.fullmatch(value)) for value in below) > len(below) / 2


def _stands_out(cell: str, below: list[str]) -> bool:
    """Whether a word reads like a column's name, or the values below have a form that it lacks."""
    if not re.search(r"\d", cell) and below and all(re.search(r"\d", value) for value in below):
        return True
    return bool(_USUAL_NAME.fullmatch(cell)) or len(set(below)) <= len(below) / 4


def _is_header(rows: list[Row], options: Options) -> bool:
    line, first = rows[0]
    if _heads_numbers(rows):
        if any(is_number(cell) and not cell.isdigit() for cell in first):
            options.warn(line, f"this row ({listing(first, 5)}) is taken for a header", _EITHER)
        return True
    numbers = [cell for cell in first if is_number(cell)]
    counted = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    steps = {b - a for a, b in itertools.pairwise(counted)}
    counts = len(counted) == len(numbers) > 0 and steps <= {1}
    if not first[0] and len(rows) > 2 and _counts_rows(rows[1:]) and (counts or not numbers):
        return True  # pandas gives its index no name
    has_words = any(map(_is_word, first))
    pairs = list(zip(first, _columns(rows), strict=True)) if has_words or counted else []
    words = [(cell, below) for cell, below in pairs if _is_word(cell)]
    alike = any(_is_like(cell, below) for cell, below in words)
    numbered = counts and (not counted[0] or all(1900 <= n <= 2100 for n in counted))
    if numbered and steps and not alike:
        problem = f"can't tell whether {listing(first, 5)} are column names or data"
        raise options.error(line, problem, _EITHER, "")
    if numbers:
        # Whole numbers above nothing but fractions may be names, such as wavelengths.
        above = [below for cell, below in pairs if is_number(cell)]
        odd = len(counted) == len(numbers) and not any(v.isdigit() for b in above for v in b)
        named = any(_stands_out(cell, below) for cell, below in words)
        header, sure = False, alike or not (numbered or named or (odd and any(above)))
    elif not words:
        header, sure = not any(is_number(c) for _, cells in rows[1:] for c in cells), False
    else:
        header, sure = not alike, not alike and any(_stands_out(*word) for word in words)
    if not sure:
        taken = "a header" if header else "data, not for a header"
        options.warn(line, f"this row ({listing(first, 5)[:120]}) is taken for {taken}", _EITHER)
    return header


def _has_row_names(rows: list[Row], head: bytes, dialect: Dialect, options: Options) -> bool:
    """Whether the first row lacks a name over the first column, as R writes it."""
    width, body = len(rows[0].cells) + 1, rows[1:]
    if not body or any(len(cells) != width for _, cells in body) or options.header is False:
        return False
    if not any(cells[-1] for _, cells in body) or _heads_numbers(body):
        return False
    if options.names is not None and options.header is True and width > 2:
        return len(options.names) == width
    lines = head.split(b"\n", body[0].line)
    quoted = all(lines[row.line - 1].startswith(b'"') for row in rows[:2])
    counted = _counts_rows(body) and len(body) > 1
    if width == 2:  # or else a title above a header
        return quoted and (counted or all(is_number(cells[1]) for _, cells in body))
    distinct = len({cells[0] for _, cells in body}) == len(body)
    numeric = _heads_numbers([Row(0, ["", *rows[0].cells]), *body])
    return distinct and (counted or numeric) and (quoted or dialect.delimiter in " \t")


def _title_rows(rows: list[Row], options: Options) -> int:
    """How many leading rows are a title or notes rather than the table."""
    width = common_width(rows)[0]
    used = max(len(c) - next(i for i, x in enumerate(reversed(c)) if x) for _, c in rows)
    for count, (_, cells) in enumerate(rows):
        lone = not any(cells[1:]) and used > 1
        if options.header is False:
            title = lone and len(cells) < width
        elif cells[0][:1] == "#" and len(cells) != width and (lone or len(cells) < width):
            title = True
        elif lone and len(cells) >= width and options.header is True:
            # A name and then empty ones, unless another row is there to be the header.
            below = list(itertools.dropwhile(lambda row: not any(row.cells[1:]), rows[count:]))
            words = bool(below) and not any(map(is_number, below[0].cells))
            title = words or (bool(below) and _heads_numbers(below))
            title = title or (bool(below) and below[0].line > rows[count].line + 1)
        else:
            nearly = (
                len(cells) + 1 == used == width
                and rows[count + 1 :]
                and _heads_numbers(rows[count + 1 :])
            )
            title = lone or len(cells) < min(width, used) - 1 or bool(nearly)
        if not title:
            return count
    return 0


def _names(line: int, cells: list[str], options: Options) -> list[str]:
    taken = set(cells)
    names = [c or (f"Unnamed: {i}" if str(i) in taken else str(i)) for i, c in enumerate(cells)]
    repeated = [name for name, n in collections.Counter(names).items() if n > 1]
    if repeated and options.names is None:
        apart = [f"{n}.{i}" if n in names[:i] else n for i, n in enumerate(names[:30])]
        example = f"names={apart!r}" if len(names) <= 30 else "names= with a name for each column"
        problem = f"several columns are named {listing(repeated)}"
        raise options.error(
            line, problem, f"{example}, or header=False if it is data", "rename them"
        )
    return names


def find_layout(rows: list[Row], head: bytes, dialect: Dialect, options: Options) -> Layout:
    """Pass over any title, and tell the header from the data."""
    commented = dialect.delimiter == " " and rows[0].cells[0] == "#" != rows[-1].cells[0][:1]
    if commented:
        # NumPy writes names as a comment.
        notes = len(list(itertools.takewhile(lambda row: row.cells[0][:1] == "#", rows)))
        named = notes and rows[notes - 1].cells[0] == "#" and options.header is not False
        if named and len(rows[notes - 1].cells) == len(rows[notes].cells) + 1:
            rows = [Row(rows[notes - 1].line, rows[notes - 1].cells[1:]), *rows[notes:]]
        else:
            rows = rows[notes:]
    row_names = _has_row_names(rows, head, dialect, options)
    if row_names:
        rows = [Row(rows[0].line, ["", *rows[0].cells]), *rows[1:]]
    skipped = 0 if options.skip_rows is not None else _title_rows(rows, options)
    title, rows = rows[:skipped], rows[skipped:]
    if options.header is True and not title and not any(map(_is_word, rows[0].cells)):
        # A header of nothing but empty names is not in the sample.
        line, empty = rows[0].line - 1, [""] * len(rows[0].cells)
        above = head.split(b"\n", line)[line - 1].strip(b"\r").replace(b'""', b"")
        if line and empty[1:] and above == dialect.delimiter.join(empty).encode():
            rows = [Row(line, empty), *rows]
    line, first = rows[0]
    if callable(options.header):
        has_header = options.header([cells for _, cells in rows])
    elif options.header is None:
        has_header = row_names or _is_header(rows, options)
    else:
        has_header = options.header
    if title:
        _check_title(title, rows, has_header, dialect, options)
    if options.quoting is None and all(re.fullmatch("'.*'", cell) for cell in first):
        options.warn(line, "single quotes are kept as text", """quoting="'" or quoting=True""")
    width = len(first)
    # A delimiter at the end of every line makes a column with no name and no values.
    while len(first) > 1 and not any("".join(c[len(first) - 1 :]) for _, c in rows):
        first = first[:-1]
    if options.names is not None and len(first) < len(options.names) <= width:
        first = rows[0].cells[: len(options.names)]
    body = [cells for _, cells in rows[has_header:]]
    if has_header:
        after = line + 1 + sum(cell.count("\n") for cell in first)
        return Layout(_names(line, first, options), first, after, width, body)
    return Layout(
        [*map(str, range(len(first)))], None, line if title or commented else 0, width, body
    )


def _check_title(
    title: list[Row], rows: list[Row], has_header: bool, dialect: Dialect, options: Options
) -> None:
    """Refuse or mention lines above the table that may be part of it."""
    line, cells = title[-1]
    if all(row.cells[0].startswith("#") for row in title):
        return
    if len(cells) == 1:
        other = "\t" if dialect.delimiter == "," else ","
        keep = f"delimiter={other!r} if there is one column"
    else:
        keep = "skip_rows=0 to keep it"
    choices = f"skip_rows={rows[0].line - 1} if the table starts below it, or {keep}"
    if not has_header and options.header is None:
        problem = "can't tell whether this short line is a title, a header or data"
        raise options.error(title[0].line, problem, choices, "remove it")
    if rows[0].line == line + 1 and not (has_header and _heads_numbers(rows)):
        options.warn(line, f"{cells[0][:60]!r} is passed over as a title", choices)
