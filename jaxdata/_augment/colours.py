"""Changes to one image, `[channels, height, width]` from 0 to 1, as Pillow makes them.

With channels first, every operation runs along whole rows of pixels.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

#: RandAugment's changes, in torchvision's order.
CHANGES = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "color", "contrast", "sharpness"),
    *("posterize", "solarize", "autocontrast", "equalize"),
)
_MOVES = 5


def _blend(image: Array, other: Any, factor: Any) -> Array:
    return jnp.clip(factor * image + (1 - factor) * other, 0, 1)


def _grey(image: Array) -> Array:
    if len(image) == 1:
        return image
    return (image[0] * 0.299 + image[1] * 0.587 + image[2] * 0.114)[None]


def brightness(image: Array, factor: Any) -> Array:
    """Move the image away from black. Here and below, a factor of 1 changes nothing."""
    return _blend(image, 0, factor)


def contrast(image: Array, factor: Any) -> Array:
    """Move the image away from its mean grey."""
    return _blend(image, _grey(image).mean(), factor)


def saturation(image: Array, factor: Any) -> Array:
    """Move each pixel away from its grey."""
    return _blend(image, _grey(image), factor)


def _sharpness(image: Array, factor: Any) -> Array:
    _, height, width = image.shape
    if min(height, width) < 3:
        return image
    near = sum(image[:, i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3))
    return _blend(
        image, image.at[:, 1:-1, 1:-1].set((near + 4 * image[:, 1:-1, 1:-1]) / 13), factor
    )


def shift_hue(image: Array, turns: Any) -> Array:
    """Turn the colours about the hue circle. Grey images have none."""
    if len(image) == 1:
        return image
    red, green, blue = image
    high = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = high - jnp.minimum(jnp.minimum(red, green), blue)
    rise = jnp.where(high == red, green - blue, jnp.where(high == green, blue - red, red - green))
    primary = jnp.where(high == red, 0, jnp.where(high == green, 2, 4))
    hue = primary + rise / jnp.where(chroma > 0, chroma, 1) + 6 * turns  # in sixths of a turn
    # A channel is full within one sixth of its own hue, and falls to the least over the next.
    away = hue[None] - np.array([[[0]], [[2]], [[4]]])
    away = abs(away - 6 * (away / 6).round())
    return high[None] - chroma[None] * jnp.clip(away - 1, 0, 1)


def _move(image: Array, which: Any, sign: Any, strength: float, fill: Any) -> Array:
    chosen = {name: which == i for i, name in enumerate(CHANGES)}
    _, height, width = image.shape
    angle = chosen["rotate"] * sign * np.radians(30 * strength)
    cos, sin, shear = jnp.cos(angle), jnp.sin(angle), sign * 0.3 * strength
    y, x = jnp.mgrid[:height, :width] + 0.5
    dy, dx = y - height / 2, x - width / 2
    source_x = cos * dx - sin * dy + width / 2 + chosen["shear_x"] * shear * y
    source_y = sin * dx + cos * dy + height / 2 + chosen["shear_y"] * shear * x
    source_x += chosen["translate_x"] * sign * int(150 / 331 * width * strength)
    source_y += chosen["translate_y"] * sign * int(150 / 331 * height * strength)
    rows, columns = (jnp.floor(source).astype(jnp.int32) for source in (source_y, source_x))
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return jnp.where(inside[None], image.at[:, rows, columns].get(mode="clip"), fill)


def _autocontrast(image: Array) -> Array:
    low, high = image.min((1, 2), keepdims=True), image.max((1, 2), keepdims=True)
    return jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-9), image)


def _equalize(levels: Array) -> Array:
    counts = jnp.bincount(levels.ravel(), length=256)
    step = (levels.size - counts[levels.max()]) // 255
    table = (counts.cumsum() - counts + step // 2) // jnp.maximum(step, 1)
    return jnp.where(step > 0, jnp.minimum(table, 255)[levels], levels)


def change(image: Array, which: Any, sign: Any, strength: float, fill: Any) -> Array:
    """Make the change `CHANGES[which]`, at a strength from 0 to 1."""
    factor, dropped_bits = 1 + sign * 0.9 * strength, round(4 * strength)

    def levels() -> Array:  # the stored level both of `x / 255` and of dequantized values
        return jnp.clip((image * 256).astype(jnp.int32), 0, 255)

    branches = [
        lambda: image,
        lambda: _move(image, which, sign, strength, fill),  # one branch, for when all are computed
        lambda: brightness(image, factor),
        lambda: saturation(image, factor),
        lambda: contrast(image, factor),
        lambda: _sharpness(image, factor),
        lambda: (levels() >> dropped_bits << dropped_bits) / 255,
        lambda: jnp.where(levels() >= 255 * (1 - strength), 1 - image, image),
        lambda: _autocontrast(image),
        lambda: jax.vmap(_equalize)(levels()) / 255,
    ]
    branch = jnp.where(which > _MOVES, which - _MOVES + 1, which > 0)
    return jax.lax.switch(branch, branches)
