"""What text and JSON Lines have in common: UTF-8 files cut into rows at a separator."""

import codecs
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, object_array
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import Source
from jaxdata._io.indexed import IndexedFiles, Scan
from jaxdata._io.patterns import Paths, find_paths
from jaxdata._io.plain import StreamError

MAX_ROW_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 19
_READ_BYTES = 1 << 20
NOT_UTF8 = 'Pass the encoding that it was saved in, such as encoding="cp1252" or "utf-16".'


def line_place(path: str, line: int) -> Location:
    """A line, counted from 1."""
    return Location(f"{path}, line {line}", path, line)


class Cutter:
    """Cuts a file into rows. `find_ends(data)` gives the end of each separator in some bytes."""

    def __init__(
        self, find_ends: Callable[[bytes], np.ndarray], place: Callable[[int], Location]
    ) -> None:
        self._find_ends, self._place = find_ends, place
        #: The rows before the piece that was last given, and the CRC-32C of the bytes so far.
        self.count = self.crc = 0
        #: Where that piece starts in the file.
        self.offset = 0

    def pieces(self, file: BinaryIO) -> Iterator[tuple[bytes, np.ndarray]]:
        """Some bytes, and the edges of the whole rows in them. Rows keep their separators."""
        data = self._read(file, 4)
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
            raise self._place(0).error(f"the file is not UTF-8 text. {NOT_UTF8}")
        if data.startswith(codecs.BOM_UTF8):
            data, self.offset = data[3:], 3
        self.crc = google_crc32c.value(data)
        while True:
            chunk = self._read(file, min(max(_CHUNK_BYTES, len(data)), MAX_ROW_BYTES // 4))
            data += chunk
            self.crc = google_crc32c.extend(self.crc, chunk)
            ends = self._find_ends(data)
            # A separator at the very end may go on in the next chunk.
            edges = np.concatenate([[0], ends[ends < len(data)], [len(data)]]).astype(np.int64)
            if (long := np.diff(edges) > MAX_ROW_BYTES).any():
                raise self._place(self.count + int(long.argmax())).error(
                    f"it is longer than the limit of {MAX_ROW_BYTES >> 20} MiB for a row. Check "
                    "the file's format and line ends, or split it."
                )
            edges = edges[:-1] if chunk or not data else edges
            yield data, edges
            self.count, self.offset = self.count + len(edges) - 1, self.offset + int(edges[-1])
            if not chunk:
                return
            data = data[edges[-1] :]

    def _read(self, file: BinaryIO, size: int) -> bytes:
        try:
            return file.read(size)
        except StreamError as error:
            raise self._place(self.count).error(str(error)) from None

    def index(self, starts: list[np.ndarray]) -> Batch:
        """The arrays of a file that has been cut. A row runs to the start of the next."""
        whole = np.concatenate(
            starts, dtype=np.uint32 if self.offset < 2**32 else np.int64, casting="unsafe"
        )
        return {"starts": whole, "end": np.array(self.offset), "crc": np.array(self.crc)}


def open_lines(given: Paths, suffixes: Sequence[str], scan: Scan, encoding: str) -> IndexedFiles:
    """The files, indexed. Those in another encoding than UTF-8 are read from a copy."""
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f'There is no text encoding {encoding!r}. Try "utf-8".') from None
    name = codecs.lookup(encoding).name
    paths = find_paths(given, [s + packed for s in suffixes for packed in ("", ".gz", ".zst")])
    return IndexedFiles(paths, scan, None if name in ("utf-8", "utf-8-sig") else name)


class Lines(Source):
    """The rows of files that a `Cutter` indexed. `settings` is what else decides their values."""

    cacheable = True

    def __init__(self, files: IndexedFiles, settings: object) -> None:
        self._files, self.settings = files, settings
        self.file_versions, self.remote = files.versions, files.remote
        size = sum(int(file.index["end"]) for file in files.files)
        self.preferred_read_rows = max(1, min(8192, _READ_BYTES * len(files) // max(size, 1)))

    def __len__(self) -> int:
        return len(self._files)

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers every byte of the text, however that is compressed, so it needs no more."""
        crcs = [int(file.index["crc"]) for file in self._files.files]
        return digest(self._files.counts, crcs, self.settings)

    def _ranges(self, rows: np.ndarray) -> tuple[list, list[np.ndarray]]:
        wanted, order = [], []
        for shard, positions, numbers in self._files.by_file(rows):
            index = self._files.files[shard].index
            starts, last = index["starts"], numbers + 1 == len(index["starts"])
            stops = np.where(last, index["end"], starts.take(numbers + 1, mode="clip"))
            wanted.append((shard, starts[numbers].astype(np.int64), stops))
            order.append(positions)
        return wanted, order

    def read_rows(self, rows: np.ndarray) -> list[bytes]:
        wanted, order = self._ranges(rows)
        found = np.empty(len(rows), object)
        for positions, parts in zip(order, self._files.read(wanted), strict=True):
            found[positions] = object_array(parts)
        return found.tolist()

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self._files.prefetch(self._ranges(rows)[0]) if self.remote else None
