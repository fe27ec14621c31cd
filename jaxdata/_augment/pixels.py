"""Boxes of one image, `[height, width, channels]`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdata._core.fields import Size


def resize_box(image: Array, box: Array, size: Size) -> Array:
    """Stretch `(top, left, height, width)` to `size`, bilinear with antialiasing.

    `jax.image.scale_and_translate` would blend in pixels from outside the box.
    """

    def weights(axis: int) -> Array:
        start, length = box[axis], box[axis + 2]
        step, inputs = length / size[axis], jnp.arange(image.shape[axis])[None] - start
        centres = (jnp.arange(size[axis])[:, None] + 0.5) * step
        triangle = jnp.maximum(0, 1 - jnp.abs(inputs + 0.5 - centres) / jnp.maximum(step, 1))
        inside = jnp.where((inputs >= 0) & (inputs < length), triangle, 0)
        return inside / inside.sum(1, keepdims=True)

    return jnp.einsum("ah,hwc,bw->abc", weights(0), image, weights(1), precision="highest")


def box_mask(shape: tuple[int, ...], box: Any) -> Array:
    """`[height, width, 1]`, true inside `(top, left, height, width)`."""
    rows, columns = (jnp.arange(shape[axis]) - box[axis] for axis in (0, 1))
    down, across = (rows >= 0) & (rows < box[2]), (columns >= 0) & (columns < box[3])
    return down[:, None, None] & across[None, :, None]
