"""What a saved state holds of the results of a stream's functions.

A state outlives edits to code, so it knows a function by what it gives. Two states are compared
on the samples that both have.
"""

import collections
import contextlib
from typing import Any

import numpy as np

from jaxdata._core.fields import Batch, object_array
from jaxdata._core.fingerprint import array_digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.stream.plan import Plan, read_batch
from jaxdata._core.wrapper import walk

_ROWS, _FLOATS = 32, 16


def samples_of(plan: Plan) -> Batch:
    """Text and small arrays of floats, each under the words for what it is a sample of."""
    samples: dict[str, Any] = collections.defaultdict(str)
    for source in (view.source for view in walk(plan.view)):
        if source.stored:
            samples[f"the cache {source.fingerprint[:8]}-{source.maps}"] += source.stored
    # A row that can't be read raises when its turn comes, which must not stop a save before that.
    with contextlib.suppress(Exception):
        if mapped := [view for view in plan.parts or [plan.view] if view.source.maps]:
            count = _ROWS // len(mapped) or 1
            batches = [v.read(evenly_spaced(len(v.rows), count), ANY_SHAPE) for v in mapped]
            for name, field in plan.view.spec.items():
                rows = [row for batch in batches for row in batch[name]]
                samples[f"field {name!r} after map"] = _summary(rows, field.dtype)
    with contextlib.suppress(Exception):
        if plan.is_transformed:
            batch = read_batch(plan, 0, np.arange(plan.batch_size if plan.batch_transform else 1))
            shapes = {name: batch[name].shape[1:] for name in sorted(batch)}
            samples["what the transform gives"] = str(shapes)
    return {name: np.asarray(value) for name, value in samples.items()}


def _summary(rows: list, dtype: np.dtype) -> Any:
    """A digest of the values; or of floats, which may be rounded, a few and their mean size."""
    if dtype.kind not in "fV":  # bfloat16 is of the kind "V"
        return array_digest(object_array(rows))
    values = np.concatenate([[0], *rows], None, dtype=float)
    values[~np.isfinite(values)] = 0
    return np.array([*values[evenly_spaced(len(values), _FLOATS)], abs(values).mean()], dtype)
