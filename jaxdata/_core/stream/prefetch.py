"""Reading a stream's next batches ahead, within one memory budget for all streams."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import ClassVar, Protocol

from jaxdata._core.fields import Batch, batch_bytes
from jaxdata._core.threads import abandon, on_worker, shared_pool

BUDGET_BYTES = 512 << 20
_MAX_BATCHES = 128
# Handing a batch between threads costs about 80 microseconds.
_WORTH_SECONDS = 300e-6
# Calls in a row after which a stream may take the budget from streams that lie idle.
_BUSY_CALLS = 8


class Work(Protocol):
    """The reading of a stream's batches."""

    def start(self, step: int, pieces: int) -> tuple[list[Callable[[], None]], Callable[[], Batch]]:
        """Up to `pieces` jobs that read one batch, and the call that then gives it."""


class Prefetcher:
    """Gives the batch of any step, and guesses that the following ones come next."""

    _lock = threading.RLock()
    _holders: ClassVar["weakref.WeakKeyDictionary[Prefetcher, None]"] = weakref.WeakKeyDictionary()
    _latest = 0

    def __init__(self, work: Work, threads: int, large: bool) -> None:
        self._work, self._threads = work, threads
        self._ahead: dict[int, tuple[list[Future], Callable[[], Batch]]] = {}
        self._pid = os.getpid()
        self._bytes = self._calls = self._streak = 0
        self._inline = not large
        self._seconds = 0.0
        weakref.finalize(self, _cancel, self._ahead)

    def get(self, step: int) -> Batch:
        """The batch of `step`. An error on a worker thread is raised here."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._ahead.clear()
        self._calls += 1
        self._streak = self._streak + 1 if Prefetcher._latest == id(self) else 1
        Prefetcher._latest = id(self)
        if self._inline or not self._threads or on_worker():
            return self._get_inline(step)
        try:
            with self._lock:
                if step not in self._ahead:
                    _cancel(self._ahead)
                    self._submit(step, self._threads, urgent=True)
                for skipped in [s for s in self._ahead if s < step]:
                    _cancel({skipped: self._ahead.pop(skipped)})
                self._read_ahead(step)
                futures, finish = self._ahead[step]
                self._holders.pop(self, None)
            for future in futures:
                future.result()
            with self._lock:
                del self._ahead[step]
                if self._ahead:
                    self._holders[self] = None
        except BaseException:
            self.close()
            raise
        batch = finish()
        self._bytes = self._bytes or max(batch_bytes(batch), 1)
        return batch

    def _get_inline(self, step: int) -> Batch:
        jobs, finish = self._work.start(step, 1)
        began = time.perf_counter()
        jobs[0]()
        batch = finish()
        # Two slow batches in a row, so that one hiccup doesn't start threads for good.
        seconds, before = time.perf_counter() - began, self._seconds
        self._seconds = seconds
        self._inline = min(seconds, before) < _WORTH_SECONDS
        return batch

    def _submit(self, step: int, pieces: int, urgent: bool = False) -> None:
        jobs, finish = self._work.start(step, pieces)
        pool = shared_pool(self._threads, "read")
        self._ahead[step] = [pool.submit(job, urgent=urgent) for job in jobs], finish

    def _read_ahead(self, step: int) -> None:
        if not self._bytes:
            return
        # Depth grows with use: a stream that is asked once reads one batch.
        depth = min(self._calls - 1, self._threads + 1, max(1, BUDGET_BYTES // self._bytes - 1))
        wanted = [s for s in range(step + 1, step + 1 + depth) if s not in self._ahead]
        for later in wanted:
            if not self._make_room():
                return
            self._submit(later, -(-self._threads // depth))

    def _make_room(self) -> bool:
        others = [other for other in self._holders if other is not self and other._ahead]
        while others:
            held = [(len(p._ahead), p._bytes) for p in (*others, self)]
            within = sum(n * size for n, size in held) + self._bytes <= BUDGET_BYTES
            if within and sum(n for n, _ in held) < _MAX_BATCHES:
                break
            if self._streak < _BUSY_CALLS:
                return False
            _cancel(others.pop(0)._ahead)
        return True

    def close(self) -> None:
        """Drop what was read ahead, and let the threads go."""
        with self._lock:
            futures = [future for futures, _ in self._ahead.values() for future in futures]
            self._ahead.clear()
            self._holders.pop(self, None)
        if self._threads:
            abandon(futures, shared_pool(self._threads, "read"))


def _cancel(ahead: dict[int, tuple[list[Future], Callable[[], Batch]]]) -> None:
    while ahead:
        for future in ahead.popitem()[1][0]:
            future.cancel()
