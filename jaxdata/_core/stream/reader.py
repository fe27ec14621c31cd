"""Reading a plan's batches quickly: by gathering from columns, or ahead on threads or processes."""

import functools
import threading
import warnings
from collections.abc import Callable

import numpy as np

from jaxdata._core.fields import Batch, is_dense, join, row_bytes
from jaxdata._core.rows import as_indices, pick
from jaxdata._core.stream.gather import gatherer, several_at_once
from jaxdata._core.stream.in_processes import CHECKED_ROWS, ProcessPrefetcher
from jaxdata._core.stream.order import BlockShuffled
from jaxdata._core.stream.plan import Plan, read_batch
from jaxdata._core.stream.prefetch import Job, Join, Prefetcher
from jaxdata._core.workers.threads import default_threads, new_pool, on_worker

# Above this a batch is worth a thread even when it is only copied.
_LARGE_BYTES = 2 << 20
_MIN_ROWS_PER_JOB = 4
_MAX_STEPS = 8


class Reader:
    """Reads the given slots of a plan's batches. `get(step)` is the whole interface."""

    def __init__(self, plan: Plan, slots: np.ndarray, threads: int | None, processes: int) -> None:
        plan.prepare()
        self._plan, self._slots = plan, slots
        view = plan.view
        size = len(slots) * sum(row_bytes(field) for field in view.spec.values())
        sized = all(is_dense(f) or f.kind not in ("image", "video") for f in view.spec.values())
        large = size >= _LARGE_BYTES or not sized
        if large:
            # As in `_core/__init__.py`, with the largest block that glibc still learns from.
            np.empty(31 << 20, np.uint8)
        gather = gatherer(plan, slots) if plan.is_plain and not large else None
        dense = all(map(is_dense, view.spec.values()))
        if gather is None and plan.is_plain and plan.is_decoded and dense and not large:
            gather = several_at_once(plan, slots, min(_LARGE_BYTES // max(size, 1), _MAX_STEPS))
        copied = plan.is_decoded and plan.transform is None and plan.batch_transform is None
        self._prefetcher: Prefetcher | ProcessPrefetcher | None = None
        self.get: Callable[[int], Batch]
        if gather is not None:
            self.get = gather
        elif processes and not copied and not on_worker():
            blocks = isinstance(plan.order, BlockShuffled) and not plan.is_decoded
            if processes > 1 and blocks and view.source.remote:
                warnings.warn(
                    f"Each of the {processes} processes downloads every window of blocks for "
                    "itself. Use threads, or keep a copy with cache=True.",
                    stacklevel=5,
                )
            some = slots if plan.batch_transform else slots[:CHECKED_ROWS]
            self._prefetcher = ProcessPrefetcher(
                _Jobs(plan, slots).whole, lambda step: read_batch(plan, step, some), processes
            )
            self.get = self._prefetcher.get
        else:
            threads = default_threads() if threads is None else threads
            self._prefetcher = Prefetcher(_Jobs(plan, slots), threads, large)
            self.get = self._prefetcher.get

    def peek(self, step: int) -> Batch:
        """One batch on the calling thread, disturbing nothing that was read ahead."""
        return read_batch(self._plan, step, self._slots)

    def close(self) -> None:
        """Stop reading ahead."""
        if self._prefetcher is not None:
            self._prefetcher.close()


class _Jobs:
    """Cuts a step's batch into jobs. They hold no reference to the stream, which may be dropped."""

    def __init__(self, plan: Plan, slots: np.ndarray) -> None:
        self._plan, self._slots, self._decoded = plan, slots, plan.is_decoded
        self._windows: dict[int, _Window] = {}

    def __call__(self, step: int, count: int) -> tuple[list[Job], Join]:
        plan, slots = self._plan, self._slots
        needed, coming = self._windows_for(step)
        whole = plan.batch_transform or (self._decoded and plan.transform is None)
        count = 1 if whole else min(count, len(slots) // _MIN_ROWS_PER_JOB)

        def job(part: np.ndarray) -> Batch:
            for window in needed:
                window.fetch()
            batch = read_batch(plan, step, part)
            if coming is not None:
                coming.begin()
            return batch

        def joined(parts: list[Batch]) -> Batch:
            if len(parts) == 1 or all(_layout(part) == _layout(parts[0]) for part in parts):
                return join(parts)
            # Read as one, the batch gets one layout, or an error that names the odd row.
            return read_batch(plan, step, slots)

        parts = np.array_split(slots, count) if count > 1 else [slots]
        return [functools.partial(job, part) for part in parts], joined

    def whole(self, step: int) -> list[Batch]:
        """A step's batch, read as one job."""
        (job,), _ = self(step, 1)
        return [job()]

    def _windows_for(self, step: int) -> tuple[list["_Window"], "_Window | None"]:
        """The windows that a step lies in, and the next once half of the last is used."""
        order = self._plan.order
        if self._decoded or not isinstance(order, BlockShuffled):
            return [], None
        start, end = self._plan.positions(step, 1, self._slots[[0, -1]])[0].tolist()
        first, last = order.window(start), order.window(end)
        span = order.span(last)
        late = end - span.start > len(span) // 2
        self._windows = {
            i: self._windows.get(i) or _Window(self._plan, order.span(i), self._slots)
            for i in range(first, last + 1 + late)
        }
        return [self._windows[i] for i in range(first, last + 1)], self._windows.get(last + 1)


def _layout(batch: Batch) -> dict[str, tuple]:
    return {name: (column.shape[1:], column.dtype) for name, column in batch.items()}


class _Window:
    """One window of a block shuffle, fetched once."""

    def __init__(self, plan: Plan, span: range, slots: np.ndarray) -> None:
        self._plan, self._span, self._slots = plan, span, slots
        self._lock = threading.Lock()
        self._held: list[object] = []
        self._begun = False

    def fetch(self) -> None:
        with self._lock:
            if not self._held:
                plan, positions = self._plan, as_indices(self._span)
                if plan.batch_transform is None:
                    positions = positions[np.isin(positions % plan.batch_size, self._slots)]
                rows = as_indices(pick(plan.view.rows, plan.order.rows(positions)))
                self._held.append(plan.view.source.prefetch(rows, plan.view.fields))

    def begin(self) -> None:
        """Fetch in the background. A failure is met again by the batch that needs the window."""
        if not self._begun:
            self._begun = True
            new_pool(1).submit(self.fetch)
