"""PNG, decoded to the pixels that TensorFlow gives.

Chunks are checked and inflated here, and OpenCV only undoes the row filters. So libpng never
meets a fault to print, and many small images can share one call.
"""

import struct
import threading
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata._formats.image.pixels import check_size, opencv, with_channels, with_depth

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEAD = 33
_END = b"\0\0\0\0IEND\xaeB`\x82"
_PALETTE = 3
# By colour type: samples per pixel, and the bits per sample may have.
_COLOURS = {0: (1, (1, 2, 4, 8, 16)), 2: (3, (8, 16)), 3: (1, (1, 2, 4, 8))}
_COLOURS |= {4: (2, (8, 16)), 6: (4, (8, 16))}
_COLOUR_OF = {1: 0, 2: 4, 3: 2, 4: 6}
# Interlaced passes, as first row, first column, row step and column step.
_ADAM7 = (
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
)
_KEPT = (b"PLTE", b"tRNS", b"gAMA", b"sRGB", b"eXIf")
_chunk_head = struct.Struct(">I4s").unpack_from
# zlib lets go of the interpreter lock for each image. For tiny ones, threads that pass it back
# and forth are slower than threads that take turns.
_tiny_turn = threading.Lock()
_TINY_BYTES = 2048


class Png(NamedTuple):
    """The header, and the other chunks that bear on the pixels."""

    height: int
    width: int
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
    def pixel_bits(self) -> int:
        return self.bits * _COLOURS[self.colour][0]

    def passes(self) -> list[tuple[range, range, int]]:
        """The rows, the columns and the bytes a stored line of each pass that has pixels."""
        grids = [
            (range(top, self.height, down), range(left, self.width, across))
            for top, left, down, across in (_ADAM7 if self.interlaced else [(0, 0, 1, 1)])
        ]
        return [(r, c, 1 + (len(c) * self.pixel_bits + 7) // 8) for r, c in grids if r and c]


def parse(data: bytes) -> Png:
    """Read the header, and check the size that it claims."""
    if len(data) < _HEAD or data[8:16] != b"\0\0\0\rIHDR":
        raise ValueError("the PNG is truncated or damaged in its header")
    _check_crc(data, 8, _HEAD)
    width, height, bits, colour, method, interlace = struct.unpack_from(">IIBBHB", data, 16)
    if colour not in _COLOURS or bits not in _COLOURS[colour][1] or method or interlace > 1:
        raise ValueError("the PNG's header is invalid")
    check_size(height, width)
    chunks: dict[bytes, bytes] = {}
    at = _HEAD
    while at + 12 <= len(data):
        length, name = _chunk_head(data, at)
        if name == b"IDAT":
            return Png(height, width, bits, colour, bool(interlace), chunks)
        if name in _KEPT:
            _check_crc(data, at, at + 12 + length)
            chunks.setdefault(name, data[at + 8 : at + 8 + length])
        at += 12 + length
    raise ValueError("the PNG is truncated before its pixels")


def preamble(data: bytes) -> bytes:
    """A key that PNGs share only if `parse` gives the same for them."""
    if data[_HEAD + 4 : _HEAD + 8] == b"IDAT":
        return data[:_HEAD]
    at, parts = _HEAD, [data[:_HEAD]]
    while at + 12 <= len(data):
        length, name = _chunk_head(data, at)
        if name == b"IDAT":
            return b"".join(parts)
        if name in _KEPT:
            parts.append(data[at : at + 12 + length])
        at += 12 + length
    return b""


def decode(files: Sequence[bytes], info: Png, channels: int | None, dtype: np.dtype) -> np.ndarray:
    """Files that share a preamble, as one array of images."""
    passes = info.passes()
    size = sum(len(rows) * line for rows, _, line in passes)
    with _tiny_turn if size < _TINY_BYTES else threading.Lock():
        inflated = b"".join([_inflate(data, size) for data in files])
    stored = np.frombuffer(inflated, np.uint8).reshape(len(files), size)
    parts, at = [], 0
    for rows, columns, line in passes:
        lines = stored[:, at : at + len(rows) * line].reshape(len(files), len(rows), line)
        parts.append(_samples(_unfilter(lines, max(info.pixel_bits // 8, 1)), len(columns), info))
        at += len(rows) * line
    samples = parts[0]
    if info.interlaced:
        samples = np.empty((len(files), info.height, info.width, samples.shape[3]), samples.dtype)
        for (rows, columns, _), part in zip(passes, parts, strict=True):
            samples[:, rows.start :: rows.step, columns.start :: columns.step] = part
    return with_depth(_colours(samples, info, channels or info.channels), dtype)


def encode(pixels: np.ndarray) -> bytes:
    """An HxWxC array of uint8 or uint16 as a file."""
    height, width, channels = pixels.shape
    rows = pixels.astype(pixels.dtype.newbyteorder(">"), order="C").reshape(height, -1).view("u1")
    lines = np.empty((height, 1 + rows.shape[1]), np.uint8)
    lines[:, 0], lines[:, 1:] = 2, rows  # each row as its difference from the one above
    lines[1:, 1:] -= rows[:-1]
    return _file(lines, width, 8 * pixels.itemsize, _COLOUR_OF[channels], level=3)


def _chunk(name: bytes, body: bytes) -> list[bytes]:
    return [len(body).to_bytes(4), name, body, zlib.crc32(body, zlib.crc32(name)).to_bytes(4)]


def _file(lines: np.ndarray, width: int, bits: int, colour: int, level: int = 0) -> bytes:
    parts = [SIGNATURE, *_chunk(b"IHDR", struct.pack(">IIBB3x", width, len(lines), bits, colour))]
    packed = zlib.compress(lines.data, level)
    for at in range(0, len(packed), 1 << 20):
        parts += _chunk(b"IDAT", packed[at : at + (1 << 20)])
    return b"".join([*parts, _END])


def _check_crc(data: bytes, start: int, end: int) -> None:
    if end > len(data):
        raise ValueError("the PNG is truncated")
    if zlib.crc32(data[start + 4 : end - 4]) != int.from_bytes(data[end - 4 : end]):
        raise ValueError(f"the PNG has a checksum mismatch in the chunk at byte {start}")


def _inflate(data: bytes, size: int) -> bytes:
    """The filtered lines, never inflating more than the header accounts for."""
    at, parts = _HEAD, []
    while not data.startswith(_END, at):
        if at + 12 > len(data):
            raise ValueError("the PNG is truncated")
        length, name = _chunk_head(data, at)
        if name == b"IDAT":
            _check_crc(data, at, at + 12 + length)
            parts.append(data[at + 8 : at + 8 + length])
        at += 12 + length
    try:
        lines = zlib.decompressobj().decompress(b"".join(parts), size)
    except zlib.error as error:
        raise ValueError(f"the PNG's pixels are damaged ({error})") from None
    if len(lines) < size:
        raise ValueError("the PNG holds fewer pixels than its header says")
    return lines


def _unfilter(lines: np.ndarray, step: int) -> np.ndarray:
    """Undo the filters of images given as (image, row, byte), with `step` bytes per pixel."""
    count, height, line = lines.shape
    worst = lines[:, :, 0].max()
    if worst > 4:
        raise ValueError("the PNG's pixels are damaged (unknown row filter)")
    if worst == 0:
        return lines[:, :, 1:].copy()
    if count > 1:
        # One tall image. Filters take the row above an image's first to be zero.
        lines = np.concatenate([lines, np.zeros((count, 1, line), np.uint8)], axis=1)
    # Filters see only bytes, so any colour type with this many bytes per pixel will do.
    bits, channels = (8, step) if step in (1, 3, 4) else (16, step // 2)
    tall = np.ascontiguousarray(lines).reshape(-1, line)
    cv2 = opencv()
    pixels = _read(
        _file(tall, (line - 1) // step, bits, _COLOUR_OF[channels]), cv2.IMREAD_UNCHANGED
    )
    if channels > 1:
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGRA2RGBA, pixels)
    if bits == 16:
        pixels = pixels.astype(">u2").view(np.uint8)
    return pixels.reshape(count, -1, line - 1)[:, :height]


def _read(file: bytes, flags: int) -> np.ndarray:
    pixels = opencv().imdecode(np.frombuffer(file, np.uint8), flags)
    if pixels is None:
        raise ValueError("OpenCV could not decode the PNG")
    return pixels


def _samples(rows: np.ndarray, width: int, info: Png) -> np.ndarray:
    """Bytes as (image, row, column, sample)."""
    shape = rows.shape[:2]
    if info.bits == 16:
        rows = rows.view(">u2").astype(np.uint16)
    elif info.bits < 8:
        shifts = np.arange(8 - info.bits, -1, -info.bits).astype(np.uint8)
        rows = (rows[..., None] >> shifts & (2**info.bits - 1)).reshape(*shape, -1)[..., :width]
    return rows.reshape(*shape, width, -1)


def _colours(samples: np.ndarray, info: Png, channels: int) -> np.ndarray:
    clear = info.chunks.get(b"tRNS", b"") if channels % 2 == 0 else b""
    if info.colour == _PALETTE:
        entries = np.frombuffer(info.chunks.get(b"PLTE", b""), np.uint8)
        if len(entries) % 3 or not 0 < len(entries) <= 768:
            raise ValueError("the PNG's palette is missing or damaged")
        table = np.zeros((256, 4), np.uint8)
        table[: len(entries) // 3, :3] = entries.reshape(-1, 3)
        table[:, 3] = np.frombuffer(clear[:256].ljust(256, b"\xff"), np.uint8)
        return _convert(table[None, None], info, channels)[0, 0].take(samples[..., 0], 0)
    pixels = samples * np.uint8(255 // (2**info.bits - 1)) if info.bits < 8 else samples
    pixels = _convert(pixels, info, channels)
    if info.colour in (0, 2) and len(clear) == 2 * samples.shape[3]:
        pixels[(samples == np.frombuffer(clear, ">u2")).all(axis=3), -1] = 0
    return pixels


def _convert(pixels: np.ndarray, info: Png, channels: int) -> np.ndarray:
    result = with_channels(pixels, channels)
    gamma = [name for name in (b"sRGB", b"gAMA") if name in info.chunks]
    if gamma and channels < 3 <= pixels.shape[3]:
        # Given a gamma, libpng weighs the colours in linear light.
        file = encode(pixels.reshape(-1, *pixels.shape[2:])[..., :3])
        file = b"".join([file[:_HEAD], *_chunk(gamma[0], info.chunks[gamma[0]]), file[_HEAD:]])
        grey = _read(file, opencv().IMREAD_GRAYSCALE | opencv().IMREAD_ANYDEPTH)
        result[..., 0] = grey.reshape(pixels.shape[:3])
    return result
