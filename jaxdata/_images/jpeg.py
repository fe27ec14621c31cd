"""JPEG: encoding, and decoding to the pixels that TensorFlow gives by default."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._images.pixels import check_size, with_channels

SIGNATURE = b"\xff\xd8\xff"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_LENGTH = frozenset((0x00, 0x01, 0xFF, *range(0xD0, 0xD9)))
_MAX_SIDE = 65_500
_END = b"\xff\xd9"
_SCAN, _ADOBE = 0xDA, 0xEE
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_WARNINGS = ("Corrupt JPEG data", "Invalid SOS parameters", "Inconsistent progression")


class Jpeg(NamedTuple):
    """What the segments before the first scan say."""

    height: int
    width: int
    components: int
    #: Where the frame segment's marker is.
    frame: int
    #: Where the first scan's marker is.
    scan: int
    #: Adobe's segment means that CMYK values are stored inverted.
    adobe: bool
    exif: bytes


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Marker, start and end of each segment up to the first scan, passing over stray bytes."""
    at, marker = 2, 0
    while marker != _SCAN:
        at = data.find(b"\xff", at)
        if not 0 <= at < len(data) - 3 or (marker := data[at + 1]) == _END[1]:
            raise ValueError("the JPEG is truncated in its header")
        if marker in _NO_LENGTH:
            at += 1
        else:
            start, at = at, at + 2 + (data[at + 2] << 8 | data[at + 3])
            yield marker, start, at


def parse(data: bytes) -> Jpeg:
    """Read the header, and check the size that it claims.

    simplejpeg's reader gives neither the EXIF data nor the Adobe segment.
    """
    frame, adobe, exif = 0, False, b""
    for marker, start, end in _segments(data):
        if marker in _FRAMES and end - start > 10:
            frame = frame or start
        elif marker == 0xE1 and not exif and data.startswith(b"Exif\0\0", start + 4):
            exif = data[start + 4 : end]
        elif marker == _ADOBE:
            adobe = adobe or data.startswith(b"Adobe", start + 4)
    if not frame:
        raise ValueError("the JPEG has no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", data, frame + 4)
    if bits != 8 or components not in (1, 3, 4):
        raise ValueError(f"a JPEG of {components} {bits}-bit channels can't be decoded")
    check_size(height, width)
    return Jpeg(height, width, components, frame, start, adobe, exif)


def encode(pixels: np.ndarray, quality: int) -> bytes:
    """An HxWx1 or HxWx3 uint8 array as a file, with chroma at half size as in most photographs."""
    import simplejpeg

    height, width, channels = pixels.shape
    if not pixels.size or max(height, width) > _MAX_SIDE:
        raise ValueError(f"a JPEG has sides of 1 to {_MAX_SIDE:,}, not {height}x{width}")
    sampling = "420" if channels == 3 else "Gray"
    pixels = np.ascontiguousarray(pixels)
    return simplejpeg.encode_jpeg(pixels, quality, _SPACES[channels], sampling, fastdct=False)


def reduction(info: Jpeg, height: int, width: int) -> int:
    """The most that the decoder can divide the sides by, and leave at least this size."""
    most = min(info.height // height, info.width // width)
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def decode(
    data: bytes, info: Jpeg, channels: int | None, rows: int | None = None, factor: int = 1
) -> np.ndarray:
    """The pixels; or their first `rows` rows; or all, with sides divided by `factor` if it can."""
    # The decoder would pad a truncated file with grey. Coded data never holds this marker.
    if not data.endswith(_END) and data.find(_END, info.scan) < 0:
        raise ValueError("the JPEG is truncated")
    channels = channels or min(info.components, 3)
    depth = 4 if info.components == 4 else 1 if channels < 3 else 3
    pixels = np.empty((-(-info.height // factor), -(-info.width // factor), depth), np.uint8)
    fault = _decode_into(data if rows is None else _shortened(data, info, rows), pixels, factor)
    if fault and (fault := _decode_into(_tidied(data), pixels, factor)):
        if "subsampling" not in fault and "Adobe" not in fault:
            raise ValueError(f"the JPEG is damaged ({fault})")
        return with_channels(_decode_unusual(data, "L" if depth == 1 else "RGB"), channels)
    if depth == 4:
        inks = (pixels if info.adobe else 255 - pixels).astype(np.uint16)
        pixels = (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    return with_channels(pixels[:rows], channels)


def _decode_into(data: bytes, out: np.ndarray, factor: int) -> str | None:
    """Fill `out`, or say what prevented it. Like TensorFlow, this decodes past blemishes."""
    import simplejpeg

    height, width, depth = out.shape
    scale = {"min_height": height, "min_width": width} if factor > 1 else {}
    try:
        # With strict=False, a fatal fault after a warning would go unreported.
        simplejpeg.decode_jpeg(data, _SPACES[depth], fastdct=True, buffer=out, strict=True, **scale)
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


def _shortened(data: bytes, info: Jpeg, rows: int) -> bytes:
    """The file with a lower height in its header, so that the decoder stops early.

    simplejpeg can't crop. The upper 300 rows of a 375x500 photo take 1.02 ms, against 1.20.
    """
    # Chroma is interpolated from the row below; unfinished progressive scans, from blocks below.
    height = rows + (4 if data[info.frame + 1] in (0xC0, 0xC1) else 96)
    if height + 16 > info.height:
        return data
    whole, at = memoryview(data), info.frame + 5
    return b"".join((whole[:at], height.to_bytes(2), whole[at + 2 :]))


def _decode_unusual(data: bytes, mode: str) -> np.ndarray:
    """Chroma layouts that simplejpeg refuses; within a few levels of TensorFlow."""
    from PIL import Image

    try:
        return np.atleast_3d(np.array(Image.open(io.BytesIO(data), formats=["JPEG"]).convert(mode)))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the JPEG is damaged ({error})") from None
