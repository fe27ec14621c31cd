"""The cache's copy of a compressed or re-encoded file, from which ranges can be read."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.cache.folder import locked, replacing, warn_unwritable
from jaxdata._core.cache.shared import cache_root, mark_open
from jaxdata._core.errors import CacheWriteError, writing
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import span_indices
from jaxdata._core.source import FileVersion
from jaxdata._io import plain
from jaxdata._io.access import check_unchanged, read_chunks, read_range
from jaxdata._io.spool import SPOOL

# A block is checked when a process first reads from it, so a large copy opens at once.
_BLOCK_BYTES = 64 << 10
_HEAD_BYTES, _FIRST_BYTES = 12, 2 << 10

#: Names the compression of a file that begins with some bytes, if it has one.
Compression = Callable[[bytes], str | None]


def plain_file(
    version: FileVersion, compression: Compression, encoding: str | None = None
) -> BinaryIO:
    """A file's bytes, inflated, and as UTF-8 if it is text. The result can't seek."""
    rest = read_chunks(version, _FIRST_BYTES)
    head = next(rest, b"")
    chunks, codec = itertools.chain([head], rest), compression(head)
    file = plain.as_file(plain.inflate(chunks, codec) if codec else chunks)
    if encoding:
        encoding = plain.encoding_of(file.peek(), encoding)  # type: ignore[attr-defined]
        if encoding != "utf-8":
            return plain.as_file(plain.to_utf8(_blocks(file), encoding))
    return file


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


class PlainCopy:
    """A copy of what `plain_file` gives. One thread at a time may use it."""

    def __init__(
        self, version: FileVersion, compression: Compression, encoding: str | None
    ) -> None:
        self._version, self._compression, self._encoding = version, compression, encoding
        #: It tells the plain bytes from those of any other file, version or encoding.
        self.name = f"inflated-{digest('plain', version, encoding)}"
        self._path = cache_root() / self.name
        #: For each block, whether this process has found it intact.
        self._checked = np.zeros(0, bool)

    def is_needed(self) -> bool:
        """Whether the plain bytes differ from those that are stored."""
        head = read_range(self._version, 0, _HEAD_BYTES)
        if self._encoding and plain.encoding_of(head, self._encoding) != "utf-8":
            return True
        return self._compression(head) is not None

    def write(self, scan: Callable[[BinaryIO], Batch]) -> Batch:
        """Make the copy while `scan` reads it, so that nonsense stops early.

        Returns:
            The scan's arrays, and those that `checked_path` needs.
        """
        try:
            return self._write(scan)
        except CacheWriteError as error:
            warn_unwritable(error)
        self._path = SPOOL.folder() / self.name
        return self._write(scan)

    def _write(self, scan: Callable[[BinaryIO], Batch]) -> Batch:
        crcs = []

        def written(partial: Path) -> Iterator[bytes]:
            for block in _blocks(plain_file(self._version, self._compression, self._encoding)):
                with writing(self._path), partial.open("ab") as file:
                    file.write(block)
                crcs.append(google_crc32c.value(block))
                yield block

        with locked(self._path):
            with replacing(self._path) as partial:
                with writing(self._path):
                    partial.touch()
                blocks = written(partial)
                arrays = scan(plain.as_file(blocks))
                collections.deque(blocks, 0)  # whatever the scan left
                check_unchanged(self._version)
                size = partial.stat().st_size
            self._hold = mark_open(self._path)
        self._checked = np.ones(len(crcs), bool)
        return arrays | {"copy_bytes": np.array(size), "copy_crcs": np.array(crcs, np.uint32)}

    def checked_path(self, index: Batch, offsets: list[int], sizes: list[int]) -> str:
        """The copy, made again if it is gone or if these ranges of it are damaged."""
        if not len(self._checked):
            self._checked = np.zeros(len(index["copy_crcs"]), bool)
            self._hold = mark_open(self._path)
        with contextlib.suppress(OSError):
            if os.path.getsize(self._path) == int(index["copy_bytes"]) and (
                self._checked.all() or self._check(index["copy_crcs"], np.array(offsets), sizes)
            ):
                return str(self._path)
        check_unchanged(self._version)
        self.write(lambda file: {})
        return str(self._path)

    def _check(self, crcs: np.ndarray, offsets: np.ndarray, sizes: list[int]) -> bool:
        first, last = offsets // _BLOCK_BYTES, (offsets + sizes - 1) // _BLOCK_BYTES
        blocks = span_indices(first, last + 1 - first)
        for block in set(blocks[~self._checked[blocks]].tolist()):
            data = np.fromfile(self._path, np.uint8, _BLOCK_BYTES, offset=block * _BLOCK_BYTES)
            if google_crc32c.value(data) != crcs[block]:
                return False
            self._checked[block] = True
        return True
