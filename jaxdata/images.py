"""Image transforms that run on the host. Each is a function of one example.

    train.stream(256, transform=images.random_resized_crop(224, flip=True))
    test.map(images.center_crop(224, resize=256))

A stack of frames, (frames, height, width, channels), gets one crop for all; where there
is no field `image`, they take `video`.
Results keep their dtype, and don't depend on whether the dataset is cached.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxdata._core.errors import height_width, positive_interval, whole_number
from jaxdata._core.fields import Example
from jaxdata._core.transforms.builtin import operation
from jaxdata._images.beside import Beside, Names
from jaxdata._images.boxes import Boxes
from jaxdata._images.geometry import Geometry, Size
from jaxdata._images.pixels import central_box
from jaxdata._images.transform import Chain, Transform

__all__ = ["center_crop", "chain", "random_crop", "random_resized_crop", "resize", "resize_shorter"]


@operation
def resize(
    size: int | Size,
    *,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Boxes = None,
    min_visibility: float = 0.0,
) -> Transform:
    """Stretch images to one size, as `tf.image.resize` does. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several.
        masks, boxes, min_visibility: As for `random_crop`.

    Example:
        >>> rows = jd.from_arrays({"image": np.zeros((4, 60, 80, 3), np.uint8)})
        >>> rows.map(jd.images.resize(32)).spec["image"].shape
        (32, 32, 3)
    """
    target = height_width("size", size)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        return Geometry(0, 0, height, width, target)

    return Transform(
        plan, target, field, masks, boxes, min_visibility, method, antialias, stretches=True
    )


@operation
def resize_shorter(
    size: int,
    *,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Boxes = None,
    min_visibility: float = 0.0,
) -> Transform:
    """Scale images so that the shorter side is `size`, keeping the aspect ratio.

    The results' sides vary, so crop them before they are batched:

        small = train.map(images.resize_shorter(256, method="area")).cache("train-256")
        small.stream(256, transform=images.random_resized_crop(224))

    Args:
        size: The shorter side. The longer is rounded down, and smaller images are enlarged.
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several.
        masks, boxes, min_visibility: As for `random_crop`.

    Example:
        >>> jd.images.resize_shorter(30)({"image": np.zeros((60, 80, 3), np.uint8)})["image"].shape
        (30, 40, 3)
    """
    shorter = whole_number("size", size)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        return Geometry(0, 0, height, width, _with_shorter_side(height, width, shorter))

    return Transform(
        plan, None, field, masks, boxes, min_visibility, method, antialias, stretches=True
    )


@operation
def center_crop(
    size: int | Size,
    *,
    resize: int | Size | None = None,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Boxes = None,
    min_visibility: float = 0.0,
) -> Transform:
    """Cut out the middle of images. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        resize: First scale the shorter side to this length, keeping the aspect ratio; or
            stretch to this (height, width).
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several of one size.
        masks, boxes, min_visibility: As for `random_crop`.

    Example:
        >>> jd.images.center_crop(2)({"image": np.arange(16).reshape(4, 4)})["image"].tolist()
        [[5, 6], [9, 10]]
    """
    target = height_width("size", size)
    first = None if resize is None else height_width("resize", resize)
    is_side = np.isscalar(resize)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        scaled = first or (height, width)
        if first and is_side:
            scaled = _with_shorter_side(height, width, first[0])
        rows, columns = _spare(target, *scaled)
        top, left = rows // 2, columns // 2
        if not first:
            return Geometry(top, left, *target, target)
        return Geometry(0, 0, height, width, scaled, corner=(top, left))

    return Transform(plan, target, field, masks, boxes, min_visibility, method, antialias)


@operation
def random_crop(
    size: int | Size,
    *,
    flip: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Boxes = None,
    min_visibility: float = 0.0,
) -> Transform:
    """Cut out a part of one size from a random place, without resizing. For `transform=`.

    Args:
        size: One number for a square, or (height, width).
        flip: Also mirror half of the examples, left to right.
        field: The image field, or several of one size.
        masks: Fields of class ids, which follow the image and gain no new values; by default
            those of kind "mask". Another field of the image's size raises; `masks=()` leaves it.
        boxes: Fields of boxes, which follow the image and are clipped; by default those of kind
            "box". `()` leaves them. A box that goes takes along its entry in the fields of
            varying length beside it; `{"boxes": ["labels"]}` names those instead.
        min_visibility: A box that keeps no more than this share of its area goes.

    Example:
        >>> example = {"image": np.zeros((8, 8, 3)), "boxes": np.array([[0, 0, 1.0, 1]])}
        >>> crop = jd.images.random_crop(4, boxes="boxes")
        >>> crop(example, np.random.default_rng(0))["boxes"].tolist()
        [[0.0, 0.0, 1.0, 1.0]]
    """
    target = height_width("size", size)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        rows, columns = _spare(target, height, width)
        top, left = int(uniform[0] * (rows + 1)), int(uniform[1] * (columns + 1))
        return Geometry(top, left, *target, target, flip and uniform[2] < 0.5)

    return Transform(plan, target, field, masks, boxes, min_visibility, draws=3)


@operation
def random_resized_crop(
    size: int | Size,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Boxes = None,
    min_visibility: float = 0.0,
) -> Transform:
    """Cut out a random box and stretch it to one size: the Inception crop. For `transform=`.

    If ten boxes in a row don't fit, the largest central box within `ratio` is taken.

    Args:
        size: One number for a square, or (height, width).
        scale: Range of the box's share of the area, drawn uniformly.
        ratio: Range of its width over its height, drawn uniformly in the logarithm.
        flip: Also mirror half of the examples, left to right.
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several of one size.
        masks, boxes, min_visibility: As for `random_crop`.

    Example:
        >>> rows = jd.from_arrays({"image": np.zeros((4, 60, 80, 3), np.uint8)})
        >>> crop = jd.images.random_resized_crop(32, flip=True)
        >>> rows.stream(2, transform=crop).at(0)["image"].shape
        (2, 32, 32, 3)
    """
    target = height_width("size", size)
    min_scale, max_scale = positive_interval("scale", scale, 1.0)
    narrow, wide = positive_interval("ratio", ratio, math.inf)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        mirror, down, across = uniform[:3]
        for i in range(3, 23, 2):
            area = height * width * (min_scale + uniform[i] * (max_scale - min_scale))
            aspect = narrow * (wide / narrow) ** uniform[i + 1]
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(down * (height - h + 1)), int(across * (width - w + 1))
                break
        else:
            top, left, h, w = central_box(height, width, narrow, wide)
        return Geometry(top, left, h, w, target, flip and mirror < 0.5)

    return Transform(plan, target, field, masks, boxes, min_visibility, method, antialias, draws=23)


def chain(*transforms: Callable[..., Example]) -> Chain:
    """Apply transforms in order. For `map` or `transform=`.

    A crop that comes first still decodes only what it needs, which it can't when your own
    function calls it. Your functions are called as `fn(example, rng)` under `transform=`, all
    with one generator, and as `fn(example)` under `map`.

    Example:
        >>> def invert(example):
        ...     return {"image": 255 - example["image"]}
        >>> rows = jd.from_arrays({"image": np.zeros((4, 60, 80, 3), np.uint8)})
        >>> rows.map(jd.images.chain(jd.images.resize(1), invert))[0]["image"].tolist()
        [[[255, 255, 255]]]
    """
    if not transforms or not all(map(callable, transforms)):
        raise TypeError(
            "chain needs one or more functions, as in chain(images.center_crop(224), fn); "
            f"got {transforms!r:.80}."
        )
    return Chain(transforms)


def _spare(crop: Size, height: int, width: int) -> Size:
    """The rows and columns that a crop leaves out."""
    if height < crop[0] or width < crop[1]:
        raise ValueError(
            f"Can't crop {crop[0]}x{crop[1]} from an image of {height}x{width}. Scale it first: "
            f"pass resize={max(crop)} or more to center_crop, or chain resize_shorter before."
        )
    return height - crop[0], width - crop[1]


def _with_shorter_side(height: int, width: int, shorter: int) -> Size:
    side = min(height, width)
    return height * shorter // side, width * shorter // side
