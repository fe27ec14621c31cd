"""Which fields of a batch a device can hold, and in which dtypes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._core.errors import listing


def device_fields(batch: Any) -> dict[str, Any]:
    """The fields that a device can hold."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a dict of arrays, got {type(batch).__name__}. For (X, y) pairs, pass "
            "({'X': X, 'y': y} for X, y in pairs)."
        )
    fields = {name: for_device(name, value) for name, value in batch.items()}
    numeric = {name: array for name, array in fields.items() if array is not None}
    if not numeric:
        raise ValueError(
            f"No field of the batch can go to a device: {listing(batch)}. Turn text into "
            "numbers with Dataset.map, and give varying lengths a fixed one with Dataset.pad."
        )
    return numeric


def for_device(name: str, value: Any) -> Any:
    """A field contiguous and in the dtype of devices; None for text, dates and varying lengths.

    A transfer of such an array is one copy, with no cast or transposition before it.

    Raises:
        ValueError: The field holds numbers that the device's dtype can't hold or tell apart.
    """
    if isinstance(value, jax.Array):
        return value
    column = np.asarray(value, order="C")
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
            raise ValueError(
                f"Field {name!r} is {column.dtype}, and the device's {dtype} can't tell its values "
                "apart. Subtract an offset or rescale it with Dataset.map, leave it out with "
                f"Dataset.select, or set JAX_ENABLE_X64=1. To round it anyway, store it as {dtype}."
            )
    return cast


def _loses_precision(column: np.ndarray, cast: np.ndarray) -> bool:
    """Whether rounding merges a feature's values, rather than trimming their last digits."""
    low, high = np.fmin.reduce(column), np.fmax.reduce(column)
    size, span = np.maximum(-low, high), high - low
    gap = np.spacing(size.astype(cast.dtype))
    # Probabilities may saturate, and any values may differ by float64's own rounding.
    narrow = (size > 1) & (span > 1e-13 * size) & (gap > span / 100)
    coarse = narrow | (gap > 1)
    if not coarse.any():
        return bool(column.any()) and not cast.any()
    # Timestamps and ids are close together for their size, even if this batch has no neighbours.
    lone = (np.isfinite(column).sum(0) == 1) & (high % 1 == 0)
    offset = (gap > 1) & (span < size / 100) & ((span > 0) | lone)
    values = np.unique(column[:, coarse])
    merged = len(np.unique(values.astype(cast.dtype))) < 0.9 * len(values)
    return merged or (offset & (abs(cast - column) > 0)).any()
