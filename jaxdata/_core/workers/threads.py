"""Reading ahead, and worker threads. Each stream or pass has its own, so none holds up another."""

import collections
import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "jaxdata"
_MAX_THREADS = 32
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]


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


def new_pool(threads: int) -> ThreadPoolExecutor:
    """An executor whose threads `on_worker` knows. They end when it is shut down or dropped."""
    return ThreadPoolExecutor(threads, initializer=mark_as_worker)


def mark_as_worker() -> None:
    """Make `on_worker` true on this thread."""
    threading.current_thread().name = _NAME


def on_worker() -> bool:
    """Whether this is one of our threads, where starting more would only crowd the cores."""
    return threading.current_thread().name == _NAME


def read_ahead(
    submit: Callable[[Any], Future[T]], items: Iterable[Any], depth: int
) -> Generator[T, None, None]:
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
) -> Generator[T, None, None]:
    """`read_ahead` on new threads."""
    pool, finished = new_pool(threads), False
    try:
        yield from read_ahead(lambda item: pool.submit(call, item), items, depth)
        finished = True
    finally:
        # An error, Ctrl-C or the garbage collector must not wait for a job that hangs.
        pool.shutdown(wait=finished)


def ordered_map(
    call: Callable[[Any], T], items: Iterable[Any], threaded: bool = True
) -> Generator[T, None, None]:
    """`map` on a thread per core, unless this is a worker already."""
    if threaded and not on_worker():
        threads = default_threads()
        return map_on_threads(call, items, threads, threads + 1)
    return (call(item) for item in items)


def concurrently(call: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`map` for calls that wait rather than compute, and so gain from threads on a worker too."""
    if len(items) < 2 or threads < 2:
        return [call(item) for item in items]
    return list(map_on_threads(call, items, threads, len(items)))
