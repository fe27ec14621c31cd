"""Operations on whole batches, for `fit(preprocess=)` or your own loop.

    prepare = chain(preprocess_batch, random_crop(28, padding=2), random_flip())
    prepare(batch, key)   # training
    prepare(batch)        # evaluation: no noise, no flip, centre crop

An operation is `op(batch, key=None) -> batch`. It is pure, works on NumPy arrays and inside `jit`,
and passes other fields through. Each example gets its own randomness. A value out of range raises
`ValueError`; inside `jit`, where nothing can raise, it becomes NaN.

An operation belongs in `preprocess=`. As a stream's `transform=` or `batch_transform=`, one that
needs a key or the batch axis raises.

Operations that take `dtype=` do their arithmetic in float32 and round once, so give it to the last.
The augmenting ones keep the dtype. They take `[batch, height, width]`, with or without channels, or
videos, whose frames all get the same change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdata import _noise
from jaxdata._augment.operations import (
    color_jitter,
    cutmix,
    mixup,
    rand_augment,
    random_erasing,
    random_resized_crop,
)
from jaxdata._augment.sound import log_mel, spec_augment
from jaxdata._checks import (
    Batch,
    Key,
    Operation,
    at_least_float32,
    check_key,
    field_name,
    height_axis,
    is_float,
    label_rows,
    moving,
    numbers,
    on_field,
    one_hot_rows,
    per_row,
    probability,
    require,
    whole_between,
)
from jaxdata._core.errors import height_width, listing, whole_number
from jaxdata._core.labels import check_weights
from jaxdata._images.beside import Beside, Names
from jaxdata._tokens import next_token, teacher_forcing

__all__ = [
    "chain",
    "class_weight",
    "color_jitter",
    "cutmix",
    "dequantize",
    "log_mel",
    "mixup",
    "next_token",
    "one_hot",
    "preprocess_batch",
    "rand_augment",
    "random_apply",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_resized_crop",
    "rename",
    "rescale",
    "reshape",
    "spec_augment",
    "stack",
    "standardize",
    "standardize_per_image",
    "teacher_forcing",
]


def _names(fields: Names) -> tuple[str, ...]:
    names = tuple(map(field_name, [fields] if isinstance(fields, str | Mapping) else fields))
    if not names:
        raise ValueError("Expected at least one field name, got none.")
    return names


def _check_float(dtype: Any) -> None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a float type, such as jnp.bfloat16; got {dtype}.")


def _in_floats(field: str, dtype: Any, change: Callable[[Array], Array]) -> Operation:
    """The operation that computes `change(x)` in float32 or wider, and gives it as `dtype`."""
    _check_float(dtype)

    def converted(x: Any, key: Key) -> Array:
        x = jnp.asarray(x if is_float(x) else x.astype(np.float32))
        return change(at_least_float32(x)).astype(x.dtype if dtype is None else dtype)

    return on_field(field, converted)


def _together(field: Names, masks: Beside, boxes: Beside, move: Callable[..., Any]) -> Operation:
    """The operation that applies `move(x, height_axis, key, is_mask)` to images of one size."""
    pictures = _names(field)
    names = pictures + _names(masks) if masks else pictures

    def operation(batch: Batch, key: Key = None) -> Batch:
        moved, sizes = {}, {}
        for name in names:
            x = numbers(batch, name)
            axis = height_axis(x, name)
            moved[name] = move(x, axis, key, name not in pictures)
            sizes[name] = x.shape[axis : axis + 2]
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Fields that move together need one height and width, got {sizes}.")
        return {**batch, **moved}

    return moving(operation, names, masks, boxes)


def chain(*ops: Operation) -> Operation:
    """Apply operations in order, giving each its own key.

    Example:
        >>> from jaxdata import preprocess as pp
        >>> prepare = pp.chain(pp.rescale(0.5), pp.reshape(-1))
        >>> prepare({"X": np.array([[[2, 4], [6, 8]]])})["X"].tolist()
        [[1.0, 2.0, 3.0, 4.0]]
    """
    for op in ops:
        if not callable(op):
            raise TypeError(f"chain takes operations, as in chain(a, b), got {op!r:.80}.")
        if op is not preprocess_batch and op in map(globals().get, __all__):
            raise TypeError(f"{op.__name__} makes an operation: write {op.__name__}(...).")

    def operation(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        for i, op in enumerate(ops):
            batch = op(batch, None if key is None else jax.random.fold_in(key, i))
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"Operation {i} of the chain returned {type(batch).__name__}, not a batch."
                )
        return dict(batch)

    return operation


def random_apply(op: Operation, p: float) -> Operation:
    """Apply `op` to each example with probability `p`; never without a key.

    The other examples stay as they are, so `op` must keep every field's shape and dtype.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> sometimes = pp.random_apply(pp.rescale(-1), p=0.25)
        >>> signs = sometimes({"X": np.ones(10_000)}, jax.random.key(0))["X"]
        >>> round(float(signs.mean()), 1)
        0.5
    """
    op, p = chain(op), probability(p)

    def operation(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        if key is None:
            return dict(batch)
        coin, key = jax.random.split(key)
        result = op(batch, key)
        for name in batch.keys() | result.keys():
            old: Any = batch.get(name)
            new = result.get(name)
            if new is old:
                continue
            if np.shape(old) != np.shape(new) or jnp.result_type(old) != jnp.result_type(new):
                raise ValueError(
                    f"random_apply needs an operation that keeps each field's shape and dtype, "
                    f"and this one changes {name!r}. Make that change for all rows first: for "
                    "example, put one_hot before random_apply(mixup(...), p)."
                )
            chosen = jax.random.bernoulli(coin, p, (len(new),))
            result[name] = jnp.where(jnp.expand_dims(chosen, range(1, new.ndim)), new, old)
        return result

    return operation


def preprocess_batch(batch: Batch, key: Key = None, *, dtype: Any = jnp.float32) -> dict[str, Any]:
    """Turn `image` into `X`, dequantized to `dtype` in [0, 1), and `label`, if present, into `y`.

    Images have 256 levels, or 65,536 if they are uint16.

    Example:
        >>> batch = {"image": np.array([[[0, 128]]], np.uint8), "label": np.array([7])}
        >>> ready = jd.preprocess.preprocess_batch(batch)
        >>> ready["X"].tolist(), ready["y"].tolist()
        ([[[0.0, 0.5]]], [7])
    """
    image = numbers(batch, "image", "Use chain(rename({...: 'X'}), dequantize()).")
    batch = dequantize("image", 65536 if image.dtype == np.uint16 else 256, dtype)(batch, key)
    return rename({"image": "X", "label": "y"} if "label" in batch else {"image": "X"})(batch)


def rename(names: Mapping[str, str]) -> Operation:
    """Rename fields by `{old: new}`. A missing field, or two with one name, raises.

    A padded field's `<old>_length` is also given as `<new>_length`, for the operations that follow.

    Example:
        >>> jd.preprocess.rename({"pixels": "X"})({"pixels": [1], "y": [0]})
        {'X': [1], 'y': [0]}
    """
    if not isinstance(names, Mapping):
        raise TypeError(f"rename takes a mapping such as {{'image': 'X'}}, got {names!r:.80}.")
    new_names = {field_name(old): field_name(new) for old, new in names.items()}

    def operation(batch: Batch, key: Key = None) -> Batch:
        for old in new_names:
            require(batch, old)
        result = [new_names.get(name, name) for name in batch]
        if clash := {name for name in result if result.count(name) > 1}:
            raise ValueError(f"Two fields would be named {listing(clash)}. Rename both.")
        lengths = {
            f"{new}_length": batch[f"{old}_length"]
            for old, new in new_names.items()
            if f"{old}_length" in batch
        }
        return lengths | dict(zip(result, batch.values(), strict=True))

    return operation


def dequantize(field: str = "X", levels: int = 256, dtype: Any = jnp.float32) -> Operation:
    """`(x + u) / levels` with `u` uniform in [0, 1); `x / levels` without a key.

    The result is inside `[x / levels, (x + 1) / levels)`, and so below 1, after rounding.

    Float input raises, since it is usually scaled already. At the most levels that float16 or
    bfloat16 can hold, the top half of the bins hold one value each and get no noise, so use float32
    for density models. The noise is a hash of the key and the element's position in the global
    batch: it doesn't depend on sharding, and is not the sequence of `jax.random.uniform`.

    Evaluation adds no noise, but a bound in bits per dimension needs it. Dequantize inside the
    loss, which always has a key, as experiments/density.py does.

    Args:
        field: Integers from 0 to `levels - 1`.
        levels: How many values there can be.
        dtype: float32, float16 (up to 2,048 levels) or bfloat16 (up to 256).

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> batch = {"X": np.array([0, 1, 3])}
        >>> pp.dequantize(levels=4)(batch)["X"].tolist()
        [0.0, 0.25, 0.75]
        >>> noisy = pp.dequantize(levels=4)(batch, jax.random.key(0))["X"]
        >>> np.floor(4 * noisy).tolist()
        [0.0, 1.0, 3.0]
    """
    field_name(field)
    levels, kind = whole_number("levels", levels), jnp.dtype(dtype).name
    if kind not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dequantize gives float32, bfloat16 or float16, got dtype={kind}.")
    max_levels = 2 ** _noise.precision(kind)
    if levels > max_levels:
        raise ValueError(
            f"{kind} can tell only {max_levels} levels apart, got levels={levels}. "
            "Use a wider dtype or fewer levels."
        )

    def change(x: Any, key: Key) -> Array:
        check_key(key)
        valid = True
        if x.dtype.kind not in "iub":
            raise TypeError(
                f"dequantize needs integers, but {field!r} is {x.dtype}. If it is already "
                "scaled, only rename it; otherwise use rescale."
            )
        if x.dtype.kind != "u" or 256**x.dtype.itemsize > levels:
            expected = f"0..{levels - 1}. Give dequantize the right levels="
            x, valid = whole_between(x, 0, levels, field, expected)
        value = _noise.dequantized(x, key, levels, jnp.dtype(kind))
        return value if valid is True else jnp.where(valid, value, jnp.nan)

    return on_field(field, change)


def rescale(
    scale: float = 1 / 255, offset: float = 0.0, field: str = "X", *, dtype: Any = None
) -> Operation:
    """`x * scale + offset`. Without a `dtype`, integers become float32 and floats keep theirs.

    Example:
        >>> jd.preprocess.rescale(1 / 128, -1)({"X": np.array([0, 192])})["X"].tolist()
        [-1.0, 0.5]
    """
    if isinstance(scale, str | Mapping):
        raise TypeError("rescale takes a number first, as in rescale(1 / 255, field='X').")
    scale, offset = float(scale), float(offset)
    return _in_floats(field, dtype, lambda x: x * scale + offset)


def standardize(mean: Any, std: Any, field: str = "X", *, dtype: Any = None) -> Operation:
    """`(x - mean) / std`, each a number or an array over the last axes, such as one per channel.

    Example:
        >>> by_column = jd.preprocess.standardize(mean=[10, 0], std=[2, 4])
        >>> by_column({"X": np.array([[12, 2], [8, 4]])})["X"].tolist()
        [[1.0, 0.5], [-1.0, 1.0]]
    """
    mean, std = np.broadcast_arrays(np.array(mean, float), np.array(std, float))
    if not (np.isfinite(mean) & np.isfinite(std) & (std > 0)).all():
        raise ValueError(
            f"standardize needs a finite mean and a positive std, got {mean} and {std}. "
            "Use a std of 1 for a constant feature, and leave out text, which has neither."
        )
    # One value serves any shape. More must never spread over the rows or add channels.
    shape = () if mean.size == 1 else mean.shape

    def change(x: Array) -> Array:
        full_rank = (1,) * (x.ndim - len(shape)) + shape
        if len(shape) >= x.ndim or any(
            n not in (1, m) for n, m in zip(full_rank, x.shape, strict=True)
        ):
            raise ValueError(
                f"mean and std have shape {shape}, but an example of {field!r} has {x.shape[1:]}."
                " The operation takes whole batches, as preprocess= does."
            )
        return (x - mean.reshape(full_rank)) / std.reshape(full_rank)

    return _in_floats(field, dtype, change)


def standardize_per_image(field: str = "X", *, dtype: Any = None) -> Operation:
    """Give each example mean 0 and deviation 1, as `tf.image.per_image_standardization` does.

    The divisor is at least `1 / sqrt(values in an example)`, so a blank image gives zeros.

    Example:
        >>> images = np.array([[[0, 2]], [[10, 50]]])
        >>> jd.preprocess.standardize_per_image()({"X": images})["X"].tolist()
        [[[-1.0, 1.0]], [[-1.0, 1.0]]]
    """

    def change(x: Array) -> Array:
        if x.ndim < 2:
            raise ValueError(f"Expected a batch of images, but {field!r} has shape {x.shape}.")
        axes = tuple(range(1, x.ndim))
        std = jnp.maximum(x.std(axes, keepdims=True), math.prod(x.shape[1:]) ** -0.5)
        return (x - x.mean(axes, keepdims=True)) / std

    # A chain refuses to be a stream's transform, where it would take rows of pixels for images.
    return chain(_in_floats(field, dtype, change))


def one_hot(classes: int, field: str = "y", *, dtype: Any = jnp.float32) -> Operation:
    """Add a last axis of `classes` floats. Label -1 gives all zeros.

    Example:
        >>> jd.preprocess.one_hot(3)({"y": np.array([2, -1])})["y"].tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    classes = whole_number("classes", classes)
    _check_float(dtype)
    return on_field(field, lambda labels, key: one_hot_rows(labels, classes, field, dtype))


def reshape(shape: int | Sequence[int], field: str = "X") -> Operation:
    """Reshape each example. One length may be -1, so `reshape(-1)` flattens.

    Example:
        >>> jd.preprocess.reshape((28, 28, 1))({"X": np.zeros((5, 784))})["X"].shape
        (5, 28, 28, 1)
    """
    lengths = tuple(whole_number("shape", n, -1) for n in np.atleast_1d(shape).tolist())

    def change(x: Any, key: Key) -> Any:
        check_key(key)
        try:
            return x.reshape(len(x), *lengths)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"An example of {field!r} has shape {x.shape[1:]}, which can't become {lengths}. "
                "Leave the batch axis out."
            ) from error

    return on_field(field, change)


def stack(fields: Sequence[str], into: str = "X", *, dtype: Any = jnp.float32) -> Operation:
    """Join scalar or vector fields, in order, into one vector of floats. They stay in the batch.

    Example:
        >>> batch = {"age": np.array([30]), "place": np.array([[0.5, 2.0]])}
        >>> jd.preprocess.stack(["age", "place"])(batch)["X"].tolist()
        [[30.0, 0.5, 2.0]]
    """
    names, into = _names(fields), field_name(into)
    _check_float(dtype)

    def operation(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        if into in batch and into not in names:
            raise ValueError(f"The batch already has {into!r}. Choose another name with into=.")
        parts = []
        for name in names:
            column = numbers(batch, name, "")
            if column.ndim not in (1, 2):
                raise ValueError(
                    f"stack joins scalars and vectors, but {name!r} has shape {column.shape}. "
                    "Flatten it with reshape(-1) first."
                )
            parts.append(column.astype(dtype).reshape(len(column), -1))
        return {**batch, into: jnp.concatenate(parts, axis=1)}

    return operation


def random_crop(
    size: int | Sequence[int],
    padding: int = 0,
    field: Names = "X",
    *,
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Cut each image to `size` at a random place; at the centre without a key.

    Args:
        size: One side, or `(height, width)`.
        padding: Zeros added on every side first.
        field: Images or videos. Several names, such as a noisy and a clean image, get one crop.
        masks: Fields of class ids to cut alike. Signed integers are padded with -1, no label.
            Another field with a value for each pixel raises; `masks=()` leaves it as it is.
        boxes: `()` leaves fields that are named like boxes as they are. Otherwise they raise.

    A field counts as a mask if it has the images' height and width; or their proportions, if it is
    `y` or is named like a mask. Beside a `y` or `label`, `image` counts as the source of `X`, and
    stays. Boxes are fields named `bbox`, `box`, `boxes`, `keypoints` or `landmarks`, or ending so
    after a `_` or `/`. A batch has no kinds, so keep such a name until the augmentation is done.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> batch = {"X": np.arange(16).reshape(1, 4, 4)}
        >>> pp.random_crop(2)(batch)["X"].tolist()
        [[[5, 6], [9, 10]]]
        >>> pp.random_crop(4, padding=1)(batch, jax.random.key(0))["X"].shape
        (1, 4, 4)
    """
    window = height_width("size", size)
    padding = whole_number("padding", padding, 0)

    def crop(x: Any, first: int, key: Key, is_mask: bool) -> Array:
        axes, sides = (first, first + 1), x.shape[first : first + 2]
        room = np.subtract(sides, window) + 2 * padding
        if room.min() < 0:
            raise ValueError(
                f"Can't crop {window} from {field!r}, whose images are {sides} with "
                f"padding={padding}."
            )
        widths = [(padding, padding) if a in axes else (0, 0) for a in range(x.ndim)]
        x = jnp.pad(x, widths, constant_values=-1 if is_mask and x.dtype.kind == "i" else 0)
        corners = room[None] // 2
        if key is not None:
            corners = jax.random.randint(key, (len(x), 2), 0, room[None] + 1)
        for i, axis in enumerate(axes):
            kept = corners[:, i, None] + jnp.arange(window[i])[None]
            kept = jnp.expand_dims(kept, [a for a in range(1, x.ndim) if a != axis])
            x = jnp.take_along_axis(x, kept, axis, mode="promise_in_bounds")
        return x

    return _together(field, masks, boxes, crop)


def random_flip(
    field: Names = "X",
    *,
    vertical: bool = False,
    masks: Beside = None,
    boxes: Beside = None,
) -> Operation:
    """Mirror each image left to right with probability 1/2; never without a key.

    Args:
        field: Images or videos. Several names, such as an image and its mask, flip together.
        vertical: Mirror top to bottom instead.
        masks, boxes: As for `random_crop`.

    Example:
        >>> import jax
        >>> from jaxdata import preprocess as pp
        >>> images = np.arange(32).reshape(8, 2, 2)
        >>> flip = pp.random_flip(["X", "mask"])
        >>> flipped = flip({"X": images, "mask": images}, jax.random.key(0))
        >>> np.array_equal(flipped["X"], flipped["mask"])
        True
    """

    def flip(x: Any, height: int, key: Key, is_mask: bool) -> Any:
        if key is None:
            return x
        flips = jnp.expand_dims(jax.random.bernoulli(key, 0.5, (len(x),)), range(1, x.ndim))
        return jnp.where(flips, jnp.flip(x, height if vertical else height + 1), x)

    return _together(field, masks, boxes, flip)


def class_weight(weights: Any, field: str = "y") -> Operation:
    """Multiply `_weight` by each row's class weight. Label -1 gets 0.

    Args:
        weights: One number per class, as `ds.class_weights()` gives.
        field: Class ids, or one-hot rows.

    Example:
        >>> jd.preprocess.class_weight([0.5, 2])({"y": np.array([1, 0, -1])})["_weight"].tolist()
        [2.0, 0.5, 0.0]
    """
    if isinstance(weights, Mapping | str):
        raise TypeError("class_weight takes one number per class: pass ds.class_weights(...).")
    table, field = check_weights(weights, "Class weights").tolist(), field_name(field)

    def operation(batch: Batch, key: Key = None) -> Batch:
        labels = label_rows(numbers(batch, field), len(table), field, "weights")
        weight = (labels * jnp.asarray([table], jnp.float32)).sum(-1)
        if "_weight" in batch:
            weight *= per_row(batch, "_weight", weight.shape)
        return {**batch, "_weight": weight}

    return operation
