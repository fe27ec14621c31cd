"""The clock of a run: its speed, and how long the device had nothing to do."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

# More or longer dispatches would only hold batches in memory, and put off Ctrl-C and SIGTERM.
_IN_FLIGHT, _DISPATCH_SECONDS = 3, 0.3
# Steps slower than this are worth a thread that notes when the device runs dry. Reads say nothing
# of the next: threads deliver in bursts, so a long one follows quick ones.
_WATCHED_STEP = 0.002


class Pace:
    """Times training. It stands still for compiling, validation, callbacks and checkpoints."""

    def __init__(self) -> None:
        self.seconds = self.waited = self._wait = 0.0
        self.examples = self.steps = 0
        #: As many steps as keep a dispatch short, at the speed so far.
        self.steps_per_dispatch = 1
        self._queued: collections.deque = collections.deque()
        self._watcher = ThreadPoolExecutor(1, "jaxdata-clock")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Count the time of a block, up to when the device has finished its work."""
        self._queued.clear()  # of steps that failed
        self._since = perf_counter()
        yield
        self._catch_up()

    def _catch_up(self) -> None:
        while self._queued:
            self._queued.popleft().block_until_ready()
        self._tick()
        if self.seconds:
            self.steps_per_dispatch = int(_DISPATCH_SECONDS * self.steps / self.seconds) or 1

    def _tick(self) -> None:
        since, self._since = self._since, perf_counter()
        self.seconds += self._since - since

    def read(self, take: Callable, *arguments: Any) -> Any:
        """Call `take`, and count the part of its time in which the device had nothing to do."""
        busy = self._queued and not self._queued[-1].is_ready()
        watch = None
        if busy and self.seconds > _WATCHED_STEP * self.steps:
            watch = self._watcher.submit(_when_ready, self._queued[-1])
        idle_from = began = perf_counter()
        inputs = take(*arguments)
        ended = perf_counter()
        if busy and not self._queued[-1].is_ready():
            idle_from = ended
        elif busy:
            idle_from = watch.result() if watch else (began + ended) / 2
        self._wait += max(0, ended - max(idle_from, began))
        return inputs

    def dispatched(self, output: Any, steps: int, examples: int) -> None:
        """Count a dispatch, and wait if too many are queued."""
        self._queued.append(output)
        if len(self._queued) > _IN_FLIGHT:
            self._queued.popleft().block_until_ready()
        self.waited, self._wait = self.waited + self._wait, 0
        self.examples += examples
        self.steps += steps
        self._tick()
        if self.steps == 1:  # learn the speed now, not at the first pause
            self._catch_up()

    def compiled(self, output: Any) -> None:
        """Leave out the time of a dispatch that compiled."""
        self._since, self._wait = _when_ready(output), 0

    @property
    def examples_per_second(self) -> float:
        """The rate of training."""
        return self.examples / self.seconds if self.seconds else 0.0

    @property
    def input_wait(self) -> float:
        """The share of the time in which the device waited for data."""
        return self.waited / self.seconds if self.seconds else 0.0


def _when_ready(array: Any) -> float:
    array.block_until_ready()
    return perf_counter()
