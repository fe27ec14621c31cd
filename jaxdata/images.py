"""Image transforms that run on the host, one example at a time.

    train.stream(256, transform=images.random_resized_crop(224, flip=True))
    test.map(images.center_crop(224, resize=256))

A stack of frames, (frames, height, width, channels), gets one crop for all.
Results keep their dtype, and don't depend on whether the dataset is cached.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxdata._core.errors import height_width, positive_interval, whole_number
from jaxdata._core.fields import Example
from jaxdata._core.transforms.builtin import operation
from jaxdata._images.beside import Beside, Names
from jaxdata._images.geometry import Geometry, Size
from jaxdata._images.pixels import central_box
from jaxdata._images.transform import Chain, Transform

__all__ = ["center_crop", "chain", "random_resized_crop", "resize", "resize_shorter"]


@operation
def resize(
    size: int | Size,
    *,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Beside = None,
) -> Transform:
    """Stretch images to one size, as `tf.image.resize` does. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several.
        masks: Fields of class ids, which take the nearest pixel and so gain no new values. Another
            field of the image's size raises; `masks=()` leaves such fields as they are.
        boxes: `()` leaves boxes as they are. Otherwise those in pixels raise.

    Example:
        >>> rows = jd.from_arrays({"image": np.zeros((4, 60, 80, 3), np.uint8)})
        >>> rows.map(jd.images.resize(32)).spec["image"].shape
        (32, 32, 3)
    """
    target = height_width("size", size)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        return Geometry(0, 0, height, width, target)

    return Transform(plan, target, field, masks, boxes, method, antialias, stretches=True)


@operation
def resize_shorter(
    size: int,
    *,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Beside = None,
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
        masks: Fields of class ids to scale alike. Another field of the image's size raises;
            `masks=()` leaves such fields as they are.
        boxes: `()` leaves boxes as they are. Otherwise those in pixels raise.

    Example:
        >>> jd.images.resize_shorter(30)({"image": np.zeros((60, 80, 3), np.uint8)})["image"].shape
        (30, 40, 3)
    """
    shorter = whole_number("size", size)

    def plan(height: int, width: int, uniform: list[float]) -> Geometry:
        return Geometry(0, 0, height, width, _with_shorter_side(height, width, shorter))

    return Transform(plan, None, field, masks, boxes, method, antialias, stretches=True)


@operation
def center_crop(
    size: int | Size,
    *,
    resize: int | Size | None = None,
    method: str = "bilinear",
    antialias: bool = False,
    field: Names = "image",
    masks: Beside = None,
    boxes: Beside = None,
) -> Transform:
    """Cut out the middle of images. For `map` or `transform=`.

    Args:
        size: One number for a square, or (height, width).
        resize: First scale the shorter side to this length, keeping the aspect ratio; or
            stretch to this (height, width).
        method: "bilinear", "bicubic" or "area", as in `tf.image.resize`.
        antialias: Average over all the pixels that shrink into one. Slower.
        field: The image field, or several of one size.
        masks: Fields of class ids to cut alike. Another field of the image's size raises;
            `masks=()` leaves such fields as they are.
        boxes: `()` leaves boxes as they are. Otherwise they raise, as they can't be moved.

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
        if scaled[0] < target[0] or scaled[1] < target[1]:
            raise ValueError(
                f"Can't crop {target[0]}x{target[1]} from an image of {scaled[0]}x{scaled[1]}. "
                f"Pass resize={max(target)} or more to scale it first."
            )
        top, left = (scaled[0] - target[0]) // 2, (scaled[1] - target[1]) // 2
        if not first:
            return Geometry(top, left, *target, target)
        return Geometry(0, 0, height, width, scaled, corner=(top, left))

    return Transform(plan, target, field, masks, boxes, method, antialias)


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
    boxes: Beside = None,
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
        masks: Fields of class ids to cut alike. Another field of the image's size raises;
            `masks=()` leaves such fields as they are.
        boxes: `()` leaves boxes as they are. Otherwise they raise, as they can't be moved.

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

    return Transform(plan, target, field, masks, boxes, method, antialias, draws=23)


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


def _with_shorter_side(height: int, width: int, shorter: int) -> Size:
    side = min(height, width)
    return height * shorter // side, width * shorter // side
