"""The hot path: batches taken straight from decoded columns, in microseconds."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import Batch
from jaxdata._core.rows import pick
from jaxdata._core.source import Column
from jaxdata._core.stream.plan import Plan, read_batch

# An order is cheapest per position at about this many.
_MAX_POSITIONS = 16384
_MAX_JOINED_BYTES = 8 << 20


def gatherer(plan: Plan, slots: np.ndarray) -> Callable[[int], Batch] | None:
    """A function from step to batch, if every field lies ready. Each lookup in it shows."""
    view, columns, room = plan.view, {}, _MAX_JOINED_BYTES
    for name in view.fields:
        if (column := view.source.column(view.rows, name)) is None:
            return None
        # Small arrays are joined once, rather than for every batch.
        if len(column.arrays) > 1 and (size := sum(a.nbytes for a in column.arrays)) <= room:
            column, room = Column([np.concatenate(column.arrays)], column.rows), room - size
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
            takes = [(n, *_taker(c.arrays, pick(c.rows, indices))) for n, c in columns.items()]
            first, stop = step, step + count
        line = step - first
        batch = {}
        for name, take, rows_by_step in takes:
            batch[name] = take(rows_by_step[line], 0)
        return batch

    return get


def several_at_once(plan: Plan, slots: np.ndarray, count: int) -> Callable[[int], Batch]:
    """A function from step to batch that reads up to `count` steps together.

    Cutting a packed or padded batch from decoded columns costs mostly NumPy's time per call.
    """
    ready: dict[int, Batch] = {}
    following, size = 0, 0

    def get(step: int) -> Batch:
        nonlocal following, size
        if step in ready:
            return ready.pop(step)
        ready.clear()
        size = max(1, min(2 * size, count)) if step == following else 1
        following = step + size
        if size > 1:
            # A fault must wait for the step that has it.
            with contextlib.suppress(DataError):
                rows = [plan.rows_at(later, slots).rows for later in range(step, following)]
                whole = plan.view.source.read(np.concatenate(rows), plan.view.fields)
                for i, later in enumerate(range(step, following)):
                    part = slice(i * len(slots), (i + 1) * len(slots))
                    ready[later] = {name: column[part] for name, column in whole.items()}
                return ready.pop(step)
        return read_batch(plan, step, slots)

    return get


def _taker(arrays: list[np.ndarray], rows_by_step: Any) -> tuple[Any, Any]:
    """A `take` for arrays laid end to end, and its first argument for each step."""
    if len(arrays) == 1:
        return arrays[0].take, rows_by_step
    (steps, size), first = rows_by_step.shape, arrays[0]
    starts = np.cumsum([0, *map(len, arrays)])
    owners = starts[1:].searchsorted(rows_by_step, "right").astype(np.min_scalar_type(len(arrays)))
    # Each step's rows are taken array by array, and then put back in order.
    order = (owners.argsort(1, kind="stable") + np.arange(0, steps * size, size)[:, None]).ravel()
    owners = owners.ravel()[order]
    local = (rows_by_step.ravel()[order] - starts[owners]).reshape(steps, size)
    back = np.empty((steps, size), np.int64)
    back.ravel()[order] = np.tile(np.arange(size), steps)
    begins = np.ones(steps * size, bool)
    begins[1:] = owners[1:] != owners[:-1]
    begins[::size] = True
    edges = np.flatnonzero(begins)
    runs: list[list[tuple[Any, slice]]] = [[] for _ in range(steps)]
    spans = itertools.pairwise([*edges.tolist(), steps * size])
    for owner, (start, stop) in zip(owners[edges].tolist(), spans, strict=True):
        runs[start // size].append((arrays[owner].take, slice(start % size, (stop - 1) % size + 1)))
    staged = np.empty((size, *first.shape[1:]), first.dtype)

    def take(line: int, axis: int) -> np.ndarray:
        for take_part, part in runs[line]:
            take_part(local[line, part], axis, staged[part], "clip")
        return staged.take(back[line], axis)

    return take, range(steps)
