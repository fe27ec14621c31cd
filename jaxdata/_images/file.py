"""One encoded image of any format, which is told by content. Faults raise `ValueError(reason)`."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._images import jpeg, netpbm, png, tiff
from jaxdata._images.pixels import (
    check_size,
    exif_orientation,
    library_faults,
    upright,
    with_channels,
    with_depth,
)

UINT8, UINT16, FLOAT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32)
_BMP_HEADER_SIZES = frozenset(n.to_bytes(4, "little") for n in (12, 40, 52, 56, 64, 108, 124))
_PBM = re.compile(rb"P[14]\s+[#\d]")
_UNSUPPORTED = {
    "HEIC": rb".{4}ftyp(hei[cx]|mif1)",
    "JPEG 2000": rb".{4}jP  |\xff\x4f\xff\x51",
    "JPEG XL": rb".{4}JXL |\xff\x0a",
    "OpenEXR": rb"v/1\x01",
    "PAM": rb"P7\s",
    "floating-point PFM": rb"P[fF]\s",
    "Photoshop": rb"8BPS",
    "DICOM": rb".{128}DICM",
}
# 16-bit values below this keep at most 16 of the 256 levels.
_DARK = 1 << 12
_KEEP_16_BITS = 'pass dtype="uint16" to from_images, or give the field that dtype in spec='


def sniff(data: bytes) -> str | None:
    """The image format that these bytes start like, if any."""
    if data.startswith(jpeg.SIGNATURE):
        return "jpeg"
    if data.startswith(png.SIGNATURE):
        return "png"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if data.startswith(b"BM") and data[14:18] in _BMP_HEADER_SIZES:
        return "bmp"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    if data.startswith(tiff.SIGNATURES):
        return "tiff"
    if data.startswith(tiff.BIG_SIGNATURES):
        return "bigtiff"
    if data[4:12] in (b"ftypavif", b"ftypavis"):
        return "avif"
    if netpbm.HEADER.match(data):
        return "ppm"
    return "pbm" if _PBM.match(data) else None


class UnfitError(ValueError):
    """A sound image that its field can't hold. The message gives the fix."""


class ImageFile:
    """One image whose header has been read.

    Attributes:
        losses: What `decode` left out or could not keep, each as a sentence with the fix.
    """

    def __init__(self, data: bytes, exif: bool = False) -> None:
        self.data, self.format = data, sniff(data)
        self.dtype: np.dtype = UINT8
        self.has_palette, self.orientation = False, 1
        self.losses: list[str] = []
        self._tiff: tiff.Tiff | None = None
        metadata = b""
        if self.format == "jpeg":
            self.jpeg = jpeg.parse(data)
            height, width, metadata = self.jpeg.height, self.jpeg.width, self.jpeg.exif
            self.channels = min(self.jpeg.components, 3)
        elif self.format == "png":
            self.png = png.parse(data)
            height, width, self.channels = self.png.height, self.png.width, self.png.channels
            metadata, self.has_palette = self.png.chunks.get(b"eXIf", b""), self.png.has_palette
            self.dtype = UINT16 if self.png.bits == 16 else UINT8
        elif self.format == "ppm":
            self._netpbm = found = netpbm.Netpbm(data)
            height, width = found.height, found.width
            self.channels, self.dtype = found.channels, found.dtype
        elif self.format in ("tiff", "bigtiff") and not self._open_tiff().needs_pillow:
            page = self._tiff = self._page
            height, width, self.has_palette = page.height, page.width, page.has_palette
            self.channels, self.dtype = page.channels, page.dtype
            # It is part of the format, not of optional metadata.
            self.orientation = page.orientation if page.orientation in range(1, 9) else 1
        elif self.format is not None:
            with self._pillow() as picture:
                (width, height), mode = picture.size, picture.mode
                metadata, alpha = picture.info.get("exif", b""), picture.has_transparency_data
            check_size(height, width)
            self.channels = (1 if mode in ("1", "L", "LA") else 3) + alpha
            self.has_palette = mode in ("P", "PA")
        else:
            raise ValueError(_what_it_is(data))
        if exif and metadata:
            self.orientation = exif_orientation(metadata)
        self.size = (width, height) if self.orientation > 4 else (height, width)

    def _open_tiff(self) -> tiff.Tiff:
        self._page = tiff.Tiff(self.data)
        if self._page.left_out:
            self.losses.append(
                f"reading the TIFF leaves out {self._page.left_out}. To keep all of it, read it "
                "with tifffile and use jaxdata.from_generator."
            )
        return self._page

    def is_plain_png(self, channels: int | None, dtype: np.dtype, ids: bool) -> bool:
        """Whether `decode` is TensorFlow's conversion of a PNG, with nothing to check."""
        if self.format != "png":
            return False
        if dtype == FLOAT32 or not ids:
            return self.dtype != UINT16 or dtype != UINT8
        stored = self.png.bits == 8 * dtype.itemsize and not self.has_palette
        return stored and (self.channels < 3 or channels not in (1, 2))

    def decode(
        self,
        channels: int | None,
        dtype: np.dtype,
        rows: int | None = None,
        ids: bool = False,
        at_least: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """The pixels; at least the first `rows` rows, if given. `ids` are never scaled or mixed.

        With `at_least`, a JPEG may come at a reduced scale, no smaller than that.
        """
        if self.is_plain_png(channels, dtype, ids):
            pixels = self.decode_like([self.data], channels, dtype)[0]
        elif dtype not in (UINT8, UINT16) or channels not in (None, 1, 2, 3, 4):
            raise ValueError(f"a {self.format} image can't give {channels} channels of {dtype}")
        elif self.format == "jpeg":
            rows = rows if self.orientation == 1 else None
            factor = 1
            if at_least is not None and not ids:
                factor = jpeg.reduction(self.jpeg, *at_least[:: -1 if self.orientation > 4 else 1])
            pixels = jpeg.decode(self.data, self.jpeg, channels, rows, factor)
            if dtype == UINT16:
                # TensorFlow scales PNG by 257, but not JPEG.
                pixels = pixels * np.uint16(1 if ids else 256)
        elif ids:
            pixels = self._ids(channels, dtype)
        else:
            if self.format == "png":
                pixels = png.decode([self.data], self.png, channels, self.dtype)[0]
            else:
                pixels = self._samples(False, dtype)
            if pixels.dtype == UINT16 and dtype == UINT8 and _is_dark(pixels):
                self.losses.append(
                    f"a 16-bit image whose values are mostly below {_DARK:,} is nearly black as "
                    f"uint8, which keeps the high byte. To keep the values, {_KEEP_16_BITS}."
                )
            # Grey is weighed at the lesser of the two depths.
            pixels = with_depth(pixels, UINT8) if dtype == UINT8 else pixels
            pixels = with_depth(with_channels(pixels, channels or self.channels), dtype)
        return upright(pixels, self.orientation)

    def decode_like(self, files: list[bytes], channels: int | None, dtype: np.dtype) -> np.ndarray:
        """PNGs that share this one's preamble."""
        if dtype == FLOAT32 and channels in (None, 1) and self.channels == 4:
            return np.ascontiguousarray(png.decode(files, self.png, 4, UINT8)).view(FLOAT32)
        if dtype not in (UINT8, UINT16) or channels not in (None, 1, 2, 3, 4):
            raise ValueError(f"this PNG can't give {channels or self.channels} channels of {dtype}")
        return png.decode(files, self.png, channels, dtype)

    def mask_channels(self) -> int:
        """The channels of a mask whose field does not fix them."""
        return 1 if self.has_palette else self.channels

    def _ids(self, channels: int | None, dtype: np.dtype) -> np.ndarray:
        channels = channels or self.mask_channels()
        # A mask declared with three channels is coded by colour.
        as_stored = channels < 3 or not self.has_palette
        if self.format != "png":
            pixels = self._samples(as_stored, self.dtype)
        elif as_stored:
            pixels = png.stored_values(self.data, self.png)
        else:
            pixels = png.decode([self.data], self.png, channels, UINT8)[0]
        if channels < 3 <= pixels.shape[2] and (pixels[..., 1:3] != pixels[..., :1]).any():
            raise UnfitError(
                "the mask is in colour, and one channel would merge its classes. Read it with 3 "
                "channels, and turn the colours into ids with map"
            )
        if pixels.itemsize > dtype.itemsize:
            top = pixels[..., : 1 if pixels.shape[2] < 3 else 3].max()
            if top > 255:
                raise UnfitError(
                    f"the 16-bit mask holds the id {top}, which does not fit uint8. Leave it out "
                    f"with fields=, or {_KEEP_16_BITS}"
                )
        return with_channels(pixels.astype(dtype, copy=False), channels)

    def _samples(self, ids: bool, dtype: np.dtype) -> np.ndarray:
        """Of formats other than JPEG and PNG, in the file's own channels."""
        if self._tiff is not None:
            return self._tiff.decode(ids, dtype)
        if self.format == "ppm":
            return self._netpbm.decode(ids)
        with self._pillow() as picture:
            if ids and picture.mode in ("1", "P", "PA"):
                return np.atleast_3d(np.array(picture)).astype(np.uint8)
            mode = ("L", "LA", "RGB", "RGBA")[self.channels - 1]
            return np.atleast_3d(np.array(picture.convert(mode)))

    @contextlib.contextmanager
    def _pillow(self) -> Iterator[Any]:
        from PIL import Image

        name = str(self.format).upper()
        plugin = {"BIGTIFF": "TIFF", "PBM": "PPM"}.get(name, name)
        with library_faults(name):
            try:
                picture = Image.open(io.BytesIO(self.data), formats=[plugin])
            except Image.UnidentifiedImageError:
                raise ValueError("it is damaged or of an unsupported kind") from None
            with picture:
                yield picture


def _is_dark(pixels: np.ndarray) -> bool:
    # Not by the maximum, which one hot pixel sets.
    colour = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
    return bool(2 * np.count_nonzero(colour >= _DARK) < np.count_nonzero(colour))


def _what_it_is(data: bytes) -> str:
    if not data:
        return "the image is empty (0 bytes)"
    for name, start in _UNSUPPORTED.items():
        if re.match(start, data, re.DOTALL):
            return f"{name} images can't be read"
    return f"not a JPEG, PNG, BMP, GIF, WebP, TIFF, AVIF, PGM or PPM image; it starts {data[:16]!r}"
