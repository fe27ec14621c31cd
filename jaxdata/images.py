"""Image transforms that run on the host, one example at a time.

    train.stream(256, transform=images.random_resized_crop(224, flip=True))
    test.map(images.center_crop(224, resize=256))

A stack of frames, (frames, height, width, channels), gets one crop for all.
Results keep their dtype, and don't depend on whether the dataset is cached.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxdata._core.errors import height_width, listing, unknown, whole_number
from jaxdata._core.fields import Example, Spec
from jaxdata._formats.image import pixels as _pixels
from jaxdata._formats.image.codec import Encoded
from jaxdata._formats.image.encoded_sequence import EncodedSequence

__all__ = ["center_crop", "random_resized_crop", "resize"]

_Size = tuple[int, int]
_Names = str | Sequence[str]
_Rng = np.random.Generator | None


class _Function(Protocol):
    def __call__(self, example: Example, rng: _Rng = None) -> Example: ...


def resize(
    size: int | _Size, *, antialias: bool = False, field: _Names = "image", masks: _Names = ()
) -> _Function:
    """Stretch images to one size, as `tf.image.resize` does. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several.
        masks: Fields of class ids, which take the nearest pixel and so gain no new values.
    """
    target = height_width("size", size)

    def plan(height: int, width: int, rng: _Rng) -> _Geometry:
        return _Geometry(0, 0, height, width, target)

    return _Transform(plan, field, masks, antialias, aligned=False)


def center_crop(
    size: int | _Size,
    *,
    resize: int | _Size | None = None,
    antialias: bool = False,
    field: _Names = "image",
    masks: _Names | None = None,
) -> _Function:
    """Cut out the middle of images. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        resize: First scale the shorter side to this length, keeping the aspect ratio; or
            stretch to this (height, width).
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several of one size.
        masks: Fields of class ids to cut alike. Another field of the image's size raises
            unless this is given; `masks=()` leaves such fields as they are.
    """
    target = height_width("size", size)
    fixed = height_width("resize", resize) if isinstance(resize, Sequence) else None
    shorter = None if resize is None or fixed else whole_number("resize", resize)

    def plan(height: int, width: int, rng: _Rng) -> _Geometry:
        scaled = fixed or (height, width)
        if shorter is not None:
            side = min(height, width)
            scaled = height * shorter // side, width * shorter // side
        if scaled[0] < target[0] or scaled[1] < target[1]:
            raise ValueError(
                f"Can't crop {target[0]}x{target[1]} from an image of {scaled[0]}x{scaled[1]}. "
                f"Pass resize={max(target)} or more to scale it first."
            )
        top, left = (scaled[0] - target[0]) // 2, (scaled[1] - target[1]) // 2
        if resize is None:
            return _Geometry(top, left, *target, target)
        keep = slice(top, top + target[0]), slice(left, left + target[1])
        return _Geometry(0, 0, height, width, scaled, keep)

    return _Transform(plan, field, masks, antialias)


def random_resized_crop(
    size: int | _Size,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
    antialias: bool = False,
    field: _Names = "image",
    masks: _Names | None = None,
) -> _Function:
    """Cut out a random box and stretch it to one size: the Inception crop. For `transform=`.

    If ten boxes in a row don't fit, the largest central box within `ratio` is taken.

    Args:
        size: One number for a square, or (height, width).
        scale: Range of the box's share of the area, drawn uniformly.
        ratio: Range of its width over its height, drawn uniformly in the logarithm.
        flip: Also mirror half of the examples, left to right.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several of one size.
        masks: Fields of class ids to cut alike. Another field of the image's size raises
            unless this is given; `masks=()` leaves such fields as they are.
    """
    target = height_width("size", size)
    min_scale, max_scale = _interval("scale", scale, 1.0)
    narrow, wide = _interval("ratio", ratio, math.inf)

    def plan(height: int, width: int, rng: _Rng) -> _Geometry:
        if rng is None:
            raise TypeError(
                "random_resized_crop needs a random generator: pass it as stream(transform=...). "
                "For map, use center_crop or resize."
            )
        # Only `random`: NumPy may change how its other methods use the generator's bits.
        mirror, down, across, *tries = rng.random(23).tolist()
        for u, v in zip(tries[::2], tries[1::2], strict=True):
            area = height * width * (min_scale + u * (max_scale - min_scale))
            aspect = narrow * (wide / narrow) ** v
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(down * (height - h + 1)), int(across * (width - w + 1))
                break
        else:
            h = max(1, min(height, round(width / narrow)))
            w = max(1, min(width, round(height * wide)))
            top, left = (height - h) // 2, (width - w) // 2
        return _Geometry(top, left, h, w, target, flip=flip and mirror < 0.5)

    return _Transform(plan, field, masks, antialias)


def _interval(name: str, pair: Any, limit: float) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] <= limit or math.isinf(pair[1]):
        bound = "" if math.isinf(limit) else f" <= {limit:g}"
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{bound}, got {pair!r}.")
    return float(pair[0]), float(pair[1])


class _Geometry(NamedTuple):
    """Cut out a box, resize it, keep part of that, and perhaps mirror it."""

    top: int
    left: int
    height: int
    width: int
    size: _Size
    keep: tuple[slice, slice] | None = None
    flip: bool = False

    def apply(self, value: Any, leading: int, nearest: bool, antialias: bool) -> np.ndarray:
        if leading:
            return np.stack([self.apply(each, leading - 1, nearest, antialias) for each in value])
        bottom = self.top + self.height
        pixels = value.decode(bottom) if isinstance(value, Encoded) else value
        box = pixels[self.top : bottom, self.left : self.left + self.width]
        out = _pixels.resize(box, self.size, nearest=nearest, antialias=antialias)
        if self.keep is not None:
            out = out[self.keep].copy()
        return _pixels.mirror(out) if self.flip else out


class _Transform:
    """Applies one geometry to an example's images and masks."""

    #: Asks the stream for undecoded images, of which a crop needs only the upper rows.
    takes_encoded = True

    def __init__(
        self,
        plan: Callable[[int, int, _Rng], _Geometry],
        field: _Names,
        masks: _Names | None,
        antialias: bool,
        aligned: bool = True,
    ) -> None:
        self._plan, self._antialias, self._aligned = plan, antialias, aligned
        #: The fields that take the nearest pixel.
        self.nearest, self._watchful = set(_names(masks or ())), masks is None
        #: Lets `map` read the other fields without decoding an image.
        self.touches = tuple(dict.fromkeys(_names(field) + _names(masks or ())))
        if not self.touches:
            raise ValueError("Name at least one field in field= or masks=.")

    def for_spec(self, spec: Spec) -> "_Transform":
        """This transform, knowing which fields of a dataset are masks."""
        bound = copy.copy(self)
        bound.nearest = self.nearest | {
            name for name in self.touches if name in spec and _pixels.holds_ids(spec[name])
        }
        return bound

    def __call__(self, example: Example, rng: _Rng = None) -> Example:
        # A stack of frames is decoded whole, as only its pixels tell their size.
        example = {
            k: v.decode() if isinstance(v, EncodedSequence) else v for k, v in example.items()
        }
        result = dict(example)
        first = self.touches[0]
        frames, size = _layout_of(example, first)
        geometry = self._plan(*size, rng)
        for name in self.touches:
            leading, own = _layout_of(example, name, (*frames, *size))
            if own != size:
                if self._aligned:
                    raise ValueError(
                        f"{name!r} is {own[0]}x{own[1]} but {first!r} is {size[0]}x{size[1]}, so "
                        "one crop can't fit both. Load them with image_size=(height, width)."
                    )
                fitted = self._plan(*own, rng)
            else:
                fitted = geometry
            result[name] = fitted.apply(
                example[name], len(leading), name in self.nearest, self._antialias
            )
        for name, value in example.items():
            if name in self.touches:
                continue
            if self._watchful and getattr(value, "shape", ())[: len(frames) + 2] == (
                *frames,
                *size,
            ):
                raise ValueError(
                    f"{name!r} has the size of {first!r} and would no longer line up with it. "
                    f"Pass masks={name!r} or field=[{listing([first, name])}] to crop it too, "
                    "or masks=() to leave it."
                )
            if isinstance(value, Encoded):
                result[name] = value.decode()
        return result


def _names(names: _Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _layout_of(example: Example, name: str, first: tuple = ()) -> tuple[tuple[int, ...], _Size]:
    """The axes before an image's height, and its size. `first` is those of the first field."""
    if name not in example:
        raise ValueError(f"{unknown('field', name, example)} Choose with field= and masks=.")
    shape: Any = getattr(example[name], "shape", ())
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            f"{name!r} must have shape (height, width[, channels]), or be a stack of frames of one "
            f"size, (frames, height, width, channels); got {shape}."
        )
    # Only beside a stack of images can a stack of masks without channels be told from an image.
    axis = len(shape) - 2 if shape == first else max(len(shape) - 3, 0)
    return shape[:axis], shape[axis : axis + 2]
