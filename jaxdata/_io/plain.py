"""A file's plain bytes in order: inflated if it is compressed, and UTF-8 if it is text."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from jaxdata._core.errors import DataError, RemoteError

#: A file may inflate to this many bytes, and `MAX_RATIO` more for each of its own.
FREE_BYTES, MAX_RATIO = 1 << 30, 250
_CODECS = {
    rb"\x1f\x8b\x08": "gz",
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bz2",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": "zst",
}
# The mark of UTF-32 begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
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
    """The compression of a file that begins with these bytes, whatever its name."""
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)


def inflate(chunks: Iterable[bytes], codec: str) -> Iterator[bytes]:
    """What all the members of a compressed stream hold. `codec` may also be "zlib"."""
    packed, size = _Chunks(chunks), 0
    with _open(io.BufferedReader(packed), codec) as stream:
        while True:
            try:
                chunk = stream.read(_CHUNK_BYTES)
            except (DataError, RemoteError, MemoryError):  # the store's failure, not the codec's
                raise
            except Exception as error:  # each codec has a class of its own
                raise StreamError(
                    f"the compressed data breaks off here or soon after ({error}). The file is "
                    "truncated or damaged; write or download it again."
                ) from None
            if not chunk:
                return
            size += len(chunk)
            if size > FREE_BYTES + MAX_RATIO * packed.position:
                raise StreamError(
                    f"the file inflates past the limit of {FREE_BYTES >> 20:,} MiB plus "
                    f"{MAX_RATIO} times its size. If you trust it, unpack it and read the result."
                )
            yield chunk


def _open(file: BinaryIO, codec: Any) -> Any:
    if codec == "zlib":  # TensorFlow writes it, and only Arrow reads it as a stream
        import pyarrow as pa

        return pa.CompressedInputStream(file, "gzip")
    from xopen import xopen

    return xopen(file, "rb", threads=0, format=codec)


def encoding_of(head: bytes, given: str | None) -> str:
    """The codec of text that begins so: its byte-order mark's, the given one, or "utf-8"."""
    marked = [name for mark, name in _MARKS.items() if head.startswith(mark)]
    return marked[0] if marked else codecs.lookup(given or "utf-8").name.removesuffix("-sig")


def to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Text in another encoding, as UTF-8."""
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise StreamError(
            f"the text here or soon after is not {encoding} ({error}). Check encoding=."
        ) from None


def not_utf8(error: UnicodeDecodeError) -> str:
    """What to say of the line at which decoding failed. The caller names the line."""
    data, at = error.object, error.start
    before = re.split(rb'[\r\n\t,;"]', data[max(0, at - 20) : at])[-1]
    after = re.split(rb'[\r\n\t,;"]', data[at : at + 20])[0]
    shown = (before + after).decode("cp1252", "replace")
    return (
        f"the text is not UTF-8. Windows-1252 reads {shown!r} there. If that is right, pass "
        'encoding="cp1252"; else name the encoding that the file was saved in.'
    )
