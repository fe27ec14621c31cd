"""Reading batches ahead, in order, in worker processes."""

import collections
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from jaxdata._core.fields import Batch, batch_bytes
from jaxdata._core.processes import Fault, Workers
from jaxdata._core.stream.prefetch import BUDGET_BYTES

# A job costs this process about half a millisecond, so quick batches go several to a job.
_JOB_SECONDS = 0.05
_JOB_BYTES = 4 << 20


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
    """

    def __init__(self, read: Callable[[int], list[Batch]], processes: int) -> None:
        self._read, self._processes = read, processes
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
