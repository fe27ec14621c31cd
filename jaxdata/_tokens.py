"""A language model's inputs and targets, from packed, padded or plain rows of tokens."""

from typing import Any

import jax.numpy as jnp

from jaxdata._checks import Batch, Key, Operation, check_values, field_name, numbers

# No label, so that the loss refuses it where a compiled program can't raise.
_INVALID = -2


def next_token(field: str = "tokens", *, mask: str | None = None) -> Operation:
    """Make `X`, and `y` of the same length: the next token of the same segment, or else -1.

    Rows may be packed, padded on either side, or plain. Packed ones also get `segment_ids` and
    `positions`, which the losses hand to the model. An `attention_mask` marks padding with 0.

    Args:
        field: Token ids, `[batch, length]`.
        mask: A field, packed or padded alike, that is 1 on the tokens to be predicted; or Hugging
            Face's labels, which repeat the tokens and are -100 on the others. By default it is
            `<field>_loss_mask`, or else a field `labels` that does so. Labels that hold other
            values than the tokens raise.

    Example:
        >>> batch = {"tokens": np.array([[5, 6, 7, 0]]), "tokens_length": np.array([3])}
        >>> jd.preprocess.next_token()(batch)["y"].tolist()
        [[6, 7, -1, -1]]
    """
    field, mask = field_name(field), None if mask is None else field_name(mask)

    def operation(batch: Batch, key: Key = None) -> Batch:
        return {**batch, **_inputs_and_targets(batch, field, mask)}

    return operation


def teacher_forcing(field: str = "targets", *, start: int = 0) -> Operation:
    """Make `decoder_inputs`, the targets one step later, and `y`, the targets with -1 on padding.

    Rows may be packed, padded on either side, or plain. Negative ids, such as -100, and zeros of
    `<field>_loss_mask` also become -1 in `y`. The encoder's fields are left as they are.

    Args:
        field: The token ids that the decoder is to write, `[batch, length]`.
        start: The decoder's first input, in each segment.

    Example:
        >>> batch = {"targets": np.array([[5, 6, 7, 0]]), "targets_length": np.array([3])}
        >>> batch = jd.preprocess.teacher_forcing(start=1)(batch)
        >>> batch["decoder_inputs"].tolist(), batch["y"].tolist()
        ([[1, 5, 6, 0]], [[5, 6, 7, -1]])
    """
    field_name(field)

    def operation(batch: Batch, key: Key = None) -> Batch:
        ids, segments = _token_ids(batch, field), _segments(batch, field)
        first = jnp.diff(segments, prepend=0) != 0
        inputs = jnp.where(first, start, jnp.roll(ids, 1, 1).clip(0)) * (segments > 0)
        wanted = (segments > 0) & (batch.get(f"{field}_loss_mask", 1) != 0)
        return {**batch, "decoder_inputs": inputs, "y": jnp.where(wanted, ids, -1).clip(-1)}

    return operation


def call_model(model: Any, batch: Batch) -> Any:
    """`model(batch["X"])`, with `segment_ids=` and `positions=` if the rows are packed.

    They are the fields of those names, or else the pair that `pack` made beside what is now `X`.
    """
    for name in ("segment_ids", "X_segment_ids", *batch):
        # Either name alone may mean something else, such as BERT's sentence numbers.
        positions = name.replace("segment_ids", "positions")
        if name != positions and positions in batch and _shape(batch, name) == batch["X"].shape[:2]:
            try:
                return model(batch["X"], segment_ids=batch[name], positions=batch[positions])
            except TypeError as error:
                error.add_note(
                    "The rows are packed, so the model must take segment_ids= and positions=, "
                    "and keep the segments apart. If it can't, use ds.pad in place of ds.pack."
                )
                raise
    return model(batch["X"])


def without_padding(values: Any, batch: Batch, fill: int = -1) -> Any:
    """Values shaped like `y`, with `fill` where `pad` or `pack` filled that, mostly with 0."""
    if values.ndim < 2 or not batch.keys() & {"y_length", "y_segment_ids"}:
        return values
    # Transposed, so that what marks the first axes broadcasts over the others.
    if len(_shape(batch, "y_length")) == 2:
        places = jnp.indices(values.shape[1 : 1 + batch["y_length"].shape[1]])
        real = (places.T[..., None, :] < batch["y_length"]).all(-1)
    else:
        real = _segments(batch, "y").T > 0
    return jnp.where(real, values.T, jnp.int32(fill)).T


def _shape(batch: Batch, name: str) -> tuple[int, ...]:
    return getattr(batch.get(name), "shape", ())


def _token_ids(batch: Batch, field: str) -> Any:
    tokens = numbers(batch, field, "Name the token ids, as in field='input_ids'.")
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"The operation needs integers [batch, length], but {field!r} is "
            f"{tokens.dtype}{list(tokens.shape)}. It takes whole batches, as preprocess= does."
        )
    return tokens.astype(jnp.int32)


def _inputs_and_targets(batch: Batch, field: str, mask: str | None) -> dict[str, Any]:
    ids = _token_ids(batch, field)
    batch = {**batch, field: ids}
    if mask is None and f"{field}_loss_mask" in batch:
        mask = f"{field}_loss_mask"
    segments, aligned, wanted = _segments(batch, field, mask), True, True
    # As Hugging Face names it. Beside `input_ids`, the bare name is no other field's.
    owned = "input_ids" in field or "input_ids" in batch
    attention = f"{field.removesuffix('input_ids') if owned else ''}attention_mask"
    if len(_shape(batch, attention)) == 2:
        attended, aligned = _beside(batch, field, attention)
        segments = segments * attended
    if mask or _shape(batch, "labels") == ids.shape:
        marks, lined_up = _beside(batch, field, mask or "labels")
        wanted, valid = _wanted(marks, ids, segments > 0, mask)
        aligned = aligned & lined_up & valid
    predicted = wanted & (segments > 0) & (segments == jnp.roll(segments, 1, 1))
    targets = jnp.where(aligned, jnp.where(predicted, ids, -1), _INVALID)
    # Padding of -1, as class fields get, must not reach an embedding table.
    added = {
        "X": jnp.where((segments > 0) | (ids >= 0), ids, 0),
        "y": jnp.pad(targets[:, 1:], [(0, 0), (0, 1)], constant_values=-1),
    }
    if f"{field}_segment_ids" in batch:
        added |= {name: batch[f"{field}_{name}"] for name in ("segment_ids", "positions")}
    return added


def _segments(batch: Batch, field: str, mask: str | None = None) -> Any:
    """Each token's segment, from 1, and 0 for padding."""
    width, real, length = _shape(batch, field)[1], f"{field}_mask", f"{field}_length"
    if f"{field}_segment_ids" in batch:
        return batch[f"{field}_segment_ids"]
    # A loss mask may have the name that padding on the left gives to its own.
    if real in batch and (real != mask or (length in batch and f"{real}_length" not in batch)):
        return batch[real]
    return jnp.arange(width)[None] < jnp.reshape(batch.get(length, width), (-1, 1))


def _beside(batch: Batch, field: str, mask: str) -> tuple[Any, Any]:
    """A field with a value for each token, and in which rows it lines up with the tokens."""
    values = numbers(batch, mask, "Pack or pad it together with the tokens.")
    if values.shape != _shape(batch, field):
        raise ValueError(
            f"{mask!r} has shape {values.shape}, but {field!r} has {_shape(batch, field)}. "
            "Pack or pad them to the same length."
        )
    if all({f"{name}_length", f"{name}_segment_ids"} & batch.keys() for name in (field, mask)):
        aligned = _segments(batch, field, mask) == _segments(batch, mask)
        expected = (
            f"one value for each token of {field!r}, and no padding on different sides. Pack or "
            "pad them in one call"
        )
        check_values(aligned, values, mask, expected)
        return values, aligned.all(1, keepdims=True)
    return values, True


def _wanted(marks: Any, ids: Any, real: Any, mask: str | None) -> tuple[Any, Any]:
    """Which tokens are to be predicted, and where `marks` can be read.

    A row of Hugging Face's labels repeats the tokens, but for -100 on those to be left out. So
    it is told from a mask, whose 0 means the same, even if it has no -100.
    """
    is_labels = ((marks == ids) | (marks < 0) | ~real).all(1, keepdims=True)
    valid = is_labels | ~real | ((marks >= 0) & ((marks <= 1) | (mask != "labels")))
    expected = (
        "the tokens themselves, unshifted, and -100 on those not to be predicted. For targets of "
        "your own, use rename({...: 'X', ...: 'y'}) in place of next_token"
    )
    check_values(valid, marks, mask or "labels", expected)
    return jnp.where(is_labels, marks >= 0, (marks != 0) | (mask is None)), valid
