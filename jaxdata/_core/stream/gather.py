"""The hot path: batches taken straight from decoded columns, in microseconds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.fields import Batch
from jaxdata._core.rows import pick
from jaxdata._core.stream.plan import Plan

# An order is cheapest per position at about this many.
_MAX_POSITIONS = 16384


def gatherer(plan: Plan, slots: np.ndarray) -> Callable[[int], Batch] | None:
    """A function from step to batch, if every field lies ready. Each lookup in it shows."""
    view, columns = plan.view, {}
    for name in view.fields:
        if (column := view.source.column(view.rows, name)) is None:
            return None
        columns[name] = column
    first = stop = 0
    takes: list[tuple[str, Any, Any]] = []

    def get(step: int) -> Batch:
        nonlocal first, stop, takes
        if not first <= step < stop:
            # Growing with use keeps a thousand idle streams small.
            count = 2 * (stop - first) if step == stop else 1
            count = max(1, min(count, _MAX_POSITIONS // len(slots)))
            indices = plan.indices(step, count, slots)
            takes = [(n, c.arrays[0].take, pick(c.rows, indices)) for n, c in columns.items()]
            first, stop = step, step + count
        line = step - first
        batch = {}
        for name, take, rows_by_step in takes:
            batch[name] = take(rows_by_step[line], 0)
        return batch

    return get
