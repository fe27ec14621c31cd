"""The hot path: batches taken straight from decoded columns, in microseconds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.fields import Batch
from jaxdata._core.rows import pick
from jaxdata._core.stream.plan import Plan

# Between batches, which leave the caches cold, an order is cheapest for about this many.
_MAX_POSITIONS = 32768


def gatherer(plan: Plan, slots: np.ndarray) -> Callable[[int], Batch] | None:
    """A function from step to batch, if every field is an array in memory or in a cache.

    A batch takes so little time that each attribute lookup would add to it measurably.
    """
    view, columns = plan.view, {}
    for name in view.fields:
        column = view.source.column(view.rows, name)
        if column is None:
            return None
        columns[name] = column
    first = stop = 0
    takes: list[tuple[str, Any, Any]] = []

    def get(step: int) -> Batch:
        nonlocal first, stop, takes
        if not first <= step < stop:
            keep_freed_pages()
            # Growing with use keeps a thousand idle streams small.
            count = 2 * (stop - first) if step == stop else 1
            count = max(1, min(count, _MAX_POSITIONS // len(slots)))
            indices = plan.indices(step, count, slots)
            takes = [(name, it.array.take, pick(it.rows, indices)) for name, it in columns.items()]
            first, stop = step, step + count
        line = step - first
        batch = {}
        for name, take, rows_by_step in takes:
            batch[name] = take(rows_by_step[line], 0)
        return batch

    return get
