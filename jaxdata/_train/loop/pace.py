"""Keeping the device busy, and measuring how long it was not."""

import collections
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

# More would only hold batches in memory, and put off Ctrl-C and SIGTERM.
_IN_FLIGHT = 3
_SHORT_DISPATCH, _LONG_DISPATCH = 0.1, 0.4
# Reads slower than this are worth a thread that notes when the device runs dry.
_WATCHED_READ = 0.002


class Pace:
    """The clock of a run. It stands still for compiling, validation, callbacks and checkpoints."""

    def __init__(self) -> None:
        self.seconds = self.waited = 0.0
        self.examples = 0
        #: Steps that the next dispatch may take and still be short.
        self.stride = 1
        self._running: collections.deque[Any] = collections.deque()
        self._since: float | None = None
        self._latest_read = 0.0
        self._warm_up = (0, 0.0)
        self._watcher: ThreadPoolExecutor | None = None

    def read(self, take: Callable[[], T]) -> T:
        """Call `take`, and count the part of its time in which the device had nothing to do."""
        latest = self._running[-1] if self._running else None
        busy = latest is not None and not latest.is_ready()
        watch = None
        if busy and self._latest_read > _WATCHED_READ:
            self._watcher = self._watcher or ThreadPoolExecutor(1, "jaxdata-clock")
            watch = self._watcher.submit(_when_ready, latest)
        began = perf_counter()
        inputs = take()
        ended = perf_counter()
        self._latest_read = ended - began
        if self._since is not None and not busy:
            self.waited += ended - began
        elif self._since is not None and latest is not None and latest.is_ready():
            idle_from = watch.result() if watch else (began + ended) / 2
            self.waited += max(0.0, ended - max(idle_from, began))
        return inputs

    def dispatched(
        self, output: Any, steps: int, examples: int, compiled_for: float | None
    ) -> None:
        """Count a dispatch, and wait if too many are queued. One that compiled is not timed."""
        if compiled_for is not None:
            self._since = None
            output.block_until_ready()
            self._warm_up = examples, compiled_for
            self.start()
            return
        self._running.append(output)
        if len(self._running) > _IN_FLIGHT:
            self._running.popleft().block_until_ready()
        self.examples += examples
        took = self._tick()
        if took > _LONG_DISPATCH:
            self.stride = max(1, steps // 2)
        elif took < _SHORT_DISPATCH and steps == self.stride and self._is_steady():
            self.stride *= 2

    def _is_steady(self) -> bool:
        """Whether the time between dispatches is that of the device, not of an empty queue."""
        return len(self._running) >= _IN_FLIGHT or self._running[0].is_ready()

    def _tick(self) -> float:
        if self._since is None:
            return 0.0
        since, self._since = self._since, perf_counter()
        self.seconds += self._since - since
        return self._since - since

    def start(self) -> None:
        """Let the clock run."""
        self._since = perf_counter()

    def stop(self) -> None:
        """Wait for the device, and stop the clock."""
        while self._running:
            self._running.popleft().block_until_ready()
        self._tick()
        self._since = None

    def abandon(self) -> None:
        """Forget dispatches that may have failed."""
        self._running.clear()
        self._since = None

    @property
    def examples_per_second(self) -> float:
        """The rate of training."""
        examples, seconds = (self.examples, self.seconds) if self.examples else self._warm_up
        return examples / seconds if seconds else 0.0

    @property
    def input_wait(self) -> float:
        """The share of the time in which the device waited for data."""
        return min(1.0, self.waited / self.seconds) if self.examples and self.seconds else 0.0

    def close(self) -> None:
        """End the watching thread."""
        if self._watcher is not None:
            self._watcher.shutdown()


def _when_ready(array: Any) -> float:
    array.block_until_ready()
    return perf_counter()
