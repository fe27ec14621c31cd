"""`Dataset.cache(jpeg_quality=)`: images are encoded before the store, and decoded after it."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxdata._core.errors import Location, listing, log, whole_number
from jaxdata._core.fields import Batch, Field, Spec, object_array
from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper
from jaxdata._images import codec, jpeg
from jaxdata._images.masks import is_mask_name
from jaxdata._images.pixels import holds_ids

# Rows held as pixels at a time. Reads are sized by the encoded rows, which are far smaller.
_ROWS_AT_ONCE = 8
_MAX_IDS = 64


def cache_as_jpeg(view: View, quality: int, cache: Callable[[View], View]) -> View:
    """The rows of a view, with its images as they come back from JPEGs that `cache` keeps."""
    quality = whole_number("jpeg_quality", quality)
    if quality > 100:
        raise ValueError(f"jpeg_quality must be from 1 to 100, got {quality}.")
    images = _jpeg_fields(view)
    if not images:
        fields = ", ".join(f"{name}: {field}" for name, field in view.spec.items())
        raise ValueError(
            "jpeg_quality needs a uint8 image field of 1 or 3 channels that is not a mask, nor "
            f"named like one; the fields are {fields:.400}. Cache without it."
        )
    if others := [
        n for n, f in view.spec.items() if f.kind in ("image", "video") and n not in images
    ]:
        log.info("Caching %s as JPEG, and %s as pixels.", listing(images), listing(others))
    return View.of(FromJpeg(cache(View.of(ToJpeg(view, images, quality))), images))


def _jpeg_fields(view: View) -> Spec:
    """Masks are often not declared, so whatever could be one keeps its pixels."""
    masks = set(_named_masks(view))
    images = {
        name: field
        for name, field in view.spec.items()
        if field.kind == "image" and field.dtype == np.uint8 and field.shape[2:] in ((1,), (3,))
        if not (holds_ids(field) or name in masks or is_mask_name(name))
    }
    images = {name: field for name, field in images.items() if field.shape[2] == 3} or images
    if len(images) < 2 or not len(view.rows):
        return images
    sample_view = view.take(evenly_spaced(len(view.rows), 4), list(images))
    sample = sample_view.read(range(len(sample_view.rows)), ANY_SHAPE)
    levels = {name: max(len(np.unique(image)) for image in sample[name]) for name in images}
    return {name: field for name, field in images.items() if levels[name] > _MAX_IDS} or images


def _named_masks(view: View) -> Iterator[str]:
    """The fields that a mapped transform was given in `masks=`."""
    yield from getattr(view.source, "nearest", ())
    if isinstance(view.source, Wrapper):
        for inner in view.source.inputs(view.rows, view.fields):
            yield from _named_masks(inner)


class ToJpeg(Wrapper):
    """Some images as the bytes of JPEG files."""

    def __init__(self, view: View, images: Spec, quality: int) -> None:
        super().__init__(view)
        self._images, self._quality = images, quality
        self.spec = {**view.spec, **dict.fromkeys(images, Field((), bytes))}

    def changes(self, field: str) -> bool:
        return field in self._images

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.view.fingerprint(), "jpeg", self._quality, list(self._images))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        starts = range(0, len(rows) or 1, _ROWS_AT_ONCE)
        parts = [self._encode(rows[at : at + _ROWS_AT_ONCE], fields) for at in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in fields}

    def _encode(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        batch = super().read(rows, fields)
        for name in filter(self.changes, fields):
            files = []
            for row, pixels in zip(rows.tolist(), batch[name], strict=True):
                try:
                    files.append(jpeg.encode(pixels, self._quality))
                except ValueError as error:
                    fix = "Resize it first, or cache without jpeg_quality."
                    raise self.locate(row).within(repr(name)).error(f"{error}. {fix}") from None
            batch[name] = object_array(files)
        return batch


class FromJpeg(Wrapper):
    """The images of `ToJpeg`, decoded as they are read. Crops get them encoded, as from files."""

    def __init__(self, view: View, images: Spec) -> None:
        super().__init__(view)
        self._images = images
        self.spec = {**view.spec, **images}

    def changes(self, field: str) -> bool:
        return field in self._images

    def check_batchable(self, fields: Sequence[str]) -> None:
        """Every image was held to the spec as it was stored."""

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Asked for encoded images, a cache would go back to the original files for the masks.
        borrowed = tuple(name for name in decoding.borrowed if not self.changes(name))
        batch = super().read(rows, fields, Decoding(borrowed=borrowed))
        for name in filter(self.changes, fields):
            locate = functools.partial(self._place, rows, name)
            batch[name] = codec.decode_column(
                batch[name].tolist(), self.spec[name], decoding=decoding, locate=locate
            )
        return batch

    def _place(self, rows: np.ndarray, name: str, i: int) -> Location:
        return self.locate(int(rows[i])).within(f"the cached JPEG of {name!r}")
