"""TIFF through tifffile, which gives samples of any depth as they are stored.

Pillow reads the files that need a colour conversion or an old codec, at 8 bits.
"""

import io
import math
from typing import Any

import numpy as np

from jaxdata._core.fields import Size
from jaxdata._images.file import ImageFile
from jaxdata._images.pixels import (
    DEPTHS,
    UINT8,
    UnfitError,
    check_size,
    library_faults,
    stretched,
    with_depth,
)

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_BANDS = {_WHITE_IS_ZERO: 1, _GREY: 1, _PALETTE: 1, _RGB: 3, _CMYK: 4, _YCBCR: 3, _LAB: 3}
_UNCOMPRESSED, _SEPARATE_PLANES, _PREMULTIPLIED = 1, 2, 1
# Fax, JPEG and ThunderScan.
_LIBTIFF_COMPRESSIONS = (2, 3, 4, 6, 7, 32771, 32809)
_OTHER_WAY = "Read it with tifffile and use jaxdata.from_generator, or use drop_damaged()"


class Tiff(ImageFile):
    """The first page of a file."""

    def read_header(self) -> Size:
        import tifffile

        with library_faults("TIFF"):
            pages: Any = tifffile.TiffFile(io.BytesIO(self.data)).pages
            self._page = page = pages.first
            # Smaller pages are thumbnails, or the levels of a pyramid.
            self._is_stack = any(other.shape == page.shape for other in pages[1:3])
            _check(page, len(self.data))
        model = page.photometric
        self.dtype = UINT8 if page.dtype in (bool, None) else page.dtype
        old_codec = page.compression in _LIBTIFF_COMPRESSIONS and page.bitspersample <= 8
        self._needs_pillow = old_codec or model >= _CMYK or _PREMULTIPLIED in page.extrasamples
        if self._needs_pillow:
            return super().read_header()
        # The orientation is part of the format, not of optional metadata. Pillow applies it too.
        self.orientation = page.tags.valueof("Orientation", 1)
        # A fourth band that the file does not describe is alpha by custom.
        alpha = page.extrasamples[0] if page.extrasamples else model == _RGB
        has_alpha = bool(alpha and page.samplesperpixel > _BANDS[model])
        self.channels = (1 if model <= _GREY else 3) + has_alpha
        self.has_palette = model == _PALETTE
        return page.imagelength, page.imagewidth

    def samples(self, channels: int, as_stored: bool) -> np.ndarray:
        page, model = self._page, self._page.photometric
        bands, white = _BANDS[model], 2**page.bitspersample - 1
        if self._is_stack:
            raise UnfitError(f"the TIFF is a stack of pages, not one image. {_OTHER_WAY}")
        # The band after RGB, such as near infrared, takes the place of alpha.
        if page.samplesperpixel > bands + (self.channels % 2 == 0 or model == _RGB):
            raise UnfitError(f"the TIFF has bands besides colour and alpha. {_OTHER_WAY}")
        if self._needs_pillow:
            return super().samples(channels, as_stored)
        with library_faults("TIFF"):
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0].astype(self.dtype, copy=False)
            pixels = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
            if as_stored or self.dtype not in DEPTHS:
                return pixels
            if white < 255 and not self.has_palette:
                pixels, white = stretched(pixels, white), 255
            colour, alpha = np.split(pixels, [bands], 2)
            if model == _WHITE_IS_ZERO:
                colour = white - colour
            if self.has_palette:
                # Some writers store 8-bit colours in the 16-bit table.
                table = page.colormap.T
                table = table.astype(UINT8) if table.max() < 256 else table
                colour = with_depth(table, self.dtype)[colour[..., 0]]
        return np.concatenate([colour, alpha], axis=2)


def _check(page: Any, file_bytes: int) -> None:
    """Refuse what tifffile or Pillow would read wrongly without an error."""
    model, raw = page.photometric, page.compression == _UNCOMPRESSED
    if model not in _BANDS or page.imagedepth > 1:
        raise ValueError(f"it has {page.imagedepth} slices in the colour model {model!r}")
    if not isinstance(page.bitspersample, int) or page.samplesperpixel > _BANDS[model] * 2:
        raise ValueError(f"it has {page.samplesperpixel} bands of {page.bitspersample} bits")
    in_planes = page.planarconfig == _SEPARATE_PLANES and (raw or model == _LAB)
    subsampled = raw and page.subsampling not in (None, (1, 1))
    if model in (_YCBCR, _LAB) and (page.bitspersample != 8 or in_planes or subsampled):
        raise ValueError(f"{model.name} colour must have 8 bits, interleaved and not subsampled")
    if page.is_tiled:
        check_size(page.tilelength, page.tilewidth)
    # tifffile pads missing strips, and a compressed one that is cut short.
    ends = [*map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))]
    if len(ends) < math.prod(page.chunked) or (not raw and max(ends) > file_bytes):
        raise ValueError("it is truncated")
