"""Turning a stream's steps into rows, and rows into batches."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.errors import user_fault
from jaxdata._core.fields import (
    Batch,
    Example,
    examples,
    is_dense,
    join,
    row_bytes,
)
from jaxdata._core.source import ANY_SHAPE, ENCODED, Decoding, as_indices, pick
from jaxdata._core.stream.collate import Stack
from jaxdata._core.stream.order import BlockShuffled, Order, Sequential, derive_key
from jaxdata._core.stream.prefetch import Prefetcher
from jaxdata._core.threads import default_threads, shared_pool
from jaxdata._core.view import View

Transform = Callable[[Example, np.random.Generator], Example]

# An order costs much the same for one batch as for thousands of positions.
_MAX_POSITIONS = 16384
# Above this a batch is worth a thread even when it is only copied.
_LARGE_BYTES = 2 << 20
_MIN_ROWS_PER_JOB = 4


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that decides a stream's batches."""

    view: View
    order: Order
    batch_size: int
    seed: int
    transform: Transform | None
    #: Whether the order is by blocks, whose first batch must not wait for a cache.
    blocks: bool

    def positions(self, step: int, count: int, slots: np.ndarray) -> np.ndarray:
        """Stream positions of some slots of `count` batches, one batch per line."""
        if (step + count) * self.batch_size >= 2**62:
            raise ValueError(f"Step {step} is past the end of any run; positions stop at 2**62.")
        return np.arange(step, step + count)[:, None] * self.batch_size + slots

    def indices(self, step: int, count: int, slots: np.ndarray) -> np.ndarray:
        """The view's rows at those positions."""
        return self.order.rows(self.positions(step, count, slots).ravel()).reshape(count, -1)

    def warm(self) -> None:
        """Do what must come before the first batch."""
        source, fields = self.view.source, self.view.fields
        if self.transform is None:
            source.check_batchable(fields)
        if self.blocks:
            source.warm(fields, "never")
        else:
            self.view.warm(repeated=True, tolerant=self.transform is not None)
        scattered = not isinstance(self.order, Sequential | BlockShuffled)
        if source.remote and scattered and not source.is_decoded(fields):
            warnings.warn(
                "A global shuffle or a mix of remote data costs about one request per row, which "
                "is slow. Use stream(shuffle=jaxdata.Blocks()), or keep a copy with cache=True.",
                stacklevel=5,
            )


class Reader:
    """Reads the given slots of a plan's batches. `get(step)` is the whole interface."""

    def __init__(self, plan: Plan, slots: np.ndarray, threads: int | None) -> None:
        plan.warm()
        self._work = work = _Work(plan, slots)
        view = plan.view
        size = len(slots) * sum(row_bytes(field) for field in view.spec.values())
        sized = all(is_dense(f) or f.kind not in ("image", "video") for f in view.spec.values())
        large = size >= _LARGE_BYTES or not sized
        columns = view.source.arrays(view.fields) if plan.transform is None else None
        threads = default_threads() if threads is None else threads
        self._prefetcher = None
        self.get: Callable[[int], Batch]
        if columns is not None and not large:
            self.get = work.gatherer(columns)
        else:
            self._prefetcher = Prefetcher(work, threads, large)
            self.get = self._prefetcher.get

    def peek(self, step: int) -> Batch:
        """One batch on the calling thread, disturbing nothing that was read ahead."""
        return self._work.read(step)

    def close(self) -> None:
        """Stop reading ahead."""
        if self._prefetcher is not None:
            self._prefetcher.close()


class _Work:
    """The part of a reader that worker threads hold, so that they don't keep a stream alive."""

    def __init__(self, plan: Plan, slots: np.ndarray) -> None:
        self._plan, self._slots = plan, slots
        self._first, self._lines = 0, np.empty((0, 0), np.int64)
        self._stages: dict[int, _Stage] = {}
        self._key = derive_key("transform", plan.seed)
        view = plan.view
        self._decoded = view.source.is_decoded(view.fields)
        lazy = getattr(plan.transform, "takes_encoded", False) and not self._decoded
        self._decoding: Decoding = ENCODED if lazy else ANY_SHAPE

    def _source_rows(self, step: int, count: int) -> np.ndarray:
        return as_indices(pick(self._plan.view.rows, self._plan.indices(step, count, self._slots)))

    def _refill(self, step: int) -> tuple[int, np.ndarray]:
        # Growing with use keeps a thousand idle streams small.
        follows = step == self._first + len(self._lines)
        count = min(2 * len(self._lines) if follows else 1, _MAX_POSITIONS // len(self._slots))
        self._first, self._lines = step, self._source_rows(step, max(count, 1))
        return step, self._lines

    def gatherer(self, columns: Batch) -> Callable[[int], Batch]:
        """The hot path for decoded columns, which takes microseconds: every lookup shows."""
        takes = [(name, column.take) for name, column in columns.items()]
        first = stop = 0
        lines = self._lines

        def get(step: int) -> Batch:
            nonlocal first, stop, lines
            if not first <= step < stop:
                first, lines = self._refill(step)
                stop = first + len(lines)
            rows = lines[step - first]
            batch = {}
            for name, take in takes:
                batch[name] = take(rows, 0)
            return batch

        return get

    def read(self, step: int) -> Batch:
        rows = self._source_rows(step, 1)[0]
        positions = self._plan.positions(step, 1, self._slots)[0]
        if self._plan.transform is None:
            return self._read(rows)
        stack = Stack(self._plan.view.source, rows)
        self._transform(rows, positions, stack, 0)
        return stack.finish()

    def start(self, step: int, pieces: int) -> tuple[list[Callable[[], None]], Callable[[], Batch]]:
        if not 0 <= step - self._first < len(self._lines):
            self._refill(step)
        rows = self._lines[step - self._first]
        positions = self._plan.positions(step, 1, self._slots)[0]
        needed, coming = self._stages_for(positions)
        copied = self._decoded and self._plan.transform is None
        pieces = 1 if copied else max(1, min(pieces, len(rows) // _MIN_ROWS_PER_JOB))
        edges = [len(rows) * i // pieces for i in range(pieces + 1)]
        parts: list[Any] = [None] * pieces
        stack = Stack(self._plan.view.source, rows) if self._plan.transform else None

        def job(piece: int) -> None:
            for stage in needed:
                stage.fetch()
            part = slice(edges[piece], edges[piece + 1])
            if stack is None:
                parts[piece] = self._read(rows[part])
            else:
                self._transform(rows[part], positions[part], stack, part.start)
            if coming is not None:
                coming.begin()

        jobs: list[Callable[[], None]] = [functools.partial(job, i) for i in range(pieces)]
        return jobs, lambda: join(parts) if stack is None else stack.finish()

    def _read(self, rows: np.ndarray) -> Batch:
        return self._plan.view.source.read(rows, self._plan.view.fields)

    def _transform(self, rows: np.ndarray, positions: np.ndarray, out: Stack, at: int) -> None:
        view, transform = self._plan.view, self._plan.transform
        assert transform is not None
        # A few at a time, so that full-size images never pile up.
        run = 64 if self._decoded or not self._decoding.decode_images else 8
        for start in range(0, len(rows), run):
            batch = view.source.read(rows[start : start + run], view.fields, self._decoding)
            # Seeding holds the interpreter lock, and takes far longer just after a decode.
            seeds = [(self._key << 64) + at for at in positions[start : start + run].tolist()]
            rngs = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
            for i, (example, rng) in enumerate(zip(examples(batch), rngs, strict=True), start):
                try:
                    result = transform(dict(example), rng)
                except Exception as error:
                    user_fault(error, f"While transforming {view.source.locate(int(rows[i]))}.")
                    raise
                out.put(at + i, example, result)

    def _stages_for(self, positions: np.ndarray) -> tuple[list["_Stage"], "_Stage | None"]:
        """The windows that these positions lie in, and the next once half of the last is used."""
        order = self._plan.order
        if self._decoded or not isinstance(order, BlockShuffled):
            return [], None
        first, last = order.window(int(positions[0])), order.window(int(positions[-1]))
        span = order.span(last)
        late = positions[-1] - span.start > len(span) // 2
        self._stages = {
            window: self._stages.get(window) or _Stage(self._plan, order.span(window), self._slots)
            for window in range(first, last + 1 + late)
        }
        return [self._stages[w] for w in range(first, last + 1)], self._stages.get(last + 1)


class _Stage:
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
                positions = positions[np.isin(positions % plan.batch_size, self._slots)]
                rows = as_indices(pick(plan.view.rows, plan.order.rows(positions)))
                self._held.append(plan.view.source.prefetch(rows, plan.view.fields))

    def begin(self) -> None:
        """Fetch in the background. A failure is met again by the batch that needs the window."""
        if not self._begun:
            self._begun = True
            shared_pool(1, "stage").submit(self.fetch)
