"""What `jaxdata.images` returns: a geometry applied to an example's images and masks."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.fields import Example, Spec
from jaxdata._core.transforms.builtin import BuiltinTransform, traits
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._images import pixels
from jaxdata._images.beside import Beside, Names, check_none_is_left
from jaxdata._images.codec import Encoded
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._images.infer import MAX_IDS, count_levels, is_mask_name

Size = tuple[int, int]
Rng = np.random.Generator | None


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
        array = value.decode(rows=bottom) if isinstance(value, Encoded) else value
        box = array[self.top : bottom, self.left : self.left + self.width]
        out = pixels.resize(box, self.size, **how)
        if self.keep:
            out = out[self.keep].copy()
        return pixels.mirror(out) if self.flip else out


class _Resizing(BuiltinTransform):
    #: For each field that is resized, whether its new size depends on the image's.
    sides_vary: dict[str, bool]

    def result_spec(self, spec: Spec) -> Spec:
        result, first = dict(spec), None
        for name, varies in self.sides_vary.items():
            # A later step of a chain may have dropped a field, or made something else of it.
            if varies and name in spec and len(spec[name].shape) >= 2:
                frames, size = _layout_of(spec, name, first)
                first = first or frames + size
                shape = (*frames, None, None, *spec[name].shape[len(frames) + 2 :])
                result[name] = dataclasses.replace(spec[name], shape=shape)
        return result


class Transform(_Resizing):
    """Applies one geometry to an example's images and masks.

    Args:
        plan: Gives the geometry for a height and width.
        stretches: Whether the whole image is kept. If not, the fields must have one size.
        sides_vary: Whether the results' size depends on the image's.
    """

    #: A crop needs only the upper rows of an image.
    takes_encoded = True
    touches: tuple[str, ...]
    #: The fields that are declared as boxes.
    _declared: Sequence[str] = ()

    def __init__(
        self,
        plan: Callable[[int, int, Rng], Geometry],
        field: Names,
        masks: Beside,
        boxes: Beside,
        method: str,
        antialias: bool,
        stretches: bool = False,
        sides_vary: bool = False,
    ) -> None:
        if method not in ("bilinear", "bicubic", "area"):
            raise ValueError(
                f"method must be one of 'bilinear', 'bicubic', 'area', got {method!r}. "
                "For the nearest pixel, name the field in masks=."
            )
        self._plan, self._stretches = plan, stretches
        self._how = {"method": method, "antialias": antialias}
        self.nearest, self._boxes = set(_names(masks)), boxes
        self._masks = () if masks == [] else masks
        self.sides_vary = dict.fromkeys([*_names(field), *_names(masks)], sides_vary)
        self.borrows = self.touches = tuple(self.sides_vary)
        if not self.touches:
            raise ValueError("Name at least one field in field= or masks=.")

    def for_spec(self, spec: Spec) -> Self:
        bound = copy.copy(self)
        bound.nearest = self.nearest | {name for name in spec if pixels.holds_ids(spec[name])}
        bound._declared = [name for name in spec if spec[name].kind == "box"]
        return bound

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        # A stack of frames is decoded whole, as only its pixels tell their size.
        example = {
            name: value.decode()
            if isinstance(value, EncodedSequence if name in self.touches else Encoded)
            else value
            for name, value in example.items()
        }
        first = self.touches[0]
        frames, size = _layout_of(example, first)
        geometry = self._plan(*size, rng)
        if not self._stretches or geometry.size != size:
            check_none_is_left(
                example,
                self.touches,
                size,
                self._masks,
                self._boxes,
                self._declared,
                self._stretches,
            )
        for name in self.touches:
            leading, own = _layout_of(example, name, frames + size)
            if own != size and not self._stretches:
                raise ValueError(
                    f"{name!r} is {own[0]}x{own[1]} but {first!r} is {size[0]}x{size[1]}, so "
                    "one crop can't fit both. Load them with image_size=(height, width)."
                )
            fitted = geometry if own == size else self._plan(*own, rng)
            nearest = name in self.nearest
            if name != "image" and not (nearest or self._masks == () or fitted[2:4] == fitted.size):
                _check_is_picture(name, example[name], len(leading), name != first)
            example[name] = fitted.apply(example[name], len(leading), nearest=nearest, **self._how)
        return example


class Chain(_Resizing):
    """Transforms, one after another. Only the first can be given undecoded images."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps, self.nearest, self.sides_vary = steps, set(), {}
        for step in steps:
            if isinstance(step, _Resizing):
                self.nearest |= step.nearest
                self.sides_vary |= step.sides_vary  # the last step that resizes a field decides
        self.made_by = "chain", *steps
        first = traits(steps[0])
        self.takes_encoded, self.borrows = first.takes_encoded, first.borrows
        if all(traits(step).touches for step in steps):
            self.touches = tuple(self.sides_vary)

    def for_spec(self, spec: Spec) -> "Chain":
        return Chain([s.for_spec(spec) if isinstance(s, _Resizing) else s for s in self.steps])

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        for step in self.steps:
            result = step(example) if rng is None else step(example, rng)
            example = returned_fields(result, "A function in a chain")
        return example


def _check_is_picture(name: str, value: Any, leading: int, is_further: bool) -> None:
    """Refuse whole numbers that are named like a mask, or are few and lie beside a picture."""
    named = is_mask_name(name)
    if named or (is_further and value.shape[leading + 2 :] in ((), (1,))):
        array = value.decode() if isinstance(value, Encoded) else value
        if (named or 1 < count_levels(array) <= MAX_IDS) and (array == array.round()).all():
            raise ValueError(
                f"{name!r} seems to hold class ids, which resizing would blend. Pass "
                f"masks={name!r} to give it the nearest pixel."
            )


def _names(names: Beside) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []


def _layout_of(
    example: Mapping[str, Any], name: str, first: tuple | None = None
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
