"""What `jaxdata.images` returns: a geometry applied to an example's images and masks."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.fields import CHUNK_BYTES, Batch, Example, Spec, is_dense, join, row_bytes
from jaxdata._core.rows import in_pieces
from jaxdata._core.transforms.builtin import BuiltinTransform, traits
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._images import pixels
from jaxdata._images.beside import Beside, Names, check_none_is_left, may_move
from jaxdata._images.codec import Encoded
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._images.geometry import Geometry, Size
from jaxdata._images.infer import MAX_IDS, count_levels, is_mask_name

Rng = np.random.Generator | None

# Rows are read a few at a time, so that large files never pile up.
_ROWS_AT_ONCE = 64


class Transform(BuiltinTransform):
    """Applies one geometry to an example's images and masks.

    Args:
        plan: Gives the geometry for a height, a width and some uniform numbers.
        size: That of the results, unless it depends on the image's.
        stretches: Whether the whole image is kept. If not, the fields must have one size.
        draws: How many numbers the plan needs.
    """

    #: A crop needs only the upper rows of an image.
    takes_encoded = True
    touches: tuple[str, ...]

    def __init__(
        self,
        plan: Callable[[int, int, list[float]], Geometry],
        size: Size | None,
        field: Names,
        masks: Beside,
        boxes: Beside,
        method: str,
        antialias: bool,
        stretches: bool = False,
        draws: int = 0,
    ) -> None:
        if method not in ("bilinear", "bicubic", "area"):
            raise ValueError(
                f"method must be one of 'bilinear', 'bicubic', 'area', got {method!r}. "
                "For the nearest pixel, name the field in masks=."
            )
        self.plan, self.size, self.draws, self._stretches = plan, size, draws, stretches
        is_default = method == "bilinear" and not antialias
        self._how = {} if is_default else {"method": method, "antialias": antialias}
        self.nearest, self._boxes = set(_names(masks)), boxes
        self._masks = () if masks == [] else masks
        self.borrows = self.touches = tuple(dict.fromkeys([*_names(field), *_names(masks)]))
        self.spec: Spec = {}
        if not self.touches:
            raise ValueError("Name at least one field in field= or masks=.")

    def for_spec(self, spec: Spec) -> Self:
        bound = copy.copy(self)
        bound.spec = spec
        bound.nearest = self.nearest | {name for name in spec if pixels.holds_ids(spec[name])}
        return bound

    def result_spec(self, spec: Spec) -> Spec:
        result, first = dict(spec), None
        for name in self.touches:
            # A later step of a chain may have dropped a field, or made something else of it.
            if not self.size and name in spec and len(spec[name].shape) >= 2:
                frames, size = _layout_of(spec, name, first)
                first = first or frames + size
                shape = (*frames, None, None, *spec[name].shape[len(frames) + 2 :])
                result[name] = dataclasses.replace(spec[name], shape=shape)
        return result

    def how(self, name: str) -> dict[str, Any]:
        """The options with which a field is resized."""
        return {"nearest": True} if name in self.nearest else self._how

    def batched(self, *args: Any) -> Batch | None:
        return _batched([self], *args)

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        if self.draws and rng is None:
            raise TypeError(
                f"{self.made_by[0]} needs a random generator: pass it as stream(transform=...). "
                "For map, use center_crop or resize."
            )
        # A stack of frames is decoded whole, as only its pixels tell their size.
        example = {
            name: value.decode()
            if isinstance(value, EncodedSequence if name in self.touches else Encoded)
            else value
            for name, value in example.items()
        }
        first = self.touches[0]
        frames, size = _layout_of(example, first)
        # Only `random`: NumPy may change how its other methods use the generator's bits.
        geometry = self.plan(*size, rng.random(self.draws).tolist() if rng and self.draws else [])
        if not self._stretches or geometry.size != size:
            declared = [name for name, field in self.spec.items() if field.kind == "box"]
            check_none_is_left(
                example, self.touches, size, self._masks, self._boxes, declared, self._stretches
            )
        for name in self.touches:
            leading, own = _layout_of(example, name, frames + size)
            if own != size and not self._stretches:
                raise ValueError(
                    f"{name!r} is {own[0]}x{own[1]} but {first!r} is {size[0]}x{size[1]}, so "
                    "one crop can't fit both. Load them with image_size=(height, width)."
                )
            fitted = geometry if own == size else self.plan(*own, [])
            blends = not (name in self.nearest or self._masks == () or fitted[2:4] == fitted.size)
            if name != "image" and blends:
                _check_is_picture(name, example[name], len(leading), name != first)
            example[name] = fitted.apply(example[name], len(leading), self.size, self.how(name))
        return example


class Chain(BuiltinTransform):
    """Transforms, one after another. Only the first can be given undecoded images."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps, self.made_by = steps, ("chain", *steps)
        known = [*map(traits, steps)]
        self.takes_encoded = known[0].takes_encoded
        self.nearest = {name for step in known for name in step.nearest}
        self.borrows = known[0].borrows
        #: For each field that a built-in step changes, the last such step.
        self._last = {name: step for step in known for name in step.touches or ()}
        if all(step.touches for step in known):
            self.touches = tuple(self._last)

    def for_spec(self, spec: Spec) -> "Chain":
        return Chain([s.for_spec(spec) if s is traits(s) else s for s in self.steps])

    def result_spec(self, spec: Spec) -> Spec:
        return {name: traits(self._last.get(name)).result_spec(spec)[name] for name in spec}

    def batched(self, *args: Any) -> Batch | None:
        alike = all(isinstance(s, Transform) and s.touches == self.touches for s in self.steps)
        return _batched(self.steps, *args) if alike else None

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        for step in self.steps:
            result = step(example) if rng is None else step(example, rng)
            example = returned_fields(result, "A function in a chain")
        return example


def _batched(
    steps: Sequence[Transform], read: Callable, rows: np.ndarray, draw: Callable
) -> Batch | None:
    """Single images, checked once for all rows and resized straight into the batch."""
    *earlier, last = steps
    spec, names = last.spec, last.touches
    for name in names:
        is_picture = name == names[0] and not is_mask_name(name)
        is_known = is_picture or all(name in step.nearest for step in steps)
        if not (is_known and name in spec and len(spec[name].shape) in (2, 3)):
            return None
    if not last.size or may_move(spec, names):
        return None
    numbers = draw(sum(step.draws for step in steps)).tolist()
    small = CHUNK_BYTES // row_bytes(spec[names[0]]) if is_dense(spec[names[0]]) else 0
    batch, others = {}, []
    with contextlib.suppress(ValueError):  # row by row, the error names its row
        for part in in_pieces(range(len(rows)), max(small, _ROWS_AT_ONCE)):
            piece = read(rows[part])
            others.append({name: piece[name] for name in piece if name not in names})
            sizes = [image.shape[:2] for image in piece[names[0]]]
            for name in names:
                images, how = piece[name], last.how(name)
                if name not in batch:
                    shape = len(rows), *last.size, *images[0].shape[2:]
                    batch[name] = np.empty(shape, images[0].dtype)
                column = batch[name]
                channels = column.shape[3:]
                for i, image, size in zip(part, images, sizes, strict=True):
                    if image.shape != size + channels or 0 in size:
                        return None
                    uniform = numbers[i]
                    for step in earlier:
                        image = step.plan(*size, uniform).apply(image, 0, step.size, step.how(name))
                        size, uniform = image.shape[:2], uniform[step.draws :]
                    last.plan(*size, uniform).fill(column[i], image, how)
        batch |= join(others)
        return {name: batch[name] for name in spec}
    return None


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
