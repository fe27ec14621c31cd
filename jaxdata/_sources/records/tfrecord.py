"""TFRecord framing: writing a frame, finding the frames of a file, and checking them in bulk.

A frame is the payload's length (u64), the masked CRC32C of those 8 bytes (u32), the payload, and
its masked CRC32C (u32), all little-endian. A file is frames end to end, perhaps compressed whole.
"""

import array
import dataclasses
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import google_crc32c
import numpy as np

from jaxdata._core.errors import DataError, Location

HEADER = 12
TRAILER = 4
MAX_RECORD_BYTES = 1 << 30
MAX_INFLATED_BYTES = 64 << 30
#: A file may inflate to this many times its size, and one record of the largest size besides.
MAX_INFLATION = 250
DAMAGED = "The file is damaged; write or download it again."

Compression = Literal["none", "gzip", "zlib"]

_MASK = 0xA282EAD8
_HEADER = struct.Struct("<QI")
_INFLATE_BYTES = 1 << 20
# The CRC32C register holds this value 32 zero bits before it holds its initial one, 0xFFFFFFFF.
_REWIND = 0x641F6454


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Payloads as spans of one buffer."""

    buffer: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, payloads: Sequence[bytes | memoryview]) -> Self:
        """These payloads, copied end to end."""
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        ends = np.cumsum(sizes)
        return cls(np.frombuffer(bytearray().join(payloads), np.uint8), ends - sizes, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, i: int) -> bytes:
        return self.buffer[self.starts[i] : self.ends[i]].tobytes()

    def take(self, positions: np.ndarray) -> Self:
        """Some of the payloads, over the same buffer."""
        return type(self)(self.buffer, self.starts[positions], self.ends[positions])

    def views(self) -> list[memoryview]:
        """Each payload, without a copy."""
        data, spans = self.buffer.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [data[start:end] for start, end in spans]


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """A payload too large to copy: its size, and its bytes in pieces that can be taken once."""

    size: int
    pieces: Iterable[bytes]

    @classmethod
    def join(cls, parts: Iterable["bytes | Pieces"]) -> Self:
        """These parts end to end."""
        parts = list(parts)
        each = ([part] if isinstance(part, bytes) else part.pieces for part in parts)
        return cls(sum(map(len, parts)), itertools.chain.from_iterable(each))

    def __len__(self) -> int:
        return self.size


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def _checksum(data: Any) -> int:
    return _masked(google_crc32c.value(data))


def _header(size: int) -> bytes:
    if size > MAX_RECORD_BYTES:
        raise ValueError(f"A record of {size:,} bytes is above the limit of 1 GiB.")
    return _HEADER.pack(size, _checksum(size.to_bytes(8, "little")))


def frame(payload: bytes) -> bytes:
    """A payload as it is stored."""
    return b"".join((_header(len(payload)), payload, _checksum(payload).to_bytes(4, "little")))


def frames(payloads: Iterable[bytes | Pieces]) -> Iterator[bytes]:
    """The bytes of a file of these payloads."""
    for payload in payloads:
        if isinstance(payload, bytes):
            yield frame(payload)
            continue
        yield _header(len(payload))
        crc = 0
        for piece in payload.pieces:
            crc = google_crc32c.extend(crc, piece)
            yield piece
        yield _masked(crc).to_bytes(4, "little")


def place(path: str, record: int, byte: int | str | None = None) -> Location:
    """Where a record is."""
    offset = "" if byte is None else f" (byte {byte})"
    return Location(f"{path}, record {record}{offset}", path, record)


def _is_header(data: bytes) -> bool:
    return len(data) >= HEADER and _checksum(data[:8]) == _HEADER.unpack_from(data)[1]


def compression(path: str, head: bytes) -> Compression:
    """How a file is compressed, from its first 12 bytes or more."""
    # The checksum decides first: a record's length can look like either signature.
    if not head or _is_header(head):
        return "none"
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    raise _foreign(path, head)


def _foreign(path: str, head: bytes) -> DataError:
    return place(path, 0, 0).error(
        "not a TFRecord file (plain, gzip or zlib), or its start is damaged; "
        f"it begins {head[:HEADER]!r}. Leave the file out, or write or download it again."
    )


def _first_mismatch(buffer: np.ndarray, sums: np.ndarray) -> int | None:
    """The first part that fails, in a buffer of parts that each end in a checksum at `sums`.

    A call for each part costs more than the arithmetic: 4.2 ms against 0.4 for 4,096 records of
    100 bytes. So each checksum is overwritten with the word that, if the part is sound, brings the
    CRC register back to its initial value. One call over the buffer then gives the CRC of nothing,
    which is 0.
    """
    words = np.ndarray((len(buffer) - 3,), "<u4", buffer, strides=(1,))  # one at each byte
    rotated = words[sums] - np.uint32(_MASK)
    words[sums] = ~(rotated >> 17 | rotated << 15) ^ np.uint32(_REWIND)
    if google_crc32c.value(buffer) == 0:
        return None
    parts = np.split(buffer, sums[:-1] + 4)
    return next(i for i, part in enumerate(parts) if google_crc32c.value(part))


def first_damaged(buffer: np.ndarray, edges: np.ndarray) -> int | None:
    """The first bad frame of those between `edges`, which fill `buffer`. Spoils the checksums."""
    if len(edges) < 2:
        return None
    sums = np.empty(2 * (len(edges) - 1), np.int64)
    sums[0::2], sums[1::2] = edges[:-1] + 8, edges[1:] - TRAILER
    part = _first_mismatch(buffer, sums)
    return None if part is None else part // 2


class Scanner:
    """Finds a file's frames from their headers, checking each header but no payload."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offsets = array.array("q")
        self._rest, self._pushed = b"", 0
        #: Where the next header begins.
        self.position = 0

    def __len__(self) -> int:
        return len(self._offsets)

    def feed(self, data: bytes, base: int) -> None:
        """Walk the headers within `data`, the file's bytes from `base`, at most `position`."""
        at, last = self.position - base, len(data) - HEADER
        found: list[int] = []
        add, unpack = found.append, struct.Struct("<Q").unpack_from
        while at <= last:
            add(at)
            at += unpack(data, at)[0] + 16
        if not found:
            return
        if len(found) == 1:
            bad = None if _is_header(data[found[0] : found[0] + HEADER]) else 0
            self._offsets.append(base + found[0])
        else:
            starts = np.array(found, np.int64)
            headers = np.ndarray((last + 1,), f"V{HEADER}", data, strides=(1,))[starts]
            bad = _first_mismatch(headers.view(np.uint8), np.arange(8, headers.nbytes, HEADER))
            self._offsets.frombytes((base + starts).tobytes())
        if bad is not None:
            if base + found[bad] == 0:
                raise _foreign(self._path, data)
            raise self._fault(bad - len(found), f"checksum mismatch in the length. {DAMAGED}")
        if (length := at - found[-1] - HEADER - TRAILER) > MAX_RECORD_BYTES:
            problem = f"a record of {length:,} bytes is above the limit of 1 GiB"
            raise self._fault(-1, f"{problem}. Write smaller records.")
        self.position = base + at

    def push(self, chunk: bytes) -> None:
        """`feed`, for a file that arrives in order."""
        data, base = self._rest + chunk, self._pushed - len(self._rest)
        self._pushed += len(chunk)
        self.feed(data, base)
        self._rest = data[self.position - base :]

    def finish(self, size: int) -> np.ndarray:
        """Where each frame begins, then where the last one ends."""
        if self.position > size:
            missing = self.position - size
            raise self._fault(-1, f"truncated, {missing:,} bytes before the record ends. {DAMAGED}")
        self._offsets.append(self.position)
        if self.position < size:
            raise self._fault(-1, f"truncated inside the record's header. {DAMAGED}")
        return np.frombuffer(self._offsets, np.int64)

    def reached(self) -> Location:
        """The last record met."""
        return place(self._path, max(len(self) - 1, 0), self._offsets[-1] if len(self) else 0)

    def _fault(self, back: int, problem: str) -> DataError:
        return place(self._path, len(self) + back, self._offsets[back]).error(problem)


def inflate(chunks: Iterable[bytes], kind: Compression, scanner: Scanner) -> Iterator[bytes]:
    """A file's plain bytes in bounded pieces, each scanned first, so that nonsense stops early."""
    if kind == "none":
        for chunk in chunks:
            scanner.push(chunk)
            yield chunk
        return
    bits = zlib.MAX_WBITS + (16 if kind == "gzip" else 0)
    inflater = zlib.decompressobj(bits)
    taken = given = 0
    for chunk in chunks:
        taken += len(chunk)
        while True:
            if inflater.eof:  # files joined with `cat` are one valid gzip file
                inflater = zlib.decompressobj(bits)
            try:
                piece = inflater.decompress(chunk, _INFLATE_BYTES)
            except zlib.error as error:
                problem = f"the {kind} data from about here can't be inflated ({error})"
                raise scanner.reached().error(f"{problem}. {DAMAGED}") from None
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            given += len(piece)
            scanner.push(piece)
            limit = min(MAX_INFLATED_BYTES, MAX_RECORD_BYTES + MAX_INFLATION * (taken - len(chunk)))
            if given > limit:
                raise scanner.reached().error(
                    "the file inflates past the limit (1 GiB plus "
                    f"{MAX_INFLATION} times its size, and at most 64 GiB). If it is meant to, "
                    "decompress it and read the result."
                )
            yield piece
            if not chunk and (inflater.eof or len(piece) < _INFLATE_BYTES):
                break
    if not inflater.eof:
        raise scanner.reached().error(f"the {kind} data is truncated. {DAMAGED}")
