"""Operations on whole batches, for `fit(preprocess=)` or your own loop.

    prepare = chain(preprocess_batch, random_crop(28, padding=2), random_flip())
    prepare(batch, key)   # training
    prepare(batch)        # evaluation: no noise, no flip, centre crop

An operation is `op(batch, key=None) -> batch`. It is pure, works on NumPy arrays and inside `jit`,
and passes other fields through. Each example gets its own randomness. A value out of range raises
`ValueError`; inside `jit`, where nothing can raise, it becomes NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata import _checks, _noise, _tokens
from jaxdata._augment import operations as _augment
from jaxdata._augment.operations import (
    color_jitter,
    cutmix,
    mixup,
    rand_augment,
    random_erasing,
    random_resized_crop,
)
from jaxdata._checks import FIELD_ADVICE, field_name
from jaxdata._core.errors import height_width, listing, whole_number
from jaxdata._core.labels import check_weights

__all__ = [
    "chain",
    "class_weight",
    "color_jitter",
    "cutmix",
    "dequantize",
    "mixup",
    "next_token",
    "one_hot",
    "preprocess_batch",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_resized_crop",
    "rename",
    "rescale",
    "reshape",
    "stack",
    "standardize",
    "standardize_per_image",
]

_Batch = Mapping[str, Any]
_Key = jax.Array | None
_Op = Callable[..., dict[str, Any]]

_READY = ("operation", "preprocess_batch")  # our other functions only make operations


def _names(fields: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(map(field_name, [fields] if isinstance(fields, str | Mapping) else fields))
    if not names:
        raise ValueError("Expected at least one field name, got none.")
    return names


def _floats(batch: _Batch, field: str) -> jax.Array:
    x = _checks.numbers(batch, field, FIELD_ADVICE)
    return jnp.asarray(x if _checks.is_float(x) else x.astype(np.float32))


def _float_dtype(dtype: Any) -> Any:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a float type, such as jnp.bfloat16; got {dtype}.")
    return None if dtype is None else jnp.dtype(dtype).name


def _at_least_32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def chain(*ops: _Op) -> _Op:
    """Apply operations in order, giving each its own key."""
    for op in ops:
        if not callable(op):
            raise TypeError(f"chain takes operations, as in chain(a, b), got {op!r:.80}.")
        if (
            getattr(op, "__module__", "") in (__name__, _augment.__name__)
            and op.__name__ not in _READY
        ):
            raise TypeError(f"{op.__name__} makes an operation: write {op.__name__}(...).")

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        for i, op in enumerate(ops):
            batch = op(batch, None if key is None else jax.random.fold_in(key, i))
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"Operation {i} of the chain returned {type(batch).__name__}, not a batch."
                )
        return dict(batch)

    return operation


def preprocess_batch(
    batch: _Batch, key: _Key = None, *, dtype: Any = jnp.float32
) -> dict[str, Any]:
    """Turn `image` into `X`, dequantized to `dtype` in [0, 1), and `label`, if present, into `y`.

    Images have 256 levels, or 65,536 if they are uint16.
    """
    image = _checks.numbers(batch, "image", "Use chain(rename({...: 'X'}), dequantize()).")
    batch = dequantize("image", 65536 if image.dtype == np.uint16 else 256, dtype)(batch, key)
    return rename({"image": "X", "label": "y"} if "label" in batch else {"image": "X"})(batch)


def rename(names: Mapping[str, str]) -> _Op:
    """Rename fields by `{old: new}`. A missing field, or two with one name, raises."""
    if not isinstance(names, Mapping):
        raise TypeError(f"rename takes a mapping such as {{'image': 'X'}}, got {names!r:.80}.")
    pairs = tuple((field_name(old), field_name(new)) for old, new in names.items())

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        new_names = dict(pairs)
        for old in new_names:
            _checks.require(batch, old)
        result = [new_names.get(name, name) for name in batch]
        if clash := {name for name in result if result.count(name) > 1}:
            raise ValueError(f"Two fields would be named {listing(clash)}. Rename both.")
        return dict(zip(result, batch.values(), strict=True))

    return operation


def dequantize(field: str = "X", levels: int = 256, dtype: Any = jnp.float32) -> _Op:
    """`(x + u) / levels` with `u` uniform in [0, 1); `x / levels` without a key.

    The result is inside `[x / levels, (x + 1) / levels)`, and so below 1, after rounding.

    Args:
        field: Integers from 0 to `levels - 1`.
        levels: How many values there can be.
        dtype: float32, float16 (up to 2,048 levels) or bfloat16 (up to 256).
    """
    field, levels, kind = field_name(field), whole_number("levels", levels), jnp.dtype(dtype).name
    if kind not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dequantize gives float32, bfloat16 or float16, got dtype={kind}.")
    if levels > (max_levels := 2 ** _noise.precision(kind)):
        raise ValueError(
            f"{kind} can tell only {max_levels} levels apart, got levels={levels}. "
            "Use a wider dtype or fewer levels."
        )

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        x, valid = _checks.numbers(batch, field, FIELD_ADVICE), True
        if x.dtype.kind not in "iub":
            raise TypeError(
                f"dequantize needs integers, but {field!r} is {x.dtype}. If it is already "
                "scaled, only rename it; otherwise use rescale."
            )
        if x.dtype.kind != "u" or 256**x.dtype.itemsize > levels:
            expected = f"0..{levels - 1}. Give dequantize the right levels="
            x, valid = _checks.whole_between(x, 0, levels, field, expected)
        value = _noise.spread(x, key, levels, jnp.dtype(kind))
        return {**batch, field: value if valid is True else jnp.where(valid, value, jnp.nan)}

    return operation


def rescale(
    scale: float = 1 / 255, offset: float = 0.0, field: str = "X", *, dtype: Any = None
) -> _Op:
    """`x * scale + offset`. Without a `dtype`, integers become float32 and floats keep theirs."""
    if isinstance(scale, str | Mapping):
        raise TypeError("rescale takes a number first, as in rescale(1 / 255, field='X').")
    scale, offset, field = float(scale), float(offset), field_name(field)
    dtype = _float_dtype(dtype)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        x = _floats(batch, field)
        return {**batch, field: (_at_least_32(x) * scale + offset).astype(dtype or x.dtype)}

    return operation


def standardize(mean: Any, std: Any, field: str = "X", *, dtype: Any = None) -> _Op:
    """`(x - mean) / std`, each a number or an array over the last axes, such as one per channel."""
    field, dtype = field_name(field), _float_dtype(dtype)
    mean, std = np.broadcast_arrays(np.asarray(mean, np.float64), np.asarray(std, np.float64))
    if not (np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all()):
        raise ValueError(
            f"standardize needs a finite mean and a positive std, got {mean} and {std}. "
            "Use a std of 1 for a constant feature, and leave out text, which has neither."
        )
    shape, means, stds = mean.shape, tuple(mean.ravel().tolist()), tuple(std.ravel().tolist())

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        x = _floats(batch, field)
        # One value serves any shape. More must never spread over the rows or add channels.
        own = () if len(means) == 1 else shape
        pairs = zip(reversed(own), reversed(x.shape), strict=False)
        if len(own) >= x.ndim or any(n not in (1, m) for n, m in pairs):
            raise ValueError(
                f"mean and std have shape {shape}, but an example of {field!r} has {x.shape[1:]}."
            )
        full_rank = (1,) * (x.ndim - len(own)) + own
        centred = _at_least_32(x) - np.reshape(means, full_rank)
        return {**batch, field: (centred / np.reshape(stds, full_rank)).astype(dtype or x.dtype)}

    return operation


def standardize_per_image(field: str = "X", *, dtype: Any = None) -> _Op:
    """Give each example mean 0 and deviation 1, as `tf.image.per_image_standardization` does.

    The divisor is at least `1 / sqrt(values in an example)`, so a blank image gives zeros.
    """
    field, dtype = field_name(field), _float_dtype(dtype)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        x = _floats(batch, field)
        if x.ndim < 2:
            raise ValueError(f"Expected a batch of images, but {field!r} has shape {x.shape}.")
        wide, axes = _at_least_32(x), tuple(range(1, x.ndim))
        std = jnp.maximum(wide.std(axes, keepdims=True), math.prod(x.shape[1:]) ** -0.5)
        centred = wide - wide.mean(axes, keepdims=True)
        return {**batch, field: (centred / std).astype(dtype or x.dtype)}

    return operation


def one_hot(classes: int, field: str = "y", *, dtype: Any = jnp.float32) -> _Op:
    """Add a last axis of `classes` floats. Label -1 gives all zeros."""
    classes, field = whole_number("classes", classes), field_name(field)
    dtype = _float_dtype(dtype)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        labels = _checks.numbers(batch, field, FIELD_ADVICE)
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
        ids, valid = _checks.class_ids(labels, classes, field)
        hot = jax.nn.one_hot(ids, classes, dtype=dtype)
        return {**batch, field: hot if valid is True else jnp.where(valid[..., None], hot, jnp.nan)}

    return operation


def reshape(shape: int | Sequence[int], field: str = "X") -> _Op:
    """Reshape each example. One length may be -1, so `reshape(-1)` flattens."""
    lengths = tuple(whole_number("shape", n, -1) for n in np.atleast_1d(shape).tolist())
    field = field_name(field)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        x = _checks.numbers(batch, field, FIELD_ADVICE)
        try:
            return {**batch, field: x.reshape(len(x), *lengths)}
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"An example of {field!r} has shape {x.shape[1:]}, which can't become {lengths}. "
                "Leave the batch axis out."
            ) from error

    return operation


def stack(fields: Sequence[str], into: str = "X", *, dtype: Any = jnp.float32) -> _Op:
    """Join scalar or vector fields, in order, into one vector of floats. They stay in the batch."""
    names, into = _names(fields), field_name(into)
    dtype = _float_dtype(dtype)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        if into in batch and into not in names:
            raise ValueError(f"The batch already has {into!r}. Choose another name with into=.")
        columns = [_checks.numbers(batch, name) for name in names]
        for name, column in zip(names, columns, strict=True):
            if column.ndim not in (1, 2):
                raise ValueError(
                    f"stack joins scalars and vectors, but {name!r} has shape {column.shape}. "
                    "Flatten it with reshape(-1) first."
                )
        parts = [column.astype(dtype).reshape(len(column), -1) for column in columns]
        return {**batch, into: jnp.concatenate(parts, axis=1)}

    return operation


def random_crop(
    size: int | Sequence[int], padding: int = 0, field: str | Sequence[str] = "X"
) -> _Op:
    """Cut each image to `size` at a random place; at the centre without a key.

    Args:
        size: One side, or `(height, width)`.
        padding: Zeros added on every side first.
        field: Images or videos. Several names, such as an image and its mask, get the same crop.
    """
    window = height_width("size", size)
    padding, names = whole_number("padding", padding, 0), _names(field)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        result = dict(batch)
        for name, (x, first) in _checks.pictures(batch, names).items():
            axes = first, first + 1
            if any(x.shape[a] + 2 * padding < n for a, n in zip(axes, window, strict=True)):
                raise ValueError(
                    f"Can't crop {window} from {name!r}, whose images are "
                    f"{x.shape[first : first + 2]} with padding={padding}."
                )
            x = jnp.pad(x, [(padding,) * 2 if a in axes else (0, 0) for a in range(x.ndim)])
            room = np.subtract(x.shape[first : first + 2], window)
            ends = room[None] + 1
            corners = None if key is None else jax.random.randint(key, (len(x), 2), 0, ends)
            for i, axis in enumerate(axes):
                if corners is None:
                    x = jax.lax.slice_in_dim(x, room[i] // 2, room[i] // 2 + window[i], axis=axis)
                else:
                    kept = corners[:, i, None] + jnp.arange(window[i])[None]
                    kept = jnp.expand_dims(kept, [a for a in range(1, x.ndim) if a != axis])
                    x = jnp.take_along_axis(x, kept, axis, mode="promise_in_bounds")
            result[name] = x
        return result

    return operation


def random_flip(field: str | Sequence[str] = "X", *, vertical: bool = False) -> _Op:
    """Mirror each image left to right with probability 1/2; never without a key.

    Args:
        field: Images or videos. Several names, such as an image and its mask, flip together.
        vertical: Mirror top to bottom instead.
    """
    names = _names(field)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        result = dict(batch)
        for name, (x, height) in _checks.pictures(batch, names).items():
            if key is not None:
                flips = jnp.expand_dims(jax.random.bernoulli(key, 0.5, (len(x),)), range(1, x.ndim))
                result[name] = jnp.where(flips, jnp.flip(x, height if vertical else height + 1), x)
        return result

    return operation


def class_weight(weights: Any, field: str = "y") -> _Op:
    """Multiply `_weight` by each row's class weight. Label -1 gets 0.

    Args:
        weights: One number per class, as `ds.class_weights()` gives.
        field: Class ids, or one-hot rows.
    """
    if isinstance(weights, Mapping | str):
        raise TypeError("class_weight takes one number per class: pass ds.class_weights(...).")
    table, field = tuple(check_weights(weights, "Class weights").tolist()), field_name(field)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        labels = _checks.numbers(batch, field, FIELD_ADVICE)
        if labels.shape[1:] in ((), (1,)):
            labels = one_hot(len(table), field)(batch)[field]
        elif labels.shape[1:] != (len(table),):
            raise ValueError(
                f"class_weight has {len(table)} weights, so {field!r} needs shape [batch] or "
                f"[batch, {len(table)}], got {labels.shape}."
            )
        weight = (labels * jnp.asarray([table], jnp.float32)).sum(-1)
        if "_weight" in batch:
            before = _checks.numbers(batch, "_weight")
            if before.shape not in (weight.shape, (*weight.shape, 1)):
                raise ValueError(f"'_weight' needs one number per row, got shape {before.shape}.")
            weight = weight * before.reshape(-1)
        return {**batch, "_weight": weight}

    return operation


def next_token(field: str = "tokens", *, mask: str | None = None) -> _Op:
    """Make `X`, and `y` of the same length: the next token of the same segment, or else -1.

    Rows may be packed, padded on either side, or plain. Packed ones also get `segment_ids` and
    `positions`, for `losses.token_cross_entropy` to hand to the model.

    Args:
        field: Token ids, `[batch, length]`.
        mask: A field, packed or padded alike, that is 1 on the tokens to be predicted.
    """
    field, mask = field_name(field), None if mask is None else field_name(mask)

    def operation(batch: _Batch, key: _Key = None) -> dict[str, Any]:
        return {**batch, **_tokens.inputs_and_targets(batch, field, mask)}

    return operation
