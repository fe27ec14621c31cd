"""One encoded image, and what is done to the samples of every format.

Faults raise `ValueError(reason)`.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.columns import cast
from jaxdata._core.fields import Size
from jaxdata._images.pixels import (
    DEPTHS,
    UINT8,
    UnfitError,
    library_faults,
    upright,
    with_channels,
    with_depth,
    without_alpha,
)

# 16-bit values below this keep at most 16 of the 256 levels.
_DARK = 1 << 12
_KEEP = 'pass dtype="{}" to from_images, or give the field that dtype in spec='


class ImageFile:
    """One image. This class reads it with Pillow; formats that need more have a subclass.

    Attributes:
        size: Height and width, once turned by `orientation`.
        exif: The EXIF data, if the file has any.
    """

    dtype: np.dtype = UINT8
    has_palette, orientation, exif = False, 1, b""

    def __init__(self, data: bytes, format: str) -> None:
        self.data, self.format = data, format
        self.size = self.read_header()

    def read_header(self) -> Size:
        """Set `channels` and whatever differs from the defaults. Returns the size as stored."""
        with self._pillow() as picture:
            self.exif, self.has_palette = picture.info.get("exif"), picture.mode in ("P", "PA")
            colours = 1 if picture.mode in ("1", "L", "LA") else 3
            self.channels = colours + picture.has_transparency_data
            return picture.size[::-1]

    def samples(self, channels: int, as_stored: bool) -> np.ndarray:
        """The pixels at the file's own depth, to be converted to `channels`.

        `as_stored` gives a palette's indices, and leaves samples of few bits unscaled.
        """
        with self._pillow() as picture:
            if not (as_stored and picture.mode in ("1", "P", "PA")):
                picture = picture.convert(("L", "LA", "RGB", "RGBA")[self.channels - 1])
            return np.atleast_3d(picture).astype(UINT8)

    def is_portable(self, channels: int, dtype: np.dtype, ids: bool) -> bool:
        """Whether TensorFlow decodes the file to the pixels that `decode` gives, unturned."""
        return False

    def decode(self, channels: int, dtype: np.dtype, ids: bool, **shortcuts: Any) -> np.ndarray:
        """The upright pixels, of shape (height, width, channels).

        Args:
            channels: From 1 to 4.
            dtype: A picture is scaled to uint8 or uint16. Any other takes the values as stored.
            ids: Whether the values are class ids, which are never scaled or mixed.
            **shortcuts: Ways to decode less, which only JPEG has.
        """
        if ids or dtype not in DEPTHS:
            # A palette that is read with three channels codes the classes by colour.
            samples = self.samples(channels, channels < 3 or not self.has_palette)
            pixels = _as_ids(samples, channels, dtype)
        else:
            pixels = _as_picture(self.samples(channels, False), channels, dtype)
        return upright(pixels, self.orientation)

    @contextlib.contextmanager
    def _pillow(self) -> Iterator[Any]:
        from PIL import Image

        name = self.format.upper()
        plugin = {"BIGTIFF": "TIFF", "PBM": "PPM"}.get(name, name)
        with library_faults(name), Image.open(io.BytesIO(self.data), formats=[plugin]) as picture:
            yield picture


def _as_ids(pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
    """The same numbers, in other channels and dtype."""
    colour = without_alpha(pixels)
    if channels < 3 == colour.shape[2]:
        if (colour != colour[..., :1]).any():
            raise UnfitError(
                "the mask is in colour, and one channel would merge its classes. Read it with 3 "
                "channels, and turn the colours into ids with map"
            )
        colour = colour[..., :1]
    kept = colour if channels % 2 else pixels
    values, changed = cast(kept, dtype)
    if changed.any():
        raise UnfitError(
            f"it holds the id {kept[changed].max()}, which does not fit {dtype}. Leave it out with "
            f"fields=, or {_KEEP.format(pixels.dtype)}"
        )
    return with_channels(values, channels)


def _as_picture(pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
    """Scaled to another depth and converted to other channels, unless that loses the picture."""
    if pixels.dtype not in DEPTHS:
        raise UnfitError(
            f"its {pixels.dtype} samples have no white to scale by. To keep the values, "
            f'{_KEEP.format(pixels.dtype)}; for class ids, pass kind="mask"'
        )
    colour = without_alpha(pixels)
    drops_alpha = channels % 2 and colour.shape != pixels.shape
    if drops_alpha and not any(map(np.ptp, colour.T)) and np.ptp(pixels[..., -1]):
        raise UnfitError(
            "it has one colour, and its picture is in the alpha channel, as with ink on a "
            "transparent ground. Pass channels=4 to from_images, or 4 channels in spec="
        )
    if pixels.itemsize > dtype.itemsize:
        # Not by the maximum, which one hot pixel sets.
        if 10 * np.count_nonzero(colour >= _DARK) < np.count_nonzero(colour):
            raise UnfitError(
                f"a 16-bit image whose values are below {_DARK:,} is nearly black as uint8, which "
                f"keeps the high byte. To keep the values, {_KEEP.format(pixels.dtype)}"
            )
        pixels = with_depth(pixels, dtype)  # grey is weighed at the lesser of the two depths
    return with_depth(with_channels(pixels, channels), dtype)
