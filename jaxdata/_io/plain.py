"""A file's plain bytes in order: inflated if it is gzip or zstd, and UTF-8 if it is other text."""

import codecs
import io
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

#: A file may inflate to this many bytes, and `MAX_RATIO` more for each of its own.
FREE_BYTES, MAX_RATIO = 256 << 20, 250
_CODECS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_CHUNK_BYTES = 1 << 16


class StreamError(Exception):
    """The plain bytes end here. Whoever reads them knows the row, and makes it a DataError."""


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(into), len(rest))
        into[:count], self._rest = rest[:count], rest[count:]
        self.position += count
        return count


def as_file(chunks: Iterable[bytes]) -> BinaryIO:
    """Chunks as a file that can't seek."""
    return io.BufferedReader(_Chunks(chunks))


def compression(head: bytes) -> str | None:
    """The compression that a file with these first four bytes has, whatever its name."""
    return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)


def inflate(chunks: Iterable[bytes], codec: str) -> Iterator[bytes]:
    """What all the members of a compressed stream hold."""
    import pyarrow as pa

    packed, size = _Chunks(chunks), 0
    with pa.CompressedInputStream(io.BufferedReader(packed), codec) as stream:
        while True:
            try:
                chunk = stream.read(_CHUNK_BYTES)
            except OSError as error:
                if type(error) is not OSError:  # the store's failure, not the codec's
                    raise
                raise StreamError(
                    f"the {codec} stream breaks off here or soon after ({error}). The file is "
                    "truncated or damaged; write or download it again."
                ) from None
            if not chunk:
                return
            if (size := size + len(chunk)) > FREE_BYTES + MAX_RATIO * packed.position:
                raise StreamError(
                    f"the file inflates past the limit of {FREE_BYTES >> 20} MiB plus {MAX_RATIO} "
                    "times its size. If you trust it, unpack it and read the result."
                )
            yield chunk


def to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Text in another encoding, as UTF-8."""
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise StreamError(
            f"the text here or soon after is not {encoding} ({error}). Check encoding=."
        ) from None
