"""`Dataset.cache(jpeg_quality=)`: images are encoded before the store, and decoded after it."""

from collections.abc import Callable, Sequence

import numpy as np
import simplejpeg

from jaxdata._core.errors import listing, log, whole_number
from jaxdata._core.fields import Batch, Field, join, object_array
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper, walk
from jaxdata._images import codec
from jaxdata._images.infer import MASK_NAME, MAX_IDS, count_levels

# Rows held as pixels at a time. Reads are sized by the encoded rows, which are far smaller.
_ROWS_AT_ONCE = 8


def cache_as_jpeg(view: View, quality: int, cache: Callable[[View], View]) -> View:
    """The rows of a view, with its images as they come back from JPEGs that `cache` keeps."""
    quality = whole_number("jpeg_quality", quality)
    if quality > 100:
        raise ValueError(f"jpeg_quality must be from 1 to 100, got {quality}.")
    images = _jpeg_fields(view)
    if not images:
        raise ValueError(
            "jpeg_quality needs a uint8 image field of 1 or 3 channels that is not a mask, nor "
            f"named like one; the fields are {view.describe_fields():.400}. Cache without it."
        )
    log.info("Caching %s as JPEG, and any other fields as they are.", listing(images))
    encoded = ToJpeg(view, images, quality)
    return View.of(FromJpeg(cache(View.of(encoded)), encoded))


def _jpeg_fields(view: View) -> list[str]:
    """Masks are often not declared, so whatever could be one keeps its pixels."""
    # Those that a mapped transform was given in `masks=`.
    masks = {name for part in walk(view) for name in getattr(part.source, "nearest", ())}
    images = [
        name
        for name, field in view.spec.items()
        if field.kind == "image" and field.dtype == np.uint8 and field.shape[2:] in ((1,), (3,))
        if not (field.names or name in masks or MASK_NAME.search(name))
    ]
    images = [name for name in images if view.spec[name].shape[2] == 3] or images
    rows = evenly_spaced(len(view), 4)
    if len(images) < 2 or not len(rows):
        return images
    sample = view.select(images).read(rows, ANY_SHAPE)
    return [name for name in images if max(map(count_levels, sample[name])) > MAX_IDS] or images


class ToJpeg(Wrapper):
    """Some images as the bytes of JPEG files."""

    def __init__(self, view: View, images: list[str], quality: int) -> None:
        super().__init__(view)
        self.spec = {**view.spec, **dict.fromkeys(images, Field((), bytes))}
        self.made_from = {name: name for name in images}
        self.marks, self._quality = ("jpeg", quality, images), quality

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        parts = []
        for some in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
            batch = super().read(some, fields)
            for name in filter(self.changes, fields):
                batch[name] = object_array([*map(self._encode, some, batch[name])])
            parts.append(batch)
        return join(parts)

    def _encode(self, row: int, pixels: np.ndarray) -> bytes:
        if not pixels.size or max(pixels.shape) > 65_500:
            raise self.locate(row).error(
                f"a JPEG has sides of 1 to 65,500, not {pixels.shape[0]}x{pixels.shape[1]}. "
                "Resize it first, or cache without jpeg_quality."
            )
        # Chroma is at half size, as in most photographs.
        colours = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        pixels = np.ascontiguousarray(pixels)
        return simplejpeg.encode_jpeg(pixels, self._quality, *colours, fastdct=False)


class FromJpeg(Wrapper):
    """The images of `ToJpeg`, decoded as they are read. Crops get them encoded, as from files."""

    def __init__(self, cached: View, encoded: ToJpeg) -> None:
        super().__init__(cached)
        self.spec, self.made_from = encoded.view.spec, encoded.made_from

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        locate = self.locator(rows, "its cached JPEG")
        # Asked for encoded images, a cache would go back to the original files for the masks.
        borrowed = tuple(name for name in decoding.borrowed if not self.changes(name))
        batch = super().read(rows, fields, Decoding(borrowed=borrowed))
        for name in filter(self.changes, fields):
            field = self.spec[name]
            batch[name] = codec.decode_column(batch[name], field, decoding=decoding, locate=locate)
        return batch
