"""Image files for tests, written without jaxdata."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def photo(height, width, channels=3, seed=0):
    """Smooth colour with noise on it, so that every JPEG block and PNG filter has work."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(y * a + x * b + c) for a, b, c in rng.uniform(-0.4, 0.4, (channels, 3))]
    noise = rng.normal(0, 12, (height, width, channels))
    return (128 + 100 * np.stack(waves, -1) + noise).clip(0, 255).astype(np.uint8)


def saved(pixels, format, mode=None, orientation=None, **options):
    """The bytes that Pillow saves."""
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    (picture.convert(mode) if mode else picture).save(file, format, **options)
    return file.getvalue()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_of(height, width, bits, colour, packed, interlace=0, extra=b""):
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, interlace))
    body = chunk(b"IDAT", packed[:7]) + chunk(b"IDAT", packed[7:])
    return b"\x89PNG\r\n\x1a\n" + head + extra + body + chunk(b"IEND", b"")


def random_png(rng, height, width, bits, colour, interlace=0, extra=b""):
    """A valid PNG of any kind: random bytes under random row filters."""
    samples = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    lines = b""
    for top, left, down, across in [*passes, (1, 0, 2, 1)] if interlace else [(0, 0, 1, 1)]:
        size = -(-len(range(left, width, across)) * samples * bits // 8)
        for _ in range(top, height if size else 0, down):
            lines += bytes([rng.integers(5)]) + rng.bytes(size)
    if colour == 3:
        extra = chunk(b"PLTE", np.random.default_rng(bits).bytes(3 << bits)) + extra
    return png_of(height, width, bits, colour, zlib.compress(lines), interlace, extra)
