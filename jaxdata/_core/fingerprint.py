"""Digests that identify data. Saved states hold them, so their values must not change."""

import hashlib
import json
from typing import Any

import numpy as np

from jaxdata._core.fields import Batch, Spec, field_to_json

WHOLE_BYTES = 256 << 20
_SAMPLE_BYTES = 16 << 20
# How far floats of so many bytes may differ between devices, as a share of the largest.
_ROUNDING = {2: 3e-2, 4: 1e-3}


def digest(*parts: Any) -> str:
    """A short digest of JSON-compatible values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def spec_digest(spec: Spec) -> str:
    """A digest of field names and descriptions."""
    return digest({name: field_to_json(field) for name, field in spec.items()})


def evenly_spaced(length: int, max_count: int) -> np.ndarray:
    """Up to `max_count` evenly spaced positions, the first and the last among them."""
    count = min(length, max_count)
    return np.array([i * (length - 1) // max(count - 1, 1) for i in range(count)], np.int64)


def array_digest(array: np.ndarray) -> str:
    """A digest of an array's content: all of it up to 256 MiB, evenly spaced rows above."""
    if getattr(array, "nbytes", 0) > WHOLE_BYTES:
        array = array[evenly_spaced(len(array), min(4096, 2 + _SAMPLE_BYTES // array[:1].nbytes))]
    state = hashlib.sha256()

    def feed(value: Any) -> None:
        if isinstance(value, list | dict | int | None):  # of a JSON field
            value = repr(value)
        if isinstance(value, str | bytes):
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            state.update(b"%d:%s" % (len(data), data))
            return
        value = np.asarray(value)
        state.update(repr(value.shape).encode())
        if value.dtype.kind in "OUST":
            for item in value.flat:
                feed(item)
        else:
            state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)

    feed(array)
    return state.hexdigest()[:32]


def batch_digest(batch: Batch) -> str:
    """A digest of a batch's content."""
    return digest({name: array_digest(column) for name, column in batch.items()})


def check_workers_agree(theirs: Batch, ours: Batch) -> None:
    """Raise unless what workers made begins with the rows that this process makes.

    Floats may differ by rounding, as a function may run on an accelerator only here.
    """
    for name, own in ours.items():
        if name not in theirs or not is_close(theirs[name][: len(own)], own):
            raise ValueError(
                f"The function gave other values of {name!r} in a worker than it does here. Worker "
                "processes import your modules anew, so they miss globals and settings that were "
                "changed after the import; pass those in, or pass processes=None. The function "
                "must also keep no state, use no other randomness than the rng that a stream gives "
                "it, and not use hash(text)."
            )


def is_close(these: np.ndarray, those: np.ndarray) -> bool:
    """Whether two arrays are equal, or are floats that differ by no more than rounding."""
    if array_digest(these) == array_digest(those):
        return True
    if not isinstance(those, np.ndarray) or np.shape(these) != those.shape:
        return False
    if those.dtype == object:
        return all(map(is_close, these.flat, those.flat))
    if those.dtype.kind not in "fV":  # bfloat16 is of the kind "V"
        return False
    rounding = _ROUNDING.get(those.itemsize, 1e-9) * abs(those[np.isfinite(those)]).max(initial=0)
    return np.allclose(these, those, 0, rounding, equal_nan=True)
