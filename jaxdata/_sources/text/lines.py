"""What text and JSON Lines have in common: UTF-8 files cut into rows at a separator."""

import bisect
import codecs
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import digest
from jaxdata._io.indexed import IndexedShards
from jaxdata._io.plain import StreamError, not_utf8
from jaxdata._io.shards import FileSource

MAX_ROW_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 21
_READ_BYTES = 1 << 20


def _place(path: str, unit: str, index: int) -> Location:
    """A row of a file, by its index. Lines are counted from 1, and other units from 0."""
    number = index + 1 if unit == "line" else index
    return Location(f"{path}, {unit} {number}", path, number)


def line_ends(data: bytes) -> np.ndarray:
    """The offset after each line feed."""
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1


def check_encoding(encoding: str) -> None:
    """Refuse a name that is no text encoding's."""
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f'There is no text encoding {encoding!r}. Try "utf-8".') from None


class Cutter:
    """Cuts a file into rows, each of which keeps its separator.

    Args:
        path: The file's name, for messages.
        unit: What a row is called there.
        find_ends: Gives the end of each separator in some bytes that start with a row.
    """

    def __init__(self, path: str, unit: str, find_ends: Callable[[bytes], np.ndarray]) -> None:
        self._place = functools.partial(_place, path, unit)
        self._unit, self._find_ends = unit, find_ends
        self._count = self._crc = 0
        self._only_ascii = True

    def pieces(self, file: BinaryIO, skip: int = 0) -> Iterator[tuple]:
        """Whole rows, a few at a time: their bytes, their edges, and the number of rows before.

        `skip` bytes, or a byte-order mark, go.
        """
        head = file.peek()  # type: ignore[attr-defined]
        if b"\0" in head[:4]:
            raise self._place(0).error(
                "the file is not UTF-8 text. If it is UTF-16 without a byte-order mark, pass "
                f'encoding="utf-16-{"le" if head[0] else "be"}".'
            )
        offset = len(file.read(skip or (3 if head.startswith(codecs.BOM_UTF8) else 0)))
        self._edges, data = [np.array([offset])], b""
        while True:
            try:
                chunk = file.read(min(max(_CHUNK_BYTES, len(data)), MAX_ROW_BYTES // 4))
            except StreamError as error:
                raise self._place(self._count).error(str(error)) from None
            data += chunk
            if not data:
                return
            self._crc = google_crc32c.extend(self._crc, chunk)
            edges = self._cut(data)
            if chunk:  # the last row, or its separator, may go on in the next chunk
                edges = edges[:-1]
            piece, data = data[: edges[-1]], data[edges[-1] :]
            self._check_encoding(piece, edges)
            yield piece, edges.tolist(), self._count
            self._edges.append(edges[1:] + offset)
            self._count, offset = self._count + len(edges) - 1, offset + len(piece)

    def _cut(self, data: bytes) -> np.ndarray:
        ends = self._find_ends(data)
        edges = np.concatenate([[0], ends[ends < len(data)], [len(data)]])
        too_long = np.diff(edges) > MAX_ROW_BYTES
        if too_long.any():
            raise self._place(self._count + int(too_long.argmax())).error(
                f"it is longer than the limit of {MAX_ROW_BYTES >> 20} MiB for a row. Check "
                "the file's format and line ends, or split it."
            )
        return edges

    def _check_encoding(self, piece: bytes, edges: np.ndarray) -> None:
        """Refuse a file whose first character beyond ASCII is not UTF-8.

        After a valid one, bad bytes are damage to their row, and raise when that is read.
        """
        if self._only_ascii and not piece.isascii():
            self._only_ascii = False
            try:
                piece.decode()
            except UnicodeDecodeError as error:
                if piece[: error.start].isascii():
                    row = self._count + int(edges.searchsorted(error.start, "right")) - 1
                    raise self._place(row).error(not_utf8(error)) from None

    def index(self) -> Batch:
        """The edges of all rows, the CRC-32C of their bytes, and what a row is called.

        A scan that passes over some rows adds "blanks": for each, the number of rows before it.
        """
        return {
            "edges": np.concatenate(self._edges),
            "crc": np.array(self._crc),
            "unit": np.frombuffer(self._unit.encode(), np.uint8),
        }


class LineSource(FileSource):
    """The rows of files that a `Cutter` indexed. `settings` is what else decides their values."""

    shards: IndexedShards

    def __init__(self, shards: IndexedShards, settings: Any, encoding: str) -> None:
        super().__init__(shards)
        self._settings, self.decoding = settings, [settings, encoding]
        size = sum(int(file.index["stops"][-1:].sum()) for file in shards.files)
        self.preferred_read_rows = max(1, min(8192, _READ_BYTES * len(shards) // max(size, 1)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers every byte of the text, however that is compressed, so it needs no more."""
        crcs = [int(file.index["crc"]) for file in self.shards.files]
        return digest(self.shards.counts, crcs, self._settings)

    def locate(self, row: int) -> Location:
        shard, record = self.shards.find(row)
        file = self.shards.files[shard]
        blanks = bisect.bisect(file.index.get("blanks", ()), record)
        return _place(file.path, bytes(file.index["unit"]).decode(), record + blanks)

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self.shards.prefetch_rows(rows) if self.remote else None
