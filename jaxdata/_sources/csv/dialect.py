"""How a file separates and quotes its cells, found from its first rows."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdata._sources.csv.options import MISSING, Options

MAX_CELL = 16 << 20
# On a tie the comma loses, since it is also a decimal mark.
_DELIMITERS = "\t;|,"
_RARE_DELIMITERS = " :^~!#$%&*/\\@\x01\x1f"
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.I)
_SPACED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?|[-+]?\d{1,3}([.,]\d+)?")
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _SAMPLE_BYTES = 12, 200, 1 << 18


class Row(NamedTuple):
    """Cells, with the line on which they start."""

    line: int
    cells: list[str]


class QuoteError(Exception):
    """A quote that is left open or followed by text. Its arguments are the line and the reason."""


class Dialect(NamedTuple):
    """The delimiter, and the quote if there is one."""

    delimiter: str
    quote: str | None
    #: Whether spaces before a cell are padding, so that a run of them is one delimiter.
    padded: bool = True

    def rows(self, data: bytes) -> Iterator[Row]:
        """Every row, by Python's reader, which knows lines and refuses a stray quote."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        if self.quote == '"' and self.delimiter != " " and b'" ' in data:
            # Spaces after a closing quote are padding, which the strict reader would refuse.
            # Every quoted value is matched, so that none is entered halfway.
            edge = rb"[^\r\n%s]" % re.escape(self.delimiter.encode())
            quoted = rb'(?<!%s)( *"[^"]*+(?:""[^"]*+)*+")(?: +(?!%s))?' % (edge, edge)
            data = re.sub(quoted, rb"\1", data)
        reader = csv.reader(
            io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=None),
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        line, aligned = 1, self.delimiter == " " and self.padded
        try:
            for cells in reader:
                yield Row(line, cells[:-1] if aligned and cells[1:][-1:] == [""] else cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise QuoteError(line, str(error)) from None

    def sample(self, head: bytes) -> list[Row]:
        """The first rows that hold anything, stripped, up to any stray quote."""
        found: list[Row] = []
        with contextlib.suppress(QuoteError):  # the full pass reports it
            filled = (row for row in self.rows(head) if "".join(row.cells).strip())
            for line, cells in itertools.islice(filled, _MAX_SAMPLE_ROWS):
                found.append(Row(line, list(map(str.strip, cells))))
        return found


def head_of(data: bytes) -> bytes:
    """Whole lines from the start: enough to judge by, however wide the table or long its cells."""
    end = 0
    for count in itertools.count(1):
        if not (end := data.find(b"\n", end) + 1):
            return data
        enough = count >= _MIN_SAMPLE_ROWS and (end > _SAMPLE_BYTES or count > 5000)
        if enough:
            break
    # A value that the cut would leave open is taken whole.
    for _ in range(_MIN_SAMPLE_ROWS):
        if not data.count(b'"', 0, end) % 2 or (close := data.find(b'"', end, end + MAX_CELL)) < 0:
            break
        end = data.find(b"\n", close) + 1 or len(data)
    return data[:end]


def is_number(cell: str) -> bool:
    """Whether a cell looks like a number, under either decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def common_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = collections.Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _agreement(rows: list[Row]) -> int:
    width, count = common_width(rows)
    return count if width > 1 else 0


def _by_spaces(head: bytes, quote: str | None) -> tuple[Dialect, list[Row]]:
    """Runs of spaces, unless only single ones, with empty cells between, give even rows."""
    runs, single = Dialect(" ", quote), Dialect(" ", quote, padded=False)
    rows = runs.sample(head)
    if _agreement(rows) < len(rows):
        exact = single.sample(head)
        if _agreement(exact) == len(exact) >= len(rows):
            return single, exact
    return runs, rows


def _is_spaced_table(rows: list[Row], plain: list[Row], options: Options) -> bool:
    """Whether spaces separate columns, rather than the words of one column."""
    rows = [row for row in rows if not row.cells[0].startswith("#")]
    width, count = common_width(rows)
    if width < 2 or len(rows) < len(plain) / 2 or len(rows[0].cells) == 1:
        return False
    body = [cells for _, cells in rows[-count:][count > 1 :]]
    if any(len(cells) != width for cells in body):
        return False
    # 1 234 may be one number.
    grouped = bool(plain[1:]) and all(_SPACED_NUMBER.fullmatch(c[0]) for _, c in plain[1:])
    if grouped and not is_number(rows[0].cells[0]):
        return False
    numeric = [
        any(map(is_number, column)) and all(is_number(c) or c.lower() in MISSING for c in column)
        for column in zip(*body, strict=True)
    ]
    if (all(numeric) and not grouped) or len(plain) < len(
        rows
    ):  # quoted cells in a row stop any other reading
        return True
    if any(numeric) and len(rows) - count <= 1:
        guess = f"spaces are taken to separate {width} columns"
        options.warn(None, guess, "delimiter=' ' to confirm that, or delimiter=',' for one column")
        return True
    return False


def _warn_of_others(best: str, samples: dict[str, list[Row]], options: Options) -> None:
    rows = samples[best]
    if not _agreement(rows):
        for other in _RARE_DELIMITERS if len(rows) > 1 else "":
            counts = [cells[0].count(other) for _, cells in rows]
            lists = other == " " and all(
                map(is_number, " ".join(r[1][0] for r in rows[1:]).split())
            )
            if counts[-1] and len(set(counts[lists:])) == 1:
                guess = f"read as one column, though its rows all hold {other!r}"
                options.warn(None, guess, f"delimiter={other!r} to split there, or delimiter=','")
                return
        return
    for other, rival in samples.items():
        if other != best and _agreement(rival) == _agreement(rows):
            holders = [cell for _, cells in rows for cell in cells if other in cell]
            if other != "," or not all(map(is_number, holders)):
                guess = f"split at {best!r}, though {other!r} gives even rows too"
                options.warn(None, guess, f"delimiter={best!r} or delimiter={other!r}")
                return


def mixes_tabs_and_spaces(head: bytes) -> bool:
    """Whether these are even rows of numbers only if any run of white space is one delimiter."""
    lines = [line for line in head.decode().splitlines()[:_MAX_SAMPLE_ROWS] if line.strip()]
    if b"\t" not in head or len({len(line.split()) for line in lines}) != 1:
        return False
    by_tabs = {line.strip().count("\t") + 1 for line in lines}
    if by_tabs == {len(lines[0].split())} or (len(by_tabs) == 1 and b"  " not in head):
        return False
    return bool(lines[1:]) and all(is_number(cell) for line in lines[1:] for cell in line.split())


def find_dialect(head: bytes, options: Options) -> tuple[Dialect, list[Row]]:
    """The dialect that gives most rows one width, and the first rows in it."""
    quote = options.quoting if isinstance(options.quoting, str) else '"'
    mark = None if options.quoting is False or quote == options.delimiter else quote
    if options.delimiter == " ":
        return _by_spaces(head, mark)
    if options.delimiter:
        return (given := Dialect(options.delimiter, mark)), given.sample(head)
    present = [d for d in _DELIMITERS if d == "," or d.encode() in head]
    samples = {d: Dialect(d, mark).sample(head) for d in present}
    scores = {d: _agreement(rows) for d, rows in samples.items()}
    if "\t" in scores and options.quoting is None and b'"' in head:
        # Tab-separated files are often written with no quoting, and a quote then ends the sample.
        raw = Dialect("\t", None).sample(head)
        if _agreement(raw) == len(raw):
            scores["\t"] = len(raw)
    best = max(scores, key=scores.__getitem__) if any(scores.values()) else ","
    if b" " in head and scores[best] <= max(sum(c[0][:1] != "#" for _, c in samples[best]), 2) / 2:
        spaced, rows = _by_spaces(head, mark)
        if _agreement(rows) > scores[best] and _is_spaced_table(rows, samples[best], options):
            return spaced, rows
    _warn_of_others(best, samples, options)
    return Dialect(best, mark), samples[best]
