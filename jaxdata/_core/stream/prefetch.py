"""Fetching the windows of a block shuffle in bulk, before their rows are read."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from jaxdata._core.rows import as_indices
from jaxdata._core.stream.mixture import Mixture
from jaxdata._core.stream.order import Order
from jaxdata._core.stream.plan import Plan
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
        positions = np.arange(plan.batch_size) + step * plan.batch_size
        # Threads come here slightly out of order.
        parts = _block_orders(plan.order, positions, 0, slack=2 * plan.batch_size)
        with self._lock:
            for order, start, low, high, slack in parts:
                first, last = order.window(low), order.window(high)
                coming = order.window(high + (len(order.span(last)) - 1) // 2)
                near = range(order.window(low - slack), order.window(high + slack) + 2)
                held = {n: each for n, each in self._held.get(start, {}).items() if n in near}
                for number in range(first, coming + 1):
                    if number not in held:
                        held[number] = self._pool.submit(self._fetch, order, start, number)
                self._held[start] = held
                needed += [held[number] for number in range(first, last + 1)]
        wait(needed)
        return needed

    def _fetch(self, order: Any, start: int, number: int) -> object:
        plan, positions = self._plan, as_indices(order.span(number))
        if order is plan.order and plan.batch_transform is None:  # only this host's rows
            positions = positions[np.isin(positions % plan.batch_size, self._slots)]
        view = plan.view.take(start + order.rows(positions))
        return view.source.prefetch(as_indices(view.rows), view.fields)


def _block_orders(order: Order, positions: np.ndarray, start: int, slack: int) -> Iterator[tuple]:
    """The block shuffles that these positions draw on.

    Each comes with its first row, its lowest and highest position, and how far from those the
    positions of neighbouring steps may lie.
    """
    if isinstance(order, Mixture):
        for part, offset, _, own in order.parts(positions):
            yield from _block_orders(part, own, start + offset, slack + order.unit * order.block)
    else:
        yield order, start, int(positions.min()), int(positions.max()), slack
