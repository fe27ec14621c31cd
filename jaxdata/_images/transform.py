"""What `jaxdata.images` returns: a geometry applied to an example's images, masks and boxes."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.fields import (
    CHUNK_BYTES,
    Batch,
    Example,
    Field,
    Size,
    Spec,
    check_fields,
    is_dense,
    join,
    row_bytes,
    stack_frames,
)
from jaxdata._core.rows import in_pieces
from jaxdata._core.transforms.builtin import BuiltinTransform, traits
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._images import pixels
from jaxdata._images.beside import Beside, Names, check_none_is_left, in_pixels, is_alone
from jaxdata._images.boxes import Boxes, drop, group_of, move
from jaxdata._images.codec import Encoded
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._images.geometry import Geometry
from jaxdata._images.infer import MAX_IDS, count_levels, is_mask_name

Rng = np.random.Generator | None

# Rows are read a few at a time, so that large files never pile up.
_ROWS_AT_ONCE = 64


class Transform(BuiltinTransform):
    """Applies one geometry to an example's images, masks and boxes.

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
        boxes: Boxes,
        min_visibility: float,
        method: str = "bilinear",
        antialias: bool = False,
        stretches: bool = False,
        draws: int = 0,
    ) -> None:
        if method not in ("bilinear", "bicubic", "area"):
            raise ValueError(
                f"method must be one of 'bilinear', 'bicubic', 'area', got {method!r}. "
                "For the nearest pixel, name the field in masks=."
            )
        if not 0 <= min_visibility < 1:
            raise ValueError(f"min_visibility must be from 0 to below 1, got {min_visibility}.")
        self._min_visibility, self._box_fields = min_visibility, [*_names(boxes)]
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
        is_clip = "image" not in spec and "video" in spec
        moved = ["video" if name == "image" and is_clip else name for name in self.borrows]
        # Beside another picture that stays, masks and boxes may be that one's.
        if "image" in moved or all(spec[n].kind != "image" for n in spec.keys() - moved):
            moved += [n for n in spec if self._masks is None and spec[n].kind == "mask"]
            if self._boxes is None:  # those from 0 to 1 stay right when the whole image is kept
                boxes = [name for name in spec if spec[name].kind == "box"]
                bound._box_fields = [n for n in boxes if in_pixels(spec[n]) or not self._stretches]
        members = group_of(bound._box_fields, spec, self._boxes, moved)
        bound.borrows, bound.ragged = tuple(dict.fromkeys(moved)), {*members}
        lengths = [f"{name}_length" for name in members]
        bound.touches = *bound.borrows, *bound._box_fields, *members, *lengths
        return bound

    def result_spec(self, spec: Spec) -> Spec:
        result, first = dict(spec), None
        # A later step of a chain may have dropped a field, or made something else of it.
        for name in filter(spec.get, self.touches):
            field = spec[name] if name in self.borrows else self.spec.get(name, spec[name])
            shape = (
                self.spec[name].shape[:1] + field.shape[1:] if name in self.ragged else field.shape
            )
            if not self.size and name in self.borrows and shape[1:]:
                frames, size = _layout_of(spec, name, first)
                first = first or frames + size
                shape = (*shape[: len(frames)], None, None, *shape[len(frames) + 2 :])
            result[name] = dataclasses.replace(field, shape=shape)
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
            if isinstance(value, EncodedSequence if name in self.borrows else Encoded)
            else value
            for name, value in example.items()
        }
        first = self.borrows[0]
        frames, size = _layout_of(example, first)
        # Only `random`: NumPy may change how its other methods use the generator's bits.
        geometry = self.plan(*size, rng.random(self.draws).tolist() if rng and self.draws else [])
        if not self._stretches or geometry.size != size:
            declared = [name for name, field in self.spec.items() if field.kind == "box"]
            moved = *self.borrows, *self._box_fields
            check_none_is_left(
                example, moved, size, self._masks, self._boxes, declared, self._stretches
            )
        for name in self.borrows:
            if name in self.spec and name not in example:
                continue  # an earlier step of a chain has dropped it
            if name in self.spec and getattr(example[name], "ndim", 0) == 1:  # masks, from records
                none = np.zeros((0, *size, 1), self.spec[name].dtype)
                example[name] = stack_frames(example[name]) if len(example[name]) else none
            leading, own = _layout_of(example, name, frames + size)
            # Stretching by itself would take the padding of its sides for pixels.
            if own != size and (not self._stretches or np.ndim(example.get(f"{name}_length", 0))):
                raise ValueError(
                    f"{name!r} is {own[0]}x{own[1]} but {first!r} is {size[0]}x{size[1]}, so "
                    "one crop can't fit both. Load them with image_size=(height, width)."
                )
            fitted = geometry if own == size else self.plan(*own, [])
            blends = not (name in self.nearest or self._masks == () or fitted[2:4] == fitted.size)
            if name != "image" and blends:
                _check_is_picture(name, example[name], len(leading), name != first)
            example[name] = fitted.apply(example[name], len(leading), self.size, self.how(name))
        for name in self._box_fields:
            # An earlier step of a chain may have dropped it, or made others.
            if name in example or name not in self.spec:
                spec = {n: self.spec.get(n) or _as_list(example[n]) for n in example}
                check_fields(name, spec)
                # Beside a clip, there may be one box for each frame.
                group = [] if frames else group_of([name], spec, self._boxes, self.borrows)
                sizes = size, self.size or geometry.size
                kept = move(example, name, spec[name], geometry, *sizes, self._min_visibility)
                drop(example, name, group, spec, kept)
        return example


class Chain(BuiltinTransform):
    """Transforms, one after another. Only the first can be given undecoded images."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps, self.made_by = steps, ("chain", *steps)
        known = [*map(traits, steps)]
        self.takes_encoded = known[0].takes_encoded
        self.nearest = {name for step in known for name in step.nearest}
        leading = [*itertools.takewhile(lambda step: step.touches, known)]
        self.borrows = tuple(name for step in leading or known[:1] for name in step.borrows)
        if leading == known:
            self.touches = tuple(name for step in known for name in step.touches or ())
            self.ragged = {name for step in known for name in step.ragged}

    def for_spec(self, spec: Spec) -> "Chain":
        return Chain([s.for_spec(spec) if s is traits(s) else s for s in self.steps])

    def result_spec(self, spec: Spec) -> Spec:
        """The last step that changes a field decides. After a function, it knows only sizes."""
        result = dict(spec)
        for step in map(traits, self.steps):
            names = step.touches if self.touches else step.borrows
            result |= {n: field for n, field in step.result_spec(spec).items() if n in names}  # type: ignore[operator]
        return result

    def batched(self, *args: Any) -> Batch | None:
        alike = all(isinstance(step, Transform) for step in self.steps)
        return _batched(self.steps, *args) if alike else None

    def __call__(self, example: Example, rng: Rng = None) -> Example:
        for step in self.steps:
            result = step(example) if rng is None else step(example, rng)
            example = returned_fields(result, "A function in a chain")
        return example


def _batched(
    steps: Sequence[Any], read: Callable, rows: np.ndarray, draw: Callable
) -> Batch | None:
    """Images that move alone, checked once for all rows and resized straight into the batch."""
    *earlier, last = steps
    name = last.touches[0]
    if not (last.size and all(s.touches == (name,) for s in steps) and is_alone(name, last.spec)):
        return None
    field, how = last.spec[name], last.how(name)
    channels, pieces = field.shape[2:], []
    column = np.empty((len(rows), *last.size, *channels), field.dtype)
    numbers = draw(sum(step.draws for step in steps)).tolist()
    small = is_dense(field) and CHUNK_BYTES // row_bytes(field)
    with contextlib.suppress(ValueError):  # row by row, the error names its row
        for part in in_pieces(range(len(rows)), max(small, _ROWS_AT_ONCE)):
            pieces.append(read(rows[part]))
            for i, image in zip(part, pieces[-1].pop(name), strict=True):
                if image.shape[2:] != channels or 0 in image.shape:
                    return None
                uniform = numbers[i]
                for step in earlier:
                    geometry, uniform = step.plan(*image.shape[:2], uniform), uniform[step.draws :]
                    image = geometry.apply(image, 0, step.size, step.how(name))
                last.plan(*image.shape[:2], uniform).fill(column[i], image, how)
        return dict.fromkeys(last.spec) | join(pieces) | {name: column}  # type: ignore[return-value]
    return None


def _check_is_picture(name: str, value: Any, leading: int, is_further: bool) -> None:
    """Refuse whole numbers that are named like a mask, or are few and lie beside a picture."""
    named = is_mask_name(name)
    if named or (is_further and value.shape[leading + 2 :] in ((), (1,))):
        array = value.decode() if isinstance(value, Encoded) else np.asarray(value)
        if (named or 1 < count_levels(array) <= MAX_IDS) and (array == array.round()).all():
            raise ValueError(
                f"{name!r} seems to hold class ids, which resizing would blend. Pass "
                f"masks={name!r} to give it the nearest pixel."
            )


def _as_list(value: Any) -> Field:
    """The field of a value that a function has made, whose length may vary."""
    shape = np.shape(value)
    return Field(shape and (None, *shape[1:]), float)


def _names(names: Boxes) -> Iterable[str]:
    return [names] if isinstance(names, str) else names or []


def _layout_of(
    example: Mapping[str, Any], name: str, first: tuple | None = None
) -> tuple[tuple[int, ...], Size]:
    """The axes before an image's height, and its size. `first` is those of the first field."""
    if name not in example:
        raise ValueError(f"{unknown('field', name, example)} Choose with field= and masks=.")
    shape: Any = getattr(example[name], "shape", ())
    # Only beside its images can a stack of masks without channels be told from an image.
    is_stack = first and shape[-2:] == first[-2:] and (shape == first or shape[-1] not in range(5))
    axis = len(shape) - 2 if is_stack else max(len(shape) - 3, 0)
    if len(shape) < 2 or 0 in shape[axis if first else 0 :]:
        raise ValueError(
            f"{name!r} must have shape (height, width[, channels]), or be a stack of frames of one "
            f"size, (frames, height, width, channels); got {shape}."
        )
    return shape[:axis], shape[axis : axis + 2]
