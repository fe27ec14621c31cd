"""Delimited text as columns of text cells."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import Location
from jaxdata._io import files
from jaxdata._sources.csv import cells, numbers, rows, table
from jaxdata._sources.csv.options import Options


@dataclasses.dataclass
class TextTable:
    """Columns of trimmed text, with the line on which each row starts."""

    path: str
    names: list[str]
    columns: list[pa.Array]
    lines: np.ndarray
    has_header: bool = True
    delimiter: str = ","

    def place(self, row: int) -> Location:
        """Where a row was written."""
        return Options(self.path).at(self.lines[row])


def read_text_table(path: str, has_header: Callable[[list[list[str]]], bool]) -> TextTable:
    """A table of labels. `has_header` decides from the first rows."""
    found = table.read_table(files.read_bytes(path), Options(path, has_header, has_arguments=False))
    columns = [rows.whole(column) for column in found.columns]
    return TextTable(path, found.names, columns, found.lines, found.has_header, found.delimiter)


def read_floats(text: TextTable, column: int) -> np.ndarray:
    """A column as float64, with NaN for a cell that is no number."""
    columns = [each.cast(rows.TEXT) for each in text.columns]
    old = table.Table(
        Options(text.path, has_arguments=False),
        text.names,
        columns,
        text.lines,
        text.delimiter,
        True,
    )
    mark = numbers.find_decimals(old, {"label": column})["label"]
    return cells.floats(numbers.normalize(columns[column], mark))
