"""The masks and boxes beside an image, which must not stay behind when its pixels move."""

import re
from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import Any

from jaxdata._core.fields import Field, Spec
from jaxdata._images.infer import is_mask_name

Names = str | Sequence[str]
#: A `masks=` or `boxes=` argument. `()` says to leave such fields as they are.
Beside = Names | None

_BOX_NAME = re.compile(r"(?i)(^|[/_])(?<!num_)(b?box(es)?|keypoints|landmarks)$")


def check_none_is_left(
    fields: Mapping[str, Any],
    moved: Container[str],
    size: tuple[int, ...],
    masks: Beside,
    boxes: object,
    declared: Container[str] = (),
    stretched: bool = False,
    batch_axes: int = 0,
) -> None:
    """Refuse boxes, and fields that have the image's size, or its proportions and a mask's name.

    Args:
        fields: An example or a batch.
        moved: The fields that move.
        size: The image's height and width.
        masks, boxes: The operation's arguments.
        declared: The fields of kind "box". Others are told by their names.
        stretched: Whether the whole image is kept, so that coordinates from 0 to 1 stay right.
        batch_axes: How many axes come before those of an example.
    """
    for name, value in fields.items():
        if name in moved or not getattr(value, "shape", ()):
            continue
        shape = value.shape[batch_axes:]
        is_box = (shape or value.dtype == object) and (name in declared or _BOX_NAME.search(name))
        if (
            is_box
            and boxes != ()
            and not (stretched and (value.dtype == object or value.max(initial=0) < 2))
        ):
            raise ValueError(
                f"{name!r} holds places in the image, which can't be moved with its pixels. "
                f"If they are boxes as ymin, xmin, ymax, xmax from 0 to 1, pass boxes={name!r} to "
                'a jaxdata.images transform; for others, give kind="box" and box_format= in spec=. '
                "Or move them in a function of your own, and pass boxes=() to leave them."
            )
        for rows, columns in pairwise(shape):
            alike = masks != () and rows * size[1] == columns * size[0] > size[0]
            if alike and (rows == size[0] or name == "y" or is_mask_name(name)):
                raise ValueError(
                    f"{name!r} would no longer line up with the image. Pass masks={name!r} if it "
                    "holds class ids (a list for several), list it in field= if it is a picture, "
                    "or pass masks=() to leave it. On the device, only random_flip and "
                    "random_crop move further fields; jaxdata.images does so on the host."
                )


def is_alone(image: str, spec: Spec) -> bool:
    """Whether a field is one picture, with nothing beside it that a transform could refuse."""
    shape = spec[image].shape if image in spec and not is_mask_name(image) else ()
    return (len(shape) == 2 or shape[2:] in ((1,), (3,), (4,))) and not any(
        field.shape[1:] or field.kind == "box" or (field.shape and _BOX_NAME.search(name))
        for name, field in spec.items()
        if name != image
    )


def in_pixels(field: Field) -> bool:
    """Whether a field is boxes that don't run from 0 to 1."""
    return "REL" not in (field.box_format or "REL")


def check_follows_resize(name: str, field: Field) -> None:
    """Refuse boxes in pixels, and label maps, that `image_size=` would leave as they are."""
    is_map = field.shape[1:] and is_mask_name(name)
    is_box = field.shape and _BOX_NAME.search(name)
    if (field.kind == "tensor" and (is_map or is_box)) or in_pixels(field):
        raise ValueError(
            f"{name!r} would not follow the images to image_size=. Leave it out with fields=, or "
            "use map(jaxdata.images.resize(...)) instead, which has masks= and boxes=. Boxes that "
            'run from 0 to 1 need no moving: give them kind="box" in spec=.'
        )
