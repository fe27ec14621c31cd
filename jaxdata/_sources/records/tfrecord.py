"""TFRecord framing: writing a frame, finding the frames of a file, and checking them in bulk.

A frame is the payload's length (u64), the masked CRC32C of those 8 bytes (u32), the payload, and
its masked CRC32C (u32), all little-endian. A file is frames end to end, perhaps compressed whole.
"""

import array
import dataclasses
import os
import struct
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch
from jaxdata._io import plain
from jaxdata._io.slices import Slices

HEADER = 12
TRAILER = 4
MAX_RECORD_BYTES = 1 << 30
DAMAGED = "The file is damaged; write or download it again."

_LENGTH = struct.Struct("<Q")
_MASK = 0xA282EAD8
# The CRC32C register holds this value 32 zero bits before it holds its initial one, 0xFFFFFFFF.
_REWIND = 0x641F6454
_SCAN_BYTES = 1 << 20
# Above this size of record, hopping from header to header beats reading what lies between.
_HOP_BYTES = 16 << 10


def _checksum(data: Any) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF).to_bytes(4, "little")


def frame(payload: bytes) -> bytes:
    """A payload as it is stored."""
    if len(payload) > MAX_RECORD_BYTES:
        raise ValueError(f"A record of {len(payload):,} bytes is above the limit of 1 GiB.")
    length = _LENGTH.pack(len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def place(path: str, record: int, byte: int | str | None = None) -> Location:
    """Where a record is."""
    offset = "" if byte is None else f" (byte {byte})"
    return Location(f"{path}, record {record}{offset}", path, record)


def _starts_with_header(data: bytes) -> bool:
    return _checksum(data[:8]) == data[8:HEADER]


def compression(head: bytes) -> str | None:
    """How a file is compressed, from its first 12 bytes or more."""
    # The checksum decides first: a record's length can look like a signature.
    if not head or _starts_with_header(head):
        return None
    if head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    return plain.compression(head)


def first_payload(file: BinaryIO) -> np.ndarray | None:
    """A file's first payload. None if it has none, or if it is damaged, as a read reports."""
    header = file.read(HEADER)
    size = int.from_bytes(header[:8], "little")
    if not _starts_with_header(header) or size > MAX_RECORD_BYTES:
        return None
    payload = np.empty(size, np.uint8)
    file.readinto(payload)  # type: ignore[attr-defined]
    return payload if file.read(TRAILER) == _checksum(payload) else None


def _first_mismatch(parts: Slices, sums: np.ndarray) -> int | None:
    """The first part that fails, of parts that fill their buffer and have checksums at `sums`.

    A call for each part costs more than the arithmetic: 4.2 ms against 0.4 for 4,096 records of
    100 bytes. So each checksum is overwritten with the word that, if the bytes before it are
    intact, brings the CRC register back to its initial value. One call over the buffer then gives
    the CRC of nothing, which is 0.
    """
    buffer = parts.buffer
    words = np.ndarray((max(len(buffer) - 3, 0),), "<u4", buffer, strides=(1,))  # one at each byte
    rotated = words[sums] - _MASK
    words[sums] = ~(rotated >> 17 | rotated << 15) ^ _REWIND
    if google_crc32c.value(buffer) == 0:
        return None
    return next(i for i, part in enumerate(parts.tolist()) if google_crc32c.value(part))


def first_damaged(stored: Slices) -> int | None:
    """The first bad one of frames that fill their buffer. It overwrites their checksums."""
    return _first_mismatch(stored, np.concatenate([stored.starts + 8, stored.stops - TRAILER]))


@dataclasses.dataclass(frozen=True)
class FrameScan:
    """Finds a file's frames from their headers, checking each header but no payload."""

    version: int = 1

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        # The last edge is where the record that is being looked at begins.
        edges = array.array("q", [0])
        try:
            problem = _find_edges(file, edges)
        except plain.StreamError as error:
            problem = str(error)
        if problem:
            raise place(path, len(edges) - 1, edges[-1]).error(problem)
        return {"edges": np.frombuffer(edges, np.int64)}


def _find_edges(file: BinaryIO, edges: array.array) -> str | None:
    """Add the end of each frame to `edges`. At one that is not valid, stop and say why."""
    data = file.read(HEADER)
    if data and not _starts_with_header(data):
        return (
            "not a TFRecord file, plain or compressed, or its start is damaged; it begins "
            f"{data!r}. Leave the file out, or write or download it again."
        )
    while len(data) >= HEADER:
        base, (starts, end) = edges[-1], _walk(data)
        bad = _first_bad_header(data, starts)
        if len(starts) > 1:
            edges.frombytes((base + np.array(starts)[1:][:bad]).tobytes())
        size = end - starts[-1] - HEADER - TRAILER
        if bad is not None:
            return f"checksum mismatch in the length. {DAMAGED}"
        if size > MAX_RECORD_BYTES:
            return f"a record of {size:,} bytes is above the limit of 1 GiB. Write smaller records."
        if missing := _skip(file, end - len(data)):
            return f"truncated, {missing:,} bytes before the record ends. {DAMAGED}"
        edges.append(base + end)
        data = data[end:] + file.read(
            HEADER if edges[-1] > _HOP_BYTES * len(edges) else _SCAN_BYTES
        )
    return f"truncated inside the record's header. {DAMAGED}" if data else None


def _walk(data: bytes) -> tuple[array.array, int]:
    """Where each whole header in these bytes begins, and where the next one does."""
    starts: list[int] = []
    at, last = 0, len(data) - HEADER
    add, unpack = starts.append, _LENGTH.unpack_from
    while at <= last:
        add(at)
        at += unpack(data, at)[0] + 16
    return array.array("q", starts), at


def _first_bad_header(data: bytes, starts: array.array) -> int | None:
    headers = np.ndarray((len(data) - HEADER + 1,), f"V{HEADER}", data, strides=(1,))[starts]
    at = np.arange(0, headers.nbytes, HEADER)
    return _first_mismatch(Slices(headers.view(np.uint8), at, at + HEADER), at + 8)


def _skip(file: BinaryIO, count: int) -> int:
    """Pass over bytes, and return how many of them the file lacks."""
    if count > 0 and file.seekable():
        stop = file.seek(count - 1, os.SEEK_CUR) + 1
        return 0 if file.read(1) else stop - file.seek(0, os.SEEK_END)
    while count > 0 and (data := file.read(min(count, _SCAN_BYTES))):
        count -= len(data)
    return max(count, 0)
