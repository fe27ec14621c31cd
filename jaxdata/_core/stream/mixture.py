"""The order of a mixture: whose turn it is at any position, in closed form."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import Order, permuted

_BITS = 31
_ONE = 1 << _BITS


def _dealt(turns: np.ndarray, share: int) -> np.ndarray:
    """round(turns x share / 2**31), without overflow."""
    return (turns >> _BITS) * share + (((turns & (_ONE - 1)) * share + _ONE // 2) >> _BITS)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Deals turns to datasets by quota, so shares hold over every stretch, however rare.

    The datasets are the leaves of a binary tree. Each node sends a fixed share of its turns left,
    which tells for any turn, in closed form, whose it is and how many that dataset had before.

    Attributes:
        unit: The positions in a turn.
        block: The turns that are shuffled together, so that the same datasets don't always meet.
    """

    orders: Sequence[Order]
    weights: Sequence[float]
    unit: int
    block: int = 1
    key: int = 0

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first row of each dataset, and then the number of rows."""
        return [0, *itertools.accumulate(order.length for order in self.orders)]

    @property
    def length(self) -> int:
        return self.starts[-1]

    def parts(self, positions: np.ndarray) -> Iterator[tuple[Order, int, np.ndarray, np.ndarray]]:
        """Each dataset's order and first row, its places in `positions`, and its own positions."""
        turns, offsets = np.divmod(positions, self.unit)
        turns = turns - turns % self.block + permuted(self.key, self.block, turns)
        owners = self._deal(turns)
        own = turns * self.unit + offsets
        for owner, where in grouped(owners):
            yield self.orders[owner], self.starts[owner], where, own[where]

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty_like(positions)
        for order, start, where, own in self.parts(positions):
            rows[where] = start + order.rows(own)
        return rows

    def _deal(self, turns: np.ndarray) -> np.ndarray:
        """Each turn's dataset. `turns` become counts of that dataset's own turns."""
        owners = np.empty_like(turns)
        nodes = [(0, len(self.weights), np.arange(len(turns)))]
        while nodes:
            low, high, where = nodes.pop()
            if high - low == 1 or not len(where):
                owners[where] = low
                continue
            middle = (low + high) // 2
            share = math.fsum(self.weights[low:middle]) / math.fsum(self.weights[low:high])
            share = min(max(round(share * _ONE), 1), _ONE - 1)
            before = _dealt(turns[where], share)
            left = _dealt(turns[where] + 1, share) > before
            turns[where] = np.where(left, before, turns[where] - before)
            nodes += [(low, middle, where[left]), (middle, high, where[~left])]
        return owners


def mixed(
    orders: Sequence[Order],
    weights: Sequence[float],
    per: str,
    batch_size: int,
    shuffle: object,
    key: int,
) -> Mixture:
    """The mixture of orders whose turns are single examples or whole batches."""
    if per == "example":
        unit, block = 1, math.ceil(len(orders) / batch_size) * batch_size
    else:
        unit, block = batch_size, math.ceil(16 / len(orders)) * len(orders)
    return Mixture(orders, weights, unit, block if shuffle else 1, key)
