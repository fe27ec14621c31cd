"""The hot path: batches taken straight from decoded columns, in microseconds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.fields import Batch
from jaxdata._core.rows import pick
from jaxdata._core.source import Column
from jaxdata._core.stream.plan import Plan

# An order is cheapest per position at about this many.
_MAX_POSITIONS = 16384
_MAX_JOINED_BYTES = 8 << 20


def gatherer(plan: Plan, slots: np.ndarray) -> Callable[[int], Batch] | None:
    """A function from step to batch, if every field is an array in memory or in a cache.

    A batch takes so little time that each attribute lookup would add to it measurably.
    """
    view, columns, room = plan.view, {}, _MAX_JOINED_BYTES
    for name in view.fields:
        column = view.source.column(view.rows, name)
        if column is None:
            return None
        size = sum(array.nbytes for array in column.arrays)
        if len(column.arrays) > 1 and size <= room:
            # Small arrays are joined once, rather than for every batch.
            column, room = Column([np.concatenate(column.arrays)], column.rows), room - size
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
            takes = [(n, *_taker(c.arrays, pick(c.rows, indices))) for n, c in columns.items()]
            first, stop = step, step + count
        line = step - first
        batch = {}
        for name, take, rows_by_step in takes:
            batch[name] = take(rows_by_step[line], 0)
        return batch

    return get


def _taker(arrays: list[np.ndarray], rows_by_step: Any) -> tuple[Any, Any]:
    """A `take` for arrays laid end to end, and its first argument for each step."""
    if len(arrays) == 1:
        return arrays[0].take, rows_by_step
    (steps, size), first = rows_by_step.shape, arrays[0]
    starts = np.cumsum([0, *map(len, arrays)])
    owners = starts[1:].searchsorted(rows_by_step, "right").astype(np.min_scalar_type(len(arrays)))
    # Each step's rows are taken array by array, and then put back in order.
    order = owners.argsort(1, kind="stable")
    flat = order + np.arange(steps)[:, None] * size
    owners, back = owners.take(flat), np.empty_like(order)
    local = rows_by_step.take(flat) - starts[owners]
    back.ravel()[flat] = np.arange(size)
    runs: list[list[tuple[Any, slice]]] = [[] for _ in range(steps)]
    lines, begins = np.nonzero(np.diff(owners, prepend=len(arrays)))
    found = np.stack([lines, owners[lines, begins], begins, np.roll(begins, -1)], 1)
    for line, owner, start, stop in found.tolist():
        runs[line].append((arrays[owner].take, slice(start, stop or size)))
    staged = np.empty((size, *first.shape[1:]), first.dtype)

    def take(line: int, axis: int) -> np.ndarray:
        for take_part, part in runs[line]:
            take_part(local[line, part], axis, staged[part], "clip")
        return staged.take(back[line], axis)

    return take, range(steps)
