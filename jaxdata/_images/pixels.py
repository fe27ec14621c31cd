"""What the image codecs share: limits, channel conversion, orientation and resizing."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.fields import Field
from jaxdata._images.kernels import resample

MAX_PIXELS = 1 << 28
MAX_SIDE = 500_000
_OPENCV_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))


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


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert among grey, grey with alpha, RGB and RGBA, with libpng's arithmetic."""
    have = pixels.shape[-1]
    if have == channels:
        return pixels
    colour = pixels[..., : 1 if have < 3 else 3]
    if have >= 3 > channels:
        weighted = colour @ np.array([[9797], [19234], [3737]], np.uint32)
        colour = (weighted + (16384 if pixels.dtype == np.uint16 else 0)) >> 15
    out = np.empty((*pixels.shape[:-1], channels), pixels.dtype)
    out[..., : 1 if channels < 3 else 3] = colour
    if channels % 2 == 0:
        out[..., -1] = pixels[..., -1] if have % 2 == 0 else np.iinfo(pixels.dtype).max
    return out


def with_depth(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert between 8 and 16 bits per sample."""
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(np.uint8) if dtype == np.uint8 else pixels * np.uint16(257)


def stretched(pixels: np.ndarray, white: int) -> np.ndarray:
    """Samples from 0 to `white`, over the whole range of their dtype."""
    full = np.iinfo(pixels.dtype).max
    return pixels if white == full else np.rint(pixels / white * full).astype(pixels.dtype)


def exif_orientation(exif: bytes) -> int:
    """The orientation tag, 1 to 8. Like image viewers, this ignores unreadable metadata."""
    from PIL import Image

    try:
        (tags := Image.Exif()).load(exif)
        return int(value) if (value := tags.get(0x0112, 1)) in range(1, 9) else 1
    except Exception:  # Pillow raises many kinds on damaged metadata
        return 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation == 1:
        return pixels
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])


def resize(
    array: np.ndarray,
    size: tuple[int, int],
    *,
    nearest: bool = False,
    method: str = "bilinear",
    antialias: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`tf.image.resize` of an HxW or HxWxC array, rounded to its dtype, in `out` or a new array."""
    if array.ndim not in (2, 3) or not array.size or array.dtype == object:
        raise ValueError(f"expected an image, got {array.dtype}{list(array.shape)}")
    if out is None:
        out = np.empty((*size, *array.shape[2:]), array.dtype)
    height, width = array.shape[:2]
    if (height, width) == tuple(size):
        out[...] = array
    elif nearest or array.dtype == bool:
        out[...] = array.take(_nearest(height, size[0]), 0).take(_nearest(width, size[1]), 1)
    elif method == "area" and _opencv_takes(array) and size[0] <= height and size[1] <= width:
        opencv().resize(array, size[::-1], dst=out, interpolation=opencv().INTER_AREA)
    elif method != "bilinear":
        _store(resample(np.atleast_3d(array), size, method, antialias), np.atleast_3d(out))
    elif antialias and (size[0] < height or size[1] < width):
        _antialiased(np.atleast_3d(array), np.atleast_3d(out))
    elif _opencv_takes(array):
        opencv().resize(array, size[::-1], dst=out)
    else:
        planes, target = np.atleast_3d(array), np.atleast_3d(out)
        for c in range(planes.shape[2]):
            _store(opencv().resize(planes[..., c].astype(np.float64), size[::-1]), target[..., c])
    return out


def has_plane(field: Field) -> bool:
    """Whether a picture has a height and width to resize. A mask may lack the channel axis."""
    return len(field.shape) >= (2 if field.kind == "mask" else 3)


def resized_shape(shape: tuple, size: tuple[int, int]) -> tuple:
    """The shape that `resize_frames` gives."""
    return tuple(size) if len(shape) == 2 else (*shape[:-3], *size, shape[-1])


def resize_frames(array: np.ndarray, size: tuple[int, int], nearest: bool) -> np.ndarray:
    """`resize` of an HxW array, or of each HxWxC image along the leading axes."""
    out = np.empty(resized_shape(array.shape, size), array.dtype)
    for at in np.ndindex(array.shape[:-3]):
        resize(array[at], size, nearest=nearest, out=out[at])
    return out


def mirror(array: np.ndarray) -> np.ndarray:
    """An image flipped left to right. NumPy would copy it three bytes at a time."""
    if _opencv_takes(array):
        return opencv().flip(array, 1).reshape(array.shape)
    return array[:, ::-1].copy()


def _opencv_takes(array: np.ndarray) -> bool:
    return array.dtype in _OPENCV_DTYPES and (array.ndim == 2 or array.shape[2] <= 4)


def _nearest(old: int, new: int) -> np.ndarray:
    # In float32, so that ties fall as they do in TensorFlow.
    centres = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(old) / np.float32(new))
    return np.minimum(centres.astype(np.intp), old - 1)


def _antialiased(array: np.ndarray, out: np.ndarray) -> None:
    from PIL import Image

    size, triangle = (out.shape[1], out.shape[0]), Image.Resampling.BILINEAR
    if array.dtype == np.uint8 and array.shape[2] == 3:
        out[...] = Image.fromarray(array).resize(size, triangle)
        return
    for c in range(array.shape[2]):
        plane = Image.fromarray(array[..., c].astype(np.float32))
        _store(np.asarray(plane.resize(size, triangle)), out[..., c])


def _store(values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype.kind in "iu":
        # A cubic overshoots at edges.
        values = np.rint(values).clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    out[...] = values
