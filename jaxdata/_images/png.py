"""PNG through OpenCV, with the pixels that TensorFlow gives.

libpng passes over a damaged chunk that it thinks minor, such as the transparency, and prints its
complaints. So every checksum is verified here, and it gets only the chunks that it needs.
"""

import struct
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._images.pixels import check_size, opencv, with_channels, with_depth

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Images of up to this many pixels are decoded many to a call; see `_stacked`.
_SMALL_PIXELS = 64 * 64
_HEAD = 33
_LARGE_BYTES = 4 << 20
_END = b"\0\0\0\0IEND\xaeB`\x82"
_PALETTE, _GREY_ALPHA = 3, 4
# By colour type: samples per pixel, and the bits per sample may have.
_COLOURS = {0: (1, (1, 2, 4, 8, 16)), 2: (3, (8, 16)), 3: (1, (1, 2, 4, 8))}
_COLOURS |= {4: (2, (8, 16)), 6: (4, (8, 16))}
_KEPT = (b"PLTE", b"tRNS", b"gAMA", b"sRGB", b"eXIf")
_chunk_head = struct.Struct(">I4s").unpack_from
# zlib lets go of the interpreter lock for each image. For small ones, threads that pass it back
# and forth are slower than threads that take turns.
_inflating = threading.Lock()


class Png(NamedTuple):
    """The header, and the other chunks that bear on the pixels."""

    width: int
    height: int
    bits: int
    colour: int
    interlaced: bool
    chunks: dict[bytes, bytes]

    @property
    def channels(self) -> int:
        if self.colour == _PALETTE:
            return 4 if b"tRNS" in self.chunks else 3
        return _COLOURS[self.colour][0]

    @property
    def has_palette(self) -> bool:
        return self.colour == _PALETTE

    @property
    def is_small(self) -> bool:
        """Whether `decode` takes many such files at once."""
        return self.height * self.width <= _SMALL_PIXELS and not self.interlaced


def parse(data: bytes) -> Png:
    """Read what precedes the pixels, and check the size that it claims."""
    if len(data) < _HEAD or data[8:16] != b"\0\0\0\rIHDR":
        raise ValueError("the PNG is truncated or damaged in its header")
    chunks = dict(reversed(_chunks(data, 8, _KEPT, until=b"IDAT")))
    width, height, bits, colour, method, interlace = struct.unpack_from(">IIBBHB", data, 16)
    if colour not in _COLOURS or bits not in _COLOURS[colour][1] or method or interlace > 1:
        raise ValueError("the PNG's header is invalid")
    check_size(height, width)
    return Png(width, height, bits, colour, bool(interlace), chunks)


def preamble(data: bytes) -> tuple:
    """A key that PNGs share only if `parse` gives the same for them."""
    if data.startswith(b"IDAT", _HEAD + 4):
        return (data[:_HEAD],)
    return data[:_HEAD], *_chunks(data, _HEAD, _KEPT, until=b"IDAT")


def decode(files: Sequence[bytes], info: Png, channels: int | None, dtype: np.dtype) -> np.ndarray:
    """One file, or small ones that share a preamble, as an array of images."""
    cv2, channels = opencv(), channels or info.channels
    if info.is_small:
        streams = [b"".join([body for _, body in _chunks(f, _HEAD, (b"IDAT",))]) for f in files]
        stream, height = _stacked(streams, info)
        bodies = [stream]
    else:
        bodies, height = [body for _, body in _chunks(files[0], _HEAD, (b"IDAT",))], info.height
    # A large file of nothing but its pixels needs no copy.
    bare = len(files[0]) == _HEAD + sum(12 + len(body) for body in bodies) + len(_END)
    bare = bare and not info.is_small

    def read(flags: int, *names: bytes) -> np.ndarray:
        names += (b"PLTE", b"tRNS") if info.colour == _PALETTE else ()
        kept = {name: info.chunks[name] for name in names if name in info.chunks}
        file = files[0] if bare else _file(info._replace(height=height, chunks=kept), bodies)
        if (pixels := cv2.imdecode(np.frombuffer(file, np.uint8), flags)) is None:
            raise ValueError("the PNG's pixels or palette are damaged")
        if pixels.ndim == 3:
            swap = cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
            cv2.cvtColor(pixels, swap, pixels)
        return pixels.reshape(len(files), height // len(files), info.width, -1)[:, : info.height]

    stored = read(cv2.IMREAD_UNCHANGED)
    if info.colour == _GREY_ALPHA:
        stored = np.ascontiguousarray(stored[..., 2:])
    pixels = with_channels(stored, channels)
    gamma = [name for name in (b"sRGB", b"gAMA") if name in info.chunks]
    if gamma and channels < 3 <= stored.shape[3]:
        # Given a gamma, libpng weighs the colours in linear light.
        pixels[..., :1] = read(cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH, gamma[0])
    clear = info.chunks.get(b"tRNS", b"")
    if channels % 2 == 0 and info.colour in (0, 2) and len(clear) == 2 * stored.shape[3]:
        scale = max(255 // (2**info.bits - 1), 1)
        pixels[(stored == np.frombuffer(clear, ">u2").astype(int) * scale).all(axis=3), -1] = 0
    return with_depth(pixels, dtype)


def stored_values(data: bytes, info: Png) -> np.ndarray:
    """One file's samples as they are stored: a palette's indices, and few bits unscaled."""
    # Indices are laid out as grey samples are.
    plain = info._replace(colour=0 if info.has_palette else info.colour, chunks={})
    pixels = decode([data], plain, None, np.dtype(np.uint16 if info.bits == 16 else np.uint8))[0]
    return pixels // (255 // (2**info.bits - 1)) if info.bits < 8 else pixels


def _stacked(streams: list[bytes], info: Png) -> tuple[bytes, int]:
    """Small images as the stream and height of one tall image.

    The first cache of Fashion-MNIST takes 1.9 s of CPU time this way, and 6.9 s with a call of
    `decode` for each image. Large images decode sooner without the extra copy.
    """
    line = 1 + (info.width * info.bits * _COLOURS[info.colour][0] + 7) // 8
    size = info.height * line
    try:
        with _inflating:
            images = [zlib.decompressobj().decompress(stream, size) for stream in streams]
    except zlib.error as error:
        raise ValueError(f"the PNG's pixels are damaged ({error})") from None
    if min(map(len, images)) < size:
        raise ValueError("the PNG holds fewer pixels than its header says")
    # Filters take the row above an image's first to be zero.
    lines = bytes(line).join([*images, b""])
    if max(lines[::line]) > 4:
        raise ValueError("the PNG's pixels are damaged (unknown row filter)")
    return zlib.compress(lines, 0), len(lines) // line


def encode(pixels: np.ndarray) -> bytes:
    """An HxWxC array of uint8 or uint16 as a file."""
    height, width, channels = pixels.shape
    if channels != 2 and pixels.nbytes < _LARGE_BYTES:
        order = [2, 1, 0, 3][:channels] if channels > 1 else [0]
        return opencv().imencode(".png", pixels.take(order, axis=2))[1].tobytes()
    # OpenCV can't write grey with alpha, and holds a large image 3.6 times over.
    deflater, above, bodies = zlib.compressobj(1), np.uint8(0), []
    for row in pixels:
        line = row.astype(row.dtype.newbyteorder(">"), order="C").reshape(-1).view(np.uint8)
        bodies.append(deflater.compress(b"\2" + (line - above).tobytes()))  # the "up" filter
        above = line
    info = Png(width, height, 8 * pixels.itemsize, (0, _GREY_ALPHA, 2, 6)[channels - 1], False, {})
    return _file(info, [*bodies, deflater.flush()])


def _file(info: Png, bodies: Sequence[bytes]) -> bytes:
    chunks = [(b"IHDR", struct.pack(">IIBB2xB", *info[:5])), *info.chunks.items()]
    chunks += [
        (b"IDAT", body[at : at + (1 << 20)])
        for body in bodies
        for at in range(0, len(body), 1 << 20)
    ]
    parts = [SIGNATURE]
    for name, body in chunks:
        parts += len(body).to_bytes(4), name, body, zlib.crc32(body, zlib.crc32(name)).to_bytes(4)
    return b"".join([*parts, _END])


def _chunks(
    data: bytes, at: int, names: tuple[bytes, ...], until: bytes | None = None
) -> list[tuple[bytes, bytes]]:
    """The name and body of the chunks with these names. All that are passed are checked."""
    found = []
    # Views save copying a large file, but are slower to make than a small one's slices.
    part: Any = memoryview(data) if until is None and len(data) > 1 << 16 else data
    while not data.startswith(_END, at):
        if at + 12 > len(data):
            raise ValueError("the PNG is truncated")
        length, name = _chunk_head(data, at)
        if name == until:
            break
        if (end := at + 8 + length) + 4 > len(data):
            raise ValueError("the PNG is truncated")
        if zlib.crc32(part[at + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise ValueError(f"the PNG has a checksum mismatch in the chunk at byte {at}")
        if name in names:
            found.append((name, part[at + 8 : end]))
        elif not name.isalpha():
            raise ValueError(f"the PNG has a chunk with the invalid name {name!r} at byte {at}")
        at = end + 4
    return found
