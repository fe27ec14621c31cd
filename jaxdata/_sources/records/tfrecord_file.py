"""One TFRecord file, made ready for random access: its offset index and, if need be, a plain copy.

Files are opened for each read and never mapped, so that thousands need only a few descriptors.
"""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from jaxdata._core.cache.folder import cache_root, replacing
from jaxdata._core.errors import DataError, FileAccessError, Location, RemoteError
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._io.remote import PART_BYTES, Span
from jaxdata._io.spool import SPOOL
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.record_file import (
    REOPEN,
    RecordFile,
    check_unchanged,
    read_chunks,
    reading,
)

# A kept index is int64 words: the CRC32C of the rest, whether the file is compressed, the offsets.
_INDEX_VERSION = 1
_SCAN_BYTES = 1 << 20
# Above this size of record, hopping from header to header beats reading what lies between.
_HOP_BYTES = 16 << 10
_PEEK_BYTES = 1 << 10
# A request to an object store takes about as long as this many bytes do.
_REQUEST_BYTES = 256 << 10
_MIN_REQUESTS = 16
# Below this mean size, one system call for each run and a copy beat two calls and no copy.
_PREAD_BYTES = 16 << 10


class Runs(NamedTuple):
    """Ranges of one file, and the memory that they fill end to end."""

    offsets: list[int]
    sizes: list[int]
    into: memoryview

    def spans(self, path: str) -> list[Span]:
        """Each range with its part of the memory."""
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        pairs = zip(self.offsets, bounds, strict=True)
        return [Span(path, offset, self.into[start:stop]) for offset, (start, stop) in pairs]

    def fill(self, file: BinaryIO) -> bool:
        """Read them. Returns False if the file ends too soon."""
        if hasattr(os, "pread") and len(self.into) < _PREAD_BYTES * len(self.sizes):
            descriptors = itertools.repeat(file.fileno())
            data = b"".join(map(os.pread, descriptors, self.sizes, self.offsets))
            if len(data) == len(self.into):
                self.into[:] = data
                return True
        for _, start, into in self.spans(file.name):
            file.seek(start)
            while (got := file.readinto(into)) < len(into):  # type: ignore[attr-defined]
                if not got:
                    return False
                into = into[got:]
        return True


def _warn_unwritable(error: OSError) -> None:
    warnings.warn(
        f"Can't write the cache in {cache_root()} ({error.strerror}); reading goes on without it. "
        "Set JAXDATA_CACHE_DIR to a writable folder with room.",
        stacklevel=1,
    )


def first_record(path: str) -> bytearray | None:
    """A file's first payload, or None if it has none, without reading much more."""
    chunks = read_chunks(versions_of([path])[0], _PEEK_BYTES)
    head, scanner, data = next(chunks, b""), tfrecord.Scanner(path), bytearray()
    kind = tfrecord.compression(path, head)
    for piece in tfrecord.inflate(itertools.chain([head], chunks), kind, scanner):
        data += piece
        end = tfrecord.HEADER + int.from_bytes(data[:8], "little") + tfrecord.TRAILER
        if len(data) >= end:
            edges = np.array([0, end])
            if tfrecord.first_damaged(np.frombuffer(data, np.uint8, end), edges) is not None:
                raise tfrecord.place(path, 0, 0).error(f"checksum mismatch. {tfrecord.DAMAGED}")
            del data[end - tfrecord.TRAILER :], data[: tfrecord.HEADER]
            return data
    scanner.finish(len(data))
    return None


class TFRecordFile(RecordFile):
    """A shard. `open` must come before `offsets` and `fill` are used."""

    def __init__(self, version: FileVersion, unpickled: bool = False) -> None:
        super().__init__(version, unpickled)
        #: Where each frame begins in the plain bytes, then where the last one ends.
        self.offsets = np.zeros(0, np.int64)
        #: The plain bytes on this machine, if they are here.
        self.local: str | None = None
        self._compressed = self._copy_tried = False
        self._requests = self._fetched = 0

    def _index(self) -> int:
        self._adopt(self._load())
        return len(self.offsets) - 1

    def _adopt(self, kept: np.ndarray | None) -> None:
        offsets = self._build() if kept is None else kept
        self.offsets = offsets.astype(np.uint32 if offsets[-1] < 2**32 else np.int64)

    def _entry(self, kind: str) -> Path:
        return cache_root() / f"{kind}-{digest(_INDEX_VERSION, self.version)}"

    def _load(self) -> np.ndarray | None:
        """The kept index, unless it is absent or damaged, or the inflated copy is."""
        try:
            words = np.frombuffer(self._entry("offsets").read_bytes(), "<i8")
            if len(words) < 3 or words[0] != google_crc32c.value(words[1:].view(np.uint8)):
                return None
            if words[1] and self._entry("inflated").stat().st_size != words[-1]:
                return None
        except (OSError, ValueError):
            return None
        self._compressed = bool(words[1])
        if self._compressed:
            self.local = str(self._entry("inflated"))
        else:
            path = self.version.path
            self.local = SPOOL.find(self.version) if files.is_remote(path) else path
        return words[2:]

    def _build(self) -> np.ndarray:
        path = self.version.path
        chunks = read_chunks(self.version, PART_BYTES if files.is_remote(path) else _PEEK_BYTES)
        head = next(chunks, b"")
        kind, whole = tfrecord.compression(path, head), itertools.chain([head], chunks)
        self._compressed = kind != "none"
        if self._compressed:
            offsets = self._inflate(whole, kind)
        else:
            offsets = self._download(whole) if files.is_remote(path) else self._scan()
        body = np.concatenate([[int(self._compressed)], offsets]).astype("<i8", copy=False)
        try:
            with replacing(self._entry("offsets")) as partial, partial.open("wb") as file:
                file.write(google_crc32c.value(body.view(np.uint8)).to_bytes(8, "little"))
                file.write(body.data)
        except OSError as error:
            _warn_unwritable(error)
        return offsets

    def _scan(self) -> np.ndarray:
        path, size = self.version[:2]
        scanner = tfrecord.Scanner(path)
        with reading(path), open(path, "rb", buffering=0) as file:
            while (at := scanner.position) + tfrecord.HEADER <= size:
                hop = at > _HOP_BYTES * len(scanner)
                file.seek(at)
                scanner.feed(file.read(tfrecord.HEADER if hop else min(_SCAN_BYTES, size - at)), at)
                if scanner.position == at:
                    raise FileAccessError(f"{path} has changed {REOPEN}", path=path)
        self.local = path
        return scanner.finish(size)

    def _download(self, chunks: Iterator[bytes]) -> np.ndarray:
        scanner = tfrecord.Scanner(self.version.path)
        scanned = tfrecord.inflate(chunks, "none", scanner)
        self.local = SPOOL.keep(self.version, scanned)
        for _ in scanned:  # whatever the spool had no room for
            pass
        return scanner.finish(self.version.size)

    def _inflate(self, chunks: Iterator[bytes], kind: tfrecord.Compression) -> np.ndarray:
        try:
            return self._inflate_to(self._entry("inflated"), chunks, kind)
        except RemoteError:
            raise
        except OSError as error:
            _warn_unwritable(error)
        try:
            copy = SPOOL.folder() / self._entry("inflated").name
            return self._inflate_to(copy, read_chunks(self.version), kind)
        except RemoteError:
            raise
        except OSError as error:
            raise OSError(
                f"{self.version.path} must be inflated to be read, but neither the cache nor the "
                f"temporary folder takes it ({error}). Set JAXDATA_CACHE_DIR to a folder with room."
            ) from error

    def _inflate_to(
        self, copy: Path, chunks: Iterator[bytes], kind: tfrecord.Compression
    ) -> np.ndarray:
        scanner = tfrecord.Scanner(self.version.path)
        with replacing(copy) as partial, partial.open("wb") as file:
            file.writelines(tfrecord.inflate(chunks, kind, scanner))
            offsets = scanner.finish(file.tell())
        self.local = str(copy)
        return offsets

    def fill(self, local: str, runs: Runs) -> bool:
        """Read runs from `local`. Returns False if the file is no longer the one indexed."""
        try:
            with open(local, "rb", buffering=0) as file:
                if not runs.fill(file):
                    return False
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            return False
        except OSError as error:
            path = self.version.path
            raise FileAccessError(f"{path} can't be read: {error.strerror}.", path=path) from error
        is_copy = local != self.version.path
        return is_copy or (status.st_size, status.st_mtime_ns) == self.version[1:3]

    def wants_copy(self, runs: Runs) -> bool:
        """Count ranged reads, and say whether they now cost more than a download would.

        Once a tenth has been fetched it is too late: an epoch should fetch the data about once.
        """
        size, early = self.version.size, self._fetched <= self.version.size // 10
        self._requests += len(runs.sizes)
        self._fetched += len(runs.into)
        costly = self._requests >= max(size // _REQUEST_BYTES, _MIN_REQUESTS)
        return early and costly and not self._copy_tried

    def copy(self) -> None:
        """Download a remote file, once, if there is room."""
        with self._lock:
            if not self._copy_tried:
                self.local = SPOOL.find(self.version) or SPOOL.keep(
                    self.version, read_chunks(self.version)
                )
                self._copy_tried = True

    def renew(self) -> None:
        """After a bad read, give up any copy: the fault may be in it and not in the file."""
        check_unchanged(self.version)
        with self._lock:
            if self._compressed:
                self._adopt(None)
            elif files.is_remote(self.version.path):
                self.local, self._copy_tried = None, True

    def locate(self, record: int) -> Location:
        """Where a record is, with its byte if the file can be indexed."""
        try:
            self.open()
            byte = f"{self.offsets[record]}{' once inflated' if self._compressed else ''}"
        except (DataError, OSError, IndexError):
            return super().locate(record)
        return tfrecord.place(self.version.path, record, byte)
