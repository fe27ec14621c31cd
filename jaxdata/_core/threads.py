"""The worker threads that all datasets and streams share.

`ThreadPoolExecutor` keeps its threads until it is shut down, and nobody owns a shared pool. These
start when there is work and end when there is none, so a dropped stream leaves nothing behind.
"""

import atexit
import collections
import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 0.25
_TIMEOUT_SECONDS = 2
_MAX_THREADS = 32
_local = threading.local()


def default_threads() -> int:
    """One thread a usable core, up to 32."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


class Pool:
    """Up to `size` threads over one queue."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: collections.deque[tuple[Future, Callable[[], Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._retirements = 0

    def submit(self, call: Callable[..., T], *args: Any, urgent: bool = False) -> Future[T]:
        """Run `call(*args)` on a worker; urgent jobs go ahead of those that read ahead."""
        future: Future[T] = Future()
        job = (future, functools.partial(call, *args))
        with self._changed:
            (self._jobs.appendleft if urgent else self._jobs.append)(job)
            self._changed.notify()
            if len(self._jobs) > len(self._idle) and len(self._threads) < self.size:
                thread = threading.Thread(target=self._work, name="jaxdata", daemon=True)
                # Counted only once it runs: one that never started would fill a place for good.
                thread.start()
                self._threads.add(thread)
        return future

    def _next_job(self) -> tuple[Future, Callable[[], Any]] | None:
        me = threading.current_thread()
        with self._changed:
            retirements = self._retirements
            self._idle.add(me)
            if not self._jobs and len(self._idle) == len(self._threads):
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._jobs or retirements != self._retirements, _IDLE_SECONDS
            )
            self._idle.discard(me)
            if self._jobs:
                return self._jobs.popleft()
            self._threads.discard(me)
            return None

    def _work(self) -> None:
        _local.is_worker = True
        while job := self._next_job():
            future, call = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, call

    def retire(self) -> None:
        """End the threads now, unless others still have work for them."""
        if on_worker():
            return
        with self._changed:
            self._changed.wait_for(lambda: len(self._idle) == len(self._threads), 0.02)
            leaving = [] if self._jobs else list(self._idle)
            self._retirements += 1
            self._changed.notify_all()
        for thread in leaving:
            thread.join(0.1)

    def _drain(self) -> None:
        with self._changed:
            for future, _ in self._jobs:
                future.cancel()
            threads = list(self._threads)
        self.retire()
        for thread in threads:
            if thread.is_alive():
                thread.join(5)


@functools.cache
def shared_pool(size: int, purpose: str) -> Pool:
    """The one pool of this size and purpose. Jobs that others wait for need their own."""
    pool = Pool(size)
    # A daemon thread that the interpreter stops inside a C++ codec aborts the process.
    atexit.register(pool._drain)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=pool._reset)
    return pool


def on_worker() -> bool:
    """Whether this is a pool thread, which must not wait for other jobs of its pool."""
    return getattr(_local, "is_worker", False)


def abandon(futures: Iterable[Future], pool: Pool) -> None:
    """Cancel jobs, wait briefly for those that have begun, and let the threads go."""
    wait([future for future in futures if not future.cancel()], _TIMEOUT_SECONDS)
    pool.retire()


def ordered_map(
    call: Callable[[Any], T],
    items: Iterable[Any],
    threads: int | None = None,
    purpose: str = "read",
) -> Generator[T, None, None]:
    """`map` on the shared threads, running a bounded way ahead."""
    size = default_threads() if threads is None else threads
    if size == 0 or on_worker():
        yield from map(call, items)
        return
    pool = shared_pool(size, purpose)
    pending: collections.deque[Future[T]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(call, item))
            if len(pending) > size + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandon(pending, pool)
