"""What the image codecs share: limits, channel conversion, orientation and resizing."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.fields import PICTURES, Field, Size
from jaxdata._images.kernels import resample

MAX_PIXELS = 1 << 28
MAX_SIDE = 500_000
# Anticlockwise, for the orientations 1 to 8.
_QUARTER_TURNS = (0, 0, 2, 2, 1, 3, 3, 1)
#: The dtypes of pictures, whose values run from black to white.
DEPTHS = UINT8, UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
_OPENCV_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))


class UnfitError(ValueError):
    """A sound image that its field can't hold. The message gives the fix."""


@functools.cache
def opencv() -> Any:
    """OpenCV, imported on first use."""
    import cv2

    # Our threads take an image each, and OpenCV's pool would compete with them for the cores.
    chosen = "OPENCV_FOR_THREADS_NUM" in os.environ or cv2.getNumThreads() != cv2.getNumberOfCPUs()
    if not chosen:
        cv2.setNumThreads(1)
    return cv2


@contextlib.contextmanager
def library_faults(format: str) -> Iterator[None]:
    """Turn the many kinds of error that libraries raise on damaged files into ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the {format} image can't be decoded ({error})") from None


def holds_ids(field: Field) -> bool:
    """Whether a picture's values are class ids, which must not be scaled or blended."""
    return field.kind == "mask" or field.names is not None


def check_size(height: int, width: int) -> None:
    """Refuse a size that a header claims, before any memory is set aside for it."""
    if not height or not width:
        raise ValueError(f"the header gives an empty size, {height}x{width}")
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise ValueError(
            f"the image is {height}x{width}, over the limit of {MAX_PIXELS:,} pixels "
            f"and {MAX_SIDE:,} a side"
        )


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    """A view of the grey or RGB channels."""
    return pixels[..., : 1 if pixels.shape[-1] < 3 else 3]


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert among grey, grey with alpha, RGB and RGBA, with libpng's arithmetic."""
    have = pixels.shape[-1]
    if have == channels:
        return pixels
    colour = without_alpha(pixels)
    if have >= 3 > channels:
        weighted = colour @ np.array([[9797], [19234], [3737]], np.uint32)
        colour = (weighted + (16384 if pixels.dtype == UINT16 else 0)) >> 15
    out = np.empty((*pixels.shape[:-1], channels), pixels.dtype)
    for i in range(1 if channels < 3 else 3):  # one by one takes a third of the time
        out[..., i] = colour[..., i % colour.shape[-1]]
    if channels % 2 == 0:
        out[..., -1] = pixels[..., -1] if have % 2 == 0 else np.iinfo(pixels.dtype).max
    return out


def with_depth(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert between 8 and 16 bits per sample."""
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(UINT8) if dtype == UINT8 else pixels * np.uint16(257)


def stretched(pixels: np.ndarray, white: int) -> np.ndarray:
    """Samples from 0 to `white`, over the whole range of their dtype."""
    full = np.iinfo(pixels.dtype).max
    return pixels if white == full else np.rint(pixels / white * full).astype(pixels.dtype)


def exif_orientation(exif: bytes) -> int:
    """The orientation tag. Like image viewers, this ignores unreadable metadata."""
    from PIL import ExifTags, Image

    tags = Image.Exif()
    try:
        tags.load(exif)
        return int(tags[ExifTags.Base.Orientation])
    except Exception:  # Pillow raises many kinds on damaged metadata
        return 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation == 1:
        return pixels
    mirrored = pixels[:, ::-1] if orientation in (2, 4, 5, 7) else pixels
    return np.ascontiguousarray(np.rot90(mirrored, _QUARTER_TURNS[orientation - 1]))


def resize(
    array: np.ndarray,
    size: Size,
    *,
    nearest: bool = False,
    method: str = "bilinear",
    antialias: bool = False,
) -> np.ndarray:
    """`tf.image.resize` of an HxW or HxWxC array, rounded to its dtype, as a new array."""
    if array.ndim not in (2, 3) or not array.size or array.dtype == object:
        raise ValueError(f"expected an image, got {array.dtype}{list(array.shape)}")
    height, width = array.shape[:2]
    if (height, width) == size:
        return array.copy()
    if nearest or array.dtype == bool:
        return array.take(_nearest(height, size[0]), 0).take(_nearest(width, size[1]), 1)
    cv2, target = opencv(), size[::-1]
    if method == "area" and _opencv_takes(array) and size[0] <= height and size[1] <= width:
        values = cv2.resize(array, target, interpolation=cv2.INTER_AREA)
    elif method != "bilinear":
        values = resample(np.atleast_3d(array), size, method, antialias)
    elif antialias and (size[0] < height or size[1] < width):
        values = _antialiased(array, target)
    elif _opencv_takes(array):
        values = cv2.resize(array, target)
    else:
        values = np.dstack([cv2.resize(plane, target) for plane in _planes(array, np.float64)])
    if array.dtype.kind in "iu" and values.dtype != array.dtype:
        # A cubic overshoots at edges.
        values = np.rint(values).clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return np.ascontiguousarray(values, array.dtype).reshape(*size, *array.shape[2:])


def resize_into(out: np.ndarray, array: np.ndarray, how: dict[str, Any]) -> None:
    """`resize` to the size of `out`, and into it. `how` holds only options that are not default."""
    if not how and array.dtype == out.dtype and _opencv_takes(array):
        opencv().resize(array, out.shape[1::-1], out)
    else:
        out[...] = resize(array, out.shape[:2], **how)


def is_resizable(field: Field) -> bool:
    """Whether a field is pictures with a height and width. A mask may lack the channel axis."""
    return field.kind in PICTURES and len(field.shape) >= (2 if field.kind == "mask" else 3)


def resized_field(field: Field, size: Size | None) -> Field:
    """A field as it is read with `image_size=size`."""
    if size and is_resizable(field):
        return dataclasses.replace(field, shape=_resized_shape(field.shape, size))
    return field


def _resized_shape(shape: tuple, size: Size) -> tuple:
    """The shape that `resize_frames` gives."""
    return tuple(size) if len(shape) == 2 else (*shape[:-3], *size, shape[-1])


def resize_frames(array: np.ndarray, size: Size, nearest: bool) -> np.ndarray:
    """`resize` of an HxW array, or of each HxWxC image along the leading axes."""
    out = np.empty(_resized_shape(array.shape, size), array.dtype)
    for at in np.ndindex(array.shape[:-3]):
        out[at] = resize(array[at], size, nearest=nearest)
    return out


def central_box(height: int, width: int, narrow: float, wide: float) -> tuple[int, ...]:
    """Top, left, height and width of the largest whose width over its height is within a range."""
    h = max(1, min(height, round(width / narrow)))
    w = max(1, min(width, round(height * wide)))
    return (height - h) // 2, (width - w) // 2, h, w


def mirror(array: np.ndarray) -> None:
    """Flip a contiguous image left to right, in place. NumPy would copy three bytes at a time."""
    if _opencv_takes(array):
        opencv().flip(array, 1, array)
    else:
        array[...] = array[:, ::-1]


def _opencv_takes(array: np.ndarray) -> bool:
    return array.dtype in _OPENCV_DTYPES and (array.ndim == 2 or array.shape[2] <= 4)


def _nearest(old: int, new: int) -> np.ndarray:
    # In float32, so that ties fall as they do in TensorFlow.
    centres = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(old) / np.float32(new))
    return np.minimum(centres.astype(np.intp), old - 1)


def _planes(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.atleast_3d(array).transpose(2, 0, 1).astype(dtype, order="C")


def _antialiased(array: np.ndarray, width_height: tuple[int, int]) -> np.ndarray:
    from PIL import Image

    is_rgb = array.dtype == UINT8 and array.shape[2:] == (3,)
    pictures: Any = map(Image.fromarray, [array] if is_rgb else _planes(array, np.float32))
    return np.dstack([each.resize(width_height, Image.Resampling.BILINEAR) for each in pictures])
