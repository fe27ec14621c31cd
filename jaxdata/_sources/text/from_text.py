"""Text files, by line, by paragraph or whole."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.source import STRICT, Decoding
from jaxdata._io.indexed import IndexedFiles
from jaxdata._io.patterns import Paths
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.text.lines import NOT_UTF8, Cutter, Lines, line_place, open_lines


def from_text(
    pattern_or_paths: Paths, *, separator: str | None = "\n", encoding: str = "utf-8", **read: Any
) -> Dataset:
    r"""Text files, plain, gzip or zstd, as the fields `text` and `file`.

    Line ends become "\n", as they do in Python's `open`. `file` is the path below the folder that
    all the files share.

    Args:
        pattern_or_paths: A path or URL, a glob, a brace range or a folder, or a list of those.
        separator: What ends a row, and is left out of it: "\n\n" gives paragraphs, and None
            one row per file. Empty rows are kept.
        encoding: The files' encoding.
        **read: `fields` and `cache`, as for `load`.
    """
    options = ReadOptions.of(read)
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ValueError(f'separator must be text such as "\\n", or None; got {separator!r}.')
    scan = _Scan(separator and _with_newlines(separator))
    files = open_lines(pattern_or_paths, [".txt"], scan, encoding)
    files.require_rows("text")
    return options.dataset(Text(files, scan), files.files[0].path, ["text", separator, encoding])


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@dataclasses.dataclass(frozen=True)
class _Scan:
    separator: str | None
    version: str = "text 1"

    def place(self, path: str, number: int) -> Location:
        if self.separator is None:
            return Location(path, path)
        if self.separator == "\n":
            return line_place(path, number + 1)
        return Location(f"{path}, record {number}", path, number)

    def _find_ends(self, data: bytes) -> np.ndarray:
        if self.separator is None:
            return np.empty(0, np.int64)
        if self.separator == "\n":
            array = np.frombuffer(data, np.uint8)
            ends = array == ord("\n")
            if b"\r" in data:
                ends[:-1] |= (array[:-1] == ord("\r")) & ~ends[1:]
            return np.flatnonzero(ends) + 1
        newline = rb"(?:\r\n|\r(?!\n)|\n)" if b"\r" in data else b"\n"
        pattern = newline.join(map(re.escape, self.separator.encode().split(b"\n")))
        return np.array([match.end() for match in re.finditer(pattern, data)], np.int64)

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        cutter = Cutter(self._find_ends, lambda number: self.place(path, number))
        starts = [edges[:-1] + cutter.offset for _, edges in cutter.pieces(file)]
        if self.separator is None and not cutter.count:
            starts.append(np.array([cutter.offset]))
        return cutter.index(starts)


class Text(Lines):
    """Rows of text, and the name of each one's file."""

    def __init__(self, files: IndexedFiles, scan: _Scan) -> None:
        super().__init__(files, ["text", scan.separator])
        self.spec = {"text": Field((), str), "file": Field((), str)}
        self._scan = scan
        paths = [file.path.replace(os.sep, "/") for file in files.files]
        shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (URLs too)
        self._names = object_array([path[shared:] for path in paths])

    def locate(self, row: int) -> Location:
        file, number = self._files.find(row)
        return self._scan.place(file.path, number)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {
            name: self._texts(rows) if name == "text" else self._names[self._files.shards(rows)]
            for name in fields
        }

    def _texts(self, rows: np.ndarray) -> np.ndarray:
        texts, separator = [], self._scan.separator or ""
        try:
            for data in self.read_rows(rows):
                texts.append(_with_newlines(data.decode()).removesuffix(separator))
        except UnicodeDecodeError as error:
            bad = error.object[error.start : error.end]
            place = self.locate(int(rows[len(texts)]))
            raise place.error(f"{bad!r} is not UTF-8. {NOT_UTF8}") from None
        return object_array(texts)
