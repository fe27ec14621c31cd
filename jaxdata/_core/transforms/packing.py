"""Which parts of which examples share a packed row, worked out from lengths alone.

Golden tests pin these plans: a packed dataset keeps its rows for good.
"""

import bisect
import itertools
import operator
from typing import NamedTuple

import numpy as np

from jaxdata._core.fields import Batch
from jaxdata._core.rows import span_indices


class Segments(NamedTuple):
    """The segments of some packed rows, row after row."""

    #: How many each row has.
    counts: np.ndarray
    #: For each segment: its example, its start in that example, and its length in each field.
    examples: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


def plan_best_fit(
    lengths: np.ndarray, order: np.ndarray, capacity: np.ndarray, max_segments: int, split: bool
) -> Batch:
    """Best fit decreasing, of the examples `order` with these `[examples, fields]` lengths.

    An example above the capacity is `split` at its multiples, or else cut off at it. Rows, and the
    segments within each, come in the order of their examples.
    """
    order, starts = _narrow(order), np.zeros(len(order), np.uint8)
    if split and lengths[:, 0].max() > capacity[0]:
        order, starts, lengths = _split(order, lengths, capacity)
    else:
        lengths = np.minimum(lengths, capacity).astype(np.int32)
    # A field that is as long as the first in every example, such as a mask, decides nothing.
    alike = (lengths == lengths[:, :1]).all(0) & (capacity == capacity[0])
    alike[0] = False
    row = _best_fit(lengths[:, ~alike], capacity[~alike].tolist(), max_segments)
    first = np.full(row.max() + 1, len(row), row.dtype)
    np.minimum.at(first, row, np.arange(len(row), dtype=row.dtype))
    row_ends = _narrow(np.bincount(row)[np.argsort(first)].cumsum())
    placed = np.argsort(first[row], kind="stable")
    return {
        "row_ends": row_ends,
        "examples": order[placed],
        "starts": starts[placed],
        "lengths": _narrow(lengths)[placed],
    }


def _split(order: np.ndarray, lengths: np.ndarray, capacity: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each piece's example, start and lengths, in narrow types: there may be tens of millions."""
    counts = -(-lengths[:, 0] // capacity[0])
    starts = _narrow(span_indices(np.zeros_like(counts), counts) * capacity[0])
    rest = _narrow(lengths).repeat(counts, 0) - starts[:, None]
    return order.repeat(counts), starts, np.minimum(rest, _narrow(capacity)).astype(np.int32)


def best_fit_segments(plan: Batch, rows: np.ndarray) -> Segments:
    """The segments of some rows of `plan_best_fit`."""
    ends = plan["row_ends"]
    firsts = ends[rows - 1].astype(np.int64) * (rows > 0)
    counts = ends[rows] - firsts
    chosen = span_indices(firsts, counts)
    columns = (plan[name][chosen].astype(np.int64) for name in ("examples", "starts", "lengths"))
    return Segments(counts, *columns)


def _narrow(numbers: np.ndarray) -> np.ndarray:
    largest = numbers.max()
    return numbers.astype(np.min_scalar_type(largest) if largest < 2**32 else np.int64)


def _best_fit(lengths: np.ndarray, capacity: list[int], max_segments: int) -> np.ndarray:
    """The row of each item. Equal items are placed together, so Python loops only over sizes."""
    keys = [*lengths.T[::-1], lengths.sum(1)] if len(capacity) > 1 else [lengths[:, 0]]
    order = np.lexsort([-key for key in keys])
    edges = [0, *(np.flatnonzero(np.diff(lengths[order], axis=0).any(1)) + 1).tolist(), len(order)]
    row = np.empty(len(order), np.int32 if len(order) < 2**31 else np.int64)
    open_rows, opened = _OpenRows(capacity[0]), 0
    sizes = lengths[order[edges[:-1]]].tolist()
    for size, (start, stop) in zip(sizes, itertools.pairwise(edges), strict=True):
        while start < stop:
            found = open_rows.pop_tightest(size)
            room, slots, rows = found or (capacity, max_segments, range(opened, len(order)))
            # The row that fits one item best fits the next best too, until it is full.
            each = min(*map(operator.floordiv, room, size), slots, stop - start)
            count = min(len(rows), (stop - start) // each)
            used = np.arange(rows.start, rows.start + count)
            row[order[start : start + count * each]] = used.repeat(each)
            start += count * each
            if found:
                open_rows.push(room, slots, rows[count:])
            else:
                opened += count
            left = [free - each * length for free, length in zip(room, size, strict=True)]
            open_rows.push(left, slots - each, rows[:count])
    return row


class _OpenRows:
    """Ranges of rows that have the same room left in each field, and the same free segments."""

    def __init__(self, capacity: int) -> None:
        # By the room in the first field: entries sorted by the room in the others,
        self._entries: dict[int, list[tuple[list[int], int, int, int]]] = {}
        # and the most that any of them has in the second, or 0 if there are none.
        self._roomiest = np.zeros(capacity + 1, np.int32)

    def push(self, room: list[int], slots: int, rows: range) -> None:
        if rows and slots and all(room):
            entries = self._entries.setdefault(room[0], [])
            bisect.insort(entries, (room, rows.start, rows.stop, slots))
            self._note(room[0])

    def pop_tightest(self, size: list[int]) -> tuple[list[int], int, range] | None:
        """The rows with the least room that hold this size, by the first field, then the next."""
        first, second = size[0], size[1] if size[1:] else 1
        while first < len(self._roomiest):
            first += int((self._roomiest[first:] >= second).argmax())
            if self._roomiest[first] < second:
                break
            entries = self._entries[first]
            for i in range(bisect.bisect_left(entries, ([first, *size[1:]],)), len(entries)):
                if all(map(operator.ge, entries[i][0], size)):
                    room, start, stop, slots = entries.pop(i)
                    self._note(first)
                    return room, slots, range(start, stop)
            first += 1
        return None

    def _note(self, first: int) -> None:
        entries = self._entries[first]
        self._roomiest[first] = [*entries[-1][0], 1][1] if entries else 0


def plan_concatenated(
    lengths: np.ndarray, order: np.ndarray, capacity: int, max_segments: int
) -> Batch:
    """Examples end to end. Rows need listing only when a cap on segments may end one early."""
    ends = lengths.cumsum()
    plan = {"ends": ends, "examples": _narrow(order)}
    if max_segments >= capacity:
        return plan
    cuts, example, offsets = [0], 0, ends.data
    while example < len(ends):
        last = min(example + max_segments, len(ends)) - 1
        cuts.append(min(cuts[-1] + capacity, offsets[last]))
        example = bisect.bisect_right(offsets, cuts[-1], example, last + 1)
    return plan | {"cuts": np.array(cuts)}


def concatenated_rows(plan: Batch, capacity: int) -> int:
    """The number of rows in `plan_concatenated`."""
    return len(plan["cuts"]) - 1 if "cuts" in plan else -(-int(plan["ends"][-1]) // capacity)


def concatenated_segments(plan: Batch, rows: np.ndarray, capacity: int) -> Segments:
    """The segments of some rows of `plan_concatenated`, with one length for all fields."""
    ends = plan["ends"]
    if "cuts" in plan:
        lows, highs = plan["cuts"][rows], plan["cuts"][rows + 1]
    else:
        lows = rows * capacity
        highs = np.minimum(lows + capacity, ends[-1])
    firsts = ends.searchsorted(lows, "right")
    counts = ends.searchsorted(highs) + 1 - firsts
    chosen = span_indices(firsts, counts)
    begins = ends[chosen - 1] * (chosen > 0)
    lows, highs = (
        np.maximum(lows.repeat(counts), begins),
        np.minimum(highs.repeat(counts), ends[chosen]),
    )
    examples = plan["examples"][chosen].astype(np.int64)
    return Segments(counts, examples, lows - begins, (highs - lows)[:, None])
