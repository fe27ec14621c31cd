"""Boxes that follow an image, and the fields that have an entry for each of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from posixpath import dirname
from typing import Any

import numpy as np

from jaxdata._core.errors import one_of
from jaxdata._core.fields import Example, Field, Size, Spec
from jaxdata._core.transforms.pad import padding
from jaxdata._images.beside import Beside, in_pixels
from jaxdata._images.geometry import Geometry

#: A `boxes=` argument. A mapping gives each field of boxes the rest of its group.
Boxes = Beside | Mapping[str, Sequence[str]]

# In pixels. Less is what rounding leaves of a box that only touches the crop.
_MIN_SIDE = 1e-3


def group_of(names: Sequence[str], spec: Spec, boxes: Boxes, moved: Sequence[str]) -> list[str]:
    """The fields that lose an entry with these boxes. None do where boxes have fixed places."""
    lists = [
        name
        for name, field in spec.items()
        if field.shape[:1] == (None,) or f"{name}_length" in spec
        if field.kind not in ("image", "video", "audio")
        if name not in moved or (field.shape[2:] and field.shape[2] not in range(5))  # stacks
    ]
    names = [name for name in names if name in lists and not spec[name].shape[2:]]
    if isinstance(boxes, Mapping):
        return [*{n for name in names for n in (name, *boxes[name])}]
    return [n for n in lists if dirname(n) in map(dirname, names)]


def corners_of(boxes: Any, field: Field, size: Any) -> np.ndarray:
    """Boxes of any of TFDS's formats in pixels: by box, by first or last corner, and by y or x."""
    layout, corners = field.box_format or "YXYX", np.asarray(boxes, float).reshape(-1, 2, 2)
    one_of("box_format", layout.removeprefix("REL_"), ("XYXY", "YXYX", "XYWH"))
    corners = corners[..., :: 1 if "YXYX" in layout else -1] * (1 if in_pixels(field) else size)
    return corners.cumsum(1) if "WH" in layout else corners


def move(
    example: Example,
    name: str,
    field: Field,
    geometry: Geometry,
    old: Size,
    new: Size,
    least: float,
) -> np.ndarray:
    """Move and clip boxes. Returns which keep more than a `least` share; the others become 0."""
    boxes, layout = np.asarray(example[name]), field.box_format or "REL_YXYX"
    if boxes.size and (boxes.shape[-1:] != (4,) or (boxes.max() >= 2 and not in_pixels(field))):
        raise ValueError(
            f"{name!r} must hold boxes of four coordinates from 0 to 1, as {layout}. For pixels, "
            'give the field kind="box" and box_format="XYXY", "XYWH" or "YXYX" in spec=. '
            "Or pass boxes=() to leave them."
        )
    corners = corners_of(boxes, field, old)
    corners = (corners - geometry[:2]) * geometry.size / geometry[2:4] - (geometry.corner or 0)
    clipped = corners.clip(0, new)
    sides, whole = np.diff([clipped, corners], axis=2)[:, :, 0]
    kept = (sides.min(1) > _MIN_SIDE) & (sides.prod(1) > least * whole.prod(1))
    if geometry.flip:
        clipped[..., 1] = new[1] - clipped[:, ::-1, 1]
    if "WH" in layout:
        clipped[:, 1] = sides
    clipped[~kept] = 0
    unit, order = 1 if in_pixels(field) else new, 1 if "YXYX" in layout else -1
    moved = (clipped / unit)[..., ::order].reshape(boxes.shape)
    example[name] = (moved.round() if boxes.dtype.kind in "iu" else moved).astype(boxes.dtype)
    return kept


def drop(example: Example, name: str, group: Sequence[str], spec: Spec, kept: np.ndarray) -> None:
    """Leave only some entries in a group's fields. Those that were padded are padded again."""
    count = example.get(f"{name}_length", len(kept))
    (rows,) = kept[:count].nonzero()
    for member in group:
        values, length = np.asarray(example[member]), f"{member}_length"
        if np.any(example.get(length, len(values)) != count) or f"{member}_mask" in example:
            raise ValueError(
                f"{member!r} must have one entry for each of the {count} in {name!r}, and any "
                'padding with side="right". If it does not belong to them, name the fields that '
                f"do, as in boxes={{{name!r}: ['labels']}}."
            )
        example[member] = values[rows]
        if length in example:
            example[member] = padding(dataclasses.replace(spec[member], shape=values.shape), 1)[0]
            example[member][: len(rows)] = values[rows]
            example[length] = np.int64(len(rows))
