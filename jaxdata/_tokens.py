"""A language model's inputs and targets, from packed, padded or plain rows of tokens."""

from typing import Any

import jax.numpy as jnp

from jaxdata._checks import Batch, check_values, numbers

# No label, so that the loss refuses it where a compiled program can't raise.
_INVALID = -2


def call_model(model: Any, batch: Batch) -> Any:
    """`model(batch["X"])`, with `segment_ids=` and `positions=` if the rows are packed.

    They are the fields of those names, or else the pair that `pack` made beside what is now `X`.
    """
    prefixes = [name.removesuffix("segment_ids") for name in batch if name.endswith("segment_ids")]
    for prefix in sorted(prefixes, key=lambda prefix: prefix not in ("", "X_")):
        extras = {name: batch.get(prefix + name) for name in ("segment_ids", "positions")}
        # Either name alone may mean something else, such as BERT's sentence numbers.
        if jnp.shape(batch["X"])[:2] == getattr(extras["positions"], "shape", None):
            try:
                return model(batch["X"], **extras)
            except TypeError as error:
                if "keyword argument" not in str(error):
                    raise
                raise TypeError(
                    f"The rows are packed, and the model must keep their segments apart: {error}. "
                    "Define __call__(self, x, segment_ids=None, positions=None), or use ds.pad."
                ) from error
    return model(batch["X"])


def inputs_and_targets(batch: Batch, field: str, mask: str | None) -> dict[str, Any]:
    """The fields that `preprocess.next_token` adds."""
    tokens = numbers(batch, field, "Name the token ids, as in next_token('input_ids').")
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"next_token needs integers [batch, length], but {field!r} is "
            f"{tokens.dtype}{list(tokens.shape)}."
        )
    ids = jnp.asarray(tokens.astype(jnp.int32))
    segments = _segments(batch, field, mask)
    predicted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    targets = jnp.where(predicted, ids[:, 1:], -1)
    if mask is not None:
        wanted, aligned = _loss_mask(batch, field, mask)
        targets = jnp.where(aligned[:, None], jnp.where(wanted[:, 1:], targets, -1), _INVALID)
    # Padding of -1, as class fields get, must not reach an embedding table.
    added = {
        "X": jnp.where((segments > 0) | (ids >= 0), ids, 0),
        "y": jnp.pad(targets, [(0, 0), (0, 1)], constant_values=-1),
    }
    if f"{field}_segment_ids" in batch:
        added |= {name: batch[f"{field}_{name}"] for name in ("segment_ids", "positions")}
    return added


def _segments(batch: Batch, field: str, mask: str | None) -> Any:
    """Each token's segment, from 1, and 0 for padding."""
    shape, real, length = jnp.shape(batch[field]), f"{field}_mask", f"{field}_length"
    if f"{field}_segment_ids" in batch:
        return batch[f"{field}_segment_ids"]
    # A loss mask may have the name that padding on the left gives to its own.
    if real in batch and (real != mask or (length in batch and f"{real}_length" not in batch)):
        return jnp.asarray(batch[real], jnp.int32)
    if length in batch:
        return (jnp.arange(shape[1])[None] < batch[length][:, None]).astype(jnp.int32)
    return jnp.ones(shape, jnp.int32)


def _loss_mask(batch: Batch, field: str, mask: str) -> tuple[Any, Any]:
    """Which tokens are to be predicted, and in which rows the mask lines up with the tokens."""
    wanted = numbers(batch, mask, "Pack or pad it together with the tokens.")
    if wanted.shape != jnp.shape(batch[field]):
        raise ValueError(
            f"{mask!r} has shape {wanted.shape}, but {field!r} has {jnp.shape(batch[field])}. "
            "Pack or pad them to the same length."
        )
    padded = f"{field}_length" in batch and f"{mask}_length" in batch and mask != f"{field}_mask"
    # Only padding on the left adds a mask.
    if padded and (f"{field}_mask" in batch) != (f"{mask}_mask" in batch):
        raise ValueError(f"{field!r} and {mask!r} are padded on different sides. Use one pad call.")
    aligned = jnp.ones(len(wanted), bool)
    for suffix in ("segment_ids", "length"):
        ours, theirs = batch.get(f"{field}_{suffix}"), batch.get(f"{mask}_{suffix}")
        if ours is not None and theirs is not None:
            expected = f"what '{field}_{suffix}' holds. Give {mask!r} one value for each token"
            check_values(ours == theirs, theirs, f"{mask}_{suffix}", expected)
            aligned &= (ours == theirs).reshape(len(wanted), -1).all(1)
    return wanted != 0, aligned
