"""Encoded images to pixels equal to TensorFlow's, one at a time or a column at a time.

The format is told by content. Faults raise `ValueError(reason)`, or `DataError` where the
caller says how to name the record.
"""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import simplejpeg

from jaxdata._core.errors import DataError, Locate, Location
from jaxdata._core.fields import Field, Size, fits, object_array
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images import jpeg, netpbm, png
from jaxdata._images.file import ImageFile
from jaxdata._images.pixels import (
    DEPTHS,
    UINT8,
    UnfitError,
    check_size,
    exif_orientation,
    holds_ids,
    resize,
    resize_into,
)
from jaxdata._images.tiff import Tiff

# How the files of each format start.
_FORMAT = re.compile(
    rb"(?s)(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<gif>GIF8[79]a)"
    rb"|(?P<bmp>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<tiff>II\*\0|MM\0\*)|(?P<bigtiff>II\+\0\x08\0|MM\0\+\0\x08)|(?P<avif>.{4}ftypavi[fs])"
    rb"|(?P<ppm>%b)|(?P<pbm>P[14]\s+[#\d])" % netpbm.HEADER
)
_READERS = {"jpeg": jpeg.Jpeg, "png": png.Png, "tiff": Tiff, "bigtiff": Tiff, "ppm": netpbm.Netpbm}


class FastSize(tuple[int, int]):
    """A height and width to resize to, for which a JPEG may be decoded at a reduced scale."""


def sniff(data: bytes) -> str | None:
    """The image format that these bytes start like, if any."""
    match = _FORMAT.match(data)
    return match.lastgroup if match else None


def open_image(data: bytes, exif: bool = False) -> ImageFile:
    """Read an image's header. With `exif`, it will be turned by its EXIF orientation."""
    if not data:
        raise ValueError("the image is empty (0 bytes)")
    format = sniff(data)
    if format is None:
        raise ValueError(
            "not a JPEG, PNG, BMP, GIF, WebP, TIFF, AVIF, PGM or PPM image; "
            f"it starts {data[:16]!r}"
        )
    file = _READERS.get(format, ImageFile)(data, format)
    check_size(*file.size)
    if exif and file.exif:
        file.orientation = exif_orientation(file.exif)
    if file.orientation not in range(1, 9):
        file.orientation = 1
    if file.orientation > 4:
        file.size = file.size[::-1]
    return file


def encode_png(array: np.ndarray) -> bytes:
    """A lossless file that `decode` turns back into `array`."""
    pixels = np.atleast_3d(array)
    if pixels.dtype == np.float32 and pixels.shape[2:] == (1,):
        pixels = np.ascontiguousarray(pixels).view(np.uint8)
    if pixels.ndim != 3 or pixels.dtype not in DEPTHS or not 0 < pixels.shape[2] < 5:
        raise ValueError(
            "a PNG holds 1 to 4 channels of uint8 or uint16, or one of float32, "
            f"not {array.dtype}{list(array.shape)}"
        )
    check_size(*pixels.shape[:2])
    return png.encode(pixels)


class Encoded:
    """An image not decoded yet, for readers that copy its bytes or need only part of it.

    The arguments are those of `decode_column`.
    """

    def __init__(
        self, data: bytes, field: Field, exif: bool, place: Callable[[], Location], inferred: str
    ) -> None:
        self.data, self._place, self._ids = data, place, holds_ids(field)
        try:
            self._file = file = open_image(data, exif)
        except ValueError as error:
            raise self._fault(error) from None
        channels = field.shape[-1] or (1 if self._ids and file.has_palette else file.channels)
        #: The shape and dtype that `decode` gives.
        self.shape, self.dtype = (*file.size, channels), field.dtype
        if inferred and (file.channels > 2 >= channels or not np.can_cast(file.dtype, field.dtype)):
            dtype = np.result_type(file.dtype, field.dtype)
            raise place().error(
                f"the image has {file.channels} channels of {file.dtype}, unlike the sampled ones. "
                f"Pass spec={{{inferred!r}: jaxdata.Field((None, None, "
                f'{max(file.channels, channels)}), "{dtype}", kind="image")}}.'
            )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def portable(self) -> bool:
        """Whether TensorFlow would decode `data` to the same pixels."""
        file, channels = self._file, self.shape[2]
        plain = file.orientation == 1 and channels != 2
        return plain and file.is_portable(channels, self.dtype, self._ids)

    def decode(self, **shortcuts: Any) -> np.ndarray:
        """The pixels. A JPEG may give only its upper `rows`, or `at_least` some size."""
        try:
            return self._file.decode(self.shape[2], self.dtype, self._ids, **shortcuts)
        except ValueError as error:
            raise self._fault(error) from None

    def _fault(self, error: ValueError) -> DataError:
        advice = "" if isinstance(error, UnfitError) else " Replace or remove this image."
        return self._place().error(f"{error}.{advice}")


class _PlainJpeg(Encoded):
    """A JPEG with a plain header, read as RGB. Whatever is unusual is left to `general(index)`."""

    dtype, portable = UINT8, True

    def __init__(self, header: re.Match, general: Callable[[int], Encoded], index: int) -> None:
        self.data, self._at = header.string, header.start(1)
        self._general, self._index = general, index
        self.shape = (*struct.unpack(">HH", header[1]), 3)  # type: ignore[assignment]

    def decode(self, rows: int = 0, at_least: Any = None) -> np.ndarray:  # type: ignore[override]
        data = jpeg.shortened(self.data, self._at, rows or self.shape[0])
        if not at_least and data.endswith(jpeg.END):
            if data is self.data:
                try:
                    return simplejpeg.decode_jpeg(data, "RGB", True)[: rows or None]
                except ValueError:
                    pass
            # A shortened file draws a warning, after which only a buffer holds the pixels.
            elif not jpeg.decode_into(data, pixels := np.empty(self.shape, UINT8)):
                return pixels[:rows]
        return self._general(self._index).decode(rows=rows, at_least=at_least)


def decode_column(
    values: Sequence[bytes] | np.ndarray,
    field: Field,
    *,
    size: Size | None = None,
    decoding: Decoding = STRICT,
    locate: Locate,
    exif: bool = False,
    inferred: str = "",
) -> np.ndarray:
    """One column of a batch.

    Args:
        values: The encoded images.
        field: The result, so its shape starts with `size` if there is one.
        size: Height and width to resize to; masks take the nearest pixel. See also `FastSize`.
        decoding: Without `strict_shapes`, other sizes than the field's give an object array.
            Without `decode_images` it gives `Encoded` objects unless there is a `size`.
        locate: Names the place of the i-th value.
        exif: Whether to turn images upright.
        inferred: The field's name, if a sample chose its channels and dtype. An image whose
            colour or depth they can't hold then raises.
    """

    def general(i: int) -> Encoded:
        return Encoded(values[i], field, exif, functools.partial(locate, i), inferred)

    def encoded(i: int) -> Encoded:
        header = is_rgb and jpeg.PLAIN_HEADER.match(values[i])
        return _PlainJpeg(header, general, i) if header else general(i)

    count, is_rgb = len(values), field.shape[-1] == 3 and field.dtype == UINT8
    how: Any = {"nearest": True} if holds_ids(field) else {}
    if not decoding.decode_images and size is None:
        return object_array([*map(encoded, range(count))])
    shape: Any = field.shape
    small = png.decode_small(values, shape[-1]) if count and field.dtype == UINT8 else None
    if small is not None and small.shape[1:] == shape:
        return small
    column = np.empty(count, object) if None in shape else np.empty((count, *shape), field.dtype)
    at_least = size if isinstance(size, FastSize) and not how else None
    for i in range(count):
        pixels = encoded(i).decode(at_least=at_least) if small is None else small[i]
        if size and column.ndim > 1:
            resize_into(column[i], pixels, how)
            continue
        if size:
            pixels = resize(pixels, size, **how)
        if pixels.shape != column.shape[1:] and not fits(pixels.shape, shape):
            if decoding.strict_shapes:
                raise locate(i).error(
                    f"the image is {pixels.shape[0]}x{pixels.shape[1]}, but the others are "
                    f"{shape[0] or '?'}x{shape[1] or '?'}. Pass image_size=(height, width) to "
                    "resize them all."
                )
            if column.dtype != object:
                column = object_array(column)
        column[i] = pixels
    return column
