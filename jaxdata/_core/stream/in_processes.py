"""Reading batches ahead, in order, in worker processes."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from jaxdata._core.errors import listing, log
from jaxdata._core.fields import Batch, batch_bytes
from jaxdata._core.fingerprint import differing
from jaxdata._core.stream.prefetch import BUDGET_BYTES
from jaxdata._core.workers.processes import WHY_WORKERS_DIFFER, Fault, Workers

# A job costs this process about half a millisecond, so quick batches go several to a job.
_JOB_SECONDS = 0.05
_JOB_BYTES = 4 << 20
#: Rows of a first batch that are read here too.
CHECKED_ROWS = 4


def read_in_order(
    workers: Workers, read: Callable[[int], list[Batch]], indices: range
) -> Generator[Batch, None, None]:
    """The batches of `read(index)` for each index. `read` must be what `workers` share."""
    pending: collections.deque[Future] = collections.deque()
    count, depth = 1, workers.count + 1

    def submit() -> None:
        nonlocal indices
        while indices and len(pending) < depth:
            pending.append(workers.submit(_job, read, indices[:count]))
            indices = indices[count:]

    submit()
    while pending:
        batches, fault, seconds, size = pending.popleft().result()
        count = max(1, min(2 * count, int(_JOB_SECONDS / seconds), _JOB_BYTES // size))
        # A job for each worker, and as memory allows a second, so that none waits for us.
        depth = workers.count + max(1, min(workers.count, BUDGET_BYTES // (count * size)))
        submit()
        while batches:
            yield batches.popleft()
        if fault is not None:
            raise fault.error()


def warn_if_different(batch: Batch, read_here: Callable[[], Batch]) -> None:
    """Compare a worker's batch with the first rows that this process makes of it."""
    with contextlib.suppress(Exception):  # the workers could read it, which is all that is needed
        own = read_here()
        theirs = {name: rows[: len(own.get(name, ()))] for name, rows in batch.items()}
        if fields := differing(theirs, own):
            log.warning(
                "Worker processes give other values of %s than this process does. %s",
                listing(fields),
                WHY_WORKERS_DIFFER,
            )


def _job(read: Callable[[int], list[Batch]], indices: range) -> tuple[Any, ...]:
    """The batches up to the first fault, that fault, and an index's seconds and bytes."""
    batches: collections.deque[Batch] = collections.deque()
    began, fault = time.perf_counter(), None
    try:
        for index in indices:
            batches += read(index)
    except Exception as error:
        fault = Fault.of(error)
    seconds, size = time.perf_counter() - began, sum(map(batch_bytes, batches))
    return batches, fault, max(seconds / len(indices), 1e-6), max(size // len(indices), 1)


class ProcessPrefetcher:
    """Gives the batch of any step, while workers read the following ones.

    The workers start with the first batch. An error or Ctrl-C ends them, until the next is wanted.
    `read_some(step)` gives a batch's first rows, to check the workers against.
    """

    def __init__(
        self, read: Callable[[int], list[Batch]], read_some: Callable[[int], Batch], processes: int
    ) -> None:
        self._read, self._read_some, self._processes = read, read_some, processes
        self._workers: Workers | None = None
        self._following = -1

    def get(self, step: int) -> Batch:
        """The batch of `step`. An error in a worker is raised here."""
        try:
            if self._workers is None or self._workers.inherited:
                self._workers, self._following = Workers(self._processes), -1
                self._workers.share(self._read)
            if step != self._following:
                self._batches = read_in_order(self._workers, self._read, range(step, sys.maxsize))
            batch = next(self._batches)
            if self._following < 0:
                warn_if_different(batch, lambda: self._read_some(step))
            self._following = step + 1
        except BaseException:
            self.close()
            raise
        return batch

    def close(self) -> None:
        """Drop what was read ahead, and end the workers."""
        workers, self._workers = self._workers, None
        vars(self).pop("_batches", None)
        if workers is not None:
            workers.shutdown(cancel_futures=True)
