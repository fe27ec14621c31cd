"""Row numbers, as ranges or int64 arrays, and spans of items within rows."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

Rows = range | np.ndarray

# From this mean length on, slicing each span is quicker than gathering each item.
_SLICED_BYTES = 384


def as_indices(rows: Rows) -> np.ndarray:
    """Rows as an int64 array."""
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows


def pick(rows: Rows, positions: Rows) -> Rows:
    """`rows[positions]`, never spelling out a range."""
    if isinstance(positions, range):
        stop = positions.stop if positions.stop >= 0 else None
        return rows[positions.start : stop : positions.step] if positions else range(0)
    if isinstance(rows, range):
        whole = rows.start == 0 and rows.step == 1
        return positions if whole else rows.start + positions * rows.step
    return rows[positions]


def in_pieces(rows: Rows, size: int) -> Iterator[Any]:
    """Rows in consecutive pieces of at most `size`."""
    return (rows[start : start + size] for start in range(0, len(rows), size))


def grouped(keys: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """Each distinct key, ascending, with the positions that hold it."""
    if not len(keys):
        return []
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()]
    bounds = zip(ordered[starts].tolist(), starts, [*starts[1:], len(keys)], strict=True)
    return [(key, order[start:stop]) for key, start, stop in bounds]


def by_part(rows: Rows, edges: np.ndarray) -> list[tuple[int, Rows]]:
    """For parts laid end to end: each one that has some of these rows, and which of its own."""
    if not isinstance(rows, range) or rows.step < 0:
        rows = as_indices(rows)
        return [
            (i, rows[at] - edges[i]) for i, at in grouped(edges.searchsorted(rows, "right") - 1)
        ]
    parts: list[tuple[int, Rows]] = []
    for i, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
        own = range(rows.start - start, min(rows.stop, stop) - start, rows.step)
        if own and own[-1] >= 0:
            parts.append((i, own[bisect.bisect_left(own, 0) :]))
    return parts


def distinct(rows: Rows) -> Rows:
    """Each row once, ascending."""
    if isinstance(rows, range):
        return rows if rows.step > 0 else rows[::-1]
    rows = np.sort(rows)  # np.unique hashes, which takes thirty times as long
    return rows[np.diff(rows, prepend=-1) > 0]


def search(ascending: Rows, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `rows` is among some distinct, ascending rows, and whether it is there."""
    if isinstance(ascending, range):
        found = (rows - ascending.start) // ascending.step
    else:
        found = ascending.searchsorted(rows)
    found = found.clip(0, len(ascending) - 1)
    return found, rows == pick(ascending, found)


def span_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`start, start + 1, ...` for each span, end to end."""
    ends = lengths.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + lengths, lengths)


def take_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`values[start:stop]` for each span, end to end, as a fresh array."""
    lengths, size = stops - starts, values[:1].nbytes
    short = lengths.sum() * size <= _SLICED_BYTES * len(lengths)
    if short or values.dtype == object or not values.flags.c_contiguous:
        return values.take(span_indices(starts, lengths), 0)
    # Slices of a memoryview join in two thirds of the time that NumPy's do.
    data = values.reshape(-1).view(np.uint8).data
    spans = zip(*(np.array([starts, stops], np.int64) * size).tolist(), strict=True)
    joined = bytearray().join([data[start:stop] for start, stop in spans])
    return np.frombuffer(joined, np.uint8).view(values.dtype).reshape(-1, *values.shape[1:])
