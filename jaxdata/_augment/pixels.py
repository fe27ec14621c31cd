"""Changes to one image, `[height, width, channels]` from 0 to 1, as Pillow makes them.

Under `vmap` a choice between changes computes them all. So alike changes share one formula, and
the choice is between its coefficients.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

#: What `blend` moves an image away from.
BLACK, MEAN, GREY, SMOOTH = range(4)
#: RandAugment's changes, in torchvision's order.
CHANGES = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "color", "contrast", "sharpness"),
    *("posterize", "solarize", "autocontrast", "equalize"),
)
_LUMA = np.array([[[0.299, 0.587, 0.114]]], np.float32)


def resize_box(image: Array, box: Array, size: tuple[int, int]) -> Array:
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


def blend(image: Array, base: Any, factor: Any, may_smooth: bool = False) -> Array:
    """Brightness, contrast, saturation or sharpness, by `base`. A factor of 1 changes nothing."""
    grey = (image * _LUMA).sum(-1, keepdims=True) if image.shape[-1] == 3 else image
    other = jnp.where(base == GREY, grey, jnp.where(base == MEAN, grey.mean(), 0))
    if may_smooth:
        other = jnp.where(base == SMOOTH, _smooth(image), other)
    return jnp.clip(factor * image + (1 - factor) * other, 0, 1)


def _smooth(image: Array) -> Array:
    height, width, _ = image.shape
    if min(height, width) < 3:
        return image
    around = sum(image[i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3))
    return image.at[1:-1, 1:-1].set((around + 4 * image[1:-1, 1:-1]) / 13)


def shift_hue(image: Array, turns: Any) -> Array:
    """Turn the colours about the hue circle. Grey images have none."""
    import dm_pix

    with jax.numpy_rank_promotion("allow"):
        return dm_pix.adjust_hue(image, turns % 1) if image.shape[-1] == 3 else image


def change(image: Array, which: Any, sign: Any, strength: float, fill: Any) -> Array:
    """Make the change `CHANGES[which]`, at a strength from 0 to 1."""
    chosen = {name: which == i for i, name in enumerate(CHANGES)}
    height, width, _ = image.shape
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
    moved = jnp.where(inside[..., None], image.at[rows, columns].get(mode="clip"), fill)

    blends = [chosen[name] for name in ("brightness", "color", "contrast", "sharpness")]
    base = jnp.select(blends, [BLACK, GREY, MEAN, SMOOTH])
    blended = blend(image, base, 1 + sign * 0.9 * strength, may_smooth=True)

    # This is the stored level both of `x / 255` and of dequantized values.
    levels = jnp.clip((image * 256).astype(jnp.int32), 0, 255)
    dropped_bits = round(4 * strength)
    low, high = image.min((0, 1), keepdims=True), image.max((0, 1), keepdims=True)
    others = {
        "posterize": (levels >> dropped_bits << dropped_bits) / 255,
        "solarize": jnp.where(levels >= 255 * (1 - strength), 1 - image, image),
        "autocontrast": jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-9), image),
        "equalize": jax.vmap(_equalize, 2, 2)(levels) / 255,
    }
    conditions = [jnp.stack(blends).any(), *(chosen[name] for name in others)]
    return jnp.select(conditions, [blended, *others.values()], moved)


def _equalize(levels: Array) -> Array:
    counts = jnp.bincount(levels.ravel(), length=256)
    step = (levels.size - counts[levels.max()]) // 255
    table = (counts.cumsum() - counts + step // 2) // jnp.maximum(step, 1)
    return jnp.where(step > 0, jnp.minimum(table, 255)[levels], levels)
