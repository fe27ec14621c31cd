"""Which fields of a batch a device can hold, and in which dtypes."""

from typing import Any

import jax
import numpy as np

from jaxdata._core.errors import advise


def for_device(name: str, value: Any) -> Any:
    """A field in the dtype that devices hold; None for text, dates and varying lengths.

    Raises:
        ValueError: The field holds numbers that the device's dtype can't.
    """
    if isinstance(value, jax.Array):
        return value
    column = np.asarray(value)
    if column.dtype.kind in "OUSTMm":
        return None
    dtype = jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("="))
    if dtype == column.dtype:
        return column
    with np.errstate(all="ignore"):
        cast = column.astype(dtype)
        lost = cast != column if dtype.kind in "iu" else np.isinf(cast) & np.isfinite(column)
        if lost.any():
            raise ValueError(
                f"Field {name!r} holds {column[lost][0]}, which does not fit the device's {dtype}. "
                "Leave the field out with Dataset.select, map it to smaller numbers, or set "
                "JAX_ENABLE_X64=1."
            )
        if dtype.kind == "f" and column.size and _loses_precision(*np.atleast_1d(column, cast)):
            # Without the values, so that Python shows it once and not for every batch.
            advise(
                f"Field {name!r} is {column.dtype}, and the device's {dtype} can't tell its values "
                "apart. Subtract an offset or rescale it with Dataset.map, leave it out with "
                "Dataset.select, or set JAX_ENABLE_X64=1."
            )
    return cast


def _loses_precision(column: np.ndarray, cast: np.ndarray) -> bool:
    """Whether rounding changes a feature's whole units, or a hundredth of its range."""
    low, high = np.fmin.reduce(column, keepdims=True), np.fmax.reduce(column, keepdims=True)
    size, span = np.maximum(-low, high), high - low
    gap = np.spacing(size.astype(cast.dtype))
    varies = span > 1e-13 * size  # by more than float64's own rounding
    coarse = (gap > 1) | (varies & (gap > span / 100))
    return coarse.any() and (coarse & (cast != column) & np.isfinite(column)).any()
