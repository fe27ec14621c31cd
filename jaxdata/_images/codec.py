"""Encoded images to pixels equal to TensorFlow's, one at a time or a column at a time.

The format is told by content. Faults raise `ValueError(reason)`, or `DataError` where the
caller says how to name the record.
"""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import Field, fits, object_array
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images import png
from jaxdata._images.file import FLOAT32, UINT8, UINT16, ImageFile, UnfitError, sniff
from jaxdata._images.pixels import check_size, holds_ids, resize

__all__ = ["Encoded", "decode", "decode_column", "encode_png", "header", "resize", "sniff"]

# Small PNGs are decoded together up to this many pixels, counting the row between them.
_PIXELS_TOGETHER = 1 << 18


#: Told the place of an image and what decoding it lost.
Warn = Callable[[Location, str], None]


class FastSize(tuple[int, int]):
    """A height and width to resize to, for which a JPEG may be decoded at a reduced scale."""


def header(data: bytes, *, exif: bool = False) -> tuple[int, int, int, np.dtype]:
    """Height, width, channels and dtype, without decoding."""
    file = ImageFile(data, exif)
    return *file.size, file.channels, file.dtype


def decode(
    data: bytes, channels: int | None = None, dtype: Any = np.uint8, *, exif: bool = False
) -> np.ndarray:
    """HxWxC pixels. float32 is TFDS's kind: one channel, stored as the four bytes of RGBA."""
    return ImageFile(data, exif).decode(channels, np.dtype(dtype))


def encode_png(array: np.ndarray) -> bytes:
    """A lossless file that `decode` turns back into `array`."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype == FLOAT32 and pixels.shape[2:] == (1,):
        pixels = np.ascontiguousarray(pixels).view(np.uint8)
    if pixels.ndim != 3 or pixels.dtype not in (UINT8, UINT16) or not 0 < pixels.shape[2] < 5:
        raise ValueError(
            "a PNG holds 1 to 4 channels of uint8 or uint16, or one of float32, "
            f"not {array.dtype}{list(array.shape)}"
        )
    check_size(*pixels.shape[:2])
    return png.encode(pixels)


def _fault(place: Location, error: ValueError) -> DataError:
    advice = "" if isinstance(error, UnfitError) else " Replace or remove this image."
    return place.error(f"{error}.{advice}")


def _warn_by_file(place: Location, loss: str) -> None:
    # Without the record, so that Python shows it once for a shard.
    warnings.warn(f"{place.path or place}: {loss}", stacklevel=2)


class Encoded:
    """An image not decoded yet, for readers that copy its bytes or need only part of it."""

    def __init__(
        self,
        data: bytes,
        field: Field,
        exif: bool,
        place: Callable[[], Location],
        warn: Warn = _warn_by_file,
    ) -> None:
        self.data, self._field, self._place, self._warn = data, field, place, warn
        self._ids = holds_ids(field)
        try:
            self._file = ImageFile(data, exif)
        except ValueError as error:
            raise _fault(place(), error) from None
        channels = self._file.mask_channels() if self._ids else self._file.channels
        #: The shape that `decode` gives.
        self.shape = (*self._file.size, field.shape[-1] or channels)

    @property
    def portable(self) -> bool:
        """Whether TensorFlow would decode `data` to the same pixels."""
        file, channels = self._file, self.shape[2]
        if file.orientation != 1:
            return False
        dtype = self._field.dtype
        if file.format == "jpeg":
            scaled = self._ids and dtype != UINT8
            return not scaled and (channels == 3 or (channels == 1 and file.jpeg.components < 4))
        plain = file.is_plain_png(channels, dtype, True) if self._ids else file.format == "png"
        return plain and channels != 2 and (channels != 4 or file.png.bits >= 8)

    def decode(self, rows: int | None = None) -> np.ndarray:
        """The pixels, or only their first `rows` rows."""
        try:
            pixels = self._file.decode(self._field.shape[-1], self._field.dtype, rows, self._ids)
        except ValueError as error:
            raise _fault(self._place(), error) from None
        for loss in self._file.losses:
            self._warn(self._place(), loss)
        return pixels[:rows]


def decode_column(
    values: Sequence[bytes],
    field: Field,
    *,
    size: tuple[int, int] | None = None,
    decoding: Decoding = STRICT,
    locate: Callable[[int], Location],
    exif: bool = False,
    warn: Warn = _warn_by_file,
    inferred: str = "",
) -> np.ndarray:
    """One column of a batch.

    Args:
        values: The encoded images. Each is asked for once, unless it is faulty.
        field: The result, so its shape starts with `size` if there is one.
        size: Height and width to resize to; masks take the nearest pixel. See also `FastSize`.
        decoding: Without `strict_shapes`, other sizes than the field's give an object array.
            Without `decode_images` it gives `Encoded` objects unless there is a `size`.
        locate: Names the place of `values[i]`.
        exif: Whether to turn images upright.
        warn: Told of each image that loses something in decoding.
        inferred: The field's name, if a sample chose its channels and dtype. An image whose
            colour or depth they can't hold then raises.
    """
    for i in range(len(values) if inferred else 0):
        with contextlib.suppress(ValueError):
            _, _, has, dtype = header(values[i])
            if has > 2 >= (field.shape[-1] or 3) or dtype.itemsize > field.dtype.itemsize:
                wider = f'(None, None, {has}), "{np.result_type(dtype, field.dtype)}", kind="image"'
                raise locate(i).error(
                    f"the image has {has} channels of {dtype}, unlike the sampled ones. "
                    f"Pass spec={{{inferred!r}: jaxdata.Field({wider})}}."
                )
    if not decoding.decode_images and size is None:
        return object_array(
            [
                Encoded(values[i], field, exif, functools.partial(locate, i), warn)
                for i in range(len(values))
            ]
        )
    column = _Column(len(values), field, size, decoding.strict_shapes, locate, exif, warn)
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
        warn: Warn,
    ) -> None:
        self._field, self._size, self._strict = field, size, strict
        self._locate, self._exif, self._warn = locate, exif, warn
        self._ids = holds_ids(field)
        self._at_least = size if isinstance(size, FastSize) else None
        shape: Any = field.shape
        self._dense = None not in shape
        self._out = (
            np.empty((count, *shape), field.dtype) if self._dense else np.empty(count, object)
        )
        self._odd: dict[int, np.ndarray] = {}

    def add(self, slot: int, data: bytes) -> None:
        field = self._field
        try:
            file = ImageFile(data, self._exif)
            pixels = file.decode(field.shape[-1], field.dtype, None, self._ids, self._at_least)
            self._put(slot, pixels)
        except ValueError as error:
            raise _fault(self._locate(slot), error) from None
        for loss in file.losses:
            self._warn(self._locate(slot), loss)

    def add_alike(self, slots: list[int], files: list[bytes]) -> None:
        field = self._field
        # After a fault, going one by one finds the image to name.
        with contextlib.suppress(ValueError):
            first = ImageFile(files[0], self._exif)
            run = _PIXELS_TOGETHER // ((first.png.height + 1) * first.png.width)
            plain = first.is_plain_png(field.shape[-1], field.dtype, self._ids)
            if plain and first.png.is_small and first.orientation == 1:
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
            pixels = resize(pixels, self._size, nearest=self._ids, out=out)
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
        return object_array([self._odd.get(slot, pixels) for slot, pixels in enumerate(self._out)])
