"""Reading ahead, and worker threads. Each stream or pass has its own, so none holds up another."""

import collections
import contextlib
import itertools
import math
import operator
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "jaxdata"
_MAX_THREADS = 32
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
_EXIT_SECONDS = 3

# An item for each job that no thread has yet let go of. Unlike a count, a list needs no lock.
_unfinished: list[None] = []


# Before `atexit`, where h5py takes itself apart.
@threading._register_atexit  # type: ignore[attr-defined]
def _let_jobs_finish() -> None:
    """A daemon thread that is in a library while Python shuts down can abort or hang it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    # A job may submit others. A forked child has its parent's jobs, but none of its threads.
    while _unfinished and threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)


def default_threads() -> int:
    """One thread per core that affinity and the cgroup's quota allow, up to 32.

    joblib knows this too, but importing it would delay a first batch by 0.15 s and add 10 MB.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                cores = min(cores or 1, math.ceil(quota / period))
    return min(cores or 1, _MAX_THREADS)


class Pool:
    """Threads that `on_worker` knows. They end when this is closed or dropped.

    They are daemons, because Python can't exit while a `ThreadPoolExecutor` has a job that hangs.
    """

    def __init__(self, threads: int) -> None:
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._unstarted = threads

    def submit(self, *call: Any) -> Future:
        """Call the first argument with the others. One thread at a time may submit."""
        future: Future = Future()
        _unfinished.append(None)
        self._jobs.put((future, call))
        if self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=_work, args=[self._jobs], name=_NAME, daemon=True).start()
        return future

    def close(self) -> None:
        """Have the threads end after their jobs, without waiting for them."""
        self._jobs.put((None, ()))

    __del__ = close


def _work(jobs: queue.SimpleQueue) -> None:
    while True:
        future, call = jobs.get()
        if future is None:
            return jobs.put((None, ()))  # for the next thread
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(operator.call(*call))
        except BaseException as error:
            future.set_exception(error)
        del future, call  # an idle thread must keep neither a batch nor its pool alive
        _unfinished.pop()  # only now, as that may have closed the job's files


def mark_as_worker() -> None:
    """Make `on_worker` true on this thread."""
    threading.current_thread().name = _NAME


def on_worker() -> bool:
    """Whether this is one of our threads, where starting more would only crowd the cores."""
    return threading.current_thread().name == _NAME


def read_ahead(
    submit: Callable[[Any], Future[T]], items: Iterable[Any], depth: int
) -> Generator[T]:
    """The results of `submit(item)` in order, with `depth` more under way on any executor.

    A fault, even one of `items` or `submit`, is raised when its result is due. Jobs that have not
    begun are cancelled then, or when the generator is closed.
    """
    pending: collections.deque[Future[T]] = collections.deque()
    futures: Iterator[Future[T]] = map(submit, items)
    try:
        while True:
            try:
                pending.extend(itertools.islice(futures, depth + 1 - len(pending)))
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                futures = iter(())
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_on_threads(
    call: Callable[[Any], T], items: Iterable[Any], threads: int, depth: int
) -> Generator[T]:
    """`read_ahead` on new threads."""
    with contextlib.closing(Pool(threads)) as pool:
        yield from read_ahead(lambda item: pool.submit(call, item), items, depth)


def ordered_map(
    call: Callable[[Any], T], items: Iterable[Any], threaded: bool = True
) -> Generator[T]:
    """`map` on a thread per core, unless this is a worker already."""
    if threaded and not on_worker():
        threads = default_threads()
        return map_on_threads(call, items, threads, threads + 1)
    return (call(item) for item in items)


def concurrently(call: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`map` for calls that wait rather than compute, and so gain from threads on a worker too."""
    if len(items) < 2 or threads < 2:
        return [*map(call, items)]
    return list(map_on_threads(call, items, threads, len(items)))
