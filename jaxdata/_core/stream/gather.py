"""The hot path: batches taken straight from decoded columns, in microseconds."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.fields import Batch
from jaxdata._core.rows import pick
from jaxdata._core.stream.plan import Plan

# Between batches, which leave the caches cold, an order is cheapest for about this many.
_MAX_POSITIONS = 32768
# Arrays are joined once, rather than for every batch. A stream over some of their rows may copy
# that share of this, so a stream for each class takes no more in all.
_MAX_JOINED_BYTES = 128 << 20
# Each array of a field takes a pass over the batch, so more are read in the general way.
_MAX_ARRAYS = 4


def gatherer(plan: Plan, slots: np.ndarray) -> Callable[[int], Batch] | None:
    """A function from step to batch, if every field is an array in memory or in a cache.

    A batch takes so little time that each attribute lookup would add to it measurably.
    """
    view, columns = plan.view, {}
    for name in view.fields:
        column = view.source.column(view.rows, name)
        if column is None:
            return None
        arrays = column.arrays
        share = len(view.rows) / sum(map(len, arrays))
        if arrays[1:] and sum(array.nbytes for array in arrays) <= share * _MAX_JOINED_BYTES:
            arrays = [np.concatenate(arrays)]
        if len(arrays) > _MAX_ARRAYS:
            return None
        array, *others = filter(len, arrays)
        take = functools.partial(_take_across, array, others) if others else array.take
        columns[name] = take, column.rows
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
            takes = [(name, take, pick(rows, indices)) for name, (take, rows) in columns.items()]
            first, stop = step, step + count
        line = step - first
        batch = {}
        for name, take, rows_by_step in takes:
            batch[name] = take(rows_by_step[line], 0)
        return batch

    return get


def _take_across(
    first: np.ndarray, others: list[np.ndarray], rows: np.ndarray, axis: int
) -> np.ndarray:
    """`take` from arrays laid end to end. Each overwrites the rows past those before it."""
    taken, start = first.take(rows, axis, mode="clip"), len(first)
    for array in others:
        (later,) = (rows >= start).nonzero()
        taken[later] = array.take(rows[later] - start, axis, mode="clip")
        start += len(array)
    return taken
