"""What `jaxdata.images` returns: a geometry applied to an example's images and masks."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.errors import listing, unknown
from jaxdata._core.fields import Example, Spec, flatten
from jaxdata._images import pixels as _pixels
from jaxdata._images.codec import Encoded
from jaxdata._images.encoded_sequence import EncodedSequence

Size = tuple[int, int]
Names = str | Sequence[str]
Rng = np.random.Generator | None

_METHODS = ("bilinear", "bicubic", "area")


class Geometry(NamedTuple):
    """Cut out a box, resize it, keep part of that, and perhaps mirror it."""

    top: int
    left: int
    height: int
    width: int
    size: Size
    keep: tuple[slice, slice] | None = None
    flip: bool = False

    def apply(self, value: Any, leading: int, **how: Any) -> np.ndarray:
        """`how` is for `pixels.resize`."""
        if leading:
            return np.stack([self.apply(each, leading - 1, **how) for each in value])
        bottom = self.top + self.height
        pixels = value.decode(bottom) if isinstance(value, Encoded) else value
        box = pixels[self.top : bottom, self.left : self.left + self.width]
        out = _pixels.resize(box, self.size, **how)
        if self.keep is not None:
            out = out[self.keep].copy()
        return _pixels.mirror(out) if self.flip else out


class Transform:
    """Applies one geometry to an example's images and masks.

    Args:
        aligned: Whether the fields must have one size.
        sides_vary: Whether the results' size depends on the image's.
    """

    #: Asks the stream for undecoded images, of which a crop needs only the upper rows.
    takes_encoded = True

    def __init__(
        self,
        plan: Callable[[int, int, Rng], Geometry],
        field: Names,
        masks: Names | None,
        method: str,
        antialias: bool,
        aligned: bool = True,
        sides_vary: bool = False,
    ) -> None:
        if method not in _METHODS:
            raise ValueError(
                f"method must be one of {listing(_METHODS)}, got {method!r}. "
                "For the nearest pixel, name the field in masks=."
            )
        self._plan, self._aligned, self._sides_vary = plan, aligned, sides_vary
        self._method, self._antialias = method, antialias
        #: The fields that take the nearest pixel.
        self.nearest, self._watchful = set(_names(masks or ())), masks is None
        #: Lets `map` read the other fields without decoding an image.
        self.touches = tuple(dict.fromkeys(_names(field) + _names(masks or ())))
        if not self.touches:
            raise ValueError("Name at least one field in field= or masks=.")
        #: Lets a stream lend these from a cache: they are never written to, nor handed on.
        self.borrows = self.touches

    def for_spec(self, spec: Spec) -> "Transform":
        """This transform, knowing which fields of a dataset are masks."""
        bound = copy.copy(self)
        bound.nearest = self.nearest | {
            name for name in self.touches if name in spec and _pixels.holds_ids(spec[name])
        }
        return bound

    def result_spec(self, spec: Spec) -> Spec:
        """The fields that `map` learnt from a few results, which may agree by chance."""
        return _with_any_sides(spec, self.touches) if self._sides_vary else spec

    def __call__(self, example: Example, rng: Rng = None) -> Example:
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
                example[name],
                len(leading),
                nearest=name in self.nearest,
                method=self._method,
                antialias=self._antialias,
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
                    f"Pass masks={name!r} or field=[{listing([first, name])}] to change it too, "
                    "or masks=() to leave it."
                )
            if isinstance(value, Encoded):
                result[name] = value.decode()
        return result


class Chain:
    """Transforms, one after another. Only the first can be given undecoded images."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps: list[Any] = [
            s for step in steps for s in (step.steps if isinstance(step, Chain) else [step])
        ]
        self.takes_encoded = getattr(steps[0], "takes_encoded", False)
        self.borrows = getattr(steps[0], "borrows", ())
        touched = [getattr(step, "touches", None) for step in steps]
        self.touches = None if None in touched else tuple(n for t in touched for n in t or ())
        self.nearest = {name for step in steps for name in getattr(step, "nearest", ())}

    def for_spec(self, spec: Spec) -> "Chain":
        """This chain, knowing which fields of a dataset are masks."""
        return Chain([s.for_spec(spec) if hasattr(s, "for_spec") else s for s in self.steps])

    def result_spec(self, spec: Spec) -> Spec:
        """As for `Transform`. The last step that resizes a field decides."""
        result = dict(spec)
        for step in self.steps:
            if isinstance(step, Transform):
                learnt = step.result_spec(spec)
                result |= {name: learnt[name] for name in step.touches if name in spec}
        return result

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        for step in self.steps:
            result = step(example) if rng is None else step(example, rng)
            if not isinstance(result, Mapping):
                raise TypeError(
                    f"{step!r} in a chain must return a dict of fields, got {result!r:.80}."
                )
            example = flatten(result)
        return example


def _with_any_sides(spec: Spec, names: Sequence[str]) -> Spec:
    # A later step of a chain may have dropped a field, or made something else of it.
    pictures = [name for name in names if name in spec and len(spec[name].shape) >= 2]
    result = dict(spec)
    first: tuple = ()
    for name in pictures:
        frames, size = _layout_of(spec, name, first)
        first, shape = first or (*frames, *size), spec[name].shape
        result[name] = dataclasses.replace(
            spec[name], shape=(*frames, None, None, *shape[len(frames) + 2 :])
        )
    return result


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _layout_of(
    example: Mapping[str, Any], name: str, first: tuple = ()
) -> tuple[tuple[int, ...], Size]:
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
