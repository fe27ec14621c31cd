"""Fetching the windows of a block shuffle in bulk, before their rows are read."""

import threading
from concurrent.futures import Future, wait

import numpy as np

from jaxdata._core.rows import as_indices
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.sampling.part import Part
from jaxdata._core.workers.threads import Pool

# Windows that are fetched at once, in a mix. Each fetch makes many requests by itself.
_THREADS = 4


class WindowPrefetcher:
    """Holds the windows near the latest step, for each dataset or bucket that is in `Blocks`."""

    def __init__(self, plan: Plan, slots: np.ndarray) -> None:
        self._plan, self._slots = plan, slots
        self._pool, self._lock = Pool(_THREADS), threading.Lock()
        #: By the first row of a dataset or bucket, and then by the number of its window.
        self._held: dict[int, dict[int, Future]] = {}

    def fetch(self, step: int) -> list[Future]:
        """Wait for a step's windows, and begin the next once half of the last is used.

        Reads use the windows for as long as the result is kept. If one failed, its rows are read
        without it, so that a fault is raised at the step that has it.
        """
        plan, needed = self._plan, []
        # Threads come here slightly out of order, and so do the turns of a mixture.
        slack = 2 * plan.batch_size + plan.order.reach
        with self._lock:
            for part, start, _, own in plan.parts_at(step):
                order, low, high = part.order, int(own.min()), int(own.max())
                first, last = order.window(low), order.window(high)
                coming = order.window(high + (len(order.span(last)) - 1) // 2)
                near = range(order.window(low - slack), order.window(high + slack) + 2)
                held = {n: each for n, each in self._held.get(start, {}).items() if n in near}
                for number in range(first, coming + 1):
                    if number not in held:
                        held[number] = self._pool.submit(
                            self._fetch, part, start, order.span(number)
                        )
                self._held[start] = held
                needed += [held[number] for number in range(first, last + 1)]
        wait(needed)
        return needed

    def _fetch(self, part: Part, start: int, window: range) -> object:
        plan, own = self._plan, as_indices(window)
        if part is plan.order and plan.batch_transform is None:  # only this host's rows
            own = own[np.isin(np.mod(part.position(part, own), plan.batch_size), self._slots)]
        view = plan.view.take(start + part.rows_at(own))
        return view.source.prefetch(as_indices(view.rows), view.fields)
