"""Reading a run of a plan's batches, ahead of their use, on threads or in worker processes."""

import functools
import itertools
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor
from typing import TYPE_CHECKING

import numpy as np

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.errors import log
from jaxdata._core.fields import Batch, batch_bytes, is_dense, join, row_bytes
from jaxdata._core.fingerprint import check_workers_agree
from jaxdata._core.rows import in_pieces
from jaxdata._core.stream.damaged import note_fault
from jaxdata._core.stream.plan import Plan, read_batch
from jaxdata._core.stream.prefetch import WindowPrefetcher
from jaxdata._core.workers.threads import (
    concurrently,
    default_threads,
    map_on_threads,
    on_worker,
    read_ahead,
)

if TYPE_CHECKING:
    from jaxdata._core.workers.processes import Workers

#: The memory that batches read ahead may hold.
BUDGET_BYTES = 512 << 20
# From this size a batch is worth threads even when it is only copied, or is the first.
_LARGE_BYTES = 2 << 20
_MIN_ROWS_PER_THREAD = 4
# Cutting a packed or padded batch from decoded columns costs mostly NumPy's time per call, so this
# many are cut at once.
_COPIED_STEPS = 8
# The rows of a worker process's first batch that are read here too.
_CHECKED_ROWS = 4
# How often workers may die before one batch is delivered.
_MAX_DEATHS = 3


class Loader:
    """Reads some slots of a plan's batches. It pickles until it is first used.

    Attributes:
        only_copies: Whether a batch is no more than a copy of decoded values.
        is_large: Whether a batch takes, or may take, megabytes.
        processes: The worker processes that are worth starting, of those that were asked for.
    """

    def __init__(self, plan: Plan, slots: np.ndarray, threads: int | None, processes: int) -> None:
        plan.prepare()
        self._plan, self._slots, self._threads = plan, slots, threads
        fields = plan.view.spec.values()
        unsized = any(field.kind in ("image", "video") and not is_dense(field) for field in fields)
        self.is_large = unsized or len(slots) * sum(map(row_bytes, fields)) >= _LARGE_BYTES
        self.only_copies = plan.is_decoded and not plan.is_transformed
        self.processes = 0 if self.only_copies or on_worker() else processes
        self._by_windows = plan.purpose == "blocks" and not plan.is_decoded

    def on_threads(
        self, steps: range, budget: int = BUDGET_BYTES, first: int = 1
    ) -> Generator[Batch]:
        """The batches of these steps. Reading ahead begins after the `first` so many."""
        keep_freed_pages(self.is_large)
        threads = default_threads() if self._threads is None else self._threads
        if on_worker() or (self.only_copies and not self.is_large):
            threads = 0
        for step in steps[:first]:
            batch = self._read(step, threads if self.is_large else 1)
            run, size = self._run_like(batch)
            yield batch
        del batch
        runs = in_pieces(steps[first:], run)
        results: Iterable = map(self._read_run, runs)
        if threads:
            depth = max(1, min(threads + 1, budget // size - 1))
            # Where memory allows fewer batches than there are threads, threads share a batch.
            read = functools.partial(self._read_run, threads=-(-threads // depth))
            results = map_on_threads(read, runs, min(threads, depth), depth)
        yield from itertools.chain.from_iterable(results)

    def in_processes(self, steps: range, workers: "Workers") -> Generator[Batch]:
        """The batches of these steps. Workers that die are started again."""
        deaths, first = 0, steps[0]
        while steps:
            try:
                for batch in self._from_workers(steps, workers, check=steps[0] == first):
                    steps, deaths = steps[1:], 0
                    yield batch
            except BrokenExecutor as error:
                deaths += 1
                if deaths == _MAX_DEATHS:
                    error.add_note(f"Workers died {deaths} times on the batch of step {steps[0]}.")
                    raise
                log.info("Starting the workers again at step %d: %s", steps[0], error)
                workers.restart()

    def _from_workers(self, steps: range, workers: "Workers", check: bool) -> Iterable[Batch]:
        """The first batch is read alone, so no other can kill its worker.

        With `check` it is compared with what is read here.
        """
        workers.share(self)
        submit = functools.partial(workers.submit, self._read_in_worker)
        (batch,) = self._receive(submit(steps[:1]).result())
        if check:
            slots = self._slots if self._plan.batch_transform else self._slots[:_CHECKED_ROWS]
            check_workers_agree(batch, read_batch(self._plan, steps[0], slots))
        run, size = self._run_like(batch)
        yield batch
        del batch
        # A job for each worker, and as memory allows a second, so that none waits for us.
        depth = self.processes + min(self.processes - 1, BUDGET_BYTES // size)
        yield from itertools.chain.from_iterable(
            map(self._receive, read_ahead(submit, in_pieces(steps[1:], run), depth))
        )

    def _read_in_worker(self, steps: range) -> tuple[Iterable[Batch], dict[int, str]]:
        """Some batches, and the rows that were replaced in them, for the main process to log."""
        log.disabled = True
        self._plan.faults.clear()
        return self._read_run(steps), self._plan.faults

    def _receive(self, result: tuple) -> Iterable[Batch]:
        for row, fault in result[1].items():
            note_fault(self._plan, row, fault)
        return result[0]

    def _run_like(self, batch: Batch) -> tuple[int, int]:
        """How many batches like this one to read at once, and the bytes that they hold."""
        plan, size, run = self._plan, max(batch_bytes(batch), 1), 1
        if self.only_copies and plan.is_plain:
            run = _COPIED_STEPS
        elif plan.purpose == "pass":
            run = plan.view.source.preferred_read_rows // len(self._slots)
        run = max(1, min(run, 2 * _LARGE_BYTES // size))
        return run, run * size

    def _read_run(self, steps: range, threads: int = 1) -> Iterable[Batch]:
        """The batches of some steps, from one read.

        If that fails, each is read when it is asked for, so that a fault waits for its step.
        """
        if len(steps) == 1:
            return [self._read(steps[0], threads)]
        view = self._plan.view
        rows = [self._plan.rows_at(step, self._slots).rows for step in steps]
        try:
            whole = view.source.read(np.concatenate(rows), view.fields)
        except Exception:
            return map(functools.partial(read_batch, self._plan, slots=self._slots), steps)
        spans = itertools.pairwise([0, *itertools.accumulate(map(len, rows))])
        return [{name: whole[name][start:stop] for name in whole} for start, stop in spans]

    @functools.cached_property
    def _prefetcher(self) -> WindowPrefetcher:
        return WindowPrefetcher(self._plan, self._slots)

    def _read(self, step: int, threads: int = 1) -> Batch:
        """One batch, whose rows are shared out among threads."""
        _windows = self._prefetcher.fetch(step) if self._by_windows else None  # held while we read
        read = functools.partial(read_batch, self._plan, step)
        count = min(threads, len(self._slots) // _MIN_ROWS_PER_THREAD)
        if count > 1 and not self.only_copies and self._plan.batch_transform is None:
            parts = concurrently(read, np.array_split(self._slots, count), count)
            if all(_layout(part) == _layout(parts[0]) for part in parts):
                return join(parts)
            # Read as one, the batch gets one layout, or an error that names the odd row.
        return read(self._slots)


def _layout(batch: Batch) -> dict[str, tuple]:
    return {name: (column.shape[1:], column.dtype) for name, column in batch.items()}
