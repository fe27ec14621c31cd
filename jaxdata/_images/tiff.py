"""TIFF through tifffile, which gives samples as stored. Their meaning is applied here."""

import io
import math
from typing import Any

import numpy as np

from jaxdata._images.pixels import check_size, library_faults, stretched, with_depth

SIGNATURES = (b"II*\0", b"MM\0*")
BIG_SIGNATURES = (b"II+\0\x08\0", b"MM\0+\0\x08")
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
# By colour model: its bands, and how many more may follow them.
_BANDS = {_WHITE_IS_ZERO: (1, 1), _GREY: (1, 1), _PALETTE: (1, 1), _RGB: (3, 3), _CMYK: (4, 2)}
_BANDS |= {_YCBCR: (3, 0), _LAB: (3, 0)}
_SAMPLE_FORMATS = {2: "signed", 3: "floating-point", 5: "complex", 6: "complex"}
_UNCOMPRESSED, _SEPARATE_PLANES, _PREMULTIPLIED, _ORIENTATION = 1, 2, 1, 274
# Fax, JPEG and ThunderScan.
_LIBTIFF_COMPRESSIONS = (2, 3, 4, 6, 7, 32771, 32809)


class Tiff:
    """The first page of a file.

    Attributes:
        needs_pillow: Whether it takes the colour conversions or old codecs of Pillow's libtiff.
        left_out: What the file holds besides the pixels that `decode` gives.
    """

    def __init__(self, data: bytes) -> None:
        import tifffile

        with library_faults("TIFF"):
            file = tifffile.TiffFile(io.BytesIO(data))
            if not len(file.pages):
                raise ValueError("it is truncated, or has no page")
            page: Any = file.pages.first
            self._page, self._model = page, page.photometric
            self.height, self.width = int(page.imagelength), int(page.imagewidth)
            self.orientation = int(page.tags.valueof(_ORIENTATION, 1))
            pages = 1 + sum(not getattr(p, "is_reduced", False) for p in file.pages[1:3])
            problem = self._unsupported()
            # tifffile pads a compressed strip that is cut short.
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
            if page.compression != _UNCOMPRESSED and max(ends, default=0) > len(data):
                raise ValueError("it is truncated")
        if problem:
            raise ValueError(f"the TIFF has {problem}")
        check_size(self.height, self.width)
        self._bands = _BANDS[self._model][0]
        extra = page.samplesperpixel - self._bands
        # A fourth band that the file does not describe is alpha by custom.
        described = page.extrasamples[0] if page.extrasamples else 2 * (self._model == _RGB)
        self._alpha = described if extra > 0 else 0
        self.channels = (1 if self._model <= _GREY else 3) + bool(self._alpha)
        self.has_palette = self._model == _PALETTE
        self.dtype = np.dtype(np.uint16 if page.bitspersample > 8 else np.uint8)
        self.needs_pillow = self._model in (_YCBCR, _LAB) or (
            page.compression in _LIBTIFF_COMPRESSIONS and page.bitspersample <= 8
        )
        self.left_out = "pages after the first" if pages > 1 else ""
        if extra > bool(self._alpha):
            self.left_out = f"{extra - bool(self._alpha)} of its {page.samplesperpixel} bands"

    def _unsupported(self) -> str | None:
        page, bits, model = self._page, self._page.bitspersample, self._model
        name = getattr(model, "name", model)
        if not isinstance(bits, int):
            return f"bands of different depths, {bits} bits"
        if bits > 16 or page.sampleformat in _SAMPLE_FORMATS:
            kind = _SAMPLE_FORMATS.get(page.sampleformat, "unsigned")
            return f"{bits}-bit {kind} samples; only unsigned ones of up to 16 bits can be read"
        if model not in _BANDS:
            return f"the colour model {name}, which can't be read"
        bands, spare = _BANDS[model]
        lone_luma = model == _YCBCR and page.samplesperpixel == 1
        if not (bands <= page.samplesperpixel <= bands + spare or lone_luma):
            return f"{page.samplesperpixel} bands, which do not fit its colour model, {name}"
        if page.imagedepth > 1:
            return f"a volume of {page.imagedepth} slices, not one image"
        if model in (_YCBCR, _LAB):
            raw = page.compression == _UNCOMPRESSED
            if bits != 8:
                return f"{bits}-bit {name} colour, which can be read only at 8 bits"
            if page.planarconfig == _SEPARATE_PLANES and (raw or model == _LAB):
                return f"{name} colour in separate planes, which can't be read"
            if raw and page.subsampling not in (None, (1, 1)):
                return "uncompressed, subsampled YCBCR colour, which can't be read"
        if page.is_tiled:
            check_size(page.tilelength, page.tilewidth)
        if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked):
            return "fewer strips or tiles than its size needs"
        return None

    def decode(self, ids: bool, dtype: np.dtype) -> np.ndarray:
        """Grey or RGB with any alpha, to become `dtype`. `ids` are the values as stored."""
        page, white = self._page, (1 << self._page.bitspersample) - 1
        with library_faults("TIFF"):
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0].astype(self.dtype, copy=False)
            samples = np.moveaxis(planes, 0, -1).reshape(self.height, self.width, -1)
            colour, alpha = np.split(
                samples[..., : self._bands + bool(self._alpha)], [self._bands], 2
            )
            if ids and self._bands == 1:
                return colour
            if self.has_palette:
                # Some writers store 8-bit colours in the 16-bit table.
                table = page.colormap.T
                table = table.astype(np.uint8) if table.max() < 256 else table
                colour = with_depth(table, self.dtype)[colour[..., 0]]
        if self._model == _WHITE_IS_ZERO:
            colour = white - colour
        if white < 255 and not ids:
            colour = colour if self.has_palette else stretched(colour, white)
            alpha = stretched(alpha, white)
        if self._model == _CMYK or self._alpha == _PREMULTIPLIED:
            # At the result's depth, which gives Pillow's values for 8 bits.
            colour, alpha = with_depth(colour, dtype), with_depth(alpha, dtype)
            full, wide = np.iinfo(dtype).max, colour.astype(np.uint32)
            if self._model == _CMYK:
                wide = ((full - wide[..., :3]) * (full - wide[..., 3:]) + full // 2) // full
            else:
                wide = np.minimum(wide * full // np.maximum(alpha, 1), full) * (alpha > 0)
            colour = wide.astype(dtype)
        return np.concatenate([colour, alpha], axis=2)
