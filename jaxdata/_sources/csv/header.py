"""Where a table starts in its file, and whether its first row names the columns."""

import re

from jaxdata._core.classes import MISSING
from jaxdata._core.errors import listing
from jaxdata._sources.csv.dialect import Dialect, Row, common_width, is_number, is_numeric
from jaxdata._sources.csv.options import CsvOptions, LineError

# Nothing else tells "Name,City" from "Tom,Paris".
_USUAL_NAME = re.compile(
    r"(?i)(.*[_ ])?(id|name|text|label|class|category|target|title|type|file|filename|path|date"
    r"|sentence|question|description)s?"
)


def find_start(
    sample: list[Row], data: bytes, dialect: Dialect, options: CsvOptions
) -> tuple[Row, bool]:
    """The table's first row, below any title, and whether that is a header."""
    rows = [row.cells for row in sample]
    guess = options.header if callable(options.header) else _guess_header
    if options.header and _has_row_names(rows, data, dialect):
        return Row(sample[0].line, ["", *rows[0]]), True
    title = _count_short_rows(rows) if options.skip_rows is None else 0
    are_comments = all(cells[0].startswith("#") for cells in rows[:title])
    # NumPy writes the names as a comment.
    if title and options.header and rows[title - 1][: -len(rows[title])] == ["#"]:
        return Row(sample[title - 1].line, rows[title - 1][1:]), True
    if not (are_comments or (options.header and guess(rows[title:]))):
        if len(rows[0]) < len(rows[title]) or (
            options.header == "auto" and not is_number(rows[0][0])
        ):
            raise LineError(
                sample[0].line,
                "can't tell whether this short line is a title, a header or data. Pass "
                f"skip_rows={sample[title].line - 1} if the table starts below it, or else "
                "skip_rows=0. For one column that holds commas, pass delimiter='\\t'.",
            )
        title = 0  # the row's other cells are missing values
    line, first = sample[title]
    if options.quoting == "auto" and all(re.fullmatch("'.*'", cell) for cell in first):
        raise LineError(
            line, """the values are in single quotes. Pass quoting="'", or quoting=True for text."""
        )
    has_header = options.header if isinstance(options.header, bool) else guess(rows[title:])
    if has_header is None:
        raise LineError(
            line,
            f"can't tell whether {listing(first, 5):.120} are column names or data. Pass "
            "header=True or header=False.",
        )
    return sample[title], has_header


def _has_row_names(rows: list[list[str]], data: bytes, dialect: Dialect) -> bool:
    """Whether the header lacks a name over the first column, as R writes it."""
    names, *body = rows
    is_short = {len(cells) for cells in body if cells[-1]} == {len(names) + 1}
    is_from_r = data.startswith(b'"') or (dialect.delimiter in " \t" and len(names) > 1)
    # Above a real header, it is a title.
    return is_short and is_from_r and names[0] != "#" and not _guess_header(body)


def _count_short_rows(rows: list[list[str]]) -> int:
    """How many leading rows are comments, or have too few cells for the table."""
    width = common_width(rows)
    # A delimiter may end every row but the header.
    used = width if any(cells[-1] for cells in rows if len(cells) == width) else width - 1
    for count, cells in enumerate(rows):
        is_comment = cells[0].startswith("#") and len(cells) != width
        if not is_comment and len(cells) >= used and (used < 2 or any(cells[1:])):
            return count
    return 0


def _guess_header(rows: list[list[str]]) -> bool | None:
    """Whether the first row is a header, or None if it could be either."""
    first = rows[0]
    # Files joined with `cat` repeat their header. In a single column, values repeat.
    body = [c for c in rows[1:] if len(c) >= len(first) and (c != first or len(c) == 1)]
    columns = [
        (cell, [cells[i] for cells in body if cells[i].lower() not in MISSING])
        for i, cell in enumerate(first)
    ]
    numbers = [(cell, below) for cell, below in columns if is_number(cell)]
    words = [pair for pair in columns if pair[0].lower() not in MISSING and not is_number(pair[0])]
    are_whole = all(cell.isdecimal() for cell, _ in numbers)
    if any(is_numeric(below) for _, below in words):
        return (
            are_whole or None
        )  # beside fractions, the word may be a slip in the first row of data
    if not first[0] and columns[0][1][:2] == ["0", "1"]:
        return True  # pandas gives its index no name
    verdicts = {_is_name(*word) for word in words}
    if numbers:
        is_unlike = True in verdicts or _may_be_names(numbers)
        return None if are_whole and is_unlike and False not in verdicts else False
    verdicts.discard(None)
    return verdicts.pop() if len(verdicts) == 1 else not body or None


def _is_name(cell: str, below: list[str]) -> bool | None:
    """Whether a word is unlike the text below it, or None if nothing shows that."""
    if _USUAL_NAME.fullmatch(cell):
        return True
    own, *forms = [re.sub(r"\d+", "0", text) for text in (cell, *below)]
    if own in forms:
        return False
    if not below or not re.fullmatch(r"[^\W\d][\w ]{0,40}", cell):
        return None
    style, *styles = [(text[0].isupper(), text.isalpha()) for text in (cell, *below)]
    return style not in styles or 4 * len(set(below)) <= len(below) or None


def _may_be_names(numbers: list[tuple[str, list[str]]]) -> bool:
    """Whether whole numbers are positions or years, or stand above nothing but fractions."""
    below = " ".join(cell for _, column in numbers for cell in column)
    is_series = len(numbers) > 1 and all(
        re.fullmatch(rf"{i}|(19|20)\d\d", cell) for i, (cell, _) in enumerate(numbers)
    )
    return is_series or bool(re.fullmatch(r"(\S*[.,]\d+( |$))+", below))
