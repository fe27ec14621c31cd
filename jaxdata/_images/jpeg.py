"""JPEG, decoded to the pixels that TensorFlow gives by default."""

import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg

from jaxdata._core.fields import Size
from jaxdata._images.file import ImageFile
from jaxdata._images.pixels import UINT8, UINT16, upright, with_channels

# The markers that start a frame, and those that have no segment.
_FRAMES = b"\xc0\xc1\xc2\xc3\xc5\xc6\xc7\xc9\xca\xcb\xcd\xce\xcf"
_NO_LENGTH = b"\x00\x01\xd0\xd1\xd2\xd3\xd4\xd5\xd6\xd7\xd8\xff"
END = b"\xff\xd9"
_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_SEQUENTIAL_FRAMES = b"\xc0\xc1"
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_WARNINGS = ("Corrupt JPEG data", "Invalid SOS parameters", "Inconsistent progression")

# Any segment but a frame, EXIF data and Adobe's, if it is short. The usual lengths come first.
_SEGMENTS = rb"(?:\xff[\xc4\xdb\xdd\xe0\xe2-\xed\xfe](?>%b))*+" % b"|".join(
    re.escape(n.to_bytes(2)) + b".{%d}" % (n - 2) for n in (16, 67, 31, 181, 418, *range(2, 182))
)
#: The header of an upright, 8-bit grey or colour JPEG of under 16,384 pixels a side, as programs
#: write them. It takes a tenth of the time of `Jpeg`. The group is the height and width.
PLAIN_HEADER = re.compile(
    rb"(?s)\xff\xd8%b\xff[\xc0-\xc2]\0.\x08((?:(?!\0\0)[\0-\x3f].){2})(?:\x01.{3}|\x03.{9})%b\xff\xda"
    % (_SEGMENTS, _SEGMENTS)
)


class Jpeg(ImageFile):
    """A JPEG file."""

    # Where the frame's marker is; and whether Adobe's segment says that CMYK is stored inverted.
    _frame, _adobe = 0, False

    def read_header(self) -> Size:
        # simplejpeg's reader gives neither the EXIF data nor the Adobe segment.
        data = self.data
        for marker, start, end in _segments(data):
            if marker in _FRAMES and end - start > 10:
                self._frame = self._frame or start
            elif marker == _EXIF and data.startswith(b"Exif\0\0", start + 4):
                self.exif = self.exif or data[start + 4 : end]
            elif marker == _ADOBE:
                self._adobe |= data.startswith(b"Adobe", start + 4)
        if not self._frame:
            raise ValueError("the JPEG has no frame header")
        bits, height, width, components = struct.unpack_from(">BHHB", data, self._frame + 4)
        if bits != 8 or components not in _SPACES:
            raise ValueError(f"a JPEG of {components} {bits}-bit channels can't be decoded")
        self.channels, self._is_cmyk, self._scan = min(components, 3), components == 4, start
        return height, width

    def is_portable(self, channels: int, dtype: np.dtype, ids: bool) -> bool:
        return (channels == 3 or (channels == 1 and not self._is_cmyk)) and (
            dtype == UINT8 or not ids
        )

    def decode(self, channels: int, dtype: np.dtype, ids: bool, **shortcuts: Any) -> np.ndarray:
        pixels = with_channels(self._pixels(channels, **shortcuts), channels)
        pixels = pixels.astype(dtype, copy=False)
        if dtype == UINT16 and not ids:
            pixels *= 256  # as TensorFlow does, though it scales PNG by 257
        return upright(pixels, self.orientation)

    def _pixels(self, channels: int, rows: int = 0, at_least: Any = None) -> np.ndarray:
        """Grey or RGB.

        Args:
            channels: Those that are wanted.
            rows: If given, only so many rows at the top are wanted.
            at_least: If given, the scale may be reduced as far as leaves this height and width.
        """
        data = self.data
        # The decoder would pad a truncated file with grey. Coded data never holds this marker.
        if data.rfind(END, self._scan) < 0:
            raise ValueError("the JPEG is truncated")
        most = min(np.floor_divide(self.size, at_least)) if at_least else 1
        factor = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        height, width = self.size[::-1] if self.orientation > 4 else self.size
        depth = 4 if self._is_cmyk else 1 if channels < 3 else 3
        pixels = np.empty((-(-height // factor), -(-width // factor), depth), UINT8)
        rows = rows if rows and self.orientation == 1 else height
        fault = decode_into(shortened(data, self._frame + 5, rows), pixels, factor)
        fault = fault and decode_into(_tidied(data), pixels, factor)
        if fault:
            if "subsampling" not in fault and "Adobe" not in fault:
                raise ValueError(f"the JPEG is damaged ({fault})")
            # Chroma layouts that simplejpeg refuses come within a few levels of TensorFlow's.
            with self._pillow() as picture:
                return np.atleast_3d(np.array(picture.convert("L" if depth == 1 else "RGB")))
        if self._is_cmyk:
            inks = (pixels if self._adobe else 255 - pixels).astype(UINT16)
            pixels = (inks[..., :3] * inks[..., 3:] // 255).astype(UINT8)
        return pixels[:rows]


def shortened(data: bytes, at: int, rows: int) -> bytes:
    """The file with less of the height that its header gives `at`, so that the decoder stops early.

    simplejpeg can't crop. The upper 300 rows of a 375x500 photo take 1.02 ms, against 1.20.
    """
    # Chroma is interpolated from the row below; unfinished progressive scans, from blocks.
    height = rows + (4 if data[at - 4] in _SEQUENTIAL_FRAMES else 96)
    if height + 16 > data[at] << 8 | data[at + 1]:
        return data
    return b"".join((data[:at], height.to_bytes(2), memoryview(data)[at + 2 :]))


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Marker, start and end of each segment up to the first scan, passing over stray bytes."""
    at, marker = 2, 0
    while marker != _SCAN:
        at = data.find(b"\xff", at)
        if not 0 <= at < len(data) - 3 or data.startswith(END, at):
            raise ValueError("the JPEG is truncated in its header")
        marker = data[at + 1]
        if marker in _NO_LENGTH:
            at += 1
        else:
            start, at = at, at + 2 + (data[at + 2] << 8 | data[at + 3])
            yield marker, start, at


def decode_into(data: bytes, out: np.ndarray, factor: int = 1) -> str | None:
    """Fill `out`, or say what prevented it. Like TensorFlow, this decodes past blemishes."""
    height, width, depth = out.shape
    if factor == 1:
        height = width = 0
    try:
        # TensorFlow's fast DCT and smooth chroma. Keywords would add a tenth for a tiny image.
        # It is strict, or a fatal fault after a warning would go unreported.
        simplejpeg.decode_jpeg(data, _SPACES[depth], True, False, height, width, 1, out, True)
    except ValueError as error:
        message = str(error)
        if not message.startswith(_WARNINGS):
            return message
        # A warning is raised once the pixels are complete, unless it is about the header.
        if not message.endswith("before marker 0xd9"):
            try:
                simplejpeg.decode_jpeg_header(data, strict=True)
            except ValueError:
                return message
            except KeyError:
                pass  # a sound header, with a sampling that simplejpeg has no name for
    return None


def _tidied(data: bytes) -> bytes:
    """The file without what draws warnings in a header: stray bytes, metadata, odd versions.

    TensorFlow decodes such files, and simplejpeg stops at the warning.
    """
    parts = [data[:2]]
    for marker, start, end in _segments(data):
        if marker == 0xE0 and data.startswith(b"JFIF\0", start + 4) and end - start > 10:
            parts += [data[start : start + 9], b"\1", data[start + 10 : end]]
        elif marker < 0xE0 or marker == _ADOBE:
            parts.append(data[start : None if marker == _SCAN else end])
    return b"".join(parts)
