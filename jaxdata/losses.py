"""Objectives for `fit`, `evaluate` and `make_train_step`.

A loss is `loss(model, batch, key) -> (per_example, {name: per_example})`. These call
`model(batch["X"])`, with `segment_ids=` and `positions=` if the rows are packed, and compare the
result with `batch["y"]`. Set options with `functools.partial`.

They return one number per row and leave weights and averaging to the caller. The `_mask` metric
marks the rows that count, so label -1, or -100, is in neither the numerator nor the denominator. A
label out of range raises `ValueError`; inside `jit`, where nothing can raise, its loss is NaN.

They compute in at least float32, and agree with Keras's. An output of shape `[batch, 1]` is aligned
with a `y` of `[batch]`; any other difference of shape raises. A `y` that was packed or padded has
no label on its padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdata._checks import Batch, Key, at_least_float32, check_values, class_ids, numbers
from jaxdata._tokens import call_model, without_padding

__all__ = ["binary_cross_entropy", "cross_entropy", "squared_error", "token_cross_entropy"]

_Model = Callable[..., Array]
_Scores = tuple[Array, dict[str, Array]]

_ADVICE = "This loss reads 'X' and 'y': pass preprocess=preprocess_batch, or rename({...})."


def _run(
    model: _Model, batch: Batch, label_smoothing: float = 0, advice: str = _ADVICE
) -> tuple[Array, Any]:
    """The model's outputs and the targets, after the checks that all losses share."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}.")
    inputs, targets = numbers(batch, "X", advice), numbers(batch, "y", advice)
    outputs = call_model(model, {**batch, "X": inputs})
    if not hasattr(outputs, "dtype"):
        raise TypeError(
            f"The model returned {type(outputs).__name__}; this loss needs one array. "
            "Write a loss(model, batch, key) for it."
        )
    return at_least_float32(outputs), targets


def _aligned(outputs: Array, targets: Any) -> tuple[Array, Array]:
    """Both in one shape. Broadcasting [B, 1] against [B] would compare every pair of rows."""
    if outputs.shape == (*targets.shape, 1):
        outputs = outputs[..., 0]
    elif targets.shape == (*outputs.shape, 1):
        targets = targets[..., 0]
    if outputs.shape != targets.shape:
        raise ValueError(
            f"The model returned shape {outputs.shape} but 'y' has shape {targets.shape}. "
            "They must be equal, apart from a last axis of length 1."
        )
    return outputs, jnp.asarray(targets.astype(outputs.dtype))


def _by_row(
    loss: Array, correct: Array, labelled: Array, valid: Any, tokens: bool = False
) -> _Scores:
    """Average over each row's labelled positions, whose number is reported for `tokens`."""
    axes = tuple(range(1, loss.ndim))
    count = jnp.sum(labelled | ~valid, axes)

    def mean(values: Array) -> Array:
        total = jnp.where(valid, jnp.where(labelled, values, 0.0), jnp.nan).sum(axes)
        return total / jnp.maximum(count, 1)

    return mean(loss), {"accuracy": mean(correct)} | (
        {"_count": count} if tokens else {"_mask": count > 0}
    )


def cross_entropy(
    model: _Model,
    batch: Batch,
    key: Key = None,
    *,
    label_smoothing: float = 0.0,
    ignore: int | None = None,
) -> _Scores:
    """`-sum(target * log_softmax(logits))`, with the metric `accuracy`.

    Args:
        model: Returns logits `[batch, classes]`. With more axes in between, as for pixels or
            tokens, a row's result is the mean over its labelled positions.
        batch: `y` holds class ids, -1 for none; or one-hot or soft targets, all 0 for none.
        key: Unused.
        label_smoothing: The share of the target spread evenly over all classes.
        ignore: A class id that counts as no label, such as the 255 of a segmentation mask.

    Example:
        >>> batch = {"X": np.log([[0.75, 0.25], [0.75, 0.25]]), "y": np.array([0, 1])}
        >>> loss, metrics = jd.losses.cross_entropy(lambda logits: logits, batch)
        >>> print(loss, metrics["accuracy"])
        [0.28... 1.38...] [1. 0.]
    """
    logits, labels = _run(model, batch, label_smoothing)
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs logits [batch, classes] of 2 or more classes, got "
            f"{logits.shape}. For one output use binary_cross_entropy or squared_error."
        )
    *positions, classes = logits.shape
    if labels.shape == logits.shape:
        labels = without_padding(labels, batch, 0)
        inside = (labels >= 0) & (labels <= 1)
        check_values(inside, labels, "y", "one-hot rows or probabilities, from 0 to 1")
        target = jnp.where(inside, labels, 0).astype(logits.dtype)
        ids = target.argmax(-1)
        valid, labelled = inside.all(-1), (labels != 0).any(-1) & (ids != ignore)
    elif labels.shape in ((*positions,), (*positions, 1)):
        if ignore is not None:
            labels = jnp.where(labels == jnp.int32(ignore), jnp.int32(-1), labels)
        ids, valid = class_ids(without_padding(labels.reshape(positions), batch), classes, "y")
        target = jax.nn.one_hot(ids, classes, dtype=logits.dtype)
        labelled = ids != -1
    else:
        raise ValueError(
            f"The model returned logits of shape {logits.shape}, so 'y' needs shape "
            f"{(*positions,)} (class ids) or {logits.shape} (one-hot), got {labels.shape}."
        )
    target = target * (1 - label_smoothing) + label_smoothing / classes
    # A class ruled out by a logit of -inf must not give 0 x inf.
    loss = -(target * jnp.where(target > 0, jax.nn.log_softmax(logits), 0)).sum(-1)
    return _by_row(loss, logits.argmax(-1) == ids, labelled, valid)


def binary_cross_entropy(
    model: _Model,
    batch: Batch,
    key: Key = None,
    *,
    label_smoothing: float = 0.0,
) -> _Scores:
    """`-y log(p) - (1 - y) log(1 - p)` for `p = sigmoid(logit)`, with the metric `accuracy`.

    Args:
        model: Returns logits shaped like `y`. A row's result is the mean over its labels.
        batch: `y` holds values from 0 to 1, or -1 for none.
        key: Unused.
        label_smoothing: How far targets move towards 1/2.

    Example:
        >>> batch = {"X": np.array([2.0, 2.0]), "y": np.array([1, 0])}
        >>> loss, metrics = jd.losses.binary_cross_entropy(lambda logits: logits, batch)
        >>> print(loss, metrics["accuracy"])
        [0.12... 2.12...] [1. 0.]
    """
    logits, labels = _aligned(*_run(model, batch, label_smoothing))
    labels = without_padding(labels, batch)
    inside, labelled = (labels >= 0) & (labels <= 1), (labels != -1) & (labels != -100)
    check_values(inside | ~labelled, labels, "y", "a label from 0 to 1, or -1 for none")
    target = jnp.where(inside, labels, 0) * (1 - label_smoothing) + label_smoothing / 2
    loss = -target * jax.nn.log_sigmoid(logits) - (1 - target) * jax.nn.log_sigmoid(-logits)
    return _by_row(loss, (logits > 0) == (labels > 0.5), labelled, inside | ~labelled)


def squared_error(model: _Model, batch: Batch, key: Key = None) -> _Scores:
    """The mean of `(output - y) ** 2` over each row, with the metric `absolute_error`.

    What `pad` or `pack` added to `y` is left out.

    Example:
        >>> batch = {"X": np.array([1.0, 2.0]), "y": np.array([2.0, 1.0])}
        >>> loss, metrics = jd.losses.squared_error(lambda x: 2 * x, batch)
        >>> print(loss, metrics["absolute_error"])
        [0. 9.] [0. 3.]
    """
    outputs, targets = _aligned(*_run(model, batch))
    error = without_padding(outputs - targets, batch, 0)
    real = without_padding(jnp.ones_like(error), batch, 0) > 0
    valid = jnp.bool(True)
    if targets.ndim > 2 and jnp.ndim(batch.get("y_length", 0)) == 1:
        # A batch doesn't say which axis was padded, but its lengths and values give that away.
        padding = jnp.where(real, jnp.nan, targets)
        valid = ~(jnp.nanmax(padding) > jnp.nanmin(padding))
        valid &= batch["y_length"].max() <= targets.shape[1]
        check_values(valid, targets, "y", "rows padded along their first axis; transpose them")
    loss, metrics = _by_row(jnp.square(error), jnp.abs(error), real, valid)
    return loss, {"absolute_error": metrics.pop("accuracy"), **metrics}


def token_cross_entropy(
    model: _Model,
    batch: Batch,
    key: Key = None,
    *,
    label_smoothing: float = 0.0,
) -> _Scores:
    """Cross-entropy in which every labelled token weighs the same, with the metric `accuracy`.

    Each row's values are means over its labelled tokens, whose number is reported as `_count`. So
    `exp` of what `evaluate` gives is the perplexity.

    Args:
        model: `model(X)` returns logits `[batch, length, vocabulary]`. It also gets `segment_ids=`
            and `positions=` where the batch has them.
        batch: `y` holds token ids, -1 for none, as `preprocess.next_token` makes them.
        key: Unused.
        label_smoothing: The share of the target spread evenly over the vocabulary.

    Example:
        >>> batch = jd.preprocess.next_token()({"tokens": np.array([[3, 1, 2]])})
        >>> uniform = lambda tokens: np.zeros((*tokens.shape, 4))
        >>> loss, metrics = jd.losses.token_cross_entropy(uniform, batch)
        >>> print(np.exp(loss).round(), metrics["_count"])  # the perplexity, over two tokens
        [4.] [2]
    """
    extras = {name: batch[name] for name in ("segment_ids", "positions") if name in batch}
    advice = "This loss reads 'X' and 'y': pass preprocess=next_token()."
    logits, labels = _run(partial(model, **extras), batch, label_smoothing, advice)
    if logits.ndim < 3 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"'y' has shape {labels.shape}, so token_cross_entropy needs logits [batch, length, "
            f"vocabulary] that start with it; got {logits.shape}."
        )
    ids, valid = class_ids(without_padding(labels, batch), logits.shape[-1], "y")
    # Picking the target's logit saves a one-hot array as large as the logits.
    target = jnp.take_along_axis(logits, jnp.maximum(ids, 0)[..., None], -1, mode="clip")[..., 0]
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    loss = jax.nn.logsumexp(logits, -1) - target
    return _by_row(loss, logits.argmax(-1) == ids, ids != -1, valid, tokens=True)
