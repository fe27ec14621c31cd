"""PNG through imagecodecs' libpng, with the pixels that TensorFlow gives.

libpng passes over a damaged chunk that it thinks minor, such as the transparency. So every
checksum is verified here first.
"""

import contextlib
import functools
import logging
import re
import struct
import threading
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.fields import Size
from jaxdata._images.file import ImageFile
from jaxdata._images.pixels import UINT8, UINT16, library_faults, opencv, with_channels

_END = b"\0\0\0\0IEND\xaeB`\x82"
_PALETTE = 3
#: Samples per pixel, by colour type.
_SAMPLES = {0: 1, 2: 3, _PALETTE: 3, 4: 2, 6: 4}
# The signature and header of 8-bit grey or RGB, under 256 pixels a side.
_SMALL = re.compile(rb"(?s)(\x89PNG.{8}IHDR(?:\0\0\0.){2}\x08([\0\2])\0\0\0.{4})")
# libpng lets go of the interpreter lock for each image. For small ones, threads that pass it back
# and forth are slower than threads that take turns.
_inflating = threading.Lock()
# OpenCV's IMREAD_GRAYSCALE | IMREAD_ANYDEPTH | IMREAD_IGNORE_ORIENTATION.
_AS_GREY = 130


@functools.cache
def _imagecodecs() -> Any:
    import imagecodecs

    # libpng remarks on sound files too: on every interlaced one, and on common colour profiles.
    logging.getLogger("imagecodecs").addFilter(lambda entry: "PNG warn" not in entry.getMessage())
    return imagecodecs


class Png(ImageFile):
    """A PNG file."""

    def read_header(self) -> Size:
        chunks = _chunks(self.data, until=b"IDAT")
        header = chunks.get(b"IHDR", b"")
        if len(header) != 13 or header[9] not in _SAMPLES:
            raise ValueError("the PNG's header is invalid")
        width, height, self._bits, colour = struct.unpack_from(">IIBB", header)
        self.has_palette, self.exif = colour == _PALETTE, chunks.get(b"eXIf", b"")
        self.channels = 4 if self.has_palette and b"tRNS" in chunks else _SAMPLES[colour]
        self.dtype = UINT16 if self._bits == 16 else UINT8
        self._has_gamma = b"sRGB" in chunks or b"gAMA" in chunks
        return height, width

    def samples(self, channels: int, as_stored: bool) -> np.ndarray:
        _chunks(self.data, until=b"IEND")
        if as_stored and self.has_palette:
            return super().samples(channels, as_stored)
        with library_faults("PNG"):
            pixels = np.atleast_3d(_imagecodecs().png_decode(self.data))
            if as_stored:  # libpng adds alpha for a transparent colour, and stretches few bits
                return pixels[..., : self.channels] // max(255 // (2**self._bits - 1), 1)
            if channels < 3 <= self.channels:  # TensorFlow weighs the colours at the file's depth
                pixels = with_channels(pixels, pixels.shape[2] - 2)
                if self._has_gamma:  # and then in linear light, which only OpenCV asks libpng for
                    pixels[..., 0] = opencv().imdecode(np.frombuffer(self.data, UINT8), _AS_GREY)
        return pixels

    def is_portable(self, channels: int, dtype: np.dtype, ids: bool) -> bool:
        # TensorFlow scales ids, gives a palette's brightness, and adds a wrong alpha to few bits.
        unscaled = self._bits == 8 * dtype.itemsize and not self.has_palette
        keeps_ids = unscaled and (self.channels < 3 or channels > 1)
        return (keeps_ids or not ids) and (channels < 4 or self._bits >= 8)

    def decode(self, channels: int, dtype: np.dtype, ids: bool, **shortcuts: Any) -> np.ndarray:
        if dtype != np.float32:
            return super().decode(channels, dtype, ids)
        if (self.channels, channels) != (4, 1):
            raise ValueError("a PNG gives float32 only as TFDS stores it: one channel, as RGBA")
        return super().decode(4, UINT8, False).view(dtype)


def decode_small(files: Sequence[bytes] | np.ndarray, channels: Any) -> np.ndarray | None:
    """The uint8 pixels of small, sound files with one header and nothing else; or else None.

    Such files, as those of MNIST, decode in less time than it takes to parse them in Python.
    """
    match = _SMALL.match(files[0])
    if match and channels in (3, _SAMPLES[ord(match[2])]):
        # Each file must be the header, one sound IDAT chunk and the end.
        with contextlib.suppress(RuntimeError), _inflating:
            if all(data == match[1] + _chunk(b"IDAT", data[41:-16]) + _END for data in files):
                pixels = np.array([*map(_imagecodecs().png_decode, files)])
                return with_channels(pixels.reshape(*pixels.shape[:3], -1), channels)
    return None


def _chunk(name: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def encode(pixels: np.ndarray) -> bytes:
    """An HxWxC array of uint8 or uint16 as a file."""
    # The SUB filter and run lengths, which are quick and suit photographs.
    return _imagecodecs().png_encode(np.ascontiguousarray(pixels), level=1, strategy=3, filter=16)


def _chunks(data: bytes, until: bytes) -> dict[bytes, bytes]:
    """The bodies of the chunks before the first of some name. Each is checked."""
    found: dict = {}
    at = 8  # after the signature
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if name == until:
            return found
        if end + 4 > len(data):
            break
        found[name] = data[at + 8 : end]
        if zlib.crc32(found[name], zlib.crc32(name)).to_bytes(4) != data[end : end + 4]:
            raise ValueError(f"the PNG has a checksum mismatch in the chunk at byte {at}")
        if not name.isalpha():
            raise ValueError(f"the PNG has a chunk with the invalid name {name!r} at byte {at}")
        at = end + 4
    raise ValueError("the PNG is truncated")
