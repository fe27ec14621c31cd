"""How a file separates and quotes its cells, found from its first rows."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdata._sources.csv.options import CsvOptions, LineError

#: Whether a cell looks like a number, under either decimal mark.
is_number = re.compile(r"(?i)[-+\u2212]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)").fullmatch


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether most cells look like numbers."""
    return 2 * len([*filter(is_number, cells)]) > len(cells)


class Row(NamedTuple):
    """Cells, with the line on which they start."""

    line: int
    cells: list[str]


class Dialect(NamedTuple):
    """The delimiter, and the quote or else ""."""

    delimiter: str
    quote: str
    #: Whether any run of spaces and tabs is one delimiter.
    aligned: bool = False

    @property
    def quoted(self) -> str:
        """The pattern of a value in quotes, where a quote is written twice."""
        return f"(?:{self.quote}[^{self.quote}]*+{self.quote})++" if self.quote else "(?!)"

    def rows(self, data: bytes, line: int = 1) -> Iterator[Row]:
        """The rows as they are written, with their quotes, and of any width."""
        edge = " \t" if self.aligned else re.escape(self.delimiter)
        padding = "" if self.delimiter == " " else " *"
        cell = rf"(?>{padding}{self.quoted}{padding}(?=[{edge}\n])|[^{edge}\n]*)"
        split = re.compile(rf"({cell})[{edge}\n]").findall
        for row in re.finditer(rf"(?:{cell}[{edge}])*+{cell}\n".encode(), data):
            cells = [text.strip() for text in split(row[0].decode()) if text or not self.aligned]
            yield Row(line, cells)
            line += row[0].count(b"\n")

    def sample(self, data: bytes) -> list[Row]:
        """The first rows that hold anything, without their quotes. A wide table gives few."""
        rows = (Row(line, [*map(self._unquote, cells)]) for line, cells in self.rows(data))
        size = 100 if data.find(b"\n") < 2000 else 6
        return list(itertools.islice((row for row in rows if any(row.cells)), size))

    def _unquote(self, cell: str) -> str:
        if cell[:1] == self.quote == cell[-1:]:
            return cell[1:-1].replace(2 * self.quote, self.quote).strip(" ")
        return cell

    def has_regular_quotes(self, data: bytes) -> bool:
        """Whether Arrow reads every quote as `rows` does: none is padded or left open."""
        edge, others = re.escape(self.delimiter), f"[^{self.quote}]*+"
        # Arrow also takes a quote within a word, as in 5" nail, for text.
        quote = rf"(?<![^{edge}\n]){self.quoted}(?![^{edge}\n])|(?<=[^{edge}\s]){self.quote}"
        pattern = f"{others}(?:(?:{quote}){others})*+"
        return not self.quote or bool(re.fullmatch(pattern.encode(), data))


def common_width(rows: list[list[str]]) -> int:
    """The commonest number of cells."""
    return max(statistics.multimode(map(len, rows)), default=0)


def find_dialect(data: bytes, options: CsvOptions) -> tuple[Dialect, list[Row]]:
    """The dialect that gives most rows one width, and the first rows in it."""
    quote = {"'": "'", False: ""}.get(options.quoting, '"')
    if quote.encode() not in data:  # parsing is quicker without
        quote = ""
    samples, scores = {}, {}
    # On a tie the earlier wins. Runs of spaces go before single ones with empty cells between.
    for delimiter in options.delimiter or "\t;|, ":
        for aligned in (True, False) if delimiter == " " else (False,):
            dialect = Dialect(delimiter, quote, aligned)
            samples[dialect] = dialect.sample(data)
            may_be_words = delimiter == " " != options.delimiter and data[:1] != b'"'
            scores[dialect] = _agreement(samples[dialect], may_be_words)
    best = max(scores, key=scores.__getitem__)
    if not scores[best] and not options.delimiter:
        best = Dialect(",", quote)
    for other, score in scores.items():
        holders = (cell for _, cells in samples[best] for cell in cells if other.delimiter in cell)
        # A comma that only numbers hold is their decimal mark.
        is_rival = other.delimiter not in (best.delimiter, " ") and 0 < score == scores[best]
        if is_rival and not all(map(is_number, holders)):
            raise LineError(
                samples[best][0].line,
                f"two delimiters give rows of equal width. Pass delimiter={best.delimiter!r} or "
                f"delimiter={other.delimiter!r}.",
            )
    return best, samples[best]


def _agreement(sample: list[Row], may_be_words: bool) -> float:
    """The share of rows that have the common width, comments aside; 0 for a single column."""
    rows = [cells for _, cells in sample if not cells[0].startswith("#")]
    width, body = common_width(rows), rows[1:] or rows
    # Spaces part words too. Columns have a name each, even rows, and numbers in one of them.
    if may_be_words and not (
        {*map(len, body)} == {width}
        and len(rows[0]) > 1
        and any(map(is_numeric, zip(*body, strict=True)))
    ):
        return 0
    return [*map(len, rows)].count(width) / len(rows) if width > 1 else 0
