"""Giving a stream's batch of any step, on the guess that the following ones come next."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata._core.fields import Batch
from jaxdata._core.stream.gather import gatherer
from jaxdata._core.stream.loader import BUDGET_BYTES, Loader
from jaxdata._core.stream.phases.phase import Phase
from jaxdata._core.stream.plan import read_batch

# Only the streams that were used last read ahead, so a thousand idle ones hold no threads.
_MAX_STREAMS = 16

#: For those readers, oldest first: the process and the step that come next, and the batches from
#: there on. Dropping an entry cancels its jobs and ends its threads.
_ahead: "weakref.WeakKeyDictionary[Reader, tuple[Any, Iterator[Batch]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.RLock()  # the garbage collector may close a reader while it is held


class Reader:
    """Reads some slots of a phase's batches, and ahead after `unguessed` steps. Close it."""

    def __init__(self, phase: Phase, slots: np.ndarray, unguessed: int = 1) -> None:
        plan, self._unguessed = phase.plan, unguessed
        self._loader = Loader(plan, slots, phase.threads, phase.processes)
        self._workers: Any = None
        #: Gives one batch on the calling thread, disturbing nothing that was read ahead.
        self.peek = functools.partial(read_batch, plan, slots=slots)
        gather = gatherer(plan, slots) if plan.is_plain and not self._loader.is_large else None
        if gather is not None:
            self.get = gather  # type: ignore[method-assign, assignment]

    def get(self, step: int) -> Batch:
        """The batch of `step`. A worker's error is raised here, and ends the workers."""
        # A forked child has none of its parent's threads.
        pid = os.getpid()
        with _lock:
            following, batches = _ahead.pop(self, (None, iter(())))
        try:
            if following != (pid, step):
                batches = self._start(range(step, sys.maxsize))
            batch = next(batches)
        except BaseException:
            self.close()
            raise
        with _lock:
            _ahead[self] = (pid, step + 1), batches
            if len(_ahead) > _MAX_STREAMS:
                del _ahead[next(iter(_ahead))]
        return batch

    def _start(self, steps: range) -> Iterator[Batch]:
        if not self._loader.processes:
            return self._loader.on_threads(
                steps, BUDGET_BYTES // (len(_ahead) + 1), self._unguessed
            )
        from jaxdata._core.workers.processes import Workers

        if self._workers is None or self._workers.inherited:
            self._workers = Workers(self._loader.processes)
        return self._loader.in_processes(steps, self._workers)

    def close(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Drop what was read ahead, and end the threads or processes."""
        # A generator may close its reader at exit, when even the global `sys` is gone.
        if is_exiting():
            return
        with _lock:
            _ahead.pop(self, None)
        if self._workers is not None:
            self._workers.shutdown()
            self._workers = None
