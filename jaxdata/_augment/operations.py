"""The augmenting operations. Their arguments are named and valued as in torchvision."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype

from jaxdata._augment import colours, pixels
from jaxdata._checks import (
    Batch,
    Key,
    Operation,
    at_least_float32,
    check_key,
    check_values,
    field_name,
    height_axis,
    is_float,
    label_rows,
    moving,
    numbers,
    on_field,
    probability,
)
from jaxdata._core.errors import height_width, positive_interval, whole_number
from jaxdata._images.beside import Beside
from jaxdata._images.pixels import central_box

_Range = tuple[float, float]

_TRIES = 10
# Resizing can round a value just past 0 or 1.
_SLACK = 1e-3


def _each_image(
    x: Any, field: str, key: Key, change: Callable[..., Array], over: Callable = jax.vmap
) -> Array:
    """`change(image, key)` of each row, on floats with channels. A video's frames share a key."""
    for _ in range(height_axis(x, field) - 1):
        change = jax.vmap(change, (0, None))

    def one(image: Array, key: Key) -> Array:
        return _like(x, change(at_least_float32(image), key))

    keys = None if key is None else jax.random.split(key, len(x))
    result = over(one)(x if x.ndim > 3 else x[..., None], keys)
    return result if x.ndim > 3 else result[..., 0]


def _branching(change: Callable[..., Array]) -> Callable[..., Array]:
    """Like `jax.vmap`, which computes every branch of a `switch`; this takes only the drawn one.

    Rows go one after another, each device doing its own. A GPU would wait for the host at every
    branch, so it gets `vmap`.
    """

    def in_turn(*rows: Array) -> Array:
        return jax.lax.map(lambda row: change(*row), rows)

    def mapped(x: Array, keys: Array) -> Array:
        mesh, loop, at_once = jax.sharding.get_abstract_mesh(), in_turn, jax.vmap(change)
        if mesh.are_all_axes_auto and len(x) % mesh.size == 0:
            split = jax.P(mesh.axis_names)
            loop = jax.shard_map(loop, in_specs=split, out_specs=split, check_vma=False)
        return jax.lax.platform_dependent(x, keys, cpu=loop, tpu=loop, default=at_once)

    return mapped


def _like(x: Any, values: Array) -> Array:
    dtype = canonicalize_dtype(x.dtype)
    return (values if is_float(x) else values.round()).astype(dtype)


def _recolouring(name: str, field: str, change: Callable[..., Array]) -> Operation:
    """The operation that applies `change(planes, key, white)` to images from 0 to 1."""

    # Without `jit`, every eager call would compile the loop again.
    @functools.partial(jax.jit, static_argnums=2)
    def compiled(x: Array, key: Array, white: int) -> Array:
        def checked(image: Array, key: Array) -> Array:
            planes = jnp.moveaxis(image, -1, 0) / white
            changed = jnp.moveaxis(change(planes, key, white), 0, -1)
            return jnp.where(_in_range(planes).all(), changed * white, jnp.nan)

        return _each_image(x, field, key, checked, _branching)

    def recolour(x: Any, key: Key) -> Any:
        check_key(key)
        height_axis(x, field)
        if x.ndim > 3 and x.shape[-1] not in (1, 3):
            raise ValueError(f"{name} needs 1 or 3 channels last, but {field!r} is {x.shape}.")
        if not is_float(x) and x.dtype not in (np.uint8, np.uint16):
            raise TypeError(f"{name} needs uint8, uint16 or floats, but {field!r} is {x.dtype}.")
        if key is None:
            return x
        white = 1 if is_float(x) else np.iinfo(x.dtype).max
        if is_float(x):
            expected = f"0 to 1. Put {name} before standardize, and after any scaling from 255"
            check_values(_in_range(at_least_float32(x)), x, field, expected)
        return compiled(x, key, white)

    return on_field(field, recolour)


def _in_range(image: Array) -> Array:
    return (image >= -_SLACK) & (image <= 1 + _SLACK)


def _random_box(
    key: Array, shape: Sequence[int], scale: _Range, aspect: _Range, margin: int = 0
) -> tuple[Array, Array]:
    """The first of ten boxes that fits, and whether one does. `aspect` is height over width."""
    draws, sides = jax.random.uniform(key, (_TRIES, 4)), jnp.array([shape[:2]])
    area = shape[0] * shape[1] * (scale[0] + draws[:, 0] * (scale[1] - scale[0]))
    ratio = aspect[0] * (aspect[1] / aspect[0]) ** draws[:, 1]
    sizes = jnp.sqrt(jnp.stack([area * ratio, area / ratio], 1)).round()
    fits = ((sizes > 0) & (sizes <= sides - margin)).all(1)
    corners = jnp.minimum(jnp.floor(draws[:, 2:] * (sides - sizes + 1)), sides - sizes)
    return jnp.concatenate([corners, sizes], 1)[fits.argmax()], fits.any()


def _colour(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str) or np.ndim(value) > 1:
        raise ValueError(f"{name} must be a number, or one for each channel; got {value!r}.")
    return tuple(np.atleast_1d(np.asarray(value, float)).tolist())


def _per_channel(colour: tuple[float, ...], image: Array) -> np.ndarray:
    if len(colour) not in (1, image.shape[-1]):
        raise ValueError(f"Got the colour {colour} for images of {image.shape[-1]} channel(s).")
    return np.array([[colour]], image.dtype)


def random_resized_crop(
    size: int | Sequence[int],
    scale: _Range = (0.08, 1.0),
    ratio: _Range = (3 / 4, 4 / 3),
    *,
    field: str = "X",
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Stretch a random box of each image to `size`, bilinear with antialiasing.

    Without a key, the box is the largest central one of `size`'s aspect ratio.

    Args:
        size: One side, or `(height, width)`.
        scale: Range of the box's share of the area.
        ratio: Range of its width over its height.
        field: Images or videos.
        masks, boxes: `()` leaves them as they are. Otherwise they raise, as they can't be moved.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> batch = {"X": np.zeros((2, 32, 48, 3), np.uint8)}
        >>> pp.random_resized_crop(16)(batch, jax.random.key(0))["X"].shape
        (2, 16, 16, 3)
    """
    target = height_width("size", size)
    scale = positive_interval("scale", scale, 1.0)
    narrow, wide = positive_interval("ratio", ratio, math.inf)

    def crop(image: Array, key: Key) -> Array:
        aspects = (target[1] / target[0],) * 2 if key is None else (narrow, wide)
        box = jnp.array(central_box(image.shape[0], image.shape[1], *aspects), float)
        if key is not None:
            drawn, fits = _random_box(key, image.shape, scale, (1 / wide, 1 / narrow))
            box = jnp.where(fits, drawn, box)
        return pixels.resize_box(image, box, target)

    operation = on_field(field, lambda x, key: _each_image(x, field, key, crop))
    return moving(operation, [field], masks, boxes)


def _jitter(name: str, value: Any, centre: float, low: float, high: float) -> _Range:
    pair = value
    if isinstance(value, Real):
        radius = float(value)
        pair = max(centre - radius, low) if centre else -radius, centre + radius
    if np.shape(pair) != (2,) or not low <= pair[0] <= pair[1] <= high:
        raise ValueError(
            f"{name} must be a number from 0, or (low, high), within {low:g} to {high:g}; "
            f"got {value!r:.80}."
        )
    return float(pair[0]), float(pair[1])


def color_jitter(
    brightness: float | _Range = 0,
    contrast: float | _Range = 0,
    saturation: float | _Range = 0,
    hue: float | _Range = 0,
    *,
    field: str = "X",
) -> Operation:
    """Change each image's colours by random amounts, in a random order; never without a key.

    Args:
        brightness: `b` draws a factor from `1 - b` to `1 + b`; a pair gives that range itself.
        contrast: Likewise.
        saturation: Likewise.
        hue: `h`, up to 0.5, draws a turn of the hue circle from `-h` to `h`; or a pair.
        field: Images or videos of 1 or 3 channels: uint8, uint16, or floats from 0 to 1.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> grey = {"X": np.full((1, 1, 1, 3), 100, np.uint8)}
        >>> pp.color_jitter(brightness=(2, 2))(grey, jax.random.key(0))["X"].tolist()
        [[[[200, 200, 200]]]]
    """
    factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    ranges = [_jitter(name, value, 1, 0, math.inf) for name, value in factors.items()]
    turns = _jitter("hue", hue, 0, -0.5, 0.5)
    changes = [colours.brightness, colours.contrast, colours.saturation, lambda image, _: image]
    lows, highs = np.transpose([*ranges, turns])

    def jitter(image: Array, key: Array, white: int) -> Array:
        draws, times = jax.random.uniform(key, (2, 4))
        amounts = lows + draws * (highs - lows)

        def blends(image: Array, due: Array) -> Array:
            for kind in times[:3].argsort():
                branch = jnp.where(due[kind], kind, len(factors))
                image = jax.lax.switch(branch, changes, image, amounts[kind])
            return image

        if turns == (0, 0):
            return blends(image, times >= 0)
        image = colours.shift_hue(blends(image, times < times[3]), amounts[3])
        return blends(image, times >= times[3])

    return _recolouring("color_jitter", field, jitter)


def rand_augment(
    num_ops: int = 2,
    magnitude: int = 9,
    num_magnitude_bins: int = 31,
    *,
    fill: float | Sequence[float] = 0,
    field: str = "X",
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Make random ones of RandAugment's 14 changes to each image; none without a key.

    On a CPU or TPU, this and `color_jitter` compute only the changes that each image drew. In a
    sharded step of your own, run them under `jax.set_mesh`, or each device does all the rows.

    big_vision's RandAugment has other changes and another scale of strengths, so tune `magnitude`.
    The input of its ViT-S/16 recipe is otherwise:

        crop = jd.images.random_resized_crop(224, scale=(0.05, 1), flip=True)  # the transform=
        prepare = chain(rename({"image": "X", "label": "y"}), rand_augment(2, 10, fill=128),
                        rescale(2 / 255, -1), mixup(1000, alpha=0.2))

    Args:
        num_ops: Changes to an image.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are.
        fill: The colour, on the images' own scale, where a shear, shift or turn leaves a gap.
        field: Images or videos of 1 or 3 channels: uint8, uint16, or floats from 0 to 1.
        masks, boxes: `()` leaves them as they are. Otherwise they raise, as they can't be moved.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> augment = jax.jit(pp.rand_augment(num_ops=1, magnitude=10, fill=128))
        >>> augment({"X": np.zeros((2, 8, 8, 3), np.uint8)}, jax.random.key(0))["X"].dtype
        dtype('uint8')
    """
    count, colour = whole_number("num_ops", num_ops, 0), _colour("fill", fill)
    top = whole_number("num_magnitude_bins", num_magnitude_bins, 2) - 1
    if whole_number("magnitude", magnitude, 0) > top:
        raise ValueError(f"magnitude must be from 0 to {top}, got {magnitude}.")

    def augment(image: Array, key: Array, white: int) -> Array:
        if not 0 <= min(colour) <= max(colour) <= white:
            raise ValueError(f"fill must be from 0 to {white}, as these images are; got {fill}.")
        gap = _per_channel(colour, image.T).T / white
        for draw in jax.random.randint(key, (count,), 0, 2 * len(colours.CHANGES)):
            image = colours.change(image, draw // 2, 1 - 2 * (draw % 2), magnitude / top, gap)
        return image

    return moving(_recolouring("rand_augment", field, augment), [field], masks, boxes)


def random_erasing(
    p: float = 0.5,
    scale: _Range = (0.02, 0.33),
    ratio: _Range = (0.3, 3.3),
    value: float | Sequence[float] | str = 0,
    *,
    field: str = "X",
) -> Operation:
    """Paint over a random box of some images; never without a key.

    Args:
        p: The share of images.
        scale: Range of the box's share of the area.
        ratio: Range of its height over its width.
        value: A number, one for each channel, or "random" for standard normal noise.
        field: Images or videos.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> erase = pp.random_erasing(p=1, scale=(0.25, 0.25), ratio=(1, 1))
        >>> int(erase({"X": np.ones((1, 8, 8))}, jax.random.key(0))["X"].sum())  # 16 of 64 go
        48
    """
    p = probability(p)
    scale = positive_interval("scale", scale, 1.0)
    ratio = positive_interval("ratio", ratio, math.inf)
    colour = None if isinstance(value, str) and value == "random" else _colour("value", value)

    def erase(image: Array, key: Array) -> Array:
        coin, place, noise = jax.random.split(key, 3)
        box, fits = _random_box(place, image.shape, scale, ratio, margin=1)
        erased = pixels.box_mask(image.shape, box) & fits & jax.random.bernoulli(coin, p)
        paint = _per_channel(colour, image) if colour else jax.random.normal(noise, image.shape)
        return jnp.where(erased, paint, image)

    def change(x: Any, key: Key) -> Any:
        check_key(key)
        if not is_float(x) and (not colour or (np.array(colour).astype(x.dtype) != colour).any()):
            raise TypeError(
                f"value={value!r} is for floats, but {field!r} is {x.dtype}. Put random_erasing "
                "after standardize."
            )
        return x if key is None else _each_image(x, field, key, erase)

    return on_field(field, change)


def _mixing(
    classes: int, alpha: float, field: str, label: str, mix: Callable[..., Any]
) -> Operation:
    """The operation in which each row takes a share of the row before it.

    `mix(x, field, shares, key)` gives the mixed field, and the shares that it really took.
    """
    if isinstance(classes, Mapping):
        field_name(classes)  # says that the parentheses are missing
    classes, field, label = whole_number("classes", classes), field_name(field), field_name(label)
    if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha!r:.80}.")

    def operation(batch: Batch, key: Key = None) -> Batch:
        if key is None and label not in batch:  # as in a prediction
            return dict(batch)
        y = numbers(batch, label, "Choose another with label=, or rename one first.")
        y = at_least_float32(label_rows(y, classes, label))
        result = {**batch, label: y}
        if key is None:
            return result
        # Padding, and rows without a label, neither give nor take.
        real = (y != 0).any(1) & jnp.reshape(batch.get("_mask", True), -1).astype(bool)
        first, second = jax.random.split(key)
        shares = jax.random.beta(first, alpha, alpha, (len(y),)) * (real & jnp.roll(real, 1))
        result[field], shares = mix(numbers(batch, field), field, shares, second)
        result[label] = jnp.clip(_interpolate(y, shares), 0, 1)
        if "_weight" in batch:
            result["_weight"] = _interpolate(at_least_float32(batch["_weight"]), shares)
        return result

    return operation


def _interpolate(x: Array, shares: Array) -> Array:
    return x + jnp.expand_dims(shares, range(1, x.ndim)) * (jnp.roll(x, 1, 0) - x)


def _blend_rows(x: Any, field: str, shares: Array, key: Array) -> Any:
    return _like(x, _interpolate(at_least_float32(x), shares)), shares


def _paste_rows(x: Any, field: str, shares: Array, key: Array) -> Any:
    axis = height_axis(x, field)
    sides = np.array([x.shape[axis : axis + 2]])
    centres = jax.random.randint(key, (len(x), 2), 0, sides)
    halves = jnp.floor(jnp.sqrt(shares)[:, None] * sides / 2)
    boxes = jnp.concatenate([centres - halves, 2 * halves], 1)
    masks = jax.vmap(functools.partial(pixels.box_mask, x.shape[axis:]))(boxes)
    pasted = jnp.expand_dims(masks, range(1, axis)) if x.ndim > 3 else masks[..., 0]
    return jnp.where(pasted, jnp.roll(x, 1, 0), x), masks.mean((1, 2, 3))


def mixup(
    classes: int,
    alpha: float = 1.0,
    *,
    field: str = "X",
    label: str = "y",
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Blend each example and its label with the one before it in the batch.

    The labels become float rows, also without a key, when nothing is mixed.

    Each row draws its own share, where torchvision draws one for the batch. `_weight` is blended
    too, and padding and unlabelled rows stay unmixed. Training `accuracy` is against the larger
    share.

    Args:
        classes: The number of classes.
        alpha: Each row's share of the other is drawn from Beta(alpha, alpha).
        field: The examples, of any shape.
        label: Class ids, or one-hot or soft rows.
        masks, boxes: `()` leaves them as they are. Otherwise they raise, as they can't be moved.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> batch = {"X": np.array([0.0, 1.0]), "y": np.array([0, 1])}
        >>> mixed = pp.mixup(classes=2)(batch, jax.random.key(0))
        >>> np.allclose(mixed["X"], mixed["y"][:, 1])  # labels mix as the examples do
        True
    """
    return moving(_mixing(classes, alpha, field, label, _blend_rows), [field], masks, boxes)


def cutmix(
    classes: int,
    alpha: float = 1.0,
    *,
    field: str = "X",
    label: str = "y",
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Paste into each image a box of the one before it, and mix the labels by area.

    The arguments, and the labels' form, are as for `mixup`.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> batch = {"X": np.stack([np.zeros((8, 8)), np.ones((8, 8))]), "y": np.array([0, 1])}
        >>> mixed = pp.cutmix(classes=2)(batch, jax.random.key(0))
        >>> np.allclose(mixed["X"].mean((1, 2)), mixed["y"][:, 1])
        True
    """
    return moving(_mixing(classes, alpha, field, label, _paste_rows), [field], masks, boxes)
