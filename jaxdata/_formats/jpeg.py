"""JPEG, decoded to the pixels that TensorFlow gives by default."""

import io
import struct
import threading
from typing import NamedTuple

import numpy as np

from jaxdata._formats.pixels import check_size, with_channels

SIGNATURE = b"\xff\xd8\xff"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_LENGTH = frozenset((0x00, 0x01, 0xFF, *range(0xD0, 0xD9)))
_END = b"\xff\xd9"
_MOST_SCRATCH_BYTES = 16 << 20
_thread = threading.local()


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


def parse(data: bytes) -> Jpeg:
    """Read the header, and check the size that it claims."""
    at, frame, adobe, exif = 2, 0, False, b""
    try:
        while True:
            if data[at] != 0xFF:
                at = data.index(b"\xff", at)
            marker = data[at + 1]
            if marker == 0xDA:
                break
            if marker in _NO_LENGTH:
                at += 1
                continue
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _FRAMES:
                frame = frame or at
            elif marker == 0xE1 and not exif and data.startswith(b"Exif\0\0", at + 4):
                exif = data[at + 4 : end]
            elif marker == 0xEE:
                adobe = adobe or data.startswith(b"Adobe", at + 4)
            at = end
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame + 4)
    except (IndexError, ValueError, struct.error):
        raise ValueError("the JPEG is truncated in its header") from None
    if not frame:
        raise ValueError("the JPEG has no frame header")
    if bits != 8 or components not in (1, 3, 4):
        raise ValueError(f"a JPEG of {components} {bits}-bit channels can't be decoded")
    check_size(height, width)
    return Jpeg(height, width, components, frame, at, adobe, exif)


def decode(
    data: bytes, info: Jpeg, channels: int | None, rows: int | None = None, borrow: bool = False
) -> np.ndarray:
    """The pixels, or at least their first `rows` rows.

    With `borrow` the result lasts only until this thread's next such call.
    """
    import simplejpeg

    # The decoder would pad a truncated file with grey. Coded data never holds this marker.
    if not data.endswith(_END) and data.find(_END, info.scan) < 0:
        raise ValueError("the JPEG is truncated")
    channels = channels or min(info.components, 3)
    space, depth = ("CMYK", 4) if info.components == 4 else ("RGB", 3)
    if channels < 3 and depth == 3:
        space, depth = "GRAY", 1
    coded = data if rows is None else _shortened(data, info, rows)
    buffer = _scratch(info.height * info.width * depth) if borrow else None
    try:
        # Not strict: TensorFlow too decodes past stray bytes, which real datasets have.
        pixels = simplejpeg.decode_jpeg(coded, space, fastdct=True, buffer=buffer, strict=False)
    except ValueError as error:
        if "subsampling" not in str(error):
            raise ValueError(f"the JPEG is damaged ({error})") from None
        return with_channels(_decode_unusual(data, "L" if depth == 1 else "RGB"), channels)
    if depth == 4:
        inks = (pixels if info.adobe else 255 - pixels).astype(np.uint16)
        pixels = (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    return with_channels(pixels, channels)


def _shortened(data: bytes, info: Jpeg, rows: int) -> bytes:
    """The file with a lower height in its header, so that the decoder stops early."""
    # Chroma is interpolated from the row below; unfinished progressive scans, from blocks below.
    height = rows + (4 if data[info.frame + 1] in (0xC0, 0xC1) else 96)
    if height + 16 > info.height:
        return data
    whole, at = memoryview(data), info.frame + 5
    return b"".join((whole[:at], height.to_bytes(2), whole[at + 2 :]))


def _scratch(size: int) -> np.ndarray | None:
    """This thread's buffer. Fresh memory costs a page fault for every 4 KiB decoded."""
    if size > _MOST_SCRATCH_BYTES:
        return None
    if len(getattr(_thread, "buffer", ())) < size:
        _thread.buffer = np.empty(size, np.uint8)
    return _thread.buffer


def _decode_unusual(data: bytes, mode: str) -> np.ndarray:
    """Chroma sampling that simplejpeg has no name for; within a few levels of TensorFlow."""
    from PIL import Image

    try:
        return np.atleast_3d(np.array(Image.open(io.BytesIO(data), formats=["JPEG"]).convert(mode)))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the JPEG is damaged ({error})") from None
