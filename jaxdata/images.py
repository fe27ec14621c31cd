"""Image transforms that run on the host. Each is a function of one example.

    train.stream(256, transform=images.random_resized_crop(224, flip=True))
    test.map(images.center_crop(224, resize=256))

A stack of frames, (frames, height, width, channels), gets one crop for all; where there
is no field `image`, they take `video`.
Results keep their dtype, and don't depend on whether the dataset is cached.

Resizing:
    `method` and `antialias` mean what they do in `tf.image.resize`, whose results they give to
    within one level. Integers are clipped where a cubic overshoots. Pixels can differ by one level
    between OpenCV versions or processors. Without a cache, a crop stops decoding a JPEG at the
    bottom of its box.

    A loader's `image_size=` is `resize(size)`, applied before the cache. It refuses boxes in
    pixels, and plain arrays that are named like masks or boxes, since they would stay behind. Its
    `fast_decode=True` doesn't affect other formats than JPEG, masks, or datasets that TFDS must
    decode itself.

Masks and boxes:
    - A mask takes the nearest pixel, even when it is named in `field`. A transform that your own
      function calls sees only arrays, so name masks there in `masks`. It raises for those that it
      can tell by name or values.
    - Boxes of kind "box" may have any `box_format` of TFDS: "XYXY", "YXYX" or "XYWH", in pixels
      or after "REL_" from 0 to 1. Stretching the whole image leaves the latter as they are.
    - Fields that `pad` or `buckets=` padded are padded again, with their new `_length`. Boxes of a
      fixed number, and those of a clip, keep their places and become zeros when they go.

Decoding, in every loader:
    JPEG and PNG pixels equal those of `tf.image.decode_image`, including CMYK, palette, interlaced
    and 16-bit files and conversions between channel counts. Alpha is dropped, not blended, and
    colour profiles are ignored. Folders, Parquet and Hugging Face data are turned upright by their
    EXIF orientation; TFRecords, TFDS and tar shards are not. Unlike in TensorFlow:

    - An image of one colour whose picture is all in its alpha, such as ink on a transparent ground,
      raises unless it is read with 4 channels.
    - Masks keep their ids, where TensorFlow gives a palette's brightness and scales ids.
    - An animation gives its first frame, with no frame axis.
    - Alpha added to a PNG of under 8 bits a sample is opaque.
    - A subsampled CMYK JPEG, and one with a chroma layout other than 4:4:4, 4:2:2, 4:2:0, 4:4:0,
      4:1:1 or 4:4:1, is decoded by Pillow, whose values are a few levels apart.

    A PGM or PPM is scaled so that the maximum in its header is white, as in Pillow. TIFF and
    BigTIFF are read by tifffile: grey of either polarity, palette and RGB, in strips, tiles or
    planes. Pillow reads, at 8 bits, those with CMYK, YCbCr or Lab colour, premultiplied alpha, or
    JPEG or fax compression. The orientation tag always applies. One band after RGB is the fourth
    channel; further bands, stacks of pages and volumes raise.

    Each thread decodes one image, so the first use calls `cv2.setNumThreads(1)`, unless you have
    changed that setting or set `OPENCV_FOR_THREADS_NUM`. libpng's remarks on intact files are
    filtered out of the `imagecodecs` logger.

Limits:
    - An image may have 2^28 pixels (16,384 x 16,384) and sides of 500,000, by its header. Pillow's
      lower limit also holds for what it decodes.
    - A sample may have 8 bits in JPEG, 16 in PNG, PGM and PPM, and 64 in TIFF.
    - A truncated file, or a PNG with a wrong checksum or chunk name, raises. JPEG has no checksum,
      so damage in the middle of one can decode without an error, as in TensorFlow.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxdata._core.errors import height_width, positive_interval, whole_number
from jaxdata._core.fields import Example, Size
from jaxdata._core.transforms.builtin import operation
from jaxdata._images.beside import Beside, Names
from jaxdata._images.boxes import Boxes
from jaxdata._images.geometry import Geometry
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

    After `resize_shorter`, only a later step from this module, or `map(spec=)`, gives the field a
    fixed size again.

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
