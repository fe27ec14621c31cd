"""Encoded images to pixels equal to TensorFlow's, one at a time or a column at a time.

The format is told by content. Faults raise `ValueError(reason)`, or `DataError` where the
caller says how to name the record.
"""

import collections
import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import Field, fits, objects
from jaxdata._core.source import STRICT, Decoding
from jaxdata._formats.image import jpeg, png
from jaxdata._formats.image.pixels import (
    check_size,
    exif_orientation,
    resize,
    upright,
    with_channels,
    with_depth,
)

__all__ = ["Encoded", "decode", "decode_column", "encode_png", "header", "resize", "sniff"]

_UINT8, _UINT16, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32)
_BMP_HEADER_SIZES = frozenset(n.to_bytes(4, "little") for n in (12, 40, 52, 56, 64, 108, 124))
# Small PNGs are decoded together up to this many pixels, counting the row between them.
_PIXELS_TOGETHER = 1 << 18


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
    if data.startswith((b"II*\0", b"MM\0*")):
        return "tiff"
    if data[4:12] in (b"ftypavif", b"ftypavis"):
        return "avif"
    return None


def header(data: bytes, *, exif: bool = False) -> tuple[int, int, int, np.dtype]:
    """Height, width, channels and dtype, without decoding."""
    file = _File(data, exif)
    return *file.size, file.channels, file.dtype


def decode(
    data: bytes, channels: int | None = None, dtype: Any = np.uint8, *, exif: bool = False
) -> np.ndarray:
    """HxWxC pixels. float32 is TFDS's kind: one channel, stored as the four bytes of RGBA."""
    return _File(data, exif).decode(channels, np.dtype(dtype))


def encode_png(array: np.ndarray) -> bytes:
    """A lossless file that `decode` turns back into `array`."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype == _FLOAT32 and pixels.shape[2:] == (1,):
        pixels = np.ascontiguousarray(pixels).view(np.uint8)
    if pixels.ndim != 3 or pixels.dtype not in (_UINT8, _UINT16) or not 0 < pixels.shape[2] < 5:
        raise ValueError(
            "a PNG holds 1 to 4 channels of uint8 or uint16, or one of float32, "
            f"not {array.dtype}{list(array.shape)}"
        )
    check_size(*pixels.shape[:2])
    return png.encode(pixels)


class _File:
    """One image whose header has been read."""

    def __init__(self, data: bytes, exif: bool) -> None:
        self.data, self.format = data, sniff(data)
        self.dtype: np.dtype = _UINT8
        if self.format == "jpeg":
            self.jpeg = jpeg.parse(data)
            height, width, metadata = self.jpeg.height, self.jpeg.width, self.jpeg.exif
            self.channels = min(self.jpeg.components, 3)
        elif self.format == "png":
            self.png = png.parse(data)
            height, width, self.channels = self.png.height, self.png.width, self.png.channels
            metadata = self.png.chunks.get(b"eXIf", b"")
            self.dtype = _UINT16 if self.png.bits == 16 else _UINT8
        elif self.format is not None:
            with self._pillow() as picture:
                (width, height), mode = picture.size, picture.mode
                metadata, alpha = picture.info.get("exif", b""), picture.has_transparency_data
            check_size(height, width)
            if mode in ("I", "F"):
                raise ValueError("the image has 32-bit or signed samples, not 8 or 16 bits")
            self.channels = (1 if mode in ("1", "L", "LA") or "I;16" in mode else 3) + alpha
            self.dtype = _UINT16 if "I;16" in mode else _UINT8
        elif data:
            raise ValueError(
                f"not a JPEG, PNG, BMP, GIF, WebP, TIFF or AVIF image; it starts {data[:16]!r}"
            )
        else:
            raise ValueError("the image is empty (0 bytes)")
        self.orientation = exif_orientation(metadata) if exif and metadata else 1
        self.size = (width, height) if self.orientation > 4 else (height, width)

    def decode(self, channels: int | None, dtype: np.dtype, rows: int | None = None) -> np.ndarray:
        """The pixels; at least the first `rows` rows, if given."""
        if self.format == "png":
            pixels = self.decode_like([self.data], channels, dtype)[0]
        elif dtype not in (_UINT8, _UINT16) or channels not in (None, 1, 2, 3, 4):
            raise ValueError(f"a {self.format} image can't give {channels} channels of {dtype}")
        elif self.format == "jpeg":
            rows = rows if self.orientation == 1 else None
            pixels = jpeg.decode(self.data, self.jpeg, channels, rows)
            if dtype == _UINT16:
                pixels = pixels * np.uint16(256)  # TensorFlow scales PNG by 257, but not JPEG
        else:
            with self._pillow() as picture:
                if self.dtype == _UINT8:
                    picture = picture.convert(("L", "LA", "RGB", "RGBA")[self.channels - 1])
                pixels = np.atleast_3d(np.array(picture, self.dtype))
            pixels = with_depth(with_channels(pixels, channels or self.channels), dtype)
        return upright(pixels, self.orientation)

    def decode_like(self, files: list[bytes], channels: int | None, dtype: np.dtype) -> np.ndarray:
        """PNGs that share this one's preamble."""
        if dtype == _FLOAT32 and channels in (None, 1) and self.channels == 4:
            return np.ascontiguousarray(png.decode(files, self.png, 4, _UINT8)).view(_FLOAT32)
        if dtype not in (_UINT8, _UINT16) or channels not in (None, 1, 2, 3, 4):
            raise ValueError(f"this PNG can't give {channels or self.channels} channels of {dtype}")
        return png.decode(files, self.png, channels, dtype)

    @contextlib.contextmanager
    def _pillow(self) -> Iterator[Any]:
        from PIL import Image

        name = str(self.format).upper()
        try:
            with Image.open(io.BytesIO(self.data), formats=[name]) as picture:
                yield picture
        except MemoryError:
            raise
        except Image.UnidentifiedImageError:
            raise ValueError(f"the {name} image is damaged or of an unsupported kind") from None
        except Exception as error:  # Pillow's readers raise many kinds on damaged files
            raise ValueError(f"the {name} image can't be decoded ({error})") from None


def _fault(place: Location, error: ValueError) -> DataError:
    return place.error(f"{error}. Replace or remove this image.")


class Encoded:
    """An image not decoded yet, for readers that copy its bytes or need only part of it."""

    def __init__(
        self, data: bytes, field: Field, exif: bool, place: Callable[[], Location]
    ) -> None:
        self.data, self._field, self._place = data, field, place
        try:
            self._file = _File(data, exif)
        except ValueError as error:
            raise _fault(place(), error) from None
        #: The shape that `decode` gives.
        self.shape = (*self._file.size, field.shape[-1] or self._file.channels)

    @property
    def portable(self) -> bool:
        """Whether TensorFlow would decode `data` to the same pixels."""
        file, channels = self._file, self.shape[2]
        if file.orientation != 1:
            return False
        if file.format == "jpeg":
            return channels == 3 or (channels == 1 and file.jpeg.components < 4)
        return file.format == "png" and channels != 2 and (channels != 4 or file.png.bits >= 8)

    def decode(self, rows: int | None = None) -> np.ndarray:
        """The pixels, or only their first `rows` rows."""
        try:
            return self._file.decode(self._field.shape[-1], self._field.dtype, rows)[:rows]
        except ValueError as error:
            raise _fault(self._place(), error) from None


def decode_column(
    values: Sequence[bytes],
    field: Field,
    *,
    size: tuple[int, int] | None = None,
    decoding: Decoding = STRICT,
    locate: Callable[[int], Location],
    exif: bool = False,
) -> np.ndarray:
    """One column of a batch.

    Args:
        values: The encoded images. Each is asked for once, unless it is faulty.
        field: The result, so its shape starts with `size` if there is one.
        size: Height and width to resize to; masks take the nearest pixel.
        decoding: Without `strict_shapes`, other sizes than the field's give an object array.
            Without `decode_images` it gives `Encoded` objects unless there is a `size`.
        locate: Names the place of `values[i]`.
        exif: Whether to turn images upright.
    """
    if not decoding.decode_images and size is None:
        return objects(
            [
                Encoded(values[i], field, exif, functools.partial(locate, i))
                for i in range(len(values))
            ]
        )
    column = _Column(len(values), field, size, decoding.strict_shapes, locate, exif)
    alike: dict[tuple, dict[int, bytes]] = collections.defaultdict(dict)
    for i in range(len(values)):
        data = values[i]
        if len(data) < 32768 and data.startswith(png.SIGNATURE):
            try:
                alike[png.preamble(data)][i] = data
            except ValueError as error:
                raise _fault(locate(i), error) from None
        else:
            column.add(i, data)
    for group in alike.values():
        column.add_alike(list(group), list(group.values()))
    return column.finish()


class _Column:
    """A column being decoded: one array where sizes allow, and the other images beside it."""

    def __init__(
        self,
        count: int,
        field: Field,
        size: tuple[int, int] | None,
        strict: bool,
        locate: Callable[[int], Location],
        exif: bool,
    ) -> None:
        self._field, self._size, self._strict = field, size, strict
        self._locate, self._exif = locate, exif
        shape: Any = field.shape
        self._dense = None not in shape
        self._out = (
            np.empty((count, *shape), field.dtype) if self._dense else np.empty(count, object)
        )
        self._odd: dict[int, np.ndarray] = {}

    def add(self, slot: int, data: bytes) -> None:
        field = self._field
        try:
            file = _File(data, self._exif)
            self._put(slot, file.decode(field.shape[-1], field.dtype))
        except ValueError as error:
            raise _fault(self._locate(slot), error) from None

    def add_alike(self, slots: list[int], files: list[bytes]) -> None:
        field = self._field
        # After a fault, going one by one finds the image to name.
        with contextlib.suppress(ValueError):
            first = _File(files[0], self._exif)
            run = _PIXELS_TOGETHER // ((first.png.height + 1) * first.png.width)
            if first.png.is_small and first.orientation == 1:
                for at in range(0, len(files), run):
                    images = first.decode_like(files[at : at + run], field.shape[-1], field.dtype)
                    if images.shape[1:] == field.shape:
                        self._out[slots[at : at + run]] = images
                    else:
                        for slot, pixels in zip(slots[at : at + run], images, strict=True):
                            self._put(slot, pixels.copy())
                return
        for slot, data in zip(slots, files, strict=True):
            self.add(slot, data)

    def _put(self, slot: int, pixels: np.ndarray) -> None:
        field = self._field
        if self._size is not None:
            out = self._out[slot] if self._dense else None
            pixels = resize(pixels, self._size, nearest=field.kind == "mask", out=out)
            if self._dense:
                return
        if fits(pixels.shape, field.shape):
            self._out[slot] = pixels
        elif self._strict:
            want = "x".join("?" if n is None else str(n) for n in field.shape[:2])
            raise self._locate(slot).error(
                f"the image is {pixels.shape[0]}x{pixels.shape[1]}, but "
                f"the others are {want}. Pass image_size=(height, width) to resize them all."
            )
        else:
            self._odd[slot] = pixels

    def finish(self) -> np.ndarray:
        if not self._odd:
            return self._out
        return objects([self._odd.get(slot, pixels) for slot, pixels in enumerate(self._out)])
