"""Reading a stream's next batches ahead, within one memory budget for all streams."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar

from jaxdata._core.fields import Batch, batch_bytes
from jaxdata._core.workers.threads import new_pool, on_worker, shut_down

BUDGET_BYTES = 512 << 20
_MAX_BATCHES = 128
# Only a stream that reads ahead keeps its threads, so this bounds the idle ones.
_MAX_STREAMS = 16
# Handing a batch between threads costs about 80 microseconds.
_MIN_THREADED_SECONDS = 300e-6
# Calls in a row after which a stream may take the budget from streams that lie idle.
_BUSY_CALLS = 8

Job = Callable[[], Batch]
Join = Callable[[list[Batch]], Batch]


class Prefetcher:
    """Gives the batch of any step, and guesses that the following ones come next.

    Args:
        jobs: `jobs(step, count)` gives up to `count` calls that each read a part of the step's
            batch, and the call that joins their results.
        threads: The most that read at once.
        large: Whether batches are worth a thread however quickly they are read.
    """

    _lock = threading.RLock()
    _holders: ClassVar["weakref.WeakKeyDictionary[Prefetcher, None]"] = weakref.WeakKeyDictionary()
    _latest = 0

    def __init__(
        self, jobs: Callable[[int, int], tuple[list[Job], Join]], threads: int, large: bool
    ) -> None:
        self._jobs, self._threads = jobs, threads
        self._ahead: dict[int, tuple[list[Future], Join]] = {}
        self._pool: ThreadPoolExecutor | None = None
        # Jobs whose batch is no longer wanted, but which can't be stopped.
        self._dropped: list[Future] = []
        self._pid = os.getpid()
        self._bytes = self._calls = self._streak = 0
        self._inline = not large
        self._seconds = 0.0
        weakref.finalize(self, _cancel, self._ahead)

    def get(self, step: int) -> Batch:
        """The batch of `step`. An error on a worker thread is raised here."""
        if self._pid != os.getpid():  # a forked child has none of its parent's threads
            self._pid, self._pool, self._dropped = os.getpid(), None, []
            self._ahead.clear()
        self._calls += 1
        self._streak = self._streak + 1 if Prefetcher._latest == id(self) else 1
        Prefetcher._latest = id(self)
        if self._inline or not self._threads or on_worker():
            return self._get_inline(step)
        try:
            with self._lock:
                self._drop([s for s in self._ahead if s < step or step not in self._ahead])
                if step not in self._ahead:
                    self._submit(step, self._threads)
                self._read_ahead(step)
                futures, join = self._ahead[step]
                self._holders.pop(self, None)
            parts = [future.result() for future in futures]
            with self._lock:
                del self._ahead[step]
                if self._ahead:
                    self._holders[self] = None
                else:
                    self._give_up_threads()
        except BaseException:
            self.close()
            raise
        batch = join(parts)
        self._bytes = self._bytes or max(batch_bytes(batch), 1)
        return batch

    def _get_inline(self, step: int) -> Batch:
        (job,), join = self._jobs(step, 1)
        began = time.perf_counter()
        batch = join([job()])
        # Two slow batches in a row, so that one hiccup doesn't start threads for good.
        seconds, before = time.perf_counter() - began, self._seconds
        self._seconds = seconds
        self._inline = min(seconds, before) < _MIN_THREADED_SECONDS
        return batch

    def _submit(self, step: int, count: int) -> None:
        jobs, join = self._jobs(step, count)
        self._pool = self._pool or new_pool(self._threads)
        self._ahead[step] = [self._pool.submit(job) for job in jobs], join

    def _read_ahead(self, step: int) -> None:
        if not self._bytes:
            return
        # Depth grows with use: a stream that is asked once reads one batch.
        depth = min(self._calls - 1, self._threads + 1, max(1, BUDGET_BYTES // self._bytes - 1))
        for later in range(step + 1, step + 1 + depth):
            if later not in self._ahead:
                if not self._make_room():
                    return
                self._submit(later, -(-self._threads // depth))

    def _make_room(self) -> bool:
        others = [other for other in self._holders if other is not self and other._ahead]
        while others:
            held = [(len(p._ahead), p._bytes) for p in (*others, self)]
            within = sum(n * size for n, size in held) + self._bytes <= BUDGET_BYTES
            if within and sum(n for n, _ in held) < _MAX_BATCHES and len(held) <= _MAX_STREAMS:
                break
            if self._streak < _BUSY_CALLS:
                return False
            others.pop(0)._give_up_threads()
        return True

    def _drop(self, steps: list[int]) -> None:
        if steps:
            futures = [*self._dropped, *(f for step in steps for f in self._ahead.pop(step)[0])]
            self._dropped = [f for f in futures if not f.cancel() and not f.done()]

    def _give_up_threads(self) -> None:
        self._drop(list(self._ahead))
        if self._pool is not None:
            self._pool.shutdown(wait=False)
            self._pool = None

    def close(self) -> None:
        """Drop what was read ahead, and end the threads."""
        with self._lock:
            self._drop(list(self._ahead))
            self._holders.pop(self, None)
            pool, running, self._pool, self._dropped = self._pool, self._dropped, None, []
        if pool is not None and self._pid == os.getpid():
            shut_down(pool, running)


def _cancel(ahead: dict[int, tuple[list[Future], Join]]) -> None:
    for futures, _ in ahead.values():
        for future in futures:
            future.cancel()
