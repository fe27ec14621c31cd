"""Digests that identify data. Saved states hold them, so their values must not change."""

import hashlib
import json
from typing import Any

import numpy as np

from jaxdata._core.fields import Batch, Spec, field_to_json

_WHOLE_BYTES = 256 << 20
_SAMPLE_BYTES = 16 << 20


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
    if array.nbytes > _WHOLE_BYTES:
        array = array[evenly_spaced(len(array), min(4096, 2 + _SAMPLE_BYTES // array[:1].nbytes))]
    state = hashlib.sha256()

    def feed(value: Any) -> None:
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


def differing(these: Batch, those: Batch) -> list[str]:
    """The fields whose content is not the same in two batches."""
    digests = [{name: array_digest(v) for name, v in batch.items()} for batch in (these, those)]
    return [name for name in {**these, **those} if digests[0].get(name) != digests[1].get(name)]
