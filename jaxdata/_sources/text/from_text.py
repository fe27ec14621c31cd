"""Text files, by line, by paragraph or whole."""

import collections
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.source import STRICT, Decoding, FileVersion
from jaxdata._io.indexed import IndexedShards
from jaxdata._io.paths import Format, Paths
from jaxdata._io.plain import not_utf8
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.text.lines import Cutter, LineSource, check_encoding, line_ends

FORMAT = Format((".txt",))


def from_text(
    pattern_or_paths: Paths, *, separator: str | None = "\n", encoding: str = "utf-8", **read: Any
) -> Dataset:
    r"""Text files, plain or compressed, as the fields `text` and `file`.

    Line ends become "\n", as they do in Python's `open`. `file` is the path below the folder that
    all the files share.

    Args:
        pattern_or_paths: A path or URL, a glob, a brace range or a folder, or a list of those.
        separator: What ends a row, and is left out of it: "\n\n" gives paragraphs, and None
            one row per file. "\n" stands for any line end, unless the separator has a "\r".
            Empty rows are kept.
        encoding: The encoding of files without a byte-order mark.
        **read: `fields` to keep, and `cache`: "auto", True or False.

    Files:
        A folder stands for its .txt files, which with `separator=None` are sorted as text. They are
        indexed in one pass. The cache keeps the index, and a plain copy of each file that is
        compressed or not UTF-8.

        A file whose first character beyond ASCII is not UTF-8 raises on opening; the error shows
        the line as Windows-1252 reads it. Bad bytes further on raise when their row is read, so
        `drop_damaged()` can leave it out.

    Limits:
        A row may have 64 MiB. A saved state knows the files by a checksum of all their plain bytes,
        so it resumes on a moved or recompressed copy.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("poem.txt").write_text("One\ntwo\n\nThree\n")
        >>> jd.from_text("poem.txt", separator="\n\n")[0]
        {'text': 'One\ntwo', 'file': 'poem.txt'}
    """
    check_encoding(encoding)
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ValueError(f'separator must be text such as "\\n", or None; got {separator!r}.')
    return load_files(
        pattern_or_paths,
        # Files that are rows are no numbered shards.
        FORMAT if separator else FORMAT._replace(order=str),
        ReadOptions.of(read, images=False),
        lambda versions, _: TextSource(versions, _TextScan(separator), encoding),
    )


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclasses.dataclass(frozen=True)
class _TextScan:
    separator: str | None
    version: str = "text 3"

    def _find_ends(self, data: bytes) -> np.ndarray:
        if self.separator is None:
            return np.empty(0, np.int64)
        if self.separator == "\n" and b"\r" not in data:
            return line_ends(data)
        pattern = re.escape(self.separator.encode())
        if "\r" not in self.separator and b"\r" in data:
            pattern = pattern.replace(b"\\\n", rb"(?:\r\n|\r(?!\n)|\n)")
        return np.array([match.end() for match in re.finditer(pattern, data)], np.int64)

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        cutter = Cutter(
            path, "line" if self.separator in ("\n", "\r\n") else "record", self._find_ends
        )
        collections.deque(cutter.pieces(file), maxlen=0)
        index = cutter.index()
        if self.separator is None:  # an empty file is a row too
            index["edges"] = index["edges"][[0, -1]]
        return index


class TextSource(LineSource):
    """Rows of text, and the name of each one's file."""

    def __init__(self, versions: list[FileVersion], scan: _TextScan, encoding: str) -> None:
        shards = IndexedShards(versions, scan, encoding=encoding)
        shards.require_rows("text")
        self._separator = _with_newlines(scan.separator or "")
        super().__init__(shards, ["text", self._separator or None], encoding)
        self.decoding.append(scan.separator)
        self.spec = {"text": Field((), str), "file": Field((), str)}
        paths = [version.path.replace(os.sep, "/") for version in versions]
        shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (URLs too)
        self._names = object_array([path[shared:] for path in paths])

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {
            name: self._texts(rows) if name == "text" else self._names[self.shards.shard_of(rows)]
            for name in fields
        }

    def _texts(self, rows: np.ndarray) -> np.ndarray:
        texts = []
        try:
            for data in self.shards.read_rows(rows).tolist():
                texts.append(_with_newlines(data.decode()).removesuffix(self._separator))
        except UnicodeDecodeError as error:
            raise self.locate(rows[len(texts)]).error(not_utf8(error)) from None
        return object_array(texts)
