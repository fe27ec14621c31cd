"""Bicubic and area resizing with TensorFlow's weights, one axis after the other.

OpenCV's cubic kernel is a sharper one, and Pillow's always antialiases.
"""

import functools
from typing import Any

import numpy as np

from jaxdata._core.fields import Size

# Without antialiasing, TensorFlow looks its cubic weights up in a table of this many steps.
_TABLE_STEPS = 1024


def resample(array: np.ndarray, size: Size, method: str, antialias: bool) -> np.ndarray:
    """An HxWxC array at another size, as floats."""
    values = array.astype(np.result_type(array.dtype, np.float32), copy=False)
    for new in size:
        old, *rest = values.shape
        flat = _weights(old, new, method, antialias) @ values.reshape(old, -1)
        values = flat.reshape(new, *rest).swapaxes(0, 1)
    return values


@functools.lru_cache(1024)
def _weights(old: int, new: int, method: str, antialias: bool) -> Any:
    """The sparse matrix that makes `new` pixels of `old`."""
    import scipy.sparse

    scale = float(np.float32(old) / np.float32(new))
    centres = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * scale - 0.5
    stretch = max(scale, 1) if antialias else 1
    if method == "bicubic" and not antialias:
        centres = np.rint(centres * _TABLE_STEPS) / _TABLE_STEPS
    reach = (scale + 1) / 2 if method == "area" else 2 * stretch
    taps = np.ceil(centres - reach).astype(np.int32) + np.arange(int(2 * reach) + 1, dtype=np.int32)
    distance = np.abs(taps - centres)
    if method == "area":
        weights = (reach - distance).clip(0, min(scale, 1))
    else:
        weights = _keys_cubic(distance / stretch)
    weights *= (taps >= 0) & (taps < old)
    weights /= weights.sum(1, keepdims=True)
    used = weights != 0
    starts = np.append(0, used.sum(1).cumsum())
    return scipy.sparse.csr_array(
        (weights[used].astype(np.float32), taps[used], starts), (new, old)
    )


def _keys_cubic(x: np.ndarray) -> np.ndarray:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.where(x < 1, near, far * (x < 2))
