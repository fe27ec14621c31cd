"""Worker threads. Each stream or pass has its own, so one that hangs holds up no other."""

import collections
import contextlib
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "jaxdata"
_TIMEOUT_SECONDS = 2
_MAX_THREADS = 32
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]


def default_threads() -> int:
    """One thread per core that affinity and the cgroup's quota allow, up to 32.

    joblib knows this too, but importing it would delay a first batch by 0.15 s and add 10 MB.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _MAX_THREADS]
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def new_pool(threads: int) -> ThreadPoolExecutor:
    """An executor whose threads `on_worker` knows. They end when it is shut down or dropped."""
    return ThreadPoolExecutor(threads, initializer=_name_thread)


def _name_thread() -> None:
    threading.current_thread().name = _NAME


def on_worker() -> bool:
    """Whether this is one of our threads, where starting more would only crowd the cores."""
    return threading.current_thread().name == _NAME


def shut_down(pool: ThreadPoolExecutor, futures: Iterable[Future]) -> None:
    """Cancel a pool's jobs and end its threads, waiting only briefly for jobs that have begun."""
    hung = wait([future for future in futures if not future.cancel()], _TIMEOUT_SECONDS).not_done
    pool.shutdown(wait=not hung and not on_worker(), cancel_futures=True)


def ordered_map(
    call: Callable[[Any], T], items: Iterable[Any], threads: int | None = None
) -> Generator[T, None, None]:
    """`map` on threads, running a bounded way ahead."""
    threads = default_threads() if threads is None else threads
    if threads == 0 or on_worker():
        yield from map(call, items)
    else:
        yield from _map_ahead(call, items, threads, threads + 1)


def concurrently(call: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`map` for calls that wait rather than compute, and so gain from threads on a worker too."""
    if len(items) < 2 or threads < 2:
        return [call(item) for item in items]
    return list(_map_ahead(call, items, threads, len(items)))


def _map_ahead(
    call: Callable[[Any], T], items: Iterable[Any], threads: int, depth: int
) -> Generator[T, None, None]:
    pool = new_pool(threads)
    pending: collections.deque[Future[T]] = collections.deque()

    def oldest() -> T:
        result = pending[0].result()  # still pending if Ctrl-C comes while it hangs
        pending.popleft()
        return result

    try:
        for item in items:
            pending.append(pool.submit(call, item))
            if len(pending) > depth:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        shut_down(pool, pending)
